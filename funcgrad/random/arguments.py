"""Checks on the shapes, dtypes and parameters that draws are given."""

from typing import Any

import numpy as np

from funcgrad.core.errors import ArgumentError, ShapeError, TracingError, user_source
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, Shape
from funcgrad.numpy.arrays.operands import array, as_shape
from funcgrad.ops.casts import cast
from funcgrad.ops.checks import require

_KINDS = {"f": ("a float", np.float64), "iu": ("an integer", np.int64), "u": ("an unsigned integer", np.uint64)}


class ParameterError(ArgumentError, ValueError):
    """A distribution's parameter is out of range, and its draws have no NaN to say so."""


def dtype_of(dtype: Any, kinds: str = "f") -> np.dtype:
    """The dtype that was asked for, or else the 64-bit one of its kind."""
    words, default = _KINDS[kinds]
    dtype = np.dtype(default if dtype is None else dtype)
    if dtype.kind not in kinds or dtype.itemsize > 8:
        raise ArgumentError(f"the dtype of this draw must be {words} of up to 64 bits, but is {dtype}.")
    return dtype


def draw_shape(shape: Any, *parameters: Shape) -> Shape:
    """The shape that was asked for, to which the parameters' must broadcast. None stands for theirs."""
    try:
        sizes = () if shape is None else as_shape(shape)
    except TracingError:
        raise
    except TypeError as error:
        raise ArgumentError(f"the shape of a draw must be a tuple of integers, but is {shape!r}.") from error
    if min(sizes, default=0) < 0:
        raise ShapeError(f"the shape of a draw cannot be negative, but is {sizes}.")
    try:
        common = np.broadcast_shapes(sizes, *parameters) if any(parameters) else sizes
    except ValueError:
        common = None
    if common is None or (shape is not None and common != sizes):
        target = "together" if shape is None else f"to the shape {sizes} of the draw"
        raise ShapeError(f"parameters with shapes {', '.join(map(str, parameters))} do not broadcast {target}.")
    return common


def reals(x: Any, name: str, dtype: np.dtype | None = None) -> Array:
    """A parameter as floats of this dtype. Without one, floats keep theirs and integers become float64."""
    x = array(x)
    if x.dtype.kind == "c":
        raise ArgumentError(f"{name} must be real, but has dtype {x.dtype}.")
    return cast(x, dtype or (x.dtype if x.dtype.kind == "f" else np.dtype(float)))


def integers(x: Any, name: str) -> Array:
    if type(x) is int and not -(2**63) <= x < 2**64:
        raise ParameterError(f"{name} must fit in 64 bits, but is {x}.")
    x = np.asarray(x)[()] if type(x) is int else array(x)
    if x.dtype.kind not in "iu":
        raise ArgumentError(f"{name} must be an integer, but has dtype {x.dtype}. Use int() or astype(int).")
    return x


def checked(x: Array, ok: Array, message: str) -> Array:
    """`x`, if all of `ok` holds. A traced `ok` is checked when the program runs."""
    if is_traced(ok):
        return require(x, ok, error=ParameterError, message=message, source=user_source())
    if not np.all(ok):
        raise ParameterError(message)
    return x
