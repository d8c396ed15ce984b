"""Whether a worker's message makes sense, given what it holds. The rest of the logic relies on that."""

from tunepool.coordinator.compiles import CompileTask
from tunepool.coordinator.devices import DeviceWork
from tunepool.coordinator.race import Batch, are_times
from tunepool.coordinator.roster import Worker
from tunepool.protocol import messages as m
from tunepool.protocol.types import Status, TimingMode


def is_expected(worker: Worker, message: m.Message) -> bool:
    work = worker.work
    if isinstance(message, m.Progress):
        return work is not None
    if isinstance(message, m.RestartRequested):
        return worker.ready
    batch = work.batch if isinstance(work, DeviceWork) else None
    if isinstance(message, m.Failed | m.Fatal):
        jobs = batch.jobs if batch else ()
        is_failure = message.outcome.status is not Status.OK and not message.outcome.samples
        has_culprit = message.job in jobs or (message.job is None and (isinstance(message, m.Fatal) or not jobs))
        return work is not None and is_failure and has_culprit
    if isinstance(work, CompileTask):
        return isinstance(message, m.Built)
    if not isinstance(work, DeviceWork):
        return isinstance(message, m.Ready) and not worker.ready
    request = work.placement.search.request
    if batch is None:
        wants_contents = message == m.ContentsWanted(request.search) and not work.has_contents
        return wants_contents or isinstance(message, m.Ready)
    if isinstance(message, m.CompileWanted):
        return message.job in batch.jobs
    return isinstance(message, m.Timed) and _covers(message, batch, request.timing is not TimingMode.USER_TIMER)


def _covers(timed: m.Timed, batch: Batch, race: bool) -> bool:
    if not len(timed.samples) == len(timed.output_checks) == len(batch.jobs):
        return False
    return all(are_times(samples, race) if batch.sampling.samples else not samples for samples in timed.samples)
