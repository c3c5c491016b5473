"""Standard forms for the distributions whose source will not do.

It may be compiled, or index with masks. Or it may take a short cut at one point, such as `abs(x)` at 0 or a shape of
0, where the value is right and the slope would not be.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.special as sp

from funcgrad.core.types import Array
from funcgrad.ops.arithmetic import patched
from funcgrad.scipy.replacements import Function
from funcgrad.scipy.stats import densities, standard
from funcgrad.scipy.stats.catalogue import define, derive
from funcgrad.scipy.stats.densities import LOG_ROOT_TWO_PI
from funcgrad.scipy.stats.standard import follow

for _name in ("norm", "t", "gamma", "beta", "lognorm", "expon"):
    _density = getattr(densities, _name)
    define(_name, logpdf=_density, pdf=lambda *a, f=_density, **kw: densities.exponential(f(*a, **kw)))
define(
    "norm",
    cdf=functools.partial(densities.normal_tail, sp.ndtr, 1),
    sf=functools.partial(densities.normal_tail, sp.ndtr, -1),
    logcdf=functools.partial(densities.normal_tail, sp.log_ndtr, 1),
    logsf=functools.partial(densities.normal_tail, sp.log_ndtr, -1),
)
define("t", _logpdf=densities.t)
define("beta", _logpdf=densities.beta)
define("erlang", _argcheck=lambda a: a > 0)
define("logistic", _logpdf=lambda x: sp.log_expit(x) + sp.log_expit(-x))
define("genlogistic", _logpdf=lambda x, c: np.log(c) + c * sp.log_expit(x) + sp.log_expit(-x))
define("cosine", _cdf=lambda x: 0.5 + (x + np.sin(x)) / (2 * np.pi), _sf=lambda x: 0.5 - (x + np.sin(x)) / (2 * np.pi))

derive(
    "beta betaprime cosine gennorm invgauss ncx2 ncf nct norminvgauss skewnorm pearson3 rice",
    _ppf=functools.partial(standard.implicit_quantile, "ppf"),
    _isf=functools.partial(standard.implicit_quantile, "isf"),
)
derive("genhyperbolic geninvgauss nct", _cdf=standard.lower_tail)
derive("genhyperbolic norminvgauss nct", _sf=standard.upper_tail)
derive("kappa4", _munp=standard.moment_by_quantiles)
derive("gompertz invgauss", _entropy=standard.entropy)
derive("dpareto_lognorm", **standard.LOG_TAILS)
derive(
    "tukeylambda",
    _cdf=lambda dist, x, lam: standard.inverted(dist, "cdf", _tukey_ppf, _tukey_sparsity, x, lam),
    _pdf=lambda dist, x, lam: 1 / _tukey_sparsity(follow(dist._cdf, x, lam), lam),
)


def _cauchy_ppf(q: Array) -> Array:
    return np.where(q < 0.5, -1 / np.tan(np.pi * q), 1 / np.tan(np.pi * (1 - q)))


def _cauchy_logpdf(x: Array) -> Array:
    return -math.log(math.pi) - patched(np.log1p(x * x), abs(x) > 1e100, lambda: 2 * np.log(abs(x)))


define("cauchy", _logpdf=_cauchy_logpdf, _ppf=_cauchy_ppf, _isf=lambda q: -_cauchy_ppf(q))


def _symmetric(name: str, half_tail: Function) -> None:
    """A distribution whose tail beyond `x >= 0` is `half_tail`. At 0 that has no slope, so the density gives it."""

    def cdf(dist: Any, x: Array, *shapes: Array) -> Array:
        beyond = half_tail(abs(x), *shapes)
        return patched(np.where(x > 0, 1 - beyond, beyond), x == 0, lambda: 0.5 + x * follow(dist._pdf, 0.0, *shapes))

    derive(name, _cdf=cdf, _sf=lambda dist, x, *shapes: cdf(dist, -x, *shapes))


_symmetric("gennorm", lambda x, beta: 0.5 * sp.gammaincc(1 / beta, x**beta))
_symmetric("dweibull", lambda x, c: 0.5 * np.exp(-(x**c)))


def _over(f: np.ufunc, coefficients: Sequence[float], c: Array, x: Array) -> Array:
    """`f(c * x) / c` for an `f` that passes through 0. It is smooth at `c = 0`, where a series takes over."""
    u = c * x
    return patched(f(u) / c, (abs(u) < 1e-2) | (c == 0), lambda: x * np.polyval(coefficients[::-1], u))


log1p_over = functools.partial(_over, np.log1p, [(-1) ** j / (j + 1) for j in range(10)])
expm1_over = functools.partial(_over, np.expm1, [1 / math.factorial(j + 1) for j in range(8)])


def _power_term(c: Array, log_tail: Array) -> Array:
    """`(1 + c) * log_tail`, which is 0 at the end of the support if the density is finite there."""
    return np.where((c == -1) & np.isinf(log_tail), 0, (1 + c) * log_tail)


def _genextreme_logpdf(x: Array, c: Array) -> Array:
    y = -log1p_over(-c, x)
    return np.where(y == np.inf, -np.inf, _power_term(-c, y) - np.exp(y))


def _kappa4_logcdf(x: Array, h: Array, k: Array) -> Array:
    return log1p_over(h, -np.exp(-log1p_over(-k, x)))


define(
    "genpareto",
    _logpdf=lambda x, c: -_power_term(c, log1p_over(c, x)),
    _cdf=lambda x, c: -np.expm1(-log1p_over(c, x)),
    _sf=lambda x, c: np.exp(-log1p_over(c, x)),
    _logsf=lambda x, c: -log1p_over(c, x),
    _ppf=lambda q, c: expm1_over(c, -np.log1p(-q)),
    _isf=lambda q, c: expm1_over(c, -np.log(q)),
)
define(
    "genextreme",
    _logpdf=_genextreme_logpdf,
    _logcdf=lambda x, c: -np.exp(-log1p_over(-c, x)),
    _ppf=lambda q, c: -expm1_over(c, np.log(-np.log(q))),
    _isf=lambda q, c: -expm1_over(c, np.log(-np.log1p(-q))),
)
define(
    "kappa4",
    _logpdf=lambda x, h, k: _power_term(-h, _kappa4_logcdf(x, h, k)) - _power_term(-k, log1p_over(-k, x)),
    _logcdf=_kappa4_logcdf,
    _ppf=lambda q, h, k: -expm1_over(k, np.log(-expm1_over(h, np.log(q)))),
)


def _tukey_ppf(q: Array, lam: Array) -> Array:
    return expm1_over(lam, np.log(q)) - expm1_over(lam, np.log1p(-q))


def _tukey_sparsity(q: Array, lam: Array) -> Array:
    return q ** (lam - 1) + (1 - q) ** (lam - 1)


def _pareto_stats(b: Array, moments: str = "mv") -> tuple[Array, ...]:
    return (
        np.where(b > 1, b / (b - 1), np.inf),
        np.where(b > 2, b / ((b - 1) ** 2 * (b - 2)), np.inf),
        np.where(b > 3, 2 * (b + 1) / (b - 3) * np.sqrt(1 - 2 / b), np.nan),
        np.where(b > 4, 6 * (b**3 + b**2 - 6 * b - 2) / (b * (b - 3) * (b - 4)), np.nan),
    )


def _dpareto_tail(side: int, x: Array, u: Array, s: Array, a: Array, b: Array) -> Array:
    z = (np.log(x) - u) / s
    upper, lower = (np.exp(sp.log_ndtr(-w) + (w * w - z * z) / 2) for w in (a * s - z, b * s + z))
    return sp.ndtr(side * z) - side * (b * upper - a * lower) / (a + b)


define("dpareto_lognorm", _cdf=functools.partial(_dpareto_tail, 1), _sf=functools.partial(_dpareto_tail, -1))
define("pareto", _stats=_pareto_stats)
define("kappa3", _sf=lambda x, a: -np.expm1(-np.log1p(a * x**-a) / a))


def _pearson3(of_normal: Function, of_gamma: Function) -> Function:
    def formula(x: Array, skew: Array) -> Array:
        shape = 4 / skew**2
        return np.where(abs(skew) < 1.6e-5, of_normal(x), of_gamma(shape, shape + 2 * x / skew, skew))

    return formula


def _gamma_tail(side: int, shape: Array, y: Array, skew: Array) -> Array:
    y = np.maximum(y, 0)
    return np.where(y > 0, np.where(side * skew > 0, sp.gammainc(shape, y), sp.gammaincc(shape, y)), side * skew < 0)


define(
    "pearson3",
    _logpdf=_pearson3(densities.norm, lambda shape, y, skew: densities.gamma(y, shape) + np.log(2 / abs(skew))),
    _cdf=_pearson3(sp.ndtr, functools.partial(_gamma_tail, 1)),
    _sf=_pearson3(lambda x: sp.ndtr(-x), functools.partial(_gamma_tail, -1)),
)

_LAGUERRE = sp.roots_laguerre(24)


def _skewnorm_cdf(x: Array, a: Array) -> Array:
    def thin_tail() -> Array:
        """The two terms cancel there. Their difference is the rest of Owen's integral, from `a` to infinity."""
        squares = np.expand_dims(a * a, -1) + 2 * _LAGUERRE[0] / np.expand_dims(x * x, -1)
        rest = np.sum(_LAGUERRE[1] / (np.sqrt(squares) * (1 + squares)), -1)
        return np.exp(-x * x * (1 + a * a) / 2) / (np.pi * x * x) * rest

    return patched(sp.ndtr(x) - 2 * sp.owens_t(x, a), (a > 0) & (a * x < -3), thin_tail)


