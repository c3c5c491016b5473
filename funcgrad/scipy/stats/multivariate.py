"""Distributions of vectors and matrices."""

import math
from typing import Any

import numpy as np
import scipy.special as sp
import scipy.stats

from funcgrad.core.errors import ShapeError, TracingError
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.ops import student
from funcgrad.ops.casts import stop_gradient
from funcgrad.ops.domains import in_domain
from funcgrad.ops.special import count
from funcgrad.scipy import linalg, special
from funcgrad.scipy.replacements import Function
from funcgrad.scipy.stats.densities import LOG_ROOT_TWO_PI, doubles, if_valid
from funcgrad.scipy.stats.families import Family
from funcgrad.scipy.stats.standard import follow

_RANK_TOLERANCE = 1e6 * np.finfo(float).eps  # SciPy's, as a fraction of the largest eigenvalue


def _square(matrix: Array, size: int) -> Array:
    """A scalar or a vector stands for a diagonal matrix."""
    return matrix * np.eye(size) if matrix.ndim == 0 else np.diag(matrix) if matrix.ndim == 1 else matrix


def _center_and_spread(name: str, mean: Any, cov: Any) -> tuple[Array, Array]:
    if isinstance(cov, scipy.stats.Covariance):
        cov = cov.covariance
        mean = None if mean is None else np.broadcast_to(doubles(mean)[0], len(cov))
    (cov,) = doubles(1 if cov is None else cov)
    (mean,) = doubles(np.zeros(len(cov) if cov.ndim == 2 else 1) if mean is None else mean)
    cov = _square(cov, mean.size)
    if cov.shape != (mean.size, mean.size) or (mean.ndim > 1 and mean.size > 1):
        raise ShapeError(f"{name}: a mean of shape {mean.shape} does not fit a covariance of {cov.shape}.")
    return np.ravel(mean), cov


def _deviations(x: Any, mean: Array) -> Array:
    (x,) = doubles(x)
    return (x[..., None] if mean.size == 1 and x.ndim < 2 else x) - mean


def _half_log_det(factor: Array) -> Array:
    return np.sum(np.log(np.diagonal(factor, 0, -2, -1)), -1)


def _whitened(factor: Array, columns: Array) -> Array:
    return linalg.solve_triangular(factor, columns, lower=True, check_finite=False)


def _mahalanobis(factor: Array, deviations: Array) -> Array:
    white = _whitened(factor, np.reshape(deviations, (-1, len(factor))).T)
    return np.reshape(np.sum(np.square(white), 0), deviations.shape[:-1])


def _factorised(cov: Array, allow_singular: bool) -> tuple[Array, Array, Array, Function | None]:
    """A Cholesky factor to whiten with, half the log pseudo-determinant, the rank, and a test for the support.

    The null space is filled in with a constant, so that no slope passes through eigenvectors, which have none where
    eigenvalues meet. The result is exact for all nearby matrices of the same rank.
    """
    if allow_singular:
        values, vectors = np.linalg.eigh(stop_gradient(cov))
        largest = np.max(abs(values))
        small, fill = _RANK_TOLERANCE * largest, np.where(largest > 0, largest, 1)
        values = in_domain(values, values >= -small, "the covariance must be positive semidefinite.")
        is_null = values <= small
    if not allow_singular or not (is_traced(is_null) or np.any(is_null)):
        factor = np.linalg.cholesky(cov)
        return factor, _half_log_det(factor), len(cov), None
    null, nullity = vectors * is_null, np.sum(is_null)
    factor = np.linalg.cholesky(cov + fill * null @ null.T)
    moved = linalg.cho_solve((factor, True), fill * null, check_finite=False)  # it spans the null space as `cov` varies
    tilt = np.linalg.cholesky(moved.T @ moved + np.diag(1.0 * ~is_null))

    def is_supported(deviations: Array) -> Array:
        return (nullity == 0) | (np.linalg.norm(stop_gradient(deviations) @ null, axis=-1) < 1e3 * small)

    return (
        factor,
        _half_log_det(factor) + _half_log_det(tilt) - nullity * np.log(fill) / 2,
        len(cov) - nullity,
        is_supported,
    )


