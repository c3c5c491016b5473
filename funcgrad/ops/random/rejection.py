"""Draws that take several tries. Each entry has a seed, a Threefry key whose counter numbers its tries.

An invalid parameter is replaced before the loop, so that every loop ends.
"""

import functools
import math
from typing import Any

import numpy as np

from funcgrad.ops.random.formulas import F64, I64, U64, convert, from_formula
from funcgrad.ops.random.gamma_slope import log_gamma_slope
from funcgrad.ops.random.gaussian import standard_normal
from funcgrad.ops.random.threefry import bits_of_try, open_fraction

MAX_RATE = 1e18  # of a Poisson draw, which must fit an int64
_SMALL_RATE = 10.0


def _uniform(m: Any, seed: Any, count: Any) -> Any:
    return open_fraction(m, bits_of_try(m, seed, count))


def _below(m: Any, span: Any, seed: Any) -> Any:
    """An integer that is exactly uniform below `span`, where 0 stands for 2**64."""

    def attempt(_: Any, bits: Any, span: Any, seed: Any, count: Any) -> tuple[Any, ...]:
        rest = m.where(span > 0, m.divmod(bits, span)[1], bits)
        # The last run of `span` values is cut short by 2**64, and would favour small results.
        return bits - rest <= ~span + 1, rest, bits_of_try(m, seed, count), span, seed, count + 1

    return m.until(attempt, seed, seed, span, seed, seed & 0)[0]


def _log_gamma(m: Any, a: Any, seed: Any) -> Any:
    """The logarithm of a gamma draw, by Marsaglia and Tsang's method. It does not underflow at small shapes."""

    def attempt(_: Any, d: Any, seed: Any, count: Any) -> tuple[Any, ...]:
        z = standard_normal(m, _uniform(m, seed, count))
        step = z / m.sqrt(9 * d)
        log_cube = 3 * m.log1p(step)  # NaN below -1, which fails the test
        bound = z * z / 2 + d * (log_cube - step * (3 + step * (3 + step)))
        return m.log(_uniform(m, seed, count + 1)) < bound, log_cube, d, seed, count + 2

    d = m.where(a < 1, a + 1, a) - 1 / 3
    # Beyond 1e30 the spread is lost in rounding, and the test would be too.
    log_cube = m.until(attempt, d, m.where((a > 0) & (d < 1e30), d, 1e30), seed, seed & 0)[0]
    boost = m.where(
        a < 1, m.log(open_fraction(m, seed)) / a, 0.0
    )  # a draw of shape a + 1, times u**(1 / a), has shape a
    return m.where(a > 0, m.log(d) + log_cube + boost, np.nan)


def _poisson_by_inversion(m: Any, rate: Any, seed: Any) -> Any:
    def advance(k: Any, left: Any, mass: Any, rate: Any) -> tuple[Any, ...]:
        return (left <= mass) | (mass < 1e-17), k + 1, left - mass, mass * rate / (k + 2), rate

    return m.until(advance, rate * 0 - 1, open_fraction(m, seed), m.exp(-rate), rate)[0]


def _log_poisson_mass(m: Any, k: Any, rate: Any) -> Any:
    """By Stirling's series for (k + 8)!, arranged so that nothing large cancels."""
    n = k + 8
    series = functools.reduce(lambda total, c: total / (n * n) + c, (-1 / 1680, 1 / 1260, -1 / 360, 1 / 12), 1 / 1188)
    surplus = functools.reduce(lambda total, i: total * ((k + i) / rate), range(1, 9), 1 / m.sqrt(2 * math.pi * n))
    return (n - rate) - n * m.log1p((n - rate) / rate) - series / n + m.log(surplus)


def _poisson_by_rejection(m: Any, rate: Any, seed: Any) -> Any:
    """Hörmann's transformed rejection (PTRS), whose constants hold for rates from 10."""

    def attempt(_: Any, rate: Any, seed: Any, count: Any) -> tuple[Any, ...]:
        u, v = _uniform(m, seed, count) - 0.5, _uniform(m, seed, count + 1)
        b = 0.931 + 2.53 * m.sqrt(rate)
        a, edge = 0.02483 * b - 0.059, 0.5 - abs(u)
        k = m.rounded("floor", (2 * a / edge + b) * u + rate + 0.43)
        height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
        return (k >= 0) & (m.log(height) <= _log_poisson_mass(m, k, rate)), k, rate, seed, count + 2

    return m.until(attempt, rate, rate, seed, seed & 0)[0]


def _poisson(m: Any, rate: Any, seed: Any) -> Any:
    large = (rate >= _SMALL_RATE) & (rate <= MAX_RATE)
    few = _poisson_by_inversion(m, m.where((rate > 0) & (rate < _SMALL_RATE), rate, 0.0), seed)
    return convert(m.where(large, _poisson_by_rejection(m, m.where(large, rate, 1e6), seed), few), I64)


below = from_formula("random.below", _below, dtypes=lambda *_: (U64, U64, U64))
poisson = from_formula("random.poisson", _poisson, dtypes=lambda *_: (F64, U64, I64))
log_gamma = from_formula(
    "random.log_gamma",
    _log_gamma,
    lambda g, out, x: log_gamma_slope(x, out) * g,
    lambda g: None,
    dtypes=lambda *_: (F64, U64, F64),
)
