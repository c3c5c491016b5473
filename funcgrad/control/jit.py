"""`jit`: stage a function once for each kind of arguments, and run its graph as native code."""

import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

import numpy as np

from funcgrad.control import backend, bodies, generator_arguments, guards, streams
from funcgrad.control.calls import call_primitive, interpret
from funcgrad.control.retracing import MAX_PATHS, Retracing, too_many_paths
from funcgrad.control.reversal import reversal
from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError, TracingError
from funcgrad.core.graph import Graph, hashable, muted
from funcgrad.core.integers import BeyondIntegers
from funcgrad.core.journal import Rolling, rolling
from funcgrad.core.nans import explaining
from funcgrad.core.primitive import Primitive
from funcgrad.core.scopes import Setting, running
from funcgrad.core.signatures import inner_types, signature
from funcgrad.core.tracebacks import failing_source
from funcgrad.core.tracer import TRACER_TYPES, innermost, is_traced
from funcgrad.core.types import Array, Params, shape_and_dtype, type_of
from funcgrad.numpy.arrays.array_likes import is_pandas
from funcgrad.numpy.arrays.untraced import adopted
from funcgrad.numpy.arrays.views import as_array
from funcgrad.ops.casts import strong
from funcgrad.ops.families import types_of
from funcgrad.ops.guards import OffPath
from funcgrad.ops.reuse import Box
from funcgrad.transforms import boundary, writes
from funcgrad.transforms.effects import Run
from funcgrad.transforms.printing import gate_positions
from funcgrad.transforms.public import public
from funcgrad.transforms.replay import quietly
from funcgrad.transforms.staging import Stage
from funcgrad.transforms.wrappers import Wrapper, wraps
from funcgrad.watching.observer import listening, observers

P = ParamSpec("P")
T = TypeVar("T")

_MAX_TRACES = 64  # the most traces that one function caches
_NO_PATH = object()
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


class _RunInPython(Exception):
    """Only the function itself can leave its generators as this call should."""


class Traced:
    """One immutable trace of the function, with the watches on outside state that say when it is still valid."""

    def __init__(
        self, run: Run[bodies.Body], leaves: Sequence[Array], recorder: guards.Recorder, stand_ins: Sequence[Any]
    ) -> None:
        body = run.result
        self.links, self._stand_ins = body.links, [generator.bit_generator for generator in stand_ins]
        self._draws = any(link.outer for link in body.links)
        self.obstacle = recorder.obstacle or guards.outside_writes(run, recorder)
        self.guarded = guarded = None if self.obstacle else guards.split(body.graph, recorder)
        self.graph, self.out_def, self.written = body.graph, body.out_def, body.written
        copying = True if run.second else None  # a later trace may overwrite a workspace that this one has filled
        self.consts = [x if is_traced(x) else np.asarray(x, order="C", copy=copying) for x in body.consts]
        self.unguarded = guarded.unguarded if guarded else body.graph
        self.prints = self.unguarded.effects and bool(gate_positions(self.unguarded))
        self.watches = run.watches() if _repeats(body) and recorder.reusable and not muted.get() else []
        self.runner = _runner(self.unguarded)
        if guarded:
            self._whole, self._checks = _runner(body.graph), _runner(guarded.checks)
        self.run = self._on_tracers if any(map(is_traced, [*self.consts, *leaves])) else self.runner
        if any(of.weak for of in types_of(leaves)) and self.run is self.runner:
            self.run = lambda args: self.runner([*map(strong, args)])

    def holds(self) -> bool:
        if (self.prints or self._draws) and any(trace.runs_users_code for trace in running.get()):
            return False  # retrace, so that its `debug.print` calls and its draws are tied to the enclosing transforms
        for watch in self.watches:
            if not watch.changed():
                for observer in listening() if observers else ():  # an enclosing trace inherits these reads
                    observer.reads.adopt(watch)
                return True
        return False

    def _on_tracers(self, args: Sequence[Array]) -> list[Array]:
        args = [*map(strong, args)]
        if any(is_traced(x) and type(x.owner) is Stage for x in map(innermost, args)):
            return boundary.fresh(self.unguarded(*args), args)  # it becomes part of the program that is being staged
        return self.runner(args)

    def call(self, leaves: Sequence[Array], generators: Sequence[Any] = (), guarded: bool = False) -> Any:
        """The function's result. With `guarded` it may raise `OffPath`, and then no generator has advanced."""
        run = self._follow if guarded else self.run
        if not self.links:
            return tree.unflatten(self.out_def, run([*self.consts, *leaves]))
        links, consts = generator_arguments.relinked(self.links, self._stand_ins, generators), list(self.consts)
        if len({id(link.bits) for link in links}) < len(links):  # an argument is also closed over
            raise _RunInPython
        for link in links:
            if link.outer:
                consts[link.position] = streams.state_of(link.bits)
        try:
            results = run([*consts, *leaves])
        except (OffPath, MemoryError, TracingError):
            raise
        except Exception:  # the draws before an error count, or trying again would repeat them
            raise _RunInPython from None
        if not streams.advance(links, consts, results):
            raise _RunInPython
        return tree.unflatten(self.out_def, results[: self.out_def.num_leaves])

    def _follow(self, args: Sequence[Array]) -> list[Array]:
        """Run a trace that has guards, or raise `OffPath`."""
        assert self.guarded
        args = [*map(strong, args)]
        if not self.guarded.in_place or running.get() or not TRACER_TYPES.isdisjoint(map(type, args)):
            self._check(self.guarded, args)
            return self.run(args)
        try:
            return self._whole(args)
        except Exception as error:
            if type(error) is not OffPath:
                self._check(self.guarded, args)
            raise

    def _check(self, guarded: guards.Guarded, args: Sequence[Array]) -> None:
        values = [innermost(args[i]) for i in guarded.needs]
        if any(map(is_traced, values)) or any(guards.is_differentiated(args[i]) for i in guarded.dropped):
            raise OffPath(None, None)  # tracing again leaves the matter to the enclosing transform
        try:
            quietly(self._checks, values)
        except OffPath:
            raise
        except Exception:  # tracing again finds whether the function itself would raise it
            raise OffPath(None, None) from None


