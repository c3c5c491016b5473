"""NumPy's rules for the dtypes and shapes of what it hands to LAPACK."""

import functools
from typing import Any

import numpy as np

from funcgrad.core.errors import ShapeError
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array, promoted, reshaped
from funcgrad.ops.casts import cast


@functools.cache
def lapack_dtype(dtype: np.dtype) -> np.dtype:
    return np.linalg.inv(np.ones((0, 0), dtype)).dtype


def matrices(a: Any) -> Array:
    a = array(a)
    if a.ndim < 2:
        raise np.linalg.LinAlgError(f"The array needs two axes or more, but it has shape {a.shape}.")
    return cast(a, lapack_dtype(a.dtype))


def require_square(a: Array) -> Array:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(f"The last two axes must be square, but the array has shape {a.shape}.")
    return a


def square(a: Any) -> Array:
    return matrices(require_square(array(a)))


def solved(solver: Primitive, a: Any, b: Any, **params: Any) -> Array:
    a, b = square(a), array(b)
    a, b = promoted((a, cast(b, lapack_dtype(b.dtype))))
    if b.shape[-2:][:1] != a.shape[-1:]:
        raise ShapeError(
            f"solve: matrices of shape {a.shape} do not fit a right-hand side of shape {b.shape}. Only a 1-D one is a "
            "vector; for a stack of vectors write np.linalg.solve(a, b[..., None])[..., 0]."
        )
    if b.ndim > 1:
        return solver(a, b, **params)
    return reshaped(solver(a, reshaped(b, (*b.shape, 1)), **params), a.shape[:-1])
