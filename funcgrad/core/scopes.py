"""`with` blocks that are undone even if Ctrl-C arrives while they are being entered or left."""

import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

running: ContextVar[tuple[Any, ...]] = ContextVar("running", default=())  # the traces, outermost first


class Scope:
    """A context manager whose `restore` runs even if Ctrl-C interrupts `__exit__` before its first line.

    Python handles signals on entering a function, so that can happen. `__exit__` is therefore a new object, which only
    the `with` statement refers to. If it is dropped before it has finished, a weak reference's callback restores.
    """

    def restore(self) -> None:
        """Undo `__enter__`, even if that was interrupted. It may be called twice."""
        raise NotImplementedError

    def failed(self, error: BaseException, traceback: Any) -> None:
        """Called after `restore`, if the block raised."""

    def succeeded(self) -> None:
        """Called after `restore`, if it did not."""

    @property
    def __exit__(self) -> Callable[..., None]:
        leave = functools.partial(self._leave)
        self._guard: object = weakref.ref(leave, self._leave)
        return leave

    def _leave(self, kind: object, error: BaseException | None = None, traceback: Any = None) -> None:
        self.restore()
        self._guard = None
        if error is not None:
            self.failed(error, traceback)
        elif kind is None:
            self.succeeded()


class Setting(Scope):
    """Gives a context variable a value for the length of a block."""

    def __init__(self, variable: ContextVar[Any], value: Any) -> None:
        self._variable, self._value, self._outer = variable, value, variable.get()

    def __enter__(self) -> None:
        self._variable.set(self._value)

    def restore(self) -> None:
        self._variable.set(self._outer)
