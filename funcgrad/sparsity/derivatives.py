"""`sparse_jacobian` and `sparse_hessian`."""

import copy
import functools
import importlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import attrs
import numpy as np

from funcgrad.control.jit import Jitted
from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError, ShapeError, TracingError, user_source
from funcgrad.core.graph import Graph, hashable
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import concrete
from funcgrad.numpy.arrays.untraced import contents
from funcgrad.ops import indexing, masks
from funcgrad.ops.casts import strong
from funcgrad.ops.checks import require
from funcgrad.ops.families import common_dtype, types_of
from funcgrad.transforms import boundary
from funcgrad.transforms.forward import jvp_flat
from funcgrad.transforms.public import public
from funcgrad.transforms.staging import stage
from funcgrad.transforms.wrappers import Wrapper
from funcgrad.watching.observer import Unobserved

_MISSED = (
    "{}: the given pattern misses an entry that is not 0 at this point. Leave pattern= out, and compare it with what "
    ".pattern(x) then finds."
)


def _scipy_sparse(name: str) -> Any:
    try:
        return importlib.import_module("scipy.sparse")
    except ImportError:
        raise ImportError(f"{name} needs SciPy. Install it with: pip install 'funcgrad[scipy]'") from None


def _varies(x: Any) -> bool:
    """Whether an argument is a float, which may change from call to call without changing the pattern."""
    return isinstance(x, float | complex | np.inexact) or (isinstance(x, np.ndarray) and x.dtype.kind in "fc")


class _Structure:
    """The arguments of a call, without their floats. Two are equal if all else is, such as their arrays of indices."""

    def __init__(self, leaves: Sequence[Any], treedef: tree.TreeDef, sparse: Any) -> None:
        def key(x: Any) -> Any:
            if sparse.issparse(x):
                return type(x), x.shape, hashable([(own := x.tocsr()).data, own.indices, own.indptr])
            return hashable(x) if isinstance(x, np.ndarray | Hashable) else id(x)

        repair = "Close over it, since the pattern may depend on it."
        self._leaves = [None if _varies(x) else contents(concrete(x, "a sparse derivative", repair)) for x in leaves]
        self._treedef, self._key = treedef, (treedef, *map(key, self._leaves))
        self._arrays = [isinstance(x, np.ndarray) or sparse.issparse(x) for x in self._leaves]

    def __funcgrad_reaches__(self) -> list[Any]:
        """Objects may change and stay equal, so `jit` must watch what the function reads of them."""
        others = (x for x, is_array in zip(self._leaves, self._arrays, strict=True) if not is_array)
        return [*others, *tree.structural(self._treedef)]

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Structure) and self._key == other._key

    def filled(self, floats: Sequence[Array]) -> Any:
        """The arguments. The arrays are copies, which the caller's later writes do not reach."""
        given, pairs = iter(floats), zip(self._leaves, self._arrays, strict=True)
        own = (next(given) if x is None else x.copy() if is_array else x for x, is_array in pairs)
        return tree.unflatten(self._treedef, own)


@attrs.frozen
class _Result:
    values: Array
    total: Array  # of the values, which is NaN if any of them is
    plan: Any = tree.static()  # noqa: RUF009


