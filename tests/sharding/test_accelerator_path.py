"""What CPU ranks can show about accelerators: NCCL's rules, host syncs, devices and scale."""

import contextlib
import itertools
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import Routed, Stack, Tied, build, data
from support.parity import assert_same_gradients, assert_trains_alike, backward, sharded, train_both
from support.traffic import turns
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import isoshard
from isoshard.layout import cuts
from isoshard.runtime import c10d, internals, streams
from isoshard.runtime.errors import ExactnessWarning
from isoshard.sharding.core import weights
from isoshard.sharding.module.managed import state_of
from isoshard.transport import Group


def skipping(model, item):
    model(torch.ones(2, 7) * item, [index for index in range(3) if item >> index & 1]).backward()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(("stage", "replicate"), [(3, 1), (3, 2), (1, 2), (0, 1)])
def test_every_transfer_is_waited_for_and_its_buffers_left_alone(
    stage, replicate, exact, like_nccl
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
        c10d.forget_meshes()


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


@contextlib.contextmanager
def on_a_made_up_accelerator():
    """It can't be unregistered, so this needs a process of its own."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("chip")
    torch.chip.get_rng_state = torch.chip.set_rng_state = torch.chip.manual_seed = lambda *_: None
    torch.chip.device_count, torch.chip.set_device = lambda: 1, lambda _: None
    with one_rank_of(1):  # torch 2.16 registers the fake backend anew at its first use
        pass
    dist.Backend.default_device_backend_map["chip"] = "fake"
    dist.Backend.backend_capability["fake"].append("chip")
    with one_rank_of(4), torch.autograd.set_multithreading_enabled(False):
        yield


def run_on_chip(function, *args):
    def main():
        with on_a_made_up_accelerator():
            return function(*args)

    return isoshard.spawn(main, 1, process_group=False, device="cpu")[0]


def placements(offload, replicate):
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
    assert run_on_chip(placements, offload, replicate) == {
        "computing": {"chip"},
        "at rest": {"cpu" if offload else "chip"},
        "sent": {"chip"},
        "mixing": {"aten.copy_.default", "aten._foreach_copy_.default"} if offload else set(),
    }


class Waits(TorchDispatchMode):
    """Copies between devices that block the host. Reading a fake tensor's value raises."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "copy" in func.__name__:
            leaves = tree_leaves((args, kwargs, result))
            devices = {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)}
            queued = (kwargs or {}).get("non_blocking") or args[2:] == (True,)
            if len(devices) > 1 and not queued:
                self.found.append(str(func))
        return result


def a_steady_step(replicate):
    with internals.real_tensors():
        mesh = isoshard.mesh(replicate=replicate)
    precision = isoshard.Precision(compute=torch.bfloat16)
    model = build(lambda: nn.Sequential(*(nn.Linear(512, 512) for _ in range(2))))
    isoshard.shard(model, mesh=mesh, exact=True, precision=precision)
    optimizer = isoshard.ShardedOptimizer(model.parameters(), torch.optim.AdamW, fused=True)
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    for _ in range(2):
        with Waits() as waits:
            items = [torch.ones(4, 512)] * 8
            losses = isoshard.forward_backward(model, items, lambda m, x: m(x).sum(), seed=0)
            norm = isoshard.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return waits.found, [each.device.type for each in (*losses, norm)]


@pytest.mark.parametrize("replicate", [1, 2])
def test_the_host_never_waits_for_the_device_in_a_steady_step(replicate):
    assert run_on_chip(a_steady_step, replicate) == ([], ["chip"] * 9)


def casts_kept_on_the_device(offload):
    precision = isoshard.Precision(compute=torch.bfloat16)
    model = isoshard.shard(nn.Linear(4, 4, bias=False), offload=offload, precision=precision)
    with isoshard.microbatches(model, range(8)) as share:
        for _ in share:
            model(torch.ones(4)).sum().backward()
            kept = bool(state_of(model.weight).casts)
    return kept


def test_offloaded_shards_leave_no_cast_on_the_device():
    assert run_on_chip(lambda: list(map(casts_kept_on_the_device, (False, True)))) == [True, False]


def reading_rows_on_the_host():
    model = isoshard.shard(build(Stack))
    model(torch.ones(4, 7)).backward()
    weight, devices = model.stem.weight, []

    def all_gather(part, *args, **kwargs):
        devices.append(part.device.type)
        return torch.cat([part] * 4)

    names = [n for n in ("all_gather_tensor", "all_gather_single") if hasattr(functional, n)]
    with mock.patch.multiple(functional, **dict.fromkeys(names, all_gather)):
        gradient = weight.grad.cpu()
        wholes = [gradient.full_tensor(), gradient.T.full_tensor(), weight.cpu().full_tensor()]
    return set(devices), {whole.device.type for whole in wholes}


