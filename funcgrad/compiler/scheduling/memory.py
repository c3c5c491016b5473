"""Placing a program's own buffers in one arena, where those that are never live together overlap."""

import bisect
import copy
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from funcgrad.compiler.ir.arrays import TINY, Buffer, View, in_order
from funcgrad.compiler.ir.plan import Outlined, Statement, Strips, body_of, walk

ALIGNMENT = 64
STAGGER = 5 * ALIGNMENT  # arrays that start a power of two apart would evict each other from the cache
_STACK_BUFFERS = 4096  # the most tiny buffers that one function keeps on its stack, for LLVM to promote to registers


def _roots(view: View) -> Iterator[Buffer]:
    """The temporaries that an access to `view` uses: the one that it aliases, and those that hold its offsets."""
    buffer = view.buffer
    while buffer.alias_of:
        for x in in_order([buffer.shift] if buffer.shift else [], {}):
            if type(x) is View:
                yield from _roots(x)
        buffer = buffer.alias_of.buffer
    if buffer.address:
        yield from _roots(buffer.address)
    elif buffer.argument is None:
        yield buffer


def _used(statement: Statement) -> list[Buffer]:
    return [*dict.fromkeys(buffer for inner in walk([statement]) for view in inner.views() for buffer in _roots(view))]


def _on_stack(statements: Sequence[Statement]) -> set[Buffer]:
    """The tiny buffers that go on the stack: those that only one function uses, and in a loop or a branch."""
    users: Counter[Buffer] = Counter()
    candidates = []
    functions = [(statements, 0)]
    for body, first_depth in functions:
        used: dict[Buffer, bool] = {}  # whether within a loop or a branch
        blocks = [(body, first_depth)]
        for block, depth in blocks:
            for statement in block:
                if isinstance(statement, Outlined | Strips):
                    functions.append((statement.body, depth + isinstance(statement, Strips)))
                elif body_of(statement):
                    blocks.append((body_of(statement), depth + 1))
                for buffer in (buffer for view in statement.views() for buffer in _roots(view)):
                    used[buffer] = used.get(buffer) or depth > 0 or bool(body_of(statement))
        users.update(used.keys())
        # An outer block's buffer cannot be on this function's stack, since it must survive from call to call.
        candidates.append([b for b, nested in used.items() if nested and b.size <= TINY and b.depth >= first_depth])
    return {buffer for own in candidates for buffer in [b for b in own if users[b] == 1][:_STACK_BUFFERS]}


class Arena:
    def __init__(self, statements: Sequence[Statement]) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.strides: dict[Buffer, int] = {}  # bytes between the strips' private copies of a buffer
        self.size = 0
        self.on_stack = _on_stack(statements)
        self._placed = set(self.on_stack)
        self._gaps = [(0, sys.maxsize)]
        self._place(statements, 0)

    def uses_stack(self, statement: Statement) -> bool:
        return not self.on_stack.isdisjoint(_used(statement))

    def _place(self, statements: Sequence[Statement], depth: int) -> None:
        """Give this block's buffers offsets, by liveness. One that a loop or branch uses is live throughout it."""
        statements = [s for outer in statements for s in (outer.body if isinstance(outer, Outlined) else [outer])]
        uses = [[b for b in _used(statement) if b.depth <= depth and b not in self._placed] for statement in statements]
        last_use = {buffer: i for i, buffers in enumerate(uses) for buffer in buffers}
        spans = {}
        for i, (statement, buffers) in enumerate(zip(statements, uses, strict=True)):
            for buffer in buffers:
                if buffer not in spans:
                    spans[buffer] = self._take(buffer)
            if isinstance(statement, Strips):
                self._place_strips(statement, depth + 1)
            else:
                self._place(body_of(statement), depth + 1)
            for buffer in buffers:
                if last_use[buffer] == i:
                    self._release(*spans[buffer])

    def _place_strips(self, strips: Strips, depth: int) -> None:
        own = copy.copy(self)
        own.offsets, own.size, own._gaps = {}, 0, [(0, sys.maxsize)]
        own._take(strips.index.buffer)
        own._place(strips.body, depth)
        stride = own.size + STAGGER
        start, end = self._take(Buffer(np.dtype(np.uint8), strips.tasks * stride, depth))
        self._release(start, end)
        for buffer, offset in own.offsets.items():
            self.offsets[buffer], self.strides[buffer] = start + offset, stride

    def _take(self, buffer: Buffer) -> tuple[int, int]:
        length = -(-buffer.size * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT
        length += STAGGER if length % 1024 == 0 else 0
        i = next((i for i, (start, end) in enumerate(self._gaps) if end - start >= length), None)
        if i is None:
            raise MemoryError(f"the program needs more than {length} bytes")
        start, end = self._gaps[i]
        self._gaps[i : i + 1] = [(start + length, end)] if start + length < end else []
        self.offsets[buffer], self.size = start, max(self.size, start + length)
        self._placed.add(buffer)
        return start, start + length

    def _release(self, start: int, end: int) -> None:
        if start == end:
            return
        gaps, i = self._gaps, bisect.bisect(self._gaps, (start, end))
        if i < len(gaps) and gaps[i][0] == end:
            end = gaps.pop(i)[1]
        if i and gaps[i - 1][1] == start:
            start = gaps.pop(i := i - 1)[0]
        gaps.insert(i, (start, end))
