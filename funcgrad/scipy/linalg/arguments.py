"""SciPy's checks and conversions of the matrices that it is given."""

from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.core.errors import ShapeError
from funcgrad.core.nans import current_source
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array, promoted
from funcgrad.numpy.routines.linear_algebra import lapack
from funcgrad.ops.casts import cast
from funcgrad.ops.checks import require
from funcgrad.ops.domains import in_domain
from funcgrad.ops.elimination import FactorisationError


def checked(a: Any, check_finite: bool = True) -> Array:
    a = array(a)
    return in_domain(a, np.isfinite(a), "array must not contain infs or NaNs.") if check_finite else a


def square(a: Any, check_finite: bool = True) -> Array:
    return lapack.square(np.atleast_2d(checked(a, check_finite)))


def inexact(*arrays: Any, check_finite: bool = True) -> list[Array]:
    """Arrays of the one dtype that LAPACK would compute in."""
    return [cast(x, lapack.lapack_dtype(x.dtype)) for x in promoted([checked(x, check_finite) for x in arrays])]


def on_columns(name: str, solve: Callable[[Array], Array], b: Array, size: int) -> Array:
    """`solve(b)`, for a right-hand side that may be a vector."""
    if b.shape[-2:][:1] != (size,):
        raise ShapeError(f"{name}: a system of {size} equations does not fit a right-hand side of shape {b.shape}.")
    return solve(b) if b.ndim > 1 else solve(b[:, None])[..., 0]


def require_regular(x: Array, ok: Array, message: str) -> Array:
    """`x`, or a `LinAlgError` when the program runs unless all is `ok`."""
    return require(x, ok, error=FactorisationError, message=message, source=current_source())
