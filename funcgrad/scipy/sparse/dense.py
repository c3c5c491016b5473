"""A traced `np.matrix`, which SciPy's sparse matrices return where its sparse arrays return an ndarray."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.core import tree
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch

_REPAIR = "Take its array with .A, or call .toarray() in place of .todense()."
_METHODS = "astype conj copy dot flatten max mean min prod ravel reshape squeeze std sum trace transpose var"


def as_matrix(x: Array) -> Any:
    x = x if x.ndim == 2 else x.reshape(1, -1)
    return Matrix(x) if is_traced(x) else x.view(np.matrix)


def as_array(x: Any) -> Any:
    return x.A if isinstance(x, np.matrix) else x


def _example(x: Any) -> Any:
    """A plain operand like `x`. It has an inverse if it is square."""
    if type(x) is Matrix:
        return (np.eye(*x.shape, dtype=x.dtype) + 1).view(np.matrix)
    return np.ones(x.shape, x.dtype)[()] if is_traced(x) else x


def _apply(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function on the arrays. NumPy shows on an example what shape and class the result has for matrices."""

    def call(convert: Callable[[Any], Any]) -> Any:
        given = tree.map(convert, (args, kwargs))
        return function(*given[0], **given[1])

    def fitted(example: Any, out: Any) -> Any:
        return as_matrix(out.reshape(example.shape)) if isinstance(example, np.matrix) else out

    with np.errstate(all="ignore"):
        example = call(_example)
    return tree.map(fitted, example, call(as_array))


class Matrix:
    """It always has two axes, and its `*` is the matrix product."""

    __class__ = property(lambda self: np.matrix)
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, x: Array) -> None:
        self.A = x

    def __funcgrad_anchor__(self) -> Array:
        return self.A

    def __funcgrad_carried__(self) -> "Matrix":
        return self

    def __funcgrad_reaches__(self) -> tuple[Array]:
        return (self.A,)

    A1 = property(lambda self: self.A.ravel())
    T = property(lambda self: Matrix(self.A.T))
    H = property(lambda self: Matrix(self.A.T.conj()))
    I = property(lambda self: _apply(np.linalg.inv if self.shape[0] == self.shape[1] else np.linalg.pinv, self))  # noqa: E741

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "ndim", "size", "item"):
            return getattr(self.A, name)
        if name in _METHODS.split():
            return lambda *args, **kwargs: _apply(lambda x, *a, **k: getattr(x, name)(*a, **k), self, *args, **kwargs)
        if name.startswith("_") or not hasattr(np.matrix, name):
            raise AttributeError(f"'matrix' object has no attribute '{name}'")
        dispatch.refuse(f"np.matrix.{name}", _REPAIR)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.A, dtype, copy=copy)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _apply(function, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        # `ndarray * matrix` is a matrix product, but it arrives here just as `np.multiply` does.
        if ufunc is np.multiply and type(inputs[0]) is np.ndarray and inputs[0].shape[-1:] == self.shape[:1]:
            dispatch.refuse("a plain array times an np.matrix", _REPAIR)
        if "out" in kwargs:
            dispatch.refuse("an operation in place with an np.matrix", _REPAIR)
        return _apply(getattr(ufunc, method), *inputs, **kwargs)

    def __len__(self) -> int:
        return len(self.A)

    def __bool__(self) -> bool:
        return bool(self.A)

    def __setitem__(self, key: Any, value: Any) -> None:
        part, value = self.A[key], as_array(value)
        self.A[key] = value.reshape(part.shape) if getattr(value, "size", None) == part.size else value

    def __mul__(self, other: Any) -> Any:
        if hasattr(other, "tocsr"):
            return NotImplemented
        return _apply(np.matmul, self, np.atleast_2d(other)) if np.ndim(other) else _apply(np.multiply, self, other)

    def __rmul__(self, other: Any) -> Any:
        return _apply(np.dot, other, self)

    def __pow__(self, power: int) -> Any:
        return _apply(np.linalg.matrix_power, self, power)

    def __imul__(self, other: Any) -> "Matrix":
        self.A[...] = (self * other).A
        return self


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def operate(*args: Any) -> Any:
        return NotImplemented if hasattr(args[-1], "tocsr") else _apply(function, *args[:: -1 if reflected else 1])

    return operate


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    def update(self: Matrix, other: Any) -> Matrix:
        self.A[...] = function(self, other).A
        return self

    return update


for _name in ("add", "sub", "truediv", "matmul"):
    setattr(Matrix, f"__r{_name}__", _operator(getattr(operator, _name), reflected=True))
    setattr(Matrix, f"__i{_name}__", _in_place(getattr(operator, _name)))
for _name in ("add", "sub", "truediv", "matmul", "neg", "abs", "getitem", "lt", "le", "eq", "ne", "gt", "ge"):
    setattr(Matrix, f"__{_name}__", _operator(getattr(operator, _name)))
