"""The methods of SciPy's own sparse matrices, for when an argument is traced, or their `.data` has become so."""

import abc
from typing import Any

from scipy.sparse import issparse

from funcgrad.core import journal, tree
from funcgrad.core.scopes import running
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.untraced import first_traced
from funcgrad.ops.casts import attach
from funcgrad.scipy.replacements import Function, for_methods, stand_in
from funcgrad.scipy.sparse.entries import entries_of
from funcgrad.scipy.sparse.matrices import TracedSparse, from_leaves, to_leaves

_IN_PLACE = "__setitem__", "setdiag", "__imul__", "__itruediv__", "sum_duplicates", "sort_indices", "eliminate_zeros"
_AS_THEY_ARE = "__init__", "dtype", "format", "get_shape", "ndim", "shape"
_set_class = vars(object)["__class__"].__set__


# An object can only change to a class with the same layout. SciPy's arrays descend from ABC, and DOK from dict.
class _OnAbc(abc.ABC, TracedSparse):
    pass


class _OnDict(TracedSparse, dict):
    pass


for _name in (*(name for name in vars(dict) if not hasattr(TracedSparse, name) and name[0] != "_"), "__contains__"):
    setattr(_OnDict, _name, lambda *_: dispatch.refuse("a DOK matrix as a dict", "Index it, or call .tocoo()."))
for _cls in (_OnAbc, _OnDict):
    tree.register(_cls, to_leaves, from_leaves)


def _with_layout_of(kind: Any) -> type:
    while kind.__dictoffset__:
        kind = kind.__base__
    return {abc.ABC: _OnAbc, dict: _OnDict}.get(kind, TracedSparse)


def _make_traced(matrix: Any, args: list[Any]) -> None:
    """Turn a matrix into a `TracedSparse` in place, so that its aliases see a write. The transform's end undoes it."""
    journal.refuse_in_block("it changes a sparse matrix")
    entries, kind, members = entries_of(matrix), type(matrix), vars(matrix).copy()
    anchor = first_traced([entries.values, *(entries_of(x).values if issparse(x) else x for x in args)])
    values = entries.values if anchor is entries.values else attach(entries.values, anchor)

    def give_back() -> None:
        vars(matrix).clear()
        vars(matrix).update(members)
        _set_class(matrix, kind)

    vars(matrix).clear()
    _set_class(matrix, _with_layout_of(kind))
    TracedSparse.__init__(matrix, entries.but(values=values))
    outermost = running.get()[0]
    outermost.borrowed = {**outermost.borrowed, id(matrix): give_back}


def _for_method(method: Any) -> Function | None:
    matrix, name = method.__self__, getattr(method, "__name__", "")
    if not issparse(matrix) or isinstance(matrix, TracedSparse) or name in _AS_THEY_ARE:
        return None
    if name.startswith("_") and not (name.startswith("__") and hasattr(TracedSparse, name)):
        return None
    is_getter = isinstance(getattr(type(matrix), name, None), property)

    def traceable(*args: Any, **kwargs: Any) -> Any:
        if name in _IN_PLACE or (name in ("__iadd__", "__isub__") and matrix.format == "lil"):
            _make_traced(matrix, [*args, *kwargs.values()])
        found = getattr(matrix if isinstance(matrix, TracedSparse) else TracedSparse(entries_of(matrix)), name)
        return found if is_getter else found(*args, **kwargs)

    return stand_in(method, traceable)


for_methods.append(_for_method)
