"""NumPy's indexing and assignment, on windows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from funcgrad.adaptation.staging.slices import bounds, extents, storage
from funcgrad.adaptation.staging.slices.extents import Extent, refuse
from funcgrad.adaptation.staging.slices.storage import At, Formula, Stride, Window
from funcgrad.adaptation.staging.state import root_of, value_of
from funcgrad.core.types import Array
from funcgrad.ops.casts import cast

_ALL = slice(None)


class Selection(NamedTuple):
    """What a key selects: a view, with `indices` on those of its axes that index arrays are for."""

    view: Window
    indices: dict[int, Window]  # each has the selection's extents
    axes: dict[int, int]  # for each other axis of the view, the selection's
    extents: tuple[Extent, ...]

    def located(self, at: At) -> At:
        return tuple(
            self._position(i, at) if i in self.indices else at[self.axes[i]] for i in range(len(self.view.extents))
        )

    def _position(self, axis: int, at: At) -> Array:
        return extents.position(extents.integer(self.indices[axis].entry(at)), self.view.sizes[axis])


def _basic(x: Window, items: Sequence[Any]) -> Window:
    strides: list[Stride] = []
    found: list[Extent] = []
    for item in items:
        if item is None:
            found.append(Extent(1, 1))
        elif type(item) is slice:
            start, step, extent = extents.sliced(item, x.extents[len(strides)])
            strides.append(Stride(start, step, len(found)))
            found.append(extent)
        else:
            strides.append(Stride(extents.position(extents.integer(item), x.sizes[len(strides)])))
    return x.viewed(strides, found)


def select(x: Window, key: Sequence[Any]) -> Selection:
    """The key's arrays are windows."""
    spare = len(x.extents) - sum(item is not None and item is not Ellipsis for item in key)
    ellipses = [i for i, item in enumerate(key) if item is Ellipsis]
    if any(type(item) is bool or getattr(item, "dtype", None) == np.bool for item in key):
        refuse("a mask indexes")
    if spare < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices, or more than one ellipsis, for an array with {len(x.extents)} axes")
    if any(type(item) is float or getattr(item, "dtype", np.dtype(int)).kind not in "iu" for item in key):
        raise IndexError("only integers, slices, ellipsis, None and integer or boolean arrays are valid indices")
    gap = ellipses[0] if ellipses else len(key)
    items = [*key[:gap], *[_ALL] * spare, *key[gap + 1 :]]
    view = _basic(x, [_ALL if type(item) is Window else item for item in items])
    kept = [item for item in items if item is None or type(item) in (slice, Window)]
    arrays = {axis: item.frozen() for axis, item in enumerate(kept) if type(item) is Window}
    others = [axis for axis in range(len(kept)) if axis not in arrays]
    if not arrays:
        return Selection(view, {}, {axis: axis for axis in others}, view.extents)
    # NumPy puts the index's axes where the arrays stood if they stood together, and first otherwise.
    places = [i for i, item in enumerate(key) if item is not None and item is not Ellipsis and type(item) is not slice]
    before = min(arrays) if places[-1] - places[0] < len(places) else 0
    common = extents.broadcast([index.extents for index in arrays.values()], IndexError)
    rest = [view.extents[axis] for axis in others]
    shape = *rest[:before], *common, *rest[before:]
    moved = [Stride(0, 1, before + i) for i in range(len(common))]
    indices = {axis: index.stretched(common).viewed(moved, shape) for axis, index in arrays.items()}
    return Selection(view, indices, {axis: i + len(common) * (i >= before) for i, axis in enumerate(others)}, shape)


def read(selection: Selection) -> Window:
    if not selection.indices:
        return selection.view
    selection = selection._replace(view=(view := selection.view.frozen()))
    hidden = view, *selection.indices.values()
    return Window.on(Formula(lambda at: view.entry(selection.located(at)), (), view.dtype, selection.extents, hidden))


