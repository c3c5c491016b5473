"""The emitter that lowering rules are handed, with the walk that lowers a graph node by node."""

import collections
import contextvars
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from funcgrad.compiler.complexes.splitting import PART_DTYPES, flattened, has_complex, paired, real_graph
from funcgrad.compiler.cpu.maths import NoLowering
from funcgrad.compiler.ir.arrays import Concatenation, Constant, Lazy, View, size_of
from funcgrad.compiler.ir.host import Target
from funcgrad.compiler.ir.llvm import BOOL, F64, I64, is_native
from funcgrad.compiler.ir.plan import Callback
from funcgrad.compiler.loops.preparation import has_adjoint, prepared
from funcgrad.compiler.loops.residuals import cannot_fail
from funcgrad.compiler.lowering import draws, exponentials, factorisations, products, rows, scans, windows
from funcgrad.compiler.lowering.convolutions import with_convolutions
from funcgrad.compiler.lowering.fission import split_scan
from funcgrad.compiler.lowering.in_place import Ownership, updates
from funcgrad.compiler.lowering.loops import less
from funcgrad.compiler.lowering.operations import Overwritable, unmarked
from funcgrad.compiler.lowering.pairs import Pair, Pairs, joined, whole
from funcgrad.control.cond import cond_p
from funcgrad.control.imperative import WRITES
from funcgrad.control.loops import while_p
from funcgrad.control.scan import scan_p
from funcgrad.core import lowering, tree
from funcgrad.core.errors import blame
from funcgrad.core.graph import Atom, Graph, Literal, Node, hashable
from funcgrad.core.integers import TOO_LONG, BeyondIntegers
from funcgrad.core.nans import replayed_source
from funcgrad.core.types import ArrayType, Shape
from funcgrad.ops import arithmetic, floats, indexing, logic, shapes
from funcgrad.transforms.staging import derive

_MAX_COST = 1500  # a value that costs more instructions is stored, so that no kernel grows without bound
_MAX_NESTING = 32  # the deepest nesting of concatenations, since they are walked recursively
_NEGATIVE = "Integers to negative integer powers are not allowed."  # NumPy's own words
_INCREMENTS = arithmetic.add, arithmetic.subtract
# The operations that can overflow an int64, each with the float version that is used to detect that.
_MAY_OVERFLOW: dict[Any, Callable[..., Any]] = {
    **{p: p for p in (*_INCREMENTS, arithmetic.negative, arithmetic.absolute)},
    **{p: p for p in (arithmetic.multiply, arithmetic.square, arithmetic.power)},
    floats.left_shift: lambda x, y: x * 2.0**y,
    logic.floor_divide: lambda x, y: x / arithmetic.where(y == 0, np.inf, y),
}


class NotNative(Exception):
    """The graph has a dtype that native code cannot hold. Its arguments are that dtype, and the line if known."""


def can_hold(dtype: np.dtype) -> bool:
    return is_native(dtype) or dtype in PART_DTYPES


def require_native(graph: Graph, bodies: bool = False) -> None:
    for body in (body for node in graph.nodes for body in node.subgraphs()) if bodies else ():
        require_native(body, bodies)
    places = [*((n.inputs + n.outputs, n.source) for n in graph.nodes), (graph.inputs + graph.outputs, None)]
    for atoms, source in places:
        if other := [atom.type.dtype for atom in atoms if not can_hold(atom.type.dtype)]:
            raise NotNative(other[0], source)


class _Weak(NamedTuple):
    """Marks an operand as a Python scalar, which an elementwise rule must know in order to promote dtypes."""

    value: Lazy
    dtype: np.dtype
    shape: Shape = ()
    weak: bool = True


def _is_unwieldy(x: Lazy) -> bool:
    return x.cost > _MAX_COST or (type(x) is Concatenation and (x.regions > _MAX_COST or x.nesting > _MAX_NESTING))


def _wrapped(m: Any, exact: Any, estimate: Any) -> Any:
    """Whether the integer `exact` has overflowed. If so it is about 2**64 or more from its float `estimate`."""
    return abs(exact.cast(F64) - estimate) > 2.0**62


