"""Assignments to the items of a sparse matrix. They are logged, so that a loop of them takes linear time."""

import bisect
from typing import Any

import numpy as np
import scipy.sparse

from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array
from funcgrad.ops.casts import cast
from funcgrad.scipy.sparse.entries import (
    FLAT_FORMATS,
    Entries,
    entries_of,
    joined,
    labels_like,
    looked_up,
    picked,
    scipy_class,
    take,
)


class Writes:
    """A matrix, and the values that were written into it since. Their labels go on from the matrix's own."""

    def __init__(self, base: Entries) -> None:
        self.base = base.summed().copy()
        self.chunks, self.starts = [self.base.values], [0, self.base.values.size]
        self.labels: dict[tuple[int, int], int] = {}  # by position. A 0 removes the entry

    def positions(self, key: Any) -> tuple[np.ndarray, np.ndarray]:
        shape = self.base.shape
        rows, columns = np.indices((1, *shape)[-2:], sparse=True)
        grids = (rows, columns) if len(shape) == 2 else (rows[0], columns[0])
        key = key.toarray() if scipy.sparse.issparse(key) else key
        rows, columns = (np.asarray(np.broadcast_to(grid, shape)[key]) for grid in grids)
        return rows, columns

    def write(self, rows: np.ndarray, columns: np.ndarray, value: Any) -> None:
        if scipy.sparse.issparse(value):
            entries = entries_of(value).summed()
            values, labels = entries.values, entries.pattern.toarray()
        else:
            values = array(value.A if isinstance(value, np.matrix) else value)
            stores_zeros = is_traced(values) or self.base.format in FLAT_FORMATS
            labels = labels_like(values) * (True if stores_zeros else values != 0)
        if np.squeeze(labels).shape != np.squeeze(rows).shape:
            labels = np.broadcast_to(labels, rows.shape)
        labels = np.where(labels, labels + self.starts[-1], 0).astype(np.intp)
        self.labels.update(zip(_pairs(rows, columns), labels.ravel().tolist(), strict=True))
        self.chunks.append(cast(values, self.base.values.dtype).flatten())
        self.starts.append(self.starts[-1] + values.size)

    def read(self, rows: np.ndarray, columns: np.ndarray) -> Entries | Array:
        """One entry, or a block. It touches only the chunks that hold them."""
        older = self.base.labels_at(rows, columns).astype(np.intp).ravel().tolist()
        labels = [*map(self.labels.get, _pairs(rows, columns), older)]
        by_chunk: dict[int, list[int]] = {0: []}
        for label in (stored := sorted({*labels} - {0})):
            by_chunk.setdefault(bisect.bisect_left(self.starts, label) - 1, []).append(label)
        parts = [(i, np.array(found, np.intp)) for i, found in by_chunk.items() if found or not stored]
        values = joined([take(self.chunks[i], found - self.starts[i] - 1) for i, found in parts])
        block = np.searchsorted([0, *stored], labels).reshape(rows.shape)
        if not rows.shape:
            return looked_up(values, block)
        return self._like_base(scipy_class("csr", self.base.old_style)(block), values)

    def entries(self) -> Entries:
        written = np.array([*self.labels], np.intp).reshape(-1, 2).T
        untouched = ~np.isin(self.base.pattern.data, self.base.labels_at(*written))
        labels = np.concatenate([self.base.pattern.data[untouched], [*self.labels.values()]])
        coords = [np.concatenate([old[untouched], new]) for old, new in zip(self.base.coords, written, strict=True)]
        shape = self.base.shape
        matrix = scipy_class("coo", self.base.old_style)((labels, tuple(coords[-len(shape) :])), shape)
        return self._like_base(matrix.asformat(self.base.pattern.format), joined(self.chunks))

    def _like_base(self, labels: Any, values: Array) -> Entries:
        format = self.base.format
        return picked(labels, values).but(format=format, loose=self.base.loose or format not in FLAT_FORMATS)


def _pairs(rows: np.ndarray, columns: np.ndarray) -> Any:
    return zip(rows.ravel().tolist(), columns.ravel().tolist(), strict=True)
