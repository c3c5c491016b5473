"""The operators, methods and protocols that make a lazy array behave as an ndarray does."""

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from funcgrad.adaptation.staging import blocks
from funcgrad.adaptation.staging.slices import extents
from funcgrad.adaptation.staging.slices.arrays import (
    Lazy,
    elementwise,
    formula,
    getitem,
    ordinary,
    setitem,
    store,
)
from funcgrad.adaptation.staging.slices.extents import refuse
from funcgrad.adaptation.staging.slices.functions import call, call_ufunc, copy_, transpose
from funcgrad.adaptation.staging.slices.storage import Stride
from funcgrad.core.types import Array

_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_OTHER_OPERATORS = "lt le eq ne gt ge neg pos abs invert"
_DELEGATED = "sum prod mean var std min max argmin argmax any all dot cumsum clip round copy astype"


def _unpacked(frame: FrameType) -> int | None:
    """The number of targets, if the frame is running an assignment such as `a, b, c = x`."""
    before, _, operation, count = frame.f_code.co_code[frame.f_lasti - 2 : frame.f_lasti + 2]
    return count if dis.opname[operation] == "UNPACK_SEQUENCE" and before != dis.EXTENDED_ARG else None


class _Methods:
    __getitem__, __setitem__ = getitem, setitem
    T = property(transpose)

    def __funcgrad_array__(self: Any) -> Array:
        return ordinary(self, "it needs an ordinary array in place of")

    def __funcgrad_carried__(self: Any) -> Array:
        return ordinary(self, "a variable keeps, for after a step or a branch,")

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.__funcgrad_array__(), dtype, copy=copy)

    def __array_function__(self: Any, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return call(function, args, kwargs)

    def __array_ufunc__(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return call_ufunc(ufunc, method, *inputs, **kwargs)

    def __len__(self: Any) -> int:
        return len(ordinary(self, "Python itself counts or iterates over"))

    def __iter__(self: Any) -> Iterator[Any]:
        if (count := _unpacked(sys._getframe(1))) is not None:
            extents.require_equal(self.window.sizes[0], count, f"expected {count} values to unpack")
            rest = [Stride(0, 1, axis) for axis in range(self.ndim - 1)]
            rows = (self.window.viewed([Stride(i), *rest], self.window.extents[1:]) for i in range(count))
            return (Lazy(row) if rest else row.frozen().entry(()) for row in rows)
        return iter(ordinary(self, "Python itself counts or iterates over"))

    def __getattr__(self: Any, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        return getattr(ordinary(self, f"it uses `.{name}` of"), name)

    def __setattr__(self: Any, name: str, value: Any) -> NoReturn:
        refuse(f"it sets `.{name}` of")

    def __repr__(self: Any) -> str:
        return "an array of traced length" if not blocks.current.get() else refuse("it makes text of")

    def __copy__(self: Any, *_: Any) -> Any:
        return copy_(self)

    __deepcopy__ = __copy__

    def __matmul__(self: Any, other: Any) -> Any:
        return call(np.matmul, (self, other), {})

    def __rmatmul__(self: Any, other: Any) -> Any:
        return call(np.matmul, (other, self), {})

    def __imatmul__(self: Any, other: Any) -> NoReturn:
        refuse("it uses `@=` on")

    def __contains__(self: Any, value: Any) -> bool:
        return bool(np.any(self == value))

    def fill(self: Any, value: Any) -> None:
        self[...] = value

    def reshape(self: Any, *shape: Any, **options: Any) -> Any:
        return call(np.reshape, (self, shape[0] if len(shape) == 1 else shape), options)

    def transpose(self: Any, *axes: Any) -> Any:
        return call(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})


def _operator(name: str) -> dict[str, Callable[..., Any]]:
    f = getattr(operator, f"__{name}__")
    forms = {
        name: lambda self, *other: elementwise(f, self, *other),
        f"r{name}": lambda self, other: elementwise(f, other, self),
        f"i{name}": lambda self, other: store(self, name, formula(f, self, other)),
    }
    return {f"__{key}__": forms[key] for key in (forms if name in _ARITHMETIC.split() else [name])}


def _delegate(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: call(function, (self, *args), kwargs)


def _conversion(kind: type) -> Callable[..., Any]:
    return lambda self: kind(ordinary(self, f"it makes a {kind.__name__} of"))


def install() -> None:
    members = {name: x for name, x in vars(_Methods).items() if callable(x) or type(x) is property}
    members |= {name: _delegate(getattr(np, name)) for name in _DELEGATED.split()}
    members |= {f"__{kind.__name__}__": _conversion(kind) for kind in (bool, int, float, complex)}
    for name in f"{_ARITHMETIC} {_OTHER_OPERATORS}".split():
        members |= _operator(name)
    for name, member in members.items():
        setattr(Lazy, name, member)
