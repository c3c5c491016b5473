"""The classes of `funcgrad.scipy.sparse`, whose constant matrices take traced operands without `fg.adapt`.

Each is a subclass of SciPy's. Outside a transform it makes SciPy's own objects, and `isinstance` takes the two for one.
"""

import abc
import functools
import inspect
from types import FunctionType, MethodType, ModuleType
from typing import Any

import scipy.sparse

from funcgrad.core.scopes import running
from funcgrad.numpy.arrays import dispatch
from funcgrad.scipy.replacements import Function, holds_traced, replacement_for, replacements, replaces

_OPERATORS = "add radd iadd sub rsub isub mul rmul imul matmul rmatmul truediv itruediv pow neg abs getitem setitem"
_SPECIAL = {f"__{name}__" for name in _OPERATORS.split()}
_AS_THEY_ARE = "issparse", "isspmatrix", "get_index_dtype", "aslinearoperator"  # they need no values


class StandIn(abc.ABCMeta):
    """The metaclass of a stand-in for one of SciPy's classes. The user's subclasses of that are ordinary ones."""

    @property
    def _original(cls) -> Any:
        return cls.__base__ if cls.__module__.startswith("funcgrad.") else None

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls._original is None:
            return super().__call__(*args, **kwargs)
        return receptive(replacements[id(cls._original)](*args, **kwargs))

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, cls._original) if cls._original else super().__instancecheck__(x)

    def __subclasscheck__(cls, kind: type) -> bool:
        # An abstract base class asks all of its subclasses, so asking the original here would never end.
        return (cls._original or cls) in kind.__mro__


def receptive(x: Any) -> Any:
    """Within a transform, give a matrix that SciPy has just made its stand-in's class."""
    if type(x) in CLASSES and running.get():
        x.__class__ = CLASSES[type(x)]
    return x


def _method(function: Function) -> Function:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = MethodType(function, self)
        return receptive((replacement_for(method) or method)(*args, **kwargs))

    return functools.wraps(function)(call)


def _stand_in(cls: type) -> type:
    members = {
        name: _method(member)
        for name, member in inspect.getmembers(cls)
        if type(inspect.getattr_static(cls, name, None)) is FunctionType and (name[0] != "_" or name in _SPECIAL)
    }
    return StandIn(cls.__name__, (cls,), {**members, "__module__": "funcgrad.scipy.sparse", "__doc__": cls.__doc__})


CLASSES = {
    (cls := getattr(scipy.sparse, f"{format}_{kind}")): _stand_in(cls)
    for format in ("bsr", "coo", "csc", "csr", "dia", "dok", "lil")
    for kind in ("array", "matrix")
}


def members_of(module: ModuleType) -> dict[str, Any]:
    """The functions and the matrix classes of one of SciPy's modules. Those with no stand-in refuse traced matrices."""

    def member(name: str, function: Function) -> Function:
        def refuse(*args: Any, **kwargs: Any) -> Any:
            if any(scipy.sparse.issparse(x) and holds_traced(x) for x in (*args, *kwargs.values())):
                repair = "Use a dense function on .toarray(), or wrap it with @fg.primitive and pass that the .data."
                dispatch.refuse(f"{module.__name__}.{name}", repair)
            return function(*args, **kwargs)  # a traced array raises by itself, unless its plain value will do

        traceable = replaces(function)(refuse)
        return functools.wraps(function)(lambda *args, **kwargs: receptive(traceable(*args, **kwargs)))

    found = {name: x for name in module.__all__ if not name.startswith(_AS_THEY_ARE) and (x := getattr(module, name))}
    classes = {name: CLASSES[x] for name, x in found.items() if isinstance(x, type) and x in CLASSES}
    return classes | {name: member(name, x) for name, x in found.items() if type(x) is FunctionType}
