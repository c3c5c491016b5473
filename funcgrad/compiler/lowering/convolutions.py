"""Finding the convolutions in a graph, however they were spelled.

`einsum`, `tensordot` and `@` all come down to windows that are transposed and reshaped into a matrix, which would copy
each entry once for every tap. So would the pullback, which adds such a matrix back into place. Both become products
that read windows where they lie.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from funcgrad.compiler.ir.arrays import Lazy, size_of
from funcgrad.compiler.lowering.windows import contract
from funcgrad.core.graph import Atom, Graph, Node
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array, ArrayType, Shape
from funcgrad.ops import indexing, shapes
from funcgrad.ops.matmul import matmul
from funcgrad.ops.windows import Windows, overlap_add, windows

# For each axis of a stack of matrices, the axes of the windows that were merged into it. Those of length 1 are in none.
Groups: TypeAlias = tuple[tuple[int, ...], ...]

_REARRANGING = shapes.transpose, shapes.reshape, shapes.broadcast, shapes.contiguous, shapes.total


def _rearrangements(x: Atom, makers: dict[Atom, Node]) -> tuple[list[Node], Atom]:
    """The nodes that only rearranged entries to make `x`, last first, and what they started from."""
    chain = []
    while (node := makers.get(x)) and node.primitive in _REARRANGING:
        if size_of(node.inputs[0].type) != size_of(x.type):
            break
        chain.append(node)
        x = node.inputs[0]
    return chain, x


def _groups(start: Shape, steps: Iterable[tuple[Sequence[int] | None, Shape]]) -> Groups | None:
    """Follow the axes of `start` through transposes, and reshapes where the axes are None. None if one is cut up."""
    groups: list[tuple[int, ...]] = [(axis,) * (size > 1) for axis, size in enumerate(start)]
    for axes, shape in steps:
        if axes is not None:
            groups = [groups[axis] for axis in axes]
            continue
        pending, groups = [axis for group in groups for axis in group], []
        for size in shape:
            groups.append(())
            while (found := math.prod(start[axis] for axis in groups[-1])) < size:
                groups[-1] += (pending.pop(0),)
            if found != size:
                return None
    return tuple(groups)


def _permutation(node: Node) -> Sequence[int] | None:
    return node.params["axes"] if node.primitive is shapes.transpose else None


def _swapped(items: Sequence[Any]) -> tuple[Any, ...]:
    return (*items[:-2], items[-1], items[-2])


def _lower_product(e: Any, x: Lazy, y: Lazy, *, of: ArrayType, groups: Groups, right: bool) -> Lazy:
    """The windows `x`, merged into matrices, times `y`. With `right` they are the right factor."""
    if right:
        y, of = e.transpose(y, _swapped(range(len(y.shape)))), of._replace(shape=_swapped(of.shape))
        out = _lower_product(e, x, y, of=of, groups=_swapped(groups), right=False)
        return e.transpose(out, _swapped(range(len(of.shape))))
    groups = ((),) * (len(of.shape) - len(groups)) + groups
    sizes = [[x.shape[axis] for axis in group] for group in groups]
    # Along the batch, an axis that only `y` has repeats `x`.
    sources = [axis for group, size in zip(groups[:-2], of.shape, strict=False) for axis in group or [None]]
    batch = [n for merged, size in zip(sizes[:-2], of.shape, strict=False) for n in merged or [size]]
    x = e.rearrange(x, [*sources, *groups[-2], *groups[-1]], (*batch, *sizes[-2], *sizes[-1]))
    if size_of(y) == math.prod(y.shape[-2:]):
        batch = []
    else:
        y = e.broadcast(y, (*of.shape[:-2], *y.shape[-2:]))
    y = e.reshape(y, (*batch, *sizes[-1], y.shape[-1]))
    return e.reshape(contract(e, x, y, len(batch), len(sizes[-1])), of.shape)


def _lower_pullback(e: Any, g: Lazy, w: Lazy, *, of: ArrayType, groups: Groups, along: Windows, shape: Shape) -> Lazy:
    """The overlapped sum of `g @ w`, as the windows of a padded `g` times a flipped `w`. `shape` is the windows'."""
    rank, names = len(of.shape), list(range(len(shape)))
    inner = len(shape)

    def unmerged(x: Array, own: Sequence[int], first: bool) -> tuple[Array, list[int]]:
        """A factor as `[*own, inner]` after the batch axes that it has, and its subscripts."""
        x = x if first else np.swapaxes(x, -1, -2)
        had = zip(x.shape[-3::-1], groups[-3::-1], strict=False)
        axes = [*(axis for size, group in [*had][::-1] if size > 1 for axis in group), *own]
        return x.reshape(*(shape[axis] for axis in axes), x.shape[-1]), [*axes, inner]

    def convolve(a: Array, b: Array) -> Array:
        factors = unmerged(a, groups[-2], True), unmerged(b, groups[-1], False)
        (g, g_axes), (w, w_axes) = factors if rank in groups[-1] else factors[::-1]
        margins = {window.axis: window.extent - 1 for window in along}
        g = np.pad(g, [(margins.get(axis, 0),) * 2 for axis in g_axes])
        g = windows(g, along=tuple(window._replace(axis=g_axes.index(window.axis)) for window in along))
        w = np.flip(w, tuple(w_axes.index(tap) for tap in names[rank:]))
        long = [axis for axis in range(rank) if of.shape[axis] > 1]
        return np.einsum(g, [*g_axes, *names[rank:]], w, w_axes, long).reshape(of.shape)

    return e.expand(convolve, g, w)


