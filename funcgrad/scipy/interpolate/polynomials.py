"""`PPoly`, a polynomial in each interval. Its coefficients `c` have the axes (power, interval, ...), highest first."""

import math
from typing import Any

import numpy as np
from scipy.interpolate import BSpline, PPoly

from funcgrad.core.errors import TracingError
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.indexing import take
from funcgrad.numpy.arrays.operands import array, concrete
from funcgrad.scipy.classes import method, share, store
from funcgrad.scipy.interpolate.bsplines import evaluated
from funcgrad.scipy.interpolate.pieces import (
    at_axis,
    implicit,
    in_period,
    integral,
    piece_of,
    placeholder,
    replaced_outside,
)
from funcgrad.scipy.samples import check, doubles, leading


def _horner(c: Any, offset: Array) -> Array:
    out = c[0] if len(c) > 1 else c[0] + 0 * offset  # a NaN among the points stays one
    for coefficient in c[1:]:
        out = out * offset + coefficient
    return out


def _differentiated(c: Array, nu: int) -> Array:
    if nu >= len(c):
        return np.zeros((1, *c.shape[1:]), c.dtype)
    factors = np.array([math.perm(power, nu) for power in range(len(c) - 1, nu - 1, -1)], float)
    return c[:-nu] * leading(factors, c.ndim) if nu else c


def _integrated(c: Array, breaks: Array) -> Array:
    """The coefficients of the integral from the first break."""
    c = c / leading(np.arange(len(c), 0.0, -1), c.ndim)
    widths = leading(np.diff(breaks), c.ndim - 1)
    areas = (_horner(c, widths) * widths)[:-1]
    return np.concatenate([c, np.pad(np.cumsum(areas, 0), [(1, 0)] + [(0, 0)] * (c.ndim - 2))[None]])


def _values(c: Array, breaks: Array, x: Array, nu: int = 0, extrapolate: Any = True) -> Array:
    if extrapolate == "periodic":
        x = in_period(x, breaks[0], breaks[-1])
    sign = np.where(breaks[-1] < breaks[0], -1.0, 1.0)  # the breaks may descend
    ascending, along = sign * breaks, sign * x
    piece = piece_of(ascending, along)
    out = _horner(_differentiated(take(c, piece, 1), nu), leading(x - take(breaks, piece), x.ndim + c.ndim - 2))
    return out if extrapolate else replaced_outside(out, along, ascending[0], ascending[-1])


@method(PPoly, "construct_fast")
def _construct(cls: type, c: Any, x: Any, extrapolate: Any = None, axis: int = 0) -> Any:
    extrapolate = True if extrapolate is None else extrapolate
    return store(object.__new__(cls), c=array(c), x=array(x), extrapolate=extrapolate, axis=axis)


@method(PPoly, "__init__")
def _init(self: Any, c: Any, x: Any, extrapolate: Any = None, axis: int = 0) -> None:
    PPoly.__init__(self, placeholder(c), placeholder(x, increasing=True), extrapolate, axis)
    steps = np.diff(x := doubles(x))
    check(np.all(steps >= 0) | np.all(steps <= 0), "`x` must be strictly increasing or decreasing.")
    store(self, c=(c := np.moveaxis(doubles(c), (axis, axis + 1), (0, 1))), x=x)
    if c.flags.c_contiguous:
        share(self, "c", c)


@method(PPoly, "__call__")
def _call(self: Any, x: Any, nu: int = 0, extrapolate: Any = None) -> Array:
    if nu < 0:
        raise ValueError("Order of derivative cannot be negative")
    extrapolate = self.extrapolate if extrapolate is None else extrapolate
    return at_axis(_values(self.c, self.x, x := doubles(x), nu, extrapolate), x, self.axis)


@method(PPoly, "derivative")
def _derivative(self: Any, nu: int = 1) -> Any:
    c = _differentiated(self.c, max(nu, 0))
    for _ in range(-nu):
        c = _integrated(c, self.x)
    extrapolate = False if nu < 0 and self.extrapolate == "periodic" else self.extrapolate
    return _construct(type(self), c, self.x, extrapolate, self.axis)


@method(PPoly, "antiderivative")
def _antiderivative(self: Any, nu: int = 1) -> Any:
    return _derivative(self, -nu)


@method(PPoly, "integrate")
def _integrate(self: Any, a: Any, b: Any, extrapolate: Any = None) -> Array:
    extrapolate = self.extrapolate if extrapolate is None else extrapolate
    c, period = _integrated(self.c, self.x), (self.x[0], self.x[-1]) if extrapolate == "periodic" else None
    return integral(lambda x: _values(c, self.x, doubles(x), extrapolate=bool(extrapolate)), a, b, period)


@method(PPoly, "solve")
def _solve(self: Any, y: Any = 0.0, discontinuity: bool = True, extrapolate: Any = None) -> Array:
    if self.c.ndim != 2:
        raise TracingError("funcgrad follows the roots of one curve at a time. Make an interpolator for each column.")
    c, x, level = (concrete(v, "A spline's roots", "Bracket one for brentq.") for v in (self.c, self.x, y))
    roots = PPoly.construct_fast(c, x, self.extrapolate).solve(level, discontinuity, extrapolate)
    return implicit(lambda x: _values(self.c, self.x, x) - y, roots)


@method(PPoly, "from_spline")
def _from_spline(cls: type, tck: Any, extrapolate: Any = None) -> Any:
    if isinstance(tck, BSpline):
        tck, extrapolate = tck.tck, tck.extrapolate if extrapolate is None else extrapolate
    t, c, k = doubles(tck[0]), doubles(tck[1]), tck[2]
    return _construct(
        cls, [evaluated(t, c, k, t[:-1], nu) / math.factorial(nu) for nu in range(k, -1, -1)], t, extrapolate
    )
