"""Running a graph on dependences in place of values. A loop is stepped through, so that its counters are known."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from funcgrad.control import bodies
from funcgrad.core.errors import RuleError, Source, TracingError
from funcgrad.core.graph import Atom, Graph, Literal, Node, Var
from funcgrad.core.types import ArrayType
from funcgrad.ops.reuse import Box, other_references
from funcgrad.sparsity import dependence as d
from funcgrad.sparsity import loops, rules
from funcgrad.sparsity.dependence import UNKNOWN, Value, independent, is_known, one_layer, pooled
from funcgrad.sparsity.rules import shapes_of
from funcgrad.sparsity.sets import ID, Sets, entry_limit
from funcgrad.sparsity.writes import Writes
from funcgrad.transforms.flat import chosen, spread

_OUT_OF_DOMAIN = ArithmeticError, IndexError, np.linalg.LinAlgError
_LINEAR = {
    *("add", "subtract", "negative", "astype", "where", "maximum", "minimum", "clip", "fabs", "conjugate", "imag"),
    *("reshape", "transpose", "broadcast", "windows.view", "windows.add", "weaken", "attach", "contiguous", "require"),
    *("sum", "max", "min", "cumsum", "setitem", "add_at", "split", "concatenate", "getitem", "pick", "fft"),
    *("scan", "while", "cond", "jit", "checkpoint"),  # whose bodies speak for themselves
}
_BILINEAR = {"multiply", "matmul", "sliding_dot"}


class _Step(NamedTuple):
    node: Node
    rule: Callable[[Node, list[Value]], Value]
    on_known: Callable[..., Any] | None  # for when all the operands are known
    inputs: list[int]  # positions in the list of values
    last_uses: list[int]
    outputs: list[int]


class Analysis:
    """Follows dependence on `columns` inputs. With `curvature`, it notes the pairs that meet in a nonlinear way too."""

    def __init__(self, columns: int, rows: int, curvature: bool = False) -> None:
        self.sets = Sets(columns, entry_limit(rows, columns))
        self.writes = Writes(self.sets)
        self.dense: dict[tuple[str, Source | None], None] = {}  # the operations that had no rule
        self.pairs: set[tuple[int, int]] | None = set() if curvature else None
        self._programs: dict[int, tuple[Graph, list[Any], list[_Step], list[int]]] = {}
        self._jvps: dict[Any, tuple[Node, Graph | None]] = {}
        self._inside: frozenset[str] = frozenset()  # the names of the custom rules that are being followed
        self._ids = functools.cache(self.sets.union)

    def columns(self, types: Sequence[ArrayType]) -> list[Value]:
        """The inputs, of these types."""
        return d.pieces(np.arange(1, self.sets.columns + 1, dtype=ID), [of.shape for of in types])

    def run(self, graph: Graph, args: list[Value]) -> list[Value]:
        """It empties `args`, so that an array which nothing else holds can be written in place."""
        if id(graph) not in self._programs:
            self._programs[id(graph)] = graph, *self._program(graph.silent)
        _, start, steps, outputs = self._programs[id(graph)]
        values, sets = args + start, self.sets
        args.clear()
        for node, rule, on_known, inputs, last_uses, results in steps:
            operands = [values[i] for i in inputs]
            for i in last_uses:
                values[i] = None
            if on_known and UNKNOWN.isdisjoint(map(type, operands)):
                out = on_known(*operands)
            else:
                sets.source = node.source
                out = rule(node, operands)
            if node.primitive.multiple:
                for i in reversed(results):
                    values[i] = out.pop()
            else:
                values[results[0]] = out
            out = None
        return [values[i] for i in outputs]

    def attempt(self, graph: Graph, args: list[Value]) -> list[Value] | None:
        """Run a body that may not be reached. None if it fails on what is known, so that it gives no results."""
        try:
            return self.run(graph, args)
        except _OUT_OF_DOMAIN:
            return None

    def _program(self, graph: Graph) -> tuple[list[Any], list[_Step], list[int]]:
        used = [*(atom for node in graph.nodes for atom in (*node.inputs, *node.outputs)), *graph.outputs]
        places: dict[Atom, int] = {atom: i for i, atom in enumerate(dict.fromkeys([*graph.inputs, *used]))}
        start = [atom.value if type(atom) is Literal else None for atom in places][len(graph.inputs) :]
        steps, live = [], set(graph.outputs)
        for node in reversed(graph.nodes):
            last_uses = [places[atom] for atom in set(node.inputs) - live]
            live.update(node.inputs)
            inputs, outputs = ([places[atom] for atom in atoms] for atoms in (node.inputs, node.outputs))
            steps.append(_Step(node, self._rule(node), _on_known(node), inputs, last_uses, outputs))
        return start, steps[::-1], [places[atom] for atom in graph.outputs]

    def _rule(self, node: Node) -> Callable[[Node, list[Value]], Value]:
        primitive, name = node.primitive, node.primitive.name
        own = {"cond": self._cond, "while.adjoint": self._adjoint}
        own |= dict.fromkeys(["custom_call", "rnn", "lstm", "gru"], self._custom)
        own |= {"scan": functools.partial(loops.scan, self), "while": functools.partial(loops.repeat, self)}
        own |= dict.fromkeys(["jit", "checkpoint"], lambda node, args: self.run(node.params["body"], args))
        own |= dict.fromkeys(["setitem", "add_at"], self.writes)
        own |= dict.fromkeys(["bitwise_and", "logical_and"], _conjunction)
        if name in own:
            rule = own[name]
        elif primitive.vjps == () or not (any(var.type.inexact for var in node.outputs) or name in rules.RULES):
            return _without_derivative
        elif name in rules.RULES or primitive.pointwise:
            rule = functools.partial(rules.RULES.get(name, rules.pointwise), self.sets)
        else:
            rule = self.densely
        return rule if self.pairs is None or name in _LINEAR else functools.partial(self._curved, rule)

    def densely(self, node: Node, args: list[Value]) -> Value:
        if any(map(d.varies, args)):
            self.dense[node.primitive.label(node.params), node.source] = None
        return rules.mixing(math.inf)(self.sets, node, args)

    def joined(self, a: Value, b: Value, shape: tuple[int, ...]) -> Value:
        """What may be either value."""
        same = a is b or (is_known(a) and is_known(b) and np.array_equal(a, b))
        return a if same else pooled(self.sets, [a, b], shape)

    def _cond(self, node: Node, args: list[Value]) -> Value:
        test, branches = args.pop(0), (node.params["if_true"], node.params["if_false"])
        if is_known(test):
            return self.run(branches[not test], args)
        # Both sides add to an array that nothing else holds, or a branch in a loop would copy it at every step.
        order, boxes, shapes = [*map(id, args)], {id(x): Box(x) for x in args}, shapes_of(node.outputs)
        args.clear()
        with self.writes.sharing([box.value for box in boxes.values() if not other_references(box)]):
            results = [self.attempt(branch, [boxes[key].value for key in order]) for branch in branches]
        return [*map(self.joined, *(outs or map(independent, shapes) for outs in results), shapes)]

    def _custom(self, node: Node, args: list[Value]) -> Value:
        """The pattern is that of the derivative's own rule, and not of the function."""
        moving, name = tuple(map(d.varies, args)), node.primitive.label(node.params)
        if not any(moving):
            return _without_derivative(node, args)
        outs = tuple(var.type.inexact for var in node.outputs)
        if (key := (id(node), moving)) not in self._jvps:
            self._jvps[key] = node, _jvp_of(node, moving, outs)
        if (jvp := self._jvps[key][1]) is None or name in self._inside:  # a rule may apply its own function
            return self.densely(node, args)
        # A slope may read an operand whose tangent the rule ignores, which matters only to second derivatives.
        pairs = zip(args, shapes_of(node.inputs), strict=True)
        values = [x if is_known(x) or self.pairs is not None else independent(shape) for x, shape in pairs]
        outer, self._inside = self._inside, self._inside | {name}
        _, tangents = bodies.separate(self.run(jvp, list(bodies.interleave(values, args, moving))), outs)
        self._inside = outer
        pairs = zip(tangents, shapes_of(node.outputs), strict=True)
        return [t if d.varies(t) else independent(shape) for t, shape in pairs]

    def _curved(self, rule: Callable[[Node, list[Value]], Value], node: Node, args: list[Value]) -> Value:
        """Note which sets a second derivative of the operation may join."""
        name, given = node.primitive.name, [*args]
        out = rule(node, args)
        shape = node.outputs[0].type.shape
        if name in _BILINEAR and not all(map(d.varies, given)):
            return out
        if name in ("multiply", "divide"):
            self._note(given[0] if name == "multiply" else out, given[1], shape)
        else:
            for result, var in zip(out if node.primitive.multiple else [out], node.outputs, strict=True):
                self._note(result, result, var.type.shape)
        return out

    def gave_up(self, node: Node, args: list[Value]) -> Value:
        """For a loop that counts as dense, in its second derivatives too."""
        return self.densely(node, args) if self.pairs is None else self._curved(self.densely, node, args)

    def _note(self, a: Value, b: Value, shape: tuple[int, ...]) -> None:
        assert self.pairs is not None
        if not (d.varies(a) and d.varies(b)):
            return
        if shape:
            self.pairs.update(zip(*(one_layer(self.sets, x, shape).ravel().tolist() for x in (a, b)), strict=True))
        else:
            self.pairs.add((self._ids(a), self._ids(b)))

    def _adjoint(self, node: Node, args: list[Value]) -> Value:
        """A loop's pullback depends on the cotangents by its Jacobian, and on its arguments by its Hessian."""
        loop, wanted, seeded = (node.params[name] for name in ("loop", "wanted", "seeded"))
        _, operands, seeds = bodies.cut(args, 1, len(wanted))
        flags = [flag or d.varies(x) for x, flag in zip(operands, wanted, strict=True)]
        sizes = [math.prod(of.shape) for of in chosen(loop.in_types, flags)]
        inner = Analysis(sum(sizes), sum(sizes), curvature=True)
        inner.dense = self.dense
        columns = spread(inner.columns(chosen(loop.in_types, flags)), flags)
        outs = inner.run(loop, [x if own is None else own for x, own in zip(operands, columns, strict=True)])
        links: list[Any] = [(inner._hessian(), chosen(operands, flags), chosen(loop.in_types, flags))]
        if any(map(d.varies, seeds)):
            types = chosen(loop.out_types, seeded)
            links.append(
                (d.listed(inner.sets, chosen(outs, seeded), [of.shape for of in types]).T.tocsr(), seeds, types)
            )
        self.sets.source, unions = node.source, []
        for pattern, values, types in links:
            ids = [one_layer(self.sets, x, of.shape).ravel() for x, of in zip(values, types, strict=True)]
            unions.append(self.sets.unions(np.concatenate(ids)[pattern.indices], np.diff(pattern.indptr)))
        results = d.pieces(d.merged(self.sets, unions), [of.shape for of in chosen(loop.in_types, flags)])
        return chosen(spread(results, flags), wanted)

    def _hessian(self) -> csr_array:
        pairs = np.array(sorted(self.pairs or ()), ID).reshape(-1, 2)
        left, right = (self.sets.listed(np.arange(len(pairs)), ids, len(pairs)) for ids in pairs.T)
        half = self.sets.product(left.T.tocsr(), right, pairs[:, 1], self.sets.limit)
        return half + half.T


