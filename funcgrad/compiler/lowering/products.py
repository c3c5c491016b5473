"""Choosing how to do a matrix product: as plain arithmetic, as a reduction, or with packed panels."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from funcgrad.compiler.cpu import gemm
from funcgrad.compiler.ir.arrays import AnyLength, Constant, Lazy, View, along, reshape_view, size_of
from funcgrad.compiler.ir.host import Target
from funcgrad.compiler.ir.llvm import BOOL, F32, I64, Function, Value
from funcgrad.compiler.ir.plan import Native
from funcgrad.compiler.lowering.loops import Loops, OpenLoop
from funcgrad.compiler.lowering.operations import times
from funcgrad.compiler.runtime import linker
from funcgrad.core.types import ArrayType, Shape

_GRAIN = 1 << 17  # the fewest multiplications for which another thread pays
_PACK_GRAIN = 1 << 12  # the same for packing, in entries
_K_BLOCK = 512  # the block size along the summed axis: a panel stays in cache, yet each pass over the result pays off
_DEFERRED_ROWS = 256  # how many rows a loop buffers before it adds their outer products as one matrix product


def _times_plus(m: Any, x: Any, y: Any, total: Any) -> Any:
    return m.fma(x, y, total) if x.dtype.kind == "f" else x * y + total


def _swap(e: Loops, x: Lazy) -> Any:
    rank = len(x.shape)
    return e.transpose(x, (*range(rank - 2), rank - 1, rank - 2))


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _is_small(x: Lazy, y: Lazy) -> bool:
    return x.shape[-1] <= 8 and x.shape[-2] * y.shape[-1] <= 64


def matmul(e: Loops, of: ArrayType, x: Lazy, y: Lazy) -> Lazy:
    if not size_of(x) or not size_of(y):
        return Constant.of(0, of.dtype, of.shape)
    if x.shape[-1] == 1 or _is_small(x, y):
        return _unrolled(e, x, y)
    if _suits_reduction(e, x, y):
        _reduce(e, out := e.start_reduction(of, "add"), x, y)
    else:
        _packed(e, out := e.empty(of), x, y, adding=False)
    return out


def add_matmul(e: Loops, out: View, x: Lazy, y: Lazy) -> None:
    if not size_of(x) or not size_of(y):
        return
    loop, steps = e.loops.get(e.depth), _DEFERRED_ROWS // (4 if len(out.shape) > 2 else 1) // x.shape[-1]
    blocked = x.dtype.kind == "f" and min(out.shape[-2:]) > 1 and not _is_small(x, y)
    if blocked and steps > 1 and loop and loop.length is not None and out.depth < e.depth:
        steps = steps if isinstance(loop.length, AnyLength) else max(min(steps, loop.length), 1)
        loop.at_end = functools.partial(_emit_deferred, e, loop)
        loop.deferred.append(
            (steps, out, x.shape[-1], _ring_buffer(e, loop, _swap(e, x), steps), _ring_buffer(e, loop, y, steps))
        )
    elif blocked and x.shape[-1] > 1:
        _packed(e, out, x, y, adding=True)
    else:
        e.store(out, matmul(e, ArrayType(out.shape, out.dtype), x, y), "add")


def _slot(m: Any, index: Any, steps: Any, size: Any) -> Any:
    return index % steps * size


def _ring_buffer(e: Loops, loop: OpenLoop, x: Lazy, steps: int) -> View:
    """Emit a store of `x` into a ring buffer that stacks its rows from `steps` steps, and return that buffer."""
    *batch, rows, columns = x.shape

    def make() -> View:
        with e.at_depth(e.depth - 1):
            stack = e.empty(ArrayType((*batch, steps * rows, columns), x.dtype))
        shift = e.map(_slot, I64, loop.index, Constant.of(steps, I64), Constant.of(rows * columns, I64))
        e.store_result(e.alias(e.select(stack, along(stack.shape, len(batch), range(rows))), shift), x)
        return stack

    return e.once(("ring buffer", x, steps), e.depth, make)


def _is_due(m: Any, index: Any, steps: Any, count: Any) -> Any:
    return ((index + 1) % steps).equals(0) | (index + 1).equals(count)


def _filled(m: Any, index: Any, steps: Any, rows: Any) -> Any:
    return (index % steps + 1) * rows


def _emit_deferred(e: Loops, loop: OpenLoop) -> None:
    """Emit the deferred products. Each adds many steps' outer products at once, in one pass over its accumulator."""
    for steps in dict.fromkeys(entry[0] for entry in loop.deferred):
        period, due = Constant.of(steps, I64), [entry[1:] for entry in loop.deferred if entry[0] == steps]
        stacks = list(dict.fromkeys(stack for entry in due for stack in entry[2:]))
        with e.when(e.map(_is_due, BOOL, loop.index, period, loop.count), True, [loop.index, *stacks]) as (index, *own):
            for out, rows, *pair in due:
                x, y = (own[stacks.index(stack)] for stack in pair)
                k_size = e.materialise(e.map(_filled, I64, index, period, Constant.of(rows, I64)))
                _packed(e, out, _swap(e, x), y, adding=True, k_size=k_size)


