"""The scheduler returns these effects, and the server carries them out."""

from dataclasses import dataclass

from tunepool.protocol.messages import Message
from tunepool.store.records import Change


@dataclass(frozen=True)
class Send:
    """Send a message to a client, node or worker."""

    peer: str
    message: Message


@dataclass(frozen=True)
class Disconnect:
    """Forget the connection to a peer."""

    peer: str


@dataclass(frozen=True)
class Log:
    """Write a line to the log that a daemon's operator reads."""

    text: str


@dataclass(frozen=True, eq=False)
class Persist:
    """Write a change down, before any message of the same step is sent."""

    change: Change
    search: str
    stored: bool  # if False, it bypasses the store, and is kept only for a coordinator that takes over from this one
    synced: bool = False  # if True, it must also be safe from a loss of power before those messages are sent


Effect = Send | Disconnect | Log | Persist
