"""This file reads and sets every environment variable that tunepool uses, and finds Python's and Triton's versions."""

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
FROZEN = "TUNEPOOL_FROZEN"
RECORDING = "TUNEPOOL_RECORD"
RECORDING_LIMIT = "TUNEPOOL_RECORD_LIMIT"
TABLE = "TUNEPOOL_TABLE"
DEFAULT_RECORDING_MIB = 8192

# Only tunepool's own processes set these variables.
AUDIT_FOLDER = "_TUNEPOOL_AUDIT_FOLDER"  # the loaders that libraries have shipped read it too, so its name must stay
_IN_WORKER = "_TUNEPOOL_IN_WORKER"  # its value is the worker's scratch folder
_STARTUP = "_TUNEPOOL_STARTUP"
_FAULT_REPORT = "_TUNEPOOL_FAULT_REPORT"
_FIRST_LAUNCHED_AT = "_TUNEPOOL_FIRST_LAUNCHED_AT"
_JOB = "_TUNEPOOL_JOB"
_START_EARLY = "_TUNEPOOL_START_EARLY"  # `boot/sitecustomize.py` reads it, and cannot import this file

# The loader, Python, torch's allocator and the CUDA driver read these variables before a worker adopts a client's.
_READ_AT_START = ("LD_", "PYTHON", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "CUDA_MPS_")

# Variables with these prefixes or names are the compiler's settings.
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
_CACHE_PREFIXES = ("TRITON_CACHE_", "TRITON_REMOTE_CACHE_", "TRITON_REDIS_")
_KEPT_FROM_WORKERS = "TRITON_STORE_BINARY_ONLY"  # workers read a kernel's PTX, to learn which float formats it uses

# Compilers spend much of their time on page faults and small allocations, so they get huge pages and larger caches in
# malloc. That spares four page faults in five. C libraries other than glibc ignore the variable.
# A user's own tunables override these. Device workers are left alone, since it would change what they time.
_TUNABLES = "GLIBC_TUNABLES"
_COMPILERS_MALLOC = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=0x1000000:glibc.malloc.tcache_count=1000"


# The variables by which a user configures tunepool.


def home() -> Path:
    """Return the folder of the store."""
    chosen = os.environ.get("TUNEPOOL_HOME")
    if chosen:
        return Path(chosen).expanduser().absolute()
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if caches == "~/.cache":  # a container's user may have neither HOME nor an entry in /etc/passwd
        return _temporary_home(tempfile.gettempdir())
    return Path(caches, "tunepool").absolute()


@functools.cache
def _temporary_home(parent: str) -> Path:
    from tunepool.runtime.host.files import own_folder  # that file imports this one

    folder = own_folder(Path(parent, f"tunepool-store-{os.geteuid()}"))
    message = "this user has no home folder, so results are kept in %s. Set TUNEPOOL_HOME to keep them for longer"
    logging.getLogger("tunepool").warning(message, folder)
    return folder


def devices() -> str | None:
    """Return the default pool's devices: "all", or names joined by commas."""
    return os.environ.get("TUNEPOOL_DEVICES", "").strip() or None


def address() -> str | None:
    """Return the address of the daemon that serves as the default pool."""
    return os.environ.get("TUNEPOOL_ADDRESS", "").strip() or None


def key() -> str | None:
    """Return the file of this process's secret key."""
    return os.environ.get("TUNEPOOL_KEY") or None


def server_key() -> str | None:
    """Return the file of the coordinator's public key."""
    return os.environ.get("TUNEPOOL_SERVER_KEY") or None


def settings_file() -> str | None:
    """Return the file that gives options to kernels by their names."""
    return os.environ.get(SETTINGS_FILE) or None


def frozen() -> bool:
    """Return whether this process must not search. One that records is frozen too."""
    return _switch(FROZEN) or recording() is not None


def recording() -> Path | None:
    """Return the folder in which launches without a result are saved."""
    return _path(RECORDING)


def recording_limit() -> int:
    """Return how many bytes a recording may hold."""
    text = os.environ.get(RECORDING_LIMIT, "").strip() or str(DEFAULT_RECORDING_MIB)
    if not text.isdecimal() or int(text) == 0:
        raise BadValue(f"{RECORDING_LIMIT} must be a positive whole number of MiB, not {text!r}")
    return int(text) << 20


def table() -> Path | None:
    """Return the file whose picks are used in place of a search."""
    return _path(TABLE)


def allow_searches() -> None:
    """Remove the variables that keep this process from searching."""
    for name in (FROZEN, RECORDING, TABLE):
        os.environ.pop(name, None)


def _path(name: str) -> Path | None:
    value = os.environ.get(name)
    return _absolute(value) if value else None


@functools.cache  # so that a program may change its working folder later
def _absolute(path: str) -> Path:
    return Path(path).expanduser().absolute()


def force() -> bool:
    """Return whether stored results are to be ignored."""
    return _switch("TUNEPOOL_FORCE")


def strict() -> bool:
    """Return whether a launch that cannot be isolated is an error."""
    return _switch("TUNEPOOL_STRICT")


