"""Undoing a script's changes never costs the user a file."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import isoshard
from isoshard.parity.files import Journal


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (work := tmp_path / ".cache" / "project").mkdir(parents=True)
    monkeypatch.chdir(work)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in "best.pt", "last.pt", "old/deep/kept.txt", ".cache/data.bin", ".cache/set/a.bin":
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    Path("latest.pt").symlink_to("last.pt")


def files():
    return {
        str(path): path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in Path().rglob("*")
    }


def run(script):
    def watched(journal, folder):
        os.chdir(folder)
        journal.watch()
        script()

    journal = Journal(Path("../records"))
    isoshard.spawn(watched, 1, journal, Path.cwd(), device="cpu", process_group=False)
    return journal


def saves_through_a_link():
    torch.save(1, "latest.pt")
    save_file({"a": torch.ones(1)}, "latest.pt")


def replaces_a_file_by_a_hard_link():
    os.remove("best.pt")
    os.link("last.pt", "best.pt")


def writes_under_a_second_name():
    os.link("last.pt", "new.pt")
    Path("new.pt").write_text("new")
    os.truncate("best.pt", 0)


def moves_files_out_of_a_cache():
    shutil.move(".cache/data.bin", "data.bin")
    shutil.move(".cache/set", "set")


def rotates_folders_and_files():
    os.rename("old", "older")
    os.mkdir("old")
    if hasattr(torch.jit, "save"):  # torch 2.16 has no TorchScript
        torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), "old/model.pt")
    else:
        torch.save(torch.ones(1), "old/model.pt")
    shutil.rmtree("older")
    os.replace("best.pt", "last.pt")
    subprocess.run("echo new > best.pt", shell=True, check=True)


def makes_calls_that_fail():
    for call, *paths in (os.rename, "old", ".cache"), (os.remove, "old"), (os.rmdir, "old"):
        with pytest.raises(OSError):
            call(*paths)


@pytest.mark.parametrize("same_disk", [True, False])
@pytest.mark.parametrize(
    "script",
    [
        saves_through_a_link,
        replaces_a_file_by_a_hard_link,
        writes_under_a_second_name,
        moves_files_out_of_a_cache,
        rotates_folders_and_files,
        makes_calls_that_fail,
    ],
)
def test_all_is_put_back(script, same_disk, monkeypatch):
    if not same_disk and os.path.isdir("/dev/shm"):
        monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    before = files()
    assert not run(script).undo()
    assert files() == before


def test_what_others_put_in_a_new_folder_stays():
    def script():
        os.makedirs("out/empty")
        Path("out/log.txt").write_text("log")
        subprocess.run(["mv", "best.pt", "out"], check=True)

    assert run(script).undo() == [Path.cwd() / "out"]
    assert os.listdir("out") == ["best.pt"]


def test_an_original_that_cannot_be_put_back_is_kept(tmp_path):
    def script():
        Path("last.pt").write_text("new")
        os.remove("best.pt")
        subprocess.run(["mkdir", "best.pt"], check=True)

    with pytest.raises(OSError, match=r"best\.pt, which could not be put back"):
        run(script).undo()
    assert Path("last.pt").read_text() == "last.pt"
    assert "best.pt" in [path.read_text() for path in tmp_path.glob("isoshard-originals-*/*")]
