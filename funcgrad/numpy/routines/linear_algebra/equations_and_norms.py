"""`np.linalg`: NumPy's rules for dtypes, vectors and axes, on top of the matrix primitives."""

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from funcgrad.core.errors import ArgumentError, ShapeError
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.operands import array
from funcgrad.numpy.routines.linear_algebra import eigenvalues
from funcgrad.numpy.routines.linear_algebra.lapack import require_square, solved, square
from funcgrad.numpy.routines.mathematical.miscellaneous import inexact
from funcgrad.numpy.routines.mathematical.reductions import squared_magnitude
from funcgrad.ops import linalg, norms

_SlogdetResult: Any = type(np.linalg.slogdet(np.ones((0, 0))))
_OF_SINGULAR_VALUES = {2: np.inf, -2: -np.inf, "nuc": 1}


def _failing(on_failure: str) -> dict[str, str]:
    if on_failure not in ("raise", "nan"):
        raise ArgumentError(f'on_failure is {on_failure!r}. Pass "raise" or "nan".')
    return {"on_failure": on_failure} if on_failure == "nan" else {}


@implements(np.linalg.solve)
def solve(a: Any, b: Any, *, on_failure: str = "raise") -> Array:
    return solved(linalg.solve, a, b, **_failing(on_failure))


@implements(np.linalg.inv)
def inv(a: Any, *, on_failure: str = "raise") -> Array:
    return linalg.inv(square(a), **_failing(on_failure))


@implements(np.linalg.cholesky)
def cholesky(a: Any, *, upper: bool = False, on_failure: str = "raise") -> Array:
    a, params = square(a), _failing(on_failure)
    return linalg.cholesky(a.mT, **params).mT.copy() if upper else linalg.cholesky(a, **params)


@implements(np.linalg.det)
def det(a: Any) -> Array:
    return linalg.det(square(a))


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> tuple[Array, Array]:
    return _SlogdetResult(*linalg.slogdet(square(a)))


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    if is_traced(ord):
        dispatch.refuse("the order of a norm", "Write np.sum(abs(x) ** p) ** (1 / p), or pass a plain order.")
    x = inexact(x)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise ShapeError(f"norm needs one axis or two, but got {axes} of shape {x.shape}. Choose them with axis=.")
    if ord is None or ord in ((2,) if len(axes) == 1 else ("fro", "f")):
        return norms.root(np.sum(squared_magnitude(x), axes, keepdims=keepdims))
    if len(axes) == 1:
        return _vector_norm(abs(x), ord, axes, keepdims)
    if ord in _OF_SINGULAR_VALUES:
        out = _vector_norm(eigenvalues.svdvals(np.moveaxis(x, axes, (-2, -1))), _OF_SINGULAR_VALUES[ord], (-1,), False)
        return np.expand_dims(out, axes) if keepdims else out
    if ord not in (1, -1, np.inf, -np.inf):
        raise ValueError(f"Invalid norm order {ord!r} for matrices.")
    sums = np.sum(abs(x), axes[0 if abs(ord) == 1 else 1], keepdims=True)
    return _vector_norm(sums, ord * np.inf, axes, keepdims)


