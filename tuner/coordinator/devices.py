"""Handing batches to devices. Each pulls the next one when it is free, so none waits for another."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tunepool.coordinator.blame import ATTEMPTS, Death
from tunepool.coordinator.effects import Effect, Send
from tunepool.coordinator.opinions import Failures, Lanes, Standing
from tunepool.coordinator.race import Batch
from tunepool.coordinator.residence import Residence
from tunepool.coordinator.roster import Crew, Node, Roster, Worker, binding
from tunepool.coordinator.search import Search
from tunepool.coordinator.shares import Shares
from tunepool.protocol.messages import (
    CompileWanted,
    ContentsWanted,
    Failed,
    Load,
    Message,
    Notice,
    Ready,
    Timed,
    WorkerCount,
)
from tunepool.protocol.types import Blob, Outcome, Status

# A round trip matters only to batches this quick. So many in a row keep nobody else waiting for long.
_QUICK_SECONDS, _MOST_AHEAD_IN_A_ROW = 0.02, 16


@dataclass(frozen=True)
class _Retry:
    batch: Batch
    job: int  # the one that failed
    failures: Failures


@dataclass(eq=False)
class _Placement:
    """How far a search's inputs have got to each of its devices."""

    search: Search
    binding: str
    standing: Standing
    retries: Lanes[_Retry] = field(default_factory=Lanes)
    nodes_lost: dict[Node, str] = field(default_factory=dict)  # as they loaded it, since its last batch; and how
    asked: set[Crew] = field(default_factory=set)
    contents: tuple[Blob, ...] | None = None
    awaiting_contents: set[str] = field(default_factory=set)
    loads_lost: dict[str, int] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)  # why a device cannot take part
    load_failures: list[Outcome] = field(default_factory=list)
    broken_check: Outcome | None = None  # what it has raised
    staffing: int | None = None  # as last reported
    quick: bool = False  # its last batch was

    def can_use(self, crew: Crew) -> bool:
        barred = crew.name in self.refusals or crew.name in self.awaiting_contents
        return self.search.wants_a_device and not barred and suits(crew, self.search)

    def has_a_batch_for(self, node: Node) -> bool:
        return bool(self.search.ready or self.retries.open_to(node))


def suits(crew: Crew, search: Search) -> bool:
    device, request = crew.device, search.request
    if device is None or device.model != request.problem.model:
        return False
    return not request.devices or device.id in request.devices


@dataclass(frozen=True)
class DeviceWork:
    placement: _Placement
    device: str
    batch: Batch | None  # None while the inputs are being loaded
    residents: int  # how many searches have inputs in the worker as it obeys; some may be released before its answer
    has_contents: bool = False
    failures: Failures = field(default_factory=dict)  # of the batch, on other nodes


