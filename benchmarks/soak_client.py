"""One client of `soak.py`. It searches until it is told to stop, and after it is killed takes up the same search.

For each finished search it adds a line of JSON to its own file, with whatever it has found wrong.
"""

import argparse
import functools
import itertools
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import tunepool
from faults import ANY_DEVICE_FAULTS, BUILD_FAULTS, GPU_ONLY_FAULTS, LAUNCH_FAULTS

SOUND = "sound"
EXPECTED_STATUS = {SOUND: "ok"} | {kind: fault.status for kind, fault in (BUILD_FAULTS | LAUNCH_FAULTS).items()}
FAULTS_BY_DEVICE = {
    "cpu": [*BUILD_FAULTS, *ANY_DEVICE_FAULTS],
    "cuda": [*GPU_ONLY_FAULTS, *GPU_ONLY_FAULTS, "past the end", "wrong"],
}
FAULTING_SEARCHES_ON_A_GPU = 2  # a shared GPU should see only dozens of faults
SHARED_EVERY = 4  # so often, the clients of one group ask for the same search
TIMEOUT_SECONDS = 3
MAY_RUN_AGAIN = {"error", "out_of_memory", "wrong_result"}  # the store does not rule out a config with such a status

Config = tuple[int, str]  # its number, and SOUND or the name of a fault


def note_fault(fault_log: str, kind: str) -> None:
    with open(fault_log, "a") as file:
        print(kind, file=file)


def build(fault_log: str, config: Config) -> Config:
    _, kind = config
    if kind in BUILD_FAULTS:
        note_fault(fault_log, kind)
        BUILD_FAULTS[kind].cause()
    return config


def double(fault_log: str, config: Config, x: torch.Tensor, y: torch.Tensor) -> None:
    """Do the work, and then fault or wait. A faulting config is thus the fastest, and would win if it got through."""
    number, kind = config
    torch.mul(x, 2, out=y)
    if kind != SOUND:
        note_fault(fault_log, kind)
        LAUNCH_FAULTS[kind].cause(x, y)
    elif y.is_cuda:
        torch.cuda._sleep(100_000 * (1 + number))
    else:
        time.sleep((1 + number) / 1000)


def reference(x: torch.Tensor, y: torch.Tensor) -> None:
    y.copy_(x + x)


def make_space(name: str, device: str, configs: int, with_faults: bool) -> list[Config]:
    """Return the space of the search with this name. With faults, a fifth of its configs have one."""
    rng = random.Random(name)
    faulting = configs // 5 if with_faults else 0
    kinds = rng.sample(FAULTS_BY_DEVICE[device], faulting) + [SOUND] * (configs - faulting)
    return list(enumerate(rng.sample(kinds, configs)))


def errors_in(result: tunepool.Result, space: list[Config]) -> Iterator[str]:
    tried = [trial.config for trial in result.trials]
    if tried != space:
        yield f"a trial is lost or doubled: {tried}"
    for trial in result.trials:
        _, kind = trial.config
        passed_by_luck = kind == "wrong at times" and trial.status == "ok"  # it must still not win
        # A config that hangs is in flight for seconds, so three kills of its pool can all meet it.
        is_given_up = EXPECTED_STATUS[kind].endswith("timeout") and trial.detail.startswith("not run again")
        if trial.status != EXPECTED_STATUS[kind] and not (passed_by_luck or is_given_up):
            yield f"{trial.config} is {trial.status}: {trial.detail}"
    _, winning_kind = result.best.config
    if winning_kind != SOUND or result.verified is None:
        yield f"{result.best.config} has won, verified by {result.verified}"


def search(name: str, space: list[Config], device: str, fault_log: Path, is_shared: bool) -> list[str]:
    """Run one search, and at times run it again from the store. Return what was wrong."""
    rng = random.Random(name)
    x = torch.arange(1.0, 1 + rng.choice([64, 4096, 1 << 18]), device=device)
    y = torch.zeros_like(x)
    tune = functools.partial(
        tunepool.tune,
        functools.partial(double, str(fault_log)),
        space,
        (x, y),
        build=functools.partial(build, str(fault_log)),
        key=name,
        check=tunepool.Check(rng.choice([reference, None])),
        timeout=TIMEOUT_SECONDS,
        compile_timeout=TIMEOUT_SECONDS,
    )
    errors = list(errors_in(tune(), space))
    if y.any():
        errors.append("the caller's tensor has changed")
    if not is_shared and rng.random() < 1 / 3:
        fault_log.write_text("")
        errors += errors_in(tune(), space)
        for kind in set(fault_log.read_text().splitlines()):
            if EXPECTED_STATUS[kind] not in MAY_RUN_AGAIN:
                errors.append(f"{kind!r} was known to be bad, and ran again")
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="the soak's folder")
    parser.add_argument("--name", required=True, help="names this client's own searches, and its file")
    parser.add_argument("--group", required=True, help="names the searches that it shares with another client")
    parser.add_argument("--device", choices=FAULTS_BY_DEVICE, required=True)
    parser.add_argument("--configs", type=int, required=True, help="how many each search has")
    options = parser.parse_args()
    finished = options.folder / f"{options.name}.jsonl"
    first = len(finished.read_text().splitlines()) if finished.exists() else 0
    for number in itertools.count(first):
        is_shared = number % SHARED_EVERY == SHARED_EVERY - 1
        name = f"{options.group if is_shared else options.name}-{number}"
        with_faults = options.device == "cpu" or number < FAULTING_SEARCHES_ON_A_GPU
        space = make_space(name, options.device, options.configs, with_faults)
        errors = search(name, space, options.device, options.folder / "faults" / name, is_shared)
        line = json.dumps({"name": name, "kinds": [kind for _, kind in space], "errors": errors})
        with finished.open("a") as file:
            file.write(line + "\n")
        if (options.folder / "stop").exists():  # checked last, so that no search is left unfinished
            return


if __name__ == "__main__":
    main()
