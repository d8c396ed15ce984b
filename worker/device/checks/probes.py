"""A probe is a launch on altered memory. It shows what equal outputs cannot: whether a config writes and computes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from tunepool.runtime.payload.tensors import View
from tunepool.worker.device.checks.comparison import ORDINARY_FLOATS, Expected, Output, Rules, bits, copy_of, identical
from tunepool.worker.device.copies import WholeCopy
from tunepool.worker.device.workspace import Workspace

# Scaling by this keeps signs, order and symmetry, and keeps in range a float that serves as an index.
_FACTOR = 0.75
_MOST_ARGUMENTS = 32  # a StoreProbe takes several launches for each

TryLaunch = Callable[[], bool]  # it returns False if the work has raised


def is_written(copy: WholeCopy, argument: torch.Tensor, launch: Callable[[], object]) -> bool:
    """Return whether a launch that leaves a float argument as it was stores those same values there."""
    try:
        bits(argument).bitwise_xor_(1)  # the least change that a float can have
        altered = copy_of(argument)
        launch()
        return not identical(argument, altered)
    finally:
        copy.restore()


@dataclass(frozen=True)
class Argument:
    """An Argument is one named view of a worker's whole copy of an input."""

    name: str
    copy: WholeCopy
    view: View

    def pristine(self) -> torch.Tensor:
        return self.copy.before(self.view.layout, self.view.offset)

    def scaled(self) -> torch.Tensor:
        """Return its pristine values, scaled. NaNs keep their bits, which a GPU's product would change."""
        pristine = self.pristine()
        return torch.where(pristine.isnan(), pristine, pristine * _FACTOR)


class PeersWanted(Exception):
    """A StoreProbe without peers raises this when only their launches could show whether a job skips stores."""


class StoreProbe:
    """A StoreProbe finds the stores that a job skips in an output which holds the right answer before any launch.

    That happens when the program's allocator has recycled the memory of an earlier result. No comparison shows the
    stores then. Nor is it known which arguments are outputs, so the probe scales each float argument in turn.

    A job is wrong if two thirds of its peers write more than it does, and any reference too. The reference alone cannot
    show that, since it may also rewrite cells that no config has to.
    """

    def __init__(
        self, workspace: Workspace, rules: Rules, peers: Sequence[TryLaunch], reference: TryLaunch | None
    ) -> None:
        self._workspace = workspace
        self._rules = rules
        self._peers = peers
        self._reference = reference

    def skipped(self, own: TryLaunch, arguments: Iterable[Argument]) -> str:
        """Return a text that names the arguments in which a job's launch skips stores, or else an empty one."""
        scalable = [each for each in arguments if _holds_one_kind_of_float(self._workspace, each.view.region)]
        untouched = []
        writes_any = False
        for argument in scalable[:_MOST_ARGUMENTS]:
            scaled = argument.scaled()
            if identical(scaled, argument.pristine()):
                continue
            left = self._left_by(own, argument, scaled)
            if left is None:
                continue
            if identical(left, scaled):
                untouched.append(argument)
                continue
            writes_any = True
            difference = self._behind_the_others(argument, left, scaled)
            if difference:
                return f"leaves cells of {argument.name} unwritten, which held the answer already: {difference}"
        if writes_any:
            return ""  # whatever only the others write to may be their scratch
        missed = sorted(each.name for each in untouched if self._behind_the_others(each, each.scaled(), each.scaled()))
        return f"leaves {' and '.join(missed)} unwritten, which held the answer already" if missed else ""

    def _behind_the_others(self, argument: Argument, own: torch.Tensor, scaled: torch.Tensor) -> str:
        """Return how a job's values differ from the others', if enough of those have written more of them."""
        if identical(own, argument.pristine()):
            return ""
        if self._reference is not None and not self._behind(self._reference, argument, own, scaled):
            return ""
        if not self._peers:
            raise PeersWanted
        dissent_allowed = len(self._peers) // 3
        difference = ""
        for peer in self._peers:
            found = self._behind(peer, argument, own, scaled)
            if not found:
                dissent_allowed -= 1
            if dissent_allowed < 0:
                return ""
            difference = difference or found
        return difference

    def _behind(self, other: TryLaunch, argument: Argument, own: torch.Tensor, scaled: torch.Tensor) -> str:
        """Return how a job's values differ from those of one other launch, if it has written fewer of them."""
        left = self._left_by(other, argument, scaled)
        if left is None or _count_equal(own, scaled) <= _count_equal(left, scaled):
            return ""
        # Rounding alone can leave a cell as it was, so the usual tolerance decides.
        return Expected(Output(left, scaled)).difference(own, self._rules.of(argument.name))

    def _left_by(self, launch: TryLaunch, argument: Argument, values: torch.Tensor) -> torch.Tensor | None:
        """Return what a launch leaves in an argument that holds these values, or None if it refuses them."""
        self._workspace.restore()
        copy = argument.copy
        was_changed = copy.changed
        cells = argument.view.layout.over(copy.working, argument.view.offset)
        try:
            cells.copy_(values)
            return copy_of(cells) if launch() else None
        finally:
            copy.restore()
            copy.changed = was_changed  # the launch has found it changed, and that was no job's doing


def _count_equal(one: torch.Tensor, other: torch.Tensor) -> int:
    return int((bits(one) == bits(other)).sum())


def _holds_one_kind_of_float(workspace: Workspace, region: int) -> bool:
    """Return whether a region can be scaled. One that is also viewed as integers may hold locks or indices."""
    dtypes = {view.layout.dtype for view in workspace.views_of(region)}
    return len(dtypes) == 1 and dtypes <= set(ORDINARY_FLOATS)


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
            if isinstance(copy, WholeCopy) and _holds_one_kind_of_float(self._workspace, region):
                yield copy, self._workspace.views_of(region)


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
