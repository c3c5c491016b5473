"""Lowering a scan: as one loop, or strip-mined into a loop per thread, which avoids a barrier at every step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from funcgrad.compiler.ir.arrays import AnyLength, Constant, Lazy, View, along, size_of
from funcgrad.compiler.ir.llvm import BOOL, I64
from funcgrad.compiler.loops.addressing import addressed
from funcgrad.compiler.loops.preparation import prepared
from funcgrad.compiler.lowering.loops import Loops, less, plus
from funcgrad.compiler.lowering.operations import times, unmarked
from funcgrad.compiler.lowering.strip_mining import StripMining, plan_strips, shares_steps
from funcgrad.control.bodies import cut
from funcgrad.control.imperative import is_imperative
from funcgrad.control.pruning import pruned
from funcgrad.core.graph import Atom, Graph

_SMALL_TOTAL = 1 << 12  # a strip adds into a private copy of a total of up to this many entries, to avoid false sharing


class _Operands(NamedTuple):
    fixed: Sequence[Lazy]
    init: Sequence[Lazy]
    xs: Sequence[Lazy]
    ys: Sequence[Lazy]


def scan(e: Loops, body: Graph, groups: Sequence[Sequence[Lazy]], length: int, reverse: bool) -> list[Lazy]:
    """Given the consts, the first carries, the xs and the ys to fill, return the last carries and the totals."""
    fixed, init, xs, ys = groups
    given, sums = _Operands(e.in_memory(fixed), init, e.in_memory(xs), ys), len(body.outputs) - len(init) - len(ys)
    shareable = not init and e.strip_mining and e.target.threads > 1 and length > 1
    if is_imperative(body):
        body = pruned(addressed(prepared(body)))
        if shareable:
            return _shared_among_threads(e, body, given, length, sums)
    elif shareable and shares_steps(body, length, e.target):
        return _shared_among_threads(e, body, given, length, sums)
    elif e.strip_mining and (strip_mining := plan_strips(body, len(fixed), len(init), sums, length, e.target)):
        return _in_strips(e, body, given, length, reverse, strip_mining)
    totals = [e.start_reduction(of, "add") for of in cut(body.out_types, len(init), sums)[1]]
    return [*_steps(e, body, given, totals, length, reverse), *totals]


def _steps(
    e: Loops, body: Graph, given: _Operands, totals: list[View], length: int, reverse: bool, span: Any = None
) -> list[Lazy]:
    """Emit the scan's loop and return the last carries. A `span` of `(first row, count)` limits it to those steps."""
    carries, (first, count) = len(given.init), span or (None, None)
    with e.loop(body, given.fixed, given.init, length, count) as loop:
        t = loop.countdown() if reverse else loop.index
        t = t if first is None else e.map(plus, I64, t, first)
        results = loop.step([e.row(x, t) for x in given.xs], dict(enumerate(totals, carries)))
        carry, _, rows = cut(results, carries, len(totals))
        for y, row in zip(given.ys, rows, strict=True):
            e.store_result(e.row(y, t), row)
        loop.advance(carry)
    return loop.last


def _shared_among_threads(e: Loops, body: Graph, given: _Operands, length: int, sums: int) -> list[Lazy]:
    """Emit a scan without a carry, such as a batch of loops, as one run of its steps for each thread."""
    tasks = e.target.threads if isinstance(length, AnyLength) else min(e.target.threads, length)
    parts, steps = [e.empty(of.stacked(tasks)) for of in body.out_types[:sums]], e.count_of(length)
    with e.strips(tasks, 1, interruptible=True) as strip:
        first, end = (e.map(_share, I64, strip, Constant.of(i, I64), steps, Constant.of(tasks, I64)) for i in range(2))
        totals = [e.start_reduction(of, "add") for of in body.out_types[:sums]]
        _steps(e, body, given, totals, length, False, (e.copy(first), e.copy(e.map(_minus, I64, end, first))))
        for part, total in zip(parts, totals, strict=True):
            e.store(e.row(part, strip), total)
    return [e.reduce(part, [0], part.shape[1:], "add") for part in parts]


def _share(m: Any, strip: Any, offset: Any, steps: Any, tasks: Any) -> Any:
    return (strip + offset) * steps // tasks


def _in_strips(
    e: Loops, body: Graph, given: _Operands, length: int, reverse: bool, strip_mining: StripMining
) -> list[Lazy]:
    """Emit the scan as one parallel loop per strip. The threads join after each chunk of steps, to check for Ctrl-C.

    Between chunks, the carries and totals are in shared memory. One that has the strip-mined axis is a single array, of
    which each strip owns a slice. Any other has a copy for each strip.
    """
    (axes, partial), widths, carries = strip_mining.axis, strip_mining.widths, len(given.init)
    const_vars, _, x_vars = cut(body.inputs, len(given.fixed), carries)
    kept, rows = cut(body.outputs, len(body.outputs) - len(given.ys))
    starts = [*map(unmarked, given.init), *(Constant.of(0, x.type.dtype, x.type.shape) for x in kept[carries:])]
    results = [
        e.copy(x if atom in axes else e.broadcast(x, (len(widths), *x.shape)))
        for atom, x in zip(kept, starts, strict=True)
    ]

    def run(strip: Lazy, width: int) -> None:
        def own(x: Lazy, atom: Atom, leading: int = 0) -> Any:
            if atom not in axes:
                return x
            part = e.select(x, along(x.shape, axis := axes[atom] + leading, range(width)))
            if type(x) is not View:
                return part
            return e.alias(part, e.map(times, I64, strip, Constant.of(widths[0] * x.strides[axis], I64)))

        places = [own(x, atom) if atom in axes else e.row(x, strip) for atom, x in zip(kept, results, strict=True)]
        xs, ys = ([own(*pair, 1) for pair in zip(*z, strict=True)] for z in ((given.xs, x_vars), (given.ys, rows)))
        operands = _Operands([*map(own, given.fixed, const_vars)], places[:carries], xs, ys)
        totals = [e.copy(x) if size_of(x) <= _SMALL_TOTAL else x for x in places[carries:]]
        last = _steps(
            e, strip_mining.axis.narrowed(body, width), operands, totals, strip_mining.chunk, reverse, (first, count)
        )
        for place, x in zip(places, [*last, *totals], strict=True):
            if x is not place:
                e.store(place, x)

    steps, chunk = e.count_of(length), Constant.of(strip_mining.chunk, I64)
    with e.loop(Graph([], [], []), [], []) as chunks:
        done = e.map(times, I64, chunks.index, chunk)
        chunks.stop_unless(e.map(less, BOOL, done, steps))
        left = e.map(_minus, I64, steps, done)
        count = e.materialise(e.map(_least, I64, left, chunk))
        first = e.materialise(e.map(_minus, I64, left, count) if reverse else done)
        with e.strips(len(widths), strip_mining.work) as strip:
            if widths[0] == widths[-1]:
                run(strip, widths[0])
            else:
                is_full = e.map(less, BOOL, strip, Constant.of(len(widths) - 1, I64))
                for taken, width in ((True, widths[0]), (False, widths[-1])):
                    with e.when(is_full, taken, [strip]) as (same,):
                        run(same, width)
    return [
        x if atom in axes else e.reduce(x, [0], atom.type.shape, "add") if atom in partial else e.index(x, (0,))
        for atom, x in zip(kept, results, strict=True)
    ]


def _minus(m: Any, x: Any, y: Any) -> Any:
    return x - y


def _least(m: Any, x: Any, y: Any) -> Any:
    return m.minimum(x, y)
