"""`tunepool.install` and `uninstall`."""

from typing import Any

from tunepool.runtime.host import env

# Triton is imported late: under `tunepool run`, importing it calls `install`.


def install(**options: Any) -> None:
    """Have every Triton autotuner in this process search through the pool, whenever it was made.

    It starts nothing. It takes the keyword-only options of `tunepool.autotune`, and a later call replaces them.
    The outputs and key arguments that they name are skipped for a kernel that lacks them.
    """
    from triton.runtime import Autotuner

    from tunepool.api import kernel_settings, takeover

    kernel_settings.tables()  # so that a mistake in the file shows before any work is done
    kernel_settings.use_for_tritons_autotuners(options)
    if not (env.in_worker() or env.disabled()):
        for name, ours in (("run", takeover.run), ("_bench", takeover.bench)):
            takeover.displaced.setdefault(name, getattr(Autotuner, name))
            setattr(Autotuner, name, ours)


def uninstall() -> None:
    """Give Triton's autotuners their own search back. They keep the configs that they have chosen."""
    from triton.runtime import Autotuner

    from tunepool.api import kernel_settings, takeover

    kernel_settings.use_for_tritons_autotuners({})
    for name, tritons in list(takeover.displaced.items()):
        setattr(Autotuner, name, tritons)
        del takeover.displaced[name]
