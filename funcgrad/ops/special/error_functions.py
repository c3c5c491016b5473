"""The error function and its relatives."""

import math

import numpy as np
from scipy import special as sp

from funcgrad.core.types import Array
from funcgrad.ops.arithmetic import patched
from funcgrad.ops.special.rules import define, define_parts, doubles, with_doubles
from funcgrad.ops.transcendental import gaussian

_ERF_SCALE, _ROOT_TWO_PI = 2 / math.sqrt(math.pi), math.sqrt(2 * math.pi)


def _asymptotic_slope(r: Array) -> Array:
    return r * (1 - 3 * r * (1 - 5 * r * (1 - 7 * r * (1 - 9 * r * (1 - 11 * r)))))


def _erfcx_slope(out: Array, x: Array) -> Array:
    """Far out in the right half-plane the two terms cancel, and an asymptotic series takes over."""
    far = (np.real(x) >= 0) & (abs(x) > 40)
    return patched(2 * x * out - _ERF_SCALE, far, lambda: -_ERF_SCALE * _asymptotic_slope(0.5 * np.square(1 / x)))


def _wofz_slope(g: Array, out: Array, x: Array) -> Array:
    out, x = with_doubles(sp.wofz, out, x)
    return -1j * _erfcx_slope(out, -1j * x) * g


def normal_density(x: Array) -> Array:
    return gaussian(x * math.sqrt(0.5)) / _ROOT_TWO_PI


def _log_ndtr_slope(g: Array, x: Array) -> Array:
    """The density over the distribution function. On the left both underflow, and erfcx is their ratio."""
    by_ratio = patched(2 / _ROOT_TWO_PI / sp.erfcx(-x / math.sqrt(2)), np.real(x) < -1e5, lambda: -x - 1 / x)
    return np.where(np.real(x) < 0, by_ratio, normal_density(x) / sp.ndtr(x)) * g


define(sp.erf, lambda g, x: _ERF_SCALE * gaussian(x) * g)
define(sp.erfc, lambda g, x: -_ERF_SCALE * gaussian(x) * g)
define(sp.erfi, lambda g, x: _ERF_SCALE * np.exp(x * x) * g)
define(sp.erfcx, lambda g, out, x: _erfcx_slope(*with_doubles(sp.erfcx, out, x)) * g)
define(sp.erfinv, lambda g, out: np.exp(out * out) / _ERF_SCALE * g)
define(sp.erfcinv, lambda g, out: -np.exp(out * out) / _ERF_SCALE * g)
define(sp.wofz, _wofz_slope)
define(sp.ndtr, lambda g, x: normal_density(x) * g)
define(sp.ndtri, lambda g, out: np.exp(0.5 * out * out) * _ROOT_TWO_PI * g)
define(sp.log_ndtr, _log_ndtr_slope)
define(sp.ndtri_exp, lambda g, out: g / _log_ndtr_slope(1, out))
define(
    sp.owens_t,
    lambda g, x, y: -0.5 * normal_density(x) * sp.erf(x * y / math.sqrt(2)) * g,
    lambda g, x, y: normal_density(x) * normal_density(x * y) / (1 + y * y) * g,
)
define_parts(sp.fresnel, lambda g, x, *, part: (np.sin, np.cos)[part](np.pi / 2 * np.square(*doubles(x))) * g)


def _dawsn_slope(g: Array, out: Array, x: Array) -> Array:
    out, x = with_doubles(sp.dawsn, out, x)
    far = (abs(x) > 40) & (abs(np.real(x)) > 2 * abs(np.imag(x)))
    return patched(1 - 2 * x * out, far, lambda: _asymptotic_slope(-0.5 * np.square(1 / x))) * g


define(sp.dawsn, _dawsn_slope)
