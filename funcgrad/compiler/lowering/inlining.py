"""The walk that lowers a graph, node by node."""

import collections
import contextvars
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from funcgrad.compiler.cpu.maths import NoLowering
from funcgrad.compiler.ir.arrays import Concatenation, Constant, Lazy, View, size_of
from funcgrad.compiler.ir.llvm import I64, is_native
from funcgrad.compiler.ir.plan import Callback
from funcgrad.compiler.lowering.fission import split_scan
from funcgrad.control.scan import scan_p
from funcgrad.core import tree
from funcgrad.core.errors import blame
from funcgrad.core.graph import Atom, Graph, Literal, Node, hashable
from funcgrad.core.nans import replayed_source
from funcgrad.core.types import ArrayType, Shape
from funcgrad.ops import arithmetic, floats, indexing, logic, shapes
from funcgrad.transforms.staging import derive

if TYPE_CHECKING:
    from funcgrad.compiler.lowering.emitter import Emitter

_MAX_COST = 1500  # instructions, from which a value is stored, so that no kernel grows without bound
_MAX_NESTING = 32  # of pieces within pieces, which are walked by recursion
_STEPS = arithmetic.add, arithmetic.subtract
# The operations that can take an integer past 64 bits, and what each is on floats.
_GROWING: dict[Any, Callable[..., Any]] = {
    **{p: p for p in (*_STEPS, arithmetic.negative, arithmetic.absolute)},
    **{p: p for p in (arithmetic.multiply, arithmetic.square, arithmetic.power)},
    floats.left_shift: lambda x, y: x * 2.0**y,
    logic.floor_divide: lambda x, y: x / arithmetic.where(y == 0, np.inf, y),
}
_WRITES = indexing.setitem, indexing.add_at


class NotNative(Exception):
    """The graph has a dtype that native code cannot hold."""


class _Weak(NamedTuple):
    """A Python scalar, as an elementwise rule must see it to promote dtypes."""

    value: Lazy
    dtype: np.dtype
    shape: Shape = ()
    weak: bool = True


def _literal(e: "Emitter", atom: Literal) -> Lazy:
    if size_of(atom.type) <= 1:
        return Constant.of(atom.value if size_of(atom.type) else 0, atom.type.dtype, atom.type.shape)

    def make() -> View:
        e.literals.append(np.ascontiguousarray(atom.value))
        return e.argument(atom.type)

    return e.once(hashable(atom.value), 0, make)


def inline(
    e: "Emitter",
    graph: Graph,
    operands: Sequence[Lazy],
    adding: Mapping[int, View] | None = None,
    in_place: Container[Atom] = (),
) -> list[Any]:
    """Lower a graph and return its results. Those in `adding` are added to a total instead.

    The values `in_place` share memory that writes overwrite, so whatever is read from them is copied at once.
    """
    atoms = [*graph.outputs, *(atom for node in graph.nodes for atom in node.inputs)]
    if not all(is_native(x.type.dtype) for x in (*atoms, *graph.inputs, *(v for n in graph.nodes for v in n.outputs))):
        raise NotNative
    uses = collections.Counter(atoms)
    sole_use: dict[Atom, Node] = {
        node.outputs[0]: node for node in graph.nodes if len(node.outputs) == 1 == uses[node.outputs[0]]
    }
    values: dict[Atom, Lazy] = dict(zip(graph.inputs, operands, strict=True))

    def read(atom: Atom) -> Lazy:
        return _literal(e, atom) if isinstance(atom, Literal) else values[atom]

    terms, absorbed = _terms(e, [(graph.outputs[i], total) for i, total in (adding or {}).items()], sole_use)
    for node in graph.nodes:
        if node.outputs[0] in absorbed:
            continue
        given, e.expiring = [*map(read, node.inputs)], None
        if node.primitive in _WRITES:
            maker = sole_use.get(node.inputs[0])
            if node.inputs[0] in in_place:
                e.barrier()
                e.expiring = given[0]
            elif maker and maker.primitive in _WRITES and maker.inputs[2:]:  # a scatter's result is its own copy
                e.expiring = given[0]
        results = _lower(e, node, given)
        if node.primitive is indexing.getitem and node.inputs[0] in in_place:
            results = [e.copy(results[0])]
        values.update(zip(node.outputs, results, strict=True))
    e.expiring = None
    for term, total in terms:
        if isinstance(term, Node):
            e.source = term.source
            rest = [*map(read, term.inputs[1:])]
            first = (
                Constant.of(0, total.dtype, total.shape) if term.primitive is indexing.add_at else read(term.inputs[0])
            )
            term.primitive.lower_add(e, total, first, *rest, **term.params)  # type: ignore[misc]
        else:
            e.store(total, read(term), "add")
    return [None if adding and i in adding else read(atom) for i, atom in enumerate(graph.outputs)]


