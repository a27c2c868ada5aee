"""What CPU ranks can show about accelerators: late transfers, host syncs, devices and scale."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import Routed, Stack, Tied, build
from support.parity import assert_trains_alike, backward, sharded
from support.traffic import turns
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import isoshard
from isoshard.layout import cuts
from isoshard.runtime import internals
from isoshard.transport import Group


class Late:
    """A transfer that reads its input and writes its output only in `wait`, and poisons it first.

    A backend runs a group's transfers in order, so waiting for one runs those before it.
    """

    def __init__(self, queue, start, outputs, sources, *, group, **options):
        self.queue = queue.setdefault(group, [])
        self.start = partial(start, outputs, sources, group=group, **options)
        self.sources = [source.view(torch.uint8) for source in tree_leaves(sources)]
        self.before = [source.clone() for source in self.sources]
        for output in tree_leaves(outputs):
            output.view(torch.uint8).fill_(255)
        for source, before in zip(self.sources, self.before, strict=True):
            source.copy_(before)  # it may lie in the output
        self.queue.append(self)

    def wait(self):
        while self in self.queue:
            first = self.queue.pop(0)
            assert all(map(torch.equal, first.sources, first.before)), "an input was reused early"
            first.start().wait()


@pytest.fixture
def late_transfers(monkeypatch):
    queue = {}
    for module, name in (
        (internals, "all_gather"),
        (internals, "reduce_scatter"),
        (dist, "all_to_all_single"),
    ):
        monkeypatch.setattr(module, name, partial(Late, queue, getattr(module, name)))
    monkeypatch.setattr("isoshard.transport.pool.SMALLEST_BYTES", 0)
    monkeypatch.setattr(cuts, "ALONE_BYTES", 64)
    yield
    assert queue and not any(queue.values())


def skipping(model, item):
    model(torch.ones(2, 7) * item, [index for index in range(3) if item >> index & 1]).backward()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(("stage", "replicate"), [(3, 1), (3, 2), (1, 2), (0, 1)])
def test_every_transfer_is_waited_for_and_its_buffers_left_alone(
    stage, replicate, exact, late_transfers
):
    mesh = isoshard.mesh(replicate=replicate)
    options = {"stage": stage, "mesh": mesh, "bits": exact, "transport": "collective"}
    assert_trains_alike(Tied, train={"items": 6}, **options)
    assert_trains_alike(Routed, skipping, train={"items": 5}, **options)


@contextlib.contextmanager
def one_rank_of(world):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
    try:
        with FakeTensorMode():
            yield
    finally:
        dist.destroy_process_group()
        internals.forget_meshes()


def step(model, optimizer):
    with isoshard.microbatches(model, range(2 * dist.get_world_size()), seed=0) as share:
        for _ in share:
            model(torch.ones(4, 7)).backward()
    optimizer.step()
    optimizer.zero_grad()


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.devices = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operands = [
            t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.ndim
        ]
        self.devices.append((func, {tensor.device.type for tensor in operands}))
        return func(*args, **(kwargs or {}))


def test_a_step_reads_no_tensor_and_its_calls_do_not_grow_with_the_ranks():
    """A fake tensor has no values, so a host sync raises."""
    counts = []
    for world in 16, 512, 4096:
        with one_rank_of(world):
            precision = isoshard.Precision(compute=torch.bfloat16, reduce=torch.float32)
            options = {"transport": "collective", "bucket_bytes": 0, "precision": precision}
            model = isoshard.shard(build(Stack), **options)
            optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
            step(model, optimizer)
            start = Group.start_maximum
            spy = mock.patch.object(Group, "start_maximum", autospec=True, side_effect=start)
            with Operations() as operations, spy as agree:
                step(model, optimizer)
            records = [call.args[1].nbytes for call in agree.call_args_list]
            counts.append((len(operations.devices), records))
    assert counts[0] == counts[1] == counts[2]


def placements(offload, replicate):
    """Train on a made-up accelerator. It can't be unregistered, so this needs its own process."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("chip")
    torch.chip.get_rng_state = torch.chip.set_rng_state = torch.chip.manual_seed = lambda *_: None
    torch.chip.device_count, torch.chip.set_device = lambda: 1, lambda _: None
    dist.Backend.default_device_backend_map["chip"] = "fake"
    dist.Backend.backend_capability["fake"].append("chip")
    with one_rank_of(4), torch.autograd.set_multithreading_enabled(False):
        with internals.real_tensors():
            mesh = isoshard.mesh(replicate=replicate)
        model = isoshard.shard(build(Stack), mesh=mesh, offload=offload, bucket_bytes=0)
        optimizer, inside = torch.optim.AdamW(model.parameters()), set()
        model.head.register_forward_hook(lambda m, x, y: inside.update({m.weight.device, y.device}))
        with Operations() as operations:
            step(model, optimizer)
        model(torch.ones(4, 7)).backward()
        at_rest = {
            tensor.to_local().device.type
            for param in model.parameters()
            for tensor in (param.detach(), param.grad, optimizer.state[param]["exp_avg"])
        }
    return {
        "computing": {device.type for device in inside},
        "at rest": at_rest,
        "sent": {
            kind for op, kinds in operations.devices if op.namespace == "c10d" for kind in kinds
        },
        "mixing": {str(op) for op, kinds in operations.devices if len(kinds) > 1},
    }


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("replicate", [1, 2])
def test_tensors_stay_on_their_device(offload, replicate):
    (found,) = isoshard.spawn(placements, 1, offload, replicate, process_group=False)
    assert found == {
        "computing": {"chip"},
        "at rest": {"cpu" if offload else "chip"},
        "sent": {"chip"},
        "mixing": {"aten.copy_.default"} if offload else set(),
    }


@pytest.mark.ranks(2)
def test_a_unit_takes_one_launch_however_many_tensors_travel_alone(monkeypatch):
    monkeypatch.setattr(cuts, "ALONE_BYTES", 8)
    model = sharded(Stack, transport="collective")
    backward(model, 0)
    with turns() as taken, Operations() as operations:
        backward(model, 1)
    assert sum(op.namespace == "c10d" for op, _ in operations.devices) == len(taken)
