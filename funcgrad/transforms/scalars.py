"""A tape's quick path: recording operations on plain scalars, and reads and writes of entries of plain arrays.

Each makes a *brief* entry of the tape, which is one of:

- `(number, name, left, right, x, y, out)` for an elementwise primitive, with a slot or None for each argument;
- `(number, "getitem", slot, index)`;
- `(number, "setitem", slot, index, part)`, with the slot of what is written, or None.

Unlike a full entry it holds no function or list, so Python's garbage collector soon stops visiting it.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from numpy import dtype, float64, ndarray  # Python cannot cache a lookup in NumPy's namespace

from funcgrad.core.primitive import OUT, Rule, registry
from funcgrad.core.tracer import ArrayTracer, ScalarTracer, Trace, WeakTracer, scalar_tracer
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops.indexing import Index, Scattered, Unwrite, getitem, setitem
from funcgrad.transforms.cotangents import Slot

DOUBLE = dtype(float)
READ, WRITE = getitem.name, setitem.name
_FIRST_SLOT, _FIRST_ARGUMENT = 2, 4


class QuickRecording(Trace):
    """The methods that `Trace.quick` promises. Their callers have checked that every value is plain."""

    entries: list[tuple[Any, ...]]
    numbers: Iterator[int]

    def record_scalar(self, name: str, left: Any, right: Any, x: Any, y: Any, out: Any, weak: bool) -> Array:
        """The result of the elementwise primitive `name`. If it is unary, `right` and `y` are None."""
        number, of = next(self.numbers), DOUBLE if type(out) is float64 else out.dtype
        self.entries.append((number, name, left, right, x, y, out))
        if weak:
            return scalar_tracer(WeakTracer, self, float(out), (number, (), of), of)
        return scalar_tracer(ScalarTracer, self, out, (number, (), of), of)

    def record_read(self, x: Array, at: Index) -> Array:
        out, number, of = x.value[at], next(self.numbers), x._dtype
        self.entries.append((number, READ, x.payload, at))
        if type(out) is ndarray:
            return ArrayTracer(self, out, (number, out.shape, of), out.shape, of)
        return scalar_tracer(ScalarTracer, self, out, (number, (), of), of)

    def record_write(self, x: Array, at: Index, part: Slot | None) -> Slot:
        """The slot of `x` once it has been overwritten at `at`, with one entry or with a view's new value."""
        number = next(self.numbers)
        self.entries.append((number, WRITE, x.payload, at, part))
        return number, x._shape, x._dtype


@functools.cache
def rules_of(name: str) -> list[tuple[int, Rule, int, Callable[[tuple], Any]]]:
    """For each argument: where a brief entry has its slot, its rule, how many values that reads, and their getter."""
    vjps: Any = registry[name].vjps
    rules = []
    for place, (rule, reads) in enumerate(vjps, _FIRST_SLOT):
        places = [-1 if read == OUT else _FIRST_ARGUMENT + read for read in reads]
        rules.append((place, rule, len(places), operator.itemgetter(*places) if places else lambda _: ()))
    return rules


def in_full(entry: tuple[Any, ...]) -> tuple[Any, ...]:
    """An entry of a tape as the general path records it."""
    if type(entry[1]) is not str:
        return entry
    number, name, slot, at = entry[:4]
    if name is READ:
        return number, lambda g: (Scattered(g, (), at),), [(0, slot)], getitem
    if name is WRITE:
        part = entry[4]
        types = ArrayType(*slot[1:]), ArrayType(part[1] if part else (), slot[2])
        return (
            number,
            Unwrite(True, (True, bool(part)), types, (), at),
            [(0, slot), (1, part)][: 1 + bool(part)],
            setitem,
        )
    edges = [
        (rule, [get(entry)] if count == 1 else get(entry), entry[place])
        for place, rule, count, get in rules_of(name)
        if entry[place]
    ]
    return number, edges, {}, registry[name]