class Devices:
    def __init__(self, roster: Roster, effects: list[Effect]) -> None:
        self._roster = roster
        self._effects = effects
        self._placements: dict[Search, _Placement] = {}  # the one served longest ago comes first
        self._shares, self._residence = Shares(), Residence(effects)

    def admit(self, search: Search) -> None:
        use, standing = binding(search.request.environment), Standing(search.client, self._effects)
        self._placements[search] = _Placement(search, use, standing)
        self._shares.keep({placement.binding for placement in self._placements.values()})

    def withdraw(self, search: Search) -> None:
        placement = self._placements.pop(search)
        bindings = {other.binding for other in self._placements.values()}
        self._shares.keep(bindings)
        self._residence.keep(bindings)
        for worker in self._roster.workers.values():
            if isinstance(work := worker.work, DeviceWork) and work.placement is placement:
                self._roster.stop(worker)

    def on_contents(self, search: Search, contents: tuple[Blob, ...]) -> None:
        self._placements[search].contents = contents
        self._placements[search].awaiting_contents.clear()

    def on_answer(self, worker: Worker, work: DeviceWork, answer: Message) -> None:
        placement, search, node = work.placement, work.placement.search, worker.crew.node
        self._shares.charge(placement.binding, seconds := self._roster.now - worker.given_at)
        placement.quick = work.batch is not None and seconds < _QUICK_SECONDS
        out_of_memory = isinstance(answer, Failed) and answer.outcome.status is Status.OUT_OF_MEMORY
        if out_of_memory and work.residents == 1:  # so the others were not the cause
            self._residence.lift(worker)
        if out_of_memory and work.residents > 1:
            self._on_crowded_out(worker, work)
        elif work.batch is None:
            self._on_loaded(worker, work, answer)
        elif isinstance(answer, Timed):
            placement.standing.note_success(node, work.failures)
            placement.nodes_lost.clear()
            search.on_timed(work.batch, work.device, answer)
        elif isinstance(answer, CompileWanted):
            search.on_compile_wanted(work.batch, answer)
        elif isinstance(answer, Failed) and answer.ends_search:
            placement.broken_check = answer.outcome
        elif isinstance(answer, Failed) and answer.job is not None:
            retry = _Retry(work.batch, answer.job, work.failures | {node: answer.outcome})
            if answer.outcome.status.is_config_fault:
                search.on_failed(work.batch, answer.job, answer.outcome)
            elif placement.standing.is_settled(retry.failures):
                self._fail(placement, retry)
            else:
                placement.retries.add(retry, retry.failures)
        placement.loads_lost.pop(work.device, None)
        if worker.bloated:  # it is about to be stopped, and may no longer be fit to run anything
            self._take_back(worker)
        elif worker.next_work is not None:
            self._roster.begin(worker, worker.next_work)
            worker.next_work = None

    def _take_back(self, worker: Worker) -> None:
        ahead, worker.next_work = worker.next_work, None
        if isinstance(ahead, DeviceWork) and ahead.batch is not None:
            ahead.placement.search.ready.appendleft(ahead.batch)

    def _on_crowded_out(self, worker: Worker, work: DeviceWork) -> None:
        """It is tried again beside fewer other searches, and in the end alone."""
        search = work.placement.search
        if work.batch is None:
            worker.searches.remove(search.request.search)
            self._residence.limit(worker, work.residents - 1)
        else:
            self._residence.limit(worker, work.residents // 2)
            self._make_room(worker, search)
            search.ready.appendleft(work.batch)

    def _make_room(self, worker: Worker, search: Search) -> None:
        self._residence.make_room(worker, search.request.search, (each.request.search for each in self._placements))

    def report_staffing(self) -> None:
        for search, placement in self._placements.items():
            if search.request.steered:
                workers = sum(crew.room for crew in self._roster.compilers) + len(list(self._willing(placement)))
                if workers != placement.staffing:
                    placement.staffing = workers
                    self._effects.append(Send(search.client, WorkerCount(search.request.search, workers)))

    def settle_retries(self) -> None:
        """Those that no node is left to try."""
        for placement in self._placements.values():
            if placement.retries.queues:
                for retry in placement.retries.closed_to({crew.node for crew in self._willing(placement)}):
                    self._fail(placement, retry)

    def _fail(self, placement: _Placement, retry: _Retry) -> None:
        outcome = placement.standing.verdict(retry.failures, names_node=self._roster.shared)
        placement.search.on_failed(retry.batch, retry.job, outcome)

    def _on_loaded(self, worker: Worker, work: DeviceWork, answer: Message) -> None:
        placement = work.placement
        if isinstance(answer, Failed):
            self._fail_load(placement, work.device, answer.outcome)
        elif isinstance(answer, ContentsWanted):
            worker.searches.remove(answer.search)
            if placement.contents is None:
                if not placement.awaiting_contents:
                    self._effects.append(Send(placement.search.client, answer))
                placement.awaiting_contents.add(work.device)
        elif isinstance(answer, Ready):
            if answer.memory_short:
                self._residence.limit(worker, len(worker.searches))
            if answer.reference_us is not None:
                placement.search.reference_us = answer.reference_us

    def on_death(self, worker: Worker, work: DeviceWork, death: Death) -> None:
        placement = work.placement
        if placement.search not in self._placements:
            return
        self._take_back(worker)
        if not death.from_outside:
            self._shares.charge(placement.binding, self._roster.now - worker.given_at)
        if work.batch is not None:
            placement.nodes_lost.clear()
            placement.search.on_death(work.batch, death)
            return
        if death.with_node:  # which comes back under another name
            placement.nodes_lost |= {worker.crew.node: death.outcome.detail} if death.counts else {}
            return
        placement.loads_lost[work.device] = placement.loads_lost.get(work.device, 0) + 1
        if death.stalled or not death.from_outside or placement.loads_lost[work.device] == ATTEMPTS:
            self._fail_load(placement, work.device, death.outcome)

    def _fail_load(self, placement: _Placement, device: str, outcome: Outcome) -> None:
        placement.load_failures.append(outcome)
        self._refuse(placement, device, f"cannot load the inputs: {outcome.detail}")

    def _refuse(self, placement: _Placement, device: str, reason: str) -> None:
        placement.refusals[device] = reason
        if not self._is_refused_by_all(placement):
            self._effects.append(Send(placement.search.client, Notice(f"{device} is out of service: {reason}")))

    def _willing(self, placement: _Placement) -> Iterator[Crew]:
        crews = self._roster.devices.values()
        return (crew for crew in crews if crew.name not in placement.refusals and suits(crew, placement.search))

    def has_a_device(self, search: Search) -> bool:
        return any(self._willing(self._placements[search]))

    def _is_refused_by_all(self, placement: _Placement) -> bool:
        """Not if a device that had not refused has gone: it may be back."""
        gone = any(crew.node.leaving and crew.name not in placement.refusals for crew in placement.asked)
        return bool(placement.refusals) and not gone and not any(self._willing(placement))

    def stranded(self) -> dict[Search, str]:
        """The searches that have work and only devices that will not do it, with the reasons."""
        broken = [crew for crew in self._roster.devices.values() if crew.out_of_service]
        reasons = {}
        for search, placement in self._placements.items():
            for crew in filter(placement.can_use, broken):
                self._refuse(placement, crew.name, f"its worker cannot start: {crew.complaint}")
            if placement.broken_check is not None:
                reasons[search] = placement.broken_check.detail
            elif len(placement.nodes_lost) > ATTEMPTS:  # by then, a compile that was the cause has been given up
                last = next(reversed(placement.nodes_lost.values()))
                reasons[search] = f"every node that loads the inputs goes down; the last time, {last}"
            elif search.unfinished and self._is_refused_by_all(placement):
                by_reason = {reason: device for device, reason in placement.refusals.items()}
                reasons[search] = "\n".join(f"{device}: {reason}" for reason, device in by_reason.items())
        return reasons

    def failed_in_users_code(self, search: Search) -> bool:
        """Return whether loading the inputs or running the check has failed, other than for lack of memory."""
        placement = self._placements[search]
        failures = placement.load_failures if placement.broken_check is None else [placement.broken_check]
        return bool(failures) and all(each.status is not Status.OUT_OF_MEMORY for each in failures)

    def dispatch(self) -> None:
        paused = self._roster.paused
        for crew in self._roster.devices.values():
            if crew.workers:
                self._send_ahead(crew.workers[0])
            if len(crew.workers) == crew.capacity and not crew.workers[0].idle and not crew.memory_short:
                continue
            waiting = [each for each in self._placements.values() if each.can_use(crew)]
            if waiting := [each for each in waiting if each.search.request.environment.client not in paused]:
                self._serve(crew, waiting)

    def _send_ahead(self, worker: Worker) -> None:
        """Its search's next batch, so that it need not wait for it. Every other device is left one."""
        work = worker.work
        if not isinstance(work, DeviceWork) or work.batch is None or worker.next_work is not None:
            return
        search = work.placement.search
        due = work.placement.quick and len(search.ready) >= len(self._roster.devices)
        spent = worker.stopping or worker.bloated or worker.sent_ahead == _MOST_AHEAD_IN_A_ROW
        if due and not spent and search.request.environment.client not in self._roster.paused:
            ahead = DeviceWork(work.placement, work.device, batch := search.ready.popleft(), len(worker.searches))
            self._roster.send_ahead(worker, search.order(batch), ahead)

    def _serve(self, crew: Crew, waiting: list[_Placement]) -> None:
        for placement in waiting:
            placement.asked.add(crew)
        if (worker := self._roster.on_duty(crew)) is None:
            return
        if not (ready := [placement for placement in waiting if placement.has_a_batch_for(crew.node)]):
            # Nothing can run yet, so the inputs are loaded while the first compiles finish.
            if not worker.searches:
                self._load(worker, next((each for each in waiting if each.binding == worker.binding), waiting[0]))
            return
        client = self._shares.choose(crew, dict.fromkeys(each.binding for each in ready), self._roster.now)
        ready = [each for each in ready if each.binding == client]
        if self._residence.is_full(worker):  # a change of search may cost a load
            ready.sort(key=lambda each: each.search.request.search not in worker.searches)
        placement = ready[0]
        if (search := placement.search).request.search not in worker.searches:
            self._load(worker, placement)
            return
        retry = placement.retries.take(crew.node) if placement.retries.open_to(crew.node) else None
        batch, failures = (search.ready.popleft(), {}) if retry is None else (retry.batch, retry.failures)
        self._shares.start_batch(crew, self._roster.now)
        work = DeviceWork(placement, crew.name, batch, len(worker.searches), failures=failures)
        self._roster.give(worker, search.order(batch), work, search.request.timeout)
        self._placements[search] = self._placements.pop(search)

    def _load(self, worker: Worker, placement: _Placement) -> None:
        request = placement.search.request
        if worker.binding not in (None, placement.binding):
            self._roster.stop(worker)
            return
        worker.binding, worker.client = placement.binding, request.environment.client
        self._make_room(worker, placement.search)
        worker.searches.add(request.search)
        inputs = request.program, request.regions, placement.contents
        times_reference = request.stored and placement.search.reference_us is None
        order = Load(request.search, request.environment, *inputs, times_reference)
        work = DeviceWork(placement, worker.crew.name, None, len(worker.searches), placement.contents is not None)
        self._roster.give(worker, order, work)
