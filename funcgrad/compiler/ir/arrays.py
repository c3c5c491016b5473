"""Arrays as the compiler sees them: lazy, until something needs them in memory.

Every kind of lazy array has these attributes. `cost` is the instructions to compute one entry. `depth` is the nesting
depth of the innermost block that it depends on, so it can be hoisted that far out. `after` is the position of the last
statement that writes what it reads. `regions` is its number of concatenated pieces.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from funcgrad.core.types import Shape

CHEAP = 16  # an expression of up to this many instructions is quicker to recompute than to store and load
TINY = 16  # an array of up to this many entries gets unrolled code and lives in registers


class AnyLength(int):
    """A placeholder in a shape for a scan's length, when that length is passed at run time."""

    def __new__(cls) -> "AnyLength":
        return super().__new__(cls, 2)  # no stride depends on it, provided that it is not 0 or 1


@attrs.define(eq=False)
class Buffer:
    """A block of memory: a temporary, an argument of the program, or with `alias_of` an alias into another buffer."""

    dtype: np.dtype
    size: int
    depth: int  # the nesting depth of the block that owns it
    argument: int | None = None
    alias_of: "View | None" = None  # where an alias starts in the other buffer
    shift: "Lazy | None" = None  # a further offset from `alias_of`, in entries, computed at run time
    written: int = 0  # the position of the last statement that writes it
    address: "View | None" = None  # for memory that is not the program's own: where its address is held
    overwritable: bool = False  # it holds a carry or the result of a write, and nothing relies on it staying so

    @property
    def root(self) -> "Buffer":
        return self if self.alias_of is None else self.alias_of.buffer.root

    @property
    def is_temporary(self) -> bool:
        """Whether it is a buffer that the program must find room for."""
        return self.alias_of is None and self.argument is None and self.address is None

    def write(self, position: int) -> None:
        self.written = max(self.written, position)
        if self.alias_of:
            self.alias_of.buffer.write(position)


