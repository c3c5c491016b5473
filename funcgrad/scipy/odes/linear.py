"""All of the implicit method's linear algebra: the Jacobian `J` of a field's core, and solves with `I - shift * J`.

They only steer Newton's method and filter the error estimate, so they need not be exact. Factors are any tree of
arrays, and a complex vector is a pair of real ones.
"""

from typing import Any

import numpy as np

from funcgrad.core.types import Array
from funcgrad.numpy.routines.linear_algebra.equations_and_norms import solve as dense_solve
from funcgrad.scipy.odes.stepping import Field
from funcgrad.scipy.odes.system import along, rows


def blank(field: Field) -> Any:
    """Factors of the right shapes, for a loop to start with."""
    return np.zeros((field.width, field.width)), np.zeros((2 * field.width, field.width))


def factorised(field: Field, t: Array, y: Array, h: Array, real: float, pair: complex) -> Any:
    """The factors for the shifts `h * real` and `h * pair`. They are transposed inverses, to multiply rows by."""
    identity = np.eye(field.width)
    transposed = h * rows(lambda v: along(lambda y: [field.core(t, y)], [y], [v]), identity)
    transposed = np.where(np.isfinite(transposed), transposed, 0)  # as for a square root at 0
    a, b = identity - pair.real * transposed, -pair.imag * transposed
    return (
        dense_solve(identity - real * transposed, identity, on_failure="nan"),
        dense_solve(np.block([[a, -b], [b, a]]), np.eye(2 * field.width, field.width), on_failure="nan"),
    )


def solve_real(factors: Any, x: Array) -> Array:
    """The solution for each row of `x`."""
    return x @ factors[0]


def solve_complex(factors: Any, real: Array, imag: Array) -> tuple[Array, Array]:
    a, b = np.split(factors[1], 2)
    return real @ a - imag @ b, real @ b + imag @ a