def _on_known(node: Node) -> Callable[..., Any] | None:
    """A user's primitive may read state, and writes and branches must not copy their arrays."""
    primitive = node.primitive
    if primitive.foreign or primitive.name in ("setitem", "add_at", "cond") or any(g.foreign for g in node.subgraphs()):
        return None
    forward = functools.partial(primitive.forward, **node.params) if node.params else primitive.forward
    return (lambda *args: [*forward(*args)]) if primitive.multiple else forward


def _jvp_of(node: Node, moving: tuple[bool, ...], outs: tuple[bool, ...]) -> Graph | None:
    inputs = tuple(Var(atom.type.strong()) for atom in node.inputs)
    try:
        return bodies.jvp_graph(Graph(inputs, [node._replace(inputs=inputs)], node.outputs), moving, outs)
    except (RuleError, TracingError):
        return None


def _conjunction(node: Node, args: list[Value]) -> Value:
    """A false operand settles it, as a counter ends a loop that a `break` may have ended sooner."""
    of = node.outputs[0].type
    false = not of.shape and any(is_known(x) and not x for x in args)
    return of.dtype.type(0) if false else independent(of.shape)


def _without_derivative(node: Node, args: list[Value]) -> Value:
    results = [*map(independent, shapes_of(node.outputs))]
    return results if node.primitive.multiple else results[0]
