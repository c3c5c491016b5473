"""The pass that replaces each complex variable of a graph, and of its bodies, with two real ones side by side."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from funcgrad.compiler.complexes.elementary import Complex, is_zero
from funcgrad.compiler.complexes.rules import PARTWISE, RULES
from funcgrad.compiler.loops import stacks
from funcgrad.compiler.loops.accesses import internal
from funcgrad.compiler.loops.preparation import has_adjoint, prepared
from funcgrad.control.bodies import cut
from funcgrad.control.checkpoint import checkpoint_p
from funcgrad.control.cond import cond_p
from funcgrad.control.jit import jit_p
from funcgrad.control.loops import while_p
from funcgrad.control.scan import scan_p
from funcgrad.core.graph import Atom, Graph, Literal, Node
from funcgrad.core.nans import replayed_source
from funcgrad.core.primitive import Primitive
from funcgrad.core.scopes import Setting
from funcgrad.core.tracer import is_traced, tracer_of_type
from funcgrad.core.types import ArrayType, Params, type_of
from funcgrad.ops import casts, checks, shapes
from funcgrad.ops.fourier import fft
from funcgrad.transforms.rules import custom_call
from funcgrad.transforms.staging import Stage

PART_DTYPES: dict[np.dtype, np.dtype] = {np.dtype("c8"): np.dtype("f4"), np.dtype("c16"): np.dtype("f8")}
_CONTROL = scan_p, while_p, cond_p, jit_p, checkpoint_p


def real_types(types: Iterable[ArrayType]) -> list[ArrayType]:
    def parts(of: ArrayType) -> list[ArrayType]:
        return [ArrayType(of.shape, PART_DTYPES[of.dtype])] * 2 if of.dtype.kind == "c" else [of]

    return [part for of in types for part in parts(of)]


_pop = stacks.operation("pop", lambda stack: real_types(stack.record))


def _any_complex(atoms: Iterable[Atom]) -> bool:
    return any(atom.type.dtype.kind == "c" for atom in atoms)


def _is_complex(node: Node) -> bool:
    return node.primitive is fft or _any_complex(node.inputs + node.outputs)


def has_complex(graph: Graph) -> bool:
    """A body that keeps its complex values to itself does not count, since it is split when it is lowered."""
    return _any_complex(graph.inputs + graph.outputs) or any(map(_is_complex, graph.nodes))


def flattened(values: Iterable[Any], pair: type = Complex) -> list[Any]:
    return [part for x in values for part in (x if type(x) is pair else [x])]  # type: ignore[attr-defined]


def paired(parts: Iterable[Any], types: Iterable[ArrayType], pair: type = Complex) -> list[Any]:
    remaining = iter(parts)
    return [pair(next(remaining), next(remaining)) if of.dtype.kind == "c" else next(remaining) for of in types]


def _cast(x: Any, dtype: np.dtype) -> Any:
    if dtype.kind == "c":
        part = PART_DTYPES[dtype]
        return Complex(*(casts.cast(y, part) for y in (x if type(x) is Complex else (x, 0.0))))
    if type(x) is Complex:
        x = ~is_zero(x) if dtype.kind == "b" else x.real
    return casts.cast(x, dtype)


def _fitted(x: Any, of: ArrayType) -> Any:
    """A rule's result, with the whole shape in each part."""
    if type(x) is Complex:
        return Complex(*(_fitted(part, of) for part in x))
    return x if type_of(x).shape == of.shape else shapes.broadcast(x, shape=of.shape)


def _real_params(node: Node) -> Params:
    """The parameters of a loop, a branch or a call, with its bodies split and its groups of operands counted anew."""
    params: Params = {name: real_graph(x) if type(x) is Graph else x for name, x in node.params.items()}
    if "consts" in params:
        params["consts"] = len(real_types(node.params["body"].in_types[: params["consts"]]))
    if node.primitive is scan_p:
        carries, sums, _ = cut(node.params["body"].out_types, params["carries"], params["sums"])
        params["carries"], params["sums"] = len(real_types(carries)), len(real_types(sums))
    return params


