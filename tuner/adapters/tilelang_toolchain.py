"""The compilers that TileLang runs: which they are, and how they failed."""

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

_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_SHELL_SIGNALS = 128  # nvcc runs its stages through a shell, which adds this to the signal that ended one
_ERROR_LINE = re.compile(r"^.*\berror\b", re.MULTILINE)
_KILLED_STAGE = re.compile(r"fatal error: .* signal terminated program|terminated with signal|died due to signal")
_HOST_TROUBLE = re.compile(
    r"nvcc fatal|No space left|Disk quota|Cannot allocate memory|[Oo]ut of memory|cannot execute"
)


def identity(*, needed: tuple[str, ...] = ()) -> list[str]:
    """All that decides a binary, besides the kernel, its options and TileLang's version."""
    programs = {"nvcc": env.CUDA_HOME and os.path.join(env.CUDA_HOME, "bin", "nvcc"), "c++": get_cplus_compiler()}
    versions = []
    for name, path in programs.items():
        try:
            versions.append(_version(name, path))
        except OSError:
            if name in needed:
                raise
            versions.append(f"no {name}")
    headers = env.CUTLASS_INCLUDE_DIR, env.TILELANG_TEMPLATE_PATH
    places = [os.path.relpath(folder, env.TILELANG_PACKAGE_PATH) for folder in headers]
    return [*versions, *places, *(os.environ.get(name, "") for name in _VARIABLES)]


def _version(name: str, path: str | None) -> str:
    if not path:
        raise FileNotFoundError(f"TileLang finds no {name}: put it on the PATH")
    answer = subprocess.run([path, "--version"], capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"})
    if answer.returncode:
        raise OSError(f"`{path} --version` ended with status {answer.returncode}: {answer.stderr}")
    return answer.stdout


@contextmanager
def supervised() -> Iterator[None]:
    """Remove the files that TileLang leaves behind, and bring out the exit status that its errors leave out."""
    failures: list[Exception] = []

    class Watched(subprocess.Popen[Any]):
        def __init__(self, command: Any, **options: Any) -> None:
            super().__init__(command, **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **options})
            self._program = os.path.basename(command[0])

        def communicate(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
            output, errors = super().communicate(*args, **kwargs)
            if self.returncode:
                failures.append(_failure(self._program, self.returncode, os.fsdecode(output or b"")))
            return output, errors

    with (
        temporary_files_end_with_the_worker(),
        tempfile.TemporaryDirectory() as folder,
        patch.object(tempfile, "tempdir", folder),
        patch.dict(os.environ, TMPDIR=folder, LC_ALL="C"),
        patch.object(subprocess, "Popen", Watched),
    ):
        try:
            yield
        except Exception as error:
            if failures:
                raise failures[-1] from None  # TileLang's message buries the compiler's under the whole source
            if isinstance(error, RuntimeError) and str(error).startswith("[Errno "):
                raise OSError(str(error)) from None  # it has lost its type on the way through TileLang's C++
            raise


def _failure(program: str, returncode: int, output: str) -> Exception:
    first_error = _ERROR_LINE.search(output)  # TileLang's headers cause pages of warnings
    words = output[first_error.start() if first_error else 0 :]
    if returncode - _SHELL_SIGNALS in signal.valid_signals():
        returncode = _SHELL_SIGNALS - returncode
    elif _KILLED_STAGE.search(output):
        returncode = -signal.SIGKILL
    elif "uses too much shared data" in output:
        return TooLarge(words)
    elif _HOST_TROUBLE.search(output):
        return OSError(f"{program} cannot work here: {output}")
    return subprocess.CalledProcessError(returncode, program, stderr=words)
