"""Dependence through loops: step by step while the steps are known, and otherwise to a fixed point."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from funcgrad.control.bodies import cut
from funcgrad.control.imperative import accesses_sparsely
from funcgrad.core.graph import Graph, Node
from funcgrad.core.types import ArrayType
from funcgrad.sparsity import dependence as d
from funcgrad.sparsity.dependence import Value, independent, is_known, layered, moved, one_layer, pooled

_MAX_ROUNDS = 64  # towards a fixed point, after which a loop of unknown length counts as dense
_LONG = 64  # steps, after which a loop that indexes nothing is tried for a fixed point


def _is_same(a: Value, b: Value) -> bool:
    return a is b or (type(a) is type(b) and not is_known(a) and set(a) == set(b))


def _fixed_point(analysis: Any, body: Graph, fixed: Sequence[Value], carry: list[Value], rest: Sequence[Value]) -> Any:
    """The carry after any number of steps and the body's results on that, or None if it keeps spreading."""
    shapes, size = [of.shape for of in body.out_types[: len(carry)]], None
    for count in range(_MAX_ROUNDS):
        outs = analysis.run(body, [*fixed, *carry, *rest])
        carry, before = [*map(analysis.joined, carry, outs, shapes)], carry
        if all(map(_is_same, carry, before)):
            return carry, outs
        if count >= 2:  # new sets may equal old ones, which only listing them tells
            last, size = size, (d.listed(analysis.sets, carry, shapes).nnz, *map(is_known, carry))
            if size == last:
                return carry, outs
    return None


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
    if repeats and (found := _fixed_point(analysis, body, fixed, carry, [independent(of.shape) for of in row_types])):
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
        if steps == _LONG and not accesses_sparsely(body) and (found := _fixed_point(analysis, body, fixed, carry, ())):
            return [d.NOTHING, *found[0]]
        carry[:0] = fixed
        carry, steps = analysis.run(body, carry), steps + 1
    found = _fixed_point(analysis, body, fixed, carry, ())
    return [d.NOTHING, *found[0]] if found else [d.NOTHING, *analysis.densely(node, fixed + carry)[1:]]
