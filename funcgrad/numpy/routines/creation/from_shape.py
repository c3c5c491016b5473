"""New arrays that are modelled on a traced one, so that traced values can be written into them."""

from typing import Any

import numpy as np

from funcgrad.core.tracer import ArrayTracer, snapshot
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.operands import as_shape, operand, stretched
from funcgrad.numpy.arrays.views import as_array, axis_order, laid_out, memory_layout
from funcgrad.ops.casts import attach, cast


@implements(np.full_like)
def full_like(a: Array, fill_value: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None) -> Array:
    fill = cast(operand(fill_value), np.dtype(dtype or a.dtype))
    out = as_array(attach(stretched(fill, a.shape if shape is None else as_shape(shape)), a))
    if order == "K" and out.ndim == a.ndim > 1:
        return laid_out(out, axis_order(a))
    return np.copy(out, "F") if order == "F" or (order == "A" and np.isfortran(memory_layout(a))) else out


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Array, dtype: Any = None, order: Any = "K", *, shape: Any = None) -> Array:
    return full_like(a, 0, dtype, order, shape=shape)


@implements(np.ones_like)
def ones_like(a: Array, dtype: Any = None, order: Any = "K", *, shape: Any = None) -> Array:
    return full_like(a, 1, dtype, order, shape=shape)


@implements(np.astype)
def astype(x: Array, dtype: Any, order: Any = "K", casting: Any = "unsafe", *, copy: bool = True) -> Array:
    if not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(f"Cannot cast array data from {x.dtype} to {np.dtype(dtype)} according to the rule {casting!r}")
    if order != "K":
        x = np.copy(x, order)
    dtype = np.dtype(dtype)
    if dtype.kind not in "biufc":
        dispatch.refuse(f"a cast to {dtype}")
    out = cast(x, dtype)
    out = snapshot(out) if copy else out
    return as_array(out) if type(x) is ArrayTracer else out
