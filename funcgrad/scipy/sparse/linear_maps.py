"""The matrix of a linear system, as a function of some operands: what its derivatives and SciPy's solvers need."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy.sparse.linalg import LinearOperator

from funcgrad.core.graph import Graph
from funcgrad.core.types import Array
from funcgrad.ops import masks
from funcgrad.scipy.sparse import algebra
from funcgrad.scipy.sparse.entries import Outline, holding, take
from funcgrad.transforms.flat import unmasked
from funcgrad.transforms.forward import jvp_flat
from funcgrad.transforms.tape import vjp_flat


@dataclasses.dataclass(frozen=True)
class Stored:
    """A sparse matrix. Its one operand is its values."""

    outline: Outline
    count = 1

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], x: Array, transposed: bool) -> Array:
        """That of the product with `x`."""
        matrix = self.outline.entries.but(values=tangents[0])
        return algebra.times_dense(matrix.transposed() if transposed else matrix, x)

    def cotangents(self, operands: Sequence[Array], wanted: Sequence[bool], left: Array, right: Array) -> list[Array]:
        """The slopes of `sum(left * (matrix @ right))`."""
        rows, columns = self.outline.entries.coords
        terms = take(left, rows) * take(right, columns)
        return [terms if terms.ndim == 1 else np.sum(terms, 1)]

    def for_scipy(self, operands: Sequence[np.ndarray], transposed: bool) -> Any:
        matrix = holding(self.outline.entries.pattern, operands[0])
        return matrix.T if transposed else matrix


@dataclasses.dataclass(frozen=True)
class Staged:
    """An operator whose product with `x` is `graph(*operands, x)`."""

    graph: Graph

    @property
    def count(self) -> int:
        return len(self.graph.inputs) - 1

    def _product(self, transposed: bool, *args: Array) -> list[Array]:
        if not transposed:
            return self.graph(*args)
        *operands, x = args
        pullback = vjp_flat(functools.partial(self.graph, *operands), [np.zeros(x.shape, x.dtype)], [True])[2]
        return [masks.dense(pullback([x])[0], x)]

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], x: Array, transposed: bool) -> Array:
        product = functools.partial(self._product, transposed)
        return masks.dense(jvp_flat(product, [*operands, x], [*tangents, None])[1][0], x)

    def cotangents(self, operands: Sequence[Array], wanted: Sequence[bool], left: Array, right: Array) -> list[Array]:
        return unmasked(vjp_flat(self.graph, [*operands, right], [*wanted, False])[2]([left]))[:-1]

    def for_scipy(self, operands: Sequence[np.ndarray], transposed: bool) -> Any:
        of = self.graph.in_types[-1]

        def times(transposed: bool, x: np.ndarray) -> np.ndarray:
            return np.array(self._product(transposed, *operands, x.astype(of.dtype).ravel())[0])

        def adjoint(x: np.ndarray) -> np.ndarray:
            return times(not transposed, x.conj()).conj()

        return LinearOperator(of.shape * 2, functools.partial(times, transposed), adjoint, dtype=of.dtype)


@dataclasses.dataclass(frozen=True)
class Constant:
    """A preconditioner that only SciPy looks into, or none. It has no operands, and so no derivatives."""

    operator: Any = None
    count = 0

    def for_scipy(self, operands: Sequence[np.ndarray], transposed: bool) -> Any:
        return None if transposed else self.operator  # it may have no transpose, and only the speed depends on it


Linear: TypeAlias = Stored | Staged | Constant
