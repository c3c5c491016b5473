"""Tracers, the traces that own them, and `bind`, which every operation goes through."""

import functools
import inspect
import itertools
import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

import numpy as np

from funcgrad.core import placement
from funcgrad.core.errors import (
    EscapedTracerError,
    FuncgradError,
    Source,
    TracingError,
    blame,
    dropped_by_scipy,
    warn_of_swallowed,
)
from funcgrad.core.inside_pandas import INFERRING, pandas_refusal, warn_of_objects
from funcgrad.core.nans import check_result, watching_nans
from funcgrad.core.scopes import Scope, Setting, running
from funcgrad.core.tracebacks import failing_source
from funcgrad.core.types import Array, ArrayType, Params, Shape, type_of

if TYPE_CHECKING:
    from funcgrad.core.primitive import Primitive

# A trace that starts later is nested deeper, so one counter orders the traces of every thread.
_levels = itertools.count()
_new = object.__new__
_capturing: ContextVar["Trace | None"] = ContextVar("capturing", default=None)
capturing_trace = _capturing.get
_seal: ContextVar[tuple[int, str]] = ContextVar("seal", default=(-1, ""))


class Trace(Scope):
    """One running transform. It interprets each operation whose innermost tracer is its own."""

    keeps_values: ClassVar[bool] = True  # whether a tracer's `value` is the value it stands for
    stages: ClassVar[bool] = False  # whether it records operations instead of running them
    runs_users_code = False  # once, in place of many steps, calls or examples. It then has a `gate` for prints
    undoes_writes = False  # whether writes into older arrays are followed, through `core/journal.py`
    quick = False  # whether operations on plain scalars and entries may skip `process`, for `transforms/scalars.py`
    loans: list[Any] | None = None  # of plain arrays for traced ones, if it can tell when one is written
    refusals: tuple[TracingError, ...] = ()  # that were raised while it was the innermost
    borrowed: Mapping[int, Callable[[], None] | None] = {}  # by id, how to give each array back to its object

    def __init__(self, name: str, function: Callable[..., Any] | None = None) -> None:
        self.name = name
        self.function = function
        self.level: float = next(_levels)

    def process(self, primitive: "Primitive", args: Sequence[Array], params: Params) -> Any:
        raise NotImplementedError

    def example(self, tracer: "Tracer") -> Array:
        """A plain value that the tracer could stand for, or None."""
        return example_of(tracer.value)

    def resolve(self, tracer: "Tracer", use: str, converts: bool = False) -> Array:
        """What an abstract tracer is bound to equal outside this trace, or else the tracer itself.

        `use` names what needs it. With `converts`, that would lose a derivative.
        """
        return tracer

    def __enter__(self) -> Self:
        running.set((*running.get(), self))
        return self

    def restore(self) -> None:
        if self in (traces := running.get()):
            running.set(traces[: traces.index(self)])
        for give_back in filter(None, vars(self).pop("borrowed", {}).values()):
            give_back()
        # Outranking every live trace makes an escaped tracer raise, at no cost to `bind`.
        self.level, self.quick = math.inf, False
        self.process = functools.partial(_refuse_escaped, self.name, self.function)  # type: ignore[method-assign]

    def succeeded(self) -> None:
        if self.refusals:
            if dropped := dropped_by_scipy(refusals := vars(self).pop("refusals")):
                raise dropped
            warn_of_swallowed(refusals)

    def failed(self, error: BaseException, traceback: Any) -> None:
        if (refusals := vars(self).pop("refusals", ())) and (outer := running.get()):
            outer[-1].refusals += refusals
        if type(error) in (ValueError, SystemError) and isinstance(error.__cause__, TracingError):
            # Compiled code hides our error, as NumPy does behind "setting an array element with a sequence".
            raise error.__cause__.with_traceback(traceback) from None
        if (refusal := dropped_by_scipy(refusals) or pandas_refusal(error, traceback)) is not None:
            raise refusal.with_traceback(traceback) from None
        if isinstance(error, Exception):
            blame(error, failing_source(traceback))
            if refusals and not isinstance(error, FuncgradError):
                error.add_note(f"A refusal came first, and may be the cause: {refusals[0]}")

    @property
    def finished(self) -> bool:
        return self.level == math.inf


def _refuse_escaped(transform: str, function: Callable[..., Any] | None, *_: object) -> NoReturn:
    code = getattr(function and inspect.unwrap(function), "__code__", None)
    where = f" of {code.co_name} ({Source(code.co_filename, code.co_firstlineno)})" if code else ""
    raise EscapedTracerError(
        f"a traced value was used after {transform}{where} had returned. It escaped through a global, an "
        "attribute, a list or an outer array. Return it from the function instead (with has_aux=True under "
        "grad, or in the carry or outputs of a loop)."
    )


class Tracer:
    """A mutable handle on an immutable traced value. `funcgrad.numpy` gives it an array's methods.

    `value` and `payload` belong to `owner`. A write rebinds the handle and raises its `version`; the
    `link` of a view brings it up to date with the array that it was taken from. `born` orders it among the traces.
    `rivals` is set only by `core/journal.py`.
    """

    __slots__ = ("_dtype", "_shape", "born", "link", "owner", "payload", "rivals", "value", "version")
    weak: ClassVar[bool] = False
    rivals: tuple[Any, ...]

    def __init__(self, trace: Trace, value: Array, payload: Any, shape: Shape, dtype: np.dtype) -> None:
        self.owner = trace
        self.value = value
        self.payload = payload
        self._shape = shape
        self._dtype = dtype
        self.link: Any = None
        self.version = 0
        self.born = next(_levels)

    def _refuse_assignment(self, _: object) -> NoReturn:
        raise TracingError("a traced array's shape and dtype cannot be assigned. Use x.reshape or x.astype.")

    shape: Any = property(operator.attrgetter("_shape"), _refuse_assignment)
    dtype: Any = property(operator.attrgetter("_dtype"), _refuse_assignment)

    def rebind(self, other: "Tracer | Array") -> None:
        self.owner, self.value, self.payload = other.owner, other.value, other.payload


