"""The stand-ins for SciPy's callables, which NumPy's protocols do not reach.

A callable takes one of three routes. Array code that is written in Python is recompiled, as `adapt` does the user's. A
compiled kernel is replaced by operations of ours. A solver is replaced too, since its iterations must not be followed.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np

import funcgrad.scipy
from funcgrad.adaptation import hooks
from funcgrad.core.errors import TracingError
from funcgrad.core.scopes import running
from funcgrad.numpy.arrays.array_likes import is_traced_matrix
from funcgrad.numpy.arrays.untraced import first_traced

Function: TypeAlias = Callable[..., Any]

replacements: dict[int, Function] = {}  # by the identity of the original, which its module keeps alive
for_methods: list[Callable[[MethodType], Function | None]] = []  # a bound method is a new object at each use
solvers: set[Function] = set()  # the stand-ins whose traced values may hide in a callback
_unloaded = {f"scipy.{name}" for name in funcgrad.scipy.__all__}

_ARRAY_CODE = tuple(
    f"scipy.{name}"
    for name in (
        *("_lib", "_external", "cluster.vq", "constants", "fft", "integrate._quadrature", "interpolate", "linalg"),
        *("ndimage", "signal", "sparse.linalg._interface", "spatial", "special", "stats"),
    )
)
_DEPTH = 3  # how many objects deep a traced value is looked for, as in a frozen distribution's tuple of parameters


def is_array_code(callee: Any) -> bool:
    """Whether `callee` is from a part of SciPy whose Python code means the same on traced values."""
    return (getattr(callee, "__module__", None) or "").startswith(_ARRAY_CODE)


def _parts(x: Any) -> Any:
    if type(x) is MethodType:
        return [x.__self__]
    if type(x) in (list, tuple, dict):
        return x.values() if type(x) is dict else x * (bool(x) and not isinstance(x[0], int | float))
    if type(x) is np.ndarray and x.dtype == object:  # as the blocks of a sparse matrix may be
        return x.flat
    is_scipys = any(cls.__module__.startswith(("scipy.", "funcgrad.scipy.")) for cls in type(x).__mro__)
    if not is_scipys:
        return ()
    slots = (name for cls in type(x).__mro__ for name in vars(cls).get("__slots__", ()))
    return [*getattr(x, "__dict__", {}).values(), *(getattr(x, name, None) for name in slots)]


def holds_traced(*values: Any) -> bool:
    """Whether a traced value is among these, or within their containers and their objects of SciPy's classes."""
    for _ in range(_DEPTH + 1):
        if first_traced(values) is not None:
            return True
        values = tuple(part for x in values for part in _parts(x))
    return False


def replacement_for(callee: Any) -> Function | None:
    """The traceable stand-in for one of SciPy's callables, or None. Ufuncs need none."""
    for name in sys.modules.keys() & _unloaded:  # a callee can only come from a module that is loaded
        importlib.import_module(f"funcgrad.{name}")
        _unloaded.discard(name)
    if type(callee) is not MethodType:
        return replacements.get(id(callee))
    return next(filter(None, (find(callee) for find in for_methods)), None)


def stand_in(original: Function, traceable: Function, solver: bool = False) -> Function:
    """A function that calls `traceable` if any argument is traced, and otherwise `original`.

    For a `solver`, it is enough that a transform is running.
    """

    @functools.wraps(original, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (running.get() if solver else holds_traced(original, *args, *kwargs.values())):
            return original(*args, **kwargs)
        if not (getattr(original, "__module__", None) or "").startswith("scipy.sparse"):
            args = tuple(x.A if is_traced_matrix(x) else x for x in args)  # as SciPy converts it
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

    solvers.update([call] * solver)
    return call


def replaces(original: Function, solver: bool = False) -> Callable[[Function], Function]:
    """Make the decorated traceable code the stand-in for one of SciPy's functions."""
    return lambda traceable: replacements.setdefault(id(original), stand_in(original, traceable, solver))


@functools.cache
def followed(original: Function) -> Function:
    """The stand-in for array code, which runs SciPy's own source with `adapt`'s hooks."""
    return stand_in(original, lambda *args, **kwargs: hooks.recompiled(original)(*args, **kwargs))


def rest_of(module: ModuleType) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A module's `__getattr__` and `__dir__`, which leave to SciPy's module the names that it does not define."""

    def forward(name: str) -> Any:
        if name.startswith("__") and name != "__all__":
            raise AttributeError(name)
        found = getattr(module, name)
        if id(found) in replacements:
            return replacements[id(found)]
        return followed(found) if type(found) is FunctionType and is_array_code(found) else found

    return forward, lambda: list(module.__all__)
