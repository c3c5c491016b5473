"""What the analysis knows of a value: the value itself, or the columns on which each of its entries depends.

A scalar that is not known is a `frozenset` of the numbers of `Sets`. An array is a `dict` of layers, which are arrays
of such numbers that broadcast to its shape. An entry depends on the sets that it has in all the layers. So moving
entries is the same operation on each layer, and an elementwise operation only pools its operands' layers.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy.sparse import csr_array
from xxhash import xxh3_128_intdigest

from funcgrad.core.constants import compact
from funcgrad.core.types import Shape
from funcgrad.sparsity.sets import ID, Ids, Sets

Value: TypeAlias = Any  # a known array or number, or a `Dependence`
Dependence: TypeAlias = frozenset[int] | dict[Hashable, Ids]

UNKNOWN = {frozenset, dict}  # the types of a `Dependence`
NOTHING: frozenset[int] = frozenset()
MAX_LAYERS = 48  # more are merged into one, of new sets


def is_known(x: Value) -> bool:
    return type(x) not in UNKNOWN


def varies(x: Value) -> bool:
    """Whether some entry may depend on some column."""
    return type(x) in UNKNOWN and bool(x)


def independent(shape: Shape) -> Dependence:
    """A value that is not known, and has no derivative."""
    return {} if shape else NOTHING


def _own_layers(x: Value) -> Iterable[Ids]:
    return x.values() if type(x) is dict else [np.array(i, ID) for i in x] if type(x) is frozenset else ()


def layers(x: Value, shape: Shape) -> list[Ids]:
    return [layer if layer.shape == shape else np.broadcast_to(layer, shape) for layer in _own_layers(x)]


def layered(arrays: Iterable[Ids], shape: Shape) -> Dependence:
    if not shape:
        return frozenset(map(int, arrays)) - {0}
    copies = (np.array(compact(np.asarray(x)), ID, order="C") for x in arrays)
    return {(x.shape, xxh3_128_intdigest(x.data)): x for x in copies if x.any()}


def moved(move: Callable[[Ids], Ids], x: Value, shape: Shape, new_shape: Shape) -> Dependence:
    return layered(map(move, layers(x, shape)), new_shape)


def merged(sets: Sets, arrays: Sequence[Ids]) -> Ids:
    """One layer in place of several."""
    if len(arrays) <= 1:
        return arrays[0] if arrays else np.zeros((), ID)
    members = np.stack(np.broadcast_arrays(*arrays), -1)
    return sets.unions(members, np.full(members.size // len(arrays), len(arrays))).reshape(members.shape[:-1])


def one_layer(sets: Sets, x: Value, shape: Shape) -> Ids:
    layer = np.array(sets.union(x), ID) if type(x) is frozenset else merged(sets, [*_own_layers(x)])
    return layer if layer.shape == shape else np.broadcast_to(layer, shape)


def pooled(sets: Sets, values: Iterable[Value], shape: Shape) -> Dependence:
    """What depends on all of these values, entry by entry."""
    if not shape:
        ids = NOTHING.union(*(x for x in values if type(x) is frozenset))
        return ids if len(ids) <= MAX_LAYERS else frozenset([sets.union(ids)])
    parts = [x if type(x) is dict else layered(_own_layers(x), shape) for x in values if type(x) in UNKNOWN]
    both: Any = functools.reduce(dict.__or__, parts, {})  # type: ignore[arg-type]
    return both if len(both) <= MAX_LAYERS else layered([merged(sets, [*both.values()])], shape)


def reduced(sets: Sets, x: Value, shape: Shape, axes: Sequence[int]) -> list[Ids]:
    """The layers of what depends on all the entries along these axes, which get length 1."""
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    rows = []
    for layer in map(compact, layers(x, shape)):
        small = [1 if axis in axes else size for axis, size in enumerate(layer.shape)]
        rows.append(layer.transpose(*axes, *kept).reshape(math.prod(layer.shape[axis] for axis in axes), *small))
    if sum(map(len, rows)) <= MAX_LAYERS:
        return [part for row in rows for part in row]
    unions = (sets.unions(np.moveaxis(row, 0, -1), np.full(math.prod(row.shape[1:]), len(row))) for row in rows)
    return [ids.reshape(row.shape[1:]) for ids, row in zip(unions, rows, strict=True)]


def listed(sets: Sets, values: Sequence[Value], shapes: Sequence[Shape]) -> csr_array:
    """The pattern with a row for each entry of these values."""
    rows, ids, count = [np.zeros(0, ID)], [np.zeros(0, ID)], 0
    for x, shape in zip(values, shapes, strict=True):
        if own := layers(x, shape):
            rows.append(np.repeat(np.arange(count, count + math.prod(shape), dtype=ID), len(own)))
            ids.append(np.stack(own, -1).ravel())
        count += math.prod(shape)
    return sets.listed(np.concatenate(rows), np.concatenate(ids), count)


def pieces(ids: Ids, shapes: Sequence[Shape]) -> list[Dependence]:
    """Values of these shapes, whose entries in order have these sets."""
    parts = np.split(ids, np.cumsum([math.prod(shape) for shape in shapes], dtype=int))
    return [layered([part.reshape(shape)], shape) for part, shape in zip(parts, shapes, strict=False)]
