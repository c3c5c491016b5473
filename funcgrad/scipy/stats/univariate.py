"""The public methods of `rv_continuous` and `rv_discrete`, built on each distribution's standard form.

SciPy's own drop the entries outside the support, so their shapes depend on the data. These select with `where`.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
import scipy.stats
from scipy.stats import rv_continuous, rv_discrete

from funcgrad.core.errors import TracingError
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import untraced
from funcgrad.numpy.arrays.operands import array
from funcgrad.ops.arithmetic import patched
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.ops.domains import in_domain
from funcgrad.ops.special import count
from funcgrad.scipy.replacements import Function, holds_traced
from funcgrad.scipy.stats import densities
from funcgrad.scipy.stats.densities import doubles
from funcgrad.scipy.stats.formulas import COUNTS, UNFOLLOWED, away_from_seams
from funcgrad.scipy.stats.standard import entrywise, follow, integral, overrides, searched

_FROZEN = {rv_continuous: type(scipy.stats.norm()), rv_discrete: type(scipy.stats.poisson(1))}
_SAMPLED = type(rv_discrete(values=([0], [1])))
METHODS: set[str] = set()


def _method(*names: str, of: Sequence[type] = tuple(_FROZEN)) -> Function:
    """Register a stand-in. One that serves several methods takes the name first."""

    def register(traceable: Function) -> Function:
        for cls in of:
            for name in names or [traceable.__name__]:
                overrides(cls, name)(functools.partial(traceable, name) if names else traceable)
                METHODS.add(name)
        return traceable

    return register


class _Member:
    """A distribution with its parameters."""

    def __init__(self, dist: Any, args: Sequence[Any], kwargs: dict[str, Any], method: str) -> None:
        args, kwargs = untraced.substituted(untraced.contents, (tuple(args), kwargs))
        shapes, loc, scale = dist._parse_args(*args, **kwargs)
        self.dist, self.is_discrete = dist, isinstance(dist, rv_discrete)
        self.is_scipys = type(dist).__module__.startswith("scipy.") and type(dist) is not _SAMPLED
        # A user's code may index with a whole shape or count, so those keep their dtype.
        self.convert = doubles if self.is_scipys else _widened
        *shapes, self.loc, self.scale = self.convert(*shapes, loc, scale)
        counts = COUNTS.get(type(dist), ())
        shapes = [count(x) if i in counts else x for i, x in enumerate(shapes)]
        self.shapes = away_from_seams(dist, method, shapes)
        self.valid = cast(array(follow(dist._argcheck, *self.shapes)), np.dtype(bool)) & (self.scale > 0)

    def require_formulas(self) -> None:
        if type(self.dist) in UNFOLLOWED:
            raise TracingError(
                f"funcgrad cannot follow scipy.stats.{self.dist.name}, whose density is a compiled or iterative "
                "routine. Wrap the call with @fg.primitive and give it a VJP."
            )

    @functools.cached_property
    def support(self) -> list[Array]:
        return doubles(*follow(self.dist._get_support, *self.shapes))

    @property
    def is_fixed(self) -> bool:
        """Whether the standard form is a constant, which SciPy can compute."""
        return not holds_traced(self.dist, *self.shapes)

    def standardised(self, x: Any) -> Array:
        (x,) = self.convert(untraced.contents(x))
        return x - self.loc if self.is_discrete else (x - self.loc) / self.scale

    def moved_inside(self, z: Array, inside: Array) -> Array:
        def middle() -> Array:
            low, high = self.support
            point = np.where(np.isfinite(low), np.minimum(low + 1, (low + high) / 2), np.minimum(high - 1, 0))
            return cast(np.floor(point), z.dtype) if self.is_discrete else stop_gradient(point)

        return patched(z, ~inside, middle)

    def standard(self, name: str, z: Array, inside: Array) -> Array:
        """One of the standard form's methods. Its entries mean nothing where `inside` is false."""
        self.require_formulas()
        shape = np.broadcast_shapes(z.shape, *map(np.shape, self.shapes))
        if self.is_scipys:
            args = map(np.atleast_1d, [np.broadcast_to(z, shape) if z.shape != shape else z, *self.shapes])
        else:  # as SciPy promises a subclass: vectors of one length, and only points of the support
            z = self.moved_inside(z, inside)
            args = (np.broadcast_to(x, shape).flatten() for x in (z, *self.shapes))
        out = array(follow(getattr(self.dist, f"_{name}"), *args))
        return np.reshape(out, shape) if out.size == math.prod(shape) else np.broadcast_to(np.squeeze(out), shape)

    def checked(self, out: Array, defined: Array = True) -> Array:
        """`out`, but the distribution's `badvalue` at invalid parameters."""
        valid = self.valid & defined
        (out,) = doubles(out)
        if not is_traced(valid) and np.all(valid) and np.broadcast_shapes(out.shape, valid.shape) == out.shape:
            return out[()]
        bad = self.dist.badvalue
        return (densities.if_valid(out, valid) if np.isnan(bad) else np.where(valid, out, bad))[()]


