"""Telling the bodies that index and branch as scalar code does from those that work on whole arrays.

The first kind is differentiated with stacks and batched one example at a time, so a step costs only what it touches.
"""

import math

from funcgrad.core.graph import Graph, Node, derivation
from funcgrad.ops import indexing, shapes

VIEWS = indexing.getitem, shapes.transpose, shapes.reshape
WRITES = indexing.setitem, indexing.add_at
_SMALL_PART = 16  # an access is sparse if the array is over this many times larger than the part


def index_arrays(node: Node) -> tuple:
    """The operands of an indexing node that are indices, and () for any other node."""
    return node.inputs[1:] if node.primitive is indexing.getitem else node.inputs[2:] * (node.primitive in WRITES)


def _is_sparse_access(node: Node) -> bool:
    if node.primitive is not indexing.getitem and node.primitive not in WRITES:
        return False
    part = node.outputs[0] if node.primitive is indexing.getitem else node.inputs[1]
    return bool(index_arrays(node)) or _SMALL_PART * math.prod(part.type.shape) < math.prod(node.inputs[0].type.shape)


@derivation
def accesses_sparsely(graph: Graph) -> bool:
    return any(_is_sparse_access(node) or any(map(accesses_sparsely, node.subgraphs())) for node in graph.nodes)


@derivation
def holds_while(graph: Graph) -> bool:
    return any("test" in node.params or any(map(holds_while, node.subgraphs())) for node in graph.nodes)


@derivation
def is_imperative(body: Graph) -> bool:
    """Whether a loop's body holds a loop of unknown length, or indexes within a loop, a branch or a view."""
    views = {node.outputs[0] for node in body.nodes if node.primitive in VIEWS}
    for node in body.nodes:
        if (indices := index_arrays(node)) and node.inputs[0] in views and not any(i.type.shape for i in indices):
            return True
        if node.primitive.name in ("cond", "scan") and any(map(accesses_sparsely, node.subgraphs())):
            return True
    return holds_while(body)
