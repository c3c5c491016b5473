"""Deciding, for a value that several kernels need, between computing it again and storing it."""

from collections import ChainMap
from collections.abc import Sequence

from funcgrad.compiler.ir.arrays import CHEAP, TINY, Apply, Buffer, View, c_strides, size_of
from funcgrad.compiler.ir.plan import Kernel, Statement, Store, body_of

_LOAD = 3  # the cost of loading a stored value, in instructions


def share(statements: Sequence[Statement], depth: int = 0, outer: ChainMap[Apply, View] | None = None) -> None:
    """Fill in each kernel's `loads`, and add the stores that they need to the kernel that first computes them."""
    held = (outer or ChainMap()).new_child()
    computed: dict[Apply, Kernel] = {}
    for kernel in statements:
        if not isinstance(kernel, Kernel):
            share(body_of(kernel), depth + 1, held)
            continue
        free = size_of(kernel) <= TINY  # a tiny buffer becomes registers, so storing costs nothing
        pending, own = [store.value for store in kernel.stores], set()
        while pending:
            x = pending.pop()
            if type(x) is not Apply or x in own:
                continue
            if x not in held and x in computed and (free or x.cost > 2 * CHEAP):
                held[x] = View(Buffer(x.dtype, size_of(x), depth), x.shape, c_strides(x.shape))
                computed[x].stores.append(Store(held[x], x))
            if x in held and (free or x.cost > _LOAD):
                kernel.loads[x] = held[x]
            else:
                own.add(x)
                pending += x.operands
        computed.update({x: kernel for x in own if x not in computed})
        held.update({store.value: store.dest for store in kernel.stores if store.final and type(store.value) is Apply})
