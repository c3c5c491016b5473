"""The Series and the DataFrame that hold traced columns. Whatever is not overridden here, pandas does itself."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import no_default

from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.array_likes import COMPARISONS, OPERATORS, is_called_from
from funcgrad.numpy.operands import array, operand
from funcgrad.numpy.untraced import first_traced
from funcgrad.pandas import indexing, operations, reductions, storage, windows
from funcgrad.pandas.column import Column, computed, is_numeric, numbers
from funcgrad.pandas.operations import as_operand_of
from funcgrad.pandas.storage import TABLES, labelled, labelled_like, pandas_class, promoted, settled, values

_FLEXIBLE = "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow"


def _if_traced(method: Callable[..., Any], name: str = "") -> Callable[..., Any]:
    """An override that leaves a call to pandas when nothing in it is traced. It also provides `inplace`."""

    @functools.wraps(method)
    def override(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if first_traced([self, *args, *kwargs.values()]) is None:
            return getattr(pandas_class(self), name or method.__name__)(self, *args, **kwargs)
        if kwargs.pop("inplace", False):
            return self._update_inplace(method(self, *args, **kwargs))
        return method(self, *args, **kwargs)

    return override


def _all_numeric(table: Any) -> bool:
    return bool(table.size) and all(is_numeric(column.dtype) for column in storage.columns_of(table))


def _laid_over(table: Any, x: Any, axis: Any, fill: Any = np.nan) -> Array:
    """An argument such as `where`'s, as an array that broadcasts against the table's entries."""
    x = x(table) if callable(x) else x
    if not isinstance(x, TABLES):
        return numbers(x)
    if x.ndim == table.ndim:
        return values(x.reindex(**dict(zip(("index", "columns"), table.axes, strict=False)), fill_value=fill))
    if axis is None:
        raise ValueError("Must specify axis=0 or 1")
    axis = table._get_axis_number(axis)
    return np.expand_dims(values(x.reindex(table.axes[axis], fill_value=fill)), 1 - axis)


def _bound(table: Any, bound: Any, unbounded: float, axis: Any) -> Any:
    """One of `clip`'s bounds. A NaN bounds nothing, but a missing label gives NaN."""
    if isinstance(bound, TABLES):
        return _laid_over(table, bound.fillna(unbounded), axis)
    if bound is None:
        return None
    bound = operand(bound)
    if is_traced(bound) or np.any(bound != bound):
        bound = np.where(bound != bound, unbounded, bound)[()]
    return bound[:, None] if np.ndim(bound) < table.ndim == 2 and np.ndim(bound) and axis in (0, "index") else bound


