"""`eval_shape`: the shapes and dtypes of a function's results, without computing them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.core import tree
from funcgrad.core.types import Array, ArrayType, Shape, Tree
from funcgrad.ops import masks
from funcgrad.ops.families import types_of
from funcgrad.transforms import boundary
from funcgrad.transforms.public import public
from funcgrad.transforms.staging import stage
from funcgrad.transforms.wrappers import require_function


class ShapeDtype:
    """An array's `shape`, `dtype`, `ndim` and `size`. It is a leaf of a tree, which a tuple or a record is not."""

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        self.shape, self.dtype, self.ndim, self.size = shape, dtype, len(shape), math.prod(shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShapeDtype) and (self.shape, self.dtype) == (other.shape, other.dtype)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return str(ArrayType(self.shape, self.dtype))


def with_zeros(value: Tree) -> Tree:
    """A tree with zeros, which take no memory, for each leaf that has a shape and a dtype."""

    def stand_in(x: Any) -> Any:
        described = hasattr(x, "shape") and hasattr(x, "dtype") and not hasattr(x, "index")  # a Series has labels too
        return masks.zeros(x)[()] if described and not getattr(x, "weak", False) else x

    return tree.map(stand_in, value)


@public
def eval_shape(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tree:
    """The tree that `f(*args, **kwargs)` returns, with only a `shape` and a `dtype` at each leaf. Nothing is computed.

    In place of an array, an argument may hold any object with those two attributes, such as an earlier result.
    """
    require_function(f, "eval_shape")
    leaves, in_def = boundary.flatten_arrays(with_zeros((args, kwargs)), "eval_shape: the arguments")
    found = []

    def flat(*tracers: Array) -> list[Array]:
        inner, named = tree.unflatten(in_def, tracers)
        outs, treedef = boundary.flatten_arrays(f(*inner, **named), "eval_shape: the result")
        found.append(treedef._replace(labels=()))
        return outs

    graph, _ = stage(flat, types_of(leaves), "eval_shape", f, capture=True, users=True)
    return tree.unflatten(found[0], [ShapeDtype(of.shape, of.dtype) for of in graph.out_types])
