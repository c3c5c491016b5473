"""Staging a user's body, and the graphs that transforms derive from it."""

import itertools
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from funcgrad.control import streams
from funcgrad.core import tree
from funcgrad.core.errors import Source, TracingError
from funcgrad.core.graph import Atom, Graph, Node, Var, dependents, derivation, muted
from funcgrad.core.origins import is_library
from funcgrad.core.scopes import Setting, running
from funcgrad.core.tree import TreeDef
from funcgrad.core.types import Array, ArrayType, Tree
from funcgrad.ops import masks
from funcgrad.ops.casts import cast
from funcgrad.ops.families import types_of, with_batch
from funcgrad.ops.indexing import in_sparse_loop
from funcgrad.ops.masks import Derivative
from funcgrad.transforms import effects, writes
from funcgrad.transforms.batching import vmap_flat
from funcgrad.transforms.boundary import flatten_arrays
from funcgrad.transforms.effects import Run
from funcgrad.transforms.flat import chosen, spread
from funcgrad.transforms.forward import jvp_flat
from funcgrad.transforms.numbering import Numbering
from funcgrad.transforms.staging import derive, stage
from funcgrad.transforms.tape import vjp_flat
from funcgrad.transforms.wrappers import require_function

T = TypeVar("T")
Flags: TypeAlias = tuple[bool, ...]


def cut(items: Sequence[T], *counts: int) -> list[Sequence[T]]:
    """Split `items` into slices of these lengths, and a last slice with the rest."""
    return [items[a:b] for a, b in itertools.pairwise([*itertools.accumulate(counts, initial=0), len(items)])]


class Body(NamedTuple):
    """A function of trees, staged as a graph. Unlike the graph's, `out_types` mark Python scalars as weak."""

    graph: Graph
    consts: list[Array]
    out_def: TreeDef
    out_types: list[ArrayType]
    written: list[int]  # the positions of the arguments that the function wrote into
    links: tuple[streams.Link, ...] = ()  # the generators that it drew from. Their states are the graph's last results


def summary(numbering: Numbering, body: Body) -> Hashable:
    words = [static for static in body.out_def.statics if not callable(static[1])]
    generators = [id(link.bits) for link in body.links if link.outer]
    return numbering.graph(body.graph, body.consts), body.out_def.num_leaves, *words, *generators


def stage_body(
    name: str,
    f: Callable[..., Tree],
    in_def: TreeDef,
    types: Sequence[ArrayType],
    examples: Callable[[], Sequence[Array]],
    capture: bool = False,
    prepare: Callable[[Sequence[Array]], Sequence[Any]] | None = None,
    originals: Mapping[int, Any] | None = None,
    **checks: Any,
) -> Run[Body]:
    """Stage `f` as a graph, checking its side effects. `checks` are the options of `effects.run_once`.

    A transform that replaces one ordinary call, as `jit` does, passes `prepare` to turn the tracers into `f`'s
    arguments. Enums in the result are then kept as static values, and adapted code may draw from generators.
    `originals` is for `Streams`.
    """
    require_function(f, name)

    def call() -> Body:
        found: list[Any] = []

        def flat(*leaves: Array) -> list[Array]:
            given = prepare(leaves) if prepare else leaves
            drawn = streams.Streams(running.get()[-1], originals or {}) if prepare else None
            with streams.following(drawn):
                result = writes.call_for_result(name, f, in_def, given)
            links, states = drawn.close() if drawn else ((), [])
            outs, out_def = flatten_arrays(result, f"{name}: the function's result", enums=bool(prepare))
            found.extend((out_def, types_of(outs), [i for i, x in enumerate(given) if writes.is_written(x)], links))
            return [*outs, *states]

        with _explaining_traced_sizes(name):
            return Body(*stage(flat, types, name, f, examples, capture, users=True), *found)

    return effects.run_once(name, call, [f, *tree.structural(in_def)], summary, follows_draws=bool(prepare), **checks)


def single_use(body: Body) -> bool:
    """The value of `repeats` for a function whose graph is run only once."""
    return False


@contextmanager
def _explaining_traced_sizes(name: str) -> Iterator[None]:
    """Restore our error for a traced size, as in `np.zeros(n)`. NumPy replaces it with an unhelpful `TypeError`."""
    try:
        yield
    except TypeError as error:
        if not str(error).startswith("expected a sequence of integers") or "Traced<" not in str(error):
            raise
        frames = traceback.walk_tb(error.__traceback__)
        lines = [Source(f.f_code.co_filename, line) for f, line in frames if not is_library(f.f_globals)]
        raise TracingError(
            f"a shape depends on a value that {name} traces. Make the size a static argument of jit, or use the "
            "largest size with np.where.",
            lines[-1] if lines else None,
        ) from error


def with_dtypes(graph: Graph, dtypes: Sequence[np.dtype]) -> Graph:
    """`graph` with its first results cast."""
    if all(of.dtype == dtype for of, dtype in zip(graph.out_types, dtypes, strict=False)):
        return graph

    def converted(*args: Array) -> list[Array]:
        outs = graph(*args)
        return [*map(cast, outs, dtypes), *outs[len(dtypes) :]]

    return derive(converted, graph.in_types)


def sharing_consts(first: Body, second: Body) -> tuple[Graph, Graph, list[Array]]:
    """Two bodies as graphs that both take the closed-over values of both."""
    graphs = with_shared_inputs(first.graph, len(first.consts), second.graph, len(second.consts))
    return *graphs, [*first.consts, *second.consts]


