"""How dependence passes through each primitive on arrays. A rule takes the sets, a node and its operands' values."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from funcgrad.core.graph import Node
from funcgrad.core.types import Shape
from funcgrad.ops import indexing, windows
from funcgrad.sparsity import dependence as d
from funcgrad.sparsity.dependence import Value, is_known, layered, layers, moved, one_layer, pooled, reduced
from funcgrad.sparsity.sets import ID, Ids, Sets

Rule: TypeAlias = Callable[[Sets, Node, list[Value]], Value]  # it gives a list, for a primitive with several results


def shapes_of(atoms: Sequence[Any]) -> list[Shape]:
    return [atom.type.shape for atom in atoms]


def _out(node: Node) -> Shape:
    return node.outputs[0].type.shape


def _kept(x: Value, mask: Any, shape: Shape) -> Value:
    """`x` where the known `mask` is true."""
    if np.all(mask):
        return x
    return layered([np.where(mask, layer, 0) for layer in layers(x, shape)], shape)


def pointwise(sets: Sets, node: Node, args: list[Value]) -> Value:
    return pooled(sets, args, _out(node))


def _multiply(sets: Sets, node: Node, args: list[Value]) -> Value:
    x, y = args[::-1] if is_known(args[0]) else args
    return pooled(sets, [_kept(x, y, _out(node))] if is_known(y) else args, _out(node))


def _where(sets: Sets, node: Node, args: list[Value]) -> Value:
    (test, x, y), shape = args, _out(node)
    if not is_known(test):
        return pooled(sets, args, shape)
    if not shape:
        return x if test else y
    return pooled(sets, [_kept(x, test, shape), _kept(y, np.logical_not(test), shape)], shape)


def _first(sets: Sets, node: Node, args: list[Value]) -> Value:
    return args[0]


def _movement(sets: Sets, node: Node, args: list[Value]) -> Value:
    return moved(lambda x: node.primitive.forward(x, **node.params), args[0], node.inputs[0].type.shape, _out(node))


def _split(sets: Sets, node: Node, args: list[Value]) -> Value:
    parts = [node.primitive.forward(x, **node.params) for x in layers(args[0], node.inputs[0].type.shape)]
    return [layered([part[i] for part in parts], shape) for i, shape in enumerate(shapes_of(node.outputs))]


def _concatenate(sets: Sets, node: Node, args: list[Value]) -> Value:
    shapes = shapes_of(node.inputs)
    joined = (
        [np.zeros(shape, ID) if x is None else x for x, shape in zip(parts, shapes, strict=True)]
        for parts in itertools.zip_longest(*map(layers, args, shapes))
    )
    return layered((np.concatenate(parts, node.params["axis"]) for parts in joined), _out(node))


def _reduction(sets: Sets, node: Node, args: list[Value]) -> Value:
    shape, axes = node.inputs[0].type.shape, node.params["axes"]
    parts = reduced(sets, args[0], shape, axes)
    return layered(parts if node.params["keepdims"] else [np.squeeze(x, tuple(axes)) for x in parts], _out(node))


def _running(sets: Sets, node: Node, args: list[Value]) -> Value:
    """Brent and Kung's prefix network, which needs two unions an entry."""
    out = one_layer(sets, args[0], _out(node)).copy()
    line = np.moveaxis(out, node.params.get("axis", -1), 0)[:: -1 if node.params.get("reverse") else 1]
    gaps = [2**k for k in range(len(line).bit_length())]
    for first, gap in [*((2 * gap - 1, gap) for gap in gaps), *((3 * gap - 1, gap) for gap in reversed(gaps))]:
        if len(later := line[first :: 2 * gap]):
            later[...] = d.merged(sets, [later, line[first - gap :: 2 * gap][: len(later)]])
    return layered([out], _out(node))


def _known_indices(arrays: Sequence[Value]) -> tuple[list[int], list[Any]]:
    """The axes whose index is not known, and the indices with 0 in place of those."""
    return [i for i, x in enumerate(arrays) if not is_known(x)], [x if is_known(x) else 0 for x in arrays]


