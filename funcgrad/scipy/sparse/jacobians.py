"""Sparse Jacobians for funcgrad's own solvers, which take them for large systems."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import scipy.sparse

from funcgrad.control.implicit import Jacobian, largest
from funcgrad.core.errors import DensityError
from funcgrad.core.graph import Graph
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.scipy.sparse.direct import Direct
from funcgrad.scipy.sparse.entries import Entries, labels_like, summed_at, take
from funcgrad.scipy.sparse.solving import Role, solve
from funcgrad.sparsity.plans import Plan, plan_for
from funcgrad.sparsity.sets import rows_of

_MAX_FILL = 0.05  # the share of entries beyond which dense factors are quicker


def sparse_plan(graph: Graph, consts: Sequence[Array]) -> Plan | None:
    """The plan for the Jacobian in a graph's last input, if that is sparse enough to pay.

    Plain numbers and vectors may be parameters that the next call changes, so the pattern does not rest on them.
    """
    known = [None if is_traced(x) or (x.dtype.kind == "f" and x.ndim < 2) else x for x in consts]
    try:
        plan = plan_for(graph, known)
    except DensityError:
        return None
    return plan if 0 < plan.pattern.nnz <= _MAX_FILL * plan.pattern.shape[0] ** 2 else None


def solver_for(name: str, pattern: Any) -> Direct:
    """It solves with matrices that have this pattern, and their entries in its order."""
    labels = labels_like(pattern.data)
    return Direct(
        name, Entries(scipy.sparse.csr_array((labels, pattern.indices, pattern.indptr), pattern.shape), labels, "csr")
    )


def kind_of_jacobian(name: str, graph: Graph, consts: Sequence[Array]) -> type[Jacobian]:
    """The class for the Jacobians of `graph(*consts, x)`."""
    if (found := sparse_plan(graph, consts)) is None:
        return Jacobian
    plan, solver = found, solver_for(name, found.pattern)
    size, rows = plan.pattern.shape[0], rows_of(plan.pattern)
    probe = np.random.default_rng(0).uniform(1, 2, size)

    def times(entries: Array, x: Array) -> Array:
        return summed_at(size, entries * take(x, plan.pattern.indices), rows)

    class Sparse(Jacobian):
        """With no inverse at hand, the checks look along one solution, in which the weakest direction stands out."""

        @classmethod
        def at(cls, graph: Graph, point: Sequence[Array]) -> Self:
            return cls(plan.entries(point, point[-1].dtype))

        def solve(self, b: Array, transposed: bool = False) -> Array:
            return solve(solver, b, [self.entries], Role.TRANSPOSED if transposed else Role.VALUE)

        def step(self, residual: Array) -> Array:
            return self.solve(residual)

        def _weakest(self) -> tuple[Array, Array]:
            side = times(abs(self.entries), probe.astype(self.entries.dtype))  # in the units of each equation
            return self.solve(side), side

        def is_regular(self, eps: float) -> Array:
            x, side = self._weakest()
            return largest(times(abs(self.entries), abs(x)) / side) < eps**-0.8

        def drift(self, other: Self) -> Array:
            x, _ = self._weakest()
            return largest(self.solve(times(self.entries - other.entries, x))) / largest(x)

    return Sparse
