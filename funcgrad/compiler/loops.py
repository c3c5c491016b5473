"""A loop while its body is being lowered: its counter and its carries."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from funcgrad.compiler.arrays import TINY, Constant, Lazy, size_of
from funcgrad.compiler.builder import BOOL, I64
from funcgrad.compiler.plan import StopUnless
from funcgrad.core.types import ArrayType

if TYPE_CHECKING:
    from funcgrad.compiler.emitter import Emitter


class AnyLength(int):
    """Stands in shapes for a number of steps that is an argument of the program."""

    def __new__(cls) -> "AnyLength":
        return super().__new__(cls, 2)  # no stride depends on it, provided that it is not 0 or 1


class OpenLoop:
    """A tiny carry lives in registers. A larger one has two buffers that take turns, so no step copies it."""

    def __init__(self, e: "Emitter", init: Sequence[Lazy], given: list[Lazy], length: int | None) -> None:
        self.e, self.given, self.length = e, given, length
        self.steps = e.empty(ArrayType((), I64))
        self.tiny = [size_of(x) <= TINY for x in init]
        self.states = [
            e.empty(ArrayType((1 if tiny else 2, *x.shape), x.dtype)) for x, tiny in zip(init, self.tiny, strict=True)
        ]
        for state, x in zip(self.states, init, strict=True):
            e.store(e.index(state, (0,)), x)
        self.postponed: list[Any] = []  # matrix products that are summed over several steps at once

    def enter(self) -> None:
        self.index = self.e.window(self.steps)
        if self.length is not None:
            self.count = self.e.steps if isinstance(self.length, AnyLength) else Constant.of(self.length, I64)
            self.stop_unless(self.e.map(lambda m, i, n: i < n, BOOL, self.index, self.count))
        self.carry = self._states_at(self.index)

    def _states_at(self, step: Lazy) -> list[Any]:
        turn, first = self.e.map(_parity, I64, step), Constant.of(0, I64)
        return [self.e.row(state, first if tiny else turn) for state, tiny in zip(self.states, self.tiny, strict=True)]

    def countdown(self) -> Lazy:
        return self.e.map(_steps_left, I64, self.index, self.count)

    def stop_unless(self, condition: Lazy) -> None:
        self.e.append(StopUnless(self.e.materialise(condition)))

    def advance(self, carry: Sequence[Lazy]) -> None:
        """End the body. A tiny carry is overwritten only once all of the step has read it."""
        e, waiting = self.e, []
        for dest, x, tiny in zip(self._states_at(e.map(_next, I64, self.index)), carry, self.tiny, strict=True):
            if tiny:
                waiting.append((dest, e.copy(x)))
            else:
                e.deliver(dest, x)
        e.flush_products(self)
        e.barrier()
        for dest, x in waiting:
            e.store(dest, x)

    def leave(self) -> None:
        self.last = self._states_at(self.steps)


def _parity(m: Any, i: Any) -> Any:
    return i & 1


def _next(m: Any, i: Any) -> Any:
    return i + 1


def _steps_left(m: Any, i: Any, n: Any) -> Any:
    return n - 1 - i
