"""The matrix primitives that only SciPy computes. Only `funcgrad.scipy` imports this."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg

from funcgrad.core.lowering import Emitter, Lazy
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import factorising
from funcgrad.ops.linalg import triangular_solver
from funcgrad.ops.masks import Derivative, dense


def _substitute(a: np.ndarray, b: np.ndarray, *, lower: bool) -> np.ndarray:
    if a.ndim > 2:  # SciPy would loop over the stack in Python
        return np.linalg.solve(a, b)
    return scipy.linalg.solve_triangular(a, b, lower=lower, check_finite=False)


solve_triangular = triangular_solver("solve_triangular", _substitute)


def _row_order(pivots: np.ndarray) -> np.ndarray:
    order = np.zeros_like(pivots) + np.arange(pivots.shape[-1], dtype=pivots.dtype)
    for which in np.ndindex(pivots.shape[:-1]):
        rows = order[which]
        for i, j in enumerate(pivots[which]):
            rows[i], rows[j] = rows[j], rows[i]
    return order


@factorising.of_real
def _lower_row_order(e: Emitter, pivots: Lazy) -> Lazy:
    size = pivots.shape[-1]
    e.check_index(e.cast(pivots, np.dtype(np.int64)), size)
    rows, in_range = e.expand(lambda pivots: (np.arange(size)[:, None], pivots % size), pivots)
    return e.cast(e.index(e.swapped(rows, in_range), (..., 0)), pivots.dtype)


# The order that LAPACK's successive swaps leave the rows in.
row_order: Primitive = Primitive(
    "row_order", _row_order, shape=lambda x: x, vjps=(), batch=lambda batched, x: row_order(x), lower=_lower_row_order
)


def permutation(pivots: Array) -> Array:
    """The matrix P in P @ a = L @ U."""
    return row_order(pivots)[..., None] == np.arange(pivots.shape[-1])


def triangles(lu: Array) -> tuple[Array, Array]:
    return np.tril(lu, -1) + np.eye(lu.shape[-1], dtype=lu.dtype), np.triu(lu)


def _lu_factor(x: np.ndarray) -> list[np.ndarray]:
    lu, pivots = np.empty(x.shape, x.dtype), np.empty(x.shape[:-1], np.int32)
    for which in np.ndindex(x.shape[:-2]):
        lu[which], pivots[which] = scipy.linalg.lu_factor(x[which], check_finite=False)
    return [lu, pivots]


@factorising.of_real
def _lower_lu_factor(e: Emitter, x: Lazy) -> list[Lazy]:
    lu, pivots = e.lu(x)
    return [e.cast(lu, x.dtype), pivots]


def _between(left: Array, x: Array, right: Array, lower: bool) -> Array:
    """`inv(left) @ x @ inv(right)`, where `left` and the transpose of `right` fill the same triangle."""
    return solve_triangular(right.mT, solve_triangular(left, x, lower=lower).mT, lower=lower).mT


def _lu_jvp(tangents: Sequence[Derivative], x: Array) -> Any:
    lu, pivots = lu_factor(x)
    low, up = triangles(lu)
    inner = _between(low, permutation(pivots) @ dense(tangents[0]), up, lower=True)
    return (lu, pivots), (low @ np.tril(inner, -1) + np.triu(inner) @ up, None)


def _lu_linearize(wanted: Sequence[bool], keep: Any, x: Array) -> Any:
    lu, pivots = lu_factor(x)
    kept = keep(pivots)

    def pullback(gs: Sequence[Derivative]) -> tuple[Array]:
        (low, up), g = triangles(lu), dense(gs[0])
        inner = np.tril(low.mT @ g, -1) + np.triu(g @ up.mT)
        return (permutation(kept).mT @ _between(low.mT, inner, up.mT, lower=False),)

    return (lu, pivots), pullback


lu_factor: Primitive = Primitive(
    "lu_factor",
    _lu_factor,
    shape=lambda x: [x, ArrayType(x.shape[:-1], np.dtype(np.int32))],
    linearize=_lu_linearize,
    jvp=_lu_jvp,
    batch=lambda batched, x: (lu_factor(x), [True, True]),
    lower=_lower_lu_factor,
    multiple=True,
)
