"""An EventTimer keeps the host's time out of its samples. These tests run it on a simulated stream and clock."""

import random
import types

import pytest
import torch

from tunepool.runtime import timers

FLUSH_US = 30


class SimulatedStream:
    """A SimulatedStream runs what the host has queued, in order, and none of it before it was queued."""

    def __init__(self, monkeypatch):
        self.host_us = 0.0
        self.busy_until_us = 0.0
        self.waits = 0
        self.held_us = 0.0
        self.steps = []
        stream = self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self, _):
                self.at_us = stream.queue(0)

            def query(self):
                return self.at_us <= stream.host_us

            def elapsed_time(self, end):
                assert end.query(), "it was read before the GPU had reached it"
                return (end.at_us - self.at_us) / 1000

        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
        monkeypatch.setattr(torch.cuda, "_sleep", self._hold)
        monkeypatch.setattr(timers.cuda_driver, "synchronize", self._synchronize)
        monkeypatch.setattr(timers, "time", types.SimpleNamespace(perf_counter=lambda: self.host_us / 1e6))
        monkeypatch.setattr(timers, "_events_of_a_burst", timers._events_of_a_burst.__wrapped__)

    def queue(self, gpu_us, host_us=8, step=None):
        self.steps += [step] if step else []
        self.host_us += host_us
        self.busy_until_us = max(self.busy_until_us, self.host_us) + gpu_us
        return self.busy_until_us

    def timer(self, kernel_us, launch_us=lambda: 25):
        flush = types.SimpleNamespace(zero_=lambda: self.queue(FLUSH_US, step="flush"), get_device=lambda: 0)
        return timers.EventTimer(lambda: self.queue(kernel_us, launch_us(), "launch"), flush, first_hold_us=100)

    def reset(self):
        self.queue(3, step="reset")

    def _hold(self, cycles):
        assert cycles >= 0
        self.held_us += cycles / timers._CYCLES_PER_US
        self.queue(cycles / timers._CYCLES_PER_US)

    def _synchronize(self):
        self.waits += 1
        self.host_us = max(self.host_us, self.busy_until_us)


@pytest.fixture
def stream(monkeypatch):
    return SimulatedStream(monkeypatch)


@pytest.mark.parametrize("kernel_us", [2, 20, 500])
def test_a_burst_waits_once_and_each_of_its_samples_has_restored_inputs_and_a_cold_cache(stream, kernel_us):
    assert stream.timer(kernel_us).burst(stream.reset, 5) == pytest.approx([kernel_us] * 5)
    assert stream.waits == 1
    assert stream.steps == ["reset", "flush", "launch"] * 5


def test_a_kernel_that_outlasts_the_queuing_is_held_only_at_the_start_of_a_burst(stream):
    timer = stream.timer(500)
    timer.burst(stream.reset, 3)
    stream.held_us = 0
    timer.sample(stream.reset)
    one_hold_us = stream.held_us
    timer.burst(stream.reset, 5)
    assert stream.held_us == 2 * one_hold_us


def test_only_the_sample_for_which_the_host_was_late_is_taken_again(stream):
    launches_us = iter([25, 25, 25, 25, 5000, 25])
    assert stream.timer(10, launches_us.__next__).burst(stream.reset, 5) == pytest.approx([10] * 5)
    assert stream.steps.count("launch") == 6


@pytest.mark.parametrize("seed", range(30))
def test_no_sample_includes_the_hosts_time_however_that_varies(stream, seed):
    rng = random.Random(seed)
    kernel_us = rng.choice([2, 10, 50, 400])
    usual_us = rng.choice([10, 40, 300])
    timer = stream.timer(kernel_us, lambda: usual_us * rng.choice([1, 1, 1, 1.3, 2, 20]))
    samples = []
    for _ in range(10):
        samples += timer.burst(stream.reset, rng.randint(1, 5))
        samples.append(timer.sample(stream.reset))
    assert samples == pytest.approx([kernel_us] * len(samples))
