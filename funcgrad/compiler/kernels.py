"""A kernel's loop nest: the order of its axes, the one that fills the vectors, and its share-out among threads."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from funcgrad.compiler.arrays import TINY, Apply, Buffer, Constant, Lazy, View, size_of
from funcgrad.compiler.builder import F32, F64, I32, Function, Value, Variable
from funcgrad.compiler.host import Target
from funcgrad.compiler.maths import Maths
from funcgrad.compiler.plan import COMBINE, Kernel, Native, identity_of

_LONG_SUM = 4096  # entries, from which a float32 sum is kept in float64


class Axis(NamedTuple):
    size: int
    strides: dict[View, int]


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """Neighbouring axes that every view steps through as one."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and all(merged[-1].strides[view] == stride * axis.size for view, stride in axis.strides.items()):
            merged[-1] = Axis(merged[-1].size * axis.size, axis.strides)
        else:
            merged.append(axis)
    return merged


class Nest:
    """The last axis fills the vectors. Its last vector overlaps the one before, so there is no loop for a tail."""

    def __init__(self, kernel: Kernel, target: Target, grain: int) -> None:
        self.kernel, self.values, self.stores = kernel, kernel.values(), list(kernel.stores)
        self.views = kernel.views()
        self.cost = len(self.views) + sum(x.own_cost for x in self.values if type(x) is Apply and x not in kernel.loads)
        self.work = self.cost * size_of(kernel)
        self.scatters = [store.dest.gather for store in self.stores if store.dest.gather]
        dtypes = [x.dtype for x in self.values]
        self.most_lanes = target.lanes(
            max([F32, *([d for d in dtypes if d.kind == "f"] or dtypes)], key=lambda d: d.itemsize)
        )

        axes = [
            Axis(size, {view: view.strides[i] for view in self.views})
            for i, size in enumerate(kernel.shape)
            if size != 1
        ]
        if not self.scatters:  # where an index repeats, the order of writes matters
            axes.sort(key=lambda axis: -sum(map(abs, axis.strides.values())))
        self.axes = _merged(axes) or [Axis(1, dict.fromkeys(self.views, 0))]
        if not self.scatters:
            best = min(range(len(self.axes))[::-1], key=lambda i: self._cost_per_entry(self.axes[i]))
            self.axes.append(self.axes.pop(best))
        inner = self.axes[-1]
        self.cost_per_entry = self._cost_per_entry(inner)
        self.lanes = 1 if any(inner.strides[view] for view in self.scatters) else min(inner.size, self.most_lanes)
        # A short axis is one long vector: a tail that overlaps would stall on the sums that were just stored.
        if self.lanes > 1 and inner.size < (4 if any(store.combine for store in self.stores) else 2) * self.lanes:
            self.lanes = inner.size
        self.counts = [*(axis.size for axis in self.axes[:-1]), -(-inner.size // self.lanes)]  # of each loop's steps
        self.tasks = 1 if self.scatters else target.tasks(self.work / self.lanes, grain)
        # Two vectors each at least, so that the overlap at the end stays within one task.
        shares = [count // 2 if i == len(self.axes) - 1 else count for i, count in enumerate(self.counts)]
        even = (i for i, n in enumerate(shares) if n >= 4 * self.tasks or (n and n % self.tasks == 0))
        self.split = min(even, key=self._needs_large_copies, default=shares.index(max(shares)))
        self.tasks = max(1, min(self.tasks, shares[self.split]))
        self.private: dict[Buffer, int] = {}  # of which each task has a copy, this many entries apart

    def _cost_per_entry(self, axis: Axis) -> float:
        lanes, dests = min(axis.size, self.most_lanes), {store.dest for store in self.stores}
        apart = sum(
            2 * lanes
            for view, stride in axis.strides.items()
            if abs(stride) > 1 or (view.gather and axis.strides[view.gather])
        )
        across = sum(8 for dest in dests if not axis.strides[dest])
        return ((self.cost + apart) * -(-axis.size // lanes) + across + 2) / axis.size

    def _needs_large_copies(self, split: int) -> bool:
        contested = (dest for dest, *_ in self.stores if not self.axes[split].strides[dest])
        entries = sum(math.prod(axis.size for axis in self.axes if axis.strides[dest]) for dest in contested)
        return 64 * entries > size_of(self.kernel)

    def redirect(self, store: int, copies: View) -> None:
        """Make each task write a store into its own entry of `copies`, whose other axes are the nest's."""
        self.stores[store] = self.stores[store]._replace(dest=copies)
        self.views.append(copies)
        self.private[copies.buffer] = copies.strides[0]
        for axis, stride in zip(self.axes, copies.strides[1:], strict=True):
            axis.strides[copies] = stride

    def native(self) -> Native:
        starts = {view.buffer: view for view in self.views[::-1]}
        write = functools.partial(self._write, list(starts.values()))
        return Native(
            write, list(starts.values()), (), self.tasks, self.work // self.lanes, size_of(self.kernel) <= TINY
        )

    def _write(self, starts: list[View], f: Function, task: Value, pointers: Sequence[Value], scalars: Any) -> None:
        places = {}
        for start, pointer in zip(starts, pointers, strict=True):
            base = (
                pointer.at(task * self.private[start.buffer], start.dtype) if start.buffer in self.private else pointer
            )
            places[start.buffer] = base, start.offset
        _Writer(self, f, task, places).loops(0, {})


class _Writer:
    def __init__(self, nest: Nest, f: Function, task: Value, places: dict[Buffer, tuple[Value, int]]) -> None:
        self.nest, self.f, self.task, self.places, self.maths = nest, f, task, places, Maths(f)
        self.inner = nest.axes[-1].strides
        self.varying: set[Lazy] = set()
        for x in nest.values:
            if type(x) is View:
                varies = self.inner[x] or x.gather in self.varying
            else:
                varies = type(x) is Apply and any(y in self.varying for y in self._operands(x))
            if varies:
                self.varying.add(x)

    def _operands(self, x: Apply) -> Sequence[Lazy]:
        return [self.nest.kernel.loads[x]] if x in self.nest.kernel.loads else x.operands

    def _repeat(self, level: int, body: Callable[[Any], None]) -> None:
        nest, count = self.nest, self.nest.counts[level]
        if count == 1 or size_of(nest.kernel) <= TINY:
            for i in range(count):
                body(i)
            return
        shared = level == nest.split and nest.tasks > 1
        bounds = (self.task * count // nest.tasks, (self.task + 1) * count // nest.tasks) if shared else (0, count)
        with self.f.loop(*bounds) as step:
            body(step)

    def loops(self, level: int, index: dict[int, Any]) -> None:
        if level < len(self.nest.axes) - 1:
            return self._repeat(level, lambda i: self.loops(level + 1, {**index, level: i}))
        nest, f, lanes, size = self.nest, self.f, self.nest.lanes, self.nest.axes[-1].size
        known: dict[Lazy, Value] = {}
        self._compute([x for x in nest.values if x not in self.varying], known, index)
        totals = {}
        for i, (dest, _, combine, _) in enumerate(nest.stores):
            if combine and not self.inner[dest] and dest.gather not in self.varying:
                dtype = F64 if dest.dtype == F32 and combine == "add" and size >= _LONG_SUM else dest.dtype
                totals[i] = Variable(f.constant(identity_of(combine, dtype), dtype).splat(lanes))

        def vector(step: Any) -> None:
            start, new = step * lanes, None
            if size % lanes:
                start = min(start, size - lanes) if type(step) is int else f.least(start, size - lanes)
                new = f.vector(range(lanes), I32) >= f.integer(step * lanes - start).cast(I32)
            here = {**index, level: start}
            self._compute([x for x in nest.values if x in self.varying], known, here)
            for i, (dest, value, combine, _) in enumerate(nest.stores):
                result = known[value].splat(lanes)
                if combine:
                    old = totals[i].get() if i in totals else self._read(dest, known, here, lanes)
                    result = COMBINE[combine](self.maths, old, result.cast(old.dtype))
                    result = result if new is None or combine != "add" else f.select(new, result, old)
                if i in totals:
                    totals[i].set(result)
                else:
                    self._write(dest, known, here, result)

        self._repeat(level, vector)
        for i, total in totals.items():
            dest, both = nest.stores[i].dest, functools.partial(COMBINE[nest.stores[i].combine or ""], self.maths)
            result = both(self._read(dest, known, index, 1).cast(total.dtype), self.maths.reduce(total.get(), both))
            self._write(dest, known, index, result.cast(dest.dtype))
        return None

    def _compute(self, values: Sequence[Lazy], known: dict[Lazy, Value], index: dict[int, Any]) -> None:
        for x in values:
            if type(x) is Constant:
                known[x] = self.f.constant(x.number, x.dtype)
            elif type(x) is View:
                known[x] = self._read(x, known, index, self.nest.lanes if x in self.varying else 1)
            elif x in self.nest.kernel.loads:
                known[x] = known[self.nest.kernel.loads[x]]
            elif type(x) is Apply:
                known[x] = x.rule(self.maths, *(known[y] for y in x.operands)).cast(x.dtype)

    def _pointer(self, view: View, index: dict[int, Any]) -> Value:
        pointer, start = self.places[view.buffer]
        fixed = view.offset - start
        for level, i in index.items():
            stride = self.nest.axes[level].strides[view]
            if type(i) is int or not stride:
                fixed += i * stride if stride else 0
            else:
                pointer = pointer.at(i * stride if stride != 1 else i, view.dtype)
        return pointer.at(fixed, view.dtype)

    def _lane_pointers(self, view: View, known: dict[Lazy, Value], index: dict[int, Any], lanes: int) -> list[Value]:
        """A pointer for each lane, or just the first if the entries lie side by side."""
        pointer, stride, dtype = self._pointer(view, index), self.inner[view], view.dtype
        if view.gather in self.varying:
            return [pointer.at(known[view.gather].lane(i), dtype).at(i * stride, dtype) for i in range(lanes)]
        pointer = pointer.at(known[view.gather], dtype) if view.gather else pointer
        return [pointer.at(i * stride, dtype) for i in range(1 if stride == 1 else lanes)]

    def _read(self, view: View, known: dict[Lazy, Value], index: dict[int, Any], lanes: int) -> Value:
        pointers = self._lane_pointers(view, known, index, lanes)
        return self.f.assemble([pointer.load(view.dtype, lanes // len(pointers)) for pointer in pointers])

    def _write(self, view: View, known: dict[Lazy, Value], index: dict[int, Any], value: Value) -> None:
        pointers = self._lane_pointers(view, known, index, value.lanes)
        for i, pointer in enumerate(pointers):
            pointer.store(value.lane(i) if len(pointers) > 1 else value)
