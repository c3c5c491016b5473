"""Errors that staged code raises when the program reaches them."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from funcgrad.adaptation.staging import blocks
from funcgrad.adaptation.staging.state import Flattened, Partial, value_of
from funcgrad.core import journal
from funcgrad.core.errors import blame, user_source
from funcgrad.core.scopes import Setting
from funcgrad.core.tracebacks import failing_source
from funcgrad.core.tracer import bind
from funcgrad.core.types import Array
from funcgrad.ops import casts, checks, logic

_UNSET = "the local variable `{}` is used before it has been set"


class _Error:
    """Makes the user's exception from the values that the program has."""

    def __init__(self, make: Callable[..., Any], description: str, source: Any = None) -> None:
        self.make, self.description, self.source = make, description, source or user_source()

    def __call__(self, *values: Array) -> BaseException:
        error = self.make(*values)
        blame(error := error() if isinstance(error, type) else error, self.source)
        return error

    def __repr__(self) -> str:
        return self.description


def raising(make: Callable[..., Any], *arguments: Any) -> Any:
    """The exception of a `raise` statement, which is `make(*arguments)`."""
    if not (block := blocks.current.get()):
        return make(*arguments)
    flat = Flattened.of(arguments)

    def made(*values: Array) -> Any:
        return make(*flat.rebuilt([*(kind.dressed(x) for kind, x in zip(kinds, values, strict=True)), True], ""))

    values, kinds = [casts.stop_gradient(value_of(x)) for x in flat.numbers[:-1]], flat.kinds[:-1]
    flat.numbers, flat.roots, flat.containers = [], [], []
    block.fail(_Error(made, getattr(arguments[0], "__name__", "an error") if arguments else "an error"), *values)


def raise_later(error: Exception) -> None:
    """For an error that plain values met in a branch, which may never be taken."""
    source, kept = failing_source(error.__traceback__), copy.copy(error)
    blocks.current.get().fail(_Error(lambda: copy.copy(kept), repr(error), source))  # type: ignore[union-attr]


def raise_unless(ok: Array, kind: type[Exception], message: str) -> None:
    if blocks.handlers.get():
        raise journal.Unstageable("it may raise an error within a `try` or a `with`, which may catch it")
    bind(checks.fail, [logic.logical_not(ok)], {"error": _Error(lambda: kind(message), message)})


def defined(x: Any) -> Any:
    """The value of a variable that a staged statement may have left unset."""
    if type(x) is not Partial:
        return x
    raise_unless(x.defined, UnboundLocalError, _UNSET.format(x.name))
    return x.value


def variable(read: Callable[[], Any]) -> Any:
    """`defined(read())`, with the error that a local variable gives. It is now read from an inner function."""
    try:
        value = read()
    except NameError:
        raise UnboundLocalError(_UNSET.format(*read.__code__.co_freevars or read.__code__.co_names)) from None
    return defined(value)


def catching(bad_indices: bool) -> AbstractContextManager[None]:
    """The body of a `try` or a `with`."""
    journal.refuse_in_block("it has a `try` or a `with`")
    return Setting(blocks.handlers, (*blocks.handlers.get(), bad_indices))
