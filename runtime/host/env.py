"""This process's environment: every variable that tunepool reads, and the versions of Python and Triton."""

import functools
import importlib.util
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from tunepool.protocol.errors import BadValue
from tunepool.protocol.types import Versions

SETTINGS_FILE = "TUNEPOOL_SETTINGS"
_IN_WORKER = "_TUNEPOOL_IN_WORKER"
_STARTUP = "_TUNEPOOL_STARTUP"
_FAULT_REPORT = "_TUNEPOOL_FAULT_REPORT"
_FIRST_LAUNCHED_AT = "_TUNEPOOL_FIRST_LAUNCHED_AT"
_COMPILER_PREFIXES = (
    "TRITON_",
    "MLIR_",
    "LLVM_",
    "PTXAS_",
    "NVPTX_",
    "DISABLE_LLVM",
    "DISABLE_PTXAS",
    "DISABLE_MMA",
    "CUDA_TILE_",
    "EXPERIMENTAL_CUDA_TILE_",
)
_COMPILER_NAMES = ("CC", "USE_IR_LOC", "ALLOW_LHS_TMEM_LAYOUT_CONVERSION")
_KEPT_FROM_WORKERS = "TRITON_STORE_BINARY_ONLY"  # they read a kernel's PTX, for the formats that it computes in
# Compilers spend much of their time on page faults, and on small allocations. Other C libraries ignore this.
_TUNABLES = "GLIBC_TUNABLES"
_COMPILERS_MALLOC = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=0x1000000:glibc.malloc.tcache_count=1000"


def home() -> Path:
    """The folder of the store."""
    if chosen := os.environ.get("TUNEPOOL_HOME"):
        return Path(chosen).expanduser().absolute()
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if caches == "~/.cache":  # as for a container's user, who has neither HOME nor an entry in /etc/passwd
        return _temporary_home(tempfile.gettempdir())
    return Path(caches, "tunepool").absolute()


@functools.cache
def _temporary_home(parent: str) -> Path:
    from tunepool.runtime.host.files import own_folder

    folder = own_folder(Path(parent, f"tunepool-store-{os.geteuid()}"))
    message = "this user has no home folder, so results are kept in %s. Set TUNEPOOL_HOME to keep them for longer"
    logging.getLogger("tunepool").warning(message, folder)
    return folder


def devices() -> str | None:
    """The default pool's devices: "all", or names joined by commas."""
    return os.environ.get("TUNEPOOL_DEVICES", "").strip() or None


def address() -> str | None:
    """The daemon that serves as the default pool."""
    return os.environ.get("TUNEPOOL_ADDRESS", "").strip() or None


def key() -> str | None:
    """The file of this process's secret key."""
    return os.environ.get("TUNEPOOL_KEY") or None


def server_key() -> str | None:
    """The file of the coordinator's public key."""
    return os.environ.get("TUNEPOOL_SERVER_KEY") or None


def settings_file() -> str | None:
    """Return the file that gives options to kernels by their names."""
    return os.environ.get(SETTINGS_FILE) or None


def force() -> bool:
    return _switch("TUNEPOOL_FORCE")


def strict() -> bool:
    """Whether a launch that cannot be isolated is an error."""
    return _switch("TUNEPOOL_STRICT")


def disabled() -> bool:
    """Whether Triton kernels are left to Triton's own autotuner."""
    return _switch("TUNEPOOL_DISABLE")


def no_guard_pages() -> bool:
    """Return whether workers leave out the launches that make a stray access fault."""
    return _switch("TUNEPOOL_NO_GUARD_PAGES")


def _switch(name: str) -> bool:
    value = os.environ.get(name, "")
    if value.strip().lower() in ("1", "true", "yes", "on"):
        return True
    if value.strip().lower() in ("", "0", "false", "no", "off"):
        return False
    raise BadValue(f"{name} must be 1 or 0, not {value!r}")


def interpreting() -> bool:
    """Whether Triton kernels run in Triton's interpreter."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "yes", "on", "y")


def start_interpreting() -> None:
    os.environ["TRITON_INTERPRET"] = "1"


def stop_interpreting() -> None:
    os.environ.pop("TRITON_INTERPRET", None)


def with_python_path(folder: Path) -> dict[str, str]:
    """This process's variables, for a program whose Pythons are to look in `folder` first."""
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != str(folder)]
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), *(others if others != [""] else [])])}


def for_program(startup: str, path: Iterable[str]) -> dict[str, str]:
    """The variables of one of tunepool's own programs, which imports what this process does."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path), _STARTUP: startup}


def _compilers_tunables() -> str:
    """Of two settings of a tunable the later one holds."""
    return ":".join(filter(None, [_COMPILERS_MALLOC, os.environ.get(_TUNABLES)]))


def for_compilers() -> dict[str, str]:
    """This process's variables, for one that compiles."""
    return {**os.environ, _TUNABLES: _compilers_tunables()}


