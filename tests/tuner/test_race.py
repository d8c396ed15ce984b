"""The race, on made-up readings and replayed on samples that were recorded on an H100."""

import json
import random
import statistics
from pathlib import Path

import pytest

from tunepool.coordinator.race import FINAL, SCREENING, SEMIFINAL, Batch, Race, Reading

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "samples_h100.json").read_text())


def replay(samples, seed, slowdowns):
    """Race configs by drawing from their recorded samples. Return the winner, and the microseconds of timing spent."""
    rng = random.Random(seed)
    readings = {}
    spent = 0

    def time(batch):
        nonlocal spent
        device = rng.choice(list(slowdowns))
        for job in batch.jobs:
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
    ("runner_up", "expected_rounds"), [(10.5, [SEMIFINAL]), (10.1, [SEMIFINAL, FINAL])], ids=["clear", "close"]
)
def test_only_a_close_semifinal_is_followed_by_a_final(runner_up, expected_rounds):
    times = [runner_up, 10.0, 50.0]
    readings = {job: Reading((time,) * 3, "a") for job, time in enumerate(times)}
    race = Race()
    rounds = []
    step = race.next_round(readings)
    while isinstance(step, list):
        (batch,) = step
        rounds.append(batch.sampling)
        readings |= {job: Reading((times[job],) * batch.sampling.samples, "a") for job in batch.jobs}
        step = race.next_round(readings)
    assert step == 1
    assert rounds == expected_rounds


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
