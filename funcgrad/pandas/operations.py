"""Operators, ufuncs and NumPy's functions, when one operand is a pandas object and one is traced."""

import itertools
import operator
from typing import Any

import numpy as np
import pandas as pd

from funcgrad.core.errors import ShapeError
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.array_likes import has_own_arithmetic, refuse_own_arithmetic
from funcgrad.numpy.operands import READY, array, operand
from funcgrad.numpy.outputs import store
from funcgrad.pandas.column import Column, TracedIndex, computed, numpy_dtype, on_numbers
from funcgrad.pandas.storage import (
    TABLES,
    demoted,
    labelled,
    labelled_like,
    pandas_class,
    promoted,
    settled,
    storable,
    values,
    with_numpy_dtypes,
)

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
# pandas answers these ufuncs with its operators.
_OPERATORS: dict[Any, str] = {
    **{np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "truediv", np.floor_divide: "floordiv"},
    **{np.remainder: "mod", np.power: "pow", np.matmul: "matmul"},
    **{np.bitwise_and: "and", np.bitwise_or: "or", np.bitwise_xor: "xor"},
    **{np.less: "lt", np.less_equal: "le", np.greater: "gt", np.greater_equal: "ge"},
    **{np.equal: "eq", np.not_equal: "ne"},
}
_REDUCING_METHODS = {np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min"}
# NumPy writes these functions in terms of an attribute of their argument, if it has that. Others use `np.asarray`.
_METHODS = "sum prod mean var std min max any all argmin argmax argsort cumsum cumprod clip round take repeat squeeze"
_BY_ATTRIBUTE = {
    **{getattr(np, name): name for name in f"{_METHODS} transpose swapaxes shape ndim size".split()},
    **{np.amin: "min", np.amax: "max", np.around: "round"},
    **dict.fromkeys((np.split, np.array_split, np.hsplit, np.vsplit), "swapaxes"),
    **dict.fromkeys((np.ptp, np.fix, np.isposinf, np.isneginf, np.linalg.matmul, np.linalg.vecdot), "__array_ufunc__"),
    np.flip: "argsort",  # which only a Series has: NumPy indexes it with a slice
}


def _rank(x: Any) -> int:
    """Of two operands, the one of higher rank decides what the operation means."""
    if has_own_arithmetic(type(x)):
        refuse_own_arithmetic(x, "an operand")
    return 1 + x.ndim if isinstance(x, TABLES) else int(isinstance(x, pd.Index | TracedIndex))


def as_operand_of(table: Any, x: Any, axis: Any = "columns") -> Any:
    """`x` in a form that pandas combines with `table` as it would the plain value, and does not defer to."""
    if isinstance(x, TABLES):
        return demoted(with_numpy_dtypes(x))
    if not isinstance(storable(x), (Column, *TABLES)) and not is_traced(x):
        return x
    x = operand(x)
    if table.ndim == 2 and x.ndim == 2:
        return as_operand_of(table, labelled_like(table, x))
    labels = table.index if table.ndim == 1 or axis in (0, "index", "rows") else table.columns
    if not x.shape:  # pandas takes a NumPy scalar for a Python one, which keeps float32 as it is
        dtype = np.result_type(values(table.iloc[:0]).dtype, x.dtype.type().item())
        x = np.broadcast_to(x.astype(dtype), len(labels))
    if x.ndim > 1 or len(x) not in (len(labels), 1 if table.ndim == 1 else None):
        raise ShapeError(
            f"an array of shape {x.shape} does not fit a {pandas_class(table).__name__} of shape {table.shape}."
        )
    column = Column(x if len(x) == len(labels) else np.broadcast_to(x, len(labels)))
    return column if table.ndim == 1 else pd.Series(column, labels, copy=False)


def _needs_no_alignment(table: Any, other: Any) -> bool:
    """The usual case, which is several times quicker without pandas: a Series of float64, and a number or its like."""
    if table.ndim != 1 or numpy_dtype(table._values.dtype) != np.float64:
        return False
    if isinstance(other, pd.Series):
        same_rows = table.index.is_(other.index) or table.index.identical(other.index)
        return same_rows and numpy_dtype(other._values.dtype) == np.float64
    return type(other) in (int, float) or (type(other) in READY and np.shape(other) in ((), table.shape))


def _entries(x: Any) -> Array:
    return values(x) if isinstance(x, pd.Series) else operand(x)


def operate(name: str, x: Any, y: Any) -> Any:
    """`x + y` for the name "add", and so on."""
    reflected = _rank(y) > _rank(x)
    table, other = (y, x) if reflected else (x, y)
    if name == "matmul":
        return dot(x, y)
    if not isinstance(table, TABLES):
        out = computed(getattr(operator, f"__{name}__"), operand(x), operand(y))
        return labelled_like(table, out) if _rank(table) and out.ndim == 1 else out
    if _needs_no_alignment(table, other):
        result = labelled_like(table, computed(getattr(operator, f"__{name}__"), _entries(x), _entries(y)))
        if isinstance(other, pd.Series) and other.name != table.name:
            result.name = None
        return result
    method = getattr(pandas_class(table), f"__{_MIRRORED.get(name, f'r{name}') if reflected else name}__")
    return settled(method(promoted(with_numpy_dtypes(table)), as_operand_of(table, other)))


def operate_in_place(name: str, x: Any, table: Any) -> Any:
    """`x += table`. It writes into the array `x`, and as in NumPy the name is then bound to a pandas object."""
    result = operate(name, x, table)
    out = store(x, operand(result), name)
    return labelled_like(result, out) if _rank(result) else out


def dot(x: Any, y: Any) -> Any:
    """`x @ y`. The axis that is summed over is aligned if both have labels, and NaNs are not skipped."""
    if isinstance(x, TABLES) and isinstance(y, TABLES) and not x.axes[-1].equals(y.index):
        if len(x.axes[-1].union(y.index)) > min(x.shape[-1], len(y)):
            raise ValueError("matrices are not aligned")
        y = y.reindex(x.axes[-1])
    left, right = array(x), array(y)
    out = left @ right
    rows = [x.index if isinstance(x, pd.DataFrame) else None] * (left.ndim - 1)
    columns = [y.columns if isinstance(y, pd.DataFrame) else None] * (right.ndim - 1)
    return labelled(out, *rows, *columns) if isinstance(x, pd.DataFrame) or isinstance(y, pd.DataFrame) else out


def apply_ufunc(ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    table = max(inputs, key=_rank)
    if not _rank(table) or method in ("at", "reduceat") or (method == "outer" and not isinstance(table, TABLES)):
        return on_numbers(getattr(ufunc, method), *inputs, **kwargs)
    if method == "outer":
        raise NotImplementedError(f"pandas has no {ufunc.__name__}.outer. Use .to_numpy() first.")
    if method == "reduce" and ufunc in _REDUCING_METHODS and isinstance(table, TABLES):
        return getattr(promoted(table), _REDUCING_METHODS[ufunc])(axis=kwargs.get("axis", 0), skipna=False)
    if method == "__call__" and (out := kwargs.pop("out", None)) and len(out) == 1 and not isinstance(out[0], TABLES):
        where = kwargs.pop("where", True)
        result = operand(apply_ufunc(ufunc, method, *inputs, **kwargs))
        return labelled_like(table, store(operand(out[0]), result, ufunc.__name__, where))
    if method == "__call__" and out:
        raise ShapeError(
            f"{ufunc.__name__}: with a pandas operand, `out` must be one array. Assign the result instead."
        )
    if method == "__call__" and ufunc in _OPERATORS and not kwargs:
        return operate(_OPERATORS[ufunc], *inputs)
    tables = [x for x in inputs if isinstance(x, TABLES)]
    if len({x.ndim for x in tables}) > 1:
        raise NotImplementedError(f"Cannot apply ufunc {ufunc} to mixed DataFrame and Series inputs.")
    if len(tables) > 1:
        for i, j in itertools.combinations(range(len(tables)), 2):
            tables[i], tables[j] = tables[i].align(tables[j])
        table = tables[0].rename(None) if table.ndim == 1 and len({x.name for x in tables}) > 1 else tables[0]
        inputs = tuple(tables.pop(0) if isinstance(x, TABLES) else x for x in inputs)
    results = on_numbers(getattr(ufunc, method), *inputs, **kwargs)
    parts = [labelled_like(table, x) if x.ndim == table.ndim else x for x in (results if ufunc.nout > 1 else [results])]
    return tuple(parts) if ufunc.nout > 1 else parts[0]


def apply_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], on_arrays: Any = None) -> Any:
    """One of NumPy's functions. Where it would drop the labels, `on_arrays` may be called in its place."""
    first = args[0] if args else kwargs.get("a")
    if isinstance(first, TABLES) and function in _BY_ATTRIBUTE and hasattr(type(first), _BY_ATTRIBUTE[function]):
        return np.empty(0).__array_function__(function, (np.ndarray,), (*map(promoted, args[:1]), *args[1:]), kwargs)
    if isinstance(first, TracedIndex):
        return first.__array_function__(function, (), args, kwargs)
    return on_numbers(on_arrays or function, *args, **kwargs)
