"""All of the implicit method's linear algebra: the Jacobian `J` of a field's core, and solves with `I - shift * J`.

They only steer Newton's method and filter the error estimate, so they need not be exact. Factors are any tree of
arrays, and a complex vector is a pair of real ones.
"""

from typing import Any

import numpy as np

from funcgrad.core.types import Array, ArrayType
from funcgrad.numpy.routines.linear_algebra.equations_and_norms import inv
from funcgrad.ops.scipy_linalg import lu_factor, row_order, solve_triangular, triangles
from funcgrad.scipy.odes.stepping import Field
from funcgrad.scipy.odes.system import along, rows
from funcgrad.transforms.staging import derive

_INVERTED = 64  # rows, up to which an inverse pays for itself by making each solve one product


def _factors(a: Array) -> tuple[Array, ...]:
    if len(a) <= _INVERTED:
        return (inv(a, on_failure="nan"),)
    lu, pivots = lu_factor(a)
    return row_order(pivots), *triangles(lu)


def _solved(factors: tuple[Array, ...], x: Array) -> Array:
    if len(factors) == 1:
        return x @ factors[0].T
    order, lower, upper = factors
    return solve_triangular(upper, solve_triangular(lower, np.take(x.T, order, 0), lower=True), lower=False).T


def blank(field: Field) -> Any:
    """Factors of the right shapes, for a loop to start with."""
    types = (derive(_factors, [ArrayType((n, n), np.dtype(float))]).out_types for n in (field.width, 2 * field.width))
    return tuple(tuple(np.ones(of.shape, of.dtype) for of in factors) for factors in types)


def factorised(field: Field, t: Array, y: Array, h: Array, real: float, pair: complex) -> Any:
    """The factors for the shifts `h * real` and `h * pair`."""
    identity = np.eye(field.width)
    scaled = h * rows(lambda v: along(lambda y: [field.core(t, y)], [y], [v]), identity).T
    scaled = np.where(np.isfinite(scaled), scaled, 0)  # as for a square root at 0
    a, b = identity - pair.real * scaled, -pair.imag * scaled
    return _factors(identity - real * scaled), _factors(np.block([[a, -b], [b, a]]))


def solve_real(factors: Any, x: Array) -> Array:
    """The solution for each row of `x`."""
    return _solved(factors[0], x)


def solve_complex(factors: Any, real: Array, imag: Array) -> list[Array]:
    return np.split(_solved(factors[1], np.concatenate([real, imag], 1)), 2, 1)