def _widened(*values: Any) -> list[Array]:
    return [doubles(x)[0] if x.dtype.kind == "f" else x for x in map(array, values)]


@_method("pdf", "logpdf", of=[rv_continuous])
def _density(name: str, dist: Any, x: Any, *args: Any, **kwargs: Any) -> Array:
    member, nothing = _Member(dist, args, kwargs, name), -np.inf if name == "logpdf" else 0.0
    z = member.standardised(x)
    inside = follow(dist._support_mask, z, *member.shapes)
    standard = member.standard(name, z, inside)
    out = standard - np.log(member.scale) if name == "logpdf" else standard / member.scale
    # A density of 0 counts as outside the support, or its slopes would be 0 times infinity.
    return member.checked(np.where((inside & (standard != nothing)) | ~member.valid, out, nothing), ~np.isnan(z))


@_method("pmf", "logpmf", of=[rv_discrete])
def _mass(name: str, dist: Any, k: Any, *args: Any, **kwargs: Any) -> Array:
    member = _Member(dist, args, kwargs, name)
    k, (low, high) = count(member.standardised(k)), member.support
    inside = (k >= low) & (k <= high)
    if type(dist) is not _SAMPLED:
        inside = inside & follow(dist._nonzero, k, *member.shapes)
    out = np.where(inside | ~member.valid, member.standard(name, k, inside), -np.inf if name == "logpmf" else 0.0)
    return member.checked(out, ~np.isnan(k))


@_method("cdf", "logcdf", "sf", "logsf")
def _tail(name: str, dist: Any, x: Any, *args: Any, **kwargs: Any) -> Array:
    member = _Member(dist, args, kwargs, name)
    z, (low, high) = member.standardised(x), member.support
    inside = ((z >= low) & np.isfinite(z) if member.is_discrete else z > low) & (z < high)
    empty, full = (-np.inf, 0.0) if name.startswith("log") else (0.0, 1.0)
    outside = np.where((z >= high) == name.endswith("cdf"), full, empty)
    standard = member.standard(name, member.moved_inside(z, inside), np.True_)  # a sum or an integral needs that
    out = np.where(inside | ~member.valid, standard, outside)
    return member.checked(out, ~np.isnan(z))


@_method("ppf", "isf")
def _quantile(name: str, dist: Any, q: Any, *args: Any, **kwargs: Any) -> Array:
    member = _Member(dist, args, kwargs, name)
    (q,) = doubles(untraced.contents(q))
    if member.is_fixed and not is_traced(q):
        z = getattr(dist, name)(q, *member.shapes)
    elif member.is_discrete:
        z = searched(dist, name, q, *member.shapes)
    else:
        inside, (low, high) = (q > 0) & (q < 1), member.support
        z = member.standard(name, np.where(inside, q, 0.5), np.True_)
        z = patched(z, ~inside, lambda: np.where((q == 0) == (name == "ppf"), low, high))
    return member.checked(_placed(z, member), (q >= 0) & (q <= 1))


def _placed(z: Array, member: _Member) -> Array:
    """An infinite point stays where it is as `loc` and `scale` move."""
    return np.where(np.isinf(z), np.sign(z) * np.inf, z * member.scale + member.loc)


