"""The coordinator's logic: messages and the time go in, effects come out. It does no I/O."""

import weakref
from collections import defaultdict

from tunepool.coordinator import answers
from tunepool.coordinator.blame import Death
from tunepool.coordinator.compiles import Compiles, CompileTask
from tunepool.coordinator.config import DaemonConfig
from tunepool.coordinator.devices import Devices, DeviceWork, suits
from tunepool.coordinator.effects import Effect, HangUp, Send
from tunepool.coordinator.race import Batch
from tunepool.coordinator.roster import Node, Roster, Worker
from tunepool.coordinator.search import Search
from tunepool.coordinator.timeline import Timelines
from tunepool.coordinator.trails import Trails
from tunepool.protocol import limits
from tunepool.protocol import messages as m
from tunepool.protocol.codec import ProtocolError
from tunepool.protocol.types import Outcome, Status
from tunepool.store.records import StoredResults

IDLE_SECONDS = 10.0
_SHARED_OUTAGES = 2
ABSENCE_SECONDS = 600.0  # for which a daemon's search waits for a node that it needs


class Coordinator:
    def __init__(self, terms: DaemonConfig | None = None) -> None:
        self._terms = terms
        self._effects: list[Effect] = []
        self.roster = Roster(self._effects, terms.heartbeat_timeout if terms else None)
        self.compiles = Compiles(self.roster, self._effects)
        self.searches: dict[str, Search] = {}
        self.unstaffed_since: dict[Search, float] = {}
        self._devices = Devices(self.roster, self._effects)
        self._timelines = Timelines(self._effects)
        self._trails: weakref.WeakValueDictionary[tuple[str, str], Trails] = weakref.WeakValueDictionary()
        # Last messages of searches, each held until these workers have given their memory back.
        self._held: list[tuple[Send, set[str]]] = []

    @property
    def next_deadline(self) -> float | None:
        """One that has passed is waiting for a heartbeat."""
        deadlines = (worker.deadline for worker in self.roster.workers.values())
        return min((each for each in deadlines if each is not None and each > self.roster.now), default=None)

    @property
    def idle(self) -> bool:
        return not self.searches and not self._held

    def is_worker(self, peer: str) -> bool:
        return peer in self.roster.workers

    def employs(self, peer: str) -> bool:
        return peer in self.roster.workers or peer in self.roster.nodes

    def open(self, client: str, request: m.OpenSearch, stored: StoredResults) -> None:
        trails = self._trails.setdefault((request.environment.client, request.sweep or request.search), Trails())
        search = Search(client, request, stored, self._effects, self.compiles.want, trails)
        self.searches[request.search] = search
        self._devices.admit(search)
        for crew in self.roster.crews:
            if crew.out_of_service:
                crew.failed_starts = 0  # the cause may have passed

    def handle(self, peer: str, message: m.Message, now: float) -> None:
        """A ProtocolError leaves everything as it was."""
        self.roster.now = now
        if peer in self.roster.workers:
            self._from_worker(self.roster.workers[peer], message)
        elif peer in self.roster.nodes:
            self._from_node(self.roster.nodes[peer], message)
        elif isinstance(message, m.NodeJoined):
            self._check(message)
            self.roster.join(peer, message)
        elif isinstance(message, m.AddJobs | m.FinishSearch | m.RegionContents):
            self._from_client(message)
        else:  # a client's goodbye, or the late word of a worker or node that has been buried
            self.lose(peer, "it has said goodbye")
            self._effects.append(HangUp(peer))

    def lose(self, peer: str, reason: str) -> None:
        """Nothing more will be heard of it."""
        if (worker := self.roster.workers.get(peer)) is not None and not worker.stopping:
            self._stop_broken(worker, m.Fatal(Outcome(Status.ERROR, f"the worker is lost: {reason}")))
        elif (node := self.roster.nodes.get(peer)) is not None and self._terms is not None:
            self.roster.tally.nodes_lost += 1
            self._dismiss(node, reason)
        for search in [search for search in self.searches.values() if search.client == peer]:
            self._close(search, None)

    def step(self, now: float, read_up_to: float | None) -> list[Effect]:
        """Act on all that has been handled, and return what is to be done.

        All that arrived before `read_up_to` has been handled. With None, more is waiting and no deadline is judged.
        """
        self.roster.now = now
        if read_up_to is not None:
            self.roster.stop_overdue(read_up_to)
            for node in self.roster.silent_nodes(read_up_to):
                self.lose(node.peer, f"it has been silent for {now - node.heard_at:.0f} s")
        for node in [node for node in self.roster.nodes.values() if node.leaving and not node.workers]:
            self._dismiss(node, "it has left")
        self._devices.settle_retries()
        for search in self.searches.values():
            search.follow_trails()
        self.compiles.deliver()
        self._give_the_floor()
        self._close_ended()
        self._keep_suspects_apart()
        self.compiles.dispatch()
        self._devices.dispatch()
        self._devices.report_staffing()
        self._note_in_flight()
        self._stop_unwanted()
        for held in [held for held in self._held if not held[1] & self.roster.workers.keys()]:
            self._held.remove(held)
            self._effects.append(held[0])
        return self._take_effects()

    def shut_down(self) -> list[Effect]:
        """An orderly end, which casts no suspicion on what is in flight."""
        for search in list(self.searches.values()):
            self._close(search, None)
        return self._take_effects()

    def _take_effects(self) -> list[Effect]:
        effects = self._effects.copy()
        self._effects.clear()
        return effects

    def _stop_unwanted(self) -> None:
        now = self.roster.now
        for crew in self.roster.crews:
            if any(crew.device is None or suits(crew, search) for search in self.searches.values()):
                crew.wanted_at = now
                continue
            self.roster.rest(crew)
            if now - crew.wanted_at >= IDLE_SECONDS:
                for worker in crew.workers:
                    self.roster.stop(worker)

    def _note_in_flight(self) -> None:
        batches: defaultdict[Search, list[Batch]] = defaultdict(list)
        compile_ids: defaultdict[Search, list[str]] = defaultdict(list)
        held = 0
        for worker in self.roster.workers.values():
            if isinstance(work := worker.work, DeviceWork) and work.batch is not None:
                ahead = [worker.next_work.batch] if isinstance(worker.next_work, DeviceWork) else []
                held += 1 + len(ahead)
                batches[work.placement.search] += filter(None, [work.batch, *ahead])
            elif isinstance(work, CompileTask) and work.wanted_by:
                held += 1
                for search in work.wanted_by:
                    compile_ids[search].append(work.order.compile.id)
                    search.on_still_compiling(work.order.compile.id, self.roster.now - worker.given_at)
        for search in self.searches.values():
            alone = len(batches[search]) + len(compile_ids[search]) == held
            search.note_in_flight(batches[search], compile_ids[search], alone)

    def _give_the_floor(self) -> None:
        for search in [search for search in self.searches.values() if search.wants_the_floor]:
            busy = (other for other in self.searches.values() if other.unfinished and other not in self.unstaffed_since)
            if all(other.request.environment.client != search.request.environment.client for other in busy):
                search.take_the_floor()
                self.compiles.deliver()

    def _keep_suspects_apart(self) -> None:
        """Clients whose work has gone down together take turns, so that the culprit comes to go down alone."""
        active = [
            search for search in self.searches.values() if search.unfinished and search not in self.unstaffed_since
        ]
        clients = [search.request.environment.client for search in active if search.outages >= _SHARED_OUTAGES]
        self.roster.paused = {*clients} - {*clients[:1]}

    def _check(self, joined: m.NodeJoined) -> None:
        if self._terms is not None and (mismatch := self._terms.versions.mismatch(joined.versions, "node")):
            raise ProtocolError(mismatch)
        if joined.cores < 0 or joined.cores + len(joined.devices) > limits.WORKERS_PER_NODE:
            raise ProtocolError(f"a node has from 0 to {limits.WORKERS_PER_NODE:,} cores and devices")
        crews = (crew for node in self.roster.nodes.values() for crew in node.crews)
        workers = sum(crew.capacity for crew in crews) + joined.cores + 2 * len(joined.devices)
        if self._terms is not None and workers > self._terms.workers:
            raise ProtocolError(f"it has descriptors for {self._terms.workers:,} workers: raise its `ulimit -Hn`")
        names = [f"{joined.name}/{device.id}" for device in joined.devices]
        if len({*names} - self.roster.devices.keys()) < len(names):
            raise ProtocolError("a node's name, and the ids of its devices, must be its own")

    def _from_client(self, message: m.AddJobs | m.FinishSearch | m.RegionContents) -> None:
        if (search := self.searches.get(message.search)) is None:
            return  # it has failed meanwhile, and the client has been told
        if isinstance(message, m.AddJobs):
            for job in message.jobs:
                search.add(job)
        elif isinstance(message, m.FinishSearch):
            search.finish(message.drop_pending)
        else:
            self._devices.on_contents(search, message.contents)

    def _from_node(self, node: Node, message: m.Message) -> None:
        if isinstance(message, m.Heartbeat):
            self.roster.hear(node)
        elif isinstance(message, m.NodeLeaving):
            self.roster.retire(node)
        elif not isinstance(message, m.WorkerExited):
            raise ProtocolError(f"{type(message).__name__} is no message of a node that has joined")
        elif (worker := self.roster.workers.get(message.worker)) is not None and worker.crew.node is node:
            self._on_death(worker, self.roster.bury(worker, message))

    def _from_worker(self, worker: Worker, message: m.Message) -> None:
        if worker.stopping:
            return
        if not answers.is_expected(worker, message):
            raise ProtocolError(f"this {type(message).__name__} does not fit what the worker was asked")
        if isinstance(message, m.Progress):
            self.roster.progress(worker, message.phase)
        elif isinstance(message, m.Fatal):
            self._stop_broken(worker, message)
        elif isinstance(message, m.RestartRequested):
            worker.bloated = True
        else:
            self._timelines.note(worker, message, self.roster.now)
            self._on_answer(worker, self.roster.answered(worker), message)
        self.roster.stop_if_spent(worker)

    def _stop_broken(self, worker: Worker, report: m.Fatal) -> None:
        worker.report = report
        self.roster.stop(worker)

    def _on_answer(self, worker: Worker, work: object, message: m.Message) -> None:
        if isinstance(message, m.Ready):
            # A standby cannot lift the alarm: stopping it is what has made room.
            crew = worker.crew
            crew.memory_short = message.memory_short or (crew.memory_short and worker is not crew.workers[0])
        if isinstance(work, DeviceWork):
            self._devices.on_answer(worker, work, message)
        elif isinstance(work, CompileTask) and isinstance(message, m.Built | m.Failed):
            self.compiles.on_answer(worker, work, message.artifact if isinstance(message, m.Built) else message.outcome)

    def _dismiss(self, node: Node, reason: str) -> None:
        if len(clients := node.clients) > 1:
            for search in self.searches.values():
                search.outages += search.request.environment.client in clients
        for worker, death in self.roster.dismiss(node, reason):
            self._on_death(worker, death)

    def _on_death(self, worker: Worker, death: Death) -> None:
        self._timelines.note(worker, death, self.roster.now)
        if isinstance(worker.work, DeviceWork):
            self._devices.on_death(worker, worker.work, death)
        elif isinstance(worker.work, CompileTask):
            self.compiles.on_death(worker, worker.work, death)

    def _close_ended(self) -> None:
        stranded = self._devices.stranded()
        for search in self.compiles.stranded():
            stranded[search] = f"no compile worker can start: {self.roster.compilers[0].complaint}"
        for name, search in list(self.searches.items()):
            if search.result is not None:
                self._close(search, search.result)
            elif reason := stranded.get(search) or self._deserted(search):
                self._close(search, m.SearchFailed(name, reason, self._devices.failed_in_users_code(search)))

    def _deserted(self, search: Search) -> str:
        """Why it has waited long enough for a node to join. Empty if it has not."""
        lack = ""
        if self._terms is not None:
            if search.unfinished and not self._devices.has_a_device(search):
                lack = f"a device of the model {search.request.problem.model}"
            elif not self.roster.compilers and search.waits_for_a_compile:
                lack = "cores to compile on"
        if not lack:
            self.unstaffed_since.pop(search, None)
            return ""
        if search not in self.unstaffed_since:
            self._effects.append(Send(search.client, m.Notice(f"waiting for a node with {lack}")))
        waited = self.roster.now - self.unstaffed_since.setdefault(search, self.roster.now)
        return f"no node with {lack} has joined for {ABSENCE_SECONDS:g} s" if waited >= ABSENCE_SECONDS else ""

    def _close(self, search: Search, last_message: m.SearchDone | m.SearchFailed | None) -> None:
        name, tally = search.request.search, self.roster.tally
        del self.searches[name]
        self.unstaffed_since.pop(search, None)
        tally.searches["cancelled" if last_message is None else "done" if search.result else "failed"] += 1
        tally.trials.update(status.value for status in search.statuses)
        search.close()
        self._timelines.send(search)
        self.compiles.withdraw(search, {other.request.sweep for other in self.searches.values()} - {""})
        self._devices.withdraw(search)
        short = [crew for crew in self.roster.devices.values() if crew.memory_short and suits(crew, search)]
        unused = [crew for crew in short if not any(suits(crew, other) for other in self.searches.values())]
        leaving = [worker for crew in unused for worker in crew.workers]
        for worker in leaving:
            self.roster.stop(worker)
        for worker in self.roster.workers.values():
            if name in worker.searches and not worker.stopping:
                worker.searches.remove(name)
                self._effects.append(Send(worker.name, m.Release(name)))
        if last_message is not None:
            self._held.append((Send(search.client, last_message), {worker.name for worker in leaving}))
