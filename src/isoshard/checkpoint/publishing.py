"""Moving a finished export into its folder, so that a crash leaves the old one or the new."""

import filecmp
import json
import os
import re
import secrets
import shutil
from collections.abc import Collection
from pathlib import Path

from isoshard.checkpoint import folder
from isoshard.checkpoint.huggingface import Stem


def publish(staging: Path, target: Path, stem: Stem, replaced: Collection[Stem]) -> None:
    """Readers start at the single file or the index, so one rename of that file commits.

    Args:
        stem: Of the new weights' files.
        replaced: Other weights' files are removed if they have one of these stems.
    """
    entry = stem.single if (staging / stem.single).exists() else stem.index_file
    entries = [name for each in replaced for name in (each.index_file, each.single)]
    files = sorted(path.name for path in staging.iterdir() if path.name != entry)
    shards = [name for name in files if name.endswith(".safetensors")]
    for name in *files, entry:
        folder.sync(staging / name)
    if not _is_same(staging / stem.config, target / stem.config):
        # Two files can't change at once, and the old weights must not meet the new config.
        _remove(target, entries)
    elif any((target / name).exists() for name in shards):
        _switch_to_aliases(staging, target, entry, shards)
    for name in files:
        (staging / name).replace(target / name)
    folder.sync(target)
    (staging / entry).replace(target / entry)
    _remove(target, [name for name in entries if name != entry])
    old = re.compile(rf"({'|'.join(replaced)})-\d{{5}}-of-\d{{5}}(\.[0-9a-f]{{16}})?\.safetensors")
    _remove(target, [n for n in os.listdir(target) if old.fullmatch(n) and n not in shards])
    shutil.rmtree(staging)


def _switch_to_aliases(staging: Path, target: Path, index: str, shards: list[str]) -> None:
    """Commit the new shards under other names, which frees the names that the old ones have."""
    suffix = f".{secrets.token_hex(8)}.safetensors"
    aliases = {name: Path(name).with_suffix(suffix).name for name in shards}
    for name, alias in aliases.items():
        try:
            os.link(staging / name, target / alias)
        except OSError:  # this file system has no hard links
            folder.sync(shutil.copyfile(staging / name, target / alias))
    content = json.loads((staging / index).read_bytes())
    content["weight_map"] = {key: aliases[name] for key, name in content["weight_map"].items()}
    folder.write_synced(staging / "aliases", json.dumps(content).encode())
    folder.sync(target)
    (staging / "aliases").replace(target / index)
    folder.sync(target)


def _is_same(new: Path, old: Path) -> bool:
    return not new.exists() or (old.is_file() and filecmp.cmp(new, old, shallow=False))


def _remove(target: Path, names: Collection[str]) -> None:
    folder.sync(target)
    for name in names:
        (target / name).unlink(missing_ok=True)
    folder.sync(target)