def _terms(e: "Emitter", pending: list[tuple[Atom, View]], sole_use: Mapping[Any, Node]) -> tuple[list[Any], set[Atom]]:
    """Take sums apart, so that a product, a reduction or a scatter adds straight into its total."""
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
            pending.append((node.inputs[0], e.transpose(total, shapes.inverse_permutation(node.params["axes"]))))
        elif primitive is shapes.reshape and total.contiguous:
            pending.append((node.inputs[0], e.reshape(total, node.inputs[0].type.shape)))
        elif node.primitive.lower_add:
            terms.append((node, total))
            pending += [(node.inputs[0], total)] if primitive is indexing.add_at else []
        else:
            terms.append((atom, total))
            continue
        absorbed.add(atom)
    return terms, absorbed


def _is_unwieldy(x: Lazy) -> bool:
    return x.cost > _MAX_COST or (type(x) is Concatenation and (x.regions > _MAX_COST or x.nesting > _MAX_NESTING))


def _lower(e: "Emitter", node: Node, operands: list[Lazy]) -> Sequence[Lazy]:
    primitive, e.source = node.primitive, node.source

    def lower() -> Sequence[Lazy]:
        if primitive is scan_p and (parts := split_scan([x.type for x in node.inputs], **node.params)):
            return e.inline(parts, operands)
        weak = [primitive.pointwise and atom.type.weak for atom in node.inputs]
        given = [_Weak(x, x.dtype) if flag else x for x, flag in zip(operands, weak, strict=True)]
        try:
            out = primitive.lower and primitive.lower(e, *given, **node.params)
        except NoLowering:
            out = None
        results = _call_back(e, node, operands) if out is None else out if primitive.multiple else [out]
        counting = e.loops and primitive in _STEPS and Constant in map(type, operands)  # too slowly to overflow
        if primitive in _GROWING and all(weak) and node.outputs[0].type.dtype == I64 and not counting:
            e.require_unwrapped(results[0], _GROWING[primitive], operands)
        return [e.materialise(x) if _is_unwieldy(x) else x for x in results]

    if primitive.vjps is None:  # it may index or loop, so it must not move out of a loop that may have no steps
        return lower()
    key = primitive, hashable(node.params), *operands, *(atom.type.weak for atom in node.inputs)
    return e.once(key, max(x.depth for x in operands), lower)


def expand(e: "Emitter", f: Callable[..., Any], *operands: Lazy) -> Any:
    """Lower an operation as the traceable function that it equals."""
    context = contextvars.copy_context()
    context.run(replayed_source.set, e.source)
    graph = context.run(derive, lambda *args: tree.leaves(f(*args)), [ArrayType(x.shape, x.dtype) for x in operands])
    results = e.inline(graph, operands)
    return results[0] if len(results) == 1 else results


def _call_back(e: "Emitter", node: Node, operands: Sequence[Lazy]) -> list[View]:
    outs, count = [e.empty(var.type) for var in node.outputs], len(operands)

    def run(*arrays: np.ndarray) -> None:
        args = [x.item() if atom.type.weak else x[()] for x, atom in zip(arrays, node.inputs, strict=False)]
        try:
            results = node.primitive.forward(*args, **node.params)
        except Exception as error:
            blame(error, node.source)
            raise
        for out, result in zip(arrays[count:], results if node.primitive.multiple else [results], strict=True):
            out[...] = result

    e.append(Callback(run, [*map(e.materialise, operands), *outs]), *outs)
    return outs
