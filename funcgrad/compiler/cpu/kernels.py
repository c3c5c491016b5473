"""A kernel's loop nest: the order of its axes, which one is vectorised, and which is split among threads."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from funcgrad.compiler.cpu.maths import Maths
from funcgrad.compiler.ir.arrays import TINY, Apply, Buffer, Constant, Lazy, View, size_of
from funcgrad.compiler.ir.host import Target
from funcgrad.compiler.ir.llvm import F32, F64, I32, Function, Value, Variable
from funcgrad.compiler.ir.plan import COMBINE, Kernel, Loop, Native, Store, identity_of

# A float32 sum loses precision with every term, so it takes no more terms in sequence than NumPy's pairwise summation
# does. It is then flushed: added to a float64 sum, and reset to 0.
_RUN = 16
_LONG_SUM = 4096  # a float32 sum over a vectorised axis this long is accumulated in float64 throughout
OUTER_LOOP = -1  # in place of an axis's level: the plan's `Loop` that contains the kernel


class Axis(NamedTuple):
    size: int
    strides: dict[View, int]


class Flush(NamedTuple):
    """When a float32 sum in memory is flushed: every `period` steps of the loop at `level`."""

    level: int
    period: int


def is_float32_sum(store: Store) -> bool:
    return store.combine == "add" and store.dest.dtype == F32


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """`axes`, with neighbours collapsed into one wherever every view's strides allow it."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and all(merged[-1].strides[view] == stride * axis.size for view, stride in axis.strides.items()):
            merged[-1] = Axis(merged[-1].size * axis.size, axis.strides)
        else:
            merged.append(axis)
    return merged


