"""A loaded search takes samples with the timer that it was given, and keeps its set-up out of a config's deadline."""

import functools
import itertools
import types
from contextlib import nullcontext

import pytest
import torch

from tunepool.protocol.messages import Phase, Task
from tunepool.protocol.types import Blob, MemoryKind, Region, SamplingPlan
from tunepool.runtime import timers
from tunepool.runtime.backends.cpu import CpuBackend
from tunepool.runtime.check import Check
from tunepool.runtime.payload.entries import Call, Program, UserTimer, WorkloadPayload
from tunepool.runtime.payload.tensors import Exporter, unpack
from tunepool.runtime.triton.specialized import BinaryLaunch
from tunepool.worker.device.search import LoadedSearch
from tunepool.worker.device.workspace import Workspace

ONE_SAMPLE = SamplingPlan(samples=1, at_least=1, seconds=0)


def load(backend, loop, **options):
    """Load a search of `abs(config)`, without inputs or checks."""
    payload = WorkloadPayload(Program(abs), views=(), parameters=(), **{"check": None} | options)
    return LoadedSearch(backend, Workspace(backend), Exporter({}).pack(payload, "the payload"), loop)


def measure(search, loop, job, sampling=ONE_SAMPLE):
    search.bind(Task(job, Exporter({}).pack(Call(job), "the config"), {}))
    with loop.device_locked():
        return search.measure([job], sampling)


def test_the_first_sample_of_a_search_is_of_no_config_and_has_no_deadline(loop):
    samples = []

    class RecordingBackend(CpuBackend):
        def timer(self, work):
            return super().timer(lambda: samples.append((work(), loop._phase)))

    search = load(RecordingBackend(), loop)
    measure(search, loop, job=1)
    measure(search, loop, job=2)
    assert samples == [(None, Phase.SETUP), (1, Phase.RUNNING), (2, Phase.RUNNING)]


def test_a_device_that_times_only_one_stream_says_so_once_for_callables(loop):
    class OneStreamBackend(CpuBackend):
        def stream_warnings(self):
            return ("only one stream is timed",)

    search = load(OneStreamBackend(), loop)
    assert measure(search, loop, job=1).warnings == ("only one stream is timed",)
    assert measure(search, loop, job=1).warnings == ()


@pytest.mark.parametrize(("samples", "steps_of_a_batch"), [(0, []), (2, ["capture", "replay", "replay", "replay"])])
def test_a_graph_is_captured_for_each_batch_of_samples_and_its_first_replay_is_no_sample(
    loop, monkeypatch, samples, steps_of_a_batch
):
    steps = []

    class FakeCapturer:
        nothing_to_flush = torch.empty(0)

        def capture(self, work):
            steps.append("capture")
            return types.SimpleNamespace(replay=lambda: steps.append("replay")), work()

    monkeypatch.setattr("tunepool.worker.device.search.GraphCapturer", FakeCapturer)
    monkeypatch.setattr(timers, "EventTimer", lambda work, flush: timers.WallClockTimer(work))
    search = load(CpuBackend(), loop, graph=True)
    for _ in range(2):
        answer = measure(search, loop, job=1, sampling=SamplingPlan(samples=samples, at_least=2, seconds=0))
        assert len(answer.samples[0]) == samples
    assert steps == 2 * steps_of_a_batch


class BurstRecorder(CpuBackend):
    """This backend notes each burst's job and length. A job's launch returns the job, which is also its time in µs."""

    def __init__(self):
        self.bursts = []

    def timer(self, work):
        bursts = self.bursts

        class Timer(timers.LaunchTimer):
            def sample(self, reset):
                return work()

            def burst(self, reset, count):
                bursts.append((work(), count))
                return super().burst(reset, count)

        return Timer()


