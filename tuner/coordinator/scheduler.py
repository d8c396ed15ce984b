"""The scheduler is the coordinator's logic: messages and the time go in, and effects come out.

It does no I/O, so tests can drive it through any order of events.
"""

import weakref
from collections import defaultdict
from typing import NamedTuple

from tunepool.coordinator import log
from tunepool.coordinator.artifacts import KnownKernels
from tunepool.coordinator.audit import kind_of_search
from tunepool.coordinator.blame import WorkerFailure
from tunepool.coordinator.compiles import CompileDispatcher
from tunepool.coordinator.config import DaemonConfig
from tunepool.coordinator.devices import DeviceDispatcher, can_serve
from tunepool.coordinator.effects import Disconnect, Effect, Log, Send
from tunepool.coordinator.missing_nodes import NodeWaits
from tunepool.coordinator.packages import PackageChecks
from tunepool.coordinator.race import Batch, are_valid_samples
from tunepool.coordinator.search import ActiveSearch
from tunepool.coordinator.timeline import Timelines
from tunepool.coordinator.workers import CompileWork, LoadWork, Node, RunWork, Worker, WorkerRegistry
from tunepool.protocol import limits
from tunepool.protocol import messages as m
from tunepool.protocol.codec import ProtocolError
from tunepool.protocol.types import Outcome, Status, TimingMode
from tunepool.store.records import StoredResults

IDLE_SECONDS = 10.0  # how long workers are kept when no search has use for them
_OUTAGES_BEFORE_TAKING_TURNS = 2
_MOST_COMPILES_KEPT = 2048  # for an audit's later launches; beyond that they come from Triton's cache again

SearchMessage = m.AddJobs | m.FinishSearch | m.RegionContents  # what a client sends about a search that is open


class _DelayedEnding(NamedTuple):
    """A _DelayedEnding is a search's last message, which waits until some workers have given their memory back."""

    send: Send
    workers: set[str]


