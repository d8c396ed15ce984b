"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from tunepool.pool import local as inventory
from tunepool.protocol import limits
from tunepool.protocol.types import Device
from tunepool.runtime.host import env

Connect = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="The daemon. By default TUNEPOOL_ADDRESS, or your own on this host."),
]
Key = Annotated[Path | None, typer.Option(metavar="FILE", help="For TCP: your secret key. By default TUNEPOOL_KEY.")]
ServerKey = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="For TCP: the coordinator's public key. By default TUNEPOOL_SERVER_KEY."),
]
Devices = Annotated[
    str | None,
    typer.Option(
        metavar="LIST",
        help="'all', 'none', or names such as cuda:0,cuda:1 or cpu,cpu. By default TUNEPOOL_DEVICES, or every GPU.",
    ),
]
Cores = Annotated[
    int | None,
    typer.Option(metavar="N", min=0, max=limits.WORKERS_PER_NODE // 2, help="Compile on N cores. By default on all."),
]
Growth = Annotated[int, typer.Option(metavar="MIB", min=1, help="Replace a worker whose memory has grown by this.")]


def devices_of_this_host(names: str | None) -> tuple[Device, ...]:
    """Never a cpu device unasked: clients that name no model would be timed on it."""
    if (names := env.devices() if names is None else names) is None:
        return inventory.gpus()
    return () if names == "none" else inventory.resolve(names)
