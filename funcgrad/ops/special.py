"""SciPy's special functions, with their slopes. Only `funcgrad.scipy` imports this, so SciPy stays optional."""

import math
from collections.abc import Callable
from typing import NoReturn

import numpy as np
from scipy import special as sp

from funcgrad.core.errors import RuleError
from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.types import Array, type_of
from funcgrad.ops import gammas, incomplete
from funcgrad.ops.approximations import bessel, erf, gamma, logarithms
from funcgrad.ops.approximations.parts import by_scipy
from funcgrad.ops.arithmetic import patched, ratio
from funcgrad.ops.casts import cast
from funcgrad.ops.families import elementwise, ufunc_dtypes
from funcgrad.ops.gammas import psi_difference
from funcgrad.ops.hankel import hankel_expansion, is_far
from funcgrad.ops.transcendental import gaussian

_ERF_SCALE, _ROOT_TWO_PI = 2 / math.sqrt(math.pi), math.sqrt(2 * math.pi)

BY_UFUNC: dict[np.ufunc, Primitive] = {}
_IN_VECTORS = bessel.RULES | {
    rule.__name__: rule
    for rules in (
        (gamma.gamma, gamma.gammaln, gamma.loggamma, gamma.psi, gamma.betaln),
        (erf.erf, erf.erfc, erf.erfcx, erf.erfinv, erf.erfcinv, erf.ndtr, erf.log_ndtr, erf.ndtri),
        (logarithms.xlogy, logarithms.xlog1py, logarithms.entr, logarithms.rel_entr),
        (logarithms.logit, logarithms.log_expit),
    )
    for rule in rules
}


def _special(ufunc: np.ufunc, *partials: Rule) -> None:
    name = ufunc.__name__
    lower = _IN_VECTORS.get(name) or (lambda m, *entries: by_scipy(m, name, *entries))
    BY_UFUNC[ufunc] = elementwise(ufunc, *partials, name=f"special_{name}", lower=lower)


def _no_slope(what: str) -> Rule:
    def refuse(g: Array) -> NoReturn:
        raise RuleError(f"funcgrad has no derivative in {what}. Pass it a constant, or fg.stop_gradient of it.")

    return refuse


def _real(x: Array, name: str) -> Array:
    if type_of(x).dtype.kind == "c":
        raise RuleError(f"funcgrad has no derivative of {name} at complex numbers. Give it one with @fg.primitive.")
    return x


def _doubles(*args: Array) -> list[Array]:
    """A slope whose terms cancel is computed in double precision, and the engine rounds it."""
    return [cast(x, np.promote_types(type_of(x).dtype, float)) for x in args]


def _with_doubles(ufunc: np.ufunc, out: Array, *args: Array) -> list[Array]:
    """The result and the arguments in double precision."""
    doubles = _doubles(*args)
    return [out if np.finfo(out.dtype).bits >= 64 else ufunc(*doubles), *doubles]


