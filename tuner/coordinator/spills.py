"""This rule says which configs would spill too heavily to win, so that a search need not wait for their compiles.

Such compiles are the longest of a search. The evidence is a kernel's *register pressure*, which a compile worker
estimates early in a compile. The time that a compile has taken would not do: where the quick configs all have small
tiles, the winner is one of the slow ones.
"""

from tunepool.protocol.types import HEAVY_PRESSURE, MOST_REGISTERS, Outcome, Resources, Status

# The estimate is rough, and often the same multiple of the truth for all of a kernel's configs. So a config's pressure
# must be high in itself, and also beside that of a config whose registers are known.
_TIMES_THE_WINNERS = 2
_PRESSURE_BESIDE_A_WINNER_THAT_SPILLS = 192


def may_spill_heavily(pressure: int | None) -> bool:
    """Return whether this register pressure is high enough for a config to be left out, given the right winner."""
    return pressure is not None and pressure >= _PRESSURE_BESIDE_A_WINNER_THAT_SPILLS


def cannot_beat(pressure: int | None, winners_pressure: int | None, winners_resources: Resources | None) -> bool:
    """Return whether a config would spill too heavily to beat the winner. A pressure is None if it is unknown."""
    if pressure is None or winners_pressure is None or pressure < _TIMES_THE_WINNERS * winners_pressure:
        return False
    # A kernel with registers to spare may have a few words of stack for other reasons.
    winner = winners_resources or Resources()
    winner_spills = winner.registers == MOST_REGISTERS and winner.spills
    return pressure >= (_PRESSURE_BESIDE_A_WINNER_THAT_SPILLS if winner_spills else HEAVY_PRESSURE)


def left_out(pressure: int | None, winners_pressure: int | None) -> Outcome:
    """Return the outcome of a config whose compile the search has not waited for."""
    return Outcome(
        Status.LEFT_OUT,
        f"it would spill: its values need about {pressure} registers for each thread, and the winner's about "
        f"{winners_pressure}. skip_spills=False has it compiled and timed",
    )