class _Traced:
    """What the two classes share."""

    loc = property(lambda self: indexing.Indexer(self, "loc"))
    iloc = property(lambda self: indexing.Indexer(self, "iloc"))
    __getitem__ = indexing.getitem
    __setitem__ = indexing.setitem

    @property
    def values(self) -> Array:
        return pandas_class(self).values.fget(self) if storage.first_tracer(self) is None else values(self)

    @_if_traced
    def __array__(self, *_: Any, **__: Any) -> Any:
        return np.asarray(values(self))

    @_if_traced
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return operations.apply_ufunc(ufunc, method, *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if first_traced([*args, *kwargs.values()]) is None:
            return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)
        return operations.apply_function(function, args, kwargs)

    @_if_traced
    def dot(self, other: Any) -> Any:
        return operations.dot(self, other)

    def _choose(self: Any, keep: bool, cond: Any, other: Any, axis: Any, level: Any) -> Any:
        """The entries where `cond` is `keep`, and `other` elsewhere, also where `cond` lacks the label."""
        if level is not None:
            other = self.align(other, join="left", axis=axis, level=level)[1]
        kept = array(_laid_over(self, cond, axis or 0, not keep)) == keep
        return labelled_like(self, np.where(kept, values(self), _laid_over(self, other, axis)))

    @_if_traced
    def where(self, cond: Any, other: Any = np.nan, *, axis: Any = None, level: Any = None) -> Any:
        return self._choose(True, cond, other, axis, level)

    @_if_traced
    def mask(self, cond: Any, other: Any = np.nan, *, axis: Any = None, level: Any = None) -> Any:
        return self._choose(False, cond, other, axis, level)

    @_if_traced
    def clip(self, lower: Any = None, upper: Any = None, *, axis: Any = None, out: None = None) -> Any:
        data, low, high = values(self), _bound(self, lower, -np.inf, axis), _bound(self, upper, np.inf, axis)
        if np.shape(low) or np.shape(
            high
        ):  # pandas compares each bound with the original, which shows where they cross
            raised = data if low is None else np.where((data >= low) | (data != data), data, low)
            return labelled_like(
                self, raised if high is None else np.where((data <= high) | (data != data), raised, high)
            )
        if low is not None and high is not None:
            dtype = np.result_type(data, low, high)  # pandas takes two numbers in either order
            low, high = np.minimum(low, high, dtype=dtype), np.maximum(low, high, dtype=dtype)
        return labelled_like(self, np.clip(data, low, high))

    @_if_traced
    def fillna(self, value: Any = None, **options: Any) -> Any:
        if first_traced([*value.values()] if isinstance(value, dict) else [value]) is None:
            return pandas_class(self).fillna(self, value, **options)
        return pandas_class(self).fillna(indexing.with_columns(self), value, **options)

    @_if_traced
    def replace(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Numbers are replaced with no need to know where they are, so `replace(np.inf, np.nan)` compiles."""
        if len(args) == 2 and not kwargs and _all_numeric(self) and np.ndim(args[1]) == 0:
            old = np.asarray(args[0])
            if old.dtype.kind in "iuf" and not np.isnan(old).any():
                return self.mask(np.any(values(self)[..., None] == old.ravel(), -1), args[1])
        return pandas_class(self).replace(self, *args, **kwargs)

    @_if_traced
    def aggregate(self: Any, *args: Any, **kwargs: Any) -> Any:
        return settled(pandas_class(self).aggregate(self, *args, **kwargs))

    agg = aggregate
    rolling = _if_traced(lambda *args, **kwargs: windows.Rolling(*args, **kwargs), "rolling")
    expanding = _if_traced(lambda *args, **kwargs: windows.Expanding(*args, **kwargs), "expanding")
    ewm = _if_traced(lambda *args, **kwargs: windows.Ewm(*args, **kwargs), "ewm")


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def apply(self: Any, other: Any) -> Any:
        return operations.operate(name, other, self) if reflected else operations.operate(name, self, other)

    return _if_traced(apply, f"__{'r' * reflected}{name}__")


def _flexible(name: str) -> Callable[..., Any]:
    def apply(self: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        other = as_operand_of(self, other, kwargs.get("axis", args[0] if args else "columns"))
        table = promoted(storage.with_numpy_dtypes(self))
        return settled(getattr(pandas_class(self), name)(table, other, *args, **kwargs))

    return _if_traced(apply, name)


for _name in OPERATORS:
    setattr(_Traced, f"__{_name}__", _operator(_name))
    setattr(_Traced, f"__r{_name}__", _operator(_name, reflected=True))
for _name in COMPARISONS:
    setattr(_Traced, f"__{_name}__", _operator(_name))
for _name in (*_FLEXIBLE, *(f"r{name}" for name in _FLEXIBLE), *COMPARISONS):
    setattr(_Traced, _name, _flexible(_name))
for _name, _alias in {"sub": "subtract", "mul": "multiply", "div": "divide"}.items():
    setattr(_Traced, _alias, _flexible(_name))


class _AboveFrames(int):
    """A priority to which a DataFrame's operators defer, and a Series' do not: its `+=` fails if `+` defers."""

    def __gt__(self, other: int) -> bool:
        return other == pd.DataFrame.__pandas_priority__


class TracedSeries(_Traced, pd.Series):
    _constructor = staticmethod(storage.new_series)
    _constructor_expanddim = staticmethod(storage.new_frame)

    @property
    def __pandas_priority__(self) -> int:
        return (_AboveFrames if isinstance(self._values, Column) else int)(pd.Series.__pandas_priority__)

    @property
    def dtype(self) -> Any:
        """NumPy's, as the user's code expects. pandas itself must see that the entries are an ExtensionArray."""
        dtype = self._values.dtype
        return dtype.numpy_dtype if isinstance(self._values, Column) and not is_called_from("pandas") else dtype

    @_if_traced
    def to_numpy(self, *args: Any, **kwargs: Any) -> Array:
        return Column(values(self)).to_numpy(*args, **kwargs)

    @_if_traced
    def argsort(self, axis: Any = 0, kind: Any = None, order: None = None, stable: Any = None) -> Any:
        if self.hasnans:  # where they go depends on pandas' version
            return labelled_like(self, self.array._values_for_argsort()).argsort(kind=kind or "quicksort")
        return labelled_like(self, np.argsort(values(self), kind="stable"))

    @property
    def array(self) -> Any:
        """A Column's methods are an ndarray's, while those of pandas' own array would skip NaNs."""
        if is_called_from("pandas") or is_called_from("funcgrad") or storage.first_tracer(self) is None:
            return super().array
        reductions.refuse("array")

    def _extremes(self, name: str, *args: Any, **kwargs: Any) -> Any:
        order = pd.Series(self.array._values_for_argsort())
        return self.take(getattr(order, name)(*args, **kwargs).index)

    nlargest = _if_traced(lambda self, *args, **kwargs: self._extremes("nlargest", *args, **kwargs), "nlargest")
    nsmallest = _if_traced(lambda self, *args, **kwargs: self._extremes("nsmallest", *args, **kwargs), "nsmallest")

    def _with(self, other: Any) -> Array:
        return np.column_stack([*map(values, self.align(other, join="inner"))])

    @_if_traced
    def cov(self, other: Any, min_periods: int | None = None, ddof: int = 1) -> Array:
        return reductions.covariances(self._with(other), ddof, min_periods, normalised=False)[0, 1]

    @_if_traced
    def corr(self, other: Any, method: Any = "pearson", min_periods: int | None = None) -> Array:
        reductions.check_followed(method, ["pearson"])
        return reductions.covariances(self._with(other), 1, min_periods, normalised=True)[0, 1]


class TracedFrame(_Traced, pd.DataFrame):
    """It computes on one matrix where pandas would go column by column, so a wide frame makes no long program."""

    _constructor = staticmethod(storage.new_frame)
    _constructor_sliced = staticmethod(storage.new_series)

    @_if_traced
    def to_numpy(self, dtype: Any = None, copy: bool = False, na_value: Any = no_default) -> Array:
        data = values(self) if na_value is no_default else values(self.fillna(na_value))
        return data if dtype is None else data.astype(dtype)

    @_if_traced
    def _dispatch_frame_op(self, right: Any, func: Any, axis: int | None = None) -> Any:
        """pandas' step after alignment, for operators and their methods alike."""
        if not _all_numeric(self) or func.__name__ == "_arith_op":  # the latter fills in a `fill_value`
            return pd.DataFrame._dispatch_frame_op(self, right, func, axis)
        other = operand(right) if isinstance(right, TABLES) else numbers(right)
        by_row = isinstance(right, pd.Series) and axis != 1
        return labelled_like(self, computed(func, values(self), other[:, None] if by_row else other))

    @_if_traced
    def _reduce(self, op: Any, name: str, *, axis: Any = 0, skipna: bool = True, **options: Any) -> Any:
        """pandas' step after it has settled the default axis, for every reduction."""
        if (
            not _all_numeric(self)
            or name not in reductions.REDUCTIONS
            or (name in ("any", "all") and options["numeric_only"])
        ):
            return pd.DataFrame._reduce(self, op, name, axis=axis, skipna=skipna, **options)
        axis = None if axis is None else self._get_axis_number(axis)
        options = {key: options[key] for key in ("min_count", "ddof") if key in options}
        out = reductions.reduced(name, values(self), axis, skipna, **options)
        return out if axis is None else labelled(out, self.axes[1 - axis])

    @_if_traced
    def transpose(self, *_: Any, **__: Any) -> Any:
        return labelled(values(self).T, self.columns, self.index)

    @_if_traced
    def apply(self, func: Any, axis: Any = 0, *args: Any, **kwargs: Any) -> Any:
        if self._get_axis_number(axis) == 0 or args or not {"raw", "result_type"}.isdisjoint(kwargs):
            return settled(pd.DataFrame.apply(self, func, axis, *args, **kwargs))
        return self.T.apply(func, **kwargs).T

    def _pairwise(self, numeric_only: bool, *options: Any) -> Any:
        frame = self.select_dtypes(["number", "bool"]) if numeric_only else self
        return labelled(reductions.covariances(values(frame), *options), frame.columns, frame.columns)

    @_if_traced
    def cov(self, min_periods: int | None = None, ddof: int = 1, numeric_only: bool = False) -> Any:
        if ddof != 1 and self.isna().any(axis=None):
            ddof = 1  # as pandas does
        return self._pairwise(numeric_only, ddof, min_periods, False)

    @_if_traced
    def corr(self, method: Any = "pearson", min_periods: int = 1, numeric_only: bool = False) -> Any:
        reductions.check_followed(method, ["pearson"])
        return self._pairwise(numeric_only, 1, min_periods, True)

    def insert(self: Any, loc: int, column: Any, value: Any, *args: Any, **kwargs: Any) -> None:
        pd.DataFrame.insert(self, loc, column, indexing.as_column(self, value), *args, **kwargs)

    def assign(self, **columns: Any) -> Any:
        frame = promoted(self.copy())
        for name, value in columns.items():
            frame[name] = value(frame) if callable(value) else value
        return frame


storage.traced_classes.update({1: TracedSeries, 2: TracedFrame})