def disabled() -> bool:
    """Return whether Triton kernels are left to Triton's own autotuner."""
    return _switch("TUNEPOOL_DISABLE")


def inductor_adapter() -> bool:
    """Return whether the searches of `torch.compile` may go through a pool."""
    return _switch("TUNEPOOL_INDUCTOR", default=True)


def early_start() -> bool | None:
    """Return whether a pool always or never starts before its first search, or None if that is left to tunepool."""
    name = "TUNEPOOL_EARLY_START"
    return _switch(name) if os.environ.get(name, "").strip() else None


def for_early_start(is_worthwhile: bool) -> dict[str, str]:
    """Return the variable that tells a command's processes when to start its pool before their first search."""
    if not is_worthwhile:
        return {_START_EARLY: ""}  # an outer command may have set it
    return {_START_EARLY: "always" if early_start() else "for an autotuner"}


def start_no_child_early() -> None:
    """Keep this process's children from starting a pool early, since their settings may call for separate pools."""
    os.environ.pop(_START_EARLY, None)


def no_guard_pages() -> bool:
    """Return whether workers leave out the launches that make a stray access fault."""
    return _switch("TUNEPOOL_NO_GUARD_PAGES")


def _switch(name: str, default: bool = False) -> bool:
    value = os.environ.get(name, "")
    word = value.strip().lower()
    if not word:
        return default
    if word in ("1", "true", "yes", "on"):
        return True
    if word in ("0", "false", "no", "off"):
        return False
    raise BadValue(f"{name} must be 1 or 0, not {value!r}")


# The variables of Triton, CUDA and pytest.


def interpreting() -> bool:
    """Return whether Triton kernels run in Triton's interpreter."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "yes", "on", "y")


def start_interpreting() -> None:
    os.environ["TRITON_INTERPRET"] = "1"


def stop_interpreting() -> None:
    os.environ.pop("TRITON_INTERPRET", None)


def without_the_interpreter(compiler_settings: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in compiler_settings.items() if name != "TRITON_INTERPRET"}


def ptxas_options() -> str | None:
    return os.environ.get("PTXAS_OPTIONS")


def tritons_chosen_backend() -> str | None:
    """Return the name of the backend that the user has told Triton to use, if any."""
    return os.environ.get("TRITON_DEFAULT_BACKEND") or None


def current_test() -> str:
    """Return the id of the test that pytest is running, or "" if there is none."""
    return os.environ.get("PYTEST_CURRENT_TEST", "").removesuffix(" (call)")


def mps_pipe_folder() -> Path:
    """Return the folder in which NVIDIA MPS listens for this process, if it runs."""
    return Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps")


# The variables of the programs that tunepool starts.


def for_program(startup: str, path: Iterable[str]) -> dict[str, str]:
    """Return the variables for one of tunepool's own programs, with its startup settings and its import path."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path), _STARTUP: startup}


def take_startup() -> str:
    """Return this program's startup settings, and remove them so that its children do not see them."""
    return os.environ.pop(_STARTUP)


def with_python_path(folder: Path) -> dict[str, str]:
    """Return this process's variables, with `folder` first in PYTHONPATH."""
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != str(folder)]
    if others == [""]:  # an empty entry would add the working folder
        others = []
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), *others])}


def for_job(job: str) -> dict[str, str]:
    """Return the variables that make a process part of the job with this id, which shares a pool on each host."""
    return {_JOB: job}


def job(variables: Mapping[str, str] = os.environ) -> str | None:
    """Return the id of the `tunepool run` command under which this process runs, or one with those variables."""
    return variables.get(_JOB) or None


def for_an_audit(forces: bool, devices: str | None) -> dict[str, str]:
    """Return the variables that stand for these options of `tunepool audit`."""
    variables = {"TUNEPOOL_HOME": str(home())}  # a relative one would move with the command's working folder
    if forces:
        variables["TUNEPOOL_FORCE"] = "1"
    if devices is not None:
        variables |= {"TUNEPOOL_DEVICES": devices, "TUNEPOOL_ADDRESS": ""}
    return variables


def audit_folder() -> Path | None:
    """Return the folder of the `tunepool audit` command under which this process runs, if it does."""
    return _path(AUDIT_FOLDER)


def read_at_start() -> dict[str, str]:
    """Return the variables that take effect when a pool starts, and that its workers cannot adopt from a client."""
    variables = os.environ.items()
    return {name: value for name, value in variables if name.startswith(_READ_AT_START) and name != "PYTHONPATH"}


def for_attempt(checkpoint: Path, report: Path, first_launched: float | None) -> dict[str, str]:
    """Return the variables for one attempt of `tunepool run` at a command. `first_launched` is None on the first."""
    return {"TUNEPOOL_HOME": str(checkpoint), _FAULT_REPORT: str(report), _FIRST_LAUNCHED_AT: str(first_launched or "")}


def fault_report() -> str | None:
    """Return the file in which this process tells `tunepool run` that a config has faulted in it."""
    return os.environ.get(_FAULT_REPORT)


def first_launched_at() -> float | None:
    """Return when `tunepool run` first launched the command, or None unless this is a later attempt."""
    moment = os.environ.get(_FIRST_LAUNCHED_AT)
    return float(moment) if moment else None


