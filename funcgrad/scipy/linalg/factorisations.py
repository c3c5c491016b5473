"""Factorisations of dense matrices, and the solves that use them."""

from typing import Any

import numpy as np
import scipy.linalg

from funcgrad.core.types import Array, ArrayType
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.operands import array
from funcgrad.numpy.routines.linear_algebra import eigenvalues
from funcgrad.numpy.routines.linear_algebra.lapack import matrices, solved
from funcgrad.ops import scipy_linalg as primitives
from funcgrad.ops.casts import cast
from funcgrad.ops.linalg import adjoint, hermitian
from funcgrad.scipy.linalg.arguments import by_scipy, checked, square
from funcgrad.scipy.replacements import replaces

_CHO_FACTOR_ZEROES = np.lib.NumpyVersion(scipy.__version__) >= "1.18.0"  # the triangle that earlier ones left as it was


def substituted(a: Array, b: Array, lower: bool, trans: Any = 0) -> Array:
    """Solve with a matrix that holds zeros in its other triangle."""
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"Invalid trans {trans!r}.")
    if trans not in (0, "N"):
        a, lower = a.mT if trans in (1, "T") else adjoint(a), not lower
    return solved(primitives.solve_triangular, a, b, lower=bool(lower))


@replaces(scipy.linalg.solve_triangular)
def solve_triangular(
    a: Any, b: Any, trans: Any = 0, lower: bool = False, unit_diagonal: bool = False, overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:  # fmt: skip
    a = (np.tril if lower else np.triu)(square(a, check_finite))
    if unit_diagonal:
        a = np.where(np.eye(a.shape[-1], dtype=bool), 1, a)
    return substituted(a, checked(b, check_finite), lower, trans)


@replaces(scipy.linalg.cholesky)
def cholesky(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    return np.linalg.cholesky(square(a, check_finite), upper=not lower)


@replaces(scipy.linalg.cho_factor)
def cho_factor(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Array, bool]:
    a = square(a, check_finite)
    factor, below = np.linalg.cholesky(a, upper=not lower), np.tri(a.shape[-1], dtype=bool)
    return factor if _CHO_FACTOR_ZEROES else np.where(below if lower else below.T, factor, a), lower


@replaces(scipy.linalg.cho_solve)
def cho_solve(c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True) -> Array:
    c, b = square(c_and_lower[0], check_finite), checked(b, check_finite)
    low = np.tril(c if c_and_lower[1] else adjoint(c))
    out = substituted(low, substituted(low, b[:, None] if b.ndim == 1 else b, True), True, "C")
    return out[..., 0] if b.ndim == 1 else out


@replaces(scipy.linalg.lu_factor)
def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Array, Array]:
    return tuple(primitives.lu_factor(square(a, check_finite)))


@replaces(scipy.linalg.lu_solve)
def lu_solve(lu_and_piv: Any, b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True) -> Array:
    (low, up), b = primitives.triangles(square(lu_and_piv[0], False)), checked(b, check_finite)
    swaps, columns = primitives.permutation(array(lu_and_piv[1])), b[:, None] if b.ndim == 1 else b
    if trans:
        out = swaps.mT @ substituted(low, substituted(up, columns, False, trans), True, trans)
    else:
        out = substituted(up, substituted(low, swaps @ columns, True), False)
    return out[..., 0] if b.ndim == 1 else out


def _as_assumed(a: Array, assume_a: str | None, lower: bool) -> Array:
    """The matrix that SciPy reads out of `a`."""
    below = np.tri(a.shape[-1], dtype=bool)
    if assume_a in (None, "gen", "general", "banded"):
        return a
    if assume_a in ("sym", "symmetric"):
        return np.where(below if lower else below.T, a, a.mT)
    if assume_a in ("her", "hermitian"):
        return hermitian(a, lower)
    read = {"diagonal": below & below.T, "lower triangular": below, "upper triangular": below.T}
    read["tridiagonal"] = np.tri(a.shape[-1], k=1, dtype=bool) & np.tri(a.shape[-1], k=1, dtype=bool).T
    return np.where(read[assume_a], a, 0) if assume_a in read else dispatch.refuse(f"assume_a={assume_a!r}")


@replaces(scipy.linalg.solve)
def solve(
    a: Any, b: Any, lower: bool = False, overwrite_a: bool = False, overwrite_b: bool = False,
    check_finite: bool = True, assume_a: str | None = None, transposed: bool = False,
) -> Array:  # fmt: skip
    a, b = square(a, check_finite), np.atleast_1d(checked(b, check_finite))
    if transposed and "c" in (a.dtype.kind, b.dtype.kind):
        dispatch.refuse("a complex solve with transposed=True")
    if assume_a in ("pos", "positive definite"):
        return cho_solve((np.linalg.cholesky(a, upper=not lower), lower), b, check_finite=False)
    a = _as_assumed(a, assume_a, lower)
    return np.linalg.solve(a.mT if transposed else a, b)


@replaces(scipy.linalg.inv)
def inv(
    a: Any, overwrite_a: bool = False, check_finite: bool = True, *, assume_a: str | None = None, lower: bool = False
) -> Array:
    a = checked(a, check_finite)
    if assume_a is None:
        return np.linalg.inv(a)
    return solve(a, np.eye(a.shape[-1], dtype=a.dtype), lower, check_finite=False, assume_a=assume_a)


@replaces(scipy.linalg.det)
def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    out = np.linalg.det(checked(a, check_finite))
    return out.astype(np.promote_types(out.dtype, float))


@replaces(scipy.linalg.lu)
def lu(
    a: Any, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True, p_indices: bool = False
) -> tuple[Array, ...]:
    a = matrices(checked(a, check_finite))
    (rows, columns), size = a.shape[-2:], min(a.shape[-2:])
    order = np.broadcast_to(np.arange(rows, dtype=np.int32), a.shape[:-1])
    if rows > columns:  # once SciPy has chosen the rows for the top, that is a square problem
        order = np.argsort(by_scipy(_row_places, [ArrayType((rows,), np.dtype(np.int32))], {"a": a})[0], -1)
        a = np.take_along_axis(a, order[..., None], -2)
    factors, pivots = primitives.lu_factor(a[..., :size, :size])
    (low, up), top = primitives.triangles(factors), primitives.row_order(pivots)
    if rows > columns:
        low = np.concatenate([low, substituted(up, a[..., size:, :].mT, False, "T").mT], -2)
    elif rows < columns:
        up = np.concatenate([up, substituted(low, np.take_along_axis(a[..., size:], top[..., None], -2), True)], -1)
    places = np.argsort(np.concatenate([np.take_along_axis(order, top, -1), order[..., size:]], -1), -1)
    if permute_l:
        return np.take_along_axis(low, places[..., None], -2), up
    swaps = cast(places[..., None] == np.arange(rows), np.finfo(a.dtype).dtype)
    return cast(places, np.dtype(np.int32)) if p_indices else swaps, low, up


def _row_places(a: np.ndarray) -> np.ndarray:
    return scipy.linalg.lu(a, p_indices=True, check_finite=False)[0]


@replaces(scipy.linalg.qr)
def qr(
    a: Any, overwrite_a: bool = False, lwork: Any = None, mode: str = "full", pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Array, ...]:  # fmt: skip
    if mode not in ("full", "economic", "r"):
        dispatch.refuse(f"scipy.linalg.qr with mode={mode!r}")
    a, order = matrices(checked(a, check_finite)), []
    if pivoting:
        order = by_scipy(
            scipy.linalg.qr, [ArrayType(a.shape[-1:], np.dtype(np.int32))], {"a": a}, mode="r", pivoting=True
        )
        a = np.take_along_axis(a, order[0][..., None, :], -1)
    if mode == "r":  # unlike NumPy's, it has as many rows as `a`
        return eigenvalues.with_rows(eigenvalues.qr(a, "r"), a.shape[-2]), *order
    return *eigenvalues.qr(a, "complete" if mode == "full" else "reduced"), *order
