"""How a gamma draw moves with its shape, if its quantile stays the same: implicit reparameterisation.

With `f` the density of `y = log x`, `dy/da` is the integral of `(s - ψ(a)) f(s) / f(y)` over `s > y`, or minus that
over `s < y`. It is written in NumPy, so it has native code and derivatives of its own.
"""

import functools

import numpy as np

from funcgrad.core.types import Array
from funcgrad.ops.casts import stop_gradient

_DEPTH = 32.0  # the integral stops where the density has fallen by exp(-_DEPTH)
_NEARLY_NORMAL = 1e10  # beyond this shape, `x = a + z √a` is more accurate than the integral, whose terms cancel


@functools.cache
def _gauss_legendre() -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.legendre.leggauss(24)
    return (nodes + 1) / 2, weights / 2


def _digamma(a: Array) -> Array:
    """For `a >= 2`: eight steps of the recurrence, and then the asymptotic series."""
    r = 1 / (a + 8)
    series = functools.reduce(lambda total, c: total * (r * r) + c, (-1 / 240, 1 / 252, -1 / 120, 1 / 12), 1 / 132)
    return -np.log(r) - r * (0.5 + r * series) - sum(1 / (a + i) for i in range(8))


def _reach(a: Array, x: Array, side: Array) -> Array:
    """How far from `log x` the integral goes: the root of a parabola, refined by Newton's method."""
    gap = abs(x - a)
    w = side * 2 * _DEPTH / (gap + np.sqrt(gap * gap + 2 * _DEPTH * x))
    for _ in range(2):
        rise = x * np.expm1(w)
        w = w - (rise - a * w - _DEPTH) / (rise + (x - a))
    return w


def _by_quadrature(a: Array, y: Array, x: Array, digamma: Array) -> Array:
    """The integral away from the mode, where the density only falls. `a` is at least 3."""
    reach = _reach(stop_gradient(a), stop_gradient(x), np.where(x > a, 1.0, -1.0))
    nodes, weights = (np.reshape(v, (-1, *(1,) * np.ndim(reach))) for v in _gauss_legendre())
    w = reach * nodes
    return reach * np.sum(weights * (y - digamma + w) * np.exp(a * w - x * np.expm1(w)), 0)


def log_gamma_slope(a: Array, y: Array) -> Array:
    """`dy/da`, where `y` is the logarithm of a draw of shape `a`."""
    x, digamma = np.exp(y), _digamma(a + 3)
    slope = _by_quadrature(a + 3, y, x, digamma)
    for shape in a + 2, a + 1, a:  # down the recurrence P(a, x) = P(a + 1, x) + x**a exp(-x) / Γ(a + 1)
        slope = (digamma - y + x * slope) / shape
        digamma = digamma - 1 / shape
    return np.where(a > _NEARLY_NORMAL, (1 - (y - np.log(a)) / 2) / a, slope)[()]
