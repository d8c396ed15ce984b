"""One search in a pool takes the place of Inductor's autotuning and coordinate descent for a generated kernel.

It begins at the same configs, and Inductor's `CoordescTuner` says which others there are.
"""

import copy
import functools
import itertools
import re
from collections.abc import Sequence, Set
from dataclasses import replace
from typing import Any

from torch._inductor.runtime.hints import HeuristicType
from triton import Config

from tunepool.api.inductor.kernels import GeneratedKernel, KernelCandidate, passed_arguments
from tunepool.api.inductor.workload import InductorWorkload, options_for
from tunepool.options import Options, SearchPolicy
from tunepool.search.ahead import CompilesAhead
from tunepool.search.search import Search
from tunepool.strategies.descent import Descent
from tunepool.strategies.space import Space
from tunepool.workloads.base import CannotIsolate

Values = dict[str, Any]  # a config's `kwargs`, with `num_warps` and `num_stages`

_OPTIONS = ("num_warps", "num_stages")
_REDUCTIONS = (HeuristicType.REDUCTION, HeuristicType.PERSISTENT_REDUCTION, HeuristicType.SPLIT_SCAN)
_MOST_STAGES = 8  # Inductor has no limit for these but shared memory
_SCRATCH = re.compile(r"(ws|sem)_ptr\d*")

_latest_winners: dict[str, Values] = {}  # by the kind of kernel and its sizes


def can_descend(autotuner: Any) -> bool:
    """Return whether Inductor would run coordinate descent at this kernel's first launch."""
    meta = autotuner.inductor_meta
    if not meta.get("coordinate_descent_tuning") or getattr(autotuner.configs[0], "found_by_coordesc", False):
        return False
    if hasattr(autotuner, "_should_coordesc_tune"):  # from torch 2.13 on
        return bool(autotuner._should_coordesc_tune)
    if autotuner.heuristic_type in _REDUCTIONS:
        return not autotuner.deterministic_mode
    return bool(autotuner.heuristic_type is HeuristicType.POINTWISE)


def would_vary_its_cached_pick(autotuner: Any) -> bool:
    """Return whether Inductor may try a smaller block beside the pick from its cache, as it does up to torch 2.12."""
    is_a_pick = getattr(autotuner.configs[0], "found_by_coordesc", False)
    is_a_reduction = autotuner.heuristic_type is HeuristicType.REDUCTION
    return bool(is_a_pick and is_a_reduction and not hasattr(autotuner, "_could_rblock_scale"))


def keep_from_varying(autotuner: Any) -> None:
    """Stop Inductor from adding a config with a smaller block when it compiles a reduction. It would go unchecked."""
    autotuner.inductor_meta["dynamic_scale_rblock"] = False


class KernelDescent:
    """A kernel descent is the search for one pointwise kernel or reduction."""

    def __init__(self, autotuner: Any, options: Options) -> None:
        if "combo_grid_meta" in autotuner.inductor_meta:
            raise CannotIsolate("it is a combo kernel")
        self._autotuner = autotuner
        self._kernel = GeneratedKernel(autotuner)
        self._space = _Neighbourhoods(autotuner)
        self._options = replace(options, policy=SearchPolicy(Descent(self._space.starts)))
        self._ahead: CompilesAhead | None = None
        self._is_over = False

    @classmethod
    def of(cls, autotuner: Any) -> "KernelDescent | None":
        """Return the kernel's descent, or None if the user's settings skip the kernel."""
        options = options_for(autotuner.fn.fn, autotuner.fn.arg_names)
        return None if options is None else cls(autotuner, options)

    def compile_ahead(self) -> None:
        """Begin to compile the configs that vote on the outputs, and the neighbours of the starts."""
        if self._is_over or self._kernel.device.target is None:
            return
        space = self._space
        voters = self._options.policy.voters(space, seed=0)
        positions = dict.fromkeys(itertools.chain(voters, *map(space.neighbours_at, space.start_positions())))
        with self._kernel.on_its_device():
            self._ahead = CompilesAhead(self._workload(args=()), space, list(positions), self._options)

    def close(self) -> None:
        """Compile nothing more ahead."""
        self._is_over = True
        if self._ahead is not None:
            self._ahead.cancel()

    def winner(self, args: Sequence[Any], may_use_a_pool: bool) -> Config | None:
        """Return the fastest sound config for these arguments of `CachingAutotuner.run`.

        Without a pool, return the stored one, or None if there is none.
        """
        autotuner = self._autotuner
        kind = repr((autotuner.heuristic_type, autotuner.size_hints, list(self._space.axes)))
        # What Inductor has fixed for this kernel, such as the size of a split, may differ from the earlier one's.
        leads = [_latest_winners[kind] | self._space.fixed] if kind in _latest_winners else []
        search = Search(self._workload(args), self._space, self._options, prior_winners=leads)
        try:
            result = search.run() if may_use_a_pool else search.look_up()
        except Exception:
            self._withhold_from_inductor(search.known_bad.keys())
            raise
        if result is None:
            return None
        _latest_winners[kind] = result.best.config
        return self._as_final(result.best.position)

    def _as_final(self, position: int) -> Config:
        """Return a config from which Inductor neither descends nor derives another."""
        config = self._space.config_of(self._space.at(position))
        config.found_by_coordesc = True
        keep_from_varying(self._autotuner)
        return config

    def _withhold_from_inductor(self, bad: Set[int]) -> None:
        """Keep Inductor from reaching the configs that a failed search has found to be bad, unless all are."""
        starts = self._space.start_positions()
        sound = [each for each in starts if each not in bad]
        sound = sound or [each for each in self._space.neighbours_at(starts[0]) if each not in bad]
        if bad and sound:
            self._autotuner.configs = [self._as_final(position) for position in sound]

    def _workload(self, args: Sequence[Any]) -> InductorWorkload:
        autotuner = self._autotuner
        arguments = passed_arguments(autotuner, args)
        check = self._options.check
        if check is not None:
            # A workspace is scratch, except that a mix-order reduction leaves its partial sums there.
            scratch = [] if autotuner.is_mix_order_reduction else filter(_SCRATCH.fullmatch, arguments)
            check = replace(check, reference=None, ignore=[*check.ignore, *scratch])

        @functools.cache
        def candidate_at(position: int) -> KernelCandidate:
            return KernelCandidate(self._kernel, self._space.config_of(self._space.at(position)), args)

        return InductorWorkload(
            key=", ".join(f"{name}={size}" for name, size in (autotuner.size_hints or {}).items()),
            check=check,
            timing=self._options.timing,
            kernel_name=self._kernel.name,
            code_id=self._kernel.id,
            device=self._kernel.device,
            candidate_at=candidate_at,
            arguments=arguments,
        )


