"""The store remembers where the inputs of a failed launch are, so that a reproducer can be written for it.

inputs/recording/           the launches in which an audit of a program has found something
inputs/<problem>/<id>.json  a link to a launch's file, in that recording or in one of the user's
"""

import shutil
from collections.abc import Iterable
from pathlib import Path

from tunepool.recordings.folder import Recording, SavedLaunch, read_launch
from tunepool.store.store import INPUTS_FOLDER


def own_recording(home: Path) -> Recording:
    """Return the recording that is part of this store. It may not exist yet."""
    return Recording(home / INPUTS_FOLDER / "recording")


def note(home: Path, problem: str, recording: Recording, launch_id: str) -> None:
    """Remember that this launch of a recording has the inputs of a problem."""
    file = recording.path_of(launch_id)
    link = _links_folder(home, problem) / file.name
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(file)


def launches_of(home: Path, problem: str) -> list[tuple[Recording, SavedLaunch]]:
    """Return the launches that have been noted for a problem and still exist, each with its recording."""
    return [(Recording(file.parent.parent), read_launch(file)) for file in _files_of(home, problem)]


def forget(home: Path, problems: Iterable[str]) -> None:
    """Forget where these problems' inputs are, and delete those that the store itself holds."""
    own = own_recording(home)
    for problem in problems:
        for file in _files_of(home, problem):
            if file.is_relative_to(own.path.resolve()):
                file.unlink()
        links = _links_folder(home, problem)
        if links.exists():
            shutil.rmtree(links)
    if own.path.exists():
        own.remove_unused()


def _links_folder(home: Path, problem: str) -> Path:
    return home / INPUTS_FOLDER / problem


def _files_of(home: Path, problem: str) -> list[Path]:
    links = sorted(_links_folder(home, problem).glob("*.json"))
    return [link.resolve() for link in links if link.exists()]
