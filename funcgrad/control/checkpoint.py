"""`checkpoint`: keep a function's arguments for the backward pass, and compute the rest again."""

from collections.abc import Callable, Sequence
from typing import Any

from funcgrad.control import bodies
from funcgrad.core import tree
from funcgrad.core.graph import Graph
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array
from funcgrad.ops.casts import strong
from funcgrad.ops.families import batch_size, types_of
from funcgrad.ops.masks import Derivative
from funcgrad.transforms import boundary
from funcgrad.transforms.tape import vjp_flat


def _linearize(wanted: Sequence[bool], keep: Any, *args: Array, body: Graph) -> Any:
    saved = bodies.kept(args, wanted, keep)
    return checkpoint_p(*args, body=body), lambda gs: vjp_flat(body, saved, wanted)[2](gs)


def _jvp(tangents: Sequence[Derivative], *args: Array, body: Graph) -> Any:
    ins = bodies.present(tangents)
    outs = bodies.affected(body, ins, True)
    results = checkpoint_p(*bodies.with_tangents(args, tangents, ins), body=bodies.jvp_graph(body, ins, outs))
    return bodies.separate(results, outs)


def _batch(batched: Sequence[bool], *args: Array, body: Graph) -> Any:
    outs = bodies.affected(body, tuple(batched), False)
    return checkpoint_p(*args, body=bodies.batched_graph(body, tuple(batched), outs, batch_size(batched, args))), outs


checkpoint_p: Primitive = Primitive(
    "checkpoint",
    lambda *args, body: boundary.fresh(body(*args), args),
    shape=lambda *_, body: body.out_types,
    linearize=_linearize,
    jvp=_jvp,
    batch=_batch,
    lower=lambda e, *operands, body: e.inline(body, operands),
    multiple=True,
)


def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, whose intermediate values reverse mode computes again instead of keeping.

    `f` is staged, so Python's `if` cannot test its arguments, other than Python ints; it may close over traced values.
    """

    @boundary.wraps(f, "checkpoint")
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        leaves, in_def = boundary.flatten_arrays((args, kwargs), "checkpoint: the arguments")

        @boundary.wraps(f, "checkpoint")
        def call(*traced: Any) -> Any:
            # A Python int stays as it is, to serve as an axis or a count.
            mixed = (x if type(x) is int else t for x, t in zip(leaves, tree.leaves(traced), strict=True))
            inner, named = tree.unflatten(in_def, mixed)
            return f(*inner, **named)

        body = bodies.stage_body("checkpoint", call, in_def, types_of(leaves), lambda: leaves, capture=True)
        return tree.unflatten(body.out_def, checkpoint_p(*body.consts, *map(strong, leaves), body=body.graph))

    return checkpointed
