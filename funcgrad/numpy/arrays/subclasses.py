"""`x.view(cls)` of a traced array, for a subclass of `ndarray` that adds attributes and keeps NumPy's arithmetic."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from funcgrad.core import tree
from funcgrad.core.tracer import Tracer, is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.array_likes import COMPARISONS, OPERATORS

_OF_THE_CLASS = "__new__", "__init__", "__dict__", "__weakref__", "__slots__", "__init_subclass__", "__module__"
_DESCRIPTIONS = "shape", "dtype", "ndim", "size", "flags", "flat", "item", "tolist"


class Viewed:
    """Plays the part of `ndarray`. The subclass's own members are in a class derived from this."""

    __slots__ = ("_array", "__dict__")  # noqa: RUF023
    __hash__ = None  # type: ignore[assignment]
    _array: Array

    def __funcgrad_array__(self) -> Array:
        return self._array

    __funcgrad_anchor__ = __funcgrad_array__

    def __funcgrad_carried__(self) -> "Viewed":
        return self

    def __funcgrad_reaches__(self) -> tuple[Any, ...]:
        return self._array, vars(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return inherited(self, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype, copy=copy)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _apply(function, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return _apply(getattr(ufunc, method), *inputs, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return _apply(lambda x, key: np.ndarray.__getitem__(x, key) if _is_plain(x) else x[key], self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._array[_bare(key)] = _bare(value)

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._array)

    def __float__(self) -> float:
        return float(self._array)


def _is_plain(x: Any) -> bool:
    return issubclass(type(x), np.ndarray)


def _bare(x: Any) -> Any:
    return x._array if issubclass(type(x), Viewed) else x


@functools.cache
def _derived(cls: type) -> type:
    bases = [base for base in reversed(cls.__mro__) if base not in np.ndarray.__mro__]
    members = {name: x for base in bases for name, x in vars(base).items() if name not in _OF_THE_CLASS}
    return type(cls.__name__, (Viewed,), members | {"__class__": property(lambda _: cls), "__slots__": ()})


def _instance(x: Array, example: Any) -> Any:
    """`x`, with the class and the attributes of `example`."""
    if type(example) is np.ndarray or not _is_plain(example) or not isinstance(x, np.ndarray):
        return x
    cls: Any = type(example)
    instance: Any = object.__new__(_derived(cls)) if is_traced(x) else np.asarray(x).view(cls)
    if is_traced(x):
        object.__setattr__(instance, "_array", x)
    getattr(instance, "__dict__", {}).update(getattr(example, "__dict__", {}))
    return instance


def viewed(x: Array, cls: type) -> Any:
    return _instance(x, _example(x).view(cls))


def _example(x: Any) -> Any:
    """A plain operand like `x`, which may be written. Its matrices are positive definite."""
    if issubclass(type(x), Viewed):
        example = _example(x._array).view(x.__class__)
        getattr(example, "__dict__", {}).update(vars(x))
        return example
    if not isinstance(x, Tracer):
        return x.copy() if _is_plain(x) else x
    if x.dtype.kind in "biu":  # it may be an index or a mask
        return np.zeros(x.shape, x.dtype)[()]
    example = (np.ones(x.shape) + (np.eye(*x.shape[-2:]) if len(x.shape) > 1 else 0)).astype(x.dtype)
    return np.asarray(example) if isinstance(x, np.ndarray) else example[()]


def _apply(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function on the arrays. NumPy shows on an example what class and attributes the result has."""

    def call(convert: Callable[[Any], Any]) -> Any:
        given = tree.map(convert, (args, kwargs))
        return function(*given[0], **given[1])

    with np.errstate(all="ignore"):
        example = call(_example)
    result = call(_bare)
    if _is_plain(example) and not example.shape:  # a total is a number
        return result
    if type(example) in (list, tuple):
        return type(example)(map(_instance, result, example))
    return _instance(result, example)


def inherited(x: Viewed, name: str) -> Any:
    """One of `ndarray`'s own attributes, as `super()` finds it."""
    if name in _DESCRIPTIONS:
        return getattr(x._array, name)
    if name.startswith("__"):
        return getattr(Viewed, name).__get__(x)

    def of(array: Any) -> Any:
        return vars(np.ndarray)[name].__get__(array) if _is_plain(array) else getattr(array, name)

    if callable(getattr(np.ndarray, name)):
        return functools.partial(_apply, lambda array, *args, **kwargs: of(array)(*args, **kwargs), x)
    return _apply(of, x)


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda *args: _apply(function, *args[:: -1 if reflected else 1])


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: (function(self._array, _bare(other)), self)[1]


for _name in OPERATORS:
    setattr(Viewed, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(Viewed, f"__i{_name}__", _in_place(getattr(operator, f"__i{_name}__")))
for _name in (*OPERATORS, *COMPARISONS, "neg", "pos", "abs"):
    setattr(Viewed, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
