"""A traced vector as an `ExtensionArray`: the form in which a Series or a DataFrame can hold it."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray, ExtensionDtype, no_default
from pandas.api.indexers import check_array_indexer

from funcgrad.core import tree
from funcgrad.core.errors import ConversionError, TracingError, TracingWarning, user_source, warn
from funcgrad.core.origins import is_library
from funcgrad.core.tracer import capturing, example_of, innermost, is_traced, snapshot
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.array_likes import COMPARISONS, OPERATORS, is_called_from
from funcgrad.numpy.arrays.lending import lent
from funcgrad.numpy.arrays.operands import array, concrete, operand, resolved
from funcgrad.numpy.arrays.untraced import first_traced
from funcgrad.ops.casts import attach
from funcgrad.ops.checks import require
from funcgrad.pandas import reductions

LABELLED = pd.Series, pd.DataFrame, pd.Index
MASK_REPAIR = "In place of s[mask], whose size would depend on the data, write s.where(mask): sums and means skip NaNs."
_MOVED_NANS = (
    "pandas needs to know which entries are NaN here, and they differ from those of the call, step or example that was "
    "traced. Leave the NaNs in, since sums and means skip them, or use fillna, where or np.isnan."
)


class ColumnDtype(ExtensionDtype):
    _metadata = ("numpy_dtype",)
    _is_numeric = True
    na_value = np.nan
    name = property(lambda self: f"traced[{self.numpy_dtype}]")
    type = property(lambda self: self.numpy_dtype.type)
    kind = property(lambda self: self.numpy_dtype.kind)
    itemsize = property(lambda self: self.numpy_dtype.itemsize)
    _is_boolean = property(lambda self: self.kind == "b")

    def __init__(self, numpy_dtype: np.dtype) -> None:
        self.numpy_dtype = numpy_dtype

    def __eq__(self, other: object) -> bool:
        """To the user, as in `frame.dtypes == float`, it is NumPy's dtype. pandas must not take it for that."""
        asker = sys._getframe(1)
        if isinstance(other, ExtensionDtype) or (
            is_library(asker.f_globals) and asker.f_code.co_name != "comp_method_OBJECT_ARRAY"
        ):
            return bool(super().__eq__(other))
        return bool(self.numpy_dtype == other)

    __hash__ = ExtensionDtype.__hash__
    __ne__ = object.__ne__

    @classmethod
    def construct_array_type(cls) -> Any:
        return Column

    @classmethod
    def construct_from_string(cls, string: str) -> NoReturn:
        raise TypeError(f"Cannot construct a 'ColumnDtype' from '{string}'")

    def _get_common_dtype(self, dtypes: list[Any]) -> Any:
        return ColumnDtype(np.result_type(*map(numpy_dtype, dtypes))) if all(map(is_numeric, dtypes)) else None


def numpy_dtype(dtype: Any) -> Any:
    return getattr(dtype, "numpy_dtype", dtype)


def is_numeric(dtype: Any) -> bool:
    return dtype.kind in "biufc" and isinstance(numpy_dtype(dtype), np.dtype)


def _without_markers(x: ExtensionArray) -> np.ndarray:
    if x.dtype.kind not in "biuf" or not np.any(x.isna()):
        return np.asarray(x)
    if x.dtype.na_value is pd.NA:
        warn(
            TracingWarning,
            f"a column of dtype {x.dtype} meets a traced value, and its pd.NA becomes NaN. Sums and means skip both, "
            "but a comparison gives False for NaN. Convert it with .astype(float) if that is what you mean.",
        )
    return x.to_numpy(float, na_value=np.nan)


def numbers(x: Any) -> Array:
    """What pandas stores, or hands to an `ExtensionArray`, as an operand. Its markers for a missing value are NaN."""
    if isinstance(x, Column):
        return x.data
    if x is None or x is pd.NA:
        return np.nan
    if isinstance(x, ExtensionArray):
        x = _without_markers(x)
    if type(x) is np.ndarray and x.dtype == object and x.ndim == 1 and not any(isinstance(item, str) for item in x):
        x = [*map(numbers, x)]
    return operand(x)


def stored(x: Any) -> Any:
    """A traced vector as a `Column`. Other values pass."""
    return Column(x) if is_traced(x) and len(x.shape) == 1 else x