# The variables of a worker.


def become_worker(visible_gpu: str, scratch: str) -> None:
    """Mark this process as a worker that sees only the given GPU."""
    os.environ[_IN_WORKER] = scratch
    os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpu


def in_worker() -> bool:
    return _IN_WORKER in os.environ


def worker_scratch() -> Path | None:
    """Return the folder that is removed when this worker ends, or None outside a worker. It may not exist yet."""
    return Path(os.environ[_IN_WORKER]) if in_worker() else None


@contextmanager
def temporary_folder_of_programs(folder: str) -> Iterator[None]:
    """Make `folder` the temporary folder of the programs that are started within the block."""
    before = os.environ.get("TMPDIR")
    os.environ["TMPDIR"] = folder
    try:
        yield
    finally:
        if before is None:
            del os.environ["TMPDIR"]
        else:
            os.environ["TMPDIR"] = before


def for_compilers() -> dict[str, str]:
    """Return this process's variables, with malloc tuned for a child process that compiles."""
    return {**os.environ, _TUNABLES: _compilers_tunables()}


def tune_compilers_malloc() -> None:
    """Tune malloc for the programs that this worker starts. Call it after adopting a client's variables."""
    os.environ[_TUNABLES] = _compilers_tunables()


def untune_compilers_malloc() -> None:
    """Remove what `for_compilers` added to this process's variables. Its own malloc stays tuned."""
    users = os.environ.pop(_TUNABLES, "").removeprefix(_COMPILERS_MALLOC).removeprefix(":")
    if users:
        os.environ[_TUNABLES] = users


def _compilers_tunables() -> str:
    """Return our malloc settings followed by the user's own tunables, which override them by coming later."""
    users = os.environ.get(_TUNABLES)
    return f"{_COMPILERS_MALLOC}:{users}" if users else _COMPILERS_MALLOC


# The variables that travel from a client to a worker.


def compiler_settings() -> dict[str, str]:
    """Return the compiler's variables that workers are to adopt."""
    variables = os.environ.items()
    return {name: value for name, value in variables if _is_compiler_setting(name) and name != _KEPT_FROM_WORKERS}


def other_variables() -> dict[str, str]:
    """Return all variables that are not the compiler's."""
    return {name: value for name, value in os.environ.items() if not _is_compiler_setting(name)}


def portable(compiler_settings: Mapping[str, str]) -> dict[str, str]:
    """Return the compiler's settings that mean the same on another host."""
    return {name: value for name, value in compiler_settings.items() if not _is_path_setting(name, value)}


def shared_variables() -> dict[str, str]:
    """Return the variables that the user has chosen to send to a daemon. Others may hold secrets or local paths."""
    patterns = [pattern.strip() for pattern in os.environ.get("TUNEPOOL_SEND_ENV", "").split(",")]
    return {name: value for name, value in os.environ.items() if any(fnmatchcase(name, each) for each in patterns)}


def host_variables() -> dict[str, str]:
    """Return the node's variables that a daemon's worker keeps. The client makes all other compiler settings."""
    paths = {name: value for name, value in compiler_settings().items() if _is_path_setting(name, value)}
    return other_variables() | paths


def to_record(settings: Mapping[str, str]) -> dict[str, str]:
    """Return the compiler's settings that belong to a program's launches, and not to its host or its caches."""
    return {
        name: value
        for name, value in portable(settings).items()
        if _is_compiler_setting(name) and not name.startswith(_CACHE_PREFIXES)
    }


def adopt_recorded(settings: Mapping[str, str]) -> None:
    """Put the compiler's settings of a recorded launch in place of this process's."""
    for name in to_record(compiler_settings()):
        del os.environ[name]
    os.environ.update(to_record(settings))


def adopt(wanted: Mapping[str, str]) -> None:
    """Replace this worker's variables by a client's, except those that `become_worker` has set."""
    variables = dict(wanted)
    for name in (_IN_WORKER, "CUDA_VISIBLE_DEVICES"):
        variables[name] = os.environ[name]
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables.items() - os.environ.items())


def _is_compiler_setting(name: str) -> bool:
    return name.startswith(_COMPILER_PREFIXES) or name in _COMPILER_NAMES


def _is_path_setting(name: str, value: str) -> bool:
    return name == "CC" or name.endswith(("_PATH", "_PATHS", "_DIR", "_DIRS", "_HOME")) or value.startswith("/")


# The versions of Python and Triton.


@functools.cache
def own_versions() -> Versions:
    """Return this process's versions. Triton's is read from its source, as its distribution goes by several names."""
    found = re.search(r"""^__version__\s*=\s*["']([^"'+]+)""", triton_source(), re.MULTILINE)
    return Versions("{}.{}".format(*sys.version_info), found[1] if found else "none")


def triton_source(name: str | None = None) -> str:
    """Read a file of the installed Triton without importing it, by default `__init__.py`. Return "" if it is absent."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        return ""
    path = Path(spec.origin) if name is None else Path(spec.origin).parent / name
    return path.read_text() if path.is_file() else ""
