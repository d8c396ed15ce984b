"""A daemon's loop on a real socket, turned by hand, against peers that say anything."""

import dataclasses
import itertools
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
from tunepool.protocol import limits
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
    *("search", PROBLEM, False, 0, None, (), (), Environment("client", {}, {}, (), "/"), Blob(b""), ()),
    *(30, 30, True, None, TimingMode.RACE, own_versions(), PoolKind.DAEMON, Blob(b"")),
)
JOBS = m.AddJobs("search", (job_of("good", 1), job_of("good", 2)))
names = (f"peer-{number}" for number in itertools.count())


class Rig:
    def __init__(self, folder, stack, **terms):
        self._endpoint, self._stack = Endpoint(f"ipc://{folder}/socket", private=True), stack
        self.listener = stack.enter_context(closing(Listener(heartbeat_timeout=PATIENCE)))
        self.listener.bind(self._endpoint.address)
        self.server = Server(self.listener, AsyncWriter(folder / "home", None), DaemonConfig(PATIENCE, **terms))
        self._unread = 0
        receive = self.listener.receive

        def receive_and_count():
            self._unread -= (arrival := receive()) is not None
            return arrival

        self.listener.receive = receive_and_count

    def connect(self, name=None):
        return self._stack.enter_context(closing(Connection(self._endpoint, name or next(names))))

    def say(self, connection, *messages):
        """And let the server deal with them. A list stands for frames, which are sent as they are."""
        for message in messages:
            for parts in [message] if isinstance(message, list) else connection._link.write(message):
                send_parts(connection._socket, parts)
                self._unread += 1
            while self._unread:
                self.server.turn(0.01)
            self.server.turn(0)
        return connection

    def hire(self, node):
        """The workers that the node is told to start next, once they are ready."""
        start = expect(node, m.StartWorker)
        return self.say(self.connect(start.worker), m.Ready())


def expect(connection, kind):
    while not isinstance(message := connection.receive(PATIENCE), kind):
        assert message is None or not isinstance(message, m.SearchFailed), message
    return message


@contextmanager
def rigged(tmp_path_factory, **terms):
    with ExitStack() as stack:
        yield Rig(tmp_path_factory.mktemp("s"), stack, **terms)


@pytest.fixture
def rig(tmp_path_factory):
    with rigged(tmp_path_factory, queued_bytes=10 << 20) as rig:
        yield rig


def assert_refused(rig, messages, words, connection=None):
    with pytest.raises(Refused, match=words):
        expect(rig.say(connection or rig.connect(), *messages), m.SearchDone)
    assert expect(rig.say(rig.connect(), m.AskStatus()), m.StatusReport).status.totals.refusals == 1


def opened(**changes):
    return structs.replace(OPEN, **changes)


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([[b"GET / HTTP/1.1"]], "not a tunepool message"),
        ([[msgpack.packb([99, "AskStatus", {}])]], f"protocol 99, and this side speaks {m.VERSION}"),
        ([[b"\x91" * 5000 + b"\x00"]], "nested deeper than the limit of 16"),
        ([[bytes(limits.MESSAGE_BYTES + 1)]], "67,108,865 bytes is over the limit of 64.0 MiB"),
        ([opened(program=Blob(bytes(11 << 20)))], r"over its limit of 10.0 MiB \(--max-queued-mib\)"),
        ([opened(versions=Versions("2.7", "x"))], "this client has Python 2.7, and the coordinator has Python 3"),
        (
            [structs.replace(NODE, versions=Versions(own_versions().python, "1.0"))],
            "Triton 1.0, and .* Triton 3",
        ),
        ([structs.replace(NODE, cores=10**9)], "from 0 to 4,096 cores"),
        ([opened(timeout=float("nan"))], "must be positive"),
        ([opened(known=Blob(b"[" * 5000 + b"\n"))], "damaged"),
        ([OPEN, OPEN], "a search of that id is open"),
        ([OPEN, JOBS, m.FinishSearch("search"), JOBS], "after FinishSearch"),
    ],
)
def test_a_refusal_names_its_cause_and_the_daemon_goes_on(rig, messages, words):
    assert_refused(rig, messages, words)
    assert (rig.server.status().searches, rig.server.status().queue.bytes) == ((), 0)


def test_too_many_configs_are_refused(rig, monkeypatch):
    monkeypatch.setattr(limits, "CONFIGS_PER_SEARCH", 3)
    assert_refused(rig, [OPEN, JOBS, JOBS], "at most 100,000 configs")


def test_a_search_takes_orders_only_from_its_client(rig):
    rig.say(rig.connect(), OPEN)
    assert_refused(rig, [JOBS], "another client's")
    assert [search.configs for search in rig.server.status().searches] == [0]


