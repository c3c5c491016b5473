"""Windows as strided views, their sum back into place, and products that read them where they lie."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from funcgrad.compiler.cpu import indirect
from funcgrad.compiler.ir.arrays import Constant, Lazy, View, size_of
from funcgrad.compiler.ir.llvm import I64, Function, Value
from funcgrad.compiler.ir.plan import Native
from funcgrad.compiler.lowering.operations import times
from funcgrad.core.types import ArrayType, Shape
from funcgrad.ops.shapes import inverse_permutation
from funcgrad.ops.windows import Windows, taps, windowed_shape, windowed_strides

_MAX_TAPS = 49  # up to this many get a statement each
_MIN_COLUMNS = 3  # with fewer, vectors are better filled along another axis
_GRAIN = 1 << 17  # the fewest multiplications for which another thread pays


def windows(e: Any, x: Lazy, along: Windows) -> Any:
    shape = windowed_shape(x.shape, along)
    if not math.prod(shape):
        return Constant.of(0, x.dtype, shape)
    x = e.materialise(x)
    strides = (stride * (size > 1) for stride, size in zip(windowed_strides(x.strides, along), shape, strict=True))
    return View(x.buffer, shape, tuple(strides), x.offset)


def _offsets(e: Any, shape: Shape, strides: Shape) -> Lazy:
    """Where each entry of a view lies. An axis with a stride of 0 has length 1 in the result."""
    steps = np.ix_(*(np.arange(size if stride else 1) * stride for size, stride in zip(shape, strides, strict=True)))
    return e.expand(lambda zero: sum(steps, zero), Constant.of(0, I64))


def overlap_add(e: Any, x: Lazy, along: Windows, shape: Shape) -> Lazy:
    out, rank = e.start_reduction(ArrayType(shape, x.dtype), "add"), len(shape)
    if math.prod(x.shape[rank:]) <= _MAX_TAPS:
        for place, tap in taps(x.shape, along):
            e.store(e.index(out, place), e.index(x, tap), "add")
    elif size_of(x):  # a scatter, since a plain store assumes that its entries are distinct
        strides = np.array(windows(e, out, along).strides)
        slides = np.isin(range(len(strides)), [*(w.axis for w in along), *range(rank, len(strides))])
        offsets = e.broadcast(e.copy(_offsets(e, x.shape, tuple(strides * slides))), x.shape)
        e.store(View(out.buffer, x.shape, tuple((strides * ~slides).tolist()), gather=offsets), x, "add")
    return out


def _in_memory_order(x: View, axes: range) -> list[int]:
    return sorted(axes, key=lambda axis: -abs(x.strides[axis]))


def contract(e: Any, x: Lazy, y: Lazy, batch: int, summed: int) -> Lazy:
    """`x[*batch, *rows, *summed]` times `y[*batch, *summed, columns]`, given how many axes two of those groups have."""
    view, kept = e.materialise(x), len(x.shape) - summed
    narrow = y.shape[-1] < _MIN_COLUMNS or x.dtype.kind != "f"
    start = 0 if narrow else batch
    order = [*range(start), *_in_memory_order(view, range(start, kept))]
    axes = [*order, *range(kept, len(x.shape))]
    if narrow:
        y = e.transpose(e.index(y, (*[slice(None)] * batch, *[None] * (kept - batch))), [*axes, len(axes)])
        terms = e.map(times, x.dtype, e.index(e.transpose(view, axes), (..., None)), y)
        out = e.reduce(terms, range(kept, len(axes)), (*terms.shape[:kept], y.shape[-1]), "add")
    else:
        out = _tiled(e, e.transpose(view, axes), y, batch, kept)
    return e.transpose(out, [*inverse_permutation(order), kept])


def _padded(e: Any, x: Lazy, size: int) -> Lazy:
    """`x` with zeros after its last axis, up to this size."""
    return e.concatenate([x, Constant.of(0, x.dtype, (*x.shape[:-1], size - x.shape[-1]))], len(x.shape) - 1)


def _table(e: Any, x: View, axes: slice, size: int) -> View:
    """The offsets of these axes' entries, raveled and padded to this size."""
    shape, strides = x.shape[axes], x.strides[axes]

    def make() -> View:
        table = e.copy(Constant.of(0, I64, (size,))) if size > math.prod(shape) else e.empty(ArrayType((size,), I64))
        filled = e.reshape(e.index(table, (slice(math.prod(shape)),)), shape)
        e.store(filled, e.broadcast(_offsets(e, shape, strides), shape))
        return table

    return e.once(("offsets", shape, strides, size), 0, make)


def _tiled(e: Any, x: View, y: Lazy, batch: int, kept: int) -> Lazy:
    """The product in register tiles. The result is padded to whole ones, so that there are no edges."""
    groups = slice(batch), slice(batch, kept), slice(kept, None)
    (items, rows, terms), columns, dtype = (math.prod(x.shape[axes]) for axes in groups), y.shape[-1], x.dtype
    lanes = min(e.target.lanes(dtype), 1 << (columns - 1).bit_length())
    panels = math.ceil(columns / (lanes * e.target.registers // 8))
    vectors = math.ceil(columns / (lanes * panels))
    tiles = math.ceil(rows / min(indirect.MAX_ROWS, (e.target.registers - 1) // vectors - 1))
    height, width = math.ceil(rows / tiles), vectors * lanes

    y = e.reshape(e.materialise(_padded(e, y, panels * width)), (items, terms, panels, width))
    packed = e.contiguous(e.transpose(y, (0, 2, 1, 3)))
    tables = [_table(e, x, axes, size) for axes, size in zip(groups, (items, tiles * height, terms), strict=True)]
    out, work = e.empty(ArrayType((items, tiles * height, panels * width), dtype)), size_of(x) * columns
    tasks = min(e.target.tasks(work, _GRAIN), items * tiles)

    def write(f: Function, task: Value, pointers: Sequence[Value], scalars: Sequence[Value]) -> None:
        c, a, b, item_offsets, row_offsets, term_offsets = pointers
        first, end = (t * (items * tiles) // tasks for t in (task, task + 1))  # in tiles, through all the items
        with f.loop(first // tiles, (end + tiles - 1) // tiles) as item, f.loop(0, panels) as panel:
            top = f.select(first > item * tiles, first, item * tiles)
            count = (f.least(end, (item + 1) * tiles) - top) * height
            corner = c.at((top * (height * panels) + panel) * width, dtype)
            left = a.at(item_offsets.at(item, I64).load(I64), dtype), row_offsets.at(top % tiles * height, I64)
            right = b.at((item * panels + panel) * (terms * width), dtype)
            multiply = indirect.multiply(dtype, lanes, height, vectors)
            f.call(multiply, corner, panels * width, *left, count, term_offsets, terms, right)

    e.append(Native(write, [out, x, packed, *tables], [], tasks, work // 16, "convolve"), out)
    return e.reshape(e.index(out, (slice(None), slice(rows), slice(columns))), (*x.shape[:kept], columns))
