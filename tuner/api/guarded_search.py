"""An autotuner's search, which must not end a program that Triton would run: in a pool, or else in this process."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from triton import Config

from tunepool.api.call import FAILED, KernelCall, Timings
from tunepool.api.fallback import announce_fallback, cause_of
from tunepool.api.ranking import Obstacle, Ranking
from tunepool.runtime.host import env

if TYPE_CHECKING:  # `install` loads this file, and must not load torch
    from tunepool.api.docket import Docket

_MOST_LEADS = 64


@dataclass(frozen=True)
class Answer:
    """A search's result, by config."""

    configs: list[Config]
    winner: Config
    timings: Timings  # of those that were tried
    docket: "Docket | None" = None
    cache_hit: bool = False

    def has_ruled_out(self, config: Config) -> bool:
        """Return whether the config was one of the search's, and has failed or was left untried."""
        timing = self.timings.get(config, list(FAILED))
        return config in self.configs and isinstance(timing, list) and timing == list(FAILED)


class _UnderWay(threading.local):
    def __init__(self) -> None:
        self.kernels: list[object] = []


_under_way = _UnderWay()


class GuardedSearch:
    """Runs the searches of one autotuner."""

    def __init__(self, tritons_bench: Callable[[], Callable[..., Any]]) -> None:
        self._tritons_bench = tritons_bench
        self._leads: list[Config] = []  # earlier winners, the latest first; the autotuner's `cache` may be no dict
        self._has_warned = False

    def announce(self, name: str, cause: str) -> None:
        """Warn of the fallback, once for each autotuner."""
        announce_fallback(name, cause, quietly=self._has_warned)
        self._has_warned = True

    def run(self, call: KernelCall, configs: list[Config]) -> Answer:
        kernel = call.tuner.base_fn.__code__
        is_nested = kernel in _under_way.kernels
        _under_way.kernels.append(kernel)
        try:
            # A nested search could wait for the lock that the outer one holds.
            found = Obstacle("it is launched during its own search") if is_nested else self._in_a_pool(call, configs)
            ranking = found if isinstance(found, Ranking) else self._fall_back(call, configs, found)
        finally:
            _under_way.kernels.pop()
        winner = configs[ranking.winner]
        self._leads = [winner, *(each for each in self._leads if each is not winner)][:_MOST_LEADS]
        timings = {
            config: timing for config, timing in zip(configs, ranking.timings, strict=True) if timing is not None
        }
        timings[winner] = ranking.timings[ranking.winner]  # it may be listed twice
        return Answer(configs, winner, timings, ranking.docket, ranking.cache_hit)

    def _in_a_pool(self, call: KernelCall, configs: list[Config]) -> Ranking | Obstacle:
        try:
            from tunepool.api.call_search import in_a_pool

            return in_a_pool(call, configs, self._leads)
        except Exception as error:
            return Obstacle(cause_of(error, call.tuner))

    def _fall_back(self, call: KernelCall, configs: list[Config], obstacle: Obstacle) -> Ranking:
        if obstacle.otherwise is None:
            self.announce(call.name, obstacle.cause)
            return self._in_this_process(call, configs, obstacle)
        if env.strict():
            raise obstacle.otherwise
        try:
            ranking = self._in_this_process(call, configs, obstacle)
        except Exception as error:
            raise obstacle.otherwise from error
        self.announce(call.name, obstacle.cause)
        return ranking

    def _in_this_process(self, call: KernelCall, configs: list[Config], obstacle: Obstacle) -> Ranking:
        launch_errors: list[Exception] = []

        def bench(tuner: Any, config: Config) -> Any:
            try:
                with call.arguments_on_show():
                    return self._tritons_bench()(tuner, *call.args, config=config, **call.kwargs)
            except Exception as error:
                launch_errors.append(error)
                raise

        try:
            from tunepool.api.call_search import in_this_process

            return in_this_process(call, configs, self._leads, obstacle, bench)
        except Exception as error:
            if launch_errors:  # Triton would have raised it too
                raise
            cause = cause_of(error, call.tuner)
            if cause.splitlines()[-1] not in obstacle.cause:
                announce_fallback(call.name, cause)
        # Nothing of tunepool's is left in this loop.
        timings = {n: bench(call.tuner, config) for n, config in enumerate(configs) if n not in obstacle.known_bad}
        in_order = [timings.get(index, list(FAILED)) for index in range(len(configs))]
        return Ranking(min(timings, key=timings.__getitem__), in_order, None, [])
