"""CURVE keys, in ZeroMQ's certificate files."""

import os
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


def public_keys_in(folder: Path, complain: Callable[[str], None]) -> set[str]:
    """A file that cannot be read allows nobody, and bars nobody else."""
    keys = set()
    for path in folder.glob(f"*{PUBLIC_SUFFIX}"):
        try:
            keys.add(read_public(path))
        except ValueError as error:
            complain(str(error))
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
