"""An audit can also compile a launch's configs for GPUs that are not at hand."""

from dataclasses import dataclass
from typing import Any

from tunepool.options import Timing
from tunepool.protocol.types import Device, Outcome, Target, TimingMode
from tunepool.runtime.triton.compile import current_stages_hook
from tunepool.runtime.triton.kernels import compilable
from tunepool.runtime.triton.launch import Hooks, Launch
from tunepool.strategies.space import Listed
from tunepool.workloads.kernel import PreparedKernel
from tunepool.workloads.saved_call import SavedCall, SavedWorkload
from tunepool.workloads.triton import RecordedTritonKernel, TritonWorkload


@dataclass(frozen=True, kw_only=True, eq=False)
class CompileOnlyWorkload(SavedWorkload):
    """A compile-only workload has a launch's configs for another GPU than that of its pool. None of them is run."""

    target: Target

    def target_on(self, device: Device) -> Target:
        return self.target


def for_target(
    workload: TritonWorkload, prepared: PreparedKernel, space: Listed, target: Target
) -> CompileOnlyWorkload:
    """Return the workload for that GPU. Its pruning and heuristics stay those that the program chose on its own."""
    twins: dict[int, Any] = {}
    launches: list[Launch | str] = []
    for position in space.positions():
        recorded = prepared.record(position)
        if isinstance(recorded, Outcome):
            launches.append(recorded.detail)
            continue
        assert isinstance(recorded, RecordedTritonKernel)
        launch = recorded.launch
        args = tuple(compilable(value, twins) for value in launch.args)
        kwargs = {name: compilable(value, twins) for name, value in launch.kwargs.items()}
        launches.append(Launch(args, kwargs, launch.grid, Hooks(), hook_arguments={}))
    key = workload.convention.autotuner_key
    assert key is not None
    return CompileOnlyWorkload(
        fn=compilable(workload.kernel, twins),
        convention=SavedCall(args=(), inputs=prepared.arguments, key=key, launches=launches),
        key=workload.key,
        origin=workload.origin,
        check=None,
        timing=Timing(untimed=TimingMode.COMPILE_ONLY),
        stages_hook=workload.stages_hook if isinstance(workload, SavedWorkload) else current_stages_hook(),
        modes=workload.torch_modes(),
        target=target,
    )
