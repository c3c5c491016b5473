"""The pullback of a loop, as one primitive.

It takes the loop's count of steps, its arguments, and the cotangents of the `seeded` results. It returns the cotangents
of the `wanted` arguments. The compiler turns it into a forward sweep that fills stacks and a backward one that empties
them, so no transform ever meets a stack. The count names the loop that can serve as the forward sweep.
"""

from collections.abc import Callable, Sequence
from typing import Any

from funcgrad.control import backend, bodies
from funcgrad.control.bodies import Flags, cut
from funcgrad.control.scan import one_by_one
from funcgrad.core.graph import Graph, muted
from funcgrad.core.primitive import Primitive
from funcgrad.core.scopes import Setting
from funcgrad.core.types import Array
from funcgrad.ops import masks
from funcgrad.ops.families import types_of
from funcgrad.ops.masks import Derivative
from funcgrad.transforms.boundary import fresh
from funcgrad.transforms.flat import chosen, spread
from funcgrad.transforms.forward import jvp_flat
from funcgrad.transforms.tape import vjp_flat


def _dense(ds: Sequence[Derivative], args: Sequence[Array], wanted: Flags) -> list[Array]:
    return [*map(masks.dense, chosen(ds, wanted), types_of(chosen(args, wanted)))]


def _interpret(_: Array, *operands: Array, loop: Graph, wanted: Flags, seeded: Flags) -> list[Array]:
    """Tape each step, as for a Python loop."""
    (args, seeds), (node,) = cut(operands, len(wanted)), loop.nodes
    with Setting(muted, True):
        pullback = vjp_flat(lambda *args: node.primitive.forward(*args, **node.params), args, wanted)[2]
    return fresh(_dense(pullback(spread(seeds, seeded)), args, wanted), operands)


def _tangent_loop(
    loop: Graph, args: Sequence[Array], direction: Sequence[Derivative], wanted: Sequence[bool]
) -> tuple[list[Array], Callable[[Sequence[Derivative]], list[Derivative]]]:
    """The loop's tangents along `direction`, and their pullback to the arguments. Hessians are symmetric, so that
    serves for the second derivative in both modes."""

    def tangents(*args: Array) -> list[Array]:
        return [*map(masks.dense, jvp_flat(loop, args, direction)[1], loop.out_types)]

    with Setting(muted, True):
        results, _, pullback = vjp_flat(tangents, args, wanted, once=False)
    return results, pullback


def _jvp(
    tangents: Sequence[Derivative], steps: Array, *operands: Array, loop: Graph, wanted: Flags, seeded: Flags
) -> Any:
    (args, seeds), (_, direction, seed_tangents) = cut(operands, len(wanted)), cut(tangents, 1, len(wanted))
    total: list[Derivative] = [None] * sum(wanted)
    if any(moving := bodies.present(seed_tangents)):
        given = map(masks.dense, chosen(seed_tangents, moving))
        total = adjoint_p(
            steps, *args, *given, loop=loop, wanted=wanted, seeded=tuple(map(bool, spread(moving, seeded)))
        )
    if any(bodies.present(direction)):
        curvature = _tangent_loop(loop, args, direction, wanted)[1](spread(seeds, seeded))
        total = [*map(masks.add, total, chosen(curvature, wanted))]
    return adjoint_p(steps, *operands, loop=loop, wanted=wanted, seeded=seeded), total


def _linearize(
    differentiated: Sequence[bool], keep: Any, *operands: Array, loop: Graph, wanted: Flags, seeded: Flags
) -> Any:
    _, args, seeds = cut(bodies.kept(operands, differentiated, keep), 1, len(wanted))

    def pullback(gs: Sequence[Derivative]) -> list[Derivative]:
        to_seeds, to_args = _tangent_loop(loop, args, spread(gs, wanted), differentiated[1 : 1 + len(args)])
        return [None, *to_args(spread(seeds, seeded)), *chosen(to_seeds, seeded)]

    return adjoint_p(*operands, loop=loop, wanted=wanted, seeded=seeded), pullback


adjoint_p: Primitive = Primitive(
    "while.adjoint",
    lambda *args, **params: backend.run(adjoint_p, _interpret, args, params),
    shape=lambda *_, loop, wanted, seeded: chosen(loop.in_types, wanted),
    linearize=_linearize,
    jvp=_jvp,
    batch=lambda batched, *args, **params: one_by_one(adjoint_p, batched, args, params),
    multiple=True,
    nests=True,
)
