"""Any Python callable can be a workload: `fn(config, *args)`, or with a build step `fn(build(config), *args)`."""

import functools
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunepool.protocol.types import Blob, Builder, Compile, Device, Outcome, Problem, digest
from tunepool.results import NoValidConfig, label
from tunepool.runtime.build import build_to_files, pack_for_build
from tunepool.runtime.check import argument_names, ignored_names
from tunepool.runtime.payload.entries import BuiltCall, Call, Program, Runnable, WorkloadPayload
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.payload.tensors import Exporter
from tunepool.runtime.torch_modes import TorchModes
from tunepool.runtime.triton.compile import (
    StagesHook,
    binaries_to_files,
    compiler_identity,
    compiler_variables,
    current_stages_hook,
    ptxas_options,
)
from tunepool.runtime.validation import check_function
from tunepool.store.store import problem_on
from tunepool.store.winners import FolderContents
from tunepool.workloads.base import Configs, Fallback, PreparedWorkload, RecordedLaunch, TrialId, Workload

Arguments = tuple[Any, ...] | Callable[[], tuple[Any, ...]]
_ANY_CALL = "call"  # the arguments' layouts are part of the problem's id, so all launches of a config are alike


@dataclass(frozen=True, kw_only=True, eq=False)
class CallableWorkload(Workload):
    """A callable workload is a function that does the work once, with the arguments of one case.

    The Triton kernels that it launches are found as it runs in a worker, and go to the compile workers from there.
    """

    fn: Callable[..., object]
    args: Arguments = ()
    build: Callable[[Any], object] | None = None
    case: str | None = None  # its label, if it is one case of a sweep
    modes: TorchModes = field(default_factory=TorchModes.current)
    stages_hook: StagesHook | None = field(default_factory=current_stages_hook)

    has_timeline = True

    def __post_init__(self) -> None:
        if hasattr(self.fn, "warmup") and hasattr(self.fn, "run"):
            raise TypeError("fn is a Triton kernel: pass a function that launches it, or use @tunepool.autotune")
        check_function("fn", self.fn)
        if self.build is not None:
            check_function("build", self.build)
        if not (isinstance(self.args, tuple | list) or callable(self.args)):
            what = "args" if self.case is None else f"the case {self.case}"
            raise TypeError(f"{what} must be a tuple or a function that returns one, not {type(self.args).__name__}")

    @property
    def name(self) -> str:
        return str(getattr(self.fn, "__name__", type(self.fn).__name__))

    @property
    def title(self) -> str:
        return self.name + self._case_suffix

    @property
    def is_stored(self) -> bool:
        return self.key is not None

    @property
    def fallback(self) -> Fallback:
        return Fallback.NEVER

    @property
    def program(self) -> Program:
        """Return the function with its arguments, as a worker gets them."""
        args = self.args if callable(self.args) else tuple(self.args)
        return Program(self.fn, args, self.modes)

    def required_model(self) -> None:
        return None

    def problem_on(self, device: Device) -> Problem:
        identity = None
        if self.is_stored:
            code = fingerprint((self.program, self.build))
            key = fingerprint(self.key, contents=True)
            identity = digest(code, key, self._compiler_identity(device), *self.timing.id_parts)
        origin = "tune" if self.case is None else "sweep"
        return problem_on(device, identity, self.name, label(self.key) + self._case_suffix, origin)

    def compile_cost(self, config: Any) -> float:
        return 0

    def prepare(self, device: Device, configs: Configs, planned: Sequence[int]) -> "PreparedCallable":
        return PreparedCallable(self, device, configs, planned)

    def difference(self, config: Any, files: FolderContents) -> str:
        """Return how the winner's build differs from this process's. A language that can tell overrides this."""
        return ""

    def on_stale_binary(self, difference: str) -> None:
        """React to a difference that a new search has not removed. Override this together with `difference`."""
        raise NotImplementedError

    @property
    def _case_suffix(self) -> str:
        return "" if self.case is None else f"[{self.case}]"

    def _compiler_identity(self, device: Device) -> str:
        variables = compiler_variables()
        if device.target is None:
            return variables.get("TRITON_INTERPRET", "")
        parts = [compiler_identity(device.target), variables.get("TRITON_DEBUG", "")]
        options = ptxas_options()
        if options:
            parts.append(options)
        if self.stages_hook is not None:
            parts.append(self.stages_hook.id)
        return digest(*parts)


