"""NumPy's callables as `funcgrad.numpy` and `fg.adapt` run them.

Inside a transform they find the traced values that NumPy's protocols miss, and their new arrays can be written into.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from funcgrad.core.scopes import running
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import containers, dispatch, entries, views
from funcgrad.numpy.arrays.array_likes import is_pandas, is_traced_matrix, pandas_support
from funcgrad.numpy.arrays.operands import READY, array, copy_mode, operand
from funcgrad.numpy.arrays.untraced import adopted, apply, first_traced
from funcgrad.numpy.methods import scalars
from funcgrad.numpy.methods.untraced_arrays import WRITE_FIRST_ARGUMENT
from funcgrad.numpy.routines.linear_algebra import equations_and_norms
from funcgrad.ops.reuse import Box

FUNCTION_TYPES = FunctionType, BuiltinFunctionType, type(np.sum)
_SCALARS = entries.NUMBERS | scalars.TRACERS
_UFUNC_METHODS = "__call__", "reduce", "accumulate", "reduceat", "outer", "at"
# To these a list is several arrays, which need not have one shape.
_OF_SEQUENCES = {
    *(np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack, np.block, np.linalg.multi_dot),
    *(np.select, np.choose, np.piecewise, np.lexsort),
}


def _array(
    object: Any, dtype: Any = None, *, copy: bool | None = True, order: Any = "K", subok: bool = False, ndmin: int = 0
) -> Array:
    x, copy = views.as_array(array(object)), copy_mode(copy)
    if dtype is not None and np.dtype(dtype) != x.dtype:
        x = x.astype(dtype)
    laid_out = order not in ("C", "F") or views.memory_layout(x).flags[order]
    if copy is False and (x is not object or not laid_out):
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    if copy or not laid_out:
        x = x.copy(order or "K")
    return x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x


def _asarray(a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: bool | None = None) -> Array:
    np.asarray(0, device=device)  # NumPy's check
    return _array(a, dtype, copy=copy, order=order)


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Array:
    fill = array(fill_value)
    return np.full_like(fill, fill, dtype, shape=shape).copy(order)


def _require(a: Any, dtype: Any = None, requirements: Any = None) -> Array:
    np.require(np.empty(0), None, requirements)  # NumPy's check
    wanted = {name[0].upper() for name in requirements or ()} - {"E"}
    order: Any = next(iter(wanted & {"C", "F"}), "A")
    x = _array(a, dtype, copy=None, order=order)
    return x if all(x.flags[name] for name in wanted) else x.copy(order)


# What NumPy does not dispatch at all.
_UNDISPATCHED: dict[Any, Callable[..., Array]] = {
    np.array: _array,
    np.asarray: _asarray,
    np.asanyarray: _asarray,
    np.ascontiguousarray: lambda a, dtype=None: _array(a, dtype, copy=None, order="C", ndmin=1),
    np.asfortranarray: lambda a, dtype=None: _array(a, dtype, copy=None, order="F", ndmin=1),
    np.full: _full,
    np.require: _require,
}


def _stacked(x: Any) -> Any:
    return operand(x) if issubclass(type(x), list | tuple) and first_traced(x) is not None else x


def _on_traced(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function not in _OF_SEQUENCES:
        args = tuple(map(_stacked, args))
        kwargs = {name: x if name == "out" else _stacked(x) for name, x in kwargs.items()}
    if matrices := [*filter(is_traced_matrix, args)]:  # only a conversion drops their own arithmetic
        if function not in (np.array, np.asarray, np.ascontiguousarray, np.asfortranarray):
            return args[0] if function is np.asanyarray else matrices[0].__array_function__(function, (), args, kwargs)
        args = args[0].A, *args[1:]
    if function in _UNDISPATCHED:
        kwargs.pop("like", None)  # the result is traced whatever it says
        return _UNDISPATCHED[function](*args, **kwargs)
    if args and is_pandas(type(args[0])):
        return pandas_support().apply_function(function, args, kwargs, functools.partial(_on_traced, function))
    # NumPy looks for traced values in only some arguments: not in `take`'s indices or `full_like`'s fill value.
    return dispatch.call(function, args, kwargs) if function in dispatch.implementations else function(*args, **kwargs)


def _replaced(function: Any, writes_first: bool, on_traced: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if not running.get():
            return function(*args, **kwargs)
        if not READY.issuperset(map(type, args)) and containers.among(args):
            if (result := containers.overridden(function, args, kwargs)) is not NotImplemented:
                return result
            args = (*args[:writes_first], *containers.converted(function, args[writes_first:]))
        return apply(function, args, kwargs, writes_first, on_traced)

    return replacement


def _with_on_failure(function: Any, own: Callable[..., Array]) -> Callable[..., Any]:
    """A function of `np.linalg` that also takes `on_failure`, which only our `own` form of it knows."""
    usual, extended = (_replaced(f, False, functools.partial(_on_traced, f)) for f in (function, own))

    @functools.wraps(function)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return (extended if "on_failure" in kwargs else usual)(*args, **kwargs)

    return replacement


def _fromiter(iter: Iterable[Any], dtype: Any, count: int = -1) -> Array:
    """`np.fromiter`, which can also take traced values."""
    if not running.get():
        return np.fromiter(iter, dtype, count)
    items = list(itertools.islice(iter, None if count < 0 else count))
    if first_traced(items) is None or len(items) < count:
        return adopted(Box(np.fromiter(items, dtype, count)))
    return _array(items, dtype)


class Ufunc:
    """A ufunc whose call and methods also take lists of traced values. It equals the ufunc itself."""

    __class__ = property(lambda self: np.ufunc)

    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc = ufunc
        self.__doc__ = ufunc.__doc__
        for name in _UFUNC_METHODS:
            method = getattr(ufunc, name)
            setattr(self, name, _replaced(method, name == "at", functools.partial(self._on_traced, name)))

    def _on_traced(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        inputs = [x if (method, i) == ("at", 1) else _stacked(x) for i, x in enumerate(args)]
        if self._ufunc is np.matmul and is_pandas(type(inputs[0])):  # pandas' product defers to nothing
            return pandas_support().apply_ufunc(np.matmul, method, *inputs, **kwargs)
        return getattr(self._ufunc, method)(*inputs, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and len(args) == self._ufunc.nin and _SCALARS.issuperset(map(type, args)):
            return self._ufunc(*args)
        if len(args) > self._ufunc.nin and "out" not in kwargs:
            args, kwargs["out"] = args[: self._ufunc.nin], args[self._ufunc.nin :]
        return vars(self)["__call__"](*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ufunc, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._ufunc

    def __hash__(self) -> int:
        return hash(self._ufunc)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return replacement_for, (self._ufunc,)

    def __repr__(self) -> str:
        return repr(self._ufunc)


class _Joiner:
    """`np.r_` or `np.c_`."""

    def __init__(self, original: Any, join: Callable[[list[Array]], Array]) -> None:
        self._original, self._join = original, join

    def __getitem__(self, key: Any) -> Array:
        items = key if type(key) is tuple else (key,)
        if first_traced(items) is None or isinstance(items[0], str):
            return adopted(Box(self._original[key]))
        parts = [np.r_[x] if type(x) is slice else operand(x) for x in items]
        dtype = np.result_type(*parts)
        return self._join([np.atleast_1d(array(x)).astype(dtype) for x in parts])


class vectorize(np.vectorize):
    """`np.vectorize`, whose function can also be called on traced values."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if first_traced(args) is None or kwargs or self.signature or self.excluded:
            return super().__call__(*args, **kwargs)
        arrays = np.broadcast_arrays(*map(array, args))
        shape = arrays[0].shape
        results = [self.pyfunc(*(x[i] for x in arrays)) for i in np.ndindex(shape)]
        several = type(results[0]) is tuple
        columns = [*zip(*results, strict=True)] if several else [results]
        # Without `otypes`, NumPy casts every result to the type of the first.
        dtypes = self.otypes or [array(column[0]).dtype for column in columns]
        outs = tuple(_array(column, dtype).reshape(shape) for column, dtype in zip(columns, dtypes, strict=True))
        return outs if several else outs[0]


_WRITTEN_OUT: dict[Any, Any] = {
    np.fromiter: _fromiter,
    np.vectorize: vectorize,
    **{
        f: _with_on_failure(f, getattr(equations_and_norms, f.__name__))
        for f in (np.linalg.cholesky, np.linalg.solve, np.linalg.inv)
    },
    np.r_: _Joiner(np.r_, np.concatenate),
    np.c_: _Joiner(np.c_, np.column_stack),
}
_REPLACED_TYPES = *FUNCTION_TYPES, np.ufunc, type(np.r_), type(np.c_)


def replacement_for(original: Any) -> Any:
    """What stands for an object of NumPy's namespace. Classes and constants stand for themselves."""
    return _replacement(original) if type(original) in _REPLACED_TYPES or original is np.vectorize else original


@functools.lru_cache(maxsize=2048)
def _replacement(original: Any) -> Any:
    if type(original) is np.ufunc:
        return Ufunc(original)
    if original in _WRITTEN_OUT:
        return _WRITTEN_OUT[original]
    return _replaced(original, original in WRITE_FIRST_ARGUMENT, functools.partial(_on_traced, original))
