"""The command `tunepool results prune` shortens a kernel's list of configs."""

import math
from collections import Counter
from typing import Annotated

import typer

from tunepool.cli.chosen import home_store, on_gpu
from tunepool.cli.output import USAGE_ERROR, JsonOption, exit_on_store_error, fail, print_json, warn
from tunepool.runtime.host import env
from tunepool.store.overview import last_used_by_a_program
from tunepool.text import counted, printable


@exit_on_store_error()
def prune(
    kernel: Annotated[str, typer.Argument(help="The kernel's name, or module.name if several have that name.")],
    within: Annotated[
        float, typer.Option(metavar="PERCENT", help="Let each key be this much slower than its best.")
    ] = 3,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Use only the times of this GPU model. A part of its name will do."),
    ] = None,
    one_list: Annotated[bool, typer.Option("--one-list", help="Print one list for all GPU models.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Print the fewest configs that keep every stored key of a kernel close to its best time, as Python to paste."""
    # The other commands should not wait for these imports.
    from tunepool.reports import pruned_text, pruning
    from tunepool.reports.measured import read_result

    if not 0 <= within < math.inf:
        fail("--within must be a number of percent, 0 or more", USAGE_ERROR)
    store = home_store()
    with store.opened("read") as database:
        problems = [problem for problem in database.problems() if problem.name in (kernel, kernel.rpartition(".")[2])]
        related = [
            read_result(database, each, last_used_by_a_program(database, store.folder, each)) for each in problems
        ]
    chosen = [result for result in related if kernel in (result.problem.name, result.kernel) and not result.is_audit]
    if not chosen:
        others = sorted({result.kernel for result in related if not result.is_audit})
        hint = f". It has {', '.join(others)}" if others else ". `tunepool results list` shows those that have"
        fail(printable(f"no kernel called {kernel!r} has been tuned in {env.home()}{hint}"))
    if gpu is not None:
        problems = on_gpu([result.problem for result in chosen], gpu)
        chosen = [result for result in chosen if result.problem in problems]

    lists = pruning.prune(chosen, related, within / 100, one_list)
    left_out = Counter(
        (result.kernel, result.problem.model, reason) for each in lists for result, reason in each.left_out.items()
    )
    for (name, model, reason), count in left_out.items():
        warn(printable(f"left out {counted(count, 'result')} of {name} on {model}: {reason}"))
    lists = [each for each in lists if each.keys]
    if not lists:
        fail(printable(f"no result of {kernel} can be used, so there is nothing to prune"))
    if as_json:
        print_json([pruned_text.as_json(each) for each in lists])
    else:
        typer.echo("\n\n".join("\n".join(map(printable, pruned_text.as_python(each))) for each in lists))
