"""`scipy.special`. Its ufuncs come through NumPy's protocol, and its other functions have stand-ins."""

import math
from typing import Any

import numpy as np
import scipy.special as sp

from funcgrad.core.types import Array
from funcgrad.numpy import dispatch
from funcgrad.numpy.operands import array, operand
from funcgrad.numpy.views import as_array
from funcgrad.ops import special as primitives
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.ops.domains import in_domain
from funcgrad.ops.families import common_dtype, types_of, ufunc_dtypes
from funcgrad.scipy.replacements import Function, replaces, rest_of

__getattr__, __dir__ = rest_of(sp)


def _on_operands(ufunc: np.ufunc) -> Function:
    """Operands are cast as the ufunc would cast them, or a rule would compute in a constant's narrower dtype."""
    primitive, resolve = primitives.BY_UFUNC[ufunc], ufunc_dtypes(ufunc)

    def call(*args: Any) -> Array:
        operands = [*map(operand, args)]
        return primitive(*map(cast, operands, resolve(*types_of(operands))))

    return call


dispatch.scipy_special.update({ufunc.__name__: _on_operands(ufunc) for ufunc in primitives.BY_UFUNC})
dispatch.scipy_special.update(expm1=np.expm1, log1p=np.log1p, exp2=np.exp2, cbrt=np.cbrt)


def _inexact(*values: Any) -> list[Array]:
    operands = [*map(operand, values)]
    dtype = common_dtype(*types_of(operands))
    return [cast(x, dtype if dtype.kind in "fc" else np.dtype(float)) for x in operands]


def _peak(x: Array, axis: Any) -> Array:
    """What to subtract so that no exponential overflows. The result does not depend on it."""
    return (np.max if x.size else np.sum)(np.real(stop_gradient(x)), axis, keepdims=True)


def _finite(peak: Array) -> Array:
    return np.where(np.isfinite(peak), peak, 0)


@replaces(sp.logsumexp)
def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    with np.errstate(all="ignore"):
        if b is None:
            a = np.atleast_1d(*_inexact(a))
            peak = _peak(a, axis)
            terms = np.exp(a - _finite(peak))
        else:
            a, b = map(np.atleast_1d, _inexact(a, b))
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
    (x,) = _inexact(x)
    terms = np.exp(x - _peak(x, axis))
    return terms / np.sum(terms, axis, keepdims=True)


@replaces(sp.log_softmax)
def log_softmax(x: Any, axis: Any = None) -> Array:
    (x,) = _inexact(x)
    shifted = x - _finite(_peak(x, axis))
    with np.errstate(divide="ignore"):
        return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


@replaces(sp.zeta)
def zeta(x: Any, q: Any = None) -> Array:
    return primitives.riemann_zeta(*_inexact(x)) if q is None else primitives.zeta(*_inexact(x, q))


@replaces(sp.polygamma)
def polygamma(n: Any, x: Any) -> Array:
    n, x = array(n), array(x)
    higher = (-1.0) ** (n + 1) * sp.gamma(n + 1.0) * primitives.zeta(*_inexact(n + 1, x))
    return as_array(np.where(n == 0, sp.psi(x), higher))


@replaces(sp.multigammaln)
def multigammaln(a: Any, d: int) -> Array:
    (a,) = _inexact(a)
    a = in_domain(a, a > 0.5 * (d - 1), "multigammaln needs a > (d - 1) / 2.")
    return d * (d - 1) / 4 * math.log(math.pi) + sum(sp.gammaln(a - j / 2) for j in range(d))
