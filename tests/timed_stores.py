"""These functions put results with chosen times into a store, for the tests of `results prune` and `results diff`."""

import pytest
import triton

from stores_by_hand import H100, HALF
from tunepool.protocol.types import Outcome, Problem, Status, digest
from tunepool.results import label
from tunepool.store.records import (
    AUDIT,
    CLEAN_AUDIT,
    AutotunerDescription,
    Description,
    LaunchScope,
    Record,
    SaveRecord,
    SaveWinner,
)
from tunepool.store.store import Store
from tunepool.strategies.space import parameters_of
from tunepool.tables.loader import plain

DEFAULTS = {
    "name": "scale",
    "model": H100,
    "triton": "3.6.0",
    "origin": "autotune",
    "module": "lib.ops",
    "source": "source",
    "dtypes": HALF,
    "has_pre_hook": False,
    "is_plain": True,
    "is_described": True,
    "winner": None,  # a BLOCK; by default the fastest wins
    "compile_seconds": {},
    "config_of": lambda block: triton.Config({"BLOCK": block}),
    "ruled_out": (),
    "call": "",  # it changes only the id
}


def build_of(**fields):
    fields = DEFAULTS | fields
    return digest(*(fields[name] for name in ("module", "source", "triton", "model")))


def add_times(home, size, outcomes, **fields):
    """Store a result for the key `size`, as the one that was used last, and return its id.

    `outcomes` has for each BLOCK a status, a list of samples, or a time that is sampled 30 times.
    """
    assert fields.keys() <= DEFAULTS.keys()
    fields = DEFAULTS | fields
    build = build_of(**fields)
    origin = fields["origin"]
    key = repr((size, *fields["dtypes"].values()))
    identity = digest(build, fields["name"], key, origin, fields["call"])
    problem = Problem(identity, fields["name"], key, fields["model"], origin, fields["triton"])
    records = {}
    configs = {}
    for block, outcome in outcomes.items():
        config = fields["config_of"](block)
        trial = digest(build, repr(block))
        configs[trial] = plain(parameters_of(config))
        seconds = fields["compile_seconds"].get(block, 0)
        scope = LaunchScope.RULED_OUT if block in fields["ruled_out"] else LaunchScope.ANY
        records[block] = Record(trial, scope, label(config), _outcome(outcome), compile_seconds=seconds)
    changes = [SaveRecord(problem, record) for record in records.values()]
    times = {block: record.outcome.time_us for block, record in records.items() if record.outcome.samples}
    if times:
        winner = records[fields["winner"] or min(times, key=times.get)]
        changes.append(SaveWinner(problem, digest(*configs), winner.trial))
    autotuner = AutotunerDescription(
        **{name: fields[name] for name in ("module", "source", "dtypes", "has_pre_hook", "is_plain")},
        build=build,
        tritons_key=[size],
        classes=[],
        has_own_loop=False,
        cache_entry=None,
    )
    with Store(home, pytest.fail).opened("write", create=True) as database:
        database.apply(changes)
        if fields["is_described"]:
            earlier = database.description(identity)
            configs |= earlier.configs if earlier else {}
            database.describe(
                problem, Description({"size": size}, configs, autotuner if origin == "autotune" else None)
            )
    return identity


def add_audit(home, size, statuses, disagree=False, signature="aligned", **fields):
    """Store an audit of one launch, with a status for each BLOCK, and return its id.

    Every status but "ok" is a finding, and `disagree` makes one of those too.
    """
    is_clean = set(statuses.values()) == {"ok"} and not disagree
    origin = f"{CLEAN_AUDIT if is_clean else AUDIT}/{build_of(**fields)}/{signature}"
    ruled_out = [block for block, status in statuses.items() if status != "ok" and "ok" in statuses.values()]
    return add_times(home, size, statuses, origin=origin, ruled_out=ruled_out, **fields)


def _outcome(given):
    if isinstance(given, str):
        return Outcome(Status(given), detail="" if given == "ok" else f"why it was {given}")
    return Outcome(Status.OK, samples=tuple(given) if isinstance(given, list) else (float(given),) * 30)
