"""What rewritten code calls in place of Python's calls, operators, indexing and writes."""

from typing import Any

import numpy as np

from funcgrad.adaptation import callees, special_methods, targets
from funcgrad.core.journal import journal
from funcgrad.core.tracer import is_traced
from funcgrad.numpy import replacements
from funcgrad.numpy.arrays import untraced
from funcgrad.numpy.arrays.entries import INTEGERS, position
from funcgrad.numpy.arrays.operands import is_abstract
from funcgrad.ops.casts import weaken

resolve, recompiled, reached = callees.resolve, callees.recompiled, special_methods.reached
holder, updated, write_target = targets.holder, targets.updated, targets.write_target
globals().update(special_methods.OPERATORS)

_MIN_TABLE = 2  # the fewest numbers in a list that a traced index can look up


class _Table:
    __slots__ = ("array",)

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __getitem__(self, key: Any) -> Any:
        if type(key) in INTEGERS or position(key, self.array.ndim) or untraced.first_traced([key]) is None:
            return self.array[key]
        return untraced.looked_up(self.array, key)


def is_table(x: Any) -> bool:
    """Whether `x` is a list or a tuple of numbers that one dtype holds, or of tuples whose columns are."""
    kinds = {*map(type, x)} if type(x) in (list, tuple) and len(x) >= _MIN_TABLE else set()
    if kinds == {tuple}:
        return len({*map(len, x)}) == 1 and all(map(is_table, zip(*x, strict=True)))
    if int in kinds and any(type(item) is int and abs(item) > 2**53 for item in x):
        return kinds == {int} and max(map(abs, x)) < 2**63
    return kinds == {int, float} or (len(kinds) == 1 and kinds <= {int, float, np.int64, np.float64, np.float32})


def _looked_up(table: Any, key: Any) -> Any:
    if type(table[0]) is tuple:
        return tuple(_looked_up(column, key) for column in zip(*table, strict=True))
    item = untraced.looked_up(np.array(table), key)
    return item if isinstance(table[0], np.generic) else weaken(item)


class _List:
    __slots__ = ("items",)

    def __init__(self, items: Any) -> None:
        self.items = items

    def __getitem__(self, key: Any) -> Any:
        if not (is_traced(key) and not key.shape and is_abstract(key) and is_table(self.items)):
            return self.items[key]
        return _looked_up(self.items, key)


def indexable(x: Any) -> Any:
    """What to index in place of `x`, so that the index may be traced."""
    if type(x) is np.ndarray:
        return _Table(x)
    if (type(x) is list or type(x) is tuple) and journal.get():
        return _List(x)
    return replacements.replacement_for(x) if x is np.r_ or x is np.c_ else reached(x)
