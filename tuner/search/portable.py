"""A daemon's workers may run on any host. This module works out what they need, and leaves out this host's paths."""

import os
import pickle
import pickletools
import re
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tunepool.protocol.types import Blob, Environment, Job
from tunepool.runtime.host import env
from tunepool.runtime.host.addresses import host_id
from tunepool.runtime.host.packages import package_of, version_of
from tunepool.runtime.payload.code import Pickled, PickledFunction
from tunepool.runtime.payload.imports import Imports
from tunepool.runtime.payload.user_code import imported_files, is_installed, pack_noted
from tunepool.runtime.triton import compiler_files
from tunepool.runtime.triton.compile import default_libdevice

# Triton's version is compared when a peer joins, and tunepool's protocol with each message. Only the pickles name
# cloudpickle, and not the user's code.
_NOT_COMPARED = ("triton", "tunepool", "cloudpickle", "__main__")
_MOST_PATH_PARTS = 4
_END_OF_A_PICKLED_PATH = re.compile(
    b"|".join(re.escape(suffix.encode() + pickle.MEMOIZE) for suffix in compiler_files.SUFFIXES)
)


def portable_environment(
    own: Environment, pickles: Sequence[Blob], jobs: Sequence[Job], *, is_for_a_gpu: bool, shares_host: bool
) -> Environment:
    """Return this process's environment as a daemon's workers need it for these pickles and jobs.

    The working folder and the import path stay in it only if the daemon has a node that `shares_host` with the client.
    """
    compiles = [task for job in jobs for task in job.compiles]
    blobs = [*pickles, *(job.entry for job in jobs)]
    for task in compiles:
        blobs += [task.code, task.request]
    code = [blob for blob in dict.fromkeys(blobs) if isinstance(blob, Pickled)]
    functions = list(dict.fromkeys(function for each in code for function in each.references.functions))
    imports = Imports(functions)

    needed = _versions({"torch", *imports.certain}.union(*(each.references.modules for each in code)))
    optional = _versions(imports.possible - imports.certain)
    files = {alias: contents for task in compiles for alias, contents in task.files.items()}
    if is_for_a_gpu:
        paths = _compiler_files_named(code, functions, imports)
        files |= {compiler_files.alias_of(path): compiler_files.read(path) for path in paths}
        files[compiler_files.LIBDEVICE] = compiler_files.read(default_libdevice())

    variables = env.shared_variables()
    chosen_settings = {name: own.settings[name] for name in own.settings.keys() & variables}
    portable = replace(
        own,
        settings=env.portable(own.settings) | chosen_settings,
        variables=variables,
        modules=pack_noted(),
        files=files,
        packages=optional | needed,
        optional_packages=tuple(sorted(optional.keys() - needed.keys())),
        host=host_id(),
    )
    return portable if shares_host else portable.without_paths()


def _versions(modules: Iterable[str]) -> dict[str, str]:
    """Return the versions of torch and of the installed packages that these modules belong to."""
    packages = set()
    for module in modules:
        top = module.partition(".")[0]
        if top in _NOT_COMPARED or top in sys.stdlib_module_names:
            continue
        spec = package_of(module)
        if spec is not None and spec.origin is not None and (top == "torch" or is_installed(spec.origin)):
            packages.add(spec.name)
    versions = {package: version_of(package) for package in sorted(packages)}
    return {package: version for package, version in versions.items() if version is not None}


def _compiler_files_named(code: Iterable[Pickled], functions: Iterable[PickledFunction], imports: Imports) -> set[str]:
    """Return the paths in this code's values and constants that lead to a file which Triton's compiler could read."""
    candidates: set[str] = set()
    for each in code:
        candidates |= each.references.paths
        if _END_OF_A_PICKLED_PATH.search(each.data):  # this is far quicker than reading the pickle
            candidates.update(value for _, value, _ in pickletools.genops(each.data) if isinstance(value, str))
    for function in functions:
        candidates.update(_paths_in(function.code, function.code.co_filename))
    for file, module in imported_files(sorted(imports.possible)):
        candidates.update(_paths_in(module, file))
    return {path for path in candidates if path.endswith(compiler_files.SUFFIXES) and os.path.isfile(path)}


def _paths_in(code: types.CodeType, file: str) -> Iterator[str]:
    """Yield the paths that some code may make of its constants, as in `Path(__file__).parent / "lib" / "math.bc"`."""
    folder = os.path.dirname(os.path.abspath(file))
    texts = list(_text_constants(code))
    for end, text in enumerate(texts, 1):
        if text.endswith(compiler_files.SUFFIXES):
            yield text
            for start in range(max(0, end - _MOST_PATH_PARTS), end):
                yield os.path.join(folder, *(part.lstrip("/") for part in texts[start:end]))


def _text_constants(holder: object) -> Iterator[str]:
    """Yield the strings among the constants of some code, including those of nested code and tuples."""
    if isinstance(holder, str):
        yield holder
    elif isinstance(holder, types.CodeType):
        yield from _text_constants(holder.co_consts)
    elif isinstance(holder, tuple | frozenset):
        for item in holder:
            yield from _text_constants(item)
