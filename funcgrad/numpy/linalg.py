"""`np.linalg`: NumPy's rules for dtypes, vectors and axes, on top of the matrix primitives."""

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from funcgrad.core.errors import ShapeError
from funcgrad.core.types import Array
from funcgrad.numpy import dispatch
from funcgrad.numpy.dispatch import implements
from funcgrad.numpy.operands import array, promoted, reshaped
from funcgrad.numpy.reductions import squared_magnitude
from funcgrad.ops import linalg, norms, shapes
from funcgrad.ops.casts import cast

_SlogdetResult: Any = type(np.linalg.slogdet(np.ones((0, 0))))


@functools.cache
def _lapack_dtype(dtype: np.dtype) -> np.dtype:
    return np.linalg.inv(np.ones((0, 0), dtype)).dtype


def _matrices(a: Any) -> Array:
    a = array(a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(f"The last two axes must be square, but the array has shape {a.shape}.")
    return cast(a, _lapack_dtype(a.dtype))


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Array:
    a, b = _matrices(a), array(b)
    a, b = promoted((a, cast(b, _lapack_dtype(b.dtype))))
    if b.shape[-2:][:1] != a.shape[-1:]:
        raise ShapeError(
            f"solve: matrices of shape {a.shape} do not fit a right-hand side of shape {b.shape}. Only a 1-D one is a "
            "vector; for a stack of vectors write np.linalg.solve(a, b[..., None])[..., 0]."
        )
    if b.ndim > 1:
        return linalg.solve(a, b)
    return reshaped(linalg.solve(a, reshaped(b, (*b.shape, 1))), a.shape[:-1])


@implements(np.linalg.inv)
def inv(a: Any) -> Array:
    return linalg.inv(_matrices(a))


@implements(np.linalg.cholesky)
def cholesky(a: Any, *, upper: bool = False) -> Array:
    a = _matrices(a)
    return linalg.cholesky(a.mT).mT.copy() if upper else linalg.cholesky(a)


@implements(np.linalg.det)
def det(a: Any) -> Array:
    return linalg.det(_matrices(a))


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> tuple[Array, Array]:
    return _SlogdetResult(*linalg.slogdet(_matrices(a)))


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    x = array(x)
    x = x if x.dtype.kind in "fc" else cast(x, np.dtype(float))
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise ShapeError(f"norm needs one axis or two, but got {axes} of shape {x.shape}. Choose them with axis=.")
    if ord is None or ord in ((2,) if len(axes) == 1 else ("fro", "f")):
        return norms.root(np.sum(squared_magnitude(x), axes, keepdims=keepdims))
    if len(axes) == 1:
        return _vector_norm(abs(x), ord, axes, keepdims)
    if ord in (2, -2, "nuc"):
        dispatch.refuse(f"the matrix norm of order {ord!r}")
    if ord not in (1, -1, np.inf, -np.inf):
        raise ValueError(f"Invalid norm order {ord!r} for matrices.")
    sums = np.sum(abs(x), axes[0 if abs(ord) == 1 else 1], keepdims=True)
    return _vector_norm(sums, ord * np.inf, axes, keepdims)


def _vector_norm(sizes: Array, ord: Any, axes: tuple[int, ...], keepdims: bool) -> Array:
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order {ord!r} for vectors.")
    if ord == np.inf and not sizes.size:
        return np.zeros_like(sizes, shape=shapes.reduced_shape(sizes.shape, axes, keepdims))[()]
    if abs(ord) == np.inf:
        return (np.max if ord > 0 else np.min)(sizes, axes, keepdims=keepdims)
    if ord in (0, 1):
        return np.sum(sizes if ord else sizes != 0, axes, sizes.dtype, keepdims=keepdims)
    return np.sum(sizes ** float(ord), axes, keepdims=keepdims) ** (1 / float(ord))
