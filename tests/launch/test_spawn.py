import ctypes
import importlib.util
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import isoshard
from isoshard.launch import rendezvous
from isoshard.launch.failure import Failure
from isoshard.launch.launcher import Launcher
from isoshard.runtime import c10d
from isoshard.runtime.errors import PeerError
from isoshard.testing import RankError


def spawn(fn, ranks, *args, **options):
    return isoshard.spawn(fn, ranks, *args, device="cpu", **options)


def failure_of(fn, ranks=2, **options):
    with pytest.raises(RankError) as caught:
        spawn(fn, ranks, **options)
    return caught.value


def total(value):
    tensor = torch.tensor(value)
    dist.all_reduce(tensor)
    return tensor.item()


@pytest.mark.parametrize("ranks", [1, 3])
def test_returns_each_ranks_result_in_order(ranks):
    offset = 10
    results = spawn(lambda scale: (dist.get_rank() + offset, total(scale)), ranks, 2)
    assert results == [(rank + offset, 2 * ranks) for rank in range(ranks)]


def test_a_function_may_use_dist_beside_an_attribute_named_config():
    importlib.import_module("torch.distributed.config")
    model = SimpleNamespace(config=5)
    assert spawn(lambda: model.config + dist.get_rank(), 1) == [5]


WIDTH, DEPTH, unsendable = 3, 4, threading.Lock()


def test_globals_that_only_a_class_body_uses_travel_too():
    def build():
        class Config:
            width: int = WIDTH
            unsendable = 5
            heads = unsendable

            class Inner:
                DEPTH = DEPTH

        return Config.width, Config.Inner.DEPTH, Config.heads

    assert spawn(build, 1) == [(3, 4, 5)]


def test_tensors_travel_by_value_and_may_be_large():
    given = torch.zeros(2_000_000)
    first, second = spawn(lambda tensor: tensor.add_(dist.get_rank() + 1), 2, given)
    assert (given.max(), first.min(), second.min()) == (0, 1, 2)
    assert not first.is_shared()


def test_init_adopts_the_group():
    def adopt():
        group = dist.group.WORLD
        return isoshard.init(), dist.group.WORLD is group

    assert spawn(adopt, 2) == [(torch.device("cpu"), True)] * 2


def test_ranks_can_make_the_group_from_the_launcher_variables():
    def script():
        assert not dist.is_initialized()
        dist.init_process_group("gloo")
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        return total(1), [os.environ[name] for name in names]

    results = spawn(script, 2, process_group=False)
    assert results == [(2, ["0", "0", "2", "2"]), (2, ["1", "1", "2", "2"])]


def test_ranks_have_the_callers_environment_and_folder_as_of_the_call(monkeypatch, tmp_path):
    spawn(os.getpid, 1)
    monkeypatch.setenv("SET_AFTER_THE_SERVER_STARTED", "yes")
    monkeypatch.chdir(tmp_path)
    seen = spawn(lambda: (os.environ["SET_AFTER_THE_SERVER_STARTED"], os.getcwd()), 1)
    assert seen == [("yes", str(tmp_path))]


