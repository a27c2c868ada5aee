"""Marks, options and the choice of device, on a pretend host and with no processes."""

import pytest

from isoshard.testing.verdict import ItemVerdict
from isoshard.testing.warm import WarmRanks

SUITE = """
import pytest
from isoshard.testing import DistributedTest

@pytest.mark.ranks(2, 3)
def test_anywhere(): ...

@pytest.mark.ranks(2, device="cpu", timeout=7, threads=4)
def test_on_cpu(): ...

@pytest.mark.ranks(3)
@pytest.mark.accelerators(3)
def test_needs_three(): ...

class TestNccl(DistributedTest):
    world_size = [2, 3]
    backend = "nccl"

    def test_backend(self): ...
"""


@pytest.fixture
def worlds(monkeypatch):
    """What each test would run on, on a host with two CUDA devices."""
    worlds = {}

    def run(pool, item, nextitem, asked, timeout):
        worlds[item.name] = pool._world(asked, "", 0, timeout)
        return ItemVerdict(item, [], None, [])

    monkeypatch.setattr("isoshard.launch.rendezvous.accelerators", lambda: ("cuda", 2))
    monkeypatch.setattr("isoshard.launch.launcher.Launcher.warm_up", lambda _: None)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(WarmRanks, "run", run)
    return worlds


@pytest.fixture
def run(pytester, worlds):
    def run(source, *arguments):
        pytester.makepyfile(source)
        return pytester.runpytest_inprocess("-p", "isoshard.testing.plugin", "-rsf", *arguments)

    return run


def test_too_few_accelerators_mean_cpu_ranks_and_the_summary_says_so(run, worlds):
    result = run(SUITE, "-o", "ranks_timeout=11")
    result.assert_outcomes(passed=5, skipped=1)
    assert {name: (each.device, each.backend) for name, each in worlds.items()} == {
        "test_anywhere[ranks2]": ("cuda", None),
        "test_anywhere[ranks3]": ("cpu", None),
        "test_on_cpu": ("cpu", None),
        "test_backend[ranks2]": ("cuda", "nccl"),
        "test_backend[ranks3]": ("cpu", None),
    }
    assert (worlds["test_on_cpu"].timeout, worlds["test_on_cpu"].threads) == (7, 4)
    assert worlds["test_anywhere[ranks2]"].timeout == 11
    result.stdout.fnmatch_lines(
        [
            "isoshard: 2 tests ran on CPU ranks: this host has 2 cuda devices.",
            "SKIPPED*test_too_few*py:*: needs 3 accelerators, and this host has 2 cuda devices",
        ]
    )


def test_strict_fails_a_skip_and_a_fall_back(run, worlds):
    result = run(SUITE, "--ranks-strict")
    result.assert_outcomes(passed=3, failed=3)
    result.stdout.fnmatch_lines(["--ranks-strict: this test would run on CPU*", "*needs 3 acc*"])


def test_forcing_cpu_is_no_fall_back(run, worlds):
    result = run(SUITE, "--ranks-device=cpu", "--ranks-strict", "-k", "not three")
    result.assert_outcomes(passed=5)
    assert {each.device for each in worlds.values()} == {"cpu"}
    result.stdout.no_fnmatch_line("*ran on CPU*")


def test_forcing_an_accelerator_shares_devices(run, worlds):
    run(SUITE, "--ranks-device=cuda").assert_outcomes(passed=5, skipped=1)
    two, three = worlds["test_backend[ranks2]"], worlds["test_backend[ranks3]"]
    assert (two.sharing, three.sharing, three.device, three.backend) == (
        False,
        True,
        "cuda",
        "nccl",
    )


def test_a_mark_that_names_the_accelerator_shares_devices(run, worlds):
    run("import pytest\n@pytest.mark.ranks(3, device='cuda')\ndef test(): ...")
    assert worlds["test"].sharing


def test_forcing_an_accelerator_that_cannot_be_shared_never_falls_back(run, monkeypatch):
    monkeypatch.setattr("isoshard.launch.rendezvous._SHARING", {})
    result = run(SUITE, "--ranks-device=cuda")
    result.assert_outcomes(passed=3, failed=2, skipped=1)
    result.stdout.fnmatch_lines(["--ranks-device=cuda: *3 in all, and this host has 2*"])


def test_the_options_govern_spawn_too(run):
    result = run("import isoshard\ndef test(): isoshard.spawn(print, 3)", "--ranks-strict")
    result.stdout.fnmatch_lines(["--ranks-strict: this test would run on CPU*"])


@pytest.mark.parametrize(
    ("mark", "message"),
    [
        ("ranks", "give at least one rank count"),
        ("ranks(0)", "a rank count must be between 1 and 256, not 0"),
        ("ranks('2')", "a rank count must be an integer"),
        ("ranks(2, timeout=-1)", "timeout must be positive"),
        ("ranks(2, timeuot=1)", "'timeuot' is not one of timeout, threads"),
        ("ranks(2, device='gpu')", "'gpu' is not a device type"),
        ("accelerators(0)", "must be at least 1"),
        ("parametrize('x', [pytest.param(1, marks=pytest.mark.ranks(1, 2))])", "only one rank"),
    ],
)
def test_a_bad_mark_is_explained(run, mark, message):
    argument = "x" * mark.startswith("parametrize")
    result = run(f"import pytest\n@pytest.mark.{mark}\ndef test({argument}): ...")
    assert result.ret != pytest.ExitCode.OK
    assert message in result.stdout.str()


def test_a_bad_timeout_option_is_explained(run):
    assert "ranks_timeout must be a positive" in run(SUITE, "-oranks_timeout=soon").stderr.str()
