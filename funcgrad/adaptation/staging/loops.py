"""`for` and `while`, as one node whose body is staged until what it carries stops changing."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from funcgrad.adaptation.staging import blocks, state
from funcgrad.adaptation.staging.blocks import Block, Place, Scope
from funcgrad.adaptation.staging.branches import is_abstract
from funcgrad.adaptation.staging.sequences import INDEX, Counted
from funcgrad.adaptation.staging.state import Flattened, Kind, Record, is_same_constant, root_of, value_of
from funcgrad.control.carries import needs_restaging
from funcgrad.control.loops import while_p
from funcgrad.core import journal
from funcgrad.core.graph import Atom, Graph, Var
from funcgrad.core.journal import Unstageable
from funcgrad.core.tracer import Tracer, Untraced, innermost, is_traced
from funcgrad.core.types import Array, ArrayType
from funcgrad.numpy.arrays import untraced
from funcgrad.ops import arithmetic, casts, logic
from funcgrad.transforms.staging import derive

_MAX_PASSES = 12
RETYPED = "before a step and"
_CHANGES = f"is {{}} {RETYPED} {{}} after it"
_COUNTER, _FLAG = (Kind(ArrayType((), np.dtype(kind)), False) for kind in (INDEX, bool))


class AllPlain(Unstageable):
    """The loop meets no traced value, so Python can run it."""


@attrs.define(eq=False)
class _Carried:
    """A variable, an attribute or an item that the steps change."""

    record: Record
    key: Any
    first: Flattened
    kinds: list[Kind]


@attrs.define(eq=False)
class _Value:
    """One carry of the staged loop."""

    first: Any
    kind: Kind
    variable: Var
    last: Any = None


class _Loop:
    def __init__(
        self, counted: Counted | None, going: Any, step: Callable[[Any], Any], scope: Scope, site: Any
    ) -> None:
        """`step(item)` returns whether to go on, and `going` says whether to begin."""
        self.counted, self.going, self.step, self.scope, self.site = counted, going, step, scope, site
        self.carried: dict[Place, _Carried] = {}
        self.written: dict[int, Any] = {}  # root handles, by id
        # Arrays that may be one when a step begins. Each is `(place, position)` if it is carried, or else its id.
        self.aliases: set[frozenset[Any]] = set()
        self.outer: dict[int, Any] = {}
        updated, live = blocks.cells(scope.updated), blocks.cells(scope.live)
        for name, cell in blocks.cells(scope.bound).items():
            value = state.entries(cell).get(None, state.UNBOUND)
            if name in updated and (root := root_of(value)) is not None:
                if isinstance(root, Tracer) and not (type(root) is Untraced and untraced.obstacle(root)):
                    self.written.update({} if journal.is_spoiled(root) else {id(root): root})
            elif name in live and value is not state.UNBOUND and not (name in updated and not state.is_number(value)):
                self._carry(Record(cell, name), None)

    def _carry(self, record: Record, key: Any) -> _Carried:
        first = Flattened.of(record.before.get(key, state.UNBOUND))
        self.carried[id(record.holder), key] = carried = _Carried(record, key, first, first.kinds)
        self.aliases |= self._aliases({place: x.first.roots for place, x in self.carried.items()}, lambda _: True)
        return carried

    def _aliases(self, roots: dict[Place, list[Any]], is_outer: Callable[[Any], bool]) -> set[frozenset[Any]]:
        """The pairs that may be one array, if the carried places have these roots."""
        arrays = [((place, i), x) for place, own in roots.items() for i, x in enumerate(own) if x is not None]
        pairs: set[frozenset[Any]] = {
            frozenset([a, b]) for (a, x), (b, y) in itertools.combinations(arrays, 2) if journal.may_alias(x, y)
        }
        for name, root in arrays:
            for other in (root, *journal.rivals(root)):
                if is_outer(other) if isinstance(other, Tracer) else other.flags.writeable:
                    self.outer[id(other)] = other
                    pairs.add(frozenset([name, id(other)]))
        return pairs

    def _link(self, aliases: set[frozenset[Any]], values: dict[Place, list[Any]]) -> None:
        for pair in aliases:
            a, b = (self.outer[name] if type(name) is int else values[name[0]][name[1]] for name in pair)
            journal.add_rivals(root_of(a), [root_of(b)])

    def _pass(self) -> bool:
        """Stage a step. Returns whether it changes only what is carried, and keeps the types of that."""
        block = self.block = Block("a compiled loop", self.scope, self.site, self.step)
        self.values: dict[Any, list[_Value]] = {}
        ends: dict[Place, Flattened] = {}

        def fresh(name: Any, first: Any, kind: Kind) -> Any:
            x = block.stage.add_input(kind.of)
            self.values.setdefault(name, []).append(_Value(first, kind, block.stage.inputs[-1]))
            return x if kind.of.weak else kind.dressed(x)

        def body() -> None:
            given = {}
            for place, x in self.carried.items():
                numbers = [fresh(place, *pair) for pair in zip(x.first.numbers, x.kinds, strict=True)]
                given[place] = [*numbers[:-1], True if x.first.numbers[-1] is True else numbers[-1]]
                blocks.assign(x.record, x.key, value := x.first.rebuilt(given[place], x.record.name))
                blocks.note_merged(*x.first.containers, *Flattened.of(value).containers)
            for number, root in self.written.items():
                blocks.overwrite(root, fresh(number, value_of(root), state.kind_of(root)))
            self._link(self.aliases, given)
            counter = fresh("counter", self.counted.start, _COUNTER) if self.counted else None
            if self.counted:
                block.stage.counters[block.stage.inputs[-1]] = self.counted[:3]
            self.go_on = block.atom(self.step(self.counted.item(counter) if self.counted else None))
            if self.counted:
                self.values["counter"][0].last = block.atom(arithmetic.add(counter, np.int64(self.counted.step)))

        def inspect() -> None:
            for place, x in self.carried.items():
                ends[place] = block.changes[place].value if place in block.changes else x.first
            self.end_aliases = self._aliases({place: x.roots for place, x in ends.items()}, block.journal.is_outer)

        divisions = _divisions()
        block.run(body, inspect)
        self.divides = _divisions() > divisions
        if not block.reached:
            raise Unstageable("its first step raises")
        settled = self.end_aliases <= self.aliases
        self.aliases |= self.end_aliases
        for number, (root, value) in block.writes.items():
            if number in self.written:
                self.values[number][0].last = value
            elif not journal.is_spoiled(root):
                self.written[number], settled = root, False
        for place, change in block.changes.items():
            settled &= place in self.carried
            settled &= self._settle(
                self.carried.get(place) or self._carry(change.record, change.key), change.value, place
            )
        return settled

    def _settle(self, x: _Carried, end: Flattened, place: Place) -> bool:
        """Widen a place's kinds to hold `end`. Returns whether the staged step is still valid."""
        before = attrs.evolve(x.first, kinds=x.kinds)
        first, end, kinds = state.aligned(before, end, x.record, x.key, _CHANGES)
        if end.numbers[-1] is not True and x.first.numbers[-1] is True:
            raise Unstageable(f"it deletes {x.record.describe(x.key)}")
        unset, x.first, x.kinds = x.first.treedef is None, first, kinds
        blocks.note_merged(*(record.holder for record in end.containers))
        for value, last, kind in zip(self.values.get(place, ()), end.numbers, kinds, strict=False):
            value.last, value.kind = last, kind
        changed = [(a.of, b.of) for a, b in zip(before.kinds, kinds, strict=False) if a != b]
        stage = self.block.stage
        return not (unset or (changed and self.divides)) and not any(
            needs_restaging(*pair, [*stage.closure, *stage.inputs], stage.nodes) for pair in changed
        )

    def stage(self) -> None:
        """Stage steps until one is valid for all, and make the loop's graphs of it. Nothing changes until `commit`."""
        if not any(self._pass() for _ in range(_MAX_PASSES)):
            raise Unstageable("what its steps change keeps growing")
        self._find_carries()
        outputs = [self.block.result(x.last, x.kind) for x in self.carries]
        step, closure = self.block.graph(outputs, [x.variable for x in (*self.fixed, *self.carries)])
        read = {*step.outputs, *(atom for node in step.nodes for atom in node.inputs)}
        if any(x.variable in read for x in self.spoiled):
            raise Unstageable("a step reads an array that an earlier one may have written under another name")
        used = [*(x for x in self.fixed if x.variable in read), *self.carries]
        stop = self.counted.stop if self.counted else np.int64(0)
        self.operands = [stop, *closure, *(casts.cast(value_of(x.first), x.variable.type.dtype) for x in used)]
        if not any(map(is_abstract, self.operands)):
            raise AllPlain("it has nothing traced")
        inputs = [Var(_COUNTER.of), *step.inputs[: len(closure)], *(x.variable for x in used)]
        self.body = Graph(inputs, step.nodes, step.outputs)
        self.test = self._test(self.body, stop, self.carries)

    def _find_carries(self) -> None:
        """Sort the step's inputs into the `carries`, which it changes, and the `fixed` ones."""
        values = [x for own in self.values.values() for x in own]
        always_set = [self.values[place][-1] for place, x in self.carried.items() if x.first.numbers[-1] is True]
        self.spoiled = [self.values[number][0] for number in self.written if self.values[number][0].last is None]
        copies: dict[Atom, Atom] = {
            node.outputs[0]: node.inputs[0] for node in self.block.stage.nodes if _is_copy(node)
        }
        self.fixed = [x for x in values if x in always_set or x.last is None or _source(x.last, copies) is x.variable]
        self.carries = [x for x in values if x not in self.fixed]
        if self._may_stop_early():
            self.carries.append(_Value(self.going, _FLAG, Var(_FLAG.of), self.go_on))

    def commit(self) -> None:
        """Record the loop, and give Python's state the values that it has afterwards."""
        consts = len(self.operands) - len(self.carries)
        _, *results = while_p(*self.operands, test=self.test, body=self.body, consts=consts, limit=None)
        for x in self.fixed:
            x.last = x.first
        for x, result in zip(self.carries, results, strict=True):
            x.last = x.last if self._is_known(x) else x.kind.dressed(result)
        for number, root in self.written.items():
            if (x := self.values[number][0]) in self.spoiled:
                blocks.overwrite(root, None)
            elif x in self.carries:
                # Under vmap, a result that is the same for every example is plain, and a handle cannot become so again.
                anchor = innermost(next(filter(is_abstract, self.operands)))
                blocks.overwrite(root, x.last if is_traced(x.last) else casts.attach(x.last, anchor))
        lasts = {place: [x.last for x in self.values[place]] for place in self.carried}
        for place, carried in self.carried.items():
            if any(x in self.carries for x in self.values[place]):
                value = carried.first.rebuilt(lasts[place], carried.record.name)
                blocks.assign(carried.record, carried.key, value)
                blocks.note_merged(*Flattened.of(value).containers)
        self._link(self.end_aliases if self._takes_a_step() else self.aliases, lasts)

    def _may_stop_early(self) -> bool:
        return not (self.going is True and self.go_on is True)

    def _takes_a_step(self) -> bool:
        return self.going is True and (not self.counted or (not is_traced(count := self.counted.count) and bool(count)))

    def _is_known(self, x: _Value) -> bool:
        """Whether a carry ends as a Python constant, however many steps are taken."""
        return type(x.last) in (bool, int, float) and (self._takes_a_step() or is_same_constant(x.first, x.last))

    def _test(self, body: Graph, stop: Array, carries: list[_Value]) -> Graph:
        def test(*args: Array) -> list[Array]:
            given, conditions = dict(zip(carries, args[len(args) - len(carries) :], strict=True)), []
            if self.counted:
                compare = logic.less if self.counted.step > 0 else logic.greater
                conditions.append(compare(given[self.values["counter"][0]], args[0] if is_traced(stop) else stop))
            if self._may_stop_early():
                conditions.append(args[-1])
            return [functools.reduce(operator.and_, conditions) if conditions else np.True_]

        return derive(test, body.in_types)


def _divisions() -> int:
    return getattr(journal.rolling.get(), "divisions", 0)


def _is_copy(node: Any) -> bool:
    return node.primitive in (casts.weaken, casts.astype) and node.inputs[0].type.dtype == node.outputs[0].type.dtype


def _source(x: Any, copies: dict[Atom, Atom]) -> Any:
    while isinstance(x, Var) and x in copies:
        x = copies[x]
    return x


def stage(
    counted: Counted | None, going: Any, step: Callable[[Any], Any], scope: Scope, body: Any
) -> Callable[[], None]:
    """Stage a loop, and return its `commit`. `body` is the function that holds the user's statements."""
    scope.adopt_arrays()
    if counted and not is_traced(counted.start):  # its start is then part of the body, where the compiler can see it
        counted = Counted(np.int64(0), counted.count, 1, counted.nth)
    (loop := _Loop(counted, going, step, scope, body.__code__)).stage()
    return loop.commit
