"""These are the settings of a daemon's coordinator."""

import math
import resource
from dataclasses import dataclass, field

from tunepool.protocol import limits
from tunepool.protocol.codec import ProtocolError
from tunepool.protocol.types import Versions
from tunepool.runtime.host.env import own_versions

HEARTBEAT_TIMEOUT = 15.0
DRAIN_SECONDS = 25.0


def _max_workers() -> int:
    """Return half of the limit on open files. Each worker takes one, and the other half is left for clients."""
    _soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return hard // 2


@dataclass(frozen=True)
class DaemonConfig:
    """A DaemonConfig holds the timeouts and limits that a daemon applies to its clients and nodes.

    A private pool has none, since its clients are one user's job and its one node never changes.
    """

    heartbeat_timeout: float = HEARTBEAT_TIMEOUT  # a peer that is silent for longer is lost
    drain_seconds: float = DRAIN_SECONDS  # how long open searches may go on after a request to shut down
    queued_bytes: int = limits.QUEUED_BYTES  # the most that is held for all clients together
    max_timeout: float = math.inf  # the longest timeout for a launch that a client gets
    versions: Versions = field(default_factory=own_versions)  # every client and node must have the same
    workers: int = field(default_factory=_max_workers)  # the most on all nodes together

    @property
    def max_compile_timeout(self) -> float:
        """Return the longest timeout for a compile that a client gets. A sound one takes far longer than a launch."""
        return max(self.max_timeout, limits.COMPILE_SECONDS)

    def require_same_versions(self, theirs: Versions, role: str) -> None:
        """Raise a ProtocolError if a peer with this role has another Python or Triton than the daemon."""
        mismatch = self.versions.mismatch(theirs, role)
        if mismatch:
            raise ProtocolError(mismatch)
