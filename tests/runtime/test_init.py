"""`init` and `mesh`: alone, under torchrun, and in a group that the user made."""

import os
import subprocess
import sys
import time

import pytest
import torch.distributed as dist

import isoshard
from isoshard.layout.axes import NAMES, fit
from isoshard.runtime.device import current_job

SCRIPT = """
import psutil, torch, isoshard
device = isoshard.init(device="cpu")
torch.manual_seed(0)
model = isoshard.shard(torch.nn.Linear(3, 5), mesh=isoshard.mesh(), exact=True)
with isoshard.microbatches(model, torch.arange(18.0).view(6, 3)) as share:
    for row in share:
        model(row).sum().backward()
assert model.weight.grad.full_tensor()[0].tolist() == [45, 51, 57]
listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
assert set(listening) <= {"127.0.0.1", "::1"}, listening
print(f"<{device} of {torch.distributed.get_world_size()}>", flush=True)
"""


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    environment = {**os.environ, **variables}
    return subprocess.run(command, capture_output=True, text=True, timeout=200, env=environment)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_script_runs_alone_and_under_torchrun(ranks, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    result = python(*(launcher if ranks > 1 else []), script)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(f"<cpu of {ranks}>") == ranks


def test_importing_loads_nothing_and_every_public_name_resolves():
    code = "import sys, isoshard; assert 'torch' not in sys.modules; from isoshard import *\n"
    code += "assert not {'transformers', 'peft', 'numba', 'torchao'} & set(sys.modules)"
    result = python("-c", code)
    assert result.returncode == 0, result.stderr


def test_half_a_launcher_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match=r"RANK.*torchrun"):
        isoshard.init()


@pytest.mark.parametrize(
    ("size", "rank"),
    [
        ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
        ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
        ("PMI_SIZE", "PMI_RANK"),
    ],
)
def test_the_tasks_of_srun_and_mpirun_are_one_job_or_refused(size, rank):
    def task():
        os.environ.update({size: os.environ.pop("WORLD_SIZE"), rank: os.environ.pop("RANK")})
        address = os.environ.pop("MASTER_ADDR")
        with pytest.raises(RuntimeError, match=r"started 2 tasks.*MASTER_ADDR.*WORLD_SIZE=1"):
            isoshard.init()
        os.environ["MASTER_ADDR"] = address
        isoshard.init()
        together = dist.get_rank(), dist.get_world_size()
        dist.barrier()
        dist.destroy_process_group()
        os.environ["WORLD_SIZE"] = "1"
        isoshard.init()
        return together, dist.get_world_size()

    assert isoshard.spawn(task, 2, device="cpu", process_group=False) == [((0, 2), 1), ((1, 2), 1)]


@pytest.mark.parametrize("late", [0, 1])
def test_a_restarted_rank_does_not_read_the_last_attempts_addresses(late):
    def attempts():
        for attempt in range(2):  # The store outlives both, as torchrun's does.
            time.sleep(0.3 * (attempt and os.environ["RANK"] == str(late)))
            isoshard.init(timeout=30)
            store = dist.group.WORLD.get_group_store()
            visits = store.add(f"visits of {dist.get_rank()}", 1)
            dist.barrier()
            dist.destroy_process_group()
        return visits

    assert isoshard.spawn(attempts, 2, device="cpu", process_group=False, timeout=60) == [1, 1]


@pytest.mark.ranks(4)
def test_a_group_is_adopted_and_meshes_have_four_named_axes(rank, device):
    world = dist.group.WORLD
    assert isoshard.init(timeout=77) == device
    assert dist.group.WORLD is world
    assert current_job().timeout.total_seconds() == 77
    mesh = isoshard.mesh(tensor=2)
    assert mesh.mesh_dim_names == ("replicate", "shard", "context", "tensor")
    assert list(mesh.get_coordinate()) == [0, rank // 2, 0, rank % 2]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((4, -1, 1, 1), "does not fit 6"),
        ((-1, -1, 1, 1), "Only one"),
        ((0, -1, 1, 1), "positive"),
        ((1, 2, 1, 1), "does not fit"),
    ],
)
def test_sizes_that_do_not_fit(sizes, message):
    with pytest.raises(ValueError, match=message):
        fit(6, dict(zip(NAMES[1:], sizes, strict=True)))
