"""A matrix product whose left factor is read through tables of offsets, so that windows are never copied out."""

import itertools

import numpy as np

from funcgrad.compiler.ir.llvm import I64, POINTER, Function, Variable
from funcgrad.compiler.runtime import linker

MAX_ROWS = 10  # each row of a tile takes a general register for its address
_TERMS_PER_BLOCK = 256  # a panel's share of them stays in cache, and a long float32 sum keeps its precision
_TILES_PER_BLOCK = 16


@linker.routine
def multiply(dtype: np.dtype, lanes: int, rows: int, vectors: int) -> Function:
    """`c[i] = sum(a[row_offsets[i] + term_offsets[k]] * panel[k] for k in range(terms))`, for whole tiles of rows."""
    f = Function(POINTER, I64, POINTER, POINTER, I64, POINTER, I64, POINTER)
    c, c_row_stride, a, row_offsets, count, term_offsets, terms, panel = f.parameters
    cells, block = list(itertools.product(range(rows), range(vectors))), rows * _TILES_PER_BLOCK
    with (
        f.loop(0, count, block) as first,
        f.loop(0, terms, _TERMS_PER_BLOCK) as start,
        f.loop(first, f.least(first + block, count), rows) as top,
    ):
        a_rows = [a.at(row_offsets.at(top + i, I64).load(I64), dtype) for i in range(rows)]
        sums = {cell: Variable(f.constant(0, dtype).splat(lanes)) for cell in cells}
        with f.loop(start, f.least(start + _TERMS_PER_BLOCK, terms)) as k:
            offset, row = term_offsets.at(k, I64).load(I64), panel.at(k * (vectors * lanes), dtype)
            right = [row.at(j * lanes, dtype).load(dtype, lanes) for j in range(vectors)]
            for i in range(rows):
                left = a_rows[i].at(offset, dtype).load(dtype)
                for j in range(vectors):
                    sums[i, j].set(f.intrinsic("fmuladd", left, right[j], sums[i, j].get()))
        places = {(i, j): c.at((top + i) * c_row_stride, dtype).at(j * lanes, dtype) for i, j in cells}
        with f.when(start > 0):
            for cell in cells:
                sums[cell].set(sums[cell].get() + places[cell].load(dtype, lanes))
        for cell in cells:
            places[cell].store(sums[cell].get())
    return f
