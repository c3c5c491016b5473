"""Complex arithmetic and elementary functions on pairs of real arrays, with NumPy's branch cuts and special values."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array

_STEEP = 40.0  # beyond it tanh is 1, and sinh and cosh are half of exp, to rounding
_MAX_WHOLE = 100  # NumPy multiplies out a whole power below this


class Complex(NamedTuple):
    """The two parts have one dtype, and broadcast together."""

    real: Array
    imag: Array

    def like(self, real: float, imag: float = 0) -> "Complex":
        return Complex(self.real.dtype.type(real), self.real.dtype.type(imag))


def where(condition: Array, z: Complex, w: Complex) -> Complex:
    if not is_traced(condition) and not np.shape(condition):
        return z if condition else w
    return Complex(np.where(condition, z.real, w.real), np.where(condition, z.imag, w.imag))


def add(z: Complex, w: Complex) -> Complex:
    return Complex(z.real + w.real, z.imag + w.imag)


def subtract(z: Complex, w: Complex) -> Complex:
    return Complex(z.real - w.real, z.imag - w.imag)


def multiply(z: Complex, w: Complex) -> Complex:
    return Complex(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def scaled(z: Complex, factor: Array) -> Complex:
    return Complex(z.real * factor, z.imag * factor)


def divide(z: Complex, w: Complex) -> Complex:
    """Smith's method, which squares nothing and so does not overflow early."""
    wide = abs(w.real) >= abs(w.imag)
    (a, b), (long, short) = where(wide, z, Complex(z.imag, z.real)), where(wide, w, Complex(w.imag, w.real))
    ratio = short / long
    quotient = Complex(a + b * ratio, np.where(wide, b - a * ratio, a * ratio - b))
    return where(is_zero(w), scaled(z, np.inf), scaled(quotient, 1 / (long + short * ratio)))


def reciprocal(z: Complex) -> Complex:
    wide = abs(z.real) >= abs(z.imag)
    long, short = where(wide, z, Complex(z.imag, z.real))
    ratio = short / long
    return scaled(Complex(np.where(wide, 1, ratio), -np.where(wide, ratio, 1)), 1 / (long + short * ratio))


def is_zero(z: Complex) -> Array:
    return (z.real == 0) & (z.imag == 0)


def isnan(z: Complex) -> Array:
    return np.isnan(z.real) | np.isnan(z.imag)


def isinf(z: Complex) -> Array:
    return np.isinf(z.real) | np.isinf(z.imag)


def equal(z: Complex, w: Complex) -> Array:
    return (z.real == w.real) & (z.imag == w.imag)


def less(z: Complex, w: Complex) -> Array:
    return ((z.real < w.real) & ~np.isnan(z.imag) & ~np.isnan(w.imag)) | ((z.real == w.real) & (z.imag < w.imag))


def _sides(z: Complex) -> tuple[Array, Array]:
    """The longer and the shorter part, without their signs."""
    x, y = abs(z.real), abs(z.imag)
    return np.maximum(x, y), np.minimum(x, y)


def absolute(z: Complex) -> Array:
    long, short = _sides(z)
    return np.where(isinf(z), np.inf, long * np.sqrt(1 + np.square(short / np.where(long == 0, 1, long))))


def sqrt(z: Complex) -> Complex:
    x, y = z
    # Scaling by a square keeps the sum from overflowing, and a subnormal number from losing digits.
    scale = np.where(_sides(z)[0] < 1, *z.like(2.0**30, 0.25))
    inside = scaled(z, scale * scale)
    long = np.sqrt(0.5 * (abs(inside.real) + absolute(inside))) / scale
    short = abs(y) / np.where(long == 0, 1, long + long)
    long, short = where(np.isinf(y), z.like(np.inf, np.inf), Complex(long, short))
    return Complex(np.where(x < 0, short, long), np.copysign(np.where(x < 0, long, short), y))


def log(z: Complex) -> Complex:
    long, short = _sides(z)
    near = (long > 0.5) & (long < 2)  # to the unit circle, where the logarithm of a rounded length loses its digits
    excess = np.where(near, (long - 1) * (long + 1) + short * short, np.square(short / np.where(long == 0, 1, long)))
    length = np.log(np.where(near, 1, long)) + 0.5 * np.log1p(excess)
    return Complex(np.where(isinf(z), np.inf, length), np.arctan2(z.imag, z.real))


def _times(growth: Callable[[Array], Array], x: Array, factor: Array) -> Array:
    """`growth(x) * factor`, for exp, sinh or cosh. It overflows only if the product does, and a zero stays zero."""
    far = (x if growth is np.exp else abs(x)) > 2 * _STEEP
    grown = growth(np.where(far, x - _STEEP * np.sign(x), x))
    vanishes = x == (-np.inf if growth is np.exp else 0 if growth is np.sinh else np.nan)  # even at no angle
    product = np.where((factor == 0) & ~np.isfinite(grown), np.copysign(1, grown), grown) * factor
    return np.where(vanishes, grown * np.copysign(1, factor), np.where(far, product * math.exp(_STEEP), product))


def _infinite_if(condition: Array, x: Array) -> Array:
    """An infinite length at an angle that is not a number is still infinite."""
    return np.where(condition & np.isnan(x), np.inf, x)


