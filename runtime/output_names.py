"""The names of a launch's outputs in messages, and the paths by which a user picks them.

A path is an argument's name or "return", and may go on into it: `x.grad`, `return[0]`, `return['lse']`.
"""

import re

RETURN = "return"  # no parameter can be called so
RETURNED = "the return value"
_AROUND = "the storage around "


def numbered(name: str, number: int) -> str:
    """Name one of several tensors that the same argument holds."""
    return name if number == 1 else f"tensor {number} of {name}"


def surroundings_of(name: str) -> str:
    return _AROUND + name


def is_surroundings(output: str) -> bool:
    """Return whether the output is the part of a storage that no argument views."""
    return output.startswith(_AROUND)


def path_of(output: str) -> str:
    path = re.sub(r"^tensor \d+ of ", "", output.removeprefix(_AROUND))
    return RETURN + path.removeprefix(RETURNED) if path.startswith(RETURNED) else path


def is_within(path: str, outer: str) -> bool:
    """Return whether `path` is `outer`, or leads into it."""
    path, outer = path.replace('"', "'"), outer.replace('"', "'")
    return path == outer or path.startswith((outer + ".", outer + "["))
