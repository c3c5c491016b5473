"""Operations that walk along an axis, and so are not kernels: running sums, sorts, searches and compaction."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from funcgrad.compiler.cpu.maths import Maths
from funcgrad.compiler.ir.arrays import Constant, Lazy, View, size_of
from funcgrad.compiler.ir.llvm import BOOL, I32, I64, Function, Value, Variable
from funcgrad.compiler.ir.plan import Native
from funcgrad.compiler.runtime import numpy_sorts
from funcgrad.core.lowering import EntryRule
from funcgrad.core.types import ArrayType

_GRAIN = 1 << 15  # the fewest instructions for which another thread pays
_SEARCHES = 6  # keys that are bisected side by side, since each step of one waits for a load
_MAX_COUNTED = 32  # a row of up to this many entries is sorted by comparing each with all, in vectors


class _Row(NamedTuple):
    pointer: Value
    stride: int
    dtype: np.dtype

    def at(self, i: Any) -> Value:
        return self.pointer.at(i * self.stride, self.dtype)

    def get(self, i: Any, lanes: int = 1) -> Value:
        return self.at(i).load(self.dtype, lanes)


def _each_row(
    e: Any, title: str, work: int, visit: Callable[..., None], outs: Sequence[View], *given: Lazy, parts: int = 1
) -> None:
    """Emit `visit(f, *rows)` for each index of the first axis. The rows run along the second. `work` is for one call.

    With several `parts`, each row is visited that often, and `visit` gets the part's number as `part`.
    """
    views, count = [*outs, *map(e.materialise, given)], outs[0].shape[0] * parts
    tasks = min(count, e.target.tasks(count * work, _GRAIN))

    def write(f: Function, task: Value, pointers: Sequence[Value], scalars: Any) -> None:
        with f.loop(task * count // tasks, (task + 1) * count // tasks) as i:
            starts = (p.at(i // parts * x.strides[0], x.dtype) for p, x in zip(pointers, views, strict=True))
            rows = (_Row(start, x.strides[1], x.dtype) for start, x in zip(starts, views, strict=True))
            visit(f, *rows, **({"part": i % parts} if parts > 1 else {}))

    e.append(Native(write, views, [], tasks, count * work, title), *outs)


def _as_matrix(e: Any, x: Lazy) -> Lazy:
    return e.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def accumulate(e: Any, rule: EntryRule, x: Lazy, axis: int, reverse: bool = False) -> Lazy:
    """The steps come in NumPy's order, so the bits are NumPy's. Entries side by side after the axis share a vector."""
    length, width = x.shape[axis], math.prod(x.shape[axis + 1 :])
    if length < 2 or not size_of(x):
        return x
    stack = math.prod(x.shape[:axis]), length, width
    source, out = e.reshape(x, stack), e.empty(ArrayType(stack, x.dtype))
    source = e.contiguous(source) if width > 1 else source
    order, lanes = (slice(None), slice(None, None, -1 if reverse else 1)), min(width, e.target.lanes(x.dtype))

    def visit(f: Function, out: _Row, x: _Row) -> None:
        if width == lanes:
            out.at(0).store(first := x.get(0, lanes))
            total = Variable(first)
            with f.loop(1, length) as i:
                total.set(rule(Maths(f), total.get(), x.get(i, lanes)))  # type: ignore[arg-type]
                out.at(i).store(total.get())
            return

        def sweep(i: Any, value: Callable[[Callable[[Value], Value]], Any]) -> None:
            with f.loop(0, width, lanes) as j:
                column = f.least(j, width - lanes)  # the last vector overlaps the one before
                out.at(i).at(column, x.dtype).store(value(lambda row: row.at(column, x.dtype).load(x.dtype, lanes)))

        sweep(0, lambda read: read(x.at(0)))
        with f.loop(1, length) as i:
            sweep(i, lambda read: rule(Maths(f), read(out.at(i - 1)), read(x.at(i))))

    work = 4 * length * -(-width // lanes)
    _each_row(e, "running total", work, visit, [e.index(out, order)], e.index(e.materialise(source), order))
    return e.reshape(out, x.shape)


def _precedes(a: Value, b: Value) -> Value:
    """NumPy's order, in which NaN comes last."""
    return ~(a >= b) & a.equals(a)


def _sort_by_counting(length: int, f: Function, out: _Row, x: _Row) -> None:
    row, places = x.get(0, length), f.vector(range(length), np.dtype(np.int8))
    with f.loop(0, length) as i:
        entry = x.get(i)
        earlier = f.select(places < i.cast(np.int8), ~_precedes(entry, row), _precedes(row, entry))
        bits = f.pure(f"bitcast {earlier} to i{length}", I64)
        out.at(f.intrinsic("ctpop", f.pure(f"zext i{length} {bits.name} to i64", I64))).store(i)


