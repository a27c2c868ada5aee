"""One training step on each engine, with the same model, batch and fused AdamW."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import isoshard
from isoshard import transport
from isoshard.cli.bench.spec import Case, Contender, Optimizer
from isoshard.runtime.errors import ExactnessWarning
from isoshard.sharding.core.settings import DEFAULT_BUCKET_BYTES
from isoshard.sharding.module.units import repeated_blocks
from isoshard.train import models
from isoshard.train.shapes import SHAPES

Prepared = tuple[nn.Module, Callable[[Tensor], None]]  # the model, and what steps it by a loss

_ADAMW: dict[str, Any] = {"lr": 1e-4, "fused": True}


def start(engine: Contender, case: Case) -> Callable[[], Tensor]:
    """Set the engine up on this rank. Each call of the result trains a step and gives its loss."""
    device = isoshard.init()
    torch.manual_seed(0)
    with device:
        model = models.build(case.model).train()
    generator = torch.Generator().manual_seed(dist.get_rank())
    tokens = torch.randint(models.vocabulary(case.model), (1, case.tokens + 1), generator=generator)
    inputs, targets = tokens[:, :-1].to(device), tokens[0, 1:].to(device)
    model, update = _STARTERS.get(engine.kind, _isoshard)(engine, model)

    def step() -> Tensor:
        if case.model in SHAPES:
            logits = model(inputs)
        else:
            logits = model(input_ids=inputs, use_cache=False).logits
        loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets)
        del logits
        update(loss)
        return loss.detach()

    return step


def _update(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _adamw(params: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, **_ADAMW)


def _floor(engine: Contender, model: nn.Module) -> Prepared:
    """No communication: a plain model, and an optimizer over this rank's share of it."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    params = list(model.parameters())
    spans = [slice(p.numel() * rank // ranks, p.numel() * (rank + 1) // ranks) for p in params]
    shares = [param.detach().view(-1)[span] for param, span in zip(params, spans, strict=True)]
    optimizer = _adamw(shares)

    def take_shares(*_: object) -> None:
        for param, span, share in zip(params, spans, shares, strict=True):
            if param.grad is not None:
                share.grad, param.grad = param.grad.view(-1)[span], None

    optimizer.register_step_pre_hook(take_shares)
    return model, partial(_update, optimizer)


def _ddp(engine: Contender, model: nn.Module) -> Prepared:
    wrapped = nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, static_graph=True
    )
    return wrapped, partial(_update, _adamw(model.parameters()))


def _fsdp2(engine: Contender, model: nn.Module) -> Prepared:
    """A unit per block, or with `grouped` per run of blocks as large as isoshard's buckets."""
    mesh = init_device_mesh(isoshard.init().type, (dist.get_world_size(),))
    blocks, count = repeated_blocks(model), 1
    if engine.grouped and blocks:
        count = max(DEFAULT_BUCKET_BYTES // sum(p.nbytes for p in blocks[0].parameters()), 1)
    for first in range(0, len(blocks), count):
        group = blocks[first : first + count]
        # The last unit is the first that backward needs.
        reshard = engine.stage == 3 and first + count < len(blocks)
        fully_shard(group, mesh=mesh, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    return model, partial(_update, _adamw(model.parameters()))


def _deepspeed(engine: Contender, model: nn.Module) -> Prepared:
    import deepspeed

    warnings.filterwarnings("ignore", ".*torch.distributed.*is deprecated", FutureWarning)
    zero = {"stage": engine.stage}
    if isoshard.init().type == "cpu":  # a fifth faster there than the defaults
        zero |= {"reduce_bucket_size": 5_000_000, "overlap_comm": False}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
    }
    wrapped, *_ = deepspeed.initialize(
        model=model, optimizer=_adamw(model.parameters()), config=config
    )

    def update(loss: Tensor) -> None:
        wrapped.backward(loss)
        wrapped.step()

    return wrapped, update


def _isoshard(engine: Contender, model: nn.Module) -> Prepared:
    precision = None
    if engine.format:
        precision = isoshard.Precision(gather_format=engine.format, reduce_format=engine.format)
    # A stock fused optimizer is worth timing under `exact`, though its last bits may vary.
    warnings.simplefilter("ignore", ExactnessWarning)
    kind = cast(transport.Name, engine.kind)
    isoshard.shard(
        model, stage=engine.stage, transport=kind, exact=engine.exact, precision=precision
    )
    if engine.optimizer is Optimizer.stock:
        optimizer = _adamw(model.parameters())
    else:
        optimizer = isoshard.ShardedOptimizer(model.parameters(), torch.optim.AdamW, **_ADAMW)
    return model, partial(_update, optimizer)


_STARTERS = {"floor": _floor, "ddp": _ddp, "fsdp2": _fsdp2, "deepspeed": _deepspeed}
