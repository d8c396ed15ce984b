"""The race goes on while the last compiles run, and ends without those of them that would spill too heavily to win."""

from dataclasses import dataclass, replace

import pytest

from simulation import EXPECTED_STATUS, SimulatedPool, compile_of, job_of, stored_after
from tunepool.coordinator import spills
from tunepool.coordinator.race import SCREENING
from tunepool.protocol import messages as m
from tunepool.protocol.types import HEAVY_PRESSURE, Blob, Checking, Resources

LIGHT = 64
HEAVY = 512


@dataclass(frozen=True)
class Config:
    time_us: int
    pressure: int = LIGHT
    is_slow: bool = False  # its compile ends only when the pool has nothing else to do
    behaviour: str = "good"
    spills: int = 0

    @property
    def job(self):
        job = job_of(self.behaviour, self.time_us)
        return replace(job, compiles=(self.own_compile, *job.compiles))

    @property
    def own_compile(self):
        return compile_of("own", self.time_us)


QUICK = [Config(100), Config(110), Config(200), Config(300)]
SPILLER = Config(900, HEAVY, is_slow=True)
OTHER_SPILLERS = [replace(SPILLER, time_us=time_us) for time_us in (901, 902, 903)]
STRAYING = [replace(config, behaviour="overruns x") for config in QUICK[1:]]


class PoolWithSlowCompiles(SimulatedPool):
    """Its compile workers report their configs' pressures, and postpone the heavy ones."""

    def __init__(self, seed, configs, cores=32, **options):
        super().__init__(seed, cores=cores, **options)
        self.configs = configs
        self.held = {}  # the answers of the slow compiles, by worker
        self.runs_before_release = []  # for each slow compile that has ended

    def tune(self, stored=None, after_message=lambda: None, skips_spills=True, jobs=None, **options):
        """Run the search, and return its winner."""
        jobs = jobs or [config.job for config in self.configs]
        self.search("client", jobs, stored, skips_spills=skips_spills, **options)

        def release_if_idle():
            after_message()
            # A server reads all the messages that have come before it acts on any.
            for link in [link for link, queue in self.links.items() if queue and link[0] == "from"]:
                if self.rng.random() < 0.3:
                    self.deliver(link)
            self.perform(self.scheduler.step(self.now, self.now))
            self.held = {worker: answer for worker, answer in self.held.items() if worker in self.processes}
            if self.held and not any(self.links.values()):
                self.release()

        self.run(release_if_idle)
        winner = self.ending("client").winner
        return None if winner is None else self.configs[winner]

    def release(self):
        worker = self.rng.choice(sorted(self.held))
        self.runs_before_release.append(len(self.runs))
        self.send(worker, self.held.pop(worker))

    def build(self, name, process, order):
        config = next((config for config in self.configs if config.own_compile == order.compile), None)
        if config is None:
            return super().build(name, process, order)
        self.builds.append(order.compile.id)
        built = m.Built(Blob(b"binary"), Resources(registers=255, spills=config.spills))
        if order.wants_pressure:
            self.send(name, m.Lowered(config.pressure))
        if order.wants_pressure and order.may_postpone and config.pressure >= HEAVY_PRESSURE:
            self.send(name, m.Postponed())
        elif config.is_slow:
            self.held[name] = built
        else:
            self.send(name, built)


@pytest.mark.parametrize(
    ("pressure", "winners", "resources", "expected"),
    [
        (510, 255, None, True),
        (509, 32, Resources(255, 0), False),  # winners with an estimate of 256 are common
        (512, 257, None, False),  # the estimate may be as far off for both
        (192, 96, Resources(255, 18), True),
        (192, 96, Resources(96, 2), False),
        (191, 16, Resources(255, 18), False),  # such a winner spills for other reasons than its floats
        (None, 16, None, False),
        (512, None, None, False),
    ],
)
def test_the_rule(pressure, winners, resources, expected):
    assert spills.cannot_beat(pressure, winners, resources) is expected
    assert spills.may_spill_heavily(pressure) or not expected


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("slowdown", [1, 100])
def test_a_config_that_would_spill_is_left_out_and_not_marked_bad(seed, slowdown):
    configs = [replace(config, time_us=config.time_us * slowdown) for config in (SPILLER, *QUICK)]
    pool = PoolWithSlowCompiles(seed, configs)
    assert pool.tune() == configs[1]
    assert pool.statuses("client") == ["left_out", "ok", "ok", "ok", "ok"]
    assert "about 512 registers" in pool.outcomes("client")[0].detail
    assert not pool.runs_before_release
    assert not pool.stored_faults()
    assert not pool.ending("client").unverified_reason


