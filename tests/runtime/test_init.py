"""`init` and `mesh`: alone, under torchrun, and in a group that the user made."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import isoshard
from isoshard.runtime.device import current_job
from isoshard.runtime.mesh import fit

SCRIPT = """
import psutil, torch, isoshard
device = isoshard.init()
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


@pytest.mark.ranks(4)
def test_a_group_is_adopted_and_meshes_have_four_named_axes(rank):
    world = dist.group.WORLD
    assert isoshard.init(timeout=77) == torch.device("cpu")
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
        fit(6, sizes)
