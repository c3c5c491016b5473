"""`while_loop` and `fori_loop`.

The `while` primitive takes `consts` and then the carries, and returns its number of steps before them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from funcgrad.control import backend, bodies
from funcgrad.control.adjoint import adjoint_p
from funcgrad.control.bodies import cut
from funcgrad.control.carries import stage_loop
from funcgrad.control.cond import as_predicate, cond_p
from funcgrad.control.imperative import accesses_sparsely, is_imperative
from funcgrad.control.scan import one_by_one, scan_p
from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError, ConvergenceError, Source, user_source
from funcgrad.core.graph import Graph, Node, Var, derivation
from funcgrad.core.lowering import Emitter, Lazy
from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, ArrayType, Tree, type_of
from funcgrad.numpy.arrays.operands import operand
from funcgrad.ops import masks
from funcgrad.ops.casts import cast
from funcgrad.ops.families import batch_size, with_batch
from funcgrad.ops.masks import Derivative
from funcgrad.transforms.boundary import flatten_arrays, fresh
from funcgrad.transforms.flat import spread
from funcgrad.transforms.public import public
from funcgrad.transforms.staging import derive

Carry = TypeVar("Carry")

_COUNT = ArrayType((), np.dtype(np.int64))


class Limit(NamedTuple):
    """A loop's maximum number of steps, with the message and the user's line for the error if it is exceeded."""

    steps: int
    message: str
    source: Source | None

    def refuse(self) -> None:
        raise ConvergenceError(self.message, self.source)

    def __repr__(self) -> str:
        return str(self.steps)


def _interpret(*args: Array, test: Graph, body: Graph, consts: int, limit: Limit | None) -> list[Array]:
    (fixed, carry), steps = cut(args, consts), 0
    while test(*fixed, *carry)[0]:
        if limit and steps == limit.steps:
            limit.refuse()
        carry, steps = body(*fixed, *carry), steps + 1
    return [np.int64(steps), *fresh(carry, args)]


@derivation
def _step_if(body: Graph, test: Graph, consts: int) -> Graph:
    """A step that leaves the carry alone once the test fails."""
    stay = derive(lambda *args: args[consts:], body.in_types)
    return derive(lambda *args: cond_p(*test(*args), *args, if_true=body, if_false=stay), body.in_types)


@derivation
def _alone(body: Graph, test: Graph, consts: int, limit: Limit | None) -> Graph:
    """The graph that holds only this loop, without its effects."""
    params = {"test": test.silent, "body": body.silent, "consts": consts, "limit": limit}
    inputs, outputs = tuple(map(Var, body.in_types)), tuple(map(Var, [_COUNT, *body.out_types]))
    return Graph(inputs, [Node(while_p, inputs, params, outputs, None)], outputs)


def _linearize(
    wanted: Sequence[bool], keep: Any, *args: Array, test: Graph, body: Graph, consts: int, limit: Limit | None
) -> Any:
    saved = bodies.kept(args, wanted, keep)
    steps, *outs = while_p(*args, test=test, body=body, consts=consts, limit=limit)

    def pullback(gs: Sequence[Derivative]) -> list[Derivative]:
        seeds = [masks.dense(g) for g in gs if g is not None]
        params = {"loop": _alone(body, test, consts, limit), "wanted": tuple(wanted), "seeded": bodies.present(gs)}
        return spread(adjoint_p(steps, *saved, *seeds, **params), wanted)

    return [steps, *outs], pullback


def _jvp(
    tangents: Sequence[Derivative], *args: Array, test: Graph, body: Graph, consts: int, limit: Limit | None
) -> Any:
    ins, outs = bodies.around_loop(body, bodies.present(tangents), consts, len(args) - consts, smoothly=True)
    results = while_p(
        *bodies.with_tangents(args, tangents, ins),
        test=bodies.jvp_graph(test, ins, (False,)),
        body=bodies.jvp_graph(body, ins, outs, accesses_sparsely(body)),
        consts=consts + sum(ins[:consts]),
        limit=limit,
    )
    return bodies.separate(results, (False, *outs))


@derivation
def _any_of(test: Graph) -> Graph:
    return derive(lambda *args: [np.any(test(*args)[0])], test.in_types)


def _batch(batched: Sequence[bool], *args: Array, test: Graph, body: Graph, consts: int, limit: Limit | None) -> Any:
    size, carries = batch_size(batched, args), len(args) - consts
    ins, outs = bodies.around_loop(body, batched, consts, carries, smoothly=False)
    (uneven,) = bodies.affected(test, ins, False)
    if is_imperative(body) or (uneven and accesses_sparsely(body)):
        return one_by_one(while_p, batched, args, {"test": test, "body": body, "consts": consts, "limit": limit})
    if uneven:  # the examples that have finished wait for the others
        body, outs = _step_if(body, test, consts), (True,) * carries
        ins = ins[:consts] + outs
    given = [with_batch(x, has, size) if needs else x for x, has, needs in zip(args, batched, ins, strict=True)]
    test, body = _any_of(bodies.batched_graph(test, ins, (uneven,), size)), bodies.batched_graph(body, ins, outs, size)
    steps, *results = while_p(*given, test=test, body=body, consts=consts, limit=limit)
    return [steps, *results], (False, *outs)


def _lower(e: Emitter, *operands: Lazy, test: Graph, body: Graph, consts: int, limit: Limit | None) -> list[Lazy]:
    fixed, init = cut(operands, consts)
    with e.loop(body, fixed, init) as loop:
        loop.stop_unless(*e.inline(test, [*loop.fixed, *loop.carry]))
        if limit:
            within = e.map(lambda m, steps: steps < limit.steps, np.dtype(bool), loop.index)
            e.require(within, limit.refuse, limit.message)
        loop.advance(loop.step())
    return [loop.steps, *loop.last]


while_p: Primitive = Primitive(
    "while",
    lambda *args, **params: backend.run(while_p, _interpret, args, params),
    shape=lambda *_, body, **__: [_COUNT, *body.out_types],
    linearize=_linearize,
    jvp=_jvp,
    batch=_batch,
    lower=_lower,
    multiple=True,
    nests=True,
)


def _rotated(test: Graph, body: Graph, consts: int) -> tuple[Graph, Graph]:
    """Rotate the loop: the body computes the test into an extra carry, so that transforms never repeat its prints."""

    def step(*args: Array) -> list[Array]:
        carry = body(*args[:-1])
        return [*carry, *test(*args[:consts], *carry)]

    types = [*body.in_types, *test.out_types]
    return derive(lambda *args: args[-1:], types), derive(step, types)


def run_while(
    name: str, test: Callable[[Tree], Array], step: Callable[[Tree], Tree], init: Tree, limit: Limit | None
) -> Tree:
    body, carry = stage_loop(name, step, (init,), (), list)
    leaves = flatten_arrays(init, name)[0]
    weak = [of.weak and was.weak for of, was in zip(body.out_types, map(type_of, leaves), strict=True)]
    types = [type_of(x)._replace(weak=flag) for x, flag in zip(carry, weak, strict=True)]
    in_def = tree.flatten((init,))[1]._replace(labels=body.out_def.labels)
    predicate = bodies.stage_body(
        name, lambda c: as_predicate(test(c), f"{name}: the test"), in_def, types, lambda: carry
    ).result
    test_graph, body_graph, consts = bodies.sharing_consts(predicate, body)
    if test_graph.effects:
        carry = [*carry, *test_graph(*consts, *carry)]
        test_graph, body_graph = _rotated(test_graph, body_graph, len(consts))
    _, *results = while_p(*consts, *carry, test=test_graph, body=body_graph, consts=len(consts), limit=limit)
    return tree.unflatten(body.out_def, results[: len(body.out_types)])


def step_limit(name: str, max_steps: Any, message: str) -> Limit:
    if is_traced(max_steps) or not isinstance(max_steps, int | np.integer) or max_steps < 0:
        raise ArgumentError(f"{name}: max_steps must be a plain integer that is not negative, but is {max_steps!r}.")
    return Limit(int(max_steps), message, user_source())


@public
def while_loop(
    test: Callable[[Carry], Array], body: Callable[[Carry], Carry], init: Carry, max_steps: int | None = None
) -> Carry:
    """`while test(carry): carry = body(carry)` from `init`, traced once and compiled. It returns the last carry.

    Running past `max_steps` raises `ConvergenceError`.
    """
    message = f"while_loop was still running after max_steps={max_steps}. Raise max_steps, or check the loop's test."
    return run_while(
        "while_loop", test, body, init, None if max_steps is None else step_limit("while_loop", max_steps, message)
    )


@derivation
def _counted(step: Graph) -> tuple[Graph, Graph]:
    """The test and body of a counting loop. Their inputs are the upper bound, then `step`'s, ending in the index."""
    types = [_COUNT, *step.in_types]
    test = derive(lambda stop, *args: [args[-1] < stop], types)
    return test, derive(lambda _, *args: [*step(*args), args[-1] + 1], types)


