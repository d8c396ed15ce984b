"""One set of inputs from an `args_fn` that may make new tensors for every config.

Tensors that hold the same for all configs become one, so that they travel once and their results can be compared.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tunepool.runtime.payload.arguments import leaves_of, on_other_storages
from tunepool.runtime.payload.tensors import UNINITIALIZED, is_plain_tensor, storage_span


class _Zeroed(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in UNINITIALIZED:
            result.detach().zero_()
        return result


class TrialArguments:
    def __init__(self, names: Sequence[str], on_gpu: bool) -> None:
        self._names = names
        self._gpus = [torch.cuda.current_device()] if on_gpu else []
        self._storages: defaultdict[str, list[torch.UntypedStorage]] = defaultdict(list)
        # For each argument, one value for each way in which it lies in memory.
        self._variants: defaultdict[str, dict[tuple[object, ...], Any]] = defaultdict(dict)

    def make(self, args_fn: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        # What is left to chance comes out alike each time, and the program's random numbers stay as they were.
        with torch.random.fork_rng(self._gpus), _Zeroed():
            args = args_fn()
        chosen: dict[int, torch.UntypedStorage] = {}
        return tuple(self._shared(name, value, chosen) for name, value in zip(self._names, args, strict=False))

    @property
    def inputs(self) -> dict[str, Any]:
        return {name: tuple(variants.values()) for name, variants in self._variants.items()}

    @property
    def config_dependent(self) -> list[str]:
        """The arguments that differ before the launch, and so cannot be compared after it."""
        return [name for name, variants in self._variants.items() if len(variants) > 1]

    def _shared(self, name: str, value: Any, chosen: dict[int, torch.UntypedStorage]) -> Any:
        """`chosen` keeps apart what this call has made apart, and together what it has made together."""
        places = []

        def known(storage: torch.UntypedStorage) -> torch.UntypedStorage:
            if storage.data_ptr() not in chosen:
                taken = {each.data_ptr() for each in chosen.values()}
                twins = (each for each in self._storages[name] if each.data_ptr() not in taken and _same(each, storage))
                if (twin := next(twins, None)) is None:
                    self._storages[name].append(twin := storage)
                chosen[storage.data_ptr()] = twin
            places.append(chosen[storage.data_ptr()].data_ptr())
            return chosen[storage.data_ptr()]

        shared = on_other_storages(value, known)
        tensors = [leaf for _, leaf in leaves_of({name: shared}) if is_plain_tensor(leaf)]
        layouts = [(each.dtype, each.storage_offset(), each.shape, each.stride()) for each in tensors]
        self._variants[name].setdefault((*places, *layouts), shared)
        return shared


def _same(one: torch.UntypedStorage, other: torch.UntypedStorage) -> bool:
    if (one.device, one.nbytes()) != (other.device, other.nbytes()):
        return False
    return one.data_ptr() == other.data_ptr() or storage_span(one).has_the_bytes_of(storage_span(other))
