"""One pytest session whose tests end in every possible way."""

import json
from pathlib import Path

import pytest

LIBRARY = """\
def on_marked_ranks(rank):
    if rank == 0:
        return "first"
    return "second"

def in_spawn():
    return "spawned"

def never():
    return "never"
"""
SPAWNING = """
import isoshard, library

def test_spawn():
    assert isoshard.spawn(library.in_spawn, 2) == ["spawned"] * 2

def check_in_spawn():
    found = [1, 2]
    assert found == [1, 3]

def test_spawn_fails():
    isoshard.spawn(check_in_spawn, 1)
"""
CONFTEST = """
def pytest_collection_modifyitems(items):
    for item in items:
        if item.name == "test_marked_xfail_by_conftest":
            item.add_marker(pytest.mark.xfail)
"""
INI = """
[pytest]
addopts = --cov=library --cov-branch --cov-report=json --junitxml=junit.xml
filterwarnings =
    error
    default:a warning from the ranks
"""


@pytest.fixture(scope="module")
def session(start_pytest):
    files = {
        "test_all.py": (Path(__file__).parent / "suites" / "verdicts.py").read_text(),
        "test_spawning.py": SPAWNING,
        "library.py": LIBRARY,
        "conftest.py": CONFTEST,
        "pytest.ini": INI,
    }
    return start_pytest(files).finish()


def text(session, name):
    return session.reports[name][0]["text"]


def test_each_verdict_is_right(session):
    expected = {
        "test_skip": ["skipped"],
        "test_pass": ["passed"],
        "test_fail": ["failed"],
        "test_hang": ["failed"],
        "test_crash": ["failed"],
        "test_pass_again": ["passed"],
        "test_more_ranks": ["passed"],
        "test_fail_everywhere": ["failed"],
        "test_fail_differently": ["failed"],
        "test_only_peer_errors": ["failed"],
        "test_skip_does_not_hide_a_later_failure": ["failed"],
        "test_xfail_on_one_rank": ["xfailed"],
        "test_xfail_with_the_wrong_error": ["failed"],
        "test_strict_xfail_that_passes": ["failed"],
        "test_xpass": ["xpassed"],
        "test_imperative_xfail": ["xfailed"],
        "test_marked_xfail_by_conftest": ["xfailed"],
        "test_skip_mark": ["skipped"],
        "test_setup_error": ["error"],
        "test_teardown_error": ["error", "passed"],
        "test_missing_fixture": ["error"],
        "test_subtest": ["failed"],
        "test_leaves_a_receive_pending": ["passed"],
        "test_random_id": ["failed"],
        "test_pass_at_last": ["passed"],
        "test_needs_accelerators": ["skipped"],
        "test_spawn": ["passed"],
        "test_spawn_fails": ["failed"],
    }
    assert {name: sorted(session.categories(name)) for name in session.reports} == expected
    assert session.process.returncode == pytest.ExitCode.TESTS_FAILED


def test_the_failing_ranks_assertion_comes_first_with_introspection(session):
    report, _, others = text(session, "test_fail").partition("Other ranks")
    assert report.startswith("Rank 1 of 2 failed:")
    assert "At index 0 diff: 1 != 0" in report
    assert "closed by peer" not in report
    assert "Rank 0 only lost a peer" in others or "Rank 0 had not finished" in others
    assert "dist.barrier()" in others
    assert "FAILED test_all.py::test_fail - [rank 1] assert" in session.output


def test_each_ranks_output_is_shown_with_its_own_test(session):
    sections = session.reports["test_fail"][0]["sections"]
    for rank in (0, 1):
        assert sections[f"Captured stdout [rank {rank}] call"] == f"stdout of rank {rank}\n"
        assert f"stderr of rank {rank}\n" in sections[f"Captured stderr [rank {rank}] call"]
    assert "last words\n" in session.reports["test_hang"][0]["sections"].values()
    assert "said in an earlier test" not in session.output


def test_a_hang_shows_every_ranks_stack(session):
    summary, first, second = text(session, "test_hang").split("\n\n")
    assert summary == "Timed out: ranks 0-1 did not finish in 2 s."
    assert first.startswith("Rank 0") and "dist.barrier()" in first
    assert second.startswith("Rank 1") and "time.sleep(600)" in second
    assert "pluggy" not in first


def test_a_crash_names_the_rank_and_the_signal(session):
    assert text(session, "test_crash").startswith("Rank 1 was killed by SIGABRT")
    assert "os.abort()" in text(session, "test_crash")


def test_like_failures_are_shown_once_and_unlike_ones_each(session):
    assert text(session, "test_fail_everywhere").startswith("Ranks 0-1 of 2 failed:")
    assert "Other ranks" not in text(session, "test_fail_everywhere")
    assert "ValueError: from rank 0" in text(session, "test_fail_differently")
    assert "KeyError: 'from rank 1'" in text(session, "test_fail_differently")
    assert text(session, "test_only_peer_errors").startswith("Ranks 0-1 of 2 only lost a peer:")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("test_skip", "not on this rank"),
        ("test_setup_error", "AssertionError: in setup"),
        ("test_missing_fixture", "fixture 'no_such_fixture' not found"),
        ("test_strict_xfail_that_passes", "XPASS(strict)"),
        ("test_xfail_with_the_wrong_error", "Rank 1 of 2 failed"),
        ("test_random_id", "give random parameters fixed ids"),
        ("test_needs_accelerators", "needs 1000 accelerators, and this host has"),
        ("test_spawn_fails", "Rank 0 raised AssertionError: assert [1, 2] == [1, 3]"),
    ],
)
def test_the_reason_is_given(session, name, words):
    assert words in text(session, name)


def test_ranks_stay_warm_when_the_count_changes(session):
    (two,), (three,) = session.reports["test_pass_again"], session.reports["test_more_ranks"]
    assert (two["pid0"], two["pid1"]) == (three["pid0"], three["pid1"])
    assert len({three["pid0"], three["pid1"], three["pid2"]}) == 3


def test_a_warning_on_both_ranks_is_reported_once(session):
    assert "DeprecationWarning: a warning from the ranks" in session.output
    assert " 1 warning," in session.output


def test_coverage_counts_code_run_in_ranks_even_if_they_are_killed_later(session):
    measured = json.loads((session.folder / "coverage.json").read_text())["files"]["library.py"]
    assert (measured["missing_lines"], measured["missing_branches"]) == ([10], [])


def test_other_reporters_see_each_test_once(session):
    assert (session.folder / "junit.xml").read_text().count("<testcase ") == len(session.reports)
