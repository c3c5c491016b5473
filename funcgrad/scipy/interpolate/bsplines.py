"""B-splines with knots `t`, coefficients `c` along axis 0 and degree `k`: values, derivatives and integrals."""

from typing import Any

import numpy as np
from scipy.interpolate import BSpline, NdBSpline

from funcgrad.core.types import Array
from funcgrad.numpy.arrays.indexing import take
from funcgrad.numpy.arrays.operands import array
from funcgrad.numpy.arrays.views import as_array
from funcgrad.scipy.classes import method, share, store
from funcgrad.scipy.interpolate.pieces import at_axis, in_period, integral, piece_of, placeholder, replaced_outside
from funcgrad.scipy.samples import check, clamped, doubles, leading, weighted


def basis(t: Array, k: int, x: Array, nu: int = 0) -> tuple[Array, Array]:
    """The stencil of the k + 1 basis functions that are not 0 at each point, or of their derivatives of order `nu`."""
    if nu < 0:
        raise ValueError("Order of derivative cannot be negative")
    first = piece_of(t[k : len(t) - k], x)
    near = take(t, first + leading(np.arange(1, 2 * k + 1), x.ndim + 1))
    values = np.full((1, *x.shape), float(nu <= k))
    for degree in range(1, k + 1):  # the recurrence of Cox and de Boor. Its last `nu` steps differentiate
        low, high = near[k - degree : k], near[k : k + degree]
        share = values / np.where(high == low, np.inf, high - low)
        falling, rising = (
            (share * (high - x), share * (x - low)) if degree <= k - nu else (-degree * share, degree * share)
        )
        values = np.concatenate([falling[:1], falling[1:] + rising[:-1], rising[-1:]])
    return first + leading(np.arange(k + 1), x.ndim + 1), values


def evaluated(t: Array, c: Array, k: int, x: Array, nu: int = 0) -> Array:
    return weighted(c, [basis(t, k, x, nu)])


def differentiated(t: Array, c: Array, k: int, nu: int) -> tuple[Array, Array, int]:
    """The derivative, or for a negative `nu` the integral. As in FITPACK, `c` is filled up to the length of `t`."""
    if nu > k:
        raise ValueError(f"Order of derivative (n = {nu}) must be <= order of spline (k = {k})")
    c, rest = c[: len(t) - k - 1], [(0, 0)] * (c.ndim - 1)
    for _ in range(nu):
        spans = leading(t[k + 1 : -1] - t[1 : -k - 1], c.ndim)
        check(spans != 0, f"The spline has internal repeated knots and is not differentiable {nu} times")
        t, c, k = t[1:-1], np.diff(c, axis=0) * k / spans, k - 1
    for _ in range(-nu):
        areas = c * leading(t[k + 1 :] - t[: -k - 1], c.ndim) / (k + 1)
        t, c, k = np.pad(t, 1, "edge"), np.pad(np.cumsum(areas, 0), [(1, 0), *rest]), k + 1
    return t, np.pad(c, [(0, k + 1), *rest], "edge" if nu < 0 else "constant"), k


def integrated(t: Array, c: Array, k: int, a: Any, b: Any, extrapolate: Any) -> Array:
    """From `a` to `b`. Without `extrapolate`, the spline is 0 outside its base interval."""
    ends, antiderivative = (t[k], t[-k - 1]), differentiated(t, c, k, -1)
    a, b = (x if extrapolate else clamped(x, *ends) for x in map(doubles, (a, b)))
    return integral(lambda x: evaluated(*antiderivative, x), a, b, ends if extrapolate == "periodic" else None)


@method(BSpline, "construct_fast")
def construct(cls: type, t: Any, c: Any, k: int, extrapolate: Any = True, axis: int = 0) -> Any:
    return store(object.__new__(cls), t=array(t), c=array(c), k=k, extrapolate=extrapolate, axis=axis)


@method(BSpline, "__init__")
def _init(self: Any, t: Any, c: Any, k: int, extrapolate: Any = True, axis: int = 0) -> None:
    BSpline.__init__(self, placeholder(t, increasing=True), placeholder(c), k, extrapolate, axis)
    t = doubles(t)
    check(np.all(np.isfinite(t)) & np.all(t[1:] >= t[:-1]), "Knots must be finite and in a non-decreasing order.")
    store(self, t=t, c=(c := np.moveaxis(doubles(c), axis, 0)))
    if c.flags.c_contiguous:
        share(self, "c", c)


@method(BSpline, "__call__")
def _call(self: Any, x: Any, nu: int = 0, extrapolate: Any = None) -> Array:
    extrapolate = self.extrapolate if extrapolate is None else extrapolate
    x, ends = doubles(x), (self.t[self.k], self.t[-self.k - 1])
    out = evaluated(self.t, self.c, self.k, in_period(x, *ends) if extrapolate == "periodic" else x, nu)
    return at_axis(out if extrapolate else replaced_outside(out, x, *ends), x, self.axis)


@method(BSpline, "derivative")
def derivative(self: Any, nu: int = 1) -> Any:
    return construct(type(self), *differentiated(self.t, self.c, self.k, nu), self.extrapolate, self.axis)


@method(BSpline, "antiderivative")
def antiderivative(self: Any, nu: int = 1) -> Any:
    extrapolate = self.extrapolate != "periodic" and self.extrapolate
    return construct(type(self), *differentiated(self.t, self.c, self.k, -nu), extrapolate, self.axis)


@method(BSpline, "integrate")
def _integrate(self: Any, a: Any, b: Any, extrapolate: Any = None) -> Array:
    return integrated(self.t, self.c, self.k, a, b, self.extrapolate if extrapolate is None else extrapolate)


def tensor_product(t: Any, c: Array, k: Any, points: Any, nu: Any = None) -> Array:
    """A spline in several variables. `t`, `k`, `points` and `nu` have an entry for each."""
    return weighted(c, [basis(*each) for each in zip(t, k, points, [0] * len(t) if nu is None else nu, strict=True)])


@method(NdBSpline, "__init__")
def _init_many(self: Any, t: Any, c: Any, k: Any, *, extrapolate: Any = None) -> None:
    NdBSpline.__init__(self, t, placeholder(c), k, extrapolate=extrapolate)
    store(self, c=doubles(c))


@method(NdBSpline, "__call__")
def _call_many(self: Any, xi: Any, *, nu: Any = None, extrapolate: Any = None) -> Array:
    out = tensor_product(self.t, self.c, self.k, points := [*np.moveaxis(doubles(xi), -1, 0)], nu)
    if not (self.extrapolate if extrapolate is None else extrapolate):
        for t, k, x in zip(self.t, self.k, points, strict=True):
            out = replaced_outside(out, x, t[k], t[-k - 1])
    return as_array(out)
