"""A variant is a winner's binary for another specialization of the same key, such as a launch with other strides.

Triton's autotuner uses one config for all the launches of a key. So a winner's folder may hold variants, which spare
the program the compiles of its later launches.
"""

import pickle
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tunepool.protocol.types import digest
from tunepool.runtime.host import env
from tunepool.runtime.payload.code import CodePickler
from tunepool.runtime.triton.compile import Binary, Specialization, compile_binary
from tunepool.runtime.triton.record import install_binary

PREFIX = "variant-"


def file_name(specialization: Specialization, jit_key: str) -> str:
    """Return the name of a variant's file in a winner's folder."""
    return f"{_prefix(specialization)}{digest(jit_key)}.pickle"


def compile_variant(kernel: Any, specialization: Specialization, jit_key: str) -> bytes:
    """Compile a specialization in this process, and return the contents of its file."""
    binary: Binary = pickle.loads(compile_binary(kernel, specialization).data)
    source = {name: getattr(specialization, name) for name in ("signature", "constants", "attributes")}
    saved = {"key": jit_key, "source": source, "hash": binary.hash, "name": binary.name, "files": binary.files}
    return CodePickler(by_tags=True).pack(saved, f"a constant argument of {binary.name}").data


def install_variants(kernel: Any, like: Specialization, files: Mapping[str, bytes]) -> None:
    """Put those variants into the kernel's cache that were compiled with the same options as `like`."""
    prefix = _prefix(like)
    for name, data in files.items():
        if name.startswith(prefix):
            saved = pickle.loads(data)
            binary = Binary(saved["hash"], saved["name"], saved["files"], frozenset())
            install_binary(kernel, saved["key"], replace(like, **saved["source"]), binary)


def _prefix(specialization: Specialization) -> str:
    """Return what the files have in common that suit these options and this Python, whose bytecode they may hold."""
    return f"{PREFIX}{digest(specialization.options_hash, *specialization.hook_ids, env.own_versions().python)[:16]}-"
