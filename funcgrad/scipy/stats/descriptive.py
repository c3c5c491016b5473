"""Summaries of a sample, and the transformations that standardise one."""

import math
from typing import Any

import numpy as np
import scipy.special as sp
import scipy.stats

from funcgrad.core.errors import TracingError
from funcgrad.core.types import Array
from funcgrad.ops.domains import in_domain
from funcgrad.scipy.replacements import Function, replaces
from funcgrad.scipy.samples import floats
from funcgrad.scipy.stats.samples import Sample, samples, statistic
from funcgrad.scipy.stats.standard import follow, quietly

_Description = type(scipy.stats.describe([0.0, 1.0]))
_NORMAL_QUARTILE = float(sp.ndtri(0.75))


@statistic("a", "weights")
def gmean(a: Sample, weights: Sample | None = None) -> Array:
    return np.exp(a.average(np.log(a.x), weights))


def _power_mean(a: Sample, p: Any, weights: Sample | None) -> Array:
    return a.average(np.where(a.x < 0, np.nan, a.x) ** p, weights) ** (1 / p)


@statistic("a", "weights")
def hmean(a: Sample, weights: Sample | None = None) -> Array:
    return _power_mean(a, -1, weights)


@statistic("a", "weights")
def pmean(a: Sample, p: Any, weights: Sample | None = None) -> Array:
    if isinstance(p, int | float) and p == 0:
        return np.exp(a.average(np.log(a.x), weights))
    return _power_mean(a, in_domain(p, np.isfinite(p) & (p != 0), "pmean needs a finite p, and a plain 0."), weights)


@statistic("a")
def moment(a: Sample, order: Any = 1, center: Any = None) -> Any:
    if np.ndim(order):
        return np.stack([_moment(a, n, center) for n in order])
    return _moment(a, order, center)


def _moment(a: Sample, order: Any, center: Any) -> Array:
    if order != int(order):
        raise ValueError(f"the order of a moment must be a whole number, but it is {order}.")
    if center is None:
        return a.mean - a.mean if order == 1 else a.average(a.deviations ** int(order))
    return a.average((a.x - floats(center, a.x)[0]) ** int(order))


def _standardised_moment(a: Sample, order: int) -> Array:
    variance = a.variance()
    is_constant = variance <= np.square(np.finfo(variance.dtype).eps * a.mean)
    return np.where(is_constant, np.nan, a.average(a.deviations**order) / variance ** (order / 2))


def _skew(a: Sample, bias: bool) -> Array:
    out, n = _standardised_moment(a, 3), a.n
    return out if bias else np.where(n > 2, np.sqrt(n * (n - 1)) / (n - 2) * out, out)


def _excess(a: Sample, bias: bool) -> Array:
    out, n = _standardised_moment(a, 4) - 3, a.n
    return out if bias else np.where(n > 3, (n - 1) / ((n - 2) * (n - 3)) * ((n + 1) * out + 6), out)


@statistic("a")
def skew(a: Sample, bias: bool = True) -> Array:
    return _skew(a, bias)


@statistic("a")
def kurtosis(a: Sample, fisher: bool = True, bias: bool = True) -> Array:
    return _excess(a, bias) + (0 if fisher else 3)


@statistic("a")
def sem(a: Sample, ddof: int = 1) -> Array:
    return np.where(a.n > 1, np.sqrt(a.variance(ddof) / a.n), np.nan)


@statistic("a")
def variation(a: Sample, ddof: int = 0) -> Array:
    return np.sqrt(a.variance(ddof)) / a.mean * np.where(a.n < ddof, np.nan, 1).astype(a.n.dtype)


@statistic("a")
def gstd(a: Sample, ddof: int = 1) -> Array:
    return np.exp(np.sqrt(Sample(np.log(a.x), a.kept, ()).variance(ddof)))


@statistic("a")
def describe(a: Sample, ddof: int = 1, bias: bool = True) -> Any:
    low, high = (
        a.result(extreme(a.x if a.kept is None else np.where(a.kept, a.x, far), -1, keepdims=True))
        for extreme, far in ((np.min, np.inf), (np.max, -np.inf))
    )
    summaries = map(a.result, (a.mean, a.variance(ddof), _skew(a, bias), _excess(a, bias)))
    return _Description(np.int64(a.size) if a.kept is None else a.result(a.size), (low, high), *summaries)


def _unit(scale: Any, of_normal: float) -> Array:
    if isinstance(scale, str) and scale.lower() != "normal":
        raise ValueError(f"scale must be a number or 'normal', but it is {scale!r}.")
    return of_normal if isinstance(scale, str) else scale


@statistic("x")
def iqr(x: Sample, rng: Any = (25, 75), scale: Any = 1.0, interpolation: str = "linear") -> Array:
    low, high = (x.quantile(x.x, percent / 100, interpolation) for percent in sorted(rng))
    return (high - low) / _unit(scale, 2 * _NORMAL_QUARTILE)


