"""The quick path for reading and writing entries of a traced array whose value is plain."""

from typing import Any

import numpy as np

from funcgrad.core.tracer import ArrayTracer, ScalarTracer, WeakTracer, capturing_trace, check_unsealed
from funcgrad.core.types import Array
from funcgrad.ops.indexing import Index
from funcgrad.ops.reuse import other_references

INTEGERS = frozenset({int, np.int64, np.int32})
# For each dtype, the numbers that an array takes without any rounding to follow or warn of.
_TAKES: dict[np.dtype, set[type]] = {np.dtype(float): {np.float64, float, int}, np.dtype(np.float32): {np.float32}}


def position(key: Any, ndim: int) -> Index | None:
    """A key that names one entry, as a tuple of ints. Any other key gives None."""
    if type(key) is not tuple:
        return (int(key),) if ndim == 1 and type(key) in INTEGERS else None
    if len(key) != ndim:
        return None
    for i in key:
        if type(i) is not int:
            return tuple(map(int, key)) if INTEGERS.issuperset(map(type, key)) else None
    return key


def is_quick(x: Array) -> bool:
    """Whether the quick path applies to `x`, which is brought up to date if it is a view."""
    if type(x) is not ArrayTracer or capturing_trace():
        return False
    if x.link is not None:
        x.link.sync(x)
    return x.owner.quick and type(x.value) is np.ndarray and x._dtype in _TAKES


def write(x: Array, at: Index, number: Any) -> bool:
    """`x[at] = number`. If the quick path does not apply, nothing is done and the result is False."""
    if x.link is not None or not is_quick(x):
        return False
    slot = None
    if (type(number) is ScalarTracer or type(number) is WeakTracer) and number.owner is x.owner:
        number, slot = number.value, number.payload
    if type(number) not in _TAKES[x._dtype]:
        return False
    in_place = not other_references(x) and x.value.base is None and x.value.flags.writeable
    if not (in_place or x.value.flags.c_contiguous):
        return False
    check_unsealed(x)
    value = x.value if in_place else x.value.copy()
    value[at] = number
    x.value, x.payload = value, x.owner.record_write(x, at, slot)
    x.version += 1
    return True
