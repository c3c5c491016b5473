"""Finding where a right-hand side may jump: its comparisons, roundings and other discrete results.

Each has a *mode*, which is constant between jumps, and a *level*, a smooth function that is constant on the surface
where the mode changes. The level is NaN if none is known.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from funcgrad.control import bodies
from funcgrad.control.bodies import Flags
from funcgrad.core.graph import Atom, Graph, Literal, Node, derivation
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops.casts import cast
from funcgrad.ops.families import types_of
from funcgrad.scipy.odes.callbacks import FLOAT
from funcgrad.scipy.odes.system import written
from funcgrad.transforms.flat import chosen
from funcgrad.transforms.staging import derive

_COMPARISONS = "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"
_ROUNDINGS = "sign", "signbit", "floor", "ceil", "trunc", "rint", "astype"
_LOOP_SWITCHES = 256  # that are told apart in a loop of unknown length
Switch: TypeAlias = tuple[Array, Array]


def _from_nearest(out: Array, knots: Array, x: Array) -> Switch:
    if knots.ndim > 1:
        return out, np.nan
    return out, x - np.take(knots, np.argmin(abs(np.expand_dims(x, -1) - knots), -1))


# By the primitive's name, as a function of its result and its operands.
_SWITCHES: dict[str, Callable[..., Switch]] = {
    **dict.fromkeys(_COMPARISONS, lambda out, x, y: (out, x - y)),
    **dict.fromkeys(_ROUNDINGS, lambda out, *x: (out, x[0])),
    **dict.fromkeys(("floor_divide", "remainder"), lambda out, x, y: (x // y, x / y)),
    **dict.fromkeys(("argsort", "argpartition"), lambda out, *_: (out, np.nan)),
    "fmod": lambda out, x, y: (np.trunc(x / y), x / y),
    "copysign": lambda out, x, y: (np.signbit(y), y),
    "arctan2": lambda out, y, x: (np.signbit(y) & (x < 0), y),
    "searchsorted": _from_nearest,
}


def _joined(found: Sequence[Switch]) -> list[Array]:
    pairs = [(mode, np.broadcast_to(level, np.shape(mode))) for mode, level in found]
    return [np.concatenate([np.zeros(0), *(cast(pair[i], FLOAT).ravel() for pair in pairs)]) for i in (0, 1)]


def _in_branches(node: Node, operands: Sequence[Array], flags: Flags) -> list[Array]:
    branches = {name: with_switches(branch, flags[1:]) for name, branch in node.params.items()}

    def padded(taken: str) -> Graph:
        def run(*args: Array) -> list[Array]:
            *outs, modes, levels = branches[taken](*args)
            idle = {name: (np.zeros(graph.out_types[-1].shape), np.nan) for name, graph in branches.items()}
            return [*outs, *_joined([*(idle | {taken: (modes, levels)}).values()])]

        return derive(run, branches[taken].in_types)

    return node.primitive(*operands, **{name: padded(name) for name in branches})


def _in_while(node: Node, operands: Sequence[Array], flags: Flags) -> list[Array]:
    """The first steps each get a row of switches. Any later ones share a row, with summed modes and no levels."""
    test, body, consts = (node.params[name] for name in ("test", "body", "consts"))
    flags = bodies.around_loop(body, flags, consts, len(flags) - consts, smoothly=True)[0]
    width, tests, body = count(body, flags), bool(count(test, flags)), with_switches(body, flags)
    shared = _LOOP_SWITCHES // max(width, 1)
    blank = np.int64(0), np.zeros((shared + 1, width)), np.full((shared + 1, width), np.nan)
    types = [*body.in_types, *types_of(blank)]

    def step(*args: Array) -> list[Array]:
        (*carry, mode, level), (i, modes, levels) = body(*args[:-3]), args[-3:]
        modes, levels = written(modes, i, modes[i] + mode), written(levels, i, np.where(i < shared, level, np.nan))
        return [*carry, np.minimum(i + 1, shared), modes, levels]

    params = {**node.params, "test": derive(lambda *args: test(*args[:-3]), types), "body": derive(step, types)}
    *outs, _, modes, levels = node.primitive(*operands, *blank, **params)
    return [*outs, *_joined([(modes, levels), *[(outs[0], np.nan)] * tests])]


def _within(node: Node, operands: Sequence[Array], flags: Flags) -> list[Array] | None:
    """The results of a node that has a body, followed by its modes and levels. Custom rules speak for themselves."""
    name, params = node.primitive.name, node.params
    if name in ("cond", "while"):
        return (_in_branches if name == "cond" else _in_while)(node, operands, flags)
    if name == "scan":
        flags = bodies.around_loop(params["body"], flags, params["consts"], params["carries"], smoothly=True)[0]
        return node.primitive(*operands, **{**params, "body": with_switches(params["body"], flags)})
    return with_switches(params["body"], flags)(*operands) if name in ("jit", "checkpoint") else None


@derivation
def with_switches(graph: Graph, varying: Flags) -> Graph:
    """`graph`, which also returns the modes and the levels of the switches that depend on the `varying` inputs."""

    def run(*args: Array) -> list[Array]:
        values: dict[Atom, Array] = dict(zip(graph.inputs, args, strict=True))
        smooth: set[Atom] = {var for var in chosen(graph.inputs, varying) if var.type.inexact}
        found: list[Switch] = []

        def read(atoms: Sequence[Atom]) -> list[Array]:
            return [atom.value if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for node in graph.nodes:
            primitive, operands = node.primitive, read(node.inputs)
            flags = tuple(atom in smooth for atom in node.inputs)
            outs: Any = _within(node, operands, flags) if any(flags) else None
            if outs is not None:
                found.append((outs[-2], outs[-1]))
            else:
                outs = primitive(*operands, **node.params)
                outs = outs if primitive.multiple else [outs]
                if any(flags) and _is_switch(node, types_of(operands)):
                    found.append(_SWITCHES[primitive.name](outs[0], *operands))
            values.update(zip(node.outputs, outs, strict=False))
            if any(flags) and primitive.vjps != ():
                smooth.update(var for var in node.outputs if var.type.inexact)
        return [*read(graph.outputs), *_joined(found)]

    return derive(run, graph.in_types)


def _is_switch(node: Node, types: Sequence[ArrayType]) -> bool:
    name = node.primitive.name
    converts = name == "astype" and node.outputs[0].type.inexact
    return name in _SWITCHES and not converts and all(of.dtype.kind != "c" for of in types)


def count(graph: Graph, varying: Flags) -> int:
    return with_switches(graph, varying).out_types[-1].shape[0]
