"""`scipy.special`. Its ufuncs come through NumPy's protocol, and its other functions have stand-ins."""

import math
from typing import Any

import numpy as np
import scipy.special as sp

from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.operands import array, concrete
from funcgrad.numpy.arrays.views import as_array
from funcgrad.numpy.routines.mathematical.ufuncs import loop_operands
from funcgrad.ops import special as primitives
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.ops.domains import in_domain
from funcgrad.ops.families import types_of, ufunc_dtypes
from funcgrad.scipy import harmonics  # noqa: F401
from funcgrad.scipy.replacements import Function, replaces, rest_of
from funcgrad.scipy.samples import floats
from funcgrad.scipy.special_formulas import FORMULAS

__getattr__, __dir__ = rest_of(sp)


def _follow(ufunc: np.ufunc, traceable: Function) -> None:
    """Operands are cast as the ufunc would cast them, or a rule would compute in a constant's narrower dtype."""

    def call(*args: Any) -> Array:
        return traceable(*loop_operands(ufunc, args))

    dispatch.scipy_special[ufunc.__name__] = call


def _in_parts(ufunc: np.ufunc, primitive: Function) -> Function:
    return lambda *args: tuple(primitive(*args, part=part) for part in range(ufunc.nout))


def _rounded(ufunc: np.ufunc, formula: Function) -> Function:
    return lambda *args: cast(formula(*args), ufunc_dtypes(ufunc)(*types_of(args))[-1])[()]


for _ufunc, _primitive in primitives.BY_UFUNC.items():
    _follow(_ufunc, _primitive)
for _ufunc, _primitive in primitives.IN_PARTS.items():
    _follow(_ufunc, _in_parts(_ufunc, _primitive))
for _ufunc, _formula in FORMULAS.items():
    _follow(_ufunc, _rounded(_ufunc, _formula))
dispatch.scipy_special.update(expm1=np.expm1, log1p=np.log1p, exp2=np.exp2, cbrt=np.cbrt, round=np.rint)


def _peak(x: Array, axis: Any) -> Array:
    """What to subtract so that no exponential overflows. The result does not depend on it."""
    return (np.max if x.size else np.sum)(np.real(stop_gradient(x)), axis, keepdims=True)


def _finite(peak: Array) -> Array:
    return np.where(np.isfinite(peak), peak, 0)


@replaces(sp.logsumexp)
def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    with np.errstate(all="ignore"):
        if b is None:
            a = np.atleast_1d(*floats(a))
            peak = _peak(a, axis)
            terms = np.exp(a - _finite(peak))
        else:
            a, b = map(np.atleast_1d, floats(a, b))
            peak = _peak(np.where(b == 0, -np.inf, a), axis)
            # A term of weight 0 is 0, and has a slope in that weight. Where that slope overflows, so does sqrt's.
            powers = np.exp(a - _finite(peak))
            steep = ~np.isfinite(powers) | ((peak == -np.inf) & (a != -np.inf))
            terms = np.where((b == 0) & steep, np.sqrt(b), b * powers)
        total = np.sum(terms, axis, keepdims=keepdims)
        peak = np.reshape(peak, total.shape)
        # An impossible row gets its -inf from the peak, so that no slope divides by its total of 0.
        out = np.log((abs(total) if return_sign else total) + (peak == -np.inf)) + peak
    return (out, np.sign(total)) if return_sign else out


@replaces(sp.softmax)
def softmax(x: Any, axis: Any = None) -> Array:
    (x,) = floats(x)
    terms = np.exp(x - _peak(x, axis))
    return terms / np.sum(terms, axis, keepdims=True)


@replaces(sp.log_softmax)
def log_softmax(x: Any, axis: Any = None) -> Array:
    (x,) = floats(x)
    shifted = x - _finite(_peak(x, axis))
    with np.errstate(divide="ignore"):
        return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


@replaces(sp.zeta)
def zeta(x: Any, q: Any = None) -> Array:
    return primitives.riemann_zeta(*floats(x)) if q is None else primitives.zeta(*floats(x, q))


@replaces(sp.polygamma)
def polygamma(n: Any, x: Any) -> Array:
    n, x = array(n), array(x)
    higher = (-1.0) ** (n + 1) * sp.gamma(n + 1.0) * primitives.zeta(*floats(n + 1, x))
    return as_array(np.where(n == 0, sp.psi(x), higher))


@replaces(sp.multigammaln)
def multigammaln(a: Any, d: int) -> Array:
    (a,) = floats(a)
    a = in_domain(a, a > 0.5 * (d - 1), "multigammaln needs a > (d - 1) / 2.")
    return d * (d - 1) / 4 * math.log(math.pi) + sum(sp.gammaln(a - j / 2) for j in range(d))


@replaces(sp.lambertw)
def lambertw(z: Any, k: Any = 0, tol: float = 1e-8) -> Array:
    z = array(z)
    out = primitives.lambertw(cast(z, np.promote_types(z.dtype, float)), _whole(k), tol=float(tol))
    return cast(out, sp.lambertw(np.ones(0, z.dtype), 0, tol).dtype)


def _whole(n: Any) -> Array:
    return cast(array(n), np.dtype("long"))


def _spherical(kind: str) -> None:
    original = getattr(sp, f"spherical_{kind}")

    @replaces(original)
    def call(n: Any, z: Any, derivative: bool = False) -> Array:
        n, z = _whole(n), array(z)
        z = cast(z, original(0, np.ones(1, z.dtype)).dtype)
        out = primitives.spherical_slope(n, z, kind) if derivative else primitives.spherical(n, z, kind=kind)
        return cast(out, z.dtype)[()]


for _kind in ("jn", "yn", "in", "kn"):
    _spherical(_kind)


def _exact(function: Function, *counts: Any, **options: Any) -> Any:
    """The result is a Python integer, so it needs the values of integers."""
    use, repair = f"scipy.special.{function.__name__} with exact=True", "Leave that out, and the result is a float."
    if any(is_traced(n) and n.dtype.kind not in "iub" for n in counts):
        dispatch.refuse(use, repair)
    return function(*(concrete(n, use, repair) for n in counts), exact=True, **options)


@replaces(sp.comb)
def comb(N: Any, k: Any, *, exact: bool = False, repetition: bool = False) -> Array:
    if exact:
        return _exact(sp.comb, N, k, repetition=repetition)
    N, k = array(N), array(k)
    if repetition:
        return np.where((k == 0) & (N == 0), 1, sp.binom(N + k - 1, k))[()]
    return np.where((k >= 0) & (k <= N), sp.binom(N, k), 0)[()]


@replaces(sp.perm)
def perm(N: Any, k: Any, exact: bool = False) -> Array:
    if exact:
        return _exact(sp.perm, N, k)
    N, k = array(N), array(k)
    return np.where((k >= 0) & (k <= N), sp.poch(N - k + 1, k), 0)[()]


@replaces(sp.factorial)
def factorial(n: Any, exact: bool = False, extend: str = "zero") -> Array:
    if exact:
        return _exact(sp.factorial, n, extend=extend)
    n = array(n)
    n = cast(n, sp.factorial(np.ones(n.shape and 1, n.dtype), extend=extend).dtype)
    return sp.gamma(n + 1) if extend == "complex" else np.where(n < 0, 0, sp.gamma(n + 1))[()]
