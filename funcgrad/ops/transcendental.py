"""Elementwise exponentials, logarithms and trigonometry."""

import math

import numpy as np

from funcgrad.core.errors import ArgumentError
from funcgrad.core.lowering import Entry, Maths
from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.types import Array
from funcgrad.ops.arithmetic import patched
from funcgrad.ops.casts import strong
from funcgrad.ops.families import elementwise, ufunc_dtypes

exp = elementwise(np.exp, lambda g, out: g * out, lower=lambda m, x: m.exp(x))
expm1 = elementwise(np.expm1, lambda g, x: g * np.exp(x), lower=lambda m, x: m.expm1(x))
log = elementwise(np.log, lambda g, x: g / x, lower=lambda m, x: m.log(x))
log1p = elementwise(np.log1p, lambda g, x: g / (1 + x), lower=lambda m, x: m.log1p(x))
sin = elementwise(np.sin, lambda g, x: np.cos(x) * g, lower=lambda m, x: m.sin(x))
cos = elementwise(np.cos, lambda g, x: -np.sin(x) * g, lower=lambda m, x: m.cos(x))
tan = elementwise(np.tan, lambda g, out: (1 + out * out) * g, lower=lambda m, x: m.sin(x) / m.cos(x))
sinh = elementwise(np.sinh, lambda g, x: np.cosh(x) * g, lower=lambda m, x: m.sinh(x))
cosh = elementwise(np.cosh, lambda g, x: np.sinh(x) * g, lower=lambda m, x: m.cosh(x))


def _libm(ufunc: np.ufunc, c_name: str, *partials: Rule) -> Primitive:
    return elementwise(ufunc, *partials, lower=lambda m, *values: m.libm(c_name, *values))


def _over_squared_length(side: Array, x: Array, y: Array) -> Array:
    length = np.hypot(x, y)  # its square would overflow or vanish long before the slope does
    return patched(side / length / length, length == np.inf, lambda: 0 * np.minimum(abs(x), abs(y)))


def _finite_unless_flat(x: Array, out: Array) -> Array:
    """`x`, but 0 where `out` has decayed to 0, so that their product is 0 at infinity too."""
    return np.where(out == 0, 0, x)


_FLOAT_DTYPES = ufunc_dtypes(np.exp)
# The slopes of arctan and erf, and a factor in those of arcsin, arccos and arctanh.
lorentzian = elementwise(
    lambda x: 1 / (1 + x * x),
    lambda g, out, x: -2 * (_finite_unless_flat(x, out) * out) * out * g,
    name="slope.lorentzian",
    dtypes=_FLOAT_DTYPES,
    lower=lambda m, x: 1 / (1 + x * x),
)
gaussian = elementwise(
    lambda x: np.exp(-x * x),
    lambda g, out, x: -2 * (_finite_unless_flat(x, out) * out) * g,
    name="slope.gaussian",
    dtypes=_FLOAT_DTYPES,
    lower=lambda m, x: m.decay(x * x),
)
one_minus_square = elementwise(
    lambda x: (1 - x) * (1 + x),  # it keeps its digits next to 1, and its slope keeps them next to 0
    lambda g, x: -2 * x * g,
    name="slope.one_minus_square",
    dtypes=_FLOAT_DTYPES,
    lower=lambda m, x: (1 - x) * (1 + x),
)


exp2 = _libm(np.exp2, "exp2", lambda g, out: math.log(2) * out * g)
log2 = _libm(np.log2, "log2", lambda g, x: g / x / math.log(2))
log10 = _libm(np.log10, "log10", lambda g, x: g / x / math.log(10))
arcsin = _libm(np.arcsin, "asin", lambda g, x: g / np.sqrt(one_minus_square(strong(x))))
arccos = _libm(np.arccos, "acos", lambda g, x: -g / np.sqrt(one_minus_square(strong(x))))
arctanh = _libm(np.arctanh, "atanh", lambda g, x: g / one_minus_square(strong(x)))
arctan = _libm(np.arctan, "atan", lambda g, x: lorentzian(strong(x)) * g)
arcsinh = _libm(np.arcsinh, "asinh", lambda g, out: g / np.cosh(out))
arccosh = _libm(np.arccosh, "acosh", lambda g, out: g / np.sinh(out))
arctan2 = _libm(
    np.arctan2,
    "atan2",
    lambda g, x, y: _over_squared_length(y, x, y) * g,
    lambda g, x, y: -_over_squared_length(x, x, y) * g,
)


def _sech_squared(x: Array) -> Array:
    if type(x) is np.ndarray and x.size > 256 and x.dtype.kind == "f":  # NumPy vectorises exp, but not cosh
        return 4 * _sigmoid_slope(x + x)
    return np.square(np.reciprocal(np.cosh(x)))


# The slopes of tanh and sigmoid come from the argument: `1 - out**2` loses every digit in the tails.
tanh = elementwise(np.tanh, lambda g, x: sech_squared(x) * g, lower=lambda m, x: m.tanh(x))
sech_squared: Primitive = elementwise(
    _sech_squared,
    lambda g, out, x: -2 * np.tanh(x) * out * g,
    name="sech_squared",
    dtypes=_FLOAT_DTYPES,
    lower=lambda m, x: 4 * m.sigmoid_slope(2 * x),
)


def _sigmoid(x: Array) -> Array:
    if np.iscomplexobj(x):
        raise ArgumentError("sigmoid takes real numbers. For complex ones, write 1 / (1 + np.exp(-z)).")
    tail = np.exp(-np.abs(x * 1.0))
    return np.maximum(tail, np.greater(x, 0)) / (1 + tail)


def _sigmoid_slope(x: Array) -> Array:
    tail = np.exp(-np.abs(x))
    return tail / np.square(1 + tail)


sigmoid_slope: Primitive = elementwise(
    _sigmoid_slope,
    lambda g, out, x: -np.tanh(0.5 * x) * out * g,
    name="sigmoid_slope",
    dtypes=_FLOAT_DTYPES,
    lower=lambda m, x: m.sigmoid_slope(x),
)
sigmoid = elementwise(
    _sigmoid,
    lambda g, x: sigmoid_slope(x) * g,
    name="sigmoid",
    dtypes=lambda x: (x.dtype if x.dtype.kind == "f" else np.dtype(float),) * 2,
    lower=lambda m, x: m.sigmoid(x),
)


def _share(x: Array, y: Array, rate: float | None = None) -> Array:
    """exp(x) / (exp(x) + exp(y)), which is a half for equal infinities too."""
    gap = np.subtract(x, y) if rate is None else rate * np.subtract(x, y)
    return sigmoid(np.where(np.isnan(gap) & (x == y), 0, gap))


def _lower_logaddexp(m: Maths, x: Entry, y: Entry) -> Entry:
    return m.where(x.equals(y), x + np.log(2), m.maximum(x, y) + m.log1p(m.decay(x - y)))


logaddexp = elementwise(
    np.logaddexp, lambda g, x, y: _share(x, y) * g, lambda g, x, y: _share(y, x) * g, lower=_lower_logaddexp
)
logaddexp2 = elementwise(
    np.logaddexp2,
    lambda g, x, y: _share(x, y, math.log(2)) * g,
    lambda g, x, y: _share(y, x, math.log(2)) * g,
    lower=lambda m, x, y: m.where(
        x.equals(y), x + 1, m.maximum(x, y) + m.log1p(m.libm("exp2", -abs(x - y))) / math.log(2)
    ),
)
