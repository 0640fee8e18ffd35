"""Choosing the network interface on which gloo listens."""

import ipaddress
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil

LOOPBACK = "127.0.0.1"
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_interface(own: str, addresses: Sequence[str], nodes: int) -> str | None:
    """Return the interface that gloo should use, or None if its own choice is right.

    `addresses` are those from which the ranks reached the store, and `own` is this rank's. gloo would listen
    on the address of the host name. That is open to the network when one node needs no network, and out of
    the other nodes' reach when it is a loopback address, as 127.0.1.1 is on Debian.
    """
    if nodes == 1 and len(set(addresses)) == 1:
        return _interface_with(LOOPBACK)
    if not own:  # the caller made the process group, so the routes are unknown
        return None
    routable = [address for address in (own, *addresses) if not is_loopback(address)]
    if not routable:
        return _interface_with(LOOPBACK)
    if not is_loopback(socket.gethostname()):
        return None
    return _interface_with(_source_address(routable[0]))


@contextmanager
def gloo_listening_on(interface: str | None) -> Iterator[None]:
    """Make new gloo groups use this interface, unless the user has named one."""
    if interface is None or INTERFACE_VARIABLE in os.environ:
        yield
        return
    os.environ[INTERFACE_VARIABLE] = interface
    try:
        yield
    finally:
        os.environ.pop(INTERFACE_VARIABLE, None)


def is_loopback(host: str) -> bool:
    """Return True if a name resolves to a loopback address, or to none, when gloo falls back to loopback."""
    try:
        address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0]
    except OSError:
        return True
    return ipaddress.ip_address(address).is_loopback


def _source_address(target: str) -> str:
    """Return this machine's address on the route to `target`. Connecting a UDP socket sends nothing."""
    family = socket.AF_INET6 if ":" in target else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((target, 9))
        return probe.getsockname()[0]
    return ""


def _interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None
