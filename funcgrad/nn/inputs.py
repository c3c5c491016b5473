"""Checks on the data that layers and functions are given."""

from typing import Any

import numpy as np

from funcgrad.core.errors import ArgumentError, ShapeError, user_source
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, shape_of
from funcgrad.numpy.arrays.operands import array
from funcgrad.ops.casts import cast
from funcgrad.ops.checks import require


class RangeError(ShapeError, IndexError):
    """An id, a label or a length is out of range."""


def one_array(x: Any, name: str) -> Array:
    if type(x) is tuple and any(map(shape_of, x)):
        raise ArgumentError(f"{name} takes one array, but got a tuple. A cell returns (ys, state): pass ys alone.")
    return array(x)


def floats(x: Any, name: str) -> Array:
    """`x` as real floats. Integers and booleans become float64."""
    x = one_array(x, name)
    if x.dtype.kind == "c":
        raise ArgumentError(f"{name} needs real numbers, but got dtype {x.dtype}. Pass np.real(x) or np.abs(x).")
    return x if x.dtype.kind == "f" else cast(x, np.dtype(float))


def integers_between(x: Any, low: int, high: int, what: str, repair: str) -> Array:
    """`x` as integers from `low` to `high` inclusive. Traced ones are checked when the program runs."""
    x = array(x)
    if x.dtype.kind not in "iu":
        if x.size:  # NumPy makes floats of an empty list
            raise ArgumentError(f"{what} must be integers, but have dtype {x.dtype}. Use astype(int).")
        x = cast(x, np.dtype(int))
    inside, rule = (x >= low) & (x <= high), f"{what} must lie between {low} and {high}"
    if is_traced(x):
        return require(x, inside, error=RangeError, message=f"{rule}. {repair}", source=user_source())
    if not inside.all():
        raise RangeError(f"{rule}, but one is {x[~inside][0]}. {repair}")
    return x
