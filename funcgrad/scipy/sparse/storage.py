"""The attributes, conversions and items of a sparse matrix with traced entries."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from scipy.sparse import issparse

from funcgrad.core import journal
from funcgrad.core.errors import ConversionError, ShapeError
from funcgrad.core.tracer import check_unsealed, is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch, views
from funcgrad.numpy.arrays.operands import array, concrete
from funcgrad.scipy.sparse import algebra
from funcgrad.scipy.sparse.dense import as_array, as_matrix
from funcgrad.scipy.sparse.entries import (
    FLAT_FORMATS,
    Entries,
    entries_of,
    looked_up,
    picked,
    rearranged,
    scipy_class,
    structure,
)
from funcgrad.scipy.sparse.receptive import receptive
from funcgrad.scipy.sparse.writes import Writes

_STRUCTURE = "indices", "indptr", "row", "col", "coords", "has_sorted_indices", "has_canonical_format", "getnnz"
DENSIFY = "Call .toarray() first, or work on .data."


class Storage:
    """The part of `TracedSparse` that does no arithmetic."""

    __array_priority__ = 10.1  # an ndarray's operators yield to it
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, entries: Entries, *args: Any, **kwargs: Any) -> None:
        if not isinstance(entries, Entries):
            dispatch.refuse("type(A)(...) of a sparse matrix", "Write A.__class__(...).")
        self._state: Entries | Writes = entries
        self._anchor = entries.values  # near the surface, where `holds_traced` looks

    @classmethod
    def of(cls, entries: Entries) -> Any:
        """The matrix with these entries, which is SciPy's own if they are plain."""
        return cls(entries) if is_traced(entries.values) else receptive(entries.to_scipy())

    @property
    def entries(self) -> Entries:
        if isinstance(self._state, Writes):
            self._state = self._state.entries()
        return self._state

    @property
    def _base(self) -> Entries:
        """It has the right shape, dtype and class, and costs nothing between two writes."""
        return self._state.base if isinstance(self._state, Writes) else self._state

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """SciPy's class, for `isinstance` and `issparse`. But a constant matrix's operators must yield to this one."""
        frame: Any = sys._getframe(1)
        while frame.f_code.co_name in ("__instancecheck__", "issparse"):
            frame = frame.f_back
        if frame.f_globals.get("__name__", "").startswith("scipy.sparse._") and "self" in frame.f_code.co_varnames:
            return type(self)
        return scipy_class(self.format, self._base.old_style)

    shape = property(lambda self: self._base.shape)
    ndim = property(lambda self: len(self.shape))
    dtype = property(lambda self: self._base.values.dtype)
    format = property(lambda self: self._base.format)
    nnz = size = property(lambda self: self._visible().values.size)
    T = property(lambda self: self.transpose())
    real = property(lambda self: self._with(np.real(self.entries.values).copy()))
    imag = property(lambda self: self._with(np.imag(self.entries.values).copy()))

    def __funcgrad_reaches__(self) -> tuple[Any, ...]:
        return self.entries.values, self.entries.pattern

    def __repr__(self) -> str:
        return f"<{self.__class__.__name__} of shape {self.shape} with traced entries of dtype {self.dtype}>"

    def __len__(self) -> NoReturn:
        raise TypeError("a sparse array has no length. Use .shape[0] or .nnz.")

    def __float__(self) -> NoReturn:
        raise ConversionError(f"a sparse matrix with traced entries cannot become a plain array or number. {DENSIFY}")

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(self.shape[0]))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__((1, 1)), name):
            raise AttributeError(f"'{self.__class__.__name__}' object has no attribute '{name}'")
        if name not in _STRUCTURE:
            dispatch.refuse(f"{self.__class__.__name__}.{name}", DENSIFY)
        found = getattr(self._visible().pattern.copy(), name)
        for indices in found if type(found) is tuple else [found] * (type(found) is np.ndarray):
            indices.flags.writeable = False  # a write would be lost
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (*_STRUCTURE[:5], "shape"):
            dispatch.refuse(f"an assignment to a sparse matrix's .{name}", "Make a new matrix.")
        object.__setattr__(self, name, value)

    def _visible(self) -> Entries:
        self._state = self.entries.tight()
        return self._state

    def _with(self, values: Array) -> Any:
        return self.of(self.entries.but(values=values))

    def _mapped(self, function: Callable[[Array], Array]) -> Any:
        """Apply to each entry a function that keeps 0."""
        summed = self.entries.summed()
        return self.of(summed.but(values=function(summed.values)))

    def _dense(self, x: Array) -> Any:
        return as_matrix(x) if self._base.old_style and x.shape else x

    def _like(self, x: Any) -> Entries:
        return entries_of(as_array(x)).styled(self._base.old_style).asformat(self.format)

    def _become(self, state: Entries | Writes) -> None:
        journal.refuse_in_block("it changes a sparse matrix")
        check_unsealed(self._anchor)
        self._state = state

    @property
    def data(self) -> Array:
        if self.format not in FLAT_FORMATS:
            dispatch.refuse(f"the .data of a sparse matrix in {self.format} format", "Call .tocsr() first.")
        return self._visible().values

    @data.setter
    def data(self, values: Any) -> None:
        if (values := array(values)).shape != self.data.shape:
            raise ShapeError(f"a sparse matrix with {self.nnz} entries cannot take .data of shape {values.shape}.")
        self._become(self.entries.but(values=values))

    # Conversions

    def asformat(self, format: str | None, copy: bool = False) -> Any:
        if format in (None, self.format):
            return self.copy() if copy else self
        return self.of(self.entries.asformat(format))

    def tobsr(self, blocksize: Any = None, copy: bool = False) -> Any:
        return self.asformat("bsr", copy)  # the blocks show only in attributes that are refused

    def toarray(self, order: Any = None, out: Any = None) -> Array:
        if out is not None:
            dispatch.refuse("toarray with out", "Assign its result instead.")
        dense = views.as_array(algebra.to_dense(self.entries))
        return dense.copy("F") if (order or ("F" if self.format == "csc" else "C")) == "F" else dense

    def todense(self, order: Any = None, out: Any = None) -> Any:
        return self._dense(self.toarray(order, out))

    def copy(self) -> Any:
        return self.of(self.entries.copy())

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def __copy__(self) -> Any:
        return self.of(self.entries)

    def astype(self, dtype: Any, casting: Any = "unsafe", copy: bool = True) -> Any:
        if self.dtype == dtype:
            return self.asformat(None, copy)
        return self._mapped(lambda x: x.astype(dtype, casting=casting))

    def asfptype(self) -> Any:
        return self if self.dtype.kind in "fc" else self.astype(np.result_type(self.dtype, np.float32))

    def sum_duplicates(self) -> None:
        if not self.entries.unique or not getattr(self.entries.pattern.copy(), "has_sorted_indices", False):
            self._become(self.entries.but(unique=False).summed())

    def sort_indices(self) -> None:
        self._become(self.sorted_indices().entries)

    def sorted_indices(self) -> Any:
        entries = self.entries
        ordered = picked(entries.pattern.sorted_indices(), entries.values)
        return self.of(entries.but(pattern=ordered.pattern, values=ordered.values))

    def eliminate_zeros(self) -> None:
        self._become(self.entries.but(loose=True))

    def nonzero(self) -> tuple[np.ndarray, ...]:
        keep = concrete(self.entries.values != 0, "nonzero", "Use .row and .col, or .toarray() with np.where.")
        return self.entries.where(keep).pattern.nonzero()

    # Moving entries

    def transpose(self, axes: Any = None, copy: bool = False) -> Any:
        self._base.pattern.transpose(axes)  # for SciPy's error
        return self.of((self.entries.copy() if copy else self.entries).transposed())

    def reshape(self, *shape: Any, order: str = "C", copy: bool = False) -> Any:
        return self.of(rearranged(lambda labels: labels.reshape(*structure(shape), order=order), self))

    def __getitem__(self, key: Any) -> Any:
        key = structure(key)
        if isinstance(self._state, Writes) and (at := self._state.positions(key))[0].ndim != 1:
            part = self._state.read(*at)
            return self.of(part) if isinstance(part, Entries) else part
        entries = self.entries.summed()
        labels = (entries.pattern.tocsr() if entries.format == "coo" else entries.pattern)[key]
        if self.format in ("dok", "lil") and not issparse(labels) and np.ndim(labels):  # they keep a selection sparse
            labels = scipy_class("csr", entries.old_style)(np.atleast_2d(labels) if self.format == "lil" else labels)
        if not issparse(labels):
            part = looked_up(entries.values, np.asarray(labels))
            return as_matrix(part) if isinstance(labels, np.matrix) else part
        part = picked(labels, entries.values).but(loose=entries.loose)
        return self.of(part.asformat(self.format) if labels.ndim == 2 else part)

    def getrow(self, i: int) -> Any:
        return self[[i], :].tocsr()

    def getcol(self, j: int) -> Any:
        return self[:, [j]]

    def __setitem__(self, key: Any, value: Any) -> None:
        writes = self._state if isinstance(self._state, Writes) else Writes(self._state)
        self._become(writes)
        writes.write(*writes.positions(structure(key)), value)

    def setdiag(self, values: Any, k: int = 0) -> None:
        values, k = array(values), structure(k)
        if not -self.shape[0] < k < self.shape[1]:
            raise ValueError(f"setdiag: a matrix of shape {self.shape} has no diagonal {k}.")
        at = np.arange(min(self.shape[0] + min(k, 0), self.shape[1] - max(k, 0), *values.shape[:1]))
        self[at - min(k, 0), at + max(k, 0)] = values[: at.size] if values.shape else values


for _name in (*FLAT_FORMATS, "dia", "dok", "lil"):
    setattr(Storage, f"to{_name}", functools.partialmethod(Storage.asformat, _name))
