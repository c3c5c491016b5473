"""A distribution's standard form: the methods such as `_pdf` and `_ppf` that SciPy has subclasses define.

They are followed from source. This module stands in for those that mask their arguments, or that search or integrate.
"""

import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import numpy as np
import scipy.special as sp
from scipy.stats import _continuous_distns as _source
from scipy.stats import rv_continuous, rv_discrete

from funcgrad.adaptation import hooks
from funcgrad.core import tree
from funcgrad.core.errors import TracingError
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, ArrayType
from funcgrad.numpy.arrays import untraced
from funcgrad.numpy.arrays.operands import array, concrete, is_abstract
from funcgrad.ops import masks
from funcgrad.ops.casts import stop_gradient
from funcgrad.ops.families import types_of
from funcgrad.scipy import integrate
from funcgrad.scipy.replacements import Function, for_methods, replaces, stand_in
from funcgrad.scipy.stats.densities import doubles
from funcgrad.transforms.batching import vmap
from funcgrad.transforms.flat import unmasked
from funcgrad.transforms.forward import jvp, jvp_flat
from funcgrad.transforms.opaque import Opaque, OpaquePrimitive, Result
from funcgrad.transforms.rules import Rules, custom_call
from funcgrad.transforms.tape import vjp_flat

# By the function that is replaced, or by the class and name if the class only inherits it. Each takes `self` first.
_overrides: dict[Any, Function] = {}
_search = OpaquePrimitive("stats.quantile")
quietly = np.errstate(all="ignore")  # a formula runs outside the support too


def overrides(cls: type, *names: str) -> Callable[[Function], Function]:
    """Make the decorated traceable code the stand-in for some methods of one of SciPy's classes."""

    def register(traceable: Function) -> Function:
        for name in names or [traceable.__name__]:
            is_base = cls in (rv_continuous, rv_discrete)
            _overrides[getattr(cls, name) if is_base or name in vars(cls) else (cls, name)] = quietly(traceable)
        return traceable

    return register


def override_for(method: MethodType) -> Function | None:
    cls, function = type(method.__self__), method.__func__
    name = getattr(function, "__name__", "")
    own = _overrides.get((cls, name)) if getattr(cls, name, None) is function else None  # not through `super()`
    traceable = own or _overrides.get(function)
    return traceable and stand_in(method, functools.partial(traceable, method.__self__))


for_methods.append(override_for)


def follow(callee: Function, *args: Any, **kwargs: Any) -> Any:
    """Call SciPy's or a user's code as `adapt` would."""
    return untraced.substituted(untraced.contents, hooks.resolve(callee)(*args, **kwargs))


def _support_test(below: np.ufunc, dist: Any, x: Array, *shapes: Array) -> Array:
    low, high = follow(dist._get_support, *shapes)
    return below(low, x) & below(x, high)


# The defaults that nearly every call meets, which are quicker written out than recompiled.
_DEFAULTS: dict[str, Function] = {
    "_argcheck": lambda dist, *shapes: functools.reduce(np.logical_and, (x > 0 for x in shapes), np.True_),
    "_get_support": lambda dist, *shapes: (dist.a, dist.b),
    "_support_mask": functools.partial(_support_test, np.less_equal),
    "_open_support_mask": functools.partial(_support_test, np.less),
    "_nonzero": lambda dist, k, *shapes: np.floor(k) == k,
    "_logpdf": lambda dist, *args: np.log(follow(dist._pdf, *args)),
    "_logpmf": lambda dist, *args: np.log(follow(dist._pmf, *args)),
    "_logcdf": lambda dist, *args: np.log(follow(dist._cdf, *args)),
    "_logsf": lambda dist, *args: np.log(follow(dist._sf, *args)),
    "_sf": lambda dist, *args: 1 - follow(dist._cdf, *args),
    "_isf": lambda dist, q, *shapes: follow(dist._ppf, 1 - q, *shapes),
    "_stats": lambda dist, *args, **kwargs: (None,) * 4,
}
for _cls in (rv_continuous, rv_discrete):
    for _name in _DEFAULTS.keys() & dir(_cls):
        overrides(_cls, _name)(_DEFAULTS[_name])


def entrywise(f: Function, *args: Array) -> Array:
    """Map a function of scalars over arrays that broadcast."""
    args = np.broadcast_arrays(*map(array, args))
    if not args or args[0].size == 1:
        return np.reshape(f(*(np.reshape(x, ())[()] for x in args)), args[0].shape if args else ())
    return np.reshape(vmap(lambda *xs: np.reshape(f(*xs), ()))(*map(np.ravel, args)), args[0].shape)