def on_numbers(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` with an array in place of each traced column and pandas object."""

    def unwrapped(x: Any) -> Any:
        return operand(x) if isinstance(x, (Column, *LABELLED)) else x

    return function(*tree.map(unwrapped, args), **{name: tree.map(unwrapped, x) for name, x in kwargs.items()})


def _checked(x: Array, ok: Array, message: str) -> Array:
    return require(x, ok, error=TracingError, message=message, source=user_source())


@np.errstate(all="ignore")
def computed(function: Callable[..., Array], x: Array, y: Array) -> Array:
    """An operator's result. It raises where pandas' would have a dtype that depends on the data."""
    name, kinds = function.__name__.strip("_").removeprefix("r"), {array(x).dtype.kind, array(y).dtype.kind}
    if name in ("and", "or", "xor") and "f" in kinds:
        raise TracingError(f"`{name}` needs traced masks with the same labels. Use reindex(..., fill_value=False).")
    out = function(x, y)
    if name in ("floordiv", "mod") and kinds <= {"b", "i", "u"}:
        divisor = x if function.__name__.startswith("r") else y
        message = "pandas turns integers into floats when it divides them by 0. Use .astype(float) first."
        return _checked(out, array(divisor) != 0, message)
    return out


class Column(ExtensionArray):
    """A vector, or column `position` of `matrix`. A frame whose columns share their matrix is used as a whole."""

    __array_priority__ = 1000

    def __init__(self, data: Array, position: int | None = None) -> None:
        self._dtype, self._length, self.position = ColumnDtype(data.dtype), data.shape[0], position
        self._vector: Array = data if position is None else None
        self.matrix: Array = None if position is None else data

    @property
    def data(self) -> Array:
        return self._vector if self.matrix is None else snapshot(self.matrix[:, self.position])

    dtype = property(lambda self: self._dtype)
    nbytes = property(lambda self: len(self) * self.dtype.itemsize)
    _hasna = property(lambda self: self.dtype.kind in "fc")  # it may have, which keeps pandas from asking `isna`

    def __len__(self) -> int:
        return self._length

    @classmethod
    def _from_sequence(cls, scalars: Any, *, dtype: Any = None, copy: bool = False) -> "Column":
        data = array(numbers(scalars if hasattr(scalars, "dtype") else [*map(numbers, scalars)]))
        wanted = data.dtype if dtype is None else numpy_dtype(dtype)
        return cls(data.astype(wanted if np.can_cast(data.dtype, wanted, "same_kind") else data.dtype))

    @classmethod
    def _concat_same_type(cls, to_concat: Sequence["Column"]) -> "Column":
        return cls(np.concatenate([*map(numbers, to_concat)]))

    def copy(self) -> "Column":
        return Column(self.data.copy()) if self.matrix is None else Column(self.matrix, self.position)

    def _wrapped(self, x: Any) -> Any:
        return stored(x)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def _key(self, key: Any) -> Any:
        if isinstance(key, Column) or is_traced(key):
            return numbers(key)
        return key if type(key) is tuple else check_array_indexer(self, key)

    def __getitem__(self, key: Any) -> Any:
        if self.matrix is not None and type(key) is slice and key == slice(None):
            return self.copy()
        out = self.data[self._key(key)]
        return type(self)(out) if np.ndim(out) == 1 else out

    def __setitem__(self, key: Any, value: Any) -> None:
        value = numbers(value)
        if self.dtype.kind in "biu" and not np.can_cast(array(value).dtype, self.data.dtype, "same_kind"):
            raise TracingError(f"a column of {self.data.dtype} cannot hold this value. Use .astype(float) first.")
        self._vector, self.matrix = self.data, None
        if not is_traced(self._vector) and is_traced(value):
            self._vector = attach(self._vector, value)
        self._vector[self._key(key)] = value

    def take(self, indices: Any, *, allow_fill: bool = False, fill_value: Any = None, axis: Any = 0) -> "Column":
        indices = np.asarray(indices, np.intp)
        return Column(
            reductions.gathered(self.data, indices, numbers(fill_value)) if allow_fill else self.data[indices]
        )

    def shift(self, periods: int = 1, fill_value: Any = None) -> "Column":
        sources = np.arange(len(self)) - periods
        return self.take(np.where(sources < len(self), sources, -1), allow_fill=True, fill_value=fill_value)

    def isna(self) -> np.ndarray:
        """pandas needs a plain mask. A staged or batched column gives its example's, and checks it when it runs."""
        if self.dtype.kind not in "fc":
            return np.zeros(len(self), bool)
        with capturing(None), np.errstate(all="ignore"):  # the column outlives any branch that asks
            data = self.data
            if not is_traced(missing := data != data):
                return missing
            if not is_traced(known := resolved(missing, "finding the NaNs")):
                return np.array(known)
            if (example := example_of(missing)) is None:
                concrete(missing, "finding the NaNs", "Use fillna, where or np.isnan.")
            one = _checked(data.dtype.type(1), missing == example, _MOVED_NANS)
            self._vector, self.matrix = data * one, None  # as a factor, the check is part of the derivative too
        _keep(one)
        return np.array(example)

    def _pad_or_backfill(self, *, method: str, limit: Any = None, limit_area: Any = None, **_: Any) -> "Column":
        sources = pd.Series(np.arange(len(self))).mask(self.isna())
        sources = (sources.ffill if method in ("pad", "ffill") else sources.bfill)(limit=limit, limit_area=limit_area)
        return self.take(sources.fillna(-1), allow_fill=True)

    def interpolate(self, *, method: str, index: Any, axis: int = 0, copy: bool = True, **limits: Any) -> "Column":
        """pandas interpolates the positions, and a fractional position tells how to weigh its two neighbours."""
        reductions.check_followed(method, ("linear", "index", "values", "time"))
        missing = self.isna()
        ranks = pd.Series(np.cumsum(~missing) - 1, index).mask(missing).interpolate(method, **limits).fillna(-1)
        if method != "linear" and not index.is_monotonic_increasing:
            reductions.refuse("interpolate along an unsorted index")
        low, high = (reductions.gathered(self.data[~missing], f(ranks).to_numpy(int)) for f in (np.floor, np.ceil))
        share = (ranks % 1).to_numpy(self.data.dtype)
        return Column(np.where(share > 0, low + share * (high - low), low))

    def fillna(self, value: Any, limit: int | None = None, **_: Any) -> "Column":
        missing = self.data != self.data
        return self._where(~missing if limit is None else ~missing | (np.cumsum(missing) > limit), value)

    def _where(self, mask: Any, value: Any) -> "Column":
        return Column(np.where(mask, self.data, numbers(value)))

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        dtype = pd.api.types.pandas_dtype(dtype)
        if not is_numeric(dtype):
            return super().astype(dtype, copy)
        return (Column if isinstance(dtype, ColumnDtype) else stored)(self.data.astype(numpy_dtype(dtype)))

    def to_numpy(self, dtype: Any = None, copy: bool = False, na_value: Any = no_default) -> Array:
        if self.dtype.kind == "b" and type(na_value) is bool:  # this is how pandas asks for a mask
            return concrete(self.data, "a mask", f"{MASK_REPAIR} For where, mask or clip, transform fg.adapt(f).")
        data = self.data if na_value is no_default else self.fillna(na_value).data
        if dtype is not None and np.dtype(dtype).kind not in "biufc":
            return np.asarray(self, dtype)
        return data.astype(data.dtype if dtype is None else dtype, copy=copy)

    @classmethod
    def _from_factorized(cls, values: np.ndarray, original: "Column") -> Any:
        return values.astype(original.data.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if is_called_from("pandas.io.formats"):
            return np.array([str(x) for x in self], object)
        data = snapshot(self.data) if is_traced(self.data) else self.data  # it raises if the transform has returned
        if is_traced(data) and data.dtype.kind == "b":  # a test's outcome as a key, which `jit` can guard
            data = lent(self.data, "a plain array")
        if is_traced(data):
            raise ConversionError(
                f"this call needs a traced column as a plain array, and {self.data.owner.name} would lose it. "
                "Take each column's .to_numpy() and go on with NumPy. Or transform fg.adapt(f), which follows more."
            )
        return np.array(data, dtype, copy=copy)

    def __funcgrad_array__(self) -> Array:
        return self.data

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, LABELLED) for x in inputs):
            return NotImplemented
        out = on_numbers(getattr(ufunc, method), *map(numbers, inputs), **kwargs)
        return tuple(map(self._wrapped, out)) if type(out) is tuple else self._wrapped(out)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        out = on_numbers(function, *args, **kwargs)
        return stored(out) if function is np.dot else out  # DataFrame.dot makes a Series of it

    def _reduce(self, name: str, *, skipna: bool = True, keepdims: bool = False, **options: Any) -> Any:
        out = reductions.reduced(name, self.data, 0, skipna, **options)
        return Column(out[None]) if keepdims else out

    def _accumulate(self, name: str, *, skipna: bool = True, **_: Any) -> "Column":
        return Column(reductions.accumulated(name, self.data, 0, skipna))

    def _groupby_op(self, *, how: str, min_count: int, ngroups: int, ids: np.ndarray, **options: Any) -> Any:
        options = {name: options[name] for name in ("skipna", "ddof") if name in options}
        return stored(reductions.grouped(how, self.data, ids, ngroups, min_count=min_count, **options))

    def _quantile(self, qs: np.ndarray, interpolation: Any) -> "Column":
        return Column(np.nanquantile(self.data, qs, method=interpolation))

    def _values_for_argsort(self) -> np.ndarray:
        return concrete(self.data, "putting labels in the order of their values", "Use np.sort(s.to_numpy()).")

    def argmax(self, skipna: bool = True) -> Array:
        return (np.nanargmax if skipna else np.argmax)(self.data)

    def argmin(self, skipna: bool = True) -> Array:
        return (np.nanargmin if skipna else np.argmin)(self.data)

    def searchsorted(self, value: Any, side: Any = "left", sorter: Any = None) -> Array:
        return on_numbers(np.searchsorted, self, value, side, sorter)

    def round(self, decimals: int = 0, *_: Any, **__: Any) -> Any:
        return Column(np.round(self.data, decimals))

    def map(self, mapper: Any, na_action: Any = None) -> Any:
        if not callable(mapper):
            return super().map(mapper, na_action)
        skipped = self.isna() if na_action else np.zeros(len(self), bool)
        results = [x if skip else mapper(x) for x, skip in zip(self, skipped, strict=True)]
        return pd.Series(results).array if first_traced(results) is None else Column._from_sequence(results)

    def _formatter(self, boxed: bool = False) -> Callable[[Any], str]:
        return str


def _keep(check: Array) -> None:
    """Have each graph that is being staged end with `check`, though its results may use nothing but a length."""
    while is_traced(check := innermost(check)):
        if hasattr(check.owner, "checks"):
            check.owner.checks.append(check)
        check = check.value


def _operator(function: Callable[..., Array], reflected: bool = False) -> Callable[[Column, Any], Any]:
    def apply(self: Column, other: Any) -> Any:
        if isinstance(other, LABELLED):
            return NotImplemented
        return self._wrapped(computed(function, *[self.data, numbers(other)][:: -1 if reflected else 1]))

    return apply


def _array_method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: on_numbers(getattr(self.data, name), *args, **kwargs)


for _name in (*OPERATORS, *COMPARISONS):
    setattr(Column, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in OPERATORS:
    setattr(Column, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("__neg__", "__pos__", "__abs__", "__invert__"):
    setattr(Column, _name, lambda self, name=_name: self._wrapped(getattr(self.data, name)()))
# A frame that is not of our subclass gives a Column as `frame["a"].values`, where the user expects an ndarray.
_ARRAY_METHODS = "all any clip cumprod cumsum dot flatten max mean min prod reshape std sum var"
for _name in _ARRAY_METHODS.split():
    setattr(Column, _name, _array_method(_name))


class TracedIndex(Column):
    """The result of arithmetic on an Index, which pandas does by position. Only its extremes skip NaNs."""

    values = property(lambda self: self.data)

    def _wrapped(self, x: Any) -> Any:
        return TracedIndex(x) if is_traced(x) and len(x.shape) == 1 and x.dtype.kind != "b" else stored(x)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function in (np.min, np.amin, np.max, np.amax, np.argmin, np.argmax):
            return getattr(self, function.__name__.replace("am", "m"))()
        return on_numbers(function, *args, **kwargs)

    def max(self, axis: Any = None, skipna: bool = True) -> Array:
        return self._reduce("max", skipna=skipna)

    def min(self, axis: Any = None, skipna: bool = True) -> Array:
        return self._reduce("min", skipna=skipna)
