"""Standard forms for the discrete distributions that SciPy computes in compiled code."""

from typing import Any

import numpy as np
import scipy.special as sp

from funcgrad.core.types import Array
from funcgrad.scipy.stats import densities, series, standard
from funcgrad.scipy.stats.catalogue import define, derive
from funcgrad.scipy.stats.standard import follow, total

for _name in ("poisson", "binom", "nbinom"):
    _log, _mass = getattr(densities, _name), getattr(densities, f"{_name}_mass")
    define(_name, logpmf=_log, pmf=_mass, _logpmf=_log, _pmf=_mass)

define(
    "poisson",
    _cdf=lambda k, mu: sp.gammaincc(np.floor(k) + 1, mu),
    _sf=lambda k, mu: sp.gammainc(np.floor(k) + 1, mu),
)
define(
    "binom",
    _cdf=lambda k, n, p: sp.betainc(n - np.floor(k), np.floor(k) + 1, 1 - p),
    _sf=lambda k, n, p: sp.betainc(np.floor(k) + 1, n - np.floor(k), p),
)
define(
    "nbinom",
    _cdf=lambda k, n, p: sp.betainc(n, np.floor(k) + 1, p),
    _sf=lambda k, n, p: sp.betainc(np.floor(k) + 1, n, 1 - p),
    _stats=lambda n, p: (
        n * (1 - p) / p,
        n * (1 - p) / p**2,
        (2 - p) / np.sqrt(n * (1 - p)),
        (6 + p * p / (1 - p)) / n,
    ),
)
derive("nbinom hypergeom", **standard.LOG_TAILS)
derive("hypergeom", _pmf=lambda dist, *args: np.exp(follow(dist._logpmf, *args)))
derive("hypergeom zipfian", _cdf=standard.lower_sum, _sf=standard.upper_sum)
derive("poisson_binom", _cdf=standard.lower_sum)
derive("binom hypergeom", _entropy=standard.entropy)
derive("hypergeom zipfian nchypergeom_fisher", _stats=lambda *args, **kwargs: (None,) * 4)


def _skellam(k: Array, mu1: Array, mu2: Array) -> Array:
    bessel = sp.ive(abs(k), 2 * np.sqrt(mu1 * mu2))
    return np.log(bessel) + k / 2 * np.log(mu1 / mu2) - (np.sqrt(mu1) - np.sqrt(mu2)) ** 2


def _skellam_cdf(k: Array, mu1: Array, mu2: Array) -> Array:
    k = np.floor(k)
    below, above = 2 * np.maximum(-k, 1), 2 * np.maximum(k + 1, 1)
    return np.where(k < 0, series.ncx2_cdf(2 * mu2, below, 2 * mu1), series.ncx2_sf(2 * mu1, above, 2 * mu2))


define("skellam", _logpmf=_skellam, _cdf=_skellam_cdf)

_BERNOULLI = sp.bernoulli(16)[2::2] / sp.factorial(np.arange(2, 17, 2))


def _zeta(s: Array, start: int = 12) -> Array:
    """The Euler-Maclaurin sum, which has a slope in `s`, unlike `special.zeta`."""
    out, rising = sum(k**-s for k in map(float, range(1, start))) + start ** (1 - s) / (s - 1) + start**-s / 2, s
    for j, coefficient in enumerate(_BERNOULLI):
        out = out + coefficient * rising * start ** (-s - 2 * j - 1)
        rising = rising * (s + 2 * j + 1) * (s + 2 * j + 2)
    return out


define(
    "zipf",
    _logpmf=lambda k, a: -a * np.log(k) - np.log(_zeta(a)),
    _munp=lambda order, a: np.where(a > order + 1, _zeta(a - order) / _zeta(a), np.inf),
)
define("zipfian", _pmf=lambda k, a, n: k**-a / total(lambda j, a: j**-a, 1.0, n, a))


def _poisson_binom(k: Array, *chances: Array) -> Array:
    """The masses of all counts are built up one trial at a time."""
    chances = np.broadcast_arrays(*chances)
    masses, gap = np.ones((*chances[0].shape, 1)), np.zeros((*chances[0].shape, 1))
    for p in chances:
        masses = np.concatenate([masses * (1 - p[..., None]), gap], -1) + np.concatenate(
            [gap, masses * p[..., None]], -1
        )
    return np.sum(np.where(np.expand_dims(k, -1) == np.arange(len(chances) + 1), masses, 0), -1)


def _fisher(dist: Any, k: Array, *shapes: Array) -> Array:
    def log_weight(k: Array, size: Array, good: Array, drawn: Array, odds: Array) -> Array:
        ways = sp.gammaln(k + 1) + sp.gammaln(good - k + 1) + sp.gammaln(drawn - k + 1)
        return k * np.log(odds) - ways - sp.gammaln(size - good - drawn + k + 1)

    def ratio(j: Array, own: Array, *shapes: Array) -> Array:
        return np.exp(log_weight(j, *shapes) - own)

    sum_of_ratios = total(ratio, *follow(dist._get_support, *shapes), log_weight(k, *shapes), *shapes)
    return np.where(np.isinf(sum_of_ratios), 0, 1 / sum_of_ratios)


define("poisson_binom", _pmf=_poisson_binom)
derive("nchypergeom_fisher", _pmf=_fisher)