def tune_compilers_malloc() -> None:
    """In a worker that has adopted a client's variables, for the programs that it starts."""
    os.environ[_TUNABLES] = _compilers_tunables()


def untune_compilers_malloc() -> None:
    """In a process that was started with `for_compilers`, whose own malloc stays as it is."""
    if own := os.environ.pop(_TUNABLES, "").removeprefix(_COMPILERS_MALLOC).removeprefix(":"):
        os.environ[_TUNABLES] = own


def take_startup() -> str:
    return os.environ.pop(_STARTUP)


def mps_pipe_folder() -> Path:
    """Return the folder in which NVIDIA MPS listens for this process, if it runs."""
    return Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps")


def ptxas_options() -> str | None:
    return os.environ.get("PTXAS_OPTIONS")


def tritons_chosen_backend() -> str | None:
    return os.environ.get("TRITON_DEFAULT_BACKEND") or None


def for_attempt(checkpoint: Path, report: Path, first_launched: float | None) -> dict[str, str]:
    """The variables of a command that may be launched again. `first_launched` is None the first time."""
    return {"TUNEPOOL_HOME": str(checkpoint), _FAULT_REPORT: str(report), _FIRST_LAUNCHED_AT: str(first_launched or "")}


def fault_report() -> str | None:
    """The file in which `tunepool run` wants to hear of a config that has faulted in this process."""
    return os.environ.get(_FAULT_REPORT)


def first_launched_at() -> float | None:
    """When `tunepool run` first launched the command, if this is a later attempt."""
    return float(moment) if (moment := os.environ.get(_FIRST_LAUNCHED_AT)) else None


def in_worker() -> bool:
    return _IN_WORKER in os.environ


def worker_scratch() -> Path | None:
    """In a worker, the name of a folder that is removed when it ends. It may not exist."""
    return Path(os.environ[_IN_WORKER]) if in_worker() else None


@contextmanager
def temporary_folder_of_programs(folder: str) -> Iterator[None]:
    """Of those that are started within the block."""
    before, os.environ["TMPDIR"] = os.environ.get("TMPDIR"), folder
    try:
        yield
    finally:
        if before is None:
            del os.environ["TMPDIR"]
        else:
            os.environ["TMPDIR"] = before


def become_worker(visible_gpu: str, scratch: str) -> None:
    os.environ[_IN_WORKER] = scratch
    os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpu


def _is_compiler_setting(name: str) -> bool:
    return name.startswith(_COMPILER_PREFIXES) or name in _COMPILER_NAMES


def compiler_settings() -> dict[str, str]:
    variables = os.environ.items()
    return {name: value for name, value in variables if _is_compiler_setting(name) and name != _KEPT_FROM_WORKERS}


def other_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _is_compiler_setting(name)}


def _names_a_place(setting: str) -> bool:
    return setting == "CC" or setting.endswith(("_PATH", "_DIR", "_HOME"))


def portable(compiler_settings: Mapping[str, str]) -> dict[str, str]:
    """Those that mean the same on another host."""
    return {name: value for name, value in compiler_settings.items() if not _names_a_place(name)}


def shared_variables() -> dict[str, str]:
    """Those that a daemon gets. The others may hold secrets, or paths of this host."""
    patterns = [pattern.strip() for pattern in os.environ.get("TUNEPOOL_SEND_ENV", "").split(",")]
    return {name: value for name, value in os.environ.items() if any(fnmatchcase(name, each) for each in patterns)}


def host_variables() -> dict[str, str]:
    """Those that a daemon's worker keeps of its node's: any other setting of the compiler is the client's to make."""
    return other_variables() | {name: value for name, value in compiler_settings().items() if _names_a_place(name)}


def adopt(wanted: Mapping[str, str]) -> None:
    """Take over a client's variables, but for those that make this process a worker."""
    wanted = {**wanted, **{name: os.environ[name] for name in (_IN_WORKER, "CUDA_VISIBLE_DEVICES")}}
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - os.environ.items())


def triton_source(name: str | None = None) -> str:
    """Read a file of the installed Triton, by default its first, without importing it. Return "" if there is none."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        return ""
    path = Path(spec.origin) if name is None else Path(spec.origin).parent / name
    return path.read_text() if path.is_file() else ""


@functools.cache
def own_versions() -> Versions:
    """Return this process's versions. Triton's is read from its source, as its distribution goes by several names."""
    found = re.search(r"""^__version__\s*=\s*["']([^"'+]+)""", triton_source(), re.MULTILINE)
    return Versions("{}.{}".format(*sys.version_info), found[1] if found else "none")
