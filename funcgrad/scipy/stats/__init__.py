"""`scipy.stats`: distributions, frozen or not, and statistics of samples."""

import functools
from typing import Any

import scipy.stats

from funcgrad.scipy.classes import mirrors, with_mirrors
from funcgrad.scipy.replacements import followed
from funcgrad.scipy.stats import (  # noqa: F401  # each registers its stand-ins
    descriptive,
    families,
    fitting,
    formulas,
    freezing,
    inference,
    kernel_density,
    masses,
    moments,
    multivariate,
    power_transforms,
)

_forward, __dir__ = with_mirrors(scipy.stats, scipy.stats.gaussian_kde)
_KDE: Any = mirrors[scipy.stats.gaussian_kde]
_KDE._compute_covariance = followed(_KDE._compute_covariance)  # a mirror follows only the public methods
_OF_VECTORS = "pdf", "logpdf", "pmf", "logpmf", "mean", "var", "cov", "entropy"


@functools.cache
def __getattr__(name: str) -> Any:
    found, original = _forward(name), getattr(scipy.stats, name)
    if isinstance(original, scipy.stats.rv_continuous | scipy.stats.rv_discrete):
        return freezing.traceable_twin(original)
    if type(original).__module__ == type(scipy.stats.dirichlet).__module__:
        return families.families.get(type(original)) or freezing.traceable_twin(original, _OF_VECTORS)
    return found
