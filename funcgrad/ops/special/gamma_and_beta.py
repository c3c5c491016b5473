"""The gamma and beta functions, and their relatives."""

import numpy as np
from scipy import special as sp

from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array
from funcgrad.ops import gammas
from funcgrad.ops.approximations import gamma
from funcgrad.ops.arithmetic import patched
from funcgrad.ops.families import elementwise, ufunc_dtypes
from funcgrad.ops.gammas import psi_difference
from funcgrad.ops.special.rules import define, doubles, no_slope, real_only, with_doubles

count = elementwise(
    lambda x: np.positive(x),
    no_slope("a count"),
    name="special_count",
    dtypes=ufunc_dtypes(np.positive),
    lower=lambda m, x: x,
)
zeta: Primitive = elementwise(
    gammas.hurwitz_zeta,
    no_slope("the order of zeta or polygamma"),
    lambda g, x, y: -x * zeta(x + 1, y) * g,
    name="special_zeta",
    dtypes=ufunc_dtypes(np.hypot),
    lower=gamma.zeta,
    on_device=sp.zeta,  # without the search for rare cases, which would wait for the device
)
riemann_zeta = elementwise(
    lambda x: sp.zeta(x), no_slope("the order of zeta"), name="special_riemann_zeta", dtypes=ufunc_dtypes(sp.gamma)
)


def _from_pole(x: Array) -> Array:
    """The distance from a pole of gamma, up to a half."""
    return np.where(x < 0.5, abs(x - np.rint(x)), 0.5)


def _over_gamma_slope(x: Array, log_factor: Array, log_factor_slope: Array) -> Array:
    """The slope of `exp(log_factor) / gamma(x)` for x < 1, by reflection, which is smooth at the poles of gamma."""
    whole = np.rint(np.real(x))
    angle, sign = np.pi * (x - whole), 1 - 2 * (whole % 2)
    waves = np.cos(angle) + np.sin(angle) / np.pi * (log_factor_slope - sp.psi(1 - x))
    return sign * np.exp(log_factor + sp.loggamma(1 - x)) * waves


def _rgamma_slope(g: Array, out: Array, x: Array) -> Array:
    out, x = with_doubles(sp.rgamma, out, x)
    slope = patched(-sp.psi(x) * out, x == np.inf, lambda: 0)
    return patched(slope, np.real(x) < 0.5, lambda: _over_gamma_slope(x, 0, 0)) * g


def _beta_slope(out: Array, a: Array, b: Array) -> Array:
    out, a, b = with_doubles(sp.beta, out, a, b)

    def at_zeros() -> Array:
        return sp.gammasgn(a) * sp.gammasgn(b) * _over_gamma_slope(a + b, sp.gammaln(a) + sp.gammaln(b), sp.psi(a))

    rare = 50 * _from_pole(a + b) < np.minimum(_from_pole(a), _from_pole(b))
    return patched(-out * psi_difference(a, b, order=0), rare, at_zeros)


def _poch_slope(g: Array, out: Array, x: Array, y: Array) -> Array:
    out, x, y = with_doubles(sp.poch, out, x, y)

    def at_zeros() -> Array:
        return sp.gammasgn(x + y) * _over_gamma_slope(x, sp.gammaln(x + y), sp.psi(x + y))

    return patched(out * psi_difference(x, y, order=0), 50 * _from_pole(x) < _from_pole(x + y), at_zeros) * g


define(sp.gamma, lambda g, out, x: out * sp.psi(x) * g)
define(sp.gammaln, lambda g, x: sp.psi(x) * g)
define(sp.loggamma, lambda g, x: sp.psi(x) * g)
define(sp.rgamma, _rgamma_slope)
define(sp.gammasgn)
define(sp.psi, lambda g, x: zeta(2, real_only(x, "psi")) * g)
define(
    sp.betaln,
    lambda g, x, y: -psi_difference(*doubles(x, y), order=0) * g,
    lambda g, x, y: -psi_difference(*doubles(y, x), order=0) * g,
)
define(sp.beta, lambda g, out, x, y: _beta_slope(out, x, y) * g, lambda g, out, x, y: _beta_slope(out, y, x) * g)
define(sp.poch, _poch_slope, lambda g, out, x, y: out * sp.psi(np.add(*doubles(x, y))) * g)


def _binom_slope(out: Array, rest: Array, k: Array) -> Array:
    """Of `binom(rest + k, k)` in `rest`. It has zeros where `rest` is a negative integer."""

    def at_zeros() -> Array:
        top = rest + k + 1
        sign = sp.gammasgn(top) * sp.gammasgn(k + 1)
        return sign * _over_gamma_slope(rest + 1, sp.gammaln(top) - sp.gammaln(k + 1), sp.psi(top))

    slope = out * psi_difference(rest + 1, k, order=0)
    return patched(slope, 50 * _from_pole(rest + 1) < _from_pole(rest + k + 1), at_zeros)


def _binom_in_n(g: Array, out: Array, x: Array, y: Array) -> Array:
    out, n, k = with_doubles(sp.binom, out, x, y)
    return _binom_slope(out, n - k, k) * g


def _binom_in_k(g: Array, out: Array, x: Array, y: Array) -> Array:
    out, n, k = with_doubles(sp.binom, out, x, y)
    return (_binom_slope(out, k, n - k) - _binom_slope(out, n - k, k)) * g


define(sp.binom, _binom_in_n, _binom_in_k)
