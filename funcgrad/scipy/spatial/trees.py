"""KD-trees of traced points. The neighbours are found on plain values, and distances are computed again from those."""

import functools
from types import MethodType
from typing import Any

import numpy as np
import scipy.spatial

from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.indexing import take
from funcgrad.numpy.arrays.operands import array, concrete
from funcgrad.numpy.arrays.untraced import first_traced
from funcgrad.scipy.replacements import Function, for_methods, replaces, stand_in

_CLASSES = scipy.spatial.cKDTree, scipy.spatial.KDTree
_SEARCHES = "query_ball_point", "query_ball_tree", "query_pairs"  # which return only indices
_REPAIR = "Find the neighbours outside the transform, or use scipy.spatial.distance.cdist."


def _plain(x: Any) -> Any:
    if type(x) is Tree:
        return x.plain
    return x if first_traced([x]) is None else concrete(array(x), "a search for neighbours", _REPAIR)


def _on_values(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*map(_plain, args), **{name: _plain(x) for name, x in kwargs.items()})


class Tree:
    """Stands for a `KDTree`."""

    def __init__(self, plain: Any, data: Any) -> None:
        self.plain, self.data = plain, array(data).astype(float)
        self.n, self.m = plain.n, plain.m

    def __funcgrad_reaches__(self) -> tuple[Any, ...]:
        return (self.data,)

    def query(self, x: Any, k: Any = 1, eps: float = 0, p: float = 2, *args: Any, **kwargs: Any) -> tuple[Array, Any]:
        distances, found = _on_values(self.plain.query, x, k, eps, p, *args, **kwargs)
        x, missing = array(x), np.isinf(distances)
        gaps = take(self.data, np.where(missing, 0, found), 0) - (x[..., None, :] if np.ndim(found) == x.ndim else x)
        if (box := self.plain.boxsize) is not None:
            gaps = gaps - box * np.round(gaps / np.where(box > 0, box, np.inf))
        return np.where(missing, np.inf, np.linalg.norm(gaps, p, -1))[()], found

    def __getattr__(self, name: str) -> Any:
        if name not in _SEARCHES and not name.startswith("_") and hasattr(self.plain, name):
            dispatch.refuse(f"a KD-tree's .{name}", _REPAIR)
        return (
            functools.partial(_on_values, getattr(self.plain, name))
            if name in _SEARCHES
            else object.__getattribute__(self, name)
        )


def _construct(cls: Any, data: Any, *args: Any, **kwargs: Any) -> Tree:
    if first_traced([*args, *kwargs.values()]) is not None:
        dispatch.refuse("a KD-tree's boxsize", _REPAIR)
    return Tree(cls(np.array(_plain(data)), *args, **kwargs), data)


def _for_method(method: MethodType) -> Function | None:
    """For a tree of plain points."""
    if not isinstance(tree := method.__self__, _CLASSES) or method.__name__ not in ("query", *_SEARCHES):
        return None
    return stand_in(method, lambda *args, **kwargs: getattr(Tree(tree, tree.data), method.__name__)(*args, **kwargs))


for _cls in _CLASSES:
    replaces(_cls)(functools.partial(_construct, _cls))
for_methods.append(_for_method)
