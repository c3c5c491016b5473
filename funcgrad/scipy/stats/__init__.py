"""`scipy.stats`: distributions, frozen or not, and statistics of samples."""

import functools
from typing import Any

import scipy.stats

from funcgrad.scipy.replacements import replacements, rest_of
from funcgrad.scipy.stats import descriptive, inference, kernel_density, masses, multivariate, power_transforms, univariate  # noqa: F401

_forward, __dir__ = rest_of(scipy.stats)


@functools.cache
def __getattr__(name: str) -> Any:
    found, original = _forward(name), getattr(scipy.stats, name)
    if isinstance(original, scipy.stats.rv_continuous | scipy.stats.rv_discrete):
        return univariate.traceable_twin(original)
    if type(original).__module__ == type(scipy.stats.dirichlet).__module__ and type(original) not in multivariate.families:
        return univariate.traceable_twin(original, ("pdf", "logpdf", "pmf", "logpmf", "mean", "var", "cov", "entropy"))
    if original is scipy.stats.gaussian_kde:
        return kernel_density.gaussian_kde
    return multivariate.families.get(type(original)) or replacements.get(id(original), found)
