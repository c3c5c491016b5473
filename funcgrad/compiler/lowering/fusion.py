"""Storing lazy arrays, with fusion: a store joins the latest kernel of its shape if its dependences allow."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import attrs

from funcgrad.compiler.ir.arrays import (
    TINY,
    Buffer,
    Concatenation,
    Constant,
    Lazy,
    View,
    along,
    c_strides,
    size_of,
    unaliased,
)
from funcgrad.compiler.ir.plan import Kernel, Statement, Store, identity_of
from funcgrad.compiler.lowering.algebra import Algebra
from funcgrad.core.types import ArrayType, Shape

_MAX_STORES = 24  # per kernel, to bound its compile time and the number of arrays that it writes at once


@attrs.define(eq=False)
class Block:
    position: int = 0  # of its last statement
    statements: list[Statement] = attrs.Factory(list)
    open_kernels: dict[Shape, Kernel] = attrs.Factory(dict)
    memory: dict[Hashable, Any] = attrs.Factory(dict)  # the values that this block has already computed, for reuse


class Fusion(Algebra):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = [Block()]

    @property
    def depth(self) -> int:
        return len(self.blocks) - 1

    @contextmanager
    def at_depth(self, depth: int) -> Iterator[None]:
        """Emit into the enclosing block at `depth`, which hoists the code out of the blocks that are open inside it."""
        blocks, self.blocks = self.blocks, self.blocks[: depth + 1]
        try:
            yield
        finally:
            self.blocks = blocks

    @contextmanager
    def nested(self, wrap: Callable[[list[Statement]], Statement]) -> Iterator[None]:
        # Skip many positions, so that statements hoisted out of this block later are still numbered before it.
        self.blocks.append(Block(self.blocks[-1].position + (1 << 32)))
        yield
        inner = self.blocks.pop()
        self.blocks[-1].position = inner.position
        self.append(wrap(inner.statements))

    def _next_position(self) -> int:
        self.blocks[-1].position += 1
        return self.blocks[-1].position

    def append(self, statement: Statement, *written: View) -> None:
        """Add a statement that writes the views `written`. With none, its effects are unknown: a fusion barrier."""
        self.blocks[-1].statements.append(statement)
        for view in written:
            view.buffer.write(self._next_position())
        if not written:
            self.barrier()

    def barrier(self) -> None:
        self.blocks[-1].open_kernels.clear()

    def once(self, key: Hashable, depth: int, make: Callable[[], Any]) -> Any:
        """`make()`, emitted into the block at `depth`, unless this or an enclosing block has a result for `key`."""
        for block in self.blocks:
            if key in block.memory:
                return block.memory[key]
        with self.at_depth(depth):
            self.blocks[-1].memory[key] = result = make()
        return result

    def empty(self, of: Any) -> View:
        return View(Buffer(of.dtype, size_of(of), self.depth), of.shape, c_strides(of.shape))

    def alias(self, x: View, shift: Lazy | None = None) -> View:
        """An alias of `x`, offset by `shift` entries. It belongs to the current block, so its uses are not hoisted."""
        written = max(x.after, shift.after if shift else 0)
        start = View(x.buffer, (), (), x.offset)
        buffer = Buffer(x.dtype, size_of(x), self.depth, alias_of=start, shift=shift, written=written)
        return attrs.evolve(x, buffer=buffer, offset=0)

    def renamed(self, x: View) -> View:
        """`x` after it has been overwritten. Nothing that was computed from it before is reused for this view."""
        return self.alias(unaliased(x))

    def materialise(self, x: Lazy) -> View:
        if type(x) is View and not x.gather:
            return x
        if type(x) is Constant and x.shape and size_of(x):
            return self.broadcast(self.materialise(attrs.evolve(x, shape=())), x.shape)
        return self.once(x, x.depth, functools.partial(self._stored, x, final=True))

    def _stored(self, x: Lazy, final: bool) -> View:
        out = self.empty(x)
        self.store(out, x, final=final)
        return out

    def copy(self, x: Lazy) -> View:
        """Memory that holds `x` and may be changed."""
        return self._stored(x, final=False)

    def start_reduction(self, of: ArrayType, combine: str) -> View:
        return self.copy(Constant.of(identity_of(combine, of.dtype), of.dtype, of.shape))

    def store(self, dest: View, value: Lazy, combine: str | None = None, final: bool = False) -> None:
        if not size_of(value) or (combine == "add" and type(value) is Constant and not value.number):
            return
        if type(value) is Concatenation and dest.gather:  # the order of writes matters where an index repeats
            value = self.materialise(value)
        earlier, regions = dest.after, [(dest, value)]
        for part_dest, part in regions:
            if type(part) is Concatenation:
                regions += [(self.select(part_dest, along(part.shape, part.axis, s)), x) for s, x in part.spans()]
                continue
            kernel = self._kernel(part.shape, max(earlier, part.after))
            kernel.stores.append(Store(part_dest, part, combine, final))
            dest.buffer.write(kernel.position)

    def _kernel(self, shape: Shape, after: int) -> Kernel:
        block = self.blocks[-1]
        kernel = block.open_kernels.get(shape)
        if kernel is None or kernel.position <= after or len(kernel.stores) >= _MAX_STORES:
            kernel = block.open_kernels[shape] = Kernel(shape, self._next_position())
            block.statements.append(kernel)
        return kernel

    def store_result(self, dest: View, value: Lazy) -> None:
        """Store `value` in `dest`, which nothing later in this block overwrites.

        If the value is already in a temporary of this block, the copy is elided: that temporary becomes an alias of
        `dest`.
        """
        if not size_of(value):
            return
        memory = self.blocks[-1].memory
        held = memory.get(value, value)
        held = unaliased(held) if type(held) is View and held.buffer.root.overwritable else held
        if type(held) is View and held.contiguous and dest.contiguous and size_of(held) == held.buffer.size > TINY:
            buffer = held.buffer
            if buffer.depth == self.depth and buffer.is_temporary:
                buffer.alias_of = View(dest.buffer, (), (), dest.offset)
                dest.buffer.write(buffer.written)
                return
        self.store(dest, value, final=True)
        if size_of(value) > TINY:
            memory.setdefault(value, dest)
