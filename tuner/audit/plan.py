"""A plan has the options of one audit that apply to all its launches."""

import time

from msgspec import Struct, field

from tunepool.protocol.types import Target

DEFAULT_REPEATS = 8


class Plan(Struct, frozen=True):
    """A plan is what the command line has asked for."""

    max_launches: int | None = None  # for each kernel
    targets: tuple[Target, ...] = ()  # the other GPUs to compile for
    repeats: int = DEFAULT_REPEATS  # how often each config is launched and compared
    began: float = field(default_factory=time.time)  # in seconds since 1970
