"""A tape's quick path: recording operations on plain scalars, and reading and writing entries of plain arrays.

The entries of the tape and the rules are the usual ones. Only the search for nested traces and kept arrays is left out.
"""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy import float32, float64, ndarray  # Python cannot cache a lookup in NumPy's namespace

from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.tracer import ArrayTracer, ScalarTracer, Trace, WeakTracer, scalar_tracer
from funcgrad.core.types import Array, ArrayType, Params
from funcgrad.ops.indexing import Index, Scattered, Unwrite, getitem, setitem
from funcgrad.transforms import cotangents
from funcgrad.transforms.cotangents import SCALARS, Slot, Total
from funcgrad.transforms.tape_activity import Activities, faults

_ON_SCALARS: Params = {}  # no parameters, in a dict that marks the entries from `record_scalar`
_PLAIN = SCALARS | {ndarray}
_DOUBLE = np.dtype(float)


@functools.cache
def _rules(primitive: Primitive) -> tuple[Any, ...]:
    """For the first argument and the last, its rule and a function that picks what that reads from `(*args, out)`."""

    def picker(reads: tuple[int, ...]) -> Any:
        if len(reads) == 1:  # `itemgetter` would not make a tuple of one item
            return operator.itemgetter(slice(reads[0], reads[0] + 1 or None))
        return operator.itemgetter(*reads or [slice(0)])

    vjps: Any = primitive.vjps
    return vjps[0].rule, picker(vjps[0].reads), vjps[-1].rule, picker(vjps[-1].reads)


class Read(tuple):
    """A basic index, as the pullback of reading there."""

    __slots__ = ()

    def __call__(self, g: Any) -> tuple[Scattered]:
        return (Scattered(g, (), tuple(self)),)

    def pull(self, sums: dict, number: int, parents: list[tuple[int, Slot]], first_result: int) -> bool:
        """Pull it in place. If the cotangents do not allow that, nothing is done and the result is False."""
        if (g := sums.get(number)) is None:
            return True
        parent, shape, dtype = parents[0][1]
        if type(g) not in _PLAIN and type(g) is not Total:
            return False
        if (total := sums.get(parent)) is None:
            total = sums[parent] = Total(
                np.zeros(shape, dtype), np.zeros(shape, bool) if parent >= first_result else None
            )
        elif type(total) is not Total:
            return False
        del sums[number]
        g, mask = (g.value, g.mask) if type(g) is Total else (g, None)
        total.value[self] += g
        if total.mask is not None:
            total.mask[self] = True if mask is None else total.mask[self] | mask
        return True


class Write(tuple):
    """A basic index, as the pullback of writing one entry there, or a view's new value."""

    __slots__ = ()

    def pull(self, sums: dict, number: int, parents: list[tuple[int, Slot]], first_result: int) -> bool:
        """As `Read.pull`."""
        at, (before, shape, _) = tuple(self), parents[0][1]
        if before in sums or (total := cotangents.taken_as_total(sums, number, shape)) is None:
            return False
        if total.mask is None:
            total.mask = np.ones(shape, bool)
        if len(parents) > 1:
            part, d, mask = parents[1][1][0], total.value[at], total.mask[at]
            if type(d) is ndarray:  # nothing else has used a view's new value
                sums[part] = Total(d.copy("K"), mask.copy("K"))
            elif mask:
                sums[part] = cotangents.add(sums[part], d) if part in sums else d
        total.value[at], total.mask[at] = 0.0, False
        sums[before] = total
        return True

    def in_general(self, parents: list[tuple[int, Slot]]) -> Rule:
        whole, traced = ArrayType(*parents[0][1][1:]), len(parents) > 1
        part = ArrayType(parents[1][1][1] if traced else (), whole.dtype)
        return Unwrite(True, (True, traced), (whole, part), (), tuple(self))


_IN_PLACE = frozenset({Read, Write})


def pull_quickly(entries: list[tuple[Any, ...]], sums: dict, known: Activities, first_result: int) -> Iterator[tuple]:
    """Pop all the entries. Pull those of the quick path whose cotangents are plain, and yield the others in turn."""
    while entries:
        number, edges, params, _ = entry = entries.pop()
        if params is not _ON_SCALARS:
            if type(edges) not in _IN_PLACE or not edges.pull(sums, number, params, first_result):
                yield entry
        elif type(g := sums.pop(number, None)) is float64 or type(g) is float32:
            for rule, saved, (parent, _, dtype) in edges:
                d = rule(g) if not saved else rule(g, saved[0]) if len(saved) == 1 else rule(g, *saved)
                if d is None:
                    continue
                if known.faults != faults.count:
                    d = known.cleared(d, parent, entry)
                if type(d) is not float64 or dtype is not _DOUBLE:
                    d = cotangents.fit(d, (), dtype)
                if parent in sums:
                    earlier = sums[parent]
                    d = earlier + d if type(earlier) is type(d) is float64 else cotangents.add(earlier, d)
                sums[parent] = d
        elif g is not None:
            sums[number] = g
            yield entry


class QuickRecording(Trace):
    """The methods that `Trace.quick` promises. Their callers have checked that every value is plain."""

    entries: list[tuple[Any, ...]]
    numbers: Iterator[int]

    def record_scalar(
        self, primitive: Primitive, values: tuple, left: Slot | None, right: Slot | None, weak: bool
    ) -> Array:
        """The result of an elementwise operation. `values` is `(*args, out)`, and an untraced argument has no slot."""
        first, pick_first, second, pick_second = _rules(primitive)
        if right is None:
            edges: tuple = ((first, pick_first(values), left),)
        elif left is None:
            edges = ((second, pick_second(values), right),)
        else:
            edges = (first, pick_first(values), left), (second, pick_second(values), right)
        number, out = next(self.numbers), values[-1]
        self.entries.append((number, edges, _ON_SCALARS, primitive))
        dtype = _DOUBLE if type(out) is float64 else out.dtype
        if weak:
            return scalar_tracer(WeakTracer, self, float(out), (number, (), dtype), dtype)
        return scalar_tracer(ScalarTracer, self, out, (number, (), dtype), dtype)

    def record_read(self, x: Array, at: Index) -> Array:
        out, number, dtype = x.value[at], next(self.numbers), x._dtype
        self.entries.append((number, Read(at), [(0, x.payload)], getitem))
        if type(out) is ndarray:
            return ArrayTracer(self, out, (number, out.shape, dtype), out.shape, dtype)
        return scalar_tracer(ScalarTracer, self, out, (number, (), dtype), dtype)

    def record_write(self, x: Array, at: Index, part: Slot | None) -> Slot:
        """The slot of `x` once it has been overwritten at `at`."""
        number = next(self.numbers)
        self.entries.append((number, Write(at), [(0, x.payload), (1, part)] if part else [(0, x.payload)], setitem))
        return number, x._shape, x._dtype
