"""Staging the user's functions of time and state, and leaving to SciPy the solves in which nothing is traced."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from funcgrad.control.bodies import stage_body
from funcgrad.core import tree
from funcgrad.core.errors import ConversionError
from funcgrad.core.graph import Graph, derivation
from funcgrad.core.tracer import Trace, capturing
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops.casts import cast
from funcgrad.ops.families import types_of
from funcgrad.transforms.staging import derive

FLOAT = np.dtype(float)


def packed(y: Array, is_complex: bool) -> Array:
    """A state as the methods take it: real, with any imaginary parts last."""
    return cast(np.concatenate([np.real(y), np.imag(y)]) if is_complex else y, FLOAT)


def unpacked(y: Array, is_complex: bool) -> Array:
    half = y.shape[-1] // 2
    return y[..., :half] + 1j * y[..., half:] if is_complex else y


def _parts(consts: Sequence[Array]) -> list[Array]:
    return [part for x in consts for part in ((np.real(x), np.imag(x)) if x.dtype.kind == "c" else (x,))]


@derivation
def _on_parts(graph: Graph, types: tuple[ArrayType, ...]) -> Graph:
    def joined(*parts: Array) -> list[Array]:
        rest = iter(parts)
        return graph(*(next(rest) + 1j * next(rest) if of.dtype.kind == "c" else next(rest) for of in graph.in_types))

    return derive(joined, types)


def staged(name: str, f: Callable[[Array, Array], Array], t: Array, y: Array) -> tuple[Graph, list[Array]]:
    """The graph of `(t, y, *consts)`, and the consts: all that `f` closes over, as real arrays."""
    body = stage_body(name, f, tree.flatten((0.0, 0.0))[1], types_of([t, y]), lambda: [t, y]).result
    inputs, consts = body.graph.inputs, _parts(body.consts)
    graph = Graph([*inputs[-2:], *inputs[:-2]], body.graph.nodes, body.graph.outputs)
    return graph if len(consts) == len(body.consts) else _on_parts(graph, tuple(types_of([t, y, *consts]))), consts


class _Tripwire(Trace):
    def __init__(self, error: Exception) -> None:
        super().__init__("a solve on plain values")
        self.error = error

    def process(self, *_: Any) -> NoReturn:
        raise self.error


def unless_traced(solve: Callable[[], Any], error: Exception) -> Any:
    """SciPy's solve with callbacks that could not be staged. It raises their error if they use a traced value."""
    with capturing(_Tripwire(error)), suppress(ConversionError):
        return solve()
    raise error
