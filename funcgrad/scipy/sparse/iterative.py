"""`cg` and the other Krylov solvers, for matrices and for linear operators."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy.sparse import issparse, linalg

from funcgrad.adaptation import hooks
from funcgrad.control.bodies import cut, stage_body
from funcgrad.core import tree
from funcgrad.core.errors import ConvergenceError, ShapeError, TracingError, user_source
from funcgrad.core.graph import Graph, hashable
from funcgrad.core.types import Array, ArrayType
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.operands import array, is_abstract
from funcgrad.ops import masks
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.scipy.replacements import Function, holds_traced, replaces
from funcgrad.scipy.sparse import algebra
from funcgrad.scipy.sparse.dense import as_array
from funcgrad.scipy.sparse.direct import float_dtype
from funcgrad.scipy.sparse.entries import Outline, entries_of, holding, structure
from funcgrad.scipy.sparse.solving import Role, Solver, solve
from funcgrad.transforms.tape import vjp_flat

METHODS = "bicg", "bicgstab", "cg", "cgs", "gcrotmk", "gmres", "lgmres", "minres", "qmr", "tfqmr"
_SHAPING = "restart", "inner_m", "outer_k", "m", "k", "shift"  # the options that suit any right side

# A linear map of some operands: a sparse matrix's outline, the graph of a product, or a constant preconditioner.
Map: TypeAlias = Outline | Graph | Any


def _product(linear: Map, operands: Sequence[Array], transposed: bool, x: Array) -> Array:
    if type(linear) is Outline:
        matrix = linear.entries.but(values=operands[0])
        return algebra.times_dense(matrix.transposed() if transposed else matrix, x)
    if not transposed:
        return linear(*operands, x)[0]
    pullback = vjp_flat(lambda v: linear(*operands, v), [np.zeros(x.shape, x.dtype)], [True])[2]
    return masks.dense(pullback([x])[0], x)


def _for_scipy(linear: Map, operands: Sequence[np.ndarray], transposed: bool, like: np.ndarray) -> Any:
    if type(linear) is Outline:
        matrix = holding(linear.entries.pattern, operands[0])
        return matrix.T if transposed else matrix
    if type(linear) is not Graph:
        return None if transposed else linear  # it may have no transpose, and only the speed depends on it

    def times(transposed: bool, x: np.ndarray) -> np.ndarray:
        return np.array(_product(linear, operands, transposed, x.astype(like.dtype).ravel()))

    adjoint = lambda x: times(not transposed, x.conj()).conj()  # noqa: E731
    return linalg.LinearOperator((len(like),) * 2, functools.partial(times, transposed), adjoint, dtype=like.dtype)


class Krylov(Solver):
    """Its operands are those of the matrix, those of the preconditioner, and the first guess if there is one."""

    def __init__(self, name: str, maps: tuple[Map, Map], counts: tuple[int, int], options: dict[str, Any]) -> None:
        self.name, self.maps, self.counts, self.options, self.source = name, maps, counts, options, user_source()
        self.key = name, maps, counts, hashable(options), self.source

    def product(self, x: Array, operands: Sequence[Array], transposed: bool) -> Array:
        return _product(self.maps[0], operands[: self.counts[0]], transposed, x)

    def run(self, columns: np.ndarray, operands: Sequence[np.ndarray], role: Role) -> np.ndarray:
        of_matrix, of_preconditioner, guess = cut(operands, *self.counts)
        transposed, options = Role.TRANSPOSED in role, self.options
        if Role.DERIVATIVE in role:  # a first guess, an absolute tolerance and a callback are for the value alone
            rtol = max(options.get("rtol", 1e-5), np.finfo(columns.dtype).eps ** 0.75)
            maxiter = max(options.get("maxiter") or 0, 10 * len(columns))
            options = {name: x for name, x in options.items() if name in _SHAPING} | {"rtol": rtol, "maxiter": maxiter}
        elif guess:
            options = options | {"x0": guess[0]}
        symmetric = self.name in ("cg", "minres") and columns.dtype.kind == "f"
        if (M := _for_scipy(self.maps[1], of_preconditioner, transposed and not symmetric, columns)) is not None:
            options = options | {"M": M}
        matrix = _for_scipy(self.maps[0], of_matrix, transposed, columns)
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


def _as_map(name: str, A: Any, like: ArrayType) -> tuple[Map, list[Array]]:
    if A.shape != like.shape * 2:
        raise ShapeError(f"{name}: a matrix of shape {A.shape} does not fit a right side of shape {like.shape}.")
    if issparse(A):
        entries = entries_of(A).asformat("csr")
        return Outline(entries), [cast(entries.values, like.dtype)]

    def product(x: Array) -> Array:
        out = A @ x if isinstance(A, np.ndarray) else hooks.recompiled(linalg.aslinearoperator(A).matvec)(x)
        return cast(array(out), like.dtype)

    body = stage_body(name, product, tree.flatten((0,))[1], [like], lambda: [np.ones(like.shape, like.dtype)]).result
    return body.graph.silent, body.consts


def _solver(name: str) -> Function:
    original = getattr(linalg, name)

    def traceable(*args: Any, **kwargs: Any) -> tuple[Array, int]:
        options = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
        if not any(map(_is_traced, options.values())):
            return original(*args, **kwargs)
        A, b, M = as_array(options.pop("A")), array(as_array(options.pop("b"))), as_array(options.pop("M", None))
        if b.shape[1:] not in ((), (1,)) or not b.shape:
            raise ShapeError(f"{name} needs one right side, but b has shape {b.shape}. Use fg.vmap for several.")
        like = ArrayType(b.shape[:1], float_dtype(getattr(A, "dtype", None) or b.dtype, b.dtype))
        if any(_is_traced(options.get(key)) for key in ("shift", "M1", "M2")):
            dispatch.refuse(f"{name}'s shift, M1 or M2", "Shift the matrix itself, or use a method that takes M.")
        matrix, of_matrix = _as_map(name, A, like)
        # The solution depends on neither the preconditioner nor the first guess.
        M, of_M = (
            _as_map(name, M, like)
            if _is_traced(M) or issparse(M)
            else (M if M is None else linalg.aslinearoperator(M), [])
        )
        x0 = options.get("x0")
        guess = (
            []
            if x0 is None or isinstance(x0, str)
            else [cast(array(options.pop("x0")), like.dtype).reshape(like.shape)]
        )
        operands = [*of_matrix, *map(stop_gradient, (*of_M, *guess))]
        if options.get("callback") and any(map(is_abstract, (b, *operands))):
            dispatch.refuse(f"{name} with a callback, under jit or vmap or in a compiled loop,", "Leave that out.")
        options = {key: x if callable(x) or type(x) is list else structure(x) for key, x in options.items()}
        solver = Krylov(name, (matrix, M), (len(of_matrix), len(of_M)), options)
        return solve(solver, cast(b, like.dtype).reshape(-1), operands), 0

    return replaces(original, solver=True)(traceable)


for _name in METHODS:
    _solver(_name)


@replaces(linalg.LinearOperator, solver=True)
def _linear_operator(
    shape: Any, matvec: Function, rmatvec: Any = None, matmat: Any = None, dtype: Any = None, rmatmat: Any = None
) -> Any:
    """SciPy would find the dtype by converting a product to a plain array."""
    shape = structure(shape)
    dtype = _traced_dtype(matvec, shape[1]) if dtype is None else dtype
    return linalg.LinearOperator(shape, matvec, rmatvec, matmat, dtype, rmatmat)
