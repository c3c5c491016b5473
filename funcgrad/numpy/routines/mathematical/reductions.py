"""Sums, means, extremes and their kin."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import bind, innermost, is_traced
from funcgrad.core.types import Array, Shape
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.operands import array, operand, reshaped, stretched
from funcgrad.ops import extremes, norms, running_products, shapes
from funcgrad.ops.casts import cast


def _axes(a: Array, axis: Any) -> Shape:
    rank = len(a.shape)
    if axis is None:
        return tuple(range(rank))
    if type(axis) is int or is_traced(axis):
        axis = operator.index(axis)
        return () if rank == 0 and axis in (0, -1) else (normalize_axis_index(axis, rank),)
    return tuple(sorted(normalize_axis_tuple(axis, rank)))


def _count(a: Array, axis: Any) -> int:
    return math.prod(a.shape[i] for i in _axes(a, axis))


def summable(a: Array, dtype: Any) -> Array:
    """`a` in the dtype that NumPy sums it in."""
    return cast(a, np.add.reduce(np.zeros(1, a.dtype), dtype=dtype).dtype)


def squared_magnitude(a: Array) -> Array:
    return np.real(a * np.conjugate(a)) if a.dtype.kind == "c" else np.square(a)


def as_rows(a: Array, axis: Any, keepdims: bool = False) -> tuple[Array, Shape]:
    """`a` with the axes to reduce joined into its last, and the shape of the reduction's result."""
    axes = _axes(a, axis)
    moved = np.moveaxis(a, axes, range(-len(axes), 0))
    rows = reshaped(moved, (*shapes.reduced_shape(a.shape, axes, False), _count(a, axis)))
    return rows, shapes.reduced_shape(a.shape, axes, keepdims)


def _only(a: Array, where: Any, otherwise: Any) -> Array:
    if where is True:
        return a
    return np.where(stretched(array(where).astype(bool, casting="safe"), a.shape), a, cast(otherwise, a.dtype))


def _used(a: Array, axis: Any, keepdims: bool, where: Any) -> Array:
    """How many entries each result takes in."""
    return _count(a, axis) if where is True else sum_(stretched(array(where), a.shape), axis, keepdims=keepdims)


@implements(np.sum)
def sum_(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Array:
    a = array(a)
    if dtype is not None or a.dtype.kind in "biu":
        a = summable(a, dtype)
    if where is not True:
        a = _only(a, where, 0)
    out = bind(shapes.total, (a,), {"axes": _axes(a, axis), "keepdims": bool(keepdims)})
    return out if initial is None else out + cast(initial, a.dtype)


@implements(np.prod)
def prod(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Array:
    rows, shape = as_rows(_only(summable(array(a), dtype), where, 1), axis, keepdims)
    out = reshaped(running_products.prod(rows), shape)
    return out if initial is None else out * cast(initial, out.dtype)


@implements(np.mean)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Array:
    a = array(a)
    dtype = np.dtype(dtype or (a.dtype if a.dtype.kind in "fc" else float))
    working = np.float32 if dtype == np.float16 else dtype
    total = sum_(a, axis, None if working == a.dtype else working, keepdims=keepdims, where=where)
    return cast(total / _used(a, axis, keepdims, where), dtype)


@implements(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Array:
    a = array(a)
    if correction is not None and ddof:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    centre = np.mean(a, axis, dtype, keepdims=True, where=where) if mean is None else operand(mean)
    total = sum_(squared_magnitude(a - centre), axis, dtype, keepdims=keepdims, where=where)
    freedom = _used(a, axis, keepdims, where) - float(ddof if correction is None else correction)
    return cast(total / (max(freedom, 0) if where is True else np.maximum(freedom, 0)), total.dtype)


def root_of(variance: Callable[..., Array]) -> Callable[..., Array]:
    return functools.wraps(variance)(lambda *args, **kwargs: norms.root(variance(*args, **kwargs)))


std = implements(np.std)(root_of(var))


def _extreme(primitive: Primitive) -> Callable[..., Array]:
    def reduce(a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True) -> Array:
        a = array(a)
        if initial is None:
            if where is not True:
                raise ValueError(f"{primitive.name} has no identity, so to use a where mask one has to give 'initial'")
            return primitive(a, axes=_axes(a, axis), keepdims=bool(keepdims))
        rows, shape = as_rows(_only(a, where, initial), axis, keepdims)
        rows = np.concatenate([rows, stretched(cast(initial, a.dtype), (*rows.shape[:-1], 1))], -1)
        return reshaped(reduce(rows, -1), shape)

    return reduce


max_ = implements(np.max, np.amax)(_extreme(extremes.largest))
min_ = implements(np.min, np.amin)(_extreme(extremes.smallest))


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return max_(a, axis, keepdims=keepdims) - min_(a, axis, keepdims=keepdims)


@implements(np.any)
def any_(a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Array:
    return sum_(a, axis, bool, keepdims=keepdims, where=where)


@implements(np.all)
def all_(a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Array:
    return np.logical_not(any_(np.logical_not(a), axis, keepdims=keepdims, where=where))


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
