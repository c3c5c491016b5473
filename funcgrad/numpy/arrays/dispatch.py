"""The tables that route NumPy's calls on traced values to traceable code."""

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np

from funcgrad.core.errors import ConversionError, TracingError
from funcgrad.numpy.arrays.lending import on_values
from funcgrad.numpy.arrays.outputs import store_exactly
from funcgrad.numpy.arrays.refusals import reason_for

F = TypeVar("F", bound=Callable[..., Any])

_NOT_GIVEN = inspect.signature(np.sum).parameters["keepdims"].default

implementations: dict[Callable[..., Any], Callable[..., Any]] = {}
# By name, so that SciPy need not be imported, or even installed.
scipy_special: dict[str, Callable[..., Any]] = {}


def implements(*functions: Callable[..., Any]) -> Callable[[F], F]:
    """Route a ufunc, or a function that NumPy dispatches, to the decorated traceable code."""

    def register(implementation: F) -> F:
        implementations.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def name_of(function: Callable[..., Any]) -> str:
    module = getattr(function, "__module__", None) or ""
    return f"{module}.{function.__name__}".replace("numpy.", "np.", 1).lstrip(".")


def refuse(what: str, reason: str | None = None) -> NoReturn:
    repair = reason or (
        "Write it with operations that it does follow, wrap it with @fg.primitive and give it a VJP, or pass it "
        "fg.stop_gradient(x) if no derivative should flow through it."
    )
    raise TracingError(f"funcgrad cannot follow {what} on a traced value. {repair}")


def lookup(function: Callable[..., Any]) -> Callable[..., Any]:
    if function in implementations:
        return implementations[function]
    name = function.__name__
    if getattr(sys.modules.get("scipy.special"), name, None) is function:
        if name not in scipy_special:
            importlib.import_module("funcgrad.scipy.special")  # it fills the table
        if name in scipy_special:
            return scipy_special[name]
    refuse(name_of(function), reason_for(name_of(function)))


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the traceable form of a NumPy function. An argument that it does not support raises, and is never ignored."""
    implementation = implementations.get(function) or lookup(function)
    if "keepdims" in kwargs and kwargs["keepdims"] is _NOT_GIVEN:  # wrappers pass it on, and it would count as true
        kwargs = {name: value for name, value in kwargs.items() if value is not _NOT_GIVEN}
    try:
        return implementation(*args, **kwargs)
    except TypeError:
        signature = inspect.signature(implementation)
        if _mismatch(signature, args, kwargs) is None:
            raise
    args, kwargs = _respelled(function, signature, args, kwargs)
    out = kwargs.pop("out", None)
    kwargs.pop("subok", None)  # a traced array is never of a subclass
    if (mismatch := _mismatch(signature, args, kwargs)) is not None:
        if mismatch.startswith("missing"):
            raise TypeError(f"{function.__name__}() is {mismatch}")
        raise TracingError(
            f"funcgrad cannot follow {name_of(function)} with these arguments ({mismatch}). It follows "
            f"{', '.join(signature.parameters)}."
        )
    result = implementation(*args, **kwargs)
    return result if out is None else store_exactly(out, result, function.__name__)


def despite(refusal: TracingError, function: Any, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Let NumPy `run` a function that is not followed, or that writes into a plain array, if its arguments allow."""
    name = name_of(function)
    unfollowed = function not in implementations and function.__name__ not in scipy_special and not reason_for(name)
    plain_will_do = unfollowed or isinstance(refusal, ConversionError)
    if plain_will_do and (result := on_values(run, args, kwargs, name)) is not NotImplemented:
        return result
    raise refusal


def _mismatch(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return None


def _respelled(
    function: Callable[..., Any], ours: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same call, with surplus positional arguments named, and without those that are NumPy's defaults."""
    try:
        theirs = inspect.signature(function).parameters
    except ValueError:  # older NumPy has no signatures for functions written in C
        return args, dict(kwargs)
    names, kinds = list(theirs), [p.kind for p in ours.parameters.values()]
    taken = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    if inspect.Parameter.VAR_POSITIONAL not in kinds and len(args) <= len(names):
        args, kwargs = args[:taken], {**dict(zip(names[taken:], args[taken:], strict=False)), **kwargs}
        while len(args) < taken and (name := names[len(args)]) in kwargs:  # ours may have another name
            args += (kwargs.pop(name),)

    def is_default(name: str, value: Any) -> bool:
        return name in theirs and type(value) is type(theirs[name].default) and value == theirs[name].default

    return args, {name: value for name, value in kwargs.items() if not is_default(name, value)}


@implements(np.shape)
def shape(a: Any) -> tuple[int, ...]:
    return a.shape


@implements(np.ndim)
def ndim(a: Any) -> int:
    return len(a.shape)


@implements(np.size)
def size(a: Any, axis: Any = None) -> int:
    return np.size(np.broadcast_to(False, a.shape), axis)