def argsort(e: Any, x: Lazy, stable: bool) -> Lazy | None:
    """A stable sort takes several times as long as NumPy's default, and so is used only for a row with ties."""
    length = x.shape[-1]
    if length < 2 or not size_of(x):
        return Constant.of(0, I64, x.shape)
    if x.dtype.kind == "c" or not all(sorts := [numpy_sorts.argsort(x.dtype, flag) for flag in (False, True)]):
        return None
    keys = e.contiguous(_as_matrix(e, x))
    out = e.empty(ArrayType(keys.shape, I64))
    if stable and length <= _MAX_COUNTED:
        _each_row(e, "sort", length * (8 + length // 2), functools.partial(_sort_by_counting, length), [out], keys)
        return e.reshape(out, x.shape)

    def visit(f: Function, out: _Row, failed: _Row, x: _Row) -> None:
        def sort(symbol: Any) -> None:
            with f.loop(0, length) as i:
                out.at(i).store(i)
            failed.at(0).store(f.call(symbol, x.pointer, out.pointer, length, f.address(0), returns=I32) < 0)

        if not stable or x.dtype.itemsize <= 2:  # the stable sort of those is a radix sort
            return sort(sorts[stable])
        sort(sorts[False])
        tied = Variable(f.constant(False, BOOL))
        with f.loop(1, length) as i:
            tied.set(tied.get() | ~_precedes(x.get(out.get(i - 1)), x.get(out.get(i))))
        with f.when(tied.get()):
            return sort(sorts[True])

    failed = e.empty(ArrayType((keys.shape[0], 1), BOOL))
    _each_row(e, "sort", 8 * length * length.bit_length(), visit, [out, failed], keys)
    e.raise_if(failed, MemoryError, "there is no memory for a sort")
    return e.reshape(out, x.shape)


def argsort_end(e: Any, x: Lazy, count: int, last: bool) -> Lazy:
    """An insertion sort that keeps only `count` entries in order. The one that drops out takes the newcomer's place."""
    keys, length = _as_matrix(e, x), x.shape[-1]
    out = e.empty(ArrayType(keys.shape, I64))

    def visit(f: Function, out: _Row, x: _Row) -> None:
        def passes(place: Value) -> Value:
            other = x.get(out.get(place))
            return _precedes(other, key) if last else _precedes(key, other)

        out.at(0).store(f.constant((length - 1) * last))
        with f.loop(1, length) as i:
            key, place = x.get(position := length - 1 - i if last else i), Variable(i)
            before = Variable(f.least(i, count) - 1)
            with f.forever() as stop_unless:
                stop_unless(before.get() >= 0)
                stop_unless(passes(before.get()))
                out.at(place.get()).store(out.get(before.get()))
                place.set(before.get())
                before.set(before.get() - 1)
            out.at(place.get()).store(position)

    _each_row(e, "partition", 12 * length, visit, [e.index(out, (..., slice(None, None, -1 if last else 1)))], keys)
    return e.reshape(out, x.shape)


def search(e: Any, table: Lazy, x: Lazy, right: bool) -> Lazy | None:
    """Bisection without branches, whose steps depend only on the table's length."""
    length, dtype = table.shape[-1], np.promote_types(table.dtype, x.dtype)
    if not length or not size_of(x):
        return Constant.of(0, I64, x.shape)
    if dtype.kind == "c":
        return None
    tables, keys = (_as_matrix(e, e.cast(operand, dtype)) for operand in (table, x))
    out, count = e.empty(ArrayType(keys.shape, I64)), keys.shape[1]
    together = min(count, _SEARCHES)

    def visit(f: Function, out: _Row, table: _Row, x: _Row, part: Any = 0) -> None:
        def is_passed(i: Value, key: Value) -> Value:
            return (~_precedes(key, table.get(i)) if right else _precedes(table.get(i), key)).cast(I64)

        first = f.least(f.integer(part * together), count - together)  # the last group overlaps the one before
        found, left = [(f.constant(0), x.get(first + j)) for j in range(together)], length
        while half := left // 2:
            # A mask, since LLVM would turn a selection into a branch, which is mispredicted half of the time.
            found, left = [(low + (-is_passed(low + half, key) & half), key) for low, key in found], left - half
        for j, (low, key) in enumerate(found):
            out.at(first + j).store(low + is_passed(low, key))

    _each_row(e, "search", 3 * together * length.bit_length(), visit, [out], tables, keys, parts=-(-count // together))
    return e.reshape(out, x.shape)


def positions(e: Any, mask: Lazy, count: int) -> Lazy:
    """Every position is written, and kept if the mask is true there. So each row has room for one more."""
    shape, length = (*mask.shape[:-1], count), mask.shape[-1]
    if not math.prod(shape):
        return Constant.of(0, I64, shape)
    out = e.empty(ArrayType((math.prod(shape[:-1]), count + 1), I64))

    def visit(f: Function, out: _Row, mask: _Row) -> None:
        found = Variable(f.constant(0))
        with f.loop(0, length) as i:
            out.at(f.least(found.get(), count)).store(i)
            found.set(found.get() + mask.get(i).cast(I64))

    _each_row(e, "positions", 4 * length, visit, [out], _as_matrix(e, mask))
    return e.reshape(e.index(out, (slice(None), slice(count))), shape)
