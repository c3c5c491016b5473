"""`root`: the solution of `f(x) = 0`, differentiated by the implicit function theorem."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from funcgrad.control.bodies import stage_body
from funcgrad.control.implicit import MAX_DRIFT, Implicit, Jacobian, largest, sparse_support
from funcgrad.control.loops import run_while
from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError, ConvergenceError, ShapeError, Source, user_source
from funcgrad.core.graph import Graph
from funcgrad.core.types import Array, ArrayType, Tree
from funcgrad.ops.casts import cast, strong
from funcgrad.ops.checks import require
from funcgrad.ops.families import common_dtype, types_of
from funcgrad.transforms.boundary import flatten_arrays, fresh
from funcgrad.transforms.opaque import Opaque, OpaquePrimitive, Result
from funcgrad.transforms.public import public
from funcgrad.transforms.staging import derive
from funcgrad.transforms.wrappers import require_function

X = TypeVar("X")

_MAX_STEPS, _MAX_HALVINGS = 200, 50
_TOLERANCE = 1e-4  # a result is no root if a Newton step would change it by this fraction. Solvers' defaults are finer
_NO_ROOT = (
    "root: the solver stopped where f is not 0. Start from another init, check that there is a root, or pass a solver "
    "with a finer tolerance or a bracket."
)
_SINGULAR = (
    "root: the Jacobian of f is singular where the solver stopped, so that is no root, or one with no derivative. "
    "Start from another init, or remove repeated factors and redundant equations."
)
_solver = OpaquePrimitive("root.solver")


def _raveled(leaves: Sequence[Array], dtype: np.dtype) -> Array:
    return np.concatenate([cast(strong(x), dtype).reshape(-1) for x in leaves])


def _unraveled(x: Array, types: Sequence[ArrayType]) -> list[Array]:
    parts = np.split(x, np.cumsum([math.prod(of.shape) for of in types[:-1]], dtype=int))
    return [cast(part.reshape(of.shape), of.dtype)[()] for part, of in zip(parts, types, strict=True)]


class _Equation:
    """`graph(*consts, x) = 0`, for a vector `x`. `search(*consts, init)` is a solver in place of Newton's method."""

    def __init__(
        self, graph: Graph, search: Opaque | None, eps: float, source: Source | None, kind: type[Jacobian]
    ) -> None:
        self.graph, self.search, self.eps, self.source = graph.silent, search, eps, source
        self.solution = Implicit("root", graph, self._checked, kind)

    def _newton(self, consts: Sequence[Array], state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """One step. It is halved until the next would be shorter, a test that the equations' scales do not affect."""
        _, count, x = state
        jacobian = self.solution.jacobian(*consts, x)
        step = jacobian.step(self.graph(*consts, x)[0])
        last = np.all(abs(step) <= math.sqrt(self.eps) * abs(x))  # it squares the error, which leaves only rounding

        def too_long(share: Array) -> Array:
            following = jacobian.step(self.graph(*consts, x - share * step)[0])
            return ~last & (share > 0.5**_MAX_HALVINGS) & ~(largest(following) < (1 - share / 4) * largest(step))

        share = run_while("root", too_long, lambda share: share / 2, x.dtype.type(1), None)
        stuck = share <= 0.5**_MAX_HALVINGS
        return ~(last | stuck) & (count < _MAX_STEPS), count + 1, np.where(stuck, x, x - share * step)

    def _checked(self, *args: Array) -> list[Array]:
        *consts, x = args
        if self.search:
            (x,) = _solver.run(self.search, *args)
        else:
            start = np.True_, np.int64(1), x
            x = run_while("root", lambda state: state[0], functools.partial(self._newton, consts), start, None)[2]
        with np.errstate(all="ignore"):
            jacobian = self.solution.jacobian(*consts, x)
            step = jacobian.step(self.graph(*consts, x)[0])
            near = np.all(abs(step) <= _TOLERANCE * abs(x) + math.sqrt(self.eps) * np.maximum(largest(x), 1))
            drift = jacobian.drift(self.solution.jacobian(*consts, x - step))
            regular = jacobian.is_regular(self.eps) & (drift < MAX_DRIFT)
        checked = {"error": ConvergenceError, "source": self.source}
        x = require(x, near & np.all(np.isfinite(x)), message=_NO_ROOT, **checked)
        return [require(x, regular, message=_SINGULAR, **checked)]


@public
def root(f: Callable[[X], Tree], init: X, solver: Callable[[Callable[[X], Tree], X], X] | None = None) -> X:
    """The `x` at which `f(x) = 0`. Its derivatives, in whatever `f` closes over, come from that equation alone.

    A result that is no root, or at which the Jacobian of `f` is singular, raises `ConvergenceError`.

    Args:
        f: a function with as many entries in its result as in `x`. It is traced, as a loop's body is.
        init: the first guess, a tree of real floats.
        solver: `solver(f, init)` returns the root. It is any code, and runs on plain values under every transform. The
            default is Newton's method with a line search.
    """
    leaves, in_def = flatten_arrays((init,), "root: init")
    if not leaves or any(of.dtype.kind != "f" for of in types_of(leaves)):
        raise ArgumentError("root needs an init of real floats. Write 1.0 for 1, and split a complex number in two.")
    body = stage_body("root", f, in_def, types_of(leaves), lambda: leaves).result
    if any(of.weak for of in types_of(leaves)):  # a Python float takes on the dtype that `f` gives it
        dtype = common_dtype(*types_of(leaves), *body.out_types)
        leaves = [cast(x, dtype) if of.weak else x for x, of in zip(leaves, types_of(leaves), strict=True)]
        body = stage_body("root", f, in_def, types_of(leaves), lambda: leaves).result
    types, consts = types_of(leaves), body.consts
    start = _raveled(leaves, dtype := common_dtype(*types))
    equations = sum(math.prod(of.shape) for of in body.out_types)
    if equations != len(start) or any(of.dtype.kind != "f" for of in body.out_types):
        raise ShapeError(
            f"root: f returns {', '.join(map(str, body.out_types)) or 'nothing'} for {len(start)} unknowns. It must "
            "return one real number for each. For least squares, find a root of the gradient."
        )

    def residual(*args: Array) -> list[Array]:
        return [_raveled(body.graph(*args[:-1], *_unraveled(args[-1], types)), dtype)]

    def fitted(x: Tree, what: str) -> list[Array]:
        """SciPy's solvers pass a scalar as a float or as an array of one entry, and always in float64."""
        parts = [strong(part) for part in flatten_arrays(tree.leaves_like(in_def, (x,), what), what)[0]]
        if [part.size for part in parts] != [math.prod(of.shape) for of in types]:
            raise ShapeError(
                f"{what} has shapes {[x.shape for x in parts]}, but init has {[of.shape for of in types]}."
            )
        return _unraveled(_raveled(parts, dtype), types)

    def search(*args: Array) -> Array:
        def plain(x: Tree) -> Tree:
            outs = body.graph(*args[:-1], *fitted(x, "root: the solver's argument for f"))
            return tree.unflatten(body.out_def, fresh(outs, args))

        found = solver(plain, *tree.unflatten(in_def, _unraveled(args[-1], types)))  # type: ignore[misc]
        return _raveled(fitted(found, "root: the solver's result"), dtype)

    graph, call = derive(residual, types_of([*consts, start])), None
    if solver is not None:
        require_function(solver, "root's solver")
        call = Opaque("root's solver", search, (id(solver), graph, in_def, body.out_def), graph.in_types)
        call.result = Result(tree.LEAF, graph.in_types[-1:])
    eps = max(float(np.finfo(of.dtype).eps) for of in (*types, *body.out_types))
    sparse = sparse_support(len(start))
    kind = sparse.kind_of_jacobian("root", graph.silent, consts) if sparse else Jacobian
    x = _Equation(graph, call, eps, user_source(), kind).solution(*consts, start)
    return tree.unflatten(in_def, fresh(_unraveled(x, types)))[0]
