"""The search behind `autotune_launch`: over a sample of the space, which is stored with its result."""

import weakref
from typing import Any

import torch

from tunepool.api.fallback import announce_fallback
from tunepool.api.ranking import Obstacle, Ranking
from tunepool.api.site import Site
from tunepool.compat.recipe import Recipe
from tunepool.log import log_failures, logger
from tunepool.results import NoValidConfig, Trial, no_valid_config
from tunepool.search.population import MOST_READ, Population
from tunepool.store.records import ConfigSelection, SaveSelection, StoredResults

_warned_of_fallback: "weakref.WeakSet[Any]" = weakref.WeakSet()


def search_sample(
    site: Site, recipe: Recipe, population: Population, max_iter: int, seed: int | None
) -> tuple[list[Any], Ranking]:
    """The configs that took part, and how they did."""
    since, name = site.options.since, site.shelf.problem.name
    before = site.shelf.load(since)
    if (found := _recall(site, recipe, population, before, since)) is not None:
        return found
    if site.target is not None:
        torch.cuda.synchronize()  # not during the turn: the GPU's work may be waiting for another rank
    with site.shelf.locked("-sample"):
        # If another process has searched since this one asked, all that waited for it get its answer.
        if (stored := site.shelf.load(since)).concluded_at != before.concluded_at:
            stored, since = site.shelf.load(0), 0
        if (found := _recall(site, recipe, population, stored, since)) is not None:
            return found
        # Unless it is told otherwise, an interrupted search comes back to the same samples.
        drawn = seed if seed is not None or site.options.force else site.shelf.problem.id
        positions, ranking = _first_with_a_winner(site, recipe, population, population.samples(max_iter, drawn))
        configs = population.at(positions)
        if isinstance(ranking, Ranking):
            fingerprints = tuple(map(population.fingerprint_at, positions))
            site.shelf.save(SaveSelection(site.shelf.problem, ConfigSelection(tuple(positions), fingerprints)))
            return configs, ranking
    announce_fallback(name, ranking.cause, quietly=site.subject.kernel in _warned_of_fallback)
    _warned_of_fallback.add(site.subject.kernel)
    return configs, recipe.in_this_process(configs, ranking, site.options)


def _first_with_a_winner(
    site: Site, recipe: Recipe, population: Population, samples: list[list[int]]
) -> tuple[list[int], Ranking | Obstacle]:
    name, listed = site.shelf.problem.name, len(population.configs)
    failed: list[Trial] = []
    for positions in samples:
        _log_sampling(name, len(positions), listed)
        try:
            return positions, recipe.search(site, population.at(positions)).run()
        except NoValidConfig as error:
            log_failures(name, error.trials)
            failed += error.trials
    message = str(no_valid_config(name, failed, stored=False))
    if len(failed) < listed:
        message += f"\nThese are {len(samples)} samples of max_iter. The other {listed - len(failed):,} were not tried."
    raise NoValidConfig(message, failed)


def _recall(
    site: Site, recipe: Recipe, population: Population, stored: StoredResults, since: float
) -> tuple[list[Any], Ranking] | None:
    if not stored.selection().positions or (positions := population.find(stored.selection())) is None:
        return None
    configs = population.at(positions)
    ranking = recipe.search(site, configs, retries=False).recall(since)
    return None if ranking is None else (configs, ranking)


def _log_sampling(name: str, taken: int, listed: int) -> None:
    if taken < listed or listed == MOST_READ:
        space = f"the first {listed:,}" if listed == MOST_READ else f"{listed:,}"
        logger.info("%s: sampling %d of %s configs (max_iter); the others are left out", name, taken, space)
