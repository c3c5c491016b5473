"""One call of a solver, which is tried in up to three ways.

SciPy first runs as it was called, until a traced value turns up. Then it runs on the values under the tracers. If one
of those is abstract, the callbacks are staged, and SciPy runs when the program does.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import numpy as np
from scipy import optimize, sparse

from funcgrad.adaptation.staging import raises
from funcgrad.core import tree
from funcgrad.core.errors import ConvergenceError, ConversionError, Source, TracingError, user_source
from funcgrad.core.graph import hashable
from funcgrad.core.primitive import Primitive
from funcgrad.core.scopes import Scope, Setting, running
from funcgrad.core.tracer import snapshot
from funcgrad.core.types import Array, ArrayType, Params
from funcgrad.numpy.arrays.operands import array
from funcgrad.numpy.arrays.untraced import first_traced
from funcgrad.ops.casts import stop_gradient, strong
from funcgrad.ops.families import types_of
from funcgrad.scipy.replacements import Function, holds_traced, replaces
from funcgrad.scipy.solving.callbacks import RECORDS, Abstract, Callback, Compiled, Watched, leave_jit, mapped, value_of
from funcgrad.transforms.opaque import Opaque, OpaquePrimitive, Result

# Arguments that SciPy only hands on, or that may be callable without being a function of the problem.
_NO_CALLBACKS = "args", "kwargs", "xdata", "method", "finish", "workers", "take_step", "A", "inner_M"
_UNFOLLOWED = (
    "funcgrad has no derivative for the result of SciPy's {}. Give it fg.stop_gradient of the traced values, and pass "
    "what it finds as the start to a solver that is followed, such as minimize."
)
COUNT = ArrayType((), np.dtype(np.int64))
_solver = OpaquePrimitive("scipy.solver")
_signature = functools.cache(inspect.signature)


class _Traced(BaseException):
    """Ends a run of SciPy that has met a traced value."""


class _Comparisons(Scope):
    """Ends the run if a differentiated value is compared or rounded, which leaves no tracer in a callback's result."""

    def __init__(self) -> None:
        self._traces = [(x, x.quick, vars(x).get("process")) for x in running.get() if x.keeps_values]

    def __enter__(self) -> None:
        for trace, _, _ in self._traces:
            trace.quick, trace.process = False, functools.partial(self._process, trace.process)

    @staticmethod
    def _process(process: Function, primitive: Primitive, args: Sequence[Array], params: Params) -> Any:
        if primitive.vjps == () and primitive is not stop_gradient:
            raise _Traced
        return process(primitive, args, params)

    def restore(self) -> None:
        for trace, quick, process in self._traces:
            trace.quick, trace.process = quick, process
            if process is None:  # its class's method again
                del trace.process


class _Operand(NamedTuple):
    position: int


class Solver(NamedTuple):
    """One of SciPy's solvers, called by keywords alone from a line of the user's."""

    function: Function
    source: Source | None

    def __call__(self, /, **given: Any) -> Any:
        leading = [name for name, p in _signature(self.function).parameters.items() if p.kind is p.POSITIONAL_ONLY]
        args = [given.pop(name) for name in leading]
        return self.function(*args, **given)

    @property
    def name(self) -> str:
        return self.function.__name__

    def fail(self, cause: str) -> NoReturn:
        """SciPy may not have raised here, so as with any refusal there is a warning if the function catches this."""
        error = ConvergenceError(f"{self.name} {cause}", self.source)
        for trace in running.get()[-1:]:
            trace.refusals += (error,)
        raise error


def _key(x: Any) -> Any:
    """Equal for the arguments of calls that do the same."""
    if isinstance(x, (*RECORDS, optimize.HessianUpdateStrategy, sparse.sparray, sparse.spmatrix)):
        return type(x), _key(vars(x))
    if type(x) in (list, tuple, dict, Compiled):
        return type(x), *map(_key, x.items() if type(x) is dict else x)
    return hashable(x) if isinstance(x, Hashable | np.ndarray) else id(x)


def run_opaque(name: str, code: Function, key: Hashable, types: Sequence[ArrayType], *operands: Array) -> list[Array]:
    """`code(*operands)` on plain values, whenever they are known. It returns a list, and has no derivative."""

    def run(*values: Array) -> list[Array]:
        with Setting(running, ()):
            results = code(*values)
        return [np.asarray(x, of.dtype).reshape(of.shape) for x, of in zip(results, types, strict=True)]

    operands = tuple(stop_gradient(strong(x)) for x in operands)
    call = Opaque(name, run, (key, *types), types_of(operands))
    call.result = Result(tree.flatten([0] * len(types))[1], tuple(types))
    return _solver.run(call, *operands)


