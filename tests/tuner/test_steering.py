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
    """It repeats itself, and gives more than it is asked for."""

    def start(self, scope):
        super().start(scope)
        self.chance, self.told = random.Random(scope.seed), []

    def ask(self, case, count):
        return [{"n": self.chance.randrange(60)} for _ in range(count + 2)]

    def tell(self, case, trial):
        self.told.append((case, trial.config["n"]))


class Run:
    def __init__(self, policy, cases=1, workers=4, baseline=None, voters=()):
        self.now, self.strategy = 0.0, policy.new_strategy()
        self.steering = StrategyRunner(policy, self.strategy, SPACE, 0, cases, baseline, (), voters, lambda: self.now)
        self.steering.workers, self.open, self.most_in_flight = workers, set(range(cases)), 0
        self.asked = {case: [] if baseline is None else [baseline] for case in self.open}
        for case in self.open:
            self.steering.open(case, self.asked[case])

    def go(self, seconds_of, succeeds=lambda position: True):
        due = [(seconds_of(n), case, n) for case, asked in self.asked.items() for n in asked]
        for _ in range(100_000):
            for case in sorted(self.open):
                self.asked[case] += (new := self.steering.more(case))
                due += [(self.now + seconds_of(position), case, position) for position in new]
                if not new and self.steering.is_over(case):
                    self.steering.close(case)
                    self.open.remove(case)
            if not self.open:
                return [position for _, _, position in due]
            self.most_in_flight = max(self.most_in_flight, len(due))
            self.now += 0.1
            for entry in [entry for entry in due if entry[0] <= self.now and entry[1] in self.open]:
                due.remove(entry)
                _, case, n = entry
                self.steering.tell(
                    case, n, Trial({"n": n}, Status.OK, 1.0) if succeeds(n) else Trial({"n": n}, Status.ERROR)
                )
        raise AssertionError("it never ended")


@pytest.mark.parametrize("seed", range(40))
def test_each_case_gets_its_budget_of_distinct_configs_and_every_result_is_told(seed):
    chance = random.Random(seed)
    budget, cases, workers = chance.choice([1, 7, 59, 60, 500, None]), chance.randint(1, 5), chance.randint(1, 12)
    run = Run(SearchPolicy(Careless(), budget), cases, workers, baseline=chance.choice([None, 3, 60]))
    extra = len(run.asked[0])
    assert run.go(lambda position: chance.uniform(0.1, 2)) == []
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
        run.steering.note_straggler(0, position)
        return 500

    slow, run = [], Run(SearchPolicy(Careless(), 40))
    left = run.go(seconds_of)
    assert (left, len(run.asked[0]), run.now < 30) == (slow, 40, True)


def test_time_runs_from_the_first_trial_and_not_out_on_the_baseline_or_before_a_first_success():
    run = Run(SearchPolicy("random", time_budget=3))
    assert run.go(lambda position: 2)
    assert 5 <= run.now < 5.4
    run = Run(SearchPolicy("random", time_budget=3), baseline=60)
    run.go(lambda position: 9 if position == 60 else 2)
    assert 9 <= run.now < 9.3
    run = Run(SearchPolicy("exhaustive", time_budget=1), workers=1)
    assert run.go(lambda position: 5 + position, succeeds=lambda position: position > 8) == [10]


def test_voters_come_first_and_a_strategy_that_has_nothing_new_is_not_pestered():
    class Stuck(Strategy):
        asks = 0

        def ask(self, case, count):
            self.asks += 1
            return [{"n": 7}, {"n": 8}]

    run = Run(SearchPolicy(Stuck()), voters=[3, 8, 5])
    run.go(lambda position: 1)
    assert (run.asked, run.strategy.asks < 20) == ({0: [3, 8, 5, 7]}, True)


def test_a_config_from_outside_the_space_is_refused_by_name():
    class Wild(Strategy):
        def ask(self, case, count):
            return [{"n": -1}]

    with pytest.raises(ValueError, match=r"Wild.ask gave {'n': -1}, which is not in the space"):
        Run(SearchPolicy(Wild())).go(lambda position: 1)


def standings(output_checks, voters=range(24)):
    vote = ProvisionalVote(voters.__contains__)
    for position, check in enumerate(output_checks):
        vote.add(position, Outcome(Status.OK, samples=(1.0,), output_checks={} if check is None else {"out": check}))
    return sorted(vote.losers)


def test_a_strategy_hears_early_of_configs_that_disagree_with_most():
    right, wrong, elsewhere = OutputCheck("a/1"), OutputCheck("a/0"), OutputCheck("b/0")
    assert standings([wrong, right, right, None, elsewhere, *[right] * 22, *[wrong] * 30]) == [0, 3, *range(27, 57)]
    assert standings([right, elsewhere] * 10) == []
    assert standings([OutputCheck(f"a/{layout % 3}") for layout in range(20)]) == []
