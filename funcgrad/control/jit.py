"""`jit`: stage a function once for each kind of arguments, and run its graph as native code."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import numpy as np

from funcgrad.control import backend, bodies
from funcgrad.control.calls import call_primitive, interpret
from funcgrad.control.retracing import Retracing
from funcgrad.control.reversal import reversal
from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError, TracingError
from funcgrad.core.graph import Graph, hashable, muted
from funcgrad.core.nans import explaining
from funcgrad.core.primitive import Primitive
from funcgrad.core.scopes import running
from funcgrad.core.signatures import inner_types, signature
from funcgrad.core.tracer import TRACER_TYPES, innermost, is_traced
from funcgrad.core.types import Array, Params, shape_and_dtype, type_of
from funcgrad.numpy.arrays.array_likes import is_pandas
from funcgrad.numpy.arrays.views import as_array
from funcgrad.ops.casts import strong
from funcgrad.ops.families import types_of
from funcgrad.transforms import boundary, writes
from funcgrad.transforms.effects import Run
from funcgrad.transforms.public import public
from funcgrad.transforms.staging import Stage
from funcgrad.transforms.wrappers import Wrapper, wraps
from funcgrad.watching.observer import listening, observers

P = ParamSpec("P")
T = TypeVar("T")

_MAX_TRACES = 64  # the most traces that one function caches
_ONLY_ARRAYS = {np.ndarray}
_USUAL = {np.ndarray, np.float64, np.float32, np.int64, float, int}


def _kind(x: Array) -> Any:
    return (x.shape, x.dtype) if type(x) is np.ndarray else type_of(x) if type(x) in TRACER_TYPES else type(x)


def _runner(body: Graph, **counts: int) -> backend.Runner:
    return backend.Runner(jit_p, body=body)


def _linearize(wanted: Sequence[bool], keep: Any, *args: Array, body: Graph) -> Any:
    """Differentiate a call as a scan of one step, all of whose arguments are xs."""
    return reversal(body, tuple(wanted), 0, 0, 0, (_runner, _runner)).linearize(wanted, keep, args)


jit_p: Primitive = call_primitive(
    "jit",
    lambda *args, **params: backend.run(jit_p, interpret, args, params),
    _linearize,
    lambda e, *operands, body: e.inline(body, operands),
)


def _repeats(body: bodies.Body) -> bool:
    """Whether a trace can be reused. One that closes over a traced value is valid for this call only."""
    return not any(map(is_traced, body.consts))


class Traced:
    """One immutable trace of the function, with the watches on outside state that say when it is still valid."""

    def __init__(self, run: Run[bodies.Body], leaves: Sequence[Array]) -> None:
        body = run.result
        self.graph, self.out_def, self.written = body.graph, body.out_def, body.written
        copy = True if run.second else None  # a later trace may overwrite a workspace that this one has filled
        self.consts = [x if is_traced(x) else np.asarray(x, order="C", copy=copy) for x in body.consts]
        self.prints = body.graph.effects
        self.watches = run.watches() if _repeats(body) and not muted.get() else []
        self.runner = _runner(body.graph)
        self.run = self._on_tracers if any(map(is_traced, [*self.consts, *leaves])) else self.runner
        if any(of.weak for of in types_of(leaves)) and self.run is self.runner:
            self.run = lambda args: self.runner([*map(strong, args)])

    def holds(self) -> bool:
        if self.prints and any(trace.runs_users_code for trace in running.get()):
            return False  # retrace, so that its `debug.print` calls are tied to the enclosing transforms
        for watch in self.watches:
            if not watch.changed():
                for observer in listening() if observers else ():  # an enclosing trace inherits these reads
                    observer.reads.adopt(watch)
                return True
        return False

    def _on_tracers(self, args: Sequence[Array]) -> list[Array]:
        args = [*map(strong, args)]
        if any(is_traced(x) and type(x.owner) is Stage for x in map(innermost, args)):
            return boundary.fresh(self.graph(*args), args)  # it becomes part of the program that is being staged
        return self.runner(args)


class Jitted(Wrapper):
    """What `jit` returns."""

    _constants = 1  # which pandas arguments are constants: see `flatten_arrays`

    def __init__(self, f: Callable[..., Any], static_argnums: Any, static_argnames: Any) -> None:
        super().__init__(f, "jit")
        self._static = _static_arguments(f, static_argnums, static_argnames)
        self._traces: dict[Hashable, Traced] = {}
        self._retracing = Retracing()

    def __getstate__(self) -> dict[str, Any]:
        """No trace is ever pickled or copied."""
        return {**super().__getstate__(), "_traces": {}, "_retracing": Retracing()}

    @public
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key: Any = None
        leaves: Sequence[Array] = args
        if not kwargs and not self._static and _ONLY_ARRAYS.issuperset(map(type, args)):
            key = tuple(map(shape_and_dtype, args))  # arrays alone need no flattening
        elif not self._static:
            leaves, structure = signature((*args, kwargs or None))
            key = (structure, *map(_kind, leaves)) if _USUAL.issuperset(map(type, leaves)) else None
        try:
            trace = self._traces.get(key)
        except TypeError:  # a static field has no hash, which `_find` explains
            trace = None
        if trace and not (trace.written and len(leaves) > 1) and trace.holds():
            return tree.unflatten(trace.out_def, trace.run([*trace.consts, *leaves]))
        return self._retrying(self._call, args, kwargs, key)

    def _call(self, args: tuple[Any, ...], kwargs: Params, key: Any) -> Any:
        trace, leaves = self._find(args, kwargs, key)
        if trace.written and writes.share_memory(leaves, trace.written):
            if not any(map(is_traced, [*trace.consts, *leaves])):
                return tree.map(boundary.own_copy, writes.call_with_sharing(self._function, (args, kwargs)))
            writes.warn_of_sharing("jit")
        return tree.unflatten(trace.out_def, trace.run([*trace.consts, *leaves]))

    def trace_for(self, args: tuple[Any, ...], kwargs: Params) -> Traced:
        return self._retrying(self._find, args, kwargs)[0]

    def _retrying(self, attempt: Callable[..., T], args: tuple[Any, ...], kwargs: Params, key: Any = None) -> T:
        try:
            return attempt(args, kwargs, key)
        except TracingError:
            # The function may need the contents of a pandas argument, as `groupby` and masks do.
            if self._constants == 3 or not any(is_pandas(type(x)) for x in tree.leaves((args, kwargs))):
                raise
        before, self._constants = self._constants, self._constants + 1
        try:
            return self._retrying(attempt, args, kwargs)
        except Exception:
            self._constants = before
            raise

    def _find(self, args: tuple[Any, ...], kwargs: Params, key: Any) -> tuple[Traced, list[Array]]:
        """A valid trace for this call, cached or new, and the flattened arguments."""
        statics = self._take_statics(args, kwargs) if self._static else {}
        dynamic = *args, kwargs or None
        if statics:
            named = {name: None if name in statics else x for name, x in kwargs.items()}
            dynamic = *(None if i in statics else x for i, x in enumerate(args)), named or None
        leaves, in_def = boundary.flatten_arrays(dynamic, "jit: the arguments", self._constants, enums=True)
        if key is None:
            key = signature(dynamic)[1], *map(_kind, leaves)
            if statics or in_def.statics or in_def.labels:
                key += in_def, hashable(statics), inner_types(tuple(statics.values()))
        try:
            trace = self._traces.get(key)
        except TypeError as error:
            raise ArgumentError(f"jit: static arguments and fields must be hashable ({error}). Use a tuple.") from None
        if trace is None or explaining.get() or not trace.holds():
            trace = self._trace(key, leaves, in_def, statics)
        return trace, leaves

    def _take_statics(self, args: Sequence[Any], kwargs: Params) -> dict[int | str, Any]:
        given = [*enumerate(args), *kwargs.items()]
        statics = {k: x for k, x in given if k in self._static or (type(k) is int and k - len(args) in self._static)}
        if any(map(is_traced, tree.leaves(list(statics.values())))):
            raise ArgumentError("jit: a static argument is traced. Take it out of static_argnums and static_argnames.")
        return statics

    def _trace(self, key: Hashable, leaves: Sequence[Array], in_def: tree.TreeDef, statics: dict[Any, Any]) -> Traced:
        f = self._function

        def prepare(tracers: Sequence[Array]) -> list[Array]:
            pairs = zip(leaves, tracers, strict=True)  # staging would turn a 0-d array into a scalar
            return [as_array(tracer) if isinstance(x, np.ndarray) else tracer for x, tracer in pairs]

        @wraps(f, "jit")
        def call(*traced: Any) -> Any:
            *args, kwargs = traced
            named = {name: statics.get(name, x) for name, x in (kwargs or {}).items()}
            return f(*(statics.get(i, x) for i, x in enumerate(args)), **named)

        options: Params = {"capture": True, "prepare": prepare, "repeats": _repeats, "watched": True}
        options["precise"] = key in self._traces
        trace = Traced(bodies.stage_body("jit", call, in_def, types_of(leaves), lambda: leaves, **options), leaves)
        if trace.watches and not explaining.get():
            self._traces = dict([*self._traces.items(), (key, trace)][-_MAX_TRACES:])
            self._retracing.note(f, (in_def, hashable(statics)), types_of(leaves))
        return trace


def _static_arguments(f: Callable[..., Any], numbers: Any, names: Any) -> frozenset[int | str]:
    """The static arguments, each by both position and name, so that it may be passed either way."""
    given: set[Any] = {
        *([numbers] if isinstance(numbers, int) else numbers or ()),
        *([names] if isinstance(names, str) else names or ()),
    }
    if not given:
        return frozenset()
    try:
        parameters = inspect.signature(f).parameters
    except ValueError:  # a built-in may have no signature
        return frozenset(given)
    positional = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    kinds = {p.kind for p in parameters.values()}
    for key in given:
        if type(key) is int:
            known = -len(positional) <= key < len(positional) or inspect.Parameter.VAR_POSITIONAL in kinds
        else:
            known = key in parameters or inspect.Parameter.VAR_KEYWORD in kinds
        if not known:
            raise ArgumentError(f"jit: {key!r} cannot be static, because the function's arguments are {[*parameters]}.")
    return frozenset(given.union(*(pair for pair in enumerate(positional) if given.intersection(pair))))


@overload
def jit(
    f: Callable[P, T], static_argnums: int | Sequence[int] = (), static_argnames: str | Sequence[str] = ()
) -> Callable[P, T]: ...


@overload
def jit(
    f: None = None, static_argnums: int | Sequence[int] = (), static_argnames: str | Sequence[str] = ()
) -> Callable[[Callable[P, T]], Callable[P, T]]: ...


def jit(
    f: Callable[..., Any] | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Any:
    """`f` as native code, specialised on its arguments' shapes and dtypes.

    Python ints and floats are traced, unless they are static. `f` is traced again when a static
    argument differs, or a global, closure cell, attribute or array that it read has changed.
    Without `f` it returns a decorator, as in `@jit(static_argnums=1)`.
    """
    if f is None:
        return functools.partial(Jitted, static_argnums=static_argnums, static_argnames=static_argnames)
    return Jitted(f, static_argnums, static_argnames)
