"""Turning one mode into the other, by transposing the linear map that a user's rule defines."""

from collections.abc import Callable, Sequence

import numpy as np

from funcgrad.core.errors import RuleError, user_source
from funcgrad.core.graph import Atom, Graph, Node
from funcgrad.core.primitive import OUT, SHAPE
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import masks
from funcgrad.ops.checks import require
from funcgrad.ops.masks import Derivative
from funcgrad.transforms.tape import vjp_flat


def _is_linear(node: Node, varying: set[Atom]) -> bool:
    """A slope that reads a varying value is not constant."""
    vjps = node.primitive.vjps
    if vjps is None:
        return True
    reads = (read for vjp, x in zip(vjps, node.inputs, strict=False) if vjp and x in varying for read in vjp.reads)
    return bool(vjps) and not any(read == OUT or (read != SHAPE and node.inputs[read] in varying) for read in reads)


def _probe(of: ArrayType) -> np.ndarray:
    return np.cos(np.arange(np.prod(of.shape, dtype=int))).reshape(of.shape).astype(of.dtype)


def _scales(apply: Callable[..., Sequence[Array]], types: Sequence[ArrayType]) -> Array:
    """Whether scaling a probe scales its image, which is all that can be seen of opaque code."""
    ok = np.True_
    for once, scaled in zip(apply(*map(_probe, types)), apply(*(-4 * _probe(of) for of in types)), strict=True):
        ok = ok & ~(np.sum(abs(scaled + 4 * once)) > 1e-3 * np.sum(abs(scaled)))
    return ok


def transpose(graph: Graph, consts: Sequence[Array], seeds: Sequence[Derivative], refusal: str | None) -> list:
    """Apply the transpose of `graph(*consts, ...)`. Unless `refusal` is None, raise it if the map is not linear."""
    types, opaque = graph.in_types[len(consts) :], False
    varying: set[Atom] = set(graph.inputs[len(consts) :])
    for node in graph.nodes if refusal else ():
        if not varying.isdisjoint(node.inputs):
            if not _is_linear(node, varying):
                raise RuleError(f"{refusal} It applies {node.primitive.name} to it.", node.source)
            opaque = opaque or node.primitive.foreign or any(node.subgraphs())
            varying.update(node.outputs)

    def apply(*args: Array) -> list[Array]:
        return graph(*consts, *args)

    with np.errstate(all="ignore"):
        origin, _, pullback = vjp_flat(apply, [np.zeros(of.shape, of.dtype) for of in types], [True] * len(types))
        results = pullback(seeds)
        if refusal is None:
            return results
        ok = _scales(apply, types) if opaque else np.True_
        for image in origin:
            ok = ok & ~np.any(abs(image) > 0)
    checked = {"error": RuleError, "message": refusal, "source": user_source()}
    return [require(masks.dense(d, of), ok, **checked) for d, of in zip(results, types, strict=True)]
