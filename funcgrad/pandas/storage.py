"""Getting an array out of a pandas object, and putting one in."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from funcgrad.core.errors import ArgumentError, TracingError
from funcgrad.core.tracer import TRACER_TYPES, is_traced, snapshot
from funcgrad.core.types import Array
from funcgrad.numpy.operands import array, operand
from funcgrad.numpy.untraced import first_traced
from funcgrad.pandas.column import Column, TracedIndex, numbers, stored

TABLES = pd.Series, pd.DataFrame
# By number of axes. They are defined on top of this module, and enter themselves here.
traced_classes: dict[int, Any] = {}
_COPIES_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3
_SeriesManager = type(pd.Series([0.0])._mgr)


def pandas_class(table: Any) -> Any:
    return pd.Series if table.ndim == 1 else pd.DataFrame


def columns_of(table: Any) -> list[Any]:
    if isinstance(table, pd.DataFrame):
        return list(table._iter_column_arrays())
    return [table if isinstance(table, Column) else table._values]


def _stray_tracer(column: Any) -> Any:
    """pandas may store a tracer that it takes for an ndarray, or traced scalars as objects."""
    if is_traced(column):
        return column
    objects = type(column) is np.ndarray and column.dtype == object
    return first_traced(column) if objects and not TRACER_TYPES.isdisjoint(map(type, column)) else None


def first_tracer(table: Any) -> Any:
    """A tracer that a pandas object holds, or None."""
    for column in columns_of(table):
        if isinstance(column, Column):
            found = first_traced([column.data if column.matrix is None else column.matrix])
        else:
            found = _stray_tracer(column)
        if found is not None:
            return found
    return None


def values(table: Any, what: str = "an operand") -> Array:
    """The entries of a pandas object, by position."""
    columns = columns_of(table)
    if not isinstance(table, Column) and all(type(x) is np.ndarray and x.dtype.kind in "iufc" for x in columns):
        return pandas_class(table).values.fget(table) if isinstance(table, TABLES) else np.asarray(table)
    matrix = getattr(columns[0], "matrix", None) if table.ndim == 2 else None
    in_place = (isinstance(x, Column) and x.matrix is matrix and x.position == i for i, x in enumerate(columns))
    if matrix is not None and matrix.shape == table.shape and all(in_place):
        return snapshot(matrix)
    try:
        arrays = [*map(numbers, columns)]
    except ArgumentError:
        raise ArgumentError(
            f"{what} must hold numbers, but this {pandas_class(table).__name__} holds other things. Select the numeric "
            'columns, as .select_dtypes("number") does, or make the others its index.'
        ) from None
    return arrays[0] if table.ndim == 1 else np.stack(arrays, 1)


def labelled(data: Array, index: Any, columns: Any = None, *, name: Any = None) -> Any:
    """A Series of a vector or a DataFrame of a matrix. It is of pandas' own class unless the data is traced."""
    if not is_traced(data):
        return pd.Series(data, index, name=name) if data.ndim == 1 else pd.DataFrame(data, index, columns)
    data = snapshot(data)
    if data.ndim == 1:
        index = pd.RangeIndex(len(data)) if index is None else index
        # The constructor would take longer than the arithmetic.
        series = traced_classes[1]._from_mgr(_SeriesManager.from_array(Column(data), index), [index])
        object.__setattr__(series, "_name", name)
        return series
    frame = traced_classes[2]({i: Column(data, i) for i in range(data.shape[1])}, index, copy=False)
    frame.columns = pd.RangeIndex(data.shape[1]) if columns is None else columns
    return frame


def labelled_like(table: Any, data: Array) -> Any:
    """`data`, broadcast to the shape of a pandas object and given its labels."""
    data = array(data)
    if data.shape != table.shape:
        data = np.broadcast_to(data, table.shape).copy()
    if not isinstance(table, TABLES):
        if data.dtype.kind == "b":  # an Index compares to an array
            return data
        return TracedIndex(snapshot(data)) if is_traced(data) else pd.Index(data, name=getattr(table, "name", None))
    return labelled(data, *table.axes, name=table.name if table.ndim == 1 else None).__finalize__(table)


def promoted(table: Any) -> Any:
    """A Series or a DataFrame as one of our subclass, on the same data. Other values pass."""
    if not isinstance(table, TABLES) or type(table) is traced_classes[table.ndim]:
        return table
    return traced_classes[table.ndim](table, copy=False).__finalize__(table)


def own_copy(table: Any) -> Any:
    """A copy that a function may write into. Since pandas 3, the entries are copied only when it does."""
    return table.copy(deep=not _COPIES_ON_WRITE) if isinstance(table, TABLES) else table.copy()


def demoted(table: Any) -> Any:
    """A Series or a DataFrame as one of pandas' own class, on the same data."""
    return pandas_class(table)(table, copy=False).__finalize__(table)


def settled(table: Any) -> Any:
    """A new Series or DataFrame, promoted if it holds anything traced, with just that stored as Columns."""
    if not isinstance(table, TABLES):
        return table
    for i, column in enumerate(columns_of(table)):
        if first_tracer(column) is None if isinstance(column, Column) else _stray_tracer(column) is not None:
            if column.dtype == object and any(isinstance(item, str) for item in column):
                raise TracingError("a row or a column cannot mix text and traced values. Select the numeric columns.")
            if table.ndim == 1:
                return labelled_like(table, numbers(column))
            table.isetitem(i, stored(numbers(column)))
    return table if first_tracer(table) is None else promoted(table)


def with_numpy_dtypes(table: Any) -> Any:
    """A Series or a DataFrame whose nullable numbers are plain arrays, the only kind that defers to a Column."""
    for i, column in enumerate(columns_of(table)):
        if isinstance(column, ExtensionArray) and not isinstance(column, Column) and column.dtype.kind in "biuf":
            if table.ndim == 1:
                return labelled_like(table, numbers(column))
            (table := table.copy(deep=False)).isetitem(i, numbers(column))
    return table


def storable(x: Any) -> Any:
    """Traced data in the form that pandas can take it: a Column, or a frame for a matrix. Other values pass."""
    if type(x) in (list, tuple) and not any(isinstance(item, TABLES) for item in x) and first_traced(x) is not None:
        x = operand(x)
    if not is_traced(x) or not x.shape:
        return x
    return Column(snapshot(x)) if x.ndim == 1 else labelled(x, None)


def new_series(data: Any = None, index: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`pd.Series`, which also takes traced data."""
    if isinstance(data, dict) and first_traced(data.values()) is not None:
        data = labelled(operand([*data.values()]), pd.Series(dict.fromkeys(data, 0)).index)
    elif is_traced(data) and not data.shape:
        data = np.repeat(data, 1 if index is None else len(index))
    return promoted(settled(pd.Series(storable(data), index, *args, **kwargs)))


def new_frame(data: Any = None, index: Any = None, columns: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`pd.DataFrame`, which also takes traced data."""
    if isinstance(data, dict):
        data = {name: storable(x) for name, x in data.items()}
    elif not isinstance(data, TABLES) and (converted := storable(data)) is not data:
        matrix = np.column_stack([values(converted)])
        blank = pd.DataFrame(np.empty(matrix.shape), index, columns)  # pandas checks the labels against the shape
        data, index, columns = labelled_like(blank, matrix), None, None
    return promoted(settled(pd.DataFrame(data, index, columns, *args, **kwargs)))
