"""Placing a program's own buffers in one arena, where those that are never live together overlap."""

import bisect
from collections.abc import Iterator, Sequence

from funcgrad.compiler.arrays import TINY, Buffer, View, in_order
from funcgrad.compiler.plan import Statement, body_of, walk

ALIGNMENT = 64
_STACK_BUFFERS = 512  # tiny ones in loops, which become registers


def _roots(view: View) -> Iterator[Buffer]:
    """The buffers that reaching a view touches: its own, and those that say where it is."""
    buffer = view.buffer
    while buffer.home:
        for x in in_order([buffer.shift] if buffer.shift else [], {}):
            if type(x) is View:
                yield from _roots(x)
        buffer = buffer.home.buffer
    if buffer.argument is None:
        yield buffer


def _used(statement: Statement) -> list[Buffer]:
    return [*dict.fromkeys(buffer for inner in walk([statement]) for view in inner.views() for buffer in _roots(view))]  # type: ignore[union-attr]


class Arena:
    def __init__(self, statements: Sequence[Statement]) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.size = 0
        in_loops = (buffer for statement in statements if body_of(statement) for buffer in _used(statement))
        self.on_stack = [buffer for buffer in dict.fromkeys(in_loops) if buffer.size <= TINY][:_STACK_BUFFERS]
        self._placed = set(self.on_stack)
        self._live: list[tuple[int, int]] = []
        self._place(statements, 0)

    def _place(self, statements: Sequence[Statement], depth: int) -> None:
        """A buffer of this block that a nested statement uses is live throughout that statement."""
        uses = [[b for b in _used(statement) if b.depth <= depth and b not in self._placed] for statement in statements]
        last_use = {buffer: i for i, buffers in enumerate(uses) for buffer in buffers}
        spans = {}
        for i, (statement, buffers) in enumerate(zip(statements, uses, strict=True)):
            for buffer in buffers:
                if buffer not in spans:
                    spans[buffer] = self._take(buffer)
            self._place(body_of(statement), depth + 1)
            for buffer in buffers:
                if last_use[buffer] == i:
                    self._live.remove(spans[buffer])

    def _take(self, buffer: Buffer) -> tuple[int, int]:
        length, start = -(-buffer.size * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT, 0
        for begin, end in self._live:
            if begin - start >= length:
                break
            start = max(start, end)
        bisect.insort(self._live, (start, start + length))
        self.offsets[buffer], self.size = start, max(self.size, start + length)
        self._placed.add(buffer)
        return start, start + length
