"""`scipy.stats`: distributions, frozen or not, and statistics of samples."""

import functools
from typing import Any

import scipy.stats

from funcgrad.scipy.replacements import rest_of
from funcgrad.scipy.stats import masses as _masses  # noqa: F401
from funcgrad.scipy.stats.kernel_density import gaussian_kde as gaussian_kde
from funcgrad.scipy.stats.multivariate import dirichlet as dirichlet
from funcgrad.scipy.stats.multivariate import invwishart as invwishart
from funcgrad.scipy.stats.multivariate import multinomial as multinomial
from funcgrad.scipy.stats.multivariate import multivariate_normal as multivariate_normal
from funcgrad.scipy.stats.multivariate import multivariate_t as multivariate_t
from funcgrad.scipy.stats.multivariate import wishart as wishart
from funcgrad.scipy.stats.univariate import traceable_twin as _traceable_twin

_forward, __dir__ = rest_of(scipy.stats)


@functools.cache
def __getattr__(name: str) -> Any:
    found = _forward(name)
    return _traceable_twin(found) if isinstance(found, scipy.stats.rv_continuous | scipy.stats.rv_discrete) else found
