"""Matrices with a structure: Toeplitz matrices and their kin, which are made from vectors, and tests of symmetry."""

from typing import Any

import numpy as np
import scipy.linalg
from numpy.lib.stride_tricks import sliding_window_view

from funcgrad.core.errors import ShapeError
from funcgrad.core.lowering import Emitter, Lazy
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.operands import array, promoted
from funcgrad.numpy.routines.linear_algebra.lapack import require_square
from funcgrad.ops import factorising, linalg
from funcgrad.ops.casts import cast
from funcgrad.ops.domains import in_domain
from funcgrad.ops.elimination import FactorisationError
from funcgrad.ops.linalg import conjugate
from funcgrad.ops.linear_equations import Term, linear_solver
from funcgrad.scipy.linalg.arguments import inexact, on_columns, require_regular
from funcgrad.scipy.replacements import replaces

_LARGEST_DENSE = 64  # rows, up to which the whole matrix costs less than FFTs or a call to Python
_SINGULAR = "solve_toeplitz: the matrix, or a leading block of it, is singular. Add to c[0], or use solve."


def _joined(*parts: Array) -> Array:
    """Along the last axis, with the others broadcast."""
    stack = np.broadcast_shapes(*(x.shape[:-1] for x in parts))
    return np.concatenate([np.broadcast_to(x, stack + x.shape[-1:]) for x in parts], -1)


def _vectors(*vectors: Any) -> list[Array]:
    return [*map(np.atleast_1d, promoted(vectors))]


def _diagonals(c: Any, r: Any = None) -> tuple[Array, int]:
    """The diagonals of a Toeplitz matrix from the top right corner on, and its number of columns."""
    c, r = _vectors(c, conjugate(array(c)) if r is None else r)
    return _joined(r[..., :0:-1], c), r.shape[-1]


def _from_diagonals(diagonals: Array, columns: int) -> Array:
    return sliding_window_view(diagonals, columns, -1)[..., ::-1].copy()


@replaces(scipy.linalg.toeplitz)
def toeplitz(c: Any, r: Any = None) -> Array:
    return _from_diagonals(*_diagonals(c, r))


@replaces(scipy.linalg.circulant)
def circulant(c: Any) -> Array:
    (c,) = _vectors(c)
    return _from_diagonals(_joined(c[..., 1:], c), c.shape[-1])


@replaces(scipy.linalg.hankel)
def hankel(c: Any, r: Any = None) -> Array:
    c, r = _vectors(c, np.zeros_like(array(c)) if r is None else r)
    if max(c.ndim, r.ndim) > 1:  # SciPy is changing from raveling these to stacking
        dispatch.refuse("scipy.linalg.hankel of more than vectors", "Ravel them, or use fg.vmap.")
    return sliding_window_view(_joined(c, r[1:]), len(r)).copy()


@replaces(scipy.linalg.convolution_matrix)
def convolution_matrix(a: Any, n: int, mode: str = "full") -> Array:
    (a,) = _vectors(a)
    places = scipy.linalg.convolution_matrix(np.arange(1, a.shape[-1] + 1), n, mode)
    return _joined(np.zeros(1, a.dtype), a)[..., places]


def _with_first_row(row: Array, below: Array) -> Array:
    """A square matrix that holds only its first row and the diagonal below the main one."""
    rest = np.where(np.eye(row.shape[-1] - 1, row.shape[-1], dtype=bool), below[..., None], 0)
    return _joined(row[..., None], rest.mT).mT.copy()


@replaces(scipy.linalg.companion)
def companion(a: Any) -> Array:
    (a,) = _vectors(a)
    if a.shape[-1] < 2:
        raise ShapeError("companion needs two coefficients or more.")
    row = -a[..., 1:] / in_domain(a[..., :1], a[..., 0] != 0, "companion: the first coefficient must not be 0.")
    return _with_first_row(row, np.ones(a.shape[-1] - 2, row.dtype))


@replaces(scipy.linalg.leslie)
def leslie(f: Any, s: Any) -> Array:
    f, s = _vectors(f, s)
    if not 0 < s.shape[-1] == f.shape[-1] - 1:
        raise ShapeError(f"leslie: s must be one shorter than f, and not empty. They have {s.shape} and {f.shape}.")
    return _with_first_row(f, s)


@replaces(scipy.linalg.block_diag)
def block_diag(*arrs: Any) -> Array:
    blocks = [*map(np.atleast_2d, promoted(arrs))]
    stack = np.broadcast_shapes(*(block.shape[:-2] for block in blocks))
    rows, left, width = [], 0, sum(block.shape[-1] for block in blocks)
    for block in blocks:
        margins = [(0, 0)] * (len(stack) + 1) + [(left, width - left - block.shape[-1])]
        rows.append(np.pad(np.broadcast_to(block, stack + block.shape[-2:]), margins))
        left += block.shape[-1]
    return np.concatenate(rows, -2)


