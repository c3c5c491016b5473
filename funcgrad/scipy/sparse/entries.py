"""A sparse matrix as a constant pattern and a vector of values, which may be traced.

The pattern is a SciPy matrix whose entries are their own *labels*: 1, 2, 3 and so on. SciPy does to the labels whatever
only moves entries, with its own checks and its own order, and one gather then does the same to the values.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from funcgrad.core.errors import ShapeError, TracingWarning, user_source, warn
from funcgrad.core.graph import hashable
from funcgrad.core.tracer import is_traced, snapshot
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.operands import array, concrete, promoted, resolved
from funcgrad.numpy.arrays.untraced import contents, first_traced
from funcgrad.ops.checks import require
from funcgrad.ops.floats import stays_at
from funcgrad.ops.indexing import add_at, getitem

FLAT_FORMATS = "csr", "csc", "coo"  # their `data` is a vector with one value for each entry
_USE = "the structure of a sparse matrix"
_REPAIR = "Only its entries may vary. Close over the indices, and do not compute them from traced values."


def scipy_class(format: str, old_style: bool) -> type:
    return getattr(scipy.sparse, f"{format}_{'matrix' if old_style else 'array'}")


def structure(x: Any) -> Any:
    """An index, a shape or an option, with plain values in place of traced ones."""
    if type(x) in (list, tuple):
        return type(x)(map(structure, x))
    if type(x) is slice:
        return slice(*structure((x.start, x.stop, x.step)))
    return concrete(x, _USE, _REPAIR) if is_traced(x := contents(x)) else x


def _positions(x: np.ndarray) -> np.ndarray:
    """An index array that is read-only, so that no trace copies or hashes it."""
    x = np.array(x, np.intp)
    x.flags.writeable = False
    return x


def take(values: Array, positions: np.ndarray) -> Array:
    return getitem(values, _positions(positions), index=())


def summed_at(size: int, terms: Array, positions: np.ndarray) -> Array:
    return add_at(np.zeros((size, *terms.shape[1:]), terms.dtype), terms, _positions(positions), index=())


def looked_up(values: Array, labels: Any) -> Array:
    """The values with these labels. The label 0 stands for an entry that is not stored."""
    if np.all(labels):
        return take(values, labels - 1)
    return take(np.concatenate([np.zeros(1, values.dtype), values]), labels)


def labels_like(x: Array, start: int = 0) -> np.ndarray:
    return np.arange(start + 1.0, start + 1.0 + x.size).reshape(x.shape)


def _flat(matrix: Any) -> Any:
    """A matrix of nonzero numbers in one of the flat formats, without the zeros that fill up blocks."""
    if matrix.ndim > 2:
        dispatch.refuse(f"a sparse array of {matrix.ndim} dimensions", "Reshape it to a matrix, or use .toarray().")
    flat = matrix if matrix.format in FLAT_FORMATS else matrix.tocsr()
    if not flat.data.all():
        flat.eliminate_zeros()
    return flat


def holding(matrix: Any, data: Array) -> Any:
    """A SciPy matrix with this `data`, which shares the indices of `matrix`."""
    out: Any = object.__new__(scipy_class(matrix.format, isinstance(matrix, scipy.sparse.spmatrix)))
    vars(out).update(vars(matrix), data=data)
    return out


@dataclasses.dataclass(frozen=True, eq=False)
class Entries:
    """The pattern is in a flat format, whichever `format` the user sees. Nothing writes into it."""

    pattern: Any
    values: Array
    format: str
    unique: bool = True  # no position is known to be stored twice
    loose: bool = False  # SciPy would have dropped those of the values that are 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pattern.shape

    @property
    def old_style(self) -> bool:
        return isinstance(self.pattern, scipy.sparse.spmatrix)

    @functools.cached_property
    def coords(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each value. A sparse vector counts as a row."""
        *rows, columns = self.pattern.tocoo(copy=False).coords
        return rows[0] if rows else np.zeros_like(columns), columns

    @functools.cached_property
    def _table(self) -> Any:
        """The pattern, or for CSC its transpose, in sorted rows that can be searched."""
        matrix = self.pattern.T if self.pattern.format == "csc" else self.pattern
        table = scipy.sparse.csr_array(matrix.reshape(1, -1) if matrix.ndim == 1 else matrix)
        return table if table.has_sorted_indices else table.sorted_indices()

    def labels_at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The labels at some positions of a matrix without duplicates."""
        if not (rows.size and self.values.size):
            return np.zeros(rows.shape)
        key = rows.ravel(), columns.ravel()
        return self._table[key[::-1] if self.pattern.format == "csc" else key].reshape(rows.shape)

    def but(self, **changes: Any) -> "Entries":
        return dataclasses.replace(self, **changes)

    def copy(self) -> "Entries":
        return self.but(values=self.values.copy())

    def astype(self, dtype: Any) -> "Entries":
        return self if dtype is None or self.values.dtype == dtype else self.but(values=self.values.astype(dtype))

    def styled(self, old_style: bool) -> "Entries":
        """As one of SciPy's matrices, or else as one of its arrays."""
        pattern = self.pattern.reshape(1, -1) if old_style and len(self.shape) == 1 else self.pattern
        return self.but(pattern=scipy_class(pattern.format, old_style)(pattern))

    def summed(self) -> "Entries":
        """The same matrix, with each position stored once."""
        if self.unique:
            return self
        (pattern := self.pattern.tocsr(copy=True)).sum_duplicates()
        summed = assembled(pattern.asformat(self.pattern.format), self.values, *self.coords)
        return summed.but(format=self.format, loose=self.loose)

    def asformat(self, format: str | None) -> "Entries":
        if format in (None, self.format):
            return self
        if format not in (*FLAT_FORMATS, "bsr", "dia", "dok", "lil"):
            raise ValueError(f"Format {format} is unknown.")
        pattern = self.pattern.asformat(format if format in FLAT_FORMATS else "csr", copy=True)
        if self.unique or format == "coo":
            converted = picked(pattern, self.values).but(unique=self.unique)
        else:
            pattern.sum_duplicates()
            converted = assembled(pattern, self.values, *self.coords)
        return converted.but(format=format, loose=self.loose or format in ("dia", "dok"))

    def transposed(self) -> "Entries":
        if self.format in FLAT_FORMATS:  # a view, as in SciPy
            return self.but(pattern=(pattern := self.pattern.T), format=pattern.format)
        return picked(self.pattern.T.tocsr(copy=True), self.values).but(format=self.format, loose=self.loose)

    def where(self, keep: np.ndarray) -> "Entries":
        """Without the entries for which `keep` is false."""
        return picked(holding(self.pattern, self.pattern.data * keep).copy(), self.values).but(
            format=self.format, unique=self.unique
        )

    def tight(self) -> "Entries":
        """Without the zeros that SciPy would have dropped, for code that is about to see which entries are stored."""
        repair = "Use .toarray(), or build the matrix from (values, (rows, columns)), which stores its zeros."
        use = "telling which entries a sparse matrix stores"
        if not self.loose:
            return self
        if is_traced(has_zeros := resolved(np.any(self.values == 0), use)):  # under vmap, or in a loop's body
            checked = {"error": ShapeError, "source": user_source()}
            message = f"the code asks which entries a sparse matrix stores, and that depends on the data. {repair}"
            return self.but(values=require(self.values, ~has_zeros, message=message, **checked), loose=False)
        if not has_zeros:
            return self.but(loose=False)
        tight = self.where(~concrete(stays_at(self.values, 0), use, repair))
        if concrete(np.any(tight.values == 0), use, repair):
            message = "an entry of this sparse matrix is 0 but may have a derivative, so it is stored, which in SciPy"
            warn(TracingWarning, f"{message} it is not. That matters if the result depends on it. {repair}")
        return tight

    def to_scipy(self) -> Any:
        """SciPy's own matrix, for values that are plain."""
        matrix = holding(self.pattern, self.values).copy()
        if self.loose:
            matrix.eliminate_zeros()
        return matrix.asformat(self.format)


