"""A daemon on loopback TCP, for the benchmarks that need one."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

TUNEPOOL = sys.executable, "-m", "tunepool"


@contextmanager
def running(log: Path, sign: str, *arguments: object) -> Iterator[tuple[subprocess.Popen, re.Match]]:
    """A `tunepool` command, from when it has logged the sign."""
    with log.open("w") as file, subprocess.Popen([*TUNEPOOL, *map(str, arguments)], stderr=file) as process:
        try:
            while not (found := re.search(sign, log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.05)
            yield process, found
        finally:
            process.terminate()


@contextmanager
def daemon(node_devices: str | None = None) -> Iterator[subprocess.Popen]:
    """Its coordinator, which has no node of its own. This process's variables lead to it."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that it is not left running
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        subprocess.run(
            [*TUNEPOOL, "keygen", folder / "server", folder / "allowed/peer"], check=True, capture_output=True
        )
        os.environ.update(TUNEPOOL_HOME=str(folder / "home"), TRITON_CACHE_DIR=str(folder / "triton"))
        flags = "--key", folder / "server.key_secret", "--allow", folder / "allowed", "--devices", "none", "--cores", 0
        serve = running(folder / "serve.log", r"tcp://[\d.:]+", "serve", "--listen", "tcp://127.0.0.1:0", *flags)
        coordinator, address = stack.enter_context(serve)
        os.environ.update(
            TUNEPOOL_ADDRESS=address[0],
            TUNEPOOL_KEY=str(folder / "allowed/peer.key_secret"),
            TUNEPOOL_SERVER_KEY=str(folder / "server.key"),
            TUNEPOOL_HOME=str(folder / "client"),
        )
        if node_devices is not None:
            stack.enter_context(running(folder / "node.log", "joined", "worker", "--devices", node_devices))
        yield coordinator
