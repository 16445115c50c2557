"""Several hosts on one Linux machine, for testing what crosses a network. It needs root and iproute2.

Each host has its own network, name and disk. One switch joins them, and they have no route to anything else. The
namespaces have no names once they are set up, so they go with this process, even if it is killed.
"""

import ctypes
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

_LIBC = ctypes.CDLL(None, use_errno=True)
_NEW_MOUNTS, _NEW_UTS, _NEW_NET = 0x20000, 0x4000000, 0x40000000
_BIND, _RECURSIVE, _PRIVATE, _DIE_WITH_PARENT = 0x1000, 0x4000, 0x40000, 1
_SWITCH = "switch"


@cache
def can_make_hosts():
    """Root within a container may still lack the right to make namespaces."""
    if sys.platform != "linux" or os.geteuid() or not all(map(shutil.which, ("ip", "tc", "unshare"))):
        return False
    return subprocess.run(["unshare", "--net", "--mount", "--uts", "true"], capture_output=True).returncode == 0


class Hosts:
    """Hosts `host0`, `host1`, ... at 192.0.2.1, 192.0.2.2, ..., each with one interface, `eth0`.

    `disk` is the same path on every host, and another folder on each. `shared` is one folder for all. With `debian`,
    each host's own name resolves to 127.0.1.1, as Debian and Ubuntu set it up. It can be passed to other processes.
    """

    def __init__(self, count=2, debian=False):
        self.count, self._debian = count, debian
        self._networks, self._children, self._port = {}, [], 29500

    def __getstate__(self):
        return vars(self) | {"_children": []}

    def __enter__(self):
        self._root, self._owner = Path(tempfile.mkdtemp(prefix="hosts-")), os.getpid()
        self.disk, self.shared = self._root / "disk", self._root / "shared"
        for folder in (self.disk, self.shared, *map(self.disk_of, range(self.count))):
            folder.mkdir()
        self._write_names()
        self._make_networks()
        return self

    def __exit__(self, *_):
        for child in self._children:
            child.kill()
            child.wait()
        for descriptor in self._networks.values():
            os.close(descriptor)
        shutil.rmtree(self._root, ignore_errors=True)

    def address(self, host):
        return f"192.0.2.{host + 1}"

    def disk_of(self, host):
        """Where the test finds what `host` has at `disk`."""
        return self._root / f"disk{host}"

    def free_port(self):
        self._port += 1
        return self._port

    def traffic(self, host):
        """Return the bytes that `host` has sent and received so far, with their TCP headers."""
        lines = self._inside(host, ["cat", "/proc/self/net/dev"]).splitlines()
        counts = next(line.split(":")[1].split() for line in lines if "eth0:" in line)
        return int(counts[8]), int(counts[0])

    def link(self, host, up):
        """Pull a host's cable, or plug it in again. Its peers are told nothing, as when it loses power."""
        self.ip(_SWITCH, f"link set port{host} {'up' if up else 'down'}")

    def slow(self, host, rate="8mbit", queue="50ms"):
        """Limit what a host receives. The switch holds up to `queue` of traffic for it, and drops the rest."""
        command = f"tc qdisc replace dev port{host} root tbf rate {rate} burst 64kb latency {queue}"
        self._inside(_SWITCH, command.split())

    def ip(self, host, *commands):
        self._inside(host, ["ip", "-batch", "-"], "\n".join(commands))

    def enter(self, host):
        """Move this process, which must have been forked just now, to `host`."""
        _call(_LIBC.prctl, _DIE_WITH_PARENT, signal.SIGKILL)
        self._enter_network(host)
        _call(_LIBC.unshare, _NEW_MOUNTS | _NEW_UTS)
        _call(_LIBC.mount, None, b"/", None, _RECURSIVE | _PRIVATE, None)  # no mount below is seen outside
        socket.sethostname(f"host{host}")
        bind(self.disk_of(host), self.disk)
        bind(self._root / f"hosts{host}", "/etc/hosts")
        bind(self._root / "nsswitch.conf", "/etc/nsswitch.conf")
        os.environ.pop("GLOO_SOCKET_IFNAME", None)  # the other tests keep to loopback

    def popen(self, host, command, env=None, **options):
        """Start a command on a host. `env` adds to this process's variables."""
        variables = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"} | (env or {})

        def prepare():
            self.enter(host)
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it

        child = subprocess.Popen(list(map(str, command)), env=variables, preexec_fn=prepare, **options)
        self._children.append(child)
        return child

    def _write_names(self):
        (self._root / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")  # no DNS
        for host in range(self.count):
            lines = ["127.0.0.1 localhost"]
            for other in range(self.count):
                address = "127.0.1.1" if self._debian and other == host else self.address(other)
                lines.append(f"{address} host{other}")
            (self._root / f"hosts{host}").write_text("\n".join([*lines, ""]))

    def _make_networks(self):
        names = {node: f"t{secrets.token_hex(4)}-{node}" for node in (_SWITCH, *range(self.count))}
        try:
            for node, name in names.items():
                subprocess.run(["ip", "netns", "add", name], check=True)
                self._networks[node] = os.open(f"/run/netns/{name}", os.O_RDONLY)
            self.ip(_SWITCH, "link add bridge0 up type bridge")
            for host in range(self.count):
                self.ip(_SWITCH, f"link add port{host} up master bridge0 type veth peer name eth0 netns {names[host]}")
                self.ip(host, f"address add {self.address(host)}/24 dev eth0", "link set eth0 up", "link set lo up")
        finally:
            for node in self._networks:
                subprocess.run(["ip", "netns", "delete", names[node]], check=False)

    def _enter_network(self, node):
        with open(f"/proc/{self._owner}/fd/{self._networks[node]}", "rb") as network:
            _call(_LIBC.setns, network.fileno(), _NEW_NET)

    def _inside(self, node, command, text=None):
        enter = partial(self._enter_network, node)
        done = subprocess.run(command, input=text, text=True, capture_output=True, preexec_fn=enter, check=False)
        if done.returncode:
            raise OSError(f"{' '.join(command)} failed on {node}: {done.stderr.strip()}")
        return done.stdout


def bind(source, target):
    """In a process on a host: show a file or folder at `target` too."""
    assert socket.gethostname().startswith("host"), "call this on a host"
    _call(_LIBC.mount, os.fsencode(source), os.fsencode(target), None, _BIND, None)


def small_disk(folder, megabytes):
    """In a process on a host: put a file system that soon fills up at `folder`. Its later children see it too."""
    assert socket.gethostname().startswith("host"), "call this on a host"
    _call(_LIBC.mount, b"tmpfs", os.fsencode(folder), b"tmpfs", 0, f"size={int(megabytes * 1024)}k".encode())


def _call(function, *arguments):
    if function(*arguments):
        raise OSError(ctypes.get_errno(), f"{function.__name__}: {os.strerror(ctypes.get_errno())}")
