"""What a daemon has and a private pool has not, whose one client is its owner and whose one node never changes."""

import resource
from dataclasses import dataclass, field

from tunepool.protocol import limits
from tunepool.protocol.types import Versions
from tunepool.runtime.host.env import own_versions

HEARTBEAT_TIMEOUT, DRAIN_SECONDS = 15.0, 25.0


@dataclass(frozen=True)
class DaemonConfig:
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT  # a peer that is silent for longer is lost
    drain_seconds: float = DRAIN_SECONDS
    queued_bytes: int = limits.QUEUED_BYTES
    versions: Versions = field(default_factory=own_versions)
    workers: int = field(
        default_factory=lambda: resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 2
    )  # half, for clients
