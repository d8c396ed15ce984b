"""Nodes and workers that exist only as messages, for driving the scheduler through any order of events.

A config is a *behaviour*, such as "good" or "segfault", and the time that it takes. A search's id is also the name of
its client's connection.
"""

import itertools
import random
from collections import defaultdict, deque
from dataclasses import dataclass, field

import pytest

from tunepool.coordinator.config import DaemonConfig
from tunepool.coordinator.effects import Persist, Send
from tunepool.coordinator.race import SCREENING
from tunepool.coordinator.scheduler import IDLE_SECONDS, Scheduler
from tunepool.protocol import messages as m
from tunepool.protocol.types import (
    Blob,
    Builder,
    Checking,
    Compile,
    Device,
    Environment,
    Job,
    Outcome,
    OutputCheck,
    Problem,
    Status,
    TimingMode,
)
from tunepool.runtime.host.env import own_versions
from tunepool.store.records import SaveRecord, StoredResults
from tunepool.store.store import Store

PROBLEM = Problem("problem", "kernel", "()", "model")
KERNELS = 3  # the configs of one behaviour share this many kernels
MAJORITY = Checking("majority", by_reference=False)
HEARTBEAT_TIMEOUT = 5
_SECONDS_PER_ORDER = {m.StartWorker: 0.5, m.Load: 0.25, m.Run: 0.25, m.Build: 0.5}  # in a SimulatedDaemon
# These are the common behaviours, each with the status that it must end with.
EXPECTED_STATUS = {
    "good": "ok",
    "lazy": "ok",  # it finds out only on the device which kernel it needs
    "segfault": "crashed",
    "fault": "crashed",
    "late fault": "crashed",  # it faults only after the screening
    "spin": "timeout",
    "needs alignment": "ok",  # it faults against guard pages unless it keeps the allocator's alignment
    "raise": "error",
    "bad source": "compile_error",
    "bad compiler": "compile_crash",
    "slow compiler": "compile_timeout",
}
# For these behaviours x is a large storage, of which only the ends are moved at first, with zeros between them.
FAULTS_ON_ZEROS = ("faults on zeros", "faults on zeros, with no room", "overruns x when whole too")


class PoolDown(Exception):
    """The coordinator is gone, or the whole host."""


def compile_of(behaviour, number):
    return Compile(f"{behaviour} {number}", Builder.TRITON, Blob(b""), Blob(behaviour.encode()))


def job_of(behaviour, time_us):
    name = f"{behaviour}:{time_us}"
    return Job(name, name, "launch", Blob(name.encode()), (compile_of(behaviour, time_us % KERNELS),))


def jobs_of(configs):
    return [job_of(behaviour, time_us) for behaviour, time_us in configs]


def stored_after(changes, folder):
    """Apply changes to the real store in a folder, and return what it then holds."""
    store = Store(folder, pytest.fail)
    store.apply(changes)
    return store.load(PROBLEM.id)


def fatal_edge(behaviour, plan):
    """Return the edge at which a launch against guard pages ends the worker, if any.

    There are two edges, x and y. A behaviour such as "overruns x y" names those at which it goes out of bounds.
    """
    edges = [plan.control] if plan.control else [edge for edge in "xy" if edge not in plan.skipped]
    for edge in edges:
        if behaviour == "unmovable" or (behaviour == "needs alignment" and plan.alignment < 128):
            return edge
        if plan.control:
            continue
        if behaviour in FAULTS_ON_ZEROS and edge == "x" and edge not in plan.whole:
            return edge
        if behaviour.startswith("overruns") and edge in behaviour.split():
            return edge
    return None


def untested_edges(behaviour, plan):
    """Return the edges that a worker which survives the launch reports as untested, with the reasons."""
    if behaviour in FAULTS_ON_ZEROS and plan.control and "x" not in plan.whole:
        return {"x": "it has zeros"}
    if behaviour == "faults on zeros, with no room" and plan.whole:
        return {"x": "out of memory"}
    if behaviour == "raises at y":
        return {"y": "it raised"}
    return {}


@dataclass
class Process:
    """A Process is a simulated worker."""

    device: Device | None
    node: str
    loaded: set = field(default_factory=set)  # searches
    clients: set = field(default_factory=set)
    hung: bool = False
    runs: int = 0


