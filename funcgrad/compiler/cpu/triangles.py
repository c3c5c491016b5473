"""The routines behind Cholesky and LU factors and triangular solves, of float64 matrices of any size.

They work in place, on matrices whose rows are contiguous and padded to whole vectors. All are left-looking: a block of
as many rows as a vector has `lanes` takes its whole update from the rows above while it stays in registers.
"""

import itertools

from funcgrad.compiler.ir.llvm import F64, I32, I64, POINTER, Function, Value, Variable
from funcgrad.compiler.runtime import linker

STRIP = 3  # vectors across a tile. With 4 or 8 rows, that fills 16 or 32 registers
UPDATE, UNIT, DIVIDE = range(3)  # how a tile ends: no solve, or one with ones or with the given numbers on the diagonal
_AHEAD = 12  # rows to prefetch, since the hardware does not follow a stride from page to page


def _prefetch(f: Function, place: Value) -> None:
    f.call("llvm.prefetch.p0", place, *(f.constant(flag, I32) for flag in (0, 3, 1)))


def _minus_product(f: Function, total: Value, x: Value, y: Value) -> Value:
    return f.intrinsic("fmuladd", -x.splat(y.lanes), y, total)


def _clamped(f: Function, lanes: int, rows: Value) -> list[Value]:
    """A block's row numbers. A short block repeats its last, so it must be stored from the bottom up."""
    return [f.least(i, rows - 1) for i in range(lanes)]


@linker.routine
def _tile(lanes: int, vectors: int) -> Function:
    """`c -= a[:, :k] @ b`, and then perhaps `c = solve(tril(a[:, k:]), c)`."""
    f = Function(POINTER, POINTER, I64, POINTER, I64, I64, I64, I64, I64)
    c, b, stride, a, a_row_stride, a_step, k_size, rows, ending = f.parameters
    numbers, cells = _clamped(f, lanes, rows), list(itertools.product(range(lanes), range(vectors)))
    a_rows = [a.at(i * a_row_stride, F64) for i in numbers]
    sums = {(i, j): Variable(c.at(numbers[i] * stride, F64).at(j * lanes, F64).load(F64, lanes)) for i, j in cells}
    with f.loop(0, k_size) as k:
        row = [b.at(k * stride, F64).at(j * lanes, F64).load(F64, lanes) for j in range(vectors)]
        if vectors > 1:
            _prefetch(f, a.at((k + _AHEAD) * a_step, F64))
        for i in range(lanes):
            factor = a_rows[i].at(k * a_step, F64).load(F64)
            for j in range(vectors):
                sums[i, j].set(_minus_product(f, sums[i, j].get(), factor, row[j]))
    with f.when(ending > UPDATE):
        for k_row in range(lanes):
            column = (k_size + numbers[k_row]) * a_step
            pivot = f.select(ending.equals(UNIT), 1.0, a_rows[k_row].at(column, F64).load(F64))
            row = [sums[k_row, j].get() for j in range(vectors)]
            with f.when(abs(pivot) < 1e-300, rare=True) as otherwise:  # its reciprocal could overflow
                for j in range(vectors):
                    sums[k_row, j].set(row[j] / pivot)
                otherwise()
                for j in range(vectors):
                    sums[k_row, j].set(row[j] * (1 / pivot))
            for i in range(k_row + 1, lanes):
                factor = a_rows[i].at(column, F64).load(F64)
                for j in range(vectors):
                    sums[i, j].set(_minus_product(f, sums[i, j].get(), factor, sums[k_row, j].get()))
    for i, j in cells[::-1]:
        c.at(numbers[i] * stride, F64).at(j * lanes, F64).store(sums[i, j].get())
    return f


@linker.routine
def _block(lanes: int) -> Function:
    """The tiles of the block of `x` from row `i`, between two columns, with the terms of its first `k` rows."""
    f = Function(POINTER, I64, POINTER, *[I64] * 8)
    x, stride, a, a_row_stride, a_step, size, i, k, left, right, ending = f.parameters
    rest = stride, a.at(i * a_row_stride, F64), a_row_stride, a_step, k, size - i, ending
    column = Variable(left)
    for vectors in (STRIP, 1):
        with f.loop(column.get(), right - (vectors - 1) * lanes, vectors * lanes) as j:
            f.call(_tile(lanes, vectors), x.at(i * stride + j, F64), x.at(j, F64), *rest)
            column.set(j + vectors * lanes)
    return f


