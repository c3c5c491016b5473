"""Hypergeometric functions and orthogonal polynomials, which have slopes in their last argument only."""

import numpy as np
from scipy import special as sp

from funcgrad.core.primitive import Rule
from funcgrad.core.types import Array
from funcgrad.ops.arithmetic import patched
from funcgrad.ops.special.rules import define, no_slope


def _in_last(ufunc: np.ufunc, slope: Rule) -> None:
    define(ufunc, *[no_slope(f"a parameter of {ufunc.__name__}, only in its last argument")] * (ufunc.nin - 1), slope)


def _times(factor: Array, value: Array) -> Array:
    """A series that has ended has no slope, even where the next function of its family has a pole."""
    return patched(factor * value, factor == 0, lambda: 0)


_in_last(sp.hyp0f1, lambda g, x, y: sp.hyp0f1(x + 1, y) / x * g)
_in_last(sp.hyp1f1, lambda g, x, y, z: _times(x / y, sp.hyp1f1(x + 1, y + 1, z)) * g)
_in_last(sp.hyp2f1, lambda g, x, y, z, w: _times(x * y / z, sp.hyp2f1(x + 1, y + 1, z + 1, w)) * g)
_in_last(sp.hyperu, lambda g, x, y, z: _times(-x, sp.hyperu(x + 1, y + 1, z)) * g)


def _lowered(n: Array, slope: Array) -> Array:
    """A slope made of the degree `n - 1`. At negative whole degrees SciPy's families follow no one convention."""
    return patched(slope, (n <= 0) & (n % 1 == 0), lambda: np.where(n == 0, 0, np.nan))


_in_last(sp.eval_legendre, lambda g, x, y: _lowered(x, (x + 1) / 2 * sp.eval_jacobi(x - 1, 1.0, 1.0, y)) * g)
_in_last(sp.eval_chebyt, lambda g, x, y: _lowered(x, x * sp.eval_chebyu(x - 1, y)) * g)
_in_last(sp.eval_chebyu, lambda g, x, y: _lowered(x, 2 * sp.eval_gegenbauer(x - 1, 2.0, y)) * g)
_in_last(sp.eval_gegenbauer, lambda g, x, y, z: _lowered(x, _gegenbauer_slope(x, y, z)) * g)
_in_last(
    sp.eval_jacobi, lambda g, x, y, z, w: _lowered(x, (x + y + z + 1) / 2 * sp.eval_jacobi(x - 1, y + 1, z + 1, w)) * g
)
_in_last(sp.eval_laguerre, lambda g, x, y: _lowered(x, -sp.eval_genlaguerre(x - 1, 1.0, y)) * g)
_in_last(sp.eval_genlaguerre, lambda g, x, y, z: _lowered(x, -sp.eval_genlaguerre(x - 1, y + 1, z)) * g)
_in_last(sp.eval_hermite, lambda g, x, y: _lowered(x, 2 * x * sp.eval_hermite(x - 1, y)) * g)
_in_last(sp.eval_hermitenorm, lambda g, x, y: _lowered(x, x * sp.eval_hermitenorm(x - 1, y)) * g)
_in_last(sp.lpmv, lambda g, out, x, y, z: ((y + 1) * z * out - (y - x + 1) * sp.lpmv(x, y + 1, z)) / (1 - z * z) * g)


def _gegenbauer_slope(n: Array, alpha: Array, x: Array) -> Array:
    """At `alpha = 0` the polynomials are 0 or a multiple of Chebyshev's, by SciPy's version. The value at 1 tells."""
    slope = 2 * alpha * sp.eval_gegenbauer(n - 1, alpha + 1, x)
    return patched(slope, alpha == 0, lambda: sp.eval_gegenbauer(n, alpha, 1.0) * n * sp.eval_chebyu(n - 1, x))