def _vector_norm(sizes: Array, ord: Any, axes: tuple[int, ...], keepdims: bool) -> Array:
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order {ord!r} for vectors.")
    if ord == np.inf and not sizes.size:
        return np.sum(sizes, axes, keepdims=keepdims)
    if abs(ord) == np.inf:
        return (np.max if ord > 0 else np.min)(sizes, axes, keepdims=keepdims)
    if ord in (0, 1):
        return np.sum(sizes if ord else sizes != 0, axes, sizes.dtype, keepdims=keepdims)
    powers = np.sum(sizes ** float(ord), axes, keepdims=keepdims)
    origin = (powers == 0) & (ord > 1)  # where the slope is 0, as that of `root` is
    return np.where(origin, norms.root(powers), np.where(origin, 1, powers) ** (1 / float(ord)))[()]


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    x = array(x)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    rest = [size for i, size in enumerate(x.shape) if i not in axes]
    vectors = np.reshape(np.moveaxis(x, axes, range(len(axes))), (math.prod(x.shape[i] for i in axes), *rest))
    out = norm(vectors, ord, 0)
    return np.expand_dims(out, axes) if keepdims else out


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Array:
    a, n = require_square(array(a)), operator.index(n)
    if n <= 0:
        return matrix_power(inv(a), -n) if n else np.zeros_like(a) + np.eye(a.shape[-1], dtype=bool)
    if n == 1:
        return a
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Array:
    arrays = [*map(array, arrays)]
    if len(arrays) < 2:
        raise ValueError("Expecting at least two arrays.")
    if len(arrays) == 2:
        return np.dot(*arrays)
    if any(x.ndim != 2 for x in arrays[1:-1]) or not {arrays[0].ndim, arrays[-1].ndim} <= {1, 2}:
        raise np.linalg.LinAlgError("multi_dot takes matrices, with a vector at either end if need be.")
    sizes = [math.prod(arrays[0].shape[:-1]), *(len(x) for x in arrays[1:]), math.prod(arrays[-1].shape[1:])]

    @functools.cache
    def cheapest(i: int, j: int) -> tuple[int, int]:
        """The cost of the product of `arrays[i:j]`, and where to split it."""
        splits = range(i + 1, j)
        costs = ((cheapest(i, k)[0] + cheapest(k, j)[0] + sizes[i] * sizes[k] * sizes[j], k) for k in splits)
        return min(costs, default=(0, i))

    def product(i: int, j: int) -> Array:
        return arrays[i] if j == i + 1 else product(i, k := cheapest(i, j)[1]) @ product(k, j)

    return product(0, len(arrays))


@implements(np.linalg.tensorinv)
def tensorinv(a: Any, ind: int = 2) -> Array:
    if ind <= 0:
        raise ValueError("Invalid ind argument.")
    return np.reshape(inv(np.reshape(a, (math.prod(a.shape[ind:]), -1))), a.shape[ind:] + a.shape[:ind])


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Array:
    a, b = array(a), array(b)
    if axes is not None:
        a = np.moveaxis(a, axes, range(-len(axes), 0))
    unknowns = a.shape[b.ndim :]
    return np.reshape(solve(np.reshape(a, (-1, math.prod(unknowns))), np.ravel(b)), unknowns)


@implements(np.linalg.cross)
def cross(x1: Any, x2: Any, *, axis: int = -1) -> Array:
    x1, x2 = array(x1), array(x2)
    if x1.shape[axis] != 3 or x2.shape[axis] != 3:
        raise ShapeError(f"cross needs vectors of length 3, but got shapes {x1.shape} and {x2.shape}.")
    return np.cross(x1, x2, axis=axis)


@implements(np.linalg.outer)
def outer(x1: Any, x2: Any) -> Array:
    x1, x2 = array(x1), array(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ShapeError(f"np.linalg.outer needs two vectors, but got shapes {x1.shape} and {x2.shape}.")
    return np.outer(x1, x2)


@implements(np.linalg.trace)
def trace(x: Any, *, offset: int = 0, dtype: Any = None) -> Array:
    return np.sum(np.diagonal(x, offset, -2, -1), -1, dtype)


implements(np.linalg.diagonal)(lambda x, *, offset=0: np.diagonal(x, offset, -2, -1))
implements(np.linalg.matmul)(lambda x1, x2: np.matmul(x1, x2))
implements(np.linalg.matrix_transpose)(lambda x: np.matrix_transpose(x))
implements(np.linalg.tensordot)(lambda x1, x2, *, axes=2: np.tensordot(x1, x2, axes))
implements(np.linalg.vecdot)(lambda x1, x2, *, axis=-1: np.vecdot(*(np.moveaxis(array(x), axis, -1) for x in (x1, x2))))
