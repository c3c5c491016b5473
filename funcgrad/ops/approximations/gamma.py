"""The gamma and beta families. A small argument is reduced to [1, 2], and a large one takes Stirling's series."""

import functools
import math
from typing import Any

import numpy as np

from funcgrad.core.lowering import Entry, Maths
from funcgrad.ops.approximations import tables
from funcgrad.ops.approximations.parts import fitted, in_doubles, or_scipy

SHORT_STEP = 2e-4  # of the distance to a pole: over a shorter step, two values of psi share too many digits
LARGE_SHAPE = 1000
_FAR = 8
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_LONGEST_PRODUCT = 36
_ZETA_TERMS = 9  # that are added one by one, right of 0
_FAR_LEFT = -20
_LOW_ORDER = 6


def _is_positive(x: Entry) -> Entry:
    return (x > 0) & (x < np.inf)


def _reduced(m: Maths, x: Entry) -> tuple[Entry, Entry, Entry]:
    """`(t, p, dp/dx)` with gamma(x) = p gamma(1 + t), for x from 1 to `_FAR`. Below 1, t is x and p is 1."""
    product, slope = x.like(1), x.like(0)
    for k in range(1, _FAR - 1):
        slope = m.where(x >= k + 1, m.fma(slope, x - k, product), slope)
        product = m.where(x >= k + 1, product * (x - k), product)
    return x - m.rounded("floor", x), product, slope


def _log_gamma_after_one(m: Maths, t: Entry) -> Entry:
    return t * (t - 1) * fitted(m, tables.GAMMALN, t)


def _stirling(m: Maths, x: Entry) -> Entry:
    """What Stirling's formula lacks of gammaln."""
    r = 1 / x
    return r * fitted(m, tables.STIRLING, r * r)


def _gammaln(m: Maths, x: Entry) -> Entry:
    t, product, _ = _reduced(m, x)
    log = m.log(m.where((x < 1) | (x >= _FAR), x, product))
    far = m.fma(x - 0.5, log - 1, _stirling(m, x) + (_LOG_ROOT_TWO_PI - 0.5))
    return m.where(x < _FAR, _log_gamma_after_one(m, t) + m.where(x < 1, -log, log), far)


@in_doubles
def gammaln(m: Maths, x: Entry) -> Entry:
    return or_scipy(m, _is_positive(x), _gammaln(m, x), "gammaln", x)


@in_doubles
def loggamma(m: Maths, x: Entry) -> Entry:
    return or_scipy(m, _is_positive(x), _gammaln(m, x), "loggamma", x)


@in_doubles
def gamma(m: Maths, x: Entry) -> Entry:
    """By a product, so that factorials are exact."""
    usual = (x > 0) & (x < _LONGEST_PRODUCT)
    first = m.exp(_log_gamma_after_one(m, x - m.rounded("floor", x))) / m.where(x < 1, x, 1)
    _, out = m.iterate(lambda k, _: k > 1, lambda k, out: (k - 1, out * k), m.where(usual, x - 1, 0), first)
    return or_scipy(m, usual, out, "gamma", x)


@in_doubles
def psi(m: Maths, x: Entry) -> Entry:
    t, product, slope = _reduced(m, x)
    outer = (x < 1) | (x >= _FAR)
    r = m.where(outer, -1, slope) / m.where(outer, x, product)
    near = m.fma(t - tables.PSI_ROOT[0] - tables.PSI_ROOT[1], fitted(m, tables.PSI, t), r)
    far = m.log(x) + r * (0.5 - r * fitted(m, tables.PSI_FAR, r * r))
    return or_scipy(m, x > 0, m.where(x < _FAR, near, far), "psi", x)


def _betaln(m: Maths, a: Entry, b: Entry) -> Entry:
    """Where one argument is large, the leading terms of two of the logarithms are cancelled by algebra."""
    small, large, both = m.minimum(a, b), m.maximum(a, b), a + b
    far = _stirling(m, large) - _stirling(m, both) + small * (1 - m.log(both)) - (large - 0.5) * m.log1p(small / large)
    return _gammaln(m, small) + m.patched(far, large < _FAR, lambda: _gammaln(m, large) - _gammaln(m, both))


@in_doubles
def betaln(m: Maths, a: Entry, b: Entry) -> Entry:
    return or_scipy(m, (a > 0) & (b > 0) & (a + b < 1e300), _betaln(m, a, b), "betaln", a, b)


def _power(m: Maths, x: Entry, s: Entry) -> Entry:
    """x**-s. The low whole orders of polygamma are products, even if the order is known only when the program runs."""
    if s.constant is not None:
        return m.power(x, s.like(-s.constant))
    product = functools.reduce(lambda product, k: product * m.where(s > k, x, 1), range(1, _LOW_ORDER), x)
    is_low = (s >= 1) & (s <= _LOW_ORDER) & m.rounded("floor", s).equals(s)
    return m.patched(1 / product, ~is_low, lambda: m.power(x, -s))