def test_inputs_over_the_limit_are_refused_before_they_are_sent(rig):
    node, job = rig.say(rig.connect(), NODE), dataclasses.replace(JOBS.jobs[0], compiles=())
    client = rig.say(rig.connect(), opened(regions=(Region(MemoryKind.HOST, 0, 1 << 40),)), m.AddJobs("search", (job,)))
    rig.say(rig.hire(node), m.ContentsWanted("search"))
    assert_refused(rig, [], "1,024.0 GiB more", client)


def test_a_stored_timing_without_samples_is_timed_again(rig):
    hollow = [Record(job.id, "", "", Outcome(Status.OK)) for job in JOBS.jobs]
    known = Blob(b"".join(line_of(SaveRecord(PROBLEM, record)) for record in hollow))
    rig.say(rig.connect(), opened(known=known), JOBS, m.FinishSearch("search"))
    assert [search.done for search in rig.server.status().searches] == [0]


def test_more_workers_than_descriptors_are_refused(tmp_path_factory):
    with rigged(tmp_path_factory, workers=5) as rig:
        rig.say(rig.connect(), NODE)
        assert_refused(rig, [structs.replace(NODE, name="second")], "descriptors for 5 workers")


def test_only_a_far_smaller_search_of_the_same_problem_does_not_wait(rig):
    rig.say(rig.connect(), NODE)
    for name, size in {"large": 20, "similar": 10, "small": 2, "its twin": 2}.items():
        jobs = m.AddJobs(name, tuple(job_of("good", n) for n in range(size)))
        rig.say(rig.connect(), opened(search=name), jobs, m.FinishSearch(name))
    assert [search.id for search in rig.server.status().searches if search.state == "waiting"] == [
        "similar",
        "its twin",
    ]


@pytest.mark.parametrize(
    ("options", "told"), [({}, True), ({"stored": True}, False), ({"stored": True, "since": 1}, True)]
)
def test_a_client_is_told_the_suspects_that_no_store_will_tell_the_next_coordinator(rig, options, told):
    node, client = rig.say(rig.connect(), NODE), rig.say(rig.connect(), opened(**options), JOBS)
    rig.hire(node), rig.hire(node)  # a device worker and a compile worker
    rig.say(client, m.AskStatus())
    heard = itertools.takewhile(lambda each: not isinstance(each, m.StatusReport), iter(client.receive, None))
    lines = b"".join(each.lines.data for each in heard if isinstance(each, m.StoreUpdates))
    assert merged(PROBLEM, StoredResults(), lines)[0].crash_count(JOBS.jobs[0].id) == told


def test_a_clients_winner_does_not_outlive_its_timings():
    def store(winner, **times):
        records = {(name, ""): Record(name, "", "", Outcome(Status.OK, samples=(us,))) for name, us in times.items()}
        return StoredResults(records, winner)

    old, new = store({"field": "a"}, a=1.0, b=2.0), store({"wider field": "b"}, a=9.0, b=2.0, c=3.0)
    both, news = merged(PROBLEM, new, lines_of(PROBLEM, old))
    assert (both, [change.record.trial for change in results_in(news, 0)]) == (new, ["a", "c"])
    assert merged(PROBLEM, store({}, c=3.0), lines_of(PROBLEM, old))[0].winners == old.winners


def aimed(message):
    """At the search that is open, and at its jobs, so that it gets past the first checks."""
    changes = {"search": "search", "versions": own_versions(), "problem": PROBLEM, "timeout": 1, "compile_timeout": 1}
    changes |= {"job": message.job % 3} if getattr(message, "job", None) else {}
    return structs.replace(message, **{name: value for name, value in changes.items() if hasattr(message, name)})


ANSWERS = st.one_of([values_of(kind) for kind in (m.Timed, m.Failed, m.Fatal, m.CompileWanted, m.Built, m.Ready)])
SAMPLES = st.lists(st.floats(), max_size=2).map(lambda samples: m.Timed((tuple(samples),), ({},)))
ROLES = "client", "node", "device", "compiler", "stranger"


@settings(seeded, max_examples=120, suppress_health_check=list(HealthCheck))
@given(
    st.integers(0, 4),
    st.lists(st.tuples(st.sampled_from(ROLES), any_message | any_message.map(aimed) | ANSWERS.map(aimed) | SAMPLES)),
)
def test_no_message_from_any_peer_at_any_stage_stops_the_daemon(tmp_path_factory, stage, remarks):
    with rigged(tmp_path_factory) as rig:
        node, client = rig.say(rig.connect(), NODE), rig.say(rig.connect(), OPEN, JOBS, m.FinishSearch("search"))
        peers = dict(zip(ROLES, (client, node, rig.hire(node), rig.hire(node), rig.connect()), strict=True))
        built, timed = ("compiler", m.Built(Blob(b""))), ("device", m.Timed(((1.0,),), ({},)))
        for role, message in [("device", m.Ready()), built, built, timed][:stage] + remarks:
            rig.say(peers[role], message)
        assert expect(rig.say(rig.connect(), m.AskStatus()), m.StatusReport).status.totals.refusals <= len(remarks)
