"""The polynomial functions of NumPy's main namespace, whose coefficients start at the highest power."""

import operator
from typing import Any

import numpy as np

from funcgrad.core.errors import ShapeError
from funcgrad.core.tracer import innermost, is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.operands import array, operand, promoted
from funcgrad.numpy.routines.linear_algebra.eigenvalues import known_real
from funcgrad.ops.casts import cast
from funcgrad.ops.domains import in_domain


def _coefficients(p: Any) -> Array:
    if isinstance(p, np.poly1d):  # the result would be one too
        dispatch.refuse("arithmetic with an np.poly1d")
    p = np.atleast_1d(array(p))
    if p.ndim != 1:
        raise ShapeError(f"A polynomial's coefficients must have one axis, but these have shape {p.shape}.")
    return p


def _untrimmed(p: Array, ok: Array, name: str) -> Array:
    """NumPy drops zeros at the end of a polynomial, and their slopes would go with them."""
    return in_domain(p, ok, f"np.{name} would trim a traced coefficient that is 0. Slice it off, or use np.convolve.")


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Array:
    x = _coefficients(x) if isinstance(x, np.poly1d) else array(x)
    out = np.zeros(x.shape, x.dtype)
    for coefficient in array(p):
        out = out * x + coefficient
    return out


@implements(np.vander)
def vander(x: Any, N: int | None = None, increasing: bool = False) -> Array:
    x = array(x)
    if x.ndim != 1:
        raise ShapeError(f"vander needs one axis, but got shape {x.shape}.")
    x, count = cast(x, np.promote_types(x.dtype, int)), len(x) if N is None else operator.index(N)
    columns = [np.ones_like(x)]
    for _ in range(count - 1):
        columns.append(columns[-1] * x)
    return np.stack(columns if increasing else columns[::-1], 1)[:, :count]


def _aligned(a1: Any, a2: Any) -> list[Array]:
    pair = _coefficients(a1), _coefficients(a2)
    return [np.pad(p, (max(map(len, pair)) - len(p), 0)) for p in pair]


implements(np.polyadd)(lambda a1, a2: np.add(*_aligned(a1, a2)))
implements(np.polysub)(lambda a1, a2: np.subtract(*_aligned(a1, a2)))


@implements(np.polymul)
def polymul(a1: Any, a2: Any) -> Array:
    pair = _coefficients(a1), _coefficients(a2)
    p, q = (_untrimmed(p, p[0] != 0, "polymul") if is_traced(p) else np.poly1d(p).coeffs for p in pair)
    return np.convolve(p, q)


@implements(np.polydiv)
def polydiv(u: Any, v: Any) -> tuple[Array, Array]:
    rest, v = promoted((_coefficients(u) + 0.0, _coefficients(v) + 0.0))
    quotient = []
    while len(rest) >= len(v):
        quotient.append(rest[0] / v[0])
        rest = (rest - np.pad(quotient[-1] * v, (0, len(rest) - len(v))))[1:]
    if len(rest) > 1:
        rest = _untrimmed(rest, ~(abs(rest[0]) <= 1e-8), "polydiv")
    return np.stack(quotient) if quotient else np.zeros(1, v.dtype), rest if len(rest) else np.zeros(1, v.dtype)


@implements(np.polyder)
def polyder(p: Any, m: int = 1) -> Array:
    if m < 0:
        raise ValueError("Order of derivative must be positive (see polyint)")
    p = _coefficients(p)
    for _ in range(int(m)):
        p = p[:-1] * np.arange(len(p) - 1, 0, -1)
    return p


@implements(np.polyint)
def polyint(p: Any, m: int = 1, k: Any = None) -> Array:
    p, constants = _coefficients(p), _coefficients(0.0 if k is None else k)
    if m < 0 or (len(constants) != 1 and len(constants) < m):
        raise ValueError("polyint needs an order m of at least 0, and one constant or m of them.")
    for i in range(int(m)):
        p = np.concatenate([p / np.arange(len(p), 0, -1), constants[i % len(constants), None]])
    return p


@implements(np.roots)
def roots(p: Any) -> Array:
    p = _coefficients(p)
    p = _untrimmed(p, (p[0] != 0) & (p[-1] != 0), "roots")
    if len(p) == 1:
        return np.zeros(0)
    first_row = -p[None, 1:] / p[0]
    found = np.linalg.eigvals(np.concatenate([first_row, np.eye(len(p) - 2, len(p) - 1, dtype=first_row.dtype)]))
    return np.real(found) if first_row.dtype.kind == "f" and known_real(found) else found


@implements(np.poly)
def poly(seq_of_zeros: Any) -> Array:
    given = np.atleast_1d(array(seq_of_zeros))
    zeros = np.linalg.eigvals(given) if given.ndim == 2 else _coefficients(given + 0.0)
    out = np.ones(1, zeros.dtype)
    for zero in zeros:
        out = np.pad(out, (0, 1)) - zero * np.pad(out, (1, 0))
    known = innermost(zeros)
    paired = not is_traced(known) and np.array_equal(np.sort(known), np.sort(known.conj()))
    return np.real(out) if paired or given.dtype.kind != "c" else out


@implements(np.polyfit)
def polyfit(
    x: Any, y: Any, deg: int, rcond: float | None = None, full: bool = False, w: Any = None, cov: Any = False
) -> Any:
    x, y, order = array(x) + 0.0, array(y) + 0.0, int(deg) + 1
    if order < 1:
        raise ValueError("expected deg >= 0")
    if x.ndim != 1 or not x.size or y.ndim not in (1, 2) or len(x) != len(y):
        raise TypeError(f"polyfit needs a vector x and a row of y for each entry, but got {x.shape} and {y.shape}.")
    rcond = len(x) * np.finfo(x.dtype).eps if rcond is None else rcond
    design = vander(x, order)
    if w is not None:
        if (w := operand(w) + 0.0).shape != x.shape:
            raise TypeError(f"polyfit needs a weight for each entry of x, but got {w.shape} and {x.shape}.")
        design, y = design * w[:, None], (y.T * w).T
    scale = np.sqrt(np.sum(design * design, 0))  # columns of like size keep the problem well conditioned
    design = design / scale
    scaled, residuals, rank, singular_values = np.linalg.lstsq(design, y, rcond)
    fit = (scaled.T / scale).T
    if full or not cov:
        return (fit, residuals, rank, singular_values, rcond) if full else fit
    covariance = np.linalg.inv(design.T @ design) / np.outer(scale, scale)
    if cov != "unscaled" and len(x) <= order:
        raise ValueError("the number of data points must exceed order to scale the covariance matrix")
    variance = 1 if cov == "unscaled" else residuals / (len(x) - order)
    return fit, (covariance if y.ndim == 1 else covariance[:, :, None]) * variance
