"""`tunepool.install` and `uninstall` turn tunepool on and off for Triton's own autotuners and for `torch.compile`.

Triton is imported only inside them, since under `tunepool run` importing it calls `install`.
"""

import functools
from typing import Any

from tunepool.runtime.host import env


def install(**options: Any) -> None:
    """Have every Triton autotuner in this process search through the pool, whenever it was made.

    The searches of `torch.compile` go through the pool too.

    It takes the keyword-only options of `tunepool.autotune`, and a later call replaces them. The outputs and key
    arguments that they name are skipped for a kernel that lacks them.

    It starts no pool. Listing the GPUs would initialize CUDA, and so break a program that forks or sets
    CUDA_VISIBLE_DEVICES later.
    """
    from triton.runtime import Autotuner

    from tunepool.api import autotuner, settings
    from tunepool.api.inductor import hooks

    settings.tables()  # so that a mistake in the file shows before any work is done
    settings.set_options_of_install(options)
    autotuner.settings_by_tuner.clear()
    if env.in_worker() or env.disabled():
        return
    for name, ours in (("run", autotuner.run), ("_bench", autotuner.bench)):
        autotuner.displaced.setdefault(name, getattr(Autotuner, name))
        setattr(Autotuner, name, ours)
    hooks.enable()
    if env.audit_folder() is not None:
        from tunepool.api import audit_hooks

        audit_hooks.install()


def start_the_pool_at_the_first_autotuner() -> None:
    """Have the default pool start when the program makes an autotuner with several configs, as an import may."""
    from triton.runtime import Autotuner

    from tunepool.api import autotuner

    tritons_init = Autotuner.__init__

    @functools.wraps(tritons_init)
    def init(tuner: Autotuner, /, *args: Any, **kwargs: Any) -> None:
        tritons_init(tuner, *args, **kwargs)
        if len(tuner.configs) > 1 and autotuner.displaced:
            from tunepool.pool.pool import start_early  # a program without an autotuner is spared this import

            start_early()

    Autotuner.__init__ = init


def uninstall() -> None:
    """Give Triton's autotuners and Inductor their own searches back. They keep the configs that they have chosen."""
    from triton.runtime import Autotuner

    from tunepool.api import autotuner, settings
    from tunepool.api.inductor import hooks

    hooks.disable()
    settings.set_options_of_install({})
    autotuner.settings_by_tuner.clear()
    if autotuner.audited_run is not None:  # an audit must go on seeing whole autotuners
        return
    for name, tritons in list(autotuner.displaced.items()):
        setattr(Autotuner, name, tritons)
        del autotuner.displaced[name]
