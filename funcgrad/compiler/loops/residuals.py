"""Choosing, for each value that a backward step reads, between saving it and computing it again."""

import math
from collections.abc import Collection, Iterable, Sequence

from funcgrad.compiler.loops import accesses
from funcgrad.control.imperative import VIEWS
from funcgrad.core.graph import Atom, Node, Var
from funcgrad.ops import arithmetic, casts, extremes, matmul, shapes

_CHEAP = {
    *(arithmetic.add, arithmetic.subtract, arithmetic.multiply, arithmetic.negative, arithmetic.square),
    *(arithmetic.absolute, arithmetic.maximum, arithmetic.minimum, arithmetic.where),
    *(casts.astype, casts.weaken, casts.attach, shapes.broadcast, *VIEWS, accesses.read, accesses.position),
}


_TOTAL = {
    *(shapes.reshape, shapes.transpose, shapes.broadcast, shapes.contiguous, shapes.total, shapes.cumsum),
    *(extremes.largest, extremes.smallest, matmul.matmul),
}


def _is_cheap(node: Node) -> bool:
    primitive = node.primitive
    return primitive in _CHEAP or (primitive.pointwise and primitive.vjps == () and primitive.lower is not None)


def cannot_fail(node: Node) -> bool:
    """Whether a node may run before a loop that might take no steps. Python's integers are checked for overflow."""
    if node.primitive.pointwise:
        return node.outputs[0].type.dtype.kind != "i" or not (
            node.inputs[0].type.weak or node.primitive is arithmetic.power
        )
    return node.primitive in _TOTAL


def _variables(node: Node) -> set[Atom]:
    return {atom for atom in node.inputs if type(atom) is Var}


def _bytes(atoms: Iterable[Atom]) -> int:
    return sum(math.prod(atom.type.shape) * atom.type.dtype.itemsize for atom in atoms)


def free_values(nodes: Sequence[Node], available: Iterable[Atom], invariant: Iterable[Atom]) -> set[Atom]:
    """What a backward step gets without saving anything: cheap work on `available` inputs, and work that is hoisted."""
    free, fixed = set(available), set(invariant)
    for node in nodes:
        if fixed and (cannot_fail(node) or node.primitive is casts.weaken) and _variables(node) <= fixed:
            fixed.update(node.outputs)
            free.update(node.outputs)
        elif _is_cheap(node) and _variables(node) <= free:
            free.update(node.outputs)
    return free


def choose(nodes: Sequence[Node], read: set[Atom], free: Collection[Atom]) -> tuple[list[Node], set[Atom]]:
    """The forward nodes to run again so that a backward step has the values `read`, and the values that it then needs.

    A cheap node is run again if its arguments take no more room than its result, or follow from what is saved anyway.
    """
    again, needed = _walk_back(nodes, read, free)
    derived = set(free)
    for node in nodes:
        if _is_cheap(node) and all(atom in derived or atom in needed for atom in _variables(node)):
            derived.update(node.outputs)
    return (again, needed) if (needed - {*free}).isdisjoint(derived) else _walk_back(nodes, read, derived)


def _walk_back(nodes: Sequence[Node], read: set[Atom], free: Collection[Atom]) -> tuple[list[Node], set[Atom]]:
    needed, again = set(read), []
    for node in reversed(nodes):
        if needed.isdisjoint(node.outputs):
            continue
        missing = [atom for atom in _variables(node) if atom not in free and atom not in needed]
        if node.outputs[0] in free or (_is_cheap(node) and _bytes(missing) <= _bytes(node.outputs)):
            again.append(node)
            needed.difference_update(node.outputs)
            needed.update(_variables(node))
    return again[::-1], needed
