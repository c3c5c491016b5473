"""Sylvester's equation, and the square root and the logarithm of a matrix, whose slopes solve one.

No rule uses eigenvectors, so all hold at repeated eigenvalues and for defective matrices. Only `funcgrad.scipy`
imports this.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg

from funcgrad.core.lowering import Emitter, Lazy
from funcgrad.core.nans import current_source
from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import factorising, linalg
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.ops.checks import require
from funcgrad.ops.elimination import FactorisationError
from funcgrad.ops.exponential import expm
from funcgrad.ops.gammas import gauss_legendre
from funcgrad.ops.linear_equations import Term, for_each_matrix, linear_solver
from funcgrad.ops.masks import Derivative, dense

_MOST_UNKNOWNS = 64  # up to which one dense solve is quicker than a call to Python
_ROOTS, (_NODES, _WEIGHTS) = 5, gauss_legendre(16)  # enough for any matrix whose condition number is below 1e16
_MOST_ROOTS = 60  # more would leave no digits
_NO_LOGARITHM = "logm or fractional_matrix_power: the matrix is singular, so it has no logarithm. Add to its diagonal."
_NO_SLOPE = "{}: the matrix is singular, or its result has two eigenvalues that cancel, so there is no derivative."


def largest_entry(x: Array) -> Array:
    return np.max(abs(stop_gradient(x)), (-2, -1), initial=0)


def kronecker(a: Array, b: Array) -> Array:
    """The matrix that takes a raveled `x` to `a @ x @ b`."""
    product, size = a[..., :, None, :, None] * b.mT[..., None, :, None, :], a.shape[-1] * b.shape[-1]
    return product.reshape(*product.shape[:-4], size, size)


def solve_raveled(matrix: Array, q: Array, scale: Array, failure: str) -> Array:
    """`matrix @ ravel(x) = ravel(q)`. It raises if `q` is lost in the rounding of `scale * x`."""
    x = linalg.solve(matrix, q.reshape(*q.shape[:-2], matrix.shape[-1], 1), on_failure="nan")
    regular = scale * np.finfo(q.dtype).eps * largest_entry(x) <= largest_entry(q)
    ok = regular | ~np.isfinite(largest_entry(q) + scale)
    x = require(x, ok, error=FactorisationError, message=failure, source=current_source())
    return x.reshape(x.shape[:-2] + q.shape[-2:])


def _bartels_stewart(a: np.ndarray, b: np.ndarray, q: np.ndarray, *, failure: str) -> np.ndarray:
    """SciPy's solvers perturb a singular equation, and go on."""
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return np.full_like(q, np.nan)
    r, u = scipy.linalg.schur(a, check_finite=False)
    s, v = (r, u) if np.array_equal(a, b.conj().T) else scipy.linalg.schur(b.conj().T, check_finite=False)
    y, scale, info = scipy.linalg.get_lapack_funcs("trsyl", (r,))(r, s, u.conj().T @ q @ v, tranb="C")
    if info:
        raise FactorisationError(failure)
    return u @ (y / scale) @ v.conj().T


def _by_kronecker(a: Array, b: Array, q: Array, *, failure: str) -> Array:
    matrix = kronecker(a, np.eye(b.shape[-1], dtype=b.dtype)) + kronecker(np.eye(a.shape[-1], dtype=a.dtype), b)
    return solve_raveled(matrix, q, np.maximum(largest_entry(a), largest_entry(b)), failure)


@factorising.of_real
def _lower_sylvester(e: Emitter, a: Lazy, b: Lazy, q: Lazy, **params: Any) -> Lazy | None:
    small = q.shape[-2] * q.shape[-1] <= _MOST_UNKNOWNS
    return e.expand(functools.partial(_by_kronecker, **params), a, b, q) if small else None


