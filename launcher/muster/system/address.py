"""This host's addresses, and ports for a job. Nothing here sends a packet but the name look-ups."""

import errno
import os
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress

from muster.errors import MusterError

# Every host has these with the same addresses, or they lead nowhere but into a container.
_VIRTUAL = ("docker", "br-", "virbr", "veth", "cni", "flannel", "podman", "lxc", "lxd", "kube", "idrac", "usb")
# Below the kernel's range for outgoing connections, so that none can take a port that we have chosen.
_PORTS = range(20000, 29400)


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address in ("::1", "localhost")


def is_virtual(interface: str) -> bool:
    return interface.startswith(_VIRTUAL)


def interfaces() -> dict[str, str]:
    """The interface of each address that another host might reach, IPv4 first."""
    import psutil

    try:
        table = psutil.net_if_addrs()
    except (OSError, psutil.Error):  # some sandboxes forbid netlink
        return {}
    return {
        entry.address: name
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in table.items()
        for entry in entries
        if entry.family == family and not is_loopback(entry.address) and "%" not in entry.address
    }


def resolve(name: str) -> list[str]:
    """May block for as long as the name servers take."""
    try:
        return list(dict.fromkeys(str(info[4][0]) for info in socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)))
    except (OSError, UnicodeError):
        return []


def is_own(address: str) -> bool:
    try:
        with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True


def is_own_name(name: str) -> bool:
    """Whether it plainly means this host. It takes no look-up, unlike `is_this_host`."""
    return name in ("localhost", "127.0.0.1", socket.gethostname())


def is_this_host(name: str) -> bool:
    """Also by an alias or an address. May block for as long as the name servers take."""
    return is_own_name(name) or any(map(is_own, resolve(name)))


def candidates(own_name: list[str], interface: str | None = None) -> list[str]:
    """Where the other nodes might reach this one, best first. `own_name` is what its name resolves to."""
    table = interfaces()
    if interface:
        if chosen := [address for address, name in table.items() if name == interface]:
            return chosen
        known = ", ".join(dict.fromkeys(table.values())) or "none"
        raise MusterError(f"no interface {interface} has an address here. Give --interface one of: {known}.")
    dialled = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    found = list(table) or _ask_hostname()
    found.sort(key=lambda a: (is_virtual(table.get(a, "")), a not in own_name, a not in dialled))
    return found or [loopback()]


def gloo_interface(own_name: list[str], in_use: list[str]) -> str | None:
    """Gloo ignores MASTER_ADDR and listens where the host's name leads. If no other node could follow, name the way."""
    table = interfaces()
    if own_name and own_name[0] in table and not is_virtual(table[own_name[0]]):
        return None
    # An agent on node 0's own host has used loopback only, and can but guess.
    return next((table[each] for each in in_use or candidates(own_name) if each in table), None)


def open_mpi_interfaces(chosen: str | None, also_excluded: Sequence[str] = ("lo",)) -> tuple[str, str] | None:
    """The setting that keeps Open MPI off docker0, which has the same address on every host and hangs it."""
    if chosen:
        return "if_include", chosen
    names = set(interfaces().values())
    bridges = sorted(filter(is_virtual, names))
    return ("if_exclude", ",".join([*also_excluded, *bridges])) if 0 < len(bridges) < len(names) else None


def loopback() -> str:
    return "127.0.0.1" if is_own("127.0.0.1") else "::1"


def listen(port: int, only_loopback: bool = False) -> socket.socket:
    if only_loopback:
        return socket.create_server((address := loopback(), port), family=_family(address))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=65535)
    return socket.create_server(("", port), backlog=65535)


def ports_for(key: str) -> list[int]:
    """A short list that every node can work out for itself."""
    import hashlib

    digest = hashlib.sha256(f"port {key}".encode(errors="replace")).digest()
    return [_PORTS[int.from_bytes(digest[at : at + 4], "big") % len(_PORTS)] for at in range(0, 20, 4)]


class StorePort:
    """A port kept for rank 0's store, yet left unbound, so that a script may also serve it in its own way.

    Other muster jobs are kept off it by an abstract socket named after it, which ends when we do.
    """

    def __init__(self, wanted: int | None = None) -> None:
        for self.port in [wanted] if wanted else _random_ports():
            self._claim = socket.socket(socket.AF_UNIX)
            try:
                self._claim.bind(f"\0muster-port-{self.port}")
                listen(self.port).close()
                return
            except OSError as error:
                self._claim.close()
                problem = error
        raise port_error(self.port, problem)

    def release(self) -> None:
        self._claim.close()


def port_error(port: int, error: OSError) -> MusterError:
    why = "another program has it" if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0)
    return MusterError(f"cannot listen on port {port}: {why}. Give another port, or none, and muster finds one.")


def join_address(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _random_ports() -> Iterator[int]:
    return (_PORTS[int.from_bytes(os.urandom(4), "big") % len(_PORTS)] for _ in range(200))


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _ask_hostname() -> list[str]:
    with suppress(OSError, subprocess.SubprocessError):  # it may be absent, hang or crash
        answer = subprocess.run(["hostname", "-I"], capture_output=True, text=True, timeout=2, check=True)
        return [word for word in answer.stdout.split() if is_own(word)]
    return []
