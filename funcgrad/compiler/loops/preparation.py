"""The passes in order, for a graph that is about to be lowered."""

from funcgrad.compiler.loops import stacks
from funcgrad.compiler.loops.addressing import addressed_control, spliced
from funcgrad.compiler.loops.intervals import Intervals
from funcgrad.compiler.loops.sweeps import pull_loop
from funcgrad.control.adjoint import adjoint_p
from funcgrad.control.bodies import cut
from funcgrad.control.loops import while_p
from funcgrad.control.pruning import pruned
from funcgrad.core.graph import Atom, Graph, Node, Var
from funcgrad.core.nans import replayed_source
from funcgrad.core.scopes import Setting
from funcgrad.core.types import Array
from funcgrad.ops import masks
from funcgrad.transforms.flat import chosen, spread
from funcgrad.transforms.staging import derive


def _direct(loop: Node) -> Node:
    loop = addressed_control(loop, [*map(Intervals().__getitem__, loop.inputs)])
    return loop._replace(params={**loop.params, "body": pruned(loop.params["body"])})


def _sweeps(loop: Node, adjoint: Node) -> tuple[list[Node], list[Node]]:
    """The nodes that replace a loop and its adjoint."""
    wanted, seeded = adjoint.params["wanted"], adjoint.params["seeded"]
    loop, opened = _direct(loop), list[stacks.Stack]()

    def backward(steps: Array, *operands: Array) -> list[Array]:
        nonlocal loop
        args, seeds = cut(operands, len(wanted))
        gs, free = spread(seeds, seeded)[1:], (True,) * len(args)
        params, ds = pull_loop(loop.params, args, steps, wanted, free, gs, lambda _: None, opened)
        loop = loop._replace(params=params)
        return [*map(masks.dense, chosen(ds, wanted), chosen(params["body"].in_types, wanted))]

    operands = loop.outputs[0], *loop.inputs, *adjoint.inputs[1 + len(wanted) :]
    with Setting(replayed_source, loop.source):
        nodes = spliced(derive(backward, [x.type.strong() for x in operands]), operands, adjoint.outputs, loop)
    return [*(Node(stacks.open_stack, (), {"stack": stack}, (), loop.source) for stack in opened), loop], nodes


def _is_forward_of(loop: Node, adjoint: Node) -> bool:
    (own,) = adjoint.params["loop"].nodes
    return all(getattr(x, "silent", x) == own.params[name] for name, x in loop.params.items())


def has_adjoint(graph: Graph) -> bool:
    return any(node.primitive is adjoint_p for node in graph.nodes)


def prepared(graph: Graph) -> Graph:
    """The graph with direct accesses in its loops, and sweeps in place of its adjoints."""
    blocks: list[list[Node]] = []
    loops: dict[Atom, list[Node]] = {}  # those that are not yet a forward sweep, by their counts of steps
    for node in graph.nodes:
        blocks.append(block := [node])
        if node.primitive is while_p:
            loops[node.outputs[0]] = block
        elif node.primitive is adjoint_p:
            if (earlier := loops.get(node.inputs[0])) and _is_forward_of(earlier[0], node):
                earlier[:], block[:] = _sweeps(loops.pop(node.inputs[0])[0], node)
            else:
                (own,) = node.params["loop"].nodes
                results = tuple(Var(var.type) for var in own.outputs)
                again = Node(while_p, node.inputs[1 : 1 + len(own.inputs)], own.params, results, node.source)
                block[:] = [part for sweep in _sweeps(again, node) for part in sweep]
    for block in loops.values():
        block[0] = _direct(block[0])
    return pruned(Graph(graph.inputs, [node for block in blocks for node in block], graph.outputs))
