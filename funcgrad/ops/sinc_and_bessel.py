"""NumPy's two special functions, `sinc` and `i0`. Each is a family that holds its own derivatives."""

import math
from typing import Any

import numpy as np

from funcgrad.core.lowering import Entry, Maths
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array
from funcgrad.ops.approximations.bessel import first_modified
from funcgrad.ops.approximations.parts import in_doubles
from funcgrad.ops.families import elementwise

_SERIES_RADIUS, _SERIES_TERMS = 2, 14
_I0_OVERFLOWS = 714


def _same_dtype(x: Any, order: int) -> tuple[np.dtype, np.dtype]:
    return x.dtype, x.dtype


def _sinc_series(order: int) -> list[float]:
    powers = range(order % 2, 2 * _SERIES_TERMS, 2)
    return [(-1) ** ((power + order) // 2) / (math.factorial(power) * (power + order + 1)) for power in powers]


def _closed_form(t: Any, waves: tuple[Any, Any], order: int) -> Any:
    out = waves[0] / t
    for n in range(1, order + 1):  # Leibniz's rule on t * f(t) = sin(t)
        out = ((-1) ** (n // 2) * waves[n % 2] - n * out) / t
    return out


@in_doubles
def _lower_sinc(m: Maths, x: Entry, *, order: int) -> Entry:
    t = np.pi * x
    series = m.polynomial(t * t, _sinc_series(order)) * (t if order % 2 else 1)
    return np.pi**order * m.where(abs(t) < _SERIES_RADIUS, series, _closed_form(t, (m.sin(t), m.cos(t)), order))


def _sinc_derivative(x: Array, *, order: int) -> Array:
    if order == 0:
        return np.sinc(x)
    t = np.pi * np.asarray(x, np.result_type(x, np.float64))
    near = abs(t) < _SERIES_RADIUS  # where the closed form cancels
    small, large = np.where(near, t, 0), np.where(near, 1, t)
    series = np.zeros_like(t)
    for coefficient in reversed(_sinc_series(order)):
        series = series * small**2 + coefficient
    closed = _closed_form(large, (np.sin(large), np.cos(large)), order)
    return (np.pi**order * np.where(near, series * small ** (order % 2), closed)).astype(x.dtype)


sinc_derivative: Primitive = elementwise(
    _sinc_derivative,
    lambda g, x, *, order: sinc_derivative(x, order=order + 1) * g,
    name="sinc_derivative",
    lower=_lower_sinc,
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


@in_doubles
def _lower_bessel(m: Maths, x: Entry, *, order: int) -> Entry:
    if order < 2:
        return first_modified(m, x, order=order)
    near = m.minimum(m.maximum(x, x.like(-_I0_OVERFLOWS)), x.like(_I0_OVERFLOWS))

    def step(n: Entry, ratio: Entry, out: Entry) -> tuple[Entry, ...]:
        ratio = near / m.fma(near, ratio, 2 * n)
        return n - 1, ratio, m.where(n <= order, out * ratio, out)

    depth = order + 20 + m.rounded("floor", 7 * m.sqrt(abs(near)))
    return m.iterate(lambda n, *_: n > 0, step, depth, x.like(0), first_modified(m, x, order=0))[2]


modified_bessel: Primitive = elementwise(
    _modified_bessel,
    lambda g, x, *, order: (modified_bessel(x, order=abs(order - 1)) + modified_bessel(x, order=order + 1)) / 2 * g,
    name="modified_bessel",
    lower=_lower_bessel,
    dtypes=_same_dtype,
)
