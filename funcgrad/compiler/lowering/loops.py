"""Lowering loops: their counters, their carries, and blocks that run on several threads at once."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from funcgrad.compiler.ir.arrays import TINY, AnyLength, Constant, Lazy, View, size_of
from funcgrad.compiler.ir.host import Target
from funcgrad.compiler.ir.llvm import BOOL, F64, I64
from funcgrad.compiler.ir.plan import Callback, Loop, StopUnless, Strips, walk
from funcgrad.compiler.lowering.in_place import overwritable
from funcgrad.compiler.lowering.operations import Operations
from funcgrad.core.graph import Atom, Graph, Node, Var
from funcgrad.core.integers import TOO_LONG
from funcgrad.core.types import ArrayType
from funcgrad.ops import arithmetic, casts

_COUNTING = arithmetic.add, arithmetic.subtract, casts.weaken, casts.astype


class StripsCallPython(Exception):
    """A strip contains a call to Python, which workers cannot make. The program is lowered again without strips."""


class Loops(Operations):
    def __init__(self, target: Target, strip_mining: bool) -> None:
        super().__init__()
        self._target, self.strip_mining = target, strip_mining
        self._strips_depth: int | None = None
        self.steps = self.argument(ArrayType((), I64))  # the run-time value of `AnyLength`
        self.loops: dict[int, OpenLoop] = {}  # those being lowered, by the depth of their body

    def inline(
        self,
        graph: Graph,
        operands: Sequence[Lazy],
        adding: Mapping[int, View] | None = None,
        in_place: Container[Atom] = (),
    ) -> list[Any]:
        """Implemented by `Emitter`, since a loop's body may hold any operation."""
        raise NotImplementedError

    @property
    def target(self) -> Target:
        """The target for the current block: one thread inside a strip, and all threads for code hoisted out of it."""
        in_strip = self._strips_depth is not None and self.depth >= self._strips_depth
        return self._target._replace(threads=1) if in_strip else self._target

    def count_of(self, length: int) -> Lazy:
        return self.steps if isinstance(length, AnyLength) else Constant.of(length, I64)

    @contextmanager
    def loop(
        self, body: Graph, fixed: Sequence[Lazy], init: Sequence[Lazy], length: Any = None, count: Lazy | None = None
    ) -> Iterator["OpenLoop"]:
        loop = OpenLoop(self, body, self.in_memory(fixed), init, length)
        most_steps, source = None if isinstance(length, AnyLength) else length, self.source
        with self.nested(lambda statements: Loop(loop.steps, statements, most_steps, source)):
            self.loops[self.depth] = loop
            loop.enter(count)
            yield loop
            del self.loops[self.depth]
        loop.leave()
        for i in _counters(body, len(fixed), len(init)) if self._strips_depth is None else ():
            self.source = source
            self.raise_if(self.map(_wrapped_around, BOOL, init[i], loop.last[i]), OverflowError, TOO_LONG)

    @contextmanager
    def strips(self, tasks: int, work: int) -> Iterator[View]:
        """A parallel block that runs once for each task. It yields the task's number."""
        with self.nested(lambda body: Strips(index, tasks, work, body)):
            index, self._strips_depth = self.empty(ArrayType((), I64)), self.depth
            yield index
            self._strips_depth = None
            if any(isinstance(statement, Callback) for statement in walk(self.blocks[-1].statements)):
                raise StripsCallPython


class OpenLoop:
    """A loop that is being lowered. A tiny carry lives in registers; others are updated in place or double-buffered."""

    def __init__(self, e: "Loops", body: Graph, fixed: list[Lazy], init: Sequence[Lazy], length: int | None) -> None:
        self.e, self.body, self.fixed, self.length = e, body, fixed, length
        self.steps = e.empty(ArrayType((), I64))
        self.overwritten = overwritable(body, len(fixed), len(init))
        turns = (1 if size_of(x) <= TINY or i in self.overwritten else 2 for i, x in enumerate(init))
        self.states = [e.empty(ArrayType((count, *x.shape), x.dtype)) for x, count in zip(init, turns, strict=True)]
        for state, x in zip(self.states, init, strict=True):
            e.store(e.index(state, (0,)), x)
        self.deferred: list[Any] = []  # matrix products that are added for several steps at once
        self.at_end: Callable[[], None] | None = None  # emits the deferred products, at the end of the body

    def enter(self, count: Lazy | None) -> None:
        """Begin the body. If `count` is given, it is the number of steps, and `length` is only an upper bound."""
        self.index = self.e.alias(self.steps)
        if self.length is not None:
            self.count = self.e.count_of(self.length) if count is None else count
            self.stop_unless(self.e.map(less, BOOL, self.index, self.count))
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
        """End the body by storing the next carry. Tiny carries are written last, after every read of the old values."""
        e, waiting = self.e, []
        for i, (dest, x) in enumerate(zip(self._states_at(e.map(_next, I64, self.index)), carry, strict=True)):
            if size_of(x) <= TINY:
                waiting.append((dest, e.copy(x)))
            elif i not in self.overwritten:
                e.store_result(dest, x)
        if self.at_end:
            self.at_end()
        e.barrier()
        for dest, x in waiting:
            e.store(dest, x)

    def leave(self) -> None:
        self.last = self._states_at(self.steps)


def _counters(body: Graph, consts: int, carries: int) -> Iterator[int]:
    """The carries that are Python ints which a step only adds to. They are checked for overflow after the loop."""
    makers: dict[Atom, Node] = {node.outputs[0]: node for node in body.nodes if node.primitive in _COUNTING}
    for i, (first, atom) in enumerate(zip(body.inputs[consts : consts + carries], body.outputs, strict=False)):
        weak = False
        while node := makers.get(atom):
            atom = next((x for x in node.inputs if type(x) is Var), node.inputs[0])
            weak |= node.primitive is casts.weaken
        if atom is first and weak and first.type == ArrayType((), I64):
            yield i


def _wrapped_around(m: Any, first: Any, last: Any) -> Any:
    return abs(first.cast(F64) - last.cast(F64)) > 2.0**64 - 2.0**56


def less(m: Any, x: Any, y: Any) -> Any:
    return x < y


def _parity(m: Any, i: Any) -> Any:
    return i & 1


def _next(m: Any, i: Any) -> Any:
    return i + 1


def _steps_left(m: Any, i: Any, n: Any) -> Any:
    return n - 1 - i
