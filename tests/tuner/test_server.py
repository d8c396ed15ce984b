"""A daemon's server on a real socket, stepped by hand, against peers that may send anything."""

import dataclasses
import itertools
import struct
import tracemalloc
from contextlib import ExitStack, closing, contextmanager

import msgpack
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import structs

from simulation import PROBLEM, job_of
from strategies import any_message, seeded, values_of
from support import PATIENCE
from tunepool.coordinator.config import DaemonConfig
from tunepool.coordinator.listener import Listener
from tunepool.coordinator.server import Server
from tunepool.protocol import codec, limits
from tunepool.protocol import messages as m
from tunepool.protocol.endpoints import Endpoint
from tunepool.protocol.transport import Connection, Refused, send_parts
from tunepool.protocol.types import (
    Blob,
    Device,
    Environment,
    MemoryKind,
    Outcome,
    PoolKind,
    Region,
    SamplingPlan,
    Status,
    TimingMode,
    Versions,
)
from tunepool.runtime.host.env import own_versions
from tunepool.store.journal import line_of
from tunepool.store.records import Record, SaveRecord, StoredResults
from tunepool.store.sync import lines_of, merged, results_in
from tunepool.store.writer import AsyncWriter

NODE = m.NodeJoined((Device("gpu", "model"),), 1, own_versions(), "host")
OPEN = m.OpenSearch(
    search="search",
    problem=PROBLEM,
    stored=False,
    since=0,
    resumes=None,
    published=(),
    devices=(),
    environment=Environment("client", {}, {}, (), "/"),
    program=Blob(b""),
    regions=(),
    timeout=30,
    compile_timeout=30,
    wants_artifacts=True,
    checking=None,
    timing=TimingMode.RACE,
    versions=own_versions(),
    pool=PoolKind.DAEMON,
    known=Blob(b""),
)
JOBS = m.AddJobs("search", (job_of("good", 1), job_of("good", 2)))
FINISH = m.FinishSearch("search")
peer_names = (f"peer-{number}" for number in itertools.count())


class SteppedServer:
    """A SteppedServer is a daemon's server in the test's own thread. It runs only when something is sent to it."""

    def __init__(self, folder, stack, **config):
        self._endpoint = Endpoint(f"ipc://{folder}/socket", private=True)
        self._stack = stack
        listener = stack.enter_context(closing(Listener(heartbeat_timeout=PATIENCE)))
        listener.bind(self._endpoint.address)
        self._server = Server(listener, AsyncWriter(folder / "home", None), DaemonConfig(PATIENCE, **config))
        self._unread = 0
        receive = listener.receive

        def receive_and_count():
            arrival = receive()
            if arrival is not None:
                self._unread -= 1
            return arrival

        listener.receive = receive_and_count

    def connect(self, *messages, name=None):
        """Connect a new peer, have it send these messages, and return its connection."""
        connection = self._stack.enter_context(closing(Connection(self._endpoint, name or next(peer_names))))
        self.send(connection, *messages)
        return connection

    def send(self, connection, *messages):
        """Send messages, and run the server until it has dealt with each. A list stands for raw frames."""
        for message in messages:
            pieces = [message] if isinstance(message, list) else connection._link.write(message)
            for frames in pieces:
                send_parts(connection._socket, frames)
                self._unread += 1
            while self._unread:
                self._server.run_once(0.01)
            self._server.run_once(0)

    def serve(self, lifetime):
        self._server.serve(lifetime)

    def check_peers(self):
        self._server.check_peers()

    def start_worker(self, node):
        """Connect the worker that the node is told to start next, and return its connection once it is ready."""
        return self.connect(m.Ready(), name=expect(node, m.StartWorker).worker)

    def status(self):
        """Return the status that a new client is sent, which also shows that the server still serves."""
        return expect(self.connect(m.AskStatus()), m.StatusReport).status


def expect(connection, kind):
    """Return the next message of this kind, and skip others on the way."""
    while True:
        message = connection.receive(PATIENCE)
        if isinstance(message, kind):
            return message
        assert not isinstance(message, m.SearchFailed), message


