"""What to measure, as the command line words it."""

from dataclasses import dataclass, replace
from enum import StrEnum
from importlib.util import find_spec
from typing import Any, get_args

from isoshard.cli.errors import InputError
from isoshard.train.recipe import FormatName, TransportName


class Optimizer(StrEnum):
    stock = "stock"
    sharded = "sharded"


@dataclass(frozen=True)
class Case:
    model: str
    tokens: int
    ranks: int
    threads: int
    device: str
    warmup: int
    rounds: int
    steps: int


@dataclass(frozen=True)
class Contender:
    """A kind and its options, named like "p2p+stage0+exact"."""

    name: str
    kind: str
    optimizer: Optimizer
    stage: int = 3
    exact: bool = False
    format: FormatName | None = None
    grouped: bool = False


TRANSPORTS = tuple(name for name in get_args(TransportName) if name != "auto")
_OPTIONS: dict[str, dict[str, Any]] = {
    **{f"stage{stage}": {"stage": stage} for stage in range(4)},
    **{each.value: {"optimizer": each} for each in Optimizer},
    "exact": {"exact": True},
    **{name: {"format": name} for name in get_args(FormatName)},
    "grouped": {"grouped": True},
}
_KINDS: dict[str, tuple[str, ...]] = {
    "floor": (),
    "ddp": (),
    "fsdp2": ("stage2", "stage3", "grouped"),
    "deepspeed": ("stage1", "stage2", "stage3"),
    **dict.fromkeys(TRANSPORTS, tuple(option for option in _OPTIONS if option != "grouped")),
}
_SETS = {
    "main": "floor,ddp,fsdp2,shared,p2p,collective",
    "variants": "shared+stock,shared+sharded,shared+exact,p2p+stage0,p2p+fp8,p2p+mxfp8",
    "peers": "floor,ddp,fsdp2,fsdp2+grouped,deepspeed+stage1,deepspeed+stage3",
}
HELP = (
    f"Engines or sets ({', '.join(_SETS)}), with commas between. An engine is one of "
    f"{', '.join(_KINDS)}, and then any of {', '.join(f'+{each}' for each in _OPTIONS)} that "
    "apply to it. All are in memory at once."
)


def parse(text: str, optimizer: Optimizer, *, shared_memory: bool) -> list[Contender]:
    """The engines that `text` names. A set leaves out those that can't run here."""
    obstacles = {}
    if not shared_memory:
        obstacles["shared"] = "needs CPU ranks, all on one host. Use p2p"
    if find_spec("deepspeed") is None:
        obstacles["deepspeed"] = "is not installed. Run: pip install deepspeed"
    chosen: dict[str, Contender] = {}
    for word in text.replace(",", " ").split():
        for name in _SETS.get(word, word).split(","):
            engine = _engine(name, optimizer)
            if engine.kind not in obstacles:
                chosen[name] = engine
            elif word not in _SETS:
                raise InputError(f"The engine {engine.kind} {obstacles[engine.kind]}.")
    if not chosen:
        raise InputError(f"--engines names none. Choose from {', '.join([*_SETS, *_KINDS])}.")
    return list(chosen.values())


def _engine(name: str, optimizer: Optimizer) -> Contender:
    kind, *options = name.split("+")
    if kind not in _KINDS:
        raise InputError(f"{kind!r} is no engine. Choose from {', '.join([*_SETS, *_KINDS])}.")
    engine = Contender(name, kind, optimizer)
    for option in options:
        if option not in _KINDS[kind]:
            allowed = ", ".join(f"+{each}" for each in _KINDS[kind]) or "no options"
            raise InputError(f"The engine {kind} has no +{option}. It takes {allowed}.")
        engine = replace(engine, **_OPTIONS[option])
    return engine
