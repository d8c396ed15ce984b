"""How a command speaks to its user, and how it fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from tunepool.runtime.backends.cuda_driver import DriverError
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


@contextmanager
def setup_errors_explained() -> Iterator[None]:
    """Those of addresses, keys, devices and connections."""
    try:
        yield
    except BrokenPipeError:
        raise  # such as `| head`, which typer ends quietly
    except (ValueError, OSError, DriverError) as error:
        fail(str(error))
