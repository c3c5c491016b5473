"""The error function and its kin. Each tail is a Gaussian times `erfcx`, which one polynomial gives for x >= 0."""

import math

import numpy as np

from funcgrad.core.lowering import Entry, Maths
from funcgrad.ops.approximations import tables
from funcgrad.ops.approximations.parts import fitted, in_doubles, or_scipy

_ROOT_HALF = math.sqrt(0.5)


def _erfcx(m: Maths, x: Entry) -> Entry:
    """Of abs(x)."""
    r = 1 / (abs(x) + 4)
    return r * fitted(m, tables.ERFCX_SINGLE if x.dtype == np.float32 else tables.ERFCX, r)


def _exp_square(m: Maths, x: Entry, scale: float) -> Entry:
    """exp(scale x²), for a power of two. The square's rounding error would be magnified, so it is put back."""
    x = m.minimum(abs(x), x.like(40))
    return m.exp(scale * (x * x)) * m.fma(m.product_error(x, x), scale, 1)


def erf(m: Maths, x: Entry) -> Entry:
    near = x * fitted(m, tables.ERF_SINGLE if x.dtype == np.float32 else tables.ERF, x * x)
    return m.where(abs(x) < 1, near, m.copysign(1 - m.decay(x * x) * _erfcx(m, x), x))


def erfc(m: Maths, x: Entry) -> Entry:
    tail = m.where(x.equals(0), 1, _exp_square(m, x, -1) * _erfcx(m, x))
    return m.where(x < 0, 2 - tail, tail)


def erfcx(m: Maths, x: Entry) -> Entry:
    right = m.where(x.equals(0), 1, _erfcx(m, x))
    return m.patched(right, x < 0, lambda: 2 * _exp_square(m, x, 1) - right)


def _normal_tail(m: Maths, x: Entry) -> Entry:
    return m.where(x.equals(0), 0.5, 0.5 * _erfcx(m, _ROOT_HALF * x) * _exp_square(m, x, -0.5))


def ndtr(m: Maths, x: Entry) -> Entry:
    tail = _normal_tail(m, x)
    return m.where(x > 0, 1 - tail, tail)


def log_ndtr(m: Maths, x: Entry) -> Entry:
    left = m.log(0.5 * _erfcx(m, _ROOT_HALF * x)) - 0.5 * x * x
    return m.where(x > 0, m.log1p(-_normal_tail(m, x)), left)


def _inverse(m: Maths, x: Entry, gap: Entry, scale: float, name: str, argument: Entry) -> Entry:
    """`scale * erfinv(x)`, given `gap`, which is 1 - x² without cancellation."""
    w = -m.log(gap)

    def tail() -> Entry:
        out = scale * x * fitted(m, tables.ERFINV_TAIL, m.sqrt(w))
        return or_scipy(m, w < tables.ERFINV_TAIL[1] ** 2, out, name, argument)

    return m.patched(scale * x * fitted(m, tables.ERFINV, w), ~(w < tables.ERFINV[1]), tail)


@in_doubles
def erfinv(m: Maths, x: Entry) -> Entry:
    return _inverse(m, x, (1 - x) * (1 + x), 1, "erfinv", x)


@in_doubles
def erfcinv(m: Maths, p: Entry) -> Entry:
    return _inverse(m, 1 - p, p * (2 - p), 1, "erfcinv", p)


@in_doubles
def ndtri(m: Maths, p: Entry) -> Entry:
    return _inverse(m, 2 * p - 1, 4 * p * (1 - p), math.sqrt(2), "ndtri", p)