def _zeta_tail(m: Maths, s: Entry, q: Entry) -> Entry:
    """The sum of (q + k)**-s by the Euler-Maclaurin formula, for q of at least `_ZETA_TERMS`."""
    order: Any = s if s.constant is None else s.constant
    r, series = 1 / q, q.like(0)
    for j, ratio in reversed([*enumerate(tables.BERNOULLI)]):
        series = m.fma(series, r * r * ((order + 2 * j + 1) * (order + 2 * j + 2)), ratio)
    leading = _power(m, q, s - 1 if s.constant is None else s.like(order - 1))
    return m.where(leading.equals(0), 0, leading * (1 / (s - 1) + r * m.fma(r * s, series, 0.5)))


@in_doubles
def zeta(m: Maths, s: Entry, q: Entry) -> Entry:
    """Hurwitz's. Far left of 0, the terms up to `_FAR_LEFT` are the difference of two tails."""
    whole = m.rounded("rint", q)
    left = q < _FAR_LEFT
    start = m.where(left, (q - whole) + _FAR_LEFT, q)
    count, total = m.iterate(
        lambda k, _: (k < _ZETA_TERMS) | (start + k < _ZETA_TERMS),
        lambda k, total: (k + 1, total + _power(m, start + k, s)),
        q.like(0),
        q.like(0),
    )
    total = total + _zeta_tail(m, s, start + count)
    sign = 1 - 2 * (s - 2 * m.rounded("floor", 0.5 * s))
    total = m.patched(total, left, lambda: total + sign * (_zeta_tail(m, s, 1 - start) - _zeta_tail(m, s, 1 - q)))
    total = m.where((q < 0) & (m.rounded("floor", s) < s), np.nan, total)
    total = m.where(s.equals(1) | ((q <= 0) & q.equals(whole)), np.inf, total)
    return m.where(s < 1, np.nan, total)


def polygamma(m: Maths, x: Entry, *, order: int) -> Entry:
    return (-1.0) ** (order + 1) * math.factorial(order) * zeta(m, x.like(order + 1), x) if order else psi(m, x)


def psi_difference(m: Maths, x: Entry, step: Entry, *, order: int) -> Entry:
    """As `gammas.psi_difference`. A pair of values is a loop, which halves the code."""
    mirrored = (x < 0.5) & (x + step < 0.5) & m.rounded("floor", step).equals(step) & (m.minimum(x, x + step) <= 0)
    x = m.where(mirrored, 1 - x - step, x)

    def pair(order: int, first: Entry, second: Entry, sign: int) -> Entry:
        def add(k: Entry, total: Entry) -> tuple[Entry, Entry]:
            return k + 1, sign * total + polygamma(m, m.where(k < 1, first, second), order=order)

        return m.iterate(lambda k, _: k < 2, add, x.like(0), x.like(0))[1]

    short = (abs(step) < SHORT_STEP * m.where(x > 0, x, abs(x - m.rounded("rint", x)))) & ~step.equals(0)
    low, high = (m.fma(step, 0.5 + side * math.sqrt(1 / 12), x) for side in (-1, 1))  # Gauss's nodes
    out = m.patched(pair(order, x, x + step, -1), short, lambda: 0.5 * step * pair(order + 1, low, high, 1))
    return out if order % 2 else m.where(mirrored, -out, out)


def _log_gamma_density(m: Maths, a: Entry, x: Entry) -> Entry:
    def by_stirling() -> Entry:
        n = a - 1
        log_ratio = m.where(x < n / 2, m.log(x) - m.log(n), m.log1p((x - n) / n))
        out = n * log_ratio - (x - n) - 0.5 * m.log(n) - _LOG_ROOT_TWO_PI - _stirling(m, n)
        return m.where(a.equals(np.inf), -np.inf, out)

    out = (a - 1) * m.log(m.where(a.equals(1), 1, x)) - x - gammaln(m, a)
    return m.where(x.equals(np.inf), -np.inf, m.patched(out, a > LARGE_SHAPE, by_stirling))


def gamma_density(m: Maths, a: Entry, x: Entry) -> Entry:
    return m.where(x < 0, np.nan, m.exp(_log_gamma_density(m, a, x)))


def beta_density(m: Maths, a: Entry, b: Entry, x: Entry) -> Entry:
    """As `gammas.log_beta_density`."""
    n, of_gamma = a + b, functools.partial(_log_gamma_density, m)
    out = (a - 1) * m.log(m.where(a.equals(1), 1, x)) + (b - 1) * m.log1p(-m.where(b.equals(1), 0, x)) - betaln(m, a, b)
    out = m.patched(
        out, n > LARGE_SHAPE, lambda: m.log(n) - of_gamma(n, n) + of_gamma(a, n * x) + of_gamma(b, n * (1 - x))
    )
    return m.where((x < 0) | (x > 1), np.nan, m.exp(out))
