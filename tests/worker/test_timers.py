"""An AllStreamsTimer decides which samples include the other streams. These tests run it on a simulated GPU."""

import random

import pytest

from tunepool.runtime.timers import AllStreamsTimer

EVENTS_US = 2.0
HOST_JOIN_US = 20.0


class SimulatedGpu:
    """A SimulatedGpu has two streams. The current one waits for the other only at the end of a join."""

    def __init__(self, join_us):
        self.join_us = join_us
        self.launches = 0
        self.joins = 0
        self.current = self.other = 0.0

    def launch(self, here_us, elsewhere_us):
        self.launches += 1
        self.current += here_us
        self.other += elsewhere_us

    def joined(self, work):
        self.joins += 1
        self.is_idle = False
        work()
        host_us = HOST_JOIN_US if self.is_idle else 0
        self.current = max(self.current, self.other) + self.join_us + host_us
        return host_us

    def synchronize(self):
        self.is_idle = True

    def timer(self, work):
        gpu = self

        class Events:
            def sample(self, reset):
                reset()
                gpu.current = gpu.other = 0.0
                work()
                return gpu.current + EVENTS_US

        return Events()


def samples(gpu, work, count=4, reset=lambda: None):
    timer = AllStreamsTimer(work, gpu.timer, gpu.joined)
    return [timer.sample(reset) - EVENTS_US for _ in range(count)]


@pytest.mark.parametrize("join_us", [0, 2, 40])
@pytest.mark.parametrize(("here_us", "elsewhere_us"), [(0, 100), (0, 5), (50, 100), (100, 50), (100, 0), (0, 0)])
def test_every_sample_lasts_as_long_as_the_longer_stream(join_us, here_us, elsewhere_us):
    gpu = SimulatedGpu(join_us)
    assert samples(gpu, lambda: gpu.launch(here_us, elsewhere_us)) == [max(here_us, elsewhere_us)] * 4


def test_work_on_the_current_stream_costs_one_more_launch_and_one_join():
    gpu = SimulatedGpu(join_us=2)
    samples(gpu, lambda: gpu.launch(10, 0), count=30)
    assert gpu.launches == 31
    assert gpu.joins == 1


def test_work_that_synchronizes_is_not_charged_for_the_hosts_part_of_the_join():
    gpu = SimulatedGpu(join_us=2)
    assert samples(gpu, lambda: (gpu.launch(10, 0), gpu.synchronize())) == [10] * 4
    assert gpu.joins == 1


def test_two_slow_samples_are_not_taken_for_work_on_another_stream():
    gpu = SimulatedGpu(join_us=2)
    times = iter([500, 10, 500, 10])
    timer = AllStreamsTimer(lambda: gpu.launch(next(times, 10), 0), gpu.timer, gpu.joined)
    assert timer.sample(lambda: None) == 10 + EVENTS_US
    joins = gpu.joins
    assert timer.sample(lambda: None) == 10 + EVENTS_US
    assert gpu.joins == joins


def test_one_slow_sample_does_not_hide_work_on_another_stream():
    gpu = SimulatedGpu(join_us=2)
    times = iter([0, 500])
    assert samples(gpu, lambda: gpu.launch(next(times, 0), 100)) == [100] * 4


def test_every_launch_is_on_restored_inputs():
    gpu = SimulatedGpu(join_us=40)
    steps = []
    samples(gpu, lambda: (steps.append("launch"), gpu.launch(0, 100)), reset=lambda: steps.append("reset"))
    assert steps == ["reset", "launch"] * gpu.launches


@pytest.mark.parametrize("seed", range(50))
def test_noise_never_makes_a_sample_much_shorter_than_the_work(seed):
    rng = random.Random(seed)
    gpu = SimulatedGpu(join_us=rng.uniform(0, 50))
    here_us = rng.uniform(0, 200)
    elsewhere_us = rng.uniform(0, 200)

    def work():
        gpu.launch(here_us * rng.uniform(1, 1.03), elsewhere_us * rng.uniform(1, 1.03))

    assert min(samples(gpu, work)) >= max(here_us, elsewhere_us) / 1.1 - 3.1