def test_a_winner_that_spills_lowers_the_bar():
    configs = [Config(900, 200, is_slow=True), *QUICK]
    assert "left_out" not in statuses_after(configs)
    configs[1] = replace(configs[1], spills=8)
    assert statuses_after(configs)[0] == "left_out"


def statuses_after(configs, seed=0, **options):
    pool = PoolWithSlowCompiles(seed, configs)
    pool.tune(**options)
    return pool.statuses("client")


def test_nothing_is_left_out_unless_the_client_allows_it_and_never_the_baseline():
    configs = [SPILLER, *QUICK]
    assert statuses_after(configs, skips_spills=False) == ["ok"] * 5
    jobs = [replace(config.job, is_baseline=config is SPILLER) for config in configs]
    assert statuses_after(configs, jobs=jobs) == ["ok"] * 5


@pytest.mark.parametrize("seed", range(10))
def test_the_rule_is_applied_to_the_winner_and_not_to_a_leader_that_is_rejected(seed):
    fastest = Config(50, HEAVY, is_slow=True)
    configs = [fastest, Config(90, behaviour="flaky"), *(replace(config, pressure=300) for config in QUICK)]
    pool = PoolWithSlowCompiles(seed, configs)
    assert pool.tune() == fastest


@pytest.mark.parametrize("seed", range(10))
def test_the_configs_that_spill_are_waited_for_if_they_could_outvote_the_winner(seed):
    wrong = [replace(config, behaviour="wrong") for config in QUICK]
    pool = PoolWithSlowCompiles(seed, [*wrong, Config(800), SPILLER, *OTHER_SPILLERS])
    assert pool.tune() == Config(800)


@pytest.mark.parametrize("seed", range(10))
def test_a_config_that_spills_wins_if_all_others_are_out_of_bounds(seed):
    assert PoolWithSlowCompiles(seed, [*STRAYING, SPILLER]).tune() == SPILLER


def test_a_heavy_compile_gives_its_core_to_the_others():
    pool = PoolWithSlowCompiles(0, [SPILLER, *QUICK], cores=1)
    assert pool.tune() == QUICK[0]
    assert pool.builds[0] == pool.builds[-1] == SPILLER.own_compile.id
    assert pool.statuses("client")[0] == "left_out"


@pytest.mark.parametrize("seed", range(10))
def test_a_late_config_that_is_far_behind_costs_only_its_screening(seed):
    pool = PoolWithSlowCompiles(seed, [*QUICK, Config(900, is_slow=True)])
    assert pool.tune() == QUICK[0]
    (runs_before,) = pool.runs_before_release
    assert [order.sampling for order in pool.runs[runs_before:]] == [SCREENING]


@pytest.mark.parametrize("options", [{"sweep": "shared"}, {"steered": True}])
def test_the_race_waits_where_the_device_has_other_work(options):
    pool = PoolWithSlowCompiles(0, [*QUICK, Config(900, is_slow=True)])
    pool.tune(**options)
    (runs_before,) = pool.runs_before_release
    assert {order.sampling for order in pool.runs[:runs_before]} == {SCREENING}


