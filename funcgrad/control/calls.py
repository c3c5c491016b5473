"""Primitives that call one graph, and stay a single call under forward mode and batching."""

from collections.abc import Sequence
from typing import Any

from funcgrad.control import bodies
from funcgrad.core.graph import Graph
from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.types import Array
from funcgrad.ops.families import batch_size
from funcgrad.ops.masks import Derivative
from funcgrad.transforms.boundary import fresh


def interpret(*args: Array, body: Graph) -> list[Array]:
    return fresh(body(*args), args)


def call_primitive(name: str, forward: Rule, linearize: Rule, lower: Rule) -> Primitive:
    def jvp(tangents: Sequence[Derivative], *args: Array, body: Graph) -> Any:
        ins = bodies.present(tangents)
        outs = bodies.affected(body, ins, True)
        results = primitive(*bodies.with_tangents(args, tangents, ins), body=bodies.jvp_graph(body, ins, outs))
        return bodies.separate(results, outs)

    def batch(batched: Sequence[bool], *args: Array, body: Graph) -> Any:
        ins, size = tuple(batched), batch_size(batched, args)
        outs = bodies.affected(body, ins, False)
        return primitive(*args, body=bodies.batched_graph(body, ins, outs, size)), outs

    primitive: Primitive = Primitive(
        name,
        forward,
        shape=lambda *_, body: body.out_types,
        linearize=linearize,
        jvp=jvp,
        batch=batch,
        lower=lower,
        multiple=True,
        nests=True,
    )
    return primitive
