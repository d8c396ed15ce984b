"""Nodes, workers and a store that exist only as messages, for driving the coordinator's logic in any order."""

import random
from collections import defaultdict, deque
from dataclasses import dataclass, field

import pytest

from tunepool.coordinator.effects import Remember, Send
from tunepool.coordinator.machine import Coordinator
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
from tunepool.store.store import Store

PROBLEM = Problem("problem", "kernel", "()", "model")
KERNELS = 3  # configs of one behaviour share these
MAJORITY = Checking("majority", by_reference=False)
# How a config behaves, and the status that it must end with.
VERDICTS = {
    "good": "ok",
    "lazy": "ok",  # finds out only on the device which kernel it needs
    "segfault": "crashed",
    "fault": "crashed",
    "late fault": "crashed",  # only in the race
    "spin": "timeout",
    "needs alignment": "ok",  # faults against guard pages unless it keeps the allocator's alignment
    "raise": "error",
    "bad source": "compile_error",
    "bad compiler": "compile_crash",
    "slow compiler": "compile_timeout",
}


# For these x is a large storage, of which only the ends are moved at first.
ON_ZEROS = "faults on zeros", "faults on zeros, with no room", "strays at x when whole too"


def fatal_edge(behaviour, plan):
    """Return the edge at which a guarded launch ends the worker, if any. Strays are named as in "strays at x y"."""
    for edge in [plan.control] if plan.control else [edge for edge in "xy" if edge not in plan.skipped]:
        strays = behaviour.startswith("strays at") and edge in behaviour.split() and not plan.control
        if behaviour in ON_ZEROS and edge == "x" and not plan.control and edge not in plan.whole:
            return edge
        if strays or behaviour == "unmovable" or (behaviour == "needs alignment" and plan.alignment < 128):
            return edge
    return None


def untested_edges(behaviour, plan):
    if behaviour in ON_ZEROS and plan.control and "x" not in plan.whole:
        return {"x": "it has zeros"}
    if behaviour == "faults on zeros, with no room" and plan.whole:
        return {"x": "out of memory"}
    return {"y": "it raised"} if behaviour == "raises at y" else {}


def compile_of(behaviour, number):
    return Compile(f"{behaviour} {number}", Builder.TRITON, Blob(b""), Blob(behaviour.encode()))


def job_of(behaviour, time_us):
    name = f"{behaviour}:{time_us}"
    return Job(name, name, "launch", Blob(name.encode()), (compile_of(behaviour, time_us % KERNELS),))


class PoolDown(Exception):
    """The coordinator is gone, or the whole host."""


def remembered(changes, folder):
    home = Store(folder, pytest.fail)
    home.apply(changes)
    return home.load(PROBLEM.id)


@dataclass
class Process:
    device: Device | None
    node: str
    loaded: set = field(default_factory=set)
    clients: set = field(default_factory=set)
    hung: bool = False
    runs: int = 0


