"""A session is the client's side of the protocol. It sends one search's jobs, and collects the replies."""

import itertools
import math
import os
import socket
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from msgspec import structs

from tunepool.advice import advice_to_ignore
from tunepool.coordinator.cache_lookup import answer_from_store, with_failures_settled
from tunepool.log import Progress, logger
from tunepool.options import Options
from tunepool.pool.base import Coordinator, PoolHandle
from tunepool.protocol import limits
from tunepool.protocol import messages as m
from tunepool.protocol.codec import size_on_the_wire
from tunepool.protocol.errors import BadState, BadValue, PoolKeepsDying
from tunepool.protocol.transport import Connection, Disconnected
from tunepool.protocol.types import (
    Activity,
    Blob,
    Checking,
    Environment,
    Job,
    Outcome,
    PoolKind,
    Region,
    TimingMode,
    digest,
)
from tunepool.results import NoWorker, SearchCancelled, Trial
from tunepool.runtime.host import env
from tunepool.runtime.host.processes import POLL_SECONDS, cached_attribute, full_collections_put_off, import_path
from tunepool.runtime.output_names import path_of
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.triton.compile import compiler_variables
from tunepool.runtime.triton.specialized import BinaryLaunch
from tunepool.search.portable import portable_environment
from tunepool.search.sweep import Selection
from tunepool.store.records import MAX_CRASH_COUNT, StoredResults
from tunepool.store.store import ProblemStore
from tunepool.store.sync import StoreSync
from tunepool.workloads.base import PreparedWorkload, Workload

_PROCESS = uuid.uuid4().hex[:12]  # containers may agree in both host name and process id
_GOODBYE_SECONDS = 10  # the goodbye may be queued behind the inputs
_MOST_DEATHS_WITHOUT_PROGRESS = 10
_STEERING_SECONDS = 0.02  # another case's results, or the time, may change what this one should try
_warned_once: set[tuple[str, str]] = set()  # the kernel or sweep, and the warning


class Cancelled(Exception):
    """The sweep that this search belongs to is being ended."""


class _OutOfRoom(Exception):
    """The daemon has ended the search for lack of room, and will take it again with a larger reservation."""


@dataclass(frozen=True)
class _PoolDied:
    """This is the end of a connection on which the search did not finish."""

    how: str


