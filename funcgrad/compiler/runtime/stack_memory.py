"""The memory of the stacks of residuals. It is kept between calls, since fresh pages cost more than filling them.

A program's table starts with the bytes that its stacks may still take. Then each stack has a slot of three words: the
addresses of its memory's start and end, and of its top after it has grown, or 0 if it could not.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.compiler.ir.llvm import I64, POINTER, Function
from funcgrad.compiler.runtime import linker

HEADER, SLOT = 1, 3
EXHAUSTED = (
    "the values that a loop saves for its backward pass do not fit in half of this machine's memory. Wrap the body of "
    "its outer loop in fg.checkpoint, which computes them again instead."
)
_FIRST_SIZE, _MAX_IDLE_BYTES = 4096, 256 << 20
# Windows has no `sysconf`, but it refuses memory that it cannot provide.
limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 if hasattr(os, "sysconf") else sys.maxsize // 2

_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_RawFree", ctypes.pythonapi))


@linker.routine
def grow() -> Function:
    """`(slot, table, top, size)`: make room for `size` bytes above the address `top`."""
    f = Function(POINTER, POINTER, I64, I64)
    slot, table, top, size = f.parameters
    start, end = slot.load(I64), slot.at(1, I64).load(I64)
    extra = ((end - start) >> 1) + size + _FIRST_SIZE
    slot.at(2, I64).store(f.constant(0))
    with f.when(f.effect(f"atomicrmw sub {table}, {extra} monotonic", I64) >= extra):
        moved = f.call("PyMem_RawRealloc", start, end - start + extra, returns=I64)
        with f.when(~moved.equals(0)):
            for i, offset in enumerate([0, end - start + extra, top - start]):
                slot.at(i, I64).store(moved + offset)
    return f


class _Table:
    def __init__(self, size: int) -> None:
        self.words = np.zeros(size, np.int64)
        self.bytes = 0

    def __del__(self, free: Callable[[int], None] = _free) -> None:
        for start in self.words[HEADER::SLOT].tolist():
            free(start)


_idle: dict[object, _Table] = {}  # by program, oldest first. Only atomic operations on it are relied on


def with_stacks(program: Callable[..., Any], size: int) -> Callable[..., Any]:
    """The program, with a table of this many words as its last argument."""
    key = object()

    def run(*args: Any) -> Any:
        table = _idle.pop(key, None) or _Table(size)
        table.words[0] = limit - table.bytes
        results = program(*args, table.words)
        _idle[key] = table
        if (taken := limit - int(table.words[0])) != table.bytes:
            table.bytes, kept = taken, [*_idle.copy().items()]
            while sum(other.bytes for _, other in kept) > _MAX_IDLE_BYTES or len(kept) > 256:
                _idle.pop(kept.pop(0)[0], None)
        return results

    return run
