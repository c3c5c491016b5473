"""Reverse mode for many inputs: the adjoint equation, solved backward along a record of the solution.

The record holds a window of steps. A longer solution leaves a checkpoint at the start of each window, and the windows
are solved once more, from the last to the first. So the equation itself never runs backward, where it may be unstable.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from funcgrad.control.bodies import Flags, cut
from funcgrad.control.cond import cond
from funcgrad.control.loops import while_loop
from funcgrad.core.types import Array
from funcgrad.ops import masks
from funcgrad.ops.casts import cast
from funcgrad.scipy.odes import forward, stepping
from funcgrad.scipy.odes.sensitivities import Crossing, Jump, switches_of
from funcgrad.scipy.odes.stepping import Field, State, Step
from funcgrad.scipy.odes.system import Problem, System, largest, written
from funcgrad.transforms.flat import chosen
from funcgrad.transforms.tape import vjp_flat

_WINDOW, _WINDOWS = 512, 512  # steps in a record, and checkpoints
_TOO_LONG = (
    f"reverse mode in many inputs follows at most {_WINDOW * _WINDOWS} steps. If the equation is stiff, use an "
    "implicit method. Otherwise split the span into several solves."
)


class _Record(NamedTuple):
    count: Any
    starts: Array  # which are infinite past the count
    lengths: Array
    polynomials: Array
    switched: Array  # whether a step ends at a switch
    crossings: Crossing | None

    def state(self, t: Array) -> Array:
        i = np.maximum(np.searchsorted(self.starts, t) - 1, 0)
        return stepping.interpolated(self.polynomials[i], (t - self.starts[i]) / self.lengths[i])

    def switch_before(self, i: Array) -> Array:
        """The last step before this one that ends at a switch, or -1."""
        steps = np.arange(_WINDOW)
        return np.max(np.where(self.switched & (steps < i), steps, -1))


def _recorded(system: System, problem: Problem, moving: Flags, t: Array, y: Array) -> tuple[State, _Record]:
    def observe(step: Step, met: Any, record: _Record) -> _Record:
        i = record.count  # a rejected attempt is overwritten by the next
        return _Record(
            i + step.accepted,
            written(record.starts, i, step.old.t),
            written(record.lengths, i, step.h),
            written(record.polynomials, i, step.polynomial()),
            written(record.switched, i, met[0]) if met else record.switched,
            met and Crossing._make(written(column, i, x) for column, x in zip(record.crossings, met[1], strict=True)),  # type: ignore[arg-type]
        )

    switches, times, states = switches_of(system, moving), np.zeros(_WINDOW), np.zeros((_WINDOW, system.size))
    polynomials = np.zeros((_WINDOW, forward.degree(system) + 1, system.size))
    crossings = Crossing(times, states, times, states) if switches else None
    blank = _Record(np.int64(0), times + np.inf, times + 1, polynomials, times > 0, crossings)
    return forward.integrate(system, problem, (t, y), switches, blank, observe, lambda record: record.count < _WINDOW)


def _pulled(f: Any, args: Sequence[Array], wanted: Flags, g: Array) -> Array:
    """The cotangents of the wanted arguments, as one vector."""
    ds = chosen(vjp_flat(f, args, wanted)[2]([g]), wanted)
    return np.concatenate(
        [cast(masks.dense(d, x), g.dtype).ravel() for d, x in zip(ds, chosen(args, wanted), strict=True)]
    )


def _field(system: System, problem: Problem, moving: Flags, record: _Record) -> Field:
    """The equation, in reversed time, of the state's cotangent and then the params'. The seeds have the size 1."""
    original, params, rtol = system.original, problem.params, np.min(problem.rtol)

    def f(s: Array, x: Array) -> Array:
        return _pulled(system.f.silent, [-s, record.state(-s), *params], (False, True, *moving), x[: system.size])

    def core(s: Array, x: Array) -> Array:
        args = [-s, record.state(-s)[: original.size], *original.own(params)]
        return _pulled(original.f.silent, args, (False, True, *[False] * (len(args) - 2)), x)

    def entries(s: Array, x: Array) -> Array:
        return original.sparse_entries(-s, record.state(-s)[: original.size], params)

    atol = np.min(problem.atol[: original.size])
    of_params = np.maximum(atol, 1e-6 * rtol * np.minimum(largest(problem.y0), 1)) + 1e-100
    atols = [np.full(system.size, 1.0) * np.clip(atol, 1e-6 * rtol, rtol)]
    atols += [of_params / np.maximum(abs(x), 1).ravel() for x in chosen(params, moving)]
    blocks = system.size // original.size
    limits = rtol, np.concatenate(atols), problem.max_step, -record.starts[0]
    return Field(f, core, original.size, blocks, *limits, True, original.sparse, entries, True)


def _through_window(
    system: System, problem: Problem, moving: Flags, seeds: Array, record: _Record, end: Array, x: Array
) -> Array:
    """The cotangents at a window's start, from those at its end. Each output on the way adds its seed."""
    field, methods, first = _field(system, problem, moving, record), forward.METHODS[system.method], record.starts[0]
    ts, crossings = np.append(problem.ts, -np.inf), record.crossings  # the index -1 means that none is left

    def switch_time(k: Array) -> Array:
        return np.where(k < 0, -np.inf, crossings.t[k] + crossings.dt[k]) if crossings else -np.inf

    def target(i: Array, k: Array) -> Array:
        return -np.maximum(np.maximum(ts[i], switch_time(k)), first)

    def at_output(x: Array, i: Array, k: Array) -> tuple[Array, Array, Array]:
        return np.concatenate([x[: system.size] + seeds[i], x[system.size :]]), i - 1, k

    def at_switch(x: Array, i: Array, k: Array) -> tuple[Array, Array, Array]:
        jump = Jump(system, moving, Crossing._make(column[k] for column in crossings or ()), problem.params)
        zeros = [np.zeros_like(of) for of in (problem.y0, *chosen(problem.params, moving))]
        ds = _pulled(lambda *args: [jump.tangent(*args)], zeros, (True,) * len(zeros), x[: system.size])
        x = np.concatenate([ds[: system.size], ds[system.size :] + x[system.size :]])
        return jump.checked(x, problem), i, record.switch_before(k)

    def arrive(state: State, i: Array, k: Array) -> tuple[State, tuple[Array, Array]]:
        args = state.y, i, k
        x, i, k = cond(switch_time(k) >= ts[i], at_switch, at_output, *args) if crossings else at_output(*args)
        return state._replace(y=x, slope=field.f(state.t, x), target=target(i, k)), (i, k)

    def after(step: Step, places: tuple[Array, Array]) -> tuple[State, tuple[Array, Array]]:
        arrived = (step.new.t == step.new.target) & (step.new.t < -first)
        return cond(arrived, arrive, lambda state, *places: (state, places), step.new, *places)

    places = np.sum(problem.ts <= end) - 1, record.switch_before(record.count)
    state = stepping.start(field, methods, -end, x, target(*places), np.float64(0))
    return stepping.march(system, field, methods, state, places, after, lambda state, _: state.t < -first)[0].y


