"""`scipy.stats`: distributions whose densities are traceable, frozen or not."""

import functools
from types import MethodType
from typing import Any

import numpy as np
import scipy.special as sp
import scipy.stats

from funcgrad.core import tree
from funcgrad.core.tracer import snapshot
from funcgrad.core.types import Array
from funcgrad.scipy import densities
from funcgrad.scipy.replacements import Function, for_methods, replacements, rest_of, stand_in

__getattr__, __dir__ = rest_of(scipy.stats)

_by_type: dict[type, "_Distribution"] = {}
_FrozenNormal, _FrozenDirichlet = type(scipy.stats.multivariate_normal()), type(scipy.stats.dirichlet([1, 1]))
_FROZEN_UNIVARIATE = type(scipy.stats.norm()), type(scipy.stats.poisson(1))


class _Distribution:
    """One of SciPy's distributions, with stand-ins for some of its methods."""

    def __init__(self, log_density: Function, density: str = "pdf", **others: Function) -> None:
        self._original = getattr(scipy.stats, log_density.__name__)
        exponential = functools.wraps(log_density)(lambda *a, **kw: densities.exponential(log_density(*a, **kw)))
        methods: dict[str, Function] = {f"log{density}": log_density, density: exponential, **others}
        quiet = np.errstate(all="ignore")  # a formula runs outside the support too
        self._methods = {name: stand_in(getattr(self._original, name), quiet(f)) for name, f in methods.items()}
        _by_type[type(self._original)] = self
        replacements[id(self._original)] = stand_in(self._original, self)

    def __call__(self, *args: Any, **kwargs: Any) -> "_Frozen":
        return _Frozen(self, *tree.map(snapshot, (args, kwargs)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._methods.get(name) or getattr(self._original, name)


class _Frozen:
    """A distribution with its parameters, which may be traced."""

    def __init__(self, distribution: _Distribution, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._distribution, self._args, self._kwargs = distribution, args, kwargs

    @functools.cached_property
    def _original(self) -> Any:
        return self._distribution._original(*self._args, **self._kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._distribution._methods:
            return getattr(self._original, name)
        parameters = {key: value for key, value in self._kwargs.items() if key != "seed"}
        return lambda x: self._distribution._methods[name](x, *self._args, **parameters)


def _refrozen(owner: Any) -> _Frozen | None:
    """Our form of one of SciPy's frozen distributions."""
    if type(owner) is _FrozenNormal:
        return multivariate_normal(owner.mean, owner.cov, allow_singular=owner.cov_object.rank < len(owner.mean))
    if type(owner) is _FrozenDirichlet:
        return dirichlet(owner.alpha)
    if type(owner) in _FROZEN_UNIVARIATE and type(owner.dist) in _by_type:
        return _by_type[type(owner.dist)](*owner.args, **owner.kwds)
    return None


def _for_method(method: MethodType) -> Function | None:
    owner, name = method.__self__, getattr(method, "__name__", "")
    if (distribution := _by_type.get(type(owner))) is not None:
        return distribution._methods.get(name) if owner is distribution._original else None
    frozen = _refrozen(owner)
    return stand_in(method, getattr(frozen, name)) if frozen and name in frozen._distribution._methods else None


for_methods.append(_for_method)


def _normal_tail(integral: np.ufunc, side: int) -> Function:
    def tail(x: Any, loc: Any = 0, scale: Any = 1) -> Array:
        x, loc, scale = densities.doubles(x, loc, scale)
        z = side * (x - loc) / scale
        # An infinite limit stays where it is as the parameters move.
        return densities.if_valid(integral(np.where(np.isinf(x), side * np.sign(x) * np.inf, z)), scale > 0)

    return tail


def _normal_quantile(q: Any, loc: Any = 0, scale: Any = 1) -> Array:
    q, loc, scale = densities.doubles(q, loc, scale)
    return densities.if_valid(sp.ndtri(q) * scale + loc, scale > 0)


norm = _Distribution(
    densities.norm,
    cdf=_normal_tail(sp.ndtr, 1),
    sf=_normal_tail(sp.ndtr, -1),
    logcdf=_normal_tail(sp.log_ndtr, 1),
    logsf=_normal_tail(sp.log_ndtr, -1),
    ppf=_normal_quantile,
)
t = _Distribution(densities.t)
gamma = _Distribution(densities.gamma)
beta = _Distribution(densities.beta)
lognorm = _Distribution(densities.lognorm)
expon = _Distribution(densities.expon)
multivariate_normal = _Distribution(densities.multivariate_normal)
dirichlet = _Distribution(densities.dirichlet)
poisson = _Distribution(densities.poisson, "pmf", pmf=densities.poisson_mass)
binom = _Distribution(densities.binom, "pmf", pmf=densities.binom_mass)
nbinom = _Distribution(densities.nbinom, "pmf", pmf=densities.nbinom_mass)