def _getitem(sets: Sets, node: Node, args: list[Value]) -> Value:
    (x, *arrays), shape, out = args, node.inputs[0].type.shape, _out(node)
    if not all(map(is_known, arrays)):  # it may read anywhere along those axes
        axes, arrays = _known_indices(arrays)
        small = tuple(1 if i in axes else size for i, size in enumerate(shape))
        x, shape = layered(reduced(sets, x, shape, axes), small), small
    key = tuple(arrays) or node.params["index"]
    if not out:
        return frozenset([int(layer[key]) for layer in layers(x, shape)]) - {0}
    return moved(lambda layer: layer[key], x, shape, out)


def add_at(sets: Sets, target: Ids, arrays: Sequence[Any], parts: Sequence[Ids]) -> None:
    """Make the rows of `target` that the index arrays name depend on the layers of a part too."""
    row = math.prod(target.shape[len(arrays) :])
    starts = row * np.ravel_multi_index(tuple(arrays), target.shape[: len(arrays)], "wrap")
    for part in parts[:1]:
        places = np.add.outer(starts, np.arange(row).reshape(target.shape[len(arrays) :]))
        touched, groups = np.unique(np.broadcast_to(places, part.shape), return_inverse=True)
        groups = np.concatenate([np.arange(len(touched)), *[groups.ravel()] * len(parts)])
        members = np.concatenate([target.flat[touched], *(x.ravel() for x in parts)])
        target.flat[touched] = sets.grouped(groups, members, len(touched))


def write(sets: Sets, node: Node, args: list[Value]) -> Value:
    """A write into a copy."""
    (x, part, *arrays), (shape, part_shape, *_) = args, shapes_of(node.inputs)
    axes, arrays = _known_indices(arrays)
    key, old, new = tuple(arrays) or node.params["index"], layers(x, shape), layers(part, part_shape)

    def placed(base: Ids | None, layer: Ids | None) -> Ids:
        out = np.zeros(shape, ID) if base is None else base.copy()
        out[key] = 0 if layer is None else layer
        return out

    if node.primitive is indexing.setitem and not axes:
        return layered(itertools.starmap(placed, itertools.zip_longest(old, new)), shape)
    if not arrays:
        return pooled(sets, [x, layered((placed(None, layer) for layer in new), shape)], shape)
    added = np.zeros([1 if i in axes else size for i, size in enumerate(shape)], ID)  # anywhere along those axes
    add_at(sets, added, arrays, new)
    return pooled(sets, [x, layered([added], shape)], shape)


def _extreme_at(sets: Sets, node: Node, args: list[Value]) -> Value:
    return write(sets, node._replace(primitive=indexing.add_at), args)


def _overlap_add(sets: Sets, node: Node, args: list[Value]) -> Value:
    out = np.zeros(math.prod(shape := _out(node)), ID)
    places = windows.windows.forward(np.arange(out.size).reshape(shape), along=node.params["along"])
    add_at(sets, out, [places], layers(args[0], places.shape))
    return layered([out.reshape(shape)], shape)


def _times_known(sets: Sets, matrix: Any, x: Ids, shape: Shape) -> Ids:
    """The sets of `matrix @ x`, from the entries of the matrix that are not 0."""
    *batch, rows, terms = np.nonzero(np.broadcast_to(matrix != 0, (*shape[:-1], matrix.shape[-1])))
    sets.check_room(len(terms) * shape[-1])
    members = np.broadcast_to(x, (*shape[:-2], *x.shape[-2:]))[(*batch, terms)]
    counts = np.bincount(np.ravel_multi_index((*batch, rows), shape[:-1]), minlength=math.prod(shape[:-1]))
    return np.moveaxis(sets.unions(members.T, np.tile(counts, shape[-1])).reshape(shape[-1], *shape[:-1]), 0, -1)


