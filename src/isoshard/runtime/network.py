"""Where our Gloo groups listen.

Left to itself, Gloo advertises the address of the host's name. That name often doesn't resolve, or
resolves to loopback, as on Debian and Ubuntu. The route to the job's store is known to work.
"""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence
from typing import Any

import psutil

from isoshard.runtime import c10d, environment

INTERFACE = "GLOO_SOCKET_IFNAME"
LOOPBACK = "127.0.0.1"


def own_address(store_host: str = "") -> str:
    """This host's address on the way to the job's store, or "" if that is not known."""
    return _source_address(store_host or c10d.store_host() or os.getenv("MASTER_ADDR", ""))


def reachable(mine: str, others: Sequence[str]) -> str:
    """An address at which hosts with these `own_address`es can reach this one, or "".

    The store's host may reach the store over loopback, and then takes the route to another host.
    """
    remote = [each for each in others if each and not _is_loopback(each)]
    return _source_address(remote[0]) if remote and mine and _is_loopback(mine) else mine


def gloo_variables(address: str) -> dict[str, str]:
    """What makes a new Gloo group listen on the interface of `address`, unless the user chose."""
    if not os.environ.get(INTERFACE):
        for interface, entries in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in entries):
                return {INTERFACE: interface}
    return {}


def prefer_loopback() -> None:
    """Keep Gloo off the network when every rank is on this host, unless the user chose.

    NCCL is left alone: a trainer on one host may send its weights to a server on another.
    """
    os.environ.update(gloo_variables(LOOPBACK))


def address_for(store: Any) -> str:
    """This host's address on the way to any store, or loopback if that is a file."""
    return _source_address(getattr(c10d.root_store(store), "host", "")) or LOOPBACK


def listener(address: str) -> Any:
    """A Gloo device for peers outside the job, to whom `prefer_loopback` does not apply."""
    chosen = os.getenv(INTERFACE, "")
    is_local = any(each.address == LOOPBACK for each in psutil.net_if_addrs().get(chosen, ()))
    with environment.overridden({INTERFACE: ""} if is_local else {}):
        return c10d.gloo_device(address)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _source_address(host: str) -> str:
    """The address that this host would send from, to reach `host`. Nothing is sent."""
    if not host:
        return ""
    for family in socket.AF_INET, socket.AF_INET6:
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))
            return probe.getsockname()[0]
    return ""
