"""Making the plain array that a statement writes into able to hold traced data."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from funcgrad.adaptation import callees, special_methods
from funcgrad.adaptation.special_methods import Reached, overloads, real
from funcgrad.core.journal import journal
from funcgrad.core.scopes import running
from funcgrad.numpy.arrays import untraced
from funcgrad.numpy.arrays.array_likes import for_each_class, is_pandas, pandas_support
from funcgrad.numpy.arrays.operands import READY
from funcgrad.ops.reuse import Box
from funcgrad.watching.reads import watching_references

_NEVER_ADOPTED = READY - {np.ndarray}

# The transform around the outermost adapted call. Arrays of older objects hold traced data until it ends.
scope: ContextVar[Any] = ContextVar("scope", default=None)


def is_of_a_call(trace: Any) -> bool:
    """Whether a trace stands for one call of its function. A loop's body would lose its writes at each step."""
    return trace.keeps_values or trace.name in ("jit", "vmap", "sparse_jacobian", "sparse_hessian")


def write_target(box: list[Any]) -> Any:
    """The value of a local variable, in a form that traced data can be written into if nothing else refers to it."""
    if type(box[0]) in _NEVER_ADOPTED:
        return box.pop()
    if is_pandas(type(box[0])):
        return pandas_support().write_target(Box(box.pop()))
    return untraced.adopted(Box(box.pop()), holders=1)


def _adopted(box: Box, members: Any, key: Any) -> Any:
    """The value in `box`. A plain array that only `members[key]` refers to becomes a handle there, for a while."""
    trace = scope.get()
    if type(box.value) is not np.ndarray or trace is None or journal.get() or running.get()[-1] is not trace:
        return box.value
    if not (type(key) is int if type(members) is list else key in members) or members[key] is not box.value:
        return box.value
    if id(box.value) in trace.borrowed:  # it was found to be shared
        return box.value
    trace.borrowed = {**trace.borrowed, id(box.value): None}
    handle = untraced.adopted(box, holders=1 + watching_references(box.value))
    if handle is not box.value:
        array, members[key] = box.value, handle

        def give_back() -> None:
            if any(x is handle for x in (members[key:][:1] if type(members) is list else [members.get(key)])):
                members[key] = array

        trace.borrowed[id(array)] = give_back
    return handle


class _Holder(Reached):
    """Stands for the object whose attribute or item is about to be written into."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        box = Box(special_methods.attribute(owner := real(self), name))
        return _adopted(box, getattr(owner, "__dict__", {}), name) if type(box.value) is np.ndarray else box.value

    def __getitem__(self, key: Any) -> Any:
        owner = real(self)
        return _adopted(Box(owner[key]), owner, key) if type(owner) in (list, dict) else super().__getitem__(key)


class _Operand(Reached):
    """Stands for the left side of an augmented assignment. It is never stored."""

    __slots__ = ()


def _updating(operate: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: operate(real(self), other)


for _name in special_methods.IN_PLACE:
    setattr(_Operand, f"__{_name}__", _updating(special_methods.OPERATORS[_name]))


class _Updated(_Holder):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return _Operand(x) if overloads(type(x := _Holder.__getattribute__(self, name))) else x

    def __getitem__(self, key: Any) -> Any:
        return _Operand(x) if overloads(type(x := _Holder.__getitem__(self, key))) else x


def _standing_in(proxy: type) -> Callable[[Any], Any]:
    def hook(x: Any) -> Any:
        if (kind := type(x)) is Reached:
            return proxy(real(x))
        return proxy(x) if kind is list or kind is dict or _may_hold_arrays(kind) else x

    return hook


@for_each_class
def _may_hold_arrays(kind: type) -> bool:
    return callees.is_users_class(kind) and not issubclass(kind, type)


holder, updated = _standing_in(_Holder), _standing_in(_Updated)
