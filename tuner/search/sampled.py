"""A sampled selection draws its configs at random, and stores the draw with their result."""

import itertools
import random

from tunepool.log import log_failures, logger
from tunepool.options import Options
from tunepool.results import NoValidConfig, Trial, no_valid_config
from tunepool.search.sweep import Selection, Sweep
from tunepool.store.records import ConfigSelection, StoredResults
from tunepool.store.store import ProblemStore

MOST_READ = 100_000  # of the configs of an iterator that is sampled, since it may have no end
_MOST_SAMPLES = 10  # bad inputs fail every config, however many there are


class SampledSelection(Selection):
    """This selection is `max_trials` configs drawn at random, which are stored with their result.

    A later search takes the stored sample whatever its own seed, as long as its space still has all of those configs.
    """

    def __init__(self, sweep: Sweep, options: Options, store: ProblemStore | None) -> None:
        super().__init__(sweep, store=store)
        self._size = min(sweep.policy.max_trials or sweep.space.size, sweep.space.size)
        self._undrawn = sweep.space.shuffled_positions(self._choose_seed(options))
        self._first_sample = self._draw()
        self._samples_drawn = 1
        self._failed: list[Trial] = []
        self._is_from_the_store = False
        self._has_begun = False
        self.positions = self._first_sample

    @property
    def accepts_stored_failures(self) -> bool:
        return self._is_from_the_store

    def resume(self, stored: StoredResults) -> None:
        found = self._find(stored.selection())
        self._is_from_the_store = bool(found)
        self.positions = found or self._first_sample

    def begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        self._is_from_the_store = False
        # A stored sample keeps its timings, so it is searched again unless the caller has asked for another.
        if self.sweep.policy.seed is not None or len(self.positions) != self._size:
            self.positions = self._first_sample
        self._log_sample()

    def replace_after(self, error: NoValidConfig) -> None:
        log_failures(self._name, error.trials)
        self._failed += error.trials
        sample = self._draw() if self._samples_drawn < _MOST_SAMPLES else []
        if not sample:
            raise self._all_failed() from None
        self._samples_drawn += 1
        self.positions = sample
        self._log_sample()

    def conclude(self, trials: dict[int, Trial]) -> None:
        if not self._is_from_the_store:
            self._save(self.positions)

    @property
    def _name(self) -> str:
        assert self._store is not None
        return self._store.problem.name

    def _choose_seed(self, options: Options) -> int | str:
        if options.policy.seed is not None:
            return options.policy.seed
        if self._store is None:
            return 0
        if options.force:
            return random.SystemRandom().getrandbits(32)
        return self._store.problem.id  # so that an interrupted search comes back to the same samples

    def _draw(self) -> list[int]:
        return sorted(itertools.islice(self._undrawn, self._size))

    def _find(self, earlier: ConfigSelection) -> list[int]:
        """Return where the configs of an earlier sample are now, or nothing unless all of them are still here."""
        if len(self._unmoved(earlier)) == len(earlier.positions):
            return list(earlier.positions)
        searched = range(min(self.sweep.space.size, MOST_READ))
        positions = {self.sweep.fingerprint_at(position): position for position in searched}
        if all(config_hash in positions for config_hash in earlier.fingerprints):
            return [positions[config_hash] for config_hash in earlier.fingerprints]
        return []

    def _log_sample(self) -> None:
        taken = len(self.positions)
        listed = self.sweep.space.size
        if taken < listed or listed == MOST_READ:
            space = f"the first {listed:,}" if listed == MOST_READ else f"{listed:,}"
            logger.info("%s: sampling %d of %s configs (max_iter); the others are left out", self._name, taken, space)

    def _all_failed(self) -> NoValidConfig:
        message = str(no_valid_config(self._name, self._failed, stored=False))
        untried = self.sweep.space.size - len(self._failed)
        if untried > 0:
            message += f"\nThese are {self._samples_drawn} samples of max_iter. The other {untried:,} were not tried."
        return NoValidConfig(message, self._failed)
