"""This file computes a kernel's theoretical occupancy by the rules of CUDA's `cuda_occupancy.h`, without a GPU."""

from tunepool.protocol.types import Target

# These are the most warps and the most blocks that one multiprocessor holds, by architecture.
LIMITS = {
    70: (64, 32),
    72: (64, 32),
    75: (32, 16),
    80: (64, 32),
    86: (48, 16),
    87: (48, 16),
    89: (48, 24),
    90: (64, 32),
    100: (64, 32),
    101: (48, 24),
    103: (64, 32),
    110: (48, 24),
    120: (48, 24),
    121: (48, 24),
}
_WARP_SIZE = 32
_MOST_WARPS_IN_A_BLOCK = 32
_PARTITIONS = 4  # all registers of a warp are in one of a multiprocessor's partitions
_REGISTERS_IN_A_PARTITION = 16384
_REGISTER_UNIT = 256


def occupancy(target: Target, warps: int, registers: int, shared_memory: int) -> float | None:
    """Return the share of a multiprocessor's warps that a kernel can fill, or None for an unknown architecture.

    `warps` and the bytes of `shared_memory` are a block's, and `registers` are a thread's.
    """
    if target.arch not in LIMITS:
        return None
    if warps > _MOST_WARPS_IN_A_BLOCK:
        return 0.0
    most_warps, most_blocks = LIMITS[target.arch]
    blocks = [most_blocks, most_warps // warps]

    warps_registers = _round_up(registers * _WARP_SIZE, _REGISTER_UNIT)
    if warps_registers:
        blocks.append(_REGISTERS_IN_A_PARTITION // warps_registers * _PARTITIONS // warps)

    # Since Ampere the driver reserves a kilobyte for each block. One block may use all the rest of a multiprocessor's.
    reserved = 1024 if target.arch >= 80 else 0
    unit = 128 if target.arch >= 80 else 256
    blocks_memory = _round_up(shared_memory + reserved, unit)
    if blocks_memory:
        blocks.append((target.shared_memory + reserved) // blocks_memory)
    return min(blocks) * warps / most_warps


def _round_up(value: int, unit: int) -> int:
    return (value + unit - 1) // unit * unit
