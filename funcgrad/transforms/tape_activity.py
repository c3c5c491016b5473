"""Activity analysis of a tape. It runs on demand, so a gradient that meets no singular point pays nothing for it."""

import itertools
from typing import Any

from funcgrad.core.graph import hashable
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array
from funcgrad.ops.indexing import getitem
from funcgrad.ops.masks import Derivative
from funcgrad.transforms import activity
from funcgrad.transforms.activity import Activity, Edge
from funcgrad.transforms.cotangents import Slot

_RECENT = 64  # the entries that `saved_by_both` searches, so that its cost does not grow with the tape


class _Faults:
    """Counts the divisions by zero and the invalid operations that NumPy reports in backward passes."""

    count = 0

    def __call__(self, *_: Any) -> None:
        self.count += 1


faults = _Faults()


class Activities:
    """The activity of a tape's values by their numbers, computed from its entries on first use.

    A backward pass needs it only once NumPy's count of faults differs from `faults`. Staged values report no faults, so
    a staged pass sets `faults` to -1 and always uses it.
    """

    __slots__ = ("entries", "faults", "found")

    def __init__(self, entries: list[tuple[Any, ...]], faults: int = -1) -> None:
        self.entries, self.faults = entries, faults
        self.found: dict[int, Activity | None] = {}

    def of(self, number: int, *popped: tuple[Any, ...]) -> Activity | None:
        """The activity of the value `number`. `popped` is the entry that a backward pass just took off the tape."""
        if number not in self.found:
            new = itertools.takewhile(lambda entry: _number(entry) not in self.found, reversed(self.entries))
            for entry in [*reversed([*new]), *popped]:
                self.found[_number(entry)] = self._of_entry(*entry[1:])
        return self.found.get(number)

    def cleared(self, d: Derivative, parent: int, entry: tuple[Any, ...]) -> Derivative:
        """What a popped entry's rule gave for the value `parent`, without the NaNs of constant entries."""
        number, *_, primitive = entry
        found = self.of(number, entry)
        if activity.is_special(primitive):
            return activity.zeroed(d, self.found.get(parent))
        if found and self.faults >= 0:  # SciPy reports no fault for an infinite slope, so assume one
            found = found._replace(singular=True)
        return activity.cleared(d, found, primitive)

    def _of_entry(self, edges: Any, params: Any, primitive: Primitive) -> Activity | None:
        operands, params = _operands(edges, params, primitive)
        known = [Edge(position, slot[1], saved, self.found.get(slot[0])) for position, saved, slot in operands]
        return activity.activity_of(primitive, params, known)


def _operands(edges: Any, params: Any, primitive: Primitive) -> tuple[list[tuple[int, Any, Slot]], Any]:
    """An entry's `(position, saved, slot)` for each traced operand, and its parameters unless a pullback hides them."""
    if primitive.vjps is not None:
        rules = [vjp and vjp.rule for vjp in primitive.vjps]
        return [(rules.index(rule), saved, slot) for rule, saved, slot in edges], params
    if primitive is getitem:
        (scattered,), ((_, slot),) = edges(None), params
        return [(0, scattered.arrays, slot)], {"index": scattered.at}
    return [(position, (), slot) for position, slot in params], None


def saved_by_both(entries: list[tuple[Any, ...]], x: Array, y: Array) -> list[tuple[Array, Array]] | None:
    """If the same recent operations made `x` and `y` from the same values, the pairs of what their rules saved."""
    recent = {_number(entry): entry[1:] for entry in entries[-_RECENT:]}
    pending, seen, pairs = [(x.payload, y.payload)], set(), []
    while pending:
        a, b = slots = pending.pop()
        if a == b or slots in seen:
            continue
        seen.add(slots)
        if a[1:] != b[1:] or a[0] not in recent or b[0] not in recent or recent[a[0]][-1] is not recent[b[0]][-1]:
            return None
        (left, params), (right, others) = _operands(*recent[a[0]]), _operands(*recent[b[0]])
        if params is None or hashable(params) != hashable(others) or [e[0] for e in left] != [e[0] for e in right]:
            return None
        for (_, saved, slot), (_, other_saved, other_slot) in zip(left, right, strict=True):
            if len(saved) != len(other_saved):
                return None
            pairs += [pair for pair in zip(saved, other_saved, strict=True) if type(pair[0]) is not tuple]
            pending.append((slot, other_slot))
    return pairs


def _number(entry: tuple[Any, ...]) -> int:
    """A key for an entry. One with several results has no activity, and any key of its own will do."""
    return entry[0] if type(entry[0]) is int else -id(entry)