def pullback(system: System, problem: Problem, more: Sequence[Array], moving: Flags) -> list[Array]:
    """The cotangents of `y0` and of the `moving` params, from that of the outputs."""
    unit = largest(more[0])
    seeds, params = more[0] / np.where(unit > 0, unit, 1), chosen(problem.params, moving)

    def window(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        top, times, states, end, x = carry
        last, record = _recorded(system, problem, moving, start := times[top], states[top])
        reached = last.t >= end
        x = cond(reached, lambda x: _through_window(system, problem, moving, seeds, record, end, x), lambda x: x, x)
        above = system.require(top + 1, reached | (top + 1 < _WINDOWS), _TOO_LONG)
        times, states = written(times, above, last.t), written(states, above, last.y)
        return np.where(reached, top - 1, above), times, states, np.where(reached, start, end), x

    sizes = [system.size, *(math.prod(x.shape) for x in params)]
    checkpoints = [np.broadcast_to(x, (_WINDOWS + 1, *x.shape)) for x in (problem.t0, problem.y0)]
    first = np.int64(0), *checkpoints, problem.stops[-1], np.zeros(sum(sizes))
    x = while_loop(lambda carry: (carry[3] > problem.t0) & (unit > 0) & (unit < np.inf), window, first)[-1]
    to_start, *to_params, _ = cut(x * unit, *sizes)
    to_start = to_start + (problem.ts <= problem.t0) @ more[0]
    return [to_start, *(cast(d.reshape(x.shape), x.dtype)[()] for d, x in zip(to_params, params, strict=True))]  # type: ignore[attr-defined]
