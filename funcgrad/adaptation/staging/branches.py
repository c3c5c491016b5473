"""`if`, and the expressions that branch, on a traced test."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from funcgrad.adaptation.staging import blocks
from funcgrad.adaptation.staging.blocks import Block, Change, Scope
from funcgrad.adaptation.staging.errors import raise_later
from funcgrad.adaptation.staging.raises import Unreachable
from funcgrad.adaptation.staging.state import Flattened, Kind, aligned, is_same_constant, root_of, value_of
from funcgrad.control.bodies import with_shared_inputs
from funcgrad.control.cond import OUT_OF_DOMAIN, cond_p
from funcgrad.core import journal
from funcgrad.core.errors import FuncgradError, TracingError
from funcgrad.core.graph import Atom, Graph
from funcgrad.core.journal import Unstageable
from funcgrad.core.tracer import Tracer, innermost, is_traced
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import arithmetic, casts, logic

_BOOL = np.dtype(bool)
_DIFFERS = "is {} in one branch and {} in the other"
# Both sides of a branch are computed, and one is selected, if they have only a few of these.
_SPECULATED = {
    *(casts.astype, casts.weaken, arithmetic.add, arithmetic.subtract, arithmetic.negative, arithmetic.absolute),
    *(arithmetic.where, logic.less, logic.less_equal, logic.greater, logic.greater_equal, logic.equal, logic.not_equal),
    logic.logical_not,
}
_MAX_SPECULATED = 12
_COLLECTIONS = tuple, list, set, frozenset, range


def is_abstract(x: Any) -> bool:
    return is_traced(x) and is_traced(innermost(x))


def truth(x: Any) -> Any:
    """`bool(x)`, which stays traced if `x` is abstract."""
    if not (is_traced(x) and x.size == 1 and is_abstract(x := value_of(x))):
        return bool(x)
    return x if x.dtype == _BOOL and not x.shape else casts.cast(x.reshape(())[()] if x.shape else x, _BOOL)


def _run(body: Callable[[], None], scope: Scope, site: Any) -> Block:
    def guarded() -> None:
        try:
            with np.errstate(all="ignore"):  # plain values are computed now, even if the branch is never taken
                body()
        except (*OUT_OF_DOMAIN, UnboundLocalError) as error:
            # An index may be a float only because its variable becomes one in a later step.
            if isinstance(error, FuncgradError) or (isinstance(error, IndexError) and "integer" in str(error)):
                raise
            raise_later(error)

    (block := Block("a compiled branch", scope, site, body)).run(guarded, lambda: _note_aliases(block))
    return block


def _note_aliases(block: Block) -> None:
    """Replace each result's root by a list: the root, and the older arrays and other results that it may be."""
    roots = [root for change in block.changes.values() for root in change.value.roots if root is not None]
    for change in block.changes.values():
        change.value.roots = [
            root
            if root is None
            else [root, *(x for x in journal.rivals(root) if _is_outer(block, x) or any(x is y for y in roots))]
            for root in change.value.roots
        ]


def _is_outer(block: Block, root: Any) -> bool:
    return block.journal.is_outer(root) if isinstance(root, Tracer) else root.flags.writeable


def _value_in(block: Block, change: Change) -> Flattened:
    if found := block.changes.get((id(change.record.holder), change.key)):
        return found.value
    old = Flattened.of(change.before)
    old.numbers = [block.after_writes(x) for x in old.numbers]
    old.roots = [root if root is None else [root, *journal.rivals(root)] for root in old.roots]
    return old


def _is_cheap(graphs: Sequence[Graph]) -> bool:
    nodes = [node for graph in graphs for node in graph.nodes]
    scalar = not any(of.shape for graph in graphs for of in (*graph.in_types, *graph.out_types))
    return scalar and len(nodes) <= _MAX_SPECULATED and all(node.primitive in _SPECULATED for node in nodes)