def _piecewise(condition: Array, args: Any, f1: Function, f2: Function | None = None, fill_value: Any = None) -> Array:
    """Both pieces are computed everywhere, and `where` keeps the discarded entries out of the slopes."""
    args = [*map(array, args if isinstance(args, tuple | list) else [args])]
    shape = np.broadcast_shapes(np.shape(condition), *map(np.shape, args))
    args = [*map(np.atleast_1d, args)]
    first = follow(f1, *args) if is_traced(condition) or np.any(condition) else np.nan
    needs_second = f2 is not None and (is_traced(condition) or not np.all(condition))
    second = follow(f2, *args) if f2 and needs_second else first if f2 else fill_value
    out = np.where(np.broadcast_to(condition, shape), first, second)
    return out if shape or out.size > 1 else np.reshape(out, ())


def _select(condlist: Sequence[Array], choicelist: Sequence[Function], arrays: Any, default: Any = 0) -> Array:
    for condition, choice in zip(condlist, choicelist, strict=True):
        default = _piecewise(condition, arrays, choice, fill_value=default)
    return default


def _lazywhere(cond: Array, arrays: Any, f: Function, fillvalue: Any = None, f2: Function | None = None) -> Array:
    return _piecewise(cond, arrays, f, f2, fillvalue)


def _apply_where(
    cond: Array, args: Any, f1: Function, f2: Any = None, *, fill_value: Any = None, kwargs: Any = None, xp: Any = None
) -> Any:
    if kwargs:
        f1, f2 = functools.partial(f1, **kwargs), f2 and functools.partial(f2, **kwargs)
    return _piecewise(cond, args, f1, f2, fill_value)


for _original, _traceable in (
    (getattr(getattr(_source, "xpx", None), "apply_where", None), _apply_where),
    (getattr(_source, "_lazywhere", None), _lazywhere),  # its name before SciPy 1.16
    (getattr(_source, "_lazyselect", None), _select),
):
    if _original is not None:
        replaces(_original)(quietly(_traceable))


def searched(dist: Any, name: str, *args: Array) -> Array:
    """The value of one of SciPy's public methods, which gets plain values under every transform. It has no slope."""
    args = np.broadcast_arrays(*map(stop_gradient, doubles(*args)))
    call = Opaque(f"{dist.name}.{name}", getattr(dist, name), (dist, name), types_of(args))
    call.result, call.batched_code = Result(tree.LEAF, (ArrayType(args[0].shape, np.dtype(float)),)), call.code
    return _search.run(call, *args)[0]


