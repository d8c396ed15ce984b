"""An output has a name, which messages show, and a path, by which a user picks it.

A path is an argument's name or "return", and may go on into that value: `x.grad`, `return[0]`, `return['lse']`.
"""

import re

RETURN = "return"  # the path of the return value, which cannot be the name of a parameter
RETURNED = "the return value"  # its name
_AROUND = "the storage around "


def numbered(name: str, number: int) -> str:
    """Return the name of one of several tensors that the same argument holds, counting from 1."""
    return name if number == 1 else f"tensor {number} of {name}"


def surroundings_of(name: str) -> str:
    """Return the name of the part of an argument's storage that no argument views."""
    return _AROUND + name


def is_surroundings(output: str) -> bool:
    """Return whether the output is the part of a storage that no argument views."""
    return output.startswith(_AROUND)


def path_of(output: str) -> str:
    """Return the path that picks the output with this name."""
    path = re.sub(r"^tensor \d+ of ", "", output.removeprefix(_AROUND))
    if path.startswith(RETURNED):
        return RETURN + path.removeprefix(RETURNED)
    return path


def is_within(path: str, outer: str) -> bool:
    """Return whether `path` is `outer`, or leads into it."""
    path = path.replace('"', "'")
    outer = outer.replace('"', "'")
    return path == outer or path.startswith((outer + ".", outer + "["))
