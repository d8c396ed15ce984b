"""This module finds the stored results and trials that a command line names, by kernel, id or GPU model."""

from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from tunepool.cli.output import USAGE_ERROR, fail, warn
from tunepool.protocol.types import SHORT_ID_LENGTH, Problem
from tunepool.runtime.host import env
from tunepool.store import overview
from tunepool.store.records import Description, StoredResults
from tunepool.store.store import Store
from tunepool.text import printable

ChosenArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RESULT]...",
        help="Choose results by their kernel's name, or by the first four or more characters of their id.",
        show_default=False,
    ),
]
_MIN_ID_LENGTH = 4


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


def find_some_problems(chosen: list[str] | None) -> list[Problem]:
    """Return the problems that the user has chosen, or by default all. Exit if the store has none."""
    problems = find_problems(chosen)
    if not problems:
        fail(f"nothing is stored in {env.home()}")
    return problems


def _matching(name: str, problems: list[Problem]) -> list[Problem]:
    """Return all problems of the kernel with this name, or else the one whose id begins with it. Exit if none does."""
    by_name = [problem for problem in problems if problem.name == name]
    if by_name:
        return by_name
    by_id = [problem for problem in problems if len(name) >= _MIN_ID_LENGTH and problem.id.startswith(name)]
    if len(by_id) != 1:
        has_a_module = any(name.endswith(f".{problem.name}") for problem in problems)
        advice = ". Name the kernel without its module" if has_a_module else ""
        fail(f"{len(by_id) or 'no'} results in {env.home()} have the name or id {name!r}{advice}")
    return by_id


def on_gpu(problems: Sequence[Problem], gpu: str) -> list[Problem]:
    """Return the problems of the GPU model that has this name, or has it in its name. Exit unless exactly one does."""
    models = sorted({problem.model for problem in problems})
    matches = [gpu] if gpu in models else [model for model in models if gpu.lower() in model.lower()]
    if len(matches) != 1:
        fail(printable(f"--gpu {gpu!r} must name one of {', '.join(map(repr, matches or models))}"), USAGE_ERROR)
    return [problem for problem in problems if problem.model == matches[0]]


def load_results(chosen: list[str] | None) -> Iterator[tuple[Problem, StoredResults, float, Description | None]]:
    """Yield each chosen problem, with its stored results, the time of its last use and its description."""
    last_used = overview.last_used(home_store(), find_problems(chosen))
    with home_store().opened("read") as database:
        for problem, used_at in last_used.items():
            yield problem, database.load(problem.id), used_at, database.description(problem.id)


def check_trial_prefix(id_prefix: str) -> None:
    """Exit if the user has given too little of a trial's id."""
    if len(id_prefix) < _MIN_ID_LENGTH:
        fail(f"give at least {_MIN_ID_LENGTH} characters of the trial's id", USAGE_ERROR)


def require_one_trial(id_prefix: str, problems: Sequence[Problem]) -> None:
    """Exit unless exactly one trial's id begins so. `problems` has the problem of each trial whose id does."""
    if not problems:
        fail(f"no trial has the id {id_prefix!r}")
    short_ids = dict.fromkeys(problem.id[:SHORT_ID_LENGTH] for problem in problems)
    if len(short_ids) > 1:
        fail(f"{id_prefix!r} matches trials of {', '.join(short_ids)}: name one result")
    if len(problems) > 1:
        fail(f"{id_prefix!r} matches {len(problems)} trials: give more of the id")
