"""`debug.print`: a primitive whose effect is to print.

Besides its values it takes *gates*, one boolean from each staging or `vmap` around it. They keep it inside those even
if its values are plain, and it prints only for the examples whose gates are all true.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from funcgrad.core import placement, tree
from funcgrad.core.errors import ArgumentError
from funcgrad.core.graph import Atom, Graph, muted
from funcgrad.core.primitive import Primitive
from funcgrad.core.scopes import running
from funcgrad.core.tracer import Tracer, innermost, is_traced, snapshot
from funcgrad.core.types import PYTHON_DTYPES, Array, ArrayType, type_of
from funcgrad.numpy.arrays.operands import operand, plain
from funcgrad.ops.casts import strong
from funcgrad.ops.families import batch_size, with_batch
from funcgrad.transforms.staging import Stage


class Message(NamedTuple):
    format: str
    arguments: tree.TreeDef

    def __repr__(self) -> str:
        return repr(self.format)

    def filled(self, values: Sequence[Array]) -> str:
        args, kwargs = tree.unflatten(self.arguments, values)
        try:
            return self.format.format(*args, **kwargs)
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            given = [*map(_kind, args), *(f"{name}={_kind(x)}" for name, x in kwargs.items())]
            raise ArgumentError(
                f"debug.print cannot fill {self.format!r} with ({', '.join(given)}): {error!r}. Give each field a "
                "value, and use a plain {} for any value that is not one number."
            ) from None


def _kind(x: Any) -> str:
    return str(type_of(x)) if _is_number(x) else type(x).__name__


def _print(*operands: Array, message: Message, gates: int, depth: int) -> Array:
    """The first `depth` axes of every operand run over examples."""
    operands = tuple(map(plain, operands))
    for example in np.ndindex(np.shape(operands[0])[:depth] if depth else ()):
        values = [x[example] if depth else x for x in operands]
        if all(values[:gates]) and not muted.get():
            print(message.filled(values[gates:]), flush=True)
    return np.ones(np.shape(operands[0])[:depth] if depth else (), bool)[()]


def _batch(batched: Sequence[bool], *operands: Array, depth: int, **params: Any) -> Array:
    size = batch_size(batched, operands)
    if size and (gates := params["gates"]) and not any(batched[:gates]):
        # These are the directions of a Jacobian, in each of which the function has the same values.
        first = (x[0] if flag else x for x, flag in zip(operands, batched, strict=True))
        return with_batch(print_p(*first, depth=depth, **params), False, size)
    spread = (with_batch(strong(x), flag, size) for x, flag in zip(operands, batched, strict=True))
    return print_p(*spread, depth=depth + 1, **params)


print_p: Primitive = Primitive(
    "debug.print",
    _print,
    shape=lambda *types, depth, **_: ArrayType(types[0].shape[:depth] if depth else (), np.dtype(bool)),
    batch=_batch,
    vjps=(),
    jvp=lambda tangents, *operands, **params: (print_p(*operands, **params), None),
    nests=True,
    effect=True,
)


def gate_positions(graph: Graph) -> set[int]:
    """Which inputs of a graph are the gates of the prints in it."""
    gates: set[Atom] = set()
    for node in reversed(graph.nodes):
        if node.primitive is print_p:
            gates.update(node.inputs[: node.params["gates"]])
        elif node.effects:
            for body in node.subgraphs():
                gates.update(node.inputs[i - len(body.inputs)] for i in gate_positions(body))
        elif not gates.isdisjoint(node.outputs):
            gates.add(node.inputs[0])  # a gate that has been broadcast, or closed for some examples
    return {i for i, var in enumerate(graph.inputs) if var in gates}


def _gates(values: Sequence[Array]) -> list[Array]:
    """A gate from each staging or `vmap` of the user's code around the print, innermost first.

    A custom rule is staged or batched on its own, and takes no gate from outside.
    """
    if any(
        is_traced(x) and not x.owner.runs_users_code and not placement.is_wrapped(x) for x in map(innermost, values)
    ):
        return []
    gates = []
    for trace in reversed(running.get()):
        if type(trace) is Stage and not trace.runs_users_code:
            break
        gates += [trace.gate()] if trace.runs_users_code else []
    return gates


def _is_number(x: Any) -> bool:
    numeric = isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biufc"
    return isinstance(x, Tracer) or type(x) in PYTHON_DTYPES or (numeric and not hasattr(x, "mask"))


def print_when_run(format: str, /, *args: Any, **kwargs: Any) -> None:
    """Print `format.format(*args, **kwargs)` when the program runs, as opposed to when it is traced.

    It prints in order, once for each step of a loop and each example of `vmap`, under every transform. It is never
    dropped, and a backward pass does not repeat it. The arguments may be trees.
    """
    if not isinstance(format, str):
        raise ArgumentError('debug.print takes a format string first, as in fg.debug.print("x = {}", x).')
    if (args or kwargs) and "{" not in format:
        raise ArgumentError(f"debug.print got values, but {format!r} has no field to show them. Add a {{}} for each.")
    if muted.get():
        return
    shown = tree.map(lambda x: x if _is_number(x) else str(x), (args, kwargs))
    leaves, arguments = tree.flatten(shown)
    values = [snapshot(operand(x)) for x in leaves]
    gates = _gates(values)
    print_p(*gates, *values, message=Message(format, arguments), gates=len(gates), depth=0)
