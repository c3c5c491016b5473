"""Finding an axis along which a scan's entries never meet, such as a batch's, so that each strip can run alone."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from funcgrad.core.graph import Atom, Graph, Literal, Node, Var
from funcgrad.core.primitive import Subscripts
from funcgrad.ops import shapes

Axis: TypeAlias = tuple[Atom, int]

_MAX_TRIES = 4  # axes, since each takes a walk of the whole body


def _subscripts(node: Node) -> Subscripts:
    """Each input's and then each output's, as for `einsum`. An axis that the node needs whole has None."""
    all_shapes = [atom.type.shape for atom in (*node.inputs, *node.outputs)]
    rule = node.primitive.subscripts
    return rule(*all_shapes, **node.params) if rule else [[None] * len(shape) for shape in all_shapes]


def _ties(node: Node) -> dict[Hashable, list[Axis]]:
    """The node's axes that go in step, by subscript. One of length 1 is broadcast, and goes with none."""
    ties = defaultdict(list)
    for atom, subscripts in zip((*node.inputs, *node.outputs), _subscripts(node), strict=True):
        for i, subscript in enumerate(subscripts):
            if atom.type.shape[i] != 1:
                ties[subscript].append((atom, i))
    return ties


class Independence(NamedTuple):
    """A value that is in neither of these is the same in every strip."""

    axes: dict[Atom, int]  # of the values that each strip has a slice of
    partial: set[Atom]  # sums along the axis, of which each strip has a term

    def narrowed(self, body: Graph, width: int) -> Graph:
        """The body of one strip."""

        def narrow(atom: Atom, axis: int) -> Atom:
            if isinstance(atom, Literal):
                return Literal(atom.value.take(range(width), axis))
            shape = atom.type.shape
            return Var(atom.type._replace(shape=(*shape[:axis], width, *shape[axis + 1 :])))

        new = {atom: narrow(atom, axis) for atom, axis in self.axes.items()}

        def renamed(atoms: Sequence) -> tuple:
            return tuple(new.get(atom, atom) for atom in atoms)

        nodes = []
        for node in body.nodes:
            outputs = renamed(node.outputs)
            resized = node.primitive.resized
            params = resized(outputs[0].type.shape, **node.params) if resized else node.params
            nodes.append(node._replace(inputs=renamed(node.inputs), params=params, outputs=outputs))
        return Graph(renamed(body.inputs), nodes, renamed(body.outputs))


def _partial_sums(body: Graph, summed: set[Atom]) -> set[Atom] | None:
    """`summed` and what follows from it, unless a step needs one of those sums finished."""
    partial, zeros = set[Atom](), set[Atom]()
    for node in body.nodes:
        if node.primitive is shapes.broadcast and isinstance(x := node.inputs[0], Literal) and not x.type.shape:
            zeros.update(node.outputs if x.value == 0 else ())
        if not partial.isdisjoint(node.inputs):
            dtypes = {x.type.dtype for x in (*node.inputs, *node.outputs)}  # booleans and small integers add otherwise
            if not node.primitive.additive or len(dtypes) > 1 or not {*node.inputs} - zeros <= partial:
                return None
            partial.update(node.outputs)
        partial.update(summed.intersection(node.outputs))
    return partial


def _connected(groups: Sequence[Sequence[Axis]], starts: Sequence[Axis]) -> Iterator[list[Axis]]:
    """The sets of axes that the groups join, if they hold one of `starts`."""
    joined, seen = defaultdict(list), set[Axis]()
    for group in groups:
        for axis in group:
            joined[axis].append(group)
    for start in starts:
        members, pending = [], [start]
        for axis in pending:
            if axis not in seen:
                seen.add(axis)
                members.append(axis)
                pending += [other for group in joined[axis] for other in (group if axis == group[0] else group[:1])]
        if members:
            yield members


def _is_uneven_literal(axis: Axis) -> bool:
    """Strips share their code, so a literal, such as a mask of discarded columns, must be the same in each."""
    atom, i = axis
    return isinstance(atom, Literal) and len({row.tobytes() for row in np.moveaxis(atom.value, i, 0)}) > 1


def independent_axes(body: Graph, consts: int, carries: int, sums: int) -> Iterator[Independence]:
    """The axes of the largest carries that the scan can be cut along."""
    carried = zip(body.inputs[consts : consts + carries], body.outputs, strict=False)
    groups: list[list[Axis]] = [[(old, i), (new, i)] for old, new in carried for i in range(len(old.type.shape))]
    starts = sorted((group[0] for group in groups), key=lambda axis: -math.prod(axis[0].type.shape))
    whole, summed_into = set[Axis](), defaultdict[Axis, set[Atom]](set)
    for node in body.nodes:
        ties = _ties(node)
        whole.update(ties.pop(None, ()))
        groups += ties.values()
        for tie in ties.values():
            if tie[-1][0] not in node.outputs:
                summed_into[tie[0]].update(node.outputs)
    for members in itertools.islice(_connected(groups, starts), _MAX_TRIES):
        axes = dict(members)
        if len(axes) < len(members) or not whole.isdisjoint(members) or any(map(_is_uneven_literal, members)):
            continue
        partial = _partial_sums(body, {var for member in members for var in summed_into[member]})
        if partial is None or not partial.isdisjoint([*axes, *body.outputs[:carries]]):
            continue
        if all(y in axes for y in body.outputs[carries + sums :]):
            yield Independence(axes, partial)