def _selected(p: Array, sides: Sequence[Block], outputs: Sequence[Sequence[Atom]]) -> list[Array]:
    (first, own), (second, other) = (side.graph(atoms) for side, atoms in zip(sides, outputs, strict=True))
    if _is_cheap([first, second]):
        with np.errstate(all="ignore"):
            return [arithmetic.where(p, a, b) for a, b in zip(first(*own), second(*other), strict=True)]
    if_true, if_false = with_shared_inputs(first, len(own), second, len(other))
    return cond_p(casts.strong(p), *own, *other, if_true=if_true, if_false=if_false)


class _Result(NamedTuple):
    """A number that the branch gives, with its value on each side. A side that raises repeats the other's."""

    kind: Kind
    values: tuple[Any, Any]

    @property
    def varies(self) -> bool:
        return not is_same_constant(*self.values)


class _Rebinding(NamedTuple):
    """A variable, an attribute or an item that a side changes, with what it holds after each."""

    change: Change
    first: Flattened
    second: Flattened
    results: list[_Result]


def _rebinding(change: Change, first: Block, second: Block) -> _Rebinding:
    a, b, kinds = aligned(_value_in(first, change), _value_in(second, change), change.record, change.key, _DIFFERS)
    return _Rebinding(change, a, b, [*map(_Result, kinds, zip(a.numbers, b.numbers, strict=True))])


def _write(root: Any, first: Block, second: Block) -> _Result:
    a, b = (side.writes[id(root)][1] if id(root) in side.writes else root for side in (first, second))
    return _Result(Kind(ArrayType(root.shape, root.dtype), True), (a, b))


class _Branch:
    """Both sides of an `if`, staged. Nothing has changed until `commit`."""

    def __init__(self, test: Array, bodies: Sequence[Callable[[], None]], scope: Scope, site: Any) -> None:
        scope.adopt_arrays()
        self.test, self.sides = test, [_run(body, scope, site) for body in bodies]
        self.live = live = [side for side in self.sides if side.reached]
        if not live and not blocks.current.get():
            raise Unstageable("both of its branches raise")
        changes = {place: change for side in live for place, change in side.changes.items()}
        self.rebindings = [_rebinding(change, live[0], live[-1]) for change in changes.values()]
        written = {number: root for side in live for number, (root, _) in side.writes.items()}
        self.spoiled = {number: root for side in live for number, (root, value) in side.writes.items() if value is None}
        self.roots = [root for number, root in written.items() if number not in self.spoiled]
        self.writes = [_write(root, live[0], live[-1]) for root in self.roots]
        self.outputs = [self._outputs(0), self._outputs(1)]

    def _outputs(self, i: int) -> list[Atom]:
        side, results = self.sides[i], [*(x for each in self.rebindings for x in each.results), *self.writes]
        return [side.result(x.values[i] if side.reached else x.kind.zeros(), x.kind) for x in results if x.varies]

    def commit(self) -> None:
        """Record the branch, and give Python's state the values that it has afterwards."""
        selected = iter(_selected(self.test, self.sides, self.outputs))
        if not self.live:
            raise Unreachable

        def taken(results: list[_Result]) -> list[Any]:
            return [x.kind.dressed(next(selected)) if x.varies else x.values[0] for x in results]

        numbers = [taken(x.results) for x in self.rebindings]
        for root, value in zip(self.roots, taken(self.writes), strict=True):
            blocks.overwrite(root, value)
        for root in self.spoiled.values():
            blocks.overwrite(root, None)
        arrays: list[tuple[Any, list[Any]]] = []
        for (change, a, b, _), own in zip(self.rebindings, numbers, strict=True):
            blocks.assign(change.record, change.key, new := a.rebuilt(own, change.record.name))
            arrays += [(x, pair) for x, *pair in zip(own, a.roots, b.roots, strict=True) if pair != [None, None]]
            if a.containers or b.containers:
                held = (x.holder if isinstance(x, blocks.Record) else x for x in a.containers + b.containers)
                blocks.note_merged(*held, *Flattened.of(new).containers)
        _add_rivals(arrays, self.sides[0])


