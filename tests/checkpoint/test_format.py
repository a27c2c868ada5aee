"""Old checkpoints keep loading, and no manifest makes the reader do anything but refuse it."""

import contextlib
import copy
import itertools
import json
import shutil
import tracemalloc
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.checkpoints import assert_equal, copy_of_state
from torch import nn

import isoshard
from isoshard.checkpoint import CheckpointError, PerRank, jsonfile, manifest
from isoshard.layout.boxes import Box, is_grid

FORMATS = Path(__file__).parent / "formats"
QUICK = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


# `formats/N` is `write_sample` run on two ranks by the first release with that version. Never
# write one again, nor change what these three functions make. `formats/2` was written on a
# mount without renames.
def sample(scale):
    model = nn.Sequential(nn.Embedding(3, 2), nn.BatchNorm1d(2), nn.Linear(2, 3, bias=False))
    model[2].weight = model[0].weight
    for index, tensor in enumerate(model.state_dict().values()):
        tensor.copy_((torch.arange(tensor.numel()).view(tensor.shape) + index) * scale)
    return model


def sample_extra(rank):
    return {
        "step": 7,
        "values": [None, True, "é", 0.1, float("-inf"), (1, b"ab"), {2: {3}}, torch.float16],
        "arrays": [np.arange(2), np.float32(3), torch.tensor([1 + 2j]), torch.eye(2).to_sparse()],
        "position": rank,
    }


def stepped(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.25)
    for param in model.parameters():
        param.grad = param.detach() / 2
    optimizer.step()
    return model, optimizer


def write_sample(path):
    run = stepped(isoshard.shard(sample(1)))
    isoshard.save(path, *run, extra=sample_extra(torch.distributed.get_rank()))


def assert_loads_the_sample(path):
    model = sample(0)
    optimizer = torch.optim.SGD(model.parameters())
    extra = isoshard.load(path, model, optimizer)
    assert_equal(extra, sample_extra(PerRank([0, 1])))
    assert_equal(
        [model.state_dict(), optimizer.state_dict()], [x.state_dict() for x in stepped(sample(1))]
    )


@pytest.mark.parametrize("version", range(1, manifest.VERSION + 1))
def test_a_checkpoint_of_each_version_loads(version):
    assert_loads_the_sample(FORMATS / str(version))


@pytest.mark.ranks(2)
def test_what_is_written_follows_the_manual(tmp_path):
    write_sample(tmp_path)
    written = json.loads((tmp_path / "manifest.json").read_text())
    kept = json.loads(manifest.find(FORMATS / str(manifest.VERSION)).read_text())
    for key in "version", "ranks", "models", "extra":
        assert written[key] == kept[key], "the format has changed, and needs a new version"
    assert written["optimizers"]["optimizer"]["state"] == kept["optimizers"]["optimizer"]["state"]
    for name, file in written["files"].items():
        assert [zlib.crc32((tmp_path / name).read_bytes())] == file["crc32"]
    name = written["models"]["model"]["state"]["2.weight"]["tensor"]
    rows = [
        safetensors.torch.load_file(tmp_path / piece["file"])[f"{name}@{piece['start'][0]},0"]
        for piece in written["tensors"][name]["pieces"]
    ]
    assert_equal(torch.cat(rows), stepped(sample(1))[0][2].weight)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMATS / "1", tmp_path / "copy")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_editor_may_reformat_the_manifest(folder, encoding):
    content = json.loads((folder / "manifest.json").read_text())
    text = json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False)
    (folder / "manifest.json").write_text(text, encoding, newline="\r\n")
    assert_loads_the_sample(folder)
    isoshard.save(folder, sample(0), extra="\ud800")
    assert isoshard.load(folder, sample(0)) == "\ud800" and len(list(folder.iterdir())) == 2


def places(node, path=()):
    yield path
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from places(node[key], (*path, key))


def at(node, path):
    return at(node[path[0]], path[1:]) if path else node


