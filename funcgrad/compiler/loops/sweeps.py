"""Reverse mode through nested loops and branches, with stacks.

Each body is taped with the ordinary rules. Its forward sweep ends by pushing the residuals, and its backward sweep
starts by popping them. An array's cotangent goes into each inner loop or branch and back, and is updated where it lies.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from funcgrad.compiler.loops import accesses, intervals, residuals, stacks
from funcgrad.compiler.loops.intervals import INDEX
from funcgrad.control.bodies import Flags, affecting, cut, either, present
from funcgrad.control.cond import cond_p
from funcgrad.control.loops import while_p
from funcgrad.control.pruning import used_inputs
from funcgrad.core.graph import Atom, Graph, Literal, Node, Var, derivation, needed_nodes
from funcgrad.core.nans import replayed_source
from funcgrad.core.primitive import Primitive
from funcgrad.core.scopes import Setting
from funcgrad.core.tracer import tracer_of_type
from funcgrad.core.types import Array, ArrayType, Params, type_of
from funcgrad.ops import masks
from funcgrad.ops.indexing import MAX_MASKED
from funcgrad.ops.masks import Derivative, Masked
from funcgrad.transforms import cotangents
from funcgrad.transforms.flat import chosen, spread
from funcgrad.transforms.staging import Stage, derive
from funcgrad.transforms.tape import Tape

_SMALL = 16  # entries
_MASK = ArrayType((), np.dtype(bool))
_NAME = "the derivative of a loop"

Take: TypeAlias = Callable[[int], Derivative]  # removes and returns the sum so far of an operand's cotangents


def _both(a: Sequence[bool], b: Sequence[bool]) -> Flags:
    return tuple(x and y for x, y in zip(a, b, strict=True))


def _active_results(primitive: Primitive, params: Params, active: Flags) -> Flags:
    if primitive is cond_p:
        return either(*(_activity(branch, active[1:]) for branch in params.values()))
    consts = params["consts"]
    while (grown := either(active[consts:], _activity(params["body"], active))) != active[consts:]:
        active = active[:consts] + grown
    return False, *grown


@derivation
def _activity(graph: Graph, active: Flags) -> Flags:
    """Which results have a derivative. Unlike `affected`, it looks into loops and branches."""
    reached: set[Atom] = set(chosen(graph.inputs, active))
    for node in graph.nodes:
        if node.primitive.vjps != () and any(flags := tuple(atom in reached for atom in node.inputs)):
            outputs: Sequence[Var] = node.outputs
            if node.primitive in (while_p, cond_p):
                outputs = chosen(outputs, _active_results(node.primitive, node.params, flags))
            reached.update(var for var in outputs if var.type.inexact)
    return tuple(atom in reached for atom in graph.outputs)


def _packed(ds: Sequence[Derivative], types: Sequence[ArrayType]) -> list[Array]:
    """Cotangents as arrays. A scalar's mask follows it, so that an unused value's infinite slope stays harmless."""
    pairs = (
        (masks.dense(d, of), *(() if of.shape else [masks.full_mask(d, ())])) for d, of in zip(ds, types, strict=True)
    )
    return [x for pair in pairs for x in pair]


def _packed_types(types: Sequence[ArrayType]) -> list[ArrayType]:
    return [x for of in types for x in ((of,) if of.shape else (of, _MASK))]


def _unpacked(arrays: Sequence[Array], types: Sequence[ArrayType]) -> list[Derivative]:
    remaining = iter(arrays)
    return [next(remaining) if of.shape else Masked(next(remaining), next(remaining), clean=True) for of in types]


class _Threading(NamedTuple):
    """A pullback that takes over the sums so far of its operands' cotangents, and returns them with its own added."""

    pull: Callable[[Any, Take], Sequence[Derivative]]


