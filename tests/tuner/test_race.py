"""The race, replayed on samples recorded on an H100."""

import json
import random
import statistics
from pathlib import Path

import pytest

from tunepool.coordinator import race
from tunepool.coordinator.race import Race, Reading

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "samples_h100.json").read_text())


def replay(samples, seed, slowdowns):
    """Return the winner, and the microseconds of timing that it took."""
    chance, spent = random.Random(seed), 0

    def time(jobs, sampling):
        nonlocal spent
        device = chance.choice(list(slowdowns))
        for job in jobs:
            taken = tuple(sample * slowdowns[device] for sample in chance.choices(samples[job], k=sampling.samples))
            readings[job], spent = Reading(taken, device), spent + sum(taken)

    readings, contest = {}, Race()
    for job in range(len(samples)):
        time([job], race.SCREENING)
    while isinstance(step := contest.next_round(readings), list):
        last_round = step
        for batch in step:
            time(batch.jobs, batch.sampling)
    (final,) = last_round
    assert step in final.jobs
    assert len(final.jobs) <= 8
    return step, spent


@pytest.mark.parametrize("slowdowns", [{"a": 1}, {"a": 1, "b": 1.02, "c": 1.5}], ids=["one device", "a slow device"])
@pytest.mark.parametrize("workload", RECORDED)
def test_the_pick_is_near_the_best_for_a_fraction_of_the_samples(workload, slowdowns):
    samples = [entry["samples_us"] for entry in RECORDED[workload] if entry.get("samples_us")]
    truth = [statistics.median(each) for each in samples]
    runs = [replay(samples, seed, slowdowns) for seed in range(50)]
    regrets = [truth[winner] / min(truth) - 1 for winner, _ in runs]
    assert max(regrets) <= (0.03 if min(truth) < 10 else 0.01)
    assert statistics.mean(regrets) <= 0.0025
    assert statistics.mean(spent for _, spent in runs) < sum(map(sum, samples)) / 3


def test_a_large_field_of_equals_is_narrowed_in_three_rounds():
    readings, contest, sizes = {job: Reading((5.0,) * 3, "a") for job in range(2000)}, Race(), []
    while isinstance(step := contest.next_round(readings), list):
        sizes.append(sum(len(batch.jobs) for batch in step))
    assert sizes == [2000, 32, 8]


@pytest.mark.parametrize(
    ("runner_up", "efforts"), [(10.5, [race.SEMIFINAL]), (10.1, [race.SEMIFINAL, race.FINAL])], ids=["clear", "close"]
)
def test_only_a_close_semifinal_is_followed_by_a_final(runner_up, efforts):
    times, contest, rounds = [runner_up, 10.0, 50.0], Race(), []
    readings = {job: Reading((time,) * 3, "a") for job, time in enumerate(times)}
    while isinstance(step := contest.next_round(readings), list):
        (batch,) = step
        rounds.append(batch.sampling)
        readings |= {job: Reading((times[job],) * batch.sampling.samples, "a") for job in batch.jobs}
    assert (step, rounds) == (1, efforts)


def test_the_margin_narrows_with_every_sample_between_the_rounds():
    margins = [Reading((1.0,) * count, "a").margin for count in range(1, 41)]
    assert [margins[count - 1] for count in (1, 3, 10, 30, 40)] == pytest.approx([1.25, 1.25, 1.06, 1.02, 1.02])
    assert margins[2:30] == sorted(set(margins[2:30]), reverse=True)


@pytest.mark.parametrize(("devices", "parts"), [("a", 1), ("ab", 2), ("abcdefgh", 4)])
def test_a_long_semifinal_is_shared_among_devices_and_the_final_is_not(devices, parts):
    readings = {job: Reading((20_000.0 + job,) * 3, devices[job % len(devices)]) for job in range(8)}
    semifinal = (contest := Race()).next_round(readings)
    assert (len(semifinal), sorted(job for batch in semifinal for job in batch.jobs)) == (parts, list(range(8)))
    readings = {job: Reading((20_000.0 * (1 + job),) * 30, "a") for job in range(8)}
    assert contest.next_round(readings) == (0 if parts == 1 else [race.Batch((0,), race.FINAL)])
