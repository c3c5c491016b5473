"""The moments, entropy and expectations of a univariate distribution."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import rv_continuous, rv_discrete

from funcgrad.core.types import Array
from funcgrad.scipy.replacements import Function
from funcgrad.scipy.stats.densities import doubles
from funcgrad.scipy.stats.standard import entrywise, follow, integral
from funcgrad.scipy.stats.univariate import Member, method


def _standard_moments(member: Member, moments: str) -> list[Array]:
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


@method()
def stats(dist: Any, *args: Any, moments: str = "mv", **kwargs: Any) -> Any:
    if len(args) > dist.numargs + (1 if isinstance(dist, rv_discrete) else 2):
        args, moments = args[:-1], args[-1]
    member, out = Member(dist, args, kwargs, "stats"), []
    for key, x in zip((key for key in "mvsk" if key in moments), _standard_moments(member, moments), strict=True):
        x = x * member.scale + member.loc if key == "m" else x * member.scale**2 if key == "v" else x
        out.append(member.checked(x, ~np.isnan(member.loc)))
    return out[0] if len(out) == 1 else tuple(out)


@method("mean", "var", "std")
def _summary(name: str, dist: Any, *args: Any, **kwargs: Any) -> Array:
    out = stats(dist, *args, **kwargs, moments="m" if name == "mean" else "v")
    return np.sqrt(out) if name == "std" else out


@method()
def moment(dist: Any, order: int, *args: Any, **kwargs: Any) -> Array:
    if order < 0 or order != int(order):
        raise ValueError(f"the order of a moment must be a whole number that is not negative, but it is {order}.")
    member, order = Member(dist, args, kwargs, "moment"), int(order)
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


@method()
def entropy(dist: Any, *args: Any, **kwargs: Any) -> Array:
    member = Member(dist, args, kwargs, "entropy")
    if member.is_fixed:
        standard = dist.entropy(*member.shapes)
    else:
        member.require_formulas()
        standard = entrywise(functools.partial(follow, dist._entropy), *member.shapes)
    return member.checked(standard + np.log(member.scale), ~np.isnan(member.loc))


@method(of=[rv_continuous])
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
    member = Member(dist, args, {"loc": loc, "scale": scale}, "expect")
    member.require_formulas()
    low, high = (None if x is None else np.clip(member.standardised(x), *member.support) for x in (lb, ub))

    def weigh(z: Array, density: Array) -> Array:
        x = z * scale + loc
        return (follow(func, x) if func else x) * density

    out = integral(dist, weigh, member.shapes, low, high)
    return member.checked(out / integral(dist, lambda _, p: p, member.shapes, low, high) if conditional else out)
