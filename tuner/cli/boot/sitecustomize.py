"""Calls `tunepool.install()` once the program has imported Triton. A program that never does pays nothing.

Any Python may load this file, so it keeps to old syntax and imports tunepool only then.
"""

import os
import sys


class _TritonWatcher:
    """An import hook that finds nothing itself."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "triton":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:  # type: ignore[arg-type]
            spec = finder.find_spec(name, None) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, real: object) -> None:
        self._real = real

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)

    def exec_module(self, module: object) -> None:
        module.__loader__ = module.__spec__.loader = self._real  # type: ignore[attr-defined]
        self._real.exec_module(module)  # type: ignore[attr-defined]
        _install()


def _install() -> None:
    try:
        from tunepool.api.install import install

        install()
    except Exception as error:  # this Python may lack tunepool, or have a Triton that it does not know
        if type(error).__module__ == "tunepool.protocol.errors":  # a variable of the user's is wrong
            raise
        print("tunepool: Triton's own autotuner is used, since", sys.executable, "fails with:", error, file=sys.stderr)


def _make_way() -> None:
    """Leave the path as it would have been, and run the `sitecustomize` that this one hides, if there is one."""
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
    _make_way()
