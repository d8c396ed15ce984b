"""Seeded properties of searches whose coordinator or host goes down, again and again."""

import random

import pytest

from simulation import VERDICTS, PoolDown, World, job_of, remembered
from tunepool.protocol import messages as m
from tunepool.store.records import MAX_CRASH_COUNT, WHOLE_SEARCH, SaveInFlight, StoredResults

KILLERS = ["host killer", "host killer in the race", "host killer in compiling"]


class Host:
    """Runs one search again after each death, on what has outlasted it."""

    def __init__(self, seed, configs, folder, loses_power=False):
        self.chance, self.folder, self.loses_power = random.Random(seed), folder, loses_power
        self.jobs = [job_of(*config) for config in configs]
        self.stored, self.deaths = remembered([], folder), 0

    def attempt(self, lifetime=None):
        """Return whether the search came to its end. `lifetime` is in messages."""
        self.world = world = World(self.chance.random(), self.chance.randint(1, 3), self.chance.randint(1, 3))
        world.search("client", self.jobs, self.stored)
        messages = iter(range(100_000))

        def meddle():
            if next(messages) == lifetime:
                raise PoolDown

        try:
            world.run(meddle)
        except PoolDown:
            self.deaths += 1
            kept = world.changes[: world.synced] if self.loses_power else world.changes
            self.stored = remembered(kept, self.folder)
            return False
        self.stored = remembered(world.changes, self.folder)
        return True

    def until_done(self, most_deaths):
        while not self.attempt():
            assert self.deaths <= most_deaths
        return self.world.outcomes("client")

    def launched(self):
        return {self.jobs[task.job].id for _, order in self.world.runs for task in order.tasks}


def configs_with(chance, behaviours):
    """Those with the behaviours are the fastest."""
    configs = [(behaviour, 1000 + n) for n, behaviour in enumerate(behaviours)]
    configs += [("good", 1010 + n) for n in range(chance.randint(2, 12))]
    return chance.sample(configs, len(configs))


@pytest.mark.parametrize("seed", range(60))
def test_a_search_that_goes_down_twice_ends_as_an_unbroken_one_would(seed, tmp_path):
    chance = random.Random(seed)
    configs = configs_with(chance, chance.choices([each for each in VERDICTS if each != "lazy"], k=5))
    host = Host(seed, configs, tmp_path, loses_power=seed % 3 == 0)
    for _ in range(MAX_CRASH_COUNT - 1):
        host.attempt(lifetime=chance.randrange(200))
    condemned = {record.trial for record in host.stored.records.values() if record.outcome.status.is_config_fault}
    outcomes = host.until_done(most_deaths=2)
    assert [outcome.status for outcome in outcomes] == [VERDICTS[behaviour] for behaviour, _ in configs]
    assert configs[host.world.ending("client").winner] == min(
        (c for c in configs if VERDICTS[c[0]] == "ok"), key=lambda c: c[1]
    )
    assert not condemned & host.launched()
    assert not host.stored.in_flight


@pytest.mark.parametrize("loses_power", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_a_config_that_takes_the_host_down_is_given_up_and_no_other_with_it(seed, loses_power, tmp_path):
    chance = random.Random(seed)
    killers = chance.choices(KILLERS, k=chance.randint(1, 2))
    configs = configs_with(chance, killers)
    host = Host(seed, configs, tmp_path, loses_power)
    outcomes = host.until_done(most_deaths=MAX_CRASH_COUNT * len(killers) + loses_power)
    assert [outcome.status for outcome in outcomes] == ["ok" if each == "good" else "error" for each, _ in configs]
    assert all("pool or host went down" in outcome.detail for outcome in outcomes if outcome.status == "error")
    assert configs[host.world.ending("client").winner] == ("good", 1010)
    assert host.attempt() and not host.launched()


@pytest.mark.parametrize("seed", range(20))
def test_what_is_in_flight_is_written_down_before_it_is_ordered(seed):
    world = World(seed, devices=2)
    jobs = [job_of(*config) for config in configs_with(world.chance, ["fault", "late fault", "lazy"])]
    perform, orders = world.perform, []

    def perform_and_check(effects):
        perform(effects)  # the server, too, writes a step's changes before it sends
        crash_count = {c.trial: c.suspect.crash_count for c in world.changes if isinstance(c, SaveInFlight)}
        for order in (getattr(effect, "message", None) for effect in effects):
            if isinstance(order, m.Run):
                orders.append(order)
                assert world.synced and crash_count[WHOLE_SEARCH]
                assert all(crash_count[jobs[task.job].id] == 1 for task in order.tasks)

    world.perform = perform_and_check
    world.search("client", jobs, StoredResults())
    world.run()
    assert len(orders) >= len(jobs)


@pytest.mark.parametrize("seed", range(20))
def test_a_client_that_leaves_casts_no_suspicion(seed, tmp_path):
    world = World(seed)
    world.search("client", [job_of("good", 1000 + n) for n in range(9)], remembered([], tmp_path))
    countdown = iter(range(20 + seed * 3, -100_000, -1))
    world.run(lambda: next(countdown) == 0 and world.say("client", m.Goodbye()))
    assert not remembered(world.changes, tmp_path).in_flight
