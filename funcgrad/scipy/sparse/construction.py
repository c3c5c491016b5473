"""SciPy's constructors and functions that build sparse matrices, for traced entries."""

import functools
import inspect
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import issparse

from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.operands import array
from funcgrad.scipy.replacements import Function, replaces
from funcgrad.scipy.sparse import algebra
from funcgrad.scipy.sparse.dense import as_array
from funcgrad.scipy.sparse.entries import (
    FLAT_FORMATS,
    Entries,
    entries_of,
    labels_like,
    picked,
    rearranged,
    scipy_class,
    structure,
)
from funcgrad.scipy.sparse.matrices import TracedSparse, is_scalar
from funcgrad.scipy.sparse.receptive import CLASSES


def _from_parts(cls: Any, format: str, parts: tuple[Any, ...], shape: Any, options: dict[str, Any]) -> Entries:
    """From `(data, (rows, columns))`, `(data, indices, indptr)` or `(data, offsets)`."""
    data, indices = array(parts[0]), structure(parts[1:])
    if len(parts) == 2 and format in ("bsr", "csc", "csr"):  # SciPy would sum the labels of duplicates
        cls, options = scipy_class("coo", issubclass(cls, scipy.sparse.spmatrix)), {}
    labels = cls((labels_like(data), *indices), shape, copy=True, **options)
    if labels.format not in FLAT_FORMATS:
        return picked(labels, data.reshape(-1)).but(loose=format == "dia")
    return entries_of(labels).but(values=data if labels.nnz == data.size else data[: labels.nnz])


def _construct(
    cls: Any, arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False, *args: Any, **options: Any
) -> Any:
    format, shape = cls.__name__[:3], structure(shape)
    if args:
        (options["blocksize"],) = args
    if type(arg1) is tuple and all(map(is_scalar, arg1)):  # a shape
        return cls(structure(arg1), shape, dtype, **options)
    if type(arg1) is tuple:
        entries = _from_parts(cls, format, arg1, shape, options)
    else:
        entries = entries_of(as_array(arg1)).styled(issubclass(cls, scipy.sparse.spmatrix))
        if shape is not None and tuple(shape) != entries.shape:
            dispatch.refuse(f"{cls.__name__} with another shape than its argument's", "Leave the shape out.")
    entries = entries.astype(dtype).asformat(format)
    return TracedSparse.of(entries.copy() if copy else entries)


for _cls in CLASSES:
    replaces(_cls)(functools.partial(_construct, _cls))


def _moving(function: Function) -> Function:
    """The stand-in for a function that only copies the entries of its first argument."""
    first, *names = inspect.signature(function).parameters

    def traceable(*args: Any, **kwargs: Any) -> Any:
        blocks, *rest = args or [kwargs.pop(first)]
        options = {name: structure(x) for name, x in (*zip(names, rest, strict=False), *kwargs.items())}
        dtype, format = options.pop("dtype", None), options.pop("format", None)
        entries = rearranged(lambda labels: function(labels, **options), blocks)
        return TracedSparse.of(entries.astype(dtype).asformat(format))

    return replaces(function)(traceable)


for _name in (
    "diags",
    "diags_array",
    "spdiags",
    "bmat",
    "block_array",
    "block_diag",
    "hstack",
    "vstack",
    "tril",
    "triu",
):
    _moving(getattr(scipy.sparse, _name))


def _labels(x: Any, entries: Entries) -> Any:
    return entries.pattern.copy() if issparse(x) else entries.pattern.toarray()


@replaces(scipy.sparse.kron)
def kron(A: Any, B: Any, format: str | None = None) -> Any:
    a, b = (entries_of(as_array(x)).summed() for x in (A, B))
    return TracedSparse.of(algebra.kron(a, b, scipy.sparse.kron(_labels(A, a), _labels(B, b), format)))


@replaces(scipy.sparse.kronsum)
def kronsum(A: Any, B: Any, format: str | None = None) -> Any:
    a, b = (entries_of(as_array(x)).summed() for x in (A, B))
    old_style = isinstance(scipy.sparse.kronsum(_labels(A, a), _labels(B, b)), scipy.sparse.spmatrix)
    left, right = (scipy.sparse.eye_array(x.shape[0], dtype=x.values.dtype) for x in (b, a))
    terms = entries_of(kron(left, A, "coo")), entries_of(kron(B, right, "coo"))
    return TracedSparse.of(algebra.on_union(np.add, *terms).styled(old_style).asformat(format))


@replaces(scipy.sparse.find)
def find(A: Any) -> tuple[Any, ...]:
    entries = entries_of(as_array(A)).summed().asformat("csr").but(loose=True).tight()
    return *(x.copy() for x in entries.coords), entries.values.copy()
