"""transformers' causal language models in miniature, on each axis, beside one process.

`make walk` tries them all. `PYTHONPATH=tests python -m support.walk --axes tensor llama` tries one.
"""

import argparse
import collections
import copy
import sys
import traceback
import warnings

import torch
import torch.distributed as dist
from support.miniatures import kinds, miniature

import isoshard
from isoshard.sharding import whole_of
from isoshard.transport import Group

AXES = {
    "tensor": {"tensor": 2},
    "sequence": {"tensor": 2, "sequence_parallel": True},
    "context": {"context": 2},
    "experts": {"experts": True},
    "pipeline": {"pipeline": 2},
}


def loss_of(model, tokens):
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def reference(kind, **settings):
    """An untouched model, a copy with the gradients of two micro-batches, those and the losses."""
    model = miniature(kind, **settings).eval()
    plain = copy.deepcopy(model)
    batches = list(torch.randint(3, 200, (2, 2, 11)))
    losses = [loss_of(plain, tokens) for tokens in batches]
    sum(losses).backward()
    return model, plain, batches, losses


def outcome(axis, model, plain, batches, losses):
    """A verdict, which is "right", "refused", "CRASHED" or "WRONG", and its reason."""
    model = copy.deepcopy(model)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        try:
            isoshard.parallelize(model, **AXES[axis])
            actual = isoshard.forward_backward(model, batches, loss_of)
        except Exception as error:
            is_ours = "/isoshard/" in traceback.extract_tb(error.__traceback__)[-1].filename
            is_ours &= traceback.extract_tb(error.__traceback__)[-1].line.startswith("raise")
            return "refused" if is_ours else "CRASHED", f"{type(error).__name__}: {error}"
    unchecked = [str(each.message) for each in told if "could not be checked" in str(each.message)]
    errors = {"the loss": (sum(actual) - sum(losses)).abs().item() / sum(losses).item()}
    floor = 1e-3 * max(p.grad.norm() for p in plain.parameters() if p.grad is not None)
    for name, param in model.named_parameters():
        expected = plain.get_parameter(name).grad
        if type(param).__name__ == "Absent" or (expected is None and param.grad is None):
            continue
        expected = torch.zeros(param.shape) if expected is None else expected
        found = 0 if param.grad is None else whole_of(param, param.grad)
        errors[name] = ((found - expected).norm() / (expected.norm() + floor)).nan_to_num(1).item()
    worst, name = max(everyone().gather(max((error, name) for name, error in errors.items())))
    if worst > 1e-3:
        return "WRONG", f"{name} is off by {worst:.2g}"
    return "right", unchecked[0] if unchecked else ""


def everyone():
    return Group.of(range(dist.get_world_size()))


def _walk(kind_list, axes):
    import transformers

    transformers.logging.set_verbosity_error()
    counts = collections.Counter()
    for kind in kind_list:
        try:
            with warnings.catch_warnings(action="ignore"):
                case = reference(kind)
        except Exception as error:
            results = {"one process": ("doesn't run", repr(error))}
        else:
            results = {axis: outcome(axis, *case) for axis in axes}
        for axis, result in results.items():
            found = everyone().gather(result)
            verdict, reason = min(
                found, key=lambda each: (not each[0].isupper(), "Peer" in each[1])
            )
            counts[axis, verdict] += 1
            if dist.get_rank() == 0:
                print(f"{kind}, {axis}: {verdict}. {' '.join(reason.split())[:300]}", flush=True)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*")
    parser.add_argument("--axes", default=",".join(AXES), type=lambda text: text.split(","))
    options = parser.parse_args()
    counts = isoshard.spawn(_walk, 2, options.kinds or kinds(), options.axes)[0]
    for (axis, verdict), count in sorted(counts.items()):
        print(f"{axis}: {count} {verdict}")
    sys.exit(any(verdict.isupper() for _, verdict in counts))
