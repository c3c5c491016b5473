"""Handing plain values to code that funcgrad cannot follow, where they are known and hold no derivative."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.core import tree
from funcgrad.core.constants import fingerprint
from funcgrad.core.errors import Source, user_source
from funcgrad.core.scopes import running
from funcgrad.core.tracer import ArrayTracer, is_traced, snapshot
from funcgrad.core.types import Array, Params


def converted(x: Array, use: str) -> Array:
    """The plain value of `x`, or else the tracer that would lose a derivative or is abstract."""
    value = snapshot(x)
    while is_traced(value) and (found := value.owner.resolve(value, use, converts=True)) is not value:
        value = found
    return value


class Loan:
    """A plain array that passes for a traced one's memory. It is `broken` if either is written while it is in use."""

    def __init__(self, x: Any, value: np.ndarray) -> None:
        self.source: Source | None = user_source()
        self._root = x.link.root if x.link else x
        self._version, self._broken = self._root.version, False
        self._memory: np.ndarray | None = np.array(value, order="C")
        self._contents = fingerprint(self._memory)

    def array(self) -> np.ndarray:
        assert self._memory is not None
        # Its base is no ndarray, so that each view of it keeps this very object alive.
        lent = np.asarray(self._memory.data)
        self._lent = weakref.ref(lent, self._end)
        return lent

    def _end(self, _: object) -> None:
        self._broken, self._memory = self.broken, None

    @property
    def broken(self) -> bool:
        if (memory := self._memory) is None:
            return self._broken
        return self._root.version != self._version or fingerprint(memory) != self._contents


def lent(x: Array, use: str) -> Array:
    """Like `converted`, but an array is one that may be written. The `jit` around it then finds out."""
    loans = next((trace.loans for trace in reversed(running.get()) if trace.loans is not None), None)
    if type(x) is not ArrayTracer:
        return converted(x, use)
    if loans is None or is_traced(value := converted(x, use)):
        return x
    loans.append(loan := Loan(x, value))
    return loan.array()


def on_values(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Params, use: str) -> Any:
    """Call `function` on the plain values of its arguments. The result is `NotImplemented` if one has none."""
    given = tree.map(lambda x: lent(x, use) if is_traced(x) else x, (args, kwargs))
    if any(map(is_traced, tree.leaves(given))) or not any(map(is_traced, tree.leaves((args, kwargs)))):
        return NotImplemented
    return function(*given[0], **given[1])
