"""The stand-ins for SciPy's callables, which NumPy's protocols do not reach."""

import functools
import inspect
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any, TypeAlias

from funcgrad.core.errors import TracingError
from funcgrad.core.tracer import is_traced

Function: TypeAlias = Callable[..., Any]

replacements: dict[int, Function] = {}  # by the identity of the original, which its module keeps alive
for_methods: list[Callable[[MethodType], Function | None]] = []  # a bound method is a new object at each use


def _holds_tracer(x: Any) -> bool:
    return any(map(_holds_tracer, x)) if type(x) in (list, tuple) else is_traced(x)


def stand_in(original: Function, traceable: Function) -> Function:
    """A function that calls `traceable` if any argument is traced, and otherwise `original`."""

    @functools.wraps(original, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not _holds_tracer((*args, *kwargs.values())):
            return original(*args, **kwargs)
        try:
            return traceable(*args, **kwargs)
        except TypeError:
            try:
                inspect.signature(traceable).bind(*args, **kwargs)
            except TypeError as mismatch:
                name = getattr(original, "__name__", type(original).__name__)
                raise TracingError(
                    f"funcgrad cannot follow SciPy's {name} with these arguments ({mismatch}). Leave that one out."
                ) from None
            raise

    return call


def replaces(original: Function) -> Callable[[Function], Function]:
    """Make the decorated traceable code the stand-in for one of SciPy's functions."""
    return lambda traceable: replacements.setdefault(id(original), stand_in(original, traceable))


def rest_of(module: ModuleType) -> Callable[[str], Any]:
    """A module's `__getattr__`, which leaves to SciPy's module the names that it does not define."""

    def forward(name: str) -> Any:
        if name.startswith("__") and name != "__all__":
            raise AttributeError(name)
        return getattr(module, name)

    return forward