class _Sweeps(Tape):
    """A body's two sweeps. `available` inputs are given to the backward one too, and `invariant` ones never change."""

    def __init__(self, body: Graph, active: Flags, available: Flags, invariant: Flags, opened: list[stacks.Stack]):
        self.stage, self.opened, self.body = Stage(_NAME), opened, body
        super().__init__(_NAME, lasting=True)
        inputs = [*map(self.stage.add_input, body.in_types)]
        with self:
            results = [*map(self.unwrap, body(*self.watch(inputs, active)))]
        self.slots = [slot for _, slot in results]
        self.outputs = [self.stage.output(value) for value, _ in results]
        self.variables, self.nodes = self.stage.inputs, self.stage.nodes
        self.free = residuals.free_values(
            self.nodes, chosen(self.variables, available), chosen(self.variables, invariant)
        )

    def _process_joint(
        self, primitive: Primitive, args: Sequence[Array], values: list[Array], traced: list[int], params: Params
    ) -> Any:
        if primitive not in (while_p, cond_p, accesses.read, accesses.write):
            return super()._process_joint(primitive, args, values, traced, params)
        active, out = tuple(i in traced for i in range(len(args))), self.stage.process(primitive, values, params)
        if primitive.multiple:
            flags = _active_results(primitive, params, active)
            result: Any = [self._track(x) if flag else x for x, flag in zip(out, flags, strict=True)]
            numbers: Any = [x.payload[0] if flag else None for x, flag in zip(result, flags, strict=True)]
            pull = functools.partial(self._pull_control, len(self.stage.nodes) - 1, active, out)
        else:
            numbers = (result := self._track(out)).payload[0]
            pull = functools.partial(_pull_read if primitive is accesses.read else _pull_write, values, params)
        self.entries.append((numbers, _Threading(pull), [(i, args[i].payload) for i in traced], primitive))
        return result

    def _pull_joint(self, sums: dict, numbers: Any, pullback: Any, parents: list) -> None:
        slots = dict(parents)
        if type(threading := pullback) is _Threading:

            def pullback(g: Any) -> Sequence[Derivative]:
                return threading.pull(g, lambda i: cotangents.settled(sums.pop(slots[i][0], None)))

        super()._pull_joint(sums, numbers, pullback, parents)
        for number, shape, _ in slots.values():
            if type(sums.get(number)) is Masked and math.prod(shape) > MAX_MASKED:
                sums[number] = masks.dense(sums[number])

    def _pull_control(self, place: int, active: Flags, outs: list[Array], gs: Sequence[Derivative], take: Take) -> Any:
        node = self.nodes[place]
        operands = [
            x.value if isinstance(x, Literal) else tracer_of_type(self.stage, None, x, x.type) for x in node.inputs
        ]
        free = tuple(type(x) is not Var or x in self.free for x in node.inputs)
        with Setting(replayed_source, node.source):
            if node.primitive is cond_p:
                params, ds = _pull_cond(node.params, operands, active, free, gs, take, self.opened)
            else:
                params, ds = pull_loop(node.params, operands, outs[0], active, free, gs[1:], take, self.opened)
        self.nodes[place] = node._replace(params=params)
        return ds

    def graphs(self, seeded: Flags, summed: Flags, wanted: Flags, passed: Flags) -> tuple[Graph, Graph]:
        """The forward sweep, and the backward one.

        The backward one takes the body's inputs, of which it reads only those that are available or may be `passed`.
        Then come the cotangents of the `seeded` results and those so far of the `summed` inputs. It returns the
        cotangents of the `wanted` inputs.
        """
        stage, body = self.stage, self.body
        stage.nodes, stage.inputs = [], []
        types = [*chosen(body.out_types, seeded), *chosen(body.in_types, summed)]
        seeds = _unpacked([*map(stage.add_input, _packed_types(types))], types)
        ds = self.pull([*chosen(self.slots, seeded), *chosen(self.inputs, summed)], seeds)
        outputs = [*map(stage.output, _packed(chosen(ds, wanted), chosen(body.in_types, wanted)))]
        backward = needed_nodes(stage.nodes, outputs)
        forward = [*self.variables, *(var for node in self.nodes for var in node.outputs)]
        read = {atom for node in backward for atom in node.inputs}.intersection(forward)
        again, needed = residuals.choose(self.nodes, read, self.free)
        needed -= {*self.free, *chosen(self.variables, passed)}
        pushes, pops = [], []
        if saved := tuple(var for var in forward if var in needed):
            self.opened.append(stack := stacks.Stack([var.type for var in saved]))
            pushes.append(Node(stacks.push, saved, {"stack": stack}, (), self.nodes[-1].source if self.nodes else None))
            unread = {var: Var(var.type) for var in saved}
            pops.append(Node(stacks.pop, (), {"stack": stack}, saved, None))
        inputs = [unread.get(var, var) for var in self.variables] if saved else self.variables
        return (
            Graph(self.variables, [*self.nodes, *pushes], self.outputs),
            Graph([*inputs, *stage.inputs], [*pops, *again, *backward], outputs),
        )


def _staged(primitive: Primitive, anchor: Array, *args: Array, **params: Any) -> Any:
    """Record an operation where `anchor` is staged, even if its operands are all plain."""
    return anchor.owner.process(primitive, args, params)


