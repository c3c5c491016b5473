"""Reading and writing part of an array through a chain of views, as one operation. Only the compiler makes these.

A `path` is a tuple of steps, each named for the emitter's method that takes it: `index`, `transpose` and `reshape` with
a static argument, `rows` with a count of scalar positions that are known to be in range, and last of all `gather` with
a count of index arrays. The operands that follow the array and the part are those positions and arrays.
"""

from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from funcgrad.core.lowering import Combine
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array, ArrayType, Shape

Path: TypeAlias = tuple[tuple[str, Any], ...]
INDEXED = "rows", "gather"


def _untransformed(*_: Any, **__: Any) -> NoReturn:
    raise AssertionError("the compiler's own primitives come after every transform")


def internal(name: str, forward: Any = _untransformed, **rules: Any) -> Primitive:
    return Primitive(name, forward, batch=_untransformed, registered=False, **rules)


def _read(x: Array, *indices: Array, path: Path, shape: Shape) -> Array:
    remaining = iter(indices)
    for kind, argument in path:
        if kind in INDEXED:
            x = x[tuple(next(remaining) for _ in range(argument))]
        else:
            x = x[argument] if kind == "index" else getattr(np, kind)(x, argument)
    return x


def _lower_write(e: Any, x: Any, part: Any, *indices: Any, path: Path, combine: Combine | None) -> Any:
    return e.write(x, part, path, indices, combine)


def _wrapped(m: Any, i: Any, size: Any) -> Any:
    return m.where(i < 0, i + size, i)


read = internal(
    "access.read",
    _read,
    shape=lambda x, *_, path, shape: ArrayType(shape, x.dtype),
    lower=lambda e, x, *indices, path, shape: e.read(x, path, indices),
)
write = internal("access.write", shape=lambda x, *_, **__: x, lower=_lower_write)
# An index that may be negative, as a position.
position = internal(
    "access.position",
    lambda i, size: np.where(i < 0, i + size, i)[()],
    shape=lambda i, size: i,
    vjps=(),
    lower=lambda e, i, size: e.map(_wrapped, i.dtype, i, size),
)


def has_indices(path: Sequence[tuple[str, Any]]) -> bool:
    return any(kind in INDEXED for kind, _ in path)
