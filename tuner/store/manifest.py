"""A list of files with their checksums, as a winner's folder and an archive have one."""

import hashlib
import json
from collections.abc import Callable, Mapping

from tunepool.store.errors import StoreError, UnknownFormat

NAME = "manifest.json"
FORMAT = 1
Files = dict[str, bytes]  # by name


def of(files: Mapping[str, bytes]) -> bytes:
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    return json.dumps({"format": FORMAT, "sha256": sums}, indent=2).encode()


def verified(what: str, names: set[str], read: Callable[[str], bytes]) -> Files:
    """The files that are there, if they are just those that their manifest lists."""

    def damaged(how: str) -> StoreError:
        return StoreError(f"{what} is damaged: {how}")

    if NAME not in names:
        raise damaged(f"it lacks {NAME}")
    try:
        manifest = json.loads(read(NAME))
        if manifest["format"] > FORMAT:
            raise UnknownFormat(what, manifest["format"], FORMAT)
        sums = dict(manifest["sha256"])
    except (ValueError, TypeError, KeyError) as error:
        raise damaged(f"{NAME} cannot be read ({type(error).__name__}: {error})") from error
    for name in sorted(sums.keys() ^ (names - {NAME})):
        raise damaged(f"it lacks {name}" if name in sums else f"{name} does not belong in it")
    files = {name: read(name) for name in sums}
    for name, data in files.items():
        if hashlib.sha256(data).hexdigest() != sums[name]:
            raise damaged(f"{name} does not match its checksum")
    return files
