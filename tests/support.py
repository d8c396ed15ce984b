"""Misbehaviour to plant in configs, and ways to watch it from outside."""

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

FAR = 1 << 40
PATIENCE = 120
# Collections, during the import of torch and at the exit, take a third of a short script's time.
_QUICKLY = "import atexit, gc; gc.set_threshold(200_000); atexit.register(gc.freeze)\n"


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
    """A config is a function to call, or the milliseconds that the work takes."""
    if callable(config):
        config()
    elif config:  # even a sleep of 0 gives the core away
        time.sleep(config / 1000)


def statuses(result):
    return [trial.status for trial in result.trials]


class Journal:
    """Lines that any process may add to."""

    def __init__(self, folder, name="journal"):
        self.path = str(Path(folder, name))

    def add(self, entry):
        with open(self.path, "a") as file:
            file.write(f"{entry}\n")

    def read(self):
        return Path(self.path).read_text().splitlines() if os.path.exists(self.path) else []

    def first_time(self, entry):
        new = str(entry) not in self.read()
        self.add(entry)
        return new


class Doorbell:
    """A named pipe on which one process waits for a word from another."""

    def __init__(self, folder, name="bell"):
        self.path = str(Path(folder, name))
        os.mkfifo(self.path)
        self._descriptor = os.open(self.path, os.O_RDWR)  # held open, so that a word waits for its reader

    def ring(self, word=""):
        with open(self.path, "w") as pipe:
            pipe.write(f"{word}\n")

    def wait(self):
        with open(self.path, "rb", buffering=0) as pipe:
            assert select.select([pipe], [], [], PATIENCE)[0], "nobody rang"
            return pipe.readline().decode().strip()


def start_script(folder, source, *, env=None, wrapper=(), **options):
    path = Path(folder, "script.py")
    path.write_text(_QUICKLY + textwrap.dedent(source))
    search_path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path} | (env or {})
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.Popen([*wrapper, sys.executable, str(path)], cwd=folder, env=environment, text=True, **streams)


def run_script(folder, source, **options):
    process = start_script(folder, source, **options)
    output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, errors
    return output, errors


def start(*command, path=(), **options):
    """`tunepool run`."""
    search_path = [*map(str, path), str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, "-m", "tunepool", "run", *command],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
        text=True,
        **{"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
    )


def run(*command, stdin="", **options):
    process = start(*command, **options)
    output, errors = process.communicate(stdin, timeout=PATIENCE)
    return process.returncode, output, errors


def tunepool_command(home, *arguments, status=0):
    """What it prints."""
    from typer.testing import CliRunner

    from tunepool.cli.app import app

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    result = CliRunner().invoke(
        app, list(map(str, arguments)), env={"TUNEPOOL_HOME": str(home)}, catch_exceptions=False
    )
    for number, handler in handlers.items():
        if signal.getsignal(number) is not handler:  # `serve` has set its own
            signal.signal(number, handler)
    assert status in (None, result.exit_code), result.output
    return result.output


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def start_fork(function):
    """The function returns an exit status, or None."""
    if (child := os.fork()) == 0:
        try:
            os._exit(function() or 0)
        except BaseException:
            traceback.print_exc()
            os._exit(99)
    return psutil.Process(child)


def in_a_fork(function):
    """Its return code, as `subprocess` gives one."""
    return start_fork(function).wait(PATIENCE)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def survivors(processes):
    """Wait for processes that are not our children to end, and return those that do not."""
    deadline = time.monotonic() + PATIENCE / 4
    while (alive := [p for p in processes if not is_gone(p)]) and time.monotonic() < deadline:
        psutil.wait_procs(alive, timeout=0.05)
    return alive
