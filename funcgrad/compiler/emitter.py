"""The emitter that lowering rules are handed, and the walk that lowers a graph with it."""

import collections
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from funcgrad.compiler import products
from funcgrad.compiler.algebra import basic_index
from funcgrad.compiler.arrays import Buffer, Constant, Lazy, View, along, c_strides, join, size_of
from funcgrad.compiler.builder import BOOL, I64, is_native
from funcgrad.compiler.host import Target
from funcgrad.compiler.loops import OpenLoop
from funcgrad.compiler.maths import NoLowering
from funcgrad.compiler.plan import COMBINE, Callback, Loop, When
from funcgrad.compiler.schedule import Schedule
from funcgrad.core import tree
from funcgrad.core.errors import Source
from funcgrad.core.graph import Atom, Graph, Literal, Node, blame, hashable
from funcgrad.core.nans import replayed_source
from funcgrad.core.types import ArrayType, Shape
from funcgrad.ops import arithmetic, indexing, shapes
from funcgrad.transforms.staging import derive

_UNROLLED_REDUCTION = 4  # entries
_MAX_COST = 1500  # instructions, from which a value is stored, so that no kernel grows without bound


class NotNative(Exception):
    """The graph has a dtype that native code cannot hold."""


class _Weak(NamedTuple):
    """A Python scalar, as an elementwise rule must see it to promote dtypes."""

    value: Lazy
    dtype: np.dtype
    shape: Shape = ()
    weak: bool = True


def _outside(m: Any, i: Any, size: Any) -> Any:
    return (i < -size) | (i >= size)


def _add_position(m: Any, offset: Any, i: Any, size: Any, stride: Any) -> Any:
    return offset + m.where(i < 0, i + size, i) * stride


def _survives(m: Any, x: Any, narrowed: Any) -> Any:
    return narrowed.cast(I64).equals(x) & (narrowed < 0).equals(x < 0)


def _negation(m: Any, x: Any) -> Any:
    return ~x


def _product(m: Any, x: Any, y: Any) -> Any:
    return x * y


