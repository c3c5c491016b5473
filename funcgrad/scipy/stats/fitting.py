"""Likelihoods, and the fits that are formulas. SciPy's other fits iterate, and are refused."""

import functools
from typing import Any, NoReturn

import numpy as np
import scipy.stats
from scipy.stats import rv_continuous, rv_discrete

from funcgrad.core.errors import TracingError
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import untraced
from funcgrad.ops.domains import in_domain
from funcgrad.scipy.replacements import Function, replaces
from funcgrad.scipy.stats.densities import doubles
from funcgrad.scipy.stats.standard import follow, overrides
from funcgrad.scipy.stats.univariate import METHODS, method


@method()
def nnlf(dist: Any, theta: Any, x: Any) -> Array:
    loc, scale, shapes = dist._unpack_loc_scale(untraced.contents(theta))
    if isinstance(dist, rv_discrete):
        terms = follow(dist.logpmf, x, *shapes, loc)
    else:
        terms = follow(dist.logpdf, x, *shapes, loc, scale)
    valid = follow(dist._argcheck, *doubles(*shapes)) & (scale > 0)
    return np.where(valid, -np.sum(terms, 0), np.inf)[()]


def _refuse_fit(dist: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise TracingError(
        f"funcgrad cannot follow {dist.name}.fit, whose iterations have no derivative. Solve for the zero of "
        f"fg.grad({dist.name}.nnlf) with fg.root, starting from the fit to fg.stop_gradient of the data."
    )


def _fitted(estimate_loc: Function, estimate_scale: Function) -> Function:
    def fit(dist: Any, data: Any, floc: Any = None, fscale: Any = None) -> tuple[Array, Array]:
        (data,) = doubles(data)
        data = in_domain(data, np.isfinite(data), f"{dist.name}.fit needs finite data.")
        loc = estimate_loc(data) if floc is None else floc
        return loc, estimate_scale(data - loc) if fscale is None else fscale

    return fit


def _mean_excess(excess: Array) -> Array:
    return np.mean(in_domain(excess, excess >= 0, "expon.fit needs data of at least floc."))


for _dist in vars(scipy.stats).values():
    if isinstance(_dist, rv_continuous):
        overrides(type(_dist), "fit")(_refuse_fit)
overrides(rv_continuous, "fit")(_refuse_fit)
overrides(type(scipy.stats.norm), "fit")(_fitted(np.mean, lambda d: np.sqrt(np.mean(d * d))))
overrides(type(scipy.stats.laplace), "fit")(_fitted(np.median, lambda d: np.mean(abs(d))))
overrides(type(scipy.stats.expon), "fit")(_fitted(np.min, _mean_excess))
METHODS.add("fit")


def _refuse(name: str, reason: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise TracingError(f"funcgrad cannot follow scipy.stats.{name}, {reason}")


for _name, _reason in {
    "fit": "whose global search has no derivative. Solve for the zero of fg.grad(dist.nnlf) with fg.root.",
    "goodness_of_fit": "which fits and resamples. Pass it fg.stop_gradient of the data.",
    "siegelslopes": "which is compiled. Use theilslopes, or take np.median of the pairs' slopes.",
}.items():
    replaces(getattr(scipy.stats, _name))(functools.partial(_refuse, _name, _reason))
