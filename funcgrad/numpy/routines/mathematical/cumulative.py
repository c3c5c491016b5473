"""Functions that run along an axis: running sums and products, differences and repeats."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from funcgrad.core.types import Array, Shape
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.indexing import take
from funcgrad.numpy.arrays.operands import array, concrete, reshaped, stretched
from funcgrad.numpy.arrays.views import laid_out
from funcgrad.numpy.routines.manipulation.rearranging import concatenate, with_rank
from funcgrad.numpy.routines.mathematical.reductions import summable
from funcgrad.ops import running_products, shapes


def _along(a: Any, axis: int | None) -> tuple[Array, int]:
    a = with_rank(a, 1)
    return (reshaped(a, (a.size,)), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))


def _with_length(shape: Shape, axis: int, *lengths: int) -> Shape:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


@implements(np.cumsum)
def cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Array:
    a, axis = _along(a, axis)
    return shapes.cumsum(summable(a, dtype), axis=axis, reverse=False)


@implements(np.cumprod)
def cumprod(a: Any, axis: int | None = None, dtype: Any = None) -> Array:
    a, axis = _along(a, axis)
    return laid_out(np.swapaxes(running_products.cumprod(np.swapaxes(summable(a, dtype), axis, -1)), axis, -1))


def _implement_cumulative(function: Any, running: Any, identity: int) -> None:
    @implements(function)
    def cumulative(x: Any, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Array:
        if axis is None and np.ndim(x) > 1:
            raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
        x, axis = _along(x, axis)
        out = running(x, axis, dtype)
        if include_initial:
            return concatenate([np.full(_with_length(out.shape, axis, 1), identity, out.dtype), out], axis)
        return out


_implement_cumulative(np.cumulative_sum, cumsum, 0)
_implement_cumulative(np.cumulative_prod, cumprod, 1)


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    if n == 0:
        return a
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    a = array(a)
    axis = normalize_axis_index(axis, a.ndim)
    if prepend is not None or append is not None:
        pieces = [array(x) for x in (prepend, a, append) if x is not None]
        a = concatenate([x if x.ndim else stretched(x, _with_length(a.shape, axis, 1)) for x in pieces], axis)
    before = (slice(None),) * axis
    for _ in range(n):
        a = (np.not_equal if a.dtype.kind == "b" else np.subtract)(a[*before, 1:], a[*before, :-1])
    return a


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Array:
    a, axis = _along(a, axis)
    repeats = concrete(repeats, "the count of np.repeat", "The result's size would depend on it: pass plain integers.")
    length = a.shape[axis]
    if type(repeats) is not int:
        return take(a, np.repeat(np.arange(length), repeats), axis)
    spaced = reshaped(a, _with_length(a.shape, axis, length, 1))
    repeated = stretched(spaced, _with_length(a.shape, axis, length, repeats))
    return laid_out(reshaped(repeated, _with_length(a.shape, axis, length * repeats)))
