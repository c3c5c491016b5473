"""`TracedSparse`: what stands for any of SciPy's sparse matrices and arrays when its entries are traced."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from scipy.sparse import issparse

from funcgrad.core import tree
from funcgrad.core.errors import ShapeError
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch, views
from funcgrad.numpy.arrays.operands import array, operand
from funcgrad.scipy.sparse import algebra
from funcgrad.scipy.sparse.dense import as_array
from funcgrad.scipy.sparse.entries import Outline, entries_of, structure
from funcgrad.scipy.sparse.storage import DENSIFY, Storage

_UFUNCS = "sin tan arcsin arctan sinh tanh arcsinh arctanh rint sign expm1 log1p deg2rad rad2deg floor ceil trunc sqrt"


def is_scalar(x: Any) -> bool:
    return not issparse(x) and not isinstance(x, list | tuple) and getattr(x, "shape", ()) == ()


def _is_operand(x: Any) -> bool:
    return issparse(x) or isinstance(x, np.ndarray | np.generic | list | tuple | int | float | complex)


def _binary(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """An operator that leaves other kinds of operand, such as a `LinearOperator`, their turn."""
    return lambda self, other: method(self, other) if _is_operand(other) or hasattr(other, "iloc") else NotImplemented


class TracedSparse(Storage):
    # Reductions

    def count_nonzero(self, axis: int | None = None) -> Array:
        return np.ravel(self._mapped(lambda x: (x != 0).astype(np.intp)).sum(axis))[0 if axis is None else ...]

    def diagonal(self, k: int = 0) -> Array:
        return views.as_array(algebra.diagonal(self.entries, structure(k)))

    def trace(self, offset: int = 0) -> Array:
        return np.sum(self.diagonal(offset))

    def sum(self, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        if out is not None:
            dispatch.refuse("a sparse sum with out", "Assign its result instead.")
        total = algebra.total(self.entries, axis)
        return self._dense(total if dtype is None else total.astype(dtype))

    def mean(self, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        total = self.sum(axis, dtype, out)
        return total / (int(np.prod(self.shape)) // total.size)

    def _extreme(
        self, reduce: Callable[..., Array], axis: Any = None, out: Any = None, explicit: bool = False
    ) -> Array:
        if axis is not None or out is not None or explicit:
            dispatch.refuse(f"a sparse {reduce.__name__} with axis, out or explicit", DENSIFY)
        return algebra.extreme(reduce, self.entries)

    max, min = functools.partialmethod(_extreme, np.max), functools.partialmethod(_extreme, np.min)

    # Arithmetic

    def _sum(self, operation: Callable[[Any, Any], Any], other: Any, reflected: bool = False) -> Any:
        if issparse(other):
            return self.of(algebra.on_union(operation, *[self.entries, entries_of(other)][:: -1 if reflected else 1]))
        if is_scalar(other) and (is_traced(other) or other != 0):
            raise NotImplementedError("SciPy adds no scalar but 0 to a sparse matrix. Add to .toarray() or to .data.")
        if is_scalar(other):
            return -self if reflected and operation is operator.sub else self.copy()
        pair = self.toarray(), np.broadcast_to(array(as_array(other)), self.shape)
        return self._dense(operation(*pair[:: -1 if reflected else 1]))

    def _product(self, other: Any, reflected: bool = False) -> Any:
        if is_scalar(other):
            raise ValueError("the operands of @ cannot be scalars. Use *.")
        if issparse(other):
            return self.of(algebra.times_sparse(*[self.entries, entries_of(other)][:: -1 if reflected else 1]))
        x = array(as_array(other))
        out = (
            algebra.times_dense(self.entries.transposed(), x.T).T if reflected else algebra.times_dense(self.entries, x)
        )
        return self._dense(out) if isinstance(other, np.matrix) else out

    def _star(self, other: Any, reflected: bool = False) -> Any:
        if self._base.old_style and not is_scalar(other):
            return self._product(other, reflected)
        return self.multiply(other)

    def _reflected_star(self, other: Any) -> Any:
        """The left one of two sparse operands decides what `*` means."""
        return TracedSparse(entries_of(other))._star(self) if issparse(other) else self._star(other, reflected=True)

    def multiply(self, other: Any) -> Any:
        if is_scalar(other):
            return self._with(self.entries.values * operand(other))
        factor = entries_of(other) if issparse(other) else array(as_array(other))
        return self.of(algebra.multiplied(self.entries, factor))

    def dot(self, other: Any) -> Any:
        return self.multiply(other) if is_scalar(other) else self._product(other)

    def _divide(self, other: Any) -> Any:
        if issparse(other):
            dispatch.refuse("the quotient of two sparse matrices", DENSIFY)
        if is_scalar(other):
            return self._with(self.entries.values.astype(np.promote_types(self.dtype, float)) * (1 / operand(other)))
        return self.multiply(1 / array(as_array(other)))

    def power(self, n: Any, dtype: Any = None) -> Any:
        if not is_scalar(n) or (not is_traced(n) and n == 0):
            raise NotImplementedError(f"the power of a sparse matrix must be a nonzero scalar. {DENSIFY}")
        if is_traced(n) or n < 0:  # a stored 0 might not stay 0
            self._visible()
        return self._mapped(lambda x: (x if dtype is None else x.astype(dtype)) ** n)

    def __pow__(self, n: Any) -> Any:
        return self.of(algebra.matrix_power(self.entries, structure(n))) if self._base.old_style else self.power(n)

    def _bounded(self, choose: Callable[[Array, Array], Array], other: Any) -> Any:
        if issparse(other):
            return self.of(algebra.on_union(choose, self.entries, entries_of(other)))
        if not is_scalar(other):
            return choose(self.todense(), other)
        if is_traced(other) or choose(other, 0) != 0:  # the zeros may change too
            return self.of(self._like(choose(self.toarray(), other)))
        return self._mapped(lambda x: choose(x, other)).asformat("csc" if self.format == "csc" else "csr")

    def conjugate(self, copy: bool = True) -> Any:
        return self._with(np.conjugate(self.entries.values)) if self.dtype.kind == "c" else self.asformat(None, copy)

    def __neg__(self) -> Any:
        return self._with(-self.entries.values)

    def __abs__(self) -> Any:
        return self._mapped(abs)

    def _scale(self, operation: Callable[[Array, Array], Array], other: Any) -> Any:
        if not is_scalar(other):
            return NotImplemented
        self._become(self.entries)
        operation(self.entries.values, other)
        return self

    def _update(self, operation: Callable[[Any, Any], Any], other: Any) -> Any:
        """Of SciPy's formats, only LIL adds in place."""
        if self.format != "lil":
            return NotImplemented
        self._become(self._like(operation(self, other)).astype(self.dtype))
        return self

    def _compare(self, other: Any) -> NoReturn:
        dispatch.refuse("a comparison of a sparse matrix", DENSIFY)

    conj = conjugate
    maximum, minimum = (functools.partialmethod(_bounded, np.maximum), functools.partialmethod(_bounded, np.minimum))
    __add__ = _binary(lambda self, other: self._sum(operator.add, other))
    __sub__ = _binary(lambda self, other: self._sum(operator.sub, other))
    __radd__ = _binary(lambda self, other: self._sum(operator.add, other, reflected=True))
    __rsub__ = _binary(lambda self, other: self._sum(operator.sub, other, reflected=True))
    __rmatmul__ = _binary(lambda self, other: self._product(other, reflected=True))
    __matmul__, __mul__, __rmul__, __truediv__ = map(_binary, (_product, _star, _reflected_star, _divide))
    __imul__, __itruediv__ = (
        functools.partialmethod(_scale, operator.imul),
        functools.partialmethod(_scale, operator.itruediv),
    )
    __iadd__, __isub__ = functools.partialmethod(_update, operator.add), functools.partialmethod(_update, operator.sub)
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _binary(_compare)

    def get_shape(self) -> tuple[int, ...]:
        return self.shape

    def getformat(self) -> str:
        return self.format

    def getH(self) -> Any:
        return self.conjugate().T


for _name in _UFUNCS.split():
    setattr(TracedSparse, _name, functools.partialmethod(TracedSparse._mapped, getattr(np, _name)))


def to_leaves(matrix: TracedSparse) -> tuple[list[Array], Outline]:
    return [matrix.entries.values], Outline(matrix.entries)


def from_leaves(outline: Outline, leaves: Any) -> Any:
    entries = outline.entries.but(values=(values := leaves[0]))
    if isinstance(values, np.ndarray) and values.shape != entries.pattern.data.shape:
        raise ShapeError("a sparse matrix cannot be stacked, as by vmap or scan. Return its .data or its .toarray().")
    return entries.to_scipy() if type(values) is np.ndarray else TracedSparse(entries)


# So that it can be a carry or a result. With plain values it is SciPy's own matrix again.
tree.register(TracedSparse, to_leaves, from_leaves)
