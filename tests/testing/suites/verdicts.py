"""Tests that end in every possible way, in this order. test_verdicts.py runs and reads them."""

import os
import sys
import time
import warnings

import library
import pytest
import torch
import torch.distributed as dist

from isoshard.runtime.errors import PeerError

pytestmark = pytest.mark.ranks(2)


@pytest.fixture(autouse=True)
def _record_process(record_property, rank):
    record_property(f"pid{rank}", os.getpid())


def test_skip(rank):
    if rank == 1:
        pytest.skip("not on this rank")
    dist.barrier()


def test_pass(rank):
    library.on_marked_ranks(rank)
    warnings.warn("a warning from the ranks", DeprecationWarning, stacklevel=1)
    print("said in an earlier test")
    dist.barrier()


def test_fail(rank):
    print("stdout of rank", rank)
    os.write(2, f"stderr of rank {rank}\n".encode())
    assert [rank, 7] == [0, 7]
    dist.barrier()


@pytest.mark.ranks(timeout=2)
def test_hang(rank):
    if rank == 1:
        print("last words")
        time.sleep(600)
    dist.barrier()


def test_crash(rank):
    if rank == 1:
        os.abort()
    dist.barrier()


def test_pass_again():
    dist.barrier()


@pytest.mark.ranks(3)
def test_more_ranks():
    dist.barrier()


def test_fail_everywhere():
    raise ValueError("on both ranks")


def test_fail_differently(rank):
    raise (ValueError, KeyError)[rank](f"from rank {rank}")


def test_only_peer_errors():
    raise PeerError("nobody knows")


def test_skip_does_not_hide_a_later_failure(rank):
    if rank == 0:
        pytest.skip("rank 0 has nothing to do")
    time.sleep(0.1)
    raise ValueError("rank 1 has")


@pytest.mark.xfail(strict=True, raises=ValueError)
def test_xfail_on_one_rank(rank):
    if rank == 1:
        raise ValueError


@pytest.mark.xfail(raises=ValueError)
def test_xfail_with_the_wrong_error(rank):
    raise (ValueError, KeyError)[rank]


@pytest.mark.xfail(strict=True)
def test_strict_xfail_that_passes():
    pass


@pytest.mark.xfail
def test_xpass():
    pass


def test_imperative_xfail():
    pytest.xfail("not yet")


def test_marked_xfail_by_conftest():
    raise ValueError


@pytest.mark.skip(reason="never started")
def test_skip_mark():
    os.abort()


@pytest.fixture
def broken_setup(rank):
    assert rank == 0, "in setup"


def test_setup_error(broken_setup):
    pass


@pytest.fixture
def broken_teardown(rank):
    yield
    assert rank == 0, "in teardown"


def test_teardown_error(broken_teardown):
    pass


def test_missing_fixture(no_such_fixture):
    pass


def test_subtest(subtests, rank):
    with subtests.test():
        assert rank == 0


def test_leaves_a_receive_pending(rank):
    if rank == 0:
        sys.pending = dist.irecv(torch.empty(1), 1)


@pytest.mark.parametrize("name", [os.urandom(4).hex()])
def test_random_id(name):
    pass


@pytest.mark.ranks(1)
def test_pass_at_last():
    dist.barrier()


@pytest.mark.accelerators(1000)
def test_needs_accelerators():
    pass
