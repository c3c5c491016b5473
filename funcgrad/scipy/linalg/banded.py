"""Banded systems, at a cost that is linear in their size.

A band is stored as LAPACK does: `ab[upper + i - j, j]` is entry `(i, j)`, and the two corners are never read.
"""

import functools
from typing import Any

import numpy as np
import scipy.linalg

from funcgrad.control.scan import scan
from funcgrad.core.errors import ShapeError
from funcgrad.core.lowering import Emitter, Lazy
from funcgrad.core.types import Array
from funcgrad.ops import factorising
from funcgrad.ops.linalg import conjugate
from funcgrad.ops.linear_equations import Term, linear_solver
from funcgrad.scipy.linalg.arguments import inexact, on_columns, require_regular
from funcgrad.scipy.replacements import replaces

_WIDEST = 64  # diagonals, beyond which LAPACK's blocks are worth a call to Python
_SINGULAR = "solve_banded: the matrix is singular. Look for a missing boundary condition, or a row of zeros."
_INDEFINITE = "{}: the matrix is not positive definite. Check `lower`, or use solve_banded."


def _shifted(x: Any, by: int, axis: int = -1) -> Array:
    """Entry `i` is `x[i + by]` along a negative axis, or 0 beyond the ends."""
    size, rest = x.shape[axis], (slice(None),) * (-1 - axis)
    count = min(abs(by), size)
    zeros = np.zeros((*x.shape[:axis], count, *x.shape[x.ndim + axis + 1 :]), x.dtype)
    parts = (x[..., count:, *rest], zeros) if by > 0 else (zeros, x[..., : size - count, *rest])
    return np.concatenate(parts, axis) if count else x


def _transposed(ab: Array, upper: int) -> Array:
    """The band of the transpose, with zeros in its corners. So its columns are the rows of the matrix."""
    return np.stack([_shifted(ab[..., d, :], upper - d) for d in reversed(range(ab.shape[-2]))], -2)


def _product(ab: Array, x: Array, *, lower: int, upper: int, **_: Any) -> Array:
    return sum(_shifted(ab[..., d, :, None] * x, upper - d, -2) for d in range(lower + upper + 1))


def _cotangent(g: Array, x: Array, *, lower: int, upper: int, **_: Any) -> Array:
    return np.stack([np.sum(_shifted(g, d - upper, -2) * x, -1) for d in range(lower + upper + 1)], -2)


def _by_lapack(ab: np.ndarray, b: np.ndarray, *, lower: int, upper: int, definite: bool) -> np.ndarray:
    try:
        if len(b) == 1 and not (ab[upper, 0].real > 0 if definite else ab[upper, 0]):  # SciPy would just divide
            raise np.linalg.LinAlgError
        if definite and len(b) > 1:
            return scipy.linalg.solveh_banded(ab[: upper + 1], b, check_finite=False)
        return scipy.linalg.solve_banded((lower, upper), ab, b, check_finite=False)
    except np.linalg.LinAlgError:
        raise np.linalg.LinAlgError(_INDEFINITE.format("solveh_banded") if definite else _SINGULAR) from None


def _by_elimination(ab: Array, b: Array, *, lower: int, upper: int, definite: bool) -> Array:
    """Gaussian elimination on a window that slides down the diagonal. A definite matrix needs no pivoting."""
    stack, width = np.broadcast_shapes(ab.shape[:-2], b.shape[:-2]), lower + upper + 1
    rows, sides = (np.broadcast_to(x, stack + x.shape[-2:]) for x in (_transposed(ab, upper).mT, b))

    def eliminate(waiting: Any, entering: Any) -> Any:
        left, right = (np.concatenate([old, new[..., None, :]], -2) for old, new in zip(waiting, entering, strict=True))
        pivot, side = left[..., :1, :], right[..., :1, :]
        if lower and not definite:
            chosen = np.arange(lower + 1)[:, None] == np.argmax(abs(left[..., :1]), -2, keepdims=True)
            picked = [np.sum(np.where(chosen, x, 0), -2, keepdims=True) for x in (left, right)]
            left, right, (pivot, side) = np.where(chosen, pivot, left), np.where(chosen, side, right), picked
        factors = left[..., 1:, :1] / pivot[..., :1]
        waiting = _shifted(left[..., 1:, :] - factors * pivot, 1), right[..., 1:, :] - factors * side
        return waiting, (pivot[..., 0, :], side[..., 0, :])

    def substitute(later: Array, equation: Any) -> Any:
        row, side = equation
        x = (side - np.sum(row[..., 1:, None] * later, -2)) / row[..., :1]
        return np.concatenate([x[..., None, :], later], -2)[..., :-1, :], x

    first = [_shifted(rows[..., i : i + 1, :], lower - i) for i in range(lower)]
    waiting = np.concatenate([rows[..., :0, :], *first], -2), sides[..., :lower, :]
    upper_rows, sides = scan(eliminate, waiting, [np.moveaxis(_shifted(x, lower, -2), -2, 0) for x in (rows, sides)])[1]
    x = scan(substitute, np.zeros((*stack, width - 1, b.shape[-1]), b.dtype), (upper_rows, sides), reverse=True)[1]
    failed = upper_rows[..., 0] <= 0 if definite else upper_rows[..., 0] == 0
    return require_regular(
        np.moveaxis(x, 0, -2), ~failed, _INDEFINITE.format("solveh_banded") if definite else _SINGULAR
    )


