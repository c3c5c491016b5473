"""Dependence through loops: step by step while the steps are known, and otherwise to a fixed point."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from funcgrad.control.bodies import cut
from funcgrad.control.imperative import accesses_sparsely, index_arrays
from funcgrad.core.graph import Graph, Node, dependents, derivation
from funcgrad.core.types import ArrayType
from funcgrad.sparsity import dependence as d
from funcgrad.sparsity.dependence import Value, independent, is_known, layered, moved, one_layer, pooled

_MAX_ROUNDS = 64  # towards a fixed point, after which a loop of unknown length counts as dense
_LONG = 64  # steps, after which a loop that indexes nothing is tried for a fixed point


def _is_same(a: Value, b: Value) -> bool:
    return a is b or (type(a) is type(b) and not is_known(a) and set(a) == set(b))


def _owned(analysis: Any, carry: Sequence[Value], body: Graph) -> list[Value]:
    """The carry, with arrays of floats that all the steps can share."""
    return [
        x if analysis.writes.is_shared(x) or not (of.shape and of.inexact) else {} if is_known(x) else dict(x)
        for x, of in zip(carry, body.out_types, strict=False)
    ]


def _fixed_point(analysis: Any, body: Graph, fixed: Sequence[Value], carry: list[Value], rest: Sequence[Value]) -> Any:
    """The carry after any number of steps and the body's results on that, or None if it keeps spreading."""
    shapes, size = [of.shape for of in body.out_types[: len(carry)]], None
    sets, log = analysis.sets, analysis.writes.log
    first, start = len(sets), len(log)
    carry[:] = _owned(analysis, carry, body)
    with analysis.writes.sharing(carry):
        for count in range(_MAX_ROUNDS):
            del log[start:]
            if (outs := analysis.attempt(body, [*fixed, *carry, *rest])) is None:
                return carry, [independent(of.shape) for of in body.out_types]
            carry, before = [*map(analysis.joined, carry, outs, shapes)], carry
            if len(log) == start and all(map(_is_same, carry, before)):
                return carry, outs
            if 0 < count < 4 or count % 8 == 7:  # new sets may equal old ones, which only looking into them tells
                shared = [*map(analysis.writes.is_shared, carry)]
                pairs = zip(carry, shapes, shared, strict=True)
                own = [one_layer(sets, x, shape) for x, shape, logged in pairs if d.varies(x) and not logged]
                last, size = size, (sets.extent([*own, *log[start:]], first), shared, *map(is_known, carry))
                if size == last:
                    return carry, outs
    return None


@derivation
def _indexes_with(body: Graph, counters: tuple[int, ...]) -> bool:
    """Whether these inputs of a loop's body may decide where it reads or writes."""
    moving = {var for var in dependents(body.nodes, [body.inputs[i] for i in counters]) if var.type.dtype.kind in "iu"}
    return any(
        not moving.isdisjoint(node.inputs if any(map(accesses_sparsely, node.subgraphs())) else index_arrays(node))
        for node in body.nodes
    )


def _is_walking(body: Graph, carry: Sequence[Value]) -> bool:
    """Whether a known counter moves along an array, which a fixed point would take to be read or written anywhere."""
    own = enumerate(zip(carry, body.out_types, strict=True), len(body.inputs) - len(carry))
    counters = tuple(i for i, (x, of) in own if is_known(x) and of.dtype.kind in "iu")
    return any(of.inexact for of in body.out_types) and _indexes_with(body, counters)


def _until_break(analysis: Any, node: Node, fixed: list[Value], carry: list[Value]) -> list[Value] | None:
    """The carry of a loop that may end after any step, or None if it keeps spreading."""
    test, body = node.params["test"], node.params["body"]
    shapes = [of.shape for of in body.out_types]
    ends = carry[:] = _owned(analysis, carry, body)
    with analysis.writes.sharing(carry):
        for _ in range(_LONG + 4 * max(math.prod(of.shape) for of in body.in_types)):
            if not _is_walking(body, carry):
                break
            if (carry := analysis.attempt(body, fixed + carry)) is None:
                return ends
            ends = [*map(analysis.joined, ends, carry, shapes)]
            if not (going := analysis.attempt(test, fixed + carry)) or (is_known(going[0]) and not going[0]):
                return ends
        found = _fixed_point(analysis, body, fixed, carry, ())
    return found and [*map(analysis.joined, ends, found[0], shapes)]


def _row(x: Value, t: int, of: ArrayType, length: int) -> Value:
    return x[t] if is_known(x) else moved(lambda layer: layer[t], x, (length, *of.shape), of.shape)


def _stacked(analysis: Any, rows: Sequence[Value], of: ArrayType) -> Value:
    if all(map(is_known, rows)):
        return np.array(rows, of.dtype).reshape(len(rows), *of.shape)
    return layered([np.stack([one_layer(analysis.sets, row, of.shape) for row in rows])], (len(rows), *of.shape))


def scan(analysis: Any, node: Node, args: list[Value]) -> list[Value]:
    body, consts, carries, sums, length = (node.params[x] for x in ("body", "consts", "carries", "sums", "length"))
    fixed, carry, xs = map(list, cut(args, consts, carries))
    args.clear()
    types, row_types = body.out_types, body.in_types[consts + carries :]
    repeats = length > _LONG and carries and not accesses_sparsely(body) and not any(map(d.varies, xs))
    rows = [independent(of.shape) for of in row_types]
    if repeats and (found := _fixed_point(analysis, body, fixed, [*carry], rows)):
        others = zip(found[1][carries:], node.outputs[carries:], strict=True)
        return [*found[0], *(pooled(analysis.sets, [x], var.type.shape) for x, var in others)]
    totals, ys = [independent(of.shape) for of in types[carries : carries + sums]], []
    order = -1 if node.params["reverse"] else 1
    for t in range(length)[::order]:
        carry[:0] = fixed
        carry += [_row(x, t, of, length) for x, of in zip(xs, row_types, strict=True)]
        carry = analysis.run(body, carry)
        for i in range(sums):
            totals[i] = pooled(analysis.sets, [totals[i], carry[carries + i]], types[carries + i].shape)
        ys.append(carry[carries + sums :])
        del carry[carries:]
    stacked = (_stacked(analysis, [y[i] for y in ys[::order]], of) for i, of in enumerate(types[carries + sums :]))
    return [*carry, *totals, *stacked]


def repeat(analysis: Any, node: Node, args: list[Value]) -> list[Value]:
    test, body, steps = node.params["test"], node.params["body"], 0
    fixed, carry = map(list, cut(args, node.params["consts"]))
    args.clear()
    while is_known(going := analysis.run(test, fixed + carry)[0]):
        if not going:
            return [np.int64(steps), *carry]
        repeats = steps == _LONG and not accesses_sparsely(body)
        if repeats and (found := _fixed_point(analysis, body, fixed, [*carry], ())):
            return [d.NOTHING, *found[0]]
        carry[:0] = fixed
        carry, steps = analysis.run(body, carry), steps + 1
    return [d.NOTHING, *(_until_break(analysis, node, fixed, carry) or analysis.gave_up(node, fixed + carry)[1:])]