def _primitive(name: str, lower: Callable[..., Lazy]) -> Primitive:
    def unused(*_: Any, **__: Any) -> None:
        raise AssertionError(f"{name} is only ever lowered")

    return Primitive(name, unused, shape=lambda *_, of, **__: of, batch=unused, vjps=(), lower=lower, registered=False)


_product, _pullback = _primitive("windows.product", _lower_product), _primitive("windows.pullback", _lower_pullback)


def _as_product(node: Node, makers: dict[Atom, Node]) -> Node:
    for side in (0, 1) if all(size_of(x.type) for x in node.inputs) else ():
        chain, start = _rearrangements(node.inputs[side], makers)
        maker = makers.get(start)
        while maker and maker.primitive is indexing.getitem and len(maker.inputs) == 1:  # as for a stride
            maker = makers.get(_rearrangements(maker.inputs[0], makers)[1])
        steps = ((_permutation(step), step.outputs[0].type.shape) for step in reversed(chain))
        if maker and maker.primitive is windows and (groups := _groups(start.type.shape, steps)):
            params = {"of": node.outputs[0].type, "groups": groups, "right": bool(side)}
            return node._replace(primitive=_product, inputs=(start, node.inputs[1 - side]), params=params)
    return node


def _as_pullback(node: Node, makers: dict[Atom, Node]) -> Node:
    chain, start = _rearrangements(node.inputs[0], makers)
    product, shape, along = makers.get(start), node.inputs[0].type.shape, node.params["along"]
    # With a stride, most of the padded cotangent would be zeros.
    if not (product and product.primitive is matmul and size_of(start.type)) or any(w.stride > 1 for w in along):
        return node
    steps = (((axes := _permutation(s)) and shapes.inverse_permutation(axes), s.inputs[0].type.shape) for s in chain)
    positions, taps = {w.axis for w in along}, set(range(len(shape) - len(along), len(shape)))
    groups = _groups(shape, steps)
    if not groups:
        return node
    # The batch may hold positions too, if the same weights serve all of it.
    rows = {axis for group in groups[:-1] for axis in group} if len(product.inputs[1].type.shape) == 2 else groups[-2]
    if not any(positions <= {*a} and taps <= {*b} for a, b in ((rows, groups[-1]), groups[:-3:-1])):
        return node
    if math.prod(node.params["shape"]) > 4 * size_of(start.type) // math.prod(w.size for w in along):
        return node  # a window that nearly covers its axis would mostly meet the padding
    params = {"of": node.outputs[0].type, "groups": groups, "along": along, "shape": shape}
    return node._replace(primitive=_pullback, inputs=product.inputs, params=params)


def with_convolutions(graph: Graph) -> Graph:
    """`graph`, with each product of windows and each overlapped sum of a product as one node."""
    if not any(node.primitive is windows or node.primitive is overlap_add for node in graph.nodes):
        return graph
    makers: dict[Atom, Node] = {var: node for node in graph.nodes for var in node.outputs}
    rules = {matmul: _as_product, overlap_add: _as_pullback}
    nodes = [rules[node.primitive](node, makers) if node.primitive in rules else node for node in graph.nodes]
    return Graph(graph.inputs, nodes, graph.outputs)
