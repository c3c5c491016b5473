"""How matrices are checked and converted, as SciPy does, and how they are handed to SciPy itself."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from funcgrad.core import tree
from funcgrad.core.errors import ShapeError
from funcgrad.core.nans import current_source
from funcgrad.core.types import Array, ArrayType
from funcgrad.numpy.arrays.operands import array, promoted
from funcgrad.numpy.routines.linear_algebra import lapack
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.ops.checks import require
from funcgrad.ops.domains import in_domain
from funcgrad.ops.elimination import FactorisationError
from funcgrad.transforms.opaque import Opaque, OpaquePrimitive, Result

_scipy = OpaquePrimitive("scipy.linalg")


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


def by_scipy(function: Any, results: Sequence[ArrayType], matrices: dict[str, Array], **options: Any) -> list[Array]:
    """What SciPy gives for each matrix of equal stacks, without derivatives. `results` types its last results."""
    name, args = function.__name__, [*map(stop_gradient, matrices.values())]

    def call(*plain: np.ndarray) -> list[np.ndarray]:
        try:
            outs = tree.leaves(function(**dict(zip(matrices, plain, strict=True)), **options))
        except np.linalg.LinAlgError as error:
            raise FactorisationError(f"{name} found no solution: {error}") from None
        return [np.asarray(x, of.dtype) for x, of in zip(outs[-len(results) :], results, strict=True)]

    types = [ArrayType(x.shape[-2:], x.dtype) for x in args]
    opaque = Opaque(f"scipy.linalg.{name}", call, (function, *matrices, *options.items(), *results), types)
    opaque.result = Result(tree.flatten([0] * len(results))[1], tuple(results))
    return _scipy.run(opaque, *args, depth=args[0].ndim - 2)
