"""Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3").

A key, a counter and a result are each two 32-bit words. The last two are held as a uint64, with the first word on top.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.ops.random.formulas import U32, U64, convert, from_formula

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_WORD = 2**32 - 1
_FEW = 10  # up to this many entries, Python's integers are quicker than NumPy's arrays


def _rounds(k0: Any, k1: Any, x: Any, y: Any, wrap: Callable[[Any], Any] = lambda word: word) -> tuple[Any, Any]:
    """`wrap` reduces a word modulo 2**32, if its type does not."""
    keys = k0, k1, k0 ^ k1 ^ _PARITY
    x, y = x + k0, wrap(y + k1)
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = wrap((y << bits | y >> (32 - bits) & (1 << bits) - 1) ^ x)  # an `Entry` shifts its top bit in
        x, y = x + keys[group % 3], wrap(y + (keys[(group + 1) % 3] + group))
    return wrap(x), y


def _of_integers(k0: int, k1: int, counter: int) -> int:
    x, y = _rounds(k0, k1, counter >> 32, counter & _WORD, _WORD.__and__)
    return x << 32 | y


def _first_word(m: Any, words: Any) -> Any:
    return convert(words >> 32, U32)


def _threefry(m: Any, k0: Any, k1: Any, counter: Any) -> Any:
    if isinstance(counter, np.generic):
        return np.uint64(_of_integers(int(k0), int(k1), int(counter)))
    if isinstance(counter, np.ndarray) and counter.size <= _FEW:
        return np.array([*map(_of_integers, k0.tolist(), k1.tolist(), counter.tolist())], U64)
    x, y = _rounds(k0, k1, _first_word(m, counter), convert(counter, U32))
    return convert(x, U64) << 32 | convert(y, U64)


def _fraction(m: Any, bits: Any) -> Any:
    """A float in [0, 1) of the same size as `bits`, whose mantissa takes the first of them."""
    size, digits = bits.dtype.itemsize, np.finfo(f"f{bits.dtype.itemsize}").nmant
    first = bits >> (8 * size - digits) & (1 << digits) - 1
    return convert(convert(first, np.dtype(f"i{size}")), np.dtype(f"f{size}")) * 2.0**-digits


def bits_of_try(m: Any, seed: Any, count: Any) -> Any:
    """Fresh bits for a formula, whose key is a uint64."""
    return _threefry(m, _first_word(m, seed), convert(seed, U32), count)


def open_fraction(m: Any, bits: Any) -> Any:
    """A uniform double for a formula, strictly between 0 and 1."""
    return _fraction(m, bits) + 2.0**-53


threefry = from_formula("random.threefry", _threefry, dtypes=lambda *_: (U32, U32, U64, U64))
# A shift by an operand would not be known when compiling.
first_word = from_formula("random.first_word", _first_word, dtypes=lambda words: (U64, U32))
fraction = from_formula("random.fraction", _fraction, dtypes=lambda x: (x.dtype, np.dtype(f"f{x.dtype.itemsize}")))
