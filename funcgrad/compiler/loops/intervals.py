"""Bounds on the integers of a graph, which show many checks of indices and of overflow to be needless."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from funcgrad.core.graph import Atom, Graph, Literal, Node, derivation
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import ArrayType
from funcgrad.ops import arithmetic, casts, logic

INDEX = ArrayType((), np.dtype(np.int64))
_COPIES = casts.weaken, casts.astype, casts.stop_gradient


class Interval(NamedTuple):
    low: int = -(2**63)
    high: int = 2**63 - 1  # included


ANY = Interval()


def _at_corners(function: Callable[..., int]) -> Callable[..., Interval]:
    def bounds(*operands: Interval) -> Interval:
        corners = [*itertools.starmap(function, itertools.product(*operands))]
        return Interval(min(corners), max(corners))

    return bounds


_RULES: dict[Primitive, Callable[..., Interval | None]] = {
    **dict.fromkeys(_COPIES, lambda x: x),
    arithmetic.add: _at_corners(operator.add),
    arithmetic.subtract: _at_corners(operator.sub),
    arithmetic.multiply: _at_corners(operator.mul),
    arithmetic.negative: _at_corners(operator.neg),
    arithmetic.maximum: _at_corners(max),
    arithmetic.minimum: _at_corners(min),
    arithmetic.absolute: lambda x: Interval(0, max(map(abs, x))),
    arithmetic.square: lambda x: Interval(0, max(map(abs, x)) ** 2),
    arithmetic.remainder: lambda x, y: Interval(0, y.high - 1) if y.low > 0 else None,
    arithmetic.where: lambda _, x, y: Interval(min(x.low, y.low), max(x.high, y.high)),
    logic.floor_divide: lambda x, y: _at_corners(operator.floordiv)(x, y) if y.low > 0 else None,
}


class Intervals(dict[Atom, Interval]):
    def __missing__(self, atom: Atom) -> Interval:
        if atom.type.shape or (kind := atom.type.dtype.kind) not in "biu":
            return ANY
        if isinstance(atom, Literal):
            return Interval(int(atom.value), int(atom.value))
        return Interval(0, 1) if kind == "b" else Interval(np.iinfo(atom.type.dtype).min, np.iinfo(atom.type.dtype).max)

    def note(self, node: Node) -> bool:
        """Bound a node's result, and return whether it is an integer that cannot have overflowed."""
        if node.primitive not in _RULES or node.outputs[0].type.strong() != INDEX:
            return False
        if any(atom.type.dtype.kind not in "biu" for atom in node.inputs):
            return False
        found = _RULES[node.primitive](*map(self.__getitem__, node.inputs))
        if found is None or found.low < ANY.low or found.high > ANY.high:
            return False
        self[node.outputs[0]] = found
        return True


def _original(atom: Atom, makers: dict[Atom, Node]) -> Atom:
    while (node := makers.get(atom)) and node.primitive in _COPIES and node.inputs[0].type.dtype == atom.type.dtype:
        atom = node.inputs[0]
    return atom


def _makers(graph: Graph) -> dict[Atom, Node]:
    return {var: node for node in graph.nodes for var in node.outputs}


@derivation
def strides(body: Graph, consts: int) -> dict[int, int]:
    """The induction variables of a loop: for each input to which every step adds a literal, that literal."""
    makers, found = _makers(body), {}
    for i, last in enumerate(body.outputs, consts):
        node = makers.get(_original(last, makers))
        if node and node.primitive is arithmetic.add and last.type == INDEX:
            before, stride = node.inputs
            if _original(before, makers) is body.inputs[i] and isinstance(stride, Literal) and stride.value:
                found[i] = int(stride.value)
    return found


def in_body(test: Graph, body: Graph, consts: int, operands: Sequence[Interval]) -> list[Interval]:
    """Bounds on the inputs of a loop's body. Of the carries, only a counter that the test limits has any."""
    known = [x if i < consts else ANY for i, x in enumerate(operands)]
    makers, bounds = _makers(test), Intervals(zip(test.inputs, known, strict=True))
    conditions = [makers.get(_original(test.outputs[0], makers))]
    for node in filter(None, conditions):
        given = [_original(atom, makers) for atom in node.inputs]
        if node.primitive in (logic.logical_and, logic.bitwise_and):
            conditions += map(makers.get, given)
        elif node.primitive in (logic.less, logic.greater) and given[1].type.dtype == INDEX.dtype:
            for i, stride in strides(body, consts).items():
                if test.inputs[i] is given[0] and (stride > 0) == (node.primitive is logic.less):
                    first, stop = operands[i], bounds[given[1]]
                    span = Interval(first.low, stop.high - 1) if stride > 0 else Interval(stop.low + 1, first.high)
                    if ANY.low <= span.low + stride and span.high + stride <= ANY.high and span.low <= span.high:
                        known[i] = span
    return known
