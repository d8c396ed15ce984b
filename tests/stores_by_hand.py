"""These functions put autotuners' results into a store without a search, for the tests of what can be shipped."""

import json
import os
import time

import pytest
import triton

from support import tunepool_command
from tunepool.protocol.types import Outcome, Problem, Status, digest
from tunepool.runtime.host import env
from tunepool.store.records import (
    AUDIT,
    AutotunerDescription,
    Description,
    Record,
    SaveRecord,
    SaveWinner,
    TritonCacheEntry,
)
from tunepool.store.store import Store
from tunepool.store.winners import FOLDER, RESULT, Winners

H100 = "NVIDIA H100 80GB HBM3"
HALF = {"x": "torch.float16"}


def config(block, **values):
    return {"BLOCK": block, "num_warps": 4, "num_ctas": 1, "num_stages": 3} | values


def add_result(home, size, *winners, failed=(), status=Status.WRONG_RESULT, **fields):
    """Store a result for the key `size`, as the one that was used last, and return its id.

    The winners, oldest first, and the failed configs are given by their BLOCK. `fields` replace those of the
    `AutotunerDescription`, or are the `name`, `model`, `triton`, `timer`, `verified` or whole `description`.
    """
    name = fields.pop("name", "scale")
    model = fields.pop("model", H100)
    version = fields.pop("triton", env.own_versions().triton)
    identity = digest(name, model, version, repr(size), repr(fields), fields.pop("timer", ""))
    verified = fields.pop("verified", "majority")
    key = (size, "torch.float16")
    problem = Problem(identity, name, repr(key), model, "autotune", version)
    trials = {digest(repr(block)): block for block in (*winners, *failed)}
    listed = [str(triton.Config({"BLOCK": block})) for block in trials.values()]
    autotuner = {
        "module": "lib.ops",
        "source": "source",
        "build": "build",
        "dtypes": HALF,
        "tritons_key": list(key),
        "classes": ["triton.runtime.autotuner.Autotuner"],
        "has_own_loop": False,
        "has_pre_hook": False,
        "is_plain": True,
        "cache_entry": TritonCacheEntry("sm90", "kernel", "[]", str(key), listed),
    }
    configs = {trial: config(block) for trial, block in trials.items()}
    if "description" in fields:
        description = fields["description"]
    else:
        description = Description({"size": size}, configs, AutotunerDescription(**autotuner | fields))
    changes = []
    for trial, block in trials.items():
        outcome = Outcome(status) if block in failed else Outcome(Status.OK, samples=(5.0,))
        changes.append(SaveRecord(problem, Record(trial, "", f"BLOCK: {block}", outcome)))
        if block in winners:
            changes.append(SaveWinner(problem, trial, trial))
            Winners(home, identity).publish(trial, {RESULT: json.dumps({"verified": verified}).encode()})
    with Store(home, pytest.fail).opened("write", create=True) as database:
        database.apply(changes)
        if description is not None:
            database.describe(problem, description)
    if winners:
        os.utime(home / FOLDER / identity, (time.time(), time.time()))  # the file system's own clock is coarse
    return identity


def add_audit(home, launch, outcomes, *, name="scale", model=H100, origin=AUDIT):
    """Store the audit of one launch, which has these outcomes by BLOCK, and return its id."""
    origin = f"{origin}/build/signature"
    problem = Problem(digest(name, launch, model), name, launch, model, origin, env.own_versions().triton)
    records = [Record(digest(repr(block)), "", f"BLOCK: {block}", outcome) for block, outcome in outcomes.items()]
    with Store(home, pytest.fail).opened("write", create=True) as database:
        database.apply([SaveRecord(problem, record) for record in records])
        database.describe(problem, Description(launch, {digest(repr(block)): config(block) for block in outcomes}))
    return problem.id


def export(home, target, form, *arguments, status=0):
    """Run `tunepool results export`, and return all that it prints."""
    return tunepool_command(home, "results", "export", target, "--format", form, *arguments, status=status)