class Outline:
    """All of some entries but their values. Equal structures give equal outlines."""

    def __init__(self, entries: Entries) -> None:
        self.entries, pattern = entries.but(values=None), entries.pattern
        indices = pattern.coords if pattern.format == "coo" else (pattern.indices, pattern.indptr)
        self._key = type(pattern), pattern.shape, entries.format, entries.unique, entries.loose, hashable(indices)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Outline) and self._key == other._key


def _relabelled(matrix: Any) -> Any:
    return holding(matrix, labels_like(matrix.data))


def picked(matrix: Any, values: Array) -> Entries:
    """From a new matrix that holds labels of `values`."""
    flat = _flat(matrix)
    unmoved = flat.data.size == values.size and np.array_equal(flat.data, labels_like(values))
    return Entries(_relabelled(flat), values.copy() if unmoved else take(values, flat.data - 1), matrix.format)


def filled(matrix: Any, compute: Callable[[Entries], Array]) -> Entries:
    """From a new matrix that has the right structure. `compute` is given that, and returns the values."""
    pattern = _relabelled(_flat(matrix))
    outline = Entries(pattern, pattern.data, matrix.format)
    return outline.but(values=compute(outline))


def assembled(matrix: Any, terms: Array, rows: np.ndarray, columns: np.ndarray) -> Entries:
    """The sum of some terms, each at a position that `matrix` stores."""
    return filled(matrix, lambda out: summed_at(out.values.size, terms, out.labels_at(rows, columns) - 1))


