"""Every name, argument, flag and variable of release 5f47eb7 is still there."""

import json
from pathlib import Path

import pytest

import public_surface

RELEASED = json.loads((Path(__file__).parents[1] / "data" / "public_surface_5f47eb7.json").read_text())


@pytest.fixture(scope="module")
def today():
    return public_surface.surface()


def test_no_name_flag_or_variable_is_gone(today):
    assert sorted(RELEASED.keys() - today.keys()) == []


def test_every_call_that_worked_still_binds_the_same_way(today):
    for name, released in RELEASED.items():
        positional = [each for each in released if each[1] != "KEYWORD_ONLY"]
        assert today[name][: len(positional)] == positional, name
        assert [each for each in released if each not in today[name]] == [], name
        added = [each for each in today[name] if each not in released]
        assert [each for each in added if each[2] == "required" and not each[1].startswith("VAR_")] == [], name
