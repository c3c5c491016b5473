"""`cg` and the other Krylov solvers, for matrices and for linear operators."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import issparse, linalg

from funcgrad.adaptation import hooks
from funcgrad.control.bodies import cut, stage_body
from funcgrad.core import tree
from funcgrad.core.errors import ConvergenceError, ShapeError, StateWarning, TracingError, user_source, warn
from funcgrad.core.graph import hashable
from funcgrad.core.types import Array, ArrayType
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.operands import array, is_abstract
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.scipy.replacements import Function, holds_traced, replaces
from funcgrad.scipy.sparse.dense import as_array
from funcgrad.scipy.sparse.direct import float_dtype
from funcgrad.scipy.sparse.entries import Outline, entries_of, structure
from funcgrad.scipy.sparse.linear_maps import Constant, Linear, Staged, Stored
from funcgrad.scipy.sparse.solving import Role, Solver, solve

METHODS = "bicg", "bicgstab", "cg", "cgs", "gcrotmk", "gmres", "lgmres", "minres", "qmr", "tfqmr"
_SHAPING = "restart", "inner_m", "outer_k", "m", "k", "shift"  # the options that suit any right side


class Krylov(Solver):
    """Its operands are those of the matrix, those of the preconditioner, and the first guess if there is one."""

    def __init__(self, name: str, linear: Linear, preconditioner: Linear, options: dict[str, Any]) -> None:
        self.name, self.linear, self.preconditioner, self.options = name, linear, preconditioner, options
        self.source = user_source()
        self.key = name, linear, preconditioner, hashable(options), self.source

    def run(self, columns: np.ndarray, operands: Sequence[np.ndarray], role: Role, examples: int) -> np.ndarray:
        of_matrix, of_preconditioner, guess = cut(operands, self.linear.count, self.preconditioner.count)
        transposed, options = Role.TRANSPOSED in role, self.options
        if Role.DERIVATIVE in role:  # a first guess, an absolute tolerance and a callback are for the value alone
            rtol = max(options.get("rtol", 1e-5), np.finfo(columns.dtype).eps ** 0.75)
            maxiter = max(options.get("maxiter") or 0, 10 * len(columns))
            options = {name: x for name, x in options.items() if name in _SHAPING} | {"rtol": rtol, "maxiter": maxiter}
        elif guess:
            options = options | {"x0": guess[0]}
        symmetric = self.name in ("cg", "minres") and columns.dtype.kind == "f"
        if (M := self.preconditioner.for_scipy(of_preconditioner, transposed and not symmetric)) is not None:
            options = options | {"M": M}
        matrix = self.linear.for_scipy(of_matrix, transposed)
        return np.stack([self._column(matrix, b, options, Role.DERIVATIVE in role) for b in columns.T], 1)

    def _column(self, matrix: Any, b: np.ndarray, options: dict[str, Any], derivative: bool) -> np.ndarray:
        if not (size := np.linalg.norm(b)):
            return b
        scale = size if derivative else 1  # some methods have absolute thresholds for a breakdown
        with np.errstate(all="ignore"):
            x, info = getattr(linalg, self.name)(matrix, b / scale, **options)
            if derivative and info < 0:  # a cotangent is often a unit vector, at which BiCG's kin may break down
                x, info = linalg.gmres(matrix, b / scale, rtol=options["rtol"], M=options.get("M"), maxiter=len(b))
            x = x * scale
            residual = np.linalg.norm(b - matrix @ x + options.get("shift", 0) * x)
        # Some methods test an estimate of the residual, and report success with no solution.
        if info or not residual <= max(0.1, 2 * options.get("rtol", 0)) * size + 2 * options.get("atol", 0):
            cause = "broke down" if info < 0 else "did not converge"
            raise ConvergenceError(
                f"{self.name} {cause}{' in the solve for a derivative' * derivative}: the relative residual is "
                f"{residual / size:.2g}. Check that the matrix is regular and suits the method. Then raise maxiter, "
                "pass a preconditioner M, or use spsolve.",
                self.source,
            )
        return x


def _traced_dtype(matvec: Function, size: int) -> np.dtype | None:
    """The dtype of a product, if that closes over traced values."""
    x = np.zeros(size, np.float32)
    try:
        return array(out).dtype if holds_traced(out := hooks.resolve(matvec)(x)) else None
    except TracingError:  # as a preconditioner it needs no derivative, so it may still serve
        return x.dtype


def _is_traced(A: Any) -> bool:
    if not isinstance(A, linalg.LinearOperator) or holds_traced(A):
        return holds_traced(A)
    if parts := getattr(A, "args", ()):  # a sum or a product of operators
        return any(map(_is_traced, parts))
    return _traced_dtype(A._matvec, A.shape[1]) is not None


def _as_map(name: str, A: Any, like: ArrayType) -> tuple[Linear, list[Array]]:
    if A.shape != like.shape * 2:
        raise ShapeError(f"{name}: a matrix of shape {A.shape} does not fit a right side of shape {like.shape}.")
    if issparse(A):
        entries = entries_of(A).asformat("csr")
        return Stored(Outline(entries)), [cast(entries.values, like.dtype)]

    def product(x: Array) -> Array:
        out = A @ x if isinstance(A, np.ndarray) else hooks.recompiled(linalg.aslinearoperator(A).matvec)(x)
        return cast(array(out), like.dtype)

    body = stage_body(name, product, tree.flatten((0,))[1], [like], lambda: [np.ones(like.shape, like.dtype)]).result
    return Staged(body.graph.silent), body.consts


def _as_preconditioner(name: str, M: Any, like: ArrayType) -> tuple[Linear, list[Array]]:
    if issparse(M) or _is_traced(M):
        return _as_map(name, M, like)
    return Constant(None if M is None else linalg.aslinearoperator(M)), []


def _iterated(name: str, A: Any, b: Any, x0: Any = None, M: Any = None, **options: Any) -> Array:
    A, b = as_array(A), array(as_array(b))
    if b.shape[1:] not in ((), (1,)) or not b.shape:
        raise ShapeError(f"{name} needs one right side, but b has shape {b.shape}. Use fg.vmap for several.")
    if any(_is_traced(options.get(key)) for key in ("shift", "M1", "M2")):
        dispatch.refuse(f"{name}'s shift, M1 or M2", "Shift the matrix itself, or use a method that takes M.")
    like = ArrayType(b.shape[:1], float_dtype(getattr(A, "dtype", None) or b.dtype, b.dtype))
    (matrix, of_matrix), (preconditioner, hints) = _as_map(name, A, like), _as_preconditioner(name, M, like)
    if isinstance(x0, str):
        options["x0"] = x0
    elif x0 is not None:
        hints = [*hints, cast(array(x0), like.dtype).reshape(like.shape)]
    operands = [*of_matrix, *map(stop_gradient, hints)]
    if options.get("callback") and any(map(is_abstract, (b, *operands))):
        message = f"{name}'s callback runs with the compiled or batched solve, so the code after the call does not see"
        warn(StateWarning, f"{message} what it records. Leave it out, if that matters.")
    options = {key: x if callable(x) or type(x) is list else structure(x) for key, x in options.items()}
    return solve(Krylov(name, matrix, preconditioner, options), cast(b, like.dtype).reshape(-1), operands)


def _stand_in(name: str) -> Function:
    original = getattr(linalg, name)

    def traceable(*args: Any, **kwargs: Any) -> tuple[Array, int]:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        return (_iterated(name, **given), 0) if any(map(_is_traced, given.values())) else original(*args, **kwargs)

    return replaces(original, solver=True)(traceable)


for _name in METHODS:
    _stand_in(_name)


@replaces(linalg.LinearOperator, solver=True)
def _linear_operator(
    shape: Any, matvec: Function, rmatvec: Any = None, matmat: Any = None, dtype: Any = None, rmatmat: Any = None
) -> Any:
    """SciPy would find the dtype by converting a product to a plain array."""
    shape = structure(shape)
    dtype = _traced_dtype(matvec, shape[1]) if dtype is None else dtype
    return linalg.LinearOperator(shape, matvec, rmatvec, matmat, dtype, rmatmat)
