"""The harness that every benchmark uses: the device, child processes, daemons and tables.

Importing it loads neither torch nor tunepool, so it adds nothing to a child's time. It is also the program that each
child runs: see `Child`.
"""

import argparse
import importlib
import inspect
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TUNEPOOL = (sys.executable, "-m", "tunepool")

# Kernels run on a GPU, unless Triton's interpreter is on.
ON_GPU = os.environ.get("TRITON_INTERPRET") != "1"
DEVICE = "cuda" if ON_GPU else "cpu"
POOL_DEVICE = "cuda:0" if ON_GPU else "cpu"

Variables = dict[str, str]


# Options and the device


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser that has `--tiny`, the option that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tiny", action="store_true", help="run at a size that tests the script and measures nothing")
    return parser


def require_gpu(tiny: bool) -> None:
    """Exit if there is no GPU. A tiny run starts again in Triton's interpreter instead."""
    import torch

    if ON_GPU and torch.cuda.is_available():
        return
    if not tiny:
        sys.exit("This benchmark needs an NVIDIA GPU, and TRITON_INTERPRET unset. --tiny tries it without one.")
    if ON_GPU:
        # Triton reads the variable as it is imported, which has happened by now.
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"TRITON_INTERPRET": "1"})


def count_cores() -> int:
    return len(os.sched_getaffinity(0))


def describe_machine() -> str:
    import torch
    import triton

    device = torch.cuda.get_device_name() if ON_GPU else "Triton's interpreter"
    return f"{device}, {count_cores()} cores, torch {torch.__version__}, Triton {triton.__version__}"


# Folders and environments


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def clean_environment() -> Variables:
    """Return this process's variables without tunepool's, which could change a result or name another daemon."""
    return {name: value for name, value in os.environ.items() if not name.startswith("TUNEPOOL_")}


def empty_store_environment(scratch: Path, cache: str) -> Variables:
    """Return the variables of a process with an empty store. Those with the same `cache` share Triton's binaries."""
    environment = clean_environment()
    environment["TRITON_CACHE_DIR"] = str(scratch / cache)
    environment["TUNEPOOL_HOME"] = tempfile.mkdtemp(dir=scratch)
    if not ON_GPU:
        environment["TUNEPOOL_DEVICES"] = "cpu"
    return environment


def fresh_environment(scratch: Path, cache: str) -> Variables:
    """Return the variables of a child with an empty store. All children cache Python's bytecode, and share it."""
    environment = empty_store_environment(scratch, cache)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment.setdefault("PYTHONPYCACHEPREFIX", str(scratch / "bytecode"))
    return environment


@contextmanager
def using_environment(environment: Variables) -> Iterator[None]:
    """Replace this process's variables until the block ends."""
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update(environment)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def load_figures(file: Path | None) -> dict[str, Any]:
    """Return the figures that earlier commands have saved in the file, if any."""
    if file is None or not file.exists():
        return {}
    return json.loads(file.read_text())


def save_figures(file: Path | None, figures: dict[str, Any]) -> None:
    if file is not None:
        file.write_text(json.dumps(figures))


# Child processes


class Child:
    """A Child calls one function of a benchmark in a new Python process. Its arguments and result travel as JSON.

    With `pool_first`, the process opens a pool before it imports the function's module, and so before torch.
    A `wrapper` is a command that starts the process. Leaving a `with` block kills the process if it still runs.
    """

    def __init__(
        self,
        function: Callable[..., dict],
        environment: Variables,
        *,
        pool_first: bool = False,
        wrapper: Sequence[str] = (),
        **arguments: object,
    ) -> None:
        self._name = function.__name__
        module = Path(inspect.getfile(function)).stem
        call = {"module": module, "function": self._name, "arguments": arguments, "pool_first": pool_first}
        command = [*wrapper, sys.executable, __file__, json.dumps(call)]
        self._began = time.perf_counter()
        self.process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *exception: object) -> None:
        with self.process:  # closes its pipes and waits for it
            self.process.kill()

    def is_running(self) -> bool:
        return self.process.poll() is None

    def result(self) -> dict[str, Any]:
        """Wait for the function's result, and add the time of the whole process as "process_seconds"."""
        output, _ = self.process.communicate()
        seconds = time.perf_counter() - self._began
        if self.process.returncode:
            sys.exit(f"The process that ran {self._name} ended with status {self.process.returncode}.")
        last_line = output.splitlines()[-1]
        print(f"{self._name}, {seconds:.1f} s: {last_line[:240]}", file=sys.stderr, flush=True)
        return json.loads(last_line) | {"process_seconds": seconds}