class SparseDerivative(Wrapper):
    """What `sparse_jacobian` and `sparse_hessian` return.

    Attributes:
        colors: the number of products that the last call took, or None before the first.
    """

    colors: int | None = None

    def __init__(self, f: Callable[..., Any], name: str, argnums: Any, pattern: Any) -> None:
        super().__init__(f, name)
        self._name, self._argnums, self._given = name, boundary.checked_argnums(argnums, name), None
        sparse = _scipy_sparse(name)
        if pattern is not None:
            if not sparse.issparse(pattern) and np.ndim(pattern) != 2:
                raise ShapeError(f"{name}: the pattern must be a matrix, but has shape {np.shape(pattern)}.")
            self._given = sparse.csr_array(pattern, copy=True)  # whose explicit zeros count as entries
            self._given.sum_duplicates()
            self._given.data = np.ones(self._given.nnz, bool)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in super().__getstate__().items() if name not in ("compiled", "_on_floats")}

    @functools.cached_property
    def compiled(self) -> Jitted:
        return Jitted(functools.wraps(self._function, updated=())(lambda *args: self._evaluate(*args)), 0, ())

    @functools.cached_property
    def _on_floats(self) -> Jitted:
        """The same for a call whose arguments are all floats, which is quicker since none is static."""
        wrap = functools.wraps(self._function, updated=())
        return Jitted(wrap(lambda *args: self._evaluate(*self.arguments(args, {}))), (), ())

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any], masked: bool = False) -> tuple[Any, ...]:
        """What `compiled` takes for a call."""
        leaves, treedef = tree.flatten((args, kwargs))
        return (_Structure(leaves, treedef, _scipy_sparse(self._name)), masked), *filter(_varies, leaves)

    def _stage(self, structure: _Structure, floats: Sequence[Array]) -> tuple[Graph, list[Array], list[Array]]:
        name, f = self._name, self._function
        selection = boundary.Selection(name, self._argnums, *structure.filled(floats))
        point = [*map(strong, selection.leaves)]

        def flat(*leaves: Array) -> list[Array]:
            return boundary.flatten_arrays(selection.call(f, leaves), f"{name}: the result")[0]

        graph, consts = stage(flat, types_of(selection.leaves), name, f, lambda: point, users=True)
        if any(of.dtype.kind == "c" for of in (*types_of(point), *graph.out_types)):
            raise ArgumentError(f"{name} needs real arguments and results. Split them into .real and .imag.")
        if name == "sparse_hessian" and [(of.shape, of.inexact) for of in graph.out_types] != [((), True)]:
            returned = ", ".join(map(str, graph.out_types)) or "nothing"
            raise ShapeError(
                f"{name} needs a function that returns one float, but got {returned}. Sum it with weights."
            )
        return graph, consts, point

    def _plan(self, graph: Graph, consts: Sequence[Array], point: Sequence[Array]) -> Any:
        hessian, columns = self._name == "sparse_hessian", sum(x.size for x in point)
        shape = columns if hessian else sum(math.prod(of.shape) for of in graph.out_types), columns
        if self._given is not None and self._given.shape != shape:
            raise ShapeError(f"{self._name}: the pattern has shape {self._given.shape}, but must have {shape}.")
        known = [None if is_traced(x) else x for x in consts]
        plan = importlib.import_module("funcgrad.sparsity.plans").plan_for(graph, known, hessian, self._given)
        if self._given is None:
            plan.warn_if_dense()
        return plan

    def _evaluate(self, static: tuple[_Structure, bool], *floats: Array) -> _Result:
        structure, masked = static
        graph, consts, point = self._stage(structure, floats)
        with Unobserved():
            plan = self._plan(graph, consts, point)
            dtype = common_dtype(*types_of(point), *(of for of in graph.out_types if of.inexact))
            values = plan.entries([*consts, *point], dtype, masked)
            values = values if self._given is None else self._checked(values, plan, consts, point)
            return _Result(values, np.sum(values), plan)

    def _checked(self, values: Array, plan: Any, consts: Sequence[Array], point: Sequence[Array]) -> Array:
        """Compare one more product, along a random vector, with what the entries give for it."""
        vector = np.random.default_rng(0).uniform(1, 2, plan.pattern.shape[1]).astype(values.dtype)
        graph, direction = plan.whole.silent, tree.ravel(list(point))[1](vector)
        tangents = jvp_flat(functools.partial(graph, *consts), point, direction)[1]
        product = tree.ravel([*map(masks.dense, tangents, graph.out_types)])[0]
        terms, rows = values * vector[plan.pattern.indices], plan.pattern.tocoo().row.astype(np.intp)
        total, scale = (indexing.add_at(np.zeros_like(product), x, rows, index=()) for x in (terms, abs(terms)))
        eps = np.finfo(values.dtype).eps
        missed = abs(product - total) > np.sqrt(eps) * scale + 100 * eps * np.max(
            np.where(np.isfinite(scale), scale, 0), initial=0
        )
        return require(
            values, ~np.any(missed), error=ShapeError, message=_MISSED.format(self._name), source=user_source()
        )

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Result:
        only_floats = not kwargs and all(map(_varies, args))
        result = self._on_floats(*args) if only_floats else self.compiled(*self.arguments(args, kwargs))
        if not is_traced(result.total) and math.isnan(result.total):  # an infinite slope may have met a seed's zero
            result = self.compiled(*self.arguments(args, kwargs, masked=True))
        self.colors = result.plan.colors
        return result

    @public
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The derivative, as a `scipy.sparse.csr_array` with the pattern's structure."""
        result = self._run(args, kwargs)
        if is_traced(result.values):
            raise TracingError(f"{self._name} cannot make a SciPy matrix inside a transform. Use its .values(...).")
        matrix = copy.copy(result.plan.pattern)  # SciPy's constructor would check it all again
        matrix.data, matrix.indices, matrix.indptr = result.values, matrix.indices.copy(), matrix.indptr.copy()
        matrix.has_canonical_format = True
        return matrix

    @public
    def values(self, /, *args: Any, **kwargs: Any) -> Array:
        """The entries alone, in the pattern's order. This can be compiled, batched and differentiated."""
        return self._run(args, kwargs).values

    @public
    def pattern(self, /, *args: Any, **kwargs: Any) -> Any:
        """The entries that may be other than 0 for any floats of these shapes, as a boolean `csr_array`."""
        return self.plan_for(args, kwargs).pattern.copy()

    def plan_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trace = self.compiled.trace_for(self.arguments(args, kwargs), {})
        return (self._run(args, kwargs) if trace.obstacle else tree.unflatten(trace.out_def, [None, None])).plan


def sparse_jacobian(f: Callable[..., Any], argnums: int | Sequence[int] = 0, pattern: Any = None) -> SparseDerivative:
    """The Jacobian of `f` as a sparse matrix, whose pattern is found from the code. It is compiled.

    Rows are the entries of the result, and columns those of the arguments in `argnums`, both in the order of
    `fg.tree.ravel`. A given `pattern` is used as it is, and checked at each call.
    """
    return SparseDerivative(f, "sparse_jacobian", argnums, pattern)


def sparse_hessian(f: Callable[..., Any], argnums: int | Sequence[int] = 0, pattern: Any = None) -> SparseDerivative:
    """The Hessian of a scalar function as a sparse matrix, with both triangles. See `sparse_jacobian`."""
    return SparseDerivative(f, "sparse_hessian", argnums, pattern)
