"""A dead, stuck or failed rank is named on all the others, and all of them exit."""

import gc
import os
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.forking import fork
from support.graphs import install_graphs
from support.models import Stack
from support.nccl import Device
from support.parity import backward, sharded

import isoshard
from isoshard.transport import Group, links, open_transport, watchdog


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_leaving_a_child(*_):
    if os.fork() == 0:
        time.sleep(600)  # until `spawn` ends the rank's process group
    die()


def dawdle(*_):
    time.sleep(600)


def fail(*_):
    raise ValueError("bad batch")


def as_a_script(folder, program, *args):
    """Run `program` as Python runs a script. Return its exit status and its last output.

    `spawn` ends all ranks when one dies, so each runs in a child of its own.
    """
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if (child := fork()) == 0:
        sys.stderr = (folder / f"{rank}.txt").open("w", buffering=1)
        try:
            program(rank, ranks, *args)
        except BaseException as error:
            sys.last_value = error
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
        threading._shutdown()
        if dist.is_initialized():
            dist.destroy_process_group()
        os._exit(int(hasattr(sys, "last_value")))
    if rank == ranks - 1 and dawdle in args:
        while len(list(folder.glob("*.done"))) < ranks - 1:
            time.sleep(0.05)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    (folder / f"{rank}.done").touch()
    return status, (folder / f"{rank}.txt").read_text()


def outcomes(ranks, folder, program, *args, **options):
    """What each rank said. All but the last, which is at fault, must have exited with status 1."""
    found = isoshard.spawn(
        as_a_script, ranks, folder, program, *args, process_group=False, timeout=100, **options
    )
    assert [status for status, _ in found[:-1]] == [1] * (ranks - 1), found
    return [said for _, said in found]


