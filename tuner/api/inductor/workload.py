"""A template's choices and a generated kernel's configs are both the candidates of an `InductorWorkload`."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from triton import Config

from tunepool.api.settings import KernelSettings, with_overrides
from tunepool.options import DEFAULT_OPTIONS, Options, SearchPolicy
from tunepool.protocol.types import Blob, Device, Outcome, Problem, digest
from tunepool.results import NoValidConfig
from tunepool.runtime.host.processes import cached_attribute
from tunepool.runtime.payload.arguments import find_raw_pointer, leaves_of
from tunepool.runtime.payload.entries import Program, WorkloadPayload
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.payload.tensors import Exporter
from tunepool.runtime.triton.compile import compiler_identity
from tunepool.store.store import problem_on
from tunepool.store.winners import FolderContents
from tunepool.workloads.autotuner_call import tile_per_warp
from tunepool.workloads.base import (
    CannotIsolate,
    Configs,
    Fallback,
    PreparedWorkload,
    RecordedLaunch,
    TrialId,
    Workload,
)
from tunepool.workloads.kernel import holds_raw_addresses

ORIGIN = "inductor"


def options_for(function: Any, arg_names: Sequence[str]) -> Options | None:
    """Return the options that `install` and the settings file give a generated kernel, or None if they skip it.

    Inductor decides which configs there are, and needs times that are like its own. So those options do not apply.
    """
    settings = with_overrides(KernelSettings(None, {}), function, arg_names, key=())
    if settings.skip:
        return None
    options = settings.options or DEFAULT_OPTIONS
    return replace(options, policy=SearchPolicy(), baseline=None, timer=DEFAULT_OPTIONS.timer, skip_spills=False)


class Candidate(RecordedLaunch):
    """A candidate is one way to compute a result. Inductor compiles and launches the winner itself."""

    @property
    @abc.abstractmethod
    def id(self) -> str:
        """Return a hash of its code and its config."""

    def difference(self, files: FolderContents) -> str:
        return ""

    def load(self, files: FolderContents) -> None:
        """Do nothing: Inductor finds the binary in Triton's cache, if the pool shares that with it."""


@dataclass(frozen=True, kw_only=True, eq=False)
class InductorWorkload(Workload):
    """An Inductor workload is the candidates for one result. Its id does not depend on its arguments."""

    kernel_name: str
    code_id: str
    device: Device
    candidate_at: Callable[[int], Candidate]  # by its config's position
    arguments: dict[str, Any] = field(default_factory=dict)  # all that any candidate is launched with, by name
    reference: Callable[[], None] | None = None  # a worker calls this in place of the check's, over the arguments

    @property
    def name(self) -> str:
        return self.kernel_name

    @property
    def title(self) -> str:
        return f"{self.kernel_name} ({self.key})"

    @property
    def name_in_settings(self) -> str:
        return self.kernel_name

    @property
    def is_stored(self) -> bool:
        return True

    @property
    def fallback(self) -> Fallback:
        return Fallback.NEVER  # the adapter hands the search to Inductor instead

    def required_model(self) -> str:
        return self.device.model

    def problem_on(self, device: Device) -> Problem:
        target = self.device.target
        compiler = "interpreter" if target is None else compiler_identity(target)
        identity = digest(self.code_id, compiler, ORIGIN, *self.timing.id_parts)
        return problem_on(device, identity, self.name, str(self.key), ORIGIN)

    def compile_cost(self, config: Any) -> float:
        return tile_per_warp(config) if isinstance(config, Config) else 0

    def prepare(self, device: Device, configs: Configs, planned: Sequence[int]) -> "_PreparedCandidates":
        return _PreparedCandidates(self, configs)


class _PreparedCandidates(PreparedWorkload):
    """These are the candidates of one search, each of which is made when it is first needed."""

    has_winner_files = True

    def __init__(self, workload: InductorWorkload, configs: Configs) -> None:
        self.check = workload.check
        self.trial_ids = {}
        self._workload = workload
        self._configs = configs
        self._launch_hash = fingerprint(workload.arguments)

    @cached_attribute
    def inputs(self) -> Exporter:
        arguments = self._workload.arguments
        holder = find_raw_pointer(leaves_of(arguments), on_gpu=self._workload.device.target is not None)
        if holder is not None:
            raise CannotIsolate(holds_raw_addresses(holder))
        return Exporter(arguments, lambda name: f"the argument {name}", attributes=frozenset())

    @cached_attribute
    def payload(self) -> Blob:
        workload = self._workload
        payload = WorkloadPayload(
            program=Program(None),
            views=self.inputs.views(),
            parameters=tuple(workload.arguments),
            check=self.check and replace(self.check, reference=workload.reference),
            compiled=workload.device.target is not None,
        )
        return self.inputs.pack(payload, "the library call")

    def record(self, position: int) -> Candidate:
        candidate = self._workload.candidate_at(position)
        if position not in self.trial_ids:
            self.trial_ids[position] = TrialId(candidate.id, self._launch_hash, self._configs.label_at(position))
        return candidate

    def raise_if_isolation_failed(self, outcomes: Mapping[int, Outcome], error: NoValidConfig | None) -> None:
        """Do nothing: the adapter leaves any search without a winner to Inductor."""

    def on_stale_binary(self, difference: str) -> None:
        raise CannotIsolate(difference)
