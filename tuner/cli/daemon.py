"""The commands `tunepool serve`, `worker` and `keygen` set up a daemon, its nodes and their keys."""

import logging
import math
import os
import re
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from zmq.auth.certs import create_certificates

from tunepool.cli.output import exit_on_setup_error
from tunepool.coordinator.config import DRAIN_SECONDS, HEARTBEAT_TIMEOUT, DaemonConfig
from tunepool.daemon import daemon
from tunepool.daemon.endpoints import KeyAllowList
from tunepool.pool import local
from tunepool.pool.ray import ray_request
from tunepool.protocol import endpoints, limits
from tunepool.protocol.keys import PUBLIC_SUFFIX, SECRET_SUFFIX, read_pair
from tunepool.protocol.startup import WORKER_GROWTH_MIB, NodeStartup
from tunepool.protocol.types import Device
from tunepool.runtime.host import env
from tunepool.runtime.host.addresses import endpoint_for
from tunepool.runtime.host.processes import LOG_FORMAT, Lifetime, command_of, environment_of

# Several commands take these options.
ConnectOption = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Connect to the daemon at this address. The default is TUNEPOOL_ADDRESS, or else your own daemon on "
        "this host.",
    ),
]
KeyOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Use this file as your secret key for TCP. The default is TUNEPOOL_KEY."),
]
ServerKeyOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Use this file as the coordinator's public key for TCP. The default is TUNEPOOL_SERVER_KEY.",
    ),
]
DevicesOption = Annotated[
    str | None,
    typer.Option(
        metavar="LIST",
        help="Time configs on these devices: 'all', 'none', or names such as cuda:0,cuda:1 or cpu,cpu. The default is "
        "TUNEPOOL_DEVICES, or else every GPU.",
    ),
]
CoresOption = Annotated[
    int | None,
    typer.Option(
        metavar="N", min=0, max=limits.WORKERS_PER_NODE // 2, help="Compile on N cores. The default is all of them."
    ),
]
GrowthOption = Annotated[
    int, typer.Option(metavar="MIB", min=1, help="Replace a worker once its memory has grown by this many MiB.")
]


@exit_on_setup_error()
def serve(
    listen: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ADDRESS",
            help="Listen on tcp://HOST:PORT or ipc:///PATH. You can repeat this option. The default is a Unix socket.",
        ),
    ] = None,
    devices: DevicesOption = None,
    cores: CoresOption = None,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="Run the nodes on this Ray cluster ('auto' or HOST:PORT). Then --devices lists the devices to ask "
            "Ray for, such as cuda,cuda, and --cores applies to each node.",
        ),
    ] = None,
    key: KeyOption = None,
    allow: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Let only the public keys in this folder connect over TCP.")
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics here. The default host is 127.0.0.1."),
    ] = None,
    heartbeat_timeout: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", min=1, max=3600, help="Treat a client or node as lost once it is silent for this long."
        ),
    ] = HEARTBEAT_TIMEOUT,
    drain_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="Let open searches go on for this long after SIGTERM.")
    ] = DRAIN_SECONDS,
    max_timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="Give a launch at most this long, whatever its client asks for, and a compile this long or 120 s.",
        ),
    ] = None,
    max_queued_mib: Annotated[
        int, typer.Option(metavar="MIB", min=1, help="Hold at most this many MiB of clients' inputs and code at once.")
    ] = limits.QUEUED_BYTES >> 20,
    max_worker_growth_mib: GrowthOption = WORKER_GROWTH_MIB,
) -> None:
    """Run a daemon that tunes for many clients, on this host's GPUs and cores. Its store is in TUNEPOOL_HOME."""
    logging.basicConfig(format=LOG_FORMAT, level=logging.INFO)
    if math.isnan(heartbeat_timeout) or math.isnan(drain_timeout):
        raise ValueError("a timeout must be a number of seconds")
    if max_timeout is not None and not max_timeout > 0:
        raise ValueError(f"--max-timeout must be a positive number of seconds, not {max_timeout:g}")
    addresses = tuple(map(endpoints.check_address, listen or [endpoints.default_address()]))
    if devices is None:
        devices = env.devices()
    setup = daemon.DaemonSetup(
        addresses=addresses,
        allow_list=_allow_list(key, allow, uses_tcp=any(map(endpoints.is_tcp, addresses))),
        home=env.home(),
        config=DaemonConfig(heartbeat_timeout, drain_timeout, max_queued_mib << 20, max_timeout or math.inf),
        devices=_local_devices(devices) if ray is None else (),
        cores=cores,
        growth_mib=max_worker_growth_mib,
        metrics=None if metrics is None else _metrics_host_and_port(metrics),
        ray=None if ray is None else ray_request(ray, devices),
    )
    daemon.run(setup, Lifetime(None))


