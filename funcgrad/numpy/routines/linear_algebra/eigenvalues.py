"""The decompositions of `np.linalg`, and what is built on singular values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.core.tracer import innermost, is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.operands import array
from funcgrad.numpy.routines.linear_algebra import factors
from funcgrad.numpy.routines.linear_algebra.lapack import lapack_dtype, matrices, square
from funcgrad.ops import decompositions, linalg, norms
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.ops.domains import in_domain
from funcgrad.ops.linalg import adjoint

_EMPTY = np.ones((0, 0))
_EighResult: Any = type(np.linalg.eigh(_EMPTY))
_EigResult: Any = type(np.linalg.eig(_EMPTY))
_SvdResult: Any = type(np.linalg.svd(_EMPTY))
_QrResult: Any = type(np.linalg.qr(_EMPTY))


def _held_real(anchors: Array) -> Array:
    """Factors of 1, whose slopes keep real the entry of each complex vector that LAPACK makes real."""
    usable = abs(anchors) > np.finfo(anchors.dtype).eps ** 0.5  # at 0 the phase jumps, and has no slope to follow
    phases = np.sign(np.where(usable, anchors, 1))
    return stop_gradient(phases) / phases


def eigh_by(routine: Callable[..., Any], a: Any, triangle: str, values_only: bool = False) -> Any:
    if triangle not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    a = square(a)
    values, vectors = decompositions.eigh(a, triangle=triangle, routine=routine)
    if values_only:
        return values
    if vectors.dtype.kind == "c":
        vectors = vectors * _held_real(vectors[..., :1, :] if triangle == "L" else vectors[..., -1:, :])
    factors.watch(a, vectors, values, lower=triangle == "L")
    return values, vectors


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> tuple[Array, Array]:
    return _EighResult(*eigh_by(np.linalg.eigh, a, UPLO.upper()))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Array:
    return eigh_by(np.linalg.eigh, a, UPLO.upper(), values_only=True)


_EIG_MAY_BE_REAL = np.isrealobj(np.linalg.eig(_EMPTY).eigenvalues)  # from NumPy 2.5 on, they never are


def known_real(x: Array) -> bool:
    value = innermost(x)
    return not is_traced(value) and not value.imag.any()


@implements(np.linalg.eig)
def eig(a: Any) -> tuple[Array, Array]:
    a = square(a)
    values, vectors = decompositions.eig(a)
    if a.size:  # each vector has unit length, and its largest entry is real
        largest = np.argmax(abs(vectors), -2, keepdims=True)
        vectors = vectors * _held_real(np.take_along_axis(vectors, largest, -2))
        vectors = vectors / np.linalg.norm(vectors, axis=-2, keepdims=True)
    if _EIG_MAY_BE_REAL and a.dtype.kind == "f" and known_real(values):
        return _EigResult(cast(values, a.dtype), cast(vectors, a.dtype))
    return _EigResult(values, vectors)


@implements(np.linalg.eigvals)
def eigvals(a: Any) -> Array:
    return eig(a)[0]


@implements(np.linalg.svdvals)
def svdvals(x: Any) -> Array:
    s = decompositions.svd(matrices(x), full=False)[1]
    return np.where(s == 0, norms.root(s * s), s)  # at 0 it has a kink, as a norm does


@implements(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    if not compute_uv:
        return svdvals(linalg.hermitian(square(a), True) if hermitian else a)
    a = matrices(a)
    if hermitian:
        values, vectors = eigh(a)
        order = np.flip(np.argsort(abs(values)), -1)
        values, u = np.take_along_axis(values, order, -1), np.take_along_axis(vectors, order[..., None, :], -1)
        return _SvdResult(u, abs(values), adjoint(np.where(values[..., None, :] < 0, -u, u)))
    u, s, v = decompositions.svd(a, full=bool(full_matrices))
    if a.dtype.kind == "c" and a.size:
        turns, k = _held_real((u if a.shape[-2] < a.shape[-1] else v)[..., :1, :]), s.shape[-1]
        u, v = (np.concatenate([x[..., :k] * turns, x[..., k:]], -1) for x in (u, v))
    factors.watch(a, u, s, v)
    return _SvdResult(u, s, adjoint(v))


def with_rows(r: Array, rows: int) -> Array:
    """A triangular factor, with zeros below it."""
    return np.pad(r, [(0, 0)] * (r.ndim - 2) + [(0, rows - r.shape[-2]), (0, 0)])


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        dispatch.refuse(f"np.linalg.qr with mode={mode!r}")
    a = matrices(a)
    rows, columns = a.shape[-2:]
    q, r = decompositions.qr(a[..., :rows], full=mode == "complete")
    if columns > rows:
        r = np.concatenate([r, adjoint(q) @ a[..., rows:]], -1)
    elif mode == "complete":
        r = with_rows(r, rows)
    return r if mode == "r" else _QrResult(q, r)


def _rounding(a: Array) -> float:
    return max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = ...) -> Array:
    if rcond is not None and rtol is not ...:
        raise ValueError("`rtol` and `rcond` can't be both set.")
    a = linalg.hermitian(square(a), True) if hermitian else matrices(a)
    if rcond is None:
        rcond = 1e-15 if rtol is ... else _rounding(a) if rtol is None else rtol
    noise = max(1e-15, _rounding(a))
    if not a.size or (not is_traced(rcond) and np.ndim(rcond) == 0 and rcond <= noise):
        return decompositions.pinv(a, rtol=float(rcond))
    u, s, v = decompositions.svd(a, full=False)  # what is cut off still turns the vectors that are kept
    s = s[..., None, :]
    kept = s > array(rcond)[..., None, None] * s[..., :1]
    # The direct rule holds at repeated singular values too, so it serves wherever only noise is cut off.
    only_noise = np.all(kept == (s > noise * s[..., :1]), -1, keepdims=True)
    kept = kept & ~only_noise
    truncated = np.where(kept, v / np.where(kept, s, 1), 0) @ adjoint(np.where(kept, u, 0))
    return np.where(only_noise, decompositions.pinv(a, rtol=noise), truncated)


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Array, Array, Array, Array]:
    a, b = matrices(a), array(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(f"lstsq: a matrix of shape {a.shape} does not fit a right-hand side of {b.shape}.")
    dtype = np.promote_types(a.dtype, lapack_dtype(b.dtype))
    real, (rows, columns) = np.finfo(dtype).dtype, a.shape
    a = cast(a, np.promote_types(a.dtype, float))
    cutoff = _rounding(a) if rcond is None else rcond if 0 < rcond < 1 else np.finfo(float).eps / 2
    x, s = pinv(a, cutoff) @ b, svdvals(a)
    rank = np.sum(s > cutoff * s[:1], dtype=np.int32)
    residuals = np.zeros(0, real)
    if rows > columns and (is_traced(rank) or rank == columns):
        errors = b - a @ x
        residuals = cast(np.atleast_1d(np.sum(np.real(errors * np.conjugate(errors)), 0)), real)
        message = "under jit, vmap or a loop, lstsq needs a matrix of full rank. Write np.linalg.pinv(a) @ b."
        residuals = in_domain(residuals, rank == columns, message)
    return cast(x, dtype), residuals, rank, cast(s, real)


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Array:
    if tol is not None and rtol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    a = stop_gradient(array(A))
    if a.ndim < 2:
        return np.any(a != 0).astype(int)
    s = svd(a, compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return np.sum(s > array(tol)[..., None], -1)
    return np.sum(s > s[..., :1] * array(_rounding(matrices(a)) if rtol is None else rtol)[..., None], -1)


@implements(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Array:
    x = matrices(x)
    if not x.size:
        raise np.linalg.LinAlgError("cond is not defined on empty arrays")
    with np.errstate(all="ignore"):
        if p in (None, 2, -2):
            s = svdvals(x)
            largest, smallest = s[..., 0], s[..., -1]
            singular = largest == 0
            out = (smallest + singular) / (largest + singular) if p == -2 else (largest + singular) / smallest
        else:
            singular = np.linalg.slogdet(stop_gradient(x))[0] == 0
            inverse = np.linalg.inv(np.where(singular[..., None, None], np.eye(x.shape[-1], dtype=bool), x))
            out = np.linalg.norm(x, p, (-2, -1)) * np.linalg.norm(inverse, p, (-2, -1))
        # A product, so that the slope at a singular matrix is not finite either.
        return (out + singular) * np.where(singular, out.dtype.type(np.inf), 1)