class _Normal:
    def __init__(self, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> None:
        self.mean, self.cov = _center_and_spread("multivariate_normal", mean, cov)
        self.dim, self.allow_singular = len(self.mean), allow_singular or getattr(cov, "_allow_singular", False)

    def logpdf(self, x: Any) -> Array:
        factor, half_log_det, rank, is_supported = _factorised(self.cov, self.allow_singular)
        deviations = _deviations(x, self.mean)
        out = -0.5 * _mahalanobis(factor, deviations) - (half_log_det + rank * LOG_ROOT_TWO_PI)
        return np.squeeze(np.where(is_supported(deviations), out, -np.inf) if is_supported else out)[()]

    def entropy(self) -> Array:
        _, half_log_det, rank, _ = _factorised(self.cov, True)
        return rank * (LOG_ROOT_TWO_PI + 0.5) + half_log_det

    def rvs(self, size: Any = 1, random_state: Any = None) -> Array:
        if is_traced(self.cov):
            raise TracingError(
                "funcgrad cannot follow multivariate_normal.rvs in the covariance. Draw with "
                "fg.random.multivariate_normal, or multiply standard noise by a Cholesky factor."
            )
        noise = follow(scipy.stats.multivariate_normal.rvs, np.zeros(self.dim), self.cov, size, random_state)
        return noise + np.squeeze(self.mean)


class _Student:
    def __init__(self, loc: Any = None, shape: Any = 1, df: Any = 1, allow_singular: bool = False) -> None:
        self.loc, self.shape = _center_and_spread("multivariate_t", loc, shape)
        (df,) = doubles(1 if df is None else df)
        self.dim, self.df = len(self.loc), in_domain(df, df > 0, "multivariate_t needs df > 0.")

    def _log_peak(self, factor: Array) -> Array:
        half = self.dim / 2
        excess = math.lgamma(half) - sp.betaln(self.df / 2, half) - half * np.log(self.df / 2)
        return np.where(self.df == np.inf, 0, excess) - self.dim * LOG_ROOT_TWO_PI - _half_log_det(factor)

    def logpdf(self, x: Any) -> Array:
        factor = np.linalg.cholesky(self.shape)
        squared = _mahalanobis(factor, _deviations(x, self.loc))
        spread = student.spread(squared, self.df) + (self.dim - 1) * np.log1p(squared / self.df)
        return np.squeeze(self._log_peak(factor) - spread / 2)[()]

    def entropy(self) -> Array:
        half = (self.df + self.dim) / 2
        spread = np.where(self.df == np.inf, self.dim / 2, half * (sp.psi(half) - sp.psi(self.df / 2)))
        return spread - self._log_peak(np.linalg.cholesky(self.shape))


class _Dirichlet:
    def __init__(self, alpha: Any) -> None:
        (alpha,) = doubles(alpha)
        if alpha.ndim != 1:
            raise ShapeError(f"dirichlet: alpha must be a vector, but it has shape {alpha.shape}.")
        self.alpha = in_domain(alpha, alpha > 0, "dirichlet needs every alpha to be positive.")

    def _log_beta(self) -> Array:
        return np.sum(sp.gammaln(self.alpha)) - sp.gammaln(np.sum(self.alpha))

    def logpdf(self, x: Any) -> Array:
        (x,), alpha = doubles(x), self.alpha
        if x.ndim not in (1, 2) or len(alpha) - len(x) not in (0, 1):
            raise ShapeError(
                f"dirichlet: x of shape {x.shape} needs a row for each of alpha's {alpha.shape}, or one less."
            )
        if len(x) < len(alpha):
            x = np.concatenate([x, 1 - np.sum(x, 0, keepdims=True)])
        on_simplex = (x.T >= 0) & ((x.T > 0) | (alpha >= 1)) & (abs(np.sum(x, 0, keepdims=True).T - 1) <= 1e-9)
        x = in_domain(x, on_simplex, "dirichlet needs x to sum to 1, to be at least 0, and more where alpha < 1.")
        return np.squeeze(np.sum(sp.xlogy(alpha - 1, x.T), -1) - self._log_beta())[()]

    def mean(self) -> Array:
        return self.alpha / np.sum(self.alpha)

    def var(self) -> Array:
        return self.mean() * (1 - self.mean()) / (np.sum(self.alpha) + 1)

    def cov(self) -> Array:
        return (np.diag(self.mean()) - np.outer(self.mean(), self.mean())) / (np.sum(self.alpha) + 1)

    def entropy(self) -> Array:
        return self._log_beta() - np.sum((self.alpha - 1) * (sp.psi(self.alpha) - sp.psi(np.sum(self.alpha))))


class _Multinomial:
    def __init__(self, n: Any, p: Any) -> None:
        n, p = doubles(n, p)
        # Releases of SciPy differ on what they make of chances that do not sum to 1, so those raise.
        sums_to_one = ~(abs(np.sum(p, -1) - 1) > 1e-6)
        self.n, self.p = count(n), in_domain(p, sums_to_one, "multinomial needs p to sum to 1.")
        self._valid = (n >= 0) & np.all((p >= 0) & (p <= 1), -1)

    def logpmf(self, x: Any) -> Array:
        x = count(*doubles(x))
        if x.shape[-1:] != self.p.shape[-1:]:
            raise ShapeError(f"multinomial: x of shape {x.shape} needs a count for each of p's {self.p.shape}.")
        possible = np.all((x >= 0) & (x == np.floor(x)), -1) & (np.sum(x, -1) == self.n)
        out = sp.gammaln(self.n + 1) + np.sum(sp.xlogy(x, self.p) - sp.gammaln(x + 1), -1)
        return if_valid(np.where(possible, out, -np.inf), self._valid)

    def mean(self) -> Array:
        return np.expand_dims(if_valid(self.n, self._valid), -1) * self.p

    def cov(self) -> Array:
        return self.mean()[..., None] * (np.eye(self.p.shape[-1]) - self.p[..., None, :])


class _Wishart:
    def __init__(self, df: Any, scale: Any) -> None:
        df, scale = doubles(df, scale)
        self.scale = _square(scale, 1)
        self.dim = len(self.scale)
        self.df = in_domain(df, df > self.dim - 1, "a Wishart distribution needs df above the dimension less 1.")

    def _factors(self, x: Any) -> tuple[Array, Array]:
        """The Cholesky factors of the scale, and of the matrices along the last axis of `x`."""
        (x,) = doubles(x)
        x = np.reshape(x, (1, 1, -1)) if self.dim == 1 else _square(x, self.dim)
        if x.shape[:2] != self.scale.shape or x.ndim > 3:
            raise ShapeError(f"a Wishart distribution with a scale of {self.scale.shape} has no point of {x.shape}.")
        return np.linalg.cholesky(self.scale), np.linalg.cholesky(np.moveaxis(np.atleast_3d(x), -1, 0))

    def _normalised(self, log_kernel: Array) -> Array:
        constant = self.df * self.dim / 2 * math.log(2) + special.multigammaln(self.df / 2, self.dim)
        return np.squeeze(log_kernel - constant)[()]

    def logpdf(self, x: Any) -> Array:
        scale, points = self._factors(x)
        trace = np.sum(np.square(np.linalg.inv(scale) @ points), (-2, -1))
        powers = (self.df - self.dim - 1) * _half_log_det(points) - self.df * _half_log_det(scale)
        return self._normalised(powers - trace / 2)

    def mean(self) -> Array:
        return np.squeeze(self.df * self.scale)[()]


class _InverseWishart(_Wishart):
    def logpdf(self, x: Any) -> Array:
        scale, points = self._factors(x)
        trace = np.sum(np.square(np.linalg.inv(points) @ scale), (-2, -1))
        powers = self.df * _half_log_det(scale) - (self.df + self.dim + 1) * _half_log_det(points)
        return self._normalised(powers - trace / 2)

    def mean(self) -> Array:
        excess = self.df - self.dim - 1
        return np.squeeze(self.scale / in_domain(excess, excess > 0, "invwishart has no mean at this df."))[()]


Family("multivariate_normal", _Normal)
Family("multivariate_t", _Student)
Family("dirichlet", _Dirichlet, [1, 1])
Family("multinomial", _Multinomial, 1, [1])
Family("wishart", _Wishart, 1, 1)
Family("invwishart", _InverseWishart, 1, 1)
