"""`RegularGridInterpolator` and `interpn`."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.interpolate
from scipy.interpolate import RegularGridInterpolator

from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.indexing import getitem, take, take_along_axis
from funcgrad.numpy.arrays.operands import array
from funcgrad.numpy.arrays.views import as_array
from funcgrad.numpy.routines.mathematical.miscellaneous import inexact
from funcgrad.scipy.classes import method, mirrors, share, store
from funcgrad.scipy.interpolate.bsplines import tensor_product
from funcgrad.scipy.interpolate.cubics import hermite, monotone_slopes
from funcgrad.scipy.interpolate.fitting import interpolating
from funcgrad.scipy.interpolate.pieces import piece_of, placeholder
from funcgrad.scipy.replacements import replaces
from funcgrad.scipy.samples import check, doubles, leading, weighted

_SPLINES = {"slinear": 1, "cubic": 3, "quintic": 5}


def _spline(grid: Sequence[Array], values: Array, k: int) -> Any:
    """The interpolating tensor product, from one solve along each axis."""
    knots, c = [], doubles(values)
    for axis, x in enumerate(grid):
        t, rows = interpolating(x, np.moveaxis(c, axis, 0), k)
        knots.append(t)
        c = np.moveaxis(rows, 0, axis)
    return SimpleNamespace(t=knots, c=c, k=[k] * len(grid))


@method(RegularGridInterpolator, "__init__")
def _init(
    self: Any, points: Any, values: Any, method: str = "linear", bounds_error: bool = True, fill_value: Any = np.nan,
    *, solver: Any = None, solver_args: Any = None,
) -> None:  # fmt: skip
    grid, values = [*map(doubles, points)], inexact(values)
    stand_ins = [placeholder(x, increasing=True) for x in grid], placeholder(values)
    # The legacy methods have the same checks, and solve nothing yet. Our solve is direct, so it needs no solver.
    unsolved, options = (f"{method}_legacy", {}) if method in _SPLINES else (method, {"solver": solver})
    RegularGridInterpolator.__init__(self, *stand_ins, unsolved, bounds_error, placeholder(fill_value), **options)
    for axis, x in enumerate(grid):
        if is_traced(descends := x[-1] < x[0]) or descends:
            grid[axis], values = np.where(descends, x[::-1], x), np.where(descends, np.flip(values, axis), values)
        check(np.diff(grid[axis]) > 0, f"The points in dimension {axis} must be strictly ascending or descending")
    store(self, grid=tuple(grid), values=values, fill_value=fill_value, method=method)
    if method not in _SPLINES:
        share(self, "values", values)
    self._spline = _spline(grid, values, _SPLINES[method]) if method in _SPLINES else None


def _cell(x: Array, at: Array) -> tuple[Array, Array]:
    """The two grid points around each place, and its share of the way from the first to the second."""
    first = piece_of(x, at)
    if len(x) == 1:
        return np.stack([first, first]), np.zeros(at.shape)
    low, high = take(x, ends := np.stack([first, first + 1]))
    return ends, (at - low) / (high - low)


def _pchip(grid: Sequence[Array], values: Array, places: Sequence[Array]) -> Array:
    """Along one axis after another, from the last. The method is not linear, so each point has its own curves."""
    out = np.expand_dims(values, len(grid))
    for axis in reversed(range(len(grid))):
        x, y, piece = grid[axis], np.moveaxis(out, (axis, axis + 1), (0, 1)), piece_of(grid[axis], places[axis])
        h = leading(np.diff(x), y.ndim)
        m = np.diff(y, axis=0) / h
        c = take_along_axis(hermite(y, monotone_slopes(h, m), h, m), leading(piece[None, None], y.ndim + 1), 1)[:, 0]
        offset = leading(places[axis] - take(x, piece), y.ndim - 1)
        out = np.moveaxis(((c[0] * offset + c[1]) * offset + c[2]) * offset + c[3], 0, axis)
    return out


def _within(self: Any, places: Sequence[Array], method: str, nu: Any) -> Array:
    grid, values = self.grid, array(self.values)
    if nu is not None and method not in _SPLINES:
        raise ValueError(f"Can only compute derivatives for methods {[*_SPLINES]}, got method={method!r}.")
    if method.removesuffix("_legacy") in _SPLINES:
        kept = method == self.method and method in _SPLINES
        spline = self._spline if kept else _spline(grid, values, _SPLINES[method.removesuffix("_legacy")])
        return tensor_product(spline.t, spline.c, spline.k, places, nu)
    if method == "pchip":
        return _pchip(grid, values, places)
    cells = [*map(_cell, grid, places)]
    if method == "nearest":
        return getitem(values, tuple(np.where(share <= 0.5, ends[0], ends[1]) for ends, share in cells))
    if method != "linear":
        raise ValueError(f"Method '{method}' is not defined")
    return weighted(values, [(ends, np.stack([1 - share, share])) for ends, share in cells])


@method(RegularGridInterpolator, "__call__")
def _call(self: Any, xi: Any, method: str | None = None, *, nu: Any = None) -> Array:
    count = len(self.grid)
    if isinstance(xi, tuple) and len(xi) != 1:
        xi = np.stack(np.broadcast_arrays(*map(doubles, xi)), -1)
    elif (xi := doubles(xi[0] if isinstance(xi, tuple) else xi)).ndim == 1:
        xi = xi.reshape(-1, count)
    if xi.shape[-1:] != (count,):
        raise ValueError(f"The requested points of shape {xi.shape} do not have this grid's dimension {count}.")
    places = [*xi.reshape(-1, count).T]
    inside = functools.reduce(
        np.logical_and, [(x[0] <= at) & (at <= x[-1]) for x, at in zip(self.grid, places, strict=True)]
    )
    if self.bounds_error:
        check(inside, "One of the requested xi is out of bounds")
    out = _within(self, places, self.method if method is None else method, nu)
    if not self.bounds_error:
        if self.fill_value is not None:
            out = np.where(leading(inside, out.ndim), out, self.fill_value)
        out = np.where(leading(np.any(np.isnan(xi), -1).reshape(-1), out.ndim), np.nan, out)
    return as_array(out.reshape(xi.shape[:-1] + out.shape[1:]))


@replaces(scipy.interpolate.interpn)
def _interpn(
    points: Any, values: Any, xi: Any, method: str = "linear", bounds_error: bool = True, fill_value: Any = np.nan
) -> Array:
    if method == "splinef2d":  # FITPACK's bicubic spline has the same knots
        method = "cubic_legacy"
        if len(points) != 2 or array(values).ndim != 2 or (fill_value is None and not bounds_error):
            raise ValueError("The method splinef2d needs scalar data on a 2-D grid, and does not extrapolate.")
    return mirrors[RegularGridInterpolator](points, values, method, bounds_error, fill_value)(xi)
