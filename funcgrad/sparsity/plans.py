"""From a function's graph to a program for the entries of its derivative."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from funcgrad.control.bodies import cut
from funcgrad.core.constants import fingerprint
from funcgrad.core.errors import DensityError, FuncgradWarning, Source, warn
from funcgrad.core.graph import Graph, Node, Var, dependents
from funcgrad.core.nans import explaining
from funcgrad.core.scopes import Setting
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import indexing, masks
from funcgrad.ops.casts import attach, cast
from funcgrad.ops.families import with_batch
from funcgrad.sparsity import dependence as d
from funcgrad.sparsity.analysis import Analysis
from funcgrad.sparsity.colouring import Colouring, colouring, count_of, fewest_possible, star_colouring
from funcgrad.sparsity.sets import ID, boolean, rows_of
from funcgrad.transforms.batching import vmap_flat
from funcgrad.transforms.forward import jvp_flat
from funcgrad.transforms.staging import derive
from funcgrad.transforms.tape import vjp_flat
from funcgrad.watching.observer import Unobserved

_MOVES = {"getitem", "reshape", "transpose", "broadcast", "concatenate", "split", "contiguous", "setitem", "attach"}
_MAX_PLANS = 8
_LEAST_DENSE = 100  # rows and columns, below which a dense derivative is not worth a warning


def _size(types: Sequence[ArrayType]) -> int:
    return sum(math.prod(of.shape) for of in types)


def gradient_of(graph: Graph, consts: int) -> Graph:
    """The graph of the gradient, in all inputs but the first `consts`."""

    def gradient(*args: Array) -> list[Array]:
        (value,), _, pullback = vjp_flat(graph, args, [i >= consts for i in range(len(args))])
        return [*map(masks.dense, pullback([value.dtype.type(1)])[consts:], graph.in_types[consts:])]

    with Setting(explaining, True):  # so that each node has the line of its operation
        return derive(gradient, graph.in_types)


def _pattern(graph: Graph, consts: Sequence[Array]) -> tuple[csr_array, Analysis]:
    types = graph.in_types[len(consts) :]
    analysis = Analysis(_size(types), _size(graph.out_types))
    known = [d.independent(of.shape) if x is None else x for x, of in zip(consts, graph.in_types, strict=False)]
    with np.errstate(all="ignore"):
        outs = analysis.run(graph, [*known, *analysis.columns(types)])
    return d.listed(analysis.sets, outs, [of.shape for of in graph.out_types]), analysis


def _gathers(graph: Graph, consts: Sequence[Array]) -> list[Node]:
    """The nodes that pick entries of the inputs with known arrays of indices."""
    inputs = graph.inputs[len(consts) :]
    unknown = [var for var, x in zip(graph.inputs, consts, strict=False) if x is None]
    varying, uncertain = dependents(graph.nodes, inputs), dependents(graph.nodes, [*inputs, *unknown])
    copies, found = set(inputs), []
    for node in graph.nodes:
        others = [atom for atom in node.inputs if atom not in copies]
        if node.primitive.name not in _MOVES or len(others) == len(node.inputs) or not varying.isdisjoint(others):
            continue
        if uncertain.isdisjoint(atom for atom in others if not atom.type.inexact):
            if node.primitive is indexing.getitem and any(atom.type.shape for atom in others):
                found.append(node)
            else:
                copies.update(node.outputs)
    return found


def _seeds(colours: np.ndarray, types: Sequence[ArrayType], anchor: Array) -> list[Array]:
    """For each array, true where it has each colour. The program computes them, which is quicker than reading them."""
    count = count_of(colours)
    seeds: list[Array] = []
    parts = np.split(colours.astype(np.min_scalar_type(-count)), np.cumsum([math.prod(of.shape) for of in types]))
    for part, of in zip(parts, types, strict=False):
        if not of.inexact or not count_of(part):
            seeds.append(None)
            continue
        part = part.reshape(of.shape)
        for axis in range(part.ndim):  # a colour that an axis does not change is stored once
            widest = part.max(axis, keepdims=True)
            part = widest if np.all(part == widest) else part
        hot = attach(part, anchor) == np.arange(count, dtype=part.dtype).reshape(-1, *[1] * part.ndim)
        seeds.append(hot)
    return seeds


def _products(
    linear: Callable[..., Sequence[Array]],
    seeds: list[Array],
    sides: tuple[Sequence[ArrayType], Sequence[ArrayType]],
    masked: bool,
) -> list[Array]:
    """The results of a linear function, which goes from arrays of one side's types to the other's, for each seed."""

    def seed(hot: Array, of: ArrayType) -> masks.Derivative:
        ones = None if hot is None else np.broadcast_to(cast(hot, of.dtype), of.shape)
        return masks.Masked(ones, hot, clean=True) if masked and hot is not None else ones

    def product(*hots: Array) -> list[Array]:
        return [*map(masks.dense, linear([*map(seed, hots, sides[0])]), sides[1])]

    count = next(len(x) for x in seeds if x is not None)
    results = vmap_flat(product, seeds, [True] * len(seeds))
    return [with_batch(x, flag, count).reshape(-1) for x, flag in zip(*results, strict=True)]


def _by_arrays(places: np.ndarray, counts: Sequence[int], sides: Sequence[Sequence[ArrayType]]) -> np.ndarray:
    """Positions in the products, for when each array's part of all the products lies together."""
    moved, start = [], 0
    for count, types in zip(counts, sides, strict=True):
        for of in types:
            size = math.prod(of.shape)
            moved.append(np.arange(start, start := start + count * size).reshape(count, size))
    if all(len(types) == 1 or not count for count, types in zip(counts, sides, strict=True)):
        return places
    return np.concatenate([np.hstack(group).ravel() for group in cut(moved, len(sides[0])) if group])[places]


