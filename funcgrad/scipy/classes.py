"""SciPy's classes for traced values: stand-ins for their methods, and subclasses that have those without `adapt`."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from funcgrad.core.tracer import ArrayTracer, snapshot
from funcgrad.scipy.replacements import Function, followed, for_methods, replacements, rest_of, stand_in

_OPERATORS = "__init__", "__call__", "__mul__", "__pow__", "__getitem__", "__setitem__", "__iter__"
_methods: dict[tuple[type, Function], Function] = {}  # with the class, since unlike classes may inherit one function
mirrors: dict[type, type] = {}


def method(cls: type, name: str) -> Callable[[Function], Function]:
    """Make the decorated traceable code the stand-in for a method of `cls` and of its subclasses."""
    original = getattr(cls, name)
    original = getattr(original, "__func__", original)
    return lambda traceable: _methods.setdefault((cls, original), stand_in(original, traceable))


def _stand_in_for(cls: type, function: Function) -> Function | None:
    return next((_methods[base, function] for base in cls.__mro__ if (base, function) in _methods), None)


def _for_method(bound: MethodType) -> Function | None:
    owner = bound.__self__
    found = _stand_in_for(owner if isinstance(owner, type) else type(owner), bound.__func__)
    return found and MethodType(found, owner)


for_methods.append(_for_method)


def _as_it_is(x: Any, copy: bool | None = None) -> Any:
    return x.copy() if copy else x


def store(self: Any, **attributes: Any) -> Any:
    """Set attributes of one of SciPy's objects, past the properties that would convert them to NumPy's arrays."""
    for name, value in attributes.items():
        if isinstance(getattr(type(self), name, None), property):
            name, self._asarray = f"_{name}", _as_it_is
        setattr(self, name, value.copy() if type(value) is np.ndarray else snapshot(value))
    return self


def share(self: Any, name: str, value: Any) -> None:
    """Let a stored attribute see later writes into a traced array, where SciPy would have made no copy of it."""
    if type(value) is ArrayTracer:
        setattr(self, f"_{name}" if isinstance(getattr(type(self), name, None), property) else name, value)


class _Mirror(type):
    """A mirror counts the instances of SciPy's class as its own."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__mro__[1]) if cls in mirrors.values() else super().__instancecheck__(instance)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.__mro__[1]) if cls in mirrors.values() else super().__subclasscheck__(other)


def _mirrored(result: Any) -> Any:
    """A result whose new objects of SciPy's classes have become instances of their mirrors."""
    if type(result) is GeneratorType:
        return map(_mirrored, result)
    for part in result if type(result) is tuple else [result]:
        if type(part) in mirrors:
            part.__class__ = mirrors[type(part)]
    return result


def _mirroring(function: Function) -> Function:
    return functools.wraps(function)(lambda *args, **kwargs: _mirrored(function(*args, **kwargs)))


def _mirror(cls: type, module: str) -> None:
    namespace: dict[str, Any] = {"__module__": module, "__doc__": cls.__doc__, "__slots__": ()}
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        function = getattr(member, "__func__", member)
        if type(function) is FunctionType and (name in _OPERATORS or not name.startswith("__")):
            traceable = _mirroring(_stand_in_for(cls, function) or replacements.get(id(function)) or followed(function))
            namespace[name] = traceable if member is function else type(member)(traceable)
    mirrors[cls] = _Mirror(cls.__name__, (cls,), namespace)
    replacements[id(cls)] = stand_in(cls, mirrors[cls])


def with_mirrors(module: ModuleType, *classes: type) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """`rest_of` a module, where each of `classes` is a *mirror*: a subclass whose methods take traced values."""
    forward, names = rest_of(module)
    for cls in classes:
        _mirror(cls, f"funcgrad.{module.__name__}")

    @functools.cache
    def find(name: str) -> Any:
        found, original = forward(name), getattr(module, name)
        if isinstance(original, type):
            return mirrors.get(original, original)
        return _mirroring(found) if type(found) is FunctionType else found

    return find, names
