"""A probe is a launch on altered memory. It shows what equal outputs cannot: whether a config writes and computes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from tunepool.runtime.payload.tensors import View
from tunepool.worker.device.checks.comparison import ORDINARY_FLOATS, Expected, Output, Rules, bits, copy_of, identical
from tunepool.worker.device.copies import WholeCopy
from tunepool.worker.device.workspace import Workspace

# Scaling by this keeps signs, order and symmetry, and keeps in range a float that serves as an index.
_FACTOR = 0.75
_MOST_ARGUMENTS = 32  # a StoreProbe takes up to four launches for each

Launch = Callable[[], object]


def is_written(copy: WholeCopy, argument: torch.Tensor, launch: Launch) -> bool:
    """Return whether a launch that leaves a float argument as it was stores those same values there."""
    try:
        bits(argument).bitwise_xor_(1)  # the least change that a float can have
        altered = copy_of(argument)
        launch()
        return not identical(argument, altered)
    finally:
        copy.restore()


class StoreProbe:
    """A StoreProbe finds the stores that a job skips in an output which holds the right answer before any launch.

    That happens when the program's allocator has recycled the memory of an earlier result. No comparison shows the
    stores then. Nor is it known which arguments are outputs, so the probe scales each float argument in turn.
    """

    def __init__(self, workspace: Workspace, rules: Rules) -> None:
        self._workspace = workspace
        self._rules = rules

    def skipped(self, arguments: Iterable[tuple[str, WholeCopy, View]], own: Launch, *others: Launch) -> str:
        """Return a text that names an argument of which `own` writes less than another launch, or an empty one."""
        floats = [(name, copy, view) for name, copy, view in arguments if view.layout.dtype in ORDINARY_FLOATS]
        untouched = set()  # only the others write to these, which may be their scratch
        writes_any = False
        for name, copy, view in floats[:_MOST_ARGUMENTS]:
            pristine = copy.before(view.layout, view.offset)
            scaled = pristine * _FACTOR
            if identical(scaled, pristine):
                continue
            left = self._left_by(own, copy, view, scaled)
            writes_it = not identical(left, scaled)
            writes_any |= writes_it
            if identical(left, pristine):
                continue
            for other in others:
                difference = self._unwritten(name, left, self._left_by(other, copy, view, scaled), scaled)
                if difference and writes_it:
                    return f"leaves cells of {name} unwritten, which held the answer already: {difference}"
                if difference:
                    untouched.add(name)
        if writes_any or not untouched:
            return ""
        return f"leaves {' and '.join(sorted(untouched))} unwritten, which held the answer already"

    def _left_by(self, launch: Launch, copy: WholeCopy, view: View, values: torch.Tensor) -> torch.Tensor:
        """Return what a launch leaves in an argument that holds these values before it."""
        self._workspace.restore()
        was_changed = copy.changed
        argument = view.layout.over(copy.working, view.offset)
        try:
            argument.copy_(values)
            launch()
            return copy_of(argument)
        finally:
            copy.restore()
            copy.changed = was_changed  # the launch has found it changed, and that was no job's doing

    def _unwritten(self, name: str, own: torch.Tensor, other: torch.Tensor, before: torch.Tensor) -> str:
        """Return how one launch's values differ from another's, if that is because it has written fewer of them."""
        own_unwritten, others_unwritten = (int((bits(each) == bits(before)).sum()) for each in (own, other))
        if own_unwritten <= others_unwritten:
            return ""
        # Rounding alone can leave a cell as it was, so the usual tolerance decides.
        return Expected(Output(other, before)).difference(own, self._rules.of(name))


@dataclass
class ProbeResult:
    """A ProbeResult sorts a callable's outputs by how they change when its inputs are scaled."""

    outputs: set[str] = field(default_factory=set)
    handed_back: set[str] = field(default_factory=set)  # the same tensor as before, and not written again
    same: set[str] = field(default_factory=set)  # the same values, bit for bit
    changed: set[str] = field(default_factory=set)  # by more than the tolerance

    def stale_beside(self, other: "ProbeResult") -> set[str]:
        """Return the outputs that another callable shows to be left over from an earlier call."""
        stale = (self.same | self.handed_back) & other.changed
        # One output that is handed back may be a constant, but all of them mean that nothing was computed.
        if self.handed_back == self.outputs:
            stale |= self.handed_back & (other.outputs - other.handed_back)
        return stale


class StalenessProbe:
    """A StalenessProbe shows which outputs of a callable follow its inputs, and which are from an earlier call."""

    def __init__(self, workspace: Workspace, rules: Rules) -> None:
        self._workspace = workspace
        self._rules = rules

    def observe(self, launch: Callable[[], Mapping[str, Output]]) -> ProbeResult:
        """Launch the callable on the inputs and then on scaled ones, and compare its outputs."""
        self._workspace.restore()
        first = launch()
        expected = {name: Expected(output) for name, output in first.items() if output.latest_before is None}
        marked = {name: first[name].values for name in expected if _can_be_marked(first[name])}
        self._workspace.restore()
        observed = ProbeResult()
        with self._other_inputs(), _marks(marked.values()):
            for name, output in launch().items():
                if name not in expected:
                    continue
                values = output.values
                original = expected[name].values
                if name in marked and values.data_ptr() == marked[name].data_ptr() and _is_marked(values, original):
                    observed.handed_back.add(name)
                elif identical(values, original):
                    observed.same.add(name)
                elif not expected[name].agrees(values, self._rules.of(name)):
                    observed.changed.add(name)
                observed.outputs.add(name)
        return observed

    @contextmanager
    def _other_inputs(self) -> Iterator[None]:
        """Scale the float inputs that are only read, or failing those the ones that are updated in place."""
        scalable = list(self._scalable())
        chosen = [(copy, views) for copy, views in scalable if not copy.changed] or scalable
        are_outputs = all(copy.changed for copy, _ in chosen)
        try:
            for copy, views in chosen:
                for view in views:  # from the pristine bytes, since views may overlap
                    pristine = copy.before(view.layout, view.offset)
                    view.layout.over(copy.working, view.offset).copy_(pristine * _FACTOR)
            yield
        finally:
            for copy, _ in chosen:
                copy.restore()
                copy.changed = are_outputs  # the launch has found it changed, and that was no job's doing

    def _scalable(self) -> Iterator[tuple[WholeCopy, list[View]]]:
        """Yield the storages of floats, except large ones and those that are viewed in several dtypes."""
        for region, copy in enumerate(self._workspace.copies):
            views = self._workspace.views_of(region)
            dtypes = {view.layout.dtype for view in views}
            if isinstance(copy, WholeCopy) and len(dtypes) == 1 and dtypes <= set(ORDINARY_FLOATS):
                yield copy, views


def _can_be_marked(output: Output) -> bool:
    """Return whether the output is a float tensor of the callable's own, whose bits may be flipped in place."""
    values = output.values
    is_own = output.before is None and output.large_view_at is None
    return is_own and values.dtype in ORDINARY_FLOATS and values.is_contiguous() and not values.is_inference()


@contextmanager
def _marks(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Flip the last bit of each cell for a while. Afterwards the tensors are as they were, whoever wrote to them."""
    originals = [(each, copy_of(each)) for each in tensors]
    for tensor, original in originals:
        bits(tensor).copy_(bits(original) ^ 1)
    try:
        yield
    finally:
        for tensor, original in originals:
            bits(tensor).copy_(bits(original))


def _is_marked(values: torch.Tensor, original: torch.Tensor) -> bool:
    return identical(bits(values), bits(original) ^ 1)
