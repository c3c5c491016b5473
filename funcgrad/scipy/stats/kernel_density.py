"""`gaussian_kde`, in its data, weights, bandwidth and points. Only the sum over kernels is compiled in SciPy."""

from typing import Any

import numpy as np
import scipy.stats

from funcgrad.core.errors import ShapeError
from funcgrad.core.types import Array
from funcgrad.scipy import linalg, special
from funcgrad.scipy.classes import method
from funcgrad.scipy.stats.densities import LOG_ROOT_TWO_PI, doubles, exponential


@method(scipy.stats.gaussian_kde, "logpdf")
def logpdf(kde: Any, x: Any) -> Array:
    points = np.atleast_2d(doubles(x)[0])
    points = points.T if points.shape == (1, kde.d) else points
    if len(points) != kde.d:
        raise ShapeError(f"gaussian_kde: the points have {len(points)} dimensions, but the data has {kde.d}.")
    data, weights, covariance = doubles(kde.dataset, kde.weights, kde.covariance)
    factor = np.linalg.cholesky(covariance)
    points, data = (linalg.solve_triangular(factor, x, lower=True, check_finite=False) for x in (points, data))
    exponents = -0.5 * np.sum(np.square(points[:, :, None] - data[:, None]), 0)
    return special.logsumexp(exponents, -1, weights) - np.sum(np.log(np.diagonal(factor))) - kde.d * LOG_ROOT_TWO_PI


@method(scipy.stats.gaussian_kde, "evaluate")
def evaluate(kde: Any, points: Any) -> Array:
    return exponential(logpdf(kde, points))
