"""Elementwise functions that are composed from others."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.core.types import Array
from funcgrad.numpy.arrays import views
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.operands import array, concrete, operand
from funcgrad.numpy.routines.mathematical.ufuncs import loop_operands
from funcgrad.ops import arithmetic, floats, sinc_and_bessel
from funcgrad.ops.casts import cast, weaken


def _composes(*ufuncs: np.ufunc) -> Callable[[Callable[..., Any]], Any]:
    """Implement ufuncs by a formula, whose arguments come in the dtypes that NumPy computes in."""
    return lambda formula: implements(*ufuncs)(lambda *args: formula(*loop_operands(ufuncs[0], args)))


def inexact(x: Any) -> Array:
    x = array(x)
    return x if x.dtype.kind in "fc" else cast(x, np.dtype(float))


_composes(np.deg2rad, np.radians)(lambda x: x * (math.pi / 180))
_composes(np.rad2deg, np.degrees)(lambda x: x * (180 / math.pi))
_composes(np.float_power)(np.power)
_composes(np.fmax)(lambda x, y: np.maximum(np.where(x != x, y, x), np.where(y != y, x, y)))
_composes(np.fmin)(lambda x, y: np.minimum(np.where(x != x, y, x), np.where(y != y, x, y)))
_composes(np.modf)(lambda x: (np.fmod(np.where(np.isinf(x), np.sign(x), x), 1), np.trunc(x)))
implements(np.fix)(lambda x: np.trunc(x))


@_composes(np.heaviside)
def heaviside(x: Array, at_zero: Array) -> Array:
    step: Array = np.maximum(np.sign(x), 0)
    return arithmetic.where(x == 0, at_zero, step)[()]


@_composes(np.frexp)
def frexp(x: Array) -> tuple[Array, Array]:
    exponent = floats.exponent(x)
    return np.ldexp(x, -exponent), exponent


@implements(np.imag)
def imag(val: Array) -> Array:
    if val.dtype.kind == "c":
        out = views.linked(floats.imag(array(val)), val, floats.imag, (), {})
    else:
        out = np.broadcast_to(np.zeros_like(val, shape=()), val.shape) if val.shape else np.zeros_like(val)[()]
    return weaken(out) if val.weak else out


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Array:
    z = array(z)
    radians = np.arctan2(z.imag, z.real) if z.dtype.kind == "c" else np.arctan2(0, np.copysign(1, z))
    return np.degrees(radians) if deg else radians


@implements(np.real_if_close)
def real_if_close(a: Array, tol: float = 100) -> Array:
    plain = concrete(a, "np.real_if_close", "The result's dtype would depend on it: use np.real.")
    return array(a) if np.iscomplexobj(np.real_if_close(plain, tol)) else array(a).real


@implements(np.sinc)
def sinc(x: Any) -> Array:
    return sinc_and_bessel.sinc_derivative(inexact(x), order=0)


@implements(np.i0)
def i0(x: Any) -> Array:
    x = inexact(x)
    if x.dtype.kind == "c":
        raise TypeError("i0 not supported for complex values")
    return views.as_array(sinc_and_bessel.modified_bessel(x, order=0))


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    x = array(x)
    if x.dtype.kind == "c":
        out = nan_to_num(x.real, True, nan, posinf, neginf) + 1j * nan_to_num(x.imag, True, nan, posinf, neginf)
    elif x.dtype.kind == "f":
        out, largest = x, np.finfo(x.dtype).max
        for bad, value, default in ((x != x, nan, 0), (x == np.inf, posinf, largest), (x == -np.inf, neginf, -largest)):
            out = np.where(bad, cast(operand(default if value is None else value), x.dtype), out)
    else:
        out = np.copy(x)
    if copy or not x.shape:
        return out[()]
    x[...] = out
    return x


def _in_domain(x: Any, outside: Callable[[Array], Array]) -> Array:
    """`x`, made complex if any entry is outside a real function's domain, as `np.emath` does."""
    x = array(x)
    if x.dtype.kind == "c" or not concrete(np.any(outside(x)), "np.emath", "Cast to complex and use np's function."):
        return x
    return cast(x, np.result_type(x.dtype, np.complex64) if x.dtype.char != "e" else np.dtype(complex))


def _negative(x: Array) -> Array:
    return x < 0


def _extend_to_complex(ufunc: np.ufunc, outside: Callable[[Array], Array]) -> None:
    implements(getattr(np.emath, ufunc.__name__))(lambda x: ufunc(_in_domain(x, outside)))


_ufunc: np.ufunc
for _ufunc in (np.sqrt, np.log, np.log2, np.log10):
    _extend_to_complex(_ufunc, _negative)
for _ufunc in (np.arcsin, np.arccos, np.arctanh):
    _extend_to_complex(_ufunc, lambda x: abs(x) > 1)
implements(np.emath.logn)(lambda n, x: np.emath.log(x) / np.emath.log(n))


@implements(np.emath.power)
def complex_power(x: Any, p: Any) -> Array:
    p = array(p)
    return np.power(_in_domain(x, _negative), p * 1.0 if np.any(p < 0) else p)
