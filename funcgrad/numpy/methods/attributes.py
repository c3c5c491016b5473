"""The ndarray methods that are NumPy's functions under another spelling, and those that are refused."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from funcgrad.core.tracer import ArrayTracer
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch, indexing
from funcgrad.numpy.arrays.refusals import reason_for


def _delegate(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: dispatch.call(function, args, kwargs)


_SAME_AS_FUNCTIONS = (
    *("all", "any", "argmax", "argmin", "argpartition", "argsort", "astype", "choose", "clip", "cumprod", "cumsum"),
    *("diagonal", "dot", "max", "mean", "min", "nonzero", "prod", "put", "ravel", "repeat", "round", "searchsorted"),
    *("squeeze", "std", "sum", "swapaxes", "take", "trace", "var"),
)
DELEGATES = {name: _delegate(getattr(np, name)) for name in _SAME_AS_FUNCTIONS}


class Common:
    device = "cpu"
    imag = property(np.imag)

    def compress(self: Any, condition: Any, *args: Any, **kwargs: Any) -> Array:
        return np.compress(condition, self, *args, **kwargs)

    def __array_namespace__(self, *, api_version: Any = None) -> Any:
        np.empty(0).__array_namespace__(api_version=api_version)
        return sys.modules["funcgrad.numpy"]

    def to_device(self, device: Any) -> Array:
        np.empty(0).to_device(device)
        return self

    def view(self: Any, dtype: Any = np.ndarray) -> Array:
        if dtype is not np.ndarray and np.dtype(dtype) != self.dtype:
            dispatch.refuse("a view as another type", "It reinterprets bytes. Use astype, .real or .imag.")
        return indexing.getitem(self, ...) if type(self) is ArrayTracer else self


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
