"""Recognising Numba's objects by their classes' names, without importing it."""

from types import FunctionType, ModuleType
from typing import Any

from funcgrad.watching import bytecode, objects
from funcgrad.watching.generators import is_generator

_CONTAINERS = "numba.typed.", "numba.experimental."


def source_of(x: Any) -> Any:
    """The Python function that `numba.jit` or `numba.vectorize` made `x` from, or None."""
    kind = type(x)
    if kind.__name__ in ("CPUDispatcher", "DUFunc") and kind.__module__.startswith("numba."):
        return getattr(x, "_dispatcher", x).py_func
    return None


def _draws(x: Any, seen: set[int]) -> bool:
    f = source_of(x) or x
    if type(f) is not FunctionType:
        return is_generator(getattr(f, "__self__", None)) or getattr(f, "__name__", "") in ("random", "numpy.random")
    if id(f) in seen:
        return False
    seen.add(id(f))
    names = {name for code in bytecode.nested(f.__code__) for name in code.co_names}
    named = [*map(f.__globals__.get, names), *map(objects.cell_value, f.__closure__ or ())]
    named += [vars(module).get(name) for module in named if type(module) is ModuleType for name in names]
    return any(_draws(y, seen) for y in named if callable(y) or type(y) is ModuleType)


def has_hidden_state(x: Any) -> bool:
    """Whether `x` is a container in Numba's own memory, or a function that may draw from Numba's own generator."""
    if source_of(x) is not None:
        return _draws(x, set())
    return any(str(base.__module__).startswith(_CONTAINERS) for base in type(x).__mro__)
