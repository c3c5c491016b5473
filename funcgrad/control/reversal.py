"""The two bodies of a scan's reverse rule: a forward one that also stacks residuals, and a backward one."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from funcgrad.control.backend import Runner
from funcgrad.control.bodies import Flags, affecting, around_loop, cut, either, present
from funcgrad.core.graph import Atom, Graph, Node, Var, dependents, derivation, needed_nodes
from funcgrad.core.tracer import capturing
from funcgrad.core.types import Array
from funcgrad.ops import casts, indexing, masks, shapes
from funcgrad.ops.half_precision import HALF, SINGLE, widened
from funcgrad.ops.masks import Derivative
from funcgrad.transforms.cotangents import Wide
from funcgrad.transforms.flat import chosen
from funcgrad.transforms.staging import Stage
from funcgrad.transforms.tape import Tape

_NOT_SAVED = {casts.weaken, shapes.broadcast}  # always recomputed, since their argument is no larger to save
_VIEWS = {shapes.reshape, shapes.transpose, shapes.split, indexing.getitem}


# Functions that make a `Runner` from a body and the counts of its consts, carries and sums.
Runners: TypeAlias = tuple[Callable[..., Runner], Callable[..., Runner]]  # forward and backward


class Backward(NamedTuple):
    """The backward scan, for one choice of the results that have a cotangent."""

    run: Runner | None
    # Its operands, as indices into the forward scan's arguments, results and cotangents, concatenated.
    operands: list[int]
    zeros: dict[int, Array]  # for the carries that start without a cotangent
    targets: list[int]  # for each result, the index of the forward argument whose cotangent it is


class Reversal:
    """The reverse rule of a scan's body. It is taped once, and each backward body is staged from that tape."""

    def __init__(self, body: Graph, wanted: Flags, consts: int, carries: int, sums: int, runners: Runners) -> None:
        self.runners = runners
        self.body, self.consts, self.carries, self.sums = body, consts, carries, sums
        self.active, self.active_outs = around_loop(body, wanted, consts, carries, smoothly=True)
        self.stage = Stage("the derivative of a loop")
        self.locks: dict[int, threading.RLock] = {}  # one per process, since a forked child may inherit a held lock
        inputs = [*map(self.stage.add_input, body.in_types)]
        with Tape("the derivative of a loop", lasting=True) as self.tape:
            results = [*map(self.tape.unwrap, body(*self.tape.watch(inputs, self.active)))]
        self.slots = [slot for _, slot in results]
        outputs = [self.stage.output(value) for value, _ in results]
        self.inputs, self.nodes = list(self.stage.inputs), list(self.stage.nodes)
        self.backwards: dict[Flags, Backward] = {}

        nodes, _, cotangents = self._pull(self.active_outs)
        read = {atom for node in needed_nodes(nodes, cotangents) for atom in node.inputs}
        self.recomputed = self._recomputed(read)
        residuals = self._residuals(needed_nodes([*self.recomputed, *nodes], cotangents))
        # Where the backward scan finds each residual. Only a carry's history needs a new stacked result.
        self.places: dict[Atom, int] = {
            var: i for i, var in enumerate(self.inputs) if not consts <= i < consts + carries
        }
        for i in range(carries + sums, len(outputs)):
            if outputs[i].type.inexact:  # the others reach the user as plain arrays, which may be overwritten
                self.places.setdefault(outputs[i], len(self.inputs) + i)
        for var in residuals:
            if var not in self.places:
                self.places[var] = len(self.inputs) + len(outputs)
                outputs.append(var)
        self.forward = Graph(self.inputs, self.nodes, outputs)
        self.run = runners[0](body=self.forward, consts=consts, carries=carries, sums=sums)
        self.read = sorted(self.places[var] for var in residuals)

    def _recomputed(self, read: set[Atom]) -> list[Node]:
        """The forward nodes to recompute instead of storing: loop invariants, and cheap work on available values."""
        const_vars, carry_vars, x_vars = cut(self.inputs, self.consts, self.carries)
        varying = dependents(self.nodes, [*carry_vars, *x_vars])
        available, nodes = {*read, *const_vars, *x_vars}, []
        for node in self.nodes:
            cheap = node.primitive.pointwise or node.primitive in _VIEWS
            needs = varying.intersection(node.inputs)
            if not node.effects and (not needs or node.primitive in _NOT_SAVED or (cheap and needs <= available)):
                nodes.append(node)
                available.update(node.outputs if needs <= available else ())
        return nodes

    def _residuals(self, nodes: Sequence[Node]) -> list[Var]:
        made = {var for node in nodes for var in node.outputs}
        used = {atom for node in nodes for atom in node.inputs} - made
        return [var for var in (*self.inputs, *(var for node in self.nodes for var in node.outputs)) if var in used]

    def _pull(self, seeded: Flags, inputs: Flags | None = None) -> tuple[list[Node], list[Var], list[Atom]]:
        """Stage a backward pass. Returns its nodes, its seeds, and the cotangents of `inputs` (by default the active).

        The cotangents of float16 constants and carries accumulate over the steps, so they are kept in float32.
        """
        with self.locks.setdefault(os.getpid(), threading.RLock()), capturing(None):
            self.stage.nodes, self.stage.inputs = [], []
            seeds = [self._seed(i) if flag else None for i, flag in enumerate(seeded)]
            ds, outputs = self.tape.pull(self.slots, seeds, wide=True), []
            for i in chosen(range(len(ds)), inputs or self.active):
                d = masks.dense(ds[i], of := self.body.in_types[i])
                outputs.append(
                    self.stage.output(widened(d) if i < self.consts + self.carries else casts.cast(d, of.dtype))
                )
            return self.stage.nodes, self.stage.inputs, outputs

    def _seed(self, result: int) -> Array | Wide:
        of = self.body.out_types[result]
        if result < self.carries and of.dtype == HALF:
            return Wide(self.stage.add_input(of._replace(dtype=SINGLE)))
        return self.stage.add_input(of)

    def linearize(self, wanted: Sequence[bool], keep: Any, args: Sequence[Array], length: int | None = None) -> Any:
        """Run the forward scan, and return its results and their pullback."""
        results, count = self.run(args, length), len(args)
        values = [*args, *results]
        saved = {i: values[i] if i >= count or wanted[i] else keep(values[i]) for i in self.read}
        first_seed = len(values)

        def pullback(gs: Sequence[Derivative]) -> list[Derivative]:
            seeded = present(gs)
            back = self.backwards.get(seeded) or self.backwards.setdefault(seeded, self._backward(seeded))
            known = back.zeros | saved
            ds: list[Derivative] = [None] * count
            for i, g in enumerate(gs, first_seed):
                if g is not None:
                    known[i] = masks.dense(widened(g) if i < first_seed + self.carries else g)
            if back.run:
                for i, d in enumerate(back.run([*map(known.get, back.operands)], length)):
                    ds[back.targets[i]] = d
            return ds

        return results[: len(self.body.outputs)], pullback

    def _backward(self, seeded: Flags) -> Backward:
        consts, carries, sums = self.consts, self.carries, self.sums
        seeded = tuple(a and b for a, b in zip(seeded, self.active_outs, strict=True))
        while True:
            reached = tuple(a and b for a, b in zip(affecting(self.body, seeded), self.active, strict=True))
            carried = either(seeded[:carries], reached[consts : consts + carries])
            if carried == seeded[:carries]:
                break
            seeded = carried + seeded[carries:]
        reached = (*reached[:consts], *carried, *reached[consts + carries :])
        nodes, seeds, cotangents = self._pull(seeded, reached)
        needed = needed_nodes([*self.recomputed, *nodes], cotangents)

        # In the backward scan, a sum's cotangent is a const and a const's is a sum. Likewise for ys and xs.
        first_seed = len(self.inputs) + len(self.forward.outputs)
        groups: list[list[tuple[int, Var]]] = [[], [], []]
        for var in self._residuals(needed):
            groups[0 if self.places[var] < consts else 2].append((self.places[var], var))
        for i, var in zip(chosen(range(len(seeded)), seeded), seeds, strict=True):
            groups[1 if i < carries else 0 if i < carries + sums else 2].append((first_seed + i, var))
        results = dict(zip(chosen(range(len(reached)), reached), cotangents, strict=True))
        targets = sorted(results, key=lambda i: not consts <= i < consts + carries)
        body = Graph([var for group in groups for _, var in group], needed, [results[i] for i in targets])
        run = self.runners[1](body=body, consts=len(groups[0]), carries=len(groups[1]), sums=sum(reached[:consts]))
        operands = [place for group in groups for place, _ in group]
        return Backward(run if targets else None, operands, {i: masks.zeros(var.type) for i, var in groups[1]}, targets)


reversal = derivation(Reversal)