@factorising.of_real
def _lower(e: Emitter, ab: Lazy, b: Lazy, **params: Any) -> Lazy | None:
    return e.expand(functools.partial(_by_elimination, **params), ab, b) if ab.shape[-2] <= _WIDEST else None


_solve = linear_solver(
    "solve_banded",
    _by_lapack,
    [Term(_product, _cotangent)],
    lambda ab, lower, upper, **rest: ([_transposed(ab, upper)], {"lower": upper, "upper": lower, **rest}),
    _lower,
)


def _solved(name: str, ab: Array, b: Array, lower: int, upper: int, definite: bool = False) -> Array:
    if ab.ndim < 2 or min(lower, upper) < 0 or ab.shape[-2] != lower + upper + 1:
        raise ShapeError(f"{name}: {lower} lower and {upper} upper diagonals do not fit a band of shape {ab.shape}.")
    below, above = (min(count, max(ab.shape[-1] - 1, 0)) for count in (lower, upper))  # the others miss the matrix
    if (below, above) != (lower, upper):
        ab = ab[..., upper - above : upper + below + 1, :]
    return on_columns(name, lambda b: _solve(ab, b, lower=below, upper=above, definite=definite), b, ab.shape[-1])


def _lower_form(ab: Array, lower: bool) -> Array:
    """Half of a Hermitian band, or a factor of one, as its lower triangle."""
    if ab.ndim < 2:
        raise ShapeError(f"A band has a row for each diagonal, but this one has shape {ab.shape}.")
    return ab if lower else conjugate(_transposed(ab, ab.shape[-2] - 1))


def _upper_form(low: Array) -> Array:
    return conjugate(_transposed(low, 0))


def hermitian_band(ab: Array, lower: bool) -> Array:
    """All the diagonals that one triangle's stand for."""
    low = _lower_form(ab, lower)
    return np.concatenate([_upper_form(low)[..., :-1, :], np.real(low[..., :1, :]), low[..., 1:, :]], -2)


@replaces(scipy.linalg.solve_banded)
def solve_banded(
    l_and_u: Any, ab: Any, b: Any, overwrite_ab: bool = False, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    (ab, b), (lower, upper) = inexact(ab, b, check_finite=check_finite), l_and_u
    return _solved("solve_banded", ab, b, int(lower), int(upper))


@replaces(scipy.linalg.solveh_banded)
def solveh_banded(
    ab: Any, b: Any, overwrite_ab: bool = False, overwrite_b: bool = False, lower: bool = False,
    check_finite: bool = True,
) -> Array:  # fmt: skip
    ab, b = inexact(ab, b, check_finite=check_finite)
    return _solved("solveh_banded", hermitian_band(ab, lower), b, ab.shape[-2] - 1, ab.shape[-2] - 1, definite=True)


@replaces(scipy.linalg.cholesky_banded)
def cholesky_banded(ab: Any, overwrite_ab: bool = False, lower: bool = False, check_finite: bool = True) -> Array:
    (ab,) = inexact(ab, check_finite=check_finite)
    low, (width, size) = _lower_form(ab, lower), ab.shape[-2:]

    def step(taken: Array, column: Array) -> Any:
        """Row `k` of `taken` is what earlier columns take from the column `k` further on."""
        column = column - taken[..., 0, :]
        root = np.sqrt(np.real(column[..., :1]))
        column = np.concatenate([root, column[..., 1:] / root], -1)
        outer = np.stack([_shifted(column, k) * conjugate(column[..., k : k + 1]) for k in range(width)], -2)
        return _shifted(taken + outer, 1, -2), column

    inside = np.arange(width)[:, None] + np.arange(size) < size
    with np.errstate(all="ignore"):
        columns = np.moveaxis(np.where(inside, low, 0), -1, 0)
        low = np.moveaxis(scan(step, np.zeros((*ab.shape[:-2], width, width), ab.dtype), columns)[1], 0, -1)
    low = require_regular(low, np.real(low[..., 0, :]) > 0, _INDEFINITE.format("cholesky_banded"))
    return np.where(inside, low, ab) if lower else np.where(inside[::-1, ::-1], _upper_form(low), ab)


@replaces(scipy.linalg.cho_solve_banded)
def cho_solve_banded(cb_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True) -> Array:
    cb, b = inexact(cb_and_lower[0], b, check_finite=check_finite)
    low, count = _lower_form(cb, cb_and_lower[1]), cb.shape[-2] - 1
    half = _solved("cho_solve_banded", low, b[:, None] if b.ndim == 1 else b, count, 0)
    out = _solved("cho_solve_banded", _upper_form(low), half, 0, count)
    return out[..., 0] if b.ndim == 1 else out
