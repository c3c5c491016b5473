"""Derivatives of the incomplete gamma and beta functions in their shape parameters, of any order.

Each is the integral of that derivative of the density over the smaller tail. As a function of the log-odds the beta
density is log-concave, so Gauss-Legendre panels that follow its slope and curvature serve for all shapes.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy import special as sp

from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array
from funcgrad.ops import gammas
from funcgrad.ops.gammas import on_doubles, polygamma, psi_difference, times_density

Orders: TypeAlias = tuple[int, int]  # of a derivative in the two shapes

_NODES, _WEIGHTS = gammas.gauss_legendre(16)
_TINY = 1e-150  # a shape of 0 is moved here, which gives the derivatives from the right
_MAX_PANELS = 2000  # a tail of shape `_TINY` takes 1200, and a usual one fewer than 10


def _relative_derivative(a: Array, b: Array, orders: Orders, log_slope: Callable[[int, int], Array]) -> Array:
    """A derivative of `a * b * h(a, b)` over that function, from the derivatives of `log(h)`.

    The factors `a` and `b` stay out of the logarithm, where their derivatives would cancel at small shapes.
    """

    @functools.cache
    def of_h(i: int, j: int) -> Array:
        if not i + j:
            return 1.0
        di, dj = (1, 0) if i else (0, 1)  # Leibniz's rule on h' = log(h)' h
        return sum(
            math.comb(i - di, p) * math.comb(j - dj, q) * log_slope(p + di, q + dj) * of_h(i - di - p, j - dj - q)
            for p, q in itertools.product(range(i - di + 1), range(j - dj + 1))
        )

    def with_a(i: int, j: int) -> Array:
        return of_h(i, j) + i / a * of_h(i - 1, j) if i else of_h(i, j)

    i, j = orders
    return with_a(i, j) + j / b * with_a(i, j - 1) if j else with_a(i, j)


def _of_beta_density(a: Array, b: Array, log_x: Array, log_rest: Array, orders: Orders) -> Array:
    """A derivative of the beta density in its shapes, over the density. `log_rest` is `log(1 - x)`."""

    def log_slope(i: int, j: int) -> Array:
        if i and j:
            return polygamma(a + b, order=i + j - 1)
        own, other, log = (a, b, log_x) if i else (b, a, log_rest)
        # gamma(a + b) is gamma(a + b + 1) / (a + b), and so no small shape is added to 1 before its pole is met.
        n = i + j
        pole = (-1) ** n * math.factorial(n - 1) * (a + b) ** -n
        return psi_difference(own + 1, other, order=n - 1) + pole + (log if n == 1 else 0)

    return _relative_derivative(a, b, orders, functools.cache(log_slope))


def _of_gamma_density(a: Array, x: Array, order: int) -> Array:
    def log_slope(i: int, _: int) -> Array:
        return (np.log(x) if i == 1 else 0) - polygamma(a + 1, order=i - 1)

    return _relative_derivative(a, None, (order, 0), log_slope)


def _log_mix(log_share: Array, log_rest: Array, w: Array) -> Array:
    """`log(rest + share * exp(w))`, for a share and a rest that add up to 1."""
    return np.where(abs(w) < 1, np.log1p(np.exp(log_share) * np.expm1(w)), np.logaddexp(log_rest, log_share + w))


def _over_tail(a: Array, b: Array, log_odds: Array, log_height: Array, below: Array, orders: Orders) -> Array:
    """The derivative of the mass below a point, where the density of the log-odds has this `log_height`."""
    arrays = np.broadcast_arrays(a, b, log_odds, log_height, below)
    a, b, log_odds, log_height, below = map(np.ravel, arrays)
    side, reached = np.where(below, -1.0, 1.0), np.zeros_like(a)
    total, mass = np.zeros_like(a), np.zeros_like(a)
    going = np.flatnonzero(log_height > -800)
    for _ in range(_MAX_PANELS):
        if not going.size:
            break
        p, q, start, sign, w = (x[going] for x in (a, b, log_odds, side, reached))
        x, rest = sp.expit(start + w), sp.expit(-start - w)
        slope, curvature = p * rest - q * x, (p + q) * x * rest
        # The curvature grows by at most a factor e per unit, so where it is tiny a panel can be long.
        flat = abs(start + w) - np.log(np.maximum(p + q, 1))
        width = np.minimum(12 / (abs(slope) + 3 * np.sqrt(curvature)), 2 + np.maximum(flat, 0) / 3)
        ws = w + sign * width * _NODES
        log_x, log_rest = sp.log_expit(start), sp.log_expit(-start)
        heights = np.exp(-p * _log_mix(log_rest, log_x, -ws) - q * _log_mix(log_x, log_rest, ws))
        factors = _of_beta_density(p, q, sp.log_expit(start + ws), sp.log_expit(-start - ws), orders)
        total[going] += width * (_WEIGHTS @ (heights * factors))
        mass[going] += width * (_WEIGHTS @ heights)
        reached[going] += sign * width
        going = going[heights[-1] > 1e-20 * mass[going] * np.maximum(-sign * slope, 0)]
    return np.reshape(-side * total * np.exp(log_height), arrays[0].shape)


def _gamma_in_shape(a: Array, x: Array, *, order: int) -> Array:
    """A gamma variable is `b` times the odds of a beta variable, in the limit of a large second shape `b`."""
    lower, a = sp.gammainc(a, x), np.maximum(a, _TINY)
    b = 1e20 * np.clip(np.maximum(a, x), 1, 1e140) ** 2
    log_height = np.where((x == 0) | (x == np.inf), -np.inf, gammas.log_gamma_density(a, x) + np.log(x))
    out = _over_tail(a, b, np.log(x) - np.log(b), log_height, lower < 0.5, (order, 0))
    return np.where(np.isnan(lower), np.nan, out)


def _beta_in_shapes(a: Array, b: Array, x: Array, *, orders: Orders) -> Array:
    lower, a, b = sp.betainc(a, b, x), np.maximum(a, _TINY), np.maximum(b, _TINY)
    log_height = np.where((x == 0) | (x == 1), -np.inf, gammas.log_beta_density(a, b, x) + np.log(x) + np.log1p(-x))
    return np.where(np.isnan(lower), np.nan, _over_tail(a, b, sp.logit(x), log_height, lower < 0.5, orders))


def _gamma_slope_in_x(g: Array, x: Array, y: Array, *, order: int) -> Array:
    a = x + _TINY
    return times_density(gammas.gamma_density(a, y), _of_gamma_density(a, y, order)) * g


gamma_in_shape: Primitive = on_doubles(
    "gamma_in_shape",
    _gamma_in_shape,
    lambda g, x, y, *, order: gamma_in_shape(x, y, order=order + 1) * g,
    _gamma_slope_in_x,
)


def _beta_slope_in_x(g: Array, x: Array, y: Array, z: Array, *, orders: Orders) -> Array:
    a, b = x + _TINY, y + _TINY
    return times_density(gammas.beta_density(a, b, z), _of_beta_density(a, b, np.log(z), np.log1p(-z), orders)) * g


beta_in_shapes: Primitive = on_doubles(
    "beta_in_shapes",
    _beta_in_shapes,
    lambda g, x, y, z, *, orders: beta_in_shapes(x, y, z, orders=(orders[0] + 1, orders[1])) * g,
    lambda g, x, y, z, *, orders: beta_in_shapes(x, y, z, orders=(orders[0], orders[1] + 1)) * g,
    _beta_slope_in_x,
)
