"""How native code factorises and solves, by size: written out, in blocks, or by NumPy's own call to LAPACK."""

import math
from functools import partial
from typing import Any

import numpy as np

from funcgrad.core.lowering import Emitter, Lazy
from funcgrad.core.primitive import Rule
from funcgrad.core.types import Array
from funcgrad.ops import elimination
from funcgrad.ops.elimination import INDEFINITE, LARGEST, SINGULAR

BLOCKED = 1024  # rows, beyond which LAPACK is the quicker


def of_real(rule: Rule) -> Rule:
    """A lowering rule that leaves complex and empty matrices to NumPy."""
    return lambda e, *xs, **params: (
        rule(e, *xs, **params) if all(x.dtype.kind != "c" and math.prod(x.shape) for x in xs) else None
    )


def _diagonal(x: Array) -> Array:
    return np.diagonal(x, 0, -2, -1)


def _checked(e: Emitter, x: Lazy, factor: Lazy, dtype: np.dtype, message: str, on_failure: str) -> Lazy:
    """`x`, provided that the `factor` that it came from has no zero on its diagonal."""

    def check(x: Array, factor: Array) -> Array:
        return elimination.checked(x, [np.all(_diagonal(factor) != 0, -1)[..., None]], message, on_failure)

    return e.cast(e.expand(check, x, factor), dtype)


@of_real
def cholesky(e: Emitter, a: Lazy, on_failure: str = "raise") -> Lazy:
    if a.shape[-1] <= LARGEST:
        return e.expand(partial(elimination.cholesky, on_failure=on_failure), a)
    if a.shape[-1] <= BLOCKED:
        return _checked(e, factor := e.cholesky(a), factor, a.dtype, INDEFINITE, on_failure)
    check = np.linalg.cholesky if on_failure == "raise" else None
    return e.cast(e.lapack("cholesky_lo", "(m,m)->(m,m)", [a], check)[1], a.dtype)


@of_real
def solve(e: Emitter, a: Lazy, b: Lazy, on_failure: str = "raise") -> Lazy:
    if a.shape[-1] <= LARGEST:
        return e.expand(partial(elimination.solve, on_failure=on_failure), a, b)
    # LAPACK would factorise again for each right-hand side of a stack.
    if a.shape[-1] <= BLOCKED or math.prod(b.shape[:-2]) > math.prod(a.shape[:-2]):
        return _checked(e, *e.solve(a, b), a.dtype, SINGULAR, on_failure)
    check = np.linalg.solve if on_failure == "raise" else None
    return e.cast(e.lapack("solve", "(m,m),(m,n)->(m,n)", [a, b], check)[2], a.dtype)


@of_real
def substitute(e: Emitter, a: Lazy, b: Lazy, lower: bool) -> Lazy:
    if a.shape[-1] <= LARGEST:
        return e.expand(partial(elimination.substitute, lower=lower), a, b)
    return _checked(e, e.substitute(a, b, lower), a, a.dtype, SINGULAR, "raise")


@of_real
def inv(e: Emitter, a: Lazy, **params: Any) -> Lazy:
    return solve(e, a, e.expand(lambda a: np.eye(a.shape[-1], dtype=a.dtype), a), **params)


def _signed_log(factors: Array, pivots: Array) -> list[Array]:
    diagonal = _diagonal(factors)
    flips = np.sum((diagonal < 0) ^ (pivots != np.arange(pivots.shape[-1])), -1)
    return [np.where(np.all(diagonal != 0, -1), 1.0 - 2 * (flips & 1), 0), np.sum(np.log(abs(diagonal)), -1)]


def _wide_slogdet(e: Emitter, a: Lazy) -> list[Lazy]:
    if a.shape[-1] <= BLOCKED:
        return e.expand(_signed_log, *e.lu(a))
    return e.lapack("slogdet", "(m,m)->(),()", [a], None)[1:]


@of_real
def slogdet(e: Emitter, a: Lazy) -> list[Lazy]:
    if a.shape[-1] <= LARGEST:
        return e.expand(elimination.slogdet, a)
    return [e.cast(x, a.dtype) for x in _wide_slogdet(e, a)]


@of_real
def det(e: Emitter, a: Lazy) -> Lazy:
    if a.shape[-1] <= LARGEST:
        return e.expand(elimination.det, a)
    return e.cast(e.expand(lambda sign, log: sign * np.exp(log), *_wide_slogdet(e, a)), a.dtype)


@of_real
def eigh(e: Emitter, a: Lazy, triangle: str, routine: Rule) -> list[Lazy] | None:
    if routine is not np.linalg.eigh:
        return None
    name = "eigh_lo" if triangle == "L" else "eigh_up"
    _, *outs = e.lapack(name, "(m,m)->(m),(m,m)", [a], partial(routine, UPLO=triangle))
    return [e.cast(x, a.dtype) for x in outs]


@of_real
def svd(e: Emitter, a: Lazy, full: bool) -> list[Lazy]:
    name, signature = ("svd_f", "(m,n)->(m,m),(p),(n,n)") if full else ("svd_s", "(m,n)->(m,p),(p),(p,n)")
    _, u, s, vh = e.lapack(name, signature, [a], partial(np.linalg.svd, full_matrices=full), p=min(a.shape[-2:]))
    return [e.cast(x, a.dtype) for x in (u, s, e.expand(np.matrix_transpose, vh))]


@of_real
def qr(e: Emitter, a: Lazy, full: bool) -> list[Lazy]:
    rows, columns = a.shape[-2:]
    reflectors, scales = e.lapack("qr_r_raw", "(m,n)->(p)", [a], None, p=columns)
    name, signature = ("qr_reduced", "(m,n),(k)->(m,k)")
    if full and rows > columns:
        name, signature = "qr_complete", "(m,n),(n)->(m,m)"
    q = e.lapack(name, signature, [reflectors, scales], None)[2]
    return [e.cast(x, a.dtype) for x in (q, e.expand(lambda x: np.triu(x[..., :columns, :]), reflectors))]
