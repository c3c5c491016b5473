"""Operations on lazy arrays. They emit no statement, unless an operand has to be stored in memory first."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import attrs
import numpy as np

from funcgrad.compiler.cpu.maths import Maths
from funcgrad.compiler.ir import arrays
from funcgrad.compiler.ir.arrays import CHEAP, Apply, Concatenation, Constant, Lazy, View, along, join, size_of
from funcgrad.compiler.ir.llvm import Function, Value
from funcgrad.core.types import Shape
from funcgrad.ops.indexing import basic_index

MAX_REGIONS, _MAX_PIECES_COST = 27, 400


def _convert(m: Maths, x: Value) -> Value:
    return x


@functools.lru_cache(maxsize=4096)
def _instructions(rule: Callable[..., Value], *operands: Constant | np.dtype) -> int:
    """A rule's cost in instructions, found by emitting it into a scratch function.

    This also raises any `NoLowering` during lowering, when the operation can still fall back to a call to Python.
    """
    f = Function()
    values = (
        f.constant(x.number, x.dtype) if isinstance(x, Constant) else Value(f, f"%x{i}", x)
        for i, x in enumerate(operands)
    )
    rule(Maths(f), *values)
    return sum(
        20 if "call" in line and "@llvm" not in line else 4 if "div" in line or "sqrt" in line else 1
        for line in f.lines
    )


class Algebra:
    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def materialise(self, x: Lazy) -> View:
        raise NotImplementedError

    def _apply(self, rule: Callable[..., Value], dtype: np.dtype, operands: Sequence[Lazy]) -> Apply:
        key = rule, dtype, *operands
        if key not in self._known:
            kinds = (attrs.evolve(x, shape=()) if type(x) is Constant else x.dtype for x in operands)
            self._known[key] = Apply(rule, dtype, tuple(operands), max(_instructions(rule, *kinds), 1))
        return self._known[key]

    def map(self, rule: Callable[..., Value], dtype: np.dtype, *operands: Lazy) -> Lazy:
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        if not math.prod(shape):
            return Constant.of(0, dtype, shape)
        depth = max(x.depth for x in operands)
        # Hoist loop-invariant operands: `materialise` stores them before the loop.
        spread = [self.broadcast(self.materialise(x) if x.depth < depth and x.cost > 2 else x, shape) for x in operands]
        while split := [x for x in spread if type(x) is Concatenation]:
            if self._regions(spread) <= MAX_REGIONS and sum(x.cost for x in split) <= _MAX_PIECES_COST:
                break
            worst = max(split, key=lambda x: (x.regions, x.cost))
            spread = [self.materialise(x) if x is worst else x for x in spread]
        return self._map_pieces(rule, dtype, spread)

    def _regions(self, operands: Sequence[Lazy]) -> int:
        """An upper bound on the number of pieces when the shape is cut at every boundary of these concatenations."""
        seams: dict[int, set[int]] = {}
        pending = [(x, (0,) * len(x.shape)) for x in operands]
        for x, corner in pending:
            if type(x) is not Concatenation:
                continue
            for span, part in x.spans():
                start = corner[x.axis] + span.start
                seams.setdefault(x.axis, set()).add(start)
                pending.append((part, tuple(start if i == x.axis else c for i, c in enumerate(corner))))
        return math.prod(map(len, seams.values()))

    def _map_pieces(self, rule: Callable[..., Value], dtype: np.dtype, operands: Sequence[Lazy]) -> Lazy:
        first = next((x for x in operands if type(x) is Concatenation), None)
        if first is None:
            return self._apply(rule, dtype, operands)
        regions = (along(first.shape, first.axis, span) for span, _ in first.spans())
        return join([self._map_pieces(rule, dtype, [self.select(x, r) for x in operands]) for r in regions], first.axis)

    def cast(self, x: Any, dtype: np.dtype) -> Lazy:
        x = x.value if x.weak else x
        if x.dtype == dtype:
            return x
        return Constant.of(x.number, dtype, x.shape) if type(x) is Constant else self.map(_convert, dtype, x)

    def _push(self, x: Lazy, on_view: Callable[[View], View | None], shape: Shape, limit: int = CHEAP) -> Lazy | None:
        """Apply a change of indexing, `on_view`, to `x`. The result is None if `on_view` fails.

        The change is pushed down to the leaves of an expression that costs up to `limit`. A costlier one is stored
        first.
        """
        if type(x) is Constant:
            return attrs.evolve(x, shape=shape)
        if type(x) is Apply and x.cost <= limit:
            operands = [pushed for y in x.operands if (pushed := self._push(y, on_view, shape, limit))]
            return self._apply(x.rule, x.dtype, operands) if len(operands) == len(x.operands) else None
        return on_view(x if type(x) is View else self.materialise(x))

    def select(self, x: Lazy, spans: Sequence[range]) -> Any:
        """The entries at these positions along each axis."""
        shape = tuple(map(len, spans))
        if tuple(spans) == tuple(map(range, x.shape)):
            return x
        if not math.prod(shape):
            return Constant.of(0, x.dtype, shape)
        if type(x) is not Concatenation:
            return self._push(x, lambda view: arrays.select_view(view, spans), shape)
        wanted, parts = spans[x.axis], []
        ascending = wanted if wanted.step > 0 else wanted[::-1]
        for span, part in x.spans():
            first, end = (len(range(ascending.start, bound, ascending.step)) for bound in (span.start, span.stop))
            inside = ascending[first:end]
            local = range(inside.start - span.start, inside.stop - span.start, inside.step)
            parts.append(
                self.select(part, [*spans[: x.axis], local if wanted.step > 0 else local[::-1], *spans[x.axis + 1 :]])
            )
        return join(parts if wanted.step > 0 else parts[::-1], x.axis)

    def rearrange(self, x: Lazy, sources: Sequence[int | None], shape: Shape) -> Any:
        """Axis i of the result is axis `sources[i]`, or new. Axes of length 1 may be dropped or stretched."""
        if shape == x.shape and list(sources) == list(range(len(shape))):
            return x
        if not math.prod(shape):
            return Constant.of(0, x.dtype, shape)
        repeats = math.prod(shape) > size_of(x)
        if type(x) is Concatenation and not repeats:
            axis = list(sources).index(x.axis)
            shapes = ((*shape[:axis], len(span), *shape[axis + 1 :]) for span, _ in x.spans())
            return join([self.rearrange(part, sources, s) for part, s in zip(x.parts, shapes, strict=True)], axis)
        return self._push(x, lambda view: arrays.rearrange_view(view, sources, shape), shape, 2 if repeats else CHEAP)

    def broadcast(self, x: Lazy, shape: Shape) -> Any:
        return self.rearrange(x, [*[None] * (len(shape) - len(x.shape)), *range(len(x.shape))], shape)

    def transpose(self, x: Lazy, axes: Sequence[int]) -> Any:
        return self.rearrange(x, axes, tuple(x.shape[axis] for axis in axes))

    def reshape(self, x: Lazy, shape: Shape) -> Any:
        if shape == x.shape:
            return x
        long_axes = [i for i, size in enumerate(x.shape) if size != 1]
        if not size_of(x) or [x.shape[i] for i in long_axes] == [size for size in shape if size != 1]:
            remaining = itertools.chain(long_axes, itertools.repeat(None))
            return self.rearrange(x, [None if size == 1 else next(remaining) for size in shape], shape)
        reshaped = self._push(x, lambda view: arrays.reshape_view(view, shape), shape)
        return reshaped or arrays.reshape_view(self.contiguous(x), shape)

    def contiguous(self, x: Lazy) -> View:
        view = self.materialise(x)
        return view if view.contiguous else self.materialise(self._apply(_convert, x.dtype, [view]))

    def index(self, x: Lazy, index: tuple[Any, ...]) -> Any:
        spans, sources = basic_index(x.shape, index)
        return self.rearrange(self.select(x, spans), sources, tuple(1 if i is None else len(spans[i]) for i in sources))
