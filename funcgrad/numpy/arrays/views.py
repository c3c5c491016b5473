"""Mutation. A write rebinds a handle, and a view passes writes on to the array it was taken from."""

import dis
import math
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from funcgrad.core.errors import ConversionError, TracingError
from funcgrad.core.journal import before_write
from funcgrad.core.origins import origin
from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import (
    ArrayTracer,
    ScalarTracer,
    Tracer,
    bind,
    capturing,
    innermost,
    is_traced,
    snapshot,
)
from funcgrad.core.types import Array, Params, Shape
from funcgrad.ops import indexing, reuse, shapes
from funcgrad.ops.windows import windows

_WRITE_THROUGH = indexing.getitem, shapes.transpose, shapes.reshape
_MAX_CHAIN = 8  # the longest chain of views of views. Past that, one gather from the root is cheaper


class View:
    """A view's link: its value is `primitive(parent, *arrays, **params)`, computed again after a write to `root`."""

    __slots__ = ("arrays", "layout", "params", "parent", "primitive", "root")

    def __init__(self, parent: Any, primitive: Primitive, arrays: Sequence[Array], params: Params) -> None:
        self.parent = parent
        self.primitive = primitive
        self.arrays = arrays
        self.params = params
        self.root: Tracer = parent if parent.link is None else parent.link.root
        self.layout: np.ndarray | None = None  # its strides, if `_shorten_chain` has replaced its link

    def sync(self, view: Tracer) -> None:
        if view.version == self.root.version:
            return
        _shorten_chain(view)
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


def chain(x: Tracer) -> list[Tracer]:
    """The views that lead from `x`'s root to `x`, without the root."""
    views = []
    while x.link is not None:
        views.append(x)
        x = x.link.parent
    return views[::-1]


def is_writable(x: Any) -> bool:
    return not any(view.link.primitive in (shapes.broadcast, windows) for view in chain(x))


def positions(x: Tracer) -> Array:
    """Where each entry of `x` is in its raveled root."""
    shape = (x.link.root if x.link else x).shape
    found = np.arange(math.prod(shape)).reshape(shape)
    for view in chain(x):
        if view.link.primitive in (*_WRITE_THROUGH, shapes.broadcast, windows):
            found = view.link.primitive(found, *view.link.arrays, **view.link.params)
    return found


def _shorten_chain(x: Tracer) -> None:
    """Link some of the views that lead to `x` straight to the root, so that a write need not pass through all."""
    views = chain(x)
    if len(views) <= _MAX_CHAIN or any(view.link.primitive not in _WRITE_THROUGH for view in views):
        return
    with capturing(None):
        flat = view_of(x.link.root, shapes.reshape, shape=(x.link.root.size,))
        for view in views[_MAX_CHAIN - 1 :: _MAX_CHAIN]:
            link = View(flat, indexing.getitem, [positions(view)], {"index": ()})
            link.layout = memory_layout(view, lasting=True)
            view.link = link


def _read(part: Array, parent: Array) -> Array:
    """`part`, copied if it is a small part of a large `parent`, so that the next write to `parent` can be in place."""
    size = math.prod(parent.shape)
    return (
        reuse.detached(part) if is_traced(part) and size > reuse.SMALL and 2 * math.prod(part.shape) <= size else part
    )


def rewritten(writer: Primitive, x: Array, *args: Array, **params: Any) -> Array:
    """The result of a write that is about to replace `x`'s value, made in that value's memory if possible."""
    if x.link is None and not any(arg is x for arg in args):
        before_write(x)
        return reuse.giving_up(x, x.shape, writer, x, *args, **params)
    return writer(x, *args, **params)


def linked(out: Array, parent: Array, primitive: Primitive, arrays: Sequence[Array], params: Params) -> Array:
    if type(parent) is ArrayTracer:
        if primitive is shapes.reshape and parent.link and parent.link.primitive is primitive:
            parent = parent.link.parent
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
    """A scalar tracer as a writable 0-d array. Staging makes every 0-d result a scalar, even where NumPy does not."""
    if type(x) is ArrayTracer or not is_traced(x):
        return x
    return ArrayTracer(x.owner, x.value, x.payload, x.shape, x.dtype)


def memory_layout(x: Array, lasting: bool = False) -> np.ndarray:
    """A plain array with the strides that `x` would have in NumPy. Staged and batched arrays start in C order.

    With `lasting`, the result does not keep `x`'s memory alive.
    """
    if not is_traced(x):
        return np.asarray(x)
    links = []
    while x.link is not None and x.link.layout is None:
        links.append(x.link)
        x = x.link.parent
    layout = innermost(x) if x.link is None else x.link.layout
    layout = np.empty(x.shape, bool) if is_traced(layout) else np.asarray(layout)
    # A traced copy may still hold its original's strided array, whereas NumPy's copy would be contiguous.
    if x.link is None and (lasting or not layout.flags.forc):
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
    """A copy with its axes in this order in memory (C's by default). The order decides which reshapes are views."""
    if type(x) is np.ndarray and order is None:
        return x if x.base is None and x.flags.c_contiguous else x.copy()
    if len(x.shape) < 2:
        return snapshot(x)
    if order is not None and order != tuple(range(x.ndim)):
        inner = laid_out(shapes.transpose(x, axes=order))
        return view_of(inner, shapes.transpose, axes=shapes.inverse_permutation(order))
    x = snapshot(x)
    return x if memory_layout(x).flags.c_contiguous else shapes.contiguous(x)


def write(target: Any, new: Array) -> None:
    """Give `target`, and so each of its aliases, a new value of the same shape and dtype."""
    before_write(target if target.link is None else target.link.root)
    if target.link is not None:
        _shorten_chain(target)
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


def refuse_shuffling() -> None:
    """Raise if NumPy's `shuffle` is assigning one row to another. It would swap views, and so duplicate rows."""
    frame = sys._getframe(1)
    while frame.f_back and origin(frame.f_globals).package == "funcgrad":
        frame = frame.f_back
    code = frame.f_code
    if "shuffle" in (*code.co_names, *code.co_varnames, *code.co_freevars):
        running = [op.opname for op in dis.get_instructions(code) if op.offset <= frame.f_lasti][-1]
        if "CALL" in running:
            raise TracingError("shuffle cannot swap the rows of this array. Write x = x[rng.permutation(len(x))].")
