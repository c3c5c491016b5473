"""Factorisations and solves of stacks of matrices: their working memory, and how threads share them.

They compute in float64 whatever the dtype, as NumPy does.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from funcgrad.compiler.cpu import triangles
from funcgrad.compiler.cpu.maths import NoLowering
from funcgrad.compiler.cpu.triangles import DIVIDE, STRIP, UNIT
from funcgrad.compiler.ir.arrays import Constant, Lazy, View, size_of
from funcgrad.compiler.ir.llvm import BOOL, F64, I32, I64, Function, Value
from funcgrad.compiler.ir.plan import Native
from funcgrad.compiler.lowering.loops import Loops
from funcgrad.compiler.runtime import gufuncs
from funcgrad.core.errors import blame
from funcgrad.core.types import ArrayType, Shape

_GRAIN = 1 << 14  # the fewest instructions for which another thread pays
_LAPACK_ALONE = 64  # rows, beyond which LAPACK starts threads of its own


def _lanes(e: Loops) -> int:
    return max(4, e.target.lanes(F64))


def _transposed(e: Loops, x: Lazy) -> Any:
    rank = len(x.shape)
    return e.transpose(x, (*range(rank - 2), rank - 1, rank - 2))


def _flat(e: Loops, x: Lazy, stack: Shape, rank: int = 2) -> View:
    """`x` in memory, broadcast to a stack that is then one axis. `rank` counts its other axes."""
    own = x.shape[len(x.shape) - rank :]
    return e.materialise(e.reshape(e.broadcast(e.materialise(x), stack + own), (math.prod(stack), *own)))


def _padded(e: Loops, x: Lazy) -> View:
    """A float64 copy to work on. Each row is followed by zeros, up to a whole number of vectors."""
    columns = x.shape[-1]
    stride = columns + -columns % _lanes(e)
    stride += _lanes(e) * (stride % 64 == 0)  # or the rows of a strip would evict each other from the cache
    zeros = Constant.of(0, F64, (*x.shape[:-1], stride - columns))
    whole = e.copy(e.concatenate([e.cast(x, F64), zeros], len(x.shape) - 1))
    return e.index(whole, (..., slice(columns)))


def _each(
    e: Loops, title: str, write: Callable[..., None], views: list[View], outs: int, work: int, parts: int = 1
) -> None:
    """Emit `write(f, part, *pointers)` for each part of each matrix. The first `outs` of the flat views are written."""
    count = views[0].shape[0] * parts
    tasks = min(e.target.tasks(count * work, _GRAIN), count)

    def task(f: Function, number: Value, pointers: Sequence[Value], scalars: Sequence[Value]) -> None:
        with f.loop(number * count // tasks, (number + 1) * count // tasks) as item:
            own = (p.at(item // parts * x.strides[0], x.dtype) for p, x in zip(pointers, views, strict=True))
            write(f, item % parts, *own)

    e.append(Native(task, views, [], tasks, count * work, title), *views[:outs])


def _work(rows: int, columns: int) -> int:
    return rows * columns * (rows + 32) // 16


def diagonal(e: Loops, x: Lazy) -> View:
    x = e.materialise(x)
    return View(x.buffer, x.shape[:-1], (*x.strides[:-2], sum(x.strides[-2:])), x.offset)


def cholesky(e: Loops, a: Lazy) -> Lazy:
    upper, size = _padded(e, _transposed(e, a)), a.shape[-1]
    flat = _flat(e, upper, a.shape[:-2])

    def write(f: Function, part: Value, u: Value) -> None:
        f.call(triangles.cholesky(_lanes(e)), u, flat.strides[1], size)

    _each(e, "cholesky", write, [flat], 1, _work(size, size) // 2)
    return _transposed(e, upper)


def _lu_key(e: Loops, a: Lazy) -> Any:
    return "lu", _transposed(e, _transposed(e, a))  # a costly expression comes back as the view that holds it


def lu(e: Loops, a: Lazy) -> tuple[View, View]:
    def make() -> tuple[View, View]:
        factors, pivots, size = _padded(e, key[1]), e.empty(ArrayType(a.shape[:-1], I32)), a.shape[-1]
        views = [_flat(e, factors, a.shape[:-2]), _flat(e, pivots, a.shape[:-2], 1)]

        def write(f: Function, part: Value, matrix: Value, swaps: Value) -> None:
            f.call(triangles.lu(_lanes(e)), matrix, views[0].strides[1], size, swaps)

        _each(e, "lu", write, views, 2, _work(size, size))
        return factors, pivots

    key = _lu_key(e, a)
    return e.once(key, a.depth, make)  # it cannot fail, so it may leave a loop


def _solved(e: Loops, a: View, b: Lazy, steps: Sequence[tuple[str, int]], pivots: View | None = None) -> Lazy:
    """`b` after some steps: ("lower" or "upper", ending) solves with that triangle, and ("swap", 1 or -1) pivots."""
    stack, (size, columns) = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), b.shape[-2:]
    if size_of(a) == size * size and size_of(b) > size * columns:  # one matrix for all, so they are further columns
        rank = len(b.shape)
        moved = e.transpose(b, (rank - 2, *range(rank - 2), rank - 1))
        wide = e.reshape(moved, (size, size_of(b) // size))
        x = _solved(e, e.reshape(a, (size, size)), wide, steps, pivots and e.reshape(pivots, (size,)))
        x = e.transpose(e.reshape(x, moved.shape), (*range(1, rank - 1), 0, rank - 1))
        return e.reshape(x, (*stack, size, columns))
    out, lanes = _padded(e, e.broadcast(b, (*stack, size, columns))), _lanes(e)
    views = [_flat(e, out, stack), _flat(e, a, stack), *([_flat(e, pivots, stack, 1)] if pivots else [])]
    stride, a_strides, width = views[0].strides[1], views[1].strides[1:], STRIP * lanes

    def write(f: Function, strip: Value, x: Value, matrix: Value, *swaps: Value) -> None:
        x, count = x.at(strip * width, F64), f.least(columns - strip * width, width)
        for kind, how in steps:
            if kind == "swap":
                f.call(triangles.swap(lanes), x, stride, *swaps, 0 if how > 0 else size - 1, size, how, count)
                continue
            first, sign = (0, 1) if kind == "lower" else (size - 1, -1)
            rows, corner = x.at(first * stride, F64), matrix.at(first * sum(a_strides), F64)
            strides = (sign * s for s in a_strides)
            f.call(triangles.substitute(lanes), rows, sign * stride, corner, *strides, size, count, how)

    _each(e, "substitute", write, views, 1, _work(size, min(columns + lanes, width)), -(-columns // width))
    return out


def substitute(e: Loops, a: Lazy, b: Lazy, lower: bool) -> Lazy:
    return _solved(e, e.materialise(e.cast(a, F64)), b, [("lower" if lower else "upper", DIVIDE)])


def solve(e: Loops, a: Lazy, b: Lazy) -> tuple[Lazy, Lazy]:
    key = _lu_key(e, _transposed(e, a))
    if any(key in block.memory for block in e.blocks):  # a backward pass solves with the transpose
        factors, pivots = lu(e, _transposed(e, a))
        return _solved(
            e, _transposed(e, factors), b, [("lower", DIVIDE), ("upper", UNIT), ("swap", -1)], pivots
        ), factors
    factors, pivots = lu(e, a)
    return _solved(e, factors, b, [("swap", 1), ("lower", UNIT), ("upper", DIVIDE)], pivots), factors


def _is_number(m: Any, x: Any) -> Any:
    return x.equals(x)


def lapack(
    e: Loops, name: str, signature: str, operands: Sequence[Lazy], check: Callable[..., Any] | None, **sizes: int
) -> list[View]:
    if not (gufunc := gufuncs.find(name, signature)) or any(x.dtype.kind != "f" or not size_of(x) for x in operands):
        raise NoLowering(name)
    stacks = []
    for x, axes in zip(operands, gufunc.axes, strict=False):
        stacks.append(x.shape[: -len(axes)])
        sizes.update(zip(axes, x.shape[-len(axes) :], strict=True))
    stack, count = np.broadcast_shapes(*stacks), len(operands)
    arrays = [e.copy(e.cast(x, F64)) for x in operands]
    arrays += [e.empty(ArrayType((*stack, *map(sizes.__getitem__, axes)), F64)) for axes in gufunc.axes[count:]]
    views = [_flat(e, x, stack, len(axes)) for x, axes in zip(arrays, gufunc.axes, strict=True)]
    lengths = [sizes[axis] for axis in dict.fromkeys(axis for axes in gufunc.axes for axis in axes)]
    strides = [8 * s for s in (*(x.strides[0] for x in views), *(s for x in views for s in x.strides[1:]))]
    matrices, work = math.prod(stack), size_of(views[0]) * (min(lengths) + 256)
    tasks = min(e.target.tasks(work, _GRAIN), matrices) if max(lengths) <= _LAPACK_ALONE else 1

    def write(f: Function, task: Value, pointers: Sequence[Value], scalars: Sequence[Value]) -> None:
        first, end = task * matrices // tasks, (task + 1) * matrices // tasks
        starts = [p.at(first * x.strides[0], F64) for p, x in zip(pointers[::-1], views, strict=True)]
        tables = [_table(f, words) for words in (starts, [end - first, *lengths], strides)]
        f.call(gufunc.symbol, *tables, f.address(0))

    e.append(Native(write, views[::-1], [], tasks, work, f"LAPACK's {name}"), *views)
    if check:
        corners = e.index(arrays[count], (..., *[0] * len(gufunc.axes[count])))
        fail = functools.partial(_blamed, check, e.source)
        e.require(e.map(_is_number, BOOL, corners), fail, f"{name} failed", operands)
    return arrays


def _table(f: Function, words: Sequence[Any]) -> Value:
    table = f.allocate(I64, len(words))
    for i, word in enumerate(words):
        table.at(i, I64).store(f.integer(word))
    return table


def _blamed(check: Callable[..., Any], source: Any, *arrays: np.ndarray) -> None:
    try:
        check(*arrays)
    except Exception as error:
        blame(error, source)
        raise


def swapped(e: Loops, x: Lazy, pivots: Lazy) -> Lazy:
    stack, (size, columns) = pivots.shape[:-1], x.shape[-2:]
    out = _padded(e, e.broadcast(x, (*stack, size, columns)))
    views = [_flat(e, out, stack), _flat(e, e.copy(e.cast(pivots, I32)), stack, 1)]

    def write(f: Function, part: Value, rows: Value, swaps: Value) -> None:
        f.call(triangles.swap(_lanes(e)), rows, views[0].strides[1], swaps, 0, size, 1, columns)

    _each(e, "swap", write, views, 1, size * (columns + 8))
    return out
