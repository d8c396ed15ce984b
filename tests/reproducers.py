"""Ways to record a launch, to give it failures without a search, and to run a reproducer quickly."""

import importlib.util
import os
import runpy
import sys

import pytest
import torch

from support import in_a_fork
from tunepool.protocol.types import Device, Outcome, Problem, Status
from tunepool.recordings import kept
from tunepool.recordings.folder import Recording
from tunepool.recordings.loading import load
from tunepool.repros.writing import write_repro
from tunepool.search import misses
from tunepool.search.sweep import Sweep
from tunepool.store.records import Description, Record, SaveRecord
from tunepool.store.store import Store
from tunepool.strategies.space import parameters_of
from tunepool.tables.loader import plain

PASSED = Outcome(Status.OK)
WRONG = Outcome(Status.WRONG_RESULT, "disagrees with a majority")


class Case:
    """A Case is a recording and a store in one folder."""

    def __init__(self, folder):
        self.folder = folder
        self.recording = Recording(folder / "job")
        self.store = Store(folder / "home", pytest.fail)

    def record(self, launch):
        """Call a function that launches an autotuned kernel. Only its first config is run."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TUNEPOOL_RECORD", str(self.recording.path))
            patch.setenv("TUNEPOOL_FORCE", "1")
            launch()
        misses.summarize()

    def store_outcomes(self, *outcomes, target=None, noted=True, deadline=None, **fields):
        """Store an outcome for each config of the last launch, as a search would. `fields` are its problem's."""
        saved = list(self.recording.launches().values())[-1]
        loaded = load(self.recording, saved)
        workload = loaded.workload(loaded.options, loaded.buckets)
        device = Device("", saved.model, target)
        prepared = workload.prepare(device, Sweep(workload, loaded.space, loaded.options), [])
        prepared.identify_all()
        own = {"id": saved.problem, "key": saved.key, "model": saved.model, "origin": "autotune"}
        self.problem = Problem(name=saved.name, triton=saved.triton, **own | fields)
        ids = [prepared.trial_ids[position] for position in range(len(outcomes))]
        self.trials = [each.trial_hash for each in ids]
        key, autotuner = workload.describe(device, loaded.space)
        configs = dict(zip(self.trials, plain(list(map(parameters_of, loaded.space))), strict=False))
        records = [
            Record(each.trial_hash, each.launch_hash, each.label, outcome, deadline)
            for each, outcome in zip(ids, outcomes, strict=True)
        ]
        with self.store.opened("write", create=True) as database:
            database.apply([SaveRecord(self.problem, record) for record in records])
            is_audit = self.problem.origin.startswith("audit")
            database.describe(self.problem, Description(plain(key), configs, None if is_audit else autotuner))
        if noted:
            kept.note(self.store.folder, self.problem.id, self.recording, saved.id)

    def write(self, position=-1, recording=None):
        return write_repro(self.store, self.problem, self.trials[position], self.folder / "repro", recording)


def run(script, *arguments, before=lambda: None):
    """Run a script in a fork, which has imported torch already. Return its exit status and what it has printed."""
    printed = script.with_name("printed")

    def main():
        sys.argv = [str(script), *arguments]
        sys.path.insert(0, str(script.parent))
        torch.set_num_threads(1)  # the threads of this process do not survive the fork
        sys.dont_write_bytecode = True
        with printed.open("w") as sys.stdout, open(script.with_name("errors"), "w") as sys.stderr:
            before()
            try:
                runpy.run_path(str(script), run_name="__main__")
            except SystemExit as end:
                status = end.code
        os._exit(status)

    status = in_a_fork(main)
    print(script.with_name("errors").read_text())
    return status, printed.read_text()


def edit(script, old, new):
    text = script.read_text()
    assert old in text
    script.write_text(text.replace(old, new))


def module_of(path, source):
    """Write a module, and import it without adding it to `sys.modules`."""
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
