"""The command `tunepool status` prints what a daemon is doing."""

import json
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import Annotated

import typer

from tunepool.cli.daemon import ConnectOption, KeyOption, ServerKeyOption
from tunepool.cli.output import exit_on_setup_error, print_table, warn
from tunepool.pool.remote import status_of, statuses_of
from tunepool.protocol import limits
from tunepool.protocol.status import PoolStatus
from tunepool.protocol.transport import Disconnected
from tunepool.protocol.types import SHORT_ID_LENGTH
from tunepool.runtime.host.addresses import endpoint_for
from tunepool.text import printable

_WATCH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_KEY_CHARACTERS = 40


@exit_on_setup_error()
def status(
    connect: ConnectOption = None,
    watch: Annotated[bool, typer.Option("--watch", help="Print the status every second, until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the status as one line of JSON.")] = False,
    key: KeyOption = None,
    server_key: ServerKeyOption = None,
) -> None:
    """Show a daemon's devices, workers, restarts, queue and searches. This fails if the daemon does not answer."""

    def show(pool: PoolStatus) -> None:
        if as_json:
            typer.echo(json.dumps(asdict(pool)))
            return
        if watch:
            typer.echo(_CLEAR_SCREEN if sys.stdout.isatty() else "\n", nl=False)
        _print_summary(pool)
        _print_nodes(pool)
        _print_devices(pool)
        _print_searches(pool)

    endpoint = endpoint_for(connect, key, server_key)
    if not watch:
        show(status_of(endpoint))
        return
    has_answered = False
    while True:
        try:
            for pool in statuses_of(endpoint):
                has_answered = True
                show(pool)
                time.sleep(_WATCH_SECONDS)
        except Disconnected as error:
            if not has_answered:
                raise
            warn(str(error))  # The daemon may be restarting.
            time.sleep(_WATCH_SECONDS)


def _print_summary(pool: PoolStatus) -> None:
    coordinator = pool.coordinator
    totals = pool.totals
    state = "draining" if coordinator.draining else "up"
    lines = [
        f"{' and '.join(coordinator.addresses)}: {state}, started {_duration(coordinator.uptime_seconds)} ago, "
        f"Python {coordinator.versions.python}, Triton {coordinator.versions.triton}",
        f"queue: {pool.queue.compiles} compiles, {pool.queue.batches} batches, {limits.format_bytes(pool.queue.bytes)}",
        f"searches: {_counts({'open': len(pool.searches)} | totals.searches)}; trials: {_counts(totals.trials)}",
        f"workers: {totals.restarts} restarts, {totals.recycled} recycled; nodes lost: {totals.nodes_lost}",
    ]
    for line in lines:
        typer.echo(printable(line))


def _print_nodes(pool: PoolStatus) -> None:
    rows = [
        [node.name, node.state, node.cores, node.restarts, _worker_states(pool, node.name, device=None)]
        for node in pool.nodes
    ]
    _print_section(["node", "state", "cores", "restarts", "compile workers"], rows)


def _print_devices(pool: PoolStatus) -> None:
    rows = [
        [each.name, each.device.model, each.state, each.restarts, _worker_states(pool, each.node, each.name)]
        for each in pool.devices
    ]
    notes = [each.complaint if each.state == "out of service" else "" for each in pool.devices]
    _print_section(["device", "model", "state", "restarts", "workers"], rows, notes)


def _print_searches(pool: PoolStatus) -> None:
    rows = [
        [
            search.id[:SHORT_ID_LENGTH],
            search.name,
            search.key[:_KEY_CHARACTERS],
            search.model,
            search.client.rpartition(":")[0],
            f"{search.state} behind {search.ahead}" if search.ahead else search.state,
            f"{search.done}/{search.configs}",
            search.failed,
            _duration(search.seconds),
            f"{search.device_seconds:.1f}",
        ]
        for search in pool.searches
    ]
    _print_section(
        ["search", "name", "key", "model", "client", "state", "done", "failed", "age", "device seconds"], rows
    )


def _print_section(headings: list[str], rows: Sequence[Sequence[object]], notes: Sequence[str] = ()) -> None:
    """Print a blank line and a table, or say that there is none of what the first heading names."""
    typer.echo()
    if rows:
        print_table(headings, rows, notes)
    else:
        typer.echo(f"No {headings[0]}.")


def _worker_states(pool: PoolStatus, node: str, device: str | None) -> str:
    """Count by state the workers of one device, or a node's compile workers if `device` is None."""
    return _counts(Counter(each.state for each in pool.workers if each.node == node and each.device == device))


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
