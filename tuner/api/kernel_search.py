"""The search for a kernel's config: record each one's launch, run the search, load the winner."""

import dataclasses
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tunepool.api.docket import Docket, Names
from tunepool.api.ranking import Obstacle, Ranking
from tunepool.api.site import Site
from tunepool.api.subject import Candidate, Outdated, Recorded
from tunepool.client.campaign import Campaign
from tunepool.client.conversation import NoWorker
from tunepool.client.course import Course
from tunepool.client.driver import Driver
from tunepool.client.plan import Conclusion, Plan
from tunepool.log import logger
from tunepool.options import GRAPH
from tunepool.protocol.errors import BadType
from tunepool.protocol.types import Blob, Job, Outcome, Status, quantiles_ms
from tunepool.results import NoValidConfig, Trial, label
from tunepool.runtime.check import Check
from tunepool.runtime.payload.arguments import find_raw_pointer, leaves_of
from tunepool.runtime.payload.code import CannotSend
from tunepool.runtime.payload.entries import Program, WorkloadPayload
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.payload.tensors import Exporter
from tunepool.runtime.payload.user_code import names_read_by
from tunepool.runtime.triton.launch import HookFailed, TimerFailed
from tunepool.runtime.triton.record import NeverLaunched
from tunepool.store.winners import FolderContents
from tunepool.strategies.space import Listed

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "MemoryError")
_CANNOT_ISOLATE = (CannotSend, NeverLaunched, torch.OutOfMemoryError)
FAILURES_AT_LAUNCH = (Status.CRASHED, Status.OUT_OF_BOUNDS, Status.WRONG_RESULT)


