"""Staging: running a function once on types alone, to get its graph."""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol

import numpy as np

from funcgrad.core import placement
from funcgrad.core.constants import Keeper, compact
from funcgrad.core.errors import TracingError
from funcgrad.core.graph import Atom, Graph, Literal, Node, Var
from funcgrad.core.nans import current_source
from funcgrad.core.primitive import Primitive
from funcgrad.core.scopes import running
from funcgrad.core.tracer import Trace, Tracer, capturing, example_of, is_traced, snapshot, tracer_of_type
from funcgrad.core.types import Array, ArrayType, Params, type_of
from funcgrad.ops import casts, shapes
from funcgrad.transforms.replay import Replay

on_record: ContextVar[Callable[[], None] | None] = ContextVar("on_record", default=None)  # called at each new node


def _is_formula_constant(x: Any) -> bool:
    """Whether to compile `x` in as a literal: a bool, an infinity, or a multiple of 0.5 from -16 to 16.

    Such a number is probably part of a formula. Any other may differ in the next call, so it becomes an input.
    """
    if type(x) is np.int64:
        return not x  # where a loop's counter starts
    return type(x) is bool or (type(x) in (int, float) and (abs(x) == np.inf or (abs(x) <= 16 and 2 * x % 1 == 0)))


class Resolver(Protocol):
    """It takes over `resolve`, for a stage that can guard its values."""

    def resolve(self, x: Tracer, use: str, converts: bool) -> Array: ...

    def abandon(self, reason: str) -> NoReturn:
        """End the trace, and have the function run uncompiled."""