define("skewnorm", _logpdf=lambda x, a: math.log(2) + densities.norm(x) + sp.log_ndtr(a * x), _cdf=_skewnorm_cdf)


def _fixed_if_infinite(x: Array) -> Array:
    return patched(x, np.isinf(x), lambda: np.sign(x) * np.inf)


def _log_normal_mass(a: Array, b: Array) -> Array:
    """The interval is mirrored into the left tail, where the distribution function keeps its digits."""
    a, b = _fixed_if_infinite(a), _fixed_if_infinite(b)
    low, high = sp.log_ndtr(np.where(a > 0, -b, a)), sp.log_ndtr(np.where(a > 0, -a, b))
    return high + np.where(low == -np.inf, 0, np.log(-np.expm1(low - high)))


def _truncnorm_logcdf(x: Array, a: Array, b: Array) -> Array:
    whole = _log_normal_mass(a, b)
    below = _log_normal_mass(a, x) - whole
    return np.where(below < -0.7, below, np.log1p(-np.exp(_log_normal_mass(x, b) - whole)))


def _truncnorm_ppf(q: Array, a: Array, b: Array) -> Array:
    """The mass is counted from the end that is nearer to its tail."""
    log_share = np.where(a < 0, np.log(q), np.log1p(-q)) + _log_normal_mass(a, b)
    end = np.where(a < 0, a, -b)
    log_below = np.where(np.isinf(end), log_share, np.logaddexp(sp.log_ndtr(end), log_share))
    return np.where(a < 0, 1, -1) * sp.ndtri_exp(log_below)


