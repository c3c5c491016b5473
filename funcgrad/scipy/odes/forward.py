"""Solving forward in time, through the stops and the switches."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.integrate

from funcgrad.control.cond import cond
from funcgrad.control.loops import while_loop
from funcgrad.core.graph import Graph
from funcgrad.core.types import Array
from funcgrad.scipy.odes import stepping
from funcgrad.scipy.odes.explicit import EighthOrder, Pair
from funcgrad.scipy.odes.radau import Radau
from funcgrad.scipy.odes.sensitivities import Crossing, Jump, reset, switches_of
from funcgrad.scipy.odes.stepping import Extra, Field, Method, State, Step
from funcgrad.scipy.odes.system import Problem, System, written

METHODS: dict[str, Sequence[Method]] = {
    "RK23": [Pair(scipy.integrate.RK23)],
    "RK45": [Pair(scipy.integrate.RK45)],
    "DOP853": [EighthOrder(scipy.integrate.DOP853)],
    "Radau": [Radau()],
    "BDF": [Radau()],
    "LSODA": [Pair(scipy.integrate.RK45), Radau()],
}

_MAX_STALLS = 100
_CHATTER = "the right-hand side switches back and forth without end. Smooth the switch, or stop at a terminal event."


def field_of(system: System, problem: Problem) -> Field:
    original = system.original
    return Field(
        lambda t, y: system.slope(t, y, problem.params),
        lambda t, y: original.f.silent(t, y, *original.own(problem.params))[0],
        original.size,
        system.size // original.size,
        problem.rtol,
        problem.atol + 1e-100,
        problem.max_step,
        problem.stops[-1],
        strict=system.parent is not None,
        sparse=original.sparse,
        entries=lambda t, y: original.sparse_entries(t, y, problem.params),
    )


def _cut_at_switch(system: System, problem: Problem, switches: Graph, step: Step) -> tuple[State, Array, Crossing]:
    """The state just after the step's first switch, whether there is one, and where."""
    size, count = switches.in_types[1].shape[0], len(switches.inputs) - 2

    def modes(t: Array, y: Array) -> Array:
        found = switches(t, y[:size], *problem.params[:count])[1]
        return np.where(np.isnan(found), 0, found)

    def cut() -> tuple[State, Crossing]:
        t, y, t_after, y_after = step.bracket(step.polynomial(), lambda t, y: np.any(modes(t, y) != first))
        at = Crossing(t, y, t_after - t, y_after - y)
        y_after = reset(system, at, problem.params) + at.dy
        if (parent := system.parent) and switches_of(parent, system.moving):
            own = at._replace(y=y[: parent.size], dy=at.dy[: parent.size])
            y_after = Jump(parent, system.moving, own, problem.params).checked(y_after, problem)
        return new._replace(t=t_after, y=y_after, slope=system.slope(t_after, y_after, problem.params)), at

    first, new = modes(step.old.t, step.old.y), step.new
    switched = np.any(modes(new.t, new.y) != first)
    state, at = cond(switched, cut, lambda: (new, Crossing(new.t, new.y, np.float64(0), np.zeros(new.y.shape))))
    return state, switched, at


def integrate(
    system: System,
    problem: Problem,
    start: tuple[Array, Array],
    switches: Graph | None,
    extra: Extra,
    observe: Callable[[Step, Any, Extra], Extra],
    going: Callable[[Extra], Array] = lambda _: np.True_,
) -> tuple[State, Extra]:
    """Solve from a time and a state. `observe` gets each attempt, and with `switches` whether and where it met one."""
    field, methods, stops = field_of(system, problem), METHODS[system.method], problem.stops
    end = stops[-1]

    def next_stop(t: Array) -> Array:
        return stops[np.searchsorted(stops[:-1], t, "right")] if len(stops) > 1 else stops[0]

    def after(step: Step, carry: tuple[Extra, Array]) -> tuple[State, tuple[Extra, Array]]:
        (extra, stalls), state, met = carry, step.new, None
        if switches:
            state, *met = _cut_at_switch(system, problem, switches, step)
            stalls = np.where(met[0] & (state.t - step.old.t < 1e-9 * step.h), stalls + 1, stalls * ~step.accepted)
            stalls = system.require(stalls, stalls < _MAX_STALLS, _CHATTER)
        return state._replace(target=next_stop(state.t)), (observe(step._replace(new=state), met, extra), stalls)

    state = stepping.start(field, methods, *start, next_stop(start[0]), problem.first_step)
    carry: Any = extra, np.int64(0)
    state, carry = stepping.march(system, field, methods, state, carry, after, lambda s, c: (s.t < end) & going(c[0]))
    return state, carry[0]


def sample(system: System, problem: Problem, _: Sequence[Array]) -> list[Array]:
    """The state at each of the problem's times, and the work that had been done by then."""
    ts, count = np.append(problem.ts, np.inf), len(problem.ts)

    def observe(step: Step, met: Any, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        def is_due(carry: tuple[Array, Array, Array]) -> Array:
            return step.accepted & (ts[carry[0]] <= step.new.t)

        def write(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            i, ys, work = carry
            return i + 1, written(ys, i, step.at(polynomial, ts[i])), written(work, i, step.new.work)

        polynomial = cond(is_due(carry), step.polynomial, lambda: np.zeros((degree(system) + 1, system.size)))
        return while_loop(is_due, write, carry)

    first: Any = np.sum(ts <= problem.t0), np.broadcast_to(problem.y0, (count, system.size)), np.zeros((count, 3), int)
    switches = system.parent and switches_of(system.parent, system.moving)
    return [*integrate(system, problem, (problem.t0, problem.y0), switches, first, observe)[1][1:]]


def degree(system: System) -> int:
    return max(method.degree for method in METHODS[system.method])
