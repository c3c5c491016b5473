"""Deciding whether to strip-mine a scan: to split an independent axis into strips, each looped over by one thread."""

from collections.abc import Sequence
from typing import NamedTuple

from funcgrad.compiler.ir.arrays import AnyLength, size_of
from funcgrad.compiler.ir.host import Target
from funcgrad.compiler.ir.llvm import F32
from funcgrad.compiler.lowering.in_place import carry_updates
from funcgrad.compiler.lowering.independence import Independence, independent_axes
from funcgrad.core.graph import Atom, Graph, Node, dependents
from funcgrad.ops.matmul import matmul

# In instructions.
_WORTH_STRIPS = 1 << 17  # the work that a whole scan must exceed
_CHUNK_WORK = 1 << 30  # the most work in a chunk of steps, after which the threads join to check for Ctrl-C
_KERNEL_GRAIN = 1 << 15  # the work per step that keeps one thread busy if each kernel is parallelised instead

_MIN_CHUNK_STEPS = 16  # if fewer steps fit in a chunk, they are so long that barriers cost nothing
_LIKELY_LENGTH = 128  # the length assumed for a scan whose length is passed at run time
_MIN_WIDTH, _MIN_ENTRIES = 4, 64  # the smallest useful strip of the largest carry
_WHOLE_BYTES = 1 << 19  # the limit, per row of a strip, on the unsplit weights and totals that it reads at each step


class StripMining(NamedTuple):
    axis: Independence
    widths: list[int]  # all equal but perhaps the last
    chunk: int  # steps between checks for Ctrl-C
    work: int  # instructions in one chunk of steps, at worst


def _work(nodes: Sequence[Node], copied: Sequence[Atom], target: Target, at_worst: bool = False) -> int:
    """Estimate the instructions to run `nodes` and to copy the values `copied`.

    `at_worst` assumes that each entry needs a call to the C library, and that the operands of products miss the cache.
    """
    lanes = target.lanes(F32)
    work = sum(size_of(x.type) for x in copied) * (2 * lanes if at_worst else 1)
    for node in nodes:
        entries = max(size_of(atom.type) for atom in (*node.inputs, *node.outputs))
        if node.primitive is matmul:
            terms = size_of(out := node.outputs[0].type) * node.inputs[0].type.shape[-1]
            work += terms * (1 if out.inexact else lanes) + (2 * lanes * entries if at_worst else 0)
        else:
            work += entries * (256 if at_worst else 4)
    return work // lanes


def shares_steps(body: Graph, length: int, target: Target) -> bool:
    """Whether threads should take whole steps of a scan without a carry. A few long steps would share out unevenly."""
    steps = _LIKELY_LENGTH if isinstance(length, AnyLength) else length
    work = _work(body.nodes, body.outputs, target)
    is_even = not isinstance(length, AnyLength) and (steps >= 8 * target.threads or steps % target.threads == 0)
    return not body.effects and work * steps > _WORTH_STRIPS and (is_even or work < _KERNEL_GRAIN)


def plan_strips(body: Graph, consts: int, carries: int, sums: int, length: int, target: Target) -> StripMining | None:
    if body.effects:
        return None
    varying = dependents(body.nodes, body.inputs[consts:])
    nodes = [node for node in body.nodes if node.outputs[0] in varying]
    steps, most_steps = (_LIKELY_LENGTH, _CHUNK_WORK) if isinstance(length, AnyLength) else (length, length)
    work, longest = _work(nodes, body.outputs, target), 1 + _work(nodes, body.outputs, target, at_worst=True)
    if target.threads == 1 or work * steps <= _WORTH_STRIPS or longest * _MIN_CHUNK_STEPS > _CHUNK_WORK:
        return None
    atoms = [*body.inputs, *body.outputs, *(atom for node in body.nodes for atom in (*node.inputs, *node.outputs))]
    if (
        not all(size_of(atom.type) for atom in atoms)
        or any(any(node.subgraphs()) for node in body.nodes)  # an inner loop could keep Ctrl-C waiting
        or any(origin.written for origin in carry_updates(body, consts, carries).values())
    ):
        return None
    for found in independent_axes(body, consts, carries, sums):
        largest = max((x for x in body.outputs[:carries] if x in found.axes), key=lambda x: size_of(x.type))
        size = largest.type.shape[found.axes[largest]]
        strips = min(target.threads, size // _MIN_WIDTH, size_of(largest.type) // _MIN_ENTRIES)
        whole = [x.type for x in (*body.inputs, *body.outputs) if x not in found.axes]
        repeated = [node for node in nodes if found.axes.keys().isdisjoint((*node.inputs, *node.outputs))]
        if (
            strips >= max(2, target.tasks(work, _KERNEL_GRAIN))
            and sum(size_of(of) * of.dtype.itemsize for of in whole) <= _WHOLE_BYTES * (width := -(-size // strips))
            and _work(repeated, [x for x in body.outputs[:carries] if x not in found.axes], target) * strips * 4 <= work
        ):
            widths = [min(width, size - start) for start in range(0, size, width)]
            return StripMining(found, widths, chunk := min(_CHUNK_WORK // longest, most_steps), longest * chunk)
    return None
