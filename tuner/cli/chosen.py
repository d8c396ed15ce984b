"""This module finds the stored results that a command line names, by their kernel's name or by their id."""

from collections.abc import Iterator
from typing import Annotated

import typer

from tunepool.cli.output import fail, warn
from tunepool.protocol.types import Problem
from tunepool.runtime.host import env
from tunepool.store import overview
from tunepool.store.records import StoredResults
from tunepool.store.store import Store

ChosenArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RESULT]...",
        help="Choose results by their kernel's name, or by the first four or more characters of their id.",
        show_default=False,
    ),
]
MIN_ID_LENGTH = 4


def home_store() -> Store:
    return Store(env.home(), warn)


def find_problems(chosen: list[str] | None, with_empty: bool = False) -> list[Problem]:
    """Return the problems that the user has chosen, or by default all. `with_empty` adds those without trials."""
    with home_store().opened("read") as database:
        problems = database.problems(with_empty=with_empty)
    if not chosen:
        return problems
    matches = {problem for name in chosen for problem in _matching(name, problems)}
    return [problem for problem in problems if problem in matches]


def _matching(name: str, problems: list[Problem]) -> list[Problem]:
    """Return all problems of the kernel with this name, or else the one whose id begins with it. Exit if none does."""
    by_name = [problem for problem in problems if problem.name == name]
    if by_name:
        return by_name
    by_id = [problem for problem in problems if len(name) >= MIN_ID_LENGTH and problem.id.startswith(name)]
    if len(by_id) != 1:
        fail(f"{len(by_id) or 'no'} results in {env.home()} have the name or id {name!r}")
    return by_id


def load_results(chosen: list[str] | None) -> Iterator[tuple[Problem, StoredResults, float]]:
    """Yield each chosen problem, with all that is stored about it and the time of its last use."""
    last_used = overview.last_used(home_store(), find_problems(chosen))
    with home_store().opened("read") as database:
        for problem, used_at in last_used.items():
            yield problem, database.load(problem.id), used_at
