"""`with` blocks that are undone even if Ctrl-C arrives while they are being entered or left."""

import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

running: ContextVar[tuple[Any, ...]] = ContextVar("running", default=())  # the traces, outermost first


class Scope:
    """Python handles a signal on entering any function, so a plain `__exit__` may never reach its first line.

    The `with` statement holds the only reference to this one, and `restore` runs if it is dropped unfinished.
    """

    def restore(self) -> None:
        """Undo `__enter__`, however far that came. It may be called twice."""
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
