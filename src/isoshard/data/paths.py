"""Which files a name, a folder or a pattern stands for."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from isoshard.data import formats
from isoshard.runtime.inputs import InputError, blaming_input

FLAT_SUFFIXES = (".npy", ".bin")
_SUFFIXES = {".txt", ".parquet", ".arrow", ".feather", *FLAT_SUFFIXES, *formats.JSON_SUFFIXES}
_SUFFIXES |= {*formats.TABLE_SUFFIXES, *formats.COMPRESSED_SUFFIXES}
_NOT_DATA = re.compile(r"[._].*|(readme|licen[cs]e|dataset_infos?)\..*|.*\.tar\.\w+", re.IGNORECASE)
_HELD_OUT = {"test", "val", "valid", "validation", "dev", "eval"}


def find(name: Path) -> tuple[list[Path], list[Path]]:
    """The files to read, in an order that no file system changes, and those that are skipped."""
    files: dict[str, Path] = {}
    skipped: list[Path] = []
    name = Path(os.path.expanduser(name))  # The shell leaves that in a quoted pattern.
    with blaming_input(f"read {name}", OSError):
        matches = [] if name.exists() else glob.glob(str(name), recursive=True)
        for match in sorted(map(Path, matches), key=_naturally) or [name]:
            for path in _walk(match, skipped):
                if not path.is_file():
                    path.stat()  # which says why
                    raise InputError(f"{path} is not a regular file. Put the text in one.")
                files.setdefault(os.path.realpath(path), path)
    if not files:
        raise InputError(f"{name} has no file that is named as data. Try '{name / '**/*.SUFFIX'}'.")
    if name.is_dir():
        _require_one_split(name, list(files.values()))
    return list(files.values()), skipped


def _require_one_split(folder: Path, files: list[Path]) -> None:
    """A downloaded data set often has its test split beside the one to train on."""
    train = held_out = None
    for path in files:
        words = set(re.findall("[a-z]+", str(path.relative_to(folder)).lower()))
        if "train" in words:
            train = train or path
        elif words & _HELD_OUT:
            held_out = held_out or path
    if train and held_out:
        raise InputError(
            f"{folder} seems to have splits: {train} and {held_out}. Name the files that you want "
            f"with a pattern, such as '{folder / '**/*train*'}'."
        )


def is_flat(path: Path, *, plain: bool) -> bool:
    return formats.suffix_of(path) in FLAT_SUFFIXES and not plain


def usual_packing(
    names: Iterable[Path], encoding: str | None, *, plain: bool, weighted: bool
) -> str:
    are_text = [starts_with_text(find(name)[0], encoding, plain=plain) for name in names]
    if all(are_text):
        return "joined"
    return "mixed" if weighted else "apart"


def starts_with_text(files: list[Path], encoding: str | None, *, plain: bool) -> bool:
    """Whether the first record has only tokens that the loss counts, and so can be joined."""
    for path in files:
        if not is_flat(path, plain=plain):
            with closing(formats.records(path, encoding, plain=plain)) as records:
                if first := next(records, None):
                    return first.fields.keys() <= {"text", "input_ids"}
    return True


def _walk(path: Path, skipped: list[Path]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif (path / "dataset_dict.json").exists():
        splits = sorted(state.parent for state in path.glob("*/state.json"))
        if len(splits) != 1:
            raise InputError(f"{path} has splits. Name one of: {', '.join(map(str, splits))}.")
        yield from _walk(splits[0], skipped)
    elif (path / "dataset_info.json").exists() and (path / "state.json").exists():
        # `datasets` saved it. The other Arrow files there are the results of `map`.
        with blaming_input(f"read {path / 'state.json'}", ValueError, LookupError, TypeError):
            listed = json.loads((path / "state.json").read_bytes())["_data_files"]
            yield from (path / Path(each["filename"]).name for each in listed)
    else:
        for child in sorted(path.iterdir(), key=_naturally):
            is_data = child.suffix.lower() in _SUFFIXES
            if child.is_dir():
                is_data = not (child / ".isoshard").exists()  # a run's output
            if is_data and not _NOT_DATA.fullmatch(child.name):
                yield from _walk(child, skipped)
            elif not child.name.startswith("."):
                skipped.append(child)


def _naturally(path: Path) -> tuple[list[str], str]:
    """Puts part-2 before part-10."""
    return [re.sub(r"\d+", lambda n: n[0].zfill(24), part) for part in path.parts], str(path)