def _matmul(sets: Sets, node: Node, args: list[Value]) -> Value:
    (x, y), (left, right), shape = args, shapes_of(node.inputs), _out(node)
    if is_known(x) and not np.all(x):
        return layered([_times_known(sets, x, one_layer(sets, y, right), shape)], shape)
    if is_known(y) and not np.all(y):
        swapped = (*shape[:-2], shape[-1], shape[-2])
        return layered([_times_known(sets, y.mT, one_layer(sets, x, left).mT, swapped).mT], shape)
    parts = *reduced(sets, x, left, [len(left) - 1]), *reduced(sets, y, right, [len(right) - 2])
    return pooled(sets, [layered(parts, shape)], shape)


def _sliding_dot(sets: Sets, node: Node, args: list[Value]) -> Value:
    (x, y), (signal, kernel), shape = args, shapes_of(node.inputs), _out(node)
    line, taps = one_layer(sets, x, signal), kernel[-1]
    used = np.flatnonzero(np.reshape(y, (-1, taps)).any(0)) if is_known(y) else range(taps)
    shifted = [line[..., tap : tap + shape[-1]] for tap in used] if line.any() else []
    sets.check_room(len(shifted) * math.prod(shape))
    return pooled(sets, [layered([*shifted, *reduced(sets, y, kernel, [len(kernel) - 1])], shape)], shape)


def _fft(sets: Sets, node: Node, args: list[Value]) -> Value:
    shape = node.inputs[0].type.shape
    return layered(reduced(sets, args[0], shape, [node.params["axis"] % len(shape)]), _out(node))


def mixing(rank: float) -> Rule:
    """The rule of an operation that mixes all the entries along its operands' last axes, and loops over the others."""

    def rule(sets: Sets, node: Node, args: list[Value]) -> Value:
        parts, stack = [], 0
        for x, shape in zip(args, shapes_of(node.inputs), strict=True):
            loops = int(max(len(shape) - rank, 0))
            stack = max(stack, loops)
            parts += [part.reshape(part.shape[:loops]) for part in reduced(sets, x, shape, range(loops, len(shape)))]
        results = [
            pooled(sets, [layered([x.reshape(x.shape + (1,) * (len(shape) - stack)) for x in parts], shape)], shape)
            for shape in shapes_of(node.outputs)
        ]
        return results if node.primitive.multiple else results[0]

    return rule


def _solve(sets: Sets, node: Node, args: list[Value]) -> Value:
    """Each column of the solution depends on the matrix, and on its own column of the right-hand side."""
    shape, out = node.inputs[-1].type.shape, _out(node)
    columns = layered(reduced(sets, args[-1], shape, [len(shape) - 2]), out)
    return pooled(sets, [mixing(2)(sets, node, [*args[:-1], d.independent(shape)]), columns], out)


_ON_MATRICES = "inv cholesky cofactor det slogdet eigh eig svd qr pinv expm sqrtm logm solve_sylvester lu_factor"
# By name, since some primitives exist only once SciPy is in use.
RULES: dict[str, Rule] = {
    **dict.fromkeys(["reshape", "transpose", "broadcast", "windows.view"], _movement),
    **dict.fromkeys(["weaken", "attach", "contiguous", "require"], _first),
    **dict.fromkeys(["sum", "max", "min"], _reduction),
    **dict.fromkeys(["cumsum", "cumprod"], _running),
    **dict.fromkeys(["setitem", "add_at"], write),
    **dict.fromkeys(["maximum.at", "minimum.at"], _extreme_at),
    **dict.fromkeys([*_ON_MATRICES.split(), "recomposed"], mixing(2)),
    **dict.fromkeys(["solve", "solve_triangular", "solve_banded", "solve_toeplitz", "linalg.substitute"], _solve),
    **dict.fromkeys(["prod", "recursive_filter"], mixing(1)),
    **{"multiply": _multiply, "where": _where, "split": _split, "concatenate": _concatenate, "getitem": _getitem},
    **{
        "pick": _getitem,
        "windows.add": _overlap_add,
        "matmul": _matmul,
        "sliding_dot": _sliding_dot,
        "fft": _fft,
    },
}
