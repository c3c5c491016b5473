"""What piecewise functions of one variable share: finding a point's piece, periods, integrals and roots."""

from typing import Any

import numpy as np

from funcgrad.control.root import root
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array
from funcgrad.numpy.arrays.views import as_array
from funcgrad.numpy.routines.sorting import searchsorted
from funcgrad.ops import masks
from funcgrad.ops.casts import stop_gradient
from funcgrad.scipy.replacements import Function
from funcgrad.scipy.samples import leading


def placeholder(x: Any, increasing: bool = False) -> Any:
    """A plain array in place of a traced one, on which SciPy's own code can check shapes and options."""
    if x is None or not is_traced(x := array(x)):
        return x
    return np.arange(x.size, dtype=float).reshape(x.shape) if increasing else masks.zeros(x)


def piece_of(breaks: Array, x: Array, side: str = "right") -> Array:
    """The interval of the ascending `breaks` that holds each point, or else the nearest."""
    return np.clip(searchsorted(breaks, x, side) - 1, 0, max(len(breaks) - 2, 0))


def in_period(x: Array, start: Array, stop: Array) -> Array:
    return start + (x - start) % (stop - start)


def replaced_outside(values: Array, x: Array, low: Array, high: Array, fill: Any = np.nan) -> Array:
    return np.where(leading((x < low) | (x > high), values.ndim), fill, values)


def at_axis(values: Array, x: Array, axis: int) -> Array:
    """Values with the points' axes first, as the array in which those take the place of `axis`."""
    return as_array(np.moveaxis(values, range(x.ndim), range(axis, axis + x.ndim)) if axis else values)


def integral(antiderivative: Function, a: Any, b: Any, period: tuple[Array, Array] | None) -> Array:
    """From `a` to `b`, of a function that repeats if it has the ends of a `period`."""
    if period is None:
        low, high = antiderivative(array([a, b]))
        return as_array(high - low)
    start, stop = period
    turns, rest = np.divmod(array([a, b]) - start, stop - start)
    low, high, first, last = antiderivative(np.concatenate([start + rest, array([start, stop])]))
    return as_array(high - low + stop_gradient(turns[1] - turns[0]) * (last - first))


def implicit(f: Function, roots: np.ndarray) -> Array:
    """Known roots of `f`, with the derivatives that its equation gives them."""
    return root(f, roots, lambda f, init: init) if roots.size else roots
