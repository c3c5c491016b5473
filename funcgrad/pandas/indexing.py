"""`[]`, `loc` and `iloc` with a traced key or a traced value. pandas does the rest, by moving a Column's entries."""

from typing import Any, NoReturn

import numpy as np
import pandas as pd

from funcgrad.core.errors import TracingError
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.indexing import take
from funcgrad.numpy.arrays.operands import concrete, operand, plain
from funcgrad.numpy.arrays.untraced import first_traced, lend
from funcgrad.ops.casts import attach
from funcgrad.pandas.column import MASK_REPAIR, Column
from funcgrad.pandas.storage import TABLES, columns_of, labelled, labelled_like, promoted, settled, storable, values


class UnknownLabel:
    """The label of a row that a staged index chose. It equals itself, and any other use of it raises."""

    def __init__(self, choice: tuple[Any, ...]) -> None:
        self._choice = choice

    def __eq__(self, other: object) -> bool:
        same = type(other) is UnknownLabel and all(a is b for a, b in zip(self._choice, other._choice, strict=True))
        return same or self._refuse()

    def _refuse(self, *_: Any) -> NoReturn:
        raise TracingError("the labels of rows that a traced index chose are not known. Use .to_numpy() on them.")

    __hash__ = __lt__ = __gt__ = __le__ = __ge__ = __float__ = __index__ = _refuse


def _is_staged(key: Any) -> bool:
    return (tracer := first_traced([key])) is not None and is_traced(plain(tracer))


def _plain_key(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(_plain_key, key))
    if first_traced([key]) is None:
        return lend(key)
    data = operand(key)
    if data.dtype.kind == "b":
        data = concrete(data, "indexing with a mask", MASK_REPAIR)
    else:
        data = concrete(data, "looking up a label", "Index by position: s.iloc[i], or s.to_numpy()[i].")
    return labelled_like(key, data) if isinstance(key, TABLES) else data


def _is_position(table: Any, indexer: str, key: Any) -> bool:
    """Whether `key` is a staged integer, or an array of them, that counts rows."""
    if type(key) is tuple or not _is_staged(key) or operand(key).dtype.kind not in "iu":
        return False
    return indexer == "iloc" or (
        (indexer == "loc" or table.ndim == 1) and table.index.equals(pd.RangeIndex(len(table)))
    )


def _target(table: Any, indexer: str) -> Any:
    """pandas' own `loc` or `iloc` of the table, or its own `[]`."""
    own = super(type(table).__mro__[1], table)
    return getattr(own, indexer) if indexer else own


def getitem(table: Any, key: Any, indexer: str = "") -> Any:
    key = key(table) if callable(key) else key
    if _is_position(table, indexer, key):
        key = operand(key)
        rows = take(values(table), key, 0)
        if not key.shape:
            return rows if table.ndim == 1 else labelled(rows, table.columns)
        label = UnknownLabel((key.owner, key.value, key.payload))
        return labelled(rows, pd.Index(np.full(len(rows), label), object), *table.axes[1:])
    if isinstance(key, pd.DataFrame) and not indexer:
        return table.where(key)
    return settled(_target(table, indexer).__getitem__(_plain_key(key)))


def with_columns(table: Any) -> Any:
    """A copy whose floats are stored as Columns, so that pandas can write traced values among them."""
    table = promoted(table.copy())
    for i, column in enumerate(columns_of(table)):
        if type(column) is np.ndarray and column.dtype.kind in "fc":
            if table.ndim == 1:
                return type(table)(Column(column), table.index, name=table.name)
            table.isetitem(i, Column(column.copy()))
    return table


def as_column(frame: Any, value: Any) -> Any:
    """`value` in the form that `frame[name] = value` takes."""
    if is_traced(value) and not value.shape:
        value = np.repeat(value, len(frame))
    return labelled(value, frame.index) if is_traced(value) and value.ndim == 2 else storable(lend(value))


def setitem(table: Any, key: Any, value: Any, indexer: str = "") -> None:
    key = key(table) if callable(key) else key
    if table.ndim == 1 and _is_position(table, indexer, key):
        data: Array = attach(values(table), operand(key))
        data[operand(key)] = operand(value)
        return table._update_inplace(labelled_like(table, data))
    whole_mask = type(key) is not tuple and _is_staged(key) and np.shape(key) == table.shape
    if (whole_mask or isinstance(key, pd.DataFrame)) and (isinstance(value, TABLES) or not np.shape(value)):
        key = key.reindex_like(table).fillna(False) if isinstance(key, pd.DataFrame) else key
        return table._update_inplace(table.mask(key, value))
    if table.ndim == 2 and not indexer:
        value = as_column(table, value)
    elif first_traced([value]) is not None:
        table._update_inplace(with_columns(table))
        if np.ndim(operand(value)) == 2 and not isinstance(value, TABLES):
            raise TracingError("a traced matrix cannot be assigned through loc or iloc. Assign one column at a time.")
        value = storable(value)
    return _target(table, indexer).__setitem__(_plain_key(key), value)


class Indexer:
    """`table.loc` or `table.iloc`."""

    def __init__(self, table: Any, name: str) -> None:
        self._table, self._name = table, name

    def __getitem__(self, key: Any) -> Any:
        return getitem(self._table, key, self._name)

    def __setitem__(self, key: Any, value: Any) -> None:
        setitem(self._table, key, value, self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _target(self._table, self._name)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(_target(self._table, self._name), name)
