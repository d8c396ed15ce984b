"""`tunepool serve`."""

import logging
import math
import re
from pathlib import Path
from typing import Annotated

import typer

from tunepool.cli import options
from tunepool.cli.failure import setup_errors_explained
from tunepool.coordinator.config import DRAIN_SECONDS, HEARTBEAT_TIMEOUT, DaemonConfig
from tunepool.daemon import daemon
from tunepool.daemon.doors import Guard
from tunepool.pool.ray import ray_request
from tunepool.protocol import endpoints, limits
from tunepool.protocol.endpoints import PUBLIC_SUFFIX, read_pair
from tunepool.protocol.startup import WORKER_GROWTH_MIB
from tunepool.runtime.host import env
from tunepool.runtime.host.processes import LOG_FORMAT, Lifetime


@setup_errors_explained()
def serve(
    listen: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS", help="tcp://HOST:PORT or ipc:///PATH; repeatable. By default a Unix socket."),
    ] = None,
    devices: options.Devices = None,
    cores: options.Cores = None,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="Have this Ray cluster ('auto' or HOST:PORT) run the nodes. Then --devices is what to ask it for, "
            "such as cuda,cuda, and --cores is for each.",
        ),
    ] = None,
    key: options.Key = None,
    allow: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For TCP: the folder of the public keys that may connect.")
    ] = None,
    metrics: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics, by default on 127.0.0.1.")
    ] = None,
    heartbeat_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=1, max=3600, help="A peer that is silent for this long is lost.")
    ] = HEARTBEAT_TIMEOUT,
    drain_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long open searches may go on after SIGTERM.")
    ] = DRAIN_SECONDS,
    max_queued_mib: Annotated[
        int, typer.Option(metavar="MIB", min=1, help="How much of its clients' inputs and code it holds at once.")
    ] = limits.QUEUED_BYTES >> 20,
    max_worker_growth_mib: options.Growth = WORKER_GROWTH_MIB,
) -> None:
    """Run a coordinator for many clients, with this host's GPUs and cores. Its store is in TUNEPOOL_HOME."""
    logging.basicConfig(format=LOG_FORMAT, level=logging.INFO)
    if math.isnan(heartbeat_timeout + drain_timeout):
        raise ValueError("a timeout must be a number of seconds")
    addresses = tuple(map(endpoints.checked, listen or [endpoints.default_address()]))
    setup = daemon.Setup(
        addresses,
        _guard(key, allow, any(map(endpoints.is_tcp, addresses))),
        env.home(),
        DaemonConfig(heartbeat_timeout, drain_timeout, max_queued_mib << 20),
        options.devices_of_this_host(devices) if ray is None else (),
        cores,
        max_worker_growth_mib,
        None if metrics is None else _host_and_port(metrics),
        None if ray is None else ray_request(ray, env.devices() if devices is None else devices),
    )
    daemon.run(setup, Lifetime(None))


def _guard(key: Path | None, allow: Path | None, on_tcp: bool) -> Guard | None:
    if not on_tcp:
        if key is not None or allow is not None:
            raise ValueError("--key and --allow are for TCP: add --listen tcp://HOST:PORT")
        return None
    if (secret := key or env.key()) is None or allow is None:
        raise ValueError(
            "whoever connects can run code here, so TCP needs --key, the coordinator's secret key from "
            "`tunepool keygen`, and --allow, a folder of the public keys that may connect"
        )
    if not allow.is_dir():
        raise ValueError(f"--allow must be a folder of {PUBLIC_SUFFIX} files, and {allow} is none")
    guard = Guard(read_pair(secret), allow)
    if not guard.listed():
        logging.warning("nobody can connect by TCP until a %s file is put into %s", PUBLIC_SUFFIX, allow)
    return guard


def _host_and_port(text: str) -> tuple[str, int]:
    if not (found := re.fullmatch(r"(?:(.+):)?(\d{1,5})", text, re.ASCII)) or int(found[2]) >= 1 << 16:
        raise ValueError(f"--metrics must be PORT or HOST:PORT, not {text!r}")
    return (found[1] or "127.0.0.1").strip("[]"), int(found[2])
