"""This module makes CURVE keys, and reads them from ZeroMQ's certificate files."""

import struct
from pathlib import Path

import zmq
from zmq.auth.certs import load_certificate
from zmq.utils import z85

from tunepool.protocol.endpoints import FilePath, KeyPair
from tunepool.protocol.errors import BadValue

PUBLIC_SUFFIX = ".key"
SECRET_SUFFIX = ".key_secret"
_KEY_BYTES = 32


def new_pair() -> KeyPair:
    public, secret = zmq.curve_keypair()
    return KeyPair(public.decode(), secret.decode())


def read_pair(path: FilePath) -> KeyPair:
    """Read both keys from a secret key file, and check that they belong together."""
    public, secret = _read_key_file(path)
    if secret is None:
        raise BadValue(f"{path} holds no secret key: give the file that ends in {SECRET_SUFFIX}")
    if zmq.curve_public(secret) != public:
        raise BadValue(f"{path} is damaged: its public key does not belong to its secret key")
    return KeyPair(public.decode(), secret.decode())


def read_public(path: FilePath) -> str:
    """Read the public key from a public or secret key file."""
    public, _ = _read_key_file(path)
    return public.decode()


def _read_key_file(path: FilePath) -> tuple[bytes, bytes | None]:
    """Return the public key in a certificate file, and the secret key if the file has one."""
    path = Path(path).expanduser()
    try:
        path.stat()  # this raises the system's own error, which names the cause
        public, secret = load_certificate(path)
    except OSError as error:
        raise BadValue(f"cannot read the key {path}: {error.strerror or error}") from error
    except (ValueError, IndexError) as error:
        raise BadValue(f"{path} is no key file of `tunepool keygen`") from error
    if not _is_key(public) or (secret is not None and not _is_key(secret)):
        raise BadValue(f"{path} is damaged: a key is 40 characters of Z85")
    return public, secret


def _is_key(text: bytes) -> bool:
    try:
        return len(z85.decode(text)) == _KEY_BYTES
    except (ValueError, KeyError, struct.error):
        return False
