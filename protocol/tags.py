"""A tag is the permanent name of one of tunepool's own classes or functions in stored ids and stored pickles.

A tag never changes, although it looks like a module path. To move or rename one of these, change only its location
below. The attributes and methods of a tagged class are stored by name too, so they cannot be renamed.

Stored pickles call `find` by its module path, so this file is the one that cannot move.
"""

import pkgutil
from typing import Any

LOCATIONS = {
    # A fingerprint meets these in the values that tunepool itself builds.
    "protocol.payload.entries:Program": "tunepool.runtime.payload.entries.Program",
    "protocol.payload.entries:Timer": "tunepool.runtime.payload.entries.UserTimer",
    "protocol.payload.modes:TorchModes": "tunepool.runtime.torch_modes.TorchModes",
    "protocol.triton.launch:Hooks": "tunepool.runtime.triton.launch.Hooks",
    "protocol.triton.launch:ZeroArguments": "tunepool.runtime.triton.launch.ZeroArguments",
    "protocol.triton.compiler_setup:StagesHook": "tunepool.runtime.triton.compile.StagesHook",
    "api.autotune:PoolAutotuner": "tunepool.api.autotune.PoolAutotuner",
    "api.triton_kernel:_Hinted": "tunepool.workloads.triton.KernelWithHints",
    "adapters.helion_candidate:Candidate": "tunepool.adapters.helion_candidate.Candidate",
    "adapters.helion_candidate:Runner": "tunepool.adapters.helion_candidate.Runner",
    "adapters.tilelang_build:Build": "tunepool.adapters.tilelang_build.Build",
    "adapters.tilelang_factory:Factory": "tunepool.adapters.tilelang_factory.Factory",
    "adapters.tilelang_factory:_DecoratedLater": "tunepool.adapters.tilelang_factory._DecoratedLater",
    "adapters.tilelang_kernel:_launch": "tunepool.adapters.tilelang_kernel._launch",
    "search.parameters:Axis": "tunepool.strategies.space.Axis",
    "search.parameters:RangeAxis": "tunepool.strategies.space.RangeAxis",
    "search.space:Listed": "tunepool.strategies.space.Listed",
    "search.space:LongRange": "tunepool.strategies.space.LongRange",
    "runtime.payload.library_call:LibraryCall": "tunepool.runtime.payload.library_call.LibraryCall",
    "strategies.descent:Descent": "tunepool.strategies.descent.Descent",
    # These are public, so a user's code may read them and a `build` may return them.
    "api.autotune:autotune": "tunepool.api.autotune.autotune",
    "api.install:install": "tunepool.api.install.install",
    "api.install:uninstall": "tunepool.api.install.uninstall",
    "api.tune:sweep": "tunepool.api.tune.sweep",
    "api.tune:tune": "tunepool.api.tune.tune",
    "client.pool:Pool": "tunepool.pool.pool.Pool",
    "client.pool:connect": "tunepool.pool.pool.connect",
    "client.results:NoValidConfig": "tunepool.results.NoValidConfig",
    "client.results:Result": "tunepool.results.Result",
    "results:SearchCancelled": "tunepool.results.SearchCancelled",
    "client.results:Trial": "tunepool.results.Trial",
    "protocol.jobs:Activity": "tunepool.protocol.types.Activity",
    "protocol.jobs:Doing": "tunepool.protocol.types.ActivityKind",
    "protocol.jobs:Status": "tunepool.protocol.types.Status",
    "protocol.jobs:Target": "tunepool.protocol.types.Target",
    "protocol.payload.building:Files": "tunepool.runtime.build.Files",
    "protocol.payload.building:TooLarge": "tunepool.runtime.build.TooLarge",
    "protocol.payload.building:build_target": "tunepool.runtime.build.build_target",
    "protocol.payload.check:Check": "tunepool.runtime.check.Check",
    "search.space:Space": "tunepool.strategies.space.Space",
    "search.strategy:Scope": "tunepool.strategies.base.Scope",
    "search.strategy:Strategy": "tunepool.strategies.base.Strategy",
    "compat.exhaustive:exhaustive_search": "tunepool.compat.exhaustive.exhaustive_search",
    "compat.launch:TunedResult": "tunepool.compat.launch.TunedResult",
    "compat.launch:autotune_launch": "tunepool.compat.launch.autotune_launch",
    "compat.launch:clear_autotune_cache": "tunepool.compat.launch.clear_autotune_cache",
    "reports.json_file:to_json": "tunepool.reports.json_file.to_json",
    "reports.page:to_html": "tunepool.reports.page.to_html",
    "reports.spreadsheet:to_csv": "tunepool.reports.spreadsheet.to_csv",
    "reports.vllm:to_vllm": "tunepool.reports.vllm.to_vllm",
    "reports.vllm:to_vllm_block_fp8": "tunepool.reports.vllm.to_vllm_block_fp8",
    "reports.sglang:to_sglang": "tunepool.reports.sglang.to_sglang",
    "reports.sglang:to_sglang_block_fp8": "tunepool.reports.sglang.to_sglang_block_fp8",
    "adapters.helion:autotuner": "tunepool.adapters.helion.autotuner",
    "adapters.helion_provider:TunepoolProvider": "tunepool.adapters.helion_provider.TunepoolProvider",
    "adapters.tilelang:Tuned": "tunepool.adapters.tilelang.Tuned",
    "adapters.tilelang:load": "tunepool.adapters.tilelang.load",
    "adapters.tilelang:tune": "tunepool.adapters.tilelang.tune",
    # A pickle of the user's code calls these in order to rebuild that code.
    "protocol.payload.code:_blank_module": "tunepool.runtime.payload.code._blank_module",
    "protocol.payload.code:_cached_property": "tunepool.runtime.payload.code._cached_property",
    "protocol.payload.code:_ignore_state": "tunepool.runtime.payload.code._ignore_state",
    "protocol.payload.code:_load_code": "tunepool.runtime.payload.code._load_code",
    "protocol.payload.code:_lru_cached": "tunepool.runtime.payload.code._lru_cached",
    "protocol.payload.operators:Definition": "tunepool.runtime.payload.code.OperatorDefinition",
    "protocol.payload.operators:_declare": "tunepool.runtime.payload.code._declare_operator",
    "protocol.payload.operators:_define": "tunepool.runtime.payload.code._define_operator",
    "protocol.payload.operators:_from_torch_ops": "tunepool.runtime.payload.code._from_torch_ops",
    "protocol.payload.operators:_imported": "tunepool.runtime.payload.code._imported_operator",
    "protocol.triton.kernels:Parts": "tunepool.runtime.triton.kernels.KernelSnapshot",
    "protocol.triton.kernels:_blank": "tunepool.runtime.triton.kernels._blank_kernel",
    "protocol.triton.kernels:_imported": "tunepool.runtime.triton.kernels._imported",
    "protocol.triton.kernels:_put_together": "tunepool.runtime.triton.kernels._restore_kernel",
    # A recording holds these too.
    "api.buckets:_UpperBounds": "tunepool.api.buckets._UpperBounds",
    "runtime.payload.tensors:_set_attributes": "tunepool.runtime.payload.tensors._set_attributes",
    "runtime.payload.tensors:_stripped_tensor": "tunepool.runtime.payload.tensors._stripped_tensor",
}
TAGS = {location: tag for tag, location in LOCATIONS.items()}


def tag_of(definition: Any) -> str | None:
    """Return the tag of a class or function, if it has one. A method's tag is made from that of its class."""
    outer_name, dot, inner_name = definition.__qualname__.partition(".")
    tag = TAGS.get(f"{definition.__module__}.{outer_name}")
    return None if tag is None else tag + dot + inner_name


def find(tag: str) -> Any:
    """Return the class, function or method that has this tag."""
    path, _, qualified_name = tag.partition(":")
    outer_name, dot, inner_name = qualified_name.partition(".")
    module, _, name = LOCATIONS[f"{path}:{outer_name}"].rpartition(".")
    return pkgutil.resolve_name(f"{module}:{name}{dot}{inner_name}")
