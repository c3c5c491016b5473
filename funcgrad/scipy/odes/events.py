"""Events: a solve without derivatives finds them, and `g(t, y(t)) = 0` gives those of their times."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from funcgrad.control.bodies import cut
from funcgrad.control.cond import cond
from funcgrad.core.graph import Graph
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import is_abstract
from funcgrad.ops import masks
from funcgrad.ops.casts import stop_gradient
from funcgrad.scipy.odes import forward
from funcgrad.scipy.odes.derivatives import slopes, states_at
from funcgrad.scipy.odes.stepping import Step
from funcgrad.scipy.odes.system import Problem, System, along, rows, run, written
from funcgrad.transforms.flat import unmasked
from funcgrad.transforms.forward import jvp_flat
from funcgrad.transforms.rules import Rules, custom_call
from funcgrad.transforms.tape import vjp_flat

_CAPACITY = 256  # for an event that is not terminal, where its count cannot be looked at
_TOO_MANY = f"an event occurred more than {_CAPACITY} times in compiled code. Set its `terminal` to a larger count."
_NOT_SIMPLE = (
    "an event's function jumps over 0 or only touches it, so the event's time has no derivative. Return a smooth "
    "function that changes sign, such as y[0] - level."
)


class Events(NamedTuple):
    """Each event has a run of slots for its occurrences."""

    g: Graph  # of (t, y, *consts), with an entry for each event
    directions: tuple[float, ...]
    terminal: tuple[int, ...]  # the occurrence that ends the solve, or 0
    capacity: int = _CAPACITY

    @property
    def slots(self) -> list[range]:
        edges = itertools.accumulate((count or self.capacity for count in self.terminal), initial=0)
        return [*itertools.starmap(range, itertools.pairwise(edges))]


class Found(NamedTuple):
    counts: Array
    times: Array  # by slot, as the states are
    states: Array
    last: Array  # the slot of the occurrence that ended the solve, or -1


def _search(system: System, problem: Problem, consts: Sequence[Array], events: Events) -> list[Array]:
    directions, terminal = np.array(events.directions), np.array(events.terminal)

    def g(t: Array, y: Array) -> Array:
        return events.g(t, y, *consts)[0]

    def observe(step: Step, _: Any, carry: tuple[Array, Found]) -> tuple[Array, Found]:
        (old, (counts, times, states, last)), new = carry, g(step.new.t, step.new.y)
        up, down = (old <= 0) & (new >= 0), (old >= 0) & (new <= 0)
        active = step.accepted & ((up & (directions >= 0)) | (down & (directions <= 0)))

        def root(i: int) -> tuple[Array, Array]:
            t, y = step.bracket(step.polynomial(), lambda t, y: np.sign(g(t, y)[i]) != np.sign(old[i]))[2:]
            return np.where(old[i] == 0, step.old.t, t), np.where(old[i] == 0, step.old.y, y)

        absent = np.float64(np.inf), step.new.y
        roots = [cond(active[i], lambda i=i: root(i), lambda: absent) for i in range(len(terminal))]
        at, ends = np.stack([t for t, _ in roots]), counts + 1 == terminal
        kept = active & (at <= np.min(np.where(ends, at, np.inf)))
        for i, (slots, (t, y)) in enumerate(zip(events.slots, roots, strict=True)):
            slot = slots.start + np.minimum(counts[i], len(slots) - 1)
            times = written(times, slot, np.where(kept[i], t, times[slot]))
            states = written(states, slot, np.where(kept[i], y, states[slot]))
            last = np.where(kept[i] & ends[i], slot, last)
        return new, Found(counts + kept, times, states, last)

    size, start = events.slots[-1].stop, (problem.t0, problem.y0)
    blank = Found(np.zeros(len(terminal), int), np.full(size, np.inf), np.zeros((size, system.size)), np.int64(-1))
    return [
        *forward.integrate(system, problem, start, None, (g(*start), blank), observe, lambda c: c[1].last < 0)[1][1]
    ]


def search(system: System, problem: Problem, events: Events, consts: Sequence[Array]) -> tuple[Events, Found]:
    """The events with enough slots, and their occurrences. An empty slot has an infinite time."""
    plain = Problem.of([*map(stop_gradient, problem.flat())])
    found = Found(*run(_search, system, plain, [*map(stop_gradient, consts)], events))
    fits = np.all(found.counts <= [len(slots) for slots in events.slots])
    if is_abstract(fits):
        return events, found._replace(times=system.require(found.times, fits, _TOO_MANY))
    return (events, found) if fits else search(system, problem, events._replace(capacity=8 * events.capacity), consts)


def moving_times(system: System, problem: Problem, events: Events, consts: Sequence[Array], filled: Array) -> Array:
    """The problem's times, which are those of the slots, with their derivatives."""
    count = len(consts)
    owners = np.repeat(np.eye(len(events.slots), dtype=bool), [*map(len, events.slots)], 0)

    def g(ts: Array, ys: Array, *consts: Array) -> list[Array]:
        return [np.sum(np.where(owners, rows(lambda t, y: events.g.silent(t, y, *consts)[0], ts, ys), 0), 1)]

    def residuals(*args: Array) -> list[Array]:
        problem = Problem.of(args[count:])
        ys = states_at(system, problem, problem.ts)[0]
        return [*g(problem.ts, ys, *args[:count]), ys]

    def per_rate(x: Array, needed: Array, args: Sequence[Array], misses: Array, ys: Array) -> Array:
        """`-x` over the rate at which each event's function passes through 0."""
        problem = Problem.of(args[count:])
        ts = problem.ts
        rates = along(g, [ts, ys, *args[:count]], [np.ones(ts.shape), slopes(system, problem, ts, ys)])
        simple = abs(misses) < abs(rates) * np.max(problem.rtol) ** 0.25 * (problem.stops[-1] - problem.t0)
        x = system.require(x, simple | ~needed | (ts == problem.t0), _NOT_SIMPLE)
        usable = np.isfinite(rates) & (rates != 0)
        return np.where(usable, -x / np.where(usable, rates, 1), 0)

    def times(filled: Array, *args: Array) -> list[Array]:
        return custom_call(filled, *args, rules=Rules(system.name, lambda *args: [_ts(args[1:]).copy()], vjp, jvp))

    def _ts(args: Sequence[Array]) -> Array:
        return Problem.of(args[count:]).ts

    def at(ts: Array, args: Sequence[Array]) -> list[Array]:
        return [*args[:count], *Problem.of(args[count:])._replace(ts=ts).flat()]

    def jvp(tangents: Sequence[Array], filled: Array, *args: Array) -> Any:
        (ts,) = times(filled, *args)
        outs, (change, _) = jvp_flat(residuals, args := at(ts, args), tangents[1:])  # type: ignore[assignment]
        return [ts], [np.where(filled, per_rate(masks.dense(change, ts), filled, args, *outs), 0)]

    def vjp(wanted: Sequence[bool], filled: Array, *args: Array) -> Any:
        def backward(saved: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
            (filled,), args = cut(saved, 1)
            outs, _, pull = vjp_flat(residuals, args, wanted[1:])
            weights = per_rate(np.where(filled, gs[0], 0), filled & (gs[0] != 0), args, *outs)
            return [None, *unmasked(pull([weights, None]))]

        (ts,) = times(filled, *args)
        return [ts], [filled, *at(ts, args)], backward

    return times(filled, *consts, *problem.flat())[0]