class Call:
    """A call with traced values in it. `given` has its arguments by name, and `call[name]` also has the defaults."""

    def __init__(self, solver: Solver, given: Mapping[str, Any], staged: bool) -> None:
        self.solver, self.name, self.given, self.staged = solver, solver.name, dict(given), staged
        self.at_solution: Callable[[], Any] | None = None  # evaluates the user's function there

    def __getitem__(self, name: str) -> Any:
        """None for a parameter that this solver lacks."""
        parameter = _signature(self.solver.function).parameters.get(name)
        return self.given.get(name, parameter and parameter.default)

    def take_args(self, unpacked: bool = False) -> tuple[Any, ...]:
        """Remove `args`, for the callbacks to hold. Most solvers take what is no tuple as a single argument."""
        args = self.given.pop("args", ())
        return tuple(args) if unpacked or isinstance(args, tuple) else (args,)

    def callback(self, f: Any, *examples: Array, args: Sequence[Any] = (), kwargs: Mapping[str, Any] = {}) -> Any:
        """`f` as a `Callback` for arguments like `examples`. An option that is no function is returned as it is."""
        if not callable(f):
            return "3-point" if self.staged and isinstance(f, str) and f == "cs" else f  # a graph takes no complex step
        callback = Callback(f, args, kwargs)
        if self.staged:
            callback.stage(self.name, examples)
        return callback

    def bind(self, names: str, *examples: Array, args: Sequence[Any], kwargs: Mapping[str, Any] = {}) -> Any:
        """Turn those of the named arguments that were given into callbacks, and return the first."""
        found = {
            name: self.callback(self.given[name], *examples, args=args, kwargs=kwargs)
            for name in names.split()
            if name in self.given
        }
        self.given |= found
        return next(iter(found.values()), None)

    def run(self, code: Function, fields: Mapping[str, ArrayType], /, **inputs: Any) -> dict[str, Any]:
        """The dict `code(solver, **inputs)`, with plain values and functions for `inputs`.

        If the call is staged, it has only these `fields`, and a count that SciPy does not report is 0. `code` must
        close over nothing, since compiled programs are told apart by it and by `inputs`.
        """
        solver = self.solver
        if not self.staged:
            if callable(inputs.get("callback")):
                inputs["callback"] = Callback(inputs["callback"])
            return dict(code(solver, **mapped(lambda x: x.plain() if type(x) is Callback else value_of(x), inputs)))
        operands: list[Array] = []

        def lifted(x: Any) -> Any:
            if type(x) is Callback and x.compiled:
                return x.compiled._replace(consts=[*map(operand, x.compiled.consts)])
            return operand(array(x)) if isinstance(x, np.ndarray) or first_traced([x]) is not None else x

        def operand(x: Array) -> _Operand:
            operands.append(x)
            return _Operand(len(operands) - 1)

        def run(*values: Array) -> list[Any]:
            def filled(x: Any) -> Any:
                if type(x) is Compiled:
                    return x._replace(consts=[*map(filled, x.consts)]).function()
                return values[x.position] if type(x) is _Operand else x

            found = code(solver, **mapped(filled, template))
            return [0 if of == COUNT and found.get(name) is None else found[name] for name, of in fields.items()]

        template = mapped(lifted, inputs)
        key = code, solver, _key(template), *fields
        return dict(zip(fields, run_opaque(self.name, run, key, [*fields.values()], *operands), strict=True))


def by_name(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call that is known to be valid."""
    return dict(zip(_signature(function).parameters, args, strict=False)) | dict(kwargs)


def _run_watched(function: Function, convert: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """SciPy as it was called, but each leaf of its arguments and its callbacks' results goes through `convert`."""
    _signature(function).bind(*args, **kwargs)
    given = by_name(function, args, kwargs)
    watched = mapped(lambda x: Watched(x, convert) if callable(x) else convert(x), given, _NO_CALLBACKS)
    leading = [watched.pop(name) for name in [*given][: len(args)]]
    return function(*leading, **watched)


def _untraced(x: Any) -> Any:
    if holds_traced(x):
        raise _Traced
    return snapshot(x)


def follows(*functions: Function) -> Callable[[Callable[[Call], Any]], Callable[[Call], Any]]:
    """Make the decorated code handle those calls of these solvers in which something is traced."""

    def attempts(function: Function, follow: Callable[[Call], Any], /, *args: Any, **kwargs: Any) -> Any:
        if holds_traced(*args, *kwargs.values()):
            _signature(function).bind(*args, **kwargs)
        else:
            with suppress(_Traced), _Comparisons():
                return _untraced(_run_watched(function, _untraced, args, kwargs))
        solver, given = Solver(function, user_source()), by_name(function, args, kwargs)
        with suppress(Abstract):
            result = follow(call := Call(solver, given, staged=False))
            if call.at_solution:  # what a callback keeps from its last call must have the solution's derivative
                call.at_solution()
            return result
        if raises.is_caught(ValueError) or raises.is_caught(ConvergenceError):
            leave_jit(f"a `try` catches the errors of {solver.name}. Test the bracket or the data instead")
        return follow(Call(solver, given, staged=True))

    def register(follow: Callable[[Call], Any]) -> Callable[[Call], Any]:
        for function in functions:
            replaces(function, solver=True)(functools.partial(attempts, function, follow))
        return follow

    return register


def constant(x: Any) -> Any:
    """A leaf as a plain value, which `jit` guards. It raises if that would lose a derivative."""
    return snapshot(x) if first_traced([x]) is None else np.array(array(x))[()]


def refuse(function: Function) -> Function:
    """The stand-in for a solver that is not followed, some of which would run on tracers and give a wrong slope."""

    def convert(x: Any) -> Any:
        with suppress(ConversionError):
            return constant(x)
        raise _Traced  # some solvers would replace a `TypeError` by an error of their own

    def run(*args: Any, **kwargs: Any) -> Any:
        with suppress(_Traced):
            return _untraced(_run_watched(function, convert, args, kwargs))
        raise TracingError(_UNFOLLOWED.format(function.__name__))

    return replaces(function, solver=True)(run)
