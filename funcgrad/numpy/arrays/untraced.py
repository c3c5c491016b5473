"""Arrays that are made inside a transform, and stay plain until traced data is written into them.

An `Untraced` handle holds a real array as its `value`, and NumPy itself runs every operation on it. The first
traced write turns the handle into an `ArrayTracer` in place, so that its aliases see the write. Each of its
views follows when it is next used, by repeating on the tracer the call that made it.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np

from funcgrad.core import journal
from funcgrad.core.constants import fingerprint
from funcgrad.core.errors import ConversionError, TracingError
from funcgrad.core.scopes import running
from funcgrad.core.tracer import TRACER_TYPES, ArrayTracer, Tracer, Untraced, is_traced
from funcgrad.core.types import Array, Params
from funcgrad.numpy.arrays import indexing, views
from funcgrad.numpy.arrays.array_likes import is_lazy, is_pandas, pandas_support
from funcgrad.numpy.arrays.operands import READY, is_abstract, operand
from funcgrad.ops import masks, shapes
from funcgrad.ops.casts import attach
from funcgrad.ops.reuse import Box, other_references

_NUMBERS = {int, float, complex, bool, np.float64}
_SEQUENCES = list, tuple


class _Origin:
    """An `Untraced` handle's payload. For a view, `parent` is the viewed handle, and `retake` makes the view again."""

    def __init__(self, parent: Any = None, retake: Callable[[], Array] | None = None) -> None:
        self.parent, self.retake = parent, retake
        self.root: Any = parent if parent is None or parent.payload.root is None else parent.payload.root
        self.loans: WeakSet[_Loan] = WeakSet() if parent is None else parent.payload.loans
        self.frozen: tuple[Hashable, Any] = None, None


class _Loan:
    """The `.base` of a plain view of a handle. While it is alive, some plain alias would miss a traced write."""

    def __init__(self, handle: Tracer) -> None:
        self.array = handle.value
        if _is_older_than_block(handle):  # a write that the block does not see could not be undone
            self.array = self.array.view()
            self.array.flags.writeable = False
        self.__array_struct__ = self.array.__array_struct__
        handle.payload.loans.add(self)


def adopted(box: Box, holders: int = 0) -> Any:
    """The value in `box`, wrapped as an `Untraced` handle if it is a writable array that nothing else refers to.

    `holders` is the number of references to expect besides the box's. Any more would be an alias that misses a traced
    write, so the value is then returned as it is.
    """
    traces = running.get()
    if not traces or type(box.value) is not np.ndarray or other_references(box) != holders:
        return box.value
    x = box.value
    wanted = x.dtype.kind in "biufc" and x.flags.writeable
    private = x.base is None or (type(x.base) is np.ndarray and x.base.base is None and not other_references(x, "base"))
    return Untraced(traces[-1], x, _Origin(), x.shape, x.dtype) if wanted and private else x


def _become(handle: Tracer, tracer: Array) -> None:
    journal.save(handle)
    journal.set_class(handle, ArrayTracer)
    for slot in ("_dtype", "_shape", "link", "owner", "payload", "value", "version"):
        setattr(handle, slot, getattr(tracer, slot))


def is_untraced(x: Any) -> bool:
    """Whether `x` is a handle that is still plain. A view whose root has become traced is made a tracer here."""
    if type(x) is not Untraced:
        return False
    origin = x.payload
    if origin.root is None or type(origin.root) is Untraced:
        return True
    is_untraced(origin.parent)
    view = origin.retake()
    view = view[...] if view is origin.parent else view
    if type(view) is not ArrayTracer or view.link is None:
        raise TracingError("funcgrad cannot follow this view of an array that now holds traced data. Take it again.")
    _become(x, view)
    return False


def lend(x: Any) -> Any:
    """A plain view of a handle's memory. Any other value is returned as it is."""
    return np.asarray(_Loan(x)) if is_untraced(x) else x


def contents(x: Any) -> Any:
    """A read-only copy of a handle's array, which a trace can keep. Any other value is returned as it is."""
    if not is_untraced(x):
        return x
    key = fingerprint(x.value)
    if key != x.payload.frozen[0]:
        x.payload.frozen = key, x.value.copy("K")
        x.payload.frozen[1].flags.writeable = False
    return x.payload.frozen[1]


def as_constant(x: Any) -> Array:
    """`contents`, but as one number if all the entries are equal, as in `np.zeros(n)`, for a program to fill in."""
    entries = contents(x)
    first = entries.ravel()[:1]
    uniform = entries.size > 1 and entries.tobytes() == first.tobytes() * entries.size
    return masks.filled(entries.shape, first[0], entries.dtype) if uniform else entries


def _is_older_than_block(handle: Tracer) -> bool:
    """Whether a loop or a branch is being staged that began after this array was made."""
    return (current := journal.journal.get()) is not None and current.is_outer(root_of(handle))


def obstacle(root: Tracer) -> str | None:
    """Why an array cannot start to hold traced data, if it cannot."""
    if root.owner.finished:
        return "it outlived the transform that made it. Write into a .copy() of it"
    for trace in running.get():
        if trace.level > root.owner.level and not trace.keeps_values and not trace.undoes_writes:
            return f"it was made outside {trace.name}. Pass it in and return it (in a loop, as part of the carry)"
    if root.payload.loans:
        return "a plain view of it is still in use, and would miss the write. Hand out a .copy() instead"
    return None


def root_of(handle: Tracer | Array) -> Any:
    return handle if handle.payload.root is None else handle.payload.root


