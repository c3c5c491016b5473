"""The implicit function theorem, and the Jacobians that it solves with."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from funcgrad.core.errors import ConvergenceError
from funcgrad.core.graph import Graph
from funcgrad.core.types import Array
from funcgrad.ops import masks
from funcgrad.ops.checks import require
from funcgrad.ops.families import with_batch
from funcgrad.ops.masks import Derivative
from funcgrad.transforms.batching import vmap_flat
from funcgrad.transforms.flat import chosen, spread
from funcgrad.transforms.forward import jvp_flat
from funcgrad.transforms.rules import Flat, Rules, custom_call
from funcgrad.transforms.tape import vjp_flat

MAX_DRIFT = 0.2  # near a repeated root, a Newton step changes the Jacobian by half or more
_LARGE = 200  # unknowns


def largest(x: Array) -> Array:
    return np.max(abs(x), initial=0)


def along(f: Callable[[Array], Array], x: Array, direction: Array) -> list[Array]:
    """`f(x)`, and its derivative in this direction."""
    (value,), (slope,) = jvp_flat(lambda x: [f(x)], [x], [direction])
    return [value, masks.dense(slope, value)]


class Jacobian:
    """The Jacobian of a function of a vector, as a dense matrix. A subclass stores it in another way."""

    def __init__(self, entries: Array) -> None:
        self.entries = entries

    @staticmethod
    def evaluate(f: Callable[[Array], Array], x: Array) -> list[Array]:
        """`f(x)`, and the entries of its Jacobian."""
        results, batched = vmap_flat(functools.partial(along, f, x), [np.eye(len(x), dtype=x.dtype)], [True])
        return [results[0][0] if batched[0] else results[0], with_batch(results[1], batched[1], len(x)).T]

    @classmethod
    def at(cls, graph: Graph, point: Sequence[Array]) -> Self:
        """That of a graph's result in its last input."""
        return cls(cls.evaluate(lambda x: graph(*point[:-1], x)[0], point[-1])[1])

    def solve(self, b: Array, transposed: bool = False) -> Array:
        return np.linalg.solve(self.entries.T if transposed else self.entries, b)

    @functools.cached_property
    def _inverted(self) -> tuple[Array, Array]:
        """Whether there is an inverse, and that inverse or else the identity."""
        identity, finite = np.eye(len(self.entries), dtype=self.entries.dtype), np.all(np.isfinite(self.entries))
        exists = finite & np.isfinite(np.linalg.slogdet(np.where(finite, self.entries, identity))[1])
        return exists, np.linalg.inv(np.where(exists, self.entries, identity))

    def step(self, residual: Array) -> Array:
        """As `solve`, but quick to repeat, and with no error if the Jacobian is singular."""
        return self._inverted[1] @ residual

    def is_regular(self, eps: float) -> Array:
        """Whether a solve keeps some digits. Like `drift`, this does not depend on units."""
        exists, inverse = self._inverted
        return exists & (largest(self.entries * inverse.T) < eps**-0.8)

    def drift(self, other: Self) -> Array:
        """The relative change from this Jacobian to another."""
        return largest(np.sum(self._inverted[1].T * (self.entries - other.entries), axis=0))


class Diagonal(Jacobian):
    """The Jacobian of an elementwise function."""

    @staticmethod
    def evaluate(f: Callable[[Array], Array], x: Array) -> list[Array]:
        return along(f, x, np.ones(x.shape, x.dtype))

    def solve(self, b: Array, transposed: bool = False) -> Array:
        return b / self.entries

    def step(self, residual: Array) -> Array:
        return self.solve(residual)

    def is_regular(self, eps: float) -> Array:
        return np.all(np.isfinite(self.entries) & (self.entries != 0))

    def drift(self, other: Self) -> Array:
        return largest(1 - other.entries / self.entries)


def sparse_support(size: int) -> Any:
    """The module for sparse Jacobians, if there are enough unknowns to try them and SciPy is installed."""
    if size < _LARGE or not importlib.util.find_spec("scipy"):
        return None
    return importlib.import_module("funcgrad.scipy.sparse.jacobians")


class Implicit:
    """The vector `x` at which `graph(*consts, x) = 0`, as a function of `consts`. `find(*consts, init)` returns it."""

    def __init__(self, name: str, graph: Graph, find: Flat, kind: type[Jacobian] = Jacobian) -> None:
        self.name, self.graph, self.find, self.kind = name, graph.silent, find, kind

    def __call__(self, *args: Array) -> Array:
        return custom_call(*args, rules=Rules(self.name, self.find, self._vjp, self._jvp))[0]

    def jacobian(self, *point: Array) -> Jacobian:
        return self.kind.at(self.graph, point)

    def _after(self, x: Array, values: Array) -> Array:
        """Derivatives need not read the solution `x`. These values do, so that a compiled program keeps its checks."""
        message = f"{self.name} found no finite solution."
        return require(values, np.all(np.isfinite(x)), error=ConvergenceError, message=message, source=None)

    def _solve(self, point: Sequence[Array], b: Derivative, transposed: bool = False) -> Array:
        entries = self._after(point[-1], self.jacobian(*point).entries)
        return self.kind(entries).solve(masks.dense(b, point[-1]), transposed)

    def _jvp(self, tangents: Sequence[Array], *args: Array) -> Any:
        point = [*args[:-1], self(*args)]
        (direct,) = jvp_flat(self.graph, point, [*tangents[:-1], None])[1]
        return point[-1:], [-self._solve(point, direct)]

    def _vjp(self, wanted: Sequence[bool], *args: Array) -> Any:
        wanted = [*wanted[:-1], False]

        def backward(point: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
            ds = vjp_flat(self.graph, point, wanted)[2]([-self._solve(point, gs[0], transposed=True)])
            dense = map(masks.dense, chosen(ds, wanted), chosen(point, wanted))
            return spread((self._after(point[-1], d) for d in dense), wanted)

        return [x := self(*args)], [*args[:-1], x], backward