class _Neighbourhoods(Space):
    """This space has the configs that Inductor's own descent could reach, with its own idea of their neighbours."""

    def __init__(self, autotuner: Any) -> None:
        self._tuner = autotuner.coordesc_tuner
        self._meta = autotuner.inductor_meta
        self._first = autotuner.configs[0]
        self.starts = [_values_of(config) for config in autotuner.configs]
        self._tunable = [name for name in self._tuner.tunable_fields if name in self.starts[0]]
        self.fixed = {name: value for name, value in self.starts[0].items() if name not in self._tunable}
        for config, values in zip(autotuner.configs, self.starts, strict=True):
            if values.keys() != self.starts[0].keys() or self.config_of(values).all_kwargs() != config.all_kwargs():
                raise CannotIsolate("its configs differ in more than the values of their fields")
        super().__init__({name: self._reachable(name) for name in self.starts[0]})

    def start_positions(self) -> list[int]:
        return [self.position_given_by("Inductor", start) for start in self.starts]

    def config_of(self, values: Values) -> Config:
        """Return Inductor's form of a config."""
        config = copy.copy(self._first)
        config.kwargs = {name: value for name, value in values.items() if name not in _OPTIONS}
        config.num_warps = values["num_warps"]
        config.num_stages = values["num_stages"]
        return config

    def allows(self, position: int) -> bool:
        if not super().allows(position):
            return False
        values = self.at(position)
        return values in self.starts or bool(self._tuner.is_valid_config(self.config_of(values)))

    def neighbours_at(self, position: int) -> list[int]:
        centre = self.at(position)
        moves = [{name: value} for name in self._tunable for value in self._steps(name, centre[name])]
        if self._meta.get("coordinate_descent_check_all_directions"):
            radius = self._meta.get("coordinate_descent_search_radius", 1)
            choices = [[centre[name], *self._steps(name, centre[name], radius)] for name in self._tunable]
            moves += [dict(zip(self._tunable, values, strict=True)) for values in itertools.product(*choices)]
        found = dict.fromkeys(self.position(centre | move) for move in moves)
        return [each for each in found if each is not None and each != position]

    def _steps(self, name: str, value: int, radius: int = 1) -> list[int]:
        values = self._tuner.get_neighbour_values(name, value, radius=radius)
        return [each for each in values if name.lower() != "num_stages" or each <= _MOST_STAGES]

    def _reachable(self, name: str) -> list[Any]:
        """Return the values that a field has at the start, and all that steps lead to."""
        values = list(dict.fromkeys(start[name] for start in self.starts))
        if name in self._tunable:
            for value in values:  # the list grows as it is read
                values += [each for each in self._steps(name, value) if each not in values]
        return values


def _values_of(config: Config) -> Values:
    return dict(config.kwargs) | {name: getattr(config, name) for name in _OPTIONS}
