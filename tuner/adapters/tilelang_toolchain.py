"""The compilers that TileLang runs: their versions, and the meaning of their failures."""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from tilelang import env
from tilelang.contrib.cc import get_cplus_compiler

from tunepool.runtime.build import TooLarge
from tunepool.runtime.host.files import temporary_files_end_with_the_worker

_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_SHELL_SIGNAL_BASE = 128  # nvcc runs its stages through a shell, which adds this to a fatal signal's number
_ERROR_LINE = re.compile(r"^.*\berror\b", re.MULTILINE)
_KILLED_STAGE = re.compile(r"fatal error: .* signal terminated program|terminated with signal|died due to signal")
_HOST_FAILURE = re.compile(
    r"nvcc fatal|No space left|Disk quota|Cannot allocate memory|[Oo]ut of memory|cannot execute"
)


def identity(*, required: tuple[str, ...] = ()) -> list[str]:
    """Return all that decides a binary, besides the kernel, its options and TileLang's version.

    Raise `OSError` if one of the `required` compilers does not work. Stored ids hash the result, so it must not change.
    """
    nvcc = os.path.join(env.CUDA_HOME, "bin", "nvcc") if env.CUDA_HOME else None
    compilers = {"nvcc": nvcc, "c++": get_cplus_compiler()}
    versions = []
    for name, path in compilers.items():
        try:
            versions.append(_version(name, path))
        except OSError:
            if name in required:
                raise
            versions.append(f"no {name}")
    header_folders = (env.CUTLASS_INCLUDE_DIR, env.TILELANG_TEMPLATE_PATH)
    header_paths = [os.path.relpath(folder, env.TILELANG_PACKAGE_PATH) for folder in header_folders]
    flags = [os.environ.get(name, "") for name in _NVCC_VARIABLES]
    return [*versions, *header_paths, *flags]


def _version(name: str, path: str | None) -> str:
    if not path:
        raise FileNotFoundError(f"TileLang finds no {name}: put it on the PATH")
    process = subprocess.run([path, "--version"], capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"})
    if process.returncode:
        raise OSError(f"`{path} --version` ended with status {process.returncode}: {process.stderr}")
    return process.stdout


@contextmanager
def supervised() -> Iterator[None]:
    """Remove the files that a compile leaves behind, and raise the compiler's own failure in place of TileLang's.

    TileLang's errors leave out the compiler's exit status.
    """
    failures: list[Exception] = []

    class RecordingPopen(subprocess.Popen[Any]):
        """This `Popen` captures its program's output, and adds to `failures` if the program fails."""

        def __init__(self, command: Any, **options: Any) -> None:
            options.setdefault("stdout", subprocess.PIPE)
            options.setdefault("stderr", subprocess.STDOUT)
            super().__init__(command, **options)
            self._program = os.path.basename(command[0])

        def communicate(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
            output, errors = super().communicate(*args, **kwargs)
            if self.returncode:
                failures.append(_classify_failure(self._program, self.returncode, os.fsdecode(output or b"")))
            return output, errors

    with (
        temporary_files_end_with_the_worker(),
        tempfile.TemporaryDirectory() as folder,
        patch.object(tempfile, "tempdir", folder),
        patch.dict(os.environ, TMPDIR=folder, LC_ALL="C"),
        patch.object(subprocess, "Popen", RecordingPopen),
    ):
        try:
            yield
        except Exception as error:
            if failures:
                raise failures[-1] from None  # TileLang's message buries the compiler's under the whole source
            if isinstance(error, RuntimeError) and str(error).startswith("[Errno "):
                raise OSError(str(error)) from None  # the error lost its type on the way through TileLang's C++
            raise


def _classify_failure(program: str, returncode: int, output: str) -> Exception:
    """Return the exception that gives a failed compile the right status."""
    first_error = _ERROR_LINE.search(output)  # TileLang's headers cause pages of warnings before it
    message = output[first_error.start() :] if first_error else output
    if returncode - _SHELL_SIGNAL_BASE in signal.valid_signals():
        returncode = _SHELL_SIGNAL_BASE - returncode
    elif _KILLED_STAGE.search(output):
        returncode = -signal.SIGKILL
    elif "uses too much shared data" in output:
        return TooLarge(message)
    elif _HOST_FAILURE.search(output):
        return OSError(f"{program} cannot work here: {output}")
    return subprocess.CalledProcessError(returncode, program, stderr=message)
