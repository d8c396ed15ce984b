"""This module puts a reproducer's files into their folder."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from tunepool.protocol.errors import BadValue
from tunepool.store.store import is_part_of_a_store

SCRIPT = "repro.py"
HARNESS = "repro_harness.py"
INPUTS = "repro_inputs.pt"
MARK = "tunepool has written this script, which shows a failure of a Triton kernel."


def check_folder(folder: Path) -> None:
    """Raise `BadValue` if writing a reproducer there would replace anything but an earlier one."""
    if is_part_of_a_store(folder / SCRIPT):
        raise BadValue(f"cannot write into {folder}: it is part of a store")
    present = [name for name in (SCRIPT, HARNESS, INPUTS) if os.path.lexists(folder / name)]
    script = folder / SCRIPT
    if present and not (script.is_file() and script.read_bytes().startswith(f"# {MARK}".encode())):
        raise BadValue(f"cannot write into {folder}: its {present[0]} is no part of a reproducer. Name another folder")


def write_files(folder: Path, script: str, save_inputs: Callable[[Path], None] | None) -> Path:
    """Write the files in place of an earlier reproducer's, and return the script. If that fails, those stay."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tunepool-", dir=folder) as temporary:
        drafts = Path(temporary)
        (drafts / SCRIPT).write_text(script, encoding="utf-8")
        (drafts / HARNESS).write_bytes(Path(__file__).with_name("harness.py").read_bytes())
        if save_inputs is None:
            (folder / INPUTS).unlink(missing_ok=True)
        else:
            save_inputs(drafts / INPUTS)
        for name in (SCRIPT, HARNESS, INPUTS):
            if (drafts / name).exists():
                (drafts / name).replace(folder / name)
    return folder / SCRIPT
