"""Spaces: order, constraints, random draws and neighbours, without listing them."""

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


def random_space(chance):
    axes = {name: chance.sample(range(-3, 9), chance.randint(1, 5)) for name in "abc"[: chance.randint(1, 3)]}
    axes["step"] = chance.choice([range(1, 8, 3), range(4, 0, -2)])
    axes["kind"] = chance.sample(["x", None, [1], (2,)], chance.randint(1, 3))
    modulus = chance.randint(2, 5)

    def where(config):
        return sum(value for value in config.values() if isinstance(value, int)) % modulus

    crossed = [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    return Space(axes, where), crossed, list(filter(where, crossed))


@pytest.mark.parametrize("seed", range(40))
def test_a_space_is_its_cross_product_less_what_is_refused(seed):
    space, crossed, allowed = random_space(random.Random(seed))
    assert (list(space), space.size) == (allowed, len(crossed))
    assert [config for config in crossed if config in space] == allowed
    assert sorted(map(repr, space.shuffled(seed))) == sorted(map(repr, allowed))
    listed = Listed(allowed)
    for config in allowed[:: 1 + len(allowed) // 20]:
        neighbours = space.neighbours(config)
        assert all(sum(each[name] != config[name] for name in config) == 1 for each in neighbours)
        assert all(config in space.neighbours(each) for each in neighbours)
        assert sorted(map(repr, listed.neighbours(config))) == sorted(map(repr, neighbours))


def test_neighbours_are_the_nearest_numbers_that_are_allowed_and_every_other_word():
    space = Space({"n": [64, 8, 32, 16, 128], "mode": ["a", "b", "c"]}, where=lambda config: config["n"] != 32)
    found = space.neighbours({"n": 16, "mode": "a"})
    assert [tuple(each.values()) for each in found] == [(8, "a"), (64, "a"), (16, "b"), (16, "c")]
    with pytest.raises(ValueError, match="is not in the space"):
        space.neighbours({"n": 32, "mode": "a"})


def test_a_vast_space_is_drawn_from_without_going_through_it():
    looked_at = []
    space = Space(
        {name: range(100) for name in "abcdefghijkl"}, [lambda c: not looked_at.append(c), lambda c: c["a"] % 2]
    )
    drawn = list(itertools.islice(space.shuffled(1), 50))
    assert (space.size, len(looked_at) < 200) == (10**24, True)
    assert all(config in space and config["a"] % 2 for config in drawn)
    assert drawn == list(itertools.islice(space.shuffled(1), 50)) != list(itertools.islice(space.shuffled(2), 50))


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


def test_configs_of_any_kind_have_parameters_and_can_be_found():
    tile = dataclasses.make_dataclass("Tile", ["m"])
    named = collections.namedtuple("Named", "m")
    for config in ({"m": 8}, tile(8), named(8), types.SimpleNamespace(m=8), triton.Config({"m": 8})):
        assert parameters_of(config)["m"] == 8
    assert [parameters_of(config) for config in ((8, 9), 8, tile)] == [
        {"0": 8, "1": 9},
        {"config": 8},
        {"config": tile},
    ]
    array = numpy.zeros(2)
    space = Listed([triton.Config({"m": 8}), array, {"m": 8}])
    assert [space.position(each) for each in ({"m": 8}, array, numpy.zeros(2), "other")] == [2, 1, None, None]
