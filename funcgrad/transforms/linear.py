"""Turning one mode into the other, by transposing the linear map that a user's rule defines."""

from collections.abc import Callable, Sequence

import numpy as np

from funcgrad.core import placement
from funcgrad.core.errors import RuleError, TracingError, user_source
from funcgrad.core.graph import Atom, Graph, Node
from funcgrad.core.primitive import OUT, SHAPE
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import arithmetic, masks
from funcgrad.ops.casts import attach
from funcgrad.ops.checks import require
from funcgrad.ops.masks import Derivative
from funcgrad.transforms.staging import stage
from funcgrad.transforms.tape import vjp_flat

_FACTOR = -(2**20)  # it scales exactly, changes the sign, and takes a probe past any likely clipping bound


def _is_linear(node: Node, varying: set[Atom]) -> bool:
    """False if a node's slope depends on a `varying` value, or its result is discontinuous.

    A node with a joint rule passes, since its rule does not declare what it reads. `_scales` tests it on numbers.
    """
    vjps = node.primitive.vjps
    if node.primitive is arithmetic.remainder or not any(var.type.inexact for var in node.outputs):
        return False
    if vjps is None:
        return True
    reads = (read for vjp, x in zip(vjps, node.inputs, strict=False) if vjp and x in varying for read in vjp.reads)
    return bool(vjps) and not any(read == OUT or (read != SHAPE and node.inputs[read] in varying) for read in reads)


def _probe(of: ArrayType) -> np.ndarray:
    return np.cos(np.arange(np.prod(of.shape, dtype=int))).reshape(of.shape).astype(of.dtype)


def _scales(apply: Callable[..., Sequence[Array]], types: Sequence[ArrayType]) -> Array:
    """Whether `apply(c * x) == c * apply(x)` for a sample `x`. It is the test of linearity for opaque code."""
    ok = np.True_
    probes = [*map(_probe, types)]
    for once, scaled in zip(apply(*probes), apply(*(_FACTOR * x for x in probes)), strict=True):
        ok = ok & ~(np.sum(abs(scaled - _FACTOR * once)) > 1e-3 * np.sum(abs(scaled)))
    return ok


def stage_linear(
    linear: Callable[..., Sequence[Array]], types: Sequence[ArrayType], refusal: str
) -> tuple[Graph, list]:
    """The graph of a rule as a function of its derivatives, and the values that it closes over."""
    try:
        return stage(linear, types, "the transposition of a rule")
    except TracingError as error:
        raise RuleError(f"{refusal} Tracing it failed: {error.args[0]}", error.source) from error


def transpose(graph: Graph, consts: Sequence[Array], seeds: Sequence[Derivative], refusal: str | None) -> list:
    """Apply the transpose of `graph(*consts, ...)`. Unless `refusal` is None, raise it if the map is not linear."""
    types, opaque = graph.in_types[len(consts) :], False
    varying: set[Atom] = set(graph.inputs[len(consts) :])
    for node in graph.nodes if refusal else ():
        # An array that only takes its shape from a varying one, as in np.zeros_like, does not vary.
        if not varying.isdisjoint(node.inputs[:1] if node.primitive is attach else node.inputs):
            if not _is_linear(node, varying):
                raise RuleError(f"{refusal} It applies {node.primitive.name} to it.", node.source)
            opaque = opaque or node.primitive.vjps is None
            varying.update(node.outputs)

    def apply(*args: Array) -> list[Array]:
        return graph(*consts, *args)

    with np.errstate(all="ignore"), placement.trusting_constants():
        origin, _, pullback = vjp_flat(apply, [np.zeros(of.shape, of.dtype) for of in types], [True] * len(types))
        results = pullback(seeds)
        if refusal is None:
            return results
        ok = _scales(apply, types) if opaque else np.True_
        for image in origin:
            ok = ok & ~np.any(abs(image) > 0)
    checked = {"error": RuleError, "message": refusal, "source": user_source()}
    return [require(masks.dense(d, of), ok, **checked) for d, of in zip(results, types, strict=True)]
