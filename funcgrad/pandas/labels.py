"""A pandas object at the boundary of a transform: its entries are an array, and the rest of it is structure."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from funcgrad.core.errors import ShapeError
from funcgrad.core.tracer import is_traced
from funcgrad.core.tree import TreeDef
from funcgrad.core.types import Array
from funcgrad.numpy.operands import operand
from funcgrad.pandas.column import Column, TracedIndex, is_numeric, numpy_dtype
from funcgrad.pandas.indexing import UnknownLabel
from funcgrad.pandas.storage import TABLES, columns_of, demoted, first_tracer, labelled, settled, traced_classes


def _same(a: Any, b: Any) -> bool:
    """Whether two indexes or columns agree in all that a result may depend on."""
    if type(a) is not type(b) or a.dtype != b.dtype:
        return False
    if isinstance(a.dtype, pd.CategoricalDtype) and not _same(a.dtype.categories, b.dtype.categories):
        return False
    if isinstance(a, pd.MultiIndex) and not all(map(_same, a.levels, b.levels)):
        return False
    return bool(
        a.identical(b) if isinstance(a, pd.Index) else pd.Series(a, copy=False).equals(pd.Series(b, copy=False))
    )


class Labels:
    """All of a pandas object but its entries. With `constant` it holds those too, and the array is a placeholder."""

    def __init__(self, table: Any, constant: bool) -> None:
        self._constant = table.copy() if constant else None
        self._axes = [axis.view() for axis in table.axes] if isinstance(table, TABLES) else []
        self._name = getattr(table, "name", None) if table.ndim == 1 else None
        self._attrs = pickle.dumps(table.attrs) if getattr(table, "attrs", None) else None
        self._shape = table.shape
        dtypes = [numpy_dtype(column.dtype) for column in columns_of(table)]
        self._dtypes = dtypes if len(set(dtypes)) > 1 and all(map(is_numeric, dtypes)) else []

    def __hash__(self) -> int:
        return hash(self._shape)

    def __eq__(self, other: Any) -> bool:
        if type(other) is not Labels or not self.same_axes(other) or type(self._constant) is not type(other._constant):
            return False
        if (self._name, self._attrs, self._dtypes) != (other._name, other._attrs, other._dtypes):
            return False
        return self._constant is None or all(map(_same, columns_of(self._constant), columns_of(other._constant)))

    def same_axes(self, other: "Labels") -> bool:
        alike = self._shape == other._shape and len(self._axes) == len(other._axes)
        return alike and all(map(_same, self._axes, other._axes))

    def in_own_order(self, table: Any, what: str) -> Any:
        """A tangent or a cotangent of the pandas object, which is matched to it by label if it has labels."""
        if not isinstance(table, TABLES) or table.shape != self._shape or not self._axes:
            return table
        pairs = list(zip(table.axes, self._axes, strict=True))
        if all(theirs.equals(ours) for theirs, ours in pairs):
            return table
        if not all(theirs.is_unique and ours.is_unique and ours.isin(theirs).all() for theirs, ours in pairs):
            raise ShapeError(f"{what} has other labels than its value. Pass .to_numpy() to match them by position.")
        return table.reindex(**dict(zip(("index", "columns"), self._axes, strict=False)))

    def attach(self, data: Any) -> Any:
        """The pandas object with these entries. A stack of them, from `scan` or `vmap`, stays an array."""
        if self._constant is not None:
            return self._constant.copy() if is_traced(data) else data
        if not (is_traced(data) or type(data) is np.ndarray) or data.shape != self._shape:
            return data
        if not self._axes:
            return TracedIndex(data) if is_traced(data) else pd.Index(data, name=self._name)
        table = labelled(data, *(axis.view() for axis in self._axes), name=self._name)
        for i, dtype in enumerate(self._dtypes):
            if dtype != data.dtype:
                table.isetitem(i, table.iloc[:, i].array.astype(dtype))
        if self._attrs:
            table.attrs = pickle.loads(self._attrs)
        return table


def _would_round(table: Any) -> bool:
    """Whether a frame has integers, such as nanoseconds, that its matrix of floats could not hold."""
    columns = columns_of(table)
    if len({column.dtype for column in columns}) < 2:
        return False
    integers = (x for x in columns if type(x) is np.ndarray and x.dtype.kind in "iu" and x.size)
    return any(max(int(x.max()), -int(x.min())) > 2**53 for x in integers)


def _is_constant(table: Any, level: int) -> bool:
    """Each level takes in more: what is not numeric, then all but a Series of floats, then everything."""
    if not level:
        return False
    dtypes = [column.dtype for column in columns_of(table)]
    tests = not all(map(is_numeric, dtypes)) or _would_round(table), table.ndim > 1 or dtypes[0].kind != "f", True
    return any(tests[:level]) and first_tracer(table) is None


def _split(table: Any, what: str, constants: int = 0) -> tuple[Array, Labels | None]:
    """A pandas object's entries and labels. `constants` says which plain objects become structure as a whole."""
    if _is_constant(table, constants):
        return np.False_, Labels(table, constant=True)
    data = operand(table, what)
    unknown = isinstance(table, TABLES) and len(table) and type(table.index[0]) is UnknownLabel
    return data, None if unknown or type(table) is Column else Labels(table, constant=False)


def take_labels(table: Any, treedef: TreeDef, leaf: int, root: str, constants: int = 0) -> tuple[Array, TreeDef]:
    """The entries of a pandas object that is a leaf of a tree, and the tree's structure with its labels added."""
    data, labels = _split(table, treedef.name(leaf, root), constants)
    if is_traced(data) and data.dtype.kind == "f":
        # A cotangent's mask does not cross a loop or a call, where the 0 of a skipped NaN would turn into NaN.
        data = np.where(data == data, data, np.nan)
    return data, treedef if labels is None else treedef._replace(labels=(*treedef.labels, (leaf, labels)))


def map_values(f: Callable[[Array], Array], table: Any) -> Any:
    """A copy of a pandas object, with `f` applied to the traced arrays in it."""
    if first_tracer(table) is None and not any(isinstance(column, Column) for column in columns_of(table)):
        return demoted(table.copy()) if type(table) in traced_classes.values() else table.copy()
    if table.ndim == 1 or all(is_numeric(column.dtype) for column in columns_of(table)):
        data, labels = _split(table, "a pandas object")
        return f(data) if labels is None else labels.attach(f(data))
    frame = pd.DataFrame(table, copy=True)
    for i in range(frame.shape[1]):
        frame.isetitem(i, map_values(f, frame.iloc[:, i])._values)
    return settled(frame)