def test_the_reader_survives_any_edit_of_a_manifest(folder):
    original = json.loads((folder / "manifest.json").read_text())
    paths = st.sampled_from(list(places(original))[1:])
    tags = ["per_rank", "tensor", "dict", "sparse", "0", "int8", "qint8", "bits16", "Tensor"]
    odd = ["", "../x.safetensors", "\0", "\ud800"]
    words = st.sampled_from([*original["tensors"], *original["files"], *tags, *odd])
    numbers = st.sampled_from([-1, 0, 1, 2, 3, 2**31, 2**62, 2**64, 0.5, None, True])
    junk = st.recursive(
        words | numbers | paths.map(lambda path: at(original, path)),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=2),
        max_leaves=3,
    )
    outcomes = []

    @settings(QUICK, max_examples=300)
    @given(paths, st.sampled_from(["replace", "replace", "remove", "rename"]), junk, words)
    def check(path, edit, value, word):
        content = copy.deepcopy(original)
        parent = at(content, path[:-1])
        if edit == "replace":
            parent[path[-1]] = value
        elif edit == "rename" and isinstance(parent, dict):
            parent[word] = parent.pop(path[-1])
        else:
            del parent[path[-1]]
        content["sha256"] = manifest.digest(content)  # or nothing would get past it
        (folder / "manifest.json").write_text(json.dumps(content))
        model, optimizer = stepped(sample(2))
        before = copy_of_state(model)
        try:
            with warnings.catch_warnings(action="ignore"):
                isoshard.load(folder, model, optimizer)
        except CheckpointError:
            assert_equal(model.state_dict(), before)
            outcomes.append("refused")

    check()
    assert len(outcomes) > 100


def test_the_reader_survives_any_bytes(folder):
    text = (folder / "manifest.json").read_bytes()

    @settings(QUICK, max_examples=100)
    @given(st.integers(0, len(text)), st.integers(0, 9), st.binary(max_size=9))
    def check(start, removed, inserted):
        (folder / "manifest.json").write_bytes(text[:start] + inserted + text[start + removed :])
        with contextlib.suppress(CheckpointError):
            assert_loads_the_sample(folder)

    check()
    for hostile in b"[" * 100_000, b"9" * 100_000, text.replace(b":7", b":NaN"):
        (folder / "manifest.json").write_bytes(hostile)
        with pytest.raises(CheckpointError, match="is damaged"):
            isoshard.load(folder, sample(0))


@pytest.mark.parametrize(
    ("name", "opening", "item"),
    [
        ("manifest.json", b"[", b"[],"),
        ("manifest.json", b"[", b"0,"),
        ("manifest.json", b'{"format":"isoshard","version":1,"extra":[', b"{},"),
        ("manifest.json", b'{"format":"isoshard","version":1,"extra":[', b"[ ],     "),
        ("model.safetensors.index.json", b'{"weight_map":[', b"[],"),
        ("model.safetensors.index.json", b'{"weight_map":[', b'"ab",'),
        ("model.safetensors", b'{"weight":{"shape":[', b"1,"),
        ("model.safetensors", b'{"weight":{"shape":[', b"[],"),
    ],
)
def test_a_flood_of_small_items_is_refused_before_it_is_parsed(name, opening, item, tmp_path):
    text = opening + item * 4_000_000 + b"0]" + b"}" * opening.count(b"{")
    length = len(text).to_bytes(8, "little") if name.endswith(".safetensors") else b""
    (tmp_path / name).write_bytes(length + text)
    model = sample(0)
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=f"{name} is damaged: it (has|does not contain)"):
            isoshard.load(tmp_path, model)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_real_files_of_any_size_are_within_the_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonfile, "FREE_ITEMS", 0)  # as if these were a thousand times as large
    model = nn.Sequential(*(nn.Linear(30, 30) for _ in range(100)))
    extra = {"mask": [0, 1] * 999, "pairs": [(n, n) for n in range(999)], "order": [*range(999)]}
    isoshard.save(tmp_path / "save", *stepped(model), extra=extra)
    assert isoshard.load(tmp_path / "save", *stepped(model)) == extra
    isoshard.export(tmp_path / "export", model, max_file_bytes=200_000)
    isoshard.load(tmp_path / "export", model)
    with pytest.raises(ValueError, match="Keep bulk data in tensors"):  # or it could not be loaded
        isoshard.save(tmp_path / "save", model, extra=[[]] * 100_000)


@QUICK
@given(st.lists(st.tuples(*[st.integers(0, 2)] * 2, *[st.integers(1, 3)] * 2), max_size=4))
def test_a_grid_holds_each_element_once(corners):
    boxes = [Box(corner[:2], corner[2:]) for corner in corners]
    held = [
        cell
        for box in boxes
        for cell in itertools.product(*(range(a, a + n) for a, n in zip(*box, strict=True)))
    ]
    for shape in itertools.product((1, 2, 3), repeat=2):
        if is_grid(boxes, shape):
            assert sorted(held) == list(itertools.product(*map(range, shape)))
