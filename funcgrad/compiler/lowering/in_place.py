"""Writing arrays where they lie, through any nesting of loops and branches, so that a step costs only what it touches.

A block owns some buffers. An operation may overwrite one if every other value that still reads it is copied first.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from funcgrad.compiler.ir.arrays import TINY, Apply, Buffer, Concatenation, Lazy, View, is_dense, size_of
from funcgrad.compiler.loops import accesses
from funcgrad.control.cond import cond_p
from funcgrad.control.draws import draw
from funcgrad.control.imperative import WRITES, index_arrays
from funcgrad.control.loops import while_p
from funcgrad.control.scan import scan_p
from funcgrad.core.graph import Atom, Graph, Node, derivation
from funcgrad.ops import casts, shapes

_SAME_MEMORY = shapes.transpose, shapes.reshape, casts.attach


class Origin(NamedTuple):
    """The input of a graph whose memory a value can have."""

    position: int
    written: bool = False


def updates(node: Node) -> dict[int, Origin]:
    """For the results that are best made in an operand's memory, that operand."""
    primitive, params = node.primitive, node.params
    if primitive in WRITES and not index_arrays(node):
        # If it touches over half of the array, one fused pass into a second buffer is quicker.
        size = size_of(node.inputs[0].type)
        return {0: Origin(0, True)} if size > TINY and 2 * size_of(node.inputs[1].type) <= size else {}
    if primitive in WRITES or primitive is accesses.write or primitive is draw:
        return {0: Origin(0, True)}
    if primitive is cond_p:
        found = branch_updates(params["if_true"], params["if_false"])
        return {i: origin._replace(position=origin.position + 1) for i, origin in found.items()}
    if primitive is while_p or primitive is scan_p:
        found = carry_updates(params["body"], params["consts"], params.get("carries", len(node.outputs) - 1))
        return {i + (primitive is while_p): origin for i, origin in found.items()}
    return {}


@derivation
def _origins(graph: Graph) -> dict[int, Origin]:
    origins: dict[Atom, Origin] = {var: Origin(i) for i, var in enumerate(graph.inputs) if var.type.shape}
    for node in graph.nodes:
        for i, (position, written) in ({0: Origin(0)} if node.primitive in _SAME_MEMORY else updates(node)).items():
            if origin := origins.get(node.inputs[position]):
                origins[node.outputs[i]] = Origin(origin.position, origin.written or written)
    found = ((i, origins.get(atom), atom.type) for i, atom in enumerate(graph.outputs))
    return {i: x for i, x, of in found if x and of == graph.in_types[x.position] and (x.written or size_of(of) > TINY)}


def carry_updates(body: Graph, consts: int, carries: int) -> dict[int, Origin]:
    return {i: origin for i, origin in _origins(body).items() if i < carries and origin.position == consts + i}


def branch_updates(*branches: Graph) -> dict[int, Origin]:
    """Each operand goes to one result at most, and a branch that writes it has the first choice."""
    candidates = sorted(
        (pair for branch in branches for pair in _origins(branch).items()), key=lambda x: not x[1].written
    )
    found: dict[int, Origin] = {}
    for i, origin in candidates:
        if i not in found and all(origin.position != other.position for other in found.values()):
            found[i] = origin
    return found


class Ownership:
    """The buffers that one block may overwrite, and the values in `values` that read each."""

    def __init__(self, graph: Graph, values: dict[Atom, Lazy], owned: Iterable[View], late: Iterable[Atom]) -> None:
        """The atoms in `late` are read after all the nodes, as the results are."""
        self._values = values
        self._last_use = {atom: i for i, node in enumerate(graph.nodes) for atom in node.inputs}
        self._last_use |= dict.fromkeys([*graph.outputs, *late], len(graph.nodes))
        self._owned = {view.buffer.root for view in owned}
        self._readers: defaultdict[Buffer, dict[Atom, None]] = defaultdict(dict)
        self._reads: dict[Lazy, frozenset[Buffer]] = {}
        self.note(graph.inputs)

    def _buffers(self, x: Lazy) -> frozenset[Buffer]:
        """The owned buffers that `x` reads. An older expression cannot read a buffer that is adopted later."""
        pending = [x]
        while pending:
            parts = _parts(top := pending[-1])
            if missing := [part for part in parts if part not in self._reads]:
                pending += missing
            else:
                own = self._owned.intersection([top.buffer.root]) if type(top) is View else ()
                self._reads[pending.pop()] = frozenset(own).union(*map(self._reads.__getitem__, parts))
        return self._reads[x]

    def adopt(self, x: Lazy) -> None:
        if type(x) is View and x.buffer.root.overwritable:
            self._owned.add(x.buffer.root)

    def note(self, atoms: Iterable[Atom]) -> None:
        for atom in atoms if self._owned else ():
            for buffer in self._buffers(self._values[atom]) if atom in self._last_use else ():
                self._readers[buffer][atom] = None

    def claim(self, place: int, node: Node, operand: int, copy: Callable[[Lazy], View]) -> View | None:
        """An operand of the node at `place` as memory to overwrite, or None if it is cheaper to copy that instead."""
        x = self._values.get(atom := node.inputs[operand])
        if type(x) is not View or (root := x.buffer.root) not in self._owned or not is_dense(x):
            return None
        readers = [a for a in self._readers[root] if self._last_use[a] >= place]
        if self._last_use[atom] == place and node.inputs.count(atom) == 1:
            readers.remove(atom)
        if sum(size_of(a.type) for a in readers if a.type.shape) > 2 * size_of(x):
            self._readers[root] = dict.fromkeys([*readers, atom])
            return None
        for reader in readers:
            self._values[reader] = copy(self._values[reader])
        for others in self._readers.values():
            for reader in [*readers, atom]:
                others.pop(reader, None)
        del self._readers[root]
        return x


def _parts(x: Lazy) -> list[Lazy]:
    if type(x) is not View:
        return list(x.operands if type(x) is Apply else x.parts if type(x) is Concatenation else ())
    parts: list[Lazy | None] = [x.gather]
    buffer = x.buffer
    while buffer.alias_of:
        parts, buffer = [*parts, buffer.shift], buffer.alias_of.buffer
    return [part for part in parts if part is not None]
