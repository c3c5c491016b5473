"""Matrix, inner and outer products, all through the one `matmul` primitive."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from funcgrad.core.errors import ShapeError
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.operands import array, promoted, reshaped
from funcgrad.numpy.arrays.views import as_array
from funcgrad.ops import shapes
from funcgrad.ops.indexing import getitem
from funcgrad.ops.matmul import matmul as stacked_matmul


@implements(np.matmul)
def matmul(a: Any, b: Any) -> Array:
    a, b = array(a), array(b)
    if a.dtype != b.dtype:
        a, b = promoted((a, b))
    left, right = a.shape, b.shape
    if not left or not right or left[-1] != right[-2:][0]:
        raise ShapeError(
            f"matmul: shapes {left} and {right} do not fit. The last axis of the first must match the rows of the "
            "second; transpose one, or use * for a scalar."
        )
    if len(left) > 1 and len(right) > 1:
        return stacked_matmul(a, b)
    out = stacked_matmul(
        a if len(left) > 1 else reshaped(a, (1, *left)), b if len(right) > 1 else reshaped(b, (*right, 1))
    )
    if len(left) == len(right):
        return getitem(out, index=(0, 0))
    return reshaped(out, out.shape[:-1] if len(right) == 1 else out.shape[:-2] + out.shape[-1:])


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    a, b = promoted((a, b))
    left, right = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    summed = [a.shape[i] for i in left]
    if summed != [b.shape[i] for i in right]:
        raise ShapeError(f"axes {left} of shape {a.shape} and axes {right} of shape {b.shape} must have equal lengths.")
    rows, columns = [i for i in range(a.ndim) if i not in left], [i for i in range(b.ndim) if i not in right]
    row_shape, column_shape = tuple(a.shape[i] for i in rows), tuple(b.shape[i] for i in columns)
    a = reshaped(shapes.transpose(a, axes=(*rows, *left)), (math.prod(row_shape), math.prod(summed)))
    b = reshaped(shapes.transpose(b, axes=(*right, *columns)), (math.prod(summed), math.prod(column_shape)))
    return as_array(reshaped(stacked_matmul(a, b), row_shape + column_shape))


@implements(np.dot)
def dot(a: Any, b: Any) -> Array:
    a, b = array(a), array(b)
    if not a.shape or not b.shape:
        return a * b
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@implements(np.inner)
def inner(a: Any, b: Any) -> Array:
    a, b = array(a), array(b)
    return tensordot(a, b, (-1, -1))[()] if a.shape and b.shape else a * b


@implements(np.outer)
def outer(a: Any, b: Any) -> Array:
    a, b = array(a), array(b)
    return reshaped(a, (a.size, 1)) * reshaped(b, (1, b.size))


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Array:
    return matmul(np.ravel(array(a)).conj(), np.ravel(array(b)))


@implements(np.vecdot)
def vecdot(a: Any, b: Any, *, axis: int = -1, keepdims: bool = False) -> Array:
    a, b = (np.moveaxis(array(x), axis, -1) for x in (a, b))
    out = matmul(a.conj()[..., None, :], b[..., None])[..., 0, 0]
    return np.expand_dims(out, axis) if keepdims else out[()]


if hasattr(np, "matvec"):  # since NumPy 2.2
    implements(np.matvec)(lambda a, b: matmul(array(a)[..., :, :], array(b)[..., None])[..., 0])
    implements(np.vecmat)(lambda a, b: matmul(array(a).conj()[..., None, :], array(b)[..., :, :])[..., 0, :])


@implements(np.kron)
def kron(a: Any, b: Any) -> Array:
    a, b = array(a), array(b)
    rank = max(a.ndim, b.ndim)
    left, right = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    blocks = reshaped(a, tuple(k for n in left for k in (n, 1))) * reshaped(b, tuple(k for n in right for k in (1, n)))
    return reshaped(blocks, tuple(m * n for m, n in zip(left, right, strict=True)))


@implements(np.cross)
def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Array:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = promoted((a, b))
    u, v = list(np.moveaxis(a, axisa, 0)), list(np.moveaxis(b, axisb, 0))
    if not {len(u), len(v)} <= {2, 3}:
        raise ShapeError(f"cross: vectors must have 2 or 3 entries, but these have {len(u)} and {len(v)}.")
    if len(u) == len(v) == 2:
        return as_array(u[0] * v[1] - u[1] * v[0])
    u, v = [*u, 0], [*v, 0]
    return np.stack([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc)
