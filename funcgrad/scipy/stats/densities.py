"""Log densities and log masses, with SciPy's arguments: -inf outside the support, NaN for invalid parameters."""

import math
from typing import Any

import numpy as np
import scipy.special as sp

from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array
from funcgrad.ops import student
from funcgrad.ops.arithmetic import patched
from funcgrad.ops.casts import cast
from funcgrad.ops.special import count
from funcgrad.scipy import special  # noqa: F401

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def doubles(*values: Any) -> list[Array]:
    return [cast(x, np.promote_types(x.dtype, float)) for x in map(array, values)]


def if_valid(out: Array, valid: Array) -> Array:
    """A product, so that the slope at invalid parameters is NaN too."""
    return out * np.where(valid, 1.0, np.nan)


def _within(support: Array, z: Array, inside: Array, valid: Array, outside: float = -np.inf) -> Array:
    return if_valid(np.where(support | ~valid | np.isnan(z), inside, outside), valid)


def norm(x: Any, loc: Any = 0, scale: Any = 1) -> Array:
    x, loc, scale = doubles(x, loc, scale)
    return if_valid(-0.5 * np.square((x - loc) / scale) - (LOG_ROOT_TWO_PI + np.log(scale)), scale > 0)


def normal_tail(integral: np.ufunc, side: int, x: Any, loc: Any = 0, scale: Any = 1) -> Array:
    x, loc, scale = doubles(x, loc, scale)
    z = side * (x - loc) / scale
    # An infinite limit stays where it is as the parameters move.
    return if_valid(integral(np.where(np.isinf(x), side * np.sign(x) * np.inf, z)), scale > 0)


def _t_constant(df: Array) -> Array:
    """For many degrees of freedom it is a series, since the slopes of its two terms are far larger than their sum."""

    def series() -> Array:
        r = 1 / df
        return -LOG_ROOT_TWO_PI - r * (1 / 4 - r * r * (1 / 24 - r * r * (1 / 20 - r * r * 17 / 112)))

    return patched(-sp.betaln(df / 2, 0.5) - 0.5 * np.log(df), df > 100, series)


def t(x: Any, df: Any, loc: Any = 0, scale: Any = 1) -> Array:
    x, df, loc, scale = doubles(x, df, loc, scale)
    spread = student.spread(np.square((x - loc) / scale), df)
    return if_valid(_t_constant(df) - np.log(scale) - 0.5 * spread, (df > 0) & (scale > 0))


def _power_is_positive(base: Array, exponent: Array) -> Array:
    """An end where the density is 0 counts as outside the support, or its slopes would be 0 times infinity."""
    return (base > 0) | ((base == 0) & (exponent <= 0))


def gamma(x: Any, a: Any, loc: Any = 0, scale: Any = 1) -> Array:
    x, a, loc, scale = doubles(x, a, loc, scale)
    z = (x - loc) / scale
    standard = sp.xlogy(a - 1, z) - z - sp.gammaln(a)
    return _within(_power_is_positive(z, a - 1), z, standard - np.log(scale), (a > 0) & (scale > 0))


def beta(x: Any, a: Any, b: Any, loc: Any = 0, scale: Any = 1) -> Array:
    x, a, b, loc, scale = doubles(x, a, b, loc, scale)
    z = (x - loc) / scale
    standard = sp.xlogy(a - 1, z) + sp.xlog1py(b - 1, -z) - sp.betaln(a, b)
    support = _power_is_positive(z, a - 1) & _power_is_positive(1 - z, b - 1)
    return _within(support, z, standard - np.log(scale), (a > 0) & (b > 0) & (scale > 0))


def lognorm(x: Any, s: Any, loc: Any = 0, scale: Any = 1) -> Array:
    x, s, loc, scale = doubles(x, s, loc, scale)
    shifted = x - loc
    z = shifted / scale
    log_density = -0.5 * np.square(np.log(z) / s) - np.log(s * shifted) - LOG_ROOT_TWO_PI
    return _within(z > 0, z, log_density, (s > 0) & (scale > 0))


