"""`cond` and `switch`: one of several branches, chosen when the program runs."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

import numpy as np

from funcgrad.control import bodies
from funcgrad.control.bodies import Body
from funcgrad.control.labels import with_shared_labels
from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError, ShapeError
from funcgrad.core.graph import Graph, derivation
from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, Tree, shape_of, type_of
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


def _matched(name: str, branches: Mapping[str, Body]) -> dict[str, Body]:
    """The branches, each under its description, with equal result types. A Python scalar takes on the others' dtype."""
    if any(body.out_def.labels for body in branches.values()):
        branches = dict(zip(branches, with_shared_labels(name, *branches.values()), strict=True))
    first, *others = branches.values()
    for other in others:
        if first.out_def != other.out_def:
            raise ShapeError(
                f"{name}: one branch returns {first.out_def} and the other {other.out_def}. Return the same "
                "containers. A Python bool counts as structure, so write np.True_ for one that differs."
            )
    columns = [*zip(*(body.out_types for body in branches.values()), strict=True)]
    dtypes = [common_dtype(*types) for types in columns]
    for i, (types, dtype) in enumerate(zip(columns, dtypes, strict=True)):
        if any(of.shape != types[0].shape or (of.dtype != dtype and not of.weak) for of in types):
            *some, last = (f"{of} {when}" for of, when in zip(types, branches, strict=True))
            raise ShapeError(
                f"{name}: {first.out_def.name(i, 'the result')} is {', '.join(some)}, but {last}. Give them one shape "
                "and dtype, with np.zeros_like or astype."
            )
    return {when: body._replace(graph=bodies.with_dtypes(body.graph, dtypes)) for when, body in branches.items()}


def _bisected(index: Array, first: int, branches: Sequence[Body], args: Sequence[Array]) -> list[Array]:
    """Run the branch of this index, where they are numbered from `first`, as a balanced tree of conds."""
    if len(branches) == 1:
        return fresh(branches[0].graph(*branches[0].consts, *args), [*branches[0].consts, *args])

    def half(start: int, part: Sequence[Body]) -> Body:
        if len(part) == 1:
            return part[0]

        def run(index: Array, *rest: Array) -> list[Array]:
            *consts, inner = bodies.cut(rest, *(len(body.consts) for body in part))
            return _bisected(index, start, [b._replace(consts=[*c]) for b, c in zip(part, consts, strict=True)], inner)

        consts = [index, *(x for body in part for x in body.consts)]
        return part[0]._replace(graph=derive(run, types_of([*consts, *args])), consts=consts)

    middle = len(branches) // 2
    low, high, consts = bodies.sharing_consts(half(first, branches[:middle]), half(first + middle, branches[middle:]))
    is_low = index if index.dtype == bool else index < first + middle
    return cond_p(is_low, *consts, *args, if_true=low, if_false=high)


def _branch(name: str, index: Array, branches: Mapping[str, Callable[..., T]], operands: Tree) -> T:
    """Run one of the branches. A boolean `index` chooses the first of two if it is true."""
    leaves, in_def = flatten_arrays(operands, f"{name}: the operands", enums=True)
    args = [*map(strong, leaves)]

    def staged(branch: Callable[..., Tree], certain: bool = False) -> Run[Body]:
        # Work on plain closed-over values is done while staging, and must not warn for a branch that may not run.
        with nullcontext() if certain else np.errstate(all="ignore"):
            run = bodies.stage_body(
                name, branch, in_def, types_of(leaves), lambda: leaves, capture=True, repeats=bodies.single_use
            )
        if writes.share_memory(leaves, run.result.written):
            writes.warn_of_sharing(name)
        return run

    if is_traced(index):
        runs = {when: staged(branch) for when, branch in branches.items()}
        for run, other in itertools.permutations(runs.values(), 2):
            effects.refuse_conditional_writes(run, other)
        matched = [*_matched(name, {when: run.result for when, run in runs.items()}).values()]
        return tree.unflatten(matched[0].out_def, _bisected(index, 0, matched, args))
    chosen = [*branches][int(not index) if index.dtype == bool else min(max(int(index), 0), len(branches) - 1)]
    run = staged(branches[chosen], certain=True)
    results, weak = {}, any(of.weak for of in run.result.out_types)
    # The other branches are staged only to check their types and to give a Python scalar its dtype.
    for when, branch in branches.items():
        if when == chosen:
            results[when] = run.result
        elif weak or ((reads := effects.glance(branch)).is_exact() and not reads.writes):
            with suppress(*OUT_OF_DOMAIN):
                effects.refuse_conditional_writes(untaken := staged(branch), run, untaken=True)
                results[when] = untaken.result
    taken = _matched(name, results)[chosen]
    return tree.unflatten(taken.out_def, _bisected(index, 0, [taken], args))


@public
def cond(p: Array, if_true: Callable[..., T], if_false: Callable[..., T], *operands: Tree) -> T:
    """`if_true(*operands) if p else if_false(*operands)`, for a `p` that may be staged or batched.

    Both branches are staged. The one that is not taken never runs, so it cannot raise or leak a NaN.
    """
    p = as_predicate(p, "cond: the predicate")
    return _branch("cond", p if is_traced(p) else np.bool_(p), {"if true": if_true, "if false": if_false}, operands)


@public
def switch(index: Array, branches: Sequence[Callable[..., T]], *operands: Tree) -> T:
    """`branches[index](*operands)`, for an `index` that may be staged or batched. It is clamped to their range.

    The branches are staged as those of `cond` are, and must return the same shapes and dtypes.
    """
    index = strong(operand(index, "switch: the index"))
    if index.shape or index.dtype.kind not in "iu":
        raise ArgumentError(f"switch needs one integer as its index, but got {type_of(index)}. For a boolean use cond.")
    if not isinstance(branches, Sequence) or not branches or not all(map(callable, branches)):
        raise ArgumentError(f"switch needs a list of one or more functions, but got {branches!r}.")
    return _branch("switch", index, {f"in branch {i}": branch for i, branch in enumerate(branches)}, operands)
