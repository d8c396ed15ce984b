"""The one search driver, behind every front end: the store first, then one searcher for each key."""

import itertools
import json
import math
import os
import socket
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import replace

from msgspec import structs
from triton import knobs

from tunepool.client.conversation import Cancelled, Conversation
from tunepool.client.plan import Conclusion, Plan
from tunepool.client.transcript import Transcript
from tunepool.coordinator.cache_lookup import answer_from_store, with_failures_settled
from tunepool.log import Progress, log_failures
from tunepool.options import Options
from tunepool.pool.base import PoolHandle
from tunepool.protocol import limits
from tunepool.protocol import messages as m
from tunepool.protocol.errors import BadValue
from tunepool.protocol.types import Checking, Environment, Job, Outcome, PoolKind, TimingMode, digest
from tunepool.results import Result, Trial, label, no_valid_config
from tunepool.runtime.build import build_files_in
from tunepool.runtime.host import env
from tunepool.runtime.host.env import own_versions
from tunepool.runtime.host.processes import import_path
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.payload.user_code import pack_noted
from tunepool.runtime.triton.compile import ptxas_options
from tunepool.store.records import StoredResults
from tunepool.store.sync import StoreSync
from tunepool.store.winners import RESULT, Winner

_PROCESS = uuid.uuid4().hex[:12]  # containers may agree in both host name and process id