class World:
    def __init__(self, seed, devices=1, cores=2, *, broken=(), memory_short=False, needs_contents=False):
        self.chance, self.now = random.Random(seed), 0.0
        self.coordinator = Coordinator()
        self.devices = [Device(f"gpu{n}", "model") for n in range(devices)]
        self.broken, self.memory_short, self.needs_contents = broken, memory_short, needs_contents
        self.processes, self.unreported = {}, {}
        self.links = defaultdict(deque)  # each keeps its order, but they overtake each other
        self.heard = defaultdict(list)
        self.changes, self.runs, self.builds, self.starts = [], [], [], []
        self.searches_of_changes = []
        self.synced = 0  # how many of the changes would outlast a loss of power
        self.say("node", m.NodeJoined(tuple(self.devices), cores, own_versions(), "node"))

    def say(self, peer, message):
        self.links["from", peer].append(message)

    def search(
        self, client, jobs, stored, timeout=30, checking=MAJORITY, published=None, owner=None, finish=True, **fields
    ):
        devices = tuple(device.id for device in self.devices)
        environment = Environment(owner or client, {}, {}, (), "/")
        options = timeout, 120, True, checking, fields.pop("timing", TimingMode.RACE), own_versions()
        fields["wants_timeline"] = "sweep" in fields
        store = True, 0, None, tuple(stored.winners.values()) if published is None else published
        request = m.OpenSearch(client, PROBLEM, *store, devices, environment, Blob(b""), (), *options, **fields)
        self.coordinator.open(client, request, stored)
        for job in jobs:
            self.say(client, m.AddJobs(client, (job,)))
        if finish:
            self.say(client, m.FinishSearch(client))

    def outcomes(self, client):
        done = {each.job: each.outcome for each in self.heard[client] if isinstance(each, m.TrialDone)}
        return [done[job] for job in range(len(done))]

    def ending(self, client):
        (last,) = (each for each in self.heard[client] if isinstance(each, m.SearchDone | m.SearchFailed))
        return last

    def run(self, meddle=lambda: None):
        """Until all is done, and the idle pool has stopped its workers."""
        for _ in range(100_000):
            self.perform(self.coordinator.step(self.now, self.now))
            if busy := [link for link, queue in self.links.items() if queue]:
                direction, peer = link = self.chance.choice(busy)
                message = self.links[link].popleft()
                (self.to_coordinator if direction == "from" else self.to_peer)(peer, message)
                meddle()
            elif self.processes:
                self.now = self.coordinator.next_deadline or self.now + 11
            else:
                return
        raise AssertionError("the coordinator never came to rest")

    def perform(self, effects):
        for effect in effects:
            if isinstance(effect, Send):
                self.check(effect.peer, effect.message)
                self.links["to", effect.peer].append(effect.message)
            elif isinstance(effect, Remember):
                self.changes.append(effect.change)
                self.searches_of_changes.append(effect.search)
                self.synced = len(self.changes) if effect.synced else self.synced

    def check(self, peer, message):
        if isinstance(message, m.StartWorker):
            self.unreported[message.worker] = message.device
        elif isinstance(message, m.Run):
            elder = next(name for name, device in self.unreported.items() if device == self.unreported[peer])
            assert elder == peer, "a standby ran before the worker it replaces was reaped"
        elif isinstance(message, m.SearchDone) and self.memory_short:
            assert not any(self.unreported.values()), "the call returned while workers held scarce memory"

    def to_coordinator(self, peer, message):
        if isinstance(message, m.WorkerExited):
            del self.unreported[message.worker]
        self.coordinator.handle(peer, message, self.now)

    def to_peer(self, peer, message):
        if isinstance(message, m.StartWorker):
            self.starts.append(message.device)
            self.processes[message.worker] = Process(message.device, peer)
            if (message.device.id if message.device else "compilers") in self.broken:
                self.end(message.worker, 70, "no luck")
            else:
                self.say(message.worker, m.Ready(self.memory_short and message.device is not None))
        elif isinstance(message, m.StopWorker):
            self.end(message.worker, -9)
        elif peer in self.processes:
            if self.processes[peer].hung:
                assert isinstance(message, m.Release | m.Run)  # one that was sent ahead
            else:
                self.obey(peer, self.processes[peer], message)
        elif isinstance(message, m.ContentsWanted):
            self.say(peer, m.RegionContents(peer, ()))
        else:
            self.heard[peer].append(message)

    def end(self, worker, returncode, output="", edge=""):
        if process := self.processes.pop(worker, None):
            self.say(process.node, m.WorkerExited(worker, returncode, output, process.runs, edge))

    def obey(self, name, process, order):
        if isinstance(order, m.Release):
            process.loaded.discard(order.search)
        elif isinstance(order, m.Load):
            process.clients.add(order.environment.client)
            assert len(process.clients) == 1, "one worker ran two clients' code"
            if self.needs_contents and order.contents is None:
                self.say(name, m.ContentsWanted(order.search))
            else:
                process.loaded.add(order.search)
                self.say(name, m.Ready(self.memory_short))
        else:
            self.say(name, m.Progress(m.Phase.RUNNING))
            (self.build if isinstance(order, m.Build) else self.launch)(name, process, order)

    def build(self, name, process, order):
        self.builds.append(order.compile.id)
        behaviour = order.compile.request.data.decode()
        if behaviour == "host killer in compiling":
            raise PoolDown
        if behaviour == "bad source":
            self.say(name, m.Failed(Outcome(Status.COMPILE_ERROR, "typo")))
        elif behaviour == "bad compiler":
            self.end(name, -6)
        elif behaviour == "slow compiler":
            process.hung = True
        else:
            self.say(name, m.Built(Blob(b"binary")))

    def launch(self, name, process, order):
        assert order.search in process.loaded
        self.runs.append((process.device.id, order))
        process.runs += 1
        samples, output_checks, launched = [], [], []
        for task in order.tasks:
            behaviour, time_us = task.entry.data.decode().split(":")
            launched.append((compile_of(behaviour, int(time_us) % KERNELS).id,))
            assert launched[-1][0] in task.artifacts
            if behaviour == "lazy":
                if (wanted := compile_of("good", f"for {time_us}")).id not in task.artifacts:
                    return self.say(name, m.CompileWanted(task.job, wanted, launched[-1]))
                launched[-1] += (wanted.id,)
            if behaviour == "host killer" or (behaviour == "host killer in the race" and order.sampling.samples > 3):
                raise PoolDown
            if behaviour == "raise":
                return self.say(name, m.Failed(Outcome(Status.ERROR, "raised"), task.job))
            if behaviour == "segfault" or (behaviour == "clash" and len(order.tasks) > 1):
                return self.end(name, -11)
            if (plan := order.sampling.guard_pages) and (edge := fatal_edge(behaviour, plan)):
                return self.end(name, -11, edge=edge)
            if behaviour == "spin":
                process.hung = True
                return None
            late = behaviour == "late fault" and order.sampling.samples > 3
            if behaviour == "fault" or late or (behaviour == "fault in company" and len(order.tasks) > 1):
                process.hung = True
                return self.say(name, m.Fatal(Outcome(Status.CRASHED, "illegal access"), task.job))
            samples.append((float(time_us),) * order.sampling.samples)
            output_checks.append({"out": self.output_check(name, behaviour, order.sampling)})
        untested = untested_edges(behaviour, plan) if (plan := order.sampling.guard_pages) else {}
        return self.say(name, m.Timed(tuple(samples), tuple(output_checks), tuple(launched), untested))

    def output_check(self, worker, behaviour, sampling):
        """Each worker has names of its own for the groups."""
        answer = behaviour if behaviour.startswith("wrong") else "right"
        return OutputCheck(
            f"{answer} to {worker}", informative=True, deterministic=behaviour != "flaky" or sampling.checks < 10
        )
