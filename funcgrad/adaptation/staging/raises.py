"""Recording that the program is to raise an error, unless a `try` around the staged code should have caught it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NoReturn

from funcgrad.core import journal
from funcgrad.core.errors import blame, user_source
from funcgrad.core.integers import BeyondIntegers
from funcgrad.core.journal import Unstageable
from funcgrad.core.scopes import Setting
from funcgrad.core.tracer import bind, is_traced
from funcgrad.core.types import Array, type_of
from funcgrad.ops import checks, logic

# The classes that the running `try` statements catch.
_handlers: ContextVar[tuple[Any, ...]] = ContextVar("handlers", default=())
_DIVISIONS = "truediv", "floordiv", "mod"
_NEGATIVE_POWER = "a traced Python integer is raised to a negative power. Make the base a float."
_COMPLEX_POWER = "a negative Python number is raised to a fractional power. Make the base complex."
_POWER_OF_ZERO = "zero cannot be raised to a negative power"


class Unreachable(BaseException):
    """Ends a block after a staged `raise`."""


class Error:
    """Makes the user's exception from the values that the program has. With equal keys, programs can be shared."""

    def __init__(self, make: Callable[..., Any], description: str, source: Any = None, key: Any = None) -> None:
        self.make, self.description, self.source = make, description, source or user_source()
        self._key = key or make, description, self.source

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Error) and self._key == other._key

    def __call__(self, *values: Array) -> BaseException:
        error = self.make(*values)
        blame(error := error() if isinstance(error, type) else error, self.source)
        return error

    def __repr__(self) -> str:
        return self.description


def catching(classes: Callable[[], tuple[Any, ...]]) -> AbstractContextManager[None]:
    """The body of a `try` whose handlers name these classes, or of a `with` whose managers suppress them."""
    journal.refuse_in_block("it has a `try` or a `with`")
    try:
        named = classes()
    except Exception:  # Python would look at them only after an error
        named = (BaseException,)
    return Setting(_handlers, (*_handlers.get(), *named))


def is_caught(kind: Any) -> bool:
    """`kind` may be anything that a `raise` calls."""
    return issubclass(kind, _handlers.get()) if isinstance(kind, type) else bool(_handlers.get())


def _refuse_if_caught(kind: Any) -> None:
    if is_caught(kind):
        raise Unstageable("it may raise an error that a `try` around it catches")


def fail(kind: Any, error: Error, *values: Array) -> NoReturn:
    """Raise `error(*values)` when the program gets to this point of the block."""
    _refuse_if_caught(kind)
    stage = journal.journal.get().trace  # type: ignore[union-attr]
    stage.process(checks.fail, [stage.gate(), *values], {"error": error})
    raise Unreachable


def raise_unless(ok: Array, kind: type[Exception], message: str) -> None:
    if is_traced(ok):
        _refuse_if_caught(kind)
    bind(checks.fail, [logic.logical_not(ok)], {"error": Error(lambda: kind(message), message, key=kind)})


def check_operator(name: str, own: Any, other: Any) -> None:
    """Python's errors for an operator on its own numbers, where NumPy's would give a result."""
    left, right = (other, own) if name.startswith("r") else (own, other)
    if name.removeprefix("r") in _DIVISIONS:
        if is_traced(right) and (record := journal.rolling.get()):
            record.divisions += 1
        raise_unless(right != 0, ZeroDivisionError, "division by zero")
    elif name in ("pow", "rpow"):
        _check_power(left, right)


def _check_power(base: Any, exponent: Any) -> None:
    """Python's power may be of another type than its operands, and then only an unrolled loop can hold it."""
    kinds = type_of(base).dtype.kind + type_of(exponent).dtype.kind
    if kinds == "ii":
        if not is_traced(exponent) and exponent < 0:
            raise Unstageable("it raises an integer to a negative power")
        raise_unless(exponent >= 0, BeyondIntegers, _NEGATIVE_POWER)
    elif "c" not in kinds:
        if (is_traced(base) or base == 0) and (is_traced(exponent) or exponent < 0):
            raise_unless((base != 0) | logic.logical_not(exponent < 0), ZeroDivisionError, _POWER_OF_ZERO)
        if kinds[1] == "f" and (is_traced(base) or base < 0) and (is_traced(exponent) or exponent % 1):
            is_complex = (base < 0) & (logic.floor(exponent) < exponent)
            raise_unless(logic.logical_not(is_complex), BeyondIntegers, _COMPLEX_POWER)
