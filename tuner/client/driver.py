"""The one search driver, behind every front end."""

import math
import os
import sys
import uuid
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from tunepool.client.daemon import import_path
from tunepool.client.pool import Pool, Venue
from tunepool.client.progress import Progress, logger
from tunepool.client.results import Result, Trial, no_valid_config
from tunepool.protocol import messages as m
from tunepool.protocol import settings
from tunepool.protocol.digest import digest
from tunepool.protocol.identity import fingerprint
from tunepool.protocol.jobs import Blob, Checking, Device, Environment, Job, Outcome, Problem, Status
from tunepool.protocol.lifetime import POLL_SECONDS
from tunepool.protocol.payload.check import DEFAULT_CHECK, Check
from tunepool.protocol.payload.memory import Exporter
from tunepool.protocol.transport import Connection

_PROCESS = uuid.uuid4().hex
_GOODBYE_SECONDS = 10  # it may be queued behind the inputs


@dataclass(frozen=True)
class Options:
    """The options that every front end takes."""

    timeout: float = 30
    compile_timeout: float = 120
    force: bool = False
    pool: Pool | None = None
    check: Check | None = DEFAULT_CHECK

    def __post_init__(self) -> None:
        for name in ("timeout", "compile_timeout"):
            seconds = getattr(self, name)
            if isinstance(seconds, bool) or not isinstance(seconds, int | float):
                raise TypeError(f"{name} must be a number of seconds, not {seconds!r}")
            if not 0 < seconds < math.inf:
                raise ValueError(f"{name} must be a positive, finite number of seconds, not {seconds!r}")
        if self.pool is not None and not isinstance(self.pool, Pool):
            raise TypeError(f"pool must be a tunepool.Pool, not {type(self.pool).__name__}")
        if self.check is not None and not isinstance(self.check, Check):
            raise TypeError(f"check must be a tunepool.Check, or None for no checks, not {self.check!r}")

    @property
    def ignores_store(self) -> bool:
        return bool(self.force) or settings.force()


@dataclass(frozen=True)
class Plan:
    """A search, reduced to data."""

    name: str
    key: str
    identity: str | None  # of all but the config and the device; None to leave the store out
    inputs: Exporter
    brief: Blob
    configs: Sequence[Any]
    # Each config's index with its job, or with an Outcome where no job could be made. Each is sent as it comes.
    jobs: Iterable[tuple[int, Job | Outcome]]
    wants_artifacts: bool = False
    race: bool = True


@dataclass(frozen=True)
class Conclusion:
    result: Result
    winner: int
    artifacts: dict[str, Blob]


class NoWorker(RuntimeError):
    """No worker could start, or take the inputs. It is no config's doing."""

    def __init__(self, name: str, reason: str, outcomes: dict[int, Outcome] | None = None) -> None:
        super().__init__(name, reason)
        self.reason = reason
        self.outcomes = outcomes or {}  # those that were known by then

    def __str__(self) -> str:
        return f"cannot tune {self.args[0]}: {self.reason}"


def problem_id(identity: str, device: Device) -> str:
    return digest(identity, device.model, device.timing_method)


def run_search(plan: Plan, venue: Venue, options: Options) -> Conclusion:
    return _Driver(plan, venue, options).run()


class _Driver:
    def __init__(self, plan: Plan, venue: Venue, options: Options) -> None:
        self._plan, self._venue, self._options = plan, venue, options
        self._id = uuid.uuid4().hex
        self._config_of_job: list[int] = []
        self._outcomes: dict[int, Outcome] = {}
        self._failed: set[int] = set()
        self._progress = Progress(plan.name, venue.devices[0].model, len(plan.configs))

    def run(self) -> Conclusion:
        request = self._request()
        connection = Connection(self._venue.daemon.startup.address, f"client-{self._id}")
        try:
            connection.send(request)
            for index, job in self._plan.jobs:
                if isinstance(job, Job):
                    self._config_of_job.append(index)
                    connection.send(m.AddJobs(self._id, (job,)))
                else:
                    self._note(index, job)
            connection.send(m.FinishSearch(self._id))
            with closing(self._progress):
                done = self._follow(connection)
        finally:
            connection.send(m.Goodbye())
            connection.close(0 if self._venue.daemon.trouble() else _GOODBYE_SECONDS)
        return self._conclude(done)

    def _request(self) -> m.OpenSearch:
        plan, device = self._plan, self._venue.devices[0]
        problem = None
        if plan.identity is not None:
            problem = Problem(problem_id(plan.identity, device), plan.name, plan.key, device.model)
        checking = None
        if (check := self._options.check) is not None:
            zeros = plan.inputs.all_zeros() if problem is not None else []
            checking = Checking(
                fingerprint(check, contents=problem is not None), check.reference is not None, digest(*zeros)
            )
        return m.OpenSearch(
            search=self._id,
            problem=problem,
            force=self._options.ignores_store,
            devices=tuple(device.id for device in self._venue.devices),
            environment=Environment(
                _PROCESS, compiler_settings(), settings.other_variables(), import_path(), os.getcwd()
            ),
            program=plan.brief,
            regions=plan.inputs.regions(),
            timeout=self._options.timeout,
            compile_timeout=self._options.compile_timeout,
            wants_artifacts=plan.wants_artifacts,
            checking=checking,
            race=plan.race,
        )

    def _follow(self, connection: Connection) -> m.SearchDone:
        while not isinstance(message := connection.receive(POLL_SECONDS), m.SearchDone):
            if isinstance(message, m.TrialDone):
                self._note(self._config_of_job[message.job], message.outcome)
            elif isinstance(message, m.ContentsWanted):
                connection.send(m.RegionContents(self._id, self._plan.inputs.contents()))
            elif isinstance(message, m.Notice):
                logger.warning("%s: %s", self._plan.name, message.text)
            elif isinstance(message, m.SearchFailed):
                raise NoWorker(self._plan.name, message.reason, self._outcomes)
            elif (trouble := self._venue.daemon.trouble()) is not None:
                raise RuntimeError(f"cannot tune {self._plan.name}: {trouble}")
            self._progress.update(len(self._outcomes), len(self._failed))
        return message

    def _note(self, index: int, outcome: Outcome) -> None:
        self._outcomes[index] = outcome
        if outcome.status is not Status.OK:
            self._failed.add(index)

    def _conclude(self, done: m.SearchDone) -> Conclusion:
        trials = []
        for index, config in enumerate(self._plan.configs):
            outcome = self._outcomes[index]
            trials.append(Trial(config, outcome.status, outcome.time_us, outcome.samples, outcome.detail))
        if done.winner is None:
            raise no_valid_config(self._plan.name, trials, done.cache_hit and bool(self._config_of_job))
        winner = self._config_of_job[done.winner]
        check, verified = self._options.check, None
        if check is not None and not done.doubt:
            verified = "majority" if check.reference is None else "reference"
        result = Result(trials[winner], trials, done.cache_hit, verified)
        self._progress.summarize(result, done.doubt)
        return Conclusion(result, winner, done.artifacts)


def compiler_settings() -> dict[str, str]:
    found = settings.compiler_settings()
    if (triton := sys.modules.get("triton")) is not None:
        # Triton reads this variable once, on import, and a program may set the knob afterwards.
        found["TRITON_DEBUG"] = str(int(triton.knobs.runtime.debug))
    return {name: value for name, value in found.items() if (name, value) != ("TRITON_DEBUG", "0")}
