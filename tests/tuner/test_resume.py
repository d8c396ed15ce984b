"""Seeded properties of searches whose coordinator or host goes down, again and again."""

import itertools
import random

import pytest

from simulation import EXPECTED_STATUS, PoolDown, SimulatedPool, job_of, jobs_of, stored_after
from tunepool.coordinator.effects import Send
from tunepool.protocol import messages as m
from tunepool.store.records import MAX_CRASH_COUNT, WHOLE_SEARCH, SaveInFlight

HOST_KILLERS = ["host killer", "host killer in the race", "host killer in compiling"]


class Host:
    """A Host runs one search again after each outage, on a new pool and with what the store has kept."""

    def __init__(self, seed, configs, folder, loses_power=False):
        self.rng = random.Random(seed)
        self.folder = folder
        self.loses_power = loses_power  # then only the changes that were synced are kept
        self.jobs = jobs_of(configs)
        self.stored = stored_after([], folder)
        self.outages = 0
        self.pool = None  # that of the latest attempt

    def attempt(self, lifetime=None):
        """Run the search, and go down after `lifetime` messages. Return whether the search came to its end."""
        pool = SimulatedPool(self.rng.random(), devices=self.rng.randint(1, 3), cores=self.rng.randint(1, 3))
        self.pool = pool
        pool.search("client", self.jobs, self.stored)
        delivered = itertools.count()

        def go_down_in_time():
            if next(delivered) == lifetime:
                raise PoolDown

        try:
            pool.run(go_down_in_time)
        except PoolDown:
            self.outages += 1
            kept = pool.changes[: pool.synced] if self.loses_power else pool.changes
            self.stored = stored_after(kept, self.folder)
            return False
        self.stored = stored_after(pool.changes, self.folder)
        return True

    def run_until_done(self, most_outages):
        while not self.attempt():
            assert self.outages <= most_outages

    def launched(self):
        """Return the ids of the jobs that the latest attempt has launched."""
        return {self.jobs[index].id for index in self.pool.launched_jobs()}


def configs_with(rng, behaviours):
    """Return some good configs and one of each behaviour, in a random order. The good ones are the slowest."""
    configs = [(behaviour, 1000 + n) for n, behaviour in enumerate(behaviours)]
    configs += [("good", 1010 + n) for n in range(rng.randint(2, 12))]
    return rng.sample(configs, len(configs))


@pytest.mark.parametrize("seed", range(60))
def test_a_search_that_goes_down_twice_ends_as_an_unbroken_one_would(seed, tmp_path):
    rng = random.Random(seed)
    behaviours = rng.choices([behaviour for behaviour in EXPECTED_STATUS if behaviour != "lazy"], k=5)
    configs = configs_with(rng, behaviours)
    host = Host(seed, configs, tmp_path, loses_power=seed % 3 == 0)
    for _ in range(MAX_CRASH_COUNT - 1):
        host.attempt(lifetime=rng.randrange(200))
    known_bad = {record.trial for record in host.stored.records.values() if record.outcome.status.is_config_fault}
    host.run_until_done(most_outages=2)
    assert host.pool.statuses("client") == [EXPECTED_STATUS[behaviour] for behaviour, _ in configs]
    sound = [(behaviour, time_us) for behaviour, time_us in configs if EXPECTED_STATUS[behaviour] == "ok"]
    assert configs[host.pool.ending("client").winner] == min(sound, key=lambda config: config[1])
    assert not known_bad & host.launched()
    assert not host.stored.in_flight


@pytest.mark.parametrize("loses_power", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_a_config_that_takes_the_host_down_is_given_up_and_no_other_with_it(seed, loses_power, tmp_path):
    rng = random.Random(seed)
    killers = rng.choices(HOST_KILLERS, k=rng.randint(1, 2))
    configs = configs_with(rng, killers)
    host = Host(seed, configs, tmp_path, loses_power)
    host.run_until_done(most_outages=MAX_CRASH_COUNT * len(killers) + loses_power)
    assert host.pool.statuses("client") == ["ok" if behaviour == "good" else "error" for behaviour, _ in configs]
    errors = [outcome for outcome in host.pool.outcomes("client") if outcome.status == "error"]
    assert all("pool or host went down" in outcome.detail for outcome in errors)
    assert configs[host.pool.ending("client").winner] == ("good", 1010)

    assert host.attempt()
    assert not host.launched()


@pytest.mark.parametrize("seed", range(20))
def test_what_is_in_flight_is_written_down_before_it_is_ordered(seed):
    pool = SimulatedPool(seed, devices=2)
    jobs = jobs_of(configs_with(pool.rng, ["fault", "late fault", "lazy"]))
    perform = pool.perform
    orders = []

    def perform_and_check(effects):
        perform(effects)  # the server, too, writes a step's changes before it sends
        logged = [change for change in pool.changes if isinstance(change, SaveInFlight)]
        crash_counts = {change.trial: change.in_flight.crash_count for change in logged}
        for effect in effects:
            if isinstance(effect, Send) and isinstance(effect.message, m.Run):
                orders.append(effect.message)
                assert pool.synced
                assert crash_counts[WHOLE_SEARCH]
                assert all(crash_counts[jobs[task.job].id] == 1 for task in effect.message.tasks)

    pool.perform = perform_and_check
    pool.search("client", jobs)
    pool.run()
    assert len(orders) >= len(jobs)


@pytest.mark.parametrize("seed", range(20))
def test_a_client_that_leaves_casts_no_suspicion(seed, tmp_path):
    pool = SimulatedPool(seed)
    pool.search("client", [job_of("good", 1000 + n) for n in range(9)])
    pool.run(pool.leaving_after(20 + seed * 3, "client"))
    assert not stored_after(pool.changes, tmp_path).in_flight
