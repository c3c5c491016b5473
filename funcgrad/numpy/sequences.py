"""Functions that run along an axis: running sums, differences, repeats and padding."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from funcgrad.core.errors import ShapeError
from funcgrad.core.tracer import snapshot
from funcgrad.core.types import Array, Shape
from funcgrad.numpy import dispatch
from funcgrad.numpy.dispatch import implements
from funcgrad.numpy.indexing import take
from funcgrad.numpy.operands import array, concrete, reshaped, stretched
from funcgrad.numpy.rearranging import concatenate, with_rank
from funcgrad.numpy.reductions import summable
from funcgrad.numpy.views import as_array, laid_out
from funcgrad.ops import shapes
from funcgrad.ops.casts import cast


def _along(a: Any, axis: int | None) -> tuple[Array, int]:
    a = with_rank(a, 1)
    return (reshaped(a, (a.size,)), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))


def _with_length(shape: Shape, axis: int, *lengths: int) -> Shape:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


@implements(np.cumsum)
def cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Array:
    a, axis = _along(a, axis)
    return shapes.cumsum(summable(a, dtype), axis=axis, reverse=False)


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


def _widths(pad_width: Any, rank: int) -> list[list[int]]:
    if isinstance(pad_width, dict):
        by_axis = {normalize_axis_index(axis, rank): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(rank)]
    widths = np.asarray(pad_width)
    if widths.dtype.kind != "i":
        raise TypeError("`pad_width` must be of integral type.")
    if (widths < 0).any():
        raise ShapeError(f"pad: the widths {pad_width} must not be negative. Use a slice to crop.")
    return _pairs(widths, rank).tolist()


def _pairs(values: Array, rank: int) -> Array:
    """A value for before and one for after each axis."""
    return stretched(values, (rank, 2))


@implements(np.pad)
def pad(array_: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = None) -> Array:
    a = array(array_)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        dispatch.refuse(f"np.pad with mode {mode!r}")
    if mode != "constant" and constant_values is not None:
        raise ValueError(f"unsupported keyword arguments for mode {mode!r}: constant_values")
    fills = _pairs(cast(array(0 if constant_values is None else constant_values), a.dtype), a.ndim)
    for axis, widths in enumerate(_widths(pad_width, a.ndim)):
        if any(widths) and mode == "constant":
            before, after = (stretched(fills[axis, i], _with_length(a.shape, axis, n)) for i, n in enumerate(widths))
            a = shapes.concatenate(before, a, after, axis=axis)
        elif any(widths):
            a = take(a, np.pad(np.arange(a.shape[axis]), widths, mode), axis)
    return as_array(snapshot(a))
