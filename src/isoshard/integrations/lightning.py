"""A Lightning strategy that shards the LightningModule.

Lightning's DDP strategy starts the ranks; its wrapper is never made. Data is divided as under DDP,
unless the run is exact or has tensor or context peers: see `lightning_batches` and
`lightning_streams`.
Checkpoints hold whole tensors, so any strategy and any number of ranks can load them.
"""

import contextlib
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module, util
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

try:
    from torchmetrics import Metric
except ModuleNotFoundError as error:
    error.add_note("It comes with Lightning. Run: pip install lightning")
    raise

from isoshard import optim, sharding
from isoshard.checkpoint import full_state_dict, load_full_state_dict
from isoshard.integrations import dealing, exact
from isoshard.integrations import lightning_batches as batches
from isoshard.integrations import settings as shared
from isoshard.integrations.conditions import Conditions
from isoshard.integrations.lightning_streams import DealtStream, is_stream
from isoshard.integrations.seams import Seam, replaced
from isoshard.optim.state import Held, restore_state
from isoshard.parallelize import parallelize
from isoshard.runtime.marks import CLAIM
from isoshard.runtime.seeding import seed_generators, seeded
from isoshard.transport import Group

__all__ = ["Strategy"]


def _package() -> str:
    """Lightning has two names, whose classes don't mix. Prefer the one that is in use."""
    names = "lightning.pytorch", "pytorch_lightning"
    in_use = (name for name in names if name in sys.modules)
    return next(in_use, names[util.find_spec("lightning") is None])


_strategies = import_module(f"{_package()}.strategies")
_DDPStrategy: Any = _strategies.DDPStrategy
_CombinedLoader: Any = import_module(f"{_package()}.utilities").CombinedLoader
_PASSED_ON = ("checkpoint_io", "cluster_environment", "process_group_backend", "timeout")
_OVERRIDDEN = {
    "setup": "self trainer",
    "teardown": "self",
    "backward": "self closure_loss optimizer",
    "reduce": "self tensor group reduce_op",
    "block_backward_sync": "self",
    "lightning_module_state_dict": "self",
    "load_model_state_dict": "self checkpoint strict",
    "optimizer_state": "self optimizer",
    "load_optimizer_state_dict": "self checkpoint",
}
_STEPS = "training_step", "validation_step", "test_step", "predict_step"
_RANKS = "isoshard_data_ranks"  # in a checkpoint: how many batches each of Lightning's stood for


