"""Frozen univariate distributions, and the distributions that `funcgrad.scipy.stats` offers without `adapt`."""

import functools
from collections.abc import Iterable
from types import MethodType
from typing import Any

import scipy.stats
from scipy.stats import rv_continuous, rv_discrete

from funcgrad.scipy.replacements import holds_traced, replacements, stand_in
from funcgrad.scipy.stats.densities import doubles
from funcgrad.scipy.stats.standard import follow, overrides
from funcgrad.scipy.stats.univariate import METHODS, method

_FROZEN = {rv_continuous: type(scipy.stats.norm()), rv_discrete: type(scipy.stats.poisson(1))}


@method()
def freeze(dist: Any, *args: Any, **kwargs: Any) -> Any:
    """SciPy's frozen distribution, without the copy of `dist` that takes it most of a millisecond."""
    frozen: Any = object.__new__(_FROZEN[rv_discrete if isinstance(dist, rv_discrete) else rv_continuous])
    frozen.dist, frozen.args, frozen.kwds = traceable_twin(dist), args, kwargs
    frozen.a, frozen.b = follow(dist._get_support, *doubles(*dist._parse_args(*args, **kwargs)[0]))
    return frozen


def _on_frozen(name: str, frozen: Any, *args: Any, **kwargs: Any) -> Any:
    return follow(getattr(frozen.dist, name), *args, *frozen.args, **frozen.kwds, **kwargs)


# These would be followed from source too, but recompiling them takes longer than most gradients.
for _cls in _FROZEN.values():
    for _name in {"pdf", "logpdf", "pmf", "logpmf", "cdf", "logcdf", "sf", "logsf"} & {*dir(_cls)}:
        overrides(_cls, _name)(functools.partial(_on_frozen, _name))
for _dist in vars(scipy.stats).values():
    if type(_dist).__call__ is rv_continuous.__call__:
        replacements[id(_dist)] = stand_in(_dist, functools.partial(freeze, _dist))


def _call(dist: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    bound = MethodType(getattr(type(dist), name), dist)
    if holds_traced(dist, *args, *kwargs.values()):
        return follow(bound, *args, **kwargs)
    out = bound(*args, **kwargs)
    if name == "freeze":
        out.dist = traceable_twin(out.dist)
    return out


def traceable_twin(dist: Any, names: Iterable[str] = METHODS) -> Any:
    """An object of the same class, whose methods take traced values without `adapt`."""
    twin = object.__new__(type(dist))
    methods = {name: functools.partial(_call, twin, name) for name in names if hasattr(dist, name)}
    vars(twin).update(vars(dist) | methods)
    return twin
