"""How many trials a second one coordinator handles, and its memory meanwhile. Needs no GPU.

Nodes, workers and clients speak the real protocol over CURVE, and do no work.
"""

import argparse
import multiprocessing
import random
import time
import uuid
from contextlib import closing

import psutil
import zmq

from daemons import daemon
from tunepool.protocol import messages as m
from tunepool.protocol.transport import Connection
from tunepool.protocol.types import (
    Blob,
    Builder,
    Checking,
    Compile,
    Device,
    Environment,
    Job,
    OutputCheck,
    PoolKind,
    Problem,
    TimingMode,
)
from tunepool.runtime.host.addresses import endpoint_for
from tunepool.runtime.host.env import own_versions

NODES, WORKERS, CLIENT_PROCESSES = 4, 64, 4
MODEL = "paper GPU"
# What a real worker reports in the course of a screening, and of a compile.
PHASES = {m.Run: [m.Phase.RUNNING, m.Phase.SETUP] * 2, m.Build: [m.Phase.RUNNING]}


def answer(order: m.Message, worker: str) -> m.Message | None:
    if isinstance(order, m.Run):
        samples = tuple((float(task.entry.data),) * order.sampling.samples for task in order.tasks)
        return m.Timed(
            samples, ({"out": OutputCheck(worker, informative=True)},) * len(samples)
        )  # each names its own groups
    if isinstance(order, m.Build):
        return m.Built(Blob(random.randbytes(20_000)))
    return m.ForgetBlobs() if isinstance(order, m.Release) else m.Ready()


def node(devices: int, cores: int) -> None:
    endpoint, name = endpoint_for(None), uuid.uuid4().hex
    own, poller, connections, workers = Connection(endpoint, name), zmq.Poller(), {}, {}

    def listen_to(connection: Connection, greeting: m.Message) -> Connection:
        connections[connection.sources[0]] = connection
        poller.register(connection.sources[0], zmq.POLLIN)
        connection.send(greeting)
        return connection

    listen_to(own, m.NodeJoined(tuple(Device(str(n), MODEL) for n in range(devices)), cores, own_versions(), name))
    beat_at = 0.0
    while True:
        if time.monotonic() > beat_at:
            own.send(m.Heartbeat())
            beat_at = time.monotonic() + m.HEARTBEAT_SECONDS
        for socket, _ in poller.poll(100):
            if socket not in connections or (order := connections[socket].receive(0)) is None:
                continue
            if isinstance(order, m.StartWorker):
                workers[order.worker] = listen_to(Connection(endpoint, order.worker), m.Ready())
            elif isinstance(order, m.StopWorker):
                with closing(workers.pop(order.worker)) as worker:
                    poller.unregister(worker.sources[0])
                    del connections[worker.sources[0]]
                own.send(m.WorkerExited(order.worker, -9, ""))
            elif connections[socket] is not own:
                for message in (*map(m.Progress, PHASES.get(type(order), ())), answer(order, str(id(socket)))):
                    connections[socket].send(message)


def search(task: tuple[int, int, bool]) -> int:
    """A stored one. Return the number of its configs."""
    seed, configs, compiles = task
    name, chance = uuid.uuid4().hex, random.Random(seed)
    problem, environment = Problem(name, "kernel", str(seed), MODEL), Environment("client", {}, {}, (), "/")
    options = (
        30,
        120,
        True,
        Checking("check", by_reference=False),
        TimingMode.RACE,
        own_versions(),
        PoolKind.DAEMON,
        Blob(b""),
    )
    timed = set()
    with closing(Connection(endpoint_for(None), name)) as connection:
        connection.send(m.OpenSearch(name, problem, True, 0, None, (), (), environment, Blob(b""), (), *options))
        for number in range(configs):
            trial, entry = uuid.uuid4().hex, Blob(f"{chance.uniform(100, 1000):<1000}".encode())
            tasks = (Compile(trial, Builder.TRITON, Blob(bytes(5000)), entry),) if compiles else ()
            connection.send(m.AddJobs(name, (Job(trial, f"BLOCK: {number}, num_warps: 4", name, entry, tasks),)))
        connection.send(m.FinishSearch(name))
        while not isinstance(message := connection.receive(), m.SearchDone):
            if isinstance(message, m.TrialDone) and message.outcome.samples:
                timed.add(message.job)
    assert len(timed) == configs and message.winner is not None
    return configs


def measure(trials: int, configs: int, compiles: bool) -> None:
    each = WORKERS // NODES
    offer = (each // 2, each // 2) if compiles else (each, 0)
    with daemon() as process, multiprocessing.Pool(CLIENT_PROCESSES) as clients:
        nodes = [multiprocessing.Process(target=node, args=offer, daemon=True) for _ in range(NODES)]
        for one in nodes:
            one.start()
        coordinator, memory, done = psutil.Process(process.pid), [], 0
        began, cpu_before = time.perf_counter(), sum(coordinator.cpu_times()[:2])
        for count in clients.imap_unordered(search, [(n, configs, compiles) for n in range(trials // configs)]):
            done += count
            if done * 10 // trials > len(memory):
                memory.append(coordinator.memory_info().rss >> 20)
        seconds, cpu = time.perf_counter() - began, sum(coordinator.cpu_times()[:2]) - cpu_before
        for one in nodes:
            one.kill()
    print(
        f"{NODES * offer[0]} device workers and {NODES * offer[1]} compile workers: {done:,} trials in {seconds:.1f} s"
    )
    print(f"  {done / seconds:,.0f} a second, with {cpu / done * 1e6:.0f} us of the coordinator's CPU time each")
    print("  its resident MiB after each tenth:", *memory, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100_000)
    parser.add_argument("--configs", type=int, default=1000, help="of each search")
    parser.add_argument("--compiles", action="store_true", help="half of the workers compile, once for each trial")
    arguments = parser.parse_args()
    print(f"{len(psutil.Process().cpu_affinity())} cores")
    measure(arguments.trials, arguments.configs, arguments.compiles)


if __name__ == "__main__":
    main()
