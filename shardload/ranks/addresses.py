"""The address at which other ranks can reach this one.

Left to itself, gloo listens where the host's own name leads. On Debian and Ubuntu that is 127.0.1.1.
"""

import fcntl
import ipaddress
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import msgspec
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

LOOPBACK = "127.0.0.1"
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915


class _Whereabouts(msgspec.Struct):
    """What a rank tells the others of its host."""

    address: str | None
    """Where it will listen, if it knows by itself."""
    name: str
    interface_addresses: list[str]


def named_interfaces() -> list[str]:
    return [name for name in os.environ.get(INTERFACE_VARIABLE, "").split(",") if name]


def choose_address(store: Store, rank: int, size: int, limit: timedelta) -> str:
    """Return where this rank should listen. All of a group's ranks must call this, on a store with a new prefix.

    A rank that cannot tell by itself, such as the one that hosts the store, takes its route to another rank.
    """
    own = _Whereabouts(_own_address(store), socket.gethostname(), interface_addresses())
    store.set(f"whereabouts {rank}", msgspec.json.encode(own).decode())
    if own.address is not None:
        return own.address
    keys = [f"whereabouts {peer}" for peer in range(size)]
    store.wait(keys, limit)
    peers = [msgspec.json.decode(store.get(key), type=_Whereabouts) for key in keys]
    hosts = [peer.address for peer in peers if peer.address and _is_outward(peer.address)]
    hosts += [peer.name for peer in peers if peer.name != own.name]
    for peer in peers:
        # An address that both hosts have, as Docker's bridge does, leads to neither.
        hosts += [address for address in peer.interface_addresses if address not in own.interface_addresses]
    return next(_routes_to(hosts), LOOPBACK)


def _own_address(store: Store) -> str | None:
    """Return the address of the named interface, else that of the host's name, else that of the route to the store."""
    if named_interfaces():
        return named_address() or LOOPBACK
    for address in addresses_of_own_name():
        if _is_outward(address):
            return address
    return route_to_store(store)


def route_to_store(store: Store) -> str | None:
    return next(_routes_to(hosts_of(store)), None)


def own_address_towards(host: str | None) -> str:
    """Return this host's address on the route to another. If that is unknown, return one that others may reach."""
    if host is None:
        candidates = [*filter(_is_outward, addresses_of_own_name()), *interface_addresses()]
    else:
        candidates = list(_routes_to([host]))
    return candidates[0] if candidates else LOOPBACK


def addresses_of_own_name() -> list[str]:
    """Return the addresses of this host to which its name leads. Gloo by itself takes the first."""
    return [address for address in resolved([socket.gethostname()]) if _is_own(address)]


def interface_addresses() -> list[str]:
    return [address for address in _interfaces() if _is_outward(address)]


def interface_with(address: str) -> str | None:
    return _interfaces().get(address)


def named_address() -> str | None:
    """Return the address of the interface that GLOO_SOCKET_IFNAME names, if it has one."""
    first = named_interfaces()[:1]
    for address, name in _interfaces().items():
        if name in first and (":" not in address or _is_outward(address)):
            return address
    return None


def listener_at(host: str, port: int, backlog: int) -> socket.socket:
    """Listen at a numeric address, or for "" at all."""
    both = host in ("", "::") and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=backlog, dualstack_ipv6=both)


def hosts_of(store: Store) -> list[str]:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return [store.host] if isinstance(store, TCPStore) else []


def resolved(hosts: Iterable[str]) -> list[str]:
    found: list[str] = []
    for host in hosts:
        with suppress(OSError, UnicodeError):
            for *_, address in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM):
                found.append(str(address[0]))
    return list(dict.fromkeys(found))


def _routes_to(hosts: Iterable[str]) -> Iterator[str]:
    """Yield the addresses, other than loopback, from which this host reaches these."""
    for host in dict.fromkeys(hosts):
        for address in resolved([host]):
            source = _source_for(address)
            if source is not None and _is_outward(source):
                yield source


def _source_for(address: str) -> str | None:
    """Connecting a UDP socket sends nothing."""
    with suppress(OSError), _probe_for(address) as probe:
        probe.connect((address, 1))
        return str(probe.getsockname()[0])
    return None


def _is_own(address: str) -> bool:
    with suppress(OSError), _probe_for(address) as probe:
        probe.bind((address, 0))
        return True
    return False


def _probe_for(address: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)


def _is_outward(address: str) -> bool:
    """Return whether an address can mean this host to another one."""
    number = ipaddress.ip_address(address)
    needs_scope = number.version == 6 and number.is_link_local
    return not (number.is_loopback or number.is_unspecified or needs_scope)


def _interfaces() -> dict[str, str]:
    """Return the interface for each of this host's addresses, with those of IPv4 first."""
    names = {}
    for _, name in socket.if_nameindex():
        with suppress(OSError), socket.socket() as probe:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
            names[socket.inet_ntoa(reply[20:24])] = name
    with suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            digits, *_, name = line.split()
            names[str(ipaddress.IPv6Address(int(digits, 16)))] = name
    return names