def _truncnorm_ends(a: Array, b: Array, power: int, center: Array = 0) -> Array:
    """The boundary term of an integration by parts."""
    whole = _log_normal_mass(a, b)
    low, high = (np.where(np.isinf(x), 0, (x - center) ** power * np.exp(densities.norm(x) - whole)) for x in (a, b))
    return low - high


def _truncnorm_stats(a: Array, b: Array, moments: str = "mv") -> tuple[Array, ...]:
    mean, central = _truncnorm_ends(a, b, 0), [1, 0]
    for n in (1, 2, 3):
        central.append(n * central[n - 1] - mean * central[n] + _truncnorm_ends(a, b, n, mean))
    return mean, central[2], central[3] / central[2] ** 1.5, central[4] / central[2] ** 2 - 3


define(
    "truncnorm",
    _logpdf=lambda x, a, b: densities.norm(x) - _log_normal_mass(a, b),
    _logcdf=_truncnorm_logcdf,
    _logsf=lambda x, a, b: _truncnorm_logcdf(-x, -b, -a),
    _ppf=_truncnorm_ppf,
    _isf=lambda q, a, b: -_truncnorm_ppf(q, -b, -a),
    _stats=_truncnorm_stats,
    _entropy=lambda a, b: LOG_ROOT_TWO_PI + 0.5 + _log_normal_mass(a, b) + _truncnorm_ends(a, b, 1) / 2,
)
