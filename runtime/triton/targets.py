"""This file knows the GPUs that can be compiled for by name, without one of them at hand."""

from tunepool.protocol.errors import BadValue
from tunepool.protocol.types import Target

# The KiB of shared memory that one block may use, from the CUDA programming guide's table of compute capabilities.
_SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
_BY_NAME = {f"sm_{arch}": Target(arch, kib << 10) for arch, kib in _SHARED_KIB.items()}


def targets_named(names: str) -> tuple[Target, ...]:
    """Return the targets in a list such as "sm_80,sm_100". Triton adds the suffix of "sm_90a" by itself."""
    targets = []
    for name in names.split(","):
        target = _BY_NAME.get(name.strip().lower().removesuffix("a"))
        if target is None:
            raise BadValue(f"{name!r} is no GPU that can be compiled for. There are: {', '.join(_BY_NAME)}")
        targets.append(target)
    return tuple(dict.fromkeys(targets))
