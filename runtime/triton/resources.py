"""This file reads what a compiled Triton kernel needs of a GPU from its binary, so that no GPU is needed to tell."""

import json
import pickle
import struct
from collections.abc import Iterator
from typing import NamedTuple

from triton.runtime.errors import OutOfResources

from tunepool.protocol.types import Blob, Resources, Target
from tunepool.runtime.backends.cuda_occupancy import occupancy
from tunepool.runtime.triton.compile import Binary

_ELF_64 = b"\x7fELF\x02"
_SYMBOL_BITS = 0xFFFFFF  # in the `info` of a kernel's code section
# These are in a cubin's section `.nv.info`. `cuobjdump -elf` prints them under the names in the comments.
_HAS_PAYLOAD = 4  # EIFMT_SVAL
_REGISTERS = 0x2F  # EIATTR_REGCOUNT
_STACK_BYTES = 0x12  # EIATTR_MIN_STACK_SIZE
_BYTES_PER_SPILL = 4  # Triton's `n_spills` is a thread's local memory in words


class _Section(NamedTuple):
    contents: bytes
    info: int


def resources_of(artifact: Blob, target: Target) -> Resources:
    """Return the resources of the kernel in a result of `compile_binary`."""
    binary: Binary = pickle.loads(artifact.data)
    files = binary.files_by_suffix()
    metadata = json.loads(files["json"])
    shared_memory = metadata["shared"]
    attributes = _kernel_attributes(files["cubin"], binary.name)
    if _REGISTERS not in attributes or _STACK_BYTES not in attributes:
        return Resources(shared_memory=shared_memory)
    return Resources(
        registers=attributes[_REGISTERS],
        spills=attributes[_STACK_BYTES] // _BYTES_PER_SPILL,
        shared_memory=shared_memory,
        # With warp specialization, the metadata has more warps than the config has asked for.
        occupancy=occupancy(target, metadata["num_warps"], attributes[_REGISTERS], shared_memory),
    )


def resources_of_refused(error: BaseException) -> Resources | None:
    """Return the shared memory that a kernel needs, if `compile_binary` has refused it for that reason."""
    if isinstance(error, OutOfResources) and error.name == "shared memory":
        return Resources(shared_memory=error.required)
    return None


def _kernel_attributes(cubin: bytes, kernel: str) -> dict[int, int]:
    """Return the numbers that `ptxas` has noted about a kernel, by attribute.

    `cuobjdump -res-usage` prints the same, but that would start one more program for each compile.
    """
    sections = _sections(cubin)
    code = sections.get(f".text.{kernel}")
    if code is None or ".nv.info" not in sections:
        return {}
    attributes = {}
    for attribute, payload in _entries(sections[".nv.info"].contents):
        if attribute in (_REGISTERS, _STACK_BYTES):
            symbol, value = struct.unpack("<II", payload)
            if symbol == code.info & _SYMBOL_BITS:  # the functions that the kernel calls have entries too
                attributes[attribute] = value
    return attributes


def _entries(info: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the attribute and the payload of each entry of `.nv.info` that has a payload."""
    offset = 0
    while offset < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, offset)
        offset += 4
        if form == _HAS_PAYLOAD:
            yield attribute, info[offset : offset + size]
            offset += size


def _sections(elf: bytes) -> dict[str, _Section]:
    """Return the sections of a 64-bit ELF file by name. A user's compiler hook may have made another kind of file."""
    if not elf.startswith(_ELF_64):
        return {}
    table, header_size, count, names_index = struct.unpack_from("<Q10xHHH", elf, 0x28)
    by_name_offset = []
    for index in range(count):
        name_offset, start, size, info = struct.unpack_from("<I20xQQ4xI", elf, table + index * header_size)
        by_name_offset.append((name_offset, _Section(elf[start : start + size], info)))
    names = by_name_offset[names_index][1].contents
    return {names[offset : names.index(0, offset)].decode(): section for offset, section in by_name_offset}