def _add_rivals(arrays: list[tuple[Any, list[Any]]], first: Block) -> None:
    """Each result comes with, for each side, its root there and then the arrays that that may be."""
    for i, (x, sides) in enumerate(arrays):
        journal.add_rivals(x, [root for side in sides for root in side or () if _is_outer(first, root)])
        for y, others in arrays[:i]:
            pairs = ((a, b) for a, b in zip(sides, others, strict=True) if a and b)
            if any(root is b[0] for a, b in pairs for root in a):
                journal.add_rivals(x, [y])


def branch(test: Any, body: Callable[[], None], orelse: Callable[[], None], scope: Scope, site: Any = None) -> None:
    if is_traced(test := truth(test)):
        staged, reason = blocks.attempt(lambda: _Branch(test, (body, orelse), scope, site or body.__code__))
        if staged:
            if record := journal.rolling.get():
                record.used = True
            return staged.commit()
        test = decided(test, f"this branch cannot be compiled, because {reason}")
    return body() if test else orelse()


def decided(test: Array, problem: str, kind: type = bool) -> Any:
    """The value that a test has in this call, if `jit` can guard on that."""
    blocks.check_recursion(blocks.current.get())
    value, refusal = blocks.attempt(lambda: kind(test))
    if refusal is None:
        return value
    if blocks.current.get():
        raise Unstageable(problem.partition(", because ")[2])
    raise TracingError(
        f"{problem}, and under {innermost(test).owner.name} its test has no value. Change that, or use np.where."
    )


def choice(test: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    if not is_traced(test := truth(test)):
        return if_true() if test else if_false()
    result: Any

    def first() -> None:
        nonlocal result
        result = if_true()

    def second() -> None:
        nonlocal result
        result = if_false()

    branch(test, first, second, Scope(lambda: result, lambda: result), (if_true.__code__, if_false.__code__))
    return result


def both(first: Any, second: Callable[[], Any]) -> Any:
    return choice(first, second, lambda: _known(first, False))


def either(first: Any, second: Callable[[], Any]) -> Any:
    return choice(first, lambda: _known(first, True), second)


def _known(x: Any, value: bool) -> Any:
    """`x`, where it is known to be true or false."""
    return (value if x.weak else np.bool(value)) if is_traced(x) and x.dtype == _BOOL and not x.shape else x


def negation(x: Any) -> Any:
    return casts.weaken(logic.logical_not(x)) if is_traced(x := truth(x)) else not x


def chain(left: Any, compare: Callable[[Any, Any], Any], right: Callable[[], Any], *rest: Any) -> Any:
    """`a < b < c`, as each operator and operand in turn."""
    outcome = compare(left, value := right())
    return both(outcome, lambda: chain(value, *rest)) if rest else outcome


def contains(item: Any, collection: Any) -> Any:
    """`item in collection`."""
    if root_of(collection) is not None and (is_abstract(collection) or is_abstract(item)):
        return casts.weaken(np.any(collection == item))
    if type(collection) is dict and is_abstract(item):
        collection = tuple(collection)
    if not is_abstract(item) or item.shape or type(collection) not in _COLLECTIONS:
        return item in collection
    if type(collection) is range:
        start, step = collection.start, collection.step
        found = ((item - start) % step == 0) & ((k := (item - start) // step) >= 0) & (k < len(collection))
    elif all(type(x) in (int, float, np.int64, np.float64) for x in collection):
        found = np.any(item == np.array([*collection]))
    else:
        found = functools.reduce(lambda found, x: either(found, lambda: truth(item == x)), collection, False)
    return casts.weaken(found) if is_traced(found) else found


def identical(a: Any, b: Any) -> Any:
    for x, y in ((a, b), (b, a)):
        if type(y) is bool and is_abstract(x) and x.weak and x.dtype == _BOOL:
            return x == y
    if a is not b and isinstance(a, Tracer) and journal.may_alias(a, b):
        raise TracingError("whether these are one array depends on a compiled loop or branch. Test a flag instead.")
    return a is b
