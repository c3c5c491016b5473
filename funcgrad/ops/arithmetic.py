"""Elementwise arithmetic and selection."""

from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import is_traced, snapshot
from funcgrad.core.types import Array, type_of
from funcgrad.devices import workarounds
from funcgrad.ops.casts import cast
from funcgrad.ops.families import common_dtype, elementwise, ufunc_dtypes
from funcgrad.ops.masks import Derivative, masked


def _square_slope(g: Array, x: Array) -> Array:
    return (x + x) * g if g.shape else (g + g) * x


add = elementwise(np.add, lambda g: g, lambda g: g, lower=lambda m, x, y: x + y, additive=True)
subtract = elementwise(np.subtract, lambda g: g, lambda g: -g, lower=lambda m, x, y: x - y, additive=True)
negative = elementwise(np.negative, lambda g: -g, lower=lambda m, x: -x, additive=True)
multiply = elementwise(np.multiply, lambda g, y: g * y, lambda g, x: g * x, lower=lambda m, x, y: x * y)
# Squaring y would overflow or vanish long before the slope does.
divide = elementwise(np.divide, lambda g, y: g / y, lambda g, out, y: -(out / y) * g, lower=lambda m, x, y: x / y)
remainder = elementwise(
    np.remainder,
    lambda g: g,
    lambda g, x, y: -g * np.floor_divide(x, y),
    lower=lambda m, x, y: m.divmod(x, y)[1],
    on_device=workarounds.remainder,
)
square = elementwise(np.square, _square_slope, lower=lambda m, x: x * x)
sqrt = elementwise(np.sqrt, lambda g, out: 0.5 * g / out, lower=lambda m, x: m.sqrt(x))
cbrt = elementwise(np.cbrt, lambda g, out: g / (3 * out * out), lower=lambda m, x: m.libm("cbrt", x))
reciprocal = elementwise(np.reciprocal, lambda g, out: -out * g * out, lower=lambda m, x: m.power(x, x.like(-1)))
conjugate = elementwise(np.conjugate, lambda g: np.conjugate(g), lower=lambda m, x: x)


def _absolute_slope(g: Array, x: Array) -> Array:
    return g * (np.conjugate(np.sign(x)) if type_of(x).dtype.kind == "c" else np.sign(x))


absolute = elementwise(np.absolute, _absolute_slope, lower=lambda m, x: abs(x))
fabs = elementwise(np.fabs, lambda g, x: g * np.sign(x), lower=lambda m, x: abs(x))


def _raised(x: Array, n: Array | float) -> Array:
    """`x**n`. For a small whole `n`, a few products take a tenth of the time of NumPy's `power`."""
    if n == 1:
        return x
    if type(x) is not np.ndarray or x.size < 256 or x.dtype.char not in "fd" or not 0 < abs(n) <= 16 or n % 1:
        return np.power(x, n)
    return _raised(1 / x, -n) if n < 0 else _raised(x, n - 1) * x if n % 2 else np.square(_raised(x, n // 2))


def _power_base(g: Array, x: Array, y: Array) -> Derivative:
    if type(y) in (int, float):
        return None if y == 0 else g if y == 1 else y * _raised(x, y - 1) * g
    y = cast(y, common_dtype(type_of(x), type_of(y)))
    # x**0 is flat at 0 too. Elsewhere the exponent stays as it is, for the mixed second derivative.
    return g * y * np.power(x, np.where((y == 0) & (x == 0), 1, y - 1))


def _power_exponent(g: Array, out: Array, x: Array) -> Array:
    x = cast(x, out.dtype)
    return g * out * np.log(np.where(x == 0, 1, x))


power = elementwise(np.power, _power_base, _power_exponent, lower=lambda m, x, y: m.power(x, y))


def _unless_beaten(g: Array, x: Array, y: Array, beaten: Array) -> Derivative:
    """The whole of `g` for the winner and half in a tie. If either is NaN, so is the result, and both keep it."""
    return masked(np.where(x == y, 0.5 * g, g), np.logical_not(beaten))


maximum = elementwise(
    np.maximum,
    lambda g, x, y: _unless_beaten(g, x, y, x < y),
    lambda g, x, y: _unless_beaten(g, x, y, y < x),
    lower=lambda m, x, y: m.maximum(x, y),
)
minimum = elementwise(
    np.minimum,
    lambda g, x, y: _unless_beaten(g, x, y, x > y),
    lambda g, x, y: _unless_beaten(g, x, y, y > x),
    lower=lambda m, x, y: m.minimum(x, y),
)


def _clip(x: Array, low: Array, high: Array) -> Array:
    dtype = common_dtype(type_of(x), type_of(low), type_of(high))
    return np.clip(cast(x, dtype), low, high)


clip = elementwise(
    _clip,
    lambda g, x, y, z: masked(g, np.logical_not((x < y) | (x > z) | (y > z))),
    lambda g, x, y, z: masked(g, np.logical_and(x < y, y <= z)),
    lambda g, x, y, z: masked(g, np.logical_or(x > z, y > z)),
    name="clip",
    dtypes=lambda *types: (common_dtype(*types),) * 4,
    lower=lambda m, x, low, high: m.minimum(m.maximum(x, low), high),
    on_device=lambda x, low, high: np.minimum(np.maximum(x, low), high),
)


def _where_dtypes(condition: Any, *branches: Any) -> tuple[np.dtype, ...]:
    return np.dtype(bool), *(common_dtype(*branches),) * 3


where = elementwise(
    np.where,
    None,
    lambda g, x: masked(g, snapshot(x) if is_traced(x) else np.array(x)),  # the user may overwrite the condition
    lambda g, x: masked(g, np.logical_not(x)),
    dtypes=_where_dtypes,
    lower=lambda m, condition, x, y: m.where(condition, x, y),
)


def patched(usual: Array, rare: Array, formula: Callable[[], Array]) -> Array:
    """`usual`, but `formula()` at the `rare` entries. It is not called if there are known to be none."""
    return np.where(rare, formula(), usual) if is_traced(rare) or np.count_nonzero(rare) else usual


def _quotient(x: Array, y: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where((x == 0) & (y == 0), 0, np.divide(x, y))[()]


# The slope of x log(y) in y. It is 0 where x is, even at y = 0, and so are its own slopes in y.
ratio: Primitive = elementwise(
    _quotient,
    lambda g, y: g / y,
    lambda g, out, y: -ratio(out, y) * g,
    name="slope.ratio",
    dtypes=ufunc_dtypes(np.divide),
    lower=lambda m, x, y: m.where(x.equals(0) & y.equals(0), x.like(0), x / y),
)
