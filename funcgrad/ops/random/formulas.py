"""Primitives whose forward rule is their lowering rule, run on NumPy's arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.types import Array
from funcgrad.ops.families import elementwise

U32, U64, I64, F64 = map(np.dtype, (np.uint32, np.uint64, np.int64, np.float64))
_BLOCK = 16384  # entries at a time, so that a long formula's temporaries stay in the cache


class _NumPyMaths:
    """The part of `Maths` that the formulas use, for arrays of one length, or for scalars."""

    sqrt, exp, log, log1p, maximum, minimum, divmod = np.sqrt, np.exp, np.log, np.log1p, np.maximum, np.minimum, divmod

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)[()]

    def fma(self, a: Array, b: Array, c: Array) -> Array:
        return a * b + c

    def rounded(self, how: str, x: Array) -> Array:
        return getattr(np, how)(x)

    def until(self, step: Callable[..., Sequence[Array]], *state: Array) -> Sequence[Array]:
        if not state[0].shape:
            while not (result := step(*state))[0]:
                state = tuple(result[1:])
            return result[1:]
        last, going = [*map(np.empty_like, state)], np.arange(len(state[0]))
        while going.size:
            done, *following = step(*state)
            for out, x in zip(last, following, strict=True):
                out[going] = x
            left = np.flatnonzero(np.logical_not(done))
            going, state = going[left], tuple(x[left] for x in following)
        return last


def convert(x: Any, dtype: np.dtype) -> Any:
    """Cast an array or an `Entry`."""
    return x.astype(dtype, copy=False) if isinstance(x, np.ndarray | np.generic) else x.cast(dtype)


def from_formula(name: str, formula: Rule, *partials: Rule, dtypes: Callable[..., Sequence[np.dtype]]) -> Primitive:
    """The elementwise primitive `formula(m, *entries)`. `dtypes` gives the operands' dtypes, then the result's."""
    maths = _NumPyMaths()

    @np.errstate(all="ignore")
    def forward(*args: Array) -> Array:
        arrays = [*map(np.asarray, args)]
        *casts, dtype = dtypes(*arrays)
        arrays = [*map(convert, arrays, casts)]
        if not any(x.shape for x in arrays):
            return dtype.type(formula(maths, *(x[()] for x in arrays)))
        out = np.empty(np.broadcast(*arrays).shape, dtype)
        flat, *columns = (
            x.reshape(-1) if x.shape == out.shape else np.full(out.shape, x).ravel() for x in (out, *arrays)
        )
        for start in range(0, out.size, _BLOCK):
            flat[start : start + _BLOCK] = formula(maths, *(x[start : start + _BLOCK] for x in columns))
        return out

    return elementwise(forward, *partials, name=name, dtypes=dtypes, lower=lambda m, *xs: formula(m, *xs))