@statistic("x")
def median_abs_deviation(x: Sample, center: Function | None = None, scale: Any = 1.0) -> Array:
    if center in (None, np.median, np.mean):
        middle = x.mean if center is np.mean else x.quantile(x.x, 0.5)
    elif x.kept is None:
        middle = follow(center, x.x, axis=-1)[..., None]
    else:
        raise TracingError("funcgrad follows median_abs_deviation with nan_policy='omit' about the median or the mean.")
    return x.quantile(abs(x.x - middle), 0.5) / _unit(scale, _NORMAL_QUARTILE)


@statistic("a")
def trim_mean(a: Sample, proportiontocut: float) -> Array:
    cut, rank = np.floor(proportiontocut * np.float64(1) * a.size), np.arange(a.x.shape[-1])
    ordered = np.sort(a.x if a.kept is None else np.where(a.kept, a.x, np.nan), -1)
    ordered = in_domain(ordered, 2 * cut <= a.size, "trim_mean cannot cut more than half from each end.")
    middle = np.broadcast_to((rank >= cut) & (rank < a.size - cut), ordered.shape)
    return np.where(a.sum(np.isnan(a.x)) > 0, np.nan, Sample(ordered, middle, ()).mean)


@statistic("pk", "qk")
def entropy(pk: Sample, qk: Sample | None = None, base: Any = None) -> Array:
    p = pk.x / pk.sum(pk.x)
    terms = sp.entr(p) if qk is None else sp.rel_entr(p, qk.x / qk.sum(qk.x))
    if base is None:
        return pk.sum(terms)
    return pk.sum(terms) / np.log(floats(in_domain(base, base > 0, "entropy needs a positive base."), p)[0])


def _resultant(a: Sample, high: Any, low: Any) -> tuple[Array, Array]:
    angles = a.x * (2 * math.pi / (high - low))
    return a.average(np.sin(angles)), a.average(np.cos(angles))


@statistic("samples")
def circmean(samples: Sample, high: Any = 2 * math.pi, low: Any = 0) -> Array:
    return (np.arctan2(*_resultant(samples, high, low)) * ((high - low) / (2 * math.pi)) - low) % (high - low) + low


@statistic("samples")
def circvar(samples: Sample, high: Any = 2 * math.pi, low: Any = 0) -> Array:
    return 1 - np.minimum(np.hypot(*_resultant(samples, high, low)), 1)


@statistic("samples")
def circstd(samples: Sample, high: Any = 2 * math.pi, low: Any = 0, normalize: bool = False) -> Array:
    spread = np.sqrt(-2 * np.log(np.minimum(np.hypot(*_resultant(samples, high, low)), 1)))
    return spread if normalize else spread * ((high - low) / (2 * math.pi))


@quietly
def _scores(scores: Any, compare: Any, axis: Any, ddof: int, nan_policy: str, same: bool) -> Array:
    scores, compare = floats(scores, compare)
    (sample,) = samples([compare], axis, nan_policy, keepdims=True, paired=True)
    mean, spread = sample.result(sample.mean), sample.result(np.sqrt(sample.variance(ddof)))
    undefined = np.isnan(scores) | (same & (spread <= abs(np.finfo(spread.dtype).eps * mean)))
    return np.where(undefined, np.nan, (scores - mean) / spread)


@replaces(scipy.stats.zmap)
def zmap(scores: Any, compare: Any, axis: Any = 0, ddof: int = 0, nan_policy: str = "propagate") -> Array:
    return _scores(scores, compare, axis, ddof, nan_policy, scores is compare)


@replaces(scipy.stats.zscore)
def zscore(a: Any, axis: Any = 0, ddof: int = 0, nan_policy: str = "propagate") -> Array:
    return _scores(a, a, axis, ddof, nan_policy, True)


@replaces(scipy.stats.gzscore)
def gzscore(a: Any, *, axis: Any = 0, ddof: int = 0, nan_policy: str = "propagate") -> Array:
    return zscore(np.log(*floats(a)), axis, ddof, nan_policy)


@statistic("a", "weights")
def expectile(a: Sample, alpha: Any = 0.5, weights: Sample | None = None) -> Array:
    """It is a weighted mean, whose weights depend only on which side of it each value lies."""
    alpha = in_domain(alpha, (alpha >= 0) & (alpha <= 1), "expectile needs an alpha between 0 and 1.")
    weight = np.where(True if a.kept is None else a.kept, np.ones_like(a.x) if weights is None else weights.x, 0)
    x, weight = np.sort(a.x, -1), np.take_along_axis(weight, np.argsort(a.x, -1), -1)
    mass, moment = (
        alpha * np.sum(y, -1, keepdims=True) + (1 - 2 * alpha) * np.cumsum(y, -1) for y in (weight, weight * x)
    )
    last_below = np.maximum(np.sum(moment > mass * x, -1, keepdims=True) - 1, 0)
    out = np.take_along_axis(moment / mass, last_below, -1)
    return np.where(alpha == 0, x[..., :1], np.where(alpha == 1, x[..., -1:], out))