class _Call(NamedTuple):
    """A call's arguments, taken apart."""

    key: Hashable
    leaves: list[Array]
    in_def: tree.TreeDef
    statics: dict[Any, Any]
    generators: tuple[Any, ...]  # among the arguments


class Jitted(Wrapper):
    """What `jit` returns."""

    _constants = 1  # which pandas arguments are constants: see `flatten_arrays`
    _rolls = False  # whether a trace has compiled one of Python's loops or branches
    _paths: Mapping[Hashable, tuple[Traced, ...]] = {}  # the traces with guards or an obstacle, latest first

    def __init__(self, f: Callable[..., Any], static_argnums: Any, static_argnames: Any) -> None:
        super().__init__(f, "jit")
        self._static = _static_arguments(f, static_argnums, static_argnames)
        self._traces: dict[Hashable, Traced] = {}
        self._retracing = Retracing()

    def __getstate__(self) -> dict[str, Any]:
        """No trace is ever pickled or copied."""
        return {**super().__getstate__(), "_traces": {}, "_paths": {}, "_retracing": Retracing()}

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
        except TypeError:  # a static field has no hash, which `_parse` explains
            trace = None
        try:
            if trace and not (trace.written and len(leaves) > 1) and trace.holds():
                if trace.links:
                    return trace.call(leaves)
                return tree.unflatten(trace.out_def, trace.run([*trace.consts, *leaves]))
            failures: list[Any] | None = None
            paths = self._known_paths(key)
            if paths and (found := self._follow(key, paths, leaves, failures := [])) is not _NO_PATH:
                return found
            return self._retrying(functools.partial(self._call, failures=failures), args, kwargs, key)
        except _RunInPython:
            pass
        except BeyondIntegers as error:
            if not self._rolls or rolling.get():
                raise
            self._traces, self._paths = {}, {}
            with Setting(rolling, Rolling(error)):  # unrolled, the counters are Python's own integers
                return self(*args, **kwargs)
        return self._uncompiled(self._parse(args, kwargs, key))

    def _known_paths(self, key: Any) -> tuple[Traced, ...]:
        try:
            return self._paths.get(key, ())
        except TypeError:
            return ()

    def _follow(
        self,
        key: Hashable,
        paths: tuple[Traced, ...],
        leaves: Sequence[Array],
        failures: list[Any],
        generators: Sequence[Any] = (),
    ) -> Any:
        """The result of the first path whose guards hold, or `_NO_PATH`. The guards that fail go into `failures`."""
        for path in paths:
            if path.obstacle or not path.holds() or (path.written and writes.share_memory(leaves, path.written)):
                continue
            try:
                result = path.call(leaves, generators, guarded=True)
            except OffPath as failure:
                failures.append(failure.args)
                continue
            if path is not paths[0]:
                self._store_paths(key, (path, *(other for other in self._known_paths(key) if other is not path)))
            return result
        return _NO_PATH

    def _store_paths(self, key: Hashable, paths: tuple[Traced, ...]) -> None:
        self._paths = dict([*self._paths.items(), (key, paths)][-_MAX_TRACES:])

    def _call(self, args: tuple[Any, ...], kwargs: Params, key: Any, failures: list[Any] | None = None) -> Any:
        tried, call = key is not None and failures is not None, self._parse(args, kwargs, key)
        key, leaves, failures = call.key, call.leaves, failures or []
        trace = self._traces.get(key)
        if trace is None or explaining.get() or not trace.holds():
            paths = () if explaining.get() else self._known_paths(key)
            if not tried and (found := self._follow(key, paths, leaves, failures, call.generators)) is not _NO_PATH:
                return found
            valid = [path for path in paths if path.holds()]
            if len(valid) >= MAX_PATHS and (obstacle := too_many_paths(failures)):
                (trace := copy.copy(valid[0])).obstacle = obstacle
                self._store_paths(key, (trace,))
            else:
                trace = next((path for path in valid if path.obstacle), None) or self._trace(call, valid)
        if trace.obstacle:
            if trace.obstacle.lasting:
                self._retracing.note_uncompiled(self._function, trace.obstacle)
            result = self._uncompiled(call)
            self._retracing.note_uncompiled(self._function, trace.obstacle)  # the function has caught its error
            return result
        if trace.written and writes.share_memory(leaves, trace.written):
            if not any(map(is_traced, [*trace.consts, *leaves])):
                return tree.map(boundary.own_copy, writes.call_with_sharing(self._function, (args, kwargs)))
            writes.warn_of_sharing("jit")
        try:
            # With its guards, as later calls will run it, from the same code.
            guarded = bool(trace.guarded) and not running.get() and not any(map(is_traced, [*trace.consts, *leaves]))
            return trace.call(leaves, call.generators, guarded)
        except OffPath:  # native code has rounded a tie otherwise than NumPy
            return self._uncompiled(call)

    def _uncompiled(self, call: _Call) -> Any:
        """Run the function itself, on copies, and return what its compiled form would."""

        def run(*copies: Array) -> Any:
            in_def = generator_arguments.put_back(call.in_def, call.generators)
            result = writes.call_for_result("jit", self._with_statics(call.statics), in_def, copies)
            if result is None:
                writes.refuse_if_written("jit", copies, call.leaves)
            outs, out_def = boundary.flatten_arrays(result, "jit: the function's result", enums=True)
            return tree.unflatten(out_def, [boundary.own_copy(x if x.shape else x[()]) for x in map(strong, outs)])

        if writes.may_share_memory(call.leaves) and not running.get():
            return writes.call_with_sharing(run, (call.leaves, {}))
        # Under another transform, traced values may be written into a plain argument, as they may when it is staged.
        copies = [adopted(Box(boundary.own_copy(x))) if running.get() else boundary.own_copy(x) for x in call.leaves]
        result = run(*copies)
        if writes.share_memory(call.leaves, [i for i, x in enumerate(copies) if writes.is_written(x)]):
            writes.warn_of_sharing("jit")
        return result

    def trace_for(self, args: tuple[Any, ...], kwargs: Params) -> Traced:
        """A new trace for this call."""
        return self._retrying(lambda *given: self._trace(self._parse(*given), []), args, kwargs)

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

    def _parse(self, args: tuple[Any, ...], kwargs: Params, key: Any) -> _Call:
        statics = self._take_statics(args, kwargs) if self._static else {}
        dynamic = *args, kwargs or None
        if statics:
            named = {name: None if name in statics else x for name, x in kwargs.items()}
            dynamic = *(None if i in statics else x for i, x in enumerate(args)), named or None
        dynamic, generators = generator_arguments.taken_out(dynamic) if key is None else (dynamic, ())
        leaves, in_def = boundary.flatten_arrays(dynamic, "jit: the arguments", self._constants, enums=True)
        if key is None:
            key = signature(dynamic)[1], *map(_kind, leaves)
            if statics or in_def.statics or in_def.labels:
                key += in_def, hashable(statics), inner_types(tuple(statics.values()))
        try:
            hash(key)
        except TypeError as error:
            raise ArgumentError(f"jit: static arguments and fields must be hashable ({error}). Use a tuple.") from None
        return _Call(key, leaves, in_def, statics, generators)

    def _take_statics(self, args: Sequence[Any], kwargs: Params) -> dict[int | str, Any]:
        given = [*enumerate(args), *kwargs.items()]
        statics = {k: x for k, x in given if k in self._static or (type(k) is int and k - len(args) in self._static)}
        if any(map(is_traced, tree.leaves(list(statics.values())))):
            raise ArgumentError("jit: a static argument is traced. Take it out of static_argnums and static_argnames.")
        return statics

    def _with_statics(self, statics: dict[Any, Any]) -> Callable[..., Any]:
        f = self._function

        def call(*dynamic: Any) -> Any:
            *args, kwargs = dynamic
            named = {name: statics.get(name, x) for name, x in (kwargs or {}).items()}
            return f(*(statics.get(i, x) for i, x in enumerate(args)), **named)

        return call

    def _trace(self, call: _Call, others: Sequence[Traced]) -> Traced:
        """Trace the function. `others` are the valid paths for such arguments, on none of which this call lies."""
        key, leaves, in_def, statics, generators = call
        f, complete = self._function, self._with_statics(statics)
        recorders: list[guards.Recorder] = []  # one for each time that the function is run

        def prepare(tracers: Sequence[Array]) -> list[Array]:
            recorders.append(guards.Recorder(running.get()[-1], leaves))
            pairs = zip(leaves, tracers, strict=True)  # staging would turn a 0-d array into a scalar
            return [as_array(tracer) if isinstance(x, np.ndarray) else tracer for x, tracer in pairs]

        @wraps(f, "jit")
        def recorded(*traced: Any) -> Any:
            # What this closes over is watched, so it finds the recorder on the stage.
            recorder = running.get()[-1].resolver
            return recorder.run(functools.partial(_counting_draws, recorder, complete, *traced))

        options: Params = {"capture": True, "prepare": prepare, "repeats": _repeats, "watched": True}
        options["precise"] = key in self._traces or len(self._known_paths(key)) > len(others)
        stand_ins, options["originals"] = generator_arguments.stand_ins(generators)
        given = generator_arguments.put_back(in_def, stand_ins)
        try:
            run = bodies.stage_body("jit", recorded, given, types_of(leaves), lambda: leaves, **options)
            recorder = next(recorder for recorder in recorders if recorder.made(run.result.graph))
            self._rolls |= run.rolled
            trace = Traced(run, leaves, recorder, stand_ins)
        finally:
            while recorders:
                recorders.pop().close()
        if trace.watches and not explaining.get() and (not trace.obstacle or trace.obstacle.lasting):
            if trace.guarded or trace.obstacle:
                self._traces = {other: kept for other, kept in self._traces.items() if other != key}
                self._store_paths(key, (trace,) if trace.obstacle else (trace, *others[: MAX_PATHS - 1]))
            else:
                self._traces = dict([*self._traces.items(), (key, trace)][-_MAX_TRACES:])
            if not others:
                self._retracing.note(f, (in_def, hashable(statics)), types_of(leaves))
        return trace


def _counting_draws(recorder: guards.Recorder, f: Callable[..., Any], *args: Any) -> Any:
    """Trace `f`. If it raises after a draw, it is run again uncompiled, so that the next call does not repeat that."""
    try:
        return f(*args)
    except Exception as error:
        if not isinstance(error, TracingError) and (drawn := streams.current()) and drawn.drew():
            reason = f"tracing it raised {error!r}"
            recorder.obstacle = recorder.obstacle or guards.Obstacle(reason, failing_source(error.__traceback__), False)
        raise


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
    Where Python needs a traced value, as in `if x > 0`, it gets this call's, which later calls check.
    Without `f` it returns a decorator, as in `@jit(static_argnums=1)`.
    """
    if f is None:
        return functools.partial(Jitted, static_argnums=static_argnums, static_argnames=static_argnames)
    return Jitted(f, static_argnums, static_argnames)