@public
def fori_loop(lo: Array, hi: Array, body: Callable[[Array, Carry], Carry], init: Carry) -> Carry:
    """`for i in range(lo, hi): carry = body(i, carry)`, traced once and compiled. The bounds may be traced.

    The carry starts as `init`, and the last one is returned. `i` is traced, so read a plain table with
    `fg.numpy.take(table, i)`.
    """
    lo, hi = operand(lo), operand(hi)
    if any(of.shape or of.dtype.kind not in "iu" for of in (type_of(lo), type_of(hi))):
        raise ArgumentError(f"fori_loop needs integer bounds, but got {type_of(lo)} and {type_of(hi)}.")

    start, stop = cast(lo, _COUNT.dtype), cast(hi, _COUNT.dtype)
    index = _COUNT._replace(weak=True)  # it acts as a Python int does
    step, carry = stage_loop("fori_loop", lambda c, i: body(i, c), (init, start), [index], lambda: [start])
    args, consts = [stop, *step.consts, *carry, start], 1 + len(step.consts)
    test, counting = _counted(step.graph)
    if is_traced(lo) or is_traced(hi):
        _, *results = while_p(*args, test=test, body=counting, consts=consts, limit=None)
    else:
        length = max(int(hi) - int(lo), 0)
        results = scan_p(
            *args, body=counting, consts=consts, carries=len(carry) + 1, sums=0, length=length, reverse=False
        )
    return tree.unflatten(step.out_def, results[:-1])