class Driver:
    def __init__(self, plan: Plan, venue: PoolHandle, options: Options, progress: Progress | None = None) -> None:
        """With `progress` it is one case of a sweep, which has that."""
        self._plan, self._shelf, self._venue, self._options = plan, plan.shelf, venue, options
        self._course, self._campaign = plan.course, plan.course.campaign
        self._timer = options.timer_on(venue.devices[0])
        self._alone = progress is None
        self._progress = progress or Progress(plan.shelf.title, self._campaign.trials_in_all, options.quiet)
        self._conversation = Conversation(plan, self._jobs, self._progress)
        self._made: dict[int, Job | Outcome] = {}
        self._concluded: dict[int, Trial] = {}
        self._published: dict[str, Winner] = {}
        self._concluded_at: float | None = None  # at the first look
        self._checking = self._how_checked()

    @property
    def trials(self) -> dict[int, Trial]:
        """Those of the search, as far as it came. They are the stored ones if it needed no pool."""
        return self._conversation.transcript.trials or self._concluded

    def run(self) -> Conclusion:
        return self.recall(self._options.since) or self.search()

    def search(self) -> Conclusion:
        if self._venue.shared:
            self._check_size()
        # This waits for the GPU, whose work may be waiting for another rank: that must not happen during a turn.
        regions = self._plan.inputs.regions()
        with self._shelf.locked():
            if self._campaign.cancelled.is_set():
                raise Cancelled
            if (conclusion := self.recall(self._options.since)) is not None:
                return conclusion
            request, mirror = structs.replace(self._request(), regions=regions), None
            if self._venue.shared:
                request, mirror = self._for_a_daemon(request), StoreSync(self._shelf, self._options.since)
            with closing(self._progress) if self._alone else nullcontext():
                done = self._conversation.hold(self._venue, request, mirror)
            return self._conclude(self._conversation.transcript, done)

    def recall(self, since: float) -> Conclusion | None:
        """The result, if nothing has to run for it."""
        stored, retries = self._shelf.load(since), self._plan.retries
        if self._concluded_at not in (None, stored.concluded_at):
            # Another process has searched since this one asked, and all that waited for it get its answer.
            stored, retries = self._shelf.load(0), False
        self._concluded_at = stored.concluded_at
        self._published = self._shelf.published() if stored.records else {}
        self._course.resume(stored)
        return self._replay(stored, retries) if self._published and self._course.is_settled else None

    def failure(self, error: Exception) -> Result:
        """What a sweep has to show for a case that has ended with it."""
        return replace(self._result(self.trials, None, cache_hit=False), error=str(error))

    def _replay(self, stored: StoredResults, retries: bool) -> Conclusion | None:
        transcript, jobs = Transcript(self._plan), self._jobs(self._course.positions)
        if (outline_of := self._plan.outline_of) is not None:
            jobs = (
                (position, self._in_its_role(outline_of(position), position)) for position in self._course.positions
            )
        jobs = jobs if retries else with_failures_settled(jobs, stored)
        for message in answer_from_store(self._request(), transcript.enter(jobs), stored) or ():
            if isinstance(message, m.SearchDone):
                return self._conclude(transcript, message)
            transcript.hear(message)
        return None

    def _jobs(self, positions: Iterable[int]) -> Iterator[tuple[int, Job | Outcome]]:
        """A job is made once, when it is first needed."""
        for position in positions:
            if position not in self._made:
                self._made[position] = self._in_its_role(self._plan.job_of(position), position)
            yield position, self._made[position]

    def _in_its_role(self, job: Job | Outcome, position: int) -> Job | Outcome:
        if isinstance(job, Outcome):
            return job
        return replace(job, is_baseline=position == self._campaign.baseline, votes=self._campaign.votes(position))

    def _how_checked(self) -> Checking | None:
        if (check := self._options.check) is None:
            return None
        zeros = self._plan.inputs.all_zeros() if self._shelf.in_use else []
        name = fingerprint(check, contents=self._shelf.in_use)
        return Checking(name, check.reference is not None, digest(*zeros))

    def _check_size(self) -> None:
        if (count := len(self._course.positions)) > limits.CONFIGS_PER_SEARCH:
            raise BadValue(f"{limits.TOO_MANY_CONFIGS}, and this one has {count:,}")

    def _for_a_daemon(self, request: m.OpenSearch) -> m.OpenSearch:
        # Pickling the jobs shows which modules they import.
        list(self._jobs(self._course.positions or itertools.islice(self._campaign.order(), 1)))
        if not self._course.is_settled:
            self._plan.inputs.pack(self._campaign.space.parts, "a config")
        variables, compiler = env.shared_variables(), request.environment.settings
        compiler = env.portable(compiler) | {name: compiler[name] for name in compiler.keys() & variables}
        environment = replace(request.environment, settings=compiler, variables=variables, modules=pack_noted())
        # Its clock is not this host's. What has been found since a relaunch began is in the mirror.
        return structs.replace(
            request, environment=environment, pool=PoolKind.DAEMON, devices=(), since=math.inf if request.since else 0
        )

    def _request(self) -> m.OpenSearch:
        client = f"{socket.gethostname()}:{os.getpid()}:{_PROCESS}"
        return m.OpenSearch(
            search="",
            problem=self._shelf.problem,
            stored=self._shelf.in_use,
            since=self._options.since,
            resumes=None,
            published=tuple(self._published),
            devices=tuple(device.id for device in self._venue.devices),
            environment=Environment(client, compiler_settings(), env.other_variables(), import_path(), os.getcwd()),
            program=self._plan.brief,
            regions=(),
            timeout=self._options.timeout,
            compile_timeout=self._options.compile_timeout,
            wants_artifacts=self._plan.files_of is not None,
            checking=self._checking,
            timing=TimingMode.USER_TIMER
            if not self._plan.race
            else TimingMode.RACE
            if self._options.race
            else TimingMode.FULL,
            versions=own_versions(),
            wants_timeline=self._plan.traced,
            steered=not self._course.is_settled,
            sweep=self._campaign.id if self._plan.traced else "",
        )

    def _conclude(self, transcript: Transcript, done: m.SearchDone) -> Conclusion:
        trials = self._concluded = dict(sorted(transcript.trials.items()))
        if done.winner is None:
            stored = done.cache_hit and bool(transcript.jobs)
            raise no_valid_config(self._shelf.title, list(trials.values()), stored, self._options.policy.has_budget)
        winner, job = transcript.jobs[done.winner]
        result = self._result(trials, winner, done.cache_hit)
        if (check := self._options.check) is not None and not done.unverified_reason:
            result = replace(result, verified="majority" if check.reference is None else "reference")
        dropped = len(self._course.positions) - len(trials)
        if not self._options.quiet:
            self._progress.summarize(self._shelf.title, result, done.unverified_reason, dropped)
        self._progress.finish(self._course.case, len(trials), len(transcript.failed))
        if self._alone and not result.cache_hit and not self._options.quiet:
            log_failures(self._shelf.title, result.trials)
        self._course.conclude(trials)
        if self._plan.files_of is None:
            files = {}
        elif done.artifacts is None:
            files = self._published[job.id].files
            self._shelf.note_use()
        else:
            files = self._plan.files_of(winner, done.artifacts) | {RESULT: self._account(result, done.reference_us)}
            self._shelf.publish(job.id, files)
        result = replace(result, built_files=build_files_in(files))
        return Conclusion(result, trials, winner, files, done.artifacts is not None and not done.cache_hit)

    def _result(self, trials: dict[int, Trial], winner: int | None, cache_hit: bool) -> Result:
        baseline, problem = self._campaign.baseline, self._shelf.problem
        return Result(
            best=None if winner is None else trials[winner],
            trials=[trials[position] for position in sorted(trials)],
            cache_hit=cache_hit,
            baseline=None if baseline is None else trials.get(baseline),
            name=problem.name,
            gpu=problem.model,
            timer=self._timer,
            timeline=tuple(self._conversation.timeline),
        )

    def _account(self, result: Result, reference_us: float | None) -> bytes:
        problem, best = self._shelf.problem, result.best
        account = {
            "name": problem.name,
            "key": problem.key,
            "model": problem.model,
            "config": label(best.config),
            "time_us": best.time_us,
            "reference_us": reference_us,
            "verified": result.verified,
        }
        return json.dumps(account, indent=2).encode()


def compiler_settings() -> dict[str, str]:
    found = env.compiler_settings()
    # Triton reads these two once, on import. A program may set the knob, or change the variables, afterwards.
    found["TRITON_DEBUG"] = str(int(knobs.runtime.debug))
    found["PTXAS_OPTIONS"] = ptxas_options() or ""
    unset = ("TRITON_DEBUG", "0"), ("PTXAS_OPTIONS", "")
    return {name: value for name, value in found.items() if (name, value) not in unset}
