"""Mutation. A write rebinds a handle, and a view passes writes on to the array it was taken from."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from funcgrad.core.errors import ConversionError, TracingError
from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import (
    ArrayTracer,
    ScalarTracer,
    Tracer,
    bind,
    capturing,
    check_writable,
    innermost,
    is_traced,
    snapshot,
)
from funcgrad.core.types import Array, Params, Shape
from funcgrad.ops import indexing, reuse, shapes


class View:
    """Says that a handle is `primitive(parent, *arrays, **params)`, whatever has been written to `root`."""

    __slots__ = ("arrays", "params", "parent", "primitive", "root")

    def __init__(self, parent: Tracer, primitive: Primitive, arrays: Sequence[Array], params: Params) -> None:
        self.parent = parent
        self.primitive = primitive
        self.arrays = arrays
        self.params = params
        self.root: Tracer = parent if parent.link is None else parent.link.root

    def sync(self, view: Tracer) -> None:
        if view.version == self.root.version:
            return
        stale = []
        while view.version != self.root.version:
            stale.append(view)
            view = view.link.parent
        with capturing(None):  # the view outlives the branch that happens to read it first
            for view in reversed(stale):
                link = view.link
                view.rebind(_read(link.primitive(link.parent, *link.arrays, **link.params), link.parent))
                view.version = self.root.version

    def updated_parent(self, new: Array) -> Array:
        """The parent's value once the view holds `new`."""
        if self.primitive is indexing.getitem:
            return rewritten(indexing.setitem, self.parent, new, *self.arrays, **self.params)
        if self.primitive is shapes.transpose:
            return shapes.transpose(new, axes=shapes.inverse_permutation(self.params["axes"]))
        if self.primitive is shapes.reshape:
            return shapes.reshape(new, shape=self.parent.shape)
        if self.primitive is shapes.broadcast:
            raise ValueError("assignment destination is read-only, as broadcasts and diagonals are. Copy it first.")
        raise TracingError("funcgrad cannot follow a write into the real part of a complex array. Build a new array.")


def _read(part: Array, parent: Array) -> Array:
    """A small part of an array that has been written to is copied, so that the next write need not copy the array."""
    size = math.prod(parent.shape)
    return (
        reuse.detached(part) if is_traced(part) and size > reuse.SMALL and 2 * math.prod(part.shape) <= size else part
    )


def rewritten(writer: Primitive, x: Array, *args: Array, **params: Any) -> Array:
    """The result of a write that is about to replace `x`'s value, made in that value's memory if possible."""
    if x.link is None and not any(arg is x for arg in args):
        check_writable(x)
        return reuse.giving_up(x, x.shape, writer, x, *args, **params)
    return writer(x, *args, **params)


def linked(out: Array, parent: Array, primitive: Primitive, arrays: Sequence[Array], params: Params) -> Array:
    if type(parent) is ArrayTracer:
        if parent.version:
            out = _read(out, parent)
        if type(out) is ArrayTracer:
            out.link, out.version = View(parent, primitive, arrays, params), parent.version
    return out


def view_of(parent: Array, primitive: Primitive, **params: Any) -> Array:
    out = bind(primitive, (parent,), params)
    if type(parent) is ScalarTracer and not out.shape and primitive is not shapes.broadcast:
        return parent  # a scalar's transpose is a scalar
    return linked(as_array(out), parent, primitive, (), params)


def as_array(x: Array) -> Array:
    """A new 0-d result as the writable array that NumPy gives, where staging takes it for a scalar."""
    if type(x) is ArrayTracer or not is_traced(x):
        return x
    return ArrayTracer(x.owner, x.value, x.payload, x.shape, x.dtype)


def memory_layout(x: Array) -> np.ndarray:
    """A plain array with the strides that `x` has in NumPy. Staged and batched arrays start in C order."""
    if not is_traced(x):
        return np.asarray(x)
    links = []
    while x.link is not None:
        links.append(x.link)
        x = x.link.parent
    layout = innermost(x)
    layout = np.empty(x.shape, bool) if is_traced(layout) else np.asarray(layout)
    if not layout.flags.forc:  # a copy may share a strided value with its original, but NumPy's has no gaps
        layout = np.empty_like(layout, bool, "C" if 0 in layout.strides else "K")
    for link in reversed(links):
        layout = link.primitive.forward(layout, *(0 if is_traced(i) else i for i in link.arrays), **link.params)
    return layout


def axis_order(x: Array) -> Shape:
    """The axes of `x` as they lie in memory, outermost first."""
    layout = memory_layout(x)
    axes = range(layout.ndim)
    if layout.flags.c_contiguous or 0 in layout.strides:
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: -abs(layout.strides[axis])))


def laid_out(x: Array, order: Shape | None = None) -> Array:
    """A copy with its axes in this order in memory (C's by default), which decides what is a view of it."""
    if type(x) is np.ndarray and order is None:
        return x if x.base is None and x.flags.c_contiguous else x.copy()
    if len(x.shape) < 2:
        return snapshot(x)
    if order is not None and order != tuple(range(x.ndim)):
        inner = laid_out(shapes.transpose(x, axes=order))
        return view_of(inner, shapes.transpose, axes=shapes.inverse_permutation(order))
    x = snapshot(x)
    return x if memory_layout(x).flags.c_contiguous else shapes.contiguous(x)


def write(target: Tracer, new: Array) -> None:
    """Give `target`, and so each of its aliases, a new value of the same shape and dtype."""
    check_writable(target if target.link is None else target.link.root)
    while target.link is not None:
        target, new = target.link.parent, target.link.updated_parent(new)
    new = snapshot(new)
    if len(target.shape) > 1 and (order := axis_order(target)) != axis_order(new):
        new = snapshot(laid_out(new, order))
    target.rebind(new)
    target.version += 1


def refuse_plain_target() -> NoReturn:
    raise ConversionError(
        "a traced value cannot be written into a plain NumPy array, where its derivative would be lost. Wrap the "
        "function in fg.adapt(f), use `import funcgrad.numpy as np`, or create the array from a traced one, as in "
        "np.zeros_like(x, shape=...)."
    )
