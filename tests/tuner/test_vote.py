"""The vote's rule, on seeded random ballots."""

import random

import pytest

from tunepool.coordinator.jury import FULL_HEARING, Hearing, Jury
from tunepool.coordinator.vote import ProvisionalVote
from tunepool.protocol.types import Blob, Checking, Job, Outcome, OutputCheck, Status
from tunepool.runtime import cell_runs

RIGHT, OTHER = OutputCheck("w/0", informative=True, fills=True), OutputCheck("w/1", informative=True, fills=True)
ALL_NAN = OutputCheck("w/2", is_nan=True)


def random_ballots(chance):
    kinds = [{"out": RIGHT}, {"out": OTHER}, {"out": ALL_NAN}, {}]
    weights = [chance.random() ** 2 for _ in kinds]
    return dict(enumerate(chance.choices(kinds, weights, k=chance.randint(1, 12))))


def final_jury(ballots, voters):
    jury = Jury(Checking("id", False), lambda job: Job(str(job), str(job), "", Blob(b""), votes=job in voters))
    jury.heard(Hearing(tuple(ballots), FULL_HEARING, of_all=True), ballots, ballots)
    return jury


@pytest.mark.parametrize("seed", range(4))
def test_only_a_real_output_can_win_where_there_is_one(seed):
    chance = random.Random(seed)
    for _ in range(300):
        ballots = random_ballots(chance)
        real = {job for job, output_checks in ballots.items() if output_checks.get("out", ALL_NAN).informative}
        jury = final_jury(ballots, voters=chance.choice([range(3), range(12)]))
        assert set() < jury.eligible(ballots) <= (real or set(ballots))
        assert not real or real - jury.outvoted(ballots).keys()


@pytest.mark.parametrize("seed", range(4))
def test_a_strategy_hears_in_the_end_what_the_final_vote_decides(seed):
    chance = random.Random(seed)
    for _ in range(300):
        ballots, voters = random_ballots(chance), set(chance.sample(range(12), chance.randint(3, 12)))
        vote = ProvisionalVote(voters.__contains__)
        heard = set()
        for job in chance.sample(list(ballots), len(ballots)):
            outcome = Outcome(Status.OK, samples=(1.0,), output_checks=ballots[job])
            heard ^= vote.add(job, outcome)
        assert heard == final_jury(ballots, voters).outvoted(ballots).keys(), (ballots, voters)


def test_runs_of_cells_combine_as_sets_do():
    def cells(runs):
        return {cell for start, end in zip(runs[::2], runs[1::2], strict=True) for cell in range(start, end)}

    chance = random.Random(0)
    for _ in range(300):
        sets = [tuple(sorted(chance.sample(range(30), 2 * chance.randrange(4)))) for _ in range(chance.randrange(5))]
        count = chance.randint(1, 3)
        expected = {cell for cell in range(30) if sum(cell in cells(each) for each in sets) >= count}
        found = cell_runs.in_at_least(count, sets)
        assert (cells(found), cell_runs.size(found), list(found)) == (expected, len(expected), sorted(set(found)))