@contextmanager
def stepped_server(tmp_path_factory, **config):
    with ExitStack() as stack:
        yield SteppedServer(tmp_path_factory.mktemp("s"), stack, **config)


@pytest.fixture
def server(tmp_path_factory):
    with stepped_server(tmp_path_factory, queued_bytes=10 << 20) as server:
        yield server


def assert_refused(server, connection, pattern):
    with pytest.raises(Refused, match=pattern):
        expect(connection, m.SearchDone)
    assert server.status().totals.refusals == 1


def test_a_signal_that_comes_while_the_daemon_looks_for_one_still_lets_it_drain(server, caplog):
    class SignalledAfterTheFirstLook:
        urgent = False
        answers = itertools.chain([False], itertools.repeat(True))

        @property
        def over(self):
            return next(self.answers)

    caplog.set_level("INFO", "tunepool")
    server.serve(SignalledAfterTheFirstLook())
    assert "draining" in caplog.text


def open_with(**changes):
    return structs.replace(OPEN, **changes)


@pytest.mark.parametrize(
    ("messages", "pattern"),
    [
        ([[b"GET / HTTP/1.1"]], "not a tunepool message"),
        ([[msgpack.packb([99, "AskStatus", {}])]], f"protocol 99, and this side speaks {m.VERSION}"),
        ([[b"\x91" * 5000 + b"\x00"]], "nested deeper than the limit of 16"),
        ([[bytes(limits.MESSAGE_BYTES + 1)]], "67,108,865 bytes is over the limit of 64.0 MiB"),
        ([open_with(program=Blob(bytes(11 << 20)))], r"over its limit of 10.0 MiB \(--max-queued-mib\)"),
        ([open_with(versions=Versions("2.7", "x"))], "this client has Python 2.7, and the coordinator has Python 3"),
        ([structs.replace(NODE, versions=Versions(own_versions().python, "1.0"))], "Triton 1.0, and .* Triton 3"),
        ([structs.replace(NODE, cores=10**9)], "from 0 to 4,096 cores"),
        ([open_with(timeout=float("nan"))], "must be positive"),
        ([open_with(known=Blob(b"[" * 5000 + b"\n"))], "damaged"),
        ([OPEN, OPEN], "a search of that id is open"),
        ([OPEN, JOBS, FINISH, JOBS], "after FinishSearch"),
    ],
)
def test_a_refusal_names_its_cause_and_the_daemon_goes_on(server, messages, pattern):
    assert_refused(server, server.connect(*messages), pattern)
    status = server.status()
    assert status.searches == ()
    assert status.queue.bytes == 0


def test_too_many_configs_are_refused(server, monkeypatch):
    monkeypatch.setattr(limits, "CONFIGS_PER_SEARCH", 3)
    assert_refused(server, server.connect(OPEN, JOBS, JOBS), "at most 100,000 configs")


def test_a_search_takes_jobs_only_from_its_client(server):
    server.connect(OPEN)
    assert_refused(server, server.connect(JOBS), "another client's")
    assert [search.configs for search in server.status().searches] == [0]


def test_inputs_over_the_limit_are_refused_before_they_are_sent(server):
    node = server.connect(NODE)
    job = dataclasses.replace(JOBS.jobs[0], compiles=())
    client = server.connect(open_with(regions=(Region(MemoryKind.HOST, 0, 1 << 40),)), m.AddJobs("search", (job,)))
    server.send(server.start_worker(node), m.ContentsWanted("search"))
    assert_refused(server, client, "1,024.0 GiB of inputs")


def filled(item, header=b"\xdd", size=8 << 20):
    """Return the msgpack of a list, or with another header a dict, that repeats an item to about that size."""
    count = size // len(item)
    return header + struct.pack(">I", count) + item * count


