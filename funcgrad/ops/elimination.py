"""Small factorisations written out entry by entry, which is how native code does them, over a whole stack at once."""

import math

import numpy as np

from funcgrad.core.errors import FuncgradError
from funcgrad.core.nans import current_source
from funcgrad.core.types import Array
from funcgrad.ops.checks import require

LARGEST = 8  # rows, beyond which a loop costs less than compiling this
SINGULAR, INDEFINITE = "Singular matrix. Add to its diagonal.", "Matrix is not positive definite. Add to its diagonal."


class FactorisationError(FuncgradError, np.linalg.LinAlgError):
    """What NumPy would raise for the same matrix."""


def _entries(a: Array) -> list[list[Array]]:
    """Each entry keeps an axis, so that it broadcasts against a row."""
    return [[a[..., i, j : j + 1] for j in range(a.shape[-1])] for i in range(a.shape[-2])]


def _triangular(rows: list[list[Array]]) -> tuple[list[list[Array]], Array]:
    """Gaussian elimination with partial pivoting: the rows from the diagonal on, and whether the swaps were odd."""
    upper, odd = [], np.False_
    while rows:
        top, *rows = rows
        for i, row in enumerate(rows):
            swap = abs(row[0]) > abs(top[0])
            pairs = list(zip(top, row, strict=True))
            top, rows[i] = [np.where(swap, b, a) for a, b in pairs], [np.where(swap, a, b) for a, b in pairs]
            odd = odd ^ swap
        pivot = np.where(top[0] == 0, 1, top[0])
        rows = [[x - row[0] / pivot * y for x, y in zip(row[1:], top[1:], strict=True)] for row in rows]
        upper.append(top)
    return upper, odd


def checked(x: Array, pivots_ok: list[Array], message: str, on_failure: str) -> Array:
    ok = math.prod(pivots_ok[1:], start=pivots_ok[0])
    if on_failure == "nan":
        return np.where(ok[..., None], x, np.nan)
    return require(x, ok, error=FactorisationError, message=message, source=current_source())


def _back_substituted(upper: list[list[Array]], on_failure: str) -> Array:
    solved: list[Array] = []
    for pivot, *row, right in upper[::-1]:
        for coefficient, x in zip(row, solved, strict=True):
            right = right - coefficient * x
        solved.insert(0, right / pivot)
    return checked(np.stack(solved, -2), [row[0] != 0 for row in upper], SINGULAR, on_failure)


def solve(a: Array, b: Array, on_failure: str) -> Array:
    upper, _ = _triangular([[*row, b[..., i, :]] for i, row in enumerate(_entries(a))])
    return _back_substituted(upper, on_failure)


def substitute(a: Array, b: Array, lower: bool) -> Array:
    if lower:
        return substitute(a[..., ::-1, ::-1], b[..., ::-1, :], False)[..., ::-1, :]
    return _back_substituted([[*row[i:], b[..., i, :]] for i, row in enumerate(_entries(a))], "raise")


def _pivots(a: Array) -> list[Array]:
    upper, odd = _triangular(_entries(a))
    return [np.where(odd, -upper[0][0], upper[0][0])[..., 0], *(row[0][..., 0] for row in upper[1:])]


def det(a: Array) -> Array:
    pivots = _pivots(a)
    product = math.prod(pivots)
    if len(pivots) <= 2:
        return product
    sign, log = _signed_log(pivots)  # a partial product may leave the dtype's range, although the whole is within it
    return np.where(np.isfinite(product) & (product != 0), product, sign * np.exp(log))


def _signed_log(pivots: list[Array]) -> list[Array]:
    return [math.prod(map(np.sign, pivots)) + 0, sum(np.log(abs(pivot)) for pivot in pivots)]


def slogdet(a: Array) -> list[Array]:
    return _signed_log(_pivots(a))


def cholesky(a: Array, on_failure: str) -> Array:
    factor, squares = _entries(a), []
    for i, row in enumerate(factor):
        for j in range(i + 1):
            rest = row[j] - sum(x * y for x, y in zip(row[:j], factor[j], strict=False))
            row[j] = np.sqrt(rest) if i == j else rest / factor[j][j]
        squares.append(rest)
        row[i + 1 :] = [np.zeros(rest.shape, a.dtype)] * (len(factor) - i - 1)
    out = np.stack([np.concatenate(row, -1) for row in factor], -2)
    return checked(out, [~(x <= 0) for x in squares], INDEFINITE, on_failure)
