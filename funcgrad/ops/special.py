"""SciPy's special functions, with their slopes. Only `funcgrad.scipy` imports this, so SciPy stays optional."""

import math
from typing import NoReturn

import numpy as np
from scipy import special as sp

from funcgrad.core.errors import RuleError
from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.types import Array, type_of
from funcgrad.ops.families import elementwise, ufunc_dtypes
from funcgrad.ops.norms import per_length

_ERF_SCALE, _ROOT_TWO_PI = 2 / math.sqrt(math.pi), math.sqrt(2 * math.pi)

BY_UFUNC: dict[np.ufunc, Primitive] = {}


def _special(ufunc: np.ufunc, *partials: Rule) -> None:
    BY_UFUNC[ufunc] = elementwise(ufunc, *partials, name=f"special_{ufunc.__name__}")


def _no_slope(what: str) -> Rule:
    def refuse(g: Array) -> NoReturn:
        raise RuleError(f"funcgrad has no derivative in {what}. Pass it a constant, or fg.stop_gradient of it.")

    return refuse


def _real(x: Array, name: str) -> Array:
    if type_of(x).dtype.kind == "c":
        raise RuleError(f"funcgrad has no derivative of {name} at complex numbers. Give it one with @fg.primitive.")
    return x


count = elementwise(
    lambda x: np.positive(x), _no_slope("a count"), name="special_count", dtypes=ufunc_dtypes(np.positive)
)
zeta: Primitive = elementwise(
    sp.zeta,
    _no_slope("the order of zeta or polygamma"),
    lambda g, x, y: -x * zeta(x + 1, y) * g,
    name="special_zeta",
    dtypes=ufunc_dtypes(np.hypot),
)


def _rgamma_slope(g: Array, x: Array) -> Array:
    """On the left, where psi has poles, by reflection."""
    left = np.real(x) < 0.5
    z = np.where(left, 1 - x, x)
    reflected = sp.gamma(z) * (np.cos(np.pi * x) - sp.psi(z) * np.sin(np.pi * x) / np.pi)
    return np.where(left, reflected, -sp.psi(z) * sp.rgamma(z)) * g


def _gamma_density(a: Array, x: Array) -> Array:
    return np.exp(sp.xlogy(a - 1, x) - x - sp.gammaln(a))


def _beta_density(a: Array, b: Array, x: Array) -> Array:
    return np.exp(sp.xlogy(a - 1, x) + sp.xlog1py(b - 1, -x) - sp.betaln(a, b))


_SHAPE = _no_slope("the shape parameters of an incomplete gamma or beta function")
_special(sp.gamma, lambda g, out, x: out * sp.psi(x) * g)
_special(sp.gammaln, lambda g, x: sp.psi(x) * g)
_special(sp.loggamma, lambda g, x: sp.psi(x) * g)
_special(sp.rgamma, _rgamma_slope)
_special(sp.gammasgn)
_special(sp.psi, lambda g, x: zeta(2, _real(x, "psi")) * g)
_special(sp.gammainc, _SHAPE, lambda g, x, y: _gamma_density(x, y) * g)
_special(sp.gammaincc, _SHAPE, lambda g, x, y: -_gamma_density(x, y) * g)
_special(sp.betainc, _SHAPE, _SHAPE, lambda g, x, y, z: _beta_density(x, y, z) * g)
_special(sp.betaln, lambda g, x, y: (sp.psi(x) - sp.psi(x + y)) * g, lambda g, x, y: (sp.psi(y) - sp.psi(x + y)) * g)
_special(
    sp.beta,
    lambda g, out, x, y: out * (sp.psi(x) - sp.psi(x + y)) * g,
    lambda g, out, x, y: out * (sp.psi(y) - sp.psi(x + y)) * g,
)
_special(
    sp.poch, lambda g, out, x, y: out * (sp.psi(x + y) - sp.psi(x)) * g, lambda g, out, x, y: out * sp.psi(x + y) * g
)


def _erfcx_slope(g: Array, out: Array, x: Array) -> Array:
    """Far out in the right half-plane the two terms cancel, and an asymptotic series takes over."""
    far = (np.real(x) >= 0) & (abs(x) > (50 if np.finfo(out.dtype).bits > 32 else 7))
    r = 0.5 / np.square(np.where(far, x, 1))
    series = -_ERF_SCALE * r * (1 - 3 * r * (1 - 5 * r * (1 - 7 * r * (1 - 9 * r))))
    return np.where(far, series, 2 * x * out - _ERF_SCALE) * g