@_method()
def support(dist: Any, *args: Any, **kwargs: Any) -> tuple[Array, ...]:
    member = _Member(dist, args, kwargs, "support")
    return tuple(member.checked(_placed(end, member)) for end in member.support)


@_method()
def median(dist: Any, *args: Any, **kwargs: Any) -> Array:
    return follow(dist.ppf, 0.5, *args, **kwargs)


@_method()
def interval(dist: Any, confidence: Any, *args: Any, **kwargs: Any) -> tuple[Array, ...]:
    (level,) = doubles(confidence)
    level = in_domain(level, ~((level < 0) | (level > 1)), "interval needs a confidence between 0 and 1.")
    return tuple(follow(dist.ppf, (1 + side * level) / 2, *args, **kwargs) for side in (-1, 1))


def _standard_moments(member: _Member, moments: str) -> list[Array]:
    """Those of the mean, variance, skewness and excess kurtosis that `moments` names by their initials."""
    dist, shapes = member.dist, member.shapes
    if member.is_fixed:
        found = dist.stats(*shapes, moments=moments)
        return [*found] if type(found) is tuple else [found]
    member.require_formulas()
    vectors = np.broadcast_arrays(*map(np.atleast_1d, shapes))
    options = {"moments": moments} if dist._stats_has_moments else {}
    known = dict(zip("mvsk", follow(dist._stats, *vectors, **options), strict=True))
    raw = functools.cache(lambda order: follow(dist._munp, order, *vectors))

    def central(order: int) -> Array:
        return sum(math.comb(order, j) * (raw(j) if j else 1) * (-raw(1)) ** (order - j) for j in range(order + 1))

    formulas = {
        "m": lambda: raw(1),
        "v": lambda: np.where(np.isinf(raw(1)), np.inf, central(2)),
        "s": lambda: central(3) / central(2) ** 1.5,
        "k": lambda: central(4) / central(2) ** 2 - 3,
    }
    values = [formulas[key]() if known[key] is None else known[key] for key in "mvsk" if key in moments]
    shape = np.broadcast_shapes(*map(np.shape, shapes))
    return [np.broadcast_to(x, shape or (1,)).reshape(shape) for x in doubles(*values)]


@_method()
def stats(dist: Any, *args: Any, moments: str = "mv", **kwargs: Any) -> Any:
    if len(args) > dist.numargs + (1 if isinstance(dist, rv_discrete) else 2):
        args, moments = args[:-1], args[-1]
    member, out = _Member(dist, args, kwargs, "stats"), []
    for key, x in zip((key for key in "mvsk" if key in moments), _standard_moments(member, moments), strict=True):
        x = x * member.scale + member.loc if key == "m" else x * member.scale**2 if key == "v" else x
        out.append(member.checked(x, ~np.isnan(member.loc)))
    return out[0] if len(out) == 1 else tuple(out)


@_method("mean", "var", "std")
def _summary(name: str, dist: Any, *args: Any, **kwargs: Any) -> Array:
    out = stats(dist, *args, **kwargs, moments="m" if name == "mean" else "v")
    return np.sqrt(out) if name == "std" else out


@_method()
def moment(dist: Any, order: int, *args: Any, **kwargs: Any) -> Array:
    if order < 0 or order != int(order):
        raise ValueError(f"the order of a moment must be a whole number that is not negative, but it is {order}.")
    member, order = _Member(dist, args, kwargs, "moment"), int(order)
    raw: list[Array] = [1.0]
    if member.is_fixed:
        raw += [dist.moment(j, *member.shapes) for j in range(1, order + 1)]
    elif order:
        mean, variance, skew, excess, *_ = *_standard_moments(member, "mvsk"[:order]), 0, 0, 0
        central = [1, 0, variance, skew * variance**1.5, (excess + 3) * variance**2]
        for n in range(1, order + 1):
            terms = (math.comb(n, j) * central[j] * mean ** (n - j) for j in range(n + 1))
            raw.append(sum(terms) if n < len(central) else entrywise(_raw_moment(dist, n), *member.shapes))
    terms = (math.comb(order, j) * raw[j] * member.scale**j * member.loc ** (order - j) for j in range(order))
    top = raw[order] * member.scale**order
    return member.checked(np.where(np.isinf(top), top, sum(terms) + top))


