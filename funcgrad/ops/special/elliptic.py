"""Elliptic integrals and functions. Their slopes are Carlson's symmetric integrals, whose terms never cancel."""

from collections.abc import Sequence

import numpy as np
from scipy import special as sp

from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.types import Array
from funcgrad.ops import gammas
from funcgrad.ops.arithmetic import patched
from funcgrad.ops.special.rules import IN_PARTS, define, define_parts, doubles, real_only

_STEP, _MARGIN = 0.35, 40  # of the trapezoidal rule in log(t), and the logarithm of the fall at which it stops
_BLOCK = 1 << 16  # values of the integrand that are held at once


def _carlson(*args: Array, powers: tuple[float, ...]) -> Array:
    """In `log(t)` the integrand is smooth and decays at both ends, so the trapezoidal rule converges geometrically."""
    logs = np.log(np.stack(np.broadcast_arrays(*args), -1))
    finite, rise = np.isfinite(logs), 1 - np.sum(powers * (logs == -np.inf), -1)  # near 0 it goes as t**rise
    first = np.min(logs, -1, where=finite, initial=0) - _MARGIN / np.maximum(rise, 0.5)
    span = np.max(np.max(logs, -1, where=finite, initial=0) + _MARGIN / (sum(powers) - 1) - first, initial=0)
    offsets, total = np.arange(0, span + _STEP, _STEP), 0
    for part in np.array_split(offsets, 1 + min(offsets.size * first.size // _BLOCK, offsets.size - 1)):
        u = first[..., None] + part
        total += np.sum(np.exp(u - np.logaddexp(u[..., None], logs[..., None, :]) @ powers), -1)
    return np.where(rise > 0, _STEP * total, np.inf + total)


def _raised(place: int, args: Sequence[Array], powers: tuple[float, ...]) -> Array:
    """The slope of `carlson` in one argument."""
    if not powers[place]:
        return 0
    reals = doubles(*(real_only(x, "elliprd or elliprj") for x in args))
    return -powers[place] * carlson(*reals, powers=tuple(p + (i == place) for i, p in enumerate(powers)))


def _carlson_slope(place: int) -> Rule:
    return lambda g, x, y, z, w, *, powers: _raised(place, (x, y, z, w), powers) * g


# The integral over t > 0 of the product of (t + argument) ** -power, for four arguments.
carlson: Primitive = gammas.on_doubles("carlson", _carlson, *map(_carlson_slope, range(4)))


def _rd_slope(place: int) -> Rule:
    return lambda g, x, y, z: 1.5 * _raised(place, (x, y, z, 1.0), (0.5, 0.5, 1.5, 0)) * g


def _rj_slope(place: int) -> Rule:
    return lambda g, x, y, z, w: 1.5 * _raised(place, (x, y, z, w), (0.5, 0.5, 0.5, 1)) * g


def _symmetric(ufunc: np.ufunc, in_last: Rule) -> None:
    define(
        ufunc,
        lambda g, x, y, z: in_last(*doubles(y, z, x)) * g,
        lambda g, x, y, z: in_last(*doubles(z, x, y)) * g,
        lambda g, x, y, z: in_last(*doubles(x, y, z)) * g,
    )


_symmetric(sp.elliprf, lambda x, y, z: -sp.elliprd(x, y, z) / 6)
_symmetric(sp.elliprg, lambda x, y, z: sp.elliprf(x, y, z) / 4 - np.where(z == 0, 0, z * sp.elliprd(x, y, z)) / 12)
define(sp.elliprd, *map(_rd_slope, range(3)))
define(sp.elliprj, *map(_rj_slope, range(4)))
define(sp.elliprc, lambda g, x, y: -sp.elliprd(y, y, x) / 6 * g, lambda g, x, y: -sp.elliprd(x, y, y) / 3 * g)


def _complete_slope(rest: Array, first_kind: bool) -> Array:
    """In `m`, where `rest` is `1 - m`."""
    (rest,) = doubles(rest)
    slope = sp.elliprd(0.0, 1.0, rest) if first_kind else -sp.elliprd(0.0, rest, 1.0)
    return patched(slope / 6, rest == 0, lambda: np.inf if first_kind else -np.inf)


def _delta(phi: Array, m: Array) -> Array:
    return np.sqrt(np.square(np.cos(phi)) + (1 - m) * np.square(np.sin(phi)))


def _incomplete_slope(phi: Array, m: Array, first_kind: bool) -> Array:
    """In `m`. Carlson's form holds within a quarter turn of 0, and each further half turn adds the same."""
    phi, m = doubles(phi, m)
    sin, cos = np.sin(phi), np.cos(phi)
    squared, turns = cos * cos + (1 - m) * sin * sin, np.rint((phi - np.arctan(sin / cos)) / np.pi)
    part = sp.elliprd(cos * cos, 1.0, squared) if first_kind else -sp.elliprd(cos * cos, squared, 1.0)
    slope = np.sign(cos) * sin**3 * part / 6
    return patched(slope, turns != 0, lambda: slope + 2 * turns * _complete_slope(1 - m, first_kind))


define(sp.ellipk, lambda g, x: _complete_slope(1 - x, True) * g)
define(sp.ellipkm1, lambda g, x: -_complete_slope(x, True) * g)
define(sp.ellipe, lambda g, x: _complete_slope(1 - x, False) * g)
define(sp.ellipkinc, lambda g, x, y: g / _delta(x, y), lambda g, x, y: _incomplete_slope(x, y, True) * g)
define(sp.ellipeinc, lambda g, x, y: _delta(x, y) * g, lambda g, x, y: _incomplete_slope(x, y, False) * g)


def _jacobi_slope(u: Array, m: Array, part: int, in_m: bool) -> Array:
    """Each of `sn`, `cn` and `dn` is a function of the amplitude, which is the inverse of `ellipkinc`."""
    u, m = doubles(u, m)
    amplitude = IN_PARTS[sp.ellipj](u, m, part=3)
    sn, cn, dn = np.sin(amplitude), np.cos(amplitude), _delta(amplitude, m)
    in_u = (cn * dn, -sn * dn, -m * sn * cn, dn)[part]
    if not in_m:
        return in_u
    return -in_u * _incomplete_slope(amplitude, m, True) - (sn * sn / (2 * dn) if part == 2 else 0)


define_parts(
    sp.ellipj,
    lambda g, x, y, *, part: _jacobi_slope(x, y, part, False) * g,
    lambda g, x, y, *, part: _jacobi_slope(x, y, part, True) * g,
)


def _agm_slope(out: Array, a: Array, b: Array) -> Array:
    """The mean is `pi / (2 * elliprf(0, a**2, b**2))`."""
    return 2 / (3 * np.pi) * np.square(out / a) * sp.elliprd(0.0, np.square(b / a), 1.0)


define(sp.agm, lambda g, out, x, y: _agm_slope(out, x, y) * g, lambda g, out, x, y: _agm_slope(out, y, x) * g)