def with_shared_inputs(first: Graph, first_own: int, second: Graph, second_own: int) -> tuple[Graph, Graph]:
    """Two graphs, each of which starts with this many inputs of its own, as graphs that start with those of both."""

    def widened(graph: Graph, position: int, unused: Sequence[ArrayType]) -> Graph:
        return Graph(
            [*graph.inputs[:position], *map(Var, unused), *graph.inputs[position:]], graph.nodes, graph.outputs
        )

    return widened(first, first_own, second.in_types[:second_own]), widened(second, 0, first.in_types[:first_own])


def _differentiable(nodes: Iterable[Node]) -> Iterable[Node]:
    """The nodes that have a derivative, with only the results that do."""
    inexact = (node._replace(outputs=tuple(v for v in node.outputs if v.type.inexact)) for node in nodes)
    return (node for node in inexact if node.primitive.vjps != ())


@derivation
def affected(graph: Graph, flags: Flags, smoothly: bool) -> Flags:
    """Which results depend on the flagged inputs; with `smoothly`, through operations that have a derivative."""
    reached = dependents(_differentiable(graph.nodes) if smoothly else graph.nodes, chosen(graph.inputs, flags))
    return tuple(atom in reached for atom in graph.outputs)


def affecting(graph: Graph, flags: Flags) -> Flags:
    """Which inputs the flagged results depend on through operations that have a derivative."""
    reached: set[Atom] = set(chosen(graph.outputs, flags))
    for node in _differentiable(reversed(graph.nodes)):
        if not reached.isdisjoint(node.outputs):
            reached.update(node.inputs)
    return tuple(var in reached for var in graph.inputs)


def either(a: Iterable[bool], b: Iterable[bool]) -> Flags:
    return tuple(x or y for x, y in zip(a, b, strict=True))


def around_loop(graph: Graph, flags: Iterable[bool], consts: int, carries: int, smoothly: bool) -> tuple[Flags, Flags]:
    """Which inputs and results of a loop's body depend on the flagged inputs, as a fixed point over the carries."""
    ins = tuple(flags)
    while True:
        outs = affected(graph, ins, smoothly)
        before, carry, after = cut(ins, consts, carries)
        grown = either(carry, outs[:carries])
        if grown == carry:
            return ins, grown + outs[carries:]
        ins = (*before, *grown, *after)


def interleave(values: Sequence[T], tangents: Iterable[Any], flags: Flags) -> list[T]:
    """Each value, followed by its tangent if it is flagged, so that groups such as the carries stay contiguous."""
    return [
        x for value, t, flag in zip(values, tangents, flags, strict=True) for x in ((value, t) if flag else (value,))
    ]


def with_tangents(values: Sequence[Array], tangents: Sequence[Derivative], flags: Flags) -> list[Array]:
    dense = [
        masks.dense(t, of) if flag else None for t, of, flag in zip(tangents, types_of(values), flags, strict=True)
    ]
    return interleave(values, dense, flags)


def separate(mixed: Sequence[Array], flags: Flags) -> tuple[list[Array], list[Array]]:
    """The inverse of `interleave`."""
    remaining = iter(mixed)
    pairs = [(next(remaining), next(remaining) if flag else None) for flag in flags]
    return [value for value, _ in pairs], [tangent for _, tangent in pairs]


def jvp_graph(graph: Graph, ins: Flags, outs: Flags, sparse: bool = False) -> Graph:
    """`graph` with tangents interleaved among its flagged inputs and results. `sparse` is for `in_sparse_loop`."""
    return _jvp_graph(graph, ins, outs, sparse or in_sparse_loop.get())


@derivation
def _jvp_graph(graph: Graph, ins: Flags, outs: Flags, sparse: bool) -> Graph:
    types = interleave(graph.in_types, graph.in_types, ins)
    with Setting(in_sparse_loop, sparse):
        return derive(lambda *mixed: with_tangents(*jvp_flat(graph, *separate(mixed, ins)), outs), types)


@derivation
def batched_graph(graph: Graph, ins: Flags, outs: Flags, size: int) -> Graph:
    """`graph` with a leading batch axis on its flagged inputs and results."""

    def batched(*args: Array) -> list[Array]:
        results = zip(*vmap_flat(graph, args, ins), outs, strict=True)
        return [with_batch(x, has, size) if needs else x for x, has, needs in results]

    return derive(batched, [of.stacked(size) if flag else of for of, flag in zip(graph.in_types, ins, strict=True)])


def rerun_pullback(
    graph: Graph, args: Sequence[Array], wanted: Sequence[bool], once: bool = True
) -> Callable[..., Any]:
    """The pullback of a graph, found by running it again with its prints suppressed, since it has run once already."""
    with Setting(muted, True):  # for the forward rules of custom derivatives
        return vjp_flat(graph.silent, args, wanted, once=once)[2]


@derivation
def pullback_graph(graph: Graph, wanted: Flags, seeded: Flags) -> Graph:
    """The VJP as a graph, which recomputes the forward pass.

    It maps the inputs and the cotangents of the `seeded` results to the cotangents of the `wanted` inputs.
    """

    def pull(*flat: Array) -> list[Array]:
        args, seeds = cut(flat, len(wanted))
        ds = rerun_pullback(graph, args, wanted)(spread(seeds, seeded))
        return [*map(masks.dense, chosen(ds, wanted), chosen(graph.in_types, wanted))]

    return derive(pull, [*graph.in_types, *chosen(graph.out_types, seeded)])


def kept(args: Sequence[Array], wanted: Sequence[bool], keep: Callable[[Array], Array]) -> list[Array]:
    return [x if flag else keep(x) for x, flag in zip(args, wanted, strict=True)]


def present(ds: Iterable[Derivative]) -> Flags:
    return tuple([d is not None for d in ds])
