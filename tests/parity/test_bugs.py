"""Planted bugs are caught, with their step, parameter and cause."""

import dataclasses

import pytest
from support.trainings import BUGS, Training

import isoshard


@pytest.mark.parametrize("name", BUGS)
def test_bug_is_named_under_adam(name):
    bug = BUGS[name]
    report = isoshard.check(bug.training, reference=bug.reference, steps=2)
    assert report.verdict == "different", str(report)
    assert not report.ok
    assert bug.is_named_by(report.finding), str(report)
    assert bug.words in report.finding.message


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("left out of synchronisation", {"precision": "bf16"}),
        ("learning rate scaled by the rank count", {"precision": "bf16", "optimizer": "sgd"}),
        ("per-rank token means", {"precision": "autocast"}),
    ],
)
def test_bug_is_named_in_bf16(name, change):
    report = isoshard.check(dataclasses.replace(BUGS[name].training, **change), steps=2)
    assert BUGS[name].is_named_by(report.finding), str(report)


def test_each_rank_count_has_its_own_factor():
    report = isoshard.check(Training("hand", "sum"), ranks=(3, 2), steps=1)
    assert [(each.ranks, each.findings[0].message[:23]) for each in report.comparisons] == [
        (3, "Every gradient is 3.00×"),
        (2, "Every gradient is 2.00×"),
    ]


def test_a_mistake_shows_only_where_it_is_made():
    report = isoshard.check(Training("hand", "one-summed"), steps=2)
    wrong = [cell for cell in report.comparisons[0].cells if cell.status == "different"]
    assert [(cell.parameter, cell.step, cell.kind) for cell in wrong] == [
        ("blocks.1.up.bias", 1, "gradient"),
        ("blocks.1.up.bias", 2, "gradient"),
    ]
    assert [cell.error for cell in wrong] == pytest.approx([1, 1], rel=1e-4)
