"""A tape's quick path: recording operations on plain scalars, and reading and writing entries of plain arrays.

The entries of the tape and the rules are the usual ones. Only the search for nested traces and kept arrays is left out.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.tracer import ArrayTracer, ScalarTracer, Trace, WeakTracer
from funcgrad.core.types import Array, ArrayType, Params
from funcgrad.ops.indexing import Index, Scattered, Unwrite, getitem, setitem
from funcgrad.transforms import cotangents
from funcgrad.transforms.cotangents import Slot, Total

_NO_PARAMS: Params = {}
_PLAIN = frozenset({np.float64, np.float32, np.ndarray})


@functools.cache
def _rules(primitive: Primitive) -> list[tuple[Rule, Callable[[tuple], tuple]]]:
    """For each argument, its rule and a function that picks what the rule reads from `(*args, out)`."""

    def picker(reads: tuple[int, ...]) -> Any:
        if len(reads) == 1:  # `itemgetter` would not make a tuple of one item
            return operator.itemgetter(slice(reads[0], reads[0] + 1 or None))
        return operator.itemgetter(*reads or [slice(0)])

    return [(rule, picker(reads)) for rule, reads in primitive.vjps]  # type: ignore[misc, union-attr]


class Read:
    """The pullback of a basic index."""

    __slots__ = ("at",)

    def __init__(self, at: Index) -> None:
        self.at = at

    def __call__(self, g: Any) -> tuple[Scattered]:
        return (Scattered(g, (), self.at),)

    def pull(self, sums: dict, number: int, parents: list[tuple[int, Slot]]) -> Rule | None:
        """Pull it in place, or else return the pullback for the tape to apply."""
        if (g := sums.get(number)) is None:
            return None
        total = sums.get(parents[0][1][0])
        if type(total) is not Total or type(g) not in _PLAIN:
            return self
        del sums[number]
        total.value[self.at] += g
        if total.mask is not None:
            total.mask[self.at] = True
        return None


class Write:
    """The pullback of a write of one entry."""

    __slots__ = ("at",)

    def __init__(self, at: Index) -> None:
        self.at = at

    def pull(self, sums: dict, number: int, parents: list[tuple[int, Slot]]) -> Rule | None:
        """Pull it in place, or else return the pullback for the tape to apply."""
        at, (before, shape, dtype) = self.at, parents[0][1]
        if before in sums or (total := cotangents.taken_as_total(sums, number, shape)) is None:
            return Unwrite(True, (True, len(parents) > 1), (ArrayType(shape, dtype), ArrayType((), dtype)), (), at)
        if total.mask is None:
            total.mask = np.ones(shape, bool)
        if len(parents) > 1 and total.mask[at]:
            part, d = parents[1][1][0], total.value[at]
            sums[part] = cotangents.add(sums[part], d) if part in sums else d
        total.value[at], total.mask[at] = 0.0, False
        sums[before] = total
        return None


class QuickRecording(Trace):
    """The methods that `Trace.quick` promises. Their callers have checked that every value is plain."""

    entries: list[tuple[Any, ...]]
    numbers: Iterator[int]

    def record_scalar(
        self, primitive: Primitive, values: tuple, left: Slot | None, right: Slot | None, weak: bool
    ) -> Array:
        """The result of an elementwise operation. `values` is `(*args, out)`, and an untraced argument has no slot."""
        rules, edges = _rules(primitive), []
        if left:
            rule, pick = rules[0]
            edges.append((rule, pick(values), left))
        if right:
            rule, pick = rules[1]
            edges.append((rule, pick(values), right))
        number, out = next(self.numbers), values[-1]
        self.entries.append((number, edges, _NO_PARAMS, primitive))
        dtype = out.dtype
        if weak:
            return WeakTracer(self, float(out), (number, (), dtype), (), dtype)
        return ScalarTracer(self, out, (number, (), dtype), (), dtype)

    def record_read(self, x: Array, at: Index) -> Array:
        out, number, dtype = x.value[at], next(self.numbers), x._dtype
        self.entries.append((number, Read(at), [(0, x.payload)], getitem))
        if type(out) is np.ndarray:
            return ArrayTracer(self, out, (number, out.shape, dtype), out.shape, dtype)
        return ScalarTracer(self, out, (number, (), dtype), (), dtype)

    def record_write(self, x: Array, at: Index, part: Slot | None) -> Slot:
        """The slot of `x` once one entry has been overwritten."""
        number = next(self.numbers)
        self.entries.append((number, Write(at), [(0, x.payload), (1, part)] if part else [(0, x.payload)], setitem))
        return number, x._shape, x._dtype
