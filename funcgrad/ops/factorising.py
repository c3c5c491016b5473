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
from funcgrad.ops.masks import zeros

BLOCKED = 512  # rows, beyond which a factorisation outgrows the cache, and is worth sharing among threads


def of_real(rule: Rule) -> Rule:
    """A lowering rule that leaves complex and empty matrices to NumPy."""
    return lambda e, *xs, **params: (
        rule(e, *xs, **params) if all(x.dtype.kind != "c" and math.prod(x.shape) for x in xs) else None
    )


def _checked(e: Emitter, x: Lazy, factor: Lazy, dtype: np.dtype, message: str, on_failure: str) -> Lazy:
    """`x`, provided that the `factor` that it came from has no zero on its diagonal."""

    def check(x: Array, diagonal: Array) -> Array:
        return elimination.checked(x, [np.all(diagonal != 0, -1)[..., None]], message, on_failure)

    return e.cast(e.expand(check, x, e.diagonal(factor)), dtype)


def _factor(e: Emitter, a: Lazy) -> Lazy:
    """Cholesky's, by halves if it is large, so that most of the work is in products and solves that threads share."""
    if a.shape[-1] <= BLOCKED:
        return e.cholesky(a)
    first, last = slice(a.shape[-1] // 2), slice(a.shape[-1] // 2, None)
    top = _factor(e, e.index(a, (..., first, first)))
    right = e.substitute(top, e.expand(lambda a: a[..., last, first].mT, a), lower=True)
    bottom = _factor(e, e.expand(lambda a, right: a[..., last, last] - right.mT @ right, a, right))
    return e.expand(lambda p, q, r: np.block([[p.mT, q], [zeros(q.mT), r.mT]]).mT, top, right, bottom)


@of_real
def cholesky(e: Emitter, a: Lazy, on_failure: str = "raise") -> Lazy:
    if a.shape[-1] <= LARGEST:
        return e.expand(partial(elimination.cholesky, on_failure=on_failure), a)
    return _checked(e, factor := _factor(e, a), factor, a.dtype, INDEFINITE, on_failure)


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


def _signed_log(diagonal: Array, pivots: Array) -> list[Array]:
    flips = np.sum((diagonal < 0) ^ (pivots != np.arange(pivots.shape[-1])), -1)
    return [np.where(np.all(diagonal != 0, -1), 1.0 - 2 * (flips & 1), 0), np.sum(np.log(abs(diagonal)), -1)]


def _wide_slogdet(e: Emitter, a: Lazy) -> list[Lazy]:
    if a.shape[-1] <= BLOCKED:
        factors, pivots = e.lu(a)
        return e.expand(_signed_log, e.diagonal(factors), pivots)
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
