"""All of the implicit method's linear algebra: the Jacobian `J` of a field's core, and solves with `I - shift * J`.

They only steer Newton's method and filter the error estimate, so they need not be exact. Factors are any tree of
arrays, and a complex vector is a pair of real ones.
"""

import functools
from typing import Any

import numpy as np
import scipy.sparse

from funcgrad.core.types import Array, ArrayType
from funcgrad.numpy.routines.linear_algebra.equations_and_norms import inv
from funcgrad.ops.scipy_linalg import lu_factor, row_order, solve_triangular, triangles
from funcgrad.scipy.odes.stepping import Field
from funcgrad.scipy.odes.system import along, rows
from funcgrad.scipy.sparse.entries import summed_at
from funcgrad.scipy.sparse.jacobians import solver_for
from funcgrad.scipy.sparse.solving import Role, solve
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


class _Shifted:
    """The pattern of `I - shift * J` for a sparse `J`, and a solver for each of the two shifts."""

    def __init__(self, plan: Any) -> None:
        self.pattern = plan.pattern + scipy.sparse.eye_array(plan.pattern.shape[0], dtype=bool, format="csr")
        own, other = self.pattern.tocoo(), plan.pattern.tocoo()
        self.identity = (own.row == own.col).astype(float)
        self.places = np.searchsorted(*(np.ravel_multi_index(x.coords, x.shape) for x in (own, other)))
        self.real, self.complex = (solver_for(f"Radau's {kind} system", self.pattern) for kind in ("real", "complex"))


_shifted = functools.lru_cache(maxsize=8)(_Shifted)


def _sparsely(solver: Any, field: Field, entries: Array, x: Array) -> Array:
    return solve(solver, x.T, [entries], Role.TRANSPOSED if field.transposed else Role.VALUE).T


def blank(field: Field) -> Any:
    """Factors of the right shapes, for a loop to start with."""
    if field.sparse:
        return (identity := _shifted(field.sparse).identity), identity, 0 * identity
    types = (derive(_factors, [ArrayType((n, n), np.dtype(float))]).out_types for n in (field.width, 2 * field.width))
    return tuple(tuple(np.ones(of.shape, of.dtype) for of in factors) for factors in types)


def factorised(field: Field, t: Array, y: Array, h: Array, real: float, pair: complex) -> Any:
    """The factors for the shifts `h * real` and `h * pair`."""
    if field.sparse and field.entries:  # the entries stand for the factors, which SuperLU makes at the first solve
        shifted, scaled = _shifted(field.sparse), h * field.entries(t, y)
        scaled = summed_at(shifted.pattern.nnz, np.where(np.isfinite(scaled), scaled, 0), shifted.places)
        return shifted.identity - real * scaled, shifted.identity - pair.real * scaled, -pair.imag * scaled
    identity = np.eye(field.width)
    scaled = h * rows(lambda v: along(lambda y: [field.core(t, y)], [y], [v]), identity).T
    scaled = np.where(np.isfinite(scaled), scaled, 0)  # as for a square root at 0
    a, b = identity - pair.real * scaled, -pair.imag * scaled
    return _factors(identity - real * scaled), _factors(np.block([[a, -b], [b, a]]))


def solve_real(field: Field, factors: Any, x: Array) -> Array:
    """The solution for each row of `x`."""
    return _sparsely(_shifted(field.sparse).real, field, factors[0], x) if field.sparse else _solved(factors[0], x)


def solve_complex(field: Field, factors: Any, real: Array, imag: Array) -> list[Array]:
    if field.sparse:
        x = _sparsely(_shifted(field.sparse).complex, field, factors[1] + 1j * factors[2], real + 1j * imag)
        return [x.real, x.imag]
    return np.split(_solved(factors[1], np.concatenate([real, imag], 1)), 2, 1)