class Nest:
    """A kernel's loops. The last axis is vectorised, and its last vector overlaps the one before, so it has no tail."""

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
        # Make a short axis one wide vector, since an overlapping last vector would stall on loading sums that were just
        # stored.
        if self.lanes > 1 and inner.size < (4 if any(store.combine for store in self.stores) else 2) * self.lanes:
            self.lanes = inner.size
        self.counts = [*(axis.size for axis in self.axes[:-1]), -(-inner.size // self.lanes)]  # the trip counts
        self.tasks = 1 if self.scatters else target.tasks(self.work / self.lanes, grain)
        # A task gets at least two vectors, so that the last vector and the one that it overlaps are in the same task.
        shares = [count // 2 if i == len(self.axes) - 1 else count for i, count in enumerate(self.counts)]
        even = (i for i, n in enumerate(shares) if n >= 4 * self.tasks or (n and n % self.tasks == 0))
        self.split = min(even, key=self._needs_large_copies, default=shares.index(max(shares)))
        self.tasks = max(1, min(self.tasks, shares[self.split]))
        self.private: dict[Buffer, int] = {}  # buffers with a copy per task -> entries between the copies
        self.flushes: list[tuple[Flush, View, View]] = []  # (when, float32 sum, float64 sum)

    def _cost_per_entry(self, axis: Axis) -> float:
        lanes, dests = min(axis.size, self.most_lanes), {store.dest for store in self.stores}
        strided = sum(
            2 * lanes
            for view, stride in axis.strides.items()
            if abs(stride) > 1 or (view.gather and axis.strides[view.gather])
        )
        horizontal = sum(8 for dest in dests if not axis.strides[dest])
        return ((self.cost + strided) * -(-axis.size // lanes) + horizontal + 2) / axis.size

    def _needs_large_copies(self, split: int) -> bool:
        contested = (dest for dest, *_ in self.stores if not self.axes[split].strides[dest])
        entries = sum(math.prod(axis.size for axis in self.axes if axis.strides[dest]) for dest in contested)
        return 64 * entries > size_of(self.kernel)

    def flush_of(self, store: Store, loop: Loop | None) -> Flush | None:
        """The flush that a store needs, if any. Like `np.add.at`, a scatter adds its terms one by one."""
        if not is_float32_sum(store) or store.dest.gather:
            return None
        repeats = {i: count for i, count in enumerate(self.counts[:-1]) if not self.axes[i].strides[store.dest]}
        if loop and store.dest.depth <= loop.index.depth:
            repeats[OUTER_LOOP] = loop.most_steps or _RUN + 1
        terms = 1
        for level in sorted(repeats, reverse=True):
            if terms * repeats[level] > _RUN:
                return Flush(level, _RUN // terms)
            terms *= repeats[level]
        return None

    def add_copies(self, copies: View) -> None:
        """Register per-task copies of an accumulator. Axis 0 of `copies` is the task, and the others are the nest's."""
        self.views.append(copies)
        self.private[copies.buffer] = copies.strides[0]
        for axis, stride in zip(self.axes, copies.strides[1:], strict=True):
            axis.strides[copies] = stride

    def native(self, loop: Loop | None = None) -> Native:
        starts = list({view.buffer: view for view in self.views[::-1]}.values())
        scalars = [loop.index] if loop and any(flush.level == OUTER_LOOP for flush, *_ in self.flushes) else []
        write = functools.partial(self._write, starts)
        title, tiny = f"kernel in vectors of {self.lanes}", size_of(self.kernel) <= TINY
        return Native(write, starts, scalars, self.tasks, self.work // self.lanes, title, tiny, self.kernel)

    def _write(self, starts: list[View], f: Function, task: Value, pointers: Sequence[Value], scalars: Any) -> None:
        places = {}
        for start, pointer in zip(starts, pointers, strict=True):
            base = (
                pointer.at(task * self.private[start.buffer], start.dtype) if start.buffer in self.private else pointer
            )
            places[start.buffer] = base, start.offset
        writer = _Writer(self, f, task, places)
        writer.loops(0, {})
        for step in scalars:
            writer.flush(OUTER_LOOP, {OUTER_LOOP: step})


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
        with self.f.loop(*self._bounds(level)) as step:
            body(step)

    def _bounds(self, level: int) -> tuple[Any, Any]:
        nest, count = self.nest, self.nest.counts[level]
        shared = level == nest.split and nest.tasks > 1
        return (self.task * count // nest.tasks, (self.task + 1) * count // nest.tasks) if shared else (0, count)

    def _vector_start(self, step: Any) -> Any:
        lanes, size = self.nest.lanes, self.nest.axes[-1].size
        if size % lanes == 0:
            return step * lanes
        return min(step * lanes, size - lanes) if type(step) is int else self.f.least(step * lanes, size - lanes)

    def _every(self, period: int, level: int, step: Value) -> AbstractContextManager[Any]:
        """A block that runs every `period` steps. For the nest's own loops, it always runs on the task's last step."""
        count = step + 1 if level == OUTER_LOOP else self._bounds(level)[1] - 1 - step
        return self.f.when((count % period).equals(0), rare=period > 1)

    def flush(self, level: int, index: dict[int, Any]) -> None:
        """Emit the flushes that belong at the end of a step of the loop at `level`."""
        for flush, narrow, wide in self.nest.flushes:
            if flush.level == level:
                with self._every(flush.period, level, index[level]):
                    self._move(narrow, wide, level + 1, {} if level == OUTER_LOOP else index)

    def _move(self, narrow: View, wide: View, level: int, index: dict[int, Any]) -> None:
        """Add the float32 sums `narrow` to `wide` and zero them, for the entries that the loops from `level` on touch.

        An entry in two overlapping vectors is not added twice, since the first has zeroed it.
        """
        axes, lanes = self.nest.axes, self.nest.lanes
        if level == len(axes):
            total = self._read(wide, {}, index, lanes) + self._read(narrow, {}, index, lanes).cast(F64)
            self._write(wide, {}, index, total)
            self._write(narrow, {}, index, self.f.constant(0, F32).splat(lanes))
        elif axes[level].strides[narrow]:
            place = self._vector_start if level == len(axes) - 1 else lambda step: step
            self._repeat(level, lambda step: self._move(narrow, wide, level + 1, {**index, level: place(step)}))
        else:
            self._move(narrow, wide, level + 1, index)

    def loops(self, level: int, index: dict[int, Any]) -> None:
        def outer_step(step: Any) -> None:
            self.loops(level + 1, here := {**index, level: step})
            self.flush(level, here)

        if level < len(self.nest.axes) - 1:
            self._repeat(level, outer_step)
        else:
            self._vectors(level, index)

    def _vectors(self, level: int, index: dict[int, Any]) -> None:
        """Emit the innermost loop. A reduction along it accumulates in the registers `totals`, flushed to `wide`."""
        nest, f, lanes, size = self.nest, self.f, self.nest.lanes, self.nest.axes[-1].size
        known: dict[Lazy, Value] = {}
        self._compute([x for x in nest.values if x not in self.varying], known, index)
        totals, wide = {}, {}
        for i, (dest, value, combine, _) in enumerate(nest.stores):
            if combine and not self.inner[dest] and dest.gather not in self.varying:
                rounds = combine == "add" and value.dtype == F32
                dtype = F64 if rounds and size >= _LONG_SUM else value.dtype
                totals[i] = Variable(f.constant(identity_of(combine, dtype), dtype).splat(lanes))
                if rounds and dtype == F32 and nest.counts[level] > _RUN:
                    wide[i] = Variable(f.constant(0, F64).splat(lanes))

        def vector(step: Any) -> None:
            start, new = self._vector_start(step), None
            if size % lanes:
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
            if wide:
                with self._every(_RUN, level, step):
                    for i, total in wide.items():
                        total.set(total.get() + totals[i].get().cast(F64))
                        totals[i].set(f.constant(0, F32))

        self._repeat(level, vector)
        for i, total in (totals | wide).items():
            dest, both = nest.stores[i].dest, functools.partial(COMBINE[nest.stores[i].combine or ""], self.maths)
            dtype = np.promote_types(dest.dtype, total.dtype)
            old = self._read(dest, known, index, 1).cast(dtype)
            self._write(
                dest, known, index, both(old, self.maths.reduce(total.get(), both).cast(dtype)).cast(dest.dtype)
            )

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
