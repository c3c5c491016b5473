"""Lowering loops: their counters, their carries, and blocks that run on several threads at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from funcgrad.compiler.ir.arrays import TINY, AnyLength, Constant, Lazy, View, size_of, unaliased
from funcgrad.compiler.ir.host import Target
from funcgrad.compiler.ir.llvm import BOOL, F64, I64
from funcgrad.compiler.ir.plan import Loop, StopUnless, Strips, calls_python
from funcgrad.compiler.lowering.in_place import branch_updates, carry_updates
from funcgrad.compiler.lowering.operations import Operations, unmarked
from funcgrad.control.imperative import accesses_sparsely
from funcgrad.core.graph import Atom, Graph, Node, Var
from funcgrad.core.integers import TOO_LONG, BeyondIntegers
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
        self.strip: View | None = None  # the number of the strip that is being lowered
        self.strip_count = 1
        self.steps = self.argument(ArrayType((), I64))  # the run-time value of `AnyLength`
        self.loops: dict[int, OpenLoop] = {}  # those being lowered, by the depth of their body

    def inline(
        self,
        graph: Graph,
        operands: Sequence[Lazy],
        adding: Mapping[int, View] | None = None,
        owned: Sequence[View] = (),
    ) -> list[Any]:
        """Implemented by `Emitter`, since a loop's body may hold any operation."""
        raise NotImplementedError

    def cond(self, p: Lazy, if_true: Graph, if_false: Graph, operands: Sequence[Any]) -> list[View]:
        updated, operands = branch_updates(if_true, if_false), list(operands)
        condition, outs = self.materialise(p), [*map(self.empty, if_true.out_types)]
        for i, (position, _) in updated.items():
            outs[i] = operands[position] = self.writable(operands[position])
        for branch, taken in ((if_true, True), (if_false, False)):
            with self.when(condition, taken, operands) as given:
                results = self.inline(branch, given, owned=[outs[i] for i in updated])
                for i, (out, result) in enumerate(zip(outs, results, strict=True)):
                    if i not in updated:
                        self.store_result(out, result)
                self.store_all([(outs[i], results[i]) for i in updated])
        for out in outs:
            out.buffer.root.overwritable = True
        return [self.renamed(out) if i in updated else out for i, out in enumerate(outs)]

    def store_all(self, pairs: Sequence[tuple[View, Lazy]], before: Callable[[], None] | None = None) -> None:
        """A simultaneous assignment. `before` emits what must still read the old values."""
        moved = [(dest, x) for dest, x in pairs if type(x) is not View or unaliased(x) != unaliased(dest)]
        waiting = [(dest, x if type(x) is Constant else self.copy(x)) for dest, x in moved]
        if before:
            before()
        self.barrier()
        for dest, x in waiting:
            self.store(dest, x)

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
            self.raise_if(self.map(_wrapped_around, BOOL, init[i], loop.last[i]), BeyondIntegers, TOO_LONG)

    @contextmanager
    def strips(self, tasks: int, work: int, interruptible: bool = False) -> Iterator[View]:
        """A parallel block that runs once for each task. It yields the task's number."""
        with self.nested(lambda body: Strips(index, tasks, work, body, interruptible)):
            index, self._strips_depth = self.empty(ArrayType((), I64)), self.depth
            self.strip, self.strip_count = index, tasks
            yield index
            self._strips_depth, self.strip, self.strip_count = None, None, 1
            if calls_python(self.blocks[-1].statements, interruptible):
                raise StripsCallPython


class OpenLoop:
    """A loop that is being lowered. A tiny carry lives in registers; others are updated in place or double-buffered."""

    def __init__(self, e: "Loops", body: Graph, fixed: list[Lazy], init: Sequence[Any], length: int | None) -> None:
        self.e, self.body, self.fixed, self.length = e, body, fixed, length
        self.steps = e.empty(ArrayType((), I64))
        self.updated = carry_updates(body, len(fixed), len(init))
        self.doubled = {i for i, x in enumerate(init) if i not in self.updated and size_of(unmarked(x)) > TINY}
        self.states = [self._two_turns(x) if i in self.doubled else e.writable(x) for i, x in enumerate(init)]
        self.deferred: list[Any] = []  # matrix products that are added for several steps at once
        self.at_end: Callable[[], None] | None = None  # emits the deferred products, at the end of the body

    def _two_turns(self, first: Lazy) -> View:
        state = self.e.empty(ArrayType((2, *first.shape), first.dtype))
        state.buffer.overwritable = True
        self.e.store(self.e.index(state, (0,)), first)
        return state

    def enter(self, count: Lazy | None) -> None:
        """Begin the body. If `count` is given, it is the number of steps, and `length` is only an upper bound."""
        self.index = self.e.alias(self.steps)
        if self.length is not None:
            self.count = self.e.count_of(self.length) if count is None else count
            self.stop_unless(self.e.map(less, BOOL, self.index, self.count))
        self.carry = self._states_at(self.index)

    def _states_at(self, step: Lazy) -> list[Any]:
        e, turn = self.e, self.e.map(_parity, I64, step)
        return [e.row(state, turn) if i in self.doubled else e.renamed(state) for i, state in enumerate(self.states)]

    def countdown(self) -> Lazy:
        return self.e.map(_steps_left, I64, self.index, self.count)

    def stop_unless(self, condition: Lazy) -> None:
        self.e.append(StopUnless(self.e.materialise(condition)))

    def step(self, rows: Sequence[Lazy] = (), adding: Mapping[int, View] | None = None) -> list[Any]:
        """Lower the body, and return its results."""
        owned = [self.states[i] for i in self.updated]
        owned += [self.states[i] for i in self.doubled if accesses_sparsely(self.body) or self.length is None]
        return self.e.inline(self.body, [*self.fixed, *self.carry, *rows], adding, owned)

    def advance(self, carry: Sequence[Lazy]) -> None:
        """End the body by storing the next carry."""
        pairs = [*zip(self._states_at(self.e.map(_next, I64, self.index)), carry, strict=True)]
        for i in self.doubled:
            self.e.store_result(*pairs[i])
        self.e.store_all([pair for i, pair in enumerate(pairs) if i not in self.doubled], self.at_end)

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


def plus(m: Any, x: Any, y: Any) -> Any:
    return x + y


def _parity(m: Any, i: Any) -> Any:
    return i & 1


def _next(m: Any, i: Any) -> Any:
    return i + 1


def _steps_left(m: Any, i: Any, n: Any) -> Any:
    return n - 1 - i
