"""A pool compiles, checks and times the choices that Inductor has for a matmul, a convolution or an attention.

Inductor lowers a whole graph before it asks for most of the times, so the choices are compiled ahead from the lowering
on. The library call among them is the reference.
"""

import functools
import math
import re
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch._inductor import select_algorithm
from torch._inductor.codecache import PyCodeCache
from triton import Config

from tunepool.api.inductor import fallback, first_launch, hooks
from tunepool.api.inductor.kernels import GeneratedKernel, KernelCandidate, passed_arguments
from tunepool.api.inductor.workload import Candidate, InductorWorkload, options_for
from tunepool.options import Options
from tunepool.protocol.types import Blob, Compile, digest
from tunepool.results import Result, behind_the_winner
from tunepool.runtime.payload.library_call import LibraryCall, current_switches
from tunepool.runtime.torch_modes import outside_torch_modes
from tunepool.search.ahead import CompilesAhead
from tunepool.search.search import Search
from tunepool.store.winners import FolderContents
from tunepool.strategies.space import Listed
from tunepool.workloads.base import CannotIsolate

Choice = Any  # a `ChoiceCaller`
Timings = dict[Choice, float]  # in milliseconds; a choice that has failed has infinity

_WORKSPACE = "workspace"
_INPUTS_SHOWN = 4
_FIELD = re.compile(r"(\w+)=(\d+|True|False)\b")  # in a choice's description

_kernels: weakref.WeakKeyDictionary[Choice, GeneratedKernel] = weakref.WeakKeyDictionary()
_ahead: dict[str, CompilesAhead] = {}  # by the template's `code_id`, until its search has ended


def compile_ahead(selector: Any, given: Mapping[str, Any]) -> Sequence[Choice]:
    """Begin the compiles for a call of `make_precompile_fn`. Return the choices that Inductor must compile itself."""
    choices: Sequence[Choice] = given["choices"]
    key = given.get("benchmark_inputs_key") or given["inputs_key"]
    if len(selector.lookup(choices, given["name"], key, benchmark=None)) == len(choices):
        return choices  # Inductor's cache has all their times, so it compiles nothing
    template = _template_of(choices)
    if template is None:
        return choices
    template.compile_ahead()
    first_launch.demand.note_that_a_pool_pays()
    return [choice for choice in choices if choice not in template.kernels]


def time_choices(
    given: Mapping[str, Any], time_with_inductor: Callable[[list[Choice]], Timings], choices: list[Choice]
) -> Timings:
    """Stand in for the function that a call of `make_benchmark_fn` returns."""
    template = None
    timings: Timings = {}
    with fallback.left_to_inductor("a template"):
        template = _template_of(choices)
    if template is None:
        return time_with_inductor(choices)
    with fallback.left_to_inductor(template.name), outside_torch_modes(), template.first_kernel.on_its_device():
        timings = _time_in_a_pool(template, given)
    if not timings:
        timings = dict.fromkeys([*template.known_bad, *_failing_to_compile(template, given)], math.inf)
    others = [choice for choice in choices if choice not in timings]
    for choice in others:
        if choice not in template.choices:
            fallback.announce_once(f"a choice beside {template.name}", f"it is a {type(choice).__name__}")
    return timings | (time_with_inductor(others) if others else {})


def _template_of(choices: Sequence[Choice]) -> "_Template | None":
    """Return the template of choices among which there is a Triton kernel, or None if the user's settings skip it."""
    if getattr(select_algorithm, "use_pipelined_autotuning", bool)():  # from torch 2.11 on
        raise CannotIsolate("pipeline_max_autotune_gemm is set")
    kernels = {each: _kernel_of(each) for each in choices if isinstance(each, select_algorithm.TritonTemplateCaller)}
    first = next(iter(kernels.values()))
    options = options_for(first.fn.fn, first.fn.arg_names)
    return None if options is None else _Template(choices, kernels, options)


def _kernel_of(choice: Choice) -> GeneratedKernel:
    if choice not in _kernels:
        request = choice.bmreq
        module = PyCodeCache.load_by_key_path(request.module_cache_key, request.module_path)
        _kernels[choice] = GeneratedKernel(getattr(module, request.kernel_name))
    return _kernels[choice]