def _pull_read(values: Sequence[Array], params: Params, g: Derivative, take: Take) -> list[Derivative]:
    x, *indices = values
    return [
        _staged(
            accesses.write, x, masks.dense(take(0), x), masks.dense(g), *indices, path=params["path"], combine="add"
        )
    ]


def _pull_write(values: Sequence[Array], params: Params, g: Derivative, take: Take) -> list[Derivative]:
    (_, part, *indices), g = values, masks.dense(g)
    to_part = accesses.read(g, *indices, path=params["path"], shape=part.shape)
    return [g if params["combine"] else accesses.write(g, masks.zeros(part), *indices, **params), to_part]


def _only(graph: Graph, flags: Sequence[bool]) -> Graph:
    """Without the unflagged inputs, among the first."""
    return Graph([*chosen(graph.inputs, flags), *graph.inputs[len(flags) :]], graph.nodes, graph.outputs)


def _pull_cond(
    branches: Params,
    operands: Sequence[Array],
    active: Flags,
    free: Flags,
    gs: Sequence[Derivative],
    take: Take,
    opened: list[stacks.Stack],
) -> tuple[Params, list[Derivative]]:
    (p, *args), seeded, first = operands, present(gs), branches["if_true"]
    wanted, nothing = (
        _both(active[1:], either(*(affecting(b, seeded) for b in branches.values()))),
        (False,) * len(args),
    )
    sums = [
        take(i) if flag and type_of(x).shape else None for i, (x, flag) in enumerate(zip(args, wanted, strict=True), 1)
    ]
    summed, forward, backward = present(sums), {}, {}
    for name, branch in branches.items():
        forward[name], backward[name] = _Sweeps(branch, wanted, free[1:], nothing, opened).graphs(
            seeded, summed, wanted, nothing
        )
    read = used_inputs(*backward.values())[: len(args)]
    given = _packed(chosen([*gs, *sums], seeded + summed), chosen(first.out_types + first.in_types, seeded + summed))
    anchor = chosen(args, active[1:])[0]
    results = _staged(
        cond_p, anchor, p, *chosen(args, read), *given, **{k: _only(g, read) for k, g in backward.items()}
    )
    return forward, spread(_unpacked(results, chosen(first.in_types, wanted)), (False, *wanted))


def pull_loop(
    params: Params,
    operands: Sequence[Array],
    steps: Array,
    active: Flags,
    free: Flags,
    gs: Sequence[Derivative],
    take: Take,
    opened: list[stacks.Stack],
) -> tuple[Params, list[Derivative]]:
    """Stage a loop's backward sweep. Returns the parameters of its forward sweep, and its operands' cotangents."""
    body, consts = params["body"], params["consts"]
    inside = active[:consts] + _active_results(while_p, params, active)[1:]
    seeded = _both(present(gs), inside[consts:])
    while (grown := either(seeded, (reached := _both(affecting(body, seeded), inside))[consts:])) != seeded:
        seeded = grown
    wanted, carries = reached[:consts] + seeded, (False,) * len(seeded)
    summed, strides = reached[:consts] + carries, intervals.strides(body, consts)
    # An enclosing step saves a small operand once, which is less than this loop would save of it.
    invariant = (*(free[i] or math.prod(body.in_types[i].shape) <= _SMALL for i in range(consts)), *carries)
    available = tuple(flag or i in strides for i, flag in enumerate(invariant))
    forward, backward = _Sweeps(body, inside, available, invariant, opened).graphs(
        seeded, summed, wanted, (True,) * consts + carries
    )
    read = used_inputs(backward)[: len(operands)]
    # The backward sweep takes the carries' cotangents first, and returns them last.
    types, first_sum = chosen(body.in_types, wanted), len(_packed_types(chosen(body.in_types, summed)))
    start = _packed([*map(take, chosen(range(len(summed)), summed)), *chosen(gs, seeded)], types)
    places, fixed = chosen(range(len(read)), read), chosen(operands, read)

    def step(*args: Array) -> list[Array]:
        fixed, (left,), sums, seeds = cut(args, len(places), 1, first_sum)
        left = left + -1
        given = [x + left * strides[i] if i in strides else x for i, x in zip(places, fixed, strict=True)]
        return [left, *_only(backward, read)(*given, *seeds, *sums)]

    state = [*chosen(body.in_types, read), INDEX, *_packed_types(types)]
    test = derive(lambda *args: [args[len(places)] > 0], state)
    results = while_p(*fixed, steps, *start, test=test, body=derive(step, state), consts=len(places), limit=None)
    return {**params, "body": forward}, spread(_unpacked(results[2:], types), wanted)
