"""`tunepool.install` and `uninstall`."""

from tunepool.protocol import settings

# Triton is imported late: under `tunepool run`, importing it calls `install`.


def install() -> None:
    """Have every Triton autotuner in this process search through the pool, whenever it was made.

    It starts nothing, and may be called again.
    """
    from triton.runtime import Autotuner

    from tunepool.api import takeover

    if not (settings.in_worker() or settings.disabled()):
        for name, ours in (("run", takeover.run), ("_bench", takeover.bench)):
            takeover.displaced.setdefault(name, getattr(Autotuner, name))
            setattr(Autotuner, name, ours)


def uninstall() -> None:
    """Give Triton's autotuners their own search back. They keep the configs that they have chosen."""
    from triton.runtime import Autotuner

    from tunepool.api import takeover

    for name, tritons in list(takeover.displaced.items()):
        setattr(Autotuner, name, tritons)
        del takeover.displaced[name]
