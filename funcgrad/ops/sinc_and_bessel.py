"""NumPy's two special functions, `sinc` and `i0`. Each is a family that holds its own derivatives."""

import math
from typing import Any

import numpy as np

from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array
from funcgrad.ops.families import elementwise

_SERIES_RADIUS, _SERIES_TERMS = 2, 14
_I0_OVERFLOWS = 714


def _same_dtype(x: Any, order: int) -> tuple[np.dtype, np.dtype]:
    return x.dtype, x.dtype


def _sinc_derivative(x: Array, *, order: int) -> Array:
    if order == 0:
        return np.sinc(x)
    t = np.pi * np.asarray(x, np.result_type(x, np.float64))
    near = abs(t) < _SERIES_RADIUS  # where the closed form cancels
    small, large = np.where(near, t, 0), np.where(near, 1, t)
    series = np.zeros_like(t)
    for power in reversed(range(order % 2, 2 * _SERIES_TERMS, 2)):
        series = series * small**2 + (-1) ** ((power + order) // 2) / (math.factorial(power) * (power + order + 1))
    waves = np.sin(large), np.cos(large)
    closed = waves[0] / large
    for n in range(1, order + 1):  # Leibniz's rule on t * f(t) = sin(t)
        closed = ((-1) ** (n // 2) * waves[n % 2] - n * closed) / large
    return (np.pi**order * np.where(near, series * small ** (order % 2), closed)).astype(x.dtype)


sinc_derivative: Primitive = elementwise(
    _sinc_derivative,
    lambda g, x, *, order: sinc_derivative(x, order=order + 1) * g,
    name="sinc_derivative",
    dtypes=_same_dtype,
)


def _modified_bessel(x: Array, *, order: int) -> Array:
    out = np.i0(x)
    if order:
        # The ratios of consecutive orders are a continued fraction, which is stable from the far end.
        x = np.clip(x, -_I0_OVERFLOWS, _I0_OVERFLOWS)
        depth = order + 20 + int(7 * np.sqrt(np.fmax.reduce(abs(x), None, initial=0)))
        ratio = np.zeros_like(x)
        for n in range(depth, 0, -1):
            ratio = x / (2 * n + x * ratio)
            out = out * ratio if n <= order else out
    return out[()]


modified_bessel: Primitive = elementwise(
    _modified_bessel,
    lambda g, x, *, order: (modified_bessel(x, order=abs(order - 1)) + modified_bessel(x, order=order + 1)) / 2 * g,
    name="modified_bessel",
    dtypes=_same_dtype,
)
