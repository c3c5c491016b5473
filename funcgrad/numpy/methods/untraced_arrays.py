"""The operators, methods and protocols that make an `Untraced` handle behave as the array that it holds."""

import copy
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.core.journal import rolling
from funcgrad.core.scopes import running
from funcgrad.core.tracer import Untraced, capturing_trace
from funcgrad.core.types import Array, Params
from funcgrad.numpy.arrays import dispatch, entries, untraced
from funcgrad.numpy.arrays.indexing import Flat
from funcgrad.numpy.arrays.untraced import apply, contents, first_traced, is_untraced, lend
from funcgrad.numpy.arrays.views import refuse_shuffling
from funcgrad.ops.casts import attach

WRITE_FIRST_ARGUMENT = {np.copyto, np.put, np.putmask, np.place, np.put_along_axis, np.fill_diagonal}
_WRITING_METHODS = {"fill", "put"}
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHER_OPERATORS = "lt le eq ne gt ge neg pos abs invert contains"
_AN_ARRAY = np.empty(0)
_QUESTIONS = bool, int, float, complex, operator.index, repr, str, format


def call_method(name: str, self: Array, /, *args: Any, **kwargs: Any) -> Any:
    """A method of a handle or of a plain array, whose arguments may be traced."""

    def call(x: Array, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, name)(*args, **kwargs)

    def on_traced(x: Array, *args: Any, **kwargs: Any) -> Any:
        if type(x) is np.ndarray and name not in _WRITING_METHODS:
            x = attach(x, first_traced([*args, *kwargs.values()]))
        return call(x, *args, **kwargs)

    return apply(call, (self, *args), kwargs, name in _WRITING_METHODS, on_traced)


def _method(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: call_method(name, self, *args, **kwargs)


def _operator(function: Callable[..., Any], in_place: bool = False) -> Callable[..., Any]:
    return lambda *args: apply(function, args, {}, in_place)


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: apply(function, (other, self), {})


def _question(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(self.value if is_untraced(self) else self, *args)


def _attribute(name: str) -> property:
    def assign(self: Array, value: Any) -> None:
        if name in ("real", "imag"):
            getattr(self, name)[...] = value
        else:
            apply(setattr, (self, name, value), {}, writes_first=True)

    return property(_operator(operator.attrgetter(name)), assign)


def _is_one_entry(x: Array, key: Any) -> bool:
    """Whether `key` names one entry of a plain handle, whose own trace is the innermost and takes quick paths."""
    if not (x.owner.quick and entries.position(key, len(x._shape))) or capturing_trace() or rolling.get():
        return False
    return running.get()[-1:] == (x.owner,) and is_untraced(x)


def _getitem(self: Array, key: Any) -> Array:
    if not is_untraced(self):
        return self[key]
    if (type(key) is int and len(self.shape) == 1) or _is_one_entry(self, key):
        return self.value[key]
    if first_traced([key]) is not None:
        return untraced.looked_up(self, key)
    return apply(operator.getitem, (self, key), {})


def _setitem(self: Array, key: Any, value: Any) -> None:
    if type(value) in entries.NUMBERS and _is_one_entry(self, key):
        self.value[key] = value
        return
    if type(key) is int and type(value) is Untraced and is_untraced(self) and value.payload.parent is self:
        refuse_shuffling()
    apply(operator.setitem, (self, key, value), {}, True)


def _array(self: Array, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    return np.array(lend(self), dtype, copy=copy)


def _array_ufunc(self: Array, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    return apply(getattr(ufunc, method), inputs, kwargs, method == "at")


def _array_function(self: Array, function: Any, types: Any, args: tuple[Any, ...], kwargs: Params) -> Any:
    def plain(*args: Any, **kwargs: Any) -> Any:
        """Call NumPy's own code. Dispatching again would never end if an unknown container hid a handle."""
        if type(function) is not type(np.sum):  # dispatched through `like=`, which NumPy strips from kwargs
            return function(*args, **kwargs)
        return _AN_ARRAY.__array_function__(function, (np.ndarray,), args, kwargs)

    return apply(plain, args, kwargs, function in WRITE_FIRST_ARGUMENT, lambda *a, **k: dispatch.call(function, a, k))


class _Flat(Flat):
    """`x.flat`. NumPy's own iterator would refuse a traced write."""

    def __getitem__(self, key: Any) -> Array:
        return apply(lambda x, key: x.flat[key], (self.base, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        apply(lambda x, *rest: operator.setitem(x.flat, *rest), (self.base, key, value), {}, writes_first=True)

    def __funcgrad_array__(self) -> Array:
        return contents(self[:])


MEMBERS: dict[str, Any] = {
    **{
        name: _method(name) if callable(getattr(np.ndarray, name)) else _attribute(name)
        for name in dir(np.ndarray)
        if not name.startswith("_") and name not in ("shape", "dtype", "ndim", "size", "itemsize", "nbytes")
    },
    **{
        f"__{name}__": _operator(getattr(operator, f"__{name}__"))
        for name in f"{_ARITHMETIC} {_OTHER_OPERATORS}".split()
    },
    **{f"__r{name}__": _reflected(getattr(operator, f"__{name}__")) for name in _ARITHMETIC.split()},
    **{f"__i{name}__": _operator(getattr(operator, f"__i{name}__"), in_place=True) for name in _ARITHMETIC.split()},
    **{f"__{function.__name__}__": _question(function) for function in _QUESTIONS},
    "__divmod__": _operator(divmod),
    "__rdivmod__": _reflected(divmod),
    "__getitem__": _getitem,
    "__setitem__": _setitem,
    "__iter__": lambda self: (self[i] for i in range(len(self))),
    "__copy__": _operator(copy.copy),
    "__deepcopy__": lambda self, memo: copy.copy(self),
    "__reduce_ex__": _question(lambda x, protocol: x.__reduce_ex__(min(protocol, 4))),
    "__array__": _array,
    "__array_ufunc__": _array_ufunc,
    "__array_function__": _array_function,
    "__funcgrad_array__": contents,
    "__funcgrad_reaches__": lambda self: (self.value,) if is_untraced(self) else (),
    "flat": property(_Flat, lambda self, value: _Flat(self).__setitem__(slice(None), value)),
    "base": property(lambda self: self.payload.root if is_untraced(self) else self.base),
    "flags": property(_question(operator.attrgetter("flags"))),
}