def _calling_back(node: Node) -> Primitive:
    """The node as an operation on parts, which calls its forward rule on the joined arrays."""
    return internal(
        node.primitive.name,
        shape=lambda *_: real_types(var.type for var in node.outputs),
        lower=lambda e, *parts: e.call_back_joined(node, parts),
        multiple=True,
        effect=node.effects,
        foreign=node.primitive.foreign or any(body.foreign for body in node.subgraphs()),
    )


class _ErrorOfParts(NamedTuple):
    """Makes a check's error from the parts of the values that it shows."""

    error: Callable[..., BaseException]
    types: tuple[ArrayType, ...]

    def __call__(self, *parts: Any) -> BaseException:
        values = zip(paired(parts, self.types), self.types, strict=True)
        return self.error(
            *(np.stack(x, -1).view(of.dtype)[..., 0][()] if type(x) is Complex else x for x, of in values)
        )

    def __str__(self) -> str:
        return str(self.error)


class _Splitter(Stage):
    def apply(self, primitive: Primitive, args: Sequence[Any], params: Params) -> list[Any]:
        """Record an operation even if its operands are all plain."""
        outputs = self.record_node(primitive, [x if type(x) is Literal else self.atom(x) for x in args], params)
        return [tracer_of_type(self, None, var, var.type) for var in outputs]

    def partwise(self, node: Node, args: Sequence[Any]) -> list[Any]:
        primitive, params = node.primitive, node.params

        def part(i: int) -> list[Any]:
            given = [x[i] if type(x) is Complex else x for x in args]
            if primitive in (shapes.reshape, shapes.transpose, shapes.broadcast) and not is_traced(given[0]):
                return [primitive(*given, **params)]  # so that a product still sees an imaginary part of zeros
            return self.apply(primitive, given, params)

        return [*map(Complex, part(0), part(1))] if _any_complex(node.outputs) else part(0)

    def split(self, node: Node, args: list[Any]) -> list[Any]:
        primitive, params, types = node.primitive, node.params, [var.type for var in node.outputs]
        if primitive in PARTWISE or primitive in RULES:
            given = args
            if primitive.operand_dtypes:
                given = [*map(_cast, args, primitive.operand_dtypes(*(x.type for x in node.inputs), **params))]
            if primitive is casts.astype:
                return [_fitted(given[0], *types)]
            if primitive in PARTWISE:
                return [*map(_fitted, self.partwise(node, given), types)]
            if (result := RULES[primitive](*given, **params)) is not None:
                return [_fitted(_cast(result, types[0].dtype), *types)]
        if primitive in _CONTROL:
            params = _real_params(node)
        elif primitive is custom_call:  # every transform is done, so its rules are no longer needed
            primitive, params = jit_p, {"body": real_graph(params["rules"].graph)}
        elif primitive is checks.fail:
            params = {"error": _ErrorOfParts(params["error"], tuple(x.type for x in node.inputs[1:]))}
        elif primitive is stacks.pop:
            primitive = _pop
        elif primitive is not stacks.push:
            primitive, params = _calling_back(node), {}
        return paired(self.apply(primitive, flattened(args), params), types)


def real_graph(graph: Graph) -> Graph:
    if not has_complex(graph):
        return graph
    graph = prepared(graph) if has_adjoint(graph) else graph  # derivatives come from the rules for complex numbers
    with _Splitter("complex arithmetic") as stage, np.errstate(all="ignore"):
        inputs = paired(map(stage.add_input, real_types(graph.in_types)), graph.in_types)
        values: dict[Atom, Any] = dict(zip(graph.inputs, inputs, strict=True))

        def read(atom: Atom) -> Any:
            if not isinstance(atom, Literal):
                return values[atom]
            x = np.asarray(atom.value)
            return Complex(x.real[()], x.imag[()]) if x.dtype.kind == "c" else atom.value

        for node in graph.nodes:
            with Setting(replayed_source, node.source):
                if _is_complex(node):
                    results = stage.split(node, [*map(read, node.inputs)])
                else:
                    results = stage.apply(node.primitive, [values.get(x, x) for x in node.inputs], node.params)
            values.update(zip(node.outputs, results, strict=True))
        outputs = [*map(stage.output, flattened(map(read, graph.outputs)))]
    return Graph(stage.inputs, stage.nodes, outputs)
