"""A loaded search takes samples with the timer that it was given, and keeps its set-up out of a config's deadline."""

import types

import pytest
import torch

from tunepool.protocol.messages import Phase, Task
from tunepool.protocol.types import SamplingPlan
from tunepool.runtime import timers
from tunepool.runtime.backends.cpu import CpuBackend
from tunepool.runtime.payload.entries import Call, Program, WorkloadPayload
from tunepool.runtime.payload.tensors import Exporter
from tunepool.worker.device.search import LoadedSearch
from tunepool.worker.device.workspace import Workspace

ONE_SAMPLE = SamplingPlan(samples=1, at_least=1, seconds=0)


def load(backend, loop, **options):
    """Load a search of `abs(config)`, without inputs or checks."""
    payload = WorkloadPayload(Program(abs), views=(), parameters=(), check=None, **options)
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