def in_a_search(published):
    """Return the frame of a valid OpenSearch, with this msgpack in place of one of its lists."""
    frame, _ = codec.encode(open_with(published=("here",)))
    return frame.replace(b"\x91\xa4here", published)


WIDE_FRAMES = {
    "lists": lambda: filled(b"\x90"),
    "dicts": lambda: filled(b"\x80"),
    "numbers": lambda: filled(b"\xd0\x80"),
    "pairs": lambda: filled(b"\xa1k\x90", header=b"\xdf"),
    "many short lists": lambda: filled(filled(b"\x90", size=1000)),
    "strings in a valid message": lambda: in_a_search(filled(b"\xa2ab")),
    "text that widens": lambda: in_a_search(msgpack.packb(["\U0001f600" + "a" * (32 << 20)])),
    "lengths without items": lambda: b"\xdd\x00\x70\x00\x00" * 1000 + bytes(8 << 20),
}
WIDE_LINES = {
    "empty lines": lambda: b"\n" * (6 << 20),
    "a line of lists": lambda: b"[" + b"[]," * (2 << 20) + b"[]]\n",
    "a line of dicts and spaces": lambda: b"[" + b'{"":0},'.ljust(48) * (1 << 17) + b"0]\n",
}


@pytest.mark.parametrize("shape", [*WIDE_FRAMES, "frames", *WIDE_LINES])
def test_a_message_takes_little_more_memory_than_its_size(server, shape):
    connection = server.connect()
    if shape in WIDE_FRAMES:
        message = [WIDE_FRAMES[shape]()]
        size = len(message[0])
    elif shape == "frames":
        message = [b""] * 100_000
        size = 2 * len(message)
    else:
        lines = WIDE_LINES[shape]()
        size = len(lines)
        message = open_with(known=Blob(lines))
    tracemalloc.start()
    try:
        server.send(connection, message)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * size + (2 << 20)
    assert_refused(server, connection, "values|not a tunepool message|a line is over")


def test_a_worker_may_answer_a_large_batch_with_more_values(tmp_path):
    def accepts(listener, answer):
        connection.send(answer)
        listener.wait(PATIENCE)
        return listener.receive().content == answer

    endpoint = Endpoint(f"ipc://{tmp_path}/socket", private=True)
    answer = m.Timed(((1.0,) * 90,) * 6000, ({},) * 6000)
    with closing(Listener(PATIENCE)) as listener, closing(Connection(endpoint, "worker")) as connection:
        listener.bind(endpoint.address)
        assert not accepts(listener, answer)
        listener.send("worker", m.Run("search", (m.Task(0, Blob(b""), {}),) * 6000, SamplingPlan(90, 1, 1)))
        assert accepts(listener, answer)


def reserve(search, mib, **changes):
    return m.ReserveRoom(search, PROBLEM, "client", "", size=1000, inputs=mib << 20, **changes)


def test_a_search_waits_for_room_and_is_told_its_place(server):
    first, second, third = (server.connect(reserve(name, 6)) for name in ("first", "second", "third"))
    expect(first, m.RoomReserved)
    server.check_peers()
    assert [expect(client, m.Queued).ahead for client in (second, third)] == [1, 2]
    assert [(search.state, search.ahead) for search in server.status().searches] == [("waiting", n) for n in range(3)]
    server.send(first, m.Goodbye())
    expect(second, m.RoomReserved)
    server.check_peers()
    assert [expect(client, m.Queued).ahead for client in (second, third)] == [0, 1]


def test_a_search_whose_inputs_find_no_room_starts_over_without_suspects(server):
    node = server.connect(NODE)
    server.connect(reserve("other", 6))
    request = open_with(regions=(Region(MemoryKind.GPU, 0, 6 << 20),))
    client = server.connect(reserve("search", 0), request, JOBS)
    device, _compiler = (server.start_worker(node) for _ in range(2))
    server.send(device, m.ContentsWanted("search"))
    server.send(node, m.Heartbeat())
    received = list(itertools.takewhile(lambda message: not isinstance(message, m.StartOver), iter(client.receive, 0)))
    lines = b"".join(message.lines.data for message in received if isinstance(message, m.StoreUpdates))
    assert lines
    assert merged(PROBLEM, StoredResults(), lines)[0].crash_count(JOBS.jobs[0].id) == 0
    assert not any(isinstance(message, m.ContentsWanted) for message in received)
    status = server.status()
    assert ([search.id for search in status.searches], status.totals.refusals) == (["other"], 0)


