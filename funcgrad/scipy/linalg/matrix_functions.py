"""Functions of a square matrix."""

from typing import Any

import numpy as np
import scipy.linalg

from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array, resolved
from funcgrad.ops import exponential, matrix_equations
from funcgrad.ops.casts import cast
from funcgrad.ops.domains import in_domain
from funcgrad.scipy.linalg.arguments import inexact, square
from funcgrad.scipy.replacements import replaces


@replaces(scipy.linalg.expm)
def expm(A: Any) -> Array:
    return exponential.expm(square(A, check_finite=False))


@replaces(scipy.linalg.expm_frechet)
def expm_frechet(A: Any, E: Any, method: Any = None, compute_expm: bool = True, check_finite: bool = True) -> Any:
    if method not in (None, "SPS", "blockEnlarge"):
        raise ValueError(f"Unknown method {method!r}.")
    a, direction = (_doubled(square(x, False)) for x in inexact(A, E, check_finite=check_finite))
    slope = exponential.slope(direction, a)
    return (exponential.expm(a), slope) if compute_expm else slope


def _cosine_and_sine(a: Any, hyperbolic: bool) -> tuple[Array, Array]:
    """Two blocks of one exponential, which is real if `a` is."""
    a = square(a, check_finite=False)
    zeros, size = np.zeros(a.shape, a.dtype), a.shape[-1]
    both = exponential.expm(np.block([[zeros, a], [a if hyperbolic else -a, zeros]]))
    return both[..., :size, :size].copy(), both[..., :size, size:].copy()


def _circular(cosine: Any, sine: Any, tangent: Any, hyperbolic: bool) -> None:
    replaces(cosine)(lambda A: _cosine_and_sine(A, hyperbolic)[0])
    replaces(sine)(lambda A: _cosine_and_sine(A, hyperbolic)[1])
    replaces(tangent)(lambda A: np.linalg.solve(*_cosine_and_sine(A, hyperbolic)))


_circular(scipy.linalg.cosm, scipy.linalg.sinm, scipy.linalg.tanm, hyperbolic=False)
_circular(scipy.linalg.coshm, scipy.linalg.sinhm, scipy.linalg.tanhm, hyperbolic=True)


def _principal(name: str, function: Primitive, a: Array) -> Array:
    """The result for a real matrix is real, unless that has a negative eigenvalue."""
    out = function(a, dtype=a.dtype)
    if a.dtype.kind == "c":
        return out
    real = resolved(np.all(np.isfinite(out)) | ~np.all(np.isfinite(a)), f"the dtype of {name}")
    if is_traced(real):
        message = (
            f"{name}: a real matrix has a negative eigenvalue, so the result is complex. Under vmap and in loops its "
            "dtype cannot depend on the data: pass a.astype(complex)."
        )
        return in_domain(out, real, message)
    return out if real else function(a, dtype=np.promote_types(a.dtype, np.complex64))


def _with_error(out: Array, restored: Array, a: Array, norm: Any, power: int) -> tuple[Array, Array]:
    return out, np.linalg.norm(restored - a, norm) ** power / np.linalg.norm(a, norm)


@replaces(scipy.linalg.sqrtm)
def sqrtm(A: Any, disp: bool = True, blocksize: Any = None) -> Any:
    """`blocksize` only tunes SciPy's algorithm."""
    a = square(A, check_finite=False)
    out = _principal("sqrtm", matrix_equations.sqrtm, a)
    return out if disp else _with_error(out, out @ out, a, "fro", 2)


def _doubled(a: Array) -> Array:
    return cast(a, np.promote_types(a.dtype, float))


@replaces(scipy.linalg.logm)
def logm(A: Any, disp: bool = True) -> Any:
    a = _doubled(square(A))
    out = _principal("logm", matrix_equations.logm, a)
    return out if disp else _with_error(out, exponential.expm(out), a, 1, 1)


@replaces(scipy.linalg.fractional_matrix_power)
def fractional_matrix_power(A: Any, t: Any) -> Array:
    if not is_traced(t) and t == int(t):
        return np.linalg.matrix_power(array(A), int(t))
    return exponential.expm(t * _principal("fractional_matrix_power", matrix_equations.logm, _doubled(square(A))))
