"""What a transform returns: a function that keeps the name, docstring and signature of the user's, and pickles."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from funcgrad.core.errors import ArgumentError
from funcgrad.pickling.functions import LocalFunction, Portable


def require_function(f: Any, transform: str) -> None:
    if not callable(f):
        raise ArgumentError(f"{transform} needs a function, but got {type(f).__name__}. Pass f itself, and not f(x).")


def wraps(f: Callable[..., Any], transform: str) -> Callable[[Any], Any]:
    """Decorate a transform's closure, so that it has `f`'s name and pickles."""
    require_function(f, transform)
    return lambda closure: functools.update_wrapper(LocalFunction(closure), f, updated=())


class Wrapper(Portable):
    """A transformed function that is an object. It keeps the function's name, and binds as a method."""

    def __init__(self, f: Callable[..., Any], transform: str) -> None:
        require_function(f, transform)
        functools.update_wrapper(self, f, updated=())
        self._function = f

    def __funcgrad_reaches__(self) -> tuple[Any, ...]:
        return (self._function,)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {getattr(self, '__qualname__', self._function)}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError
