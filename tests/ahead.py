"""A kernel whose winner is known for each size, and ways to launch it with and without a search."""

import inspect
import linecache

import torch
import triton
import triton.language as tl

import tunepool


def favour(x, size, FOR: tl.constexpr, SLOW: tl.constexpr, ADDS: tl.constexpr):
    """Add ADDS to the first element. That is quick only if the size is the one that the config is FOR."""
    tl.static_assert(FOR > 0)
    if size != FOR:
        for _ in range(SLOW):
            tl.atomic_add(x, 0.0)
    tl.atomic_add(x, ADDS)


def config_for(size, device, adds=1.0, slow_on_a_cpu=40):
    return triton.Config({"FOR": size, "SLOW": slow_on_a_cpu if device == "cpu" else 3000, "ADDS": adds})


def named(name):
    """Return `favour` as a kernel with a name of its own, so that its results stay apart from those of other tests."""
    source = inspect.getsource(favour).replace("favour", name)
    file = f"{name} of {__name__}"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = {"__name__": __name__, "tl": tl}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])


def tuner_of(kernel, configs, **options):
    return tunepool.autotune(configs, ["size"], **options)(kernel)


def choice_of(tuner, size, device):
    """Launch the kernel once, check its result, and return the size that its config is for."""
    x = torch.zeros(1, device=device)
    tuner[(1,)](x, size)
    assert x.item() == 1
    return tuner.best_config.kwargs["FOR"]
