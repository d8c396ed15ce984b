"""Measure how many trials a second one coordinator handles, and its memory meanwhile. Needs no GPU.

The nodes, workers and clients speak the real protocol over CURVE, and do no work.
"""

import functools
import multiprocessing
import random
import time
import uuid
from contextlib import closing

import psutil
import zmq

from harness import argument_parser, count_cores, daemon, print_table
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

NODES = 4
WORKERS_PER_NODE = 16
CLIENTS = 4
MODEL = "simulated GPU"
# A real worker reports these phases in the course of a screening, and of a compile.
PHASES = {m.Run: [m.Phase.RUNNING, m.Phase.SETUP] * 2, m.Build: [m.Phase.RUNNING]}


def reply_to(request: m.Message, worker: str) -> m.Message:
    """Return a worker's reply. A job's entry holds the time that is reported for it."""
    if isinstance(request, m.Run):
        samples = tuple((float(task.entry.data),) * request.sampling.samples for task in request.tasks)
        # All outputs agree, but each worker has its own name for their group, as a real one does.
        output_checks = {"out": OutputCheck(worker, informative=True)}
        return m.Timed(samples, (output_checks,) * len(samples))
    if isinstance(request, m.Build):
        return m.Built(Blob(random.randbytes(20_000)))
    if isinstance(request, m.Release):
        return m.ForgetBlobs()
    return m.Ready()


class SimulatedNode:
    """A SimulatedNode is a node together with its workers, in one process. Each worker replies at once."""

    def __init__(self, devices: int, cores: int) -> None:
        self._endpoint = endpoint_for(None)
        self._poller = zmq.Poller()
        self._connections: dict[zmq.Socket, Connection] = {}
        self._workers: dict[str, Connection] = {}
        name = uuid.uuid4().hex
        offered = tuple(Device(str(number), MODEL) for number in range(devices))
        self._own = self._connect(name, m.NodeJoined(offered, cores, own_versions(), name))

    def run(self) -> None:
        next_heartbeat = 0.0
        while True:
            if time.monotonic() > next_heartbeat:
                self._own.send(m.Heartbeat())
                next_heartbeat = time.monotonic() + m.HEARTBEAT_SECONDS
            for socket, _ in self._poller.poll(100):
                if socket in self._connections:  # an earlier message of this poll may have stopped its worker
                    self._receive(self._connections[socket])

    def _receive(self, connection: Connection) -> None:
        request = connection.receive(0)
        if isinstance(request, m.StartWorker):
            self._workers[request.worker] = self._connect(request.worker, m.Ready())
        elif isinstance(request, m.StopWorker):
            self._disconnect(self._workers.pop(request.worker))
            self._own.send(m.WorkerExited(request.worker, -9, ""))
        elif request is not None and connection is not self._own:
            for phase in PHASES.get(type(request), ()):
                connection.send(m.Progress(phase))
            connection.send(reply_to(request, worker=str(id(connection))))

    def _connect(self, name: str, greeting: m.Message) -> Connection:
        connection = Connection(self._endpoint, name)
        self._connections[connection.sources[0]] = connection
        self._poller.register(connection.sources[0], zmq.POLLIN)
        connection.send(greeting)
        return connection

    def _disconnect(self, connection: Connection) -> None:
        self._poller.unregister(connection.sources[0])
        del self._connections[connection.sources[0]]
        connection.close()


def run_node(devices: int, cores: int) -> None:
    SimulatedNode(devices, cores).run()


def open_search_message(name: str, key: str) -> m.OpenSearch:
    return m.OpenSearch(
        search=name,
        problem=Problem(name, "kernel", key, MODEL),
        stored=True,
        since=0,
        resumes=None,
        published=(),
        devices=(),
        environment=Environment("client", settings={}, variables={}, path=(), folder="/"),
        program=Blob(b""),
        regions=(),
        timeout=30,
        compile_timeout=120,
        wants_artifacts=True,
        checking=Checking("check", by_reference=False),
        timing=TimingMode.RACE,
        versions=own_versions(),
        pool=PoolKind.DAEMON,
        known=Blob(b""),
    )


def run_search(seed: int, configs: int, compiles: bool) -> None:
    """Take one stored search to its end, as a client."""
    name = uuid.uuid4().hex
    rng = random.Random(seed)
    timed = set()
    with closing(Connection(endpoint_for(None), name)) as connection:
        connection.send(open_search_message(name, key=str(seed)))
        for number in range(configs):
            trial = uuid.uuid4().hex
            entry = Blob(f"{rng.uniform(100, 1000):<1000}".encode())  # its time, padded to 1,000 bytes
            tasks = (Compile(trial, Builder.TRITON, Blob(bytes(5000)), entry),) if compiles else ()
            job = Job(trial, f"BLOCK: {number}, num_warps: 4", launch=name, entry=entry, compiles=tasks)
            connection.send(m.AddJobs(name, (job,)))
        connection.send(m.FinishSearch(name))
        message = connection.receive()
        while not isinstance(message, m.SearchDone):
            if isinstance(message, m.TrialDone) and message.outcome.samples:
                timed.add(message.job)
            message = connection.receive()
    assert len(timed) == configs and message.winner is not None


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def measure(trials: int, configs: int, compiles: bool) -> None:
    cores = WORKERS_PER_NODE // 2 if compiles else 0
    devices = WORKERS_PER_NODE - cores
    search = functools.partial(run_search, configs=configs, compiles=compiles)
    with daemon() as process, multiprocessing.Pool(CLIENTS) as clients:
        nodes = [multiprocessing.Process(target=run_node, args=(devices, cores), daemon=True) for _ in range(NODES)]
        for node in nodes:
            node.start()
        coordinator = psutil.Process(process.pid)
        resident_mib = []
        done = 0
        began = time.perf_counter()
        cpu_before = cpu_seconds(coordinator)
        for _ in clients.imap_unordered(search, range(trials // configs)):
            done += configs
            if done * 10 // trials > len(resident_mib):
                resident_mib.append(coordinator.memory_info().rss >> 20)
        seconds = time.perf_counter() - began
        cpu = cpu_seconds(coordinator) - cpu_before
        for node in nodes:
            node.kill()
    print(f"{count_cores()} cores, {NODES * devices} device workers and {NODES * cores} compile workers")
    row = [f"{done:,}", f"{seconds:.1f} s", f"{done / seconds:,.0f}", f"{cpu / done * 1e6:.0f} us"]
    print_table(
        ["Trials", "Time", "A second", "Coordinator's CPU time for each", "Its resident MiB after each tenth"],
        [[*row, ", ".join(map(str, resident_mib))]],
    )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--trials", type=int, default=100_000)
    parser.add_argument("--configs", type=int, default=1000, help="how many each search has")
    parser.add_argument("--compiles", action="store_true", help="half of the workers compile, once for each trial")
    options = parser.parse_args()
    if options.tiny:
        options.trials = 200
        options.configs = 20
    if not 0 < options.configs <= options.trials:
        parser.error("--configs must be between 1 and --trials")
    measure(options.trials, options.configs, options.compiles)


if __name__ == "__main__":
    main()
