"""Keeping a staged block from any effect that could not be undone, or repeated at every step."""

import builtins
import dataclasses
import enum
import functools
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import attrs
import numpy as np

from funcgrad.adaptation import callees, hooks, sampling, special_methods
from funcgrad.adaptation.staging import blocks
from funcgrad.control import streams
from funcgrad.core import journal
from funcgrad.core.errors import TracingError
from funcgrad.core.journal import Unstageable
from funcgrad.core.tracer import Tracer
from funcgrad.ops import bit_generators

_IMPURE_BUILTINS = "print input open next anext setattr delattr exec eval globals vars id breakpoint __import__"
_IMPURE_NAMES = "setitem delitem iadd iconcat isub imul itruediv rvs save savez savetxt load loadtxt tofile seterr"
_IMPURE = {id(getattr(builtins, name)) for name in _IMPURE_BUILTINS.split()}
_PURE_PACKAGES = {
    *("builtins", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools", "copy"),
    *("dataclasses", "numpy", "scipy", "funcgrad"),
}
_VALUES = int, float, complex, str, bytes, tuple, frozenset, range, slice, np.generic, Tracer, enum.Enum, type(None)
_READING = {"get", "keys", "values", "items", "index", "count", "copy"}
# SciPy's other objects, such as its steppers and samplers, keep a state that their methods advance.
_SCIPY_VALUES = "scipy.interpolate", "scipy.sparse", "scipy.spatial", "scipy.special", "scipy.stats"
_SCIPY_UPDATES = "set", "add_", "eliminate_", "sum_duplicates", "resize", "extend", "random", "reset", "fast_forward"
_IN_PLACE = {"sort", "partition", "resize", "byteswap", "setfield", "setflags", "fill", "put"}


def _will_change(holder: Any) -> None:
    if (record := journal.rolling.get()) and id(holder) in record.merged:
        raise TracingError(
            f"this changes a {type(holder).__name__} that a compiled loop or branch may have bound to the variable in "
            "place of another. Make a new one instead."
        )
    if block := blocks.current.get():
        if isinstance(holder, type | ModuleType) or not (
            isinstance(holder, list | dict) or callees.is_users_class(type(holder))
        ):
            raise Unstageable(f"it changes a {type(holder).__name__}")
        block.record(holder)


def updating(x: Any) -> Any:
    """`x` is about to get an augmented assignment."""
    if isinstance(x, list):
        _will_change(x)
    elif not isinstance(x, _VALUES) and any(
        name.startswith("__i") and name[3:5] not in ("ni", "te", "nd", "nt", "nv") for name in dir(type(x))
    ):
        journal.refuse_in_block(f"it changes a {'plain array' if type(x) is np.ndarray else type(x).__name__} in place")
    return x


class _Target:
    """Stands for the object in an assignment to one of its attributes or items."""

    def __init__(self, holder: Any) -> None:
        object.__setattr__(self, "holder", holder)

    def __getattribute__(self, name: str) -> Any:
        return updating(special_methods.attribute(_holder(self), name))

    def __setattr__(self, name: str, value: Any) -> None:
        special_methods.set_attribute(_changing(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_changing(self), name)

    def __getitem__(self, key: Any) -> Any:
        return updating(_holder(self)[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        if callees.is_rewritable(method := getattr(_holder(self), "__setitem__", None)):
            hooks.resolve(method)(key, value)
        else:
            _changing(self, items=True)[key] = value

    def __delitem__(self, key: Any) -> None:
        del _changing(self, items=True)[key]


def _holder(target: _Target) -> Any:
    return object.__getattribute__(target, "holder")


def _changing(target: _Target, items: bool = False) -> Any:
    if isinstance(holder := _holder(target), list | dict) != items:
        journal.refuse_in_block(
            f"it writes into a {'plain array' if type(holder) is np.ndarray else type(holder).__name__}"
        )
    _will_change(holder)
    return holder


def target(x: Any) -> Any:
    """What to assign an attribute or an item of, in place of `x`."""
    if bit_generators.kind_of(x):
        streams.expose(x)
    watched = blocks.current.get() or getattr(journal.rolling.get(), "merged", None)
    return _Target(x) if watched and not isinstance(x, Tracer) and not hasattr(x, "__funcgrad_array__") else x


def will_rebind(names: Any) -> None:
    """A function is about to assign some nonlocal variables."""
    if block := blocks.current.get():
        for name, cell in blocks.cells(names).items():
            block.record(cell, name)


def _is_record(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or attrs.has(cls) or issubclass(cls, (*_VALUES, BaseException))


def _is_pure(callee: Any) -> bool:
    """Whether all that a call may change is seen by the hooks."""
    kind, name = type(callee), getattr(callee, "__name__", "")
    if kind is functools.partial:
        return _is_pure(callee.func)
    if callees.is_rewritable(callee) or kind is np.ufunc or sampling.is_staged_draw(callee):
        return True
    if kind in (MethodType, BuiltinFunctionType) and not isinstance(owner := callee.__self__, ModuleType | None):
        if isinstance(owner, (*_VALUES, np.ufunc)) or type(owner) is np.ndarray:
            return type(owner) is not np.ndarray or name not in _IN_PLACE
        if isinstance(owner, list | dict | set):
            return True
        if (module := callees.module_of(callee)).startswith("scipy."):
            return module.startswith(_SCIPY_VALUES) and not name.startswith((*_SCIPY_UPDATES, "rvs"))
    elif issubclass(kind, type) and (
        _is_record(callee) or (callee.__init__ is object.__init__ and callees.is_users_class(callee))
    ):
        return True
    module = callees.module_of(callee)
    known = module.partition(".")[0] in _PURE_PACKAGES and not module.startswith("numpy.random")
    plain = kind in (FunctionType, BuiltinFunctionType, type) or not module.startswith(
        ("builtins", "functools", "itertools")
    )
    return known and plain and id(callee) not in _IMPURE and name not in _IMPURE_NAMES.split()


def check_call(callee: Any) -> None:
    owner = getattr(callee, "__self__", None) if type(callee) in (BuiltinFunctionType, MethodType) else None
    if isinstance(owner, list | dict | set) and callee.__name__ not in _READING:
        _will_change(owner)
    if blocks.current.get() and not _is_pure(callee):
        name = getattr(callee, "__qualname__", type(callee).__name__)
        raise Unstageable(f"it calls `{name}`, whose effects cannot be followed")
