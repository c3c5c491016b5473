"""Freezing. Each array is wrapped where it stands, so the layers and containers around it work as before."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, Tree, type_of
from funcgrad.numpy.arrays.indexing import getitem
from funcgrad.numpy.arrays.operands import operand
from funcgrad.transforms.public import public
from funcgrad.transforms.reverse import stop_gradient


def _refuse_write(*_: Any) -> NoReturn:
    raise ArgumentError("a frozen array cannot be changed in place. Call nn.unfreeze on it first.")


class Frozen(NDArrayOperatorsMixin):
    """An array that has no derivative and that optimisers leave alone. It reads as its `value` does."""

    __slots__ = ("value",)

    def __init__(self, value: Array) -> None:
        # A transform rebuilds its argument through here, so even `tree.leaves` finds no derivative.
        self.value = stop_gradient(value) if is_traced(value) else value

    def __funcgrad_array__(self) -> Array:
        return self.value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.value, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(map(is_frozen, inputs[:1] if method == "at" else kwargs.get("out", ()))):
            _refuse_write()
        return getattr(ufunc, method)(*unfreeze(inputs), **kwargs)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        return function(*unfreeze(args), **unfreeze(kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # a protocol that is being probed, perhaps before `value` is set
            raise AttributeError(name)
        return getattr(self.value, name)

    # A plain array refuses a traced index or factor, which this one accepted before it was frozen.
    def __getitem__(self, key: Any) -> Array:
        return getitem(self.value, key) if any(map(is_traced, tree.leaves(key))) else self.value[key]

    def dot(self, other: Array) -> Array:
        """`np.dot(value, other)`, where `other` may be traced."""
        return np.dot(self.value, other)

    __setitem__ = _refuse_write

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Array]:
        return iter(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __repr__(self) -> str:
        return f"Frozen({self.value!r})"


tree.register(Frozen, lambda frozen: ((frozen.value,), None), lambda _, children: Frozen(*children))


def is_frozen(x: Any) -> bool:
    return type(x) is Frozen


@public
def freeze(params: Tree) -> Tree:
    """The same layer, array or tree of them, with zero gradients of its own and safe from optimisers.

    It is used as before, and passes gradients on to its inputs.
    """

    def wrap(x: Any) -> Any:
        return Frozen(x) if not is_frozen(x) and type_of(operand(x, "freeze: a leaf")).inexact else x

    return tree.map(wrap, params, is_leaf=is_frozen)


def unfreeze(params: Tree) -> Tree:
    """The same tree, with every frozen array trainable again."""
    return tree.map(lambda x: x.value if is_frozen(x) else x, params, is_leaf=is_frozen)
