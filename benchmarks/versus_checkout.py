"""Time the four warm searches with this checkout of tunepool and with another, taking turns. Needs a GPU."""

import argparse
import itertools
import os
import shutil
import statistics
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import tunepool
from harness import (
    ROOT,
    Child,
    argument_parser,
    describe_machine,
    fresh_environment,
    print_table,
    require_gpu,
    scratch_folder,
    wait_for_parent,
)
from searches import prepare_process, time_search, wait_for_standby, wait_for_workers
from workloads import WORKLOADS, get_workload

FIRST = "A process's first search"
LATER = "A later search"

Times = dict[tuple[str, str, str], list[float]]  # seconds, by FIRST or LATER, checkout and workload


def search_all(names: list[str], packages: str, tiny: bool) -> dict:
    """Tune the workloads in the given order, and return the seconds of each. This runs in a child."""
    assert Path(tunepool.__file__).is_relative_to(packages), f"tunepool was imported from {tunepool.__file__}"
    wait_for_parent()
    prepare_process()
    workloads = {name: get_workload(name, tiny) for name in names}
    inputs = {name: workload.make_inputs() for name, workload in workloads.items()}
    seconds = {}
    with tunepool.Pool():
        wait_for_workers()
        wait_for_standby()
        for name, workload in workloads.items():
            seconds[name] = time_search(tunepool.autotune, workload, inputs[name], workload.configs())["seconds"]
    return {"seconds": seconds}


def install(checkout: Path, folder: Path) -> Path:
    """Lay out a checkout's packages in the folder, as installing it would, and return the folder."""
    shutil.copytree(checkout / "tuner", folder / "tunepool")
    for part in ("protocol", "runtime", "worker"):
        if (checkout / part).is_dir():  # older checkouts have no runtime/
            shutil.copytree(checkout / part, folder / "tunepool" / part)
    return folder


def compare(options: argparse.Namespace, scratch: Path) -> Times:
    packages = {"other": install(options.other, scratch / "other"), "this": install(ROOT, scratch / "this")}

    def start(checkout: str, names: list[str]) -> Child:
        environment = fresh_environment(scratch, "binaries")
        folder = str(packages[checkout])
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, environment.get("PYTHONPATH")]))
        return Child(search_all, environment, names=names, packages=folder, tiny=options.tiny)

    names = list(WORKLOADS)
    if options.tiny:
        orders = [names]
    else:
        orders = [names[first:] + names[:first] for first in range(len(names))] * options.rounds
        for checkout in packages:  # these runs only fill the caches of binaries and bytecode
            with start(checkout, names) as child:
                child.result()

    turns = list(itertools.product(orders, packages))
    times = defaultdict(list)
    with ExitStack() as stack:
        children = (stack.enter_context(start(checkout, order)) for order, checkout in turns)
        upcoming = next(children)
        for order, checkout in turns:
            child = upcoming
            # The next child starts now and then waits, so that its imports overlap with this one's start-up.
            upcoming = next(children, None)
            for name, seconds in child.result()["seconds"].items():
                kind = FIRST if name == order[0] else LATER
                times[kind, checkout, name].append(seconds)
    return times


def report(times: Times) -> None:
    print(describe_machine())
    for kind in (FIRST, LATER):
        names = [name for name in WORKLOADS if (kind, "this", name) in times]
        seconds = {}
        for checkout in ("other", "this"):
            medians = [statistics.median(times[kind, checkout, name]) for name in names]
            seconds[checkout] = [*medians, statistics.geometric_mean(medians)]
        changes = [this / other - 1 for this, other in zip(seconds["this"], seconds["other"], strict=True)]
        rows = [
            ["The other checkout", *(f"{each:.3f} s" for each in seconds["other"])],
            ["This checkout", *(f"{each:.3f} s" for each in seconds["this"])],
            ["Change", *(f"{each:+.1%}" for each in changes)],
        ]
        print_table([kind, *names, "Geometric mean"], rows)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--rounds", type=int, default=3, help="how often each workload is a process's first")
    options = parser.parse_args()
    if not (options.other / "tuner").is_dir():
        parser.error(f"{options.other} is not a checkout of tunepool")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    require_gpu(options.tiny)
    with scratch_folder() as scratch:
        report(compare(options, scratch))


if __name__ == "__main__":
    main()
