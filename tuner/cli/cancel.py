"""The command `tunepool cancel` ends one of a daemon's searches."""

from collections.abc import Sequence
from typing import Annotated

import typer

from tunepool.cli.daemon import ConnectOption, KeyOption, ServerKeyOption
from tunepool.cli.output import exit_on_setup_error
from tunepool.pool.remote import cancel_search, status_of
from tunepool.protocol.status import SearchStatus
from tunepool.protocol.types import SHORT_ID_LENGTH
from tunepool.runtime.host.addresses import endpoint_for
from tunepool.text import printable


@exit_on_setup_error()
def cancel(
    search: Annotated[
        str,
        typer.Argument(
            metavar="SEARCH",
            help="The search's id as `tunepool status` shows it, the beginning of that id, or the search's name.",
            show_default=False,
        ),
    ],
    connect: ConnectOption = None,
    key: KeyOption = None,
    server_key: ServerKeyOption = None,
) -> None:
    """End a search on a daemon at once. Its finished trials are kept, and its client gets an error."""
    endpoint = endpoint_for(connect, key, server_key)
    found = _find(search, status_of(endpoint).searches)
    cancelled = [each for each in found if cancel_search(endpoint, each.id)]
    if not cancelled:
        raise ValueError(f"the search {_describe(found[0])} has just ended")
    for each in cancelled:
        typer.echo(f"Cancelled {_describe(each)}.")


def _find(wanted: str, searches: Sequence[SearchStatus]) -> list[SearchStatus]:
    """Return one client's searches of this name, or the one search whose id begins so. Else raise a ValueError."""
    # A name comes first, since one such as "add" may also be the beginning of another search's id.
    matches = [search for search in searches if search.name == wanted]
    if len({search.client for search in matches}) == 1:
        return matches
    if wanted and not matches:
        matches = [search for search in searches if search.id.startswith(wanted)]
    if not matches:
        raise ValueError(f"no open search has the id or name {wanted!r}; `tunepool status` lists them")
    if len(matches) > 1:
        listed = "".join(f"\n  {_describe(search)}" for search in matches)
        raise ValueError(f"{wanted!r} matches {len(matches)} searches, so give the id of one:{listed}")
    return matches


def _describe(search: SearchStatus) -> str:
    return printable(f"{search.id[:SHORT_ID_LENGTH]} ({search.name} {search.key}, of {search.client})")
