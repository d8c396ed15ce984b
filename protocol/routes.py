"""Addresses, and what it takes to reach the coordinator at one."""

import os
import re
import socket
import stat
from dataclasses import dataclass
from pathlib import Path

from tunepool.protocol import settings
from tunepool.protocol.errors import BadValue
from tunepool.protocol.keys import KeyPair, read_pair, read_public

_TCP = re.compile(r"tcp://(\[[0-9a-fA-F:.]+\]|[\w.*-]+):(\d{1,5})", re.ASCII)
_LONGEST_PATH = 107  # bytes, for a Unix socket

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Route:
    address: str
    keys: KeyPair | None = None
    server_key: str | None = None
    private: bool = False  # the pool is a child of its one client, which watches its processes


def route_to(address: str | None, key: FilePath | None = None, server_key: FilePath | None = None) -> Route:
    """To a daemon. What is not given comes from the environment."""
    address = checked(address if address is not None else settings.address() or default_address())
    if not is_tcp(address):
        return Route(address)
    host, port = host_and_port(address)
    if host == "*" or not port:
        raise BadValue(f"{address} is for listening: to connect, name the coordinator's host and port")
    key, server_key = key or settings.key(), server_key or settings.server_key()
    if key is None or server_key is None:
        raise BadValue(
            f"{address} needs your secret key and the coordinator's public key, from `tunepool keygen`: give them as "
            "key and server_key, --key and --server-key, or TUNEPOOL_KEY and TUNEPOOL_SERVER_KEY"
        )
    return Route(address, read_pair(key), read_public(server_key))


def default_address() -> str:
    """The same in every shell of one user, as TMPDIR and XDG_RUNTIME_DIR are not."""
    return f"ipc:///tmp/tunepool-daemon-{os.getuid()}/socket"


def checked(address: object) -> str:
    if not isinstance(address, str):
        raise TypeError(f"an address must be a string, not {address!r}")
    if (found := _TCP.fullmatch(address)) and int(found[2]) < 1 << 16:
        return address
    if not address.startswith("ipc:///") or address.endswith("/") or "\0" in address:
        raise BadValue(f"{address!r} is no address: write tcp://HOST:PORT, or ipc:///ABSOLUTE/PATH")
    if len(os.fsencode(socket_path(address))) > _LONGEST_PATH:
        raise BadValue(f"{address} is too long: the path of a Unix socket holds {_LONGEST_PATH} bytes")
    return address


def is_tcp(address: str) -> bool:
    return address.startswith("tcp://")


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    return host.strip("[]"), int(port)


def resolved(address: str) -> str:
    """With a number for its host, IPv4 if it has one. ZeroMQ listens on no name, and is silent about an unknown one."""
    host, port = host_and_port(address)
    if host == "*":
        return address
    try:
        family, *_, place = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda each: each[0])
    except (OSError, UnicodeError) as error:
        raise OSError(f"cannot look up the host {host}: {getattr(error, 'strerror', error)}") from error
    return f"tcp://[{place[0]}]:{port}" if family == socket.AF_INET6 else f"tcp://{place[0]}:{port}"


def socket_path(address: str) -> Path:
    return Path(address.removeprefix("ipc://"))


def require_private_folder(address: str) -> None:
    """Nothing else guards a Unix socket. Each end runs code that the other sends, so both check."""
    folder = socket_path(address).parent
    found = folder.stat()
    if {found.st_uid, folder.lstat().st_uid} != {os.getuid()} or stat.S_IMODE(found.st_mode) & 0o077:
        raise PermissionError(f"the folder of {address} must be yours and have mode 0700; other users connect by TCP")
