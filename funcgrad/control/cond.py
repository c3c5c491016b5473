"""`cond`: one of two branches, chosen when the program runs."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

import numpy as np

from funcgrad.control import bodies
from funcgrad.control.bodies import Body
from funcgrad.control.labels import with_shared_labels
from funcgrad.core import tree
from funcgrad.core.errors import ShapeError
from funcgrad.core.graph import Graph, derivation
from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, Tree, shape_of
from funcgrad.numpy.arrays.indexing import take
from funcgrad.numpy.arrays.operands import operand
from funcgrad.ops import masks
from funcgrad.ops.casts import cast, stop_gradient, strong
from funcgrad.ops.families import batch_size, common_dtype, types_of, with_batch
from funcgrad.ops.masks import Derivative
from funcgrad.transforms import effects, writes
from funcgrad.transforms.boundary import flatten_arrays, fresh
from funcgrad.transforms.effects import Run
from funcgrad.transforms.flat import spread
from funcgrad.transforms.printing import gate_positions
from funcgrad.transforms.public import public
from funcgrad.transforms.staging import derive

T = TypeVar("T")

OUT_OF_DOMAIN = ArithmeticError, IndexError, np.linalg.LinAlgError  # errors that an untaken branch may raise


def _linearize(wanted: Sequence[bool], keep: Any, *args: Array, if_true: Graph, if_false: Graph) -> Any:
    saved, flags = bodies.kept(args, wanted, keep), tuple(wanted[1:])

    def pullback(gs: Sequence[Derivative]) -> list[Derivative]:
        true, false = (bodies.pullback_graph(branch, flags, bodies.present(gs)) for branch in (if_true, if_false))
        seeds = [masks.dense(g) for g in gs if g is not None]
        return spread(cond_p(*saved, *seeds, if_true=true, if_false=false), wanted)

    return cond_p(*args, if_true=if_true, if_false=if_false), pullback


def _jvp(tangents: Sequence[Derivative], p: Array, *args: Array, if_true: Graph, if_false: Graph) -> Any:
    ins = bodies.present(tangents[1:])
    outs = bodies.either(bodies.affected(if_true, ins, True), bodies.affected(if_false, ins, True))
    true, false = (bodies.jvp_graph(branch, ins, outs) for branch in (if_true, if_false))
    return bodies.separate(
        cond_p(p, *bodies.with_tangents(args, tangents[1:], ins), if_true=true, if_false=false), outs
    )


def _select(p: Array, a: Array, b: Array) -> Array:
    """`a` for the examples where `p` holds, and `b` for the others."""
    return np.where(p.reshape(*p.shape, *(1,) * (a.ndim - 1)), a, b)


@derivation
def _masked_branch(branch: Graph, batched: tuple[bool, ...], size: int) -> tuple[Graph, Graph]:
    """Two graphs for a batched branch: one to run if any example takes it, and one that returns zeros if none does.

    Their first input is the mask of the examples that take it. The others are given the arguments of one that does, so
    the branch never sees values that its predicate excludes.
    """
    gates = gate_positions(branch)
    flags = tuple(flag or i in gates for i, flag in enumerate(batched))
    whole = bodies.batched_graph(branch, flags, (True,) * len(branch.outputs), size)

    def run(takes: Array, *args: Array) -> list[Array]:
        lender = np.argmax(takes)
        safe = [
            _select(takes, x, stop_gradient(take(x, lender, 0))) if flag else x
            for x, flag in zip(args, batched, strict=True)
        ]
        for i in gates:  # only the examples that take the branch print
            safe[i] = with_batch(args[i], batched[i], size) & takes.reshape(size, *(1,) * len(branch.in_types[i].shape))
        return whole(*safe)

    given = (of.stacked(size) if flag else of for of, flag in zip(branch.in_types, batched, strict=True))
    types = [*types_of([np.zeros(size, bool)]), *given]
    return derive(run, types), derive(lambda *_: [*map(masks.zeros, whole.out_types)], types)


def _batch(batched: Sequence[bool], p: Array, *args: Array, if_true: Graph, if_false: Graph) -> Any:
    ins, size = tuple(batched[1:]), batch_size(batched, (p, *args))
    if not batched[0]:
        outs = bodies.either(bodies.affected(if_true, ins, False), bodies.affected(if_false, ins, False))
        true, false = (bodies.batched_graph(branch, ins, outs, size) for branch in (if_true, if_false))
        return cond_p(p, *args, if_true=true, if_false=false), outs
    if not size:
        return [with_batch(masks.zeros(of), False, 0) for of in if_true.out_types], [True] * len(if_true.outputs)
    results = []
    for branch, takes in ((if_true, p), (if_false, np.logical_not(p))):
        run, skip = _masked_branch(branch, ins, size)
        results.append(cond_p(np.any(takes), takes, *args, if_true=run, if_false=skip))
    merged = [_select(p, a, b) for a, b in zip(*results, strict=True)]
    return merged, [True] * len(merged)


cond_p: Primitive = Primitive(
    "cond",
    lambda p, *args, if_true, if_false: fresh((if_true if p else if_false)(*args), args),
    shape=lambda *_, if_true, if_false: if_true.out_types,
    linearize=_linearize,
    jvp=_jvp,
    batch=_batch,
    lower=lambda e, p, *operands, if_true, if_false: e.cond(p, if_true, if_false, operands),
    multiple=True,
    nests=True,
)


def as_predicate(p: Any, what: str) -> Array:
    p = operand(p, what)
    if shape_of(p):
        raise ShapeError(f"{what} must be one boolean, but has shape {shape_of(p)}. Use np.any, np.all or np.where.")
    return cast(p, np.dtype(bool))


def _matched(true: Body, false: Body) -> list[Body]:
    """The branches with equal result types. A Python scalar takes on the other branch's dtype."""
    if true.out_def.labels or false.out_def.labels:
        true, false = with_shared_labels(true, false)
    if true.out_def != false.out_def:
        raise ShapeError(
            f"cond: one branch returns {true.out_def} and the other {false.out_def}. Return the same containers. A "
            "Python bool counts as structure, so write np.True_ for one that differs."
        )
    dtypes = [*map(common_dtype, true.out_types, false.out_types)]
    for i, (a, b, dtype) in enumerate(zip(true.out_types, false.out_types, dtypes, strict=True)):
        if a.shape != b.shape or any(of.dtype != dtype and not of.weak for of in (a, b)):
            raise ShapeError(
                f"cond: {true.out_def.name(i, 'the result')} is {a} if true, but {b} if false. Give both one shape "
                "and dtype, with np.zeros_like or astype."
            )
    return [body._replace(graph=bodies.with_dtypes(body.graph, dtypes)) for body in (true, false)]


