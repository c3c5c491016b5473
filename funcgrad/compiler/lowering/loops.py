"""A loop while its body is being lowered: its counter and its carries."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from funcgrad.compiler.ir.arrays import TINY, Constant, Lazy, View, size_of
from funcgrad.compiler.ir.llvm import BOOL, I64
from funcgrad.compiler.ir.plan import StopUnless
from funcgrad.compiler.lowering.in_place import overwritable
from funcgrad.core.graph import Graph
from funcgrad.core.types import ArrayType

if TYPE_CHECKING:
    from funcgrad.compiler.lowering.emitter import Emitter


class AnyLength(int):
    """Stands in shapes for a number of steps that is an argument of the program."""

    def __new__(cls) -> "AnyLength":
        return super().__new__(cls, 2)  # no stride depends on it, provided that it is not 0 or 1


class OpenLoop:
    """A tiny carry lives in registers. A larger one is overwritten, or else has two buffers that take turns."""

    def __init__(self, e: "Emitter", body: Graph, fixed: list[Lazy], init: Sequence[Lazy], length: int | None) -> None:
        self.e, self.body, self.fixed, self.length = e, body, fixed, length
        self.steps = e.empty(ArrayType((), I64))
        self.overwritten = overwritable(body, len(fixed), len(init))
        turns = (1 if size_of(x) <= TINY or i in self.overwritten else 2 for i, x in enumerate(init))
        self.states = [e.empty(ArrayType((count, *x.shape), x.dtype)) for x, count in zip(init, turns, strict=True)]
        for state, x in zip(self.states, init, strict=True):
            e.store(e.index(state, (0,)), x)
        self.postponed: list[Any] = []  # matrix products that are summed over several steps at once

    def enter(self, count: Lazy | None) -> None:
        """With a `count` of steps, `length` is only a bound on it."""
        self.index = self.e.window(self.steps)
        if self.length is not None:
            self.count = self.e.count_of(self.length) if count is None else count
            self.stop_unless(self.e.map(lambda m, i, n: i < n, BOOL, self.index, self.count))
        self.carry = self._states_at(self.index)

    def _states_at(self, step: Lazy) -> list[Any]:
        turn, first = self.e.map(_parity, I64, step), Constant.of(0, I64)
        return [self.e.row(state, first if state.shape[0] == 1 else turn) for state in self.states]

    def countdown(self) -> Lazy:
        return self.e.map(_steps_left, I64, self.index, self.count)

    def stop_unless(self, condition: Lazy) -> None:
        self.e.append(StopUnless(self.e.materialise(condition)))

    def step(self, rows: Sequence[Lazy] = (), adding: Mapping[int, View] | None = None) -> list[Any]:
        """Lower the body, and return its results."""
        in_place = {atom for versions in self.overwritten.values() for atom in versions}
        return self.e.inline(self.body, [*self.fixed, *self.carry, *rows], adding, in_place)

    def advance(self, carry: Sequence[Lazy]) -> None:
        """End the body. A tiny carry is overwritten only once all of the step has read it."""
        e, waiting = self.e, []
        for i, (dest, x) in enumerate(zip(self._states_at(e.map(_next, I64, self.index)), carry, strict=True)):
            if size_of(x) <= TINY:
                waiting.append((dest, e.copy(x)))
            elif i not in self.overwritten:
                e.store_result(dest, x)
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
