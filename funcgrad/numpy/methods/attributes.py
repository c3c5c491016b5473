"""The ndarray methods that are NumPy's functions under another spelling, and those that are refused."""

import builtins
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from funcgrad.core.tracer import ArrayTracer
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch, indexing, subclasses, views
from funcgrad.numpy.arrays.array_likes import has_own_arithmetic
from funcgrad.numpy.arrays.refusals import reason_for


def _delegate(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: dispatch.call(function, args, kwargs)


_SAME_AS_FUNCTIONS = (
    *("all", "any", "argmax", "argmin", "argpartition", "argsort", "astype", "choose", "clip", "cumprod", "cumsum"),
    *("diagonal", "dot", "max", "mean", "min", "nonzero", "prod", "put", "ravel", "repeat", "round", "searchsorted"),
    *("squeeze", "std", "sum", "swapaxes", "take", "trace", "var"),
)
DELEGATES = {name: _delegate(getattr(np, name)) for name in _SAME_AS_FUNCTIONS}


class _Flags:
    """The flags that an array would have in NumPy, to read."""

    __slots__ = ("_flags",)

    def __init__(self, x: Array) -> None:
        flags = views.memory_layout(x).flags
        own = {"writeable": views.is_writable(x), "owndata": x.link is None, "aligned": True}
        self._flags = {name: getattr(flags, name) for name in ("c_contiguous", "f_contiguous", "forc")} | own
        self._flags |= {"contiguous": flags.c_contiguous, "fortran": flags.f_contiguous}
        self._flags |= {name[0]: self._flags[name] for name in ("c_contiguous", "f_contiguous", *own)}

    def __getattr__(self, name: str) -> bool:
        if name not in self._flags:
            raise AttributeError(f"the flags of a traced array have no {name!r}")
        return self._flags[name]

    def __getitem__(self, name: str) -> bool:
        return self._flags[name.lower()]

    def __setitem__(self, name: str, value: Any) -> None:
        if self[name] != value:
            dispatch.refuse("a change of .flags", reason_for(".setflags"))

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value) if name == "_flags" else self.__setitem__(name, value)


@dispatch.implements(np.may_share_memory)
def _may_share_memory(a: Any, b: Any, max_work: Any = None) -> bool:
    """Whether two views of one array have spans that overlap. A transform's arguments are copies."""
    if {type(a), type(b)} != {ArrayTracer} or (a.link.root if a.link else a) is not (b.link.root if b.link else b):
        return False
    first, second = views.positions(a), views.positions(b)
    return bool(a.size and b.size and first.min() <= second.max() and second.min() <= first.max())


class Common:
    device = "cpu"
    flags = property(_Flags)
    imag = property(np.imag)

    def compress(self: Any, condition: Any, *args: Any, **kwargs: Any) -> Array:
        return np.compress(condition, self, *args, **kwargs)

    def __array_namespace__(self, *, api_version: Any = None) -> Any:
        np.empty(0).__array_namespace__(api_version=api_version)
        return sys.modules["funcgrad.numpy"]

    def to_device(self, device: Any) -> Array:
        np.empty(0).to_device(device)
        return self

    def view(self: Any, dtype: Any = np.ndarray, type: Any = None) -> Array:
        if type is None and isinstance(dtype, builtins.type) and issubclass(dtype, np.ndarray):
            dtype, type = np.ndarray, dtype
        if type not in (None, np.ndarray):
            if has_own_arithmetic(type):
                dispatch.refuse(
                    f"a view as a {type.__name__}", "Its operations differ from an ndarray's. Use an ndarray."
                )
            return subclasses.viewed(self.view(dtype), type)
        if dtype is not np.ndarray and np.dtype(dtype) != self.dtype:
            dispatch.refuse("a view as another type", "It reinterprets bytes. Use astype, .real or .imag.")
        return indexing.getitem(self, ...) if builtins.type(self) is ArrayTracer else self


class OfArrays:
    def sort(self: Any, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, int(axis), *args, **kwargs)

    def partition(self: Any, kth: Any, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = np.partition(self, kth, int(axis), *args, **kwargs)


def unfollowed(name: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        dispatch.refuse(f"the ndarray attribute .{name}", reason_for(f".{name}"))

    return refuse if callable(getattr(np.ndarray, name)) else property(refuse)


def _absent(name: str, instead: str) -> property:
    def refuse(_: Any) -> NoReturn:
        raise AttributeError(f"a traced array is used as NumPy's, which has no .{name}. {instead}")

    return property(refuse)


_HABITS = {  # from JAX and PyTorch
    "at": "Write into it: y = x.copy(); y[i] = value.",
    "detach": "Use fg.stop_gradient(x).",
    "backward": "Return the loss, and call fg.grad(f)(x).",
}
HINTS = {name: _absent(name, instead) for name, instead in _HABITS.items()}
