"""This module calls `tunepool.install()` once the program has imported Triton.

On a command's first run, it also starts the pool once it sees that the program declares an autotuned kernel. A program
that imports neither torch nor Triton pays nothing.

Any version of Python may load this file, so it keeps to old syntax, and imports tunepool only for torch or Triton.
"""

import os
import sys

_START_EARLY = "_TUNEPOOL_START_EARLY"  # `tunepool run` sets it to "always" or "for an autotuner", or leaves it empty


class _TritonWatcher:
    """This import hook lets the other finders find Triton, and wraps the loader that they return."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        # Once torch is loading, the importers are its own modules, which say nothing about the program.
        if name in ("torch", "triton") and "torch" not in sys.modules:
            _start_the_pool_if_a_search_is_likely()
        if name != "triton":
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]  # type: ignore[arg-type]
        for finder in later_finders:
            spec = finder.find_spec(name, None) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _InstallingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _InstallingLoader:
    """This loader runs Triton's real loader, and then installs tunepool."""

    def __init__(self, real: object) -> None:
        self._real = real

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)

    def exec_module(self, module: object) -> None:
        module.__loader__ = module.__spec__.loader = self._real  # type: ignore[attr-defined]
        self._real.exec_module(module)  # type: ignore[attr-defined]
        _install()


def _start_the_pool_if_a_search_is_likely() -> None:
    when = os.environ.get(_START_EARLY)
    if not when:
        return
    if when != "always" and not _an_importer_will_autotune():
        return
    try:
        from tunepool.pool import early
    except Exception:  # This Python cannot use tunepool, which `_install` says if the program imports Triton.
        return
    early.start(os.environ.get("_TUNEPOOL_JOB", ""))


def _an_importer_will_autotune() -> bool:
    """Return whether the script, or other code that has led to this import, uses Triton's or tunepool's `autotune`.

    A module's compiled code lists the names of its imports and decorators, so this is known before they have run.
    """
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        names = frame.f_code.co_names
        if "autotune" in names and ("triton" in names or "tunepool" in names):
            return True
    return False


def _install() -> None:
    try:
        from tunepool.api.install import install, start_the_pool_at_the_first_autotuner

        install()
        if os.environ.get(_START_EARLY):
            start_the_pool_at_the_first_autotuner()
    except Exception as error:  # This Python may lack tunepool, or have a Triton that tunepool does not know.
        if type(error).__module__ == "tunepool.protocol.errors":  # The user has set a variable to a wrong value.
            raise
        print("tunepool: Triton's own autotuner is used, since", sys.executable, "fails with:", error, file=sys.stderr)


def _run_next_sitecustomize() -> None:
    """Take this folder off `sys.path`, and run the `sitecustomize` that this one hides, if there is one."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    if "triton" in sys.modules:
        _install()
    else:
        sys.meta_path.insert(0, _TritonWatcher())  # type: ignore[arg-type]
    _run_next_sitecustomize()