def expon(x: Any, loc: Any = 0, scale: Any = 1) -> Array:
    x, loc, scale = doubles(x, loc, scale)
    z = (x - loc) / scale
    return _within(z >= 0, z, -z - np.log(scale), scale > 0)


def _is_count(k: Array) -> Array:
    return (k >= 0) & (np.floor(k) == k)


def exponential(log_density: Array) -> Array:
    """A density of 0 is flat, even where its logarithm is infinitely steep."""
    density = np.exp(log_density)
    return patched(density, density == 0, lambda: 0)[()]


def _split_power(base: Array, k: Array) -> tuple[Array, Array]:
    """`base**k` as a factor and the exponent that is left for a logarithm.

    A mass of 0 can have a slope at a `base` of 0, which a logarithm loses. So a low power of a small base is taken out.
    """
    taken = np.where((base < 1e-3) & (k > 0) & (k <= 8), k, 0)
    return patched(1.0, taken > 0, lambda: np.power(base, taken)), k - taken


def poisson(k: Any, mu: Any, loc: Any = 0) -> Array:
    k, mu, loc = doubles(k, mu, loc)
    k = count(k - loc)
    return _within(_is_count(k), k, sp.xlogy(k, mu) - sp.gammaln(k + 1) - mu, mu >= 0)


def poisson_mass(k: Any, mu: Any, loc: Any = 0) -> Array:
    k, mu, loc = doubles(k, mu, loc)
    k = count(k - loc)
    factor, rest = _split_power(mu, k)
    return _within(_is_count(k), k, factor * exponential(sp.xlogy(rest, mu) - sp.gammaln(k + 1) - mu), mu >= 0, 0)


def binom(k: Any, n: Any, p: Any, loc: Any = 0) -> Array:
    k, n, p, loc = doubles(k, n, p, loc)
    k, n = count(k - loc), count(n)
    ways = sp.gammaln(n + 1) - sp.gammaln(k + 1) - sp.gammaln(n - k + 1)
    log_mass = ways + sp.xlogy(k, p) + sp.xlog1py(n - k, -p)
    return _within(_is_count(k) & (k <= n), k, log_mass, _is_count(n) & (p >= 0) & (p <= 1))


def binom_mass(k: Any, n: Any, p: Any, loc: Any = 0) -> Array:
    k, n, p, loc = doubles(k, n, p, loc)
    k, n = count(k - loc), count(n)
    (first, wins), (second, losses) = _split_power(p, k), _split_power(1 - p, n - k)
    log_rest = sp.xlogy(wins, p) + sp.xlog1py(losses, -p) - sp.betaln(k + 1, n - k + 1) - np.log1p(n)
    mass = first * second * exponential(log_rest)
    return _within(_is_count(k) & (k <= n), k, mass, _is_count(n) & (p >= 0) & (p <= 1), 0)


def _nbinom_ways(k: Array, n: Array) -> Array:
    """The logarithm of the coefficient. A difference of `gammaln` would cancel at a large `n`."""
    return np.where(k == 0, 0, -sp.betaln(n, k) - np.log(k))


def nbinom(k: Any, n: Any, p: Any, loc: Any = 0) -> Array:
    k, n, p, loc = doubles(k, n, p, loc)
    k = count(k - loc)
    log_mass = _nbinom_ways(k, n) + n * np.log(p) + sp.xlog1py(k, -p)
    return _within(_is_count(k), k, log_mass, (n > 0) & (p > 0) & (p <= 1))


def nbinom_mass(k: Any, n: Any, p: Any, loc: Any = 0) -> Array:
    k, n, p, loc = doubles(k, n, p, loc)
    k = count(k - loc)
    factor, rest = _split_power(1 - p, k)
    mass = factor * exponential(_nbinom_ways(k, n) + n * np.log(p) + sp.xlog1py(rest, -p))
    return _within(_is_count(k), k, mass, (n > 0) & (p > 0) & (p <= 1), 0)
