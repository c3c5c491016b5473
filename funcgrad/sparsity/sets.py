"""Numbered sets of a Jacobian's columns. A union is only noted, so a wide set costs nothing until it is listed."""

import array
import bisect
from collections.abc import Sequence
from typing import NoReturn, TypeAlias

import numpy as np
from scipy.sparse import csr_array, vstack

from funcgrad.core.errors import DensityError, Source

Ids: TypeAlias = np.ndarray  # of sets, as `ID`

ID = np.dtype(np.int32)
_FEW = 16  # sets, which are searched one by one if they are still there after as many levels


def boolean(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    """A pattern with these entries, each once and in order."""
    return csr_array((np.ones(len(rows), bool), (rows.astype(ID, copy=False), columns.astype(ID, copy=False))), shape)


def rows_of(pattern: csr_array) -> np.ndarray:
    """The row of each stored entry."""
    return np.repeat(np.arange(pattern.shape[0], dtype=ID), np.diff(pattern.indptr))


def entry_limit(rows: int, columns: int) -> int:
    """The most entries that a pattern of this shape may have."""
    return max(10**6, 100 * (rows + columns), min(rows * columns // 4, 2 * 10**7))


class Sets:
    """Set 0 is empty, sets 1 to `columns` hold one column each, and each later one is a union of earlier ones."""

    def __init__(self, columns: int, limit: int) -> None:
        self.columns, self.limit = columns, limit
        self.source: Source | None = None  # of the operation in hand
        self._members, self._ends = array.array("i"), array.array("q", bytes(8 * (columns + 2)))
        self._sources: list[tuple[int, Source | None]] = [(0, None)]  # from each set on
        self._widest = 0, 0  # the most entries that one set has added to a listing, and that set

    def __len__(self) -> int:
        return len(self._ends) - 1

    def _next(self) -> int:
        if self._sources[-1][1] != self.source:
            self._sources.append((len(self), self.source))
        return len(self)

    def union(self, ids: frozenset[int]) -> int:
        if len(ids) <= 1:
            return next(iter(ids), 0)
        new = self._next()
        self._members.extend(ids)
        self._ends.append(len(self._members))
        return new

    def check_room(self, members: int) -> None:
        if members > 4 * self.limit:
            self._refuse(self._next())

    def unions(self, members: Ids, counts: np.ndarray) -> Ids:
        """A new set for each run of `members`, whose lengths are `counts`."""
        first = self._next()
        self.check_room(members.size)
        self._ends.frombytes((len(self._members) + np.cumsum(counts, dtype=np.int64)).tobytes())
        self._members.frombytes(members.astype(ID, copy=False).tobytes())
        return np.arange(first, first + len(counts), dtype=ID)

    def grouped(self, groups: np.ndarray, members: Ids, count: int) -> Ids:
        """For each of `count` groups, the union of the members that are in it."""
        return self.unions(members[np.argsort(groups)], np.bincount(groups, minlength=count))

    def widest_source(self) -> Source | None:
        return self._source_of(self._widest[1])

    def _source_of(self, union: int) -> Source | None:
        return self._sources[bisect.bisect(self._sources, union, key=lambda item: item[0]) - 1][1]

    def _refuse(self, union: int) -> NoReturn:
        raise DensityError(
            f"this line makes the derivative dense: it would have over {self.limit:,} entries. Make the shared value "
            "an unknown with an equation of its own, use products (fg.jvp, fg.vjp, fg.hvp) or fg.jacfwd, or give "
            "pattern= if it is sparser than it seems.",
            self._source_of(union),
        )

    def listed(self, rows: np.ndarray, ids: Ids, count: int) -> csr_array:
        """The pattern with `count` rows, each of which is the union of the sets that are paired with it."""
        if not ids.all():
            rows, ids = rows[ids != 0], ids[ids != 0]
        if ids.max(initial=0) <= self.columns:
            return boolean(rows, ids - 1, (count, self.columns))
        size = len(self)
        table = csr_array(
            (np.ones(len(self._members), bool), np.array(self._members), np.array(self._ends, ID)), (size, size)
        )
        frontier = boolean(rows, ids, (count, size))
        if count > 4096:  # a sample of the rows shows most dense patterns, far sooner
            self._expanded(frontier[np.random.default_rng(0).random(count) < 1 / 64], table, self.limit // 16)
        found = self._expanded(frontier, table, self.limit)
        found.sort_indices()
        return csr_array((found.data, found.indices.astype(ID) - 1, found.indptr.astype(ID)), (count, self.columns))

    def _expanded(self, frontier: csr_array, table: csr_array, limit: int) -> csr_array:
        """Replace each union by its members, until only single columns are left."""
        shape, rows, total = frontier.shape, np.arange(frontier.shape[0], dtype=ID), 0
        found_rows, found_ids = [rows[:0]], [rows[:0]]
        while frontier.nnz:
            at, ids = rows[rows_of(frontier)], frontier.indices
            inner = ids > self.columns
            single = ~inner & (ids != 0)
            found_rows.append(at[single])
            found_ids.append(ids[single])
            if not inner.any():
                break
            (rows, at), (unions, ids) = (np.unique(x[inner], return_inverse=True) for x in (at, ids))
            if (total := total + len(found_ids[-1])) > 2 * limit:
                self._refuse(unions[-1])
            if len(unions) <= _FEW < len(found_ids):
                members = self._searched(unions, shape[1])
            else:  # where many rows share few sets, each is listed once
                members = (
                    self._expanded(table[unions], table, limit) if len(unions) < 0.6 * len(rows) else table[unions]
                )
            frontier = self.product(boolean(at, ids, (len(rows), len(unions))), members, unions, limit)
        return boolean(np.concatenate(found_rows), np.concatenate(found_ids), shape)

    def _below(self, union: int, first: int) -> list[int]:
        """The sets numbered below `first` that a set is made of."""
        seen, pending = {0, union}, [union]
        while pending:
            if (i := pending.pop()) >= first:
                new = {*self._members[self._ends[i] : self._ends[i + 1]]} - seen
                seen |= new
                pending += new
        return [i for i in seen if 0 < i < first]

    def extent(self, arrays: Sequence[Ids], first: int) -> tuple[int, int]:
        """A measure that grows if any of these sets does. For a few, it does not look into those below `first`."""
        ids = np.concatenate([np.zeros(0, ID), *arrays], axis=None)
        if len(ids) > _FEW**2:
            return len(ids), self.listed(np.arange(len(ids)), ids, len(ids)).nnz
        return len(ids), sum(len(self._below(union, first)) for union in ids.tolist())

    def _searched(self, unions: Ids, size: int) -> csr_array:
        ids = [np.array(self._below(union, self.columns + 1), ID) for union in unions.tolist()]
        return boolean(np.repeat(np.arange(len(ids)), [*map(len, ids)]), np.concatenate(ids), (len(ids), size))

    def product(self, uses: csr_array, members: csr_array, unions: Ids, limit: int) -> csr_array:
        """`uses @ members`, in blocks of rows if it may pass the limit."""
        if not uses.nnz:
            return uses @ members
        sizes = np.diff(members.indptr).astype(np.int64)
        shares = np.bincount(uses.indices, minlength=len(sizes)) * sizes
        self._widest = max(self._widest, (int(shares.max()), int(unions[shares.argmax()])))
        if shares.sum() <= limit:
            return uses @ members
        work, blocks, total = np.cumsum(uses @ sizes), [], 0
        ends = np.unique(np.searchsorted(work, np.arange(0, work[-1], limit // 4)))
        for start, stop in zip([0, *ends], [*ends, len(work)], strict=True):
            blocks.append(uses[start:stop] @ members)
            if (total := total + blocks[-1].nnz) > limit:
                self._refuse(unions[shares.argmax()])
        return vstack(blocks, format="csr")