class _Problem(NamedTuple):
    """A function whose Jacobian is compressed, and the graph that gives its inputs from those of the user's."""

    graph: Graph
    inputs: Graph | None
    colouring: Colouring


class Plan:
    """The pattern of a graph's Jacobian or Hessian in its last inputs, and how to compute the entries.

    If the function starts by gathering entries, as from a list of edges, the gathered arrays are taken as its inputs.
    Each then meets only its own edge, which needs few colours and no gathers of tangents.
    """

    def __init__(self, graph: Graph, consts: Sequence[Array], hessian: bool, given: csr_array | None) -> None:
        self._consts, self._hessian = len(consts), hessian
        self._symmetric = hessian and not graph.foreign  # a user's rule need not be a true gradient
        self._widest: Source | None = None
        self.dense: Sequence[tuple[str, Source | None]] = ()
        gathers = _gathers(graph, consts) if given is None else []
        if not (gathers and self._plan_after(gathers, graph, consts)):
            self.whole = whole = self._differentiated(graph)
            self.pattern = self._found(whole, consts) if given is None else given
            self._problem = _Problem(whole, None, self._coloured(self.pattern))
            self._assemble(self._problem.colouring.places, None)
        self.colors = self._problem.colouring.count

    def _differentiated(self, graph: Graph) -> Graph:
        return gradient_of(graph, self._consts) if self._hessian else graph

    def _found(self, graph: Graph, consts: Sequence[Array]) -> csr_array:
        pattern, analysis = _pattern(graph, consts)
        self.dense, self._widest = list(analysis.dense), analysis.sets.widest_source()
        if self._symmetric:
            pattern = pattern.multiply(pattern.T).tocsr()
            pattern.sort_indices()
        return pattern

    def warn_if_dense(self) -> None:
        if min(self.pattern.shape) >= _LEAST_DENSE and self.pattern.nnz > math.prod(self.pattern.shape) / 2:
            message = "this line makes the derivative dense, so fg.jacfwd, fg.jacrev or fg.hessian would be quicker."
            warn(FuncgradWarning, message, self._widest)

    def _coloured(self, pattern: csr_array) -> Colouring:
        if self._symmetric and not (pattern != pattern.T).nnz:
            return star_colouring(pattern)
        return colouring(pattern)

    def _plan_after(self, gathers: Sequence[Node], graph: Graph, consts: Sequence[Array]) -> bool:
        """Plan for the function of the gathered arrays, unless that takes more colours."""
        fixed, leaves = cut(graph.inputs, len(consts))
        gathered: list[Var] = [node.outputs[0] for node in gathers]
        taken = {*map(id, gathers)}
        rest = Graph([*graph.inputs, *gathered], [n for n in graph.nodes if id(n) not in taken], graph.outputs)
        used = {*rest.outputs, *(atom for node in rest.nodes for atom in node.inputs)}
        variables = [var for var in (*leaves, *gathered) if var in used]
        inputs = Graph(graph.inputs, [node for node in graph.nodes if not node.primitive.effect], variables).silent
        inner = self._differentiated(Graph([*fixed, *variables], rest.nodes, rest.outputs))
        try:
            picks, pattern = _pattern(inputs, consts)[0], self._found(inner, consts)
        except DensityError:  # in many copies, perhaps, of a few unknowns
            return False
        column_of = np.full(picks.shape[0], -1, ID)
        column_of[rows_of(picks)] = picks.indices
        rows, columns = rows_of(pattern), column_of[pattern.indices]
        rows, shape = (
            (column_of[rows], picks.shape[1:] * 2) if self._hessian else (rows, (pattern.shape[0], picks.shape[1]))
        )
        kept = np.flatnonzero((rows >= 0) & (columns >= 0))
        keys = rows[kept] * np.int64(shape[1]) + columns[kept]
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        self.pattern = boolean(rows[kept[order[starts]]], columns[kept[order[starts]]], shape)
        found = self._coloured(pattern)
        least = (self.pattern.nnz // max(shape[0], 1) + 1) // 2 if self._symmetric else fewest_possible(self.pattern)
        if found.count > least and found.count > self._coloured(self.pattern).count:
            return False
        self._problem = _Problem(inner, inputs, found)
        self._assemble(found.places[kept[order]], starts)
        return True

    def _assemble(self, places: np.ndarray, starts: np.ndarray | None) -> None:
        """Entry `i` is the sum of the products at `places[starts[i] : starts[i + 1]]`."""
        graph, _, found = self._problem
        counts, sides = (
            (count_of(found.columns), count_of(found.rows)),
            (graph.out_types, graph.in_types[self._consts :]),
        )
        places = _by_arrays(places, counts, sides)
        places = places.astype(ID if places.max(initial=0) < 2**31 else np.int64)
        self._first, self._later = places, None
        if starts is not None and len(starts) < len(places):
            entries = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(places)))
            self._first, self._later = places[starts], (np.delete(places, starts), np.delete(entries, starts))
        for x in (self._first, *(self._later or ())):
            x.flags.writeable = False

    def entries(self, args: Sequence[Array], dtype: np.dtype, masked: bool = False) -> Array:
        """The entries, in the pattern's order. `args` are the graph's inputs.

        With `masked`, which is slower, a seed's zeros are structural, so an infinite slope spoils no other entry.
        """
        graph, inputs, found = self._problem
        if not self.pattern.nnz:
            return np.zeros(0, dtype)
        consts, point = args[: self._consts], inputs(*args) if inputs else args[self._consts :]
        in_types, anchor, parts = graph.in_types[self._consts :], args[-1], []
        if count_of(found.columns):
            f = functools.partial(graph, *consts)
            seeds = _seeds(found.columns, in_types, anchor)
            parts += _products(lambda ts: jvp_flat(f, point, ts)[1], seeds, (in_types, graph.out_types), masked)
        if count_of(found.rows):
            f = functools.partial(graph.silent if parts else graph, *consts)
            pullback = vjp_flat(f, point, [True] * len(point))[2]
            seeds = _seeds(found.rows, graph.out_types, anchor)
            parts += _products(pullback, seeds, (graph.out_types, in_types), masked)
        products = np.concatenate([cast(x, dtype) for x in parts])
        entries = indexing.pick(products, self._first)
        if self._later:
            places, targets = self._later
            entries = indexing.add_at(entries, indexing.pick(products, places), targets, index=())
        return entries


_plans: dict[Hashable, Plan] = {}


def plan_for(
    graph: Graph, consts: Sequence[Array | None], hessian: bool = False, given: csr_array | None = None
) -> Plan:
    """`consts` has the values of the graph's first inputs, or None for those that may change. The latest are kept."""
    key = graph, hessian, *(None if x is None else fingerprint(np.asarray(x)) for x in consts)
    reusable = given is None and not graph.foreign
    if not (reusable and (plan := _plans.pop(key, None))):
        with Unobserved():
            plan = Plan(graph, consts, hessian, given)
    if reusable:
        _plans[key] = plan
        for old in list(_plans)[:-_MAX_PLANS]:
            _plans.pop(old, None)
    return plan
