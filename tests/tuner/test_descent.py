"""Seeded properties of coordinate descent, replayed over made-up landscapes."""

import math
import random
from collections import Counter

import pytest

import tunepool
from replay import Landscape, replay
from tunepool import Space
from tunepool.options import SearchPolicy
from tunepool.protocol.types import Status
from tunepool.strategies.descent import Descent

SPACE = Space({"a": range(12), "b": range(12), "c": range(6)})
CORNER = {"a": 0, "b": 0, "c": 0}


def bowl(seed, **options):
    """Return a landscape of two cases, in each of which every step towards the best config gains over 1%."""
    rng = random.Random(seed)
    centres = [SPACE.at(rng.randrange(SPACE.size)) for _ in range(2)]

    def outcome(case, position):
        config = SPACE.at(position)
        distance = sum(abs(config[name] - centres[case][name]) for name in config)
        return 100 * 1.05**distance

    return Landscape(SPACE, outcome, **options)


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("strategy", ["descent", Descent([CORNER])], ids=["by name", "from a corner"])
def test_it_reaches_the_bottom_of_a_bowl_in_every_case_without_trying_everything(seed, strategy):
    landscape = bowl(seed, cases=2, compile_seconds=lambda position: 0.1 + position % 7 / 20)
    record = replay(landscape, SearchPolicy(strategy), seed=seed, compilers=1 + seed, noise=0)
    assert record.misses(landscape) == [0, 0]
    assert all(len(asked) == len(set(asked)) < SPACE.size / 2 for asked in record.asked)


@pytest.mark.parametrize("seed", range(15))
def test_it_ends_with_every_neighbour_of_its_best_config_tried(seed):
    rng = random.Random(seed)
    times = [100 * 1.02**rank for rank in rng.sample(range(SPACE.size), SPACE.size)]
    landscape = Landscape(SPACE, lambda _, position: Status.CRASHED if position % 5 == 4 else times[position])
    (told,) = replay(landscape, SearchPolicy(Descent([CORNER])), seed=seed, compilers=4 + seed, noise=0).told
    best = min((position for position in told if position % 5 != 4), key=times.__getitem__)
    assert set(SPACE.neighbours_at(best)) <= set(told)


def test_looking_ahead_takes_fewer_rounds_of_compiles_than_there_are_steps():
    landscape = Landscape(SPACE, lambda _, position: 100 * 0.9 ** SPACE.at(position)["a"])
    record = replay(landscape, SearchPolicy(Descent([CORNER])), seed=0, compilers=16, noise=0)
    assert record.misses(landscape) == [0]
    assert record.seconds < 11  # there are eleven steps, and each compile takes a second


def test_it_does_not_wait_for_a_config_that_it_tried_only_in_case():
    def steps_from_the_corner(position):
        return sum(SPACE.at(position).values())

    policy = SearchPolicy(Descent([CORNER]))
    needed = {*policy.voters(SPACE, seed=0), *SPACE.neighbours_at(0)}
    landscape = Landscape(
        SPACE,
        lambda _, position: 100 + 10 * steps_from_the_corner(position),
        compile_seconds=lambda position: 1 if position in needed else 4,
    )
    record = replay(landscape, policy, seed=0, compilers=16, noise=0)
    assert set(record.asked[0]) > needed == set(record.told[0])
    assert record.seconds < 2


def test_with_given_starts_it_gives_up_once_their_surroundings_have_failed():
    landscape = Landscape(SPACE, lambda *_: Status.CRASHED)
    (asked,) = replay(landscape, SearchPolicy(Descent([CORNER])), seed=0, compilers=4, noise=0).asked
    assert len(asked) >= 4 and all(sum(SPACE.at(position).values()) <= 3 for position in asked)


def test_by_name_it_goes_on_until_a_config_passes():
    landscape = Landscape(SPACE, lambda _, position: 5.0 if position == 500 else Status.CRASHED)
    record = replay(landscape, SearchPolicy("descent"), seed=0, compilers=4, noise=0)
    assert math.isfinite(landscape.best(0, record.told[0]))


@pytest.mark.parametrize("axes", ["ab", "abc"])
def test_no_value_has_a_clear_majority_of_the_voters(axes):
    space = Space({name: range(4) for name in axes})
    for start in space:
        voters = list(map(space.at, SearchPolicy(Descent([start])).voters(space, seed=0)))
        assert voters[0] == start and len(voters) == 5
        for name in axes:
            (most,) = Counter(voter[name] for voter in voters).most_common(1)
            assert most[1] < 2 * (len(voters) - most[1])


def test_a_voter_outside_the_space_is_refused_by_name():
    class Stray(Descent):
        def choose_voters(self, space):
            return [{"a": 99}]

    with pytest.raises(ValueError, match=r"Stray.choose_voters gave \{'a': 99\}, which is not in the space"):
        SearchPolicy(Stray()).voters(SPACE, seed=0)


def test_tune_takes_it_by_name(cpu_pool):
    def wait(config):
        import time

        time.sleep(0.002 + 0.015 * abs(config["n"] - 3))

    result = tunepool.tune(wait, {"n": range(40)}, strategy="descent", check=None, pool=cpu_pool)
    assert result.best.config == {"n": 3}
    assert len(result.trials) < 20
