"""The normal distribution's tail and quantiles, without SciPy.

Each rests on one Chebyshev series, which is fitted on first use to the standard library's scalar functions.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.core.types import Array
from funcgrad.ops.random.formulas import F64, from_formula

_LOG_ROOT_2PI = math.log(2 * math.pi) / 2


def _series(f: Callable[[float], float], degrees: dict[int, int]) -> Callable[[Any, Any], Any]:
    """`(m, t) -> f(t)` for `t` from -1 to 1, as a polynomial whose degree depends on the size of a float."""

    @functools.cache
    def coefficients(degree: int) -> list[float]:
        chebyshev, values = np.polynomial.chebyshev, np.vectorize(f)
        rough = chebyshev.chebinterpolate(values, degree)
        rest = chebyshev.chebinterpolate(lambda t: values(t) - chebyshev.chebval(t, rough), degree)  # its rounding
        return chebyshev.cheb2poly(rough + rest).tolist()

    def evaluate(m: Any, t: Any) -> Any:
        """Horner's rule in t**4, as four chains that the processor can overlap."""
        terms, square = coefficients(degrees[t.dtype.itemsize]), t * t
        fourth = square * square
        a, b, c, d = (functools.reduce(lambda total, x: m.fma(total, fourth, x), terms[i::4][::-1]) for i in range(4))
        return m.fma(m.fma(d, t, c), square, m.fma(b, t, a))

    return evaluate


# w = -log(1 - x**2) runs from 0 to 37 for doubles, and t = _SCALE / (w + _OFFSET) - _SHIFT from 1 to -1.
_OFFSET = 11.0
_SCALE = 2 / (1 / _OFFSET - 1 / (_OFFSET + 37))
_SHIFT = _SCALE / _OFFSET - 1


def _half_width_over_mass(t: float) -> float:
    from statistics import NormalDist  # slow to import

    w = _SCALE / (t + _SHIFT) - _OFFSET
    x = math.sqrt(-math.expm1(-w))
    z = -NormalDist().inv_cdf(math.exp(-w) / (1 + x) / 2)
    return z / (math.erf(z / math.sqrt(2)) if x < 0.5 else x)


_half_width_series = _series(_half_width_over_mass, {4: 19, 8: 35})


def _half_width(m: Any, x: Any) -> Any:
    """`√2 erfinv(x)`, for `abs(x) < 1`: a standard normal lies within that of 0 with probability `x`."""
    return x * _half_width_series(m, _SCALE / (_OFFSET - m.log((1 - x) * (1 + x))) - _SHIFT)


def _scaled_tail(t: float) -> float:
    """`(z + 4) exp(z**2 / 2) P(Z > z)`, where `t = 8 / (z + 4) - 1`. It is smooth up to an infinite `z`."""
    z = 8 / (t + 1) - 4
    if z < 2:
        return (z + 4) * math.exp(z * z / 2) * math.erfc(z / math.sqrt(2)) / 2
    continued = functools.reduce(lambda rest, k: z + k / rest, range(200, 0, -1), z)  # Laplace's fraction
    return (z + 4) / continued / math.sqrt(2 * math.pi)


_tail_series = _series(_scaled_tail, {8: 23})


def _tail_ratio(m: Any, z: Any) -> Any:
    """`exp(z**2 / 2) P(Z > z)`, for `z >= 0`."""
    return _tail_series(m, 8 / (z + 4) - 1) / (z + 4)


def _log_tail(m: Any, z: Any) -> Any:
    """`log P(Z > z)`."""
    beyond = m.log(_tail_ratio(m, abs(z))) - z * z / 2
    return m.where(z < 0, m.log1p(-m.exp(beyond)), beyond)


def _tail_start(m: Any, log_mass: Any) -> Any:
    """The inverse of `_log_tail`. Far out it is Newton's method, from the first terms of the asymptotic series."""
    x = 1 - 2 * m.exp(log_mass)
    z = m.sqrt(-2 * log_mass - m.log(-4 * math.pi * log_mass))
    for _ in range(3):
        ratio = _tail_ratio(m, z)
        z = z + (m.log(ratio) - z * z / 2 - log_mass) * ratio * math.sqrt(2 * math.pi)
    return m.where(log_mass < -5, z, _half_width(m, m.where(x < 2.0**-53 - 1, 2.0**-53 - 1, x)))


def _hazard(z: Array, log_mass: Array) -> Array:
    return np.exp(-z * z / 2 - _LOG_ROOT_2PI - log_mass)


half_width = from_formula(
    "random.half_width",
    _half_width,
    lambda g, out: np.exp(out * out / 2 + _LOG_ROOT_2PI) / 2 * g,
    dtypes=lambda x: (x.dtype, x.dtype),
)
log_tail = from_formula(
    "random.log_tail", _log_tail, lambda g, out, x: -_hazard(x, out) * g, dtypes=lambda x: (F64, F64)
)
tail_start = from_formula(
    "random.tail_start", _tail_start, lambda g, out, x: -g / _hazard(out, x), dtypes=lambda x: (F64, F64)
)


def standard_normal(m: Any, fraction: Any) -> Any:
    """A normal entry from a uniform one, for use in other formulas."""
    return _half_width(m, 2 * fraction - 1)
