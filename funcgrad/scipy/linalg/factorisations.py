"""Factorisations of dense matrices, and the solves that use them."""

from typing import Any

import numpy as np
import scipy.linalg

from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.operands import array, promoted
from funcgrad.numpy.routines.linear_algebra import eigenvalues
from funcgrad.numpy.routines.linear_algebra.lapack import solved
from funcgrad.ops import exponential
from funcgrad.ops import scipy_linalg as primitives
from funcgrad.ops.linalg import adjoint, hermitian
from funcgrad.scipy.linalg.arguments import checked, square
from funcgrad.scipy.replacements import replaces

_CHO_FACTOR_ZEROES = np.lib.NumpyVersion(scipy.__version__) >= "1.18.0"  # the triangle that earlier ones left as it was


def _substituted(a: Array, b: Array, lower: bool, trans: Any = 0) -> Array:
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
    return _substituted(a, checked(b, check_finite), lower, trans)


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
    out = _substituted(low, _substituted(low, b[:, None] if b.ndim == 1 else b, True), True, "C")
    return out[..., 0] if b.ndim == 1 else out


@replaces(scipy.linalg.lu_factor)
def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Array, Array]:
    return tuple(primitives.lu_factor(square(a, check_finite)))


@replaces(scipy.linalg.lu_solve)
def lu_solve(lu_and_piv: Any, b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True) -> Array:
    (low, up), b = primitives.triangles(square(lu_and_piv[0], False)), checked(b, check_finite)
    swaps, columns = primitives.permutation(array(lu_and_piv[1])), b[:, None] if b.ndim == 1 else b
    if trans:
        out = swaps.mT @ _substituted(low, _substituted(up, columns, False, trans), True, trans)
    else:
        out = _substituted(up, _substituted(low, swaps @ columns, True), False)
    return out[..., 0] if b.ndim == 1 else out


def _as_assumed(a: Array, assume_a: str | None, lower: bool) -> Array:
    """The matrix that SciPy reads out of `a`."""
    below = np.tri(a.shape[-1], dtype=bool)
    if assume_a in (None, "gen", "general"):
        return a
    if assume_a in ("sym", "symmetric"):
        return np.where(below if lower else below.T, a, a.mT)
    if assume_a in ("her", "hermitian"):
        return hermitian(a, lower)
    read = {"diagonal": below & below.T, "lower triangular": below, "upper triangular": below.T}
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
def inv(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    return np.linalg.inv(checked(a, check_finite))


@replaces(scipy.linalg.det)
def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    out = np.linalg.det(checked(a, check_finite))
    return out.astype(np.promote_types(out.dtype, float))


@replaces(scipy.linalg.expm)
def expm(A: Any) -> Array:
    return exponential.expm(square(A, check_finite=False))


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


def _scipy_eigh(a: np.ndarray, triangle: str) -> list[np.ndarray]:
    """SciPy's algorithm is not NumPy's, and gives its vectors other signs."""
    values, vectors = np.empty(a.shape[:-1], a.real.dtype), np.empty(a.shape, a.dtype)
    for which in np.ndindex(a.shape[:-2]):
        values[which], vectors[which] = scipy.linalg.eigh(a[which], lower=triangle == "L", check_finite=False)
    return [values, vectors]


@replaces(scipy.linalg.eigh)
def eigh(
    a: Any, b: Any = None, *, lower: bool = True, eigvals_only: bool = False, overwrite_a: bool = False,
    overwrite_b: bool = False, check_finite: bool = True,
) -> Any:  # fmt: skip
    a, triangle = square(a, check_finite), "L" if lower else "U"
    if b is None:
        values, vectors = eigenvalues.eigh_by(np.linalg.eigh if eigvals_only else _scipy_eigh, a, triangle)
    else:
        low = np.linalg.cholesky(hermitian(square(b, check_finite), lower))
        reduced = _substituted(low, adjoint(_substituted(low, hermitian(a, lower), True)), True)
        values, vectors = eigenvalues.eigh(reduced, triangle)
        vectors = _substituted(low, vectors, True, "C")
    return values if eigvals_only else (values, vectors)


@replaces(scipy.linalg.eigvalsh)
def eigvalsh(
    a: Any, b: Any = None, *, lower: bool = True, overwrite_a: bool = False, overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:  # fmt: skip
    return eigh(a, b, lower=lower, eigvals_only=True, check_finite=check_finite)


@replaces(scipy.linalg.svd)
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    out = eigenvalues.svd(checked(a, check_finite), full_matrices, compute_uv)
    return tuple(out) if compute_uv else out


@replaces(scipy.linalg.svdvals)
def svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    return np.linalg.svdvals(checked(a, check_finite))


@replaces(scipy.linalg.qr)
def qr(a: Any, overwrite_a: bool = False, *, mode: str = "full", check_finite: bool = True) -> tuple[Array, ...]:
    if mode not in ("full", "economic", "r"):
        dispatch.refuse(f"scipy.linalg.qr with mode={mode!r}")
    a = checked(a, check_finite)
    if mode == "r":  # unlike NumPy's, it has as many rows as `a`
        return (eigenvalues.with_rows(eigenvalues.qr(a, "r"), a.shape[-2]),)
    return tuple(eigenvalues.qr(a, "complete" if mode == "full" else "reduced"))


@replaces(scipy.linalg.pinv)
def pinv(a: Any, *, rtol: float | None = None, check_finite: bool = True) -> Array:
    return eigenvalues.pinv(checked(a, check_finite), rtol=rtol)


@replaces(scipy.linalg.norm)
def norm(a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True) -> Array:
    return np.linalg.norm(checked(a, check_finite), ord, axis, keepdims)