def test_threads_do_not_follow_the_rank_count(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert spawn(torch.get_num_threads, 1) + spawn(torch.get_num_threads, 2) == [1, 1, 1]
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert spawn(torch.get_num_threads, 1) == [2]
    assert spawn(torch.get_num_threads, 1, threads=3) == [3]


def test_forked_ranks_draw_different_random_numbers():
    first, second = spawn(lambda: (torch.rand(4).tolist(), np.random.rand(), random.random()), 2)
    assert all(ours != theirs for ours, theirs in zip(first, second, strict=True))


def test_runs_code_from_a_module_that_is_not_on_the_path(tmp_path, monkeypatch):
    (tmp_path / "recipe.py").write_text("SCALE = 7\ndef scaled(x):\n    return SCALE * x\n")
    spec = importlib.util.spec_from_file_location("recipe", tmp_path / "recipe.py")
    monkeypatch.setitem(sys.modules, "recipe", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert spawn(module.scaled, 1, 6) == [42]


def test_output_reaches_the_callers_streams_in_whole_lines(capfd):
    def talk():
        print("out", end=" ")
        dist.barrier()
        print(dist.get_rank())
        print("err", end="", file=sys.stderr)

    spawn(talk, 2)
    output = capfd.readouterr()
    assert (sorted(output.out.splitlines()), output.err) == (["out 0", "out 1"], "errerr")


def test_the_store_is_private_and_ranks_listen_only_on_loopback():
    def exposure(caller):
        store = c10d.root_store(dist.group.WORLD.get_group_store())
        modes = [
            os.stat(each).st_mode & 0o777 for each in (os.path.dirname(store.path), store.path)
        ]
        port = int(os.environ["MASTER_PORT"])
        served = [
            each for each in psutil.Process(caller).net_connections() if each.laddr.port == port
        ]
        return modes, *(
            {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
            for sockets in (served, psutil.Process().net_connections())
        )

    assert spawn(exposure, 2, os.getpid()) == [([0o700, 0o600], *[{"127.0.0.1"}] * 2)] * 2


@pytest.mark.parametrize("method", [None, "env://", "tcp://{MASTER_ADDR}:{MASTER_PORT}"])
def test_a_group_made_from_the_variables_uses_the_private_store(method):
    def join():
        rank, url = int(os.environ["RANK"]), method and method.format(**os.environ)
        dist.init_process_group("gloo", url, rank=rank, world_size=2)
        return total(1), type(c10d.root_store(dist.group.WORLD.get_group_store())).__name__

    assert spawn(join, 2, process_group=False) == [(2, "FileStore")] * 2


def test_a_program_that_a_rank_starts_joins_without_serving_a_store():
    program = """if True:
        import os, psutil, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        ports = {c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"}
        print(dist.get_world_size(), int(os.environ["MASTER_PORT"]) in ports)
    """

    def start():
        return subprocess.check_output([sys.executable, "-c", program], text=True).split()[-2:]

    assert spawn(start, 2, process_group=False) == [["2", "False"]] * 2


def test_no_other_process_can_start_that_store(tmp_path):
    with rendezvous.private_store(str(tmp_path)) as (_, port):
        with socket.create_connection(("127.0.0.1", port), timeout=60) as caller:
            assert caller.recv(1) == b""


def test_a_rank_that_names_another_port_serves_it():
    def join():
        with mock.patch.object(sys.modules["torch.distributed.rendezvous"], "TCPStore") as store:
            next(dist.rendezvous("tcp://127.0.0.1:1", 0, 1))
        return store.call_args.kwargs["is_master"]

    assert spawn(join, 1, process_group=False) == [True]


def test_calls_from_several_threads_do_not_meet():
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda value: spawn(total, 2, value), [1, 2, 3]))
    assert results == [[2, 2], [4, 4], [6, 6]]


def test_a_rank_finishes_its_threads_and_leaves_no_process(tmp_path):
    def start_things():
        threading.Timer(0.2, (tmp_path / "saved").touch).start()
        return os.getpid(), subprocess.Popen(["sleep", "600"]).pid

    ((rank, child),) = spawn(start_things, 1)
    assert (tmp_path / "saved").exists()
    assert not psutil.pid_exists(rank)
    deadline = time.monotonic() + 30
    while running(child):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_an_exception_is_blamed_on_its_rank_and_not_on_those_who_waited():
    def work():
        if dist.get_rank() == 1:
            raise KeyError("the real cause")
        dist.barrier()

    error = failure_of(work, 3)
    assert (error.rank, error.signal, error.timeout) == (1, None, None)
    assert str(error).startswith("Rank 1 raised KeyError: 'the real cause'\n")
    assert f'"{__file__}", line' in error.traceback
    assert 'raise KeyError("the real cause")' in error.traceback
    assert [each.rank for each in error.failures if not each.lost_peer] == [1]
    assert isinstance(error.__cause__, KeyError)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_peer_error_is_not_blamed_even_if_it_comes_first():
    def work():
        if dist.get_rank() == 0:
            raise PeerError("rank 1 is gone")
        try:
            dist.barrier()
        except RuntimeError:
            raise ValueError("later, but the cause") from None

    assert failure_of(work).rank == 1


def test_a_crash_names_the_rank_the_signal_and_the_line():
    def work():
        if dist.get_rank() == 1:
            ctypes.string_at(0)
        dist.barrier()

    error = failure_of(work)
    assert (error.rank, error.signal) == (1, signal.SIGSEGV)
    assert str(error).startswith("Rank 1 was killed by SIGSEGV")
    assert "ctypes.string_at(0)" in error.stacks[1]


def test_a_timeout_shows_every_stack_even_under_a_held_gil():
    def work():
        if dist.get_rank() == 1:
            ctypes.PyDLL(None).system(b"sleep 600")
        elif dist.get_rank() == 0:
            dist.recv(torch.empty(1), 1)

    error = failure_of(work, 3, timeout=timedelta(seconds=2))
    assert (error.rank, error.timeout, sorted(error.stacks)) == (None, 2, [0, 1])
    assert "dist.recv(" in error.stacks[0]
    assert "sleep 600" in error.stacks[1]
    assert "Rank 2 had finished." in str(error)


def test_a_busy_rank_is_ended_when_another_fails(monkeypatch, tmp_path):
    monkeypatch.setattr("isoshard.launch.supervisor._GRACE_SECONDS", 0.1)

    def work():
        (tmp_path / str(os.getpid())).touch()
        dist.barrier()
        return 1 / 0 if dist.get_rank() else time.sleep(600)

    assert failure_of(work).rank == 1
    assert [psutil.pid_exists(int(file.name)) for file in tmp_path.iterdir()] == [False, False]


def test_waiting_for_a_rank_that_has_returned_is_an_error_not_a_hang():
    def work():
        sys.modules["isoshard.launch.spawn"]._LINGER_SECONDS = 0.1
        if dist.get_rank() == 0:
            dist.barrier()

    error = failure_of(work)
    assert error.rank is None
    assert "Rank 1 had finished." in str(error)


def test_exiting_is_success_only_with_status_zero():
    assert spawn(sys.exit, 1, 0) == [None]
    assert "SystemExit: 3" in str(failure_of(lambda: sys.exit(3), 1))
    assert "exited with status 0 before" in str(failure_of(lambda: os._exit(0), 1))


def test_what_cannot_be_pickled_is_named():
    with pytest.raises(TypeError, match=r"cannot be sent to the ranks.*lock"):
        spawn(print, 1, threading.Lock())
    assert "result cannot be sent back" in str(failure_of(lambda: threading.Lock(), 1))

    def raise_unpicklable():
        raise ValueError("holds a lock", threading.Lock())

    assert "holds a lock" in failure_of(raise_unpicklable, 1).traceback


def test_ranks_are_ended_and_the_next_call_works_if_the_server_is_killed():
    def kill_server():
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)

    assert failure_of(kill_server, 1).signal == signal.SIGKILL
    assert spawn(total, 2, 1) == [2, 2]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import missing_module", "No module named 'missing_module'"),
        ("import threading\nthreading.Timer(600, print).start()", "preloaded starts a thread"),
    ],
)
def test_a_module_that_cannot_be_preloaded_is_named(source, message, tmp_path, monkeypatch):
    (tmp_path / "preloaded.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("isoshard.launch.launcher._PRELOAD", ())
    with Launcher(["preloaded"]), pytest.raises(RuntimeError, match=message):
        spawn(print, 1)


def test_too_few_accelerators_mean_cpu_ranks_and_a_warning(monkeypatch):
    monkeypatch.setattr("isoshard.launch.rendezvous.accelerators", lambda: ("xpu", 2))
    assert Launcher().choose_device(2) == "xpu"
    with pytest.warns(UserWarning, match="this host has 2, so they run on CPU"):
        assert Launcher().choose_device(3) == "cpu"
    with pytest.raises(ValueError, match="3 in all, and this host has 2"):
        isoshard.spawn(print, 3, device="xpu")
    with pytest.raises(ValueError, match="has no cuda device"):
        isoshard.spawn(print, 1, device="cuda")


def test_ranks_share_devices_if_the_accelerator_is_named(monkeypatch):
    monkeypatch.setattr("isoshard.launch.rendezvous.accelerators", lambda: ("cuda", 2))

    def variables(ranks, device, *names):
        def read():
            return [os.environ.get(name) for name in names]

        return isoshard.spawn(read, ranks, device=device, process_group=False)

    with pytest.warns(UserWarning, match="'cuda' to have them share"):
        assert Launcher().choose_device(3) == "cpu"
    places = variables(3, "cuda", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    assert places == [["0", "2", "0"], ["1", "2", "0"], ["0", "1", "1"]]
    assert len({host for (host,) in variables(3, "cuda", "NCCL_HOSTID")}) == 3
    assert variables(2, "cuda", "LOCAL_RANK", "NCCL_HOSTID") == [["0", None], ["1", None]]


def test_cpu_ranks_see_no_accelerator(monkeypatch):
    monkeypatch.setattr("isoshard.launch.rendezvous.accelerators", lambda: ("cuda", 1))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    seen = spawn(lambda: (os.environ["CUDA_VISIBLE_DEVICES"], torch.accelerator.is_available()), 1)
    assert seen == [("", False)]


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((2, print), {}, TypeError, "a function and then a rank count"),
        ((print, 0), {}, ValueError, "ranks must be between 1 and 256"),
        ((print, 257), {}, ValueError, "ranks must be between 1 and 256"),
        ((print, 2.0), {}, TypeError, "ranks must be an integer"),
        ((print, 2), {"threads": 0}, ValueError, "threads must be at least 1"),
        ((print, 2), {"timeout": 0}, ValueError, "timeout must be positive"),
        ((print, 2), {"timeout": float("nan")}, ValueError, "timeout must be positive"),
        ((print, 2), {"timeout": "5"}, TypeError, "timeout must be a number"),
    ],
)
def test_bad_arguments_are_refused(arguments, options, error, message):
    with pytest.raises(error, match=message):
        isoshard.spawn(*arguments, **options)


@pytest.mark.parametrize(
    ("error", "lost_peer"),
    [
        (RuntimeError("[gloo/transport/tcp/pair.cc:553] Connection closed by peer"), True),
        (RuntimeError("[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 5ms"), True),
        (dist.DistBackendError("NCCL error: remote process exited"), True),
        (RuntimeError("ProcessGroupGloo::allgather: invalid tensor size"), False),
        (ConnectionResetError("Connection reset by peer"), False),
        (AssertionError("expected gloo to say 'closed by peer'"), False),
    ],
)
def test_which_errors_mean_a_lost_peer(error, lost_peer):
    assert Failure.from_exception(0, error).lost_peer == lost_peer
