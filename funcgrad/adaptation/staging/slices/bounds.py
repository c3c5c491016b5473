"""What the staged nodes prove about an integer: which others it equals, and the range that it lies in."""

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from funcgrad.core.graph import Atom, Literal, Node
from funcgrad.core.tracer import innermost, is_traced
from funcgrad.core.types import Array
from funcgrad.ops import arithmetic, casts, indexing, logic

_INDEX = np.dtype(np.int64)
_COPIES = casts.weaken, casts.astype, casts.stop_gradient
_MAX_DEPTH = 40  # of the expressions that are looked into


class Unknown:
    """An integer that is no linear function of others. A loop's counter has a `rank`, higher if it is nested deeper."""

    def __init__(self, low: "Form | None" = None, high: "Form | None" = None, rank: float = -1) -> None:
        self.low, self.high, self.rank = low, high, rank
        self.if_positive: Form | None = None  # of `max(x, 0)`, as a loop's count is: `x`


Form: TypeAlias = dict[Unknown | None, int]  # coefficients, with the constant under None


def _sum(*terms: tuple[int, Form]) -> Form:
    total: Form = {}
    for factor, form in terms:
        for unknown, coefficient in form.items():
            total[unknown] = total.get(unknown, 0) + factor * coefficient
    return {unknown: coefficient for unknown, coefficient in total.items() if coefficient}


def _constant(value: float) -> Form | None:
    return _sum((int(value), {None: 1})) if math.isfinite(value) else None


def _lowest(form: Form) -> float:
    while unknowns := [x for x in form if x is not None]:
        last = max(unknowns, key=lambda x: x.rank)
        if (bound := last.low if form[last] > 0 else last.high) is None:
            return -math.inf
        form = _sum((1, form), (-form[last], {last: 1}), (form[last], bound))
    return form.get(None, 0)


def _range(form: Form) -> tuple[float, float]:
    return _lowest(form), -_lowest(_sum((-1, form)))


class _Facts(NamedTuple):
    """What has been found of one stage. It does not refer to the stage, and so ends with it."""

    makers: dict[Atom, Node]
    forms: dict[Atom, Form]
    unknowns: dict[Hashable, Unknown]  # by operation and operands, so that `starts[i]` equals `starts[i]`
    seen: list[Node]


_facts: WeakKeyDictionary[Any, _Facts] = WeakKeyDictionary()


def _facts_of(trace: Any) -> _Facts:
    facts = _facts.setdefault(trace, _Facts({}, {}, {}, []))
    new = trace.nodes[len(facts.seen) :] if trace.stages else []
    facts.makers.update((var, node) for node in new for var in node.outputs)
    facts.seen.extend(new)
    return facts


def _of_value(x: Array, depth: int = 0) -> Form:
    if is_traced(x := innermost(x)):
        if x.owner.stages:
            return _of_atom(x.owner, x.payload, depth)
        return _of_batch(x.owner, x.value, depth)
    if np.ndim(x) == 0 and np.result_type(x).kind in "biu":
        return _sum((int(x), {None: 1}))
    return {Unknown(): 1}


def _of_batch(trace: Any, values: Array, depth: int) -> Form:
    """What holds of every example. Its unknowns are this trace's own, since another may batch the same values."""
    unknowns = _facts_of(trace).unknowns

    def own(key: Hashable, low: float, high: float) -> Unknown:
        return unknowns.setdefault(key, Unknown(_constant(low), _constant(high)))

    if type(values := innermost(values)) is np.ndarray and values.dtype == _INDEX and values.size:
        low, high = int(values.min()), int(values.max())
        varying = {} if low == high else {own((values.shape, (values - low).tobytes()), 0, high - low): 1}
        return _sum((1, varying), (low, {None: 1}))  # type: ignore[arg-type]
    return {x and own(x, *_range({x: 1})): factor for x, factor in _of_value(values, depth).items()}


def _of_atom(stage: Any, atom: Atom, depth: int) -> Form:
    if isinstance(atom, Literal):
        return _of_value(atom.value)
    facts = _facts_of(stage)
    if atom not in facts.forms:
        if atom in stage.closure:
            form = _of_value(stage.closure[atom], depth)
        elif atom in stage.counters:
            form = _of_counter(stage.level, *stage.counters[atom])
        elif atom in facts.makers and depth < _MAX_DEPTH and atom.type.dtype.kind in "biu":
            node = facts.makers[atom]
            form = _of_node(node, [_of_atom(stage, x, depth + 1) for x in node.inputs], facts)
        else:
            form = {Unknown(): 1}
        facts.forms[atom] = form
    return facts.forms[atom]


