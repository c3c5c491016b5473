"""The operations that emit statements: updates, reductions, gathers, checks and branches."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from funcgrad.compiler.ir.arrays import CHEAP, TINY, Buffer, Constant, Lazy, View, along, c_strides, join, size_of
from funcgrad.compiler.ir.llvm import BOOL, F32, I64
from funcgrad.compiler.ir.plan import COMBINE, Callback, When
from funcgrad.compiler.loops.accesses import INDEXED, Path
from funcgrad.compiler.lowering.algebra import MAX_REGIONS
from funcgrad.compiler.lowering.fusion import Fusion
from funcgrad.core.errors import Source, blame
from funcgrad.core.types import ArrayType, Shape
from funcgrad.ops import shapes
from funcgrad.ops.indexing import basic_index

_UNROLLED_REDUCTION = 4  # a reduction of up to this many terms is unrolled into elementwise operations


def times(m: Any, x: Any, y: Any) -> Any:
    return x * y


def _outside(m: Any, i: Any, size: Any) -> Any:
    return (i + size).cast(np.uint64) >= (size + size).cast(np.uint64)


def _add_position(m: Any, offset: Any, i: Any, size: Any, stride: Any) -> Any:
    return offset + m.where(i < 0, i + size, i) * stride


def _survives(m: Any, x: Any, narrowed: Any) -> Any:
    return narrowed.cast(I64).equals(x) & (narrowed < 0).equals(x < 0)


def _negation(m: Any, x: Any) -> Any:
    return ~x


class Overwritable(NamedTuple):
    """Marks an operand of a write, a loop or a branch as memory that nothing else reads from then on."""

    array: View


def unmarked(x: Lazy | Overwritable) -> Lazy:
    return x.array if isinstance(x, Overwritable) else x


class Operations(Fusion):
    def __init__(self) -> None:
        super().__init__()
        self.arguments: list[Buffer] = []
        self.source: Source | None = None  # of the node that is being lowered

    def argument(self, of: ArrayType) -> View:
        self.arguments.append(Buffer(of.dtype, size_of(of), 0, argument=len(self.arguments)))
        return View(self.arguments[-1], of.shape, c_strides(of.shape))

    def fenced(self, operands: Sequence[Lazy]) -> list[Lazy]:
        """The same values as fresh aliases, so that work on them is neither merged with earlier work nor hoisted."""
        return [self.alias(x) if type(x) is View else x for x in self.in_memory(operands)]

    def cast(self, x: Any, dtype: np.dtype) -> Lazy:
        if x.weak and x.dtype.kind == "i" and dtype.kind in "iu" and dtype != x.dtype and type(x.value) is not Constant:
            kept = self.map(_survives, BOOL, x.value, super().cast(x, dtype))
            self.raise_if(
                self.map(_negation, BOOL, kept), OverflowError, f"a Python integer is out of bounds for {dtype}"
            )
        return super().cast(x, dtype)

    def concatenate(self, pieces: Sequence[Lazy], axis: int) -> Lazy:
        joined = join(pieces, axis)
        return joined if size_of(joined) else Constant.of(0, joined.dtype, joined.shape)

    def writable(self, x: Lazy | Overwritable) -> View:
        """Memory that holds `x`, to be overwritten by the statements that follow."""
        if isinstance(x, Overwritable):
            self.barrier()
            return self.renamed(x.array)
        out = self.copy(x)
        out.buffer.overwritable = True
        return out

    def _followed(self, x: Lazy, path: Path, indices: Sequence[Lazy]) -> Any:
        for kind, argument in path:
            if kind in INDEXED:
                x, indices = getattr(self, kind)(x, indices[:argument]), indices[argument:]
            else:
                x = getattr(self, kind)(x, argument)
        return x

    def read(self, x: Lazy, path: Path, indices: Sequence[Lazy]) -> Lazy:
        part = self._followed(x, path, indices)
        return part if part.shape or type(part) is Constant else self.copy(part)

    def write(
        self, x: Lazy | Overwritable, part: Lazy, path: Path, indices: Sequence[Lazy], combine: str | None
    ) -> View:
        if path[0][0] == "reshape" and isinstance(x, Overwritable) and not x.array.contiguous:
            x = x.array
        out = self.writable(x)
        self.store(self._followed(out, path, indices), part, combine)
        return self.renamed(out)

    def rows(self, x: Lazy, positions: Sequence[Lazy]) -> Lazy:
        """`x[*positions]`, for scalars that are known to be in range."""
        if type(x) is Constant:
            return Constant(x.bits, x.dtype, x.shape[len(positions) :])
        x, shift = self.materialise(x), None
        for position, stride in zip(positions, x.strides, strict=False):
            term = position if stride == 1 else self.map(times, I64, position, Constant.of(stride, I64))
            shift = term if shift is None else self.map(COMBINE["add"], I64, shift, term)
        part = View(x.buffer, x.shape[len(positions) :], x.strides[len(positions) :], x.offset)
        return self.alias(part, self.materialise(shift) if shift and shift.cost > CHEAP else shift)

    def update(
        self, x: Lazy | Overwritable, part: Lazy, arrays: Sequence[Lazy], index: tuple[Any, ...], combine: str | None
    ) -> Lazy:
        """`x`, with `part` written or added at an index. An update of one rectangular block may stay lazy."""
        spans, sources = basic_index(unmarked(x).shape, index)
        block_of_x = not arrays and size_of(part) and all(len(s) == 1 or s.step == 1 for s in spans)
        if isinstance(x, Overwritable) or not block_of_x:
            return self.write(x, part, (("gather", len(arrays)) if arrays else ("index", index),), arrays, combine)
        if x.regions > MAX_REGIONS:
            self.store(self.index(out := self.copy(x), index), part, combine)
            return out
        axes = [sources.index(axis) if axis in sources else None for axis in range(len(spans))]
        block = self.rearrange(part, axes, tuple(map(len, spans)))
        gaps = [size - len(span) for size, span in zip(x.shape, spans, strict=True)]
        if combine and sum(map(bool, gaps)) > 1 and 2 * size_of(block) > size_of(x) > TINY:
            # A stencil adds the same block at several offsets. Pad it with zeros once, and each is a view of that.
            border = Constant.of(0, x.dtype, tuple(size + gap for size, gap in zip(x.shape, gaps, strict=True)))
            padded = self.materialise(self._around(border, block, gaps))
            shifted = [
                range(gap - span[0], gap - span[0] + n) for gap, span, n in zip(gaps, spans, x.shape, strict=True)
            ]
            return self._plus(x, self.select(padded, shifted))
        return self._around(x, self._plus(self.select(x, spans), block) if combine else block, [s[0] for s in spans])

    def _plus(self, x: Lazy, y: Lazy) -> Lazy:
        return y if type(x) is Constant and not x.number else self.map(COMBINE["add"], x.dtype, x, y)

    def _around(self, x: Lazy, block: Lazy, corner: Sequence[int]) -> Lazy:
        """`x` with `block` in place of the entries from `corner` on, as a lazy concatenation."""
        spans = [range(start, start + size) for start, size in zip(corner, block.shape, strict=True)]
        for axis, span in enumerate(spans):
            sides = range(span.start), range(span.stop, x.shape[axis])
            before, after = (self.select(x, [*map(range, x.shape[:axis]), s, *spans[axis + 1 :]]) for s in sides)
            block = join([before, block, after], axis)
        return block

    def reduce(self, x: Lazy, axes: Sequence[int], shape: Shape, combine: str) -> Lazy:
        of = ArrayType(shape, x.dtype)
        if size_of(x) and size_of(x) // size_of(of) <= _UNROLLED_REDUCTION:
            for axis in axes:
                rows = [self.select(x, along(x.shape, axis, range(i, i + 1))) for i in range(x.shape[axis])]
                x = functools.reduce(lambda a, b: self.map(COMBINE[combine], of.dtype, a, b), rows)
            return self.reshape(x, of.shape)
        out = self.start_reduction(of, combine)
        self.reduce_into(out, x, axes, combine)
        return out

    def reduce_into(self, out: View, x: Lazy, axes: Sequence[int], combine: str) -> None:
        if x.dtype == F32 and x.regions > MAX_REGIONS:  # adding many pieces' sums one by one would lose precision
            x = self.materialise(x)
        if size_of(x):
            kept = self.reshape(out, shapes.reduced_shape(x.shape, axes, keepdims=True))
            self.store(self.broadcast(kept, x.shape), x, combine)

    def gather(self, x: Lazy, arrays: Sequence[Lazy]) -> Any:
        """`x[arrays]` as a view, once every index has been checked."""
        source = self.materialise(x)
        offset: Lazy = Constant.of(0, I64)
        for i, size, stride in zip(arrays, x.shape, source.strides, strict=False):
            self.check_index(i, size)
            offset = self.map(_add_position, I64, offset, i, Constant.of(size, I64), Constant.of(stride, I64))
        rank, count = len(offset.shape), len(arrays)
        shape = offset.shape + x.shape[count:]
        if not size_of(x) or not size_of(offset):
            return Constant.of(0, x.dtype, shape)
        offsets = self.copy(offset)  # a fresh store orders every read through these offsets after the checks
        part = View(source.buffer, shape, (0,) * rank + source.strides[count:], source.offset)
        if size_of(offset) == 1:
            return self.alias(part, self.reshape(offsets, ()))
        sources = [*range(rank), *[None] * (len(shape) - rank)]
        return View(part.buffer, shape, part.strides, part.offset, self.rearrange(offsets, sources, shape))

    def pick(self, x: Lazy, places: Lazy) -> Any:
        source = self.materialise(x)
        source = source if source.contiguous else self.copy(source)
        return View(source.buffer, places.shape, (0,), source.offset, self.materialise(places))

    def check_index(self, i: Lazy, size: int) -> None:
        message = f"an index is out of bounds for an axis with size {size}"
        outside = self.map(_outside, BOOL, i, Constant.of(size, I64))
        self.once((message, outside), self.depth, lambda: self.raise_if(outside, IndexError, message))

    def require(self, ok: Lazy, fail: Callable[..., Any], message: str, values: Sequence[Lazy] = ()) -> None:
        def run(*arrays: np.ndarray) -> None:
            fail(*(np.array(x)[()] for x in arrays))

        failure = Callback(run, [*map(self.copy, values)], message.partition(". ")[0], self.source)
        self._guard(self.map(_negation, BOOL, ok), failure)

    def raise_if(self, bad: Lazy, kind: type[Exception], message: str) -> None:
        self._guard(bad, Callback(functools.partial(_fail, kind, message, self.source), (), message, self.source))

    def _guard(self, bad: Lazy, failure: Callback) -> None:
        if size_of(bad):
            any_bad = self.materialise(self.reduce(bad, range(len(bad.shape)), (), "add"))
            self.append(When(any_bad, [failure], rare=True))

    def row(self, x: Lazy, t: Lazy) -> Any:
        """`x[t]`, for a `t` that is known to be in range."""
        shape = x.shape[1:]
        if type(x) is Constant or 0 in shape:
            return Constant(x.bits, x.dtype, shape) if type(x) is Constant else Constant.of(0, x.dtype, shape)
        x = self.materialise(x)
        shift = self.map(times, I64, t, Constant.of(x.strides[0], I64)) if x.strides[0] else None
        return self.alias(View(x.buffer, shape, x.strides[1:], x.offset), shift)

    def in_memory(self, operands: Sequence[Lazy]) -> list[Lazy]:
        return [x if type(x) is Constant else self.materialise(x) for x in operands]

    @contextmanager
    def when(self, p: Lazy, taken: bool, operands: Sequence[Lazy] = ()) -> Iterator[list[Lazy]]:
        """A block that runs if `p == taken`. It yields fenced operands, so that no work on them is hoisted out."""
        condition, given = self.materialise(p), self.in_memory(operands)
        with self.nested(lambda body: When(condition, body, taken=taken)):
            yield self.fenced(given)


def _fail(kind: type[Exception], message: str, source: Source | None) -> None:
    error = kind(message)
    blame(error, source)
    raise error
