"""What lets a block of Python run once in place of many times: a record of the handles that it changes, to undo them.

A variable that a staged loop or branch rebinds gets a new handle, which at run time may be the same array as some
others, its *rivals*. A write into one would miss the others, so it spoils them: any later use of them raises.
"""

import math
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

import numpy as np

from funcgrad.core.errors import Source, TracingError
from funcgrad.core.integers import BeyondIntegers
from funcgrad.core.scopes import Setting, running
from funcgrad.core.tracer import ArrayTracer, Trace, Tracer, Untraced, check_unsealed

T = TypeVar("T")

set_class = vars(object)["__class__"].__set__
_STATE = "owner", "value", "payload", "link"
_REPAIR = "Assign a .copy() to the variable, or write into it with `x[:] = ...` and do not rebind it."


class Unstageable(TracingError):
    """A loop or a branch cannot be staged. The message completes "because ..."."""


def _refuse_spoiled(*_: object) -> NoReturn:
    raise TracingError(
        "this array may be the same as one that has since been written, depending on a compiled loop or branch that "
        f"rebinds a variable. {_REPAIR}"
    )


SPOILED = Trace("a compiled loop or branch")
SPOILED.level, SPOILED.process = math.inf, _refuse_spoiled  # type: ignore[method-assign, assignment]


class Journal:
    """The earlier states of the handles that existed before `trace` began."""

    def __init__(self, trace: Any, check_operator: Callable[[str, Any, Any], None]) -> None:
        self.trace, self.level = trace, trace.level
        self.check_operator = check_operator  # is given an operator's name, and the Python numbers that it is used on
        self.saved: dict[int, tuple[Any, ...]] = {}

    def is_outer(self, handle: Tracer) -> bool:
        return handle.born < self.level

    def undo(self) -> None:
        for handle, kind, version, others, *state in self.saved.values():
            set_class(handle, kind)
            for name, value in zip(_STATE, state, strict=True):
                setattr(handle, name, value)
            # Its views must see a version that they have not been read at.
            handle.version = version if kind is Untraced else handle.version + (handle.version != version)
            handle.rivals = others


journal: ContextVar[Journal | None] = ContextVar("journal", default=None)


def save(handle: Any) -> None:
    """Call this before a handle changes."""
    if (current := journal.get()) and current.is_outer(handle) and id(handle) not in current.saved:
        state = (getattr(handle, name) for name in _STATE)
        current.saved[id(handle)] = handle, type(handle), handle.version, rivals(handle), *state


def refuse_in_block(reason: str) -> None:
    if journal.get():
        raise Unstageable(reason)


def note_spelling() -> None:
    refuse_in_block("it turns a traced value into text")
    if record := rolling.get():
        record.spelled = True


def rivals(root: Any) -> tuple[Any, ...]:
    return getattr(root, "rivals", ())


def may_alias(a: Any, b: Any) -> bool:
    return a is b or any(x is b for x in rivals(a)) or any(x is a for x in rivals(b))


def add_rivals(root: Any, others: Iterable[Any]) -> None:
    """`others` are root handles, or plain arrays."""
    for other in others:
        for a, b in ((root, other), (other, root)):
            if isinstance(a, Tracer) and a is not b and not is_spoiled(b) and not any(x is b for x in rivals(a)):
                save(a)
                a.rivals = *rivals(a), b


def is_spoiled(x: Any) -> bool:
    return isinstance(x, Tracer) and x.owner is SPOILED


def spoil(root: Any) -> None:
    save(root)
    set_class(root, ArrayTracer)
    root.owner, root.value, root.payload, root.version = SPOILED, None, None, root.version + 1


def before_write(root: Any) -> None:
    """Call this before an array's root handle gets a new value."""
    check_unsealed(root)
    save(root)
    spoil_rivals(root)


def spoil_rivals(root: Any) -> None:
    for other in rivals(root):
        if type(other) is np.ndarray:
            raise TracingError(
                f"this writes into an array that may be a plain one, made outside the function. {_REPAIR}"
            )
        if not is_spoiled(other):
            check_unsealed(other)
            spoil(other)


class Rolling:
    """What became of Python's loops and branches in one run of the outermost function that is staged or batched."""

    def __init__(self, refusal: Exception | None = None) -> None:
        self.refusal = refusal  # that an earlier run met. If there is one, no statement is staged in this run
        self.used = False
        self.divisions = 0  # of Python numbers, which raise for 0 where NumPy's do not
        self.spelled = False  # whether a traced value has become a placeholder in some text
        self.loops: dict[Source | None, str | None] = {}  # why each was unrolled, or None if it was compiled
        self.merged: dict[int, Any] = {}  # by id: containers that may be one another, and so must not change
        self.recursions: dict[Any, int] = {}  # by a statement that recurred to the limit: the blocks staged since


rolling: ContextVar[Rolling | None] = ContextVar("rolling", default=None)
on_rolled: ContextVar[Callable[[Rolling], None] | None] = ContextVar("on_rolled", default=None)


def _comes_of_tracing(error: Exception) -> bool:
    lacks_attribute = isinstance(error, AttributeError) and isinstance(error.obj, Tracer)
    return lacks_attribute or isinstance(error, TracingError | BeyondIntegers)


def rolled_if_possible(call: Callable[[], T]) -> T:
    """`call()`. If that is refused after a statement was staged, which makes plain values traced, stage none."""
    if rolling.get() is not None:
        return call()
    earlier = {trace: trace.refusals for trace in running.get()}
    try:
        with Setting(rolling, record := Rolling()):
            result = call()
    except Exception as first:
        if not (record.used and (record.spelled or _comes_of_tracing(first))):
            raise
        for trace, refusals in earlier.items():
            trace.refusals = refusals
        try:
            with Setting(rolling, record := Rolling(first)):
                result = call()
        except TracingError:
            raise first from None
    if listener := on_rolled.get():
        listener(record)
    return result