def _time_in_a_pool(template: "_Template", given: Mapping[str, Any]) -> Timings:
    """Return the times of the template's choices, on the scale of Inductor's own timer."""
    if given.get("is_collective") or inductor_config.profile_bandwidth_with_do_bench_using_profiling:
        raise CannotIsolate("Inductor times it in a way that a worker cannot")
    selector = select_algorithm.AlgorithmSelectorCache
    tensors = selector.get_inputs(
        template.choices, given["input_nodes"], given["layout"], given["input_gen_fns"], given.get("hint_override")
    )
    times = template.search(tensors)
    # Inductor compares the best time with those that it takes of fused kernels, and its timer reads differently.
    fastest = min(times, key=times.__getitem__)
    inductors_time = selector.benchmark_choices([fastest], tensors)[fastest]
    if not math.isfinite(inductors_time):
        raise CannotIsolate("the fastest choice does not run in this process")
    return {choice: time * inductors_time / times[fastest] for choice, time in times.items()}


def _failing_to_compile(template: "_Template", given: Mapping[str, Any]) -> list[Choice]:
    """Have Inductor compile the kernels after all, since only that step of its own survives a compiler's error."""
    choices = list(template.kernels)
    selector = select_algorithm.get_algorithm_selector_cache()
    key = select_algorithm.create_inputs_key(given["input_nodes"])
    wait_for_compiles = hooks.inductors_method("make_precompile_fn", selector)(choices, template.name, key)
    wait_for_compiles()
    return [choice for choice in choices if choice.failed]


class _Template:
    """A template is the choices for one operator that a pool can run: Triton kernels, and then library calls."""

    def __init__(self, choices: Sequence[Choice], kernels: dict[Choice, GeneratedKernel], options: Options) -> None:
        self.kernels = kernels
        self._library_calls = [choice for choice in choices if type(choice) is select_algorithm.ExternKernelCaller]
        self.choices: list[Choice] = [*kernels, *self._library_calls]
        self.known_bad: list[Choice] = []  # Inductor must not launch these, should the search fail
        self.first_kernel = next(iter(kernels.values()))
        self.name = self.first_kernel.name
        call_names = [choice.name for choice in self._library_calls]
        self._space = Listed([*_configs_of(kernels), *call_names])
        self._options = replace(options, baseline=next(iter(call_names), None))
        self._workload = self._workload_without_inputs()

    def _workload_without_inputs(self) -> InductorWorkload:
        request = self.choices[0].bmreq
        # With dynamic shapes, a kernel's text does not have the sizes.
        layouts = [(each.dtype, each.sizes, each.strides, each.offset) for each in request.input_tensor_meta]
        sizes = [value for value in request.extra_args if isinstance(value, int)]
        switches = current_switches(), torch.backends.cuda.matmul.fp32_precision
        hashes = [choice.hash_key() for choice in self.choices]
        candidates = [KernelCandidate(kernel, kernel.config) for kernel in self.kernels.values()]
        return InductorWorkload(
            key=", ".join("x".join(map(str, each.sizes)) for each in request.input_tensor_meta[:_INPUTS_SHOWN]),
            check=self._options.check,
            timing=self._options.timing,
            kernel_name=self.name,
            code_id=digest(self.first_kernel.id, repr((layouts, sizes, switches)), *hashes),
            device=self.first_kernel.device,
            candidate_at=candidates.__getitem__,
        )

    def compile_ahead(self) -> None:
        """Begin to compile the kernels, the longest compiles first, unless an equal template has done that."""
        workload = self._workload
        if workload.code_id not in _ahead:
            costs = {position: workload.compile_cost(self._space.at(position)) for position in range(len(self.kernels))}
            positions = sorted(costs, key=costs.__getitem__, reverse=True)
            with self.first_kernel.on_its_device():
                _ahead[workload.code_id] = CompilesAhead(workload, self._space, positions, self._options)

    def search(self, tensors: Any) -> Timings:
        """Return each choice's time in a worker, on the inputs that Inductor has made."""
        search = Search(self._with_inputs(self._workload, tensors), self._space, self._options)
        try:
            result = search.run()
        finally:
            bad = [self.choices[position] for position in search.known_bad]
            self.known_bad = bad if len(bad) < len(self.choices) else []
            if self._workload.code_id in _ahead:
                _ahead.pop(self._workload.code_id).cancel()
        trials = result.trials[: len(self.kernels)]
        if not any(trial.time_us is not None or trial.status.is_config_fault for trial in trials):
            raise CannotIsolate(f"none of its kernels runs in a worker: {trials[0].detail}")
        return self._timings_of(result)

    def _with_inputs(self, workload: InductorWorkload, tensors: Any) -> InductorWorkload:
        inputs, out = tensors.triton.unpack()
        out.zero_()  # as Inductor does, so a template may rely on it
        arguments = passed_arguments(self.first_kernel.autotuner, [*inputs, out])
        candidates: list[Candidate] = []
        workspaces: dict[str, torch.Tensor] = {}
        for choice, kernel in self.kernels.items():
            extra_args = [_or_workspace(value, choice.bmreq, out, workspaces) for value in choice.bmreq.extra_args]
            candidates.append(KernelCandidate(kernel, kernel.config, [*inputs, out, *extra_args]))
        check = workload.check and replace(workload.check, ignore=[*workload.check.ignore, *workspaces])
        arguments |= workspaces
        reference = None
        if self._library_calls:
            views, out_view = tensors.extern.unpack()
            arguments |= {f"input {number} of the library call": view for number, view in enumerate(views)}
            calls = [
                LibraryCall(_by_value(choice.to_callable()), tuple(views), out_view, choice.has_out_variant)
                for choice in self._library_calls
            ]
            candidates += map(_LibraryCandidate, self._library_calls, calls)
            reference = calls[0].as_reference
        # This only marks the check as having a reference. The bound one holds tensors, so the workload carries it.
        check = check and replace(check, reference=reference and LibraryCall.as_reference)
        return replace(
            workload, check=check, candidate_at=candidates.__getitem__, arguments=arguments, reference=reference
        )

    def _timings_of(self, result: Result) -> Timings:
        """Return the times by choice. No kernel reads faster than the winner, which alone has had every check."""
        timings = {}
        winners_us: Any = result.best.time_us
        for trial in result.trials:
            choice = self.choices[trial.position]
            time_us = math.inf if trial.time_us is None else trial.time_us
            if choice in self.kernels and trial is not result.best:
                time_us = behind_the_winner(time_us, winners_us, margin=1e-6)
            timings[choice] = time_us / 1000
        return timings


