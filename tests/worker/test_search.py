"""What a device worker keeps out of a config's deadline."""

from tunepool.protocol.messages import Phase, Task
from tunepool.protocol.types import SamplingPlan
from tunepool.runtime.payload.entries import Call, Program, WorkloadPayload
from tunepool.runtime.payload.tensors import Exporter
from tunepool.worker.device.cpu import CpuBackend
from tunepool.worker.device.search import LoadedSearch
from tunepool.worker.device.workspace import Workspace


def test_the_first_sample_of_a_search_is_of_no_config_and_has_no_deadline(linked):
    _, post, _ = linked
    samples = []

    class Noting(CpuBackend):
        def stopwatch(self, work):
            return super().stopwatch(lambda: samples.append((work(), post._phase)))

    inputs, backend = Exporter({}), Noting()
    brief = inputs.pack(WorkloadPayload(Program(abs), (), (), None), "the brief")
    search = LoadedSearch(backend, Workspace(backend), brief, post)
    for job in 1, 2:
        search.bind(Task(job, inputs.pack(Call(job), "the config"), {}))
        with post.turn():
            search.measure([job], SamplingPlan(samples=1, at_least=1, seconds=0))
    assert samples == [(None, Phase.SETUP), (1, Phase.RUNNING), (2, Phase.RUNNING)]


def test_a_device_that_times_only_one_stream_says_so_once_for_callables(linked):
    _, post, _ = linked

    class OneStream(CpuBackend):
        def stream_warnings(self):
            return ("only one stream is timed",)

    inputs, backend = Exporter({}), OneStream()
    search = LoadedSearch(
        backend, Workspace(backend), inputs.pack(WorkloadPayload(Program(abs), (), (), None), "the brief"), post
    )
    search.bind(Task(1, inputs.pack(Call(1), "the config"), {}))
    with post.turn():
        answers = [search.measure([1], SamplingPlan(samples=1, at_least=1, seconds=0)) for _ in range(2)]
    assert [each.warnings for each in answers] == [("only one stream is timed",), ()]
