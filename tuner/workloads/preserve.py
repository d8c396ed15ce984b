"""This module keeps the caller's tensors as they were, around trials that run in the caller's own process."""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tunepool.log import logger
from tunepool.runtime.payload.arguments import leaves_of
from tunepool.runtime.payload.tensors import elements_of, is_plain_tensor, storage_span, tensor_layout

_MOST_BYTES_KEPT = 2 << 30


@contextmanager
def preserve_arguments(kernel_name: str, named: Mapping[str, Any], declared: Container[str] = ()) -> Iterator[None]:
    """Put the tensors' values back after the block, so that an in-place kernel's first call has its usual effect.

    The copies are on the host. A tensor that does not fit gets a warning, unless it is among those `declared` for
    Triton to restore.
    """
    tensors = [(argument, leaf) for argument, leaf in leaves_of(named) if is_plain_tensor(leaf)]
    tensors.sort(key=lambda pair: tensor_layout(pair[1]).size)
    kept = []
    room = _MOST_BYTES_KEPT
    for argument, tensor in tensors:
        span, _ = elements_of(tensor)
        room -= span.size
        if room >= 0:
            storage = tensor.untyped_storage()
            kept.append((storage, span.address - storage.data_ptr(), span.read()))
        elif argument not in declared:
            message = "%s: %s is too large to put back: if it is updated in place, name it in restore_value"
            logger.warning(message, kernel_name, argument)
    try:
        yield
    finally:
        for storage, offset, before in kept:
            span = storage_span(storage).part(offset, len(before))  # a hook may have resized it, and so moved it
            if span.size == len(before) and span.read() != before:  # other threads may be reading an input
                span.write(before)
