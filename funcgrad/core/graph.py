"""Staged programs: small typed graphs that compare by structure, and their interpreter."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from funcgrad.core.constants import fingerprint
from funcgrad.core.errors import Source, blame
from funcgrad.core.integers import check_growth
from funcgrad.core.nans import explaining, replayed_source, watching_nans
from funcgrad.core.primitive import Primitive
from funcgrad.core.scopes import Setting, running
from funcgrad.core.tracer import bind
from funcgrad.core.types import Array, ArrayType, Params, type_of

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

on_graph: list[Callable[["Graph"], None]] = []  # each is given every new graph. The tests put the verifier here
muted: ContextVar[bool] = ContextVar("muted", default=False)  # silences debug.print when a function is rerun


class _cached(Generic[T]):
    """`functools.cached_property` without Python 3.11's lock, which a forked child could inherit held."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute = compute

    def __get__(self, instance: Any, owner: type) -> T:
        return vars(instance).setdefault(self.compute.__name__, self.compute(instance))


class Var:
    """An input of a graph, or a result of one of its nodes."""

    __slots__ = ("type",)

    def __init__(self, of: ArrayType) -> None:
        self.type = of


class Literal:
    """A plain value that is part of a graph's structure."""

    __slots__ = ("type", "value")

    def __init__(self, value: Array) -> None:
        self.value = value
        self.type = type_of(value)


Atom: TypeAlias = Var | Literal


class Node(NamedTuple):
    primitive: Primitive
    inputs: tuple[Atom, ...]
    params: Params
    outputs: tuple[Var, ...]
    source: Source | None

    def subgraphs(self) -> Iterator["Graph"]:
        """The graphs among its parameters, including the `.graph` of a function with custom rules."""
        values = (getattr(value, "graph", value) for value in self.params.values())
        return (value for value in values if isinstance(value, Graph))

    @property
    def effects(self) -> bool:
        return self.primitive.effect or (self.primitive.nests and any(body.effects for body in self.subgraphs()))


class Graph:
    """A pure function from flat inputs to flat outputs, none of them weak.

    Nodes that neither the outputs nor an effect need are dropped.
    """

    def __init__(self, inputs: Iterable[Var], nodes: Sequence[Node], outputs: Iterable[Atom]) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.nodes = needed_nodes(nodes, self.outputs)
        for listener in on_graph:
            listener(self)

    @_cached
    def effects(self) -> bool:
        return any(node.effects for node in self.nodes)

    @property
    def silent(self) -> "Graph":
        """The same function without its effects, for running it a second time."""
        if not self.effects:
            return self
        nodes = [
            node._replace(params={name: getattr(value, "silent", value) for name, value in node.params.items()})
            for node in self.nodes
            if not node.primitive.effect
        ]
        return Graph(self.inputs, nodes, self.outputs)

    @_cached
    def in_types(self) -> tuple[ArrayType, ...]:
        return tuple(var.type for var in self.inputs)

    @_cached
    def out_types(self) -> tuple[ArrayType, ...]:
        return tuple(atom.type for atom in self.outputs)

    @_cached
    def foreign(self) -> bool:
        """Whether transforming the graph runs a user's rules."""
        return any(node.primitive.foreign or any(g.foreign for g in node.subgraphs()) for node in self.nodes)

    def key(self, of_params: Callable[[Params], Hashable]) -> tuple[Hashable, ...]:
        """The graph's structure, with a key for the parameters of each node."""
        variables = [*self.inputs, *(var for node in self.nodes for var in node.outputs)]
        numbers: dict[Atom, int] = {var: i for i, var in enumerate(variables)}

        def name(atoms: Iterable[Atom]) -> Hashable:
            return tuple(hashable(atom.value) if isinstance(atom, Literal) else numbers[atom] for atom in atoms)

        # Source lines are part of the key, so that an error in cached code names the right line.
        nodes = ((node.primitive, name(node.inputs), of_params(node.params), node.source) for node in self.nodes)
        return self.in_types, name(self.outputs), *nodes

    @_cached
    def _key(self) -> tuple[Hashable, ...]:
        return self.key(hashable)

    @_cached
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._key == other._key

    def __call__(self, *args: Array) -> list[Array]:
        """Interpret the graph through `bind`, so that any transform can follow it."""
        values: dict[Atom, Array] = dict(zip(self.inputs, args, strict=True))
        stage = traces[-1] if self.effects and (traces := running.get()) and traces[-1].stages else None
        with Setting(replayed_source, None):
            for node in self.nodes:
                operands = [atom.value if isinstance(atom, Literal) else values[atom] for atom in node.inputs]
                replayed_source.set(node.source)
                try:
                    if operands and type(operands[0]) is int:
                        check_growth(node.primitive.name, operands)
                    if stage and node.effects:  # even with plain operands, it belongs in the staged program
                        out = stage.process(node.primitive, operands, node.params)
                    else:
                        out = bind(node.primitive, operands, node.params)
                except Exception as error:
                    blame(error, node.source)
                    raise
                values.update(zip(node.outputs, out if node.primitive.multiple else (out,), strict=True))
        return [atom.value if isinstance(atom, Literal) else values[atom] for atom in self.outputs]


def needed_nodes(nodes: Sequence[Node], outputs: Iterable[Atom]) -> tuple[Node, ...]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) or node.effects:
            needed.update(node.inputs)
            kept.append(node)
    return tuple(reversed(kept))


def dependents(nodes: Iterable[Node], sources: Iterable[Atom]) -> set[Atom]:
    """`sources` and every variable that is computed from one of them."""
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


def hashable(value: Any) -> Hashable:
    """A key for a static value that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    kind: Any = type(value)
    if kind in (tuple, list):
        return kind, *map(hashable, value)
    if kind is dict:
        return kind, *((key, hashable(item)) for key, item in value.items())
    if kind is slice:
        return kind, value.start, value.stop, value.step
    if kind is float:
        return kind, value.hex(), math.copysign(1, value)
    if isinstance(value, np.ndarray | np.generic | complex):
        return kind, fingerprint(np.asarray(value))
    return kind, value


def derivation(derive: F) -> F:
    """Cache a function of a graph by the graph's structure, except with a user's rules or under `debug_nans`."""
    cached = functools.lru_cache(maxsize=512)(derive)

    @functools.wraps(derive)
    def lookup(graph: Graph, *args: Hashable) -> Any:
        # Only under `debug_nans` and `explain` does a derivative's node get the line of its operation.
        return (derive if graph.foreign or watching_nans.get() or explaining.get() else cached)(graph, *args)

    return cast(F, lookup)