class ArrayTracer(Tracer):
    """Stands for an ndarray."""

    __slots__ = ()
    # `isinstance` answers as it would for the value, or the user's code would take another branch.
    # But an external array's operators yield to a tracer only if that does not pass for a NumPy array.
    __class__ = property(
        lambda self: type(self) if placement.external_types and placement.handler.is_involved(self) else np.ndarray
    )


class ScalarTracer(Tracer):
    """Stands for a NumPy scalar. It is never written, so `s += 1` reaches no alias."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if sys._getframe(1).f_code.co_name in INFERRING:  # the only sign that pandas is storing it
            warn_of_objects()
        return type(self.dtype.type().item()) if self.weak else self.dtype.type


class WeakTracer(ScalarTracer):
    """Stands for a Python scalar."""

    __slots__ = ()
    weak = True


class Untraced(ArrayTracer):
    """A plain array that turns into an `ArrayTracer` when traced data is written into it.

    Until then it is no tracer to `bind`, and `funcgrad.numpy` hands primitives its contents.
    """

    __slots__ = ()
    __funcgrad_array__: Callable[[], Array]


TRACER_TYPES = frozenset({ArrayTracer, ScalarTracer, WeakTracer})


def tracer_on(trace: Trace, value: Array, payload: Any) -> Tracer:
    """A tracer of the same kind, shape and dtype as `value`."""
    kind = type(value)
    if kind is np.ndarray:
        return ArrayTracer(trace, value, payload, value.shape, value.dtype)
    if kind in TRACER_TYPES:
        return kind(trace, value, payload, value._shape, value._dtype)
    if issubclass(kind, np.generic):
        return ScalarTracer(trace, value, payload, (), value.dtype)
    return tracer_of_type(trace, value, payload, type_of(value))


def scalar_tracer(kind: type[ScalarTracer], trace: Trace, value: Array, payload: Any, dtype: np.dtype) -> Tracer:
    """`kind(trace, value, payload, (), dtype)` in half the time. Nothing writes a scalar, so its age does not count."""
    tracer = _new(kind)
    tracer.owner, tracer.value, tracer.payload = trace, value, payload
    tracer._shape, tracer._dtype, tracer.link = (), dtype, None
    tracer.version = tracer.born = 0
    return tracer


def tracer_of_type(trace: Trace, value: Array, payload: Any, of: ArrayType) -> Tracer:
    kind = ArrayTracer if of.shape else WeakTracer if of.weak else ScalarTracer
    return kind(trace, value, payload, of.shape, of.dtype)


def bind(primitive: "Primitive", args: Sequence[Array], params: Params) -> Any:
    """Hand an operation to the innermost trace among its arguments, or run it if there is none."""
    top = None
    for arg in args:
        if type(arg) in TRACER_TYPES:
            if arg.link is not None:
                arg.link.sync(arg)
            if top is None or arg.owner.level > top.level:
                top = arg.owner
    if top is None:
        out = primitive.forward(*args, **params)
        if watching_nans.get():
            check_result(primitive.label(params), args, out)
        return out
    capturer = _capturing.get()
    if capturer is not None and capturer.level > top.level:
        top = capturer
    return top.process(primitive, args, params)


def capturing(trace: Trace | None) -> Setting:
    """Send operations on outer tracers to `trace` too, so that none of a branch's work runs early."""
    return Setting(_capturing, trace)


def sealing(transform: str) -> Setting:
    """Refuse writes into the traced arrays that exist by now, for a block that runs once in place of many times."""
    return Setting(_seal, (next(_levels), transform))


def check_unsealed(root: Any) -> None:
    level, transform = _seal.get()
    if root.born < level:
        refuse_write(transform)


def refuse_write(transform: str) -> NoReturn:
    raise TracingError(
        f"the function wrote into a traced array that it closes over, which {transform} cannot follow. Pass the "
        "array in and return it (in a loop, as part of the carry), or write into a .copy() of it."
    )


def snapshot(x: Array) -> Array:
    """A handle on a tracer's present value, which later writes do not reach. Other values pass."""
    if type(x) not in TRACER_TYPES:
        return x.__funcgrad_array__().copy("K") if type(x) is Untraced else x
    if x.link is not None:
        x.link.sync(x)
    if x.owner.finished:
        x.owner.process()  # it raises
    kind: Any = type(x)
    return kind(x.owner, x.value, x.payload, x._shape, x._dtype)


def innermost(x: Array) -> Array:
    """The plain value under the differentiating traces, or the staged or batched tracer that hides it."""
    x = snapshot(x)
    while type(x) in TRACER_TYPES and x.owner.keeps_values:
        x = x.value
    return x


def is_traced(x: object) -> bool:
    return type(x) in TRACER_TYPES


def example_of(x: Array) -> Array:
    return x.owner.example(x) if type(x) in TRACER_TYPES else x
