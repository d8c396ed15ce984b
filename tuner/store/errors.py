"""What can go wrong with stored things."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


class StoreError(RuntimeError):
    """Its text names the file and the cause."""


class UnknownFormat(StoreError):
    """A later tunepool wrote it, so it must be left alone."""

    def __init__(self, what: object, found: object, known: int) -> None:
        super().__init__(f"{what} has format {found}, and this tunepool reads formats up to {known}: it is left alone")
        self.formats = found, known


@contextlib.contextmanager
def errors_named(verb: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot {verb} {folder}: {error}") from error
