"""`write_repro` writes the reproducer of one failed trial. Only calling it imports torch and Triton."""

import functools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunepool.log import logger
from tunepool.protocol.errors import BadValue
from tunepool.protocol.types import Problem
from tunepool.repros.failure import candidate_launches, find_failure
from tunepool.repros.files import check_folder, write_files
from tunepool.runtime.host import env
from tunepool.store.store import Store


def write_repro(store: Store, problem: Problem, trial: str, folder: Path, recording: Path | None = None) -> Path:
    """Write a script that shows the failure of the trial with this whole id, and return it. This needs no GPU.

    The inputs come from `recording`, or else from where the store has noted them. Loading them runs the recording's
    code. Raise `BadValue`, with a message for the user, if no reproducer can be written.
    """
    folder = folder.expanduser()
    failure = find_failure(store, problem, trial)
    candidates = candidate_launches(store, failure, recording)
    try:
        check_folder(folder)
        with _with_variables(candidates[0][1].variables):
            from tunepool.repros.function_text import CannotWrite
            from tunepool.repros.matching import find_match
            from tunepool.repros.script import Script

            try:
                script = Script(find_match(failure, candidates, are_noted=recording is None))
            except CannotWrite as error:
                raise BadValue(f"{problem.name} cannot be run with only torch and Triton: {error}") from None
        inputs = script.inputs()
        path = write_files(folder, script.text, None if inputs is None else functools.partial(_save, inputs))
    except OSError as error:
        raise BadValue(f"cannot write into {folder}: {error.strerror or error}") from error
    for caveat in dict.fromkeys(script.caveats):
        logger.warning("%s: %s", path, caveat)
    return path


@contextmanager
def _with_variables(recorded: Mapping[str, str]) -> Iterator[None]:
    """Adopt a launch's variables for a block, since the import of Triton depends on whether kernels are interpreted."""
    own = env.compiler_settings()
    env.adopt_recorded(recorded)
    try:
        yield
    finally:
        env.adopt_recorded(own)


def _save(inputs: Mapping[str, Any], path: Path) -> None:
    import torch

    # Only its owner may read the file, since it holds their data.
    with open(path, "wb", opener=functools.partial(os.open, mode=0o600)) as file:
        try:
            torch.save(inputs, file)
        except RuntimeError as error:  # torch's writer reports a full disk in this way
            raise OSError(str(error)) from error
