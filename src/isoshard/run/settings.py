"""A run's `settings.toml`: its options under their flags' names, and what it ran on."""

import os
import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import tomlkit

NAME = "settings.toml"
# What was found, where the other keys are what was asked for.
TABLES = ("versions", "hardware", "history")
# A resumed run that changes only these repeats its earlier steps.
_HARMLESS = {"out", "resume", "ranks", "replicate", "pipeline", "stage", "save-every", "keep"}
_HARMLESS |= {"max-restarts", "max-silence", "audit-every", "snapshot-seconds", "change-data"}
_HARMLESS |= {"log-every", "eval-data", "eval-every", "tensorboard", "profile", "data-cache"}
_HEADER = "# Written by isoshard. Each start of the run replaces this file.\n"
_LIBRARIES = ("isoshard", "torch", "triton", "transformers", "tokenizers", "peft")


def write(folder: Path, options: Mapping[str, Any], step: int = 0) -> Path:
    """Record the options, with this process's versions and hardware. Call it on one rank.

    Underscores in the keys become dashes, paths become absolute, and None is left out. Someone
    else's `settings.toml` stays, and ours gets `isoshard-` in front. `step` steps are done:
    `history.since` is the step after which the settings, the versions or the device last changed.
    """
    free = [path for path in _places(folder) if not os.path.lexists(path)]
    if (path := find(folder) or next(iter(free), None)) is None:
        raise FileExistsError(f"{_places(folder)[-1]} is not a run's own. Move it.")
    content = {name.replace("_", "-"): value for name, value in options.items()}
    content |= {"versions": versions(), "hardware": hardware()}
    content = _plain(content)
    with suppress(FileNotFoundError, ValueError, KeyError):  # A kill may have cut it short.
        if _deciding(earlier := read(path)) == _deciding(content):
            step = min(step, earlier["history"]["since"])
    content["history"] = {"since": step}
    path.write_text(_HEADER + tomlkit.dumps(content), "utf-8", "surrogateescape")
    return path


def find(folder: Path) -> Path | None:
    """The file that a run wrote in this folder. A kill may have left it empty."""
    for path in _places(folder):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                if file.readline(len(_HEADER)) in (_HEADER.encode(), b""):
                    return path
    return None


def read(path: Path) -> dict[str, Any]:
    """The content of a TOML file, or of a run's folder's settings.

    Raises:
        OSError: If there is no such file.
        ValueError: If it is not TOML.
    """
    if path.is_dir():
        path = find(path) or path / NAME
    try:
        return tomlkit.loads(path.read_text("utf-8-sig", "surrogateescape")).unwrap()
    except tomlkit.exceptions.TOMLKitError as error:  # A repeated key is no ValueError.
        raise ValueError(str(error)) from error


def versions() -> dict[str, str]:
    """Of Python, and of the libraries in use that decide a run's bits."""
    found = {"python": platform.python_version()}
    for library in _LIBRARIES:
        if library in sys.modules:  # torch's own string has the build, as in 2.11.0+cu130.
            own = getattr(sys.modules[library], "__version__", None)
            found[library] = str(own or metadata.version(library))
    return found


def hardware() -> dict[str, Any]:
    """The ranks, and the kind of device that this one has."""
    import torch
    import torch.distributed as dist

    from isoshard.runtime.device import current_device

    device = current_device() if dist.is_initialized() else torch.get_default_device()
    if device.type == "cpu":  # Its maker, generation and vector instructions choose the kernels.
        facts = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
        model = facts.get("cpu_name", platform.machine())
        name = f"{model} {torch.backends.cpu.get_cpu_capability()}"
    else:
        name = torch.get_device_module(device).get_device_name(device)
    return {
        "device": device.type,
        "name": name,
        "ranks": dist.get_world_size() if dist.is_initialized() else 1,
        "threads": torch.get_num_threads(),
    }


def _deciding(content: Mapping[str, Any]) -> object:
    sliced = {"tensor": "slices", "context": "context-slices"}
    harmless = _HARMLESS | {axis for axis, slices in sliced.items() if slices in content}
    options = {key: content[key] for key in content.keys() - harmless - {"hardware", "history"}}
    return options, content["hardware"]["name"]


def _places(folder: Path) -> list[Path]:
    return [folder / NAME, folder / f"isoshard-{NAME}"]


def _plain(value: Any) -> Any:
    """The value in TOML's types. What has no such type becomes its text."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, Path):
        return str(value.absolute())
    return value if isinstance(value, int | float) else str(value)
