"""Writes into small parts of arrays, done in place so that a loop's step costs only as much as it touches."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from funcgrad.core.graph import Node
from funcgrad.core.types import Shape
from funcgrad.ops import indexing
from funcgrad.ops.reuse import Box, other_references
from funcgrad.sparsity import rules
from funcgrad.sparsity.dependence import Value, is_known, layers, merged, one_layer, pooled
from funcgrad.sparsity.sets import Ids, Sets

_SMALL_PART = 8  # a write is done in place if the array is this many times larger than the part


class Writes:
    """The rule for `setitem` and `add_at`.

    A shared array stands for all its versions at once, such as those on both sides of a branch. So a write adds to its
    dependence, and takes none away.

    Attributes:
        log: the sets that writes have left in shared arrays.
    """

    def __init__(self, sets: Sets) -> None:
        self._sets = sets
        self._shared: frozenset[int] = frozenset()
        self.log: list[Ids] = []

    def is_shared(self, x: Value) -> bool:
        return id(x) in self._shared

    @contextlib.contextmanager
    def sharing(self, values: Iterable[Value]) -> Iterator[None]:
        outer, arrays = self._shared, [x for x in values if type(x) is dict]  # held, so that their ids stay theirs
        self._shared = outer.union(map(id, arrays))
        try:
            yield
        finally:
            self._shared = outer
            if not outer:
                self.log.clear()

    def __call__(self, node: Node, args: list[Value]) -> Value:
        sets, shape, part_shape = self._sets, node.inputs[0].type.shape, node.inputs[1].type.shape
        small = _SMALL_PART * math.prod(part_shape) <= math.prod(shape)
        if not small or not all(map(is_known, args[2:])):
            known = all(map(is_known, args))
            return node.primitive.forward(*args, **node.params) if known else rules.write(sets, node, args)
        box, (part, *arrays) = Box(args.pop(0)), args
        shared, key = self.is_shared(box.value), tuple(arrays) or node.params["index"]
        if is_known(box.value) and is_known(part):
            if other_references(box) or box.value.base is not None or not box.value.flags.writeable:
                return node.primitive.forward(box.value, *args, **node.params)
            if node.primitive is indexing.setitem:
                box.value[key] = part
            else:
                indexing.add_in_place(box.value, part, arrays, node.params["index"])
            return box.value
        if is_known(box.value) or (other_references(box) and not shared):
            box.value = {} if is_known(box.value) else dict(box.value)
        target = self._own_layer(box.value, shape)
        if node.primitive is indexing.setitem and not shared:
            target[key] = one_layer(sets, part, part_shape)
        elif not part_shape:
            target[key] = sets.union(pooled(sets, [part, frozenset([int(target[key])]) - {0}], ()))  # type: ignore[arg-type]
        elif any(map(np.shape, arrays)):
            rules.add_at(sets, target, arrays, layers(part, part_shape))
        else:
            target[key] = merged(sets, [target[key], *layers(part, part_shape)])
        if shared:
            self.log.append(np.array(target[key]))
        return box.value

    def _own_layer(self, x: dict[Any, Ids], shape: Shape) -> Ids:
        """Make `x` one layer that nothing else holds. Its key is then no hash of what is in it."""
        key = next(iter(x), None)
        if len(x) == 1 and type(key) is object:
            box = Box(x.pop(key))
            x[key] = box.value
            if other_references(box) == 1:
                return box.value
        layer = one_layer(self._sets, x, shape).copy()
        x.clear()
        x[object()] = layer
        return layer