def train(rank, ranks, fault, transport, one_host):
    isoshard.init()
    if not one_host:
        links.host_identity = lambda: str(rank)
    model = sharded(Stack, transport=transport, mesh=isoshard.mesh(replicate=ranks // 2))
    backward(model, 0)
    if fault is dawdle:
        isoshard.init(timeout=3)
    if rank == ranks - 1:
        model.blocks[1].register_full_backward_hook(fault)
    backward(model, 0)


@pytest.mark.parametrize(
    ("fault", "transport", "one_host"),
    [(die, "shared", True), (die, "collective", False), (die_leaving_a_child, "p2p", True)],
)
def test_a_killed_rank_is_named_long_before_the_timeout(fault, transport, one_host, tmp_path):
    for said in outcomes(4, tmp_path, train, fault, transport, one_host, device="cpu")[:-1]:
        assert said.startswith("PeerError: Lost rank 3:")


@pytest.mark.parametrize(("transport", "one_host"), [("auto", True), ("p2p", False)])
def test_a_stuck_rank_is_named_at_the_timeout_with_its_line(transport, one_host, tmp_path):
    said, _ = outcomes(2, tmp_path, train, dawdle, transport, one_host)
    assert "3 s for a stuck peer: rank 1 is at" in said
    assert "in dawdle()" in said


def replay(rank, ranks):
    """The last rank dies after a replay, and the other replays again."""
    hurry()
    device = isoshard.init()
    graphs = install_graphs(device, pytest.MonkeyPatch())
    model, x = sharded(Stack, transport="collective"), torch.ones(1, 7, device=device)

    def step():
        isoshard.forward_backward(model, [x] * ranks, torch.nn.Module.__call__, graph=True)

    for _ in range(4):
        model.zero_grad()
        step()
    assert graphs.replays() == 1
    model.zero_grad()
    if rank == ranks - 1:
        die()
    step()


def test_a_rank_that_dies_between_replays_is_named(tmp_path):
    said, _ = outcomes(2, tmp_path, replay)
    assert "PeerError" in said and "Lost rank 1:" in said


def read_our_result(carrier, tensor):
    carrier.all_reduce(tensor).wait()
    print("went on with", tensor.item(), file=sys.stderr)


def synchronize_their_collective(carrier, tensor):
    dist.all_reduce(tensor)
    torch.get_device_module(tensor.device).synchronize()
    print("went on", file=sys.stderr)


def leave(carrier, tensor):
    carrier.all_reduce(tensor).wait()


def run_ahead(rank, ranks, fault, survivor, one_host, stack=ExitStack()):  # noqa: B008
    """The last rank meets `fault`, while the others' hosts run ahead of their devices."""
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"  # as torchrun does
    device = isoshard.init()
    if not one_host:
        links.host_identity = lambda: str(rank)
    stand_in = stack.enter_context(Device().installed()) if device.type == "cpu" else mock.Mock()
    carrier = open_transport("auto", range(ranks), device, "test")
    tensor = torch.ones(1, device=device)
    carrier.all_reduce(tensor).wait()
    dist.all_reduce(tensor)
    assert carrier.group.any(tensor.item() == ranks**2)
    stand_in.runs_ahead = True
    if fault is dawdle:
        isoshard.init(timeout=3)
    if rank == ranks - 1:
        if fault is fail:  # with a transfer that nobody joins, as a prefetch would be
            carrier.all_reduce(tensor).wait()
        fault()
    survivor(carrier, tensor)


@pytest.mark.parametrize(
    ("fault", "survivor", "one_host", "verdict"),
    [
        (die, read_our_result, True, "Lost rank 2: it has exited"),
        (die, leave, False, "Lost rank 2: it has exited"),
        (dawdle, synchronize_their_collective, True, "3 s for a stuck peer: rank 2 is at"),
        (fail, synchronize_their_collective, True, "Lost rank 2: it raised ValueError: bad batch"),
    ],
)
def test_a_host_that_runs_ahead_is_stopped_wherever_it_blocks(
    fault, survivor, one_host, verdict, tmp_path
):
    *survivors, culprit = outcomes(3, tmp_path, run_ahead, fault, survivor, one_host)
    for said in survivors:
        assert said.startswith("PeerError") and verdict in said and "garbage" in said
    assert fault is not fail or culprit == "ValueError: bad batch\n"


def hurry():
    watchdog.TICK_SECONDS, watchdog.PATIENCE_SECONDS, watchdog.EXIT_SECONDS = 0.05, 0.1, 1


def pause(rank, ranks, on_device, fault, stack=ExitStack()):  # noqa: B008
    """The last rank evaluates while the other waits on a patient group, and later gets stuck."""
    hurry()
    isoshard.init(device="cpu")
    stand_in = stack.enter_context(Device().installed())
    group, patient = Group.of(range(ranks)), dist.new_group(timeout=timedelta(hours=1))
    stand_in.runs_ahead = True
    dist.all_reduce(torch.ones(1), group=patient)
    isoshard.init(timeout=0.5)
    time.sleep(1.5 * rank)
    dist.all_reduce(torch.ones(1), group=patient)
    if on_device:
        torch.cpu.synchronize()
    group.any(True)
    print("paused", file=sys.stderr)
    if rank:
        fault()
    dist.all_reduce(torch.ones(1))
    torch.cpu.synchronize()


@pytest.mark.parametrize("on_device", [True, False])
def test_a_groups_longer_timeout_holds_until_its_ranks_meet_again(on_device, tmp_path):
    said, _ = outcomes(2, tmp_path, pause, on_device, dawdle, device="cpu")
    assert said.startswith("paused\nPeerError") and "0.5 s for a stuck peer: rank 1" in said


def break_the_network(rank, ranks, stack=ExitStack()):  # noqa: B008
    """Both ranks live, and only the backend knows. Then it blocks the exit."""
    hurry()
    isoshard.init(device="cpu")
    stand_in = stack.enter_context(Device().installed())
    open_transport("auto", range(ranks), torch.device("cpu"), "test").connect()
    stand_in.enqueue(mock.Mock(wait=stand_in.aborted.wait))
    dist.destroy_process_group = dawdle
    Group.of(range(ranks)).any(True)
    dist.ProcessGroupGloo.get_error = lambda _: torch._C._distributed_c10d.ErrorType.COMM_ERROR
    torch.cpu.synchronize()


def test_an_error_of_the_backend_ends_the_job_even_if_the_exit_blocks(tmp_path):
    options = {"process_group": False, "device": "cpu", "timeout": 100}
    for status, said in isoshard.spawn(as_a_script, 2, tmp_path, break_the_network, **options):
        assert status in (1, -signal.SIGALRM) and "(the backend lost a connection)" in said


def look_at_the_main_thread_amid_garbage():
    watcher = mock.Mock(_progress=0)
    for allocations in range(1, 12):  # so that a collection is due at each point of the look
        gc.collect(0)
        gc.set_threshold(allocations)
        cycle = [threading.local()]  # freeing one takes the lock on the list of threads
        cycle.append(cycle)
        del cycle
        watchdog.Watchdog._position(watcher)
    return gc.isenabled()


def test_the_watchdog_does_not_deadlock_with_the_garbage_collector():
    look = look_at_the_main_thread_amid_garbage
    assert isoshard.spawn(look, 1, device="cpu", process_group=False, timeout=20) == [True]


def finish_at_different_times(rank, ranks):
    """Rank 0's device is busy for long after its peer has finished."""
    with Device().installed() as stand_in:
        Group.of(range(ranks))
        watchdog.TICK_SECONDS, watchdog.PATIENCE_SECONDS = 0.05, 0.1
        if rank == 0:
            stand_in.enqueue(mock.Mock(wait=lambda: time.sleep(3)))
            stand_in.aborted.wait(3)


def test_a_peer_that_has_finished_is_not_lost(tmp_path):
    found = isoshard.spawn(
        as_a_script, 2, tmp_path, finish_at_different_times, process_group=False, device="cpu"
    )
    assert found == [(0, "")] * 2


def outlive_the_store(rank, ranks, folder, fault):
    """Rank 0 serves the store, as under srun, and ends first."""
    os.dup2(sys.stderr.fileno(), 2)  # torch logs there
    launcher, _, _ = next(dist.rendezvous("env://"))
    if rank == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        launcher.set("port", str(port := listener.getsockname()[1]))
        options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        store = dist.TCPStore("127.0.0.1", port, is_master=True, **options)
    else:
        store = dist.TCPStore("127.0.0.1", int(launcher.get("port")))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    group = Group.of(range(ranks))
    while rank and not (folder / "0.done").exists():
        time.sleep(0.05)
    if fault:
        group.any(True) if rank else fault()


@pytest.mark.parametrize("fault", [None, fail])
def test_ranks_that_outlive_the_store_say_only_what_happened_to_rank_0(fault, tmp_path):
    arguments = tmp_path, outlive_the_store, tmp_path, fault
    found = isoshard.spawn(as_a_script, 3, *arguments, process_group=False, device="cpu")
    for status, said in found[1:]:
        if fault:
            assert said.startswith("PeerError: Lost rank 0: it raised ValueError: bad batch")
        else:
            assert (status, said) == (0, "")


@pytest.mark.ranks(2)
def test_a_rank_that_never_joins_a_group_is_named(rank):
    dist.barrier()
    isoshard.init(timeout=0.06)
    if rank == 0:
        with pytest.raises(isoshard.runtime.errors.PeerError, match="rank 1 did not join"):
            Group.of(range(2))
