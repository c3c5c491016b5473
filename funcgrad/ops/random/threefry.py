"""Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3").

A key, a counter and a result are each two 32-bit words. They are held as one uint64, with the first word on top.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.ops.random.formulas import F64, I64, U32, U64, convert, from_formula

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_WORD = 2**32 - 1
_FEW = 8  # up to this many entries, Python's integers are quicker than NumPy's arrays


def _top(x: Any, count: int, width: int) -> Any:
    """The first `count` of `width` bits. The mask clears what an arithmetic shift brings in."""
    return (x >> (width - count)) & (2**count - 1)


def _rounds(k0: Any, k1: Any, x: Any, y: Any, wrap: Callable[[Any], Any] = lambda word: word) -> tuple[Any, Any]:
    """`wrap` reduces a word modulo 2**32, if its type does not."""
    keys = k0, k1, k0 ^ k1 ^ _PARITY
    x, y = x + k0, wrap(y + k1)
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = wrap(((y << bits) | _top(y, bits, 32)) ^ x)
        x, y = x + keys[group % 3], wrap(y + (keys[(group + 1) % 3] + group))
    return wrap(x), y


def _of_integers(key: int, counter: int) -> int:
    x, y = _rounds(key >> 32, key & _WORD, counter >> 32, counter & _WORD, _WORD.__and__)
    return x << 32 | y


def encrypt(key: Any, counter: Any) -> Any:
    """Threefry of two uint64 entries, or of two arrays of one length."""
    if isinstance(key, np.generic):
        return np.uint64(_of_integers(int(key), int(counter)))
    if isinstance(key, np.ndarray) and key.size <= _FEW:
        return np.array([*map(_of_integers, key.tolist(), counter.tolist())], U64)
    x, y = _rounds(*(convert(word, U32) for word in (key >> 32, key, counter >> 32, counter)))
    return (convert(x, U64) << 32) | convert(y, U64)


def fraction(bits: Any) -> Any:
    """A uniform double that is strictly between 0 and 1, from the first 52 of 64 bits."""
    return (convert(convert(_top(bits, 52, 64), I64), F64) + 0.5) * 2.0**-52


threefry = from_formula("random.threefry", lambda m, key, counter: encrypt(key, counter), dtypes=lambda *_: (U64,) * 3)