@pytest.mark.parametrize("runs_before", range(5, 9))
def test_a_compile_may_end_together_with_any_round(runs_before):
    pool = PoolWithSlowCompiles(0, [SPILLER, *QUICK])
    handle = pool.scheduler.handle

    def end_the_compile_too(peer, message, now):
        handle(peer, message, now)
        if isinstance(message, m.Timed) and len(pool.runs) >= runs_before and pool.held:
            handle(*pool.held.popitem(), now)

    pool.scheduler.handle = end_the_compile_too
    assert pool.tune() == QUICK[0]


@pytest.mark.parametrize(
    ("first", "second", "winner"),
    [
        ([Config(100), *STRAYING], STRAYING, SPILLER),
        ([Config(90, behaviour="flaky"), *QUICK[1:], *OTHER_SPILLERS], None, QUICK[1]),
    ],
    ids=["the only other sound config is gone", "a config was flaky"],
)
def test_what_was_left_out_changes_no_later_verdict(first, second, winner, tmp_path):
    pool = PoolWithSlowCompiles(0, [SPILLER, *first])
    pool.tune()
    assert "left_out" in pool.statuses("client")
    again = PoolWithSlowCompiles(1, [SPILLER, *(second or first)])
    assert again.tune(stored_after(pool.changes, tmp_path)) == winner
    assert again.ending("client").cache_hit == (second is None)


def test_a_config_with_a_stored_time_is_not_left_out_under_another_check(tmp_path):
    configs = [replace(SPILLER, time_us=50), *QUICK]
    pool = PoolWithSlowCompiles(0, configs)
    pool.tune(skips_spills=False)
    stored = stored_after(pool.changes, tmp_path)
    assert PoolWithSlowCompiles(1, configs).tune(stored, checking=Checking("another", False)) == configs[0]


class TestTheNextSearch:
    @pytest.fixture
    def stored(self, tmp_path):
        pool = PoolWithSlowCompiles(0, [SPILLER, *QUICK])
        pool.tune()
        return stored_after(pool.changes, tmp_path)

    def test_is_a_cache_hit(self, stored):
        pool = PoolWithSlowCompiles(1, [SPILLER, *QUICK])
        assert pool.tune(stored) == QUICK[0]
        assert pool.ending("client").cache_hit
        assert pool.statuses("client")[0] == "left_out"
        assert not pool.builds

    def test_times_the_config_if_it_is_exhaustive(self, stored):
        assert statuses_after([SPILLER, *QUICK], stored=stored, skips_spills=False) == ["ok"] * 5

    def test_times_the_config_if_the_others_are_gone(self, stored):
        assert PoolWithSlowCompiles(1, [SPILLER]).tune(stored) == SPILLER

    def test_looks_at_the_config_again_if_another_has_won(self, stored):
        assert statuses_after([SPILLER, *QUICK, Config(50, 300)], stored=stored) == ["ok"] * 6


@pytest.mark.parametrize("seed", range(200))
def test_in_any_order_of_events_the_fastest_sound_config_that_may_win_does(seed):
    pool = PoolWithSlowCompiles(seed, [], cores=1 + seed % 8, devices=1 + seed % 3)
    rng = pool.rng
    behaviours = ["good"] * 20 + [name for name in EXPECTED_STATUS if name != "late fault"]
    pool.configs = [
        Config(time_us, rng.choice([LIGHT, LIGHT, 300, HEAVY]), rng.random() < 0.3, rng.choice(behaviours))
        for time_us in rng.sample(range(100, 160), rng.randint(1, 20))
    ]
    if len(pool.configs) > 15:
        pool.configs.append(Config(10, is_slow=rng.random() < 0.5, behaviour="wrong"))
    kill = pool.killing_workers(2)

    def disturb():
        kill()
        if pool.held and rng.random() < 0.01:
            pool.release()

    winner = pool.tune(after_message=disturb)
    sound = []
    for config, status in zip(pool.configs, pool.statuses("client"), strict=True):
        if status == "left_out":
            assert (config.pressure, winner.pressure) == (HEAVY, LIGHT)
        else:
            assert status == EXPECTED_STATUS.get(config.behaviour, "wrong_result")
        if status == "ok":
            sound.append(config)
    assert winner == min(sound, key=lambda config: config.time_us, default=None)
