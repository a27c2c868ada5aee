"""Which launcher's variables count, when one runs inside another."""

import itertools
import json
import os
import subprocess
import sys
from unittest import mock

import pytest

import isoshard
from isoshard.runtime import environment
from isoshard.runtime.environment import VARIABLES

REPORT = """
import json
from isoshard.runtime import environment
print(json.dumps([environment.launch(), environment.local_rank(), environment.on_one_host()]))
"""


def variables(launcher, *numbers):
    return dict(zip(VARIABLES[launcher], map(str, numbers), strict=False))


@pytest.fixture
def started(monkeypatch):
    """Pretend that each set of variables was added by one ancestor, outermost first."""

    def start(*layers, parent="python"):
        *ancestors, own = itertools.accumulate(layers, lambda old, new: old | new, initial={})
        parents = [mock.Mock(environ=each.copy) for each in reversed(ancestors)]
        parents[0].name.return_value = parent
        monkeypatch.setattr("psutil.Process.parents", lambda _: parents)
        with mock.patch.dict(os.environ, own, clear=True):
            launch = environment.launch()
            return launch and (launch.size, launch.rank, environment.local_rank())

    return start


@pytest.mark.parametrize(("outer", "inner"), list(itertools.permutations(VARIABLES, 2)))
def test_the_inner_launcher_counts(outer, inner, started):
    layers = variables(outer, 2, 1, 0), variables(inner, 16, 11, 3)
    assert started(*layers) == started(*layers, {}) == (16, 11, 3)


def test_launchers_that_set_each_others_variables(started):
    srun = variables("srun", 16, 11, 3)
    assert started(srun | variables("mpiexec", 16, 11), parent="slurmstepd") == (16, 11, 3)
    assert started(srun | variables("mpiexec", 2, 1, 0), parent="slurmstepd") == (16, 11, 3)
    assert started(variables("srun", 2, 1, 0) | variables("mpiexec", 16, 11, 3)) == (16, 11, 3)
    assert started(srun, variables("torchrun", 16, 11)) == (16, 11, 3)
    assert started(srun, {"LOCAL_RANK": "0"}) == (16, 11, 0)
    assert started({"WORLD_SIZE": "16"}, srun) == (16, 11, 3)
    assert started({"WORLD_SIZE": "1"}, srun)[0] == 1
    assert started(srun, variables("mpiexec", 1, 0, 0)) is None


def test_real_ancestors_tell_which_is_inside():
    outer = variables("torchrun", 16, 1, 1) | {"LOCAL_WORLD_SIZE": "16"}
    inner = [f"{name}={value}" for name, value in variables("mpirun", 16, 11, 3).items()]
    launcher = "import subprocess, sys; subprocess.run(sys.argv[1:])"
    command = [sys.executable, "-c", launcher, "env", *inner, sys.executable, "-c", REPORT]
    output = subprocess.check_output(command, env=os.environ | outer)
    assert json.loads(output) == [["mpirun", 16, 11], 3, False]


def test_spawned_ranks_do_not_see_an_outer_launcher(monkeypatch):
    outer = variables("mpiexec", 16, 11, 3)
    for name, value in outer.items():
        monkeypatch.setenv(name, value)
    left = isoshard.spawn(lambda: outer.keys() & os.environ.keys(), 1, process_group=False)
    assert left == [set()]