def test_a_client_that_connects_again_does_not_wait_for_its_own_broken_connection(server):
    server.connect(reserve("search", 6), OPEN, JOBS)
    again = server.connect(reserve("again", 6, replaces="search"))
    expect(again, m.RoomReserved)
    assert [search.id for search in server.status().searches] == ["again"]


@pytest.mark.parametrize("search", ["running", "same key", "being sent", "no room"])
def test_a_search_can_be_cancelled_at_every_stage(server, search):
    clients = {name: server.connect(reserve(name, 1), open_with(search=name)) for name in ("running", "same key")}
    clients |= {name: server.connect(reserve(name, 6)) for name in ("being sent", "no room")}
    for was_open in (True, False):
        assert expect(server.connect(m.CancelSearch(search)), m.CancelAnswer).was_open is was_open
    assert expect(clients.pop(search), m.SearchCancelled).by == "a process on this host"
    assert [each.id for each in server.status().searches] == list(clients)


def test_a_compile_gets_the_longest_timeout_or_the_default_whichever_is_longer(tmp_path_factory):
    with stepped_server(tmp_path_factory, max_timeout=2) as server:
        server.connect(open_with(timeout=10**9, compile_timeout=10**9))
        request = server._server._scheduler.searches["search"].request
    assert (request.timeout, request.compile_timeout) == (2, 120)


def test_a_peers_text_cannot_forge_a_line_of_the_log(server, caplog):
    caplog.set_level("INFO", "tunepool")
    problem = structs.replace(PROBLEM, name="kernel\nrefused admin\x1b[2J")
    server.connect(open_with(problem=problem), m.Goodbye())
    (line,) = (message for message in caplog.messages if "device seconds" in message)
    assert line.isprintable()


def test_a_stored_timing_without_samples_is_timed_again(server):
    records = [Record(job.id, "", "", Outcome(Status.OK)) for job in JOBS.jobs]
    known = Blob(b"".join(line_of(SaveRecord(PROBLEM, record)) for record in records))
    server.connect(open_with(known=known), JOBS, FINISH)
    assert [search.done for search in server.status().searches] == [0]


def test_more_workers_than_descriptors_are_refused(tmp_path_factory):
    with stepped_server(tmp_path_factory, workers=5) as server:
        server.connect(NODE)
        assert_refused(server, server.connect(structs.replace(NODE, name="second")), "descriptors for 5 workers")


def test_only_a_far_smaller_search_of_the_same_problem_does_not_wait(server):
    server.connect(NODE)
    for name, size in {"large": 20, "similar": 10, "small": 2, "its twin": 2}.items():
        jobs = m.AddJobs(name, tuple(job_of("good", n) for n in range(size)))
        server.connect(open_with(search=name), jobs, m.FinishSearch(name))
    waiting = [search.id for search in server.status().searches if search.state == "waiting"]
    assert waiting == ["similar", "its twin"]


def test_the_status_follows_a_search_and_its_workers_from_the_screening_to_the_race(server):
    def states():
        status = server.status()
        return [search.state for search in status.searches], [worker.state for worker in status.workers]

    node = server.connect(NODE)
    server.connect(OPEN, m.AddJobs("search", JOBS.jobs[:1]), FINISH)
    assert states() == (["screening"], ["starting", "starting"])

    device, compiler, _standby = (server.start_worker(node) for _ in range(3))
    assert states() == (["screening"], ["loading", "compiling", "standby"])

    server.send(device, m.Ready())
    server.send(compiler, m.Built(Blob(b"")))
    assert states() == (["screening"], ["running", "idle", "standby"])

    server.send(device, m.Timed(((1.0,),), ({},)))
    assert states() == (["racing"], ["running", "idle", "standby"])


