"""Seeded properties of how a strategy is asked, under any order of results."""

import random

import pytest

from tunepool import Space, Strategy, Trial
from tunepool.coordinator.vote import ProvisionalVote
from tunepool.options import SearchPolicy
from tunepool.protocol.types import Outcome, OutputCheck, Status
from tunepool.search.strategy_runner import StrategyRunner

SPACE = Space({"n": range(60)})


class Careless(Strategy):
    """This strategy repeats itself, and gives more configs than it is asked for."""

    def start(self, scope):
        super().start(scope)
        self.rng = random.Random(scope.seed)
        self.told = []

    def ask(self, case, count):
        return [{"n": self.rng.randrange(60)} for _ in range(count + 2)]

    def tell(self, case, trial):
        self.told.append((case, trial.config["n"]))


class Run:
    """A Run drives a StrategyRunner on a simulated clock. `asked` has each case's positions, in the order chosen."""

    def __init__(self, policy, cases=1, workers=4, baseline=None, voters=()):
        self.now = 0.0
        self.strategy = policy.new_strategy()
        self.runner = StrategyRunner(
            policy, self.strategy, SPACE, seed=0, cases=cases, baseline=baseline, voters=voters, clock=lambda: self.now
        )
        self.runner.workers = workers
        self.open = set(range(cases))
        self.most_in_flight = 0
        self.asked = {case: [] if baseline is None else [baseline] for case in self.open}
        for case in self.open:
            self.runner.open(case, self.asked[case])

    def go(self, seconds_of, succeeds=lambda position: True):
        """Run until every case is over, and return the positions whose trials were not waited for."""
        # Each trial in flight is a tuple of its end time, its case and its position.
        in_flight = [(seconds_of(position), case, position) for case, asked in self.asked.items() for position in asked]
        for _ in range(100_000):
            for case in sorted(self.open):
                new = self.runner.more(case)
                self.asked[case] += new
                in_flight += [(self.now + seconds_of(position), case, position) for position in new]
                if not new and self.runner.is_over(case):
                    self.runner.close(case)
                    self.open.remove(case)
            if not self.open:
                return [position for _, _, position in in_flight]
            self.most_in_flight = max(self.most_in_flight, len(in_flight))
            self.now += 0.1
            for end, case, position in list(in_flight):
                if end <= self.now and case in self.open:
                    in_flight.remove((end, case, position))
                    config = {"n": position}
                    trial = Trial(config, Status.OK, 1.0) if succeeds(position) else Trial(config, Status.ERROR)
                    self.runner.tell(case, position, trial)
        raise AssertionError("the run never ended")


@pytest.mark.parametrize("seed", range(40))
def test_each_case_gets_its_budget_of_distinct_configs_and_every_result_is_told(seed):
    rng = random.Random(seed)
    budget = rng.choice([1, 7, 59, 60, 500, None])
    cases = rng.randint(1, 5)
    workers = rng.randint(1, 12)
    run = Run(SearchPolicy(Careless(), budget), cases, workers, baseline=rng.choice([None, 3, 60]))
    extra = len(run.asked[0])
    assert run.go(lambda position: rng.uniform(0.1, 2)) == []
    for case, asked in run.asked.items():
        available = 59 if asked[:extra] == [3] else 60
        assert len(set(asked)) == len(asked) == min(budget or 60, available) + extra
        assert sorted(n for told, n in run.strategy.told if told == case) == sorted(set(asked) - {60})
    assert run.most_in_flight <= cases * (3 * workers + 2)


def test_a_straggler_holds_up_neither_the_others_nor_the_end():
    def seconds_of(position):
        if slow:
            return 1
        slow.append(position)
        run.runner.note_straggler(0, position)
        return 500

    slow = []
    run = Run(SearchPolicy(Careless(), 40))
    left = run.go(seconds_of)
    assert left == slow
    assert len(run.asked[0]) == 40
    assert run.now < 30


def test_the_time_budget_runs_from_the_first_trial():
    run = Run(SearchPolicy("random", time_budget=3))
    assert run.go(lambda position: 2)
    assert 5 <= run.now < 5.4


def test_the_time_budget_waits_for_the_baseline():
    run = Run(SearchPolicy("random", time_budget=3), baseline=60)
    run.go(lambda position: 9 if position == 60 else 2)
    assert 9 <= run.now < 9.3


def test_the_time_budget_waits_for_a_first_success():
    run = Run(SearchPolicy("exhaustive", time_budget=1), workers=1)
    assert run.go(lambda position: 5 + position, succeeds=lambda position: position > 8) == [10]


def test_voters_come_first_and_a_strategy_that_has_nothing_new_is_rarely_asked():
    class Stuck(Strategy):
        asks = 0

        def ask(self, case, count):
            self.asks += 1
            return [{"n": 7}, {"n": 8}]

    run = Run(SearchPolicy(Stuck()), voters=[3, 8, 5])
    run.go(lambda position: 1)
    assert run.asked == {0: [3, 8, 5, 7]}
    assert run.strategy.asks < 20


def test_a_config_from_outside_the_space_is_refused_by_name():
    class Wild(Strategy):
        def ask(self, case, count):
            return [{"n": -1}]

    with pytest.raises(ValueError, match=r"Wild.ask gave {'n': -1}, which is not in the space"):
        Run(SearchPolicy(Wild())).go(lambda position: 1)


def provisional_losers(output_checks, voters=range(24)):
    """Return the positions that lose a provisional vote in which each config has the one output given for it."""
    vote = ProvisionalVote(voters.__contains__)
    for position, check in enumerate(output_checks):
        vote.add(position, Outcome(Status.OK, samples=(1.0,), output_checks={} if check is None else {"out": check}))
    return sorted(vote.losers)


def test_a_strategy_is_told_early_of_configs_that_disagree_with_most():
    right = OutputCheck("a/1")
    wrong = OutputCheck("a/0")
    elsewhere = OutputCheck("b/0")
    assert provisional_losers([wrong, right, right, None, elsewhere, *[right] * 22, *[wrong] * 30]) == [
        0,
        3,
        *range(27, 57),
    ]
    assert provisional_losers([right, elsewhere] * 10) == []
    assert provisional_losers([OutputCheck(f"a/{layout % 3}") for layout in range(20)]) == []


def test_the_time_for_which_a_case_has_no_pool_is_not_taken_from_its_budget():
    run = Run(SearchPolicy(strategy="random", time_budget=4))
    first, *_ = run.runner.more(0)
    run.runner.tell(0, first, Trial({"n": first}, Status.OK, 1.0))
    run.now = 1
    run.runner.close(0)
    run.now = 100
    run.runner.open(0)
    assert run.runner.spent(0) == 0.25
