"""`checkpoint`: keep a function's arguments for the backward pass, and compute the rest again."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from funcgrad.control import bodies, generator_arguments, streams
from funcgrad.control.calls import call_primitive, interpret
from funcgrad.core import tree
from funcgrad.core.graph import Graph
from funcgrad.core.types import Array
from funcgrad.ops.casts import strong
from funcgrad.ops.families import types_of
from funcgrad.transforms import boundary, effects, writes
from funcgrad.transforms.public import public
from funcgrad.transforms.wrappers import wraps

P = ParamSpec("P")
T = TypeVar("T")


def _linearize(wanted: Sequence[bool], keep: Any, *args: Array, body: Graph) -> Any:
    saved = bodies.kept(args, wanted, keep)
    return checkpoint_p(*args, body=body), lambda gs: bodies.rerun_pullback(body, saved, wanted)(gs)


# Native code would otherwise share the work with the backward pass, and so keep what it is meant to drop.
checkpoint_p = call_primitive(
    "checkpoint", interpret, _linearize, lambda e, *operands, body: e.inline(body, e.fenced(operands))
)


def checkpoint(f: Callable[P, T]) -> Callable[P, T]:
    """`f`, whose intermediate values reverse mode computes again instead of keeping.

    `f` is staged, so Python's `if` cannot test its arguments, other than Python ints; it may close over traced values.
    """

    @wraps(f, "checkpoint")
    @public
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        given, generators = generator_arguments.taken_out((args, kwargs))
        leaves, in_def = boundary.flatten_arrays(given, "checkpoint: the arguments", enums=True)
        in_def = generator_arguments.put_back(in_def, generators)

        def prepare(tracers: Sequence[Array]) -> list[Any]:
            """A Python int stays as it is, to serve as an axis or a count."""
            return [x if type(x) is int else tracer for x, tracer in zip(leaves, tracers, strict=True)]

        call = wraps(f, "checkpoint")(lambda inner, named: f(*inner, **named))
        body = bodies.stage_body(
            "checkpoint", call, in_def, types_of(leaves), lambda: leaves, True, prepare, repeats=bodies.single_use
        ).result
        if writes.share_memory(leaves, body.written):
            writes.warn_of_sharing("checkpoint")
        results = checkpoint_p(*body.consts, *map(strong, leaves), body=body.graph)
        if not streams.advance(body.links, body.consts, results):
            effects.refuse_draws("checkpoint")
        return tree.unflatten(body.out_def, results[: body.out_def.num_leaves])

    return checkpointed
