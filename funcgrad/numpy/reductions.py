"""Sums, means, extremes and their kin."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from funcgrad.core.tracer import bind, innermost, is_traced
from funcgrad.core.types import Array, Shape
from funcgrad.numpy.dispatch import implements
from funcgrad.numpy.operands import array, reshaped
from funcgrad.ops import extremes, norms, shapes
from funcgrad.ops.casts import cast


def _axes(a: Array, axis: Any) -> Shape:
    rank = len(a.shape)
    if axis is None:
        return tuple(range(rank))
    if type(axis) is int:
        return () if rank == 0 and axis in (0, -1) else (normalize_axis_index(axis, rank),)
    return tuple(sorted(normalize_axis_tuple(axis, rank)))


def _count(a: Array, axis: Any) -> int:
    return math.prod(a.shape[i] for i in _axes(a, axis))


def summable(a: Array, dtype: Any) -> Array:
    """`a` in the dtype that NumPy sums it in."""
    return cast(a, np.add.reduce(np.zeros(1, a.dtype), dtype=dtype).dtype)


def squared_magnitude(a: Array) -> Array:
    return np.real(a * np.conjugate(a)) if a.dtype.kind == "c" else np.square(a)


@implements(np.sum)
def sum_(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    a = array(a)
    if dtype is not None or a.dtype.kind in "biu":
        a = summable(a, dtype)
    return bind(shapes.total, (a,), {"axes": _axes(a, axis), "keepdims": bool(keepdims)})


@implements(np.mean)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    a = array(a)
    dtype = np.dtype(dtype or (a.dtype if a.dtype.kind in "fc" else float))
    working = np.float32 if dtype == np.float16 else dtype
    return cast(sum_(a, axis, None if working == a.dtype else working, keepdims=keepdims) / _count(a, axis), dtype)


@implements(np.var)
def var(a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    a = array(a)
    squares = squared_magnitude(a - mean(a, axis, keepdims=True))
    return sum_(squares, axis, keepdims=keepdims) / max(_count(a, axis) - float(ddof), 0)


@implements(np.std)
def std(a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    return norms.root(var(a, axis, ddof=ddof, keepdims=keepdims))


@implements(np.max, np.amax)
def max_(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    a = array(a)
    return extremes.largest(a, axes=_axes(a, axis), keepdims=bool(keepdims))


@implements(np.min, np.amin)
def min_(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    a = array(a)
    return extremes.smallest(a, axes=_axes(a, axis), keepdims=bool(keepdims))


@implements(np.any)
def any_(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return sum_(a, axis, bool, keepdims=keepdims)


@implements(np.all)
def all_(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return np.logical_not(any_(np.logical_not(a), axis, keepdims=keepdims))


def _position_of(extreme: Callable[..., Array], plain: Callable[..., Array]) -> Callable[..., Array]:
    def position(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
        value = innermost(a)
        if not is_traced(value):
            return plain(value, axis, keepdims=keepdims)
        axes = _axes(a, None if axis is None else operator.index(axis))
        order = np.arange(_count(a, axis)).reshape([n if i in axes else 1 for i, n in enumerate(a.shape)])
        reached = (a == extreme(a, axis, keepdims=True)) | (a != a)
        first = min_(np.where(reached, order, order.size), axis, keepdims=True)
        return reshaped(first, shapes.reduced_shape(a.shape, axes, keepdims))

    return implements(plain)(position)


argmax = _position_of(max_, np.argmax)
argmin = _position_of(min_, np.argmin)