def _convolved(x: Array, y: Array, size: int) -> Array:
    """The circular convolutions of columns, over a power of two that is at least `size`."""
    real, size = x.dtype.kind != "c", 1 << (size - 1).bit_length()
    forward, back = (np.fft.rfft, np.fft.irfft) if real else (np.fft.fft, np.fft.ifft)
    return back(forward(x, size, -2) * forward(y, size, -2), size, -2)


def _product(diagonals: Array, x: Array) -> Array:
    """The diagonals are a column here."""
    count, columns = diagonals.shape[-2], x.shape[-2]
    if count < 2 * _LARGEST_DENSE:
        return _from_diagonals(diagonals[..., 0], columns) @ x
    return _convolved(diagonals, x, count)[..., columns - 1 : count, :]


def _cotangent(g: Array, x: Array) -> Array:
    """The sums along the diagonals of `g @ x.mT`."""
    size = x.shape[-2]
    if size <= _LARGEST_DENSE:
        padded = np.pad(g.mT, [(0, 0)] * (g.ndim - 1) + [(size - 1, size - 1)])
        return np.sum(sliding_window_view(padded, size, -1) @ x.mT[..., None], -3)
    return np.sum(_convolved(g, x[..., ::-1, :], 2 * size - 1)[..., : 2 * size - 1, :], -1, keepdims=True)


def _by_levinson(diagonals: np.ndarray, b: np.ndarray) -> np.ndarray:
    try:
        return scipy.linalg.solve_toeplitz((diagonals[len(b) - 1 :, 0], diagonals[len(b) - 1 :: -1, 0]), b, False)
    except np.linalg.LinAlgError:
        raise FactorisationError(_SINGULAR) from None


def _by_elimination(diagonals: Array, b: Array) -> Array:
    x = linalg.solve(_from_diagonals(diagonals[..., 0], b.shape[-2]), b, on_failure="nan")
    return require_regular(x, np.all(np.isfinite(x)) | ~np.all(np.isfinite(b)), _SINGULAR)


@factorising.of_real
def _lower(e: Emitter, diagonals: Lazy, b: Lazy) -> Lazy | None:
    return e.expand(_by_elimination, diagonals, b) if b.shape[-2] <= _LARGEST_DENSE else None


_solve = linear_solver(
    "solve_toeplitz", _by_levinson, [Term(_product, _cotangent)], lambda column: ([column[..., ::-1, :]], {}), _lower
)


def _operands(c_or_cr: Any, b: Any, check_finite: bool) -> tuple[Array, Array, int]:
    diagonals, columns = _diagonals(*c_or_cr) if isinstance(c_or_cr, tuple) else _diagonals(c_or_cr)
    column, b = inexact(diagonals[..., None], b, check_finite=check_finite)
    wide = np.promote_types(b.dtype, float)
    return cast(column, wide), cast(b, wide), columns


@replaces(scipy.linalg.solve_toeplitz)
def solve_toeplitz(c_or_cr: Any, b: Any, check_finite: bool = True) -> Array:
    column, b, size = _operands(c_or_cr, b, check_finite)
    if column.shape[-2] != 2 * size - 1:
        raise ShapeError("solve_toeplitz: the first column and the first row must have the same length.")
    return on_columns("solve_toeplitz", lambda b: _solve(column, b), b, size)


@replaces(scipy.linalg.matmul_toeplitz)
def matmul_toeplitz(c_or_cr: Any, x: Any, check_finite: bool = False, workers: Any = None) -> Array:
    column, x, size = _operands(c_or_cr, x, check_finite)
    return on_columns("matmul_toeplitz", lambda x: _product(column, x), x, size)


@replaces(scipy.linalg.solve_circulant)
def solve_circulant(
    c: Any, b: Any, singular: str = "raise", tol: Any = None, caxis: int = -1, baxis: int = 0, outaxis: int = 0
) -> Array:
    c, b = (np.moveaxis(np.atleast_1d(array(x)), axis, -1) for x, axis in ((c, caxis), (b, baxis)))
    if c.shape[-1] != b.shape[-1]:
        raise ShapeError(f"solve_circulant: c has {c.shape[-1]} entries along its axis, but b has {b.shape[-1]}.")
    spectrum = np.fft.fft(c)
    noise = np.max(abs(spectrum), -1, keepdims=True) * c.shape[-1] * float(np.finfo(float).eps)
    kept = ~(abs(spectrum) <= (noise if tol is None else tol))
    if singular == "raise":
        spectrum = require_regular(spectrum, kept, "solve_circulant: the matrix is singular. Pass singular='lstsq'.")
    x = np.fft.ifft(np.where(kept, np.fft.fft(b) / np.where(kept, spectrum, 1), 0))
    return np.moveaxis(x if "c" in (c.dtype.kind, b.dtype.kind) else np.real(x), -1, outaxis)


def _symmetry_test(original: Any, mirrored: Any) -> None:
    @replaces(original)
    def test(a: Any, atol: Any = None, rtol: Any = None) -> Array:
        a = require_square(array(a))
        return np.all(np.isclose(a, mirrored(a), rtol or 0, atol or 0), (-2, -1))


_symmetry_test(scipy.linalg.issymmetric, np.matrix_transpose)
_symmetry_test(scipy.linalg.ishermitian, linalg.adjoint)