@linker.routine
def substitute(lanes: int) -> Function:
    """`x = solve(tril(a), x)`. Negative strides from the last row make it solve with the upper triangle."""
    f = Function(POINTER, I64, POINTER, *[I64] * 5)
    *matrices, size, columns, ending = f.parameters
    with f.loop(0, size, lanes) as i:
        f.call(_block(lanes), *matrices, size, i, i, 0, columns, ending)
    return f


@linker.routine
def cholesky(lanes: int) -> Function:
    """The upper factor, from the upper triangle. A pivot that is not positive leaves 0 on the diagonal."""
    f = Function(POINTER, I64, I64)
    u, stride, size = f.parameters
    matrices, zero = (u, stride, u, 1, stride, size), f.constant(0, F64).splat(lanes)
    with f.loop(0, size, STRIP * lanes) as left:  # a strip of columns stays in the cache
        right = f.least(left + STRIP * lanes, size)
        with f.loop(0, left, lanes) as i:
            f.call(_block(lanes), *matrices, i, i, left, right, DIVIDE)
        with f.loop(left, right, lanes) as i:
            f.call(_block(lanes), *matrices, i, i, i, i + 1, UPDATE)
            places = [u.at((i + row) * stride + i, F64) for row in _clamped(f, lanes, size - i)]
            rows = [place.load(F64, lanes) for place in places]
            for k in range(lanes):
                square, numbers = rows[k].lane(k), f.vector(range(lanes), I32)
                scaled = rows[k] / square  # so that the next pivot need not wait for a square root
                root = f.select(square <= 0, 0.0, f.intrinsic("sqrt", square))
                with f.when(i + k < size):
                    places[k].store(f.select(numbers > k, rows[k] * (1 / root), f.select(numbers < k, zero, root)))
                rows[k + 1 :] = [_minus_product(f, rows[j], rows[k].lane(j), scaled) for j in range(k + 1, lanes)]
            f.call(_block(lanes), *matrices, i, i, i + lanes, right, DIVIDE)
    with f.loop(0, size) as i, f.loop(0, i & -lanes, lanes) as j:
        u.at(i * stride + j, F64).store(zero)
    return f


@linker.routine
def swap(lanes: int) -> Function:
    """Exchange each row from `first`, for `count` rows in the direction `step`, with the row that `pivots` names."""
    f = Function(POINTER, I64, POINTER, I64, I64, I64, I64)
    x, stride, pivots, first, count, step, columns = f.parameters
    with f.loop(0, count) as done:
        i = first + done * step
        other = pivots.at(i, I32).load(I32).cast(I64)
        with f.when(~other.equals(i)), f.loop(0, columns, lanes) as j:
            places = [x.at(row * stride + j, F64) for row in (i, other)]
            for place, value in zip(places, [place.load(F64, lanes) for place in places[::-1]], strict=True):
                place.store(value)
    return f


@linker.routine
def lu(lanes: int) -> Function:
    """Crout's elimination with partial pivoting, with the results of LAPACK's `getrf`."""
    f = Function(POINTER, I64, I64, POINTER)
    a, stride, size, pivots = f.parameters
    matrices, numbers = (a, stride, a, stride, 1, size), f.vector(range(lanes), I64)
    with f.loop(0, size, lanes) as left:
        with f.when(left > 0), f.loop(left, size, lanes) as i:
            f.call(_block(lanes), *matrices, i, left, left, left + 1, UPDATE)
        with f.loop(left, f.least(left + lanes, size)) as k:
            best, largest = Variable(k), Variable(abs(a.at(k * stride + k, F64).load(F64)))
            with f.loop(k + 1, size) as i:
                candidate = abs(a.at(i * stride + k, F64).load(F64))
                best.set(f.select(candidate > largest.get(), i, best.get()))
                largest.set(f.select(candidate > largest.get(), candidate, largest.get()))
            pivots.at(k, I32).store(best.get().cast(I32))
            f.call(swap(lanes), a, stride, pivots, k, 1, 1, size)
            pivot, top = a.at(k * stride + k, F64).load(F64), a.at(k * stride + left, F64).load(F64, lanes)
            after, at = numbers > k - left, numbers.equals(k - left)
            with f.when(~pivot.equals(0)), f.loop(k + 1, size) as i:
                place, factor = a.at(i * stride + left, F64), a.at(i * stride + k, F64).load(F64) / pivot
                row = place.load(F64, lanes)
                place.store(f.select(after, _minus_product(f, row, factor, top), f.select(at, factor, row)))
        f.call(_block(lanes), *matrices, left, left, left + lanes, size, UNIT)
    return f
