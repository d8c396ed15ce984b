"""Timing configs in the process that asked, on its own tensors, where a launch cannot be isolated.

Ranks may depend on each other here, through a hook or a peer's addresses. So none waits for a turn, and none uses
another's timings while that one runs.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy

from tunepool.api.call import FAILED
from tunepool.api.docket import Docket
from tunepool.api.ranking import Obstacle, Ranking
from tunepool.client.campaign import Campaign
from tunepool.client.course import Course
from tunepool.log import logger
from tunepool.options import Options
from tunepool.protocol.types import Outcome, Status, digest
from tunepool.results import Trial, no_valid_config
from tunepool.runtime.host import env
from tunepool.runtime.payload.arguments import leaves_of
from tunepool.runtime.payload.tensors import elements_of, is_plain_tensor, storage_span, tensor_layout
from tunepool.store.records import GIVEN_UP, EraseRecord, LaunchScope, Record, SaveRecord, StoredResults
from tunepool.strategies.space import Listed

_KEPT_BYTES = 2 << 30
_SKIPPED_BY_TRITON = Outcome(Status.ERROR, "it did not compile, or is too large; TRITON_PRINT_AUTOTUNING=1 says which")


def time_in_process(
    name: str,
    configs: Sequence[Any],
    bench: Callable[[Any], Any],
    obstacle: Obstacle,
    options: Options,
    leads: Sequence[Any] = (),
    last_failure: Callable[[], Outcome] = lambda: _SKIPPED_BY_TRITON,
) -> Ranking:
    """`bench` times one config. If that gives FAILED, `last_failure` says why."""
    docket, since = obstacle.docket, options.since
    known_bad = (_stored_failures(docket, since) if docket else {}) | obstacle.known_bad
    timer = _Watched(docket, bench, since).time if docket else lambda index, config: bench(config)
    campaign = Campaign(Listed(configs), options, stored=True, leads=leads)
    course, trials, timings = Course(campaign), dict[int, Trial](), dict[int, Any]()
    chosen = course.ready if course.is_settled else course.staff(1)
    while chosen := chosen or course.more() or []:
        index = chosen.pop(0)
        timing = timings[index] = list(FAILED) if index in known_bad else timer(index, configs[index])
        outcome = (known_bad.get(index) or last_failure()) if timing == list(FAILED) else _outcome_of(timing)
        trials[index] = campaign.trial_at(index, outcome)
        course.hear(index, outcome, trials[index])
    in_order = [trials[index] for index in sorted(trials)]
    times = {index: time_us for index in sorted(trials) if (time_us := trials[index].time_us) is not None}
    if not times:
        if docket is not None:  # the inputs were probably at fault
            docket.shelf.save(
                *(EraseRecord(docket.shelf.problem, n.trial, LaunchScope.IN_CALLER) for n in docket.names.values())
            )
        raise no_valid_config(name, in_order, stored=False, budgeted=options.policy.has_budget)
    return Ranking(min(times, key=times.__getitem__), list(map(timings.get, range(len(configs)))), docket, in_order)


def _outcome_of(timing: Any) -> Outcome:
    samples = tuple(float(each) * 1000 for each in (timing if numpy.iterable(timing) else [timing]))
    return Outcome(Status.OK, "timed in the caller's process", samples)


def _stored_failures(docket: Docket, since: float) -> dict[int, Outcome]:
    stored, failures = docket.shelf.load(since), {}
    for index, names in docket.names.items():
        if stored.gave_up_on(names.trial):
            failures[index] = GIVEN_UP
        elif (record := stored.about(names.trial, names.launch)) and record.outcome.status.is_config_fault:
            failures[index] = record.outcome
    return failures


class _Watched:
    """Trials that mark their config bad if they fault, and that a relaunched command does not repeat."""

    def __init__(self, docket: Docket, bench: Callable[[Any], Any], since: float) -> None:
        self._docket, self._bench = docket, bench
        self._overruled = docket.shelf.load(0) if since > 0 else StoredResults()
        first_launched = env.first_launched_at()
        self._earlier = StoredResults() if first_launched is None else docket.shelf.load(first_launched)

    def time(self, index: int, config: object) -> Any:
        shelf, names = self._docket.shelf, self._docket.names[index]
        trial = digest(names.trial, "in process")  # it is unchecked, and must never pass for a pool's
        if (record := self._earlier.about(trial, names.launch)) is not None:
            return [sample / 1000 for sample in record.outcome.samples]
        with self._docket.watching(index):
            timing = self._bench(config)
        self._docket.inputs_proven |= timing != list(FAILED)
        if (names.trial, LaunchScope.IN_CALLER) in self._overruled.records:
            shelf.save(EraseRecord(shelf.problem, names.trial, LaunchScope.IN_CALLER))
        if env.fault_report() is None or timing == list(FAILED):
            return timing
        outcome = _outcome_of(timing)
        self._docket.report(SaveRecord(shelf.problem, Record(trial, names.launch, names.label, outcome)))
        return [sample / 1000 for sample in outcome.samples]


@contextmanager
def put_back_afterwards(name: str, named: Mapping[str, Any], declared: Container[str] = ()) -> Iterator[None]:
    """An in-place kernel's first call must not depend on where it was tuned. The copies are on the host."""
    tensors = [(argument, leaf) for argument, leaf in leaves_of(named) if is_plain_tensor(leaf)]
    kept, room = [], _KEPT_BYTES
    for argument, tensor in sorted(tensors, key=lambda pair: tensor_layout(pair[1]).size):
        span, _ = elements_of(tensor)
        if (room := room - span.size) >= 0:
            storage = tensor.untyped_storage()
            kept.append((storage, span.address - storage.data_ptr(), span.read()))
        elif argument not in declared:
            logger.warning(
                "%s: %s is too large to put back: if it is updated in place, name it in restore_value", name, argument
            )
    try:
        yield
    finally:
        for storage, offset, before in kept:
            span = storage_span(storage).part(offset, len(before))  # a hook may have resized it, and so moved it
            if span.size == len(before) and span.read() != before:  # others may be reading an input
                span.write(before)
