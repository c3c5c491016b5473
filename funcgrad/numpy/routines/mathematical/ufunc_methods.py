"""A ufunc's `reduce`, `accumulate`, `reduceat`, `outer` and `at`."""

import functools
import itertools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from funcgrad.core.tracer import innermost, is_traced, snapshot
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import indexing, views
from funcgrad.numpy.arrays.operands import array, concrete, operand, reshaped, stretched
from funcgrad.numpy.routines.mathematical import cumulative, reductions
from funcgrad.ops import scattered_extremes
from funcgrad.ops.casts import cast
from funcgrad.ops.families import common_dtype, types_of
from funcgrad.ops.indexing import add_at

_REDUCTIONS: dict[np.ufunc, Any] = {
    np.add: reductions.sum_,
    np.multiply: reductions.prod,
    np.maximum: reductions.max_,
    np.minimum: reductions.min_,
}
_RUNNING: dict[np.ufunc, Any] = {np.add: cumulative.cumsum, np.multiply: cumulative.cumprod}
# These may be regrouped, which takes log(n) operations in place of n.
_ASSOCIATIVE = {
    *(np.maximum, np.minimum, np.fmax, np.fmin, np.logaddexp, np.logaddexp2, np.hypot, np.gcd),
    *(np.logical_and, np.logical_or, np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor),
}
_TRACED_INDICES = "Only add, subtract, maximum and minimum take traced indices, with values that fit the array's dtype."


def reduce(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = 0,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    a = array(a)
    # NumPy checks the call, and gives the dtype, on an array with at most one entry.
    start: dict[str, Any] = {} if initial is None else {"initial": 1}
    small = np.ones([min(n, 1) for n in a.shape], a.dtype)
    a = cast(a, ufunc.reduce(small, axis, dtype, where=where is True or np.True_, **start).dtype)
    if ufunc in _REDUCTIONS:
        return cast(_REDUCTIONS[ufunc](a, axis, keepdims=keepdims, initial=initial, where=where), a.dtype)
    rows, shape = reductions.as_rows(a, axis, keepdims)
    if initial is None:
        initial = None if ufunc.identity is None else np.array(ufunc.identity)
    out = None if initial is None else stretched(cast(operand(initial), a.dtype), rows.shape[:-1])
    if where is not True:
        wanted, _ = reductions.as_rows(stretched(array(where), a.shape), axis)
        for i in range(rows.shape[-1]):
            out = np.where(wanted[..., i], ufunc(out, rows[..., i]), out)
    else:
        while ufunc in _ASSOCIATIVE and (half := rows.shape[-1] // 2):
            rows = np.concatenate([ufunc(rows[..., :half], rows[..., half : 2 * half]), rows[..., 2 * half :]], -1)
        entries = [rows[..., i] for i in range(rows.shape[-1])]
        out = functools.reduce(ufunc, entries if out is None else [out, *entries])
    return np.copy(reshaped(out, shape))[()]


def accumulate(ufunc: np.ufunc, a: Any, axis: int = 0, dtype: Any = None) -> Array:
    a = array(a)
    a = cast(a, ufunc.accumulate(np.ones((1,) * a.ndim, a.dtype), axis, dtype).dtype)
    if ufunc in _RUNNING:
        return _RUNNING[ufunc](a, axis, a.dtype)
    a = np.moveaxis(a, axis, 0)
    if ufunc in _ASSOCIATIVE or not len(a):
        for reach in (2**k for k in range(max(len(a) - 1, 0).bit_length())):
            a = np.concatenate([a[:reach], ufunc(a[:-reach], a[reach:])])
    else:
        a = np.stack(list(itertools.accumulate(a, ufunc)))
    return views.laid_out(np.moveaxis(a, 0, axis))


def reduceat(ufunc: np.ufunc, a: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Array:
    a = array(a)
    axis = normalize_axis_index(axis, a.ndim)
    starts = np.asarray(concrete(indices, "reduceat", "Pass plain indices, or use np.add.at."))
    np.add.reduceat(np.zeros(a.shape[axis], bool), starts)  # NumPy checks the indices
    stops = np.maximum(np.append(starts[1:], a.shape[axis]), starts + 1)
    a = np.moveaxis(a, axis, 0)
    # Unlike `reduce`, it starts from a segment's first entry and never from the identity.
    a = cast(a, ufunc.reduce(np.ones(1, a.dtype), dtype=dtype).dtype)
    segments = [a[i] if j == i + 1 else reduce(ufunc, a[i:j], 0, a.dtype) for i, j in zip(starts, stops, strict=True)]
    return np.stack(segments, axis) if segments else np.moveaxis(a[:0].copy(), 0, axis)


def outer(ufunc: np.ufunc, a: Any, b: Any, **kwargs: Any) -> Array:
    a, b = array(a), array(b)
    return ufunc(reshaped(a, a.shape + (1,) * b.ndim), b, **kwargs)


def _keeps_order(a: Array, values: Any) -> bool:
    """Whether the values may be cast to the dtype of `a` before they are compared with it."""
    dtype = common_dtype(*types_of((a, operand(values))))
    return dtype.kind != "c" and (dtype == a.dtype or a.dtype.kind == "f")


def at(ufunc: np.ufunc, a: Array, indices: Any, *values: Any) -> None:
    if not is_traced(a):
        views.refuse_plain_target()
    # NumPy casts after each addition, so only a cast that keeps the kind of number can come first.
    if ufunc in (np.add, np.subtract) and np.can_cast(array(values[0]).dtype, a.dtype, "same_kind"):
        step = cast(operand(values[0]), a.dtype)
        return indexing.update(a, indices, step if ufunc is np.add else -step, add_at)
    positions = indexing.getitem(np.arange(math.prod(a.shape)).reshape(a.shape), indices)
    if ufunc in scattered_extremes.BY_UFUNC and is_traced(innermost(positions)) and _keeps_order(a, values[0]):
        given = np.ravel(stretched(cast(operand(values[0]), a.dtype), np.shape(positions)))
        a[...] = reshaped(scattered_extremes.BY_UFUNC[ufunc](np.ravel(a), given, np.ravel(positions)), a.shape)
        return None
    positions = concrete(positions, f"np.{ufunc.__name__}.at", _TRACED_INDICES)
    operands = [np.ravel(stretched(array(x), np.shape(positions))) for x in values]
    positions, entries = np.ravel(positions), snapshot(np.ravel(a))
    waiting = np.arange(len(positions))
    while len(waiting):  # each round takes the first use of every position that is left
        targets, first = np.unique(positions[waiting], return_index=True)
        entries[targets] = ufunc(entries[targets], *(x[waiting[first]] for x in operands))
        waiting = np.delete(waiting, first)
    a[...] = reshaped(entries, a.shape)


METHODS: dict[str, Any] = {method.__name__: method for method in (reduce, accumulate, reduceat, outer, at)}
