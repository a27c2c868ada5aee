"""A check costs the user no file, and is not misled by those that its runs leave."""

import contextlib
import os
import re
import shutil
import sqlite3
import tempfile
import textwrap
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import toys

import isoshard
from isoshard.parity import files
from isoshard.parity.runs import Script

SCRIPT = """
import os, pathlib, shutil, subprocess
import torch, torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
if dist.get_rank() == 0:
{}
for batch in torch.randn(3, 8, 4):
    model(batch.chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    for name in "work/best.pt", "work/log.txt", "work/old/kept.txt", "data/a.txt", "data/b/c.txt":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "work/latest.pt").symlink_to("best.pt")
    (tmp_path / "tmp").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))


def contents(folder):
    paths = (Path(top, name) for top, _, names in os.walk(folder) for name in names)
    return {path: path.read_bytes() for path in paths if not path.is_symlink()}


def check(lines):
    """Returns the contents of the files in the folder that the report names."""
    Path("train.py").write_text(SCRIPT.format(textwrap.indent(textwrap.dedent(lines), "    ")))
    before = contents(".")
    report = isoshard.check(Script("train.py"), device="cpu")
    assert report.ok, str(report)
    assert contents(".") == before
    named = re.findall(r"are in (.*)\.$", " ".join(report.comparisons[0].notes))
    assert named == list(map(str, Path(tempfile.tempdir).glob("isoshard-check-*")))
    return list(contents(named[0]).values()) if named else []


def test_every_run_finds_the_users_files_and_changes_only_copies():
    lines = """
    assert open("log.txt").read() == "work/log.txt" and open("../data/a.txt").read() == "data/a.txt"
    print("more", file=open(pathlib.Path(__file__).parent / "log.txt", "a"), flush=True)
    shutil.copytree("old", "old.bak")
    subprocess.run("rm -r old && echo new > latest.pt", shell=True, check=True)
    assert open("best.pt").read() == "new\\n"
    """
    assert set(check(lines)) == {b"work/log.txtmore\n", b"work/old/kept.txt", b"new\n"}


def test_a_script_that_writes_nothing_leaves_nothing():
    Path("neighbour.py").touch()
    assert check("import neighbour") == []


@pytest.fixture
def only_links(monkeypatch):
    monkeypatch.setattr(files, "_BYTES", 0)
    monkeypatch.setattr(files, "_reflink", lambda source, target: False)


def test_a_file_that_is_too_large_to_copy_is_not_overwritten(only_links):
    lines = """
    from safetensors.torch import save_file
    assert os.path.islink("best.pt")
    torch.save(1, "best.pt")
    save_file({"a": torch.ones(1)}, "old/kept.txt")
    open("log.txt", "w").write("new")
    """
    assert b"new" in check(lines)


def test_a_file_that_is_too_large_to_copy_is_not_changed_in_place(only_links):
    Path("c.h5").write_text("old")
    Path("h5py.py").write_text(  # Like the real one, it writes where Python sees nothing.
        "import os\nclass File:\n def __init__(self, name, mode): os.system(f'echo >> {name}')"
    )
    for name in "a.db", "b.db", "read.db":
        with contextlib.closing(sqlite3.connect(name)) as database:
            database.execute("create table old (x)")
    lines = """
    import sqlite3, sys
    sys.dont_write_bytecode = True
    import h5py
    h5py.File("c.h5", mode="a")
    open("latest.pt", "r+b", buffering=0).write(b"WORK")
    assert open("best.pt").read() == "WORK/best.pt"
    open("log.txt", "ab", buffering=0).write(b"!")
    os.truncate("old/kept.txt", 8)
    sqlite3.connect("a.db").execute("drop table old")
    sqlite3.connect("file:b.db?mode=rw", uri=True).execute("drop table old")
    sqlite3.connect("read.db").execute("select * from old")
    open("../data/a.txt", "r+").read()
    """
    left = set(check(lines))
    assert {b"WORK/best.pt", b"work/log.txt!", b"work/old", b"old\n"} <= left
    assert not {Path("read.db").read_bytes(), b"data/a.txt"} & left


def test_what_is_moved_into_the_copy_is_not_deleted():
    lines = 'os.system("mv ../data/a.txt moved.txt; mv ../data/b/c.txt log.txt")'
    assert set(check(lines)) == {b"data/a.txt", b"data/b/c.txt"}


def test_what_others_write_meanwhile_stays(tmp_path):
    def progress(what):
        with open("log.txt", "a") as log:
            print(what, file=log)

    Path("train.py").write_text(SCRIPT.format('    open("log.txt", "w").close()'))
    assert isoshard.check(Script("train.py"), device="cpu", progress=progress)
    assert Path("log.txt").read_text().startswith("work/log.txt2 ranks\none process\n")


def backs_up_a_file(folder):
    shutil.copy(folder / "a.txt", folder / "a.bak")
    os.system(f"echo new > {folder}/a.txt")


def rotates_a_file(folder):
    os.replace(folder / "a.txt", folder / "a.bak")
    (folder / "a.txt").write_text("new")


def saves_and_clears(folder):
    torch.save(1, folder / "a.txt")
    shutil.rmtree(folder / "b", ignore_errors=True)


def edits_a_file(folder):
    with open(folder / "a.txt", "r+") as file:
        file.write("new")


@pytest.mark.parametrize(
    "change", [backs_up_a_file, rotates_a_file, saves_and_clears, edits_a_file]
)
def test_what_is_replaced_elsewhere_is_kept(change, tmp_path):
    def train():
        if dist.get_rank() == 0:
            change(tmp_path / "data")
        toys.train()

    assert isoshard.check(train, steps=1)
    assert {b"data/a.txt", b"data/b/c.txt"} <= set(contents(tmp_path).values())


def resumes(path, what):
    """Saves once, so that all runs but the first resume alike."""
    model, first = toys.network(), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if path.exists():
        state = torch.load(path)
        if what == "weights":
            model.load_state_dict(state["weights"])
        elif what == "optimizer":
            optimizer.load_state_dict(state["optimizer"])
        else:
            first = {"position": 1, "finished": 5}[what]
    for step in range(first, 5):
        model(toys.share(step)).square().mean().backward()
        toys.average(model)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and not path.exists():
            torch.save({"weights": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


@pytest.mark.parametrize("what", ["weights", "optimizer", "position", "finished"])
def test_resuming_from_an_earlier_run_is_not_a_difference(what, tmp_path):
    report = isoshard.check(partial(resumes, tmp_path / "state.pt", what), steps=2)
    assert (report.verdict, report.finding.cause) == ("inconclusive", "unrepeatable"), str(report)
    assert "resume from a file" in report.finding.message
