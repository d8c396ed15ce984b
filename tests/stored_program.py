"""The program that wrote the stores `data/store_5f47eb7.zip` and `data/store_52ac450.zip`, with those commits.

It prints each search's winner, and whether it has started a pool.

Its functions are part of the stored ids, so they must not be edited. What else an id takes from the host is fixed here.
"""

import enum
import functools
import json
import sys
import time
from dataclasses import dataclass

import psutil
import torch
import triton
import triton.language as tl

import simulated_gpu
import tunepool
from tunepool.pool import local

NAPS = {"fast": 0, "slow": 0.02}


class Speed(enum.Enum):
    FAST = "fast"
    SLOW = "slow"


@dataclass(frozen=True)
class Tile:
    speed: Speed
    rows: int = 8


def add_one(x, size, BLOCK: tl.constexpr, STRAY: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.atomic_add(x + STRAY + offsets, 1.0, mask=offsets < size)


def double(tile, x):
    time.sleep(NAPS[tile.speed.value])
    return x * 2


def ones(size, dtype):
    return (torch.ones(size, dtype=dtype),)


def interpreted():
    configs = [triton.Config({"BLOCK": block, "STRAY": stray}) for block, stray in [(16, 1 << 40), (16, 0), (32, 0)]]
    kernel = tunepool.autotune(configs, key=["size"], reset_to_zero=["x"])(triton.jit(add_one))
    kernel[(1,)](torch.ones(16), 10)
    return kernel.best_config.kwargs


def callables():
    tiles = [Tile(Speed.SLOW), Tile(Speed.FAST)]
    tuned = tunepool.tune(double, tiles, (torch.ones(4),), key="tune", check=tunepool.Check(lambda x: x + x))
    cases = {size: functools.partial(ones, size=size, dtype=torch.float16) for size in (2, 3)}
    swept = tunepool.sweep(double, tiles, cases, key="sweep", time_budget=600)
    built = tunepool.tune(lambda files: time.sleep(NAPS[files["name"].decode()]), ["slow", "fast"], build=build, key=1)
    return [result.best.config.speed.value for result in (tuned, *swept.values())] + [built.built["name"].decode()]


def build(name):
    return tunepool.Files(name=name.encode())


def compiled():
    simulated_gpu.plug_in()
    configs = [triton.Config({"BLOCK": 16, "STRAY": 0}, num_warps=warps) for warps in (4, 1)]
    kernel = tunepool.autotune(configs, key=["size"])(simulated_gpu.jit(add_one))
    kernel[(1,)](torch.zeros(16), 10)
    return kernel.best_config.num_warps


def once(launch, quantiles):
    launch()
    return [1.0] * 3


def zero_first(arguments, reset_only=False):
    arguments["x"].zero_()


def hooked():
    configs = [triton.Config({"BLOCK": block, "STRAY": 0}, pre_hook=zero_first) for block in (32, 16)]
    kernel = tunepool.autotune(configs, key=["size"], do_bench=once)(triton.jit(add_one))
    kernel[(1,)](torch.ones(16), 10)
    return kernel.best_config.kwargs


def sampled():
    x = torch.zeros(16)
    result = tunepool.compat.autotune_launch(
        None,
        lambda block: (1,),
        triton.jit(add_one),
        lambda block: (x, 10, block, 0),
        search_space=[16, 32, 64, 128, 256, 512],
        max_iter=2,
        seed=5,
    )
    return sorted(block for block, _ in result.tuning_record)


class Backwards(tunepool.Strategy):
    def ask(self, case, count):
        return reversed(list(self.scope.space))


def build_a_function(name):
    if name == "huge":
        raise tunepool.TooLarge(name)
    return functools.lru_cache(lambda: name), tunepool.Files(name=b"")


def nap(built):
    time.sleep(NAPS[built[0]()])


def pickled():
    names = ["slow", "fast", "huge"]
    result = tunepool.tune(nap, names, build=build_a_function, key=2, strategy=Backwards(), max_trials=3, race=False)
    name_of, files = result.built
    return [name_of(), type(files) is tunepool.Files]


if __name__ == "__main__":
    local._processor = lambda: "any"
    torch.__version__, triton.__version__ = "2.13.0", "3.9.0"
    winners = globals()[sys.argv[1]]()
    print(json.dumps([winners, "pool" if psutil.Process().children() else "no pool"]))
