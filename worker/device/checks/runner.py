"""This module runs a search's checked launches: it finds the outputs of each, and hands them to an OutputChecker."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs

from tunepool.protocol.types import UNCHANGED, UNREADABLE, OutputCheck, OutputChecks
from tunepool.runtime.backends.base import Backend
from tunepool.runtime.check import Check
from tunepool.runtime.payload.entries import Runnable, Work, require_finished
from tunepool.worker.device.checks import probes
from tunepool.worker.device.checks.attached import AttachedOutputs
from tunepool.worker.device.checks.base import LaunchOutputs, OutputChecker, Relaunch
from tunepool.worker.device.checks.comparison import ORDINARY_FLOATS, Expected, Output, Rules, bits
from tunepool.worker.device.checks.majority import MajorityChecker
from tunepool.worker.device.checks.outputs import OutputFinder
from tunepool.worker.device.checks.partial_sums import sizes_in
from tunepool.worker.device.checks.poison import Poisoner
from tunepool.worker.device.checks.reference import ReferenceChecker
from tunepool.worker.device.copies import WholeCopy
from tunepool.worker.device.differences import differences
from tunepool.worker.device.workspace import Workspace


class CheckRunner:
    """A CheckRunner makes the checked launches of one search. In its methods the job None is the reference."""

    def __init__(
        self,
        backend: Backend,
        workspace: Workspace,
        check: Check,
        arguments: Mapping[str, Any],
        epsilon: Callable[[], float],
        running: Callable[[int | None], AbstractContextManager[None]],
    ) -> None:
        """Make a runner that checks by majority.

        `check` picks outputs by their paths, `epsilon` returns the relative step of the coarsest float in the work, and
        `running` gives a job's launch its deadline.
        """
        self._backend = backend
        self._workspace = workspace
        self._check = check
        self._epsilon = epsilon
        self._running = running
        ignored = set(map(str, check.ignore))
        self._outputs = OutputFinder(workspace, ignored, needs_shapes=check.compare is not None)
        self._attached = AttachedOutputs(workspace, arguments, ignored)
        self._poisoner = Poisoner(workspace)
        self._work: dict[int | None, Work] = {}
        self._jobs_with_post_hooks: set[int] = set()
        self._entries: dict[int, Runnable] = {}
        self._writes: dict[tuple[int, str], bool] = {}  # whether a job stores into an argument that it leaves unchanged
        entries = self._entries  # through `self`, the lambda would form a cycle that keeps the inputs' memory
        self._checker: OutputChecker = MajorityChecker(functools.cache(lambda job: sizes_in(entries[job])))

    @property
    def _rules(self) -> Rules:
        return Rules(self._check, self._epsilon())

    def use_reference(self, reference: Callable[[], object]) -> None:
        """Launch the reference, and from now on check every job against its outputs."""
        self._work[None] = lambda: nullcontext(require_finished(reference(), "it"))
        try:
            produced = self.launch(None)
            damage = self._workspace.damage()
            if damage:
                raise RuntimeError(damage)
        except Exception as error:
            raise RuntimeError("the reference failed") from error
        self._checker = ReferenceChecker(produced, self._rules)

    def add(self, job: int, entry: Runnable, work: Work) -> None:
        """Make a job known, so that it can be launched."""
        self._work[job] = work
        self._entries[job] = entry
        hooks = getattr(entry, "hooks", None)  # only a kernel's launch has them
        if hooks is not None and hooks.after is not None:
            self._jobs_with_post_hooks.add(job)

    def launch(self, job: int | None) -> LaunchOutputs:
        """Launch a job on the workspace as it is. Its outputs hold until the next launch."""
        produced = self._launch_once(job)
        new_names = self._attached.unclassified(produced.attached)
        if new_names:
            first = {name: Expected(produced.attached[name]) for name in new_names}
            self._workspace.restore()
            second = self._launch_once(job).attached
            self._attached.classify(first, second, self._rules)
            self._workspace.restore()
            produced = self._launch_once(job)
        # Whatever is new even now has another name at each launch, such as the entry of a log.
        unclassified = self._attached.unclassified(produced.attached)
        known = {name: output for name, output in produced.attached.items() if name not in unclassified}
        return replace(produced, attached=known)

    def _launch_once(self, job: int | None) -> LaunchOutputs:
        self._attached.prepare()
        before_hook: dict[str, Output] = {}
        with self._running(job), ExitStack() as stack:
            returned = self._poisoner.run(lambda: stack.enter_context(self._work[job]()))
            self._backend.synchronize()
            if job in self._jobs_with_post_hooks:
                self._workspace.note_changes()
                before_hook = {name: output.kept() for name, output in self._outputs.changed().items()}
                stack.close()
                self._backend.synchronize()
        self._workspace.note_changes()
        produced = self._produced(returned)
        attached = self._attached.find()
        # A post_hook may finish an output. It may also restore or clear one, and must not hide it by that.
        changed = dict(produced.changed)
        for name, output in before_hook.items():
            if name not in changed or _is_uniform(changed[name]):
                changed[name] = output
        outputs = {name: Output(values, None) for name, values in attached.found.items()}
        return replace(
            produced, changed=changed, attached=outputs, unreadable=produced.unreadable | attached.unreadable
        )

    def _produced(self, returned: object) -> LaunchOutputs:
        """Return the arguments that the last launch has changed, and the parts of what it has returned."""
        unreadable: dict[str, str] = {}
        changed = self._outputs.changed()
        return LaunchOutputs(changed, self._outputs.returned(returned, unreadable), unreadable=unreadable)

    def _relaunch(self, job: int | None) -> LaunchOutputs:
        self._workspace.restore()
        return self.launch(job)

    def check(self, job: int, produced: LaunchOutputs) -> OutputChecks:
        """Check a launch's outputs. That may take more launches of the job."""
        checks = self._check_outputs(job, produced, functools.partial(self._relaunch, job))
        return checks | dict.fromkeys(self._rewritten_unchanged(job, checks), OutputCheck(UNCHANGED))

    def repeat_while_exact(self, job: int, launches: Iterator[object]) -> OutputChecks | None:
        """Launch a kernel's job once for each item, for as long as it leaves the same bytes as it has just done.

        Return the checks of the launch that does not. No item is taken if those bytes do not show all of its outputs.
        """
        copies = [copy for copy in self._workspace.copies if isinstance(copy, WholeCopy)]
        if job in self._jobs_with_post_hooks or len(copies) < len(self._workspace.copies):
            return None
        try:
            # The inputs are compared after each launch too, since the next one might undo a change, such as to a lock.
            expected = [copy.with_present_bytes() for copy in copies]
        except (torch.OutOfMemoryError, MemoryError):
            return None
        for _ in launches:
            self._workspace.restore()
            with self._running(job), self._work[job]():
                self._backend.synchronize()
            if any(differences(expected)):
                self._workspace.note_changes()
                return self.check(job, self._produced(None))
        return None

    def check_replay(self, job: int, returned: object) -> OutputChecks:
        """Check the replay of a CUDA graph, except for gradients, which it adds to those of earlier launches."""
        produced = replace(self._produced(returned), unseen=frozenset(self._attached.names))
        return self._check_outputs(job, produced, relaunch=None)

    def _check_outputs(self, job: int, produced: LaunchOutputs, relaunch: Relaunch | None) -> OutputChecks:
        checks = self._checker.check(job, produced, self._rules, relaunch)
        if self._outputs.others_are_zeros(produced.changed):  # on such inputs, wrong code gives the same outputs
            checks = {name: structs.replace(each, informative=False, fills=False) for name, each in checks.items()}
        has_nans = any(each.is_nan for each in checks.values())
        if has_nans and not self._outputs.others_are_finite(produced.changed):
            checks = {name: structs.replace(each, is_nan=False) for name, each in checks.items()}
        return checks | {name: OutputCheck(UNREADABLE, difference=why) for name, why in produced.unreadable.items()}

    def _rewritten_unchanged(self, job: int, checks: OutputChecks) -> Iterator[str]:
        """Yield the arguments that only other jobs change, where this one may be right to leave the same values."""
        is_idle = not any(each.informative for each in checks.values())
        for name, was_blank in self._checker.informative_outputs().items():
            if name in checks or not (is_idle or was_blank):
                continue
            found = self._outputs.argument_named(name)
            if found is None:
                continue
            copy, argument = found
            if (job, name) not in self._writes and isinstance(copy, WholeCopy) and argument.dtype in ORDINARY_FLOATS:
                self._workspace.restore()
                self._writes[job, name] = probes.is_written(copy, argument, lambda: self.launch(job))
            # Other arguments are not altered: they may hold indices, or locks.
            if self._writes.get((job, name), not was_blank):
                yield name

    def stale_outputs(self, job: int, peers: Sequence[int]) -> set[str]:
        """Return the outputs that a callable keeps from an earlier call, and a peer or the reference does not."""
        others = [None, *peers] if None in self._work else [*peers]
        if not others:
            return set()
        own = self._on_other_inputs(job)
        if not (own.same or own.handed_back):
            return set()
        for other_job in others:
            other = self._on_other_inputs(other_job)
            stale = own.stale_beside(other)
            if stale or (other_job is None and other.outputs >= own.outputs):  # the reference settles it
                return stale
        return set()

    def skipped_stores(self, job: int, peers: Sequence[int]) -> str:
        """Return which outputs a job that changes nothing writes less of than its peers do, if any."""
        launches = {each: functools.partial(self._try_launch, each) for each in self._work}
        probe = probes.StoreProbe(self._workspace, self._rules, [launches[peer] for peer in peers], launches.get(None))
        arguments = (probes.Argument(*each) for each in self._outputs.arguments())
        try:
            return probe.skipped(launches[job], arguments)
        except (torch.OutOfMemoryError, MemoryError):
            return ""  # the job is not to blame for the probe's copies, and its search is unverified in any case

    def _try_launch(self, job: int | None) -> bool:
        """Launch a job on altered values, and return False if it refuses them."""
        try:
            self._launch_once(job)
        except Exception:
            if self._backend.fault() is not None:
                raise
            return False
        return True

    def _on_other_inputs(self, job: int | None) -> probes.ProbeResult:
        """Return how the job's outputs change when its inputs are scaled."""
        try:
            return probes.StalenessProbe(self._workspace, self._rules).observe(lambda: self.launch(job).all())
        except Exception:
            if self._backend.fault() is not None:
                raise
            return probes.ProbeResult()  # it may refuse those values, and then they show nothing


def _is_uniform(output: Output) -> bool:
    """Return whether the output looks cleared: it is all zeros, or several cells that are all alike."""
    cells = bits(output.values)
    filler = cells[(0,) * cells.ndim] if cells.numel() > 1 else 0
    return bool((cells == filler).all())
