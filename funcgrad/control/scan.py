"""`scan`: a loop of known length, whose derivatives are scans too.

The primitive takes `consts`, `carries` and then xs. It returns the last carries, `sums` results
that are added up over the steps, and then stacked ys.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from funcgrad.control import backend, bodies
from funcgrad.control.bodies import cut
from funcgrad.control.carries import stage_loop
from funcgrad.control.checkpoint import checkpoint_p
from funcgrad.control.imperative import is_imperative
from funcgrad.control.reversal import reversal
from funcgrad.core import placement, tree
from funcgrad.core.errors import ShapeError
from funcgrad.core.graph import Graph, derivation
from funcgrad.core.lowering import Emitter, Lazy
from funcgrad.core.primitive import Primitive, registry
from funcgrad.core.tracer import example_of, is_traced
from funcgrad.core.types import Array, ArrayType, Params, Tree, shape_of
from funcgrad.ops import indexing, masks
from funcgrad.ops.casts import strong
from funcgrad.ops.families import batch_size, types_of, with_batch
from funcgrad.ops.masks import Derivative
from funcgrad.transforms.boundary import flatten_arrays, fresh
from funcgrad.transforms.flat import chosen
from funcgrad.transforms.public import public
from funcgrad.transforms.staging import derive
from funcgrad.transforms.tape import vjp_flat

Carry = TypeVar("Carry")


def _shape(*_: Any, body: Graph, carries: int, sums: int, length: int, **__: Any) -> list[ArrayType]:
    return [of if i < carries + sums else of.stacked(length) for i, of in enumerate(body.out_types)]


def _interpret(*args: Array, body: Graph, consts: int, carries: int, sums: int, length: int, reverse: bool) -> list:
    fixed, carry, xs = cut(args, consts, carries)
    types = _shape(body=body, carries=carries, sums=sums, length=length)
    anchor = next(filter(is_traced, args), None)  # a wrapped external array
    _, totals, ys = cut([placement.colocated(masks.zeros(of), anchor) for of in types], carries, sums)
    totals, ys = [*totals], [y.copy() for y in ys]
    for t in range(length)[:: -1 if reverse else 1]:
        carry, terms, rows = cut(body(*fixed, *carry, *(x[t] for x in xs)), carries, sums)
        totals = [*map(operator.add, totals, terms)]
        for y, row in zip(ys, rows, strict=True):
            y[t] = row
    return fresh([x if x.shape else x[()] for x in (*carry, *totals, *ys)], args)


def _runner(reverse: bool, **params: Any) -> backend.Runner:
    return backend.Runner(scan_p, **params, reverse=reverse)


_DIRECTIONS = functools.partial(_runner, False), functools.partial(_runner, True)


@derivation
def _as_while(body: Graph, consts: int, carries: int, sums: int, length: int, reverse: bool) -> tuple[Graph, Graph]:
    """The test and the body. They take the consts, the xs, the count of steps, the carries, the sums and the ys."""
    fixed, _, rows = cut(body.in_types, consts, carries)
    state = _shape(body=body, carries=carries, sums=sums, length=length)
    types = [*fixed, *(of.stacked(length) for of in rows), ArrayType((), np.dtype(np.int64)), *state]

    def step(*args: Array) -> list[Array]:
        fixed, xs, (count,), carry, totals, ys = cut(args, consts, len(rows), 1, carries, sums)
        t = length - 1 - count if reverse else count
        carry, terms, parts = cut(body(*fixed, *carry, *(indexing.getitem(x, t, index=()) for x in xs)), carries, sums)
        ys = [indexing.setitem(y, part, t, index=()) for y, part in zip(ys, parts, strict=True)]
        return [count + 1, *carry, *map(operator.add, totals, terms), *ys]

    return derive(lambda *args: [args[consts + len(rows)] < length], types), derive(step, types)


def as_while(*args: Array, body: Graph, consts: int, carries: int, sums: int, length: int, reverse: bool) -> list:
    """The same scan as a `while` loop, which indexes the xs and carries the sums and the ys."""
    fixed, carry, xs = cut(args, consts, carries)
    test, step = _as_while(body, consts, carries, sums, length, reverse)
    operands = *fixed, *xs, np.int64(0), *carry, *map(masks.zeros, step.out_types[1 + carries :])
    return registry["while"](*operands, test=test, body=step, consts=consts + len(xs), limit=None)[2:]


def one_by_one(primitive: Primitive, batched: Sequence[bool], args: Sequence[Array], params: Params) -> Any:
    """A batch rule that runs the examples separately, as a scan without a carry."""
    fixed = [strong(x) for x, flag in zip(args, batched, strict=True) if not flag]
    xs = chosen(args, batched)

    def example(*given: Array) -> list[Array]:
        shared, own = map(iter, cut(given, len(fixed)))
        return primitive(*(next(own if flag else shared) for flag in batched), **params)

    body = derive(example, [*types_of(fixed), *(of.unstacked() for of in types_of(xs))])
    counts = {"consts": len(fixed), "carries": 0, "sums": 0, "length": batch_size(batched, args)}
    return scan_p(*fixed, *xs, body=body, reverse=False, **counts), [True] * len(body.outputs)


def _linearize(
    wanted: Sequence[bool],
    keep: Any,
    *args: Array,
    body: Graph,
    consts: int,
    carries: int,
    sums: int,
    length: int,
    reverse: bool,
) -> Any:
    if carries and is_imperative(body):
        counts = {"consts": consts, "carries": carries, "sums": sums, "length": length}
        loop = functools.partial(as_while, body=body, reverse=reverse, **counts)
        results, _, pullback = vjp_flat(loop, bodies.kept(args, wanted, keep), wanted, once=False)
        return results, pullback
    plan = reversal(body, tuple(wanted), consts, carries, sums, _DIRECTIONS[::-1] if reverse else _DIRECTIONS)
    return plan.linearize(wanted, keep, args, length)


def _jvp(
    tangents: Sequence[Derivative], *args: Array, body: Graph, consts: int, carries: int, sums: int, **params: Any
) -> Any:
    ins, outs = bodies.around_loop(body, bodies.present(tangents), consts, carries, smoothly=True)
    results = scan_p(
        *bodies.with_tangents(args, tangents, ins),
        body=bodies.jvp_graph(body, ins, outs, is_imperative(body)),
        consts=consts + sum(ins[:consts]),
        carries=carries + sum(outs[:carries]),
        sums=sums + sum(outs[carries : carries + sums]),
        **params,
    )
    return bodies.separate(results, outs)


def _batch(
    batched: Sequence[bool], *args: Array, body: Graph, consts: int, carries: int, sums: int, **params: Any
) -> Any:
    if is_imperative(body):
        counts = {"consts": consts, "carries": carries, "sums": sums}
        return one_by_one(scan_p, batched, args, {"body": body, **counts, **params})
    size = batch_size(batched, args)
    ins, outs = bodies.around_loop(body, batched, consts, carries, smoothly=False)

    def swapped(values: Sequence[Array], flags: Sequence[bool], first: int) -> list[Array]:
        """Time comes first inside the loop, and the batch outside it."""
        return [np.swapaxes(x, 0, 1) if flags[i] and i >= first else x for i, x in enumerate(values)]

    spread = [with_batch(x, has, size) if needs else x for x, has, needs in zip(args, batched, ins, strict=True)]
    body = bodies.batched_graph(body, ins, outs, size)
    results = scan_p(
        *swapped(spread, ins, consts + carries), body=body, consts=consts, carries=carries, sums=sums, **params
    )
    return swapped(results, outs, carries + sums), outs


def _lower(
    e: Emitter, *operands: Lazy, body: Graph, consts: int, carries: int, sums: int, length: int, reverse: bool
) -> list[Lazy]:
    ys = [e.empty(of.stacked(length)) for of in body.out_types[carries + sums :]]
    return [*e.scan(body, [*cut(operands, consts, carries), ys], length, reverse), *ys]


scan_p: Primitive = Primitive(
    "scan",
    lambda *args, **params: backend.run(scan_p, _interpret, args, params),
    shape=_shape,
    linearize=_linearize,
    jvp=_jvp,
    batch=_batch,
    lower=_lower,
    multiple=True,
    nests=True,
)


@derivation
def _segment(body: Graph, consts: int, carries: int, length: int, reverse: bool) -> Graph:
    """`length` steps as one, which keeps only its arguments for the backward pass."""
    types = [of if i < consts + carries else of.stacked(length) for i, of in enumerate(body.in_types)]
    params = {"consts": consts, "carries": carries, "sums": 0, "length": length, "reverse": reverse}
    steps = derive(lambda *args: scan_p(*args, body=body, **params), types)
    return derive(lambda *args: checkpoint_p(*args, body=steps), types)


def _segmented(
    body: Graph, fixed: list[Array], carry: Sequence[Array], xs: list[Array], length: int, reverse: bool
) -> list:
    """A scan of about √length checkpointed segments, then a plain one over any steps that are left."""
    root = math.isqrt(length)
    # A divisor leaves no steps over, so that xs and ys need no copy.
    size = next((n for n in range(root, root // 2, -1) if length % n == 0), root)
    count, left = divmod(length, size)
    params = {"consts": len(fixed), "carries": len(carry), "sums": 0, "reverse": reverse}
    main, rest = (slice(left, None), slice(left)) if reverse else (slice(length - left), slice(length - left, None))
    segments = [(x[main] if left else x).reshape(count, size, *x.shape[1:]) for x in xs]
    segment = _segment(body, len(fixed), len(carry), size, reverse)
    carry, ys = cut(scan_p(*fixed, *carry, *segments, body=segment, length=count, **params), len(carry))
    ys = [y.reshape(count * size, *y.shape[2:]) for y in ys]
    if left:
        carry, more = cut(scan_p(*fixed, *carry, *(x[rest] for x in xs), body=body, length=left, **params), len(carry))
        ys = [np.concatenate(pair[:: -1 if reverse else 1]) for pair in zip(ys, more, strict=True)]
    return [*carry, *ys]


def _length(xs: Sequence[Array], treedef: tree.TreeDef, length: int | None) -> int:
    lengths = {treedef.name(i, "xs"): shape_of(x)[0] if shape_of(x) else "no axis" for i, x in enumerate(xs)}
    if length is not None:
        lengths["length"] = operator.index(length)
    found = set(lengths.values())
    if len(found) != 1 or not isinstance(steps := found.pop(), int) or steps < 0:
        given = ", ".join(f"{name}: {n}" for name, n in lengths.items()) or "nothing"
        raise ShapeError(
            f"scan needs one number of steps, but got {given}. Give every leaf of xs the same leading axis, or pass "
            "length= when there is no xs. A list is a tree of leaves, so make np.array of a list of steps."
        )
    return steps


@public
def scan(
    f: Callable[[Carry, Tree], tuple[Carry, Tree]],
    init: Carry,
    xs: Tree = None,
    length: int | None = None,
    reverse: bool = False,
    checkpoint: bool = False,
) -> tuple[Carry, Tree]:
    """Run `carry, y = f(carry, x)` along the leading axis of `xs`, and return the last carry and the stacked ys.

    Args:
        f: the body. It is traced and compiled, not unrolled, and may close over traced values.
        init: the first carry, a tree whose structure, shapes and dtypes `f` must keep.
        xs: a tree of arrays that share their leading axis, or None.
        length: the number of steps, which is needed only without `xs`.
        reverse: run from the last row to the first. `ys[t]` still belongs to `xs[t]`.
        checkpoint: reverse mode keeps O(√length) carries, and runs the steps between them again.
    """
    leaves, xs_def = flatten_arrays(xs, "scan: xs")
    steps = _length(leaves, xs_def, length)

    def first_row() -> list[Array]:
        return [
            example[-1 if reverse else 0] if steps and (example := example_of(x)) is not None else None for x in leaves
        ]

    body, carry = stage_loop("scan", f, (init, xs), [of.unstacked() for of in types_of(leaves)], first_row, pair=True)
    if checkpoint and steps > 1:
        results = _segmented(body.graph, body.consts, carry, leaves, steps, bool(reverse))
    else:
        counts = {"consts": len(body.consts), "carries": len(carry), "sums": 0}
        results = scan_p(*body.consts, *carry, *leaves, body=body.graph, length=steps, reverse=bool(reverse), **counts)
    last, ys = tree.unflatten(body.out_def, results)
    return last, ys
