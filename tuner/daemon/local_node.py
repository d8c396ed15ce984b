"""The node that a daemon runs on its own host."""

import logging
import subprocess
import time

from tunepool.protocol.startup import NodeStartup
from tunepool.runtime.host.processes import command_of, describe_exit, environment_of

logger = logging.getLogger(__name__)
_RESTART_SECONDS = 2.0  # at least, from one start to the next
_STOP_SECONDS = 10


class LocalNode:
    def __init__(self, startup: NodeStartup) -> None:
        self._startup = startup
        self._start()

    def tend(self) -> None:
        returncode = self._process.poll()
        if returncode is not None and time.monotonic() - self._started_at > _RESTART_SECONDS:
            logger.warning("this host's node %s, and is started again", describe_exit(returncode))
            self._start()

    def close(self) -> None:
        """Once the coordinator has stopped listening, so that the node has nothing to finish."""
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _start(self) -> None:
        self._started_at = time.monotonic()
        # In a session of its own: at Ctrl-C it has to go on until the coordinator has drained.
        self._process = subprocess.Popen(
            command_of(self._startup),
            env=environment_of(self._startup),
            cwd="/",
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
