"""Turning kernels into vectorised loop nests, and adding the temporaries that those need.

These are per-thread accumulators, float64 accumulators for float32 sums, and transposed copies of small operands.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from funcgrad.compiler.cpu.kernels import Nest, is_float32_sum
from funcgrad.compiler.ir.arrays import TINY, Apply, Buffer, Constant, Lazy, View, c_strides, size_of
from funcgrad.compiler.ir.host import Target
from funcgrad.compiler.ir.llvm import F64
from funcgrad.compiler.ir.plan import Kernel, Loop, Native, Statement, Store, Strips, body_of, identity_of
from funcgrad.core.types import Shape

_GRAIN = 4096  # the fewest instructions for which another thread pays
_BUSY_GRAIN = 1024  # the same in a loop that has parallel work already, so the workers are awake and their caches warm
_CACHE_LINE = 16  # padding between the threads' accumulators, in entries, against false sharing
# An operand is copied into a better layout only if each of its entries is used `_REUSE` times, in a kernel of at least
# `_WORTH_COPIES` entries..
_REUSE, _WORTH_COPIES = 32, 1 << 14


class _Copy(NamedTuple):
    """The stores that initialise a temporary and write it back afterwards. They run in the block at `depth`."""

    depth: int
    before: Store
    after: Store | None = None


def _summing(copy: View, total: View, combine: str | None) -> _Copy:
    start = Constant.of(identity_of(combine, copy.dtype), copy.dtype, copy.shape)
    return _Copy(copy.buffer.depth, Store(copy, start), Store(total, copy, combine))


def _substituted(kernel: Kernel, views: dict[View, View]) -> Kernel:
    new: dict[Lazy, Lazy] = {}
    for x in kernel.values():
        if type(x) is Apply:
            loaded = kernel.loads.get(x)
            new[x] = new[loaded] if loaded else Apply(x.rule, x.dtype, tuple(new[y] for y in x.operands), x.own_cost)
        else:
            new[x] = views.get(x, x)  # type: ignore[arg-type]
    stores = [s._replace(dest=views.get(s.dest, s.dest), value=new[s.value]) for s in kernel.stores]
    return Kernel(kernel.shape, kernel.position, stores)


def _contiguous_along(kernel: Kernel, axis: int, depth: int) -> tuple[Kernel, list[_Copy]]:
    """The kernel, with its small operands and accumulators replaced by copies that are contiguous along `axis`."""
    views, copies, combines = {}, [], {store.dest: store.combine for store in kernel.stores}
    for view in kernel.views():
        shape = tuple(size if stride else 1 for size, stride in zip(view.shape, view.strides, strict=True))
        if abs(view.strides[axis]) > 1 and _REUSE * math.prod(shape) <= size_of(kernel):
            *strides, _ = c_strides((*shape[:axis], *shape[axis + 1 :], shape[axis]))
            copy = View(Buffer(view.dtype, math.prod(shape), depth), shape, (*strides[:axis], 1, *strides[axis:]))
            views[view], distinct = attrs.evolve(copy, shape=view.shape), attrs.evolve(view, shape=shape)
            is_total = view in combines
            copies.append(_summing(copy, distinct, combines[view]) if is_total else _Copy(depth, Store(copy, distinct)))
    return (_substituted(kernel, views) if views else kernel), copies


def _best_nest(kernel: Kernel, target: Target, depth: int, grain: int) -> tuple[Nest, list[_Copy]]:
    choices: list[tuple[Nest, list[_Copy]]] = [(Nest(kernel, target, grain), [])]
    if size_of(kernel) >= _WORTH_COPIES and not any(view.gather for view in choices[0][0].views):
        for axis in range(len(kernel.shape)):
            changed, copies = _contiguous_along(kernel, axis, depth)
            if copies:
                choices.append((Nest(changed, target, grain), copies))
    return min(choices, key=lambda choice: choice[0].cost_per_entry * (1.25 if choice[1] else 1))


def _totals_overlap(stores: Sequence[Store]) -> bool:
    """Whether two different accumulator views alias, as when blocks of unequal widths are summed into one array."""

    def entries(view: View) -> np.ndarray:
        steps = (stride * np.arange(size) for size, stride in zip(view.shape, view.strides, strict=True) if stride)
        return np.ravel(sum(np.ix_(*steps), view.offset))

    totals = itertools.combinations({store.dest for store in stores if store.combine}, 2)
    return any(a.buffer is b.buffer and np.isin(entries(a), entries(b)).any() for a, b in totals)


def _sum_shape(nest: Nest, dest: View) -> Shape:
    return tuple(axis.size if axis.strides[dest] else 1 for axis in nest.axes)


def _temp_sum(nest: Nest, store: Store, dtype: np.dtype, copies: int, depth: int) -> tuple[View, _Copy]:
    """A temporary accumulator for `store`, or one per task, with the stores that combine it into the real `dest`."""
    dest, shape = store.dest, _sum_shape(nest, store.dest)
    gap = math.prod(shape) + _CACHE_LINE if copies > 1 else 0
    buffer = Buffer(dtype, copies * gap or math.prod(shape), min(depth, dest.depth))
    strides = nest.private.get(dest.buffer, 0), *(axis.strides[dest] for axis in nest.axes)
    own = View(buffer, (copies, *shape), (gap, *c_strides(shape)))
    nest.add_copies(own)
    return own, _summing(own, View(dest.buffer, own.shape, strides, dest.offset), store.combine)


def _adds_seldom(nest: Nest, store: Store) -> bool:
    """Whether a store adds to memory outside the loop over vectors, where float64 costs no more than float32."""
    return not nest.axes[-1].strides[store.dest] or size_of(nest.kernel) <= TINY


def _privatise_sums(nest: Nest, depth: int) -> list[_Copy]:
    """Privatise the accumulators that threads would race on, or use one thread if that is too costly or unsafe.

    The copies of an accumulator that outlives an enclosing loop are combined once, after that loop.
    """
    contested = {i: store for i, store in enumerate(nest.stores) if not nest.axes[nest.split].strides[store.dest]}
    if 4 * nest.tasks * sum(math.prod(_sum_shape(nest, store.dest)) for store in contested.values()) > nest.work:
        nest.tasks = 1
    if nest.tasks > 1 and _totals_overlap([store for i, store in enumerate(nest.stores) if i not in contested]):
        nest.tasks = 1
    copies = []
    for i, store in contested.items() if nest.tasks > 1 else ():
        dtype = F64 if is_float32_sum(store) and _adds_seldom(nest, store) else store.dest.dtype
        own, copy = _temp_sum(nest, store, dtype, nest.tasks, depth)
        nest.stores[i] = store._replace(dest=own)
        copies.append(copy)
    return copies


def _wide_sums(nest: Nest, depth: int, loop: Loop | None) -> list[_Copy]:
    """Give each long float32 sum a float64 accumulator, which either replaces it or receives its periodic flushes."""
    copies = []
    for i, store in enumerate(nest.stores):
        if flush := nest.flush_of(store, loop):
            wide, copy = _temp_sum(nest, store, F64, nest.tasks if nest.private.get(store.dest.buffer) else 1, depth)
            copies.append(copy)
            if _adds_seldom(nest, store):
                nest.stores[i] = store._replace(dest=wide)
            else:
                nest.flushes.append((flush, store.dest, wide))
    return copies


def _alone(store: Store, target: Target) -> Nest:
    return Nest(Kernel(store.dest.shape, 0, [store]), target._replace(threads=1), _GRAIN)


def vectorise(statements: list[Statement], target: Target, depth: int = 0, loop: Loop | None = None) -> list[_Copy]:
    """Replace the kernels of a block, which may be `loop`'s body, by `Native` statements.

    Returns the temporaries that the caller must initialise and write back, because they belong to an enclosing block.
    """
    busy = depth > 0 and any(isinstance(s, Native) and s.tasks > 1 for s in statements)
    block: list[Statement] = []
    outer: list[_Copy] = []

    def place(statement: Statement | Nest, copies: list[_Copy]) -> None:
        if isinstance(statement, Nest):
            copies, statement = copies + _wide_sums(statement, depth, loop), statement.native(loop)
        here = [copy for copy in copies if copy.depth == depth]
        outer.extend(copy for copy in copies if copy.depth < depth)
        block.extend([*(_alone(copy.before, target).native() for copy in here), statement])
        for copy in here[::-1]:
            if copy.after:
                place(_alone(copy.after, target), [])

    for statement in statements:
        if isinstance(statement, Kernel):
            nest, copies = _best_nest(statement, target, depth, _BUSY_GRAIN if busy else _GRAIN)
            place(nest, copies + _privatise_sums(nest, depth))
        else:
            inner = target._replace(threads=1) if isinstance(statement, Strips) else target
            inner_loop = statement if isinstance(statement, Loop) else None
            place(statement, vectorise(body_of(statement), inner, depth + 1, inner_loop))
    statements[:] = block
    return outer