def _raw_moment(dist: Any, order: int) -> Function:
    return lambda *shapes: follow(dist._munp, order, *shapes)


@_method()
def entropy(dist: Any, *args: Any, **kwargs: Any) -> Array:
    member = _Member(dist, args, kwargs, "entropy")
    if member.is_fixed:
        standard = dist.entropy(*member.shapes)
    else:
        member.require_formulas()
        standard = entrywise(functools.partial(follow, dist._entropy), *member.shapes)
    return member.checked(standard + np.log(member.scale), ~np.isnan(member.loc))


@_method(of=[rv_continuous])
def expect(
    dist: Any,
    func: Function | None = None,
    args: Sequence[Any] = (),
    loc: Any = 0,
    scale: Any = 1,
    lb: Any = None,
    ub: Any = None,
    conditional: bool = False,
) -> Array:
    member = _Member(dist, args, {"loc": loc, "scale": scale}, "expect")
    member.require_formulas()
    low, high = (None if x is None else np.clip(member.standardised(x), *member.support) for x in (lb, ub))

    def weigh(z: Array, density: Array) -> Array:
        x = z * scale + loc
        return (follow(func, x) if func else x) * density

    out = integral(dist, weigh, member.shapes, low, high)
    return member.checked(out / integral(dist, lambda _, p: p, member.shapes, low, high) if conditional else out)


@_method()
def nnlf(dist: Any, theta: Any, x: Any) -> Array:
    loc, scale, shapes = dist._unpack_loc_scale(untraced.contents(theta))
    if isinstance(dist, rv_discrete):
        terms = follow(dist.logpmf, x, *shapes, loc)
    else:
        terms = follow(dist.logpdf, x, *shapes, loc, scale)
    valid = follow(dist._argcheck, *doubles(*shapes)) & (scale > 0)
    return np.where(valid, -np.sum(terms, 0), np.inf)[()]


@_method()
def rvs(dist: Any, *args: Any, size: Any = None, random_state: Any = None, **kwargs: Any) -> Array:
    """A draw is a standard one, shifted and scaled."""
    if len(args) > dist.numargs + 2:
        args, size = args[:-1], args[-1]
    member = _Member(dist, args, kwargs, "rvs")
    if member.is_discrete or not member.is_fixed:
        raise TracingError(
            f"funcgrad cannot follow {dist.name}.rvs in a shape parameter, or for a discrete distribution. Draw with "
            "fg.random, or apply ppf to uniform noise."
        )
    zeros = np.zeros(np.broadcast_shapes(member.loc.shape, member.scale.shape))
    draws = follow(rv_continuous.rvs.__get__(dist), *member.shapes, zeros, size=size, random_state=random_state)
    return draws * in_domain(member.scale, member.scale >= 0, "rvs needs a scale of at least 0.") + member.loc


@_method()
def freeze(dist: Any, *args: Any, **kwargs: Any) -> Any:
    """SciPy's frozen distribution, without the copy of `dist` that takes it most of a millisecond."""
    frozen: Any = object.__new__(_FROZEN[rv_discrete if isinstance(dist, rv_discrete) else rv_continuous])
    frozen.dist, frozen.args, frozen.kwds = traceable_twin(dist), args, kwargs
    frozen.a, frozen.b = follow(dist._get_support, *doubles(*dist._parse_args(*args, **kwargs)[0]))
    return frozen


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


def _call(dist: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    method = getattr(dist, name)
    out = follow(method, *args, **kwargs) if holds_traced(dist, *args, *kwargs.values()) else method(*args, **kwargs)
    if name == "freeze" and out.dist.freeze.__class__ is not functools.partial:
        out.dist = traceable_twin(out.dist)
    return out


def traceable_twin(dist: Any, names: Iterable[str] = METHODS) -> Any:
    """An object of the same class, whose methods take traced values without `adapt`."""
    twin = object.__new__(type(dist))
    methods = {name: functools.partial(_call, dist, name) for name in names if hasattr(dist, name)}
    vars(twin).update(vars(dist) | methods)
    return twin
