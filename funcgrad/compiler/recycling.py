"""Large arrays whose memory is used again once they are dropped, since fresh pages cost more than filling them."""

import itertools
import math
import sys

import numpy as np

from funcgrad.compiler.memory import STAGGER
from funcgrad.core.types import Shape

SMALL = 128 << 10  # bytes, below which the C allocator does as well
_MAX_IDLE_BYTES, _MAX_IDLE_BLOCKS = 256 << 20, 64
_PAGE = 4096
_starts = itertools.count(0, STAGGER)

# A lease may end in any thread at any time, so only single operations on this dict are relied on.
_idle: dict[int, np.ndarray] = {}


class _Lease:
    """The base of an array and of all its views."""

    __slots__ = ("__array_interface__", "block")

    def __init__(self, block: np.ndarray, shape: Shape, dtype: np.dtype) -> None:
        self.block = block
        start = block.ctypes.data + (next(_starts) - block.ctypes.data) % _PAGE
        self.__array_interface__ = {"version": 3, "data": (start, False), "shape": shape, "typestr": dtype.str}

    def __del__(self, idle: dict[int, np.ndarray] = _idle) -> None:
        idle[id(self.block)] = self.block
        blocks = list(idle.copy().values())
        while len(blocks) > _MAX_IDLE_BLOCKS or sum(block.size for block in blocks) > _MAX_IDLE_BYTES:
            idle.pop(id(blocks.pop(0)), None)


def empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if size >= sys.maxsize:
        raise MemoryError(f"an array of shape {shape} and dtype {dtype} is too large for any memory")
    if not SMALL <= size <= _MAX_IDLE_BYTES // 2:
        return np.empty(shape, dtype)
    step = 1 << size.bit_length() - 4  # sizes that are close share a block
    size = -(-size // step) * step + _PAGE
    for key, block in reversed(_idle.copy().items()):
        if block.size == size and _idle.pop(key, None) is block:
            return np.asarray(_Lease(block, shape, dtype))
    return np.asarray(_Lease(np.empty(size, np.uint8), shape, dtype))
