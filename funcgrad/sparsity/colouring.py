"""Grouping columns, or rows, so that one product with a Jacobian gives the entries of a whole group."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from funcgrad.sparsity.sets import boolean, rows_of

_BOTH_WAYS = 0.6  # using both modes must cut the products to this share, since it runs the function twice

_RECOLOURINGS = 3


class Colouring(NamedTuple):
    """A colour for each column and for each row, or -1 for none.

    `places` has each entry's position in the products: first those of the columns' colours, and then the rows'.
    """

    columns: np.ndarray
    rows: np.ndarray
    places: np.ndarray

    @property
    def count(self) -> int:  # type: ignore[override]
        return count_of(self.columns) + count_of(self.rows)


def count_of(colours: np.ndarray) -> int:
    return int(colours.max(initial=-1)) + 1


def _longest_row(pattern: csr_array) -> int:
    return int(np.diff(pattern.indptr).max(initial=0))


def _by_rank(pattern: csr_array) -> np.ndarray | None:
    """Each column's latest position in a row, if that is a colouring. It is for independent blocks, and the best."""
    rows = rows_of(pattern)
    colours = np.full(pattern.shape[1], -1, rows.dtype)
    np.maximum.at(colours, pattern.indices, np.arange(pattern.nnz, dtype=rows.dtype) - pattern.indptr[rows])
    return colours if np.all((np.diff(colours[pattern.indices]) > 0) | (np.diff(rows) > 0)) else None


def _first_fit(columns: csr_array, order: list[int]) -> list[int]:
    """Each column in turn takes the first colour that none of its rows has. A row's colours are the bits of an int."""
    indices, ends = columns.indices.tolist(), columns.indptr.tolist()
    used, colours = [0] * columns.shape[1], [0] * columns.shape[0]
    for column in order:
        rows, taken = indices[ends[column] : ends[column + 1]], 0
        for row in rows:
            taken |= used[row]
        bit = ~taken & (taken + 1)
        for row in rows:
            used[row] |= bit
        colours[column] = bit.bit_length() - 1
    return colours


def _star_fit(neighbours: csr_array, order: list[int]) -> list[int]:
    """Two columns with a common neighbour share a colour only if that neighbour has a lower one."""
    indices, ends = neighbours.indices.tolist(), neighbours.indptr.tolist()
    around, colours = [0] * len(order), [0] * len(order)
    barred = [-1] * len(order)  # the colours that two of a column's neighbours may not share
    for column in order:
        near, taken = indices[ends[column] : ends[column + 1]], around[column]
        for other in near:
            taken |= around[other] & barred[other]
        bit = ~taken & (taken + 1)
        for other in near:
            around[other] |= bit
        barred[column], colours[column] = bit - 1, bit.bit_length() - 1
    return colours


def _best(fit: Callable[..., list[int]], graph: csr_array, degrees: np.ndarray, bound: int) -> np.ndarray:
    """The better of two orders: the given one, and that of the most conflicts first."""
    colours = np.array(fit(graph, list(range(len(degrees)))), np.int32)
    if count_of(colours) > bound and np.any(np.diff(degrees) > 0):
        other = np.array(fit(graph, np.argsort(-degrees, kind="stable").tolist()), np.int32)
        colours = min(colours, other, key=count_of)
    return colours


def _recoloured(columns: csr_array, colours: np.ndarray) -> np.ndarray:
    """First fit again, from the last colour to the first, which never needs more (Culberson's iterated greedy)."""
    used, new = np.zeros(columns.shape[1], np.int64), colours.copy()
    for colour in reversed(range(count_of(colours))):
        group = columns[members := np.flatnonzero(colours == colour)]  # they share no row, so all go at once
        taken = np.bitwise_or.reduceat(used[group.indices], group.indptr[:-1])
        used[group.indices] |= np.repeat(bit := ~taken & (taken + 1), np.diff(group.indptr))
        new[members] = np.bitwise_count(bit - 1)
    return new