class Strategy(_DDPStrategy):  # type: ignore[misc]
    """Takes the settings of `isoshard.parallelize`, but no pipeline.

    `timeout`, `process_group_backend`, `cluster_environment` and `checkpoint_io` go to Lightning.
    """

    def __init__(self, **settings: Any) -> None:
        theirs = {name: settings.pop(name) for name in _PASSED_ON if name in settings}
        shared.check("Strategy", settings)
        for name, parameters in _OVERRIDDEN.items():
            Seam("pytorch-lightning", _DDPStrategy, name, parameters).find()
        super().__init__(**theirs)
        self._settings = settings
        self._exact = settings.get("exact", False)
        self._conditions = Conditions(self._exact)
        self._ranks = shared.DataParallel(size=1, rank=0, peers=1)
        self._real = 1  # how many of those ranks have a batch of their own
        self._deals = self._lists_all_batches = False
        self._step_at_batch = self._train_loaders = 0
        self._uneven: contextlib.ExitStack | None = None
        self._undo = contextlib.ExitStack()

    @property
    def is_filler(self) -> bool:
        """Whether the running batch is a copy of another rank's, whose results must not count."""
        return self._ranks.rank >= self._real

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        if self._lists_all_batches:
            return {"num_replicas": 1, "rank": 0}
        peers = self._ranks.peers
        return {"num_replicas": self.world_size // peers, "rank": self.global_rank // peers}

    def setup_environment(self) -> None:
        super().setup_environment()
        self._ranks = shared.data_parallel(self._settings)
        self._real = self._ranks.size
        self._deals = self._exact or self._ranks.peers > 1

    def setup(self, trainer: Any) -> None:
        model, plugin = self.lightning_module, self.precision_plugin
        self.accelerator.setup(trainer)
        if CLAIM not in vars(model):  # else an earlier `fit` or `validate` has sharded it
            if self._layer_sync is not None:
                self._layer_sync.apply(model)
            plugin.convert_module(model)
            parallelize(model, **self._settings)
        self.model_to_device()  # what is not sharded, such as the state of metrics
        # Lightning expects `self` in a step's signature, unless it finds a wrapped function.
        for name in filter(vars(model).__contains__, _STEPS):
            vars(vars(model)[name]).setdefault("__wrapped__", getattr(type(model), name))
        for metric in model.modules():
            if isinstance(metric, Metric) and self._ranks.peers > 1 and not metric.dist_sync_fn:
                gather = functools.partial(batches.gather_without_peers, self._ranks.peers)
                metric.dist_sync_fn = gather
        self._wrap_loops(trainer)
        self._undo.enter_context(sharding.loose(model))
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            shared.keep_exact(self.optimizers)
        self.setup_precision_plugin()
        Seam("pytorch-lightning", type(plugin), "clip_grad_by_norm", "self optimizer").find()
        plugin.clip_grad_by_norm = _clip

    def teardown(self) -> None:
        """Unlike Lightning's, this leaves the model on its device, where alone it can run."""
        if sys.exc_info()[0] is None:
            sharding.caught_up()
        self._undo.close()
        self._uneven = None
        for part in self.cluster_environment, self.precision_plugin, self.accelerator:
            part.teardown()
        self.checkpoint_io.teardown()

    def _wrap_loops(self, trainer: Any) -> None:
        def wrap(owner: Any, name: str, parameters: str, handler: Callable[..., Any]) -> None:
            Seam("pytorch-lightning", type(owner), name, f"self {parameters}").find()
            setattr(owner, name, functools.partial(handler, owner, getattr(owner, name)))
            self._undo.callback(delattr, owner, name)

        if trainer.state.fn == "predict":
            loop, step, end = trainer.predict_loop, "_predict_step", "on_run_end"
        else:
            loop, step = trainer._evaluation_loop, "_evaluation_step"
            end = "_store_dataloader_outputs"
        wrap(loop, step, "batch batch_idx dataloader_idx", self._evaluate)
        wrap(loop, end, "", self._end_evaluation)
        wrap(self.precision_plugin, "convert_input", "data", self._check_batch)
        if self._deals:
            # A resumed `fit` must find its seed again, while a second `predict` must draw anew.
            is_fit = trainer.state.fn == "fit"
            seed = torch.initial_seed() if is_fit else int(torch.randint(2**62, (), device="cpu"))
            self._seed = Group.world().broadcast(seed)
            wrap(trainer.fit_loop.epoch_loop, "advance", "data_fetcher", self._train)
            wrap(trainer.fit_loop._data_source, "dataloader", "", self._count_loaders)
            wrap(trainer._data_connector, "_prepare_dataloader", "dataloader shuffle", self._deal)

    def _deal(self, connector: Any, prepare: Any, loader: Any, shuffle: bool, mode: str) -> Any:
        """Deal a loader's batches, or name what prevents it. Lightning's `predict` pads nothing."""
        trainer, ranks = connector.trainer, self._ranks
        was_dealt = type(loader) is batches.DealtLoader  # kept in the user's CombinedLoader
        if was_dealt or type(loader) is DealtStream:
            loader = loader.__wrapped__
        if mode == "predict":
            return prepare(loader, shuffle, mode)
        step = {"train": "training_step", "test": "test_step"}.get(mode, "validation_step")
        if "dataloader_iter" in inspect.signature(getattr(self.lightning_module, step)).parameters:
            self._warn(mode, "the step takes `dataloader_iter`. Have it take a batch.")
            return prepare(loader, shuffle, mode)
        if is_stream(loader):
            return self._deal_stream(trainer, loader) if mode == "train" else loader
        with replaced(self, _lists_all_batches=True):
            whole = prepare(loader, shuffle, mode)
        parts = getattr(batches.distributed_sampler(whole), "num_replicas", 1)
        if was_dealt or whole is not loader or parts in (ranks.size, self.world_size):
            loop = trainer.fit_loop if mode == "train" else trainer._evaluation_loop
            return batches.DealtLoader(whole, loop, ranks, self._seed)
        self._warn(
            mode,
            "each rank reads all of its training loader. Give the loader torch's own "
            "DistributedSampler, or let Lightning add it.",
        )
        return loader

    def _deal_stream(self, trainer: Any, stream: Any) -> Any:
        if not trainer._accelerator_connector.use_distributed_sampler:
            cause = "use_distributed_sampler=False leaves the training stream undivided. Remove it."
        elif hasattr(stream, "state_dict"):
            cause = "the training stream keeps a state of its own for each rank. Use a DataLoader."
        elif self._train_loaders > 1:
            cause = "a stream is one of several training loaders. Combine them in one dataset."
        else:
            stream = DealtStream(stream, trainer, self._ranks, self._seed)
            if stream.is_shared:
                return stream
            cause = "the training stream differs between ranks. Have it yield everything on each."
        self._warn("train", cause)
        return stream

    def _warn(self, mode: str, cause: str) -> None:
        if mode == "train" and self._ranks.size > 1:
            self._conditions.warn(cause)

    def _count_loaders(self, source: Any, request: Any) -> Any:
        """Lightning prepares the training loaders one by one, and doesn't say how many it has."""
        loaders = request()
        if self.lightning_module.trainer.limit_train_batches < 1:
            self._warn("train", "limit_train_batches rounds a fraction on each rank. Give a count.")
        combined = loaders if isinstance(loaders, _CombinedLoader) else _CombinedLoader(loaders)
        self._train_loaders = len(combined.flattened)
        return loaders

    def _check_batch(self, plugin: Any, convert: Any, batch: Any) -> Any:
        """Lightning leaves it to the user to divide some loaders."""
        trainer, peers = self.lightning_module.trainer, self._ranks.peers
        if trainer.training and trainer.num_training_batches == math.inf:
            Group.world().require_equal(
                trainer.is_last_batch,
                "The training data ended on some ranks before others. Give each rank as many "
                "batches, or set limit_train_batches to the fewest.",
            )
        if peers > 1:
            first = self._ranks.rank * peers
            Group.of(range(first, first + peers)).require_equal(
                sharding.fingerprint(batch, read_devices=False),
                "Tensor- and context-parallel ranks got different batches. Divide the data by "
                "`trainer.distributed_sampler_kwargs`, not by the global rank, and draw random "
                "numbers from the global generators.",
            )
        return convert(batch)

    def _train(self, loop: Any, advance: Any, fetcher: Any) -> None:
        progress = loop.batch_progress
        if loop.restarted_on_train_batch_end and progress.is_last_batch:
            progress.reset_on_run()  # Lightning begins the next epoch, but keeps a stream's count
        index, epoch = progress.current.ready, loop.trainer.current_epoch
        self._step_at_batch = loop.trainer.global_step
        stream = fetcher.combined_loader.flattened[0]
        if type(stream) is DealtStream and stream.is_shared:
            left = stream.count_round(fetcher, index)
        else:
            left = self._count_left(loop.trainer.fit_loop, 0, index)
        with self._batch(loop, index, left, epoch):
            advance(fetcher)

    def _evaluate(
        self, loop: Any, step: Any, batch: Any, index: int, number: int, *rest: Any
    ) -> None:
        self._allow_uneven(loop)
        left = self._count_left(loop, number, index)
        with self._batch(loop, index, left, "evaluation", loop.trainer.global_step, number):
            step(batch, index, number, *rest)

    def _end_evaluation(self, loop: Any, end: Any) -> Any:
        self._allow_uneven(loop).close()  # this rank may have had no batch
        self._uneven = None
        return end()

    def _allow_uneven(self, loop: Any) -> contextlib.ExitStack:
        """As under DDP, ranks may evaluate different numbers of batches."""
        if self._uneven is None:
            self._uneven = contextlib.ExitStack()
            if math.inf in loop.max_batches or not sharding.caught_up().all_equal(loop.max_batches):
                self._uneven.enter_context(sharding.uneven(self.lightning_module))
        return self._uneven

    def _count_left(self, loop: Any, number: int, index: int) -> int:
        """One process's batches of loader `number` from round `index` on, or 0 at most."""
        loaders = loop._combined_loader
        count = batches.count_batches(loaders, loaders.flattened[number]) or 0
        return count - index * self._ranks.size

    @contextlib.contextmanager
    def _batch(self, loop: Any, index: int, left: int, *when: object) -> Iterator[None]:
        """Seed batch `index` by its place, and keep a filler out of the metrics."""
        size, rank, _ = self._ranks
        real = left if 0 < left < size else size
        with replaced(self, _real=real), contextlib.ExitStack() as stack:
            if self._deals:
                place = dealing.place_of(index, size, rank, real)
                stack.enter_context(seeded(exact.seed_at(self._seed, *when, place)))
            if self.is_filler:
                stack.enter_context(
                    batches.discarding_metrics(self.lightning_module, loop._results)
                )
            yield

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        model = self.lightning_module
        sharding.end_method_pass(model)  # a manual step may have used weights itself
        if self._exact and self._ranks.size > 1:
            self._conditions.before_backward([model], object())  # any batch here is seeded
            if model.global_step != self._step_at_batch:
                self._conditions.warn(
                    "a batch is used again after an optimizer's step. Call every manual_backward "
                    "before the steps."
                )
        loss = closure_loss * 0 if self.is_filler else closure_loss
        with exact.averaging(loss, self._ranks.size) if self._exact else contextlib.nullcontext():
            loss = super().backward(loss, optimizer, *args, **kwargs)
        if self._deals and model.automatic_optimization:  # the update draws alike on all ranks
            seed_generators(exact.seed_at(self._seed, "update", model.global_step))
        return loss

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        sharding.end_method_pass(self.lightning_module)
        return super().optimizer_step(*args, **kwargs)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Sums and means count each batch once. A mean of counts, too, keeps its fraction."""
        adds = isinstance(reduce_op, str) and reduce_op in ("sum", "mean", "avg")
        if not (self._deals and adds and group is None and isinstance(tensor, Tensor)):
            return super().reduce(tensor, group, reduce_op)
        mine = tensor.to(self.root_device, copy=True)
        if self.is_filler or self.global_rank % self._ranks.peers:
            mine.zero_()
        total = super().reduce(mine, None, "sum")
        return total if reduce_op == "sum" else total / self._real

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Peers count once. Each takes those in its own place, so gradients reach all of them."""
        if not self._deals or group not in (None, torch.distributed.group.WORLD):
            return super().all_gather(tensor, group, sync_grads)
        sharding.caught_up().require_equal(
            tuple(tensor.shape),
            "`all_gather` got different shapes, as when one rank has a short last batch. Give "
            "the DataLoader drop_last=True, or collect results in a torchmetrics CatMetric.",
        )
        gathered, peers = super().all_gather(tensor, group, sync_grads), self._ranks.peers
        return gathered if peers == 1 else gathered[self.global_rank % peers :: peers]

    def block_backward_sync(self) -> contextlib.AbstractContextManager[None]:
        """Holding gradients back would keep them whole, which stages 2 and 3 are meant to avoid."""
        if self._settings.get("stage", 3) >= 2:
            return contextlib.nullcontext()
        return sharding.no_sync(self.lightning_module)

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().save_checkpoint({**checkpoint, _RANKS: self._ranks.size}, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Lightning counts a rank's batches, so its place in an epoch changes with the ranks."""
        checkpoint = super().load_checkpoint(*args, **kwargs)
        if _RANKS in checkpoint and "loops" in checkpoint:
            progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            for counts in progress["current"], progress["total"]:
                shift = math.ceil(counts["ready"] * checkpoint[_RANKS] / self._ranks.size)
                shift -= counts["ready"]
                counts.update({name: count + shift for name, count in counts.items()})
        return checkpoint

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return full_state_dict(self.lightning_module)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if any(map(sharding.is_spread, self.lightning_module.parameters())):
            load_full_state_dict(self.lightning_module, checkpoint["state_dict"], strict=strict)
        else:
            super().load_model_state_dict(checkpoint, strict)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        saved = super().optimizer_state(optimizer)
        if isinstance(optimizer, optim.ShardedOptimizer):  # Lightning has consolidated it
            return saved
        params, state = _numbered(optimizer, saved), {}
        sharding.together("saving a checkpoint", params.values())
        for number, entries in saved["state"].items():
            whole = {key: _whole(params[number], value) for key, value in entries.items()}
            if self.is_global_zero:
                state[number] = whole
        return {**saved, "state": state}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            if isinstance(optimizer, optim.ShardedOptimizer):
                optimizer.load_state_dict(saved)
                continue
            optimizer.load_state_dict({**saved, "state": {}})
            shared.keep_exact([optimizer])  # the groups have come from the checkpoint
            state = {
                param: {key: _stored(param, value) for key, value in saved["state"][number].items()}
                for number, param in _numbered(optimizer, saved).items()
                if number in saved["state"]
            }
            restore_state(optimizer, state)


def _clip(optimizer: Optimizer, clip_val: float) -> None:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    optim.clip_grad_norm_(params, clip_val)


def _numbered(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[int, Tensor]:
    """The optimizer's parameters, by their numbers in a state dict."""
    groups = zip(saved["param_groups"], optimizer.param_groups, strict=True)
    return {
        number: param
        for numbers, params in groups
        for number, param in zip(numbers["params"], params["params"], strict=True)
    }


@torch.no_grad()
def _whole(param: Tensor, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if sharding.is_spread(value):
        value = sharding.whole_of(param if value.shape == param.shape else value, value)
    return value.cpu()


def _stored(param: Tensor, value: Any) -> Any:
    return Held(value, param) if isinstance(value, Tensor) else value
