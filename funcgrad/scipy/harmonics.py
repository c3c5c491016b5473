"""Associated Legendre functions and spherical harmonics, in a form that is smooth at the poles."""

from typing import Any

import numpy as np
import scipy.special as sp

from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.operands import array
from funcgrad.ops.domains import in_domain
from funcgrad.ops.special.rules import doubles
from funcgrad.scipy.replacements import replaces


def _values_only(name: str, diff_n: int) -> None:
    if diff_n:
        dispatch.refuse(f"scipy.special.{name} with diff_n", "Take the derivative with fg.jacfwd.")


def _normalised(n: Array, m: Array, cos: Array, sin: Array) -> Array:
    """The function whose square has an integral of 1 over `cos`. It is a power of `sin` times a Jacobi polynomial."""
    if n.dtype.kind not in "iu" or m.dtype.kind not in "iu":
        raise TypeError("The degree and the order of a Legendre function must be integers.")
    n, m = in_domain(n, n >= 0, "The degree of a Legendre function must not be negative.").astype(int), m.astype(int)
    order = np.minimum(abs(m), n)
    log_size = (sp.gammaln(n - order + 1.0) + sp.gammaln(n + order + 1.0)) / 2 - sp.gammaln(n + 1.0)
    scale = np.sqrt(n + 0.5) * np.exp(log_size - order * np.log(2)) * np.where(m > 0, (-1.0) ** order, 1)
    return np.where(abs(m) > n, 0, scale * sin**order * sp.eval_jacobi(n - order, 1.0 * order, 1.0 * order, cos))


def _polar_part(n: Any, m: Any, theta: Any) -> Array:
    (theta,) = doubles(array(theta))
    sin = np.sin(theta)
    return _normalised(array(n), array(m), np.cos(theta), np.where(sin < 0, -sin, sin)) / np.sqrt(2 * np.pi)


@replaces(sp.sph_harm_y)
def sph_harm_y(n: Any, m: Any, theta: Any, phi: Any, *, diff_n: int = 0) -> Array:
    _values_only("sph_harm_y", diff_n)
    return _polar_part(n, m, theta) * np.exp(1j * array(m) * array(phi))


@replaces(sp.sph_legendre_p)
def sph_legendre_p(n: Any, m: Any, theta: Any, *, diff_n: int = 0) -> Array:
    _values_only("sph_legendre_p", diff_n)
    return _polar_part(n, m, theta)[None]


@replaces(sp.legendre_p)
def legendre_p(n: Any, z: Any, *, diff_n: int = 0) -> Array:
    _values_only("legendre_p", diff_n)
    (z,) = doubles(array(z))
    return (_normalised(array(n), np.int64(0), z, 1.0) / np.sqrt(array(n) + 0.5))[None]
