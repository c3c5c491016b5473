"""The cubic interpolators. Each chooses a slope at every point, and Hermite's formula does the rest.

Below, `h` holds the widths of the intervals and `m` the slopes of their chords, both along axis 0.
"""

from typing import Any

import numpy as np
from scipy.interpolate import Akima1DInterpolator, CubicHermiteSpline, CubicSpline, PchipInterpolator

from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array
from funcgrad.scipy import linalg
from funcgrad.scipy.classes import method, store
from funcgrad.scipy.interpolate.bsplines import evaluated
from funcgrad.scipy.interpolate.fitting import NAMED_ENDS, interpolating
from funcgrad.scipy.samples import check, doubles, leading

_AKIMA_FLAT = 1e-9  # weights below this share of the largest count as 0


def _samples(x: Any, y: Any, axis: int, real: bool = False) -> tuple[Array, Array, Array, Array]:
    """`x`, `y` with its `axis` first, `h` and `m`."""
    x, y = doubles(x), doubles(y)
    if x.dtype.kind == "c" or (real and y.dtype.kind == "c"):
        raise ValueError(f"`x`{' and `y`' * real} must contain real values.")
    y = np.moveaxis(y, axis % max(y.ndim, 1), 0)
    if x.ndim != 1 or len(x) < 2 or len(x) != len(y):
        raise ValueError(
            f"`x` of shape {x.shape} must be a vector as long as `y` along `axis`, with at least 2 elements."
        )
    h = leading(np.diff(x), y.ndim)
    check(np.all(np.isfinite(x)) & np.all(h > 0), "`x` must be a finite, strictly increasing sequence.")
    check(np.isfinite(y), "`y` must contain only finite values.")
    return x, y, h, np.diff(y, axis=0) / h


def hermite(y: Array, slopes: Array, h: Array, m: Array) -> Array:
    """The coefficients of the cubics with these values and slopes at their ends."""
    start = slopes[:-1]
    bend = (start + slopes[1:] - 2 * m) / h
    return np.stack([bend / h, (m - start) / h - bend, start, y[:-1]])


def _set_up(self: Any, samples: Any, slopes: Array, axis: int, extrapolate: Any, default: Any = True) -> None:
    x, y, h, m = samples
    extrapolate = default if extrapolate is None else extrapolate if extrapolate == "periodic" else bool(extrapolate)
    store(self, c=hermite(y, slopes, h, m), x=x, axis=axis % y.ndim, extrapolate=extrapolate)


@method(CubicHermiteSpline, "__init__")
def _hermite_spline(self: Any, x: Any, y: Any, dydx: Any, axis: int = 0, extrapolate: Any = None) -> None:
    if (dydx := doubles(dydx)).shape != array(y).shape:
        raise ValueError("The shapes of `y` and `dydx` must be identical.")
    check(np.isfinite(dydx), "`dydx` must contain only finite values.")
    _set_up(self, _samples(x, y, axis), np.moveaxis(dydx, axis, 0), axis, extrapolate)


def _end_equation(condition: Any, h: Array, m: Array, inward: int, parabola: bool) -> tuple[Any, Any, Array]:
    """The factors of the slope at an end and of its neighbour, and their sum. `h` and `m` start from that end."""
    if isinstance(condition, str) and condition == "not-a-knot":
        if len(h) == 1 or parabola:
            return 1.0, float(parabola), (1 + parabola) * m[0]
        return h[1], h[0] + h[1], ((3 * h[0] + 2 * h[1]) * h[1] * m[0] + h[0] * h[0] * m[1]) / (h[0] + h[1])
    order, value = (NAMED_ENDS.get(condition), np.zeros(m.shape[1:])) if isinstance(condition, str) else condition
    if order not in (1, 2) or (value := doubles(value)).shape != m.shape[1:]:
        raise ValueError(
            f"An end of bc_type must be 'not-a-knot', 'clamped', 'natural' or (1 or 2, a value of shape {m.shape[1:]})."
        )
    return (1.0, 0.0, value) if order == 1 else (2.0, 1.0, 3 * m[0] - inward / 2 * h[0] * value)


