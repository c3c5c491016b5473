"""The tables that route NumPy's calls on traced values to traceable code."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np

from funcgrad.core.errors import TracingError

F = TypeVar("F", bound=Callable[..., Any])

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


def refuse(what: str) -> NoReturn:
    raise TracingError(
        f"funcgrad cannot follow {what} on a traced value. Write it with operations that it does follow, wrap it "
        "with @fg.primitive and give it a VJP, or pass it fg.stop_gradient(x) if no derivative should flow through it."
    )


def lookup(function: Callable[..., Any]) -> Callable[..., Any]:
    if function in implementations:
        return implementations[function]
    name = function.__name__
    if name in scipy_special and getattr(sys.modules.get("scipy.special"), name, None) is function:
        return scipy_special[name]
    refuse(name_of(function))


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the traceable form of a NumPy function. An argument that it lacks raises and is never ignored."""
    implementation = implementations.get(function) or lookup(function)
    try:
        return implementation(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(implementation).bind(*args, **kwargs)
        except TypeError as mismatch:
            if kwargs.get("out", ...) is None:  # NumPy's default, which wrappers pass on
                return call(function, args, {name: value for name, value in kwargs.items() if name != "out"})
            raise TracingError(
                f"funcgrad cannot follow {name_of(function)} with these arguments ({mismatch}). Leave that one out."
            ) from None
        raise


@implements(np.shape)
def shape(a: Any) -> tuple[int, ...]:
    return a.shape


@implements(np.ndim)
def ndim(a: Any) -> int:
    return len(a.shape)


@implements(np.size)
def size(a: Any, axis: Any = None) -> int:
    return np.size(np.broadcast_to(False, a.shape), axis)