def _allow_list(key: Path | None, allow: Path | None, uses_tcp: bool) -> KeyAllowList | None:
    """Return the allow list that --key and --allow describe. TCP needs both, and Unix sockets take neither."""
    if not uses_tcp:
        if key is not None or allow is not None:
            raise ValueError("--key and --allow are for TCP: add --listen tcp://HOST:PORT")
        return None
    secret = key or env.key()
    if secret is None or allow is None:
        raise ValueError(
            "whoever connects can run code here, so TCP needs --key, the coordinator's secret key from "
            "`tunepool keygen`, and --allow, a folder of the public keys that may connect"
        )
    if not allow.is_dir():
        raise ValueError(f"--allow must be a folder of {PUBLIC_SUFFIX} files, and {allow} is none")
    allow_list = KeyAllowList(read_pair(secret), allow)
    if not allow_list.read():
        logging.warning("nobody can connect by TCP until a %s file is put into %s", PUBLIC_SUFFIX, allow)
    return allow_list


def _metrics_host_and_port(text: str) -> tuple[str, int]:
    parts = re.fullmatch(r"(?:(?P<host>.+):)?(?P<port>\d{1,5})", text, re.ASCII)
    if parts is None or int(parts["port"]) > 65535:
        raise ValueError(f"--metrics must be PORT or HOST:PORT, not {text!r}")
    host = parts["host"] or "127.0.0.1"
    return host.strip("[]"), int(parts["port"])


def _local_devices(names: str | None) -> tuple[Device, ...]:
    """Return the named devices of this host, or by default its GPUs.

    A cpu device is never the default, since clients that name no model would be timed on it.
    """
    if names is None:
        return local.gpus()
    return () if names == "none" else local.resolve(names)


@exit_on_setup_error()
def worker(
    connect: ConnectOption = None,
    devices: DevicesOption = None,
    cores: CoresOption = None,
    key: KeyOption = None,
    server_key: ServerKeyOption = None,
    max_worker_growth_mib: GrowthOption = WORKER_GROWTH_MIB,
) -> None:
    """Add this host's GPUs and cores to a daemon. Use --devices none to add only its cores, for compiling."""
    endpoint = endpoint_for(connect, key, server_key)
    offered = _local_devices(env.devices() if devices is None else devices)
    if not offered and cores == 0:
        raise ValueError("with no device and --cores 0, this node has nothing to add")
    startup = NodeStartup(owner=None, endpoint=endpoint, devices=offered, cores=cores, growth_mib=max_worker_growth_mib)
    command = command_of(startup)
    os.execve(command[0], command, environment_of(startup))


@exit_on_setup_error()
def keygen(
    names: Annotated[
        list[Path],
        typer.Argument(
            metavar="NAME...", help="Make one key pair for each name, such as keys/coordinator.", show_default=False
        ),
    ],
) -> None:
    """Make keys for TCP: NAME.key is public, and NAME.key_secret stays with its owner. No file is overwritten."""
    pairs = {name: (Path(f"{name}{PUBLIC_SUFFIX}"), Path(f"{name}{SECRET_SUFFIX}")) for name in names}
    for name, paths in pairs.items():
        if name.name in ("", ".."):
            raise ValueError(f"{name} is a folder: add a name for the key")
        for path in paths:
            if os.path.lexists(path):
                raise ValueError(f"{path} exists: remove it, or choose another name")
    for name, (public, secret) in pairs.items():
        name.parent.mkdir(parents=True, exist_ok=True)
        # The files are made in a private folder, so that others can never read the secret key.
        with tempfile.TemporaryDirectory(dir=name.parent) as folder:
            new_public, new_secret = create_certificates(folder, "new")
            os.chmod(new_public, 0o644)
            os.chmod(new_secret, 0o600)
            os.rename(new_public, public)
            os.rename(new_secret, secret)
        typer.echo(f"Wrote {secret} and {public}.")