def _unrolled(e: Loops, x: Lazy, y: Lazy) -> Lazy:
    x, y = (x, y) if x.shape[-1] == 1 else (e.materialise(x), e.materialise(y))

    def factors(k: int) -> tuple[Lazy, Lazy]:
        return e.index(x, (..., slice(k, k + 1))), e.index(y, (..., slice(k, k + 1), slice(None)))

    total = e.map(times, x.dtype, *factors(0))
    for k in range(1, x.shape[-1]):
        total = e.map(_times_plus, x.dtype, *factors(k), total)
    return total


def _suits_reduction(e: Loops, x: Lazy, y: Lazy) -> bool:
    """Whether to multiply and sum without packing, which pays only for a matrix reused across rows or loop steps."""
    (rows, _), columns = x.shape[-2:], y.shape[-1]
    matrix = y if rows == 1 else x
    reused = size_of(matrix) == math.prod(matrix.shape[-2:]) and (
        matrix.depth < e.depth or size_of(x if rows == 1 else y) > x.shape[-1]
    )
    return x.dtype.kind != "f" or rows == columns == 1 or (min(rows, columns) == 1 and not reused)


def _reduce(e: Loops, out: View, x: Lazy, y: Lazy) -> None:
    terms = e.map(times, out.dtype, e.index(x, (..., None)), e.index(y, (..., None, slice(None), slice(None))))
    e.reduce_into(out, terms, [len(terms.shape) - 2], "add")


class Tile(NamedTuple):
    """The block of the result that the microkernel holds in registers: `rows` by `vectors * lanes` entries."""

    dtype: np.dtype
    lanes: int
    rows: int
    vectors: int

    @classmethod
    def fitting(cls, target: Target, dtype: np.dtype, rows: int, columns: int) -> "Tile":
        """The largest tile that fits in the registers, narrowed so that the last panel needs little padding."""
        lanes, rows = target.lanes(dtype), min(rows, 6)
        widest = max(n for n in range(1, 9) if rows * n + min(rows, n) < target.registers)
        needed = _ceil(columns, lanes)
        return cls(dtype, lanes, rows, _ceil(needed, _ceil(needed, widest)))

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def multiply(self, f: Function, rows: int, columns: Any, k_size: Any, a: Value, strides: Shape, *rest: Any) -> None:
        """Emit `c = a @ b`, or `+=`, for a `b` that is packed into panels.

        `strides` are `a`'s, between tiles, between rows and along the summed axis. `rest` is `b`, its stride between
        panels, `c`, its stride between rows, and whether to add.
        """
        fixed_step = strides[2] if strides[2] == 1 or strides[1:] == (1, self.rows) else 0
        heights = min(rows, self.rows), rows % self.rows or self.rows
        tiles = [gemm.tile(self.dtype, self.lanes, height, self.vectors, fixed_step) for height in heights]
        # A long float32 sum is blocked too, since adding all of its terms in sequence would lose precision.
        k_blocked = rows > self.rows or (self.dtype == F32 and type(k_size) is int and k_size > _K_BLOCK)
        if not k_blocked and type(columns) is int and columns <= self.width:
            b, _, c, c_row_stride, adding = rest
            return f.call(tiles[0], k_size, a, *strides[1:], b, c, c_row_stride, columns, adding)
        k_block = _K_BLOCK if k_blocked else 1 << 40
        sizes = self.rows, self.width, k_block, rows, columns, k_size
        return f.call(
            gemm.multiply(self.dtype), *(linker.pointer_to(f, name) for name in tiles), *sizes, a, *strides, *rest
        )


