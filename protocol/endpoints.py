"""An endpoint is the address at which a coordinator listens, with the keys that a peer needs to reach it.

An address is `ipc:///PATH` or `tcp://HOST:PORT`. The permissions of its folder protect a Unix socket. CURVE protects
TCP. A pool's start waits for this file's imports, so ZeroMQ is left to `keys.py`.
"""

import os
import re
import socket
import stat
from dataclasses import dataclass, field
from pathlib import Path

from tunepool.protocol.errors import BadValue

_TCP_ADDRESS = re.compile(r"tcp://(\[[0-9a-fA-F:.]+\]|[\w.*-]+):(\d{1,5})", re.ASCII)
_LONGEST_SOCKET_PATH = 107  # bytes

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class KeyPair:
    """A KeyPair is the CURVE identity of one peer. Both keys are Z85 text."""

    public: str
    secret: str = field(repr=False)


@dataclass(frozen=True)
class Endpoint:
    """An Endpoint holds all that a peer needs in order to connect to a coordinator."""

    address: str
    keys: KeyPair | None = None  # the peer's own keys, for TCP
    server_key: str | None = None  # the coordinator's public key, for TCP
    private: bool = False  # the pool belongs to one program or job, which watches its processes


def default_address() -> str:
    """Return this user's default daemon address. It ignores TMPDIR and XDG_RUNTIME_DIR, which vary between shells."""
    return f"ipc:///tmp/tunepool-daemon-{os.getuid()}/socket"


def check_address(address: object) -> str:
    """Return the address if it is well formed, and raise an error that says how to write one if not."""
    if not isinstance(address, str):
        raise TypeError(f"an address must be a string, not {address!r}")
    tcp = _TCP_ADDRESS.fullmatch(address)
    if tcp and int(tcp[2]) < 1 << 16:
        return address
    if not address.startswith("ipc:///") or address.endswith("/") or "\0" in address:
        raise BadValue(f"{address!r} is no address: write tcp://HOST:PORT, or ipc:///ABSOLUTE/PATH")
    if len(os.fsencode(socket_path(address))) > _LONGEST_SOCKET_PATH:
        raise BadValue(f"{address} is too long: the path of a Unix socket holds {_LONGEST_SOCKET_PATH} bytes")
    return address


def is_tcp(address: str) -> bool:
    return address.startswith("tcp://")


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    return host.strip("[]"), int(port)


def resolve_address(address: str) -> str:
    """Return a TCP address with its host name replaced by an IP address, which is IPv4 if the host has one.

    ZeroMQ cannot listen on a name, and reports nothing when it connects to an unknown one.
    """
    host, port = host_and_port(address)
    if host == "*":
        return address
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise OSError(f"cannot look up the host {host}: {getattr(error, 'strerror', error)}") from error
    family, _, _, _, socket_address = min(candidates, key=lambda candidate: candidate[0])  # AF_INET < AF_INET6
    ip = socket_address[0]
    return f"tcp://[{ip}]:{port}" if family == socket.AF_INET6 else f"tcp://{ip}:{port}"


def socket_path(address: str) -> Path:
    return Path(address.removeprefix("ipc://"))


def require_private_folder(address: str) -> None:
    """Raise PermissionError unless only this user can enter the folder of a Unix socket.

    Nothing else protects the socket. Each end runs code that the other sends, so both ends check.
    """
    folder = socket_path(address).parent
    found = folder.stat()
    if {found.st_uid, folder.lstat().st_uid} != {os.getuid()} or stat.S_IMODE(found.st_mode) & 0o077:
        raise PermissionError(f"the folder of {address} must be yours and have mode 0700; other users connect by TCP")
