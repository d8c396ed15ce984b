"""What must be the same on every host: code travels as Python's bytecode, and kernels as Triton's own objects."""

import functools
import importlib.util
import re
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Versions:
    python: str
    triton: str

    def mismatch(self, theirs: "Versions", role: str) -> str:
        """Why a coordinator with these versions refuses a peer with those. Empty if it does not."""
        pairs = {"Python": (theirs.python, self.python), "Triton": (theirs.triton, self.triton)}
        return "; ".join(
            f"this {role} has {name} {its}, and the coordinator has {name} {own}"
            for name, (its, own) in pairs.items()
            if its != own
        )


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
