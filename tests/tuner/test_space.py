"""These tests check a space's order, constraints, random draws and neighbours."""

import collections
import dataclasses
import itertools
import random
import types

import numpy
import pytest
import triton

from tunepool import Space
from tunepool.strategies.space import Listed, parameters_of, space_of


def random_space(rng):
    """Return a small space, a list of all its points, and a list of those that it allows."""
    axes = {name: rng.sample(range(-3, 9), rng.randint(1, 5)) for name in "abc"[: rng.randint(1, 3)]}
    axes["step"] = rng.choice([range(1, 8, 3), range(4, 0, -2)])
    axes["kind"] = rng.sample(["x", None, [1], (2,)], rng.randint(1, 3))
    modulus = rng.randint(2, 5)

    def where(config):
        return sum(value for value in config.values() if isinstance(value, int)) % modulus

    crossed = [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    return Space(axes, where), crossed, list(filter(where, crossed))


@pytest.mark.parametrize("seed", range(40))
def test_a_space_is_its_cross_product_less_what_is_refused(seed):
    space, crossed, allowed = random_space(random.Random(seed))
    assert list(space) == allowed
    assert space.size == len(crossed)
    assert [config for config in crossed if config in space] == allowed
    assert sorted(map(repr, space.shuffled(seed))) == sorted(map(repr, allowed))


@pytest.mark.parametrize("seed", range(40))
def test_neighbours_differ_in_one_parameter_and_are_the_same_in_a_listed_space(seed):
    space, _, allowed = random_space(random.Random(seed))
    listed = Listed(allowed)
    for config in allowed[:: 1 + len(allowed) // 20]:
        neighbours = space.neighbours(config)
        for neighbour in neighbours:
            assert sum(neighbour[name] != config[name] for name in config) == 1
            assert config in space.neighbours(neighbour)
        assert sorted(map(repr, listed.neighbours(config))) == sorted(map(repr, neighbours))


def test_neighbours_are_the_nearest_numbers_that_are_allowed_and_all_values_that_are_not_numbers():
    space = Space({"n": [64, 8, 32, 16, 128], "mode": ["a", "b", "c"]}, where=lambda config: config["n"] != 32)
    found = space.neighbours({"n": 16, "mode": "a"})
    assert [tuple(each.values()) for each in found] == [(8, "a"), (64, "a"), (16, "b"), (16, "c")]
    with pytest.raises(ValueError, match="is not in the space"):
        space.neighbours({"n": 32, "mode": "a"})


def test_a_vast_space_is_drawn_from_without_going_through_it():
    looked_at = []

    def count_and_allow(config):
        looked_at.append(config)
        return True

    def draw(seed):
        return list(itertools.islice(space.shuffled(seed), 50))

    space = Space({name: range(100) for name in "abcdefghijkl"}, [count_and_allow, lambda config: config["a"] % 2])
    drawn = draw(seed=1)
    assert space.size == 10**24
    assert len(looked_at) < 200
    assert all(config in space and config["a"] % 2 for config in drawn)
    assert draw(seed=1) == drawn
    assert draw(seed=2) != drawn


def test_every_config_is_as_likely_in_every_place():
    space = Space({"n": range(4)})
    counts = collections.Counter(pair for seed in range(2000) for pair in enumerate(space.shuffled_positions(seed)))
    assert len(counts) == 16
    assert all(420 < count < 580 for count in counts.values())


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: Space([1, 2]), TypeError, "axes must be a dict"),
        (lambda: Space({}), ValueError, "empty"),
        (lambda: Space({"a": []}), ValueError, "the axis 'a' is empty"),
        (lambda: Space({"a": "xy"}), TypeError, "the axis 'a' must be a list"),
        (lambda: Space({"a": [1]}, where="a > 1"), TypeError, "where must be a function"),
        (lambda: list(Space({"a": [1]}, lambda c: c["b"])), ValueError, r"where failed on {'a': 1}: KeyError: 'b'"),
        (lambda: space_of(itertools.count()), ValueError, "gives over 1,000,000 configs"),
    ],
)
def test_bad_spaces_are_refused_by_name(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_configs_of_any_kind_have_parameters():
    tile = dataclasses.make_dataclass("Tile", ["m"])
    named = collections.namedtuple("Named", "m")
    for config in ({"m": 8}, tile(8), named(8), types.SimpleNamespace(m=8), triton.Config({"m": 8})):
        assert parameters_of(config)["m"] == 8
    assert parameters_of((8, 9)) == {"0": 8, "1": 9}
    assert parameters_of(8) == {"config": 8}
    assert parameters_of(tile) == {"config": tile}


def test_a_listed_config_is_found_by_equality_or_else_by_identity():
    array = numpy.zeros(2)
    space = Listed([triton.Config({"m": 8}), array, {"m": 8}])
    assert space.position({"m": 8}) == 2
    assert space.position(array) == 1
    assert space.position(numpy.zeros(2)) is None
    assert space.position("other") is None
