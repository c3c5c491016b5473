"""The quick path for reading and writing entries of a traced array whose value is plain."""

from typing import Any

import numpy as np
from numpy import ndarray  # Python cannot cache a lookup in NumPy's namespace

from funcgrad.core.journal import before_write
from funcgrad.core.tracer import ArrayTracer, ScalarTracer, WeakTracer, capturing_trace
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import views
from funcgrad.ops import reuse
from funcgrad.ops.casts import cast
from funcgrad.ops.indexing import Index, getitem

INTEGERS = frozenset({int, np.int64, np.int32})
NUMBERS = INTEGERS | {float, np.float64, np.float32}
_DEEPEST = 3  # views of views. The general path shortens longer chains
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


def _slices(link: views.View) -> bool:
    return link.primitive is getitem and not link.arrays


def is_quick(x: Array) -> bool:
    """Whether the quick path applies to `x`, which is brought up to date if it is a view."""
    if type(x) is not ArrayTracer or capturing_trace():
        return False
    if (link := x.link) is not None and x.version != (root := link.root).version:
        if link.parent is root and _slices(link) and is_quick(root):
            x.rebind(views.linked(root.owner.record_read(root, link.params["index"]), root, getitem, (), link.params))
            x.version = root.version
        else:
            link.sync(x)
    return x.owner.quick and type(x.value) is ndarray and x._dtype in _TAKES


def write(x: Any, at: Index, part: Any) -> bool:
    """`x[at] = part` for one entry. If the quick path does not apply, nothing is done and the result is False."""
    if not is_quick(x):
        return False
    root, depth = x, 0
    while (link := root.link) is not None:
        root, depth = link.parent, depth + 1
        if depth > _DEEPEST or not _slices(link) or not is_quick(root) or root.owner is not x.owner:
            return False
    traced = (type(part) is ScalarTracer or type(part) is WeakTracer) and part.owner is x.owner
    if (kind := type(part.value if traced else part)) not in _TAKES[x._dtype]:
        if kind not in NUMBERS:
            return False
        part = cast(part, x._dtype)
    before_write(root)
    part, slot = (part.value, part.payload) if traced else (part, None)
    while True:  # a view's new value is written into its parent in turn
        in_place = x is root and not reuse.other_references(x) and x.value.base is None and x.value.flags.writeable
        value = x.value if in_place else reuse.reused_or_copied(x.value)
        value[at] = part
        part, slot = value, x.owner.record_write(x, at, slot)
        if x is root:
            break
        x, at = x.link.parent, x.link.params["index"]
    root.value, root.payload = part, slot
    root.version += 1
    return True
