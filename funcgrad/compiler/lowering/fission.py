"""Loop fission for scans over tiny values: work that the carry does not depend on moves out, and is vectorised."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from funcgrad.control.bodies import batched_graph, cut
from funcgrad.control.imperative import is_imperative
from funcgrad.control.scan import scan_p
from funcgrad.core.graph import Atom, Graph, Node, Var, dependents, needed_nodes
from funcgrad.core.types import Array
from funcgrad.ops import casts
from funcgrad.transforms.staging import derive

_MIN_STEPS = 32
_MAX_ENTRIES = 2  # a step's values with more entries than this vectorise well enough inside the loop
_MAX_STACKED = 4  # the most values that it is worth storing at each step for the second loop


def _live_ins(inside: Sequence[Node], needs: Iterable[Atom], varying: set[Atom]) -> list[Var]:
    """The live-in values of the nodes `inside` and the outputs `needs`, leaving out loop invariants."""
    made = {var for node in inside for var in node.outputs}
    read = dict.fromkeys([*(atom for node in inside for atom in node.inputs), *needs])
    return [atom for atom in read if isinstance(atom, Var) and atom in varying and atom not in made]


def split_scan(
    types: Sequence[Any], body: Graph, consts: int, carries: int, sums: int, length: int, reverse: bool
) -> Graph | None:
    """The same scan as a loop that only advances the carry, and then batched code for its sums and ys."""
    if body.effects or is_imperative(body):
        return None
    fixed, carry, xs = cut(body.inputs, consts, carries)
    next_carry, results = cut(body.outputs, carries)
    varying, awaited = (
        dependents(body.nodes, [*carry, *xs]),
        {id(node) for node in needed_nodes(body.nodes, next_carry)},
    )
    later = [
        n for n in body.nodes if id(n) not in awaited or n.outputs[0] not in varying or n.primitive is casts.weaken
    ]
    later = list(needed_nodes(later, results))
    moved = [node for node in later if id(node) not in awaited and node.outputs[0] in varying]
    stacked = [var for var in _live_ins(later, results, varying) if var not in xs]
    if (
        length < _MIN_STEPS
        or not (xs or results[sums:])  # the scan runs in constant memory, which fission would spoil
        or not any(node.primitive.pointwise and node.primitive.lower for node in moved)
        or any(node.primitive.foreign or any(node.subgraphs()) for node in moved)
        or any(math.prod(var.type.shape) > _MAX_ENTRIES for node in moved for var in node.outputs)
        or any(math.prod(var.type.shape) > _MAX_ENTRIES for var in stacked)
        or len(stacked) > _MAX_STACKED
    ):
        return None
    loop = Graph(body.inputs, body.nodes, [*next_carry, *stacked])
    rest = Graph([*fixed, *xs, *stacked], later, results)
    flags = tuple(i >= consts for i in range(len(rest.inputs)))
    rest = batched_graph(rest, flags, (True,) * len(results), length)

    def run(*args: Array) -> list[Array]:
        params = {"consts": consts, "carries": carries, "sums": 0, "length": length, "reverse": reverse}
        last, history = cut(scan_p(*args, body=loop, **params), carries)
        terms, ys = cut(rest(*args[:consts], *args[consts + carries :], *history), sums)
        return [*last, *(np.sum(term, 0, term.dtype) for term in terms), *ys]

    return derive(run, types)
