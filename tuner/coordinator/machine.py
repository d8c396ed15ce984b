"""The coordinator's logic: messages and the time go in, effects come out. It does no I/O."""

from collections import defaultdict

from tunepool.coordinator.compiles import Compiles, CompileTask
from tunepool.coordinator.devices import Devices, DeviceWork
from tunepool.coordinator.effects import Effect, HangUp, Send
from tunepool.coordinator.race import Batch
from tunepool.coordinator.roster import Roster, Worker
from tunepool.coordinator.search import Search
from tunepool.protocol import messages as m
from tunepool.store.records import Recollection

IDLE_SECONDS = 10.0


class Coordinator:
    def __init__(self) -> None:
        self._effects: list[Effect] = []
        self._roster = Roster(self._effects)
        self._compiles = Compiles(self._roster)
        self._devices = Devices(self._roster, self._effects)
        self._searches: dict[str, Search] = {}
        self._busy_at = 0.0
        # Last messages of searches, each held until these workers have given their memory back.
        self._held: list[tuple[Send, set[str]]] = []

    @property
    def next_deadline(self) -> float | None:
        return min((w.deadline for w in self._roster.workers.values() if w.deadline is not None), default=None)

    @property
    def idle(self) -> bool:
        return not self._searches and not self._held

    def open(self, client: str, request: m.OpenSearch, stored: Recollection) -> None:
        search = Search(client, request, stored, self._effects, self._compiles.want)
        self._searches[request.search] = search
        self._devices.admit(search)
        for crew in self._roster.crews:
            if crew.out_of_service:
                crew.failed_starts = 0  # the cause may have passed

    def handle(self, peer: str, message: m.Message, now: float) -> None:
        self._roster.now = now
        if peer in self._roster.workers:
            self._from_worker(self._roster.workers[peer], message)
        elif isinstance(message, m.NodeJoined):
            self._roster.join(peer, message)
        elif isinstance(message, m.WorkerExited):
            self._on_exit(message)
        elif isinstance(message, m.AddJobs | m.FinishSearch | m.RegionContents):
            self._from_client(message)
        else:  # a client's goodbye, or the late answer of a worker that has been buried
            for search in [search for search in self._searches.values() if search.client == peer]:
                self._close(search, None)
            self._effects.append(HangUp(peer))

    def step(self, now: float) -> list[Effect]:
        """Act on all that has been handled, and return what is to be done."""
        self._roster.now = now
        self._roster.stop_overdue()
        self._compiles.deliver()
        self._close_ended()
        self._compiles.dispatch()
        self._devices.dispatch()
        self._note_in_flight()
        if self._searches:
            self._busy_at = now
        elif now - self._busy_at >= IDLE_SECONDS:
            for worker in self._roster.workers.values():
                self._roster.stop(worker)
        for held in [held for held in self._held if not held[1] & self._roster.workers.keys()]:
            self._held.remove(held)
            self._effects.append(held[0])
        return self._take_effects()

    def shut_down(self) -> list[Effect]:
        """An orderly end, which casts no suspicion on what is in flight."""
        for search in list(self._searches.values()):
            self._close(search, None)
        return self._take_effects()

    def _take_effects(self) -> list[Effect]:
        effects = self._effects.copy()
        self._effects.clear()
        return effects

    def _note_in_flight(self) -> None:
        batches: defaultdict[Search, list[Batch]] = defaultdict(list)
        compile_ids: defaultdict[Search, list[str]] = defaultdict(list)
        for worker in self._roster.workers.values():
            if isinstance(work := worker.work, DeviceWork) and work.batch is not None:
                batches[work.placement.search].append(work.batch)
            elif isinstance(work, CompileTask):
                for search in work.wanted_by:
                    compile_ids[search].append(work.order.compile.id)
        for search in self._searches.values():
            search.note_in_flight(batches[search], compile_ids[search])

    def _from_client(self, message: m.AddJobs | m.FinishSearch | m.RegionContents) -> None:
        if (search := self._searches.get(message.search)) is None:
            return  # it has failed meanwhile, and the client has been told
        if isinstance(message, m.AddJobs):
            for job in message.jobs:
                search.add(job)
        elif isinstance(message, m.FinishSearch):
            search.finish()
        else:
            self._devices.on_contents(search, message.contents)

    def _from_worker(self, worker: Worker, message: m.Message) -> None:
        if worker.stopping:
            return
        if isinstance(message, m.Progress):
            self._roster.progress(worker, message.phase)
            return
        if isinstance(message, m.Broken):
            worker.report = message
            self._roster.stop(worker)
            return
        work = self._roster.answered(worker)
        if isinstance(message, m.Ready):
            # A standby cannot lift the alarm: stopping it is what has made room.
            crew = worker.crew
            crew.memory_short = message.memory_short or (crew.memory_short and worker is not crew.workers[0])
        if isinstance(work, DeviceWork):
            self._devices.on_answer(worker, work, message)
        elif isinstance(work, CompileTask) and isinstance(message, m.Built | m.Failed):
            self._compiles.finish(work, message.artifact if isinstance(message, m.Built) else message.outcome)

    def _on_exit(self, exited: m.WorkerExited) -> None:
        if (worker := self._roster.workers.get(exited.worker)) is None:
            return
        death = self._roster.bury(worker, exited)
        if isinstance(worker.work, DeviceWork):
            self._devices.on_death(worker.work, death)
        elif isinstance(worker.work, CompileTask):
            self._compiles.on_death(worker.work, death)

    def _close_ended(self) -> None:
        stranded = self._devices.stranded()
        for search in self._compiles.stranded():
            stranded[search] = f"no compile worker can start: {self._roster.compilers[0].complaint}"
        for name, search in list(self._searches.items()):
            if search.result is not None:
                self._close(search, search.result)
            elif search in stranded:
                self._close(search, m.SearchFailed(name, stranded[search]))

    def _close(self, search: Search, last_message: m.Message | None) -> None:
        name = search.request.search
        del self._searches[name]
        search.cancel()
        self._compiles.withdraw(search)
        self._devices.withdraw(search)
        in_use = {device for other in self._searches.values() for device in other.request.devices}
        crews = [self._roster.devices.get(device) for device in search.request.devices if device not in in_use]
        leaving = [worker for crew in crews if crew and crew.memory_short for worker in crew.workers]
        for worker in leaving:
            self._roster.stop(worker)
        for worker in self._roster.workers.values():
            if name in worker.searches and not worker.stopping:
                worker.searches.remove(name)
                self._effects.append(Send(worker.name, m.Release(name)))
        if last_message is not None:
            self._held.append((Send(search.client, last_message), {worker.name for worker in leaving}))