def promote(handle: Tracer | Array, anchor: Tracer) -> None:
    """Turn a handle into a tracer of whatever traces `anchor`."""
    root, block = root_of(handle), journal.journal.get()
    first = as_constant(root) if is_abstract(anchor) else contents(root)
    # Within a block, the anchor's own computation need not be kept for this.
    tracer = views.as_array(attach(first, block.trace.gate() if block and block.trace is running.get()[-1] else anchor))
    if why := obstacle(root) if is_traced(tracer) else f"it has dtype {root.dtype}. Make it an array of floats":
        raise ConversionError(f"a traced value cannot be written into this array, because {why}.")
    _become(root, tracer)
    is_untraced(handle)


def _may_hold_arrays(x: Any) -> bool:
    return issubclass(type(x), _SEQUENCES) and not _NUMBERS.issuperset(map(type, x))


def first_traced(items: Iterable[Any]) -> Any:
    """The first tracer in some nested lists, tuples and pandas objects, or None."""
    for x in items:
        if type(x) in TRACER_TYPES or (type(x) is Untraced and not is_untraced(x)):
            return x
        if type(x) in READY:
            continue
        if _may_hold_arrays(x) and (found := first_traced(x)) is not None:
            return found
        if is_lazy(x) and (found := x.__funcgrad_anchor__()) is not None:
            return found
        if is_pandas(type(x)) and (found := pandas_support().first_tracer(x)) is not None:
            return found
    return None


def substituted(replace: Callable[[Any], Any], x: Any) -> Any:
    """Nested lists, tuples and dicts, with `replace` applied to each handle."""
    if type(x) in _SEQUENCES and _may_hold_arrays(x):
        return type(x)([substituted(replace, item) for item in x])
    if type(x) is dict:
        return {key: substituted(replace, item) for key, item in x.items()}
    return replace(x) if type(x) is Untraced else x


def looked_up(table: Array, key: Any) -> Array:
    """`table[key]` for a traced key. A row of a plain table is read-only, since a write could not reach the table."""
    if is_untraced(table) and obstacle(root_of(table)) is None:
        promote(table, first_traced([key]))
        return table[key]
    out = indexing.getitem(operand(table), key)
    scalar_key = not any(type(item) is ArrayTracer for item in (key if type(key) is tuple else [key]))
    return views.view_of(out, shapes.broadcast, shape=out.shape) if scalar_key and out.shape else out


def apply(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Params,
    writes_first: bool = False,
    on_traced: Callable[..., Any] | None = None,
) -> Any:
    """Call one of NumPy's operations on handles, or `on_traced` in its place if an argument is traced."""
    anchor = first_traced([*args, *kwargs.values()])
    on_traced = on_traced or function
    out = kwargs.get("out")
    targets = [*args[:writes_first], *(out if type(out) is tuple else [out])]
    if anchor is None and (block := journal.journal.get()):
        if np.ndarray in map(type, targets):
            raise journal.Unstageable("it writes into a plain array")
        if any(type(x) is Untraced and _is_older_than_block(x) for x in targets):
            anchor = block.trace.gate()  # the write happens only if the block runs
    if anchor is None:
        if journal.rolling.get():
            for target in filter(is_untraced, targets):
                journal.spoil_rivals(root_of(target))
        return _apply_plainly(function, args, kwargs, lambda: on_traced(*args, **kwargs))
    for target in targets:
        if is_untraced(target):
            promote(target, anchor)
    result = Box(on_traced(*substituted(contents, tuple(args)), **substituted(contents, kwargs)))
    viewed = [x for x in args if type(result.value) in _SEQUENCES and _is_viewed(x, result.value)]
    for handle in viewed:  # by np.broadcast_arrays or its kin, and a view of a copy would miss later writes
        if handle.dtype.kind in "biu" and not is_abstract(anchor):  # it cannot become traced
            args = [lend(x) if x is handle else x for x in args]
        elif is_untraced(handle):
            promote(handle, anchor)
    return apply(function, args, kwargs, writes_first, on_traced) if viewed else adopted(result)


def _is_viewed(x: Any, results: Iterable[Any]) -> bool:
    return is_untraced(x) and any(type(y) is np.ndarray and np.may_share_memory(y, contents(x)) for y in results)


def _apply_plainly(function: Callable[..., Any], args: Sequence[Any], kwargs: Params, again: Callable[[], Any]) -> Any:
    """`again` repeats the call once a handle among its arguments has become a tracer."""
    lent: dict[int, tuple[Tracer, _Loan, np.ndarray]] = {}

    def lend_once(handle: Tracer) -> np.ndarray:
        if id(handle) not in lent:
            lent[id(handle)] = handle, (loan := _Loan(handle)), np.asarray(loan)
        return lent[id(handle)][2]

    def wrapped(box: Box, position: int | None) -> Any:
        for handle, loan, plain in lent.values() if type(box.value) is np.ndarray else ():
            if box.value is plain:
                return handle
            if box.value.base is plain and box.value.dtype.kind in "biufc":
                handle.payload.loans.discard(loan)  # this view follows a traced write
                origin = _Origin(handle, again if position is None else lambda: again()[position])
                return Untraced(handle.owner, box.value, origin, box.value.shape, box.value.dtype)
        return adopted(box)

    result = Box(function(*substituted(lend_once, tuple(args)), **substituted(lend_once, kwargs)))
    kind = type(result.value)
    if kind not in _SEQUENCES or not any(type(x) is np.ndarray for x in result.value):
        return wrapped(result, None)
    boxes = [*map(Box, result.value)]
    del result
    return kind([wrapped(box, i) for i, box in enumerate(boxes)])
