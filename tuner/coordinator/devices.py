"""Handing batches to devices. Each pulls the next one when it is free, so none waits for another."""

from dataclasses import dataclass, field

from tunepool.coordinator.blame import ATTEMPTS, Death
from tunepool.coordinator.effects import Effect, Send
from tunepool.coordinator.race import Batch
from tunepool.coordinator.roster import Crew, Roster, Worker, binding
from tunepool.coordinator.search import Search
from tunepool.protocol.jobs import Blob
from tunepool.protocol.messages import CompileWanted, ContentsWanted, Failed, Load, Message, Notice, Ready, Timed


@dataclass(eq=False)
class _Placement:
    """How far a search's inputs have got to each of its devices."""

    search: Search
    contents: tuple[Blob, ...] | None = None
    awaiting_contents: set[str] = field(default_factory=set)
    loads_lost: dict[str, int] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)  # why a device cannot take part

    def can_use(self, device: str) -> bool:
        barred = device in self.refusals or device in self.awaiting_contents
        return device in self.search.request.devices and self.search.unfinished > 0 and not barred


@dataclass(frozen=True)
class DeviceWork:
    placement: _Placement
    device: str
    batch: Batch | None  # None while the inputs are being loaded


class Devices:
    def __init__(self, roster: Roster, effects: list[Effect]) -> None:
        self._roster = roster
        self._effects = effects
        self._placements: dict[Search, _Placement] = {}  # the one served longest ago comes first

    def admit(self, search: Search) -> None:
        self._placements[search] = _Placement(search)

    def withdraw(self, search: Search) -> None:
        placement = self._placements.pop(search)
        for worker in self._roster.workers.values():
            if isinstance(work := worker.work, DeviceWork) and work.placement is placement:
                self._roster.stop(worker)

    def on_contents(self, search: Search, contents: tuple[Blob, ...]) -> None:
        self._placements[search].contents = contents
        self._placements[search].awaiting_contents.clear()

    def on_answer(self, worker: Worker, work: DeviceWork, answer: Message) -> None:
        placement, search = work.placement, work.placement.search
        if work.batch is None:
            self._on_loaded(worker, work, answer)
        elif isinstance(answer, Timed):
            search.on_timed(work.batch, work.device, answer)
        elif isinstance(answer, CompileWanted):
            search.on_compile_wanted(work.batch, answer.job, answer.compile)
        elif isinstance(answer, Failed) and answer.job is not None:
            search.on_failed(work.batch, answer.job, answer.outcome)
        placement.loads_lost.pop(work.device, None)

    def _on_loaded(self, worker: Worker, work: DeviceWork, answer: Message) -> None:
        placement = work.placement
        if isinstance(answer, Failed):
            self._refuse(placement, work.device, f"cannot load the inputs: {answer.outcome.detail}")
        elif isinstance(answer, ContentsWanted):
            worker.searches.remove(answer.search)
            if placement.contents is None:
                if not placement.awaiting_contents:
                    self._effects.append(Send(placement.search.client, answer))
                placement.awaiting_contents.add(work.device)
        elif isinstance(answer, Ready) and answer.reference_us is not None:
            placement.search.reference_us = answer.reference_us

    def on_death(self, work: DeviceWork, death: Death) -> None:
        placement = work.placement
        if placement.search not in self._placements:
            return
        if work.batch is not None:
            placement.search.on_death(work.batch, death)
            return
        placement.loads_lost[work.device] = placement.loads_lost.get(work.device, 0) + 1
        if death.stalled or not death.from_outside or placement.loads_lost[work.device] == ATTEMPTS:
            self._refuse(placement, work.device, f"cannot load the inputs: {death.outcome.detail}")

    def _refuse(self, placement: _Placement, device: str, reason: str) -> None:
        placement.refusals[device] = reason
        if len(placement.refusals) < len(placement.search.request.devices):
            self._effects.append(Send(placement.search.client, Notice(f"{device} is out of service: {reason}")))

    def stranded(self) -> dict[Search, str]:
        """The searches that have work and no device left, with the reasons."""
        reasons = {}
        for search, placement in self._placements.items():
            for device in search.request.devices:
                crew = self._roster.devices.get(device)
                if crew is not None and crew.out_of_service and placement.can_use(device):
                    self._refuse(placement, device, f"its worker cannot start: {crew.complaint}")
            if search.unfinished and len(placement.refusals) == len(search.request.devices):
                by_reason = {reason: device for device, reason in placement.refusals.items()}
                reasons[search] = "\n".join(f"{device}: {reason}" for reason, device in by_reason.items())
        return reasons

    def dispatch(self) -> None:
        for device, crew in self._roster.devices.items():
            if waiting := [placement for placement in self._placements.values() if placement.can_use(device)]:
                self._serve(device, crew, waiting)

    def _serve(self, device: str, crew: Crew, waiting: list[_Placement]) -> None:
        if (worker := self._roster.on_duty(crew)) is None:
            return
        placement = next((placement for placement in waiting if placement.search.ready), None)
        if placement is None:
            # Nothing can run yet, so the inputs are loaded while the first compiles finish.
            if not worker.searches:
                self._load(worker, device, waiting[0])
        elif (search := placement.search).request.search not in worker.searches:
            self._load(worker, device, placement)
        else:
            batch = search.ready.popleft()
            self._roster.give(worker, search.order(batch), DeviceWork(placement, device, batch), search.request.timeout)
            self._placements[search] = self._placements.pop(search)

    def _load(self, worker: Worker, device: str, placement: _Placement) -> None:
        request = placement.search.request
        if worker.binding not in (None, binding(request.environment)):
            self._roster.stop(worker)
            return
        worker.binding = binding(request.environment)
        worker.searches.add(request.search)
        inputs = request.program, request.regions, placement.contents
        times_reference = request.stored and placement.search.reference_us is None
        order = Load(request.search, request.environment, *inputs, times_reference)
        self._roster.give(worker, order, DeviceWork(placement, device, None))
