"""Where a coordinator listens, and the CURVE keys with which a peer reaches it over TCP."""

import os
import re
import socket
import stat
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from zmq.auth.certs import load_certificate
from zmq.utils import z85

from tunepool.protocol.errors import BadValue

PUBLIC_SUFFIX, SECRET_SUFFIX = ".key", ".key_secret"
_KEY_BYTES = 32


@dataclass(frozen=True)
class KeyPair:
    public: str
    secret: str = field(repr=False)

    @classmethod
    def new(cls) -> "KeyPair":
        return cls(*(key.decode() for key in zmq.curve_keypair()))


def read_pair(path: str | os.PathLike[str]) -> KeyPair:
    public, secret = _read(path)
    if secret is None:
        raise BadValue(f"{path} holds no secret key: give the file that ends in {SECRET_SUFFIX}")
    if zmq.curve_public(secret) != public:
        raise BadValue(f"{path} is damaged: its public key does not belong to its secret key")
    return KeyPair(public.decode(), secret.decode())


def read_public(path: str | os.PathLike[str]) -> str:
    return _read(path)[0].decode()


def public_keys_in(folder: Path, on_error: Callable[[str], None]) -> set[str]:
    """A file that cannot be read allows nobody, and bars nobody else."""
    keys = set()
    for path in folder.glob(f"*{PUBLIC_SUFFIX}"):
        try:
            keys.add(read_public(path))
        except ValueError as error:
            on_error(str(error))
    return keys


def _read(path: str | os.PathLike[str]) -> tuple[bytes, bytes | None]:
    path = Path(path).expanduser()
    try:
        path.stat()  # for the system's own words
        public, secret = load_certificate(path)
    except OSError as error:
        raise BadValue(f"cannot read the key {path}: {error.strerror or error}") from error
    except (ValueError, IndexError) as error:
        raise BadValue(f"{path} is no key file of `tunepool keygen`") from error
    if not all(map(_is_key, (public, public if secret is None else secret))):
        raise BadValue(f"{path} is damaged: a key is 40 characters of Z85")
    return public, secret


def _is_key(text: bytes) -> bool:
    try:
        return len(z85.decode(text)) == _KEY_BYTES
    except (ValueError, KeyError, struct.error):
        return False


_TCP = re.compile(r"tcp://(\[[0-9a-fA-F:.]+\]|[\w.*-]+):(\d{1,5})", re.ASCII)
_LONGEST_PATH = 107  # bytes, for a Unix socket

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Endpoint:
    address: str
    keys: KeyPair | None = None
    server_key: str | None = None
    private: bool = False  # the pool is a child of its one client, which watches its processes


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
