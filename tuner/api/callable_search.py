"""From a callable, its space and each case's arguments to the drivers of their searches."""

import functools
import inspect
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tunepool.api import winner_files
from tunepool.client.campaign import Campaign
from tunepool.client.course import Course
from tunepool.client.driver import compiler_settings
from tunepool.client.plan import Plan
from tunepool.options import EXHAUSTIVE, GRAPH, Options
from tunepool.pool.base import PoolHandle
from tunepool.pool.pool import venue_for
from tunepool.protocol.types import Blob, Builder, Compile, Device, Job, digest
from tunepool.results import label
from tunepool.runtime.build import pack_for_build
from tunepool.runtime.check import argument_names, ignored_names
from tunepool.runtime.payload.entries import BuiltCall, Call, Program, WorkloadPayload
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.payload.tensors import Exporter
from tunepool.runtime.triton.compile import StagesHook, compiler_identity, current_stages_hook, ptxas_options
from tunepool.runtime.validation import check_function
from tunepool.store.store import ProblemStore, problem_on
from tunepool.store.winners import FolderContents
from tunepool.strategies.space import SpaceLike, space_of

Arguments = tuple[Any, ...] | Callable[[], tuple[Any, ...]]


@dataclass(frozen=True)
class _Candidate:
    """What all cases' jobs for one config have in common."""

    id: str
    label: str
    build: Compile | None