def exp(z: Complex) -> Complex:
    x, y = z
    return Complex(_infinite_if(x == np.inf, _times(np.exp, x, np.cos(y))), _times(np.exp, x, np.sin(y)))


def expm1(z: Complex) -> Complex:
    x, y = z
    return Complex(np.expm1(x) * np.cos(y) - 2 * np.square(np.sin(y / 2)), np.exp(x) * np.sin(y))


def sinh(z: Complex) -> Complex:
    x, y = z
    return Complex(_infinite_if(np.isinf(x), _times(np.sinh, x, np.cos(y))), _times(np.cosh, x, np.sin(y)))


def cosh(z: Complex) -> Complex:
    x, y = z
    return Complex(_infinite_if(np.isinf(x), _times(np.cosh, x, np.cos(y))), _times(np.sinh, x, np.sin(y)))


def tanh(z: Complex) -> Complex:
    x, y = z
    s, c, far = np.sinh(np.clip(x, -_STEEP, _STEEP)), np.cos(y), abs(x) > _STEEP
    below = s * s + c * c
    imag = np.sin(y) * c * np.where(far, 4 * np.exp(-2 * abs(x)), 1 / below)
    imag = np.where(y == 0, y, np.where(np.isinf(x) & np.isnan(imag), 0, imag))
    real = np.where(far & (np.isinf(x) | np.isfinite(y)), np.sign(x), s * np.sqrt(1 + s * s) / below)
    return Complex(np.where(x == 0, x, real), imag)


def turned(f: Callable[[Complex], Complex], z: Complex) -> Complex:
    """`f(iz) / i`, which makes a circular function of an odd hyperbolic one, and the reverse."""
    w = f(Complex(-z.imag, z.real))
    return Complex(w.imag, -w.real)


def _tamed(z: Complex) -> tuple[Complex, Callable[[Array], Array]]:
    """`z` at the same angle but safely finite, and an arcsinh that adds what this takes from the logarithm."""
    huge, infinite = _sides(z)[0] > 2.0**100, isinf(z)
    parts = (np.where(infinite, np.copysign(np.where(np.isinf(x), 2.0**100, x * 0), x), x) for x in z)

    def arcsinh(x: Array) -> Array:
        size = np.arcsinh(abs(x))
        return np.where(infinite, np.inf, np.where(huge, size + math.log(16), size))

    return scaled(Complex(*parts), np.where(huge, *z.like(1 / 16, 1))), arcsinh


# These three are Kahan's formulas, in which the square roots put the signs of zeros on the right side of each cut.


def arcsin(z: Complex) -> Complex:
    (x, y), arcsinh = _tamed(z)
    (a, b), (c, d) = sqrt(Complex(1 - x, -y)), sqrt(Complex(1 + x, y))
    return Complex(np.where(x == 0, x, np.arctan2(x, a * c - b * d)), np.copysign(arcsinh(a * d - b * c), y))


def arccos(z: Complex) -> Complex:
    (x, y), arcsinh = _tamed(z)
    (a, b), (c, d) = sqrt(Complex(1 - x, -y)), sqrt(Complex(1 + x, y))
    return Complex(np.where(x == 0, np.pi / 2, 2 * np.arctan2(a, c)), np.copysign(arcsinh(a * d - b * c), -y))


def arccosh(z: Complex) -> Complex:
    w = arccos(z)
    return Complex(abs(w.imag), np.copysign(w.real, z.imag))


def arctanh(z: Complex) -> Complex:
    x, y = abs(z.real), z.imag
    gap, scale = absolute(Complex(1 - x, y)), np.maximum(_sides(z)[0], 1)
    twice = np.where(gap < 0.5, np.log(absolute(Complex(1 + x, y))) - np.log(gap), np.log1p(x / gap * 4 / gap) / 2)
    angle = np.arctan2(y / scale, (1 - x) / scale * (0.5 + x / 2) - y / scale * (y / 2))
    real, imag = np.where(isinf(z) | (x == 0), 0, twice), np.where(isinf(z) & ~np.isnan(y), np.pi, angle)
    return Complex(np.copysign(real / 2, z.real), np.copysign(imag / 2, y))


def power(z: Complex, w: Complex) -> Complex:
    count, one = abs(w.real), z.like(1)
    total, square = one, z
    for bit in range(_MAX_WHOLE.bit_length()):
        bits = np.floor(count / 2**bit)
        total = where(bits != 2 * np.floor(bits / 2), multiply(total, square), total)
        square = multiply(square, square)
    square = multiply(z, z)
    whole = (w.imag == 0) & (count < _MAX_WHOLE) & (count == np.floor(count))
    cases: list[tuple[Any, Complex]] = [  # a later one takes precedence
        (whole, where(w.real < 0, divide(one, total), total)),
        *((equal(w, z.like(n)), x) for n, x in enumerate([z, square, multiply(z, square)], 1)),
        (is_zero(z), where(w.real > 0, z.like(0), z.like(np.nan, np.nan))),
        (is_zero(w), one),
    ]
    return functools.reduce(lambda rest, case: where(case[0], case[1], rest), cases, exp(multiply(w, log(z))))