class Scheduler:
    """A Scheduler runs the admitted searches on the pool's workers.

    Pass it searches with `open` and messages with `handle`, and then call `step` for the effects. A private pool's
    scheduler has no `config`.
    """

    def __init__(self, config: DaemonConfig | None = None) -> None:
        self._config = config
        self._effects: list[Effect] = []
        self.registry = WorkerRegistry(self._effects, config.heartbeat_timeout if config else None)
        self.compiles = CompileDispatcher(self.registry, self._effects)
        self.searches: dict[str, ActiveSearch] = {}  # by id
        self.served_at: dict[ActiveSearch, float] = {}  # when a worker last held its work, or else when it began
        self._began_at: dict[ActiveSearch, float] = {}
        self._expected_sweeps: set[str] = set()
        self._audits_ended_at: dict[str, float] = {}  # by the sweep, whose artifacts are kept for its next launches
        self._devices = DeviceDispatcher(self.registry, self._effects)
        self.node_waits = NodeWaits(self.registry, self._devices, self._effects)
        self._timelines = Timelines(self._effects)
        self._packages = PackageChecks(self._effects)
        # There is one for each client and sweep, which lasts as long as any of the sweep's searches.
        self._known_kernels: weakref.WeakValueDictionary[tuple[str, str], KnownKernels] = weakref.WeakValueDictionary()
        self._delayed_endings: list[_DelayedEnding] = []

    @property
    def next_deadline(self) -> float | None:
        """Return the next deadline of any worker. One that has passed is left out, since it waits for a heartbeat."""
        deadlines = (worker.deadline for worker in self.registry.workers.values())
        return min((each for each in deadlines if each is not None and each > self.registry.now), default=None)

    @property
    def is_idle(self) -> bool:
        """Return whether every search has ended, and its client has been told."""
        return not self.searches and not self._delayed_endings

    def is_worker(self, peer: str) -> bool:
        return peer in self.registry.workers

    def is_worker_or_node(self, peer: str) -> bool:
        return peer in self.registry.workers or peer in self.registry.nodes

    def open(self, client: str, request: m.OpenSearch, stored: StoredResults) -> None:
        """Begin a search for the peer `client`, given what is stored about its problem."""
        sweep = (request.environment.client, request.sweep or request.search)
        known_kernels = self._known_kernels.setdefault(sweep, KnownKernels())
        requirements = self._packages.requirements_of(request.environment, list(self.registry.nodes.values()))
        search = kind_of_search(request.timing)(
            client, request, stored, self._effects, self.compiles.request, known_kernels, requirements
        )
        self.searches[request.search] = search
        self._began_at[search] = self.served_at[search] = self.registry.now
        self._devices.add_search(search)
        self._add_requested_devices()
        for group in self.registry.groups:
            if group.out_of_service:
                group.failed_starts = 0  # the cause may have passed
        # A search that wants its winner's binary from a GPU is about to ask for compiles.
        gpus = [group for group in self.registry.devices.values() if group.device and group.device.target]
        if request.wants_artifacts and any(can_serve(group, search) for group in gpus):
            self.compiles.start_workers_ahead(search)

    def end(self, ending: m.SearchCancelled | m.StartOver) -> None:
        """End an open search early, with this last message. Its jobs in flight do not become suspects."""
        self._close(self.searches[ending.search], ending)

    def expect_sweeps(self, sweeps: set[str]) -> None:
        """Say which sweeps have cases that are yet to be opened, so that their artifacts are kept."""
        has_lost_one = not self._expected_sweeps <= sweeps
        self._expected_sweeps = sweeps
        if has_lost_one:
            self.compiles.drop_unwanted(self._open_sweeps())

    def device_seconds(self, search: ActiveSearch, now: float) -> float:
        return self._devices.device_seconds(search, now)

    def handle(self, peer: str, message: m.Message, now: float) -> None:
        """Take one message from a worker, node or client. If it raises a ProtocolError, nothing has changed."""
        self.registry.now = now
        if peer in self.registry.workers:
            self._from_worker(self.registry.workers[peer], message)
        elif peer in self.registry.nodes:
            self._from_node(self.registry.nodes[peer], message)
        elif isinstance(message, m.NodeJoined):
            self._validate_node(message)
            self.registry.add_node(peer, message)
            self._packages.on_node_joined(self.registry.nodes[peer])
            self._add_requested_devices()
        elif isinstance(message, SearchMessage):
            self._from_client(message)
        else:  # a client's goodbye, or a late message from a worker or node that has been removed
            self.on_peer_lost(peer, "it has said goodbye")
            self._effects.append(Disconnect(peer))

    def on_peer_lost(self, peer: str, reason: str) -> None:
        """Give up on a worker, node or client from which nothing more will be heard."""
        worker = self.registry.workers.get(peer)
        node = self.registry.nodes.get(peer)
        if worker is not None and not worker.is_stopping:
            self.registry.stop_broken(worker, m.Fatal(Outcome(Status.ERROR, f"the worker is lost: {reason}")))
        elif node is not None and self._config is not None:
            self.registry.counters.nodes_lost += 1
            self._remove_node(node, reason)
        for search in list(self.searches.values()):
            if search.peer == peer:
                self._close(search, last_message=None)

    def step(self, now: float, read_up_to: float | None) -> list[Effect]:
        """Act on all that has been handled, and return what is to be done.

        All that arrived before `read_up_to` has been handled. If it is None, more is still unread, and no deadline is
        judged.
        """
        self.registry.now = now
        if read_up_to is not None:
            self._enforce_deadlines(read_up_to)
        self._remove_drained_nodes()

        # Bring the searches up to date.
        self._devices.fail_exhausted_retries()
        for search in self.searches.values():
            search.wait_for_known_kernels()
        self.compiles.deliver()
        self._start_exclusive_runs()
        self.node_waits.report_unfit_nodes(self.searches.values())
        self._close_ended_searches()

        # Give out work.
        self._pause_suspect_clients()
        self.compiles.dispatch()
        self._devices.dispatch()
        self._devices.report_worker_counts()
        self._note_held_work()

        self._stop_unneeded_workers()
        self._forget_idle_audits()
        self._send_delayed_endings()
        return self._take_effects()

    def shut_down(self) -> list[Effect]:
        """Cancel every search. This is an orderly end, so the jobs in flight do not become suspects."""
        for search in list(self.searches.values()):
            self._close(search, last_message=None)
        return self._take_effects()

    def _take_effects(self) -> list[Effect]:
        effects = self._effects.copy()
        self._effects.clear()
        return effects

    # Messages

    def _from_client(self, message: SearchMessage) -> None:
        search = self.searches.get(message.search)
        if search is None:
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
            self.registry.on_heartbeat(node)
        elif isinstance(message, m.PackageVersions):
            self._packages.on_versions(node, message.versions)
        elif isinstance(message, m.NodeLeaving):
            self.registry.drain_node(node)
        elif isinstance(message, m.WorkerExited):
            worker = self.registry.workers.get(message.worker)
            if worker is not None and worker.group.node is node:
                self._on_worker_failure(worker, self.registry.on_exit(worker, message))
        else:
            raise ProtocolError(f"{type(message).__name__} is no message of a node that has joined")

    def _from_worker(self, worker: Worker, message: m.Message) -> None:
        if worker.is_stopping:
            return
        validate_reply(worker, message)
        if isinstance(message, m.Progress):
            self.registry.on_progress(worker, message.phase)
        elif isinstance(message, m.Fatal):
            self.registry.stop_broken(worker, message)
        elif isinstance(message, m.RestartRequested):
            worker.restart_requested = True
        elif isinstance(message, m.Lowered):
            assert isinstance(worker.work, CompileWork)
            self.compiles.on_lowered(worker.work, message.pressure)
        else:
            self._on_reply(worker, message)
        self.registry.stop_if_finished(worker)

    def _on_reply(self, worker: Worker, reply: m.Message) -> None:
        self._timelines.record(worker, reply, self.registry.now)
        work = self.registry.on_reply(worker)
        # A standby cannot report the end of a shortage of memory, since stopping standbys is what has made room.
        if isinstance(reply, m.Ready) and (reply.memory_short or worker is worker.group.workers[0]):
            worker.group.memory_short = reply.memory_short
        if isinstance(work, CompileWork) and isinstance(reply, m.Postponed):
            self.compiles.on_postponed(work)
        elif isinstance(work, CompileWork):
            assert isinstance(reply, m.Built | m.Failed)
            self.compiles.on_reply(worker, work, reply if isinstance(reply, m.Built) else reply.outcome)
        elif work is not None:
            self._devices.on_reply(worker, work, reply)

    def _on_worker_failure(self, worker: Worker, failure: WorkerFailure) -> None:
        self._timelines.record(worker, failure, self.registry.now)
        if isinstance(worker.work, CompileWork):
            self.compiles.on_worker_failure(worker, worker.work, failure)
        elif worker.work is not None:
            self._devices.on_worker_failure(worker, worker.work, failure)

    # Nodes and workers

    def _validate_node(self, joined: m.NodeJoined) -> None:
        """Raise a ProtocolError if the node cannot join this pool."""
        if self._config is not None:
            self._config.require_same_versions(joined.versions, "node")
        if joined.cores < 0 or joined.cores + len(joined.devices) > limits.WORKERS_PER_NODE:
            raise ProtocolError(f"a node has from 0 to {limits.WORKERS_PER_NODE:,} cores and devices")
        workers = sum(group.capacity for node in self.registry.nodes.values() for group in node.groups)
        workers += joined.cores + 2 * len(joined.devices)  # each device has a standby
        if self._config is not None and workers > self._config.workers:
            raise ProtocolError(f"it has descriptors for {self._config.workers:,} workers: raise its `ulimit -Hn`")
        new_names = {f"{joined.name}/{device.id}" for device in joined.devices} - self.registry.devices.keys()
        if len(new_names) < len(joined.devices):
            raise ProtocolError("a node's name, and the ids of its devices, must be its own")

    def _add_requested_devices(self) -> None:
        """Give a private pool's node the devices that its searches name. Each rank of a job may see other GPUs."""
        if self._config is None:
            for node in self.registry.nodes.values():
                for search in self.searches.values():
                    self.registry.add_devices(node, search.request.devices)

    def _enforce_deadlines(self, read_up_to: float) -> None:
        self.registry.stop_overdue(read_up_to)
        for node in self.registry.silent_nodes(read_up_to):
            self.on_peer_lost(node.peer, f"it has been silent for {self.registry.now - node.heard_at:.0f} s")

    def _remove_drained_nodes(self) -> None:
        drained = [node for node in self.registry.nodes.values() if node.leaving and not node.workers]
        for node in drained:
            self._remove_node(node, "it has left")

    def _remove_node(self, node: Node, reason: str) -> None:
        clients = node.clients
        if len(clients) > 1:  # any of them may have been the cause
            for search in self.searches.values():
                if search.client in clients:
                    search.outages += 1
        self._packages.on_node_removed(node)
        for worker, failure in self.registry.remove_node(node, reason):
            self._on_worker_failure(worker, failure)

    def _stop_unneeded_workers(self) -> None:
        """Stop the workers that no open search has had use for in the last IDLE_SECONDS."""
        now = self.registry.now
        for group in self.registry.groups:
            if any(group.device is None or can_serve(group, search) for search in self.searches.values()):
                group.needed_at = now
                continue
            self.registry.drop_spare(group)
            if now - group.needed_at >= IDLE_SECONDS:
                for worker in group.workers:
                    self.registry.stop(worker)

    # Configs that may take down a node or the whole pool

    def _note_held_work(self) -> None:
        """Tell each search which of its batches and compiles the workers hold, so that it can write them down.

        The same pass tells it for how long those compiles have run, and updates `served_at`.
        """
        batches: defaultdict[ActiveSearch, list[Batch]] = defaultdict(list)
        compile_ids: defaultdict[ActiveSearch, list[str]] = defaultdict(list)
        loading = set()
        total = 0
        for worker in self.registry.workers.values():
            work = worker.work
            if isinstance(work, RunWork):
                batches[work.search].append(work.batch)
                total += 1
                if worker.next_work is not None:
                    batches[work.search].append(worker.next_work.batch)
                    total += 1
            elif isinstance(work, LoadWork):
                loading.add(work.search)
            elif isinstance(work, CompileWork) and work.wanted_by:
                total += 1
                for search in work.wanted_by:
                    compile_ids[search].append(work.order.compile.id)
                    search.on_still_compiling(work.order.compile.id, self.registry.now - worker.began_at)
        for search in self.searches.values():
            if batches[search] or compile_ids[search] or search in loading:
                self.served_at[search] = self.registry.now
            alone = len(batches[search]) + len(compile_ids[search]) == total
            search.log_in_flight(batches[search], compile_ids[search], alone)

    def _start_exclusive_runs(self) -> None:
        """Start each batch that must run exclusively, once no other search of the same client has work."""
        waiting = [search for search in self.searches.values() if search.wants_exclusive_run]
        for search in waiting:
            if all(other.client != search.client for other in self._busy_searches()):
                search.run_exclusively()
                self.compiles.deliver()

    def _pause_suspect_clients(self) -> None:
        """Make clients whose work has gone down together take turns, so that the one at fault next goes down alone."""
        suspects = [each.client for each in self._busy_searches() if each.outages >= _OUTAGES_BEFORE_TAKING_TURNS]
        self.registry.paused_clients = {client for client in suspects if client != suspects[0]}

    def _busy_searches(self) -> list[ActiveSearch]:
        """Return the searches that have work, and the nodes to do it."""
        return [each for each in self.searches.values() if each.has_work and each not in self.node_waits.since]

    # The end of a search

    def _close_ended_searches(self) -> None:
        """Close the searches that have a result, and those that cannot go on."""
        stuck = self._devices.stuck_searches() | self.compiles.stuck_searches()
        for search_id, search in list(self.searches.items()):
            if search.result is not None:
                self._close(search, search.result)
                continue
            reason = stuck.get(search) or self.node_waits.wait_or_give_up(search)
            if reason:
                self._close(search, m.SearchFailed(search_id, reason, self._devices.failed_in_users_code(search)))

    def _close(self, search: ActiveSearch, last_message: m.Ending | None) -> None:
        """End a search, and free all that it holds. A search whose client has left has no last message."""
        search_id = search.request.search
        del self.searches[search_id]
        self.node_waits.remove_search(search)
        self._count_ending(search, last_message)
        search.close()
        self._timelines.flush(search)
        del self.served_at[search]
        if search.request.timing is TimingMode.AUDIT and self._config is None:  # a daemon must account for its memory
            self._audits_ended_at[search.request.sweep] = self.registry.now
        if self.compiles.known > _MOST_COMPILES_KEPT:
            self._audits_ended_at.clear()
        self.compiles.remove_search(search, self._open_sweeps())
        self._devices.remove_search(search)
        stopped = self._free_scarce_memory(search)
        for worker in self.registry.workers.values():
            if search_id in worker.searches and not worker.is_stopping:
                worker.searches.remove(search_id)
                self._effects.append(Send(worker.name, m.Release(search_id)))
        if last_message is not None:
            self._delayed_endings.append(_DelayedEnding(Send(search.peer, last_message), stopped))

    def _open_sweeps(self) -> set[str]:
        sweeps = self._expected_sweeps | {search.request.sweep for search in self.searches.values()}
        return sweeps.union(self._audits_ended_at) - {""}

    def _forget_idle_audits(self) -> None:
        ended = self._audits_ended_at
        idle = [sweep for sweep, ended_at in ended.items() if self.registry.now - ended_at >= IDLE_SECONDS]
        for sweep in idle:
            del ended[sweep]
        if idle:
            self.compiles.drop_unwanted(self._open_sweeps())

    def _count_ending(self, search: ActiveSearch, last_message: m.Ending | None) -> None:
        """Add a search that has ended to the totals and to the log."""
        counters = self.registry.counters
        if isinstance(last_message, m.SearchDone):
            counters.searches["done"] += 1
        elif isinstance(last_message, m.SearchFailed):
            counters.searches["failed"] += 1
        else:
            counters.searches["cancelled"] += 1
        statuses = search.statuses
        counters.trials.update(status.value for status in statuses)
        line = log.search_ended(
            search.request.search,
            search.request.problem,
            search.client,
            last_message,
            seconds=self.registry.now - self._began_at.pop(search),
            trials=len(statuses),
            device_seconds=self.device_seconds(search, self.registry.now),
        )
        self._effects.append(Log(line))

    def _free_scarce_memory(self, closed: ActiveSearch) -> set[str]:
        """Stop the workers on devices that are short of memory and that only this search used. Return their names."""
        stopped = set()
        for group in self.registry.devices.values():
            if not group.memory_short or not can_serve(group, closed):
                continue
            if any(can_serve(group, other) for other in self.searches.values()):
                continue
            for worker in group.workers:
                self.registry.stop(worker)
                stopped.add(worker.name)
        return stopped

    def _send_delayed_endings(self) -> None:
        for ending in list(self._delayed_endings):
            if ending.workers.isdisjoint(self.registry.workers):
                self._delayed_endings.remove(ending)
                self._effects.append(ending.send)