class Emitter(Schedule):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.arguments: list[Buffer] = []
        self.literals: dict[int, np.ndarray] = {}  # by argument
        self.loops: dict[int, OpenLoop] = {}  # those being lowered, by the depth of their body
        self._source: Source | None = None
        self._expiring: Lazy | None = None

    def argument(self, of: ArrayType) -> View:
        self.arguments.append(Buffer(of.dtype, size_of(of), 0, argument=len(self.arguments)))
        return View(self.arguments[-1], of.shape, c_strides(of.shape))

    def _literal(self, atom: Literal) -> Lazy:
        if size_of(atom.type) <= 1:
            return Constant.of(atom.value if size_of(atom.type) else 0, atom.type.dtype, atom.type.shape)

        def make() -> View:
            self.literals[len(self.arguments)] = np.ascontiguousarray(atom.value)
            return self.argument(atom.type)

        return self.once(id(atom.value), 0, make)

    def inline(self, graph: Graph, operands: Sequence[Lazy], adding: Mapping[int, View] | None = None) -> list[Any]:
        """Lower a graph and return its results. Those in `adding` are added to a total instead."""
        atoms = [*graph.outputs, *(atom for node in graph.nodes for atom in node.inputs)]
        if not all(
            is_native(x.type.dtype) for x in (*atoms, *graph.inputs, *(v for n in graph.nodes for v in n.outputs))
        ):
            raise NotNative
        uses = collections.Counter(atoms)
        sole_use: dict[Atom, Node] = {
            node.outputs[0]: node for node in graph.nodes if len(node.outputs) == 1 == uses[node.outputs[0]]
        }
        values: dict[Atom, Lazy] = dict(zip(graph.inputs, operands, strict=True))

        def read(atom: Atom) -> Lazy:
            return self._literal(atom) if isinstance(atom, Literal) else values[atom]

        terms, absorbed = self._terms([(graph.outputs[i], total) for i, total in (adding or {}).items()], sole_use)
        for node in graph.nodes:
            if node.outputs[0] not in absorbed:
                maker = sole_use.get(node.inputs[0]) if node.inputs else None
                owned = (
                    maker is not None and maker.primitive in (indexing.setitem, indexing.add_at) and maker.inputs[2:]
                )
                self._expiring = read(node.inputs[0]) if owned else None
                values.update(zip(node.outputs, self._lower(node, [*map(read, node.inputs)]), strict=True))
        for term, total in terms:
            if isinstance(term, Node):
                self._source = term.source
                rest = [*map(read, term.inputs[1:])]
                first = (
                    Constant.of(0, total.dtype, total.shape)
                    if term.primitive is indexing.add_at
                    else read(term.inputs[0])
                )
                term.primitive.lower_add(self, total, first, *rest, **term.params)  # type: ignore[misc]
            else:
                self.store(total, read(term), "add")
        return [None if adding and i in adding else read(atom) for i, atom in enumerate(graph.outputs)]

    def _terms(self, pending: list[tuple[Atom, View]], sole_use: Mapping[Any, Node]) -> tuple[list[Any], set[Atom]]:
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

    def _lower(self, node: Node, operands: list[Lazy]) -> Sequence[Lazy]:
        primitive, self._source = node.primitive, node.source

        def lower() -> Sequence[Lazy]:
            weak = [primitive.pointwise and atom.type.weak for atom in node.inputs]
            given = [_Weak(x, x.dtype) if flag else x for x, flag in zip(operands, weak, strict=True)]
            try:
                out = primitive.lower and primitive.lower(self, *given, **node.params)
            except NoLowering:
                out = None
            if out is None:
                return self._call_back(node, operands)
            return [self.materialise(x) if x.cost > _MAX_COST else x for x in (out if primitive.multiple else [out])]

        if primitive.vjps is None:  # it may index or loop, so it must not move out of a loop that may have no steps
            return lower()
        key = primitive, hashable(node.params), *operands, *(atom.type.weak for atom in node.inputs)
        return self.once(key, max(x.depth for x in operands), lower)

    def expand(self, f: Callable[..., Any], *operands: Lazy) -> Any:
        """Lower an operation as the traceable function that it equals."""
        context = contextvars.copy_context()
        context.run(replayed_source.set, self._source)
        graph = context.run(
            derive, lambda *args: tree.leaves(f(*args)), [ArrayType(x.shape, x.dtype) for x in operands]
        )
        results = self.inline(graph, operands)
        return results[0] if len(results) == 1 else results

    def apart(self, operands: Sequence[Lazy]) -> list[Lazy]:
        """The same values under new names, so that no work on them is shared with the old, or hoisted."""
        return [self.window(x) if type(x) is View else x for x in self._settled(operands)]

    def _call_back(self, node: Node, operands: Sequence[Lazy]) -> list[View]:
        outs, count = [self.empty(var.type) for var in node.outputs], len(operands)

        def run(*arrays: np.ndarray) -> None:
            args = [x.item() if atom.type.weak else x[()] for x, atom in zip(arrays, node.inputs, strict=False)]
            try:
                results = node.primitive.forward(*args, **node.params)
            except Exception as error:
                blame(error, node.source)
                raise
            for out, result in zip(arrays[count:], results if node.primitive.multiple else [results], strict=True):
                out[...] = result

        self.append(Callback(run, [*map(self.materialise, operands), *outs]), *outs)
        return outs

    def cast(self, x: Any, dtype: np.dtype) -> Lazy:
        if x.weak and x.dtype.kind == "i" and dtype.kind in "iu" and dtype != x.dtype and type(x.value) is not Constant:
            kept = self.map(_survives, BOOL, x.value, super().cast(x, dtype))
            self.require(
                kept,
                functools.partial(_fail, OverflowError, f"a Python integer is out of bounds for {dtype}", self._source),
            )
        return super().cast(x, dtype)

    def copy(self, x: Lazy) -> View:
        if x is self._expiring and type(x) is View and x.depth == self.depth:
            return x  # a scatter's result that nothing else reads
        return super().copy(x)

    def concatenate(self, pieces: Sequence[Lazy], axis: int) -> Lazy:
        joined = join(pieces, axis)
        return joined if size_of(joined) else Constant.of(0, joined.dtype, joined.shape)

    def update(self, x: Lazy, part: Lazy, arrays: Sequence[Lazy], index: tuple[Any, ...], combine: str | None) -> Lazy:
        """`x`, with `part` written or added at an index. A block of it stays lazy, as pieces around that block."""
        if not arrays and size_of(part):
            spans, sources = basic_index(x.shape, index)
            if all(span.step == 1 or len(span) == 1 for span in spans) and x.regions <= 27:
                axes = [sources.index(axis) if axis in sources else None for axis in range(len(spans))]
                block = self.rearrange(part, axes, tuple(map(len, spans)))
                old = self.select(x, spans)
                if combine and not (type(old) is Constant and not old.number):
                    block = self.map(COMBINE[combine], x.dtype, old, block)
                for axis, span in enumerate(spans):
                    before, after = range(span[0]), range(span[-1] + 1, x.shape[axis])
                    around = [
                        self.select(x, [*map(range, x.shape[:axis]), s, *spans[axis + 1 :]]) for s in (before, after)
                    ]
                    block = join([around[0], block, around[1]], axis)
                return block
        out = self.copy(x)
        self.store(self.gather(out, arrays) if arrays else self.index(out, index), part, combine)
        return out

    def reduce(self, x: Lazy, axes: Sequence[int], shape: Shape, combine: str) -> Lazy:
        of = ArrayType(shape, x.dtype)
        if size_of(x) and size_of(x) // size_of(of) <= _UNROLLED_REDUCTION:
            for axis in axes:
                rows = [self.select(x, along(x.shape, axis, range(i, i + 1))) for i in range(x.shape[axis])]
                x = functools.reduce(lambda a, b: self.map(COMBINE[combine], of.dtype, a, b), rows)
            return self.reshape(x, of.shape)
        out = self.start_reduction(of, combine)
        self.reduce_into(out, x, axes, combine)
        return out

    def reduce_into(self, out: View, x: Lazy, axes: Sequence[int], combine: str) -> None:
        if size_of(x):
            kept = self.reshape(out, shapes.reduced_shape(x.shape, axes, keepdims=True))
            self.store(self.broadcast(kept, x.shape), x, combine)

    def gather(self, x: Lazy, arrays: Sequence[Lazy]) -> Any:
        """`x[arrays]` as a view, once every index has been checked."""
        source, offset, at = self.materialise(x), Constant.of(0, I64), self._source
        for i, size, stride in zip(arrays, x.shape, source.strides, strict=False):
            bound = Constant.of(size, I64)
            self._fail_if(
                self.map(_outside, BOOL, i, bound),
                functools.partial(_fail, IndexError, f"an index is out of bounds for an axis with size {size}", at),
            )
            offset = self.map(_add_position, I64, offset, i, bound, Constant.of(stride, I64))  # type: ignore[assignment]
        rank, count = len(offset.shape), len(arrays)
        shape = offset.shape + x.shape[count:]
        if not size_of(x) or not size_of(offset):
            return Constant.of(0, x.dtype, shape)
        offsets = self.copy(offset)  # after the checks, and so is whatever reads them
        part = View(source.buffer, shape, (0,) * rank + source.strides[count:], source.offset)
        if size_of(offset) == 1:
            return self.window(part, self.reshape(offsets, ()))
        sources = [*range(rank), *[None] * (len(shape) - rank)]
        return View(part.buffer, shape, part.strides, part.offset, self.rearrange(offsets, sources, shape))

    def require(self, ok: Lazy, fail: Callable[[], Any]) -> None:
        self._fail_if(self.map(_negation, BOOL, ok), fail)

    def _fail_if(self, bad: Lazy, fail: Callable[[], Any]) -> None:
        if size_of(bad):
            any_bad = self.materialise(self.reduce(bad, range(len(bad.shape)), (), "add"))
            self.append(When(any_bad, [Callback(fail)], rare=True))

    def row(self, x: Lazy, t: Lazy) -> Any:
        """`x[t]`, for a `t` that is known to be in range."""
        shape = x.shape[1:]
        if type(x) is Constant or 0 in shape:
            return Constant(x.bits, x.dtype, shape) if type(x) is Constant else Constant.of(0, x.dtype, shape)
        x = self.materialise(x)
        shift = self.map(_product, I64, t, Constant.of(x.strides[0], I64)) if x.strides[0] else None
        return self.window(View(x.buffer, shape, x.strides[1:], x.offset), shift)

    def _settled(self, operands: Sequence[Lazy]) -> list[Lazy]:
        return [x if type(x) is Constant else self.materialise(x) for x in operands]

    @contextmanager
    def when(self, p: Lazy, taken: bool, operands: Sequence[Lazy] = ()) -> Iterator[list[Lazy]]:
        """A block that runs if `p == taken`. It gives the operands as its own, so that none of its work is hoisted."""
        condition = self.materialise(p if taken else self.map(_negation, BOOL, p))
        given = self._settled(operands)
        with self.nested(lambda body: When(condition, body)):
            yield self.apart(given)

    @contextmanager
    def loop(self, init: Sequence[Lazy], given: Sequence[Lazy], length: Any = None) -> Iterator[OpenLoop]:
        loop = OpenLoop(self, init, self._settled(given), length)
        with self.nested(lambda body: Loop(loop.steps, body)):
            self.loops[self.depth] = loop
            loop.enter()
            yield loop
            del self.loops[self.depth]
        loop.leave()

    matmul = products.matmul
    add_matmul = products.add_matmul
    flush_products = products.flush_products


def _fail(kind: type[Exception], message: str, source: Source | None) -> None:
    error = kind(message)
    blame(error, source)
    raise error
