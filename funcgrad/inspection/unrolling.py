"""Finding the Python loops that a staging goes through, and how many operations each leaves in the graph."""

import ast
import collections
import contextlib
import linecache
import sys
from traceback import walk_stack

from funcgrad.core.errors import Source
from funcgrad.core.graph import muted
from funcgrad.core.origins import is_library
from funcgrad.core.scopes import Setting
from funcgrad.transforms.staging import on_record

_LOOPS = ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


def _loop_lines(file: str) -> list[range]:
    with contextlib.suppress(SyntaxError):  # as in a notebook cell with magics
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
        return [range(node.lineno, (node.end_lineno or node.lineno) + 1) for node in nodes if isinstance(node, _LOOPS)]
    return []


class Unrolling(Setting):
    """Counts the operations that are staged in the block, by the loops that are running at the time."""

    def __init__(self) -> None:
        super().__init__(on_record, self._note)
        self._outside = {frame for frame, _ in walk_stack(sys._getframe())}
        self._stacks: collections.Counter[tuple[tuple[str, int, int], ...]] = collections.Counter()

    def _note(self) -> None:
        if not muted.get():  # as a second run of the function is
            frames = ((f, line) for f, line in walk_stack(sys._getframe()) if f not in self._outside)
            users = ((f.f_code, line) for f, line in frames if not is_library(f.f_globals))
            self._stacks[tuple((code.co_filename, code.co_firstlineno, line) for code, line in users)] += 1

    def counts(self) -> list[tuple[Source, int]]:
        """The first line of each loop, with its count."""
        loops = {file: _loop_lines(file) for file in {file for stack in self._stacks for file, _, _ in stack}}
        counts: collections.Counter[Source] = collections.Counter()
        for stack, count in self._stacks.items():
            # A loop that starts above a function's first line is around its definition, and not in it.
            around = {
                Source(file, lines.start)
                for file, first, line in stack
                for lines in loops[file]
                if line in lines and lines.start >= first
            }
            counts.update(dict.fromkeys(around, count))
        return sorted(counts.items())