def validate_reply(worker: Worker, message: m.Message) -> None:
    """Raise a ProtocolError unless a worker's message fits the order that it holds. All later code relies on that."""
    if not _is_expected(worker, message):
        raise ProtocolError(f"this {type(message).__name__} does not fit what the worker was asked")


def _is_expected(worker: Worker, message: m.Message) -> bool:
    work = worker.work
    if isinstance(message, m.RestartRequested):
        return worker.became_ready
    if work is None:
        return isinstance(message, m.Ready) and not worker.became_ready
    if isinstance(message, m.Progress):
        return True
    if isinstance(message, m.Failed | m.Fatal):
        return _is_valid_failure(message, jobs=work.batch.jobs if isinstance(work, RunWork) else ())
    if isinstance(work, CompileWork):
        return isinstance(message, m.Built | m.Lowered) or (isinstance(message, m.Postponed) and not work.was_postponed)
    if isinstance(work, LoadWork):
        if isinstance(message, m.ContentsWanted):
            return message.search == work.search.request.search and not work.has_contents
        return isinstance(message, m.Ready)
    if isinstance(message, m.CompileWanted):
        return message.job in work.batch.jobs
    return isinstance(message, m.Timed) and _covers_batch(message, work)


def _is_valid_failure(message: m.Failed | m.Fatal, jobs: tuple[int, ...]) -> bool:
    """Return whether the message is a failure and names one of the jobs. Only a Fatal may leave a batch's job out."""
    if message.outcome.status is Status.OK or message.outcome.samples:
        return False
    if message.job is None:
        return isinstance(message, m.Fatal) or not jobs
    return message.job in jobs


def _covers_batch(timed: m.Timed, work: RunWork) -> bool:
    """Return whether there are checks for every job of the batch, and samples exactly if they were asked for."""
    if not len(timed.samples) == len(timed.output_checks) == len(work.batch.jobs):
        return False
    if not work.batch.sampling.samples:
        return not any(timed.samples)
    return all(are_valid_samples(samples, work.search.request.timing) for samples in timed.samples)
