"""A function of trees as a function of named arrays, and those arrays as one real vector."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from funcgrad.core import tree
from funcgrad.core.types import Array, Tree, type_of
from funcgrad.transforms.boundary import flatten_arrays, own_copy


class Flat(NamedTuple):
    """A function from arrays to a list of arrays, the point to check it at, and its value there."""

    function: Callable[..., list[Array]]
    inputs: list[Array]
    input_names: list[str]
    outputs: list[Array]
    output_names: list[str]


def _argument_name(position: int, *path: object) -> str:
    return f"argument {position} at {'.'.join(map(str, path))}" if path else f"argument {position}"


def flattened(f: Callable[..., Tree], args: Sequence[Tree], only_floats: bool) -> Flat:
    """With `only_floats`, other inputs are held fixed and other outputs are left out."""
    leaves, treedef = flatten_arrays(tuple(args), "the arguments")

    def chosen(values: Sequence[Array]) -> list[int]:
        return [i for i, x in enumerate(values) if not only_floats or type_of(x).inexact]

    free = chosen(leaves)

    def call(*inputs: Array) -> tuple[list[Array], tree.TreeDef]:
        given = dict(zip(free, inputs, strict=True))
        copies = [own_copy(given.get(i, x)) for i, x in enumerate(leaves)]  # `f` may write into them
        return flatten_arrays(f(*tree.unflatten(treedef, copies)), "the result")

    def function(*inputs: Array) -> list[Array]:
        results = call(*inputs)[0]
        return [results[i] for i in chosen(results)]

    inputs, paths = [leaves[i] for i in free], treedef.paths()
    results, result_def = call(*inputs)
    return Flat(
        function,
        inputs,
        [_argument_name(*paths[i]) for i in free],
        [own_copy(results[i]) for i in chosen(results)],
        [result_def.name(i, "the result") for i in chosen(results)],
    )


def coarsest(leaves: Sequence[Array]) -> np.finfo:
    """The limits of the least precise float among these, or else of float64."""
    dtypes = [np.dtype(float), *(of.dtype for of in map(type_of, leaves) if of.inexact)]
    return max(map(np.finfo, dtypes), key=lambda info: float(info.eps))


class Layout:
    """The place of each array in a float64 vector. A complex entry takes two places."""

    def __init__(self, leaves: Sequence[Array], names: Sequence[str]) -> None:
        self.names = names
        self.types = [type_of(x) for x in leaves]
        self.scalar_types = [None if isinstance(x, np.ndarray) else type(x) for x in leaves]
        self.wide = [complex if of.dtype.kind == "c" else float for of in self.types]
        sizes = [math.prod(of.shape) * (2 if of.dtype.kind == "c" else 1) for of in self.types]
        self.spans = [range(*bounds) for bounds in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
        self.size = sum(sizes)

    def vector(self, leaves: Sequence[Array]) -> np.ndarray:
        parts = [
            np.asarray(x).astype(wide, casting="same_kind").ravel().view(float)
            for x, wide in zip(leaves, self.wide, strict=True)
        ]
        return np.concatenate(parts).reshape(self.size)  # raises if a size has changed

    def leaves(self, vector: np.ndarray) -> list[Array]:
        leaves = []
        for of, scalar_type, wide, span in zip(self.types, self.scalar_types, self.wide, self.spans, strict=True):
            x = vector[span.start : span.stop].view(wide).astype(of.dtype).reshape(of.shape)
            leaves.append(scalar_type(x) if scalar_type else x)
        return leaves

    def magnitudes(self, vector: np.ndarray) -> np.ndarray:
        """The size that each place is rounded relative to. The parts of a complex entry share theirs."""
        sizes = abs(vector)
        for wide, span in zip(self.wide, self.spans, strict=True):
            if wide is complex:
                pairs = sizes[span.start : span.stop].reshape(-1, 2)
                pairs[:] = pairs.max(axis=1, keepdims=True)
        return sizes

    def leaf_at(self, place: int) -> int:
        return next(i for i, span in enumerate(self.spans) if place in span)

    def name(self, place: int) -> str:
        """An entry as messages call it, such as `argument 0, index (1, 2)`."""
        leaf = self.leaf_at(place)
        name, shape, offset = self.names[leaf], self.types[leaf].shape, place - self.spans[leaf].start
        if self.wide[leaf] is complex:
            offset, part = divmod(offset, 2)
            name = f"the {('real', 'imaginary')[part]} part of {name}"
        return f"{name}, index {tuple(map(int, np.unravel_index(offset, shape)))}" if shape else name