class SimulatedPool:
    """A SimulatedPool plays the node, workers and clients of a private pool around a real Scheduler.

    Work takes no time. `broken` names the devices whose workers cannot start, and may include "compilers".
    """

    def __init__(self, seed, devices=1, cores=2, *, broken=(), memory_short=False, needs_contents=False, target=None):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.scheduler = Scheduler()
        self.devices = [Device(f"gpu{n}", "model", target) for n in range(devices)]
        self.broken = broken
        self.memory_short = memory_short
        self.needs_contents = needs_contents
        self.processes = {}  # the living workers, by name
        self.unreaped = {}  # the device of each worker whose exit the scheduler has not heard of
        self.links = defaultdict(deque)  # each keeps its order, but they overtake each other

        # The rest records what has happened.
        self.inboxes = defaultdict(list)  # by client
        self.starts = []  # the device of each worker, or None for a compile worker
        self.builds = []  # compile ids
        self.runs = []  # Run orders
        self.changes = []
        self.searches_of_changes = []
        self.synced = 0  # how many of the changes would outlast a loss of power
        self.send("node", m.NodeJoined(tuple(self.devices), cores, own_versions(), "node"))

    # What a test does

    def send(self, peer, message):
        """Queue a message from a peer to the scheduler."""
        self.links["from", peer].append(message)

    def search(
        self,
        client,
        jobs,
        stored=None,
        *,
        timeout=30,
        checking=MAJORITY,
        timing=TimingMode.RACE,
        owner=None,
        sweep="",
        steered=False,
        finish=True,
        packages=None,
        skips_spills=False,
    ):
        """Open a search, and queue its jobs. Searches of one `owner` come from the same program."""
        stored = stored or StoredResults()
        request = m.OpenSearch(
            search=client,
            problem=PROBLEM,
            stored=True,
            since=0,
            resumes=None,
            published=tuple(stored.winners.values()),
            devices=tuple(self.devices),
            environment=Environment(owner or client, {}, {}, (), "/", packages=packages or {}),
            program=Blob(b""),
            regions=(),
            timeout=timeout,
            compile_timeout=120,
            wants_artifacts=True,
            checking=checking,
            timing=timing,
            versions=own_versions(),
            steered=steered,
            sweep=sweep,
            wants_timeline=bool(sweep),
            audit_launches=16 if timing is TimingMode.AUDIT else 0,
            skips_spills=skips_spills,
        )
        self.scheduler.open(client, request, stored)
        for job in jobs:
            self.send(client, m.AddJobs(client, (job,)))
        if finish:
            self.send(client, m.FinishSearch(client))

    def run(self, after_message=lambda: None):
        """Deliver messages in a random order, until all is done and the idle pool has stopped its workers."""
        for _ in range(100_000):
            self.perform(self.scheduler.step(self.now, self.now))
            busy = [link for link, queue in self.links.items() if queue]
            if busy:
                self.deliver(self.rng.choice(busy))
                after_message()
            elif self.processes:
                self.now = self.scheduler.next_deadline or self.now + IDLE_SECONDS + 1
            else:
                return
        raise AssertionError("the scheduler never came to rest")

    def killing_workers(self, kills, signals=(-9, -15, -2)):
        """Return a callback for `run` that now and then kills a random worker, at most `kills` times."""

        def maybe_kill():
            nonlocal kills
            if kills and self.processes and self.rng.random() < 0.02:
                kills -= 1
                self.end(self.rng.choice(sorted(self.processes)), self.rng.choice(signals))

        return maybe_kill

    def leaving_after(self, messages, client):
        """Return a callback for `run` that has a client say goodbye once so many messages have been delivered."""
        delivered = itertools.count()

        def maybe_leave():
            if next(delivered) == messages:
                self.send(client, m.Goodbye())

        return maybe_leave

    # What a test reads

    def received(self, client, kind):
        """Return the messages of one kind that a client has received."""
        return [message for message in self.inboxes[client] if isinstance(message, kind)]

    def outcomes_by_job(self, client):
        """Return the latest outcome of each job that has one."""
        return {done.job: done.outcome for done in self.received(client, m.TrialDone)}

    def outcomes(self, client):
        """Return the latest outcomes in the order of the jobs."""
        by_job = self.outcomes_by_job(client)
        return [by_job[job] for job in range(len(by_job))]

    def statuses(self, client):
        return [outcome.status for outcome in self.outcomes(client)]

    def ending(self, client):
        """Return the one message with which the client's search has ended."""
        (last,) = self.received(client, m.SearchDone | m.SearchFailed)
        return last

    def launched_jobs(self):
        """Return the indices of the jobs that any worker was told to run."""
        return {task.job for order in self.runs for task in order.tasks}

    def stored_faults(self):
        """Return every record that was ever saved against a config."""
        records = [change.record for change in self.changes if isinstance(change, SaveRecord)]
        return [record for record in records if record.outcome.status.is_config_fault]

    # The network

    def perform(self, effects):
        for effect in effects:
            if isinstance(effect, Send):
                self.check_invariants(effect.peer, effect.message)
                self.links["to", effect.peer].append(effect.message)
            elif isinstance(effect, Persist):
                self.changes.append(effect.change)
                self.searches_of_changes.append(effect.search)
                if effect.synced:
                    self.synced = len(self.changes)

    def check_invariants(self, peer, message):
        """Check a message from the scheduler against what must hold in every test."""
        if isinstance(message, m.StartWorker):
            self.unreaped[message.worker] = message.device
        elif isinstance(message, m.Run):
            oldest = next(name for name, device in self.unreaped.items() if device == self.unreaped[peer])
            assert oldest == peer, "a standby ran before the worker it replaces was reaped"
        elif isinstance(message, m.SearchDone) and self.memory_short:
            assert not any(self.unreaped.values()), "the call returned while workers held scarce memory"

    def deliver(self, link):
        direction, peer = link
        message = self.links[link].popleft()
        if direction == "from":
            self.to_scheduler(peer, message)
        else:
            self.to_peer(peer, message)

    def to_scheduler(self, peer, message):
        if isinstance(message, m.WorkerExited):
            del self.unreaped[message.worker]
        self.scheduler.handle(peer, message, self.now)

    def to_peer(self, peer, message):
        if isinstance(message, m.StartWorker):
            self.start(peer, message.worker, message.device)
        elif isinstance(message, m.StopWorker):
            self.end(message.worker, -9)
        elif peer in self.processes:
            if self.processes[peer].hung:
                assert isinstance(message, m.Release | m.Run)  # a Run may have been sent ahead
            else:
                self.obey(peer, self.processes[peer], message)
        elif isinstance(message, m.ContentsWanted):
            self.send(peer, m.RegionContents(peer, ()))
        else:
            self.inboxes[peer].append(message)

    # The node and its workers

    def start(self, node, worker, device):
        self.starts.append(device)
        self.processes[worker] = Process(device, node)
        place = device.id if device else "compilers"
        if place in self.broken:
            self.end(worker, 70, "no luck")
        else:
            self.send(worker, m.Ready(memory_short=self.memory_short and device is not None))

    def end(self, worker, returncode, output="", edge=""):
        """End a worker, if it is alive, and have its node report that."""
        process = self.processes.pop(worker, None)
        if process is not None:
            self.send(process.node, m.WorkerExited(worker, returncode, output, process.runs, edge))

    def obey(self, name, process, order):
        """Carry out an order as the worker `name`."""
        if isinstance(order, m.Release):
            process.loaded.discard(order.search)
        elif isinstance(order, m.Load):
            self.load(name, process, order)
        else:
            self.send(name, m.Progress(m.Phase.RUNNING))
            if isinstance(order, m.Build):
                self.build(name, process, order)
            else:
                self.launch(name, process, order)

    def load(self, name, process, order):
        process.clients.add(order.environment.client)
        assert len(process.clients) == 1, "one worker ran two clients' code"
        if self.needs_contents and order.contents is None:
            self.send(name, m.ContentsWanted(order.search))
        else:
            process.loaded.add(order.search)
            self.send(name, m.Ready(self.memory_short))

    def build(self, name, process, order):
        self.builds.append(order.compile.id)
        behaviour = order.compile.request.data.decode()
        if behaviour == "host killer in compiling":
            raise PoolDown
        if behaviour == "bad source":
            self.send(name, m.Failed(Outcome(Status.COMPILE_ERROR, "typo")))
        elif behaviour == "bad compiler":
            self.end(name, -6)
        elif behaviour == "slow compiler":
            process.hung = True
        else:
            self.send(name, m.Built(Blob(b"binary")))

    def launch(self, name, process, order):
        assert order.search in process.loaded
        self.runs.append(order)
        process.runs += 1
        samples = []
        output_checks = []
        launched = []
        for task in order.tasks:
            behaviour, time_us = task.entry.data.decode().split(":")
            kernels = (compile_of(behaviour, int(time_us) % KERNELS).id,)
            assert kernels[0] in task.artifacts
            if behaviour == "lazy":
                second = compile_of("good", f"for {time_us}")
                if second.id not in task.artifacts:
                    self.send(name, m.CompileWanted(task.job, second, kernels))
                    return
                kernels += (second.id,)
            if self.misbehave(name, process, order, task.job, behaviour):
                return
            launched.append(kernels)
            samples.append((float(time_us),) * order.sampling.samples)
            output_checks.append({"out": self.output_check(name, behaviour, order.sampling)})
        plan = order.sampling.guard_pages
        untested = untested_edges(behaviour, plan) if plan else {}
        self.send(name, m.Timed(tuple(samples), tuple(output_checks), tuple(launched), untested))

    def misbehave(self, name, process, order, job, behaviour):
        """Fail as the behaviour does in this order, and return whether it did."""
        in_the_race = order.sampling.samples > SCREENING.samples
        among_others = len(order.tasks) > 1
        plan = order.sampling.guard_pages
        edge = fatal_edge(behaviour, plan) if plan else None
        faults = {"fault": True, "late fault": in_the_race, "fault among others": among_others}
        if behaviour == "host killer" or (behaviour == "host killer in the race" and in_the_race):
            raise PoolDown
        if behaviour == "raise":
            self.send(name, m.Failed(Outcome(Status.ERROR, "raised"), job))
        elif behaviour == "segfault" or (behaviour == "segfault among others" and among_others):
            self.end(name, -11)
        elif edge:
            self.end(name, -11, edge=edge)
        elif behaviour == "spin":
            process.hung = True
        elif faults.get(behaviour):
            process.hung = True
            self.send(name, m.Fatal(Outcome(Status.CRASHED, "illegal access"), job))
        else:
            return False
        return True

    def output_check(self, worker, behaviour, sampling):
        """Return what a worker finds in a job's output. Each worker has names of its own for the groups."""
        answer = behaviour if behaviour.startswith("wrong") else "right"
        is_caught_varying = behaviour == "flaky" and sampling.checks + sampling.repeats >= 10
        return OutputCheck(f"{answer} to {worker}", informative=True, deterministic=not is_caught_varying)


