"""The addresses at which other hosts may be able to reach this one."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from typing import Any

_ANY_PORT = 9


def master_host(store: Any) -> str:
    """Where the job's store listens, which every rank has reached. Empty if the ranks meet in a file."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", "") or os.environ.get("MASTER_ADDR", "")


def address_towards(host: str) -> str:
    """This host's end of its route to `host`, or nothing. Sends no packet."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM) if host else ():
            with contextlib.suppress(OSError), socket.socket(family, kind) as unused:
                unused.connect(address)
                return str(unused.getsockname()[0])
    return ""


def address_of_interface(name: str) -> str:
    """Its IPv4 address, or else its IPv6 address, or nothing. A link-local one is of no use to other hosts."""
    import psutil

    held = psutil.net_if_addrs().get(name, ())
    found = (each.address for family in (socket.AF_INET, socket.AF_INET6) for each in held if each.family == family)
    return next((address for address in found if "%" not in address), "")


def address_of_host_name() -> str:
    """The address that torch gives gloo by default, or nothing."""
    with contextlib.suppress(OSError):
        return str(socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0])
    return ""


def leaves_this_host(address: str) -> bool:
    return bool(address) and not ipaddress.ip_address(address.partition("%")[0]).is_loopback


def listen(address: str) -> socket.socket:
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def knock(address: str, port: int, seconds: float) -> None:
    """Raises `OSError` unless something listens there and can be reached."""
    socket.create_connection((address, port), seconds).close()