count = elementwise(
    lambda x: np.positive(x),
    _no_slope("a count"),
    name="special_count",
    dtypes=ufunc_dtypes(np.positive),
    lower=lambda m, x: x,
)
zeta: Primitive = elementwise(
    gammas.hurwitz_zeta,
    _no_slope("the order of zeta or polygamma"),
    lambda g, x, y: -x * zeta(x + 1, y) * g,
    name="special_zeta",
    dtypes=ufunc_dtypes(np.hypot),
    lower=gamma.zeta,
    on_device=sp.zeta,  # without the search for rare cases, which would wait for the device
)
riemann_zeta = elementwise(
    lambda x: sp.zeta(x), _no_slope("the order of zeta"), name="special_riemann_zeta", dtypes=ufunc_dtypes(sp.gamma)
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
    out, x = _with_doubles(sp.rgamma, out, x)
    slope = patched(-sp.psi(x) * out, x == np.inf, lambda: 0)
    return patched(slope, np.real(x) < 0.5, lambda: _over_gamma_slope(x, 0, 0)) * g


def _beta_slope(out: Array, a: Array, b: Array) -> Array:
    out, a, b = _with_doubles(sp.beta, out, a, b)

    def at_zeros() -> Array:
        return sp.gammasgn(a) * sp.gammasgn(b) * _over_gamma_slope(a + b, sp.gammaln(a) + sp.gammaln(b), sp.psi(a))

    rare = 50 * _from_pole(a + b) < np.minimum(_from_pole(a), _from_pole(b))
    return patched(-out * psi_difference(a, b, order=0), rare, at_zeros)


def _poch_slope(g: Array, out: Array, x: Array, y: Array) -> Array:
    out, x, y = _with_doubles(sp.poch, out, x, y)

    def at_zeros() -> Array:
        return sp.gammasgn(x + y) * _over_gamma_slope(x, sp.gammaln(x + y), sp.psi(x + y))

    return patched(out * psi_difference(x, y, order=0), 50 * _from_pole(x) < _from_pole(x + y), at_zeros) * g


def _incomplete_gamma(ufunc: np.ufunc, sign: int) -> None:
    _special(
        ufunc,
        lambda g, x, y: sign * incomplete.gamma_in_shape(*_doubles(x, y), order=1) * g,
        lambda g, x, y: sign * gammas.gamma_density(*_doubles(x, y)) * g,
    )


_special(sp.gamma, lambda g, out, x: out * sp.psi(x) * g)
_special(sp.gammaln, lambda g, x: sp.psi(x) * g)
_special(sp.loggamma, lambda g, x: sp.psi(x) * g)
_special(sp.rgamma, _rgamma_slope)
_special(sp.gammasgn)
_special(sp.psi, lambda g, x: zeta(2, _real(x, "psi")) * g)
_incomplete_gamma(sp.gammainc, 1)
_incomplete_gamma(sp.gammaincc, -1)
_special(
    sp.betainc,
    lambda g, x, y, z: incomplete.beta_in_shapes(*_doubles(x, y, z), orders=(1, 0)) * g,
    lambda g, x, y, z: incomplete.beta_in_shapes(*_doubles(x, y, z), orders=(0, 1)) * g,
    lambda g, x, y, z: gammas.beta_density(*_doubles(x, y, z)) * g,
)
_special(
    sp.betaln,
    lambda g, x, y: -psi_difference(*_doubles(x, y), order=0) * g,
    lambda g, x, y: -psi_difference(*_doubles(y, x), order=0) * g,
)
_special(sp.beta, lambda g, out, x, y: _beta_slope(out, x, y) * g, lambda g, out, x, y: _beta_slope(out, y, x) * g)
_special(sp.poch, _poch_slope, lambda g, out, x, y: out * sp.psi(np.add(*_doubles(x, y))) * g)


def _erfcx_slope(out: Array, x: Array) -> Array:
    """Far out in the right half-plane the two terms cancel, and an asymptotic series takes over."""

    def series() -> Array:
        r = 0.5 * np.square(1 / x)
        return -_ERF_SCALE * r * (1 - 3 * r * (1 - 5 * r * (1 - 7 * r * (1 - 9 * r * (1 - 11 * r)))))

    return patched(2 * x * out - _ERF_SCALE, (np.real(x) >= 0) & (abs(x) > 40), series)


def _wofz_slope(g: Array, out: Array, x: Array) -> Array:
    out, x = _with_doubles(sp.wofz, out, x)
    return -1j * _erfcx_slope(out, -1j * x) * g


def _normal_density(x: Array) -> Array:
    return gaussian(x * math.sqrt(0.5)) / _ROOT_TWO_PI


def _log_ndtr_slope(g: Array, x: Array) -> Array:
    """The density over the distribution function. On the left both underflow, and erfcx is their ratio."""
    by_ratio = patched(2 / _ROOT_TWO_PI / sp.erfcx(-x / math.sqrt(2)), np.real(x) < -1e5, lambda: -x - 1 / x)
    return np.where(np.real(x) < 0, by_ratio, _normal_density(x) / sp.ndtr(x)) * g


_special(sp.erf, lambda g, x: _ERF_SCALE * gaussian(x) * g)
_special(sp.erfc, lambda g, x: -_ERF_SCALE * gaussian(x) * g)
_special(sp.erfi, lambda g, x: _ERF_SCALE * np.exp(x * x) * g)
_special(sp.erfcx, lambda g, out, x: _erfcx_slope(*_with_doubles(sp.erfcx, out, x)) * g)
_special(sp.erfinv, lambda g, out: np.exp(out * out) / _ERF_SCALE * g)
_special(sp.erfcinv, lambda g, out: -np.exp(out * out) / _ERF_SCALE * g)
_special(sp.wofz, _wofz_slope)
_special(sp.ndtr, lambda g, x: _normal_density(x) * g)
_special(sp.ndtri, lambda g, out: np.exp(0.5 * out * out) * _ROOT_TWO_PI * g)
_special(sp.log_ndtr, _log_ndtr_slope)


_special(sp.logit, lambda g, x: g / (x * (1 - x)))
_special(sp.log_expit, lambda g, x: sp.expit(-x) * g)
_special(sp.xlogy, lambda g, y: np.log(y) * g, lambda g, x, y: ratio(x, y) * g)
_special(sp.xlog1py, lambda g, y: np.log1p(y) * g, lambda g, x, y: ratio(x, 1 + y) * g)
_special(sp.entr, lambda g, x: -(np.log(x) + 1) * g)
_special(sp.rel_entr, lambda g, x, y: (np.log(x) - np.log(y) + 1) * g, lambda g, x, y: -ratio(x, y) * g)


def _bessel(ufunc: np.ufunc, below: float, above: float) -> Callable[[Array, Array], Array]:
    """A slope is a mix of the two neighbouring orders."""
    return lambda v, x: below * ufunc(v - 1, x) + above * ufunc(v + 1, x)


def _unless_far(slope: Array, v: Array, x: Array, first_kind: bool) -> Array:
    """Far from 0 the terms of a scaled function's slope cancel, and Hankel's expansion takes over."""
    if type_of(x).dtype.kind == "c":
        return slope
    return patched(slope, is_far(v, x), lambda: hankel_expansion(v, x, order=1, first_kind=first_kind))


def _ive_slope(g: Array, out: Array, x: Array, y: Array) -> Array:
    out, v, x = _with_doubles(sp.ive, out, x, _real(y, "ive"))
    return _unless_far(_bessel(sp.ive, 0.5, 0.5)(v, x) - np.sign(x) * out, v, x, True) * g


def _kve_slope(g: Array, out: Array, x: Array, y: Array) -> Array:
    out, v, x = _with_doubles(sp.kve, out, x, y)
    return _unless_far(_bessel(sp.kve, -0.5, -0.5)(v, x) + out, v, x, False) * g


def _of_any_order(ufunc: np.ufunc, below: float, above: float) -> None:
    slope = _bessel(ufunc, below, above)
    _special(ufunc, _ORDER, lambda g, x, y: slope(*_doubles(x, y)) * g)


def _scaled(ufunc: np.ufunc, v: int, first_kind: bool, near: Rule) -> None:
    def slope(g: Array, out: Array, x: Array) -> Array:
        out, x = _with_doubles(ufunc, out, x)
        return _unless_far(near(out, x), np.float64(v), x, first_kind) * g

    _special(ufunc, slope)


_ORDER = _no_slope("the order of a Bessel function")
_of_any_order(sp.jv, 0.5, -0.5)
_of_any_order(sp.yv, 0.5, -0.5)
_of_any_order(sp.iv, 0.5, 0.5)
_of_any_order(sp.kv, -0.5, -0.5)
_special(sp.ive, _ORDER, _ive_slope)
_special(sp.kve, _ORDER, _kve_slope)
_special(sp.j0, lambda g, x: -sp.j1(x) * g)
_special(sp.j1, lambda g, x: 0.5 * (sp.j0(x) - sp.jv(2, x)) * g)
_special(sp.y0, lambda g, x: -sp.y1(x) * g)
_special(sp.y1, lambda g, out, x: (sp.y0(x) - out / x) * g)
_special(sp.i0, lambda g, x: sp.i1(x) * g)
_special(sp.i1, lambda g, x: 0.5 * (sp.i0(x) + sp.iv(2, x)) * g)
_special(sp.k0, lambda g, x: -sp.k1(x) * g)
_special(sp.k1, lambda g, out, x: -(sp.k0(x) + out / x) * g)
_scaled(sp.i0e, 0, True, lambda out, x: sp.i1e(x) - np.sign(x) * out)
_scaled(sp.i1e, 1, True, lambda out, x: 0.5 * (sp.i0e(x) + sp.ive(2, x)) - np.sign(x) * out)
_scaled(sp.k0e, 0, False, lambda out, x: out - sp.k1e(x))
_scaled(sp.k1e, 1, False, lambda out, x: out - sp.k0e(x) - out / x)
