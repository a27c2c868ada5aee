"""How bytes move between ranks: one interface, three implementations, and the agreement group."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch

from isoshard.runtime.errors import MissingArgumentError
from isoshard.transport import shared, watchdog
from isoshard.transport.base import Addends, Alone, ByPeer, Consumer, Handle, Landing, Transport
from isoshard.transport.collective import CollectiveTransport
from isoshard.transport.group import BUILTIN_ERRORS, Group
from isoshard.transport.p2p import PointToPoint
from isoshard.transport.pool import Buffer, Loan, Pool

__all__ = [
    "BUILTIN_ERRORS",
    "NAMES",
    "Addends",
    "Buffer",
    "ByPeer",
    "Consumer",
    "Group",
    "Handle",
    "Landing",
    "Loan",
    "Name",
    "Pool",
    "Transport",
    "open_transport",
]

_CLASSES: dict[str, type[Transport]] = {
    "shared": shared.Shared,
    "p2p": PointToPoint,
    "collective": CollectiveTransport,
}
Name = Literal["auto", "shared", "p2p", "collective"]
NAMES = get_args(Name)
# All ranks have met before these transfers, so they can't interleave with the engine's.
_BETWEEN_PASSES = ("norm", "optimizer", "whole")


def open_transport(
    name: str, ranks: Sequence[int], device: torch.device, purpose: str
) -> Transport:
    """The transport called `name` between these global ranks. Opening it is collective.

    Transfers of different `purpose` never pair up, so ranks may interleave them differently.
    """
    group = Group.of(ranks)
    if len(ranks) == 1:
        return Alone(group, purpose, device)
    if purpose in _BETWEEN_PASSES and watchdog.runs_ahead(device):
        purpose = "engine"  # its communicators are open already
    can_share = device.type == "cpu" and shared.available(group)
    if name == "auto":
        name = "collective" if watchdog.runs_ahead(device) else "shared" if can_share else "p2p"
    if name == "shared" and not can_share:
        raise MissingArgumentError(
            "transport='shared' needs at most 64 CPU ranks on one Linux host.",
            "Pass transport='auto', which uses it wherever it can.",
        )
    purpose = f"{purpose}-{name}-{device.type}"
    return group.job.once((purpose, *ranks), lambda: _CLASSES[name](group, purpose, device))