def _of_columns(pattern: csr_array, transposed: csr_array) -> np.ndarray:
    if (colours := _by_rank(pattern)) is None:
        colours = _best(_first_fit, transposed, transposed @ np.diff(pattern.indptr), _longest_row(pattern))
        colours[np.diff(transposed.indptr) == 0] = -1
        for _ in range(_RECOLOURINGS):
            if _longest_row(pattern) < count_of(colours) < 63:
                colours = _recoloured(transposed, colours)
    return colours


def _split(pattern: csr_array, transposed: csr_array, longest: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Colours of columns for the rows of at most `longest` entries, colours of the others, and which those are."""
    long = np.diff(pattern.indptr) > longest
    if not long.any():
        return _of_columns(pattern, transposed), np.full(len(long), -1), long
    rows = rows_of(pattern)
    short, rest = (boolean(rows[mask], pattern.indices[mask], pattern.shape) for mask in (~long[rows], long[rows]))
    return _of_columns(short, short.T.tocsr()), _of_columns(rest.T.tocsr(), rest), long


def _splits(pattern: csr_array, most: int) -> Iterator[tuple[float, int]]:
    """Lengths at which to split the rows, each after the least cost that it can have."""
    lengths = np.diff(pattern.indptr)
    yield _longest_row(pattern), _longest_row(pattern)
    for longest in {int(lengths[lengths <= 2**k].max(initial=0)) for k in range(int(_BOTH_WAYS * most).bit_length())}:
        if longest and (long := lengths > longest).any() and long.sum() < len(long) / 2:
            yield (longest + np.bincount(pattern[long].indices).max()) / _BOTH_WAYS, longest


def fewest_possible(pattern: csr_array) -> int:
    """A bound on the colours of either columns or rows."""
    return min(_longest_row(pattern), int(np.bincount(pattern.indices).max(initial=0)))


def colouring(pattern: csr_array) -> Colouring:
    """By columns, by rows, or from both sides, whichever needs the fewest products."""
    sides, (m, n), most = (pattern, pattern.T.tocsr()), pattern.shape, fewest_possible(pattern)
    ways = sorted((bound, side, longest) for side in (0, 1) for bound, longest in _splits(sides[side], most))
    best, symmetric = (
        np.inf,
        m == n and all(np.array_equal(*(getattr(x, k) for x in sides)) for k in ("indptr", "indices")),
    )
    for bound, side, longest in ways:
        if bound < best and not (symmetric and side):
            first, second, long = _split(sides[side], sides[1 - side], longest)
            if (cost := (count_of(first) + count_of(second)) / (_BOTH_WAYS if long.any() else 1)) < best:
                best, found = cost, (side, first, second, long)
    side, first, second, long = found
    (columns, rows), i, j = (second, first) if side else (first, second), rows_of(pattern), pattern.indices
    ahead = columns[j] * np.int64(m) + i
    if not count_of(rows):
        return Colouring(columns, rows, ahead)
    back = count_of(columns) * m + rows[i] * np.int64(n) + j
    return Colouring(columns, rows, np.where(~long[j] if side else long[i], back, ahead))


def star_colouring(pattern: csr_array) -> Colouring:
    """For a symmetric matrix, each of whose entries can be read from its own row or from its mirror's."""
    n, i, j = pattern.shape[0], rows_of(pattern), pattern.indices
    lengths, colours = np.diff(pattern.indptr), _by_rank(pattern)
    if colours is not None and np.all(lengths[i] == lengths[j]):  # full blocks, where symmetry saves nothing
        return Colouring(colours, np.full(n, -1), colours[j] * np.int64(n) + i)
    neighbours = boolean(i[i != j], j[i != j], pattern.shape)
    # A dense row must come first, or it would force every column to have its own colour.
    if _longest_row(pattern) > 16 * max(lengths.mean(), 4):
        colours = np.array(_star_fit(neighbours, np.argsort(-lengths, kind="stable").tolist()), np.int32)
    else:
        colours = _best(_star_fit, neighbours, lengths, 1)
    colours[lengths == 0] = -1
    own = colours[i] <= colours[j]  # a row's neighbours of a higher colour may share it, but not those of a lower one
    row, column = np.where(own, j, i), np.where(own, i, j)
    return Colouring(colours, np.full(n, -1), colours[column] * np.int64(n) + row)
