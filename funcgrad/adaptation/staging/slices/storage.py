"""Where a lazy array's entries come from, an array or a formula, and the loops that go over them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from funcgrad.adaptation.staging import blocks, loops
from funcgrad.adaptation.staging.blocks import Scope
from funcgrad.adaptation.staging.sequences import INDEX, Counted
from funcgrad.adaptation.staging.slices import bounds
from funcgrad.adaptation.staging.slices.extents import Extent, is_one, offset, refuse
from funcgrad.adaptation.staging.state import root_of, value_of
from funcgrad.core.scopes import running
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import untraced
from funcgrad.ops.casts import cast, weaken
from funcgrad.ops.reuse import Box

At: TypeAlias = tuple[Array, ...]  # a position on each axis

_SHORT = 4  # a loop of up to this many steps is unrolled
_MAX_ROOM = 2**25  # entries of a temporary array


def fold(sizes: Sequence[Array], step: Callable[[Any, At], Any], carry: Any = None, written: Any = None) -> Any:
    """`carry = step(carry, at)` for each position in C order. The steps may write into the array `written`."""
    if not sizes:
        return step(carry, ())

    def body(k: Array) -> bool:
        nonlocal carry
        carry = fold(sizes[1:], lambda carry, at: step(carry, (k, *at)), carry, written)
        return True

    if is_traced(count := sizes[0]) or count > _SHORT:
        counted = Counted(np.int64(0), cast(count, INDEX), 1, lambda k: k)
        try:
            scope = Scope(lambda: (carry, written), lambda: carry, lambda: written)
            loops.stage(counted, True, body, scope, body)()
            return carry
        except loops.AllPlain:
            pass
    for k in range(count):
        body(k)
    return carry


def key_of(at: At) -> At:
    return tuple(weaken(k) if is_traced(k) else int(k) for k in at)


class Formula(NamedTuple):
    """Entries that are computed when they are read, from `operands` that no later write reaches."""

    function: Callable[..., Array]  # of a position, and then each operand's entry there
    operands: tuple["Window", ...]
    dtype: np.dtype
    extents: tuple[Extent, ...]
    hidden: tuple["Window", ...] = ()  # those that `function` reads by itself, anywhere


class Store:
    """What a lazy array and its views share. `source` is an array or a `Formula`."""

    def __init__(self, source: Any, original: Any = None) -> None:
        self.source, self.block = source, blocks.current.get()
        # Of a snapshot: the handle that it was taken from, and the value that that one's root had.
        self.original, self.root_value = original, None if original is None else value_of(root_of(original))

    def frozen(self) -> "Store":
        if type(source := self.source) is np.ndarray:  # a block writes into no plain array, unless it is on loan
            return Store(source if self.block and source.base is None else source.copy())
        if type(source) is Formula or untraced.is_untraced(source):
            return Store(value_of(source))
        return self if self.original is not None else Store(value_of(source), source)

    def entry(self, at: At) -> Array:
        if type(source := self.source) is Formula:
            return cast(source.function(at, *(x.entry(at) for x in source.operands)), source.dtype)
        if type(source) is np.ndarray and any(map(is_traced, at)):
            return untraced.looked_up(source, key_of(at))
        return source[key_of(at)]


class Stride(NamedTuple):
    """On one axis of a store, the positions `start + step * k` for `k` along the window's `axis`, or only `start`."""

    start: Array
    step: Array = 1
    axis: int | None = None

    def then(self, inner: "Stride") -> "Stride":
        return Stride(offset(self.start, self.step, inner.start), offset(0, self.step, inner.step), inner.axis)


class Window(NamedTuple):
    """A strided view of a store."""

    store: Store
    strides: tuple[Stride, ...]
    extents: tuple[Extent, ...]

    @classmethod
    def on(cls, source: Any, extents: Sequence[Extent] | None = None) -> "Window":
        if extents is None:
            extents = source.extents if type(source) is Formula else [Extent(n, n) for n in source.shape]
        return cls(Store(source), tuple(Stride(0, 1, axis) for axis in range(len(extents))), tuple(extents))

    @property
    def sizes(self) -> tuple[Array, ...]:
        return tuple(x.size for x in self.extents)

    @property
    def dtype(self) -> np.dtype:
        return self.store.source.dtype

    def located(self, at: At) -> At:
        return tuple(x.start if x.axis is None else offset(x.start, x.step, at[x.axis]) for x in self.strides)

    def entry(self, at: At) -> Array:
        return self.store.entry(self.located(at))

    def frozen(self) -> "Window":
        return self._replace(store=self.store.frozen())

    def viewed(self, strides: Sequence[Stride], extents: Sequence[Extent]) -> "Window":
        """The view that has one of these strides for each of this window's axes."""
        own = tuple(x if x.axis is None else x.then(strides[x.axis]) for x in self.strides)
        return Window(self.store, own, tuple(extents))

    def transposed(self, axes: Sequence[int]) -> "Window":
        return self.viewed([Stride(0, 1, axes.index(i)) for i in range(len(axes))], [self.extents[i] for i in axes])

    def stretched(self, extents: Sequence[Extent]) -> "Window":
        """Broadcast to extents that it is known to fit."""
        strides = []
        for axis, own in enumerate(self.extents, len(extents) - len(self.extents)):
            same = bounds.equal(own.size, extents[axis].size) or bounds.at_most(2, own.size)
            step = 1 if same or is_one(own) else cast(own.size != 1, INDEX)
            strides.append(Stride(0) if is_one(own) else Stride(0, step, axis))
        return self.viewed(strides, extents)


def _zeros(shape: Sequence[Any], dtype: np.dtype) -> Array:
    return untraced.adopted(Box(np.zeros(shape, dtype)))


def has_room(extents: Sequence[Extent]) -> bool:
    return math.prod(max(x.most, 1) for x in extents) <= _MAX_ROOM


def _room(extents: Sequence[Extent], dtype: np.dtype) -> Array:
    """An array that is large enough. It is made before the outermost loop, so a step pays only for what it uses."""
    if not has_room(extents):
        refuse("no good bound is known on the memory that it needs for")
    shape, traces = tuple(max(int(x.most), 1) for x in extents), running.get()
    outside = max(i for i, trace in enumerate(traces) if not trace.undoes_writes)
    if outside == len(traces) - 1 or (shared := blocks.temporaries.get()) is None:
        return _zeros(shape, dtype)
    block: Any = blocks.current.get()
    block.temporaries += 1  # nothing lazy outlives its block, so those that follow it can use the same numbers
    if (key := (traces[outside], block.temporaries, shape, dtype)) not in shared:
        room: Any = shared.setdefault(key, _zeros(shape, dtype))
        room.owner, room.born = traces[outside], traces[outside + 1].level - 0.5
    return shared[key]


def computed(extents: Sequence[Extent], dtype: np.dtype, entry: Callable[[At], Array]) -> Window:
    """A new array with these entries."""
    sizes = [x.size for x in extents]
    room = _room(extents, dtype) if any(map(is_traced, sizes)) else _zeros(sizes, dtype)
    fold(sizes, lambda _, at: room.__setitem__(key_of(at), entry(at)), written=room)
    return Window.on(room, extents)


def writable(store: Store) -> Array:
    """The array that holds a store's entries, which are computed now if they were a formula."""
    if type(formula := store.source) is Formula:
        if store.block is not blocks.current.get():
            refuse("an inner loop or branch is the first to write into")
        store.source = computed(formula.extents, formula.dtype, Store(formula).entry).store.source
    if type(store.source) is np.ndarray:
        refuse("it writes into a plain array through")
    return store.source
