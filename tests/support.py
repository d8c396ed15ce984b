"""Faults to plant in configs, and ways to start and watch processes from outside."""

import ctypes
import os
import select
import signal
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path

import psutil

FAR = 1 << 40  # An access at this address or offset faults.
PATIENCE = 120  # A test waits this many seconds for anything before it fails.
# Garbage collections, during the import of torch and at the exit, take a third of a short script's time.
_FEWER_COLLECTIONS = "import atexit, gc; gc.set_threshold(200_000); atexit.register(gc.freeze)\n"


def segfault():
    ctypes.memset(FAR, 0, 1)


def spin():
    while True:
        pass


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_value_error():
    raise ValueError("this tile is too odd")


def act(config, *args):
    """Call the config if it is a function, or else sleep for that many milliseconds."""
    if callable(config):
        config()
    elif config:  # Even a sleep of 0 gives the core away.
        time.sleep(config / 1000)


def statuses(result):
    """Return the status of each trial, in order."""
    return [trial.status for trial in result.trials]


class Journal:
    """A Journal is a file of lines that any process may append to."""

    def __init__(self, folder, name="journal"):
        self.path = str(Path(folder, name))

    def add(self, entry):
        with open(self.path, "a") as file:
            file.write(f"{entry}\n")

    def read(self):
        return Path(self.path).read_text().splitlines() if os.path.exists(self.path) else []

    def first_time(self, entry):
        """Append the entry, and return whether it was new."""
        new = str(entry) not in self.read()
        self.add(entry)
        return new


class Doorbell:
    """A Doorbell is a named pipe on which one process waits for a line from another."""

    def __init__(self, folder, name="bell"):
        self.path = str(Path(folder, name))
        os.mkfifo(self.path)
        self._descriptor = os.open(self.path, os.O_RDWR)  # While this is open, a line stays until it is read.

    def ring(self, word=""):
        """Send a line without waiting for its reader."""
        with open(self.path, "w") as pipe:
            pipe.write(f"{word}\n")

    def wait(self):
        """Wait for the next line, and return it."""
        with open(self.path, "rb", buffering=0) as pipe:
            assert select.select([pipe], [], [], PATIENCE)[0], "nobody rang"
            return pipe.readline().decode().strip()


def start_script(folder, source, *, env=None, wrapper=(), **options):
    """Write the source to `script.py` in the folder, and start it there. It can import the tests' helpers."""
    path = Path(folder, "script.py")
    path.write_text(_FEWER_COLLECTIONS + textwrap.dedent(source))
    search_path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path} | (env or {})
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.Popen([*wrapper, sys.executable, str(path)], cwd=folder, env=environment, text=True, **streams)


def run_script(folder, source, **options):
    """Run a script that must succeed, and return its stdout and stderr."""
    process = start_script(folder, source, **options)
    output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, errors
    return output, errors


def start_tunepool_run(*command, path=(), **options):
    """Start `tunepool run` with these arguments. The folders in `path` come first in its PYTHONPATH."""
    search_path = [*map(str, path), str(Path(__file__).parent)]
    if os.environ.get("PYTHONPATH"):
        search_path.append(os.environ["PYTHONPATH"])
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.Popen(
        [sys.executable, "-m", "tunepool", "run", *command],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
        text=True,
        **streams,
    )


def tunepool_run(*command, stdin="", **options):
    """Run `tunepool run` with these arguments, and return its exit status, stdout and stderr."""
    process = start_tunepool_run(*command, **options)
    output, errors = process.communicate(stdin, timeout=PATIENCE)
    return process.returncode, output, errors


def torchrun(ranks):
    """Return the command that runs a script as so many ranks, which meet over loopback."""
    rendezvous = ("--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    return sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous


def tunepool_command(home, *arguments, status=0):
    """Run a `tunepool` command in this process, on the store `home`, and return what it prints.

    The command must exit with `status`, unless that is None.
    """
    from typer.testing import CliRunner

    from tunepool.cli.app import app

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    result = CliRunner().invoke(
        app, list(map(str, arguments)), env={"TUNEPOOL_HOME": str(home)}, catch_exceptions=False
    )
    for number, handler in handlers.items():
        if signal.getsignal(number) is not handler:  # `serve` installs handlers of its own.
            signal.signal(number, handler)
    assert status in (None, result.exit_code), result.output
    return result.output


def contents(folder):
    """Return a snapshot of a folder: the bytes of each file, and False for each subfolder, by relative path."""
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def install_package(site, package, version, *, distribution=None, source=""):
    """Put a package into a folder as pip would, and return the folder of its record."""
    file = Path(*package.split("."), "__init__.py")
    name = (distribution or package).replace("-", "_")
    record = Path(site, f"{name}-{version}.dist-info")
    for folder in (record, Path(site, file.parent)):
        folder.mkdir(parents=True, exist_ok=True)
    Path(site, file).write_text(source)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (record / "RECORD").write_text(f"{file},,\n")
    return record


def start_fork(function):
    """Call the function in a forked child, and return that process. The function returns its exit status, or None."""
    child = os.fork()
    if child == 0:
        try:
            os._exit(function() or 0)
        except BaseException:
            traceback.print_exc()
            os._exit(99)
    return psutil.Process(child)


def in_a_fork(function):
    """Call the function in a forked child, and return the child's return code as `subprocess` would."""
    return start_fork(function).wait(PATIENCE)


def is_gone(process):
    """Return whether the process has ended. A zombie has."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def survivors(processes):
    """Wait for processes that are not our children to end, and return those that do not."""
    deadline = time.monotonic() + PATIENCE / 4
    while True:
        alive = [process for process in processes if not is_gone(process)]
        if not alive or time.monotonic() >= deadline:
            return alive
        psutil.wait_procs(alive, timeout=0.05)
