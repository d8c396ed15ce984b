"""One search, as a device worker holds it: vetting and interleaved timing."""

import random
import time
from collections.abc import Callable
from typing import Any

import numpy
import torch

from tunepool.protocol.jobs import Blob, Effort
from tunepool.protocol.messages import Task
from tunepool.protocol.payload.entries import Entry, Program
from tunepool.protocol.payload.memory import unpack
from tunepool.worker.device.backend import Backend, Stopwatch
from tunepool.worker.device.workspace import Workspace


class LoadedSearch:
    def __init__(self, backend: Backend, workspace: Workspace, packed_program: Blob) -> None:
        self.workspace = workspace
        self.artifacts: dict[str, Blob] = {}
        self.current_job: int | None = None
        self._backend = backend
        program: Program = unpack(packed_program, workspace)
        self._shared, self._modes = program.shared, program.modes
        self._args = self._make_args(program.args) if callable(program.args) else program.args
        self._work: dict[int, Callable[[], object]] = {}
        self._stopwatches: dict[int, Stopwatch] = {}

    def _make_args(self, make: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        random.seed(0)
        numpy.random.seed(0)
        torch.manual_seed(0)
        with self._modes.applied():
            args = make()
        if not isinstance(args, tuple | list):
            raise TypeError(f"the args function must return a tuple, not {type(args).__name__}")
        self.workspace.take_over(args)
        return tuple(args)

    def bind(self, task: Task) -> None:
        self.current_job = task.job
        self.artifacts.update(task.artifacts)
        if task.job not in self._work:
            entry: Entry = unpack(task.entry, self.workspace)
            self._work[task.job] = entry.bind(self._shared, self._args, self.artifacts)

    def measure(self, jobs: list[int], effort: Effort, launching: Callable[[], None]) -> list[list[float]]:
        """Every launch is on pristine inputs, and is announced by `launching`."""

        def reset() -> None:
            launching()
            self.workspace.restore()

        with self._modes.applied():
            for job in jobs:
                if job not in self._stopwatches:
                    reset()
                    self._vet(job)
            return self._interleave(jobs, effort, reset)

    def _vet(self, job: int) -> None:
        """One untimed launch, alone."""
        self.current_job = job
        self._work[job]()
        self._backend.synchronize()
        self.workspace.note_changes()
        self._stopwatches[job] = self._backend.stopwatch(self._work[job])

    def _interleave(self, jobs: list[int], effort: Effort, reset: Callable[[], None]) -> list[list[float]]:
        """Take one sample of each job in turn, so that drift and neighbours affect all alike."""
        samples: dict[int, list[float]] = {job: [] for job in jobs}
        order, shuffler = list(jobs), random.Random(0)
        out_of_time = time.monotonic() + effort.seconds * len(jobs)
        for taken in range(effort.samples):
            if taken >= effort.at_least and time.monotonic() > out_of_time:
                break
            shuffler.shuffle(order)
            for job in order:
                self.current_job = job
                samples[job].append(self._stopwatches[job].sample(reset))
        return list(samples.values())
