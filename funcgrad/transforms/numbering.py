"""Value numbering: two values get one number if they are computed in the same way from equal constants."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from funcgrad.core import placement
from funcgrad.core.graph import Atom, Graph, Literal, Node, hashable
from funcgrad.core.tracer import is_traced, snapshot
from funcgrad.core.types import Array
from funcgrad.ops.guards import guard
from funcgrad.transforms.staging import Stage


class Numbering:
    """Unlike the equality of graphs, it ignores lines, the order of nodes, and which constants are one object."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._staged: dict[Stage, dict[Atom, int]] = {}

    def _number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def value(self, x: Array) -> int:
        x = snapshot(x)
        if not is_traced(x):
            return self._number(x.shape if placement.is_external(x) else hashable(x))
        if type(stage := x.owner) is not Stage:
            return self._number(id(stage), self.value(x.value))
        if x.payload not in self._staged.get(stage, ()):
            known: dict[Atom, int] = {var: self._number(var) for var in stage.inputs}
            known |= {var: self.value(value) for var, value in stage.closure.items()}
            self._staged[stage] = self._through(stage.nodes, known)
        return self._staged[stage][x.payload]

    def graph(self, graph: Graph, consts: Sequence[Array] = ()) -> tuple[int, ...]:
        """The numbers of the results and the guards, where the first inputs are `consts`."""
        inputs = [*map(self.value, consts), *(self._number("input", i) for i in range(len(graph.inputs) - len(consts)))]
        known = self._through(graph.nodes, dict(zip(graph.inputs, inputs, strict=True)))
        guards = [node.outputs[0] for node in graph.nodes if node.primitive is guard]
        return self._atoms([*graph.outputs, *guards], known)

    def _atoms(self, atoms: Iterable[Atom], known: dict[Atom, int]) -> tuple[int, ...]:
        return tuple(self.value(atom.value) if isinstance(atom, Literal) else known[atom] for atom in atoms)

    def _parameter(self, value: Any) -> Hashable:
        graph = getattr(value, "graph", value)  # custom rules are known by their function's graph
        return self.graph(graph) if isinstance(graph, Graph) else hashable(value)

    def _through(self, nodes: Iterable[Node], known: dict[Atom, int]) -> dict[Atom, int]:
        for node in nodes:
            params = tuple(map(self._parameter, node.params.values()))
            call = self._number(node.primitive.name, params, self._atoms(node.inputs, known))
            known.update((var, self._number(call, i)) for i, var in enumerate(node.outputs))
        return known
