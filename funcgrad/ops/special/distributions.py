"""The incomplete gamma and beta functions, their inverses, and Student's distribution."""

import math

import numpy as np
from scipy import special as sp

from funcgrad.core.primitive import Rule
from funcgrad.core.types import Array
from funcgrad.ops import gammas, incomplete, student
from funcgrad.ops.arithmetic import patched, ratio
from funcgrad.ops.gammas import psi_difference
from funcgrad.ops.special.rules import define, doubles


def _gamma_slope(place: int, a: Array, x: Array) -> Array:
    """Of `gammainc`, in the argument at this place."""
    args = doubles(a, x)
    return gammas.gamma_density(*args) if place else incomplete.gamma_in_shape(*args, order=1)


def _beta_slope(place: int, a: Array, b: Array, x: Array) -> Array:
    args = doubles(a, b, x)
    return gammas.beta_density(*args) if place == 2 else incomplete.beta_in_shapes(*args, orders=(1 - place, place))


def _quantile_slope(in_shape: Array, density: Array) -> Array:
    """A quantile at an end of the range stays there, whatever the shape."""
    return -ratio(in_shape, density)


def _gamma_tail(tail: np.ufunc, inverse: np.ufunc, sign: int) -> None:
    define(tail, lambda g, x, y: sign * _gamma_slope(0, x, y) * g, lambda g, x, y: sign * _gamma_slope(1, x, y) * g)
    define(
        inverse,
        lambda g, out, x: _quantile_slope(_gamma_slope(0, x, out), _gamma_slope(1, x, out)) * g,
        lambda g, out, x: sign / _gamma_slope(1, x, out) * g,
    )


def _beta_tail(tail: np.ufunc, inverse: np.ufunc, sign: int) -> None:
    def of_tail(place: int) -> Rule:
        return lambda g, x, y, z: sign * _beta_slope(place, x, y, z) * g

    def of_inverse(place: int) -> Rule:
        return lambda g, out, x, y: _quantile_slope(_beta_slope(place, x, y, out), _beta_slope(2, x, y, out)) * g

    define(tail, *map(of_tail, range(3)))
    define(inverse, of_inverse(0), of_inverse(1), lambda g, out, x, y: sign / _beta_slope(2, x, y, out) * g)


_gamma_tail(sp.gammainc, sp.gammaincinv, 1)
_gamma_tail(sp.gammaincc, sp.gammainccinv, -1)
_beta_tail(sp.betainc, sp.betaincinv, 1)
_beta_tail(sp.betaincc, sp.betainccinv, -1)


def _student_density(df: Array, t: Array) -> Array:
    df, t = doubles(df, t)
    height = patched(sp.poch(df / 2, 0.5) / np.sqrt(np.pi * df), df == np.inf, lambda: 1 / math.sqrt(2 * math.pi))
    return height * np.exp(-0.5 * student.spread(t * t, df))


def _student_in_df(df: Array, t: Array) -> Array:
    """Each tail is half of `betainc(df / 2, 1 / 2, df / (df + t * t))`, a form that has a kink at `t = 0`."""
    df, t = doubles(df, t)
    squared = t * t

    def near_zero() -> Array:
        """The density's own slope, integrated from 0 by a rule with one node."""
        u = squared / (3 * df)
        score = psi_difference(df / 2, np.float64(0.5), order=0) - 1 / df - np.log1p(u) + (1 + 1 / df) * u / (1 + u)
        return t * _student_density(df, t / math.sqrt(3)) * score / 2

    # Whichever of a share and its complement is small keeps its digits.
    inner = _beta_slope(1, 0.5, df / 2, squared / (df + squared))
    inner = patched(inner, squared > 1e3 * df, lambda: -_beta_slope(0, df / 2, 0.5, df / (df + squared)))
    slope = np.sign(t) * inner / 4 - t / (2 * df) * _student_density(df, t)
    slope = patched(slope, squared < 1e-6 * np.minimum(df, 1), near_zero)
    return patched(slope, np.isinf(t) | (df == np.inf), lambda: 0)


define(sp.stdtr, lambda g, x, y: _student_in_df(x, y) * g, lambda g, x, y: _student_density(x, y) * g)
define(
    sp.stdtrit,
    lambda g, out, x: _quantile_slope(_student_in_df(x, out), _student_density(x, out)) * g,
    lambda g, out, x: g / _student_density(x, out),
)