@pytest.mark.parametrize(
    ("options", "crash_count"), [({}, 1), ({"stored": True}, 0), ({"stored": True, "since": 1}, 1)]
)
def test_a_client_is_told_what_is_in_flight_if_no_store_will_tell_the_next_coordinator(server, options, crash_count):
    node = server.connect(NODE)
    client = server.connect(open_with(**options), JOBS)
    server.start_worker(node)  # a device worker
    server.start_worker(node)  # a compile worker
    server.send(client, m.AskStatus())  # the reply marks the end of what the client has been sent so far
    received = itertools.takewhile(lambda message: not isinstance(message, m.StatusReport), iter(client.receive, None))
    lines = b"".join(message.lines.data for message in received if isinstance(message, m.StoreUpdates))
    stored, _ = merged(PROBLEM, StoredResults(), lines)
    assert stored.crash_count(JOBS.jobs[0].id) == crash_count


def results_with(winners, **times):
    records = {(name, ""): Record(name, "", "", Outcome(Status.OK, samples=(us,))) for name, us in times.items()}
    return StoredResults(records, winners)


def test_a_clients_winner_is_dropped_if_the_daemon_has_other_timings():
    clients = results_with({"a and b": "a"}, a=1.0, b=2.0)
    daemons = results_with({"a, b and c": "b"}, a=9.0, b=2.0, c=3.0)
    both, updates = merged(PROBLEM, daemons, lines_of(PROBLEM, clients))
    assert both == daemons
    assert [change.record.trial for change in results_in(updates, 0)] == ["a", "c"]


def test_a_clients_winner_is_kept_if_its_timings_are():
    clients = results_with({"a and b": "a"}, a=1.0, b=2.0)
    both, _ = merged(PROBLEM, results_with({}, c=3.0), lines_of(PROBLEM, clients))
    assert both.winners == clients.winners


def made_plausible(message):
    """Return a message that names the open search and its jobs, so that it gets past the first checks."""
    changes = {"search": "search", "versions": own_versions(), "problem": PROBLEM, "timeout": 1, "compile_timeout": 1}
    if getattr(message, "job", None):
        changes["job"] = message.job % 3
    return structs.replace(message, **{name: value for name, value in changes.items() if hasattr(message, name)})


REPLIES = st.one_of(
    [
        values_of(kind)
        for kind in (m.Timed, m.Failed, m.Fatal, m.CompileWanted, m.Built, m.Ready, m.Lowered, m.Postponed)
    ]
)
TIMINGS = st.lists(st.floats(), max_size=2).map(lambda samples: m.Timed((tuple(samples),), ({},)))
MESSAGES = any_message | any_message.map(made_plausible) | REPLIES.map(made_plausible) | TIMINGS
ROLES = ("client", "node", "device", "compiler", "stranger")
SOUND_START = [
    ("device", m.Ready()),
    ("compiler", m.Built(Blob(b""))),
    ("compiler", m.Built(Blob(b""))),
    ("device", m.Timed(((1.0,),), ({},))),
]


@settings(seeded, max_examples=120, suppress_health_check=list(HealthCheck))
@given(st.integers(0, len(SOUND_START)), st.lists(st.tuples(st.sampled_from(ROLES), MESSAGES)))
def test_no_message_from_any_peer_at_any_stage_stops_the_daemon(tmp_path_factory, stage, arbitrary):
    with stepped_server(tmp_path_factory) as server:
        node = server.connect(NODE)
        peers = {
            "node": node,
            "client": server.connect(OPEN, JOBS, FINISH),
            "device": server.start_worker(node),
            "compiler": server.start_worker(node),
            "stranger": server.connect(),
        }
        for role, message in SOUND_START[:stage] + arbitrary:
            server.send(peers[role], message)
        assert server.status().totals.refusals <= len(arbitrary)
