"""`tunepool.install` and `uninstall`."""

from triton.runtime import Autotuner

from tunepool.api import takeover
from tunepool.protocol import settings

_OURS = {"run": takeover.run, "_bench": takeover.bench}


def install() -> None:
    """Have every Triton autotuner in this process search through the pool, whenever it was made.

    It starts nothing, and may be called again.
    """
    if not (settings.in_worker() or settings.disabled()):
        for name, ours in _OURS.items():
            takeover.displaced.setdefault(name, getattr(Autotuner, name))
            setattr(Autotuner, name, ours)


def uninstall() -> None:
    """Give Triton's autotuners their own search back. They keep the configs that they have chosen."""
    for name, tritons in list(takeover.displaced.items()):
        setattr(Autotuner, name, tritons)
        del takeover.displaced[name]
