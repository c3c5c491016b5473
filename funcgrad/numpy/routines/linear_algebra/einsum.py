"""`np.einsum`, as diagonals, sums and matrix products taken a pair of operands at a time."""

import itertools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from funcgrad.core.errors import ShapeError
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.indexing import transposed
from funcgrad.numpy.arrays.operands import array, promoted, reshaped
from funcgrad.numpy.routines.creation.building_matrices import diagonal_view
from funcgrad.ops import shapes
from funcgrad.ops.matmul import matmul

# A label is a letter's code or the user's integer. The axes under an ellipsis count back from -1.
Labels = list[int]


class _Term(NamedTuple):
    value: Array
    labels: Labels

    def ordered(self, labels: Labels) -> Array:
        return transposed(self.value, tuple(map(self.labels.index, labels)))

    def summed(self, needed: Collection[int]) -> "_Term":
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        value = shapes.total(self.value, axes=axes, keepdims=False) if axes else self.value
        return _Term(value, [label for label in self.labels if label in needed])


def _sublists(args: Sequence[Any]) -> tuple[list[Array], list[Any], Any]:
    """The operands, their subscripts and the result's, from either way of calling. NumPy checks them."""
    if not isinstance(args[0], str):
        operands, subscripts = [*map(array, args[:-1:2])], list(args[1::2])
        output = args[-1:] if len(args) % 2 else ()
        np.einsum(*itertools.chain(*zip(map(_miniature, operands), subscripts, strict=True)), *output)
        return operands, subscripts, output[0] if output else None
    operands = [*map(array, args[1:])]
    np.einsum(args[0], *map(_miniature, operands))
    inputs, arrow, output = args[0].replace(" ", "").replace("...", ".").partition("->")
    *subscripts, last = ([... if c == "." else ord(c) for c in part] for part in (*inputs.split(","), output))
    return operands, subscripts, last if arrow else None


def _miniature(x: Array) -> np.ndarray:
    return np.zeros((1,) * x.ndim)


def _labels(subscripts: Sequence[Any], spare: int) -> Labels:
    return [label for s in subscripts for label in (range(-spare, 0) if s is ... else [operator.index(s)])]


def _without_repeats(x: Array, labels: Labels) -> _Term:
    for i, j in itertools.combinations(range(len(labels)), 2):
        if labels[i] == labels[j]:
            if x.shape[i] != x.shape[j]:
                raise ShapeError(f"einsum: axes {i} and {j} of shape {x.shape} share a subscript, but not a length.")
            rest = [label for axis, label in enumerate(labels) if axis not in (i, j)]
            return _without_repeats(diagonal_view(x, 0, i, j), [*rest, labels[i]])
    return _Term(x, labels)


def _sizes(terms: Sequence[_Term]) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for value, labels in terms:
        for label, size in zip(labels, value.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                raise ShapeError(
                    f"einsum: one subscript stands for axes of lengths {sizes[label]} and {size}, in shapes "
                    f"{[term.value.shape for term in terms]}. They must be equal, or 1."
                )
    return sizes


def _without_broadcast_axes(term: _Term, sizes: dict[int, int]) -> _Term:
    labels = [label for label, size in zip(term.labels, term.value.shape, strict=True) if size == sizes[label]]
    return _Term(reshaped(term.value, tuple(sizes[label] for label in labels)), labels)


def _contract(a: _Term, b: _Term, needed: set[int], sizes: dict[int, int]) -> _Term:
    a, b = a.summed(needed.union(b.labels)), b.summed(needed.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def matrices(term: _Term, first: Labels, second: Labels) -> Array:
        lengths = (math.prod(sizes[label] for label in group) for group in (first, second))
        return reshaped(term.ordered(batch + first + second), (*(sizes[label] for label in batch), *lengths))

    left, right, labels = matrices(a, rows, inner), matrices(b, inner, columns), batch + rows + columns
    product = matmul(left, right) if inner else left * right
    return _Term(reshaped(product, tuple(sizes[label] for label in labels)), labels)


def _contract_smallest(terms: list[_Term], output: Labels, sizes: dict[int, int]) -> list[_Term]:
    """Replace the pair whose product is the smallest by that product."""
    choices = []
    for i, j in itertools.combinations(range(len(terms)), 2):
        rest = [term for k, term in enumerate(terms) if k not in (i, j)]
        needed = set(output).union(*(term.labels for term in rest))
        size = math.prod(sizes[label] for label in needed.intersection(terms[i].labels + terms[j].labels))
        choices.append((size, i, j, rest, needed))
    _, i, j, rest, needed = min(choices)
    return [_contract(terms[i], terms[j], needed, sizes), *rest]


@implements(np.einsum)
def einsum(*args: Any, optimize: Any = False, dtype: Any = None) -> Array:
    """`optimize` only chooses an order of summation, and that is always chosen greedily here."""
    operands, subscripts, result = _sublists(args)
    if dtype is not None:
        operands = [x.astype(dtype, casting="safe") for x in operands]
    inputs = [_labels(s, x.ndim + 1 - len(s)) for x, s in zip(operands, subscripts, strict=True)]
    every = [label for labels in inputs for label in labels]
    if result is None:
        result = [..., *sorted(label for label in every if label >= 0 and every.count(label) == 1)]
    output = _labels(result, -min([0, *every]))
    terms = [*map(_without_repeats, promoted(operands), inputs)]
    sizes = _sizes(terms)
    terms = [_without_broadcast_axes(term, sizes) for term in terms]
    while len(terms) > 1:
        terms = _contract_smallest(terms, output, sizes)
    term = terms[0].summed(output)
    return np.transpose(term.value, [*map(term.labels.index, output)]) if output else term.value[()]
