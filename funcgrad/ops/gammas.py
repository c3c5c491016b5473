"""Relatives of the gamma function that slopes are made of, in forms that keep their digits. They take doubles."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special as sp

from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.types import Array
from funcgrad.ops.approximations import gamma as native
from funcgrad.ops.approximations.gamma import LARGE_SHAPE, SHORT_STEP
from funcgrad.ops.arithmetic import patched, ratio
from funcgrad.ops.families import elementwise

_STIRLING_SERIES = -1 / 360, 1 / 12  # of n log(n! / Stirling's formula), in 1 / n**2


def on_doubles(
    name: str, forward: Rule, *partials: Rule, lower: Rule | None = None, on_device: Rule | None = None
) -> Primitive:
    """An elementwise primitive whose forward rule gets arrays of doubles, and is free to divide by 0.

    That rule searches them for rare cases, which would wait for a device. There `on_device` gives the usual formula.
    """

    @np.errstate(all="ignore")
    def quietly(*args: Array, **params: Any) -> Array:
        return np.asarray(forward(*(np.asarray(x, float) for x in args), **params))[()]

    dtypes = (np.dtype(float),) * (len(partials) + 1)
    return elementwise(
        quietly,
        *partials,
        name=f"special_{name}",
        dtypes=lambda *_, **__: dtypes,
        lower=lower,
        on_device=on_device and np.errstate(all="ignore")(on_device),
    )


def _amended(usual: Array, rare: Array, formula: Rule, *args: Array) -> Array:
    """`patched` for plain arrays, where `formula` is spared the other entries of its arguments."""
    if not np.count_nonzero(rare):
        return usual
    out, rare, *operands = np.broadcast_arrays(usual, rare, *args)
    out = out.copy()
    out[rare] = formula(*(x[rare] for x in operands))
    return out


def gauss_legendre(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes, as a column, and weights for an integral from 0 to 1."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes[:, None] + 1) / 2, weights / 2


_NODES, _WEIGHTS = gauss_legendre(2)


def _reflected_zeta(s: Array, q: Array) -> Array:
    """The terms left of 0 are a series of their own, less its tail."""
    near = q % 1
    return sp.zeta(s, near) + (1 - 2 * (s % 2)) * sp.zeta(s, 1 - near) - (1 - 2 * (s % 2)) * sp.zeta(s, 1 - q)


def hurwitz_zeta(s: Array, q: Array) -> Array:
    """SciPy's `zeta`, which adds a term for each integer between a negative `q` and 0, but by reflection far out."""
    if not np.count_nonzero(left := q < -100):
        return sp.zeta(s, q)
    left = left & (q != np.floor(q)) & (s == np.floor(s))
    return _amended(sp.zeta(s, np.where(left, 1, q)), left, _reflected_zeta, s, q)[()]


def _polygamma(x: Array, *, order: int, zeta: Rule = hurwitz_zeta) -> Array:
    return (-1) ** (order + 1) * math.factorial(order) * zeta(order + 1, x) if order else sp.psi(x)


polygamma: Primitive = on_doubles(
    "polygamma", _polygamma, lambda g, x, *, order: polygamma(x, order=order + 1) * g, lower=native.polygamma
)


def _plain_difference(x: Array, step: Array, *, order: int, zeta: Rule = hurwitz_zeta) -> Array:
    return _polygamma(x + step, order=order, zeta=zeta) - _polygamma(x, order=order, zeta=zeta)


def _psi_difference(x: Array, step: Array, *, order: int) -> Array:
    def integrated(x: Array, step: Array) -> Array:
        return step * (_WEIGHTS @ _polygamma(x + _NODES * step, order=order + 1))

    if not np.count_nonzero((x <= 0) | (step < SHORT_STEP * x)):
        return _plain_difference(x, step, order=order)
    mirrored, from_pole = None, x
    if np.count_nonzero(np.minimum(x, x + step) <= 0):
        # Over a whole step the poles of the two terms cancel, and reflection takes both clear of them.
        mirrored = (x < 0.5) & (x + step < 0.5) & (step % 1 == 0)
        x = np.where(mirrored, 1 - x - step, x)
        from_pole = np.where(x > 0, x, abs(x - np.rint(x)))
    out = _plain_difference(x, step, order=order)
    out = _amended(out, (abs(step) < SHORT_STEP * from_pole) & (step != 0), integrated, x, step)
    return out if mirrored is None or order % 2 else np.where(mirrored, -out, out)


