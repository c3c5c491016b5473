"""The pass that sends each access in a loop straight to the array that it views, with only the checks that it needs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from funcgrad.compiler.loops import accesses, intervals
from funcgrad.compiler.loops.accesses import Path
from funcgrad.compiler.loops.intervals import INDEX, Interval, Intervals
from funcgrad.control.cond import cond_p
from funcgrad.control.imperative import VIEWS, WRITES, accesses_sparsely, holds_while, index_arrays
from funcgrad.control.loops import while_p
from funcgrad.control.pruning import substituted
from funcgrad.control.scan import as_while, scan_p
from funcgrad.core.graph import Atom, Graph, Literal, Node, Var
from funcgrad.core.lowering import Combine
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import ArrayType
from funcgrad.ops import casts, checks, indexing, shapes
from funcgrad.transforms.staging import derive

_SMALL = 16  # an array of up to this many entries lives in registers, unless an index is computed


class _Access(NamedTuple):
    """A part of `array`. With `part`, it is `array` after that has been written there."""

    array: Atom
    path: Path = ()
    indices: tuple[Atom, ...] = ()
    part: Any = None
    combine: Combine | None = None

    def then(self, rest: "_Access") -> "_Access":
        return rest._replace(array=self.array, path=self.path + rest.path, indices=self.indices + rest.indices)


def spliced(graph: Graph, operands: Sequence[Atom], results: Sequence[Var], like: Node) -> list[Node]:
    """The nodes of a newly staged graph, to stand in for the node `like` with these operands and results."""
    made = {var for node in graph.nodes for var in node.outputs}
    names: dict[Any, Any] = dict(zip(graph.inputs, operands, strict=True))
    copies = []
    for output, result in zip(graph.outputs, results, strict=True):
        if output in made and output not in names:
            names[output] = result
        else:
            copies.append(Node(casts.attach, (output,), {}, (result,), None))
    nodes = substituted([*graph.nodes, *copies], names)
    return [n._replace(outputs=tuple(names.get(x, x) for x in n.outputs), source=like.source) for n in nodes]


class _Block:
    def __init__(self, graph: Graph, bounds: Sequence[Interval]) -> None:
        self.nodes: list[Node] = []
        self.bounds = Intervals((var, x) for var, x in zip(graph.inputs, bounds, strict=False) if x != intervals.ANY)
        self.views: dict[Atom, _Access] = {}  # each is one step
        self.writes: dict[Atom, _Access] = {}
        self.overwritten: set[Atom] = set()
        self.originals: dict[Atom, Atom] = {}  # of the copies of indices
        self.checked: set[tuple[Atom, int]] = set()
        self.positions: dict[tuple[Atom, int], Atom] = {}
        for node in graph.nodes:
            self._visit(node)

    def _emit(self, like: Node, primitive: Primitive, inputs: tuple[Atom, ...], of: ArrayType, **params: object) -> Var:
        self.nodes.append(Node(primitive, inputs, params, (out := Var(of),), like.source))
        return out

    def _visit(self, node: Node) -> None:
        primitive = node.primitive
        if primitive is scan_p and (accesses_sparsely(body := node.params["body"]) or holds_while(body)):
            loop = derive(lambda *args: as_while(*args, **node.params), [x.type for x in node.inputs])
            for part in spliced(loop, node.inputs, node.outputs, node):
                self._visit(part)
        elif primitive in (while_p, cond_p):
            self.nodes.append(addressed_control(node, [self.bounds[x] for x in node.inputs]))
            self.overwritten.update(node.inputs[node.params.get("consts", 0) :] if self._may_write(node) else ())
        elif primitive is checks.check_index:
            self._check(node, node.inputs[0], node.params["size"])
        elif primitive in VIEWS or primitive in WRITES:
            self._access(node)
        else:
            if (
                primitive in (casts.weaken, casts.astype)
                and node.inputs[0].type.strong() == node.outputs[0].type.strong()
            ):
                self.originals[node.outputs[0]] = self.originals.get(node.inputs[0], node.inputs[0])
            if self.bounds.note(node) and primitive is not casts.astype and all(x.type.weak for x in node.inputs):
                # NumPy's integers get no check for overflow.
                first = self._emit(node, casts.astype, node.inputs[:1], INDEX, dtype=INDEX.dtype)
                node = node._replace(inputs=(first, *node.inputs[1:]))
            self.nodes.append(node)

    @staticmethod
    def _may_write(node: Node) -> bool:
        return any(var.type.shape for var in node.outputs)

    def _check(self, node: Node, i: Atom, size: int) -> None:
        i, (low, high) = self.originals.get(i, i), self.bounds[i]
        if (low < -size or high >= size) and (i, size) not in self.checked:
            self.checked.add((i, size))
            strong = self._emit(node, casts.astype, (i,), INDEX, dtype=INDEX.dtype) if i.type.weak else i
            self.nodes.append(Node(checks.check_index, (strong,), {"size": size}, (), node.source))

    def _position(self, node: Node, i: Atom, size: int) -> Atom:
        self._check(node, i, size)
        if (key := (self.originals.get(i, i), size)) not in self.positions:
            if self.bounds[i].low < 0:
                i = self._emit(node, accesses.position, (i, Literal(np.int64(size))), INDEX)
            self.positions[key] = i
        return self.positions[key]

    def _step(self, node: Node) -> _Access:
        array, arrays = node.inputs[0], index_arrays(node)
        if not arrays:
            (name, argument), *_ = node.params.items()
            return _Access(array, (("index" if name == "index" else node.primitive.name, argument),))
        if any(i.type != INDEX for i in arrays) or not math.prod(array.type.shape):
            return _Access(array, (("gather", len(arrays)),), arrays)
        positions = tuple(self._position(node, i, size) for i, size in zip(arrays, array.type.shape, strict=False))
        return _Access(array, (("rows", len(arrays)),), positions)

    def _access(self, node: Node) -> None:
        step = self._step(node)
        if node.primitive in WRITES:
            self.overwritten.add(step.array)
            step = step._replace(part=node.inputs[1], combine="add" if node.primitive is indexing.add_at else None)
        write = self._written_back(node, step) or (step if step.part else None)
        self.nodes.append(self._write(node, write) if write else self._read(node, step))

    def _write(self, node: Node, access: _Access) -> Node:
        if access.path[-1][0] == "gather" and not access.combine:  # its rule must see to repeated indices
            return node
        self.writes[node.outputs[0]] = access
        self.overwritten.add(access.array)
        inputs, params = (access.array, access.part, *access.indices), {"path": access.path, "combine": access.combine}
        return node._replace(primitive=accesses.write, inputs=inputs, params=params) if _is_direct(access) else node

    def _read(self, node: Node, step: _Access) -> Node:
        (out,), access = node.outputs, self._from_root(step)
        if out.type.shape and step.path[0][0] != "gather":
            self.views[out] = step
        last = self.writes.get(access.array)
        if last and not (out.type.shape or last.combine) and (last.path, last.indices) == (access.path, access.indices):
            return node._replace(primitive=casts.attach, inputs=(last.part,), params={})  # it was just written
        if node.primitive is not indexing.getitem or not _is_direct(access):
            return node
        params = {"path": access.path, "shape": out.type.shape}
        return node._replace(primitive=accesses.read, inputs=(access.array, *access.indices), params=params)

    def _from_root(self, access: _Access) -> _Access:
        """The same part of the outermost array that still has these entries."""
        found = access
        while view := self.views.get(access.array):
            access = view.then(access)
            if access.array in self.overwritten:
                break
            if all(kind != "reshape" for kind, _ in access.path[1:]):  # strides cannot express every later one
                found = access
        return found

    def _written_back(self, node: Node, step: _Access) -> _Access | None:
        """If the node puts a view that has been written back into its array, the same write into that array."""
        new = step.part or step.array
        if node.primitive is indexing.getitem or step.combine or not (inner := self.writes.get(new)):
            return None
        if not (view := self.views.get(inner.array)) or any(kind == "reshape" for kind, _ in inner.path):
            return None
        (kind, argument), *_ = view.path
        if node.primitive is shapes.transpose:
            undone = kind == "transpose" and argument == shapes.inverse_permutation(node.params["axes"])
        elif node.primitive is shapes.reshape:
            undone = kind == "reshape" and view.array.type == node.outputs[0].type
        else:
            undone = view == _Access(step.array, step.path, step.indices)
        return view.then(inner) if undone else None


def _is_direct(access: _Access) -> bool:
    """Whether an access gains by being one operation. The others keep their lazy forms."""
    if access.path[0][0] == "gather":
        return False
    return accesses.has_indices(access.path) or (len(access.path) > 1 and math.prod(access.array.type.shape) > _SMALL)


def addressed(graph: Graph, bounds: Sequence[Interval] = ()) -> Graph:
    """A body with direct accesses, given bounds on its first inputs."""
    return Graph(graph.inputs, _Block(graph, bounds).nodes, graph.outputs)


def addressed_control(node: Node, bounds: Sequence[Interval]) -> Node:
    """A loop or a branch with direct accesses, given bounds on its operands."""
    if node.primitive is cond_p:
        return node._replace(params={name: addressed(branch, bounds[1:]) for name, branch in node.params.items()})
    test, body, consts = (node.params[name] for name in ("test", "body", "consts"))
    inner = addressed(body, intervals.in_body(test, body, consts, bounds))
    return node._replace(params={**node.params, "test": addressed(test, bounds[:consts]), "body": inner})