@attrs.frozen(cache_hash=True)
class View:
    """A strided view of a buffer. `gather`, if given, holds an extra offset for each entry, for indexing by arrays."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0
    gather: "View | None" = None
    cost, regions, weak = 1, 1, False

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    @property
    def depth(self) -> int:
        return max(self.buffer.depth, self.gather.depth if self.gather else 0)

    @property
    def after(self) -> int:
        return max(self.buffer.written, self.gather.after if self.gather else 0)

    @property
    def contiguous(self) -> bool:
        return self.gather is None and self.strides == c_strides(self.shape)


@attrs.frozen(cache_hash=True)
class Constant:
    bits: bytes
    dtype: np.dtype
    shape: Shape = ()
    cost, regions, weak, depth, after = 0, 1, False, 0, 0

    @classmethod
    def of(cls, number: Any, dtype: np.dtype, shape: Shape = ()) -> "Constant":
        with np.errstate(all="ignore"):
            return cls(np.asarray(number).astype(dtype).tobytes(), dtype, shape)

    @property
    def number(self) -> Any:
        return np.frombuffer(self.bits, self.dtype).item()


class Apply:
    """An elementwise expression, `rule(maths, *entries)`, on operands of one shape. Equal ones are interned."""

    __slots__ = ("after", "cost", "depth", "dtype", "operands", "own_cost", "rule", "shape")
    regions, weak = 1, False

    def __init__(self, rule: Callable[..., Any], dtype: np.dtype, operands: tuple["Lazy", ...], own_cost: int) -> None:
        self.rule, self.dtype, self.operands, self.own_cost = rule, dtype, operands, own_cost
        self.shape: Shape = operands[0].shape
        self.depth: int = max(x.depth for x in operands)
        self.after: int = max(x.after for x in operands)
        # In instructions, counting a subexpression again for each expression that uses it.
        self.cost: int = min(own_cost + sum(x.cost for x in set(operands)), 1 << 30)


@attrs.frozen(cache_hash=True)
class Concatenation:
    """Two or more arrays that are not empty, side by side along an axis."""

    axis: int
    parts: tuple["Lazy", ...]
    shape: Shape
    weak = False

    dtype = property(lambda self: self.parts[0].dtype)
    depth = property(lambda self: max(x.depth for x in self.parts))
    after = property(lambda self: max(x.after for x in self.parts))
    cost = property(lambda self: sum(x.cost for x in self.parts))
    regions = property(lambda self: sum(x.regions for x in self.parts))

    @property
    def nesting(self) -> int:
        return 1 + max((x.nesting for x in self.parts if type(x) is Concatenation), default=0)

    def spans(self) -> Iterator[tuple[range, "Lazy"]]:
        start = 0
        for part in self.parts:
            yield range(start, start := start + part.shape[self.axis]), part


Lazy: TypeAlias = View | Constant | Apply | Concatenation


def size_of(x: Any) -> int:
    return math.prod(x.shape)


def c_strides(shape: Shape) -> Shape:
    """Row-major strides, in entries. An axis of length 1 gets stride 0, so that equal views compare equal."""
    return tuple(0 if size == 1 else math.prod(shape[i + 1 :]) for i, size in enumerate(shape))


def is_dense(x: View) -> bool:
    """Whether `x` is a contiguous array, perhaps transposed."""
    axes = sorted(zip(x.strides, x.shape, strict=True), reverse=True)
    return not x.gather and tuple(stride for stride, _ in axes) == c_strides(tuple(size for _, size in axes))


def unaliased(x: View) -> View:
    """The same view, of the buffer that its aliases without a shift lead to."""
    buffer, offset = x.buffer, x.offset
    while (start := buffer.alias_of) and buffer.shift is None and start.dtype == buffer.dtype:
        buffer, offset = start.buffer, offset + start.offset
    return View(buffer, x.shape, x.strides, offset, x.gather)


def along(shape: Shape, axis: int, span: range) -> tuple[range, ...]:
    return tuple(span if i == axis else range(size) for i, size in enumerate(shape))


def join(parts: Sequence[Lazy], axis: int) -> Lazy:
    flat = [x for part in parts for x in (part.parts if type(part) is Concatenation and part.axis == axis else [part])]
    filled, shape = tuple(x for x in flat if x.shape[axis]), list(parts[0].shape)
    shape[axis] = sum(x.shape[axis] for x in filled)
    return Concatenation(axis, filled, tuple(shape)) if len(filled) > 1 else (*filled, parts[0])[0]


def select_view(x: View, spans: Sequence[range]) -> View:
    strides = tuple(stride * span.step if len(span) > 1 else 0 for span, stride in zip(spans, x.strides, strict=True))
    offset = x.offset + sum(span.start * stride for span, stride in zip(spans, x.strides, strict=True))
    return View(x.buffer, tuple(map(len, spans)), strides, offset, x.gather and select_view(x.gather, spans))


def rearrange_view(x: View, sources: Sequence[int | None], shape: Shape) -> View:
    strides = tuple(0 if source is None else x.strides[source] for source in sources)
    return View(x.buffer, shape, strides, x.offset, x.gather and rearrange_view(x.gather, sources, shape))


def reshape_view(x: View, shape: Shape) -> View | None:
    """The same entries under another shape, if strides can express that."""
    if x.gather:
        return None
    runs: list[list[int]] = []  # [entries, stride], innermost first
    for size, stride in zip(x.shape[::-1], x.strides[::-1], strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= size
        elif size != 1:
            runs.append([size, stride])
    strides = []
    for size in shape[::-1]:
        if size == 1:
            strides.append(0)
        elif runs[0][0] % size:
            return None
        else:
            entries, stride = runs[0]
            strides.append(stride)
            runs[:1] = [[entries // size, stride * size]] if entries > size else []
    return View(x.buffer, shape, tuple(strides[::-1]), x.offset)


def in_order(roots: Iterable[Lazy], replaced: Mapping[Any, View]) -> list[Lazy]:
    """`roots` and all that they depend on, in topological order. Chains can be too long for recursion.

    An expression in `replaced` depends only on the view that it is loaded from.
    """
    order: dict[Lazy, None] = {}
    pending = list(roots)[::-1]
    while pending:
        x = pending[-1]
        if x in replaced:
            needs: Sequence[Lazy] = [replaced[x]]
        else:
            needs = x.operands if type(x) is Apply else [x.gather] if type(x) is View and x.gather else ()
        missing = [operand for operand in needs if operand not in order]
        if missing:
            pending += missing[::-1]
        else:
            order[pending.pop()] = None
    return list(order)