class PreparedCallable(PreparedWorkload):
    """A prepared callable has pickled its function, arguments and check, so that any error in them comes at once."""

    def __init__(self, workload: CallableWorkload, device: Device, configs: Configs, planned: Sequence[int]) -> None:
        self.workload = workload
        self.device = device
        self.configs = configs
        self.check = workload.check
        self.has_winner_files = workload.is_stored or workload.build is not None
        self.trial_ids = {}
        self.packed_build = self._pack_build()
        self._parameters = _parameters_after_the_config(workload.fn)
        self.named_args = self._name_args()
        self._inputs = self._export_inputs()
        self._payload = self._pack_payload()
        self._labels: defaultdict[str, set[str]] = defaultdict(set)  # by the configs' fingerprints
        if workload.is_stored:
            for position in planned:
                self._labels[configs.fingerprint_at(position)].add(configs.label_at(position))

    @property
    def inputs(self) -> Exporter:
        return self._inputs

    @property
    def payload(self) -> Blob:
        return self._payload

    def record(self, position: int) -> RecordedLaunch:
        if position not in self.trial_ids:
            self.trial_ids[position] = TrialId(self._identify(position), _ANY_CALL, self.configs.label_at(position))
        return _CallableLaunch(self, position)

    def raise_if_isolation_failed(self, outcomes: Mapping[int, Outcome], error: NoValidConfig | None) -> None:
        """Do nothing: a callable runs only in workers, so its failures there stand."""

    def on_stale_binary(self, difference: str) -> None:
        self.workload.on_stale_binary(difference)

    def _identify(self, position: int) -> str:
        if not self.workload.is_stored:
            return str(position)
        config_hash = self.configs.fingerprint_at(position)
        text = self.configs.label_at(position)
        self._labels[config_hash].add(text)
        # A dict's order is no part of its identity, unless it is all that tells two configs apart.
        if len(self._labels[config_hash]) > 1:
            return digest(digest(config_hash), text)
        return digest(config_hash)

    def _pack_build(self) -> Blob | None:
        build = self.workload.build
        if build is None:
            return None
        if "build" not in self.configs.shared:
            if self.workload.stages_hook is not None:
                build = functools.partial(self.workload.stages_hook.call_with, build)
            self.configs.shared["build"] = pack_for_build(build, "build")
        packed: Blob = self.configs.shared["build"]
        return packed

    def _name_args(self) -> dict[str, object]:
        args = self.workload.args
        if callable(args):
            return {"args": args}
        return dict(zip(argument_names(self._parameters, len(args)), args, strict=False))

    def _export_inputs(self) -> Exporter:
        workload = self.workload
        where = "" if workload.case is None else f", in the case {workload.case},"
        return Exporter(self.named_args | {f"fn ({workload.name})": workload.fn}, lambda name: name + where)

    def _pack_payload(self) -> Blob:
        workload = self.workload
        # These two are packed by themselves first, so that an error names the one that cannot be pickled.
        self._inputs.pack(workload.stages_hook, "Triton's add_stages_inspection_hook")
        if workload.check is not None:
            self._inputs.pack(workload.check, "check")
            if not callable(workload.args):  # this raises now if the check names an output that cannot exist
                ignored_names(workload.check, argument_names(self._parameters, len(workload.args)))
        payload = WorkloadPayload(
            program=workload.program,
            views=self._inputs.views(),
            parameters=self._parameters,
            check=workload.check,
            graph=workload.timing.uses_graph,
            stages_hook=workload.stages_hook,
        )
        return self._inputs.pack(payload, "fn with its args")


class _CallableLaunch(RecordedLaunch):
    """A _CallableLaunch is one config's call of the function, with its build if there is one."""

    runs_python = True

    def __init__(self, prepared: PreparedCallable, position: int) -> None:
        self._prepared = prepared
        self._position = position
        self._config = prepared.configs.config_at(position)

    @property
    def _build_id(self) -> str:
        # The cases of one sweep share a build. Nobody else may: `build` can read files, which its pickle does not show.
        return digest(self._prepared.configs.id, str(self._position))

    def runnable(self) -> Runnable:
        if self._prepared.packed_build is None:
            return Call(self._config)
        return BuiltCall(self._build_id)

    def compiles(self) -> tuple[Compile, ...]:
        prepared = self._prepared
        if prepared.packed_build is None:
            return ()
        shared = prepared.configs.shared
        if self._build_id not in shared:
            what = f"the config {prepared.configs.label_at(self._position)}"
            request = pack_for_build((self._config, prepared.device.target), what)
            shared.setdefault(self._build_id, Compile(self._build_id, Builder.PYTHON, prepared.packed_build, request))
        return (shared[self._build_id],)

    def description(self) -> tuple[str, Mapping[str, object]]:
        return source_of(self._prepared.workload.fn), {"config": self._config, "arguments": self._prepared.named_args}

    def binaries(self, artifacts: Mapping[str, Blob]) -> FolderContents:
        files = binaries_to_files(artifact for name, artifact in artifacts.items() if name != self._build_id)
        if self._build_id in artifacts:
            files |= build_to_files(artifacts[self._build_id].data)
        return files

    def difference(self, files: FolderContents) -> str:
        return self._prepared.workload.difference(self._config, files)

    def load(self, files: FolderContents) -> None:
        """Do nothing: the caller gets the build's result from `Result.built`."""


def source_of(function: Any) -> str:
    """Return a function's source text, or a comment that says why Python has none."""
    try:
        return textwrap.dedent(inspect.getsource(function))
    except Exception as error:  # the file may be in the middle of an edit
        return f"# Python has no source of this callable: {label(str(error))}\n"


def _parameters_after_the_config(fn: Callable[..., object]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # many functions that are written in C have no signature
        return ()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return tuple(names[1:])