@public
def cond(p: Array, if_true: Callable[..., T], if_false: Callable[..., T], *operands: Tree) -> T:
    """`if_true(*operands) if p else if_false(*operands)`, for a `p` that may be staged or batched.

    Both branches are staged. The one that is not taken never runs, so it cannot raise or leak a NaN.
    """
    p = as_predicate(p, "cond: the predicate")
    leaves, in_def = flatten_arrays(operands, "cond: the operands", enums=True)
    args = [*map(strong, leaves)]

    def staged(branch: Callable[..., Tree], certain: bool = False) -> Run[Body]:
        # Work on plain closed-over values is done while staging, and must not warn for a branch that may not run.
        with nullcontext() if certain else np.errstate(all="ignore"):
            run = bodies.stage_body(
                "cond", branch, in_def, types_of(leaves), lambda: leaves, capture=True, repeats=bodies.single_use
            )
        if writes.share_memory(leaves, run.result.written):
            writes.warn_of_sharing("cond")
        return run

    if is_traced(p):
        first, second = staged(if_true), staged(if_false)
        effects.refuse_conditional_writes(first, second)
        effects.refuse_conditional_writes(second, first)
        true, false = _matched(first.result, second.result)
        true_graph, false_graph, consts = bodies.sharing_consts(true, false)
        return tree.unflatten(true.out_def, cond_p(p, *consts, *args, if_true=true_graph, if_false=false_graph))
    chosen, other = (if_true, if_false) if p else (if_false, if_true)
    run = staged(chosen, certain=True)
    taken = run.result
    # The other branch is staged only to check its types and to give a Python scalar its dtype.
    if any(of.weak for of in taken.out_types) or ((reads := effects.glance(other)).is_exact() and not reads.writes):
        with suppress(*OUT_OF_DOMAIN):
            untaken = staged(other)
            effects.refuse_conditional_writes(untaken, run, untaken=True)
            taken = _matched(taken, untaken.result)[0] if p else _matched(untaken.result, taken)[1]
    return tree.unflatten(taken.out_def, fresh(taken.graph(*taken.consts, *args), [*taken.consts, *args]))