# The x in a @ x + x @ b = q. `failure` is the message for a singular equation.
sylvester = linear_solver(
    "solve_sylvester",
    _bartels_stewart,
    [
        Term(lambda a, x, failure: a @ x, lambda g, x, failure: g @ x.mT),
        Term(lambda b, x, failure: x @ b, lambda g, x, failure: x.mT @ g),
    ],
    lambda a, b, **params: ([a.mT, b.mT], params),
    _lower_sylvester,
)


def _inverse_function(name: str, routine: Rule, slope: Rule) -> Primitive:
    """Its result has the parameter `dtype`, and is NaN if that is real and cannot hold it.

    `slope(d, out)` is the tangent, and on the transpose of `out` the cotangent.
    """

    def of_one(x: np.ndarray, dtype: np.dtype) -> Any:
        if not np.isfinite(x).all():
            return np.nan
        out = routine(x.astype(np.promote_types(x.dtype, float)))
        return out if dtype.kind == "c" else out.real if abs(out.imag).max() <= 1e-10 * abs(out).max() else np.nan

    def forward(x: np.ndarray, *, dtype: np.dtype) -> np.ndarray:
        return for_each_matrix(lambda x: of_one(x, dtype), x, like=ArrayType(x.shape, dtype))

    def jvp(tangents: Sequence[Derivative], x: Array, *, dtype: np.dtype) -> tuple[Array, Array]:
        out = primitive(x, dtype=dtype)
        return out, slope(cast(dense(tangents[0]), dtype), out)

    primitive: Primitive = Primitive(
        name,
        forward,
        shape=lambda x, dtype: ArrayType(x.shape, dtype),
        vjps=(lambda g, out, *, dtype: slope(dense(g), out.mT),),
        jvp=jvp,
        batch=lambda batched, x, dtype: primitive(x, dtype=dtype),
    )
    return primitive


def _logarithm(x: np.ndarray) -> np.ndarray:
    """By inverse scaling and squaring. SciPy's own estimates norms with draws from the user's random stream."""
    if not np.linalg.slogdet(x)[0]:
        raise FactorisationError(_NO_LOGARITHM)
    identity, count = np.eye(len(x)), 0
    while np.linalg.norm(x - identity, 1) > 100 or np.linalg.norm(np.linalg.matrix_power(x - identity, 4), 1) > 0.1:
        x, count = scipy.linalg.sqrtm(x), count + 1
        if count > _MOST_ROOTS:
            raise FactorisationError(_NO_LOGARITHM)
    resolvents = np.linalg.inv(identity + _NODES[..., None] * (x - identity))
    return 2.0**count * np.tensordot(_WEIGHTS, resolvents, 1) @ (x - identity)


def _logarithm_slope(d: Array, log: Array) -> Array:
    """Square roots take the matrix to an `r` near the identity, where the slope is an integral of resolvents.

    They come from the logarithm, and so are on its branch.
    """
    identity, real = np.eye(log.shape[-1], dtype=log.dtype), np.finfo(log.dtype).dtype
    mean = np.mean(np.real(np.diagonal(stop_gradient(log), 0, -2, -1)), -1)[..., None, None]
    roots, d = [expm((log - mean * identity) / 2**_ROOTS)], d * np.exp(-mean)
    for _ in range(_ROOTS - 1):
        roots.append(roots[-1] @ roots[-1])
    for root in reversed(roots):
        d = sylvester(root, root, d, failure=_NO_SLOPE.format("logm"))
    resolvents = linalg.inv(identity + _NODES[..., None].astype(real) * (roots[0] - identity)[..., None, :, :])
    weights = (2**_ROOTS * _WEIGHTS[:, None, None]).astype(real)
    return np.sum(weights * (resolvents @ d[..., None, :, :] @ resolvents), -3)


sqrtm = _inverse_function(
    "sqrtm", scipy.linalg.sqrtm, lambda d, root: sylvester(root, root, d, failure=_NO_SLOPE.format("sqrtm"))
)
logm = _inverse_function("logm", _logarithm, _logarithm_slope)
