"""The functions that a solver is given, in the forms that SciPy and the derivatives need."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint

from funcgrad.adaptation import hooks
from funcgrad.control import backend
from funcgrad.control.bodies import Body, stage_body
from funcgrad.control.jit import jit_p
from funcgrad.core import tree
from funcgrad.core.errors import RuleError, TracingError
from funcgrad.core.graph import Graph
from funcgrad.core.scopes import running
from funcgrad.core.tracer import Tracer, innermost, is_traced, snapshot
from funcgrad.core.tree import TreeDef
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array
from funcgrad.numpy.arrays.untraced import first_traced
from funcgrad.ops.families import types_of
from funcgrad.transforms.boundary import own_copy

RECORDS = Bounds, LinearConstraint, NonlinearConstraint


class Abstract(BaseException):
    """Ends a run of SciPy that has met an abstract value. It is no `Exception`, so handlers let it pass."""


def mapped(change: Callable[[Any], Any], x: Any, skipped: Sequence[str] = ()) -> Any:
    """A solver's arguments or results, with `change` applied to each leaf that is not under a `skipped` name."""
    if type(x) in (list, tuple):
        return type(x)(mapped(change, item, skipped) for item in x)
    if type(x) is dict:
        return {key: item if key in skipped else mapped(change, item, skipped) for key, item in x.items()}
    if isinstance(x, RECORDS):
        vars(x := copy.copy(x)).update(mapped(change, vars(x), skipped))
        return x
    return change(x)


def value_of(x: Any) -> Any:
    """A leaf without its derivatives, in memory that SciPy may overwrite."""
    if first_traced([x]) is None:
        return snapshot(x)
    if is_traced(value := innermost(x if isinstance(x, Tracer) else array(x))):
        raise Abstract
    return own_copy(value)


def leave_jit(reason: str) -> None:
    """Have `jit` run its function uncompiled, if it is `jit` that is staging it."""
    around = [trace.resolver for trace in running.get() if trace.stages and trace.runs_users_code]
    if around and around[-1]:
        around[-1].abandon(reason.removesuffix("."))


def uncompilable(error: Exception) -> NoReturn:
    leave_jit(error.args[0])
    raise error


def staged(name: str, f: Callable[..., Any], examples: Sequence[Array], capture: bool = False) -> Body:
    return stage_body(name, f, tree.flatten(tuple(examples))[1], types_of(examples), lambda: examples, capture).result


class Compiled(NamedTuple):
    """A staged callback, and the values that it closes over."""

    graph: Graph
    out_def: TreeDef
    consts: Sequence[Any]

    def function(self) -> Callable[..., Any]:
        run, types = backend.Runner(jit_p, body=self.graph), self.graph.in_types[len(self.consts) :]

        def call(*xs: Any) -> Any:
            fitted = (np.asarray(x, of.dtype).reshape(of.shape) for x, of in zip(xs, types, strict=True))
            return tree.unflatten(self.out_def, run([*self.consts, *fitted]))

        return call


class Callback:
    """`f` under `adapt`, with its trailing arguments bound. Calls of it are traced, and those of `plain` are not."""

    compiled: Compiled | None = None

    def __init__(self, f: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] = {}) -> None:
        self.f, self.args, self.kwargs = f, args, kwargs

    def __call__(self, *xs: Array) -> Any:
        if self.compiled:
            graph, out_def, consts = self.compiled
            return tree.unflatten(out_def, graph.silent(*consts, *xs))
        return hooks.resolve(self.f)(*map(own_copy, xs), *self.args, **self.kwargs)

    def stage(self, name: str, examples: Sequence[Array]) -> None:
        f, args, kwargs = self.f, self.args, self.kwargs
        try:
            body = staged(name, lambda *xs: hooks.resolve(f)(*xs, *args, **kwargs), examples)
        except (TracingError, RuleError) as error:
            uncompilable(error)
        self.compiled = Compiled(body.graph, body.out_def, body.consts)

    def plain(self) -> "Watched":
        return Watched(self.f, value_of, [value_of(x) if is_traced(x) else x for x in self.args], self.kwargs)


class Watched:
    """`f` under `adapt`, as SciPy calls it. Each leaf of its result goes through `convert`."""

    def __init__(
        self, f: Any, convert: Callable[[Any], Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] = {}
    ) -> None:
        self.__wrapped__ = f  # SciPy reads some signatures
        self._adapted, self._convert, self._args, self._kwargs = hooks.resolve(f), convert, args, kwargs

    def __call__(self, *xs: Any, **named: Any) -> Any:
        copies = (x.copy() if type(x) is np.ndarray else x for x in xs)  # a tape may keep what SciPy then overwrites
        return mapped(self._convert, self._adapted(*copies, *self._args, **named, **self._kwargs))

    def __reduce__(self) -> Any:
        """SciPy's `workers` get the function itself."""
        return functools.partial, (self.__wrapped__,)