def test_rows_on_the_host_travel_on_the_device():
    assert run_on_chip(reading_rows_on_the_host) == ({"chip"}, {"cpu"})


@pytest.mark.ranks(2)
def test_a_unit_takes_one_launch_however_many_tensors_travel_alone(monkeypatch):
    monkeypatch.setattr(cuts, "ALONE_BYTES", 8)
    model = sharded(Stack, transport="collective")
    backward(model, 0)
    with turns() as taken, Operations() as operations:
        backward(model, 1)
    assert sum(op.namespace == "c10d" for op, _ in operations.devices) == len(taken)


def to_the_host_and_back():
    model = isoshard.shard(build(Stack), bucket_bytes=0)
    optimizer, params = torch.optim.AdamW(model.parameters()), list(model.parameters())
    step(model, optimizer)
    model(torch.ones(4, 7)).backward()
    places = []
    for move in model.cpu, partial(model.to, "chip:0"):
        with mock.patch("weakref.getweakrefs", return_value=[]):  # fake mode's own would stop it
            move()
        assert all(a is b for a, b in zip(params, model.parameters(), strict=True))
        places.append({t.to_local().device.type for p in params for t in (p.detach(), p.grad)})
        if move == model.cpu:
            with pytest.raises(RuntimeError, match=r"`stem.weight` has been moved to the CPU"):
                model(torch.ones(4, 7))
    step(model, optimizer)
    return places


def test_a_model_moves_to_the_host_and_back():
    assert run_on_chip(to_the_host_and_back) == [{"cpu"}, {"chip"}]


def devices_after_each_move():
    model = isoshard.shard(build(Stack), bucket_bytes=0)
    optimizer, places = torch.optim.AdamW(model.parameters()), []
    step(model, optimizer)
    model(torch.ones(4, 7)).backward()
    for move in isoshard.to_host, isoshard.to_device:
        with mock.patch("weakref.getweakrefs", return_value=[]):
            with mock.patch("torch.accelerator.empty_cache"):
                move(model, optimizer)
        tensors = [(p.detach(), p.grad, optimizer.state[p]["exp_avg"]) for p in model.parameters()]
        places.append({tensor.to_local().device.type for tensor in tree_leaves(tensors)})
    step(model, optimizer)
    return places


def test_gradients_and_state_follow_a_model_to_the_host():
    assert run_on_chip(devices_after_each_move) == [{"cpu"}, {"chip"}]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 3])
def test_training_goes_on_after_a_trip_to_the_host(stage, device):
    def trip(model, step):
        model.cpu()
        assert {param.device.type for param in model.parameters()} == {"cpu"}
        model.to(device)

    assert_trains_alike(Tied, stage=stage, train={"each_step": trip})


def unfinished_uploads():
    """How many copies from the host a forward pass starts, and how many may outlive it."""
    started, finished = [], []

    class Stream:
        def __init__(self, device):  # another thread's current device need not be the model's
            assert device.type == "chip"

        def record_event(self):
            before = len(started)
            return mock.Mock(synchronize=lambda: finished.append(before))

    class Uploads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._foreach_copy_.default and args[2:] == (True,):
                started.append(args[1])
            return func(*args, **(kwargs or {}))

    model = isoshard.shard(build(Stack), offload=True, bucket_bytes=0)
    with mock.patch("torch.accelerator.current_stream", Stream), Uploads(), torch.no_grad():
        with mock.patch.object(weights, "streams", has_streams=bool):
            model(torch.ones(4, 7))
    return len(started), len(started) - max(finished, default=0)


def test_a_pass_ends_only_when_the_device_has_read_the_offloaded_weights():
    assert run_on_chip(unfinished_uploads) == (4, 0)


def copies_to_the_host(replicate):
    """Whether each copy of a gradient blocks, and "wait" where the host waits for the device."""
    events = []

    class Downloads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if "copy" in func.__name__ and getattr(result, "is_cpu", False):
                source = args[func is torch.ops.aten.copy_.default]
                events.extend([] if source.is_cpu else ["queued" if args[2:] else "blocking"])
            return result

    with internals.real_tensors():
        mesh = isoshard.mesh(replicate=replicate)
    model = isoshard.shard(build(Stack), mesh=mesh, offload=True, bucket_bytes=0)
    with mock.patch.object(streams, "synchronize", lambda _: events.append("wait")), Downloads():
        model(torch.ones(4, 7)).backward()
    return [event for event, _ in itertools.groupby(events)]


