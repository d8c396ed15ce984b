"""These are Hypothesis strategies for every message on the wire."""

import dataclasses
import enum
import types
import typing

import msgspec
from hypothesis import settings
from hypothesis import strategies as st

from tunepool.protocol import messages
from tunepool.protocol.types import Blob

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
LEAVES = {
    str: st.text(st.characters(), max_size=8) | st.just("\udcff"),
    int: st.integers(-(2**63), 2**64 - 1),
    float: st.floats(allow_nan=False),
    bool: st.booleans(),
    bytes: st.binary(max_size=8),
    # A blob is either small enough to be written into its field, or large enough to be sent in chunks.
    Blob: st.builds(lambda data, n: Blob(data * n), st.binary(max_size=4), st.sampled_from([1, 3000])),
}


def values_of(hint):
    """Return a strategy for the values of an annotation that a message's field may have."""
    origin = typing.get_origin(hint)
    parameters = typing.get_args(hint)
    if origin is types.UnionType:
        return st.none() | values_of(parameters[0])
    if origin is tuple:
        return st.lists(values_of(parameters[0]), max_size=2).map(tuple)
    if origin is dict:
        return st.dictionaries(LEAVES[str], values_of(parameters[1]), max_size=2)
    if dataclasses.is_dataclass(hint) or issubclass(hint, msgspec.Struct):
        return st.builds(hint, **{name: values_of(field) for name, field in typing.get_type_hints(hint).items()})
    return st.sampled_from(hint) if issubclass(hint, enum.Enum) else LEAVES[hint]


# A Link makes and consumes the other two itself.
KINDS = [kind for kind in messages.Message.__subclasses__() if kind not in (messages.Chunk, messages.ForgetBlobs)]
any_message = st.one_of([values_of(kind) for kind in KINDS])
any_data = st.recursive(
    st.one_of(st.none(), st.floats(), *(LEAVES[kind] for kind in (str, int, bool, bytes))),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(LEAVES[str], inner, max_size=3),
    max_leaves=6,
)
