"""The public methods of `rv_continuous` and `rv_discrete`, built on each distribution's standard form.

SciPy's own drop the entries outside the support, so their shapes depend on the data. These select with `where`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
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
from funcgrad.scipy.stats.catalogue import COUNTS, UNFOLLOWED, away_from_seams
from funcgrad.scipy.stats.densities import doubles
from funcgrad.scipy.stats.standard import follow, overrides, searched

_SAMPLED = type(rv_discrete(values=([0], [1])))
METHODS: set[str] = set()


def method(*names: str, of: Sequence[type] = (rv_continuous, rv_discrete)) -> Function:
    """Register a stand-in. One that serves several methods takes the name first."""

    def register(traceable: Function) -> Function:
        for cls in of:
            for name in names or [traceable.__name__]:
                overrides(cls, name)(functools.partial(traceable, name) if names else traceable)
                METHODS.add(name)
        return traceable

    return register


class Member:
    """A distribution with its parameters."""

    def __init__(self, dist: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> None:
        args, kwargs = untraced.substituted(untraced.contents, (tuple(args), kwargs))
        shapes, loc, scale = dist._parse_args(*args, **kwargs)
        self.dist, self.is_discrete = dist, isinstance(dist, rv_discrete)
        self.is_scipys = type(dist).__module__.startswith("scipy.") and type(dist) is not _SAMPLED
        # A user's code may index with a whole shape or count, so those keep their dtype.
        self.convert = doubles if self.is_scipys else _widened
        *shapes, self.loc, self.scale = self.convert(*shapes, loc, scale)
        self.is_unpacked = dist.name == "poisson_binom"  # its one vector has become a shape for each trial
        counts = COUNTS.get(type(dist), ())
        shapes = [count(x) if i in counts else x for i, x in enumerate(shapes)]
        self.shapes = away_from_seams(dist, name, shapes)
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
        return not self.is_unpacked and not holds_traced(self.dist, *self.shapes)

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
            args = (np.atleast_1d(x) for x in (np.broadcast_to(z, shape) if z.shape != shape else z, *self.shapes))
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


@method("pdf", "logpdf", of=[rv_continuous])
def _density(name: str, dist: Any, x: Any, *args: Any, **kwargs: Any) -> Array:
    member, nothing = Member(dist, args, kwargs, name), -np.inf if name == "logpdf" else 0.0
    z = member.standardised(x)
    inside = follow(dist._support_mask, z, *member.shapes)
    standard = member.standard(name, z, inside)
    out = standard - np.log(member.scale) if name == "logpdf" else standard / member.scale
    # A density of 0 counts as outside the support, or its slopes would be 0 times infinity.
    return member.checked(np.where((inside & (standard != nothing)) | ~member.valid, out, nothing), ~np.isnan(z))


@method("pmf", "logpmf", of=[rv_discrete])
def _mass(name: str, dist: Any, k: Any, *args: Any, **kwargs: Any) -> Array:
    member = Member(dist, args, kwargs, name)
    k, (low, high) = count(member.standardised(k)), member.support
    inside = (k >= low) & (k <= high)
    if type(dist) is not _SAMPLED:
        inside = inside & follow(dist._nonzero, k, *member.shapes)
    out = np.where(inside | ~member.valid, member.standard(name, k, inside), -np.inf if name == "logpmf" else 0.0)
    return member.checked(out, ~np.isnan(k))


@method("cdf", "logcdf", "sf", "logsf")
def _tail(name: str, dist: Any, x: Any, *args: Any, **kwargs: Any) -> Array:
    member = Member(dist, args, kwargs, name)
    z, (low, high) = member.standardised(x), member.support
    inside = ((z >= low) & np.isfinite(z) if member.is_discrete else z > low) & (z < high)
    empty, full = (-np.inf, 0.0) if name.startswith("log") else (0.0, 1.0)
    outside = np.where((z >= high) == name.endswith("cdf"), full, empty)
    standard = member.standard(name, member.moved_inside(z, inside), np.True_)  # a sum or an integral needs that
    out = np.where(inside | ~member.valid, standard, outside)
    return member.checked(out, ~np.isnan(z))


@method("ppf", "isf")
def _quantile(name: str, dist: Any, q: Any, *args: Any, **kwargs: Any) -> Array:
    member = Member(dist, args, kwargs, name)
    (q,) = doubles(untraced.contents(q))
    if member.is_fixed and not is_traced(q):
        z = getattr(dist, name)(q, *member.shapes)
    elif member.is_unpacked:
        raise TracingError(f"funcgrad cannot follow {dist.name}.{name}. Count the entries of its cdf below q.")
    elif member.is_discrete:
        z = searched(dist, name, q, *member.shapes)
    else:
        inside, (low, high) = (q > 0) & (q < 1), member.support
        z = member.standard(name, np.where(inside, q, 0.5), np.True_)
        z = patched(z, ~inside, lambda: np.where((q == 0) == (name == "ppf"), low, high))
    return member.checked(_placed(z, member), (q >= 0) & (q <= 1))


def _placed(z: Array, member: Member) -> Array:
    """An infinite point stays where it is as `loc` and `scale` move."""
    return np.where(np.isinf(z), np.sign(z) * np.inf, z * member.scale + member.loc)


@method()
def support(dist: Any, *args: Any, **kwargs: Any) -> tuple[Array, ...]:
    member = Member(dist, args, kwargs, "support")
    return tuple(member.checked(_placed(end, member)) for end in member.support)


@method()
def median(dist: Any, *args: Any, **kwargs: Any) -> Array:
    return follow(dist.ppf, 0.5, *args, **kwargs)


@method()
def interval(dist: Any, confidence: Any, *args: Any, **kwargs: Any) -> tuple[Array, ...]:
    (level,) = doubles(confidence)
    level = in_domain(level, ~((level < 0) | (level > 1)), "interval needs a confidence between 0 and 1.")
    return tuple(follow(dist.ppf, (1 + side * level) / 2, *args, **kwargs) for side in (-1, 1))


@method()
def rvs(dist: Any, *args: Any, size: Any = None, random_state: Any = None, **kwargs: Any) -> Array:
    """A draw is a standard one, shifted and scaled."""
    if len(args) > dist.numargs + 2:
        args, size = args[:-1], args[-1]
    member = Member(dist, args, kwargs, "rvs")
    if member.is_discrete or not member.is_fixed:
        raise TracingError(
            f"funcgrad cannot follow {dist.name}.rvs in a shape parameter, or for a discrete distribution. Draw with "
            "fg.random, or apply ppf to uniform noise."
        )
    zeros = np.zeros(np.broadcast_shapes(member.loc.shape, member.scale.shape))
    draws = follow(rv_continuous.rvs.__get__(dist), *member.shapes, zeros, size=size, random_state=random_state)
    return draws * in_domain(member.scale, member.scale >= 0, "rvs needs a scale of at least 0.") + member.loc
