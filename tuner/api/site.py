"""Where a kernel is tuned for one key, and where its results are kept."""

import torch

from tunepool.api.subject import Subject
from tunepool.options import Options
from tunepool.pool import local
from tunepool.pool.base import PoolHandle
from tunepool.pool.pool import venue_for
from tunepool.protocol.errors import BadState
from tunepool.protocol.types import digest
from tunepool.results import label
from tunepool.runtime.payload.entries import UserTimer
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.store.store import ProblemStore, problem_on

DECORATOR = "autotune"


class Site:
    def __init__(
        self, subject: Subject, key: object, origin: str, options: Options, timer: UserTimer | None = None
    ) -> None:
        self.subject, self.options, self.timer = subject, options, timer
        self.venue = _venue(subject, options)
        self.target = None if subject.interpreted else self.venue.devices[0].target
        compiler = "interpreter" if self.target is None else subject.compiler(self.target)
        timing = options.method if timer is None else [fingerprint(timer)]
        front_end = [] if origin == DECORATOR else [origin]
        identity = digest(subject.identity, fingerprint(key), compiler, *timing, *front_end)
        problem = problem_on(self.venue.devices[0], identity, subject.name, label(key), origin)
        self.shelf = ProblemStore(self.venue.home, problem)


def _venue(subject: Subject, options: Options) -> PoolHandle:
    """The winner is launched by the caller, so it is chosen on the caller's model of device."""
    if subject.interpreted:
        return venue_for(options.pool, local.cpu(0).model)
    if (gpu := local.current_gpu()) is None:
        raise BadState(
            f"cannot tune {subject.name}: no GPU is visible. To run Triton kernels on the CPU, "
            "set TRITON_INTERPRET=1 before importing triton"
        )
    if torch.cuda.is_current_stream_capturing():
        raise BadState(f"cannot tune {subject.name} while a CUDA graph is captured: call it once before")
    return venue_for(options.pool, gpu.model)
