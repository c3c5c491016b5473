"""Continuous distributions. A draw is a smooth function of its parameters, and is NaN where they are invalid."""

from typing import Any, Literal

import numpy as np

from funcgrad.core.errors import ArgumentError, ShapeError
from funcgrad.core.types import Array, Shape
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.ops.random.formulas import F64
from funcgrad.ops.random.gaussian import half_width, log_tail, tail_start
from funcgrad.ops.random.rejection import log_gamma
from funcgrad.ops.transcendental import sigmoid
from funcgrad.random.arguments import draw_shape, dtype_of, reals
from funcgrad.random.keys import fractions, seeds, split
from funcgrad.transforms.public import public

_NO_MASS = 40.0  # this many deviations further out, the normal density is below every double
_NORMAL_DF = 1e30  # Student's t is normal from here on, to rounding


def _nan_unless(valid: Array, x: Array) -> Array:
    """A product, so that the slopes are NaN too."""
    return x * cast(np.where(valid, 1.0, np.nan), x.dtype)


def _log_gammas(key: Any, a: Array, shape: Shape) -> Array:
    return log_gamma(a, seeds(key, shape))


@public
def uniform(key: Any, shape: Any = (), dtype: Any = None, minval: Any = 0.0, maxval: Any = 1.0) -> Array:
    """Floats that are uniform from `minval` up to `maxval`."""
    dtype = dtype_of(dtype)
    low, high = reals(minval, "minval", dtype), reals(maxval, "maxval", dtype)
    shape = draw_shape(shape, low.shape, high.shape)
    return fractions(key, shape, dtype) * _nan_unless(low <= high, high - low) + low


@public
def normal(key: Any, shape: Any = (), dtype: Any = None) -> Array:
    """Standard normal floats. For others, use `mean + deviation * normal(key, shape)`."""
    dtype = dtype_of(dtype)
    mass = 2 * fractions(key, draw_shape(shape), dtype) + (np.finfo(dtype).epsneg - 1)  # strictly between -1 and 1
    return cast(half_width(cast(mass, np.promote_types(dtype, np.float32))), dtype)


@public
def exponential(key: Any, shape: Any = (), dtype: Any = None) -> Array:
    """Exponential floats with a mean of 1."""
    return -np.log1p(-fractions(key, draw_shape(shape), dtype_of(dtype)))


@public
@np.errstate(all="ignore")
def truncated_normal(key: Any, lower: Any, upper: Any, shape: Any = None, dtype: Any = None) -> Array:
    """Standard normal floats that lie between `lower` and `upper`, which may be infinite or far out in a tail."""
    dtype = dtype_of(dtype)
    lower, upper = reals(lower, "lower", F64), reals(upper, "upper", F64)
    u = cast(fractions(key, draw_shape(shape, lower.shape, upper.shape), dtype), F64) + float(np.finfo(dtype).epsneg)
    # Only the right tail keeps its digits, so an interval that lies more to the left is mirrored.
    left = lower < -upper
    near, far, u = np.where(left, -upper, lower), np.where(left, -lower, upper), np.where(left, 1 - u, u)
    near = np.maximum(near, -_NO_MASS)
    start, end = log_tail(near), log_tail(np.minimum(far, abs(near) + _NO_MASS))
    z = tail_start(start + np.log1p(u * np.expm1(end - start)))
    z = z + stop_gradient(np.clip(z, near, far) - z)  # rounding may have stepped outside
    return cast(z * _nan_unless(lower < upper, np.where(left, -1.0, 1.0)), dtype)


@public
def multivariate_normal(
    key: Any,
    mean: Any,
    cov: Any,
    shape: Any = None,
    dtype: Any = None,
    method: Literal["cholesky", "eigh", "svd"] = "cholesky",
) -> Array:
    """Normal vectors along the last axis, after the axes of `shape`. For a singular `cov`, use `method="svd"`."""
    dtype = dtype_of(dtype)
    mean, cov = reals(mean, "mean", dtype), reals(cov, "cov", dtype)
    if not mean.shape or cov.shape[-2:] != mean.shape[-1:] * 2:
        raise ShapeError(
            f"mean and cov must have shapes (..., n) and (..., n, n), but have {mean.shape} and {cov.shape}."
        )
    z = normal(key, (*draw_shape(shape, mean.shape[:-1], cov.shape[:-2]), mean.shape[-1]), dtype)
    factor = _square_root((cov + np.swapaxes(cov, -1, -2)) / 2, method)
    return mean + (z @ factor.T if factor.ndim == 2 else (factor @ z[..., None])[..., 0])


def _square_root(cov: Array, method: str) -> Array:
    """A matrix whose product with its own transpose is `cov`."""
    if method == "cholesky":
        return np.linalg.cholesky(cov)
    if method not in ("eigh", "svd"):
        raise ArgumentError(f"method must be 'cholesky', 'eigh' or 'svd', but is {method!r}.")
    values, vectors = np.linalg.eigh(cov)
    rounding = 100 * cov.shape[-1] * np.finfo(cov.dtype).eps * np.max(abs(values), -1, keepdims=True)
    valid = np.all(values >= -rounding, -1, keepdims=True)
    if method == "svd":
        vectors, values, _ = np.linalg.svd(cov)
    return vectors * _nan_unless(valid, np.sqrt(np.maximum(values, 0)))[..., None, :]


@public
def gamma(key: Any, a: Any, shape: Any = None, dtype: Any = None) -> Array:
    """Gamma floats with the shape parameter `a` and a scale of 1."""
    a = reals(a, "a", F64)
    return cast(np.exp(_log_gammas(key, a, draw_shape(shape, a.shape))), dtype_of(dtype))


@public
def beta(key: Any, a: Any, b: Any, shape: Any = None, dtype: Any = None) -> Array:
    """Beta floats between 0 and 1, with the mean `a / (a + b)`."""
    a, b = reals(a, "a", F64), reals(b, "b", F64)
    shape, (first, second) = draw_shape(shape, a.shape, b.shape), split(key)
    return cast(sigmoid(_log_gammas(first, a, shape) - _log_gammas(second, b, shape)), dtype_of(dtype))


@public
def dirichlet(key: Any, alpha: Any, shape: Any = None, dtype: Any = None) -> Array:
    """Dirichlet vectors, which add up to 1 along the last axis, after the axes of `shape`."""
    alpha = reals(alpha, "alpha", F64)
    if not alpha.shape or not alpha.shape[-1]:
        raise ShapeError(f"alpha needs a last axis that is not empty, but has shape {alpha.shape}.")
    logs = _log_gammas(key, alpha, (*draw_shape(shape, alpha.shape[:-1]), alpha.shape[-1]))
    weights = np.exp(logs - np.max(stop_gradient(logs), -1, keepdims=True))
    return cast(weights / np.sum(weights, -1, keepdims=True), dtype_of(dtype))


@public
@np.errstate(all="ignore")
def t(key: Any, df: Any, shape: Any = None, dtype: Any = None) -> Array:
    """Floats from Student's t distribution with `df` degrees of freedom."""
    half = np.minimum(reals(df, "df", F64), _NORMAL_DF) / 2
    shape, (first, second) = draw_shape(shape, half.shape), split(key)
    return cast(normal(first, shape) * np.exp((np.log(half) - _log_gammas(second, half, shape)) / 2), dtype_of(dtype))
