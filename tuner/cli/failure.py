"""How a command speaks to its user, and how it fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from tunepool.store.errors import StoreError


def say(text: str) -> None:
    typer.echo(f"tunepool: {text}", err=True)


def fail(text: str, status: int = 1) -> NoReturn:
    say(text)
    raise typer.Exit(status)


@contextmanager
def store_errors_explained() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        fail(str(error))
