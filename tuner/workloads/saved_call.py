"""A call of an autotuned kernel that was saved in a recording is a workload too. It runs nothing in this process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from triton import Config

from tunepool.protocol.types import Target
from tunepool.runtime.torch_modes import TorchModes
from tunepool.runtime.triton.compile import StagesHook
from tunepool.runtime.triton.launch import Hooks, Launch
from tunepool.runtime.triton.record import DryRun, Recorder
from tunepool.workloads.autotuner_call import tile_per_warp
from tunepool.workloads.base import Configs, Fallback
from tunepool.workloads.kernel import AutotunerKey, CallingConvention, ConfigLaunch, KernelWorkload, SearchLaunches
from tunepool.workloads.triton import TritonWorkload


class FailedInTheProgram(Exception):
    """A config's heuristics or grid raised when its launch was recorded."""


@dataclass(frozen=True)
class _SavedConfigLaunch(ConfigLaunch):
    """This is a config's launch, with what the kernel's wrappers made of it in the program."""

    unwrapped: Launch | str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class SavedCall(CallingConvention):
    """A saved call has each config's launch as the kernel itself got it, after its heuristics and with its grid."""

    args: tuple[Any, ...]
    inputs: dict[str, Any]
    key: AutotunerKey
    launches: Sequence[Launch | str]  # by position; a text says why the config has none

    fallback = Fallback.NEVER

    @property
    def autotuner_key(self) -> AutotunerKey:
        return self.key

    def make(self, workload: KernelWorkload, configs: Configs, planned: Sequence[int]) -> SearchLaunches:
        launches: dict[int, ConfigLaunch] = {}
        for position, config in enumerate(configs.space):
            launch = self.launches[position]
            hooks = Hooks() if isinstance(launch, str) else launch.hooks
            launches[position] = _SavedConfigLaunch(config, config.all_kwargs(), self.args, {}, hooks, launch)
        return SearchLaunches(launches, self.inputs, workload.check)

    def compile_cost(self, config: Config) -> float:
        return tile_per_warp(config)


@dataclass(frozen=True, kw_only=True, eq=False)
class SavedWorkload(TritonWorkload):
    """A saved workload is a Triton workload with a `SavedCall`. It has the ids that the program's own workload has."""

    stages_hook: StagesHook | None
    modes: TorchModes

    has_timeline = True

    @property
    def title(self) -> str:
        key = self.convention.autotuner_key
        assert key is not None
        return f"{self.name} ({key.text})"

    def torch_modes(self) -> TorchModes:
        return self.modes

    def refuse_raw_pointers(self, arguments: Mapping[str, Any], on_gpu: bool) -> None:
        """Do nothing: a launch that holds addresses is not recorded, and those of this process mean nothing to it."""

    def shared_code(self, target: Target | None) -> tuple[Any, StagesHook | None]:
        return self.kernel, self.stages_hook

    def dry_runner(self, target: Target | None) -> Callable[[ConfigLaunch], DryRun]:
        recorder = Recorder(self.kernel, target, self.stages_hook)

        def dry_run(launch: ConfigLaunch) -> DryRun:
            assert isinstance(launch, _SavedConfigLaunch)
            saved = launch.unwrapped
            if isinstance(saved, str):
                raise FailedInTheProgram(saved)
            specialized = recorder.record(saved.args, saved.kwargs | {"grid": saved.grid, "warmup": False}, Hooks())
            return replace(specialized, launch=saved)

        return dry_run
