"""Correlation, regression and t-tests, with SciPy's result objects."""

from typing import Any

import numpy as np
import scipy.special as sp
import scipy.stats

from funcgrad.core.types import Array
from funcgrad.ops.casts import cast
from funcgrad.ops.domains import in_domain
from funcgrad.scipy.stats.samples import Sample, statistic

_EXAMPLE = [0.0, 1.0, 2.0], [0.0, 2.0, 1.0]
_Correlation, _Regression, _Test = (
    type(f(*_EXAMPLE)) for f in (scipy.stats.pearsonr, scipy.stats.linregress, scipy.stats.ttest_ind)
)
_SIDES = {"less": -1, "two-sided": 0, "greater": 1}


def _p_value(t: Array, df: Array, alternative: str) -> Array:
    if alternative not in _SIDES:
        raise ValueError(f"alternative must be 'less', 'two-sided' or 'greater', but it is {alternative!r}.")
    side = _SIDES[alternative]
    return cast(sp.stdtr(df, -side * t) if side else 2 * sp.stdtr(df, -abs(t)), t.dtype)


def _correlation(x: Sample, y: Sample, alternative: str) -> tuple[Array, Array]:
    r = x.average(x.deviations * y.deviations) / (np.sqrt(x.variance()) * np.sqrt(y.variance()))
    r = np.where(abs(r) > 1, np.sign(r), r)
    t = np.where(abs(r) == 1, np.sign(r) * np.inf, r * np.sqrt((x.n - 2) / ((1 - r) * (1 + r))))
    return r, _p_value(t, x.n - 2, alternative)


def _is_constant(x: Sample) -> Array:
    """A rounded mean can leave equal values a variance."""
    low, high = (x.x, x.x) if x.kept is None else (np.where(x.kept, x.x, far) for far in (np.inf, -np.inf))
    return np.min(low, -1, keepdims=True) == np.max(high, -1, keepdims=True)


@statistic("x", "y", paired=False)
def pearsonr(x: Sample, y: Sample, alternative: str = "two-sided") -> Any:
    if x.size != y.size or x.size < 2:
        raise ValueError(f"pearsonr needs samples of one length, at least 2, but they have {x.size} and {y.size}.")
    r, p = _correlation(x, y, alternative)
    r, p = (np.round(r), np.ones_like(r)) if x.size == 2 else (r, p)
    r, p = (x.result(np.where(_is_constant(x) | _is_constant(y) | np.isnan(r), np.nan, out)) for out in (r, p))
    return _Correlation(r, p, alternative=alternative, n=x.n, x=x.x, y=y.x, axis=-1)


@statistic("x", "y")
def linregress(x: Sample, y: Sample, alternative: str = "two-sided") -> Any:
    spread = in_domain(x.variance(), ~_is_constant(x) | (x.n < 2), "linregress needs values of x that differ.")
    slope = x.average(x.deviations * y.deviations) / spread
    r, p = _correlation(x, y, alternative)
    error = np.where(
        x.n == 2, 0, np.sqrt(x.average(np.square(y.deviations - slope * x.deviations)) / spread / (x.n - 2))
    )
    p = np.where(x.n == 2, _is_constant(y), p)
    fields = map(x.result, (slope, y.mean - slope * x.mean, r, p, error))
    return _Regression(*fields, intercept_stderr=x.result(error * np.sqrt(spread + x.mean**2)))


def _t_test(a: Sample, estimate: Array, null: Array, variance: Array, df: Array, alternative: str) -> Any:
    error = np.sqrt(variance)
    t = (estimate - null) / error
    t, p, df, error, estimate = map(a.result, np.broadcast_arrays(t, _p_value(t, df, alternative), df, error, estimate))
    return _Test(t, p, df=df, alternative=_SIDES[alternative], standard_error=error, estimate=estimate, xp=np)


@statistic("a", "popmean", paired=False)
def ttest_1samp(a: Sample, popmean: Sample, alternative: str = "two-sided") -> Any:
    if popmean.x.shape[-1] != 1:
        raise ValueError("ttest_1samp needs a popmean of length 1 along the axis.")
    return _t_test(a, a.mean, popmean.mean, a.variance(1) / a.n, a.size - 1, alternative)


@statistic("a", "b")
def ttest_rel(a: Sample, b: Sample, alternative: str = "two-sided") -> Any:
    change = Sample(a.x - b.x, a.kept, ())
    return _t_test(a, change.mean, 0, change.variance(1) / a.n, a.size - 1, alternative)


@statistic("a", "b", paired=False)
def ttest_ind(a: Sample, b: Sample, equal_var: bool = True, alternative: str = "two-sided") -> Any:
    if equal_var:
        df = a.n + b.n - 2
        variance = (a.n * a.variance() + b.n * b.variance()) / df * (1 / a.n + 1 / b.n)
    else:
        first, second = a.variance(1) / a.n, b.variance(1) / b.n
        variance = first + second
        df = np.where(variance == 0, 1, variance**2 / (first**2 / (a.n - 1) + second**2 / (b.n - 1)))
    return _t_test(a, a.mean - b.mean, 0, variance, df, alternative)
