"""Dead code elimination through loops and branches: the carries, results and operands that nothing needs."""

from collections.abc import Sequence

from funcgrad.control.bodies import Flags, either
from funcgrad.control.cond import cond_p
from funcgrad.control.loops import while_p
from funcgrad.core.graph import Atom, Graph, Node, derivation
from funcgrad.transforms.flat import chosen


@derivation
def pruned(graph: Graph, needed: Flags | None = None) -> Graph:
    """The graph of the `needed` results, by default all. It keeps its inputs."""
    outputs = graph.outputs if needed is None else chosen(graph.outputs, needed)
    live, nodes = set(outputs), []
    for node in reversed(graph.nodes):
        used = tuple(var in live for var in node.outputs)
        if any(used) or node.effects:
            if node.primitive in (while_p, cond_p):
                node = _pruned_loop(node, used) if node.primitive is while_p else _pruned_cond(node, used)
            live.update(node.inputs)
            nodes.append(node)
    return Graph(graph.inputs, nodes[::-1], outputs)


def used_inputs(*graphs: Graph) -> Flags:
    """For graphs with the same operands, which of those any of them reads."""
    flags = (False,) * len(graphs[0].inputs)
    for graph in graphs:
        read = {*graph.outputs, *(atom for node in graph.nodes for atom in node.inputs)}
        flags = either(flags, (var in read for var in graph.inputs))
    return flags


def substituted(nodes: Sequence[Node], new: dict[Atom, Atom]) -> list[Node]:
    return [node._replace(inputs=tuple(new.get(x, x) for x in node.inputs)) for node in nodes]


def _with_operands(graph: Graph, operands: Sequence[Atom], kept: Sequence[bool], shared: int) -> tuple[Graph, list]:
    """The graph with only the `kept` inputs, and its operands. Equal ones among the first `shared` become one."""
    first: dict[object, int] = {}
    same: dict[Atom, Atom] = {}
    for i in chosen(range(len(operands)), kept):
        if (earlier := first.setdefault(operands[i] if i < shared else i, i)) != i:
            same[graph.inputs[i]] = graph.inputs[earlier]
    nodes = substituted(graph.nodes, same) if same else graph.nodes
    inputs = [graph.inputs[i] for i in first.values()]
    return Graph(inputs, nodes, [same.get(x, x) for x in graph.outputs]), [operands[i] for i in first.values()]


def _pruned_cond(node: Node, used: Flags) -> Node:
    (p, *operands), branches = node.inputs, [pruned(branch, used) for branch in node.subgraphs()]
    kept = used_inputs(*branches)
    (first, given), (second, _) = (_with_operands(branch, operands, kept, len(operands)) for branch in branches)
    params = dict(zip(node.params, (first, second), strict=True))
    return node._replace(inputs=(p, *given), params=params, outputs=tuple(chosen(node.outputs, used)))


def _pruned_loop(node: Node, used: Flags) -> Node:
    test, consts, carried = pruned(node.params["test"]), node.params["consts"], used[1:]
    while True:
        read = used_inputs(test, body := pruned(node.params["body"], carried))
        if (grown := either(carried, read[consts:])) == carried:
            break
        carried = grown
    (test, _), (body, given) = (_with_operands(g, node.inputs, read[:consts] + carried, consts) for g in (test, body))
    params = {**node.params, "test": test, "body": body, "consts": len(given) - sum(carried)}
    return node._replace(inputs=tuple(given), params=params, outputs=tuple(chosen(node.outputs, (True, *carried))))
