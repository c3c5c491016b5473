"""Writing a result into the array that a call names as its `out`."""

from typing import Any

import numpy as np

from funcgrad.core.errors import ShapeError
from funcgrad.core.tracer import ArrayTracer, is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import views
from funcgrad.numpy.arrays.operands import operand, stretched
from funcgrad.ops import arithmetic
from funcgrad.ops.casts import attach, cast


def store(out: Array, result: Array, name: str, where: Any = True, casting: Any = "same_kind") -> Array:
    """Write a ufunc's result into `out`, under NumPy's rules for its shape and dtype."""
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(f"Cannot cast ufunc '{name}' output from {result.dtype} to {out.dtype}")
    if result.shape != out.shape and np.broadcast_shapes(result.shape, out.shape) != out.shape:
        raise ShapeError(f"{name}: a result of shape {result.shape} does not fit an output of shape {out.shape}.")
    result = stretched(cast(result, out.dtype), out.shape)
    if where is not True:
        result = arithmetic.where(stretched(operand(where), out.shape), result, out)
    if type(out) is ArrayTracer:
        views.write(out, result if is_traced(result) else attach(result, out))
    elif is_traced(out) or is_traced(result):
        views.refuse_plain_target()
    else:
        out[...] = result
    return out


def store_exactly(out: Array, result: Array, name: str) -> Array:
    """`store` without broadcasting, for functions other than a ufunc's plain call."""
    if result.shape != out.shape:
        raise ShapeError(f"{name}: a result of shape {result.shape} does not fit an output of shape {out.shape}.")
    return store(out, result, name)
