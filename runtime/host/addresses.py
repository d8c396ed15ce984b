"""This file finds a daemon's endpoint from arguments and environment variables, and tells one host from another."""

import os

from tunepool.protocol.endpoints import (
    Endpoint,
    FilePath,
    check_address,
    default_address,
    host_and_port,
    is_tcp,
)
from tunepool.protocol.errors import BadValue
from tunepool.protocol.keys import read_pair, read_public
from tunepool.protocol.types import digest
from tunepool.runtime.host import env
from tunepool.runtime.host.files import boot_id


def host_id() -> str:
    """Return an id that two processes share only if they see the same files. Each container is a host of its own."""
    return digest(boot_id(), os.readlink("/proc/self/ns/mnt"))


def endpoint_for(address: str | None, key: FilePath | None = None, server_key: FilePath | None = None) -> Endpoint:
    """Return the endpoint of a daemon. Any argument that is None is taken from the environment."""
    if address is None:
        address = env.address() or default_address()
    address = check_address(address)
    if not is_tcp(address):
        return Endpoint(address)
    host, port = host_and_port(address)
    if host == "*" or not port:
        raise BadValue(f"{address} is for listening: to connect, name the coordinator's host and port")
    key = key or env.key()
    server_key = server_key or env.server_key()
    if key is None or server_key is None:
        raise BadValue(
            f"{address} needs your secret key and the coordinator's public key, from `tunepool keygen`: give them as "
            "key and server_key, --key and --server-key, or TUNEPOOL_KEY and TUNEPOOL_SERVER_KEY"
        )
    return Endpoint(address, read_pair(key), read_public(server_key))
