"""Scripts as people write them, unedited."""

import tempfile
import textwrap
from pathlib import Path

import pytest
from support import scripts

import isoshard
from isoshard.parity.runs import Script

DDP = """
import torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer, data = torch.optim.SGD(model.parameters(), 0.1), torch.randn(32, 4)
{}
for x in DataLoader(data, batch_size=2, sampler=DistributedSampler(data)):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def check(folder, lines):
    (script := folder / "train.py").write_text(DDP.format(textwrap.dedent(lines)))
    return isoshard.check(Script(str(script)), device="cpu")


def files():
    return {str(path): path.is_file() and path.read_text() for path in Path().rglob("*")}


@pytest.mark.parametrize("name", scripts.SCRIPTS)
def test_a_correct_script_is_equal_and_told_what_was_changed(name):
    report = scripts.check(name, bug=False)
    assert report.ok, str(report)
    assert scripts.SCRIPTS[name][1] in " ".join(report.comparisons[0].notes)
    assert files() == {}


# The others take five runs that each import a framework. benchmarks/check_scripts.py has them all.
@pytest.mark.parametrize(
    "name", [name for name in scripts.SCRIPTS if not name.startswith(("trl", "accelerate_class"))]
)
def test_a_planted_bug_is_named(name):
    report = scripts.check(name, bug=True)
    assert (report.verdict, report.finding.cause) == ("different", scripts.SCRIPTS[name][0]), report


def test_what_needs_a_gpu_is_named(tmp_path):
    report = check(tmp_path, "model.cuda()\ngraph = torch.cuda.CUDAGraph()")
    assert (report.verdict, report.finding.cause) == ("inconclusive", "needs-gpu")
    assert "`graph = torch.cuda.CUDAGraph()` (train.py, line 10)" in report.finding.message
