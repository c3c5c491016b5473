"""The equations of a solution's derivatives, and how those jump where the right-hand side does."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from funcgrad.control.bodies import Flags
from funcgrad.core.errors import TracingError
from funcgrad.core.graph import Graph, derivation
from funcgrad.core.types import Array, ArrayType
from funcgrad.scipy.odes import switches
from funcgrad.scipy.odes.system import Problem, System, along, largest, rows
from funcgrad.transforms.flat import chosen, spread
from funcgrad.transforms.staging import derive

_SLIDING = (
    "the right-hand side jumps where the solution is pushed back from both sides, as by dry friction at rest, so there "
    "is no ordinary solution to differentiate. Smooth the jump, with np.tanh for np.sign, or stop at a terminal event."
)
_UNKNOWN = (
    "the right-hand side or its slope jumps at a point that moves with the inputs, and funcgrad cannot tell how: "
    "several tests change at once, or one is a sort or deep in a loop. Move the switches apart, write "
    "them with < and np.where, or solve each piece on its own."
)


@derivation
def sensitivities(system: System, moving: Flags, count: int) -> System:
    """The system with `count` rows of sensitivities after its state. Their directions in the `moving` params follow
    its params."""
    time, state, *fixed = system.f.in_types

    def f(t: Array, y: Array, *params: Array) -> list[Array]:
        args = t, y[: system.size], *system.own(params)
        tangents = y[system.size :].reshape(count, -1), *params[len(fixed) :]
        slopes = rows(lambda dy, *ds: along(system.f.silent, args, [None, dy, *spread(ds, moving)]), *tangents)
        return [np.concatenate([system.f(*args)[0], slopes.ravel()])]

    types = [time, ArrayType((system.size * (1 + count),), state.dtype), *fixed]
    graph = derive(f, [*types, *(of.stacked(count) for of in chosen(fixed, moving))], system.name)
    return system._replace(f=graph, parent=system, moving=moving)


class Crossing(NamedTuple):
    """The last point before a switch, and the step of a few roundings to the first point after it."""

    t: Array
    y: Array
    dt: Array
    dy: Array


def switches_of(system: System, moving: Flags) -> Graph | None:
    """The graph of `(t, y, *params)` that gives the levels and the modes, unless no switch moves."""
    moving = tuple(map(any, itertools.zip_longest(moving, system.moving)))
    if not switches.count(system.f.silent, (False, True, *moving)):
        return None
    # One that depends on time alone stays put, but counts if it changes together with one that moves.
    graph = switches.with_switches(system.f.silent, (True, True, *moving))
    return Graph(graph.inputs, graph.nodes, graph.outputs[:-3:-1])


def reset(system: System, at: Crossing, params: Sequence[Array]) -> Array:
    """The state after a switch. Only sensitivities change."""
    if (parent := system.parent) is None or switches_of(parent, system.moving) is None:
        return at.y
    jump = Jump(parent, system.moving, at._replace(y=at.y[: parent.size], dy=at.dy[: parent.size]), params)
    tangents = at.y[parent.size :].reshape(-1, parent.size), *system.own(params)[len(system.moving) :]
    return np.concatenate([jump.y, rows(jump.tangent, *tangents).ravel()])


class Jump:
    """What a switch does to a system's derivatives. If it comes later, the slope from before it holds for longer."""

    def __init__(self, system: System, moving: Flags, at: Crossing, params: Sequence[Array]) -> None:
        self.system, self.moving, self.at, self.params = system, moving, at, system.own(params)
        self.graph: Graph = switches_of(system, moving)  # type: ignore[assignment]
        self.y = reset(system, at, params)
        self.sides = (at.t, at.y, *self.params), (at.t + at.dt, self.y + at.dy, *self.params)
        self.slopes = [system.f.silent(*side)[0] for side in self.sides]
        # A level may be flat on the near side, as in `np.maximum(y, 0) > 0`. The far side then shows the surface.
        self.flat = along(self.graph, self.sides[0], [np.float64(1), self.slopes[0]]) == 0
        self.rates = [self._change([np.float64(1), slope]) for slope in self.slopes]
        (before, old), (after, new) = (self.graph(*side) for side in self.sides)
        # A level that jumps is that of a test on another switch's result, as in `t % period < width`.
        rate = abs(self.rates[0])
        smooth = abs(after - before) <= 1e-6 * (abs(before) + rate * abs(at.t)) + 100 * rate * at.dt
        self.changed, self.known = old != new, np.isfinite(before + after + rate) & (smooth | (rate == 0))
        self.crossed = self.changed & self.known & (rate != 0)

    def _change(self, tangents: Sequence[Array]) -> Array:
        near, far = (along(self.graph, side, tangents) for side in self.sides)
        return np.where(self.flat, far, near)

    def _delays(self, dy: Array, *ds: Array) -> Array:
        moves = self._change([None, dy, *spread(ds, self.moving)])
        return np.where(self.crossed, -moves / np.where(self.crossed, self.rates[0], 1), 0)

    def tangent(self, dy: Array, *ds: Array) -> Array:
        """The sensitivity after the switch, from that before it and the direction in the moving params."""
        delay = self._delays(dy, *ds)[np.argmax(self.crossed)]
        arrived = along(
            lambda t, y, *params: [reset(self.system, self.at._replace(t=t, y=y), params)],
            self.sides[0],
            [delay, dy + delay * self.slopes[0], *spread(ds, self.moving)],
        )
        return arrived - delay * self.slopes[1]

    def checked(self, x: Array, problem: Problem) -> Array:
        """`x`, provided that `tangent` is right. At a mere kink it always is."""
        before, after = self.slopes
        negligible = problem.atol[: len(before)] / (problem.stops[-1] - problem.t0) + 1e-6 * (abs(before) + abs(after))
        kink = np.all(abs(after - before) <= negligible)
        x = self.system.require(x, kink | ~np.any(self.crossed & (self.rates[0] * self.rates[1] < 0)), _SLIDING)
        # Switches that change together are one if they move together, along a direction that is in no way special.
        rng = np.random.default_rng(0)
        probe = [rng.uniform(1, 2, x.shape).astype(x.dtype) for x in (before, *chosen(self.params, self.moving))]
        delays = self._delays(*probe)
        apart = np.any(self.crossed & (abs(delays - delays[np.argmax(self.crossed)]) > 1e-4 * largest(delays)))
        unknown = ~np.any(self.crossed) & np.any(self.changed & ~self.known)
        return self.system.require(x, kink | ~(apart | unknown), _UNKNOWN, TracingError)
