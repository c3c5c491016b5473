"""Standard forms that hold a series or an integral, taken over a fixed number of terms placed about its peak.

Unlike the Bessel and hypergeometric functions that SciPy uses, these have slopes in every shape. They also compile.
"""

import math

import numpy as np
import scipy.special as sp

from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.ops.casts import stop_gradient
from funcgrad.ops.domains import in_domain
from funcgrad.scipy import special
from funcgrad.scipy.replacements import Function
from funcgrad.scipy.stats import densities, standard
from funcgrad.scipy.stats.catalogue import define, derive
from funcgrad.scipy.stats.densities import LOG_ROOT_TWO_PI

_LEGENDRE = sp.roots_sh_legendre(48)
_TERMS = 128
_DEPTH = 40  # a term that is this many powers of e below the peak is lost in rounding


def _columns(*values: Array) -> list[Array]:
    return [np.expand_dims(x, -1) for x in values]


def _poisson_terms(rate: Array, peak: Array) -> tuple[Array, Array]:
    """Counts about `peak`, and their log weights. A wide peak is so smooth that every so many terms will do."""
    rate, peak = _columns(rate, stop_gradient(peak))
    stride = np.maximum(np.ceil(np.sqrt(peak) / 6), 1)
    j = np.maximum(np.floor(peak) - stride * (_TERMS * 3 // 8), 0) + stride * np.arange(_TERMS)
    return j, sp.xlogy(j, rate) - rate - sp.gammaln(j + 1) + np.log(stride)


def _noncentral(log_density: Function, cdf: Function, sf: Function, peak: Function) -> dict[str, Function]:
    """A Poisson mixture. The central functions take `x`, the count, and the shapes but for the last."""

    def logpdf(x: Array, df: Array, *rest: Array) -> Array:
        j, log_weights = _poisson_terms(rest[-1] / 2, peak(x, df, *rest))
        x, df, *others = _columns(x, df, *rest[:-1])
        return special.logsumexp(log_weights + log_density(x, j, df, *others), -1)

    def tail(central: Function, nearer: np.ufunc, x: Array, df: Array, *rest: Array) -> Array:
        j, log_weights = _poisson_terms(rest[-1] / 2, nearer(peak(x, df, *rest), rest[-1] / 2))
        x, df, *others = _columns(x, df, *rest[:-1])
        return np.sum(np.exp(log_weights) * central(x, j, df, *others), -1)

    return {"_logpdf": logpdf, "_cdf": lambda *a: tail(cdf, np.minimum, *a), "_sf": lambda *a: tail(sf, np.maximum, *a)}


def _positive_root(b: Array, c: Array) -> Array:
    """Of `j**2 + b * j = c`."""
    return (np.sqrt(b * b + 4 * c) - b) / 2


def _share(x: Array, dfn: Array, dfd: Array) -> Array:
    return dfn * x / (dfd + dfn * x)


_NCX2 = _noncentral(
    lambda x, j, df: densities.gamma(x, df / 2 + j, scale=2),
    lambda x, j, df: sp.gammainc(df / 2 + j, x / 2),
    lambda x, j, df: sp.gammaincc(df / 2 + j, x / 2),
    lambda x, df, nc: _positive_root(df / 2, nc * x / 4),
)
_NCF = _noncentral(
    lambda x, j, m, n: densities.beta(_share(x, m, n), m / 2 + j, n / 2) + np.log(m * n / (n + m * x) ** 2),
    lambda x, j, m, n: sp.betainc(m / 2 + j, n / 2, _share(x, m, n)),
    lambda x, j, m, n: sp.betainc(n / 2, m / 2 + j, n / (n + m * x)),
    lambda x, m, n, nc: _positive_root((m - nc * _share(x, m, n)) / 2, nc * _share(x, m, n) * (m + n) / 4),
)
ncx2_cdf, ncx2_sf = _NCX2["_cdf"], _NCX2["_sf"]


def _ncf_moment(order: int, dfn: Array, dfd: Array, nc: Array) -> Array:
    terms = (math.comb(order, j) * (nc / 2) ** j * sp.poch(dfn / 2 + j, order - j) for j in range(order + 1))
    return np.where(dfd > 2 * order, (dfd / dfn) ** order * sum(terms) / sp.poch(dfd / 2 - order, order), np.nan)


def _nct_moment(order: int, df: Array, nc: Array) -> Array:
    terms = (math.comb(order, j) * math.prod(range(1, j, 2)) * nc ** (order - j) for j in range(0, order + 1, 2))
    return np.where(df > order, (df / 2) ** (order / 2) * sum(terms) / sp.poch((df - order) / 2, order / 2), np.nan)


_STEP = 1 / 16
_GRID = np.arange(-5, 3.5, _STEP)


def _nct_logpdf(x: Array, df: Array, nc: Array) -> Array:
    """It holds the integral of `y**df * exp(-(y - shift)**2 / 2)`, taken by the trapezoid rule about its peak."""
    shift = nc * x / np.sqrt(df + x * x)
    shifts, powers = np.expand_dims(shift, -1), np.expand_dims(df + 1, -1)
    peak = stop_gradient(shifts + np.sqrt(shifts**2 + 4 * powers)) / 2
    width = stop_gradient(1 / np.sqrt(peak**2 + powers))
    log_y = np.log(peak) + width * np.sinh(_GRID)
    terms = powers * log_y - np.square(np.exp(log_y) - shifts) / 2 + np.log(_STEP * width * np.cosh(_GRID))
    at_no_shift = (df - 1) / 2 * math.log(2) + sp.gammaln((df + 1) / 2)
    return densities.t(x, df) + (shift**2 - nc**2) / 2 + special.logsumexp(terms, -1) - at_no_shift


define("ncx2", **_NCX2)
define("ncf", **_NCF, _munp=_ncf_moment)
define("nct", _logpdf=_nct_logpdf, _munp=_nct_moment)
derive("ncf nct genhyperbolic", _stats=lambda *args, **kwargs: (None,) * 4)
define("rice", _cdf=lambda x, b: ncx2_cdf(x * x, 2, b * b))


def _vonmises_logpdf(x: Array, kappa: Array) -> Array:
    return -2 * kappa * np.sin(x / 2) ** 2 - np.log(2 * np.pi * sp.i0e(kappa))


def _vonmises_cdf(x: Array, kappa: Array) -> Array:
    """Each whole turn adds 1. The rest is integrated from the mode, as far as the density is above rounding."""
    turns = np.round(x / (2 * np.pi))
    rest, reach = x - 2 * np.pi * turns, 14 / np.sqrt(kappa)
    rest = np.where(abs(rest) > reach, np.sign(rest) * reach, rest)
    heights = np.exp(_vonmises_logpdf(np.expand_dims(rest, -1) * _LEGENDRE[0], np.expand_dims(kappa, -1)))
    return turns + 0.5 + rest * np.sum(heights * _LEGENDRE[1], -1)


define("vonmises", _logpdf=_vonmises_logpdf, _cdf=_vonmises_cdf)


def _log_kv(v: Array, x: Array) -> Array:
    """For a traced order, it is half the integral of `exp(v * t - x * cosh(t))`, by the trapezoid rule."""
    if not is_traced(v):
        return np.log(sp.kve(v, x)) - x
    v, x = _columns(np.where(v < 0, -v, v), x)
    radius = np.hypot(v, x)
    before = np.minimum(np.arccosh(1 + _DEPTH * (radius + v) / x**2), _DEPTH / v + np.sqrt(2 * _DEPTH / v))
    step = stop_gradient(before + np.arccosh(1 + _DEPTH / radius)) / (_TERMS - 1)
    t = stop_gradient(np.arcsinh(v / x) - before) + step * np.arange(_TERMS)
    return special.logsumexp(v * t - x * np.cosh(t) + np.log(step / 2), -1)


def _geninvgauss_logpdf(x: Array, p: Array, b: Array) -> Array:
    return np.where(x > 0, (p - 1) * np.log(x) - b * (x + 1 / x) / 2 - math.log(2) - _log_kv(p, b), -np.inf)


def _genhyperbolic_logpdf(x: Array, p: Array, a: Array, b: Array) -> Array:
    gamma, radius = np.sqrt((a + b) * (a - b)), np.hypot(1, x)
    constant = p * np.log(gamma) - LOG_ROOT_TWO_PI - _log_kv(p, gamma)
    return constant + b * x + (p - 0.5) * np.log(radius / a) + _log_kv(p - 0.5, a * radius)


def _gausshyper_logpdf(x: Array, a: Array, b: Array, c: Array, z: Array) -> Array:
    def log_kernel(logit: Array, a: Array, b: Array, c: Array, z: Array) -> Array:
        return a * sp.log_expit(logit) + b * sp.log_expit(-logit) - c * np.log1p(z * sp.expit(logit))

    grid = np.linspace(-8, 8, 4 * _TERMS + 1)
    center, width = _columns(*map(stop_gradient, (np.log(a / b), np.sqrt(1 / a + 1 / b))))
    terms = log_kernel(center + width * np.sinh(grid), *_columns(a, b, c, z))
    log_area = special.logsumexp(terms + np.log(width * np.cosh(grid) * (grid[1] - grid[0])), -1)
    error = stop_gradient(log_area - sp.betaln(a, b) - np.log(sp.hyp2f1(*map(stop_gradient, (c, a, a + b, -z)))))
    log_area = in_domain(log_area, ~(abs(error) > 1e-8), "gausshyper cannot be normalised at such large shapes.")
    return sp.xlogy(a - 1, x) + sp.xlog1py(b - 1, -x) - c * np.log1p(z * x) - log_area


define("geninvgauss", _logpdf=_geninvgauss_logpdf)
define("genhyperbolic", _logpdf=_genhyperbolic_logpdf)
define("gausshyper", _logpdf=_gausshyper_logpdf)
define("geninvgauss", _munp=lambda order, p, b: np.exp(_log_kv(p + order, b) - _log_kv(p, b)))
derive("gausshyper", _munp=standard.raw_moment)
