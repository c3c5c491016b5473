"""`interp1d`, in all its kinds."""

from typing import Any

import numpy as np
from scipy.interpolate import BSpline, interp1d

from funcgrad.core.types import Array
from funcgrad.numpy.arrays.indexing import take
from funcgrad.numpy.arrays.operands import array
from funcgrad.numpy.routines.mathematical.miscellaneous import inexact
from funcgrad.numpy.routines.sorting import searchsorted
from funcgrad.scipy.classes import method, share, store
from funcgrad.scipy.interpolate.bsplines import construct, evaluated
from funcgrad.scipy.interpolate.fitting import interpolating
from funcgrad.scipy.interpolate.pieces import at_axis, piece_of, placeholder
from funcgrad.scipy.samples import check, doubles, leading


def _is_pair(fill_value: Any) -> bool:
    return isinstance(fill_value, tuple) and len(fill_value) == 2


@method(interp1d, "__init__")
def _init(
    self: Any, x: Any, y: Any, kind: Any = "linear", axis: int = -1, copy: bool = True, bounds_error: Any = None,
    fill_value: Any = np.nan, assume_sorted: bool = False,
) -> None:  # fmt: skip
    fill = fill_value
    if not isinstance(fill, str):
        fill = tuple(map(placeholder, fill)) if _is_pair(fill) else placeholder(fill)
    interp1d.__init__(self, placeholder(x, increasing=True), placeholder(y), kind, axis, True, bounds_error, fill)
    x, y = array(x), inexact(y)
    if not assume_sorted:
        order = np.argsort(x, kind="stable")
        x, y = take(x, order), take(y, order, axis)
    store(self, x=x, y=y, _fill_value_orig=fill_value)
    if self._kind == "spline":
        k, rows = self._spline.k, doubles(np.moveaxis(y, axis, 0))
        self._spline = construct(BSpline, *interpolating(doubles(x), rows.reshape(len(x), -1), k), k)
    elif not copy:
        share(self, "y", y)


def _within(self: Any, y: Array, points: Array, extrapolates: bool) -> Array:
    """The values at a vector of points, as if they were in bounds. `y` is a matrix."""
    x, kind = self.x, self._kind
    if kind == "spline":
        t, c, k = self._spline.tck
        out = evaluated(t, c, k, doubles(points))
        return out if k < 2 else np.where(np.any(np.isnan(x)) | np.any(np.isnan(y)), np.nan, out)
    if kind in ("nearest", "nearest-up"):
        return take(y, searchsorted(x[1:] / 2 + x[:-1] / 2, points, "left" if kind == "nearest" else "right"), 0)
    if kind in ("previous", "next"):
        index = searchsorted(x, points, "left") if kind == "next" else searchsorted(x, points, "right") - 1
        return np.where(((index < 0) | (index == len(x)))[:, None], np.nan, take(y, index, 0, mode="clip"))
    if self.y.ndim == 1 and y.dtype == float and x.dtype in (float, int) and not extrapolates:
        return np.interp(points, x, self.y)[:, None]  # as SciPy does, which matters at repeated points
    low = piece_of(x, points, "left")
    (x0, x1), (y0, y1) = (take(v, np.stack([low, low + 1]), 0, mode="clip") for v in (x[:, None], y))
    return (y1 - y0) / (x1 - x0) * (points[:, None] - x0) + y0


@method(interp1d, "__call__")
def _call(self: Any, x: Any) -> Array:
    x, y, fill = inexact(x), np.moveaxis(self.y, self.axis, 0), self.fill_value
    out = _within(self, y.reshape(len(y), -1), x.reshape(-1), isinstance(fill, str)).reshape(x.shape + y.shape[1:])
    below, above = x < self.x[0], x > self.x[-1]
    if self.bounds_error:
        check(~below, "A value in x_new is below the interpolation range.")
        check(~above, "A value in x_new is above the interpolation range.")
    elif not isinstance(fill, str):
        for outside, value in zip((below, above), fill if _is_pair(fill) else (fill, fill), strict=True):
            value = array(np.nan if value is None else value).astype(out.dtype)
            out = np.where(leading(outside, out.ndim), value if y.ndim > 1 else value.reshape(()), out)
    return at_axis(out, x, self.axis)