def entries_of(x: Any) -> Entries:
    """The entries of a sparse matrix, or of anything that makes a dense array."""
    if hasattr(type(x), "entries"):
        return x.entries
    if not scipy.sparse.issparse(x):
        dense = array(x)
        if not is_traced(dense):
            return entries_of(scipy.sparse.coo_array(dense))
        # An entry that is 0 may have a derivative, so all are stored.
        return picked(scipy.sparse.coo_array(labels_like(dense)), dense.reshape(-1)).but(loose=True)
    if x.format in FLAT_FORMATS:
        values = array(x.data)  # the user may have assigned a traced array
        pattern = _flat(holding(x, labels_like(values)).copy())
        return Entries(pattern, values, x.format, unique=pattern.format != "coo" and pattern.has_canonical_format)
    if x.format in ("bsr", "dia") and first_traced([x.data]) is not None:
        return picked(holding(x, labels_like(x.data)).copy(), x.data.reshape(-1)).but(loose=x.format == "dia")
    return entries_of(x.tocsr()).summed().but(format=x.format)


def rearranged(move: Callable[[Any], Any], blocks: Any) -> Entries:
    """`move(blocks)`, for a function of SciPy's that only copies the entries of some nested matrices and arrays."""
    pieces: list[Array] = []
    count, loose = 0, False

    def labelled(x: Any) -> Any:
        nonlocal count, loose
        if isinstance(x, list | tuple) or (type(x) is np.ndarray and x.dtype == object):
            return [*map(labelled, x)]
        if x is None:
            return None
        if scipy.sparse.issparse(x):
            entries = entries_of(x).summed()
            values, loose = entries.values, loose or entries.loose
            labels = holding(entries.pattern, entries.pattern.data + count).copy()
            labels = labels if entries.format in FLAT_FORMATS else labels.tocoo()
        else:
            values = array(x)
            labels = labels_like(values, count) * (True if is_traced(values) else values != 0)
            loose = loose or is_traced(values)
        pieces.append(values.reshape(-1))
        count += values.size
        return labels

    moved = move(labelled(blocks))
    return picked(moved, joined(pieces)).but(loose=loose)


def joined(pieces: Sequence[Array]) -> Array:
    return snapshot(pieces[0]) if len(pieces) == 1 else np.concatenate(promoted(pieces))