def _task_range(f: Function, task: Value, tasks: int, count: int, unit: int = 1) -> tuple[Value, Value]:
    """The start and length of a task's share of `count` items. Shares start at multiples of `unit`."""
    first, end = (t * _ceil(count, unit) // tasks * unit for t in (task, task + 1))
    return first, f.least(end, count) - first


def _panels(e: Loops, y: View, width: int, k_size: View | None) -> View:
    """`y` packed into panels of `width` columns. The packing is hoisted out of any loop in which `y` is invariant."""
    rows, columns = y.shape

    def write(tasks: int, f: Function, task: Value, pointers: Sequence[Value], scalars: Sequence[Value]) -> None:
        left, count = _task_range(f, task, tasks, columns, width)
        dest, source = pointers[0].at(left * rows, y.dtype), pointers[1].at(left * y.strides[1], y.dtype)
        f.call(gemm.pack(y.dtype, width), dest, rows * width, source, *y.strides, scalars[0] if k_size else rows, count)

    def make() -> View:
        packed = e.empty(ArrayType((_ceil(columns, width), rows, width), y.dtype))
        tasks = min(e.target.tasks(size_of(y), _PACK_GRAIN * (8 if k_size else 1)), _ceil(columns, width))
        scalars = [k_size] if k_size else []
        e.append(Native(functools.partial(write, tasks), [packed, y], scalars, tasks, size_of(y), "pack"), packed)
        return packed

    return e.once(("panels", y, width, k_size), y.depth, make)


def _as_matrix(x: View) -> View | None:
    return reshape_view(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _packed(e: Loops, out: View, x: Lazy, y: Lazy, adding: bool, k_size: View | None = None) -> None:
    """Emit `out = x @ y`, or `+=`, with packed panels. `k_size` cuts the summed axis short at run time."""
    x, y = e.materialise(x), e.materialise(y)
    if out.strides[-1] != 1 and out.strides[-2] == 1:  # tiles are written along rows
        out, x, y = _swap(e, out), _swap(e, y), _swap(e, x)
    if out.strides[-1] != 1:
        _packed(e, temporary := e.empty(out), x, y, False, k_size)
        return e.store(out, temporary, "add" if adding else None)
    if size_of(y) == math.prod(y.shape[-2:]) and (tall := _as_matrix(x)) and (tall_out := _as_matrix(out)):
        return _single(e, tall_out, tall, e.reshape(y, y.shape[-2:]), adding, k_size)
    batch = out.shape[:-2]
    return _batched(e, out, e.broadcast(x, batch + x.shape[-2:]), e.broadcast(y, batch + y.shape[-2:]), adding, k_size)


def _single(e: Loops, out: View, x: View, y: View, adding: bool, k_size: View | None) -> None:
    (rows, inner), columns, dtype = x.shape, y.shape[1], out.dtype
    tile = Tile.fitting(e.target, dtype, rows, columns)
    panels, work = _panels(e, y, tile.width, k_size), rows * inner * columns
    tasks = e.target.tasks(work, _GRAIN * (8 if k_size else 1))  # deferred products must first wake the workers
    # If `x` is transposed, each step along the summed axis touches a new cache line. Pack `x` too if those lines would
    # evict each other.
    step = abs(x.strides[1]) * dtype.itemsize
    pack_left = (
        step > dtype.itemsize
        and (step % 1024 == 0 or step * inner > 1 << 20)
        and rows > tile.rows
        and columns > 2 * tile.width
    )
    left = _panels(e, _swap(e, x), tile.rows, k_size) if pack_left else x
    strides = (inner * tile.rows, 1, tile.rows) if pack_left else (x.strides[0] * tile.rows, *x.strides)
    # Prefer to split by rows: the elementwise kernels that follow do too, so each thread's rows stay in its cache.
    by_rows = rows >= 2 * tile.rows * tasks or columns < tile.width * tasks or tasks == 1
    strip = _ceil(_ceil(rows, tasks), unit := tile.rows if pack_left else 1) * unit if by_rows else rows
    tasks = _ceil(rows, strip) if by_rows else tasks

    def write(f: Function, task: Value, pointers: Sequence[Value], scalars: Sequence[Value]) -> None:
        c, a, b = pointers
        count: Value | int = columns
        if by_rows:
            a, c = a.at(task * (strip * strides[0] // tile.rows), dtype), c.at(task * (strip * out.strides[0]), dtype)
        else:
            first, count = _task_range(f, task, tasks, columns, tile.width)
            b, c = b.at(first * inner, dtype), c.at(first, dtype)
        terms = scalars[0] if k_size else inner
        operands = count, terms, a, strides, b, inner * tile.width, c, out.strides[0], int(adding)
        if rows % strip:
            with f.when(task.equals(tasks - 1)):
                tile.multiply(f, rows % strip, *operands)
                f.leave()
        tile.multiply(f, strip, *operands)

    e.append(Native(write, [out, left, panels], [k_size] if k_size else [], tasks, work // 16, "matmul"), out)


def _batched(e: Loops, out: View, x: View, y: View, adding: bool, k_size: View | None) -> None:
    """One product per entry of the leading axes. Each task packs into panels of its own."""
    batch, (rows, inner), columns, dtype = out.shape[:-2], x.shape[-2:], y.shape[-1], out.dtype
    tile, work = Tile.fitting(e.target, dtype, rows, columns), size_of(out) * inner
    tasks = min(e.target.tasks(work, _GRAIN), math.prod(batch))
    panels = e.empty(ArrayType((tasks, _ceil(columns, tile.width) * tile.width * inner), dtype))

    def write(f: Function, task: Value, pointers: Sequence[Value], scalars: Sequence[Value]) -> None:
        first, count = _task_range(f, task, tasks, math.prod(batch))
        own, terms = pointers[3].at(task * panels.shape[1], dtype), scalars[0] if k_size else inner
        with f.loop(first, first + count) as item:
            index = [item // math.prod(batch[i + 1 :]) % size for i, size in enumerate(batch)]
            c, a, b = (
                pointer.at(sum(i * stride for i, stride in zip(index, view.strides, strict=False)), dtype)
                for pointer, view in zip(pointers, (out, x, y), strict=False)
            )
            f.call(gemm.pack(dtype, tile.width), own, inner * tile.width, b, *y.strides[-2:], terms, columns)
            strides = x.strides[-2] * tile.rows, *x.strides[-2:]
            tile.multiply(f, rows, columns, terms, a, strides, own, inner * tile.width, c, out.strides[-2], int(adding))

    e.append(Native(write, [out, x, y, panels], [k_size] if k_size else [], tasks, work // 16, "matmul"), out)
