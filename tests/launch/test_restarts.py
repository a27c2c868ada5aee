"""Which failures `spawn` and `elastic` start again after, and on which ranks."""

import errno
import json
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import isoshard
from isoshard.launch import rendezvous
from isoshard.launch.failure import Failure, RankError
from isoshard.launch.lease import Lease
from isoshard.launch.restarts import Standing
from isoshard.runtime.errors import AuditError, PeerError


def attempts(folder, ranks, faults, **options):
    """The devices of each attempt. In the nth, the ranks call the nth of `faults`."""

    def work():
        device, seen = int(os.environ["LOCAL_RANK"]), [None] * dist.get_world_size()
        number = len(list(folder.iterdir()))
        dist.all_gather_object(seen, device)
        if dist.get_rank() == 0:
            (folder / str(number)).write_text(json.dumps(seen))
        dist.barrier()
        if number < len(faults):
            faults[number](device)
        dist.barrier()
        return device

    last = isoshard.spawn(work, ranks, device="cpu", **options)
    history = [json.loads(path.read_text()) for path in sorted(folder.iterdir())]
    assert last == history[-1]
    return history


def send(signum, victim):
    return lambda device: device == victim and os.kill(os.getpid(), signum)


def throw(error):
    def fault(_):
        raise error

    return fault


def test_a_rank_that_is_lost_twice_sits_out_and_is_taken_back(tmp_path, capfd):
    faults = [send(signal.SIGKILL, 1), send(signal.SIGSTOP, 1), send(signal.SIGKILL, 0)]
    history = attempts(tmp_path, 3, faults, max_restarts=3, max_silence=0.2)
    assert history == [[0, 1, 2], [0, 1, 2], [0, 2], [0, 1, 2]]
    assert "Restart 2 of 3, with ranks 0, 2 of the first start" in capfd.readouterr().err


def test_a_rank_that_fails_an_audit_stays_out_and_the_rest_suit_the_layout(tmp_path):
    faults = [throw(AuditError("bad", [0])), throw(AuditError("bad", [0])), throw(AuditError("?"))]
    history = attempts(tmp_path, 4, faults, max_restarts=3, layout=isoshard.Layout(tensor=2))
    assert history == [[0, 1, 2, 3], [1, 2], [2, 3], [2, 3]]


@pytest.mark.parametrize(
    ("faults", "said"),
    [
        ([throw(ValueError("bad input"))], "bad input"),
        ([send(signal.SIGKILL, 0)] * 2, "killed by SIGKILL"),
        ([throw(AuditError("bad", [0]))], "tensor=2 with context=1 needs 2 ranks"),
    ],
)
def test_when_restarts_end(tmp_path, capfd, faults, said):
    with pytest.raises(RankError) as caught:
        attempts(tmp_path, 2, faults, max_restarts=1, layout=isoshard.Layout(tensor=2))
    assert said in str(caught.value) + capfd.readouterr().err
    assert len(list(tmp_path.iterdir())) == len(faults)


@pytest.mark.parametrize(
    ("error", "repeats"),
    [
        (FileNotFoundError(errno.ENOENT, "no data"), True),
        (OSError(errno.ENOSPC, "full"), True),
        (torch.OutOfMemoryError(), True),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), True),
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered"), False),
        (OSError(errno.ESTALE, "stale"), False),
        (PeerError("lost"), False),
    ],
)
def test_an_error_is_judged_by_its_cause(error, repeats):
    wrapped = RuntimeError("Can't go on")
    wrapped.__cause__ = error
    assert Failure.from_exception(0, wrapped).repeats == repeats


def test_ranks_that_are_left_on_one_device_still_share_it():
    def world(*slots):
        return rendezvous.World(len(slots), "", 0, "cuda", 1, slots=slots, available=2)

    assert world(0, 2).sharing
    assert not world(0, 1).sharing


def test_a_slot_that_fails_again_much_later_is_not_doubted():
    assert Standing.FAILED.after(5, failed=True) is Standing.DOUBTED
    assert Standing.FAILED.after(86400, failed=True) is Standing.FAILED


def test_a_lease_ends_a_process_that_is_stopped():
    def stop():
        Lease().renew(1)
        os.kill(os.getpid(), signal.SIGSTOP)

    with pytest.raises(RankError, match="killed by SIGKILL"):
        isoshard.spawn(stop, 1, device="cpu", timeout=60)


WORKER = """
import os, time, isoshard
from isoshard.runtime.errors import PeerError

def work():
    os.write(1, b"ran\\n")
    if os.environ["RANK"] == "0":
        raise PeerError("Another rank raised an exception in this forward pass.")
    time.sleep(0.2)
    raise ValueError("bad input")

isoshard.elastic(work)
"""


def test_torchrun_does_not_retry_one_ranks_bad_input(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    flags = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 2"
    command = [sys.executable, "-m", "torch.distributed.run", *flags.split(), "worker.py"]
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    ended = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (ended.stdout, ended.returncode) == ("ran\n" * 2, 1)
    assert "ValueError: bad input" in ended.stderr
