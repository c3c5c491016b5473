"""Tangents and cotangents that know which of their entries are discarded.

A discarded entry is a structural zero. It differs from an entry that happens to be 0: only the first
may cancel an `inf` or a NaN. A derivative is None (zero throughout), an array, or a `Masked`.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, ArrayType, Params, Shape, shape_of


class Masked:
    """`value` where `mask` is true, and exactly 0 elsewhere. `clean` says that `value` holds those zeros."""

    __slots__ = ("clean", "mask", "value")

    def __init__(self, value: Array, mask: Array, clean: bool = False) -> None:
        self.value = value
        self.mask = mask  # broadcasts to the value's shape
        self.clean = clean

    @property
    def shape(self) -> Shape:
        return shape_of(self.value)

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype


Nonzero: TypeAlias = Array | Masked
Derivative: TypeAlias = Nonzero | None


def masked(value: Array, mask: Array, clean: bool = False) -> Derivative:
    """A `Masked`, or the bare value if the mask is known to discard nothing."""
    return value if not is_traced(mask) and np.count_nonzero(mask) == np.size(mask) else Masked(value, mask, clean)


def filled(shape: Shape, value: Any, dtype: np.dtype) -> np.ndarray:
    """A read-only constant array that takes no memory, and that staging sees as one number."""
    return np.ndarray(shape, dtype, np.array(value, dtype).tobytes(), strides=(0,) * len(shape))


def zeros(of: Any) -> np.ndarray:
    return filled(of.shape, 0, of.dtype)


def dense(d: Derivative, of: Any = None) -> Array:
    """A derivative as an array. `of` gives the shape and dtype of one that may be None."""
    if type(d) is not Masked:
        return zeros(of) if d is None else d
    if not d.clean:
        d.value, d.clean = np.where(d.mask, d.value, 0), True
    return d.value


def full_mask(d: Derivative, shape: Shape) -> Array:
    if type(d) is not Masked:
        return filled(shape, d is not None, np.dtype(bool))
    return d.mask if shape_of(d.mask) == shape else np.broadcast_to(d.mask, shape)


def restrict(d: Derivative, mask: Array) -> Derivative:
    """`d`, with the entries outside `mask` discarded too."""
    if d is None:
        return None
    return masked(d.value, d.mask & mask) if type(d) is Masked else masked(d, mask)


def add(a: Derivative, b: Derivative) -> Derivative:
    if a is None or b is None:
        return b if a is None else a
    total = dense(a) + dense(b)
    return masked(total, a.mask | b.mask, clean=True) if type(a) is type(b) is Masked else total


def pointwise(rule: Callable[..., Any], d: Derivative, saved: Sequence[Array], params: Params) -> Derivative:
    """Apply an elementwise rule. The mask is carried past it, to be applied last."""
    if type(d) is not Masked:
        return rule(d, *saved, **params)
    out = rule(d.value, *saved, **params)
    if out is d.value:
        return d
    if out is None or type(out) is Masked:
        return restrict(out, d.mask)
    return Masked(out, d.mask)


def spread(d: Derivative, shape: Shape) -> Derivative:
    """`d`, broadcast."""
    if d is None or d.shape == shape:
        return d
    if type(d) is Masked:
        return Masked(np.broadcast_to(d.value, shape), d.mask, d.clean)
    return np.broadcast_to(d, shape)  # type: ignore[arg-type]


def moved(move: Callable[[Array], Array], d: Derivative) -> Any:
    """Apply a map that only copies, drops or sums entries. On booleans, the same map moves the mask."""
    if type(d) is not Masked:
        return move(d)
    return masked(move(dense(d)), move(full_mask(d, d.shape)), clean=True)


def joined(join: Callable[..., Array], ds: Sequence[Derivative], types: Sequence[ArrayType]) -> Derivative:
    """Like `moved`, for a map of several arrays. A derivative of None is discarded throughout."""
    value = join(*map(dense, ds, types))
    if not any(d is None or type(d) is Masked for d in ds):
        return value
    return masked(value, join(*(full_mask(d, of.shape) for d, of in zip(ds, types, strict=True))), clean=True)


def parted(part: Callable[[Array], Sequence[Array]], d: Derivative) -> Sequence[Derivative]:
    """Like `moved`, for a map with several results."""
    if type(d) is not Masked:
        return part(d)
    masks = part(full_mask(d, d.shape))
    return [masked(value, mask, clean=True) for value, mask in zip(part(dense(d)), masks, strict=True)]