class Session:
    """A session sends one selection of configs to a coordinator, and collects their trials until there is a winner.

    If the coordinator or its node dies, it connects again, as long as the search makes progress.
    """

    def __init__(
        self,
        workload: Workload,
        prepared: PreparedWorkload,
        selection: Selection,
        store: ProblemStore,
        pool: PoolHandle,
        options: Options,
        progress: Progress,
        ruled_out: Mapping[int, Outcome],
    ) -> None:
        """Set up a session. The configs that are `ruled_out`, by position, have those failures and are not sent."""
        self._ruled_out = ruled_out
        self._workload = workload
        self._prepared = prepared
        self._selection = selection
        self._sweep = selection.sweep
        self._store = store
        self._pool = pool
        self._options = options
        self.progress = progress
        self._made: dict[int, Job | Outcome] = {}  # by position
        self._regions: tuple[Region, ...] | None = None
        self._sync: StoreSync | None = None
        self._last_search_id = ""
        self._room_needed = 0  # the bytes that a daemon has found this search to need
        self.timeline: list[Activity] = []
        self._forget_trials()

    def _forget_trials(self) -> None:
        """Start over, since a new coordinator numbers the jobs anew and reports every trial again."""
        self.sent: list[tuple[int, Job]] = []  # with their configs' positions, as the coordinator numbers them
        self.outcomes: dict[int, Outcome] = {}  # by position
        self.trials: dict[int, Trial] = {}  # by position
        self.failed: set[int] = set()
        self._disputed: list[str] = []  # the outputs on which configs disagree

    def locate_inputs(self) -> tuple[Region, ...]:
        """Return where a worker finds the inputs. The first call waits for the GPU."""
        if self._regions is None:
            self._regions = () if self._is_compile_only else self._prepared.inputs.regions()
        return self._regions

    @property
    def _is_compile_only(self) -> bool:
        return self._workload.timing.mode is TimingMode.COMPILE_ONLY

    def make_jobs(self, positions: Iterable[int]) -> None:
        """Pickle these configs now, so that one which cannot be pickled raises before a pool starts."""
        for position in positions:
            self._job(position)

    def look_up(
        self, stored: StoredResults, ignore_before: float, published: Iterable[str], accepts_failures: bool
    ) -> m.SearchDone | None:
        """Run the coordinator's own logic on what is stored. Return its answer, unless something has to run."""
        request = self._request(ignore_before, published)
        jobs: Iterable[tuple[int, Job | Outcome]] = ((n, self._named_job(n)) for n in self._selection.positions)
        if accepts_failures:
            jobs = with_failures_settled(jobs, stored)
        self._forget_trials()
        for message in answer_from_store(request, self._enter(jobs), stored) or ():
            if isinstance(message, m.SearchDone):
                return message
            self._on_message(message)
        self._forget_trials()
        return None

    def run(self, ignore_before: float, published: Iterable[str]) -> m.SearchDone:
        """Have the pool run the trials, and return its last message."""
        request = structs.replace(self._request(ignore_before, published), regions=self.locate_inputs())
        began = time.time()
        coordinator = self._reach_coordinator()
        if self._pool.kind is PoolKind.DAEMON:
            request = self._for_a_daemon(request)
            self._sync = StoreSync(self._store, ignore_before)
        settled: set[int] = set()
        deaths_without_progress = 0
        while True:
            try:
                ending = self._connect_and_run(coordinator, request)
            except _OutOfRoom:
                continue
            if isinstance(ending, m.SearchDone):
                return ending
            deaths_without_progress = deaths_without_progress + 1 if self.trials.keys() <= settled else 0
            settled |= self.trials.keys()
            coordinator = self._coordinator_after(coordinator, ending.how, deaths_without_progress)
            request = structs.replace(request, resumes=began)

    def _reach_coordinator(self) -> Coordinator:
        return self._pool.provider.coordinator_for(self._pool)

    def _coordinator_after(self, lost: Coordinator, ending: str, deaths_without_progress: int) -> Coordinator:
        """Return the coordinator with which to go on after losing one, or raise if that is no use."""
        title = self._workload.title
        if lost.closed:
            raise BadState(f"cannot tune {title}: {ending}")
        # Each other case may have to give up on a config first.
        if deaths_without_progress == _MOST_DEATHS_WITHOUT_PROGRESS + MAX_CRASH_COUNT * (self._sweep.cases - 1):
            raise PoolKeepsDying(f"cannot tune {title}: {deaths_without_progress} times without a new trial, {ending}")
        if self._pool.kind is PoolKind.DAEMON:
            logger.warning("%s: the search goes on with a new connection, since %s", title, ending)
            return lost
        logger.warning("%s: the search goes on with a new pool, since %s", title, ending)
        return self._reach_coordinator()

    def _connect_and_run(self, coordinator: Coordinator, request: m.OpenSearch) -> m.SearchDone | _PoolDied:
        """Return the search's last message, or else how the pool died."""
        self._forget_trials()
        known = None if self._sync is None else self._sync.known
        request = structs.replace(request, search=uuid.uuid4().hex, known=known)
        connection = coordinator.connect(f"client-{request.search}")
        try:
            return self._exchange_messages(coordinator, connection, request)
        except Disconnected as error:
            return _PoolDied(str(error))
        finally:
            # A goodbye says that no config was to blame, so a coordinator that has outlived its node must get none.
            is_alive = coordinator.trouble() is None and not connection.broken
            if is_alive:
                with suppress(Disconnected):  # the coordinator ends the search for that reason too
                    connection.send(m.Goodbye())
            connection.close(_GOODBYE_SECONDS if is_alive else 0)
            self._last_search_id = request.search
            self.progress.set_place(self._selection.case, None)
            self._selection.pause()
            if self._sync is not None:
                self._sync.save()

    def _exchange_messages(
        self, coordinator: Coordinator, connection: Connection, request: m.OpenSearch
    ) -> m.SearchDone | _PoolDied:
        if request.pool is PoolKind.DAEMON and not self._wait_for_room(coordinator, connection, request):
            return _PoolDied(str(coordinator.trouble()))
        with full_collections_put_off():  # the pool would run out of jobs during one
            connection.send(request)
            self._send_jobs(connection, request, self._selection.chosen_so_far())
            self._raise_if_cancelled()
            is_adding = self._send_more_jobs(connection, request)
        inbox_is_empty = False
        while True:
            self._raise_if_cancelled()
            if is_adding and inbox_is_empty:  # a strategy is asked only once it has heard all the results so far
                is_adding = self._send_more_jobs(connection, request)
            timeout = POLL_SECONDS
            if is_adding:
                timeout = _STEERING_SECONDS if inbox_is_empty else 0
            message = connection.receive(timeout)
            inbox_is_empty = message is None
            if message is None:
                trouble = coordinator.trouble()
                if trouble is not None:
                    return _PoolDied(trouble)
            elif isinstance(message, m.ContentsWanted):
                connection.send(m.RegionContents(request.search, self._prepared.inputs.contents()))
            elif isinstance(message, m.WorkerCount):
                self._send_jobs(connection, request, self._selection.on_worker_count(message.workers))
            else:
                self._on_message(message)
            self.progress.update(self._selection.case, len(self.trials), len(self.failed))
            if isinstance(message, m.SearchDone):
                return message

    def _wait_for_room(self, coordinator: Coordinator, connection: Connection, request: m.OpenSearch) -> bool:
        """Wait until a daemon has room for the search, and return True. Return False if the pool is closed first."""
        jobs = (m.AddJobs(request.search, (job,)) for job in self._jobs_made())
        size = size_on_the_wire([request, *jobs])
        inputs = sum(region.size for region in request.regions if region.ipc is None)
        reservation = m.ReserveRoom(
            search=request.search,
            problem=request.problem,
            client=request.environment.client,
            sweep=request.sweep,
            size=size,
            inputs=max(inputs, self._room_needed - size),
            replaces=self._last_search_id,
        )
        connection.send(reservation)
        while coordinator.trouble() is None:
            self._raise_if_cancelled()
            self.progress.update(self._selection.case, done=0, failed=0)
            message = connection.receive(POLL_SECONDS)
            if isinstance(message, m.RoomReserved):
                return True
            if message is not None:
                self._on_message(message)
        return False

    def _send_more_jobs(self, connection: Connection, request: m.OpenSearch) -> bool:
        """Send any newly chosen configs, or say that there are no more. Return whether there may be more."""
        limit = limits.CONFIGS_PER_SEARCH if self._pool.kind is PoolKind.DAEMON else None
        while chosen := self._selection.more(limit):
            self._send_jobs(connection, request, chosen)
        if chosen is None:
            connection.send(m.FinishSearch(request.search, drop_pending=request.steered))
        return chosen is not None

    def _send_jobs(self, connection: Connection, request: m.OpenSearch, positions: list[int]) -> None:
        # Each is sent as soon as it is made, so that the first compiles run while the others are recorded.
        for job in self._enter((position, self._job(position)) for position in positions):
            self._raise_if_cancelled()
            connection.send(m.AddJobs(request.search, (job,)))

    def _raise_if_cancelled(self) -> None:
        if self._sweep.cancelled.is_set():
            raise Cancelled

    # Making the request and the jobs.

    def _request(self, ignore_before: float, published: Iterable[str]) -> m.OpenSearch:
        settings = compiler_variables()
        environment = Environment(
            client=f"{socket.gethostname()}:{os.getpid()}:{_PROCESS}",
            settings=env.without_the_interpreter(settings) if self._is_compile_only else settings,
            variables=env.other_variables(),
            path=import_path(),
            folder=os.getcwd(),
        )
        has_timeline = self._workload.has_timeline
        timing = self._workload.timing
        is_untimed = timing.untimed is not None
        is_a_plain_race = timing.mode is TimingMode.RACE and self._selection.is_complete
        return m.OpenSearch(
            search="",
            problem=self._store.problem,
            stored=self._store.in_use,
            since=ignore_before,
            resumes=None,
            published=tuple(published),
            devices=self._pool.devices,
            environment=environment,
            program=self._prepared.payload,
            regions=(),
            timeout=self._options.timeout,
            compile_timeout=self._options.compile_timeout,
            wants_artifacts=self._prepared.has_winner_files and not is_untimed,
            checking=self._checking,
            timing=timing.mode,
            versions=env.own_versions(),
            steered=not self._selection.is_complete,
            sweep=self._sweep.id if has_timeline or is_untimed else "",
            wants_timeline=has_timeline and not is_untimed,
            audit_launches=timing.audit_launches,
            skips_spills=self._options.skip_spills and is_a_plain_race,
        )

    @cached_attribute
    def _checking(self) -> Checking | None:
        check = self._prepared.check
        if check is None:
            return None
        zeros = self._prepared.inputs.all_zeros() if self._store.in_use else []
        return Checking(fingerprint(check, contents=self._store.in_use), check.reference is not None, digest(*zeros))

    def _for_a_daemon(self, request: m.OpenSearch) -> m.OpenSearch:
        """Return the request with the user's modules, and without what belongs to this host alone."""
        positions = self._selection.positions
        if len(positions) > limits.CONFIGS_PER_SEARCH:
            raise BadValue(f"{limits.TOO_MANY_CONFIGS}, and this one has {len(positions):,}")
        # Pickling the configs shows which modules they import.
        self.make_jobs(positions or itertools.islice(self._sweep.order(), 1))
        pickles = [request.program]
        if not self._selection.is_complete:
            pickles.append(self._prepared.inputs.pack(self._sweep.space.parts, "a config"))
        environment = portable_environment(
            request.environment,
            pickles,
            self._jobs_made(),
            is_for_a_gpu=self._pool.devices[0].target is not None,
            shares_host=self._pool.provider.has_a_node_here(),
        )
        # The daemon's clock is not this host's. What has been found since a relaunch began is in `known`.
        ignore_before = math.inf if request.since else 0
        return structs.replace(request, environment=environment, pool=PoolKind.DAEMON, devices=(), since=ignore_before)

    def _jobs_made(self) -> list[Job]:
        return [job for job in self._made.values() if isinstance(job, Job)]

    def _named_job(self, position: int) -> Job | Outcome:
        """Return a config's job with nothing in it but its names, which is all that a stored result needs."""
        launch = self._ruled_out.get(position) or self._prepared.record(position)
        if isinstance(launch, Outcome):
            return launch
        trial_id = self._prepared.trial_ids[position]
        return Job(
            id=trial_id.trial_hash,
            label=trial_id.label,
            launch=trial_id.launch_hash,
            entry=Blob(b""),
            is_baseline=position == self._sweep.baseline,
            votes=self._sweep.is_voter(position),
            is_callable=launch.runs_python,
            is_reference=launch.is_reference,
        )

    def _job(self, position: int) -> Job | Outcome:
        """Return a config's job, or its failure if it has none. A job is made once, when it is first needed."""
        if position not in self._made:
            self._made[position] = self._make_job(position)
        return self._made[position]

    def _make_job(self, position: int) -> Job | Outcome:
        job = self._named_job(position)
        if isinstance(job, Outcome):
            return job
        launch = self._prepared.record(position)
        assert not isinstance(launch, Outcome)
        compiles = launch.compiles()
        if self._is_compile_only:
            return replace(job, compiles=compiles)
        what = f"the config {job.label}" if launch.runs_python else f"the config {job.label}, or one of its hooks,"
        runnable = launch.runnable()
        entry = self._prepared.inputs.pack(runnable, what, shares_tensors=isinstance(runnable, BinaryLaunch))
        return replace(job, entry=entry, compiles=compiles)

    # Taking in what the coordinator says.

    def _enter(self, jobs: Iterable[tuple[int, Job | Outcome]]) -> Iterator[Job]:
        """Number the jobs, and give them on. A config that has failed already gets its trial at once."""
        for position, job in jobs:
            if isinstance(job, Job):
                self.sent.append((position, job))
                yield job
            else:
                self._on_outcome(position, job)

    def _on_message(self, message: m.Message) -> None:
        if isinstance(message, m.TrialDone):
            position, _ = self.sent[message.job]
            self._on_outcome(position, message.outcome, message.compile_seconds, message.stored)
        elif isinstance(message, m.Straggling):
            position, _ = self.sent[message.job]
            self._selection.on_straggler(position)
        elif isinstance(message, m.StoreUpdates) and self._sync is not None:
            self._sync.add(message.lines)
        elif isinstance(message, m.Timeline):
            self.timeline += message.activities
        elif isinstance(message, m.Notice):
            self._on_notice(message)
        elif isinstance(message, m.SearchFailed):
            raise NoWorker(self._workload.title, message.reason, message.in_users_code)
        elif isinstance(message, m.Queued):
            self.progress.set_place(self._selection.case, message)
        elif isinstance(message, m.StartOver):
            self._room_needed = message.size
            raise _OutOfRoom
        elif isinstance(message, m.SearchCancelled):
            text = f"the search of {self._workload.title} was cancelled by {message.by}, with `tunepool cancel`"
            raise SearchCancelled(f"{text}. Its finished trials are stored" if self._store.in_use else text)

    def _on_outcome(self, position: int, outcome: Outcome, compile_seconds: float = 0, is_stored: bool = False) -> None:
        trial = self._sweep.trial_at(position, outcome, compile_seconds)
        self.outcomes[position] = outcome
        self.trials[position] = trial
        if outcome.status.is_failure:
            self.failed.add(position)
        self._selection.on_trial(outcome, trial, is_stored)

    def _on_notice(self, notice: m.Notice) -> None:
        if notice.is_error:
            self._store.log_error(notice.text)
            return
        kernel = self._workload.name_in_settings
        if notice.once:
            warning = kernel or self._sweep.id, notice.text
            if warning in _warned_once:
                return
            _warned_once.add(warning)
        text = notice.text
        check = self._prepared.check
        if notice.output and check is not None:
            # The advice covers the outputs of earlier warnings too, so that the last one is enough to follow.
            self._disputed.append(path_of(notice.output))
            text += "\n" + advice_to_ignore([*check.ignore, *self._disputed], kernel)
        logger.warning("%s: %s", self._workload.title, text)