@pytest.mark.parametrize("replicate", [1, 2])
def test_offloaded_gradients_block_the_host_only_when_backward_ends(replicate):
    assert run_on_chip(copies_to_the_host, replicate) == ["queued", "wait"]


@pytest.mark.ranks(2)
def test_stock_clipping_of_offloaded_gradients(device, rank):
    # On CPU ranks, a group that serves only an accelerator stands in for NCCL's.
    group = dist.new_group(backend="cuda:gloo" if device.type == "cpu" else None)
    model = sharded(Stack, mesh=DeviceMesh.from_group(group, device.type), offload=True)
    plain = build(Stack)
    for each in model, plain:
        backward(each, 0)
        nn.utils.clip_grad_norm_(each.parameters(), 0.01)
    for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(param.grad.full_tensor(), expected.grad.cpu())


def warnings_about_kernels(mode):
    torch.set_deterministic_debug_mode(mode)
    torch.utils.deterministic.fill_uninitialized_memory = False
    model = isoshard.shard(build(Stack), exact=True)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        model(torch.ones(4, 7)), model(torch.ones(4, 7))
    return [str(each.message) for each in seen if each.category is ExactnessWarning]


@pytest.mark.parametrize(("mode", "count"), [("default", 1), ("warn", 1), ("error", 0)])
def test_exact_warns_once_of_an_accelerators_nondeterministic_kernels(mode, count):
    found = run_on_chip(warnings_about_kernels, mode)
    assert ["use_deterministic_algorithms(True)" in text for text in found] == [True] * count


class Flattening(nn.Module):
    """Moves its weights into one buffer behind autograd's back, as cuDNN does for an RNN."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(7, 16), nn.Linear(16, 7)

    def forward(self, x):
        weights = self.first.weight, self.second.weight
        with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(weights):
            flat = torch.cat([weight.flatten() for weight in reversed(weights)])
            for weight, place in zip(reversed(weights), flat.chunk(2), strict=True):
                weight.set_(place.view_as(weight))
        return self.second(self.first(x).tanh())


class Recurrent(nn.LSTM):
    def __init__(self):
        super().__init__(7, 7)

    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("block", [Flattening, Recurrent])
@pytest.mark.parametrize(("stage", "transport"), [(0, "auto"), (3, "auto"), (3, "collective")])
def test_weights_that_a_kernel_moves_still_learn(block, stage, transport, device):
    make = partial(Stack, block=block)
    model, plain = sharded(make, stage=stage, transport=transport).to(device), build(make)
    train_both(model, plain, steps=3, exact=False)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("stage", [0, 3])
def test_complex_parameters(stage, exact, like_nccl):
    class Spectral(nn.Linear):
        def __init__(self):
            super().__init__(7, 7, dtype=torch.complex64)

        def forward(self, x):
            return super().forward(x + 0j).abs()

    assert_trains_alike(partial(Stack, block=Spectral), stage=stage, bits=exact)


class Synchronised(Stack):
    """Runs some of its blocks, and between all of them a collective of its own."""

    def forward(self, x, running, collective):
        x = self.stem(x)
        for index, block in enumerate(self.blocks):
            x = (block(x) if running >> index & 1 else x).clone()
            x.register_hook(lambda _: collective())
            collective()
        return self.head(x).square().mean()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("functional", [False, True])
def test_ranks_may_diverge_around_their_own_collectives(functional, rank, device, request):
    if not functional:  # the stand-in can't see those
        request.getfixturevalue("like_nccl")
    model = sharded(Synchronised, transport="collective", reduce="sum")
    plain = build(Synchronised)

    def collective():
        total = torch.ones(1, device=device)  # backward has no default device
        if functional:
            total = torch.distributed._functional_collectives.all_reduce(total, "sum", world)
        else:
            dist.all_reduce(total)
        assert total.item() == 3

    world = dist.group.WORLD
    for step in range(8):
        model(data(rank), step + 3 * rank, collective).backward()
        for each in range(3):
            plain(data(each), step + 3 * each, lambda: None).backward()
    assert_same_gradients(model, plain)


@pytest.mark.ranks(3)
def test_a_subgroups_collective_has_one_place_among_the_prefetches(rank, like_nccl):
    pair = dist.new_group([0, 1])
    model = sharded(Synchronised, transport="collective")

    def collective():
        if rank < 2:
            dist.all_reduce(torch.ones(1), group=pair)

    with torch.no_grad(), mock.patch.object(torch.Tensor, "register_hook"):
        for running in 0b111, 0b111, 0b101 if rank else 0b111:
            found = model(data(0), running, collective)
        torch.testing.assert_close(found, build(Synchronised)(data(0), running, lambda: None))
