"""The stand-ins for SciPy's callables, which NumPy's protocols do not reach."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any, TypeAlias

import funcgrad.scipy
from funcgrad.core.errors import TracingError
from funcgrad.numpy.arrays.untraced import first_traced

Function: TypeAlias = Callable[..., Any]

replacements: dict[int, Function] = {}  # by the identity of the original, which its module keeps alive
for_methods: list[Callable[[MethodType], Function | None]] = []  # a bound method is a new object at each use
_unloaded = {f"scipy.{name}" for name in funcgrad.scipy.__all__}


def replacement_for(callee: Any) -> Function | None:
    """The traceable stand-in for one of SciPy's callables, or None. Ufuncs need none."""
    for name in sys.modules.keys() & _unloaded:  # a callee can only come from a module that is loaded
        importlib.import_module(f"funcgrad.{name}")
        _unloaded.discard(name)
    if type(callee) is not MethodType:
        return replacements.get(id(callee))
    return next(filter(None, (find(callee) for find in for_methods)), None)


def stand_in(original: Function, traceable: Function) -> Function:
    """A function that calls `traceable` if any argument is traced, and otherwise `original`."""

    @functools.wraps(original, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if first_traced((*args, *kwargs.values())) is None:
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


def rest_of(module: ModuleType) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A module's `__getattr__` and `__dir__`, which leave to SciPy's module the names that it does not define."""

    def forward(name: str) -> Any:
        if name.startswith("__") and name != "__all__":
            raise AttributeError(name)
        return getattr(module, name)

    return forward, lambda: list(module.__all__)