def run_child(function: Callable[..., dict], environment: Variables, **arguments: Any) -> dict[str, Any]:
    """Call the function in a new process, and return its result."""
    with Child(function, environment, **arguments) as child:
        return child.result()


def wait_for_parent() -> None:
    """Block a child until its parent asks for the result, which closes the child's standard input."""
    sys.stdin.read()


def _run_as_child(module: str, function: str, arguments: dict[str, object], pool_first: bool) -> None:
    with ExitStack() as stack:
        if pool_first:
            import tunepool

            stack.enter_context(tunepool.Pool())
        result = getattr(importlib.import_module(module), function)(**arguments)
        print(json.dumps(result))


def tunepool_json(environment: Variables, *arguments: str) -> Any:
    """Run a `tunepool` command with `--json`, and return what it prints."""
    return json.loads(subprocess.check_output([*TUNEPOOL, *arguments, "--json"], env=environment))


# Daemons


def exit_on_sigterm() -> None:
    """Make SIGTERM unwind the stack, so that no process that this one has started is left running."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    # A pool of processes ends its children by this signal. One that is about to wait for a lock would miss a handler.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


class DaemonKeys:
    """DaemonKeys makes the key of a coordinator, and the one key that its nodes and clients share."""

    def __init__(self, folder: Path) -> None:
        self._server = folder / "server"
        self._peer = folder / "allowed" / "peer"
        subprocess.run([*TUNEPOOL, "keygen", self._server, self._peer], check=True, capture_output=True)

    def serve_command(self, address: str) -> list[str]:
        """Return the command of a coordinator that has no node of its own."""
        keys = ["--key", f"{self._server}.key_secret", "--allow", str(self._peer.parent)]
        return [*TUNEPOOL, "serve", "--listen", address, *keys, "--devices", "none", "--cores", "0"]

    def peer_variables(self, address: str) -> Variables:
        """Return the variables that lead a node or a client to the coordinator."""
        return {
            "TUNEPOOL_ADDRESS": address,
            "TUNEPOOL_KEY": f"{self._peer}.key_secret",
            "TUNEPOOL_SERVER_KEY": f"{self._server}.key",
        }


@dataclass(frozen=True)
class Daemon:
    """A Daemon is a running coordinator on loopback TCP."""

    coordinator: subprocess.Popen
    environment: Variables  # its own, which name its store
    peer_variables: Variables  # those that lead a client to it


@contextmanager
def running_daemon(environment: Variables, node_devices: Sequence[str] = ()) -> Iterator[Daemon]:
    """Run a daemon with these variables. It has one node if devices are given, and none otherwise."""
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        keys = DaemonKeys(scratch)

        serve_log = scratch / "serve.log"
        coordinator = stack.enter_context(_running(keys.serve_command("tcp://127.0.0.1:0"), environment, serve_log))
        peer_variables = keys.peer_variables(_wait_for_log(coordinator, serve_log, r"tcp://[\d.:]+"))

        if node_devices:
            node_log = scratch / "node.log"
            join = [*TUNEPOOL, "worker", "--devices", ",".join(node_devices)]
            node = stack.enter_context(_running(join, environment | peer_variables, node_log))
            _wait_for_log(node, node_log, "joined")
        yield Daemon(coordinator, environment, peer_variables)


@contextmanager
def daemon(node_devices: Sequence[str] = ()) -> Iterator[subprocess.Popen]:
    """Run a daemon as this process's default pool, and yield its coordinator's process."""
    exit_on_sigterm()
    with (
        scratch_folder() as scratch,
        running_daemon(empty_store_environment(scratch, "triton"), node_devices) as running,
        using_environment(empty_store_environment(scratch, "triton") | running.peer_variables),
    ):
        yield running.coordinator


@contextmanager
def _running(command: list[str], environment: Variables, log: Path) -> Iterator[subprocess.Popen]:
    with log.open("w") as file, subprocess.Popen(command, env=environment, stderr=file) as process:
        try:
            yield process
        finally:
            process.terminate()


def _wait_for_log(process: subprocess.Popen, log: Path, pattern: str) -> str:
    """Return the first match of the pattern in the process's log, once there is one."""
    while True:
        match = re.search(pattern, log.read_text())
        if match:
            return match[0]
        if process.poll() is not None:
            sys.exit(log.read_text())
        time.sleep(0.05)


# Tables


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print an aligned Markdown table, with an empty line before it."""
    lines = [[str(cell) for cell in line] for line in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print()
    for label, *figures in lines:
        cells = [label.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
        print(f"| {' | '.join(cells)} |", flush=True)


def print_rows(rows: Sequence[dict[str, object]]) -> None:
    """Print a table whose rows have their cells by their headings."""
    print_table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    _run_as_child(**json.loads(sys.argv[1]))
