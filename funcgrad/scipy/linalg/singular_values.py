"""The singular value decomposition, and what is built on it."""

from typing import Any

import numpy as np
import scipy.linalg

from funcgrad.core.errors import ShapeError
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.routines.linear_algebra import eigenvalues
from funcgrad.numpy.routines.linear_algebra.lapack import matrices
from funcgrad.ops.casts import stop_gradient
from funcgrad.ops.linalg import adjoint, hermitian
from funcgrad.scipy.linalg.arguments import checked, inexact, square
from funcgrad.scipy.replacements import replaces


@replaces(scipy.linalg.svd)
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, overwrite_a: bool = False, check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:  # fmt: skip
    if lapack_driver != "gesdd" and (compute_uv or lapack_driver != "gesvd"):  # its vectors have other signs
        dispatch.refuse(f"scipy.linalg.svd with lapack_driver={lapack_driver!r}", "Leave that out.")
    out = eigenvalues.svd(checked(a, check_finite), full_matrices, compute_uv)
    return tuple(out) if compute_uv else out


@replaces(scipy.linalg.svdvals)
def svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    return np.linalg.svdvals(checked(a, check_finite))


@replaces(scipy.linalg.norm)
def norm(a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True) -> Array:
    return np.linalg.norm(checked(a, check_finite), ord, axis, keepdims)


@replaces(scipy.linalg.pinv)
def pinv(a: Any, *, atol: Any = None, rtol: Any = None, return_rank: bool = False, check_finite: bool = True) -> Any:
    a = matrices(checked(a, check_finite))
    if any(tol is not None and tol < 0 for tol in (atol, rtol)):
        raise ValueError("atol and rtol must not be negative.")
    rtol = max(a.shape[-2:]) * float(np.finfo(a.dtype).eps) if rtol is None else rtol
    if atol:
        rtol = rtol + atol / np.maximum(np.linalg.svdvals(stop_gradient(a))[..., 0], np.finfo(a.dtype).tiny)
    out = eigenvalues.pinv(a, rtol=rtol)
    return (out, eigenvalues.matrix_rank(a, rtol=rtol)) if return_rank else out


@replaces(scipy.linalg.pinvh)
def pinvh(
    a: Any, atol: Any = None, rtol: Any = None, lower: bool = True, return_rank: bool = False, check_finite: bool = True
) -> Any:
    a = hermitian(square(a, check_finite), lower)
    return pinv(a, atol=atol, rtol=rtol, return_rank=return_rank, check_finite=False)


@replaces(scipy.linalg.lstsq)
def lstsq(
    a: Any, b: Any, cond: float | None = None, overwrite_a: bool = False, overwrite_b: bool = False,
    check_finite: bool = True, lapack_driver: str | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    if lapack_driver not in (None, "gelsd", "gelss", "gelsy"):
        raise ValueError(f"Unknown lapack_driver {lapack_driver!r}.")
    if lapack_driver == "gelsy" and cond is not None:  # it cuts off pivots, and not singular values
        dispatch.refuse("scipy.linalg.lstsq with cond and the driver gelsy", "Leave the driver out.")
    a, b = inexact(a, b, check_finite=check_finite)
    x, residuals, rank, values = eigenvalues.lstsq(a, b, float(np.finfo(a.dtype).eps) if cond is None else cond)
    if lapack_driver == "gelsy":
        return x, np.zeros(0, x.dtype), rank.astype(int), None
    return x, residuals[0] if b.ndim == 1 and residuals.size else residuals, rank.astype(int), values


@replaces(scipy.linalg.polar)
def polar(a: Any, side: str = "right") -> tuple[Array, Array]:
    if side not in ("right", "left"):
        raise ValueError(f"side must be 'right' or 'left', not {side!r}.")
    a = matrices(checked(a))
    left, _, right = eigenvalues.svd(a, full_matrices=False)
    u = left @ right  # this product has slopes where singular values meet, though its factors have none
    p = adjoint(u) @ a if side == "right" else a @ adjoint(u)
    return u, (p + adjoint(p)) / 2


@replaces(scipy.linalg.orthogonal_procrustes)
def orthogonal_procrustes(A: Any, B: Any, check_finite: bool = True) -> tuple[Array, Array]:
    a, b = map(matrices, inexact(A, B, check_finite=check_finite))
    if a.shape[-2:] != b.shape[-2:]:
        raise ShapeError(f"orthogonal_procrustes: A has shape {a.shape}, but B has shape {b.shape}.")
    rotation, stretch = polar(adjoint(a) @ b)
    return rotation, np.real(np.trace(stretch, 0, -2, -1))
