"""Evenly spaced points, and grids made from vectors."""

import operator
from typing import Any

import numpy as np

from funcgrad.core import placement
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.operands import array, operand, stretched
from funcgrad.numpy.arrays.views import as_array
from funcgrad.ops.casts import cast
from funcgrad.ops.families import common_dtype, types_of


def _ends(start: Any, stop: Any) -> list[Array]:
    ends = [operand(start), operand(stop)]
    dtype, shape = np.result_type(common_dtype(*types_of(ends)), 1.0), np.broadcast_shapes(*map(np.shape, ends))
    return [stretched(cast(x, dtype), shape) for x in ends]


def _finished(points: Array, dtype: Any, axis: int) -> Array:
    return np.moveaxis(points if dtype is None else cast(points, np.dtype(dtype)), 0, axis)


@implements(np.linspace)
def linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    if (num := operator.index(num)) < 0:
        raise ValueError(f"Number of samples, {num}, must be non-negative.")
    (start, stop), intervals = _ends(start, stop), num - bool(endpoint)
    step = (stop - start) / max(intervals, 1)
    points = cast(placement.colocated(np.arange(num), step), step.dtype).reshape(num, *(1,) * step.ndim) * step + start
    if endpoint and num > 1:
        points = np.concatenate([points[:-1], stop[None]])
    points = _finished(np.floor(points) if np.dtype(dtype).kind in "iu" else points, dtype, axis)
    return (points, step if intervals > 0 else np.nan) if retstep else points


@implements(np.logspace)
def logspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None, axis: int = 0
) -> Array:
    if np.ndim(base := operand(base)):
        start, stop = array(start), array(stop)  # as in NumPy, Python scalars are then no longer weak
    start, stop = _ends(start, stop)
    start = stretched(start, np.broadcast_shapes(start.shape, np.shape(base)))
    return _finished(np.power(base, linspace(start, stop, num, endpoint)), dtype, axis)


@implements(np.geomspace)
def geomspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0) -> Array:
    start, stop = _ends(start, stop)
    working = np.result_type(start.dtype, np.dtype(dtype))
    start, stop = cast(start, working), cast(stop, working)
    direction = np.sign(start)
    points = direction * logspace(np.log10(start / direction), np.log10(stop / direction), num, endpoint)
    last = [stop[None]] if endpoint and num > 1 else []  # the ends are exact
    return _finished(np.concatenate([start[None][:num], points[1 : num - len(last)], *last]), dtype, axis)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Array, ...]:
    arrays = [*map(array, args)]
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return tuple(as_array(x) if x.shape == shape else np.broadcast_to(x, shape) for x in arrays)


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    vectors = [*map(array, xi)]
    outlines = np.meshgrid(*(np.empty(x.size, bool) for x in vectors), sparse=True, indexing=indexing)  # type: ignore[call-overload]
    grids = tuple(np.reshape(x, outline.shape) for x, outline in zip(vectors, outlines, strict=True))
    grids = grids if sparse else broadcast_arrays(*grids)
    return tuple(x.copy() for x in grids) if copy else grids


@implements(np.ix_)
def ix_(*args: Any) -> tuple[Array, ...]:
    vectors = [np.flatnonzero(x) if x.dtype.kind == "b" else x for x in map(array, args)]
    np.ix_(*(np.empty(x.shape, int) for x in vectors))  # NumPy checks the shapes
    return meshgrid(*vectors, copy=False, sparse=True, indexing="ij")
