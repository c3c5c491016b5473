"""The real routines of BLAS and LAPACK that libraries call directly.

Callers rely on the `overwrite_*` arguments of these to write in place, so none is accepted.
"""

import functools
import inspect
from typing import Any

import numpy as np
import scipy.linalg
from scipy.linalg import blas, lapack

from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array
from funcgrad.ops import linalg
from funcgrad.ops.casts import cast
from funcgrad.scipy.linalg.factorisations import cho_solve, solve_triangular
from funcgrad.scipy.replacements import Function, replacements, replaces

_ARRAYS = {"a", "b", "c", "x", "y"}


def _routine(module: Any) -> Function:
    """Makes a function the stand-in for both precisions of the routine of its name."""

    def in_precision(f: Function, dtype: np.dtype) -> Function:
        signature = inspect.signature(f)

        @functools.wraps(f)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments.items()
            return f(**{k: cast(array(x), dtype) if k in _ARRAYS and x is not None else x for k, x in given})

        return call

    def register(f: Function) -> Function:
        for prefix, dtype in (("s", np.float32), ("d", np.float64)):
            replaces(getattr(module, prefix + f.__name__))(in_precision(f, np.dtype(dtype)))
        return f

    return register


def _finder(original: Function) -> None:
    """The routines that it finds for traced arrays are the stand-ins, where there are any."""

    def traceable(routine: Any) -> Any:
        found = replacements.get(id(routine), routine)
        vars(found).update(vars(routine))  # such as `typecode`
        return found

    @replaces(original)
    def find(names: Any, arrays: Any = (), dtype: Any = None, ilp64: Any = False) -> Any:
        found = original(names, [np.empty(0, x.dtype) for x in arrays], dtype, ilp64)
        return traceable(found) if isinstance(names, str) else [*map(traceable, found)]


_finder(scipy.linalg.get_blas_funcs)
_finder(scipy.linalg.get_lapack_funcs)


def _in_triangle(lower: Any, new: Array, old: Any) -> Array:
    below = np.tri(len(new), dtype=bool)
    return np.where(below if lower else below.T, new, old)


@_routine(lapack)
def potrf(a: Array, lower: int = 0, clean: int = 1) -> tuple[Array, Array]:
    """Callers test `info` to add jitter, so a failure is no error. It gives NaN, and 1."""
    low = linalg.cholesky(a if lower else a.T, on_failure="nan")
    return _in_triangle(lower, low if lower else low.T, 0 if clean else a), np.any(np.isnan(low)).astype(int)


@_routine(lapack)
def potrs(c: Array, b: Array, lower: int = 0) -> tuple[Array, int]:
    return cho_solve((c, lower), b, check_finite=False), 0


@_routine(lapack)
def potri(c: Array, lower: int = 0) -> tuple[Array, int]:
    return _in_triangle(lower, potrs(c, np.eye(len(c), dtype=c.dtype), lower)[0], c), 0


@_routine(lapack)
def trtrs(a: Array, b: Array, lower: int = 0, trans: int = 0, unitdiag: int = 0) -> tuple[Array, int]:
    return solve_triangular(a, b, trans, lower, unitdiag, check_finite=False), 0


@_routine(lapack)
def trtri(c: Array, lower: int = 0) -> tuple[Array, int]:
    return _in_triangle(lower, trtrs(c, np.eye(len(c), dtype=c.dtype), lower)[0], c), 0


def _combined(alpha: Any, product: Array, beta: Any, c: Array) -> Array:
    return cast(alpha * product if c is None else alpha * product + beta * c, product.dtype)


@_routine(blas)
def gemm(alpha: Any, a: Array, b: Array, beta: Any = 0.0, c: Array = None, trans_a: int = 0, trans_b: int = 0) -> Array:
    a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
    return _combined(alpha, (a.T if trans_a else a) @ (b.T if trans_b else b), beta, c)


@_routine(blas)
def gemv(alpha: Any, a: Array, x: Array, beta: Any = 0.0, y: Array = None, *, trans: int = 0) -> Array:
    return _combined(alpha, (a.T if trans else a) @ x, beta, y)


@_routine(blas)
def syrk(alpha: Any, a: Array, beta: Any = 0.0, c: Array = None, trans: int = 0, lower: int = 0) -> Array:
    return _in_triangle(lower, gemm(alpha, a, a, beta, c, trans, not trans), 0 if c is None else c)


@_routine(blas)
def dot(x: Array, y: Array) -> Array:
    return np.ravel(x, "F") @ np.ravel(y, "F")


@_routine(blas)
def nrm2(x: Array) -> Array:
    return np.linalg.norm(x)
