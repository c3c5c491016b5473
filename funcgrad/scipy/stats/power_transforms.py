"""The power transformations of Box and Cox and of Yeo and Johnson, and their most likely powers."""

from typing import Any

import numpy as np
import scipy.stats

from funcgrad.control.root import root
from funcgrad.core.errors import TracingError
from funcgrad.core.types import Array
from funcgrad.ops.casts import cast
from funcgrad.ops.domains import in_domain
from funcgrad.scipy.replacements import Function, replaces
from funcgrad.scipy.samples import floats
from funcgrad.scipy.stats.formulas import expm1_over
from funcgrad.scipy.stats.samples import Sample, statistic
from funcgrad.scipy.stats.standard import quietly
from funcgrad.transforms.reverse import grad


def _box_cox(x: Array, power: Array) -> tuple[Array, Array]:
    """The transformed values, and the logarithms whose multiple by `power - 1` is that of the Jacobian."""
    return expm1_over(power, np.log(x)), np.log(x)


def _yeo_johnson(x: Array, power: Array) -> tuple[Array, Array]:
    logs = np.where(x >= 0, np.log1p(x), -np.log1p(-x))
    return expm1_over(np.where(x >= 0, power, power - 2), logs), logs


def _log_likelihood(transform: Function, power: Any, data: Sample) -> Array:
    power = floats(power, data.x)[0]
    transformed, logs = transform(data.x, power)
    if transform is _box_cox:  # about the geometric mean, the variance neither overflows nor cancels
        spread = Sample(expm1_over(power, logs - data.average(logs)), data.kept, ()).variance()
        return -data.sum(logs) - data.n / 2 * np.log(spread)
    return (power - 1) * data.sum(logs) - data.n / 2 * np.log(Sample(transformed, data.kept, ()).variance())


@statistic("data")
def boxcox_llf(lmb: Any, data: Sample) -> Array:
    return _log_likelihood(_box_cox, lmb, data)


@statistic("data")
def yeojohnson_llf(lmb: Any, data: Sample) -> Array:
    return _log_likelihood(_yeo_johnson, lmb, data)


@quietly
def _likeliest_power(transform: Function, x: Any) -> Array:
    (x,) = floats(x)
    if x.ndim != 1:
        raise ValueError(f"the data must be a vector for a power to be fitted, but it has shape {x.shape}.")
    if transform is _box_cox:
        x = in_domain(x, x > 0, "boxcox needs positive data.")
    data = Sample(cast(x, np.dtype(float)), None, ())
    return root(grad(lambda power: _log_likelihood(transform, power, data)[0]), np.float64(1))


@quietly
def _transformed(transform: Function, x: Any, power: Any) -> Any:
    """Without a power, the most likely one is used and returned. Its derivative is implicit."""
    if power is not None:
        return transform(*floats(x, power))[0]
    power = _likeliest_power(transform, x)
    return _transformed(transform, x, power), power


@replaces(scipy.stats.boxcox)
def boxcox(x: Any, lmbda: Any = None) -> Any:
    return _transformed(_box_cox, x, lmbda)


@replaces(scipy.stats.yeojohnson)
def yeojohnson(x: Any, lmbda: Any = None) -> Any:
    return _transformed(_yeo_johnson, x, lmbda)


@replaces(scipy.stats.boxcox_normmax)
def boxcox_normmax(x: Any, *, method: str = "pearsonr") -> Array:
    if method != "mle":
        raise TracingError("funcgrad follows boxcox_normmax only with method='mle'. Pass that.")
    return _likeliest_power(_box_cox, x)


@replaces(scipy.stats.yeojohnson_normmax)
def yeojohnson_normmax(x: Any) -> Array:
    return _likeliest_power(_yeo_johnson, x)
