"""The reverse-mode engine: a flat tape, recorded as the function runs and then walked backward."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray  # Python cannot cache a lookup in NumPy's namespace

from funcgrad.core.constants import Keeper
from funcgrad.core.errors import Source
from funcgrad.core.nans import current_source, explaining, in_rule, watching_nans
from funcgrad.core.primitive import OUT, Primitive, Rule
from funcgrad.core.tracer import TRACER_TYPES, ArrayTracer, bind, snapshot, tracer_on
from funcgrad.core.types import Array, Params
from funcgrad.ops.floats import stays_at
from funcgrad.ops.indexing import Scattered, Unwrite
from funcgrad.ops.masks import Derivative, Masked
from funcgrad.ops.reuse import Box, giving_up
from funcgrad.transforms import activity, cotangents, magnitudes, nan_checks
from funcgrad.transforms.activity import known_entries
from funcgrad.transforms.cotangents import SUMS, Slot, Wide, settled
from funcgrad.transforms.magnitudes import MAGNITUDES, Magnitude
from funcgrad.transforms.scalar_pulls import pull_quickly
from funcgrad.transforms.scalars import QuickRecording
from funcgrad.transforms.tape_activity import Activities, faults, saved_by_both


class Tape(QuickRecording):
    """A tracer's payload is its `Slot`. An entry of the tape is one of:

    - `(number, edges, params, primitive)`, with an edge `(rule, saved, slot)` per traced argument;
    - `(numbers, pullback, parents, primitive)` for a joint rule, with a `(position, slot)` per traced argument;
    - a brief entry, which `transforms/scalars.py` describes.
    """

    # Few tapes need these, so each is made on first use.
    notes: dict[int, Magnitude] | None = None
    activities: Activities | None = None
    staged = False  # whether any value on the tape is staged

    def __init__(self, name: str, function: Callable[..., Any] | None = None, lasting: bool = False) -> None:
        super().__init__(name, function)
        self.entries: list[tuple[Any, ...]] = []
        self.inputs: list[Slot | None] = []
        self.numbers = itertools.count()
        self.keeper = Keeper(lasting)
        self.debugging = watching_nans.get()
        self.keeps_lines = self.debugging or explaining.get()
        self.quick = not self.keeps_lines
        self.origins: dict[int, tuple[str, Source | None, list[Array]]] = {}  # of each entry, if it keeps lines

    def watch(self, values: Iterable[Array], wanted: Iterable[bool] | None = None) -> list[Array]:
        """Trace `values` as the tape's inputs. One that is not `wanted`, or has no derivative, is returned as it is."""
        if wanted is None:
            tracers = [*map(self._track, values)]
        else:
            tracers = [self._track(x) if flag else x for x, flag in zip(values, wanted, strict=True)]
        self.inputs = [x.payload if type(x) in TRACER_TYPES and x.owner is self else None for x in tracers]
        self.first_result = next(self.numbers)
        return tracers

    def unwrap(self, x: Array) -> tuple[Array, Slot | None]:
        """A result's value, and its slot if it depends on the inputs."""
        x = snapshot(x)
        return (x.value, x.payload) if type(x) in TRACER_TYPES and x.owner is self else (x, None)

    def _track(self, value: Array) -> Array:
        if type(value) is np.ndarray and (dtype := value.dtype).kind == "f":
            return ArrayTracer(self, value, (next(self.numbers), shape := value.shape, dtype), shape, dtype)
        tracer = tracer_on(self, value, None)
        if tracer.dtype.kind not in "fc":
            return value
        tracer.payload = next(self.numbers), tracer.shape, tracer.dtype
        return tracer

    def process(self, primitive: Primitive, args: Sequence[Array], params: Params) -> Any:
        values, traced, nested = list(args), [], self.debugging
        for position, arg in enumerate(args):
            if type(arg) in TRACER_TYPES:
                if arg.owner is self:
                    values[position] = arg = arg.value
                    traced.append(position)
                if type(arg) in TRACER_TYPES:
                    nested = True
        if self.keeps_lines:
            self.origins[len(self.entries)] = primitive.label(params), current_source(), [*map(snapshot, values)]
        vjps = primitive.vjps
        if vjps is None:
            out = self._process_joint(primitive, args, values, traced, params)
            return self._following_magnitudes(primitive, args, params, out) if self.notes else out
        out = bind(primitive, values, params) if nested else primitive.forward(*values, **params)
        dtype = out.dtype
        if not vjps or dtype.kind not in "fc":
            return self._still_at(out, args[0]) if primitive is stays_at and traced else out
        edges = []
        for position in traced:
            rule, reads = vjps[position]  # type: ignore[misc]
            slot, saved = args[position].payload, []
            for read in reads:
                if read < 0:
                    saved.append(out if read == OUT else slot[1])
                else:
                    saved.append(values[read] if read in traced else self.keeper.keep(values[read]))
            edges.append((rule, saved, slot))
        number, shape = next(self.numbers), out.shape
        self.entries.append((number, edges, params, primitive))
        if type(out) is ndarray:
            return ArrayTracer(self, out, (number, shape, dtype), shape, dtype)
        out = tracer_on(self, out, (number, shape, dtype))
        if nested:
            self.staged = self.staged or known_entries(out) is None
            if self.notes or primitive in MAGNITUDES:
                return self._following_magnitudes(primitive, args, params, out)
        return out

    def _following_magnitudes(self, primitive: Primitive, args: Sequence[Array], params: Params, out: Any) -> Any:
        noted = self.notes = self.notes or {}
        notes = [noted.get(x.payload[0]) if type(x) in TRACER_TYPES and x.owner is self else None for x in args]
        out, note = magnitudes.follow(
            primitive, args, params, notes, out, functools.partial(saved_by_both, self.entries)
        )
        if note:
            noted[out.payload[0]] = note
        return out

    def _still_at(self, found: Array, x: Array) -> Array:
        self.activities = self.activities or Activities(self.entries)
        return activity.still_at(found, self.activities.of(x.payload[0]))

    def _process_joint(
        self, primitive: Primitive, args: Sequence[Array], values: list[Array], traced: list[int], params: Params
    ) -> Any:
        wanted = [False] * len(args)
        for position in traced:
            wanted[position] = True
        out, pullback = primitive.linearize(wanted, self.keeper.keep, *values, **params)  # type: ignore[misc]
        if primitive.multiple:
            result: Any = [*map(self._track, out)]
            numbers: Any = [None if x is plain else x.payload[0] for x, plain in zip(result, out, strict=True)]
        elif (result := self._track(out)) is out:
            return out
        else:
            numbers = result.payload[0]
        self.entries.append((numbers, pullback, [(i, args[i].payload) for i in traced], primitive))
        return result

    @np.errstate(all="ignore", divide="call", invalid="call", call=faults)  # rules run on discarded entries too
    def pull(
        self, slots: Iterable[Slot | None], seeds: Iterable[Derivative], once: bool = False, wide: bool = False
    ) -> list[Derivative]:
        """The backward pass: the inputs' cotangents, given the cotangents `seeds` of the results in `slots`.

        With `once`, the tape is freed on the way. With `wide`, a float16 input's cotangent may be left in float32.
        """
        if self.keeper.watched:
            self.keeper.verify()
        sums: dict[int | None, Derivative] = {}
        for slot, seed in zip(slots, seeds, strict=True):
            if slot is not None and seed is not None:
                sums[slot[0]] = cotangents.add(sums[slot[0]], seed) if slot[0] in sums else seed
        entries = self.entries if once else self.entries.copy()
        known = Activities(entries, -1 if self.staged or self.notes else faults.count)
        while entries and self.debugging:
            self._pull_checked(sums, known, entries.pop(), *self.origins[len(entries)])
        while entries and self.keeps_lines:
            with in_rule(self.origins[len(entries) - 1][1]):
                self._pull_entry(sums, known, *entries.pop())
        for entry in pull_quickly(entries, sums, known, self.first_result):
            self._pull_entry(sums, known, *entry)
        return [settled(d, wide=wide) if type(d := slot and sums.get(slot[0])) in SUMS else d for slot in self.inputs]

    def _pull_entry(
        self, sums: dict, known: Activities, number: Any, edges: Any, params: Any, primitive: Primitive
    ) -> None:
        if primitive.vjps is None:
            return self._pull_joint(sums, number, edges, params)
        g, apply = sums.pop(number, None), None
        if type(g) is not ndarray or g.size > cotangents.SMALL:
            if g is None:
                return None
            g = settled(g, wide=primitive.pointwise)
            apply = primitive.pointwise and cotangents.applier(g)
        for rule, saved, (parent, shape, dtype) in edges:
            if apply:
                d = apply(rule, g, saved, params)
            else:  # a call with stars costs as much as a rule on a small array
                d = rule(g, *saved, **params) if params or len(saved) > 1 else rule(g, saved[0]) if saved else rule(g)
            if d is not None:
                if known.faults != faults.count:
                    d = known.cleared(d, parent, (number, edges, params, primitive))
                if d.shape != shape or d.dtype != dtype:
                    d = cotangents.fit(d, shape, dtype)
                sums[parent] = cotangents.add(sums[parent], d) if parent in sums else d
        return None

    def _pull_joint(self, sums: dict, numbers: Any, pullback: Rule, parents: list[tuple[int, Slot]]) -> None:
        if type(pullback) is Unwrite and numbers in sums:
            box = Box(settled(sums.pop(numbers), Masked, wide=True))
            results = giving_up(box, pullback.types[0].shape, lambda: pullback(box.value))
        elif type(numbers) is list:
            if sums.keys().isdisjoint(numbers):
                return
            results = pullback([settled(sums.pop(number)) if number in sums else None for number in numbers])
        elif numbers in sums:
            results = pullback(settled(sums.pop(numbers)))
        else:
            return
        for position, slot in parents:
            d, parent = results[position], slot[0]
            if type(d) is Scattered:
                sums[parent] = cotangents.scatter(
                    Box(sums.pop(parent, None)), d, slot, needs_mask=parent >= self.first_result
                )
            elif d is not None:
                if d.shape != slot[1] or d.dtype != slot[2]:
                    d = cotangents.fit(d, slot[1], slot[2])
                sums[parent] = cotangents.add(sums[parent], d) if parent in sums else d

    def _pull_checked(
        self, sums: dict, known: Activities, entry: tuple, name: str, source: Source | None, args: list[Array]
    ) -> None:
        """Pull an entry, and raise if that puts a NaN into the cotangent of one of its arguments."""
        numbers, edges, parents, primitive = entry
        results = [n for n in (numbers if type(numbers) is list else [numbers]) if n in sums]
        if not results:
            return
        targets = {edge[-1][0] for edge in (parents if primitive.vjps is None else edges)}
        with in_rule(source):
            excused = nan_checks.has_nan([*args, *(settled(sums.get(n)) for n in (*results, *targets))])
            self._pull_entry(sums, known, *entry)
            for n in targets & sums.keys():
                d = nan_checks.checked(settled(sums[n], wide=True), excused, f"the derivative of {name}", source)
                sums[n] = Wide(d) if type(sums[n]) is Wide else d


def vjp_flat(
    f: Callable[..., Sequence[Array]], primals: Sequence[Array], wanted: Sequence[bool], once: bool = True
) -> tuple[list[Array], list[bool], Callable[[Sequence[Derivative]], list[Derivative]]]:
    """For the rules of other transforms: the results, which of them are traced, and the pullback."""
    with Tape("vjp", f) as tape:
        results = [tape.unwrap(x) for x in f(*tape.watch(primals, wanted))]
    slots = [slot for _, slot in results]
    return [x for x, _ in results], [slot is not None for slot in slots], lambda gs: tape.pull(slots, gs, once)