def inverted(dist: Any, name: str, function: Function, slope: Function, level: Array, *shapes: Array) -> Array:
    """SciPy's method `name`, with the derivatives that follow from `function(result, *shapes) = level`."""

    def solve(*args: Array) -> list[Array]:
        return custom_call(*args, rules=Rules(name, lambda *args: [searched(dist, name, *args)], pull, push))

    def excess(x: Array, level: Array, *shapes: Array) -> list[Array]:
        return [level - function(x, *shapes)]

    @quietly
    def push(tangents: Sequence[Array], *args: Array) -> Any:
        (x,) = solve(*args)
        (change,) = jvp_flat(excess, [x, *args], [None, *tangents])[1]
        return [x], [masks.dense(change, x) / slope(x, *args[1:])]

    def pull(wanted: Sequence[bool], *args: Array) -> Any:
        @quietly
        def backward(point: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
            weight = masks.dense(gs[0], point[0]) / slope(point[0], *point[2:])
            return unmasked(vjp_flat(excess, point, [False, *wanted])[2]([weight]))[1:]

        (x,) = solve(*args)
        return [x], [x, *args], backward

    return solve(*doubles(level, *shapes))[0]


def implicit_quantile(name: str, dist: Any, q: Array, *shapes: Array) -> Array:
    tail, sign = (dist._cdf, 1) if name == "ppf" else (dist._sf, -1)
    return inverted(dist, name, functools.partial(follow, tail), lambda *a: sign * follow(dist._pdf, *a), q, *shapes)


overrides(rv_continuous, "_ppf")(functools.partial(implicit_quantile, "ppf"))


@overrides(rv_continuous)
def _pdf(dist: Any, x: Array, *shapes: Array) -> Array:
    """For a class that defines only `_cdf`, SciPy takes finite differences."""
    (x,) = doubles(x)
    return jvp(lambda x: follow(dist._cdf, x, *shapes), (x,), (np.ones(x.shape),))[1]


def integral(dist: Any, weigh: Function, shapes: Sequence[Array], low: Array = None, high: Array = None) -> Array:
    """The integral of `weigh(x, density)`, by default over the support."""
    start, end = follow(dist._get_support, *shapes)
    limits = start if low is None else low, end if high is None else high
    fixed = [np.ndim(x) == 0 and not is_traced(x) for x in limits]  # these stay plain, since they may be infinite

    @quietly
    def integrand(x: Array, *shapes: Array) -> Array:
        density = follow(dist._pdf, array(x), *shapes)
        return np.where(density == 0, 0, weigh(x, density))  # far out, its slope would be 0 times infinity

    def one(*args: Array) -> Array:
        a, b = (limit if flag else x for limit, flag, x in zip(limits, fixed, args, strict=False))
        return integrate.quad(integrand, a, b, args[2:])[0]

    return entrywise(one, *limits, *shapes)


@overrides(rv_continuous, "_cdf")
def lower_tail(dist: Any, x: Array, *shapes: Array) -> Array:
    return integral(dist, lambda _, density: density, shapes, high=x)


def upper_tail(dist: Any, x: Array, *shapes: Array) -> Array:
    return integral(dist, lambda _, density: density, shapes, low=x)


def _log_tail(tail: Function, other: Function, *args: Array) -> Array:
    near = follow(tail, *args)
    return np.where(near < 0.5, np.log(near), np.log1p(-follow(other, *args)))


LOG_TAILS: dict[str, Function] = {
    "_logcdf": lambda dist, *args: _log_tail(dist._cdf, dist._sf, *args),
    "_logsf": lambda dist, *args: _log_tail(dist._sf, dist._cdf, *args),
}
for _name in LOG_TAILS.keys() & vars(rv_continuous).keys():  # SciPy's own search for the median
    overrides(rv_continuous, _name)(LOG_TAILS[_name])


def total(term: Function, low: Array, high: Array, *args: Array, most: Array = np.inf) -> Array:
    """The sum of `term(k, *args)` for whole `k` from `low` to `high`. `most` bounds their number, if it is known."""
    if is_abstract(high - low) and not is_abstract(most) and np.max(most) < 1e4:
        length = np.max(most)
    else:
        length = np.max(np.where(np.isfinite(high - low), high - low, 0), initial=0) + 1
    length = concrete(np.floor(length), "a sum over a discrete distribution", "Close over the counts.")
    low, high, *columns = (np.expand_dims(x, -1) for x in (low, high, *args))
    k = low + np.arange(int(length))
    return np.sum(np.where(k <= high, term(np.minimum(k, np.floor(high)), *columns), 0), -1)


@overrides(rv_discrete, "_cdf")
def lower_sum(dist: Any, k: Array, *shapes: Array) -> Array:
    low, high = follow(dist._get_support, *shapes)
    return total(functools.partial(follow, dist._pmf), low, np.minimum(k, high), *shapes, most=high - low + 1)


def upper_sum(dist: Any, k: Array, *shapes: Array) -> Array:
    low, high = follow(dist._get_support, *shapes)
    first = np.maximum(np.floor(k) + 1, low)
    return total(functools.partial(follow, dist._pmf), first, high, *shapes, most=high - low + 1)


def expectation(dist: Any, weigh: Function, shapes: Sequence[Array]) -> Array:
    """The integral or the sum of `weigh(x, density)` over the support."""
    if isinstance(dist, rv_continuous):
        return integral(dist, weigh, shapes)
    low, high = follow(dist._get_support, *shapes)
    ends = concrete(np.all(np.isfinite(high - low)), f"a moment of {dist.name}", "Close over the counts.")
    if not ends:
        raise TracingError(
            f"funcgrad cannot follow this moment or entropy of {dist.name} in its shapes: it is an infinite series. "
            "Sum over pmf(np.arange(n)) for a large enough n."
        )
    return total(lambda k, *shapes: weigh(k, follow(dist._pmf, k, *shapes)), low, high, *shapes)


@overrides(rv_continuous, "_munp")
def raw_moment(dist: Any, order: int, *shapes: Array) -> Array:
    return expectation(dist, lambda x, density: x**order * density, shapes)


def moment_by_quantiles(dist: Any, order: int, *shapes: Array) -> Array:
    power = quietly(lambda q, *shapes: follow(dist._ppf, array(q), *shapes) ** order)
    return entrywise(lambda *shapes: integrate.quad(power, 0, 1, shapes)[0], *shapes)


@overrides(rv_continuous, "_entropy")
@overrides(rv_discrete, "_entropy")
def entropy(dist: Any, *shapes: Array) -> Array:
    return expectation(dist, lambda _, density: np.where(density == 0, 0, sp.entr(density)), shapes)