def _configs_of(kernels: Mapping[Choice, GeneratedKernel]) -> list[Config]:
    """Return a config for each kernel, for people and for reports. It has the fields in which the kernels differ."""
    fields = []
    for choice, kernel in kernels.items():
        numbers = {name: int(text) if text.isdigit() else text for name, text in _FIELD.findall(choice.description)}
        fields.append({"template": kernel.name} | numbers)
    configs = []
    for own, kernel in zip(fields, kernels.values(), strict=True):
        differing = {name: value for name, value in own.items() if any(each.get(name) != value for each in fields)}
        values = {name: value for name, value in differing.items() if name not in kernel.config.all_kwargs()}
        configs.append(Config(values, num_warps=kernel.config.num_warps, num_stages=kernel.config.num_stages))
    return configs


def _or_workspace(value: Any, request: Any, out: torch.Tensor, workspaces: dict[str, torch.Tensor]) -> Any:
    """Return one of a kernel's further arguments. If it stands for scratch memory, return that from `workspaces`."""
    if not isinstance(value, str | torch.Tensor):
        return value
    size = value.nbytes if isinstance(value, torch.Tensor) else int(request.workspace_size)  # torch 2.10 has a tensor
    name = f"{_WORKSPACE} of {size} bytes"
    if name not in workspaces:
        workspaces[name] = torch.zeros(size, dtype=torch.uint8, device=out.device)
    return workspaces[name]


def _by_value(function: Any) -> Any:
    """Return a function that is pickled by value if it is Inductor's, which takes a worker seconds to import."""
    if isinstance(function, functools.partial):
        return functools.partial(_by_value(function.func), *function.args, **function.keywords)
    if not (isinstance(function, types.FunctionType) and function.__module__.startswith("torch._inductor.")):
        return function
    copy = types.FunctionType(
        function.__code__, function.__globals__, argdefs=function.__defaults__, closure=function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@dataclass(frozen=True)
class _LibraryCandidate(Candidate):
    """A library candidate is a choice that calls a library such as cuBLAS or cuDNN."""

    choice: Choice
    call: LibraryCall

    is_reference = True

    @property
    def id(self) -> str:
        return digest(self.choice.hash_key())

    def runnable(self) -> LibraryCall:
        return self.call

    def compiles(self) -> tuple[Compile, ...]:
        return ()

    def description(self) -> tuple[str, Mapping[str, object]]:
        return f"# This is the library call {self.choice.name}.\n", {"arguments": self.call.inputs}

    def binaries(self, artifacts: Mapping[str, Blob]) -> FolderContents:
        return {}
