"""The `raise` statements and the unset variables of staged code."""

import copy
from collections.abc import Callable
from typing import Any

from funcgrad.adaptation.staging import raises
from funcgrad.adaptation.staging.raises import Error, raise_unless
from funcgrad.adaptation.staging.state import Flattened, Partial, value_of
from funcgrad.core import journal
from funcgrad.core.graph import hashable
from funcgrad.core.tracebacks import failing_source
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.ops import casts

_UNSET = "the local variable `{}` is used before it has been set"


def raising(make: Callable[..., Any], *arguments: Any) -> Any:
    """The exception of a `raise` statement, which is `make(*arguments)`."""
    if not journal.journal.get():
        return make(*arguments)
    flat = Flattened.of(arguments)

    def made(*values: Array) -> Any:
        return make(*flat.rebuilt([*(kind.dressed(x) for kind, x in zip(kinds, values, strict=True)), True], ""))

    values, kinds = [casts.stop_gradient(value_of(x)) for x in flat.numbers[:-1]], flat.kinds[:-1]
    flat.numbers, flat.roots, flat.containers = [], [], []
    kind = arguments[0] if arguments else None
    simple = not make.__closure__ and all(is_traced(x) or isinstance(x, type | str | int | float) for x in arguments)
    key = (make.__code__, *(type(x) if is_traced(x) else hashable(x) for x in arguments)) if simple else None
    raises.fail(kind, Error(made, getattr(kind, "__name__", "an error"), key=key), *values)


def raise_later(error: Exception) -> None:
    """For an error that plain values met in a branch, which may never be taken."""
    source, kept = failing_source(error.__traceback__), copy.copy(error)
    raises.fail(type(error), Error(lambda: copy.copy(kept), repr(error), source))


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
