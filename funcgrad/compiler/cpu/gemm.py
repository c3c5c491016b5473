"""The routines behind a matrix product: packing into panels, a register tile, and the loops around it."""

import itertools

import numpy as np

from funcgrad.compiler.ir.llvm import I32, I64, POINTER, Function, Value, Variable
from funcgrad.compiler.runtime import linker

_PACK_ROWS = 16  # so that a transposed source is read a cache line at a time
_TILES_PER_BLOCK = 16  # this many tiles' rows of `a` stay in the L2 cache while every panel is multiplied with them
_BUSY_SUMS = 8  # independent accumulators that are needed to hide the latency of a multiply-add
_UNROLL = 4


def _transposed(rows: list[Value]) -> list[Value]:
    """The transpose of a 4 by 4 block that is held as four vectors."""
    evens, odds = ([a.shuffle((i, i + 4, i + 2, i + 6), b) for a, b in (rows[:2], rows[2:])] for i in range(2))
    return [a.shuffle((i, i + 1, i + 4, i + 5), b) for i in (0, 2) for a, b in (evens, odds)]


@linker.routine
def pack(dtype: np.dtype, width: int) -> Function:
    """Copy a matrix into panels of `width` columns, each with its rows one after another and padded with zeros."""
    f = Function(POINTER, I64, POINTER, I64, I64, I64, I64)
    dest, panel_stride, source, row_stride, column_stride, rows, columns = f.parameters
    with f.loop(0, rows, _PACK_ROWS) as first, f.loop(0, columns, width) as left:
        panel = dest.at(left // width * panel_stride, dtype)
        corner, end = source.at(left * column_stride, dtype), f.least(first + _PACK_ROWS, rows)
        full = left + width <= columns
        rowwise = full & column_stride.equals(1)
        crosswise = full & ~rowwise & row_stride.equals(1) & (first + _PACK_ROWS <= rows) & (width >= 4)
        with f.when(rowwise), f.loop(first, end) as k:
            panel.at(k * width, dtype).store(corner.at(k * row_stride, dtype).load(dtype, width))
        with f.when(crosswise), f.loop(0, width, 4) as step, f.loop(first, end, 4) as k:
            j = f.least(step, width - 4)
            block = _transposed([corner.at(k + (j + i) * column_stride, dtype).load(dtype, 4) for i in range(4)])
            for i, row in enumerate(block):
                panel.at((k + i) * width + j, dtype).store(row)
        with f.when(~(rowwise | crosswise)):
            with f.loop(first, end) as k:
                panel.at(k * width, dtype).store(f.constant(0, dtype).splat(width))
            with f.loop(0, f.least(columns - left, width)) as j, f.loop(first, end) as k:
                panel.at(k * width + j, dtype).store(corner.at(k * row_stride + j * column_stride, dtype).load(dtype))
    return f


@linker.routine
def tile(dtype: np.dtype, lanes: int, rows: int, vectors: int, fixed_step: int) -> Function:
    """The microkernel: `c = a @ panel`, or `+=`, for a block of `rows` by `vectors` that stays in registers.

    `fixed_step` is `a`'s stride along the summed axis, or 0 if that is passed at run time. A constant stride saves
    address arithmetic in the unrolled loop. One above 1 means that `a` is packed.
    """
    f = Function(I64, POINTER, I64, I64, POINTER, POINTER, I64, I64, I64)
    k_size, a, a_row_stride, a_step, panel, c, c_row_stride, columns, adding = f.parameters
    row_stride, step = 1 if fixed_step > 1 else a_row_stride, fixed_step or a_step
    cells, width = list(itertools.product(range(rows), range(vectors))), vectors * lanes
    zero = f.constant(0, dtype).splat(lanes)
    sums = [{cell: Variable(zero) for cell in cells} for _ in range(max(1, min(_UNROLL, _BUSY_SUMS // len(cells))))]
    a_rows = [a.at(row_stride * i, dtype) for i in range(rows)]
    places = {(i, j): c.at(c_row_stride * i, dtype).at(j * lanes, dtype) for i, j in cells}
    for i in range(rows):
        f.call("llvm.prefetch.p0", places[i, 0], *(f.constant(flag, I32) for flag in (0, 3, 1)))

    def add_term(k: Value, ahead: int) -> None:
        totals, row = sums[ahead % len(sums)], panel.at(k * width, dtype).at(ahead * width, dtype)
        left: dict[int, Value] = {}
        right: dict[int, Value] = {}
        # Keep the operands of the tile's shorter side in registers, and stream the others through one register.
        for i, j in cells if vectors <= rows else sorted(cells, key=lambda cell: cell[1]):
            left[i] = left.get(i) or a_rows[i].at(k * step, dtype).at(ahead * step, dtype).load(dtype).splat(lanes)
            right[j] = right.get(j) or row.at(j * lanes, dtype).load(dtype, lanes)
            totals[i, j].set(f.intrinsic("fmuladd", left[i], right[j], totals[i, j].get()))

    even = k_size & -_UNROLL
    with f.loop(0, even, _UNROLL) as k:
        for ahead in range(_UNROLL):
            add_term(k, ahead)
    with f.loop(even, k_size) as k:
        add_term(k, 0)
    results = {cell: sum((totals[cell].get() for totals in sums[1:]), sums[0][cell].get()) for cell in cells}

    with f.when(columns >= width):
        with f.when(adding.equals(0)):
            for cell in cells:
                places[cell].store(results[cell])
            f.leave()
        for cell in cells:
            places[cell].store(places[cell].load(dtype, lanes) + results[cell])
        f.leave()
    edge = f.allocate(dtype, rows * width)
    for i, j in cells:
        edge.at(i * width + j * lanes, dtype).store(results[i, j])
    f.call(_write_edge(dtype), c, c_row_stride, edge, width, rows, columns, adding)
    return f


@linker.routine
def _write_edge(dtype: np.dtype) -> Function:
    f = Function(POINTER, I64, POINTER, I64, I64, I64, I64)
    c, c_row_stride, edge, width, rows, columns, adding = f.parameters
    with f.loop(0, rows) as i, f.loop(0, columns) as j:
        place, value = c.at(i * c_row_stride + j, dtype), edge.at(i * width + j, dtype).load(dtype)
        place.store(f.select(adding.equals(0), value, place.load(dtype) + value))
    return f


@linker.routine
def multiply(dtype: np.dtype) -> Function:
    """`c = a @ panels`, or `+=`. `last_tile` does the rows that are left after the whole tiles."""
    f = Function(POINTER, POINTER, *[I64] * 6, POINTER, I64, I64, I64, POINTER, I64, POINTER, I64, I64)
    whole_tile, last_tile, height, width, k_block, rows, columns, k_size = f.parameters[:8]
    a, a_tile_stride, a_row_stride, a_step, panels, panel_stride, c, c_row_stride, adding = f.parameters[8:]
    with f.loop(0, k_size, k_block) as k:
        steps, adds = f.least(k_block, k_size - k), adding | k
        top = Variable(a.at(k * a_step, dtype))
        with f.loop(0, rows, height * _TILES_PER_BLOCK) as first:
            panel = Variable(panels.at(k * width, dtype))
            with f.loop(0, columns, width) as j:
                block = Variable(top.get())
                with f.loop(first, f.least(first + height * _TILES_PER_BLOCK, rows), height) as i:
                    which = f.select(i + height <= rows, whole_tile, last_tile)
                    corner = c.at(i * c_row_stride + j, dtype)
                    factors = block.get(), a_row_stride, a_step, panel.get()
                    f.call(which, steps, *factors, corner, c_row_stride, columns - j, adds)
                    block.set(block.get().at(a_tile_stride, dtype))
                panel.set(panel.get().at(panel_stride, dtype))
            top.set(top.get().at(a_tile_stride * _TILES_PER_BLOCK, dtype))
    return f