def leaves(x: Window, anywhere: bool = False) -> Iterator[tuple[Window, bool]]:
    """The windows on arrays that `x` reads, each with whether it may be read at other positions than `x` is."""
    if type(formula := x.store.source) is not Formula:
        yield x, anywhere
        return
    for operand in formula.operands:
        yield from leaves(operand if anywhere else operand.viewed(x.strides, x.extents), anywhere)
    for operand in formula.hidden:
        yield from leaves(operand, True)


def _same(a: Stride, b: Stride) -> bool:
    return a.axis == b.axis and bounds.equal(a.start, b.start) and (a.axis is None or bounds.equal(a.step, b.step))


def _ends(x: Window, stride: Stride) -> list[Array]:
    if stride.axis is None:
        return [stride.start]
    return [stride.start, extents.offset(stride.start, stride.step, x.sizes[stride.axis] - 1)]


def _is_read_before_written(source: Window, target: Window) -> bool:
    """Of two windows on one array, whether they are apart, or each entry that they share is at one position in both."""
    pairs = [*zip(source.strides, target.strides, strict=True)]
    if all(b.axis is None or _same(a, b) for a, b in pairs):
        return True
    for a, b in pairs:
        gaps = [bounds.difference(x, y) for x in _ends(source, a) for y in _ends(target, b)]
        if all(low > 0 for low, _ in gaps) or all(high < 0 for _, high in gaps):
            return True
    return False


def _is_current(x: Window, root: Any) -> bool:
    """Whether `x` is on a snapshot of `root`, or of a view of it, as it is now."""
    if x.store.original is None or root_of(x.store.original) is not root:
        return False
    then: Any = x.store.root_value
    return then.owner is root.owner and then.payload is root.payload and then.value is root.value


def _fitted(value: Window, shape: Sequence[Extent]) -> Window:
    message = "could not broadcast the value into the shape of the target"
    extra = max(len(value.extents) - len(shape), 0)
    for size in value.sizes[:extra]:
        extents.require_equal(size, 1, message)
    value = value.viewed(
        [Stride(0) if i < extra else Stride(0, 1, i - extra) for i in range(len(value.extents))], value.extents[extra:]
    )
    for own, wanted in zip(value.extents[::-1], shape[::-1], strict=False):
        if not extents.is_one(own) and not bounds.equal(own.size, wanted.size):
            extents.require((own.size == wanted.size) | (own.size == 1), ValueError, message)
    return value.stretched(shape)


def is_same_view(a: Window, b: Window) -> bool:
    same = a.store.source is b.store.source and len(a.extents) == len(b.extents)
    return same and all(map(_same, a.strides, b.strides)) and all(map(bounds.equal, a.sizes, b.sizes))


def write(selection: Selection, value: Window, combine: Callable[[Array, Array], Array] | None = None) -> None:
    """Assign as if all of `value` were read first. With `combine`, as `ufunc.at` does."""
    target, shape = selection.view, selection.extents
    if not selection.indices and not combine and is_same_view(target, value):  # the end of `x[k:] += y`
        return
    value, array = _fitted(value.frozen(), shape), storage.writable(target.store)
    own = [(x, anywhere) for x, anywhere in leaves(value) if _is_current(x, root_of(array))]
    direct = not selection.indices and all(
        not anywhere and x.store.original is array and _is_read_before_written(x, target) for x, anywhere in own
    )
    if own and not direct:
        value, own = storage.computed(shape, value.dtype, value.entry), []

    def step(_: None, at: At) -> None:
        key, new = storage.key_of(target.located(selection.located(at))), value.entry(at)
        array[key] = cast(combine(array[key], new) if combine else new, array.dtype)

    # A snapshot that is read while its array is written would make the program copy the whole array.
    snapshots = {x.store: value_of(x.store.source) for x, _ in own}
    try:
        for store in snapshots:
            store.source = array
        storage.fold([x.size for x in shape], step, written=array)
    finally:
        for store, snapshot in snapshots.items():
            store.source = snapshot
