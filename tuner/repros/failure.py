"""This module finds what the store knows of a failed trial, and the saved launch that has its inputs."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunepool.coordinator.vote import disputes
from tunepool.protocol.errors import BadValue
from tunepool.protocol.types import COMPILE_FAILURES, Outcome, Problem, Status
from tunepool.recordings import kept
from tunepool.recordings.folder import Recording, SavedLaunch
from tunepool.store.records import Description, Record, front_end_of, is_audit
from tunepool.store.store import Store


@dataclass(frozen=True)
class Failure:
    """A Failure is one failed trial, with the other trials of its problem."""

    problem: Problem
    description: Description
    record: Record
    others: list[Record]

    @property
    def outcome(self) -> Outcome:
        return self.record.outcome

    @property
    def is_audited(self) -> bool:
        return self.description.autotuner is None

    @property
    def is_compile_only(self) -> bool:
        """Return whether an audit has compiled the config for a GPU that it did not have."""
        return self.is_audited and self.arch is not None

    @property
    def arch(self) -> int | None:
        """Return the GPU for which the config was compiled, as 80 for sm_80, if the store says so."""
        autotuner = self.description.autotuner
        if autotuner is None:
            found = re.fullmatch(r"sm_(\d+)", self.problem.model)
        else:
            found = re.search(r"-(\d+)\Z", autotuner.cache_entry.backend if autotuner.cache_entry else "")
        return int(found[1]) if found else None

    @property
    def is_the_compilers(self) -> bool:
        """Return whether the failure came before any launch, so that it needs no values of the inputs."""
        return self.outcome.status in COMPILE_FAILURES or self.is_compile_only

    @property
    def is_in_the_outputs(self) -> bool:
        return self.outcome.status in (Status.WRONG_RESULT, Status.OK)

    def values_of(self, record: Record) -> dict[str, Any] | None:
        return self.description.configs.get(record.trial)

    def to_compare_with(self) -> list[Record]:
        """Return the trials whose outputs show this one's to be wrong, beginning with the most similar config.

        A trial that has not been rejected may still be on one side of a vote that no side has won.
        """
        passed = [record for record in self.others if record.outcome.status is Status.OK]
        if self.outcome.status is Status.OK:
            sides = [side for each in _disputes([self.record, *passed]).values() for side in each]
            allies = [side for side in sides if self.record in side]
            passed = [record for record in passed if any(record not in side for side in allies)]
        own = self.values_of(self.record) or {}

        def distance(record: Record) -> tuple[int, str]:
            values = self.values_of(record) or {}
            return sum(values.get(name) != value for name, value in own.items()), record.label

        return sorted(passed, key=distance)

    def undecided_outputs(self) -> list[str]:
        """Return the outputs on which the configs that have passed disagree too, such as scratch buffers."""
        if self.outcome.status is Status.OK:
            return []
        disputed = _disputes([record for record in self.others if record.outcome.status is Status.OK])
        return [output for output in disputed if not re.search(rf"\b{re.escape(output)}: ", self.outcome.detail)]


def _disputes(records: list[Record]) -> dict[str, list[list[Record]]]:
    """Return the sides of each output on which the trials disagree."""
    results = {number: record.outcome.output_checks for number, record in enumerate(records)}
    found = {}
    for output, sides in disputes(results).items():
        found[output] = [[records[number] for number in side] for side in sides]
    return found


def find_failure(store: Store, problem: Problem, trial: str) -> Failure:
    """Return the failure of the trial with this whole id. Raise `BadValue` if no reproducer can be written for it."""
    with store.opened("read") as database:
        stored = database.load(problem.id)
        description = database.description(problem.id)
    front_end = front_end_of(problem)
    is_audited = is_audit(problem)
    if not is_audited and front_end not in ("", "autotune"):
        raise BadValue(
            f"{problem.name} is a result of `{front_end}`. Reproducers are written only for Triton kernels that were "
            "tuned by an autotuner or were audited, since only those launches can be recorded"
        )
    latest = {record.trial: record for record in stored.records_by_precedence()}
    if trial not in latest:
        raise BadValue(f"{problem.name} has no finished trial with the id {trial!r}")
    if description is None or trial not in description.configs or not (is_audited or description.autotuner):
        raise BadValue(
            f"the store does not have the values of this config of {problem.name}. If it is a Triton kernel, "
            "tune it again with TUNEPOOL_FORCE=1, or run `tunepool audit -- COMMAND`"
        )
    record = latest.pop(trial)
    failure = Failure(problem, description, record, list(latest.values()))
    if not record.outcome.status.is_failure and not (is_audited and failure.to_compare_with()):
        raise BadValue(f"{record.label} of {problem.name} has not failed, so there is nothing to reproduce")
    return failure


def candidate_launches(store: Store, failure: Failure, folder: Path | None) -> list[tuple[Recording, SavedLaunch]]:
    """Return the saved launches that may have the failure's inputs, the likeliest first, or raise `BadValue`."""
    problem = failure.problem
    if folder is None:
        found = kept.launches_of(store.folder, problem.id)
        missing = f"the inputs of {problem.name} were not kept"
    else:
        recording = Recording(folder.expanduser().absolute())
        found = [(recording, launch) for launch in recording.launches().values() if launch.name == problem.name]
        # The problem's id changes with the GPU's model and with Triton. The caller then compares the keys.
        found = [each for each in found if each[1].problem == problem.id] or found
        missing = f"{recording.path} has no launch of {problem.name} with its inputs"
    found = [each for each in found if failure.is_the_compilers or not each[1].is_variant]
    if not found:
        raise BadValue(f"{missing}. {how_to_record(failure)}")
    return sorted(found, key=lambda each: (each[1].is_variant, -each[1].recorded_at))


def how_to_record(failure: Failure) -> str:
    """Return the sentences that tell a user how to get the inputs of a failure."""
    record = "`TUNEPOOL_FORCE=1 tunepool run --record DIR -- COMMAND`, and give `--recording DIR` here"
    if failure.is_audited:
        return f"Run the audit again, which keeps the inputs of each finding. Or record them with {record}"
    return f"Record them with {record}. Or run `tunepool audit --repros DIR -- COMMAND`"
