"""Operators that reach a sharded tensor without a torch call, as from compiled code or TorchScript.

DTensor's own dispatch serves them. Its results then get our class, with no reduction pending.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from isoshard.runtime import internals, trees
from isoshard.tensor import rows
from isoshard.tensor.rows import local_of, spec_of


def run(kind: type[DTensor], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator on tensors of the class `kind`, and give its results that class."""
    with internals.without_overrides():
        mesh = next(spec_of(t).mesh for t in trees.tensors((args, kwargs)) if isinstance(t, kind))
        # On the CPU, DTensor would draw the same numbers in every shard.
        draws = torch.Tag.nondeterministic_seeded in op.tags and mesh.device_type == "cpu"

        def operand(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, kind):
                return tensor
            plain = internals.wrap_local(local_of(tensor), spec_of(tensor))
            return _replicate(plain) if draws and not writes else plain

        def finish(result: Tensor) -> Tensor:
            if type(result) is not DTensor:
                return result
            if any(each.is_partial() for each in result.placements):
                result = _replicate(result)
            # DTensor caches its specs, so a label must go on a new one.
            spec = internals.new_spec(mesh, result.placements, *spec_of(result).tensor_meta)
            return rows.label_result(internals.wrap_local(local_of(result), spec, kind))

        writes = internals.written_arguments(op, args, kwargs)
        args, kwargs = trees.map_tensors(operand, (args, kwargs))
        return trees.map_tensors(finish, op(*args, **kwargs))


def _replicate(tensor: DTensor) -> DTensor:
    return tensor.redistribute(placements=[Replicate()] * len(tensor.placements))
