"""Properties of the majority vote, on seeded random outputs."""

import random

import pytest

from tunepool.coordinator.vote import CHECK_TWICE, CrossCheck, MajorityVote, ProvisionalVote
from tunepool.protocol.types import Blob, Checking, Job, Outcome, OutputCheck, Status
from tunepool.runtime import cell_runs

RIGHT = OutputCheck("w/0", informative=True, fills=True)
OTHER = OutputCheck("w/1", informative=True, fills=True)
ALL_NAN = OutputCheck("w/2", is_nan=True)


def random_results(rng):
    """Return the output checks of 1 to 12 jobs. Each job's output is right, different, all NaN or missing."""
    kinds = [{"out": RIGHT}, {"out": OTHER}, {"out": ALL_NAN}, {}]
    weights = [rng.random() ** 2 for _ in kinds]
    return dict(enumerate(rng.choices(kinds, weights, k=rng.randint(1, 12))))


def final_vote(results, voters):
    """Return the vote as it stands once every job has been checked on one worker."""

    def job_at(job):
        return Job(str(job), str(job), "", Blob(b""), votes=job in voters)

    vote = MajorityVote(Checking("id", False), job_at)
    vote.apply_cross_check(CrossCheck(tuple(results), CHECK_TWICE, of_all=True), results, results)
    return vote


@pytest.mark.parametrize("seed", range(4))
def test_only_a_real_output_can_win_where_there_is_one(seed):
    rng = random.Random(seed)
    for _ in range(300):
        results = random_results(rng)
        real = {job for job, output_checks in results.items() if output_checks.get("out", ALL_NAN).informative}
        vote = final_vote(results, voters=rng.choice([range(3), range(12)]))
        assert set() < vote.eligible(results) <= (real or set(results))
        assert not real or real - vote.outvoted(results).keys()


@pytest.mark.parametrize("seed", range(4))
def test_the_provisional_vote_ends_as_the_final_vote_does(seed):
    rng = random.Random(seed)
    for _ in range(300):
        results = random_results(rng)
        voters = set(rng.sample(range(12), rng.randint(3, 12)))
        vote = ProvisionalVote(voters.__contains__)
        losers = set()
        for job in rng.sample(list(results), len(results)):
            outcome = Outcome(Status.OK, samples=(1.0,), output_checks=results[job])
            losers ^= vote.add(job, outcome)  # It returns the jobs whose standing has changed.
        assert losers == final_vote(results, voters).outvoted(results).keys(), (results, voters)


def test_runs_of_cells_combine_as_sets_do():
    def cells(runs):
        return {cell for start, end in zip(runs[::2], runs[1::2], strict=True) for cell in range(start, end)}

    rng = random.Random(0)
    for _ in range(300):
        sets = [tuple(sorted(rng.sample(range(30), 2 * rng.randrange(4)))) for _ in range(rng.randrange(5))]
        count = rng.randint(1, 3)
        expected = {cell for cell in range(30) if sum(cell in cells(each) for each in sets) >= count}
        found = cell_runs.in_at_least(count, sets)
        assert cells(found) == expected
        assert cell_runs.size(found) == len(expected)
        assert list(found) == sorted(set(found))