class Stage(Trace):
    """A tracer's payload is its `Var`.

    With `lifting`, whatever the function closes over becomes a leading input of the graph, so that
    another closure of the same code has an equal graph. Without it, plain values become literals.
    """

    keeps_values, stages = False, True
    resolver: Resolver | None = None
    literal_ints = False  # whether integers are compiled in, so that the compiler can bound the indices
    _of_examples: Replay | None = None
    _of_closure: Replay | None = None

    def __init__(self, name: str, function: Callable[..., Any] | None = None, lifting: bool = False) -> None:
        super().__init__(name, function)
        self.lifting = lifting
        self.nodes: list[Node] = []
        self.inputs: list[Var] = []
        self.examples: Callable[[], Sequence[Array]] | None = None
        self.closure: dict[Var, Array] = {}
        self.known: dict[Hashable, tuple[Atom, Array]] = {}  # holds each value, so that its id is not reused
        self.keeper = Keeper(lasting=not lifting)
        self.checks: list[Tracer] = []  # results of `require` that must run whatever the outputs use
        self.keys: set[Var] = set()  # the values that were hashed

    def add_input(self, of: ArrayType) -> Tracer:
        self.inputs.append(Var(of.strong()))
        return self._tracer(self._weakened(self.inputs[-1]) if of.weak else self.inputs[-1])

    def gate(self) -> Tracer:
        """A boolean input for `debug.print`. It is true, except under `vmap` for examples that skip the branch."""
        return self._tracer(self._lifted("gate", np.True_, None))  # type: ignore[arg-type]

    def _tracer(self, var: Var) -> Tracer:
        return tracer_of_type(self, None, var, var.type)

    def record_node(self, primitive: Primitive, inputs: Sequence[Atom], params: Params) -> tuple[Var, ...]:
        types = primitive.shape(*(atom.type for atom in inputs), **params)
        outputs = tuple(map(Var, types if primitive.multiple else [types]))
        self.nodes.append(Node(primitive, tuple(inputs), params, outputs, current_source()))
        if self.runs_users_code and (listener := on_record.get()):
            listener()
        return outputs

    def _weakened(self, var: Var) -> Var:
        return self.record_node(casts.weaken, [var], {})[0]

    def process(self, primitive: Primitive, args: Sequence[Array], params: Params) -> Any:
        args = casts.without_long_ints(primitive, args, params)
        results = [*map(self._tracer, self.record_node(primitive, [*map(self.atom, args)], params))]
        return results if primitive.multiple else results[0]

    def atom(self, x: Array) -> Atom:
        if is_traced(x):
            x = snapshot(x)
            if x.owner is self:
                return x.payload
            if not self.lifting:
                raise TracingError(
                    f"a rule closes over a value that {x.owner.name} traces. Pass that value as an argument instead."
                )
            return self._lifted((id(x.owner), id(x.value), id(x.payload), x.weak), x, x)
        if type(x) is np.ndarray and (entries := compact(x)).size < x.size:
            single = entries.reshape(()).copy()[()] if entries.size == 1 else entries.copy()
            inner = Literal(single) if entries.size == 1 and single in (0, 1) else self.atom(single)
            return self.record_node(shapes.broadcast, [inner], {"shape": x.shape})[0]
        if type(x) is np.ndarray and self.lifting and placement.external_types:
            placement.handler.check_constant(x, self.name)
        kept = float(x) if casts.is_long(x) else self.keeper.keep(x)
        if self.lifting and not (_is_formula_constant(x) or (self.literal_ints and type(kept) in (int, np.int64))):
            return self._lifted((id(x), id(kept)), kept, x)
        if type(kept) is np.ndarray:
            kept.flags.writeable = False
        return Literal(kept)

    def _lifted(self, key: Hashable, value: Array, original: Array) -> Atom:
        if key not in self.known:
            of = type_of(value)
            var = Var(of.strong())
            self.closure[var] = value
            self.known[key] = self._weakened(var) if of.weak else var, original
        return self.known[key][0]

    def output(self, x: Array) -> Atom:
        x = casts.attach(x, *self.checks) if self.checks else x
        atom = self.atom(x if is_traced(x) or self.lifting else casts.strong(x))
        if isinstance(atom, Literal):
            return Literal(casts.strong(atom.value))
        return self.record_node(casts.astype, [atom], {"dtype": atom.type.dtype})[0] if atom.type.weak else atom

    def example(self, tracer: Tracer) -> Array:
        if self.examples is None:
            return None
        if self._of_examples is None:
            given = dict(zip(self.inputs, self.examples(), strict=True))
            source = functools.cache(lambda var: example_of(given[var] if var in given else self.closure[var]))
            self._of_examples = Replay(self.nodes, source)
        return self._of_examples.value(tracer.payload)

    def resolve(self, tracer: Tracer, use: str, converts: bool = False) -> Array:
        """A value that depends only on what the function closes over is computed again, outside it."""
        if self.resolver:
            return self.resolver.resolve(tracer, use, converts)
        if not self.lifting:  # a function with custom rules, whose one graph must serve every transform of it
            around = [trace.resolver for trace in running.get() if trace.stages and trace.runs_users_code]
            if around and around[-1]:
                around[-1].abandon(f"{use} needs a value inside a function with custom rules. Use np.where or fg.cond")
            return tracer
        self._of_closure = self._of_closure or Replay(self.nodes, self.closure.get)
        # The function may be a branch that is not taken, so its errors, effects and loops must stay inside it.
        with suppress(Exception):
            value = self._of_closure.value(tracer.payload, lambda node: not (node.effects or node.primitive.nests))
            return tracer if value is None else value
        return tracer


def stage(
    f: Callable[..., Sequence[Array]],
    types: Sequence[ArrayType],
    name: str,
    function: Callable[..., Any] | None = None,
    examples: Callable[[], Sequence[Array]] | None = None,
    capture: bool = False,
    users: bool = False,
) -> tuple[Graph, list[Array]]:
    """The graph of a user's flat function, and the closed-over values that are its first inputs.

    With `capture`, work that involves only outer tracers is staged too, instead of done at once. `users` says that `f`
    is a whole function or body of the user's, as opposed to a rule.
    """
    with Stage(name, function, lifting=True) as trace, capturing(trace) if capture else nullcontext():
        trace.examples, trace.runs_users_code = examples, users
        outputs = [*map(trace.output, f(*map(trace.add_input, types)))]
    trace.keeper.verify()
    graph = Graph([*trace.closure, *trace.inputs], trace.nodes, outputs)
    return graph, [*map(casts.strong, trace.closure.values())]


def derive(f: Callable[..., Sequence[Array]], types: Sequence[ArrayType], name: str = "a loop or a branch") -> Graph:
    """The graph of a flat function that closes over nothing traced, such as a transform of another graph."""
    with Stage(name) as trace:
        outputs = [*map(trace.output, f(*map(trace.add_input, types)))]
    return Graph(trace.inputs, trace.nodes, outputs)
