"""`tunepool status`."""

import json
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import Annotated

import typer

from tunepool.cli import options
from tunepool.cli.failure import say, setup_errors_explained
from tunepool.cli.tables import print_table, printable
from tunepool.pool.remote import status_of
from tunepool.protocol import limits
from tunepool.protocol.status import PoolStatus
from tunepool.protocol.transport import Disconnected
from tunepool.runtime.host.addresses import endpoint_for

_WATCH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_KEY_CHARACTERS = 40


@setup_errors_explained()
def status(
    connect: options.Connect = None,
    watch: Annotated[bool, typer.Option("--watch", help="Again every second, until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, in one line.")] = False,
    key: options.Key = None,
    server_key: options.ServerKey = None,
) -> None:
    """Show a daemon's devices, workers, restarts, queue and searches. It fails if the daemon does not answer."""
    endpoint = endpoint_for(connect, key, server_key)
    found: PoolStatus | None = status_of(endpoint)
    while True:
        if found is not None and as_json:
            typer.echo(json.dumps(asdict(found)))
        elif found is not None:
            if watch:
                typer.echo(_CLEAR_SCREEN if sys.stdout.isatty() else "\n", nl=False)
            _print(found)
        if not watch:
            return
        time.sleep(_WATCH_SECONDS)
        try:
            found = status_of(endpoint)
        except Disconnected as error:  # it may be restarting
            found = None
            say(str(error))


def _print(status: PoolStatus) -> None:
    about, queue, totals = status.coordinator, status.queue, status.totals
    state = "draining" if about.draining else "up"
    for line in (
        f"{' and '.join(about.addresses)}: {state}, started {_duration(about.uptime_seconds)} ago, "
        f"Python {about.versions.python}, Triton {about.versions.triton}",
        f"queue: {queue.compiles} compiles, {queue.batches} batches, {limits.size_of(queue.bytes)}",
        f"searches: {_counted({'open': len(status.searches)} | totals.searches)}; trials: {_counted(totals.trials)}",
        f"workers: {totals.restarts} restarts, {totals.recycled} recycled; nodes lost: {totals.nodes_lost}",
    ):
        typer.echo(printable(line))

    def workers(node: str, device: str | None) -> str:
        return _counted(Counter(each.state for each in status.workers if (each.node, each.device) == (node, device)))

    nodes = [[n.name, n.state, n.cores, n.restarts, workers(n.name, None)] for n in status.nodes]
    _section("node", ["state", "cores", "restarts", "compile workers"], nodes)
    devices = [[d.name, d.device.model, d.state, d.restarts, workers(d.node, d.name)] for d in status.devices]
    complaints = [each.complaint if each.state == "out of service" else "" for each in status.devices]
    _section("device", ["model", "state", "restarts", "workers"], devices, complaints)
    searches = [
        [
            *(s.name, s.key[:_KEY_CHARACTERS], s.model, s.client.rpartition(":")[0]),
            *(s.state, f"{s.done}/{s.configs}", s.failed, _duration(s.seconds)),
        ]
        for s in status.searches
    ]
    _section("search", ["key", "model", "client", "state", "done", "failed", "age"], searches)


def _section(thing: str, heads: list[str], rows: Sequence[Sequence[object]], notes: Sequence[str] = ()) -> None:
    typer.echo("" if rows else f"\nNo {thing}.")
    if rows:
        print_table([thing, *heads], rows, notes)


def _counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
