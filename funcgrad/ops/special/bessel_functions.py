"""Bessel functions and their relatives."""

from collections.abc import Callable

import numpy as np
from scipy import special as sp

from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.types import Array, type_of
from funcgrad.ops.arithmetic import patched
from funcgrad.ops.families import elementwise
from funcgrad.ops.hankel import hankel_expansion, is_far
from funcgrad.ops.special.rules import IN_PARTS, define, define_parts, doubles, no_slope, real_only, with_doubles


def _bessel(ufunc: np.ufunc, below: float, above: float) -> Callable[[Array, Array], Array]:
    """A slope is a mix of the two neighbouring orders."""
    return lambda v, x: below * ufunc(v - 1, x) + above * ufunc(v + 1, x)


def _unless_far(slope: Array, v: Array, x: Array, first_kind: bool) -> Array:
    """Far from 0 the terms of a scaled function's slope cancel, and Hankel's expansion takes over."""
    if type_of(x).dtype.kind == "c":
        return slope
    return patched(slope, is_far(v, x), lambda: hankel_expansion(v, x, order=1, first_kind=first_kind))


def _ive_slope(g: Array, out: Array, x: Array, y: Array) -> Array:
    out, v, x = with_doubles(sp.ive, out, x, real_only(y, "ive"))
    return _unless_far(_bessel(sp.ive, 0.5, 0.5)(v, x) - np.sign(x) * out, v, x, True) * g


def _kve_slope(g: Array, out: Array, x: Array, y: Array) -> Array:
    out, v, x = with_doubles(sp.kve, out, x, y)
    return _unless_far(_bessel(sp.kve, -0.5, -0.5)(v, x) + out, v, x, False) * g


def _of_any_order(ufunc: np.ufunc, below: float, above: float) -> None:
    slope = _bessel(ufunc, below, above)
    define(ufunc, _ORDER, lambda g, x, y: slope(*doubles(x, y)) * g)


def _scaled(ufunc: np.ufunc, v: int, first_kind: bool, near: Rule) -> None:
    def slope(g: Array, out: Array, x: Array) -> Array:
        out, x = with_doubles(ufunc, out, x)
        return _unless_far(near(out, x), np.float64(v), x, first_kind) * g

    define(ufunc, slope)


_ORDER = no_slope("the order of a Bessel function")
_of_any_order(sp.jv, 0.5, -0.5)
_of_any_order(sp.yv, 0.5, -0.5)
_of_any_order(sp.iv, 0.5, 0.5)
_of_any_order(sp.kv, -0.5, -0.5)
define(sp.ive, _ORDER, _ive_slope)
define(sp.kve, _ORDER, _kve_slope)
define(sp.j0, lambda g, x: -sp.j1(x) * g)
define(sp.j1, lambda g, x: 0.5 * (sp.j0(x) - sp.jv(2, x)) * g)
define(sp.y0, lambda g, x: -sp.y1(x) * g)
define(sp.y1, lambda g, out, x: (sp.y0(x) - out / x) * g)
define(sp.i0, lambda g, x: sp.i1(x) * g)
define(sp.i1, lambda g, x: 0.5 * (sp.i0(x) + sp.iv(2, x)) * g)
define(sp.k0, lambda g, x: -sp.k1(x) * g)
define(sp.k1, lambda g, out, x: -(sp.k0(x) + out / x) * g)
_scaled(sp.i0e, 0, True, lambda out, x: sp.i1e(x) - np.sign(x) * out)
_scaled(sp.i1e, 1, True, lambda out, x: 0.5 * (sp.i0e(x) + sp.ive(2, x)) - np.sign(x) * out)
_scaled(sp.k0e, 0, False, lambda out, x: out - sp.k1e(x))
_scaled(sp.k1e, 1, False, lambda out, x: out - sp.k0e(x) - out / x)
_of_any_order(sp.hankel1, 0.5, -0.5)
_of_any_order(sp.hankel2, 0.5, -0.5)
define(sp.yn, _ORDER, lambda g, x, y: _bessel(sp.yv, 0.5, -0.5)(*doubles(np.trunc(x), y)) * g)
define(sp.kn, _ORDER, lambda g, x, y: _bessel(sp.kv, -0.5, -0.5)(*doubles(np.trunc(x), y)) * g)
define_parts(sp.airy, lambda g, x, *, part: (x if part % 2 else 1) * IN_PARTS[sp.airy](x, part=part ^ 1) * g)

_SPHERICAL = {"jn": (1, -1), "yn": (1, -1), "in": (1, 1), "kn": (-1, -1)}  # the signs of the two orders in a slope


def spherical_slope(n: Array, z: Array, kind: str) -> Array:
    """Unlike the usual recurrence, this does not divide by `z`."""
    (below, above), (z,) = _SPHERICAL[kind], doubles(z)
    lower, higher = spherical(np.maximum(n - 1, 0), z, kind=kind), spherical(n + 1, z, kind=kind)
    return np.where(n < 0, np.nan, (below * n * lower + above * (n + 1) * higher) / (2 * n + 1))


def _spherical(n: Array, z: Array, *, kind: str) -> Array:
    return getattr(sp, f"spherical_{kind}")(n, z)


spherical: Primitive = elementwise(
    _spherical,
    None,
    lambda g, x, y, *, kind: spherical_slope(x, y, kind) * g,
    name="special_spherical",
    dtypes=lambda n, z, kind: (n.dtype, z.dtype, z.dtype),
)