class CallableSearch:
    def __init__(
        self,
        fn: Callable[..., object],
        space: SpaceLike,
        build: Callable[[Any], object] | None,
        key: object,
        gpu: str | None,
        options: Options,
        cases: int = 1,
    ) -> None:
        _check(fn, build, gpu)
        self.name: str = getattr(fn, "__name__", type(fn).__name__)
        self._fn, self._build, self._key, self._gpu, self._options = fn, build, key, gpu, options
        first = options.policy.max_trials if options.policy.strategy == EXHAUSTIVE else None
        # One more, in case the baseline is among them.
        self.campaign = Campaign(space_of(space, first and first + 1), options, stored=key is not None, cases=cases)
        self._stages_hook = current_stages_hook()
        self._packed_build = None if build is None else pack_for_build(self._hooked(build), "build")
        self._labels: defaultdict[str, set[str]] = defaultdict(set)  # by the configs' fingerprints
        self._fingerprints: dict[int, str] = {}
        self._candidates: dict[int, _Candidate] = {}
        for position in self.campaign.fixed or () if key is not None else ():
            self._fingerprint(position)

    def _hooked(self, build: Callable[[Any], object]) -> Callable[[Any], object]:
        return build if self._stages_hook is None else functools.partial(self._stages_hook.call_with, build)

    @functools.cached_property
    def venue(self) -> PoolHandle:
        return venue_for(self._options.pool, self._gpu)

    def plan(self, args: Arguments, case: int = 0, case_label: str | None = None) -> Plan:
        fn, key, check, campaign = self._fn, self._key, self._options.check, self.campaign
        what = "args" if case_label is None else f"the case {case_label}"
        if not (isinstance(args, tuple | list) or callable(args)):
            raise TypeError(f"{what} must be a tuple or a function that returns one, not {type(args).__name__}")
        args, parameters = args if callable(args) else tuple(args), _parameters(fn)
        named: dict[str, object] = {"args": args}
        if not callable(args):
            named = dict(zip(argument_names(parameters, len(args)), args, strict=False))
        where = "" if case_label is None else f", in {what},"
        inputs = Exporter(named | {f"fn ({self.name})": fn}, lambda name: name + where)
        inputs.pack(self._stages_hook, "Triton's add_stages_inspection_hook")
        if check is not None:
            inputs.pack(check, "check")
            if not callable(args):
                ignored_names(check, argument_names(parameters, len(args)))
        made = {position: self._job(position, inputs) for position in campaign.fixed or ()}  # so errors come at once
        program = Program(fn, args)
        graph = self._options.timer == GRAPH
        brief = WorkloadPayload(program, inputs.views(), parameters, check, graph=graph, stages_hook=self._stages_hook)
        shelf = self._shelf(program, case_label)

        def job_of(position: int) -> Job:
            return made.pop(position, None) or self._job(position, inputs)

        def files_of(winner: int, artifacts: Mapping[str, Blob]) -> FolderContents:
            build = self._candidates[winner].build
            return winner_files.of_callable(fn, campaign.config_at(winner), named, artifacts, build.id if build else "")

        packed, course = inputs.pack(brief, "fn with its args"), Course(campaign, case, shelf)
        needs_files = key is not None or self._build is not None
        return Plan(shelf, inputs, packed, course, job_of, files_of if needs_files else None, traced=True)

    def _shelf(self, program: Program, case_label: str | None) -> ProblemStore:
        device, identity = self.venue.devices[0], None
        if self._key is not None:
            code, key = fingerprint((program, self._build)), fingerprint(self._key, contents=True)
            identity = digest(code, key, _compiler(device, self._stages_hook), *self._options.method)
        case = "" if case_label is None else f"[{case_label}]"
        problem = problem_on(device, identity, self.name, label(self._key) + case, "sweep" if case else "tune")
        return ProblemStore(self.venue.home, problem, self._key is not None, self.name + case)

    def _job(self, position: int, inputs: Exporter) -> Job:
        # Cases' threads may get here together, and must end up with the same compile.
        each = self._candidates.get(position) or self._candidates.setdefault(position, self._candidate(position))
        entry = Call(self.campaign.config_at(position)) if each.build is None else BuiltCall(each.build.id)
        compiles: Iterable[Compile] = filter(None, [each.build])
        # The arguments' layouts are part of the problem, so all launches of a job are alike.
        packed = inputs.pack(entry, f"the config {each.label}")
        return Job(each.id, each.label, "call", packed, tuple(compiles), is_callable=True)

    def _candidate(self, position: int) -> _Candidate:
        config = self.campaign.config_at(position)
        text, identity, build = label(config), str(position), None
        if self._key is not None:
            # A dict's order is no part of its identity, unless it is all that tells two configs apart.
            identity = self._fingerprint(position)
            identity = digest(identity, text) if len(self._labels[identity]) > 1 else identity
        if self._packed_build is not None:
            # Never shared beyond this sweep: `build` may read files or anything else that its pickle does not show.
            request = pack_for_build((config, self.venue.devices[0].target), f"the config {text}")
            build = Compile(uuid.uuid4().hex, Builder.PYTHON, self._packed_build, request)
        return _Candidate(identity, text, build)

    def _fingerprint(self, position: int) -> str:
        if position not in self._fingerprints:
            config = self.campaign.config_at(position)
            self._fingerprints[position] = digest(fingerprint(config, contents=True))
            self._labels[self._fingerprints[position]].add(label(config))
        return self._fingerprints[position]


def _check(fn: object, build: object, gpu: object) -> None:
    if hasattr(fn, "warmup") and hasattr(fn, "run"):
        raise TypeError("fn is a Triton kernel: pass a function that launches it, or use @tunepool.autotune")
    check_function("fn", fn)
    if build is not None:
        check_function("build", build)
    if gpu is not None and not isinstance(gpu, str):
        raise TypeError(f"gpu must be the name of a GPU model, not {gpu!r}; a Pool chooses devices")


def _parameters(fn: Callable[..., object]) -> tuple[str, ...]:
    """The names that `fn` has for its arguments, after the config."""
    try:
        found = inspect.signature(fn).parameters.values()
    except ValueError:  # many functions that are written in C have no signature
        return ()
    return tuple(each.name for each in found if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD))[1:]


def _compiler(device: Device, hook: StagesHook | None) -> str:
    if device.target is None:
        return compiler_settings().get("TRITON_INTERPRET", "")
    changes = filter(None, [ptxas_options(), None if hook is None else hook.id])
    return digest(compiler_identity(device.target), compiler_settings().get("TRITON_DEBUG", ""), *changes)
