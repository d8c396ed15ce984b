"""A search's checked launches: finding each one's outputs, and having them judged."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any

from msgspec import structs

from tunepool.protocol.types import UNCHANGED, UNREADABLE, OutputCheck, OutputChecks
from tunepool.runtime.check import Check
from tunepool.runtime.payload.entries import Runnable, Work, finished
from tunepool.worker.device import probes
from tunepool.worker.device.attached import Attached
from tunepool.worker.device.backend import Backend
from tunepool.worker.device.comparison import ORDINARY_FLOATS, Expected, Output, Rules, bits
from tunepool.worker.device.copies import WholeCopy
from tunepool.worker.device.grouping import Grouping
from tunepool.worker.device.outputs import Outputs
from tunepool.worker.device.partial_sums import Sizes, sizes_in
from tunepool.worker.device.poison import Poison
from tunepool.worker.device.produced import Produced
from tunepool.worker.device.reference import Reference
from tunepool.worker.device.workspace import Workspace


class Checker:
    def __init__(
        self,
        backend: Backend,
        workspace: Workspace,
        check: Check,
        arguments: Mapping[str, Any],
        epsilon: Callable[[], float],
        running: Callable[[int | None], AbstractContextManager[None]],
    ) -> None:
        """`check` picks outputs by their paths. `running` gives a job's launch, or the reference's, its deadline."""
        self._backend, self._workspace, self._check = backend, workspace, check
        self._epsilon, self._running = epsilon, running
        ignored = set(map(str, check.ignore))
        self._outputs = Outputs(workspace, ignored, needs_shapes=check.compare is not None)
        self._attached = Attached(workspace, arguments, ignored)
        self._poison = Poison(workspace)
        self._work: dict[int | None, Work] = {}  # under None, the reference
        self._jobs_with_post_hooks: set[int] = set()
        self._sizes: dict[int, Sizes] = {}
        self._writes: dict[tuple[int, str], bool] = {}
        self._judge: Grouping | Reference = Grouping(self._sizes)

    @property
    def _rules(self) -> Rules:
        return Rules(self._check, self._epsilon())

    def use_reference(self, reference: Callable[[], object]) -> None:
        self._work[None] = lambda: nullcontext(finished(reference(), "it"))
        try:
            produced = self.launch(None)
            if damage := self._workspace.damage():
                raise RuntimeError(damage)
        except Exception as error:
            raise RuntimeError("the reference failed") from error
        self._judge = Reference(produced, self._rules)

    def add(self, job: int, entry: Runnable, work: Work) -> None:
        self._work[job], self._sizes[job] = work, sizes_in(entry)
        hooks = getattr(entry, "hooks", None)  # only a kernel's launch has them
        if hooks is not None and hooks.after is not None:
            self._jobs_with_post_hooks.add(job)

    def launch(self, job: int | None) -> Produced:
        """Launch a job on the workspace as it is. Its outputs hold until the next launch."""
        produced = self._launch_once(job)
        if newcomers := self._attached.unclassified(produced.attached):
            first = {name: Expected(produced.attached[name]) for name in newcomers}
            self._workspace.restore()
            second = self._launch_once(job).attached
            self._attached.classify(first, second, self._rules)
            self._workspace.restore()
            produced = self._launch_once(job)
        # Whatever is new even now has another name at each launch, such as the entry of a log.
        unclassified = self._attached.unclassified(produced.attached)
        known = {name: output for name, output in produced.attached.items() if name not in unclassified}
        return replace(produced, attached=known)

    def _launch_once(self, job: int | None) -> Produced:
        self._attached.prepare()
        early: dict[str, Output] = {}
        with self._running(job), ExitStack() as stack:
            returned = self._poison.run(lambda: stack.enter_context(self._work[job]()))
            self._backend.synchronize()
            if job in self._jobs_with_post_hooks:
                self._workspace.note_changes()
                early = {name: output.kept() for name, output in self._outputs.changed().items()}
                stack.close()
                self._backend.synchronize()
        self._workspace.note_changes()
        produced, attached = self._produced(returned), self._attached.find()
        # A post_hook may finish an output. It may also restore or clear one, and must not hide it by that.
        late = produced.changed
        changed = late | {name: each for name, each in early.items() if name not in late or _is_uniform(late[name])}
        outputs = {name: Output(values, None) for name, values in attached.found.items()}
        return replace(
            produced, changed=changed, attached=outputs, unreadable=produced.unreadable | attached.unreadable
        )

    def _produced(self, returned: object) -> Produced:
        unreadable: dict[str, str] = {}
        return Produced(self._outputs.changed(), self._outputs.returned(returned, unreadable), unreadable=unreadable)

    def _again(self, job: int | None) -> Produced:
        self._workspace.restore()
        return self.launch(job)

    def examine(self, job: int, produced: Produced) -> OutputChecks:
        """Judge a launch's outputs. That may take more launches of the job."""
        output_checks = self._judged(job, produced, functools.partial(self._again, job))
        return output_checks | dict.fromkeys(self._written_as_they_were(job, output_checks), OutputCheck(UNCHANGED))

    def examine_replay(self, job: int, returned: object) -> OutputChecks:
        """Judge the replay of a CUDA graph, which adds to the gradients of earlier launches."""
        return self._judged(job, replace(self._produced(returned), unseen=frozenset(self._attached.names)), None)

    def _judged(self, job: int, produced: Produced, again: Callable[[], Produced] | None) -> OutputChecks:
        output_checks = self._judge.judge(job, produced, self._rules, again)
        if self._outputs.others_are_zeros(produced.changed):
            output_checks = {
                name: structs.replace(each, informative=False, fills=False) for name, each in output_checks.items()
            }
        if any(each.is_nan for each in output_checks.values()) and not self._outputs.others_are_finite(
            produced.changed
        ):
            output_checks = {name: structs.replace(each, is_nan=False) for name, each in output_checks.items()}
        return output_checks | {
            name: OutputCheck(UNREADABLE, difference=why) for name, why in produced.unreadable.items()
        }

    def _written_as_they_were(self, job: int, output_checks: OutputChecks) -> Iterator[str]:
        """Give the arguments that only other jobs change, where this one may be right to leave the same values."""
        is_idle = not any(output_check.informative for output_check in output_checks.values())
        for name, was_blank in self._judge.real_outputs().items():
            place = self._outputs.place_of(name) if name not in output_checks and (is_idle or was_blank) else None
            if place is None:
                continue
            copy, argument = place
            if (job, name) not in self._writes and isinstance(copy, WholeCopy) and argument.dtype in ORDINARY_FLOATS:
                self._workspace.restore()
                self._writes[job, name] = probes.is_written(copy, argument, lambda: self.launch(job))
            # Other arguments are not altered: they may hold indices, or locks.
            if self._writes.get((job, name), not was_blank):
                yield name

    def stale_outputs(self, job: int, peers: Sequence[int]) -> set[str]:
        """Return the outputs that a callable keeps from an earlier call, and a peer or the reference does not."""
        witnesses = [None, *peers] if None in self._work else [*peers]
        if not witnesses:
            return set()
        own = self._on_other_inputs(job)
        if not (own.same or own.handed_back):
            return set()
        for witness in witnesses:
            other = self._on_other_inputs(witness)
            stale = own.stale_beside(other)
            if stale or (witness is None and other.outputs >= own.outputs):  # the reference settles it
                return stale
        return set()

    def _on_other_inputs(self, job: int | None) -> probes.Observed:
        try:
            return probes.Recomputation(self._workspace, self._rules).observe(lambda: self.launch(job).all())
        except Exception:
            if self._backend.probe() is not None:
                raise
            return probes.Observed()  # it may refuse those values, and then they show nothing


def _is_uniform(output: Output) -> bool:
    """Return whether it looks cleared: it is all zeros, or several cells that are all alike."""
    cells = bits(output.values)
    return bool((cells == (cells[(0,) * cells.ndim] if cells.numel() > 1 else 0)).all())
