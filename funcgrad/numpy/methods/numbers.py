"""Where Python's numbers and NumPy's scalars differ from 0-d arrays, for the tracers that stand for them."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from funcgrad.core.errors import TracingWarning, warn
from funcgrad.core.journal import journal
from funcgrad.core.origins import is_library
from funcgrad.core.tracer import WeakTracer, is_traced
from funcgrad.core.types import Array
from funcgrad.ops.casts import cast, weaken

_PYTHON_NUMBERS = WeakTracer, int, float, complex, bool
_LOGICAL = "and", "or", "xor", "rand", "ror", "rxor"
# The traces in which `~` of a weak bool acts as on a Python bool. Loops are left out, since a carry that starts as a
# Python bool may be NumPy's from the second step on.
_CALLS = "jit", "cond", "checkpoint"
_NEXT_SLOT = 63  # Py_tp_iternext, in CPython's stable interface


def as_number(x: Any) -> Any:
    """A Python bool as the int that it is in arithmetic."""
    if type(x) is WeakTracer and x.dtype.kind == "b":
        return weaken(cast(x, np.dtype(int)))
    return int(x) if type(x) is bool else x


def python_operator(name: str, method: Callable[..., Array]) -> Callable[..., Array]:
    """Wrap an operator so that on Python numbers alone its result is weak, as a Python number is."""

    def unary(self: Array) -> Array:
        if name == "invert" and self.dtype.kind == "b":
            if self.owner.name not in _CALLS or is_library(sys._getframe(1).f_globals):
                return weaken(method(self))
            warn(TracingWarning, "`~` turns a Python bool into -1 or -2, which are both true. Use np.logical_not.")
        return weaken(method(as_number(self)))

    def binary(self: Array, other: Any) -> Array:
        if type(other) not in _PYTHON_NUMBERS:
            return method(self, other)
        if self.dtype.kind == "b" and name not in _LOGICAL:
            self = as_number(self)
        if block := journal.get():
            block.check_operator(name, self, other)
        return weaken(method(self, other))

    return unary if name in ("neg", "abs", "invert") else binary


def python_comparison(method: Callable[[Array, Any], Any]) -> Callable[[Array, Any], Any]:
    """Wrap a comparison so that Python numbers give a Python bool: `True + True` is 2, unlike in NumPy."""

    def compare(self: Array, other: Any) -> Any:
        if type(other) not in _PYTHON_NUMBERS:
            return NotImplemented if type(other) in (list, tuple) else method(self, other)
        out = method(self, other)
        return weaken(out) if is_traced(out) else bool(out)

    return compare


def repeating(multiply: Callable[[Array, Any], Array]) -> Callable[[Array, Any], Any]:
    """Wrap `*` to return `NotImplemented` for an integer times a sequence, so that Python repeats the sequence."""

    def apply(self: Array, other: Any) -> Any:
        if self._dtype.kind in "biu" and isinstance(other, Sequence) and (self.weak or self._dtype.kind != "b"):
            return NotImplemented
        return multiply(self, other)

    return apply


def make_uniterable(*classes: type) -> None:
    """Like NumPy's scalars, let instances be indexed, as in `x[None]`, but have no `__iter__` and no iteration.

    Python iterates over any class that defines `__getitem__`, unless `__iter__` is None, and then `hasattr` finds it.
    So this patches the C type: it copies `tp_iternext`, which raises "not iterable", into `tp_iter`, the slot before
    it.
    """
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
    for cls in classes:
        words = (ctypes.c_void_p * (type.__basicsize__ // ctypes.sizeof(ctypes.c_void_p))).from_address(id(cls))
        refusal = get_slot(cls, _NEXT_SLOT)
        words[words[:].index(refusal) - 1] = refusal