class KernelSearch:
    def __init__(
        self,
        site: Site,
        candidates: Sequence[Candidate],
        inputs: dict[str, Any],
        check: Check | None,
        imprint_of: Callable[[int], str],
        retries: bool = True,
    ) -> None:
        """`inputs` has all the tensors of the candidates, by the names of the kernel's arguments."""
        self._site, self._subject, self._candidates, self._inputs = site, site.subject, candidates, inputs
        self._options, self._retries = dataclasses.replace(site.options, check=check), retries
        self._recorder = site.subject.recorder(site.target)
        self._latest: Driver | None = None
        self._recordings: dict[int, Recorded] = {}
        self._docket = Docket(site.shelf, site.target is not None, imprint_of)
        self._docket.review(self._name_all)

    def recall(self, since: float) -> Ranking | None:
        """The result, if nothing has to run for it."""
        try:
            conclusion = self._driver(()).recall(since)
            return None if conclusion is None else self._loaded(conclusion)
        except (*_CANNOT_ISOLATE, Outdated):
            return None  # `run` will say why

    def run(self, leads: Sequence[Any] = ()) -> Ranking | Obstacle:
        """`leads` are the configs that have won for other keys."""
        try:
            return self._run(leads)
        except Outdated as error:
            logger.info("%s: searching again, since %s", self._subject.name, error)
        self._options = dataclasses.replace(self._options, force=True)
        try:
            return self._run(leads)
        except Outdated as error:
            return Obstacle(str(error), self._docket)

    def obstacle(self, cause: str, trusts_launches: bool = True) -> Obstacle:
        """Give up isolating the search. Without `trusts_launches`, a failure at launch in a worker bars no config."""
        self._name_all()
        known_bad = {
            index: Outcome(trial.status, trial.detail)
            for index, trial in self.trials.items()
            if trial.status.is_config_fault and (trusts_launches or trial.status not in FAILURES_AT_LAUNCH)
        }
        return Obstacle(cause, self._docket, known_bad)

    @property
    def trials(self) -> dict[int, Trial]:
        """Return the trials that have run or been recalled in the pool, by the index of their candidate."""
        return {} if self._latest is None else self._latest.trials

    def _run(self, leads: Iterable[Any]) -> Ranking | Obstacle:
        try:
            self._latest = self._driver(leads)
            conclusion = self._latest.run()
        except _CANNOT_ISOLATE as error:
            return self.obstacle(str(error))
        except NoWorker as error:
            # An error in the user's reference or `compare` is for the user to see.
            check = self._options.check
            runs_users_code = check is not None and (check.reference is not None or check.compare is not None)
            if runs_users_code and not any(words in error.reason for words in _OUT_OF_MEMORY):
                raise
            return self.obstacle(_last_words(error.reason))
        except NoValidConfig as error:
            if not (cause := next(filter(None, map(_kept_from_running, error.trials)), "")):
                raise
            return self.obstacle(cause)
        return self._loaded(conclusion)

    def _driver(self, leads: Iterable[Any]) -> Driver:
        site, subject = self._site, self._subject
        if (holder := find_raw_pointer(leaves_of(self._inputs), self._docket.on_gpu)) is not None:
            raise CannotSend(f"the argument {holder} holds raw addresses, which mean nothing in another process")
        inputs = Exporter(self._inputs, lambda name: f"the argument {name}", self._attributes_read())
        names, graph = tuple(subject.arg_names), self._options.timer == GRAPH
        compiled = site.target is not None and subject.tells_formats
        hook = None if site.target is None else subject.stages_hook()
        inputs.pack(hook, "Triton's add_stages_inspection_hook")
        program, check = Program(subject.shared), self._check(inputs)
        brief = WorkloadPayload(program, inputs.views(), names, check, site.timer, compiled, graph, hook)
        packed = inputs.pack(brief, "the kernel" if site.timer is None else "the kernel, or its do_bench,")

        def urgency(index: int) -> int:
            # With a user's timer a tie goes to the first in the list, as in Triton.
            return self._candidates[index].bulk if site.timer is None else 0

        def files_of(winner: int, artifacts: Mapping[str, Blob]) -> FolderContents:
            return self._recordings[winner].files(artifacts)

        space = Listed([candidate.config for candidate in self._candidates])
        course = Course(Campaign(space, self._options, stored=True, leads=leads, urgency=urgency), shelf=site.shelf)
        job_of = functools.partial(self._job, inputs)
        race = site.timer is None
        plan = Plan(site.shelf, inputs, packed, course, job_of, files_of, race, self._retries, outline_of=self._outline)
        return Driver(plan, site.venue, self._options)

    def _attributes_read(self) -> frozenset[str]:
        """A kernel sees only a tensor's address. Its Python attributes matter to the functions that a worker calls."""
        hooks = [candidate.hooks for candidate in self._candidates]
        return names_read_by((hooks, self._options.check, getattr(self._subject.shared, "pre_run_hooks", ())))

    def _loaded(self, conclusion: Conclusion) -> Ranking:
        installed = self._recordings[conclusion.winner].install(conclusion.files)
        self._docket.inputs_proven = conclusion.winner_ran
        timings, result = list(map(_timings(conclusion).get, range(len(self._candidates)))), conclusion.result
        return Ranking(conclusion.winner, timings, self._docket, result.trials, result.cache_hit, installed)

    def _check(self, inputs: Exporter) -> Check | None:
        """With the reference bound to the arguments, as the caller passed them."""
        if (check := self._options.check) is None:
            return None
        try:
            inputs.pack(check, "check")
        except CannotSend as error:
            raise BadType(str(error)) from error  # no reason to tune unchecked
        if check.reference is None:
            return check
        accepted = inspect.signature(check.reference).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        args = self._candidates[0].args
        names = [name for name in self._subject.arg_names[len(args) :] if takes_any or name in accepted]
        kwargs = {name: self._inputs[name] for name in names if name in self._inputs}
        # Triton takes no notice of autograd, which would forbid writing to a copy.
        return dataclasses.replace(check, reference=functools.partial(_without_grad, check.reference, args, kwargs))

    def _outline(self, index: int) -> Job | Outcome:
        try:
            self._record(index)
        except (NeverLaunched, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return Outcome(Status.ERROR, f"{type(error).__name__}: {error}")
        names = self._docket.names[index]
        return Job(names.trial, names.label, names.launch, Blob(b""), ())

    def _job(self, inputs: Exporter, index: int) -> Job | Outcome:
        if isinstance(job := self._outline(index), Outcome):
            return job
        recording = self._recordings[index]
        compiles = recording.compiles()
        entry = inputs.pack(recording.entry, f"the config {job.label}, or one of its hooks,")
        return dataclasses.replace(job, entry=entry, compiles=compiles)

    def _record(self, index: int) -> Recorded:
        if index not in self._recordings:
            recording = self._recorder(candidate := self._candidates[index])
            trial = fingerprint((candidate.values, *recording.identity))
            self._docket.names[index] = Names(trial, fingerprint(recording.extent), label(candidate.config))
            self._recordings[index] = recording
        return self._recordings[index]

    def _name_all(self) -> None:
        for index, candidate in enumerate(self._candidates):
            try:
                self._record(index)
            except Exception:  # if it is the config's own, its trial will meet the same error
                self._docket.names[index] = Names(fingerprint(candidate.values), "", label(candidate.config))


def _kept_from_running(trial: Trial) -> str:
    """Return why a trial failed, if being in a worker may have been the cause."""
    if trial.status is Status.OUT_OF_MEMORY:
        return "a worker ran out of memory"
    has_raised = trial.detail.startswith((HookFailed.__name__, TimerFailed.__name__))
    return trial.detail if trial.status is Status.ERROR and has_raised else ""


def _without_grad(reference: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    with torch.no_grad():
        return reference(*args, **kwargs)


def _last_words(reason: str) -> str:
    """Without the frames of a worker's traceback."""
    return "\n".join(line for line in reason.splitlines() if line and not line.startswith(("  ", "Traceback")))


def _timings(conclusion: Conclusion) -> dict[int, list[float]]:
    """Libraries take the least for the winner, and a config that left the race early may have read lower."""
    timings = {index: quantiles_ms(trial.samples) for index, trial in conclusion.trials.items()}
    best = timings[conclusion.winner]
    best[0] = min(best[0], sys.float_info.max)  # a user's timer may give infinity, which is also a failure's timing
    if min(timings.values()) is not best:
        for timing in timings.values():
            if timing is not best:
                timing[0] = max(timing[0], math.nextafter(best[0], math.inf))
    return timings