def _of_counter(rank: float, start: Array, stop: Array, step: int) -> Form:
    first, end = _of_value(start), _of_value(stop)
    if not first and step > 0 and [*end.values()] == [1]:  # within a step, the count is positive
        end = getattr(next(iter(end)), "if_positive", None) or end
    last = _sum((1, end), (-1 if step > 0 else 1, {None: 1}))
    if (span := _sum((1, last), (-1, first))).keys() <= {None}:
        last = _sum((1, first), (span.get(None, 0) // step * step, {None: 1}))
    return {Unknown(first, last, rank) if step > 0 else Unknown(last, first, rank): 1}


def _of_node(node: Node, operands: list[Form], facts: _Facts) -> Form:
    primitive, low, high = node.primitive, -math.inf, math.inf
    of = node.outputs[0].type
    if of.dtype == _INDEX and all(
        np.can_cast(x.type.dtype, _INDEX) and x.type.shape in ((), of.shape) for x in node.inputs
    ):
        if primitive in _COPIES:
            return operands[0]
        signs = {arithmetic.add: (1, 1), arithmetic.subtract: (1, -1), arithmetic.negative: (-1,)}
        if primitive in signs:
            return _sum(*zip(signs[primitive], operands, strict=True))
        for factor, other in (operands, operands[::-1]) if primitive is arithmetic.multiply else ():
            if factor.keys() <= {None}:
                return _sum((factor.get(None, 0), other))
        low, high = _range_of(primitive, operands)
    if node.effects or primitive.multiple or (node.params and primitive not in (indexing.getitem, casts.astype)):
        return {Unknown(): 1}
    key = primitive, repr(node.params), of, *(frozenset(x.items()) for x in operands)
    unknown = facts.unknowns.setdefault(key, Unknown(_constant(low), _constant(high)))
    if primitive is arithmetic.maximum and of.dtype == _INDEX and not operands[1]:
        unknown.if_positive = operands[0]
    return {unknown: 1}


def _range_of(primitive: Any, operands: list[Form]) -> tuple[float, float]:
    lows, highs = zip(*map(_range, operands), strict=True) if operands else ((), ())
    if primitive in (arithmetic.minimum, arithmetic.maximum):
        pick = min if primitive is arithmetic.minimum else max
        return pick(lows), pick(highs)
    if primitive is arithmetic.where:
        return min(lows[1:]), max(highs[1:])
    if primitive is arithmetic.remainder and lows[1] > 0:
        return 0, highs[1] - 1
    if primitive is logic.floor_divide and lows[1] == highs[1] > 0:
        low, high = (x // lows[1] if math.isfinite(x) else x for x in (lows[0], highs[0]))
        return low, high
    return -math.inf, math.inf


def difference(a: Array, b: Array = 0) -> tuple[float, float]:
    """The least and the greatest that `a - b` may be."""
    return (0, 0) if a is b else _range(_sum((1, _of_value(a)), (-1, _of_value(b))))


def equal(a: Array, b: Array) -> bool:
    return difference(a, b) == (0, 0)


def at_most(a: Array, b: Array) -> bool:
    return difference(a, b)[1] <= 0


def simplified(x: Array) -> Array:
    """A Python int if `x` has only one value, and otherwise an int64."""
    low, high = difference(x)
    return int(low) if low == high else casts.cast(x, _INDEX)


def origins(x: Array) -> set[Any]:
    """The traces whose inputs decide `x`."""
    if not is_traced(x := innermost(x)):
        return set()
    if not (stage := x.owner).stages:
        return {stage}
    makers, found, pending, seen = _facts_of(stage).makers, [set[Any]()], [x.payload], set()
    while pending:
        if isinstance(atom := pending.pop(), Literal) or atom in seen:
            continue
        seen.add(atom)
        if atom in stage.closure:
            found.append(origins(stage.closure[atom]))
        elif atom in makers and not (makers[atom].effects or makers[atom].primitive.nests):
            pending += makers[atom].inputs
        else:
            found.append({stage})
    return functools.reduce(set.union, found)
