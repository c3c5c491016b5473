"""Logarithms, powers and exponential integrals, and Lambert's function."""

import math

import numpy as np
from scipy import special as sp

from funcgrad.core.primitive import Rule
from funcgrad.core.types import Array
from funcgrad.ops.arithmetic import patched, ratio
from funcgrad.ops.families import elementwise
from funcgrad.ops.special.rules import define, define_parts, doubles, no_slope

_DEGREE = math.pi / 180
_EXPREL_SLOPE = np.array([(n + 1) / math.factorial(n + 2) for n in range(16, -1, -1)])  # its Taylor series


define(sp.logit, lambda g, x: g / (x * (1 - x)))
define(sp.log_expit, lambda g, x: sp.expit(-x) * g)
define(sp.xlogy, lambda g, y: np.log(y) * g, lambda g, x, y: ratio(x, y) * g)
define(sp.xlog1py, lambda g, y: np.log1p(y) * g, lambda g, x, y: ratio(x, 1 + y) * g)
define(sp.entr, lambda g, x: -(np.log(x) + 1) * g)
define(sp.rel_entr, lambda g, x, y: (np.log(x) - np.log(y) + 1) * g, lambda g, x, y: -ratio(x, y) * g)
define(sp.kl_div, lambda g, x, y: (np.log(x) - np.log(y)) * g, lambda g, x, y: (1 - ratio(x, y)) * g)
define(sp.cosm1, lambda g, x: -np.sin(x) * g)
define(sp.exp10, lambda g, out: math.log(10) * out * g)
define(sp.powm1, lambda g, x, y: _power_slope(x, y) * g, lambda g, x, y: sp.xlogy(x**y, x) * g)
define(sp.sindg, lambda g, x: _DEGREE * sp.cosdg(x) * g)
define(sp.cosdg, lambda g, x: -_DEGREE * sp.sindg(x) * g)
define(sp.tandg, lambda g, out: _DEGREE * (1 + out * out) * g)
define(sp.cotdg, lambda g, out: -_DEGREE * (1 + out * out) * g)


def _power_slope(x: Array, power: Array) -> Array:
    return power * patched(x ** (power - 1), (x == 0) & (power == 0), lambda: 0)


def _exprel_slope(x: Array) -> Array:
    """Near 0 the terms of the closed form cancel."""
    (x,) = doubles(x)
    return patched((np.exp(x) - sp.exprel(x)) / x, abs(x) < 0.5, lambda: np.polyval(_EXPREL_SLOPE, x))


define(sp.exprel, lambda g, x: _exprel_slope(x) * g)


def _in_power(log: Array, power: Array) -> Array:
    """The slope of `expm1(power * log) / power`."""
    return patched(log * log * _exprel_slope(power * log), power * log == -np.inf, lambda: 1 / (power * power))


def _box_cox(forward: np.ufunc, inverse: np.ufunc, shift: int, log: Rule) -> None:
    define(forward, lambda g, x, y: (x + shift) ** (y - 1) * g, lambda g, x, y: _in_power(log(x), y) * g)
    define(
        inverse,
        lambda g, out, y: (out + shift) ** (1 - y) * g,
        lambda g, out, y: -((out + shift) ** (1 - y)) * _in_power(log(out), y) * g,
    )


_box_cox(sp.boxcox, sp.inv_boxcox, 0, np.log)
_box_cox(sp.boxcox1p, sp.inv_boxcox1p, 1, np.log1p)


def _expn_slope(g: Array, out: Array, x: Array, y: Array) -> Array:
    return -patched(sp.expn(np.maximum(x, 1) - 1, y), x < 1, lambda: out * (1 + 1 / y)) * g


def _spence_slope(g: Array, x: Array) -> Array:
    (x,) = doubles(x)
    return patched(np.log(x) / (1 - x), abs(1 - x) < 0.01, lambda: -np.polyval(1 / np.arange(12.0, 0, -1), 1 - x)) * g


define(sp.exp1, lambda g, x: -np.exp(-x) / x * g)
define(sp.expi, lambda g, x: np.exp(x) / x * g)
define(sp.expn, no_slope("the order of expn"), _expn_slope)
define(sp.spence, _spence_slope)
define_parts(sp.sici, lambda g, x, *, part: (np.cos(x) / x if part else sp.hyp0f1(1.5, -x * x / 4)) * g)
define_parts(sp.shichi, lambda g, x, *, part: (np.cosh(x) / x if part else sp.hyp0f1(1.5, x * x / 4)) * g)

define(sp.wrightomega, lambda g, out: out / (1 + out) * g)
lambertw = elementwise(
    lambda z, k, *, tol: sp.lambertw(z, k, tol),
    lambda g, out, *, tol: np.exp(-out) / (1 + out) * g,
    None,
    name="special_lambertw",
    dtypes=lambda z, k, tol: (np.promote_types(z.dtype, float), k.dtype, np.dtype(complex)),
)
