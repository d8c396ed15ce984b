"""This module opens the sockets on which a daemon listens, and decides which keys may connect over TCP."""

import contextlib
import logging
import os
from pathlib import Path
from typing import NamedTuple

import zmq

from tunepool.coordinator.listener import Listener
from tunepool.protocol.endpoints import KeyPair, is_tcp, require_private_folder, socket_path
from tunepool.protocol.keys import PUBLIC_SUFFIX, read_public
from tunepool.runtime.host.files import Lock

logger = logging.getLogger(__name__)


class _KeyFile(NamedTuple):
    """A _KeyFile is one file of the allowed folder, as it was when it was last read."""

    key: str  # empty if the file is damaged or cannot be read
    version: object


class KeyAllowList:
    """A KeyAllowList holds the public keys that may connect over TCP, and the daemon's own key pair."""

    def __init__(self, server_keys: KeyPair, folder: Path | None) -> None:
        """`folder` holds the allowed keys. It is read again and again, so a change to it needs no restart."""
        self.server_keys = server_keys
        self._folder = folder
        self._added_keys: dict[str, str] = {}
        self._files: dict[str, _KeyFile] = {}  # by the key's name, as they were last read
        self._logged_errors: set[str] = set()

    def add(self, key: str, name: str) -> None:
        """Allow a public key that is not in the folder, such as that of the nodes which the daemon starts."""
        self._added_keys[key] = name

    def read(self) -> dict[str, str]:
        """Return the public keys that are allowed now, with their names. A file that cannot be read is logged once."""
        if self._folder is not None:
            try:
                self._files = self._read_folder(self._folder)
            except (FileNotFoundError, PermissionError) as error:
                self._files = {}
                self._log_once(f"cannot read the allowed keys, so none is allowed: {error}")
            except OSError as error:  # such as a lack of descriptors, which is no reason to end every connection
                self._log_once(f"cannot read the allowed keys, so they stay as they were: {error}")
        # If two files have the same key, the first one names it.
        names = {file.key: name for name, file in sorted(self._files.items(), reverse=True) if file.key}
        return names | self._added_keys

    def _read_folder(self, folder: Path) -> dict[str, _KeyFile]:
        """Return the folder's key files. One that has not changed is not opened again."""
        files = {}
        for file_name in os.listdir(folder):
            path = folder / file_name
            if path.suffix == PUBLIC_SUFFIX:
                with contextlib.suppress(FileNotFoundError):  # it has just been removed, or is a dangling link
                    files[path.stem] = self._read_file(path)
        return files

    def _read_file(self, path: Path) -> _KeyFile:
        found = path.stat()
        version = found.st_ino, found.st_size, found.st_ctime_ns
        known = self._files.get(path.stem)
        if known is not None and known.key and known.version == version:
            return known
        try:
            return _KeyFile(read_public(path), version)
        except ValueError as error:
            self._log_once(str(error))
            return _KeyFile("", version)

    def _log_once(self, text: str) -> None:
        if text not in self._logged_errors:
            self._logged_errors.add(text)
            logger.error("%s", text)


class Endpoints:
    """This class binds a daemon's listener to its addresses, and looks after the files of its Unix sockets."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._socket_locks: dict[str, Lock] = {}  # by the address of a Unix socket

    def open(self, address: str, allow_list: KeyAllowList | None = None) -> str:
        """Listen on an address, and return it with the port that it was given. TCP needs an `allow_list`."""
        try:
            if is_tcp(address):
                assert allow_list is not None
                return self._listener.bind_tcp(address, allow_list.server_keys, allow_list.read)
            self._lock_socket_path(address)
            self._listener.bind(address)
            return address
        except (OSError, zmq.ZMQError) as error:
            raise OSError(f"cannot listen on {address}: {error}") from error

    def poll(self) -> None:
        """Make each Unix socket again whose file is gone, as happens when the temporary folder is cleaned."""
        removed = [address for address in self._socket_locks if not socket_path(address).exists()]
        for address in removed:
            logger.warning("%s has been removed, and is made again", address)
            self._socket_locks.pop(address).abandon()
            try:
                self.open(address)
            except OSError as error:
                logger.error("%s", error)

    def close(self) -> None:
        """Remove the Unix sockets' files."""
        for address, lock in self._socket_locks.items():
            socket_path(address).unlink(missing_ok=True)
            lock.release()

    def _lock_socket_path(self, address: str) -> None:
        """Reserve a Unix socket's path. ZeroMQ itself would take it from a live daemon, or delete any file there."""
        path = socket_path(address)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        require_private_folder(address)
        if path.exists() and not path.is_socket():
            raise OSError("a file is there that is no socket")
        lock = Lock(path.with_name(f"{path.name}.lock"))
        if not lock.acquire(wait=False):
            raise OSError("another daemon is listening there")
        self._socket_locks[address] = lock
