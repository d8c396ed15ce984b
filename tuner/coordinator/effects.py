"""What the coordinator's logic asks its socket loop to do."""

from dataclasses import dataclass

from tunepool.protocol.messages import Message
from tunepool.store.records import Change


@dataclass(frozen=True)
class Send:
    peer: str
    message: Message


@dataclass(frozen=True)
class HangUp:
    peer: str


Effect = Send | HangUp | Change
