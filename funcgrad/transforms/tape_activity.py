"""Activity analysis of a tape. It runs on demand, so a gradient that meets no singular point pays nothing for it."""

import itertools
import math
from typing import Any

import numpy as np

from funcgrad.core.graph import hashable
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array
from funcgrad.ops.arithmetic import subtract
from funcgrad.ops.indexing import getitem
from funcgrad.ops.masks import Derivative
from funcgrad.ops.norms import root
from funcgrad.transforms import activity, magnitudes
from funcgrad.transforms.activity import Activity, Edge
from funcgrad.transforms.cotangents import Slot
from funcgrad.transforms.scalars import in_full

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
    a staged pass sets `faults` to -1 and always uses it. So does one that takes the curvature of a magnitude at 0.
    """

    __slots__ = ("entries", "faults", "found", "moves")

    def __init__(self, entries: list[tuple[Any, ...]], faults: int = -1) -> None:
        self.entries, self.faults = entries, faults
        self.found: dict[int, Activity | None] = {}
        self.moves: dict[int, tuple[Slot, Primitive, Any]] = {}  # how a value rearranges the entries of another

    def of(self, number: int, *popped: tuple[Any, ...]) -> Activity | None:
        """The activity of the value `number`. `popped` is the entry that a backward pass just took off the tape."""
        if number not in self.found:
            new = itertools.takewhile(lambda entry: _number(entry) not in self.found, reversed(self.entries))
            for entry in [*reversed([*new]), *popped]:
                self.found[_number(entry)] = self._of_entry(*in_full(entry))
        return self.found.get(number)

    def cleared(self, d: Derivative, parent: int, entry: tuple[Any, ...]) -> Derivative:
        """What a popped entry's rule gave for the value `parent`, without the NaNs of constant entries."""
        number, edges, _, primitive = entry
        found = self.of(number, entry)
        if activity.is_special(primitive):
            return activity.zeroed(d, self.found.get(parent))
        if primitive is root and any(magnitudes.is_differentiated(x) for _, saved, _ in edges for x in saved):
            return activity.zeroed(d, found)  # a norm's slope at 0 is finite, but its curvature is NaN
        if found and self.faults >= 0:  # SciPy reports no fault for an infinite slope, so assume one
            found = found._replace(singular=True)
        return activity.cleared(d, found, primitive)

    def _of_entry(self, number: Any, edges: Any, params: Any, primitive: Primitive) -> Activity | None:
        operands, params = _operands(edges, params, primitive)
        known = [Edge(position, slot[1], saved, self.found.get(slot[0])) for position, saved, slot in operands]
        if primitive in activity.MOVES and not (primitive is getitem and known[0].saved):
            self.moves[number] = operands[0][2], primitive, params
        found = activity.activity_of(primitive, params, known)
        if primitive is not subtract or len(known) == 1 or known[0].shape == known[1].shape:
            return found
        pairs = self._of_pairs(operands[0][2], operands[1][2])
        return found._replace(varies=found.varies & pairs.varies) if found and pairs else found or pairs

    def _of_pairs(self, left: Slot, right: Slot) -> Activity | None:
        """The activity of a difference such as `x[:, None] - x`, which is 0 where an entry meets itself."""
        pairs = math.prod(np.broadcast_shapes(left[1], right[1]))
        if (origin := self._origin(left)) != self._origin(right) or pairs < math.prod(origin[1]):
            return None  # numbering a large array for each small difference would take quadratic time
        varies = self._positions(left) != self._positions(right)
        return None if varies.all() else Activity(varies, False, paired=True)

    def _origin(self, slot: Slot) -> Slot:
        while slot[0] in self.moves:
            slot = self.moves[slot[0]][0]
        return slot

    def _positions(self, slot: Slot) -> np.ndarray:
        """For each entry of a value, its flat position in the value's origin."""
        steps = []
        while slot[0] in self.moves:
            slot, *step = self.moves[slot[0]]
            steps.append(step)
        positions = np.arange(math.prod(slot[1])).reshape(slot[1])
        for primitive, params in reversed(steps):
            positions = primitive(positions, **params)
        return positions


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
    recent = {_number(entry): in_full(entry)[1:] for entry in entries[-_RECENT:]}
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