def _smooth_slopes(h: Array, m: Array, ends: Any) -> Array:
    """The slopes that make the second derivative continuous."""
    if len(ends := (ends, ends) if isinstance(ends, str) else ends) != 2:
        raise ValueError("`bc_type` must contain 2 elements to specify start and end conditions.")
    parabola = len(h) == 2 and all(isinstance(end, str) and end == "not-a-knot" for end in ends)
    w = h.reshape(-1)
    first, above, start = _end_equation(ends[0], w, m, 1, parabola)
    last, below, stop = _end_equation(ends[1], w[::-1], m[::-1], -1, parabola)
    rows = ([0.0, above], w[:-1], [first], 2 * (w[:-1] + w[1:]), [last], w[1:], [below, 0.0])
    bands = np.concatenate([*map(array, rows)]).reshape(3, -1)
    sums = np.concatenate([start[None], 3 * (h[1:] * m[:-1] + h[:-1] * m[1:]), stop[None]])
    return linalg.solve_banded((1, 1), bands, sums.reshape(len(sums), -1), check_finite=False).reshape(sums.shape)


@method(CubicSpline, "__init__")
def _cubic_spline(
    self: Any, x: Any, y: Any, axis: int = 0, bc_type: Any = "not-a-knot", extrapolate: Any = None
) -> None:
    x, y, h, m = samples = _samples(x, y, axis)
    if isinstance(bc_type, str) and bc_type == "periodic":
        _set_up(self, samples, evaluated(*interpolating(x, y, 3, None, bc_type), 3, x, 1), axis, extrapolate, bc_type)
    else:
        _set_up(self, samples, _smooth_slopes(h, m, bc_type), axis, extrapolate)


def _monotone_end(h: Array, m: Array) -> Array:
    slope = ((2 * h[0] + h[1]) * m[0] - h[0] * m[1]) / (h[0] + h[1])
    overshoots = (np.sign(m[0]) != np.sign(m[1])) & (abs(slope) > 3 * abs(m[0]))
    return np.where(np.sign(slope) != np.sign(m[0]), 0, np.where(overshoots, 3 * m[0], slope))[None]


def monotone_slopes(h: Array, m: Array) -> Array:
    """PCHIP's: a harmonic mean of the two chords, or 0 at an extremum."""
    if len(m) == 1:
        return np.concatenate([m, m])
    agree = np.sign(m[:-1]) * np.sign(m[1:]) > 0
    before, after = np.where(agree, m[:-1], 1), np.where(agree, m[1:], 1)
    mean = 3 * (h[:-1] + h[1:]) / ((2 * h[1:] + h[:-1]) / before + (h[1:] + 2 * h[:-1]) / after)
    return np.concatenate([_monotone_end(h, m), np.where(agree, mean, 0), _monotone_end(h[::-1], m[::-1])])


@method(PchipInterpolator, "__init__")
def _pchip(self: Any, x: Any, y: Any, axis: int = 0, extrapolate: Any = None) -> None:
    samples = _samples(x, y, axis, real=True)
    _set_up(self, samples, monotone_slopes(*samples[2:]), axis, extrapolate)


@method(Akima1DInterpolator, "__init__")
def _akima(self: Any, x: Any, y: Any, axis: int = 0, *, method: str = "akima", extrapolate: Any = None) -> None:
    if method not in ("akima", "makima"):
        raise NotImplementedError(f"`method`={method} is unsupported.")
    m = (samples := _samples(x, y, axis, real=True))[3]
    for _ in range(2):  # two more chords at each end, whose slopes go on in a line
        m = np.pad(m, [(1, 1)] + [(0, 0)] * (m.ndim - 1), "reflect", reflect_type="odd")
    changes = abs(np.diff(m, axis=0)) + (abs(m[1:] + m[:-1]) / 2 if method == "makima" else 0)
    total = changes[2:] + changes[:-2]
    uneven = total > _AKIMA_FLAT * np.max(total, initial=0)
    mean = m[1:-2] + changes[:-2] / np.where(uneven, total, 1) * (m[2:-1] - m[1:-2])
    _set_up(self, samples, np.where(uneven, mean, (m[3:] + m[:-3]) / 2), axis, extrapolate, default=False)
