"""The machine that code is generated for."""

import functools
import os
from contextlib import AbstractContextManager
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from funcgrad.control import backend
from funcgrad.core.errors import ArgumentError

MAX_THREADS = 64


class Target(NamedTuple):
    vector_bytes: int
    registers: int
    threads: int

    def lanes(self, dtype: np.dtype) -> int:
        return self.vector_bytes // dtype.itemsize

    def tasks(self, work: float, grain: int) -> int:
        """How many threads to split `work` among, so that each gets at least `grain` of it."""
        return int(max(1, min(self.threads, work // grain)))


@functools.cache
def features() -> dict[str, bool]:
    try:
        return dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot read them on every platform
        return {}


def _threads() -> int:
    setting = os.environ.get("FUNCGRAD_NUM_THREADS")
    if not setting:
        available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(available, 16)
    if not setting.isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
        raise ArgumentError(f"FUNCGRAD_NUM_THREADS is {setting!r}. Set it to a number from 1 to {MAX_THREADS}.")
    return int(setting)


@functools.cache
def _host() -> Target:
    has = features().get
    if has("avx512f"):
        return Target(64, 32, _threads())
    return Target(32 if has("avx") else 16, 16 if has("sse2") else 32, _threads())


def current() -> Target:
    override = backend.override.get()
    return override if isinstance(override, Target) else _host()


def targeting(**changes: int) -> AbstractContextManager[None]:
    """Generate code for another vector width or thread count. LLVM splits vectors that the host lacks."""
    return backend.overriding(current()._replace(**changes))
