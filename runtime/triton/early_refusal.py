"""This file ends a compile as soon as its kernel is known to need too much shared memory.

Triton learns that early in its lowering, and then spends most of the compile's time on a binary that cannot be loaded.
"""

import inspect
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

from triton import knobs
from triton._C.libtriton import ir, nvidia
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources


class _Allocated(Exception):
    """Shared memory has been laid out, so the rest of the lowering is not needed."""


@contextmanager
def refusing_early(compiler: str, kernel: str, limit: int) -> Iterator[None]:
    """Make the one compile in the block raise OutOfResources as soon as it needs over `limit` bytes of shared memory.

    Triton's cache has no entry for a compile that is cut short, so the size is filed there under the ids `compiler` and
    `kernel`. The next such compile does not start.
    """
    cache = get_cache_manager(compiler)
    file = f"{kernel}.shared"
    lowering = CUDABackend.make_llir
    tritons_lowering = inspect.unwrap(lowering)  # a `Lowering` must see the kernel itself, and not its copy

    def lower(backend: Any, module: Any, *rest: Any) -> Any:
        needed = _shared_bytes(module, lambda copy: tritons_lowering(backend, copy, *rest))
        if needed > limit:
            cache.put(str(needed), file, binary=False)
            raise OutOfResources(needed, limit, "shared memory")
        return lowering(backend, module, *rest)

    if not (knobs.compilation.always_compile or knobs.compilation.override):
        path = cache.get_file(file)
        if path:
            raise OutOfResources(int(Path(path).read_text()), limit, "shared memory")
    with patch.object(CUDABackend, "make_llir", lower):
        yield


def _shared_bytes(module: Any, lower: Callable[[Any], object]) -> int:
    """Return the shared memory that a module needs at least, or 0 if that is not known.

    Triton's own passes run on a copy of the module, as far as the pass that lays out shared memory.
    """
    add_allocation = nvidia.passes.ttgpuir.add_allocate_shared_memory_nv

    def run_and_stop(passes: Any, *arguments: Any) -> NoReturn:
        add_allocation(passes, *arguments)
        passes.run(copy, "shared_memory")
        raise _Allocated

    text = module.str_nodebug()
    if "ttg.local_alloc" not in text:  # without buffers, a kernel is too seldom too large to be worth the time
        return 0
    with tempfile.NamedTemporaryFile("w", suffix=".ttgir") as file:
        file.write(text)
        file.flush()
        try:
            copy = ir.parse_mlir_module(file.name, module.context)
            copy.context = module.context
            with patch.object(nvidia.passes.ttgpuir, "add_allocate_shared_memory_nv", run_and_stop):
                lower(copy)
        except _Allocated:
            return int(copy.get_int_attr("ttg.shared") or 0)
        except RuntimeError:
            pass  # the compile goes on, and meets the error itself if it is the kernel's
    return 0
