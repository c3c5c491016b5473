"""Turning kernels into code, with the copies that make them quicker: each thread's own sums, and small operands."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from funcgrad.compiler.arrays import Apply, Buffer, Constant, Lazy, View, c_strides, size_of
from funcgrad.compiler.host import Target
from funcgrad.compiler.kernels import Nest
from funcgrad.compiler.plan import Bands, Kernel, Native, Statement, Store, body_of, identity_of

_GRAIN = 4096  # instructions that are worth a thread
_BUSY_GRAIN = 1024  # the same in a loop whose threads are at work anyway, and have its data in their caches
_CACHE_LINE = 16  # entries, at least
_REUSE, _WORTH_COPIES = 32, 1 << 14  # times that each entry is used, and the kernel's entries


class _Copy(NamedTuple):
    """The stores that set up a copy and hand it back. They run in the block at `depth`."""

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


def _laid_along(kernel: Kernel, axis: int, depth: int) -> tuple[Kernel, list[_Copy]]:
    """The kernel on copies of its small operands and totals, whose entries lie side by side along `axis`."""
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
            changed, copies = _laid_along(kernel, axis, depth)
            if copies:
                choices.append((Nest(changed, target, grain), copies))
    return min(choices, key=lambda choice: choice[0].cost_per_entry * (1.25 if choice[1] else 1))


def _totals_overlap(stores: Sequence[Store]) -> bool:
    """Whether an entry lies at different places in two totals, as when blocks of unequal widths are summed."""

    def entries(view: View) -> np.ndarray:
        steps = (stride * np.arange(size) for size, stride in zip(view.shape, view.strides, strict=True) if stride)
        return np.ravel(sum(np.ix_(*steps), view.offset))

    totals = itertools.combinations({store.dest for store in stores if store.combine}, 2)
    return any(a.buffer is b.buffer and np.isin(entries(a), entries(b)).any() for a, b in totals)


def _own_sums(nest: Nest, depth: int) -> list[_Copy]:
    """If threads would reduce into the same entries, each gets its own. A loop's total is combined after the loop."""
    contested = [i for i, store in enumerate(nest.stores) if not nest.axes[nest.split].strides[store.dest]]
    shapes = {i: tuple(axis.size if axis.strides[nest.stores[i].dest] else 1 for axis in nest.axes) for i in contested}
    if 4 * nest.tasks * sum(map(math.prod, shapes.values())) > nest.work:
        nest.tasks = 1
    if nest.tasks > 1 and _totals_overlap([store for i, store in enumerate(nest.stores) if i not in contested]):
        nest.tasks = 1
    copies = []
    for i, shape in shapes.items() if nest.tasks > 1 else ():
        dest, _, combine, _ = nest.stores[i]
        all_tasks, gap = (nest.tasks, *shape), math.prod(shape) + _CACHE_LINE
        own = View(Buffer(dest.dtype, nest.tasks * gap, min(depth, dest.depth)), all_tasks, (gap, *c_strides(shape)))
        total = View(dest.buffer, all_tasks, (0, *(axis.strides[dest] for axis in nest.axes)), dest.offset)
        copies.append(_summing(own, total, combine))
        nest.redirect(i, own)
    return copies


def _alone(stores: Sequence[Store | None], target: Target) -> list[Native]:
    single = target._replace(threads=1)
    return [Nest(Kernel(store.dest.shape, 0, [store]), single, _GRAIN).native() for store in stores if store]


def realise(statements: list[Statement], target: Target, depth: int = 0) -> list[_Copy]:
    """Replace a block's kernels by their code. The copies that belong around an outer block are returned."""
    busy = depth > 0 and any(isinstance(s, Native) and s.tasks > 1 for s in statements)
    block: list[Statement] = []
    outer = []
    for statement in statements:
        if isinstance(statement, Kernel):
            nest, copies = _best_nest(statement, target, depth, _BUSY_GRAIN if busy else _GRAIN)
            copies, statement = copies + _own_sums(nest, depth), nest.native()
        else:
            threads = 1 if isinstance(statement, Bands) else target.threads
            copies = realise(body_of(statement), target._replace(threads=threads), depth + 1)
        here = [copy for copy in copies if copy.depth == depth]
        outer += [copy for copy in copies if copy.depth < depth]
        block += [*_alone([c.before for c in here], target), statement, *_alone([c.after for c in here[::-1]], target)]
    statements[:] = block
    return outer
