"""What Ray runs for one device: a node, for as long as that lives."""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace

from tunepool.pool import local as inventory
from tunepool.protocol.startup import REFUSED, NodeStartup
from tunepool.runtime.host.files import PrivateFolder
from tunepool.runtime.host.processes import POLL_SECONDS, command_of, describe_exit, environment_of

_STARTING_SECONDS = 10  # a node that fails by itself within this time would do so again
_LAST_WORDS = 1000


class NodeDied(Exception):
    """On this, as on the loss of its process or host, Ray runs the task again."""


def run_node(startup: NodeStartup, kind: str) -> str:
    """It returns only if trying again would not help, and says why."""
    # Ray cancels through this handler, which Python leaves out if Ray was started in a script's background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    devices = inventory.gpus() if kind == "cuda" else (inventory.cpu(0),)
    if len(devices) != 1:
        return f"Ray has reserved one GPU, but CUDA finds {len(devices)} there"
    # The node is a program of its own: it forks and reaps, which a process with Ray's threads cannot do safely.
    began = time.monotonic()
    with closing(PrivateFolder()) as folder:
        startup = replace(startup, owner=os.getpid(), devices=devices, folder=folder.path)
        with subprocess.Popen(
            command_of(startup),
            env=environment_of(startup),
            cwd="/",
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,  # out of the group that Ray kills, so that it can remove its files
        ) as node:
            try:
                last_words = _relay_log(node)
            finally:
                node.terminate()
    ending = f"it {describe_exit(node.returncode)}\n{last_words}".strip()
    if node.returncode == REFUSED or (node.returncode > 0 and time.monotonic() - began < _STARTING_SECONDS):
        return ending
    raise NodeDied(ending)


def _relay_log(node: "subprocess.Popen[bytes]") -> str:
    """To Ray, which hands it to the daemon, until the node has ended. Return its last words."""
    assert node.stderr is not None
    words = ""
    while True:
        has_ended = node.poll() is not None
        # With a timeout, since Ray's cancellation interrupts no system call.
        if select.select([node.stderr], [], [], POLL_SECONDS)[0] and (data := os.read(node.stderr.fileno(), 1 << 16)):
            print(text := data.decode(errors="replace"), end="", file=sys.stderr, flush=True)
            words = (words + text)[-_LAST_WORDS:]
        elif has_ended:
            return words