class Emitter(Pairs):
    """`core/lowering.py` describes what rules may use of it. Each base class adds one kind of operation."""

    def __init__(self, target: Target, strip_mining: bool) -> None:
        super().__init__(target, strip_mining)
        self.literals: list[np.ndarray] = []  # the arguments that follow the inputs
        self._ready: dict[int, Graph] = {}  # by id: the bodies that were prepared along with the graph that holds them

    @property
    def _as_protocol(self) -> lowering.Emitter:
        """`self`, typed as rules see it. The cast is safe, since rules only pass back arrays that we gave them."""
        return cast(lowering.Emitter, self)

    draw = draws.draw
    accumulate, argsort, search, positions = rows.accumulate, rows.argsort, rows.search, rows.positions
    argsort_end = rows.argsort_end
    overlap_add, windows = windows.overlap_add, windows.windows
    matmul = products.matmul
    add_matmul = products.add_matmul
    cholesky, lu, lapack = factorisations.cholesky, factorisations.lu, factorisations.lapack
    diagonal, exponential = factorisations.diagonal, exponentials.exponential
    solve, substitute, swapped = factorisations.solve, factorisations.substitute, factorisations.swapped

    def scan(self, body: Graph, groups: Sequence[Sequence[Lazy]], length: int, reverse: bool) -> list[Lazy]:
        require_native(body, bodies=has_complex(body))
        results = scans.scan(self, real_graph(body), [flattened(group, Pair) for group in groups], length, reverse)
        return paired(results, body.out_types[: len(body.outputs) - len(groups[-1])], Pair)

    def inline(
        self,
        graph: Graph,
        operands: Sequence[Lazy],
        adding: Mapping[int, View] | None = None,
        owned: Sequence[View] = (),
    ) -> list[Any]:
        """Lower a graph and return its results.

        `adding` maps the positions of some results to accumulators. Those results are added there, and returned as
        None. The buffers of the `owned` views may be overwritten.
        """
        if has_adjoint(graph) or (id(graph) not in self._ready and any(n.primitive is while_p for n in graph.nodes)):
            require_native(graph, bodies=True)
            self._note_ready(graph := prepared(graph))
        graph = with_convolutions(graph)
        atoms = [*graph.outputs, *(atom for node in graph.nodes for atom in node.inputs)]
        require_native(graph, bodies=(is_complex := has_complex(graph)))
        if is_complex:
            parts = self.inline(real_graph(graph), flattened(operands, Pair), adding, owned)
            return paired(parts, graph.out_types, Pair)
        uses = collections.Counter(atoms)
        sole_use: dict[Atom, Node] = {
            node.outputs[0]: node for node in graph.nodes if len(node.outputs) == 1 == uses[node.outputs[0]]
        }
        values: dict[Atom, Lazy] = dict(zip(graph.inputs, operands, strict=True))

        def read(atom: Atom) -> Lazy:
            return self._literal(atom) if isinstance(atom, Literal) else values[atom]

        terms, absorbed = self._terms([(graph.outputs[i], total) for i, total in (adding or {}).items()], sole_use)
        late = [x for term, _ in terms for x in (term.inputs if isinstance(term, Node) else [term])]
        ownership = Ownership(graph, values, owned, late)
        for place, node in enumerate(graph.nodes):
            if not absorbed.isdisjoint(node.outputs):
                continue
            updated = updates(node)
            claimed = {i: ownership.claim(place, node, i, self.copy) for i, _ in updated.values()}
            given = [Overwritable(x) if (x := claimed.get(i)) else read(atom) for i, atom in enumerate(node.inputs)]
            results = self._lower(node, given)
            values.update(zip(node.outputs, results, strict=True))
            if node.primitive not in WRITES or len(given) > 2:  # a write at a fixed index may have stayed lazy
                for i in range(len(results)) if node.primitive in (while_p, cond_p) else updated:
                    ownership.adopt(results[i])
            ownership.note(node.outputs)
        for term, total in terms:
            if isinstance(term, Node):
                self.source = term.source
                rest = [*map(read, term.inputs[1:])]
                first = (
                    Constant.of(0, total.dtype, total.shape)
                    if term.primitive is indexing.add_at
                    else read(term.inputs[0])
                )
                term.primitive.lower_add(self._as_protocol, total, first, *rest, **term.params)  # type: ignore[misc]
            else:
                self.store(total, read(term), "add")
        return [None if adding and i in adding else read(atom) for i, atom in enumerate(graph.outputs)]

    def _note_ready(self, graph: Graph) -> None:
        self._ready[id(graph)] = graph
        for node in graph.nodes:
            for body in node.subgraphs() if node.primitive in (while_p, cond_p) else ():
                self._note_ready(body)

    def expand(self, f: Callable[..., Any], *operands: Lazy, as_list: bool = False) -> Any:
        """Trace the NumPy function `f` on these operands, and lower its graph in place of an operation."""
        context = contextvars.copy_context()
        context.run(replayed_source.set, self.source)
        graph = context.run(
            derive, lambda *args: tree.leaves(f(*args)), [ArrayType(x.shape, x.dtype) for x in operands]
        )
        results = self.inline(graph, operands)
        return results[0] if len(results) == 1 and not as_list else results

    def _literal(self, atom: Literal) -> Lazy:
        if size_of(atom.type) <= 1:
            return Constant.of(atom.value if size_of(atom.type) else 0, atom.type.dtype, atom.type.shape)

        def make() -> View:
            self.literals.append(np.ascontiguousarray(atom.value))
            return self.argument(atom.type)

        return self.once(hashable(atom.value), 0, make)

    def _terms(self, pending: list[tuple[Atom, View]], sole_use: Mapping[Any, Node]) -> tuple[list[Any], set[Atom]]:
        """Split sums into terms, so that a product, a reduction or a scatter can add directly into its accumulator.

        Returns each term with its accumulator, and the values that no longer need to be computed.
        """
        terms: list[tuple[Node | Atom, View]] = []
        absorbed = set()
        for atom, total in pending:
            node = sole_use.get(atom) if size_of(total) else None
            primitive = node and node.primitive
            if node is None:
                terms.append((atom, total))
                continue
            if primitive is arithmetic.add and all(x.type == atom.type for x in node.inputs):
                pending += [(x, total) for x in node.inputs]
            elif primitive is shapes.transpose:
                pending.append((node.inputs[0], self.transpose(total, shapes.inverse_permutation(node.params["axes"]))))
            elif primitive is shapes.reshape and total.contiguous:
                pending.append((node.inputs[0], self.reshape(total, node.inputs[0].type.shape)))
            elif node.primitive.lower_add:
                terms.append((node, total))
                pending += [(node.inputs[0], total)] if primitive is indexing.add_at else []
            else:
                terms.append((atom, total))
                continue
            absorbed.add(atom)
        return terms, absorbed

    def _lower(self, node: Node, operands: list[Any]) -> Sequence[Lazy]:
        primitive, self.source = node.primitive, node.source

        def lower() -> Sequence[Lazy]:
            if primitive is scan_p and (parts := split_scan([x.type for x in node.inputs], **node.params)):
                return self.inline(parts, [*map(unmarked, operands)])
            weak = [primitive.pointwise and atom.type.weak for atom in node.inputs]
            given: list[Any] = [_Weak(x, x.dtype) if flag else x for x, flag in zip(operands, weak, strict=True)]
            try:
                out: Any = primitive.lower and primitive.lower(self._as_protocol, *given, **node.params)
            except NoLowering:
                out = None
            results = self._call_back(node, operands) if out is None else out if primitive.multiple else [out]
            if (
                primitive is arithmetic.power
                and out is not None
                and out.dtype.kind == "i"
                and type(operands[1]) is not Constant
            ):
                self.raise_if(
                    self.map(less, BOOL, operands[1], Constant.of(0, operands[1].dtype)), ValueError, _NEGATIVE
                )
            # Checking a counter at every step would slow the loop, so `Loops` checks it once, afterwards.
            counting = self.loops and primitive in _INCREMENTS and Constant in map(type, operands)
            if primitive in _MAY_OVERFLOW and all(weak) and node.outputs[0].type.dtype == I64 and not counting:
                self._check_overflow(results[0], _MAY_OVERFLOW[primitive], operands)
            return [self.materialise(x) if _is_unwieldy(x) else x for x in results]

        # An operation with no `vjps` may index or loop, and one with an effect prints. Neither may be deduplicated, or
        # hoisted out of a loop, which might run zero times.
        if primitive.vjps is None or primitive.effect:
            return lower()
        key = primitive, hashable(node.params), *operands, *(atom.type.weak for atom in node.inputs)
        depth = max(x.depth for x in operands)
        if not cannot_fail(node):  # it stays inside any loop that may take no steps
            depth = max([depth, *(d for d, loop in self.loops.items() if loop.length is None and d <= self.depth)])
        return self.once(key, depth, lower)

    def _check_overflow(self, result: Lazy, on_floats: Callable[..., Any], integers: Sequence[Lazy]) -> None:
        """Emit an overflow check for an int64 that represents a Python integer, since those never wrap around."""
        estimate = self.expand(on_floats, *(self.cast(x, F64) for x in integers))
        self.raise_if(self.map(_wrapped, BOOL, result, estimate), BeyondIntegers, TOO_LONG)

    def call_back_joined(self, node: Node, parts: Sequence[Lazy]) -> list[View]:
        """Call back for a node that has complex values, given and returning their parts."""
        return flattened(self._call_back(node, paired(parts, (x.type for x in node.inputs), Pair)), Pair)

    def _call_back(self, node: Node, operands: Sequence[Lazy]) -> list[View]:
        outs, count = [self.empty(var.type) for var in node.outputs], len(operands)

        def run(*memory: np.ndarray) -> None:
            arrays = [joined(x, atom.type.dtype) for x, atom in zip(memory, node.inputs + node.outputs, strict=True)]
            args = [x.item() if atom.type.weak else x[()] for x, atom in zip(arrays, node.inputs, strict=False)]
            try:
                results = node.primitive.forward(*args, **node.params)
            except Exception as error:
                blame(error, node.source)
                raise
            for out, result in zip(arrays[count:], results if node.primitive.multiple else [results], strict=True):
                out[...] = result

        views = [*map(self.laid_out, operands), *map(whole, outs)]
        self.append(Callback(run, views, node.primitive.label(node.params), node.source), *views[count:])
        return outs
