"""A pool of memory for large results, since faulting in fresh pages costs more than computing their contents."""

import itertools
import math
import operator
import sys
from typing import TypeAlias

import numpy as np

from funcgrad.compiler.scheduling.memory import STAGGER
from funcgrad.core.types import Shape

SMALL = 128 << 10  # bytes, below which the C allocator does as well
_MAX_IDLE_BYTES, _MAX_IDLE_BLOCKS = 256 << 20, 64
_PAGE = 4096
_starts = itertools.count(0, STAGGER)

_Block: TypeAlias = tuple[int, int, np.ndarray]  # its bytes, its address and the array that owns it
_bytes_of = operator.itemgetter(0)

# The free blocks, by address. `_Lease.__del__` can run in any thread at any time, so only atomic operations on this
# dict are relied on.
_idle: dict[int, _Block] = {}


class _Lease:
    """The `base` of a pooled array and all its views. When they are all gone, it returns the block to the pool."""

    __slots__ = ("__array_interface__", "block")

    def __init__(self, block: _Block, shape: Shape, dtype: np.dtype) -> None:
        self.block = block
        start = block[1] + (next(_starts) - block[1]) % _PAGE
        self.__array_interface__ = {"version": 3, "data": (start, False), "shape": shape, "typestr": dtype.str}

    def __del__(self, idle: dict[int, _Block] = _idle) -> None:
        idle[self.block[1]] = self.block
        blocks = [*idle.copy().values()]
        while len(blocks) > _MAX_IDLE_BLOCKS or sum(map(_bytes_of, blocks)) > _MAX_IDLE_BYTES:
            idle.pop(blocks.pop(0)[1], None)


def empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if size >= sys.maxsize:
        raise MemoryError(f"an array of shape {shape} and dtype {dtype} is too large for any memory")
    if not SMALL <= size <= _MAX_IDLE_BYTES // 2:
        return np.empty(shape, dtype)
    step = 1 << size.bit_length() - 4  # round up to a size class, so that similar sizes share blocks
    size = -(-size // step) * step + _PAGE
    for block in reversed(_idle.copy().values()):
        if block[0] == size and _idle.pop(block[1], None) is block:
            return np.asarray(_Lease(block, shape, dtype))
    memory = np.empty(size, np.uint8)
    return np.asarray(_Lease((size, memory.ctypes.data, memory), shape, dtype))