def _log_ndtr_slope(g: Array, x: Array) -> Array:
    """The density over the distribution function. On the left both underflow, and erfcx is their ratio."""
    by_ratio = 2 / _ROOT_TWO_PI / sp.erfcx(-x / math.sqrt(2))
    return np.where(np.real(x) < 0, by_ratio, np.exp(-0.5 * x * x) / _ROOT_TWO_PI / sp.ndtr(x)) * g


_special(sp.erf, lambda g, x: _ERF_SCALE * np.exp(-x * x) * g)
_special(sp.erfc, lambda g, x: -_ERF_SCALE * np.exp(-x * x) * g)
_special(sp.erfi, lambda g, x: _ERF_SCALE * np.exp(x * x) * g)
_special(sp.erfcx, _erfcx_slope)
_special(sp.erfinv, lambda g, out: np.exp(out * out) / _ERF_SCALE * g)
_special(sp.erfcinv, lambda g, out: -np.exp(out * out) / _ERF_SCALE * g)
_special(sp.wofz, lambda g, out, x: _erfcx_slope(-1j * g, out, -1j * x))
_special(sp.ndtr, lambda g, x: np.exp(-0.5 * x * x) / _ROOT_TWO_PI * g)
_special(sp.ndtri, lambda g, out: np.exp(0.5 * out * out) * _ROOT_TWO_PI * g)
_special(sp.log_ndtr, _log_ndtr_slope)


def _ratio(x: Array, y: Array) -> Array:
    """The slope of x log(y) in y. It is 0 where x is, even at y = 0, and its own slope there is not finite."""
    return np.where((x == 0) & (y == 0), per_length(x, y), np.divide(x, y))


_special(sp.logit, lambda g, x: g / (x * (1 - x)))
_special(sp.log_expit, lambda g, x: sp.expit(-x) * g)
_special(sp.xlogy, lambda g, y: np.log(y) * g, lambda g, x, y: _ratio(x, y) * g)
_special(sp.xlog1py, lambda g, y: np.log1p(y) * g, lambda g, x, y: _ratio(x, 1 + y) * g)
_special(sp.entr, lambda g, x: -(np.log(x) + 1) * g)
_special(sp.rel_entr, lambda g, x, y: (np.log(x) - np.log(y) + 1) * g, lambda g, x, y: -_ratio(x, y) * g)


def _bessel(ufunc: np.ufunc, below: float, above: float, own: Rule | None = None) -> None:
    """A slope is a mix of the two neighbouring orders. `own` is the slope of the logarithm of any scaling."""

    def slope(g: Array, out: Array, x: Array, y: Array) -> Array:
        mix = below * ufunc(x - 1, y) + above * ufunc(x + 1, y)
        return (mix if own is None else mix + own(y) * out) * g

    _special(ufunc, _no_slope("the order of a Bessel function"), slope)


_bessel(sp.jv, 0.5, -0.5)
_bessel(sp.yv, 0.5, -0.5)
_bessel(sp.iv, 0.5, 0.5)
_bessel(sp.kv, -0.5, -0.5)
_bessel(sp.ive, 0.5, 0.5, lambda x: -np.sign(_real(x, "ive")))
_bessel(sp.kve, -0.5, -0.5, lambda x: 1)
_special(sp.j0, lambda g, x: -sp.j1(x) * g)
_special(sp.j1, lambda g, x: 0.5 * (sp.j0(x) - sp.jv(2, x)) * g)
_special(sp.y0, lambda g, x: -sp.y1(x) * g)
_special(sp.y1, lambda g, out, x: (sp.y0(x) - out / x) * g)
_special(sp.i0, lambda g, x: sp.i1(x) * g)
_special(sp.i1, lambda g, x: 0.5 * (sp.i0(x) + sp.iv(2, x)) * g)
_special(sp.k0, lambda g, x: -sp.k1(x) * g)
_special(sp.k1, lambda g, out, x: -(sp.k0(x) + out / x) * g)
_special(sp.i0e, lambda g, out, x: (sp.i1e(x) - np.sign(x) * out) * g)
_special(sp.i1e, lambda g, out, x: (0.5 * (sp.i0e(x) + sp.ive(2, x)) - np.sign(x) * out) * g)
_special(sp.k0e, lambda g, out, x: (out - sp.k1e(x)) * g)
_special(sp.k1e, lambda g, out, x: (out - sp.k0e(x) - out / x) * g)
