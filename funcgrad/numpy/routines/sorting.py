"""Sorting, partitioning and searching. A sorted array is a gather, so ties keep their original order."""

from typing import Any

import numpy as np

from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import innermost, is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.indexing import take, take_along_axis
from funcgrad.numpy.arrays.operands import array, as_shape, reshaped
from funcgrad.numpy.arrays.views import laid_out
from funcgrad.ops import ordering
from funcgrad.ops.casts import cast


def _along(primitive: Primitive, a: Any, axis: int | None, **params: Any) -> Array:
    a, axis = (np.ravel(a), 0) if axis is None else (array(a), axis)
    return np.swapaxes(primitive(np.swapaxes(a, axis, -1), **params), axis, -1)


def _check_options(kind: Any, stable: Any, descending: Any) -> None:
    """NumPy checks them. It has `descending` from 2.5 on."""
    options: dict[str, Any] = {} if descending is None else {"descending": descending}
    np.sort((), kind=kind, stable=stable, **options)


@implements(np.argsort)
def argsort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None, descending: Any = None) -> Array:
    _check_options(kind, stable, descending)
    if descending:  # NumPy takes no `kind` beside it
        return _along(ordering.argsort, np.atleast_1d(a), axis, stable=bool(stable), descending=True)
    return _along(ordering.argsort, np.atleast_1d(a), axis, kind="stable" if stable else kind)


@implements(np.sort)
def sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None, descending: Any = None) -> Array:
    _check_options(kind, stable, descending)  # every kind gives the same values
    options = {"stable": True, "descending": True} if descending else {"kind": "stable"}
    return laid_out(take_along_axis(a, _along(ordering.argsort, a, axis, **options), axis))


@implements(np.sort_complex)
def sort_complex(a: Array) -> Array:
    return cast(sort(a), np.sort_complex(np.zeros(1, a.dtype)).dtype)


@implements(np.argpartition)
def argpartition(a: Any, kth: Any, axis: int | None = -1) -> Array:
    return _along(ordering.argpartition, a, axis, kth=as_shape(kth))


@implements(np.partition)
def partition(a: Any, kth: Any, axis: int | None = -1) -> Array:
    return laid_out(take_along_axis(a, _along(ordering.partition_sources, a, axis, kth=as_shape(kth)), axis))


@implements(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Array:
    first, *rest = map(array, keys)
    order = argsort(first, axis, stable=True)
    for key in rest:
        order = take_along_axis(order, argsort(take_along_axis(key, order, axis), axis, stable=True), axis)
    return order


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Array:
    a, v = array(a), array(v)
    if a.ndim != 1:
        raise ValueError(f"searchsorted needs a vector to search, but got shape {a.shape}")
    found = ordering.searchsorted(a if sorter is None else take(a, sorter), reshaped(v, (v.size,)), side=side)
    return reshaped(found, v.shape)[()]


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Array:
    bins, side = array(bins), "left" if right else "right"
    if not is_traced(plain := innermost(bins)):
        np.digitize((), plain)  # NumPy checks that they are monotonic
    rising = searchsorted(bins, x, side)
    return np.where(np.all(bins[:1] <= bins[-1:]), rising, len(bins) - searchsorted(bins[::-1], x, side))[()]
