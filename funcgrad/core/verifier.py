"""A check of the invariants of a graph, which the tests run on each new one."""

from funcgrad.core.graph import Atom, Graph, Var


def verify(graph: Graph) -> None:
    """Raise `AssertionError` unless each variable is made once, before its uses, with the type that its rule gives."""
    made: set[Atom] = set(graph.inputs)
    if len(made) < len(graph.inputs):
        raise AssertionError("a graph has one input twice")
    for node in graph.nodes:
        name, types = node.primitive.name, [atom.type for atom in node.inputs]
        if any(type(atom) is Var and atom not in made for atom in node.inputs):
            raise AssertionError(f"{name} uses a variable that has not been made")
        if not made.isdisjoint(node.outputs):
            raise AssertionError(f"{name} makes a variable a second time")
        expected = node.primitive.shape(*types, **node.params)
        if [var.type for var in node.outputs] != [*(expected if node.primitive.multiple else [expected])]:
            raise AssertionError(f"{name} of {types} gives {expected}, not {[var.type for var in node.outputs]}")
        made.update(node.outputs)
    if any(type(atom) is Var and atom not in made for atom in graph.outputs):
        raise AssertionError("a graph returns a variable that has not been made")
