"""The race, on made-up readings and replayed on samples that were recorded on an H100."""

import json
import random
import statistics
from pathlib import Path

import pytest

from tunepool.coordinator.race import FINAL, SCREENING, SEMIFINAL, UNTIMED_FINAL, Batch, Race, Reading

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "samples_h100.json").read_text())


def replay(samples, seed, slowdowns):
    """Race configs by drawing from their recorded samples. Return the winner, and the microseconds of timing spent."""
    rng = random.Random(seed)
    readings = {}
    spent = 0

    def time(batch):
        nonlocal spent
        device = rng.choice(list(slowdowns))
        for job in batch.jobs if batch.sampling.samples else ():
            taken = tuple(sample * slowdowns[device] for sample in rng.choices(samples[job], k=batch.sampling.samples))
            readings[job] = Reading(taken, device)
            spent += sum(taken)

    race = Race()
    step = [Batch((job,), SCREENING) for job in range(len(samples))]
    while isinstance(step, list):
        last_round = step
        for batch in last_round:
            time(batch)
        step = race.next_round(readings)
    (final,) = last_round
    assert step in final.jobs
    assert len(final.jobs) <= 8
    return step, spent


@pytest.mark.parametrize("slowdowns", [{"a": 1}, {"a": 1, "b": 1.02, "c": 1.5}], ids=["one device", "a slow device"])
@pytest.mark.parametrize("workload", RECORDED)
def test_the_winner_is_near_the_best_for_a_fraction_of_the_samples(workload, slowdowns):
    samples = [entry["samples_us"] for entry in RECORDED[workload] if entry.get("samples_us")]
    medians = [statistics.median(each) for each in samples]
    runs = [replay(samples, seed, slowdowns) for seed in range(50)]
    regrets = [medians[winner] / min(medians) - 1 for winner, _ in runs]
    assert max(regrets) <= (0.03 if min(medians) < 10 else 0.01)
    assert statistics.mean(regrets) <= 0.0025
    assert statistics.mean(spent for _, spent in runs) < sum(map(sum, samples)) / 3


def test_many_equal_configs_are_narrowed_down_in_three_rounds():
    readings = {job: Reading((5.0,) * 3, "a") for job in range(2000)}
    race = Race()
    sizes = []
    step = race.next_round(readings)
    while isinstance(step, list):
        sizes.append(sum(len(batch.jobs) for batch in step))
        step = race.next_round(readings)
    assert sizes == [2000, 32, 8]


@pytest.mark.parametrize(
    ("runner_up", "noise", "samples", "expected_rounds"),
    [
        pytest.param(10.5, 0.02, 30, [SEMIFINAL], id="far behind"),
        pytest.param(10.1, 0.02, 30, [SEMIFINAL, FINAL], id="within the noise"),
        pytest.param(10.1, 0.004, 30, [SEMIFINAL, UNTIMED_FINAL], id="behind by more than the noise"),
        pytest.param(10.001, 0.002, 30, [SEMIFINAL, UNTIMED_FINAL], id="a tie with little noise"),
        pytest.param(10.1, 0, 12, [SEMIFINAL, FINAL], id="too slow for all its samples"),
    ],
)
def test_a_final_is_timed_only_if_that_might_find_a_faster_config(runner_up, noise, samples, expected_rounds):
    times = [runner_up, 10.0, 50.0]

    def reading(job, count):
        return Reading(tuple(times[job] * (1 + noise * (number % 3 - 1)) for number in range(count)), "a")

    readings = {job: reading(job, SCREENING.samples) for job in range(3)}
    race = Race()
    rounds = []
    step = race.next_round(readings)
    while isinstance(step, list):
        (batch,) = step
        rounds.append(batch.sampling)
        readings |= {job: reading(job, samples) for job in batch.jobs}
        step = race.next_round(readings)
    assert step == 1
    assert rounds == expected_rounds


@pytest.mark.parametrize("noise", [0.001, 0.003, 0.01, 0.02])
def test_a_race_without_a_timed_final_never_misses_the_best_by_one_percent(noise):
    decided_early = 0
    for seed in range(200):
        rng = random.Random(seed)
        times = [100 * rng.uniform(1, 1.04) for _ in range(4)]
        race = Race()
        race.next_round({job: Reading((time,) * 3, "a") for job, time in enumerate(times)})
        samples = [tuple(rng.gauss(time, noise * time) for _ in range(SEMIFINAL.samples)) for time in times]
        readings = {job: Reading(taken, "a") for job, taken in enumerate(samples)}
        step = race.next_round(readings)
        if isinstance(step, list) and step[0].sampling is UNTIMED_FINAL:
            step = race.next_round(readings)
        if not isinstance(step, list):
            decided_early += 1
            assert times[step] < 1.01 * min(times)
    assert decided_early > (100 if noise < 0.01 else 0)


def test_the_margin_narrows_with_every_sample_between_the_rounds():
    margins = {count: Reading((1.0,) * count, "a").margin for count in range(1, 41)}
    assert [margins[count] for count in (1, 3, 10, 30, 40)] == pytest.approx([1.25, 1.25, 1.06, 1.02, 1.02])
    assert all(margins[count] > margins[count + 1] for count in range(3, 30))


@pytest.mark.parametrize(("devices", "parts"), [("a", 1), ("ab", 2), ("abcdefgh", 4)])
def test_a_long_semifinal_is_shared_among_devices_and_the_final_is_not(devices, parts):
    race = Race()
    readings = {job: Reading((20_000.0 + job,) * 3, devices[job % len(devices)]) for job in range(8)}
    semifinal = race.next_round(readings)
    assert len(semifinal) == parts
    assert sorted(job for batch in semifinal for job in batch.jobs) == list(range(8))

    readings = {job: Reading((20_000.0 * (1 + job),) * 30, "a") for job in range(8)}
    assert race.next_round(readings) == (0 if parts == 1 else [Batch((0,), FINAL)])