@pytest.fixture
def race(loop, monkeypatch):
    """Return a function that screens some kernels, and gives the bursts of a later batch of them all."""
    monkeypatch.setattr(BinaryLaunch, "bind", lambda launch, *_: functools.partial(nullcontext, launch.grid[0]))

    def bursts_of(kernels, samples, callables=(), memory=MemoryKind.HOST, is_screened=True):
        backend = BurstRecorder()
        search = load(backend, loop)
        search.workspace.fill((Region(memory, 0, 8),), (Blob(bytes(8)),))
        entries = {job: BinaryLaunch("", {}, {}, (job, 1, 1)) for job in kernels}
        entries |= {job: Call(job) for job in callables}
        for job, entry in entries.items():
            search.bind(Task(job, Exporter({}).pack(entry, "the config"), {}))
            if is_screened:
                search.measure([job], ONE_SAMPLE)
        backend.bursts.clear()
        timed = search.measure(list(entries), SamplingPlan(samples=samples, at_least=3, seconds=60))
        assert timed.samples == tuple((job,) * samples for job in entries)
        return backend.bursts

    return bursts_of


@pytest.mark.parametrize(("samples", "lengths"), [(3, [3]), (10, [5, 5]), (90, [5] * 18), (7, [1] * 7)])
def test_quick_kernels_take_turns_in_bursts(race, samples, lengths):
    bursts = iter(race([10, 20, 30], samples))
    for length in lengths:
        assert sorted(itertools.islice(bursts, 3)) == [(10, length), (20, length), (30, length)]
    assert not list(bursts)


@pytest.mark.parametrize(
    "batch",
    [{"kernels": [10, 50_000]}, {"kernels": [10], "callables": [20]}, {"kernels": [10], "memory": MemoryKind.PINNED}],
    ids=["a slow kernel", "the user's Python", "memory that the host restores"],
)
def test_other_batches_wait_for_every_launch(race, batch):
    assert race(samples=10, **batch) == []


def test_a_new_worker_chooses_bursts_by_a_kernels_time_however_long_it_took_to_load(race, monkeypatch):
    clock = itertools.count()
    slow_host = types.SimpleNamespace(perf_counter=clock.__next__, monotonic=lambda: 0)
    monkeypatch.setattr("tunepool.worker.device.search.time", slow_host)
    assert race([10], samples=10, is_screened=False) == [(10, 5), (10, 5)]
    assert race([50_000], samples=10, is_screened=False) == []


@pytest.mark.parametrize(
    ("options", "jobs", "runs_user_code"),
    [
        ({}, [0], False),
        ({"check": Check()}, [0], False),
        ({}, [0, 1], True),
        ({"check": Check(compare=torch.equal)}, [0], True),
        ({"timer": UserTimer(print, restores=False)}, [0], True),
    ],
)
def test_only_binaries_under_the_usual_checks_and_timers_run_none_of_the_users_code(
    loop, options, jobs, runs_user_code
):
    search = load(CpuBackend(), loop, **options)
    for job, entry in enumerate([BinaryLaunch("", {}, {}, (1, 1, 1)), Call(1)]):
        search.bind(Task(job, Exporter({}).pack(entry, "the config"), {}))
    assert search.runs_user_code(jobs) == runs_user_code


def test_binary_launches_share_each_input_but_no_other_tensor():
    matrix = torch.arange(12.0).view(3, 4)
    views = [matrix, matrix.T, matrix[1:], matrix.view(torch.int32), torch.nn.Parameter(matrix[2])]
    scratch = torch.ones(2)
    exporter = Exporter({"matrix": matrix})
    workspace = Workspace(CpuBackend())
    workspace.fill(exporter.regions(), exporter.contents())
    blob = exporter.pack([*views, scratch], "the config", shares_tensors=True)

    shared = {}
    own = []
    *first, first_scratch = unpack(blob, workspace, own, shared)
    *second, second_scratch = unpack(blob, workspace, [], shared)
    assert list(map(id, first)) == list(map(id, second)) == list(map(id, shared.values()))
    assert all(map(torch.equal, first, views))
    assert [each.stride() for each in first] == [each.stride() for each in views]
    assert first[0].data_ptr() == workspace.copies[0].working.data_ptr()
    assert list(map(id, own)) == [id(first_scratch)]
    assert first_scratch.data_ptr() != second_scratch.data_ptr()

    unshared = unpack(exporter.pack(matrix, "the config"), workspace, shared=shared)
    assert unshared is not first[0]