# polygamma(order, x + y) - polygamma(order, x)
psi_difference: Primitive = on_doubles(
    "psi_difference",
    _psi_difference,
    lambda g, x, y, *, order: psi_difference(x, y, order=order + 1) * g,
    lambda g, x, y, *, order: polygamma(x + y, order=order + 1) * g,
    lower=native.psi_difference,
    on_device=lambda x, step, *, order: _plain_difference(x, step, order=order, zeta=sp.zeta),
)


def _stirling_log_density(a: Array, x: Array) -> Array:
    n = a - 1
    log_ratio = np.where(x < n / 2, np.log(x) - np.log(n), np.log1p((x - n) / n))
    out = n * log_ratio - (x - n) - 0.5 * np.log(2 * np.pi * n) - np.polyval(_STIRLING_SERIES, n**-2) / n
    return np.where(a == np.inf, -np.inf, out)


def log_gamma_density(a: Array, x: Array) -> Array:
    """Of plain arrays. At a large shape the usual terms are far larger than their sum."""
    out = (a - 1) * np.log(np.where(a == 1, 1, x)) - x - sp.gammaln(a)
    return np.where(x == np.inf, -np.inf, _amended(out, a > LARGE_SHAPE, _stirling_log_density, a, x))


def _log_beta_by_gammas(a: Array, b: Array, x: Array) -> Array:
    """It is this ratio of gamma densities for any `n`. This one puts all three near their peaks together."""
    n = a + b
    return np.log(n) - log_gamma_density(n, n) + log_gamma_density(a, n * x) + log_gamma_density(b, n * (1 - x))


def log_beta_density(a: Array, b: Array, x: Array) -> Array:
    """Of plain arrays."""
    out = (a - 1) * np.log(np.where(a == 1, 1, x)) + (b - 1) * np.log1p(-np.where(b == 1, 0, x)) - sp.betaln(a, b)
    return _amended(out, a + b > LARGE_SHAPE, _log_beta_by_gammas, a, b, x)


def times_density(density: Array, factor: Array) -> Array:
    """At an end of the range, a density of 0 outweighs the powers of a logarithm."""
    return np.where(density == 0, 0, density * factor)


def _slope_of_power(density: Array, a: Array, x: Array, one_lower: Callable[[], Array]) -> Array:
    """The part of a density's slope that its factor `x**(a - 1)` gives. Beside 0, dividing by `x` would lose it."""
    return patched(density * ratio(a - 1, x), (x < 1e-3) & (a > 1), one_lower)


def _beta_density_slope(g: Array, out: Array, x: Array, y: Array, z: Array) -> Array:
    rising = _slope_of_power(out, x, z, lambda: (x + y - 1) * beta_density(x - 1, y, z))
    falling = _slope_of_power(out, y, 1 - z, lambda: (x + y - 1) * beta_density(x, y - 1, z))
    return (rising - falling) * g


# The slopes of the incomplete gamma and beta functions in their last argument.
gamma_density: Primitive = on_doubles(
    "gamma_density",
    lambda a, x: np.where(x < 0, np.nan, np.exp(log_gamma_density(a, x))),
    lambda g, out, x, y: times_density(out, np.log(y) - sp.psi(x)) * g,
    lambda g, out, x, y: (_slope_of_power(out, x, y, lambda: gamma_density(x - 1, y)) - out) * g,
    lower=native.gamma_density,
    on_device=lambda a, x: np.exp(sp.xlogy(a - 1, x) - x - sp.gammaln(a)),
)
beta_density: Primitive = on_doubles(
    "beta_density",
    lambda a, b, x: np.where((x < 0) | (x > 1), np.nan, np.exp(log_beta_density(a, b, x))),
    lambda g, out, x, y, z: times_density(out, np.log(z) + psi_difference(x, y, order=0)) * g,
    lambda g, out, x, y, z: times_density(out, np.log1p(-z) + psi_difference(y, x, order=0)) * g,
    _beta_density_slope,
    lower=native.beta_density,
    on_device=lambda a, b, x: np.exp(sp.xlogy(a - 1, x) + sp.xlog1py(b - 1, -x) - sp.betaln(a, b)),
)