class SimulatedDaemon(SimulatedPool):
    """A SimulatedDaemon is a pool in which work takes time, and nodes come, go, freeze and die. It begins with none."""

    def __init__(self, seed):
        super().__init__(seed, devices=0)
        self.links.clear()
        self.scheduler = Scheduler(DaemonConfig(heartbeat_timeout=HEARTBEAT_TIMEOUT))
        self.nodes = {}  # how many devices and cores each has
        self.packages = {}  # the versions on each node
        self.node_of = {}  # by worker
        self.silent_until = {}  # by node or worker
        self.ended_at = {}  # by client
        self._node_numbers = itertools.count()

    def join(self, devices=1, cores=1, model="model", packages=None):
        """Have a new node join, and return its name."""
        name = f"node{next(self._node_numbers)}"
        self.nodes[name] = (devices, cores)
        self.packages[name] = packages or {}
        offered = tuple(Device(f"gpu{n} of {name}", model) for n in range(devices))
        self.send(name, m.NodeJoined(offered, cores, own_versions(), name))
        return name

    def freeze(self, node, seconds):
        """Hold up all messages to and from a node and its workers."""
        self.silent_until[node] = self.now + seconds

    def kill(self, node):
        """End a node and its workers without a word."""
        self._forget(node)
        self.silent_until[node] = float("inf")

    def run(self, after_heartbeat=lambda: None, seconds=3000):
        """Deliver messages and advance the clock, until no search is open or so many seconds have passed."""
        end = self.now + seconds
        while self.now < end:
            self.perform(self.scheduler.step(self.now, self.now))
            busy = [link for link, queue in self.links.items() if queue and self._is_awake(link[1])]
            if busy:
                self.deliver(self.rng.choice(busy))
            elif self.scheduler.is_idle:
                return
            else:
                self._beat()
                after_heartbeat()

    def to_scheduler(self, peer, message):
        if isinstance(message, m.WorkerExited):
            self.unreaped.setdefault(message.worker, None)  # its node may have been dismissed
        super().to_scheduler(peer, message)

    def to_peer(self, peer, message):
        worker = getattr(message, "worker", peer)
        done_at = self.now + _SECONDS_PER_ORDER.get(type(message), 0)
        self.silent_until[worker] = max(self.silent_until.get(worker, 0), done_at)
        if isinstance(message, m.StartWorker):
            self.node_of[worker] = peer
        if isinstance(message, m.Build | m.Load):
            installed = self.packages[self.node_of[peer]]
            assert message.environment.packages.items() <= installed.items(), "a node without the packages took part"
        if isinstance(message, m.SearchDone | m.SearchFailed):
            self.ended_at[peer] = self.now
        if isinstance(message, m.Dismissed) and peer in self.nodes:
            devices, cores = self.nodes[peer]
            self._forget(peer)
            if message.reason != "it has left":
                self.join(devices, cores, packages=self.packages[peer])
        elif isinstance(message, m.AskPackages):
            self.send(peer, m.PackageVersions({name: self.packages[peer].get(name) for name in message.packages}))
        elif peer in self.nodes or not peer.startswith("node"):
            super().to_peer(peer, message)

    def _beat(self):
        """Advance the clock to the next heartbeat."""
        self.links = defaultdict(deque, {link: queue for link, queue in self.links.items() if queue})
        self.now += m.HEARTBEAT_SECONDS
        for node in filter(self._is_awake, self.nodes):
            self.send(node, m.Heartbeat())

    def _forget(self, node):
        del self.nodes[node]
        self.processes = {name: process for name, process in self.processes.items() if process.node != node}

    def _is_awake(self, peer):
        return all(self.silent_until.get(each, 0) <= self.now for each in (peer, self.node_of.get(peer)))
