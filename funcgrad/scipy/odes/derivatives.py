"""`solve`, and its rules. Each is written with `solve` of another system, so derivatives of any order follow."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from funcgrad.control.bodies import Flags, cut, present
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.ops import masks
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.scipy.odes import adjoint, forward
from funcgrad.scipy.odes.sensitivities import sensitivities
from funcgrad.scipy.odes.system import Problem, System, along, largest, rows, run
from funcgrad.transforms.batching import Batch
from funcgrad.transforms.flat import chosen, spread, unmasked
from funcgrad.transforms.rules import Rules, custom_call
from funcgrad.transforms.tape import vjp_flat

# Reverse mode solves for the whole Jacobian if that has few columns, or few entries at each time.
_FEW_INPUTS, _FEW_ENTRIES = 8, 256


def solve(system: System, problem: Problem) -> list[Array]:
    """The state at each of the problem's times, and the work that had been done by then."""

    def value(*args: Array) -> list[Array]:
        return run(forward.sample, system, Problem.of(args), [])

    rules = Rules(system.name, value, functools.partial(_vjp, system), functools.partial(_jvp, system))
    return custom_call(*problem.flat(), rules=rules)


def states_at(system: System, problem: Problem, times: Array) -> list[Array]:
    """`solve` for times in any order."""
    order = np.argsort(times)
    return [np.take(x, np.argsort(order), 0) for x in solve(system, problem._replace(ts=np.take(times, order)))]


def slopes(system: System, problem: Problem, ts: Array, ys: Array) -> Array:
    return rows(lambda t, y: system.f.silent(t, y, *problem.params)[0], ts, ys)


def _start_slope(system: System, problem: Problem) -> Array:
    return system.f.silent(problem.t0, problem.y0, *problem.params)[0]


def _with_sensitivities(
    system: System, problem: Problem, moving: Flags, starts: Array, directions: Sequence[Array]
) -> tuple[Array, Array, Array]:
    """The states, their derivatives along each row of `starts` and of the `directions` in the params, and the work."""
    count, inputs = len(starts), [problem.y0, *chosen(problem.params, moving)]
    # A direction of length 1 gets the state's tolerance. One in a large input counts relative to that input.
    shares = [
        (d / np.maximum(abs(x), 1)).reshape(count, -1) for d, x in zip([starts, *directions], inputs, strict=True)
    ]
    lengths = stop_gradient(largest(np.concatenate(shares, 1), 1))
    extended = problem._replace(
        y0=np.concatenate([problem.y0, starts.ravel()]),
        rtol=np.tile(problem.rtol, 1 + count),
        atol=np.outer(np.append(1.0, np.where(lengths > 0, lengths, 1)), problem.atol).ravel(),
        params=(*problem.params, *directions),
    )
    ys, work = solve(sensitivities(system, moving, count), extended)
    return ys[:, : system.size], ys[:, system.size :].reshape(len(ys), count, system.size), work


def _jvp(system: System, tangents: Sequence[Array], *args: Array) -> Any:
    problem, d = Problem.of(args), Problem.of(tangents)
    start = np.zeros(system.size) if d.y0 is None else d.y0
    if d.t0 is not None:
        start = start - d.t0 * _start_slope(system, problem)
    moving = present(d.params)
    directions = [np.expand_dims(x, 0) for x in chosen(d.params, moving)]
    ys, found, work = _with_sensitivities(system, problem, moving, start[None], directions)
    dys = found[:, 0] if d.ts is None else found[:, 0] + d.ts[:, None] * slopes(system, problem, problem.ts, ys)
    # Under jacfwd each direction takes its own steps, but the value must be one for all of them.
    if is_traced(ys) and type(ys.owner) is Batch and not any(is_traced(x) and x.owner is ys.owner for x in args):
        ys, work = solve(system, problem)
    return [ys, work], [dys, None]


def _vjp(system: System, wanted: Sequence[bool], *args: Array) -> Any:
    problem, wants = Problem.of(args), Problem.of(wanted)
    moving, starts = tuple(map(bool, wants.params)), bool(wants.t0 or wants.y0)
    params = chosen(problem.params, moving)
    sizes = [system.size * starts, *(math.prod(x.shape) for x in params)]
    count, jacobian = sum(sizes), list[Array]()
    if count and (count <= _FEW_INPUTS or count * system.size <= _FEW_ENTRIES):
        basis, *parts = np.split(np.eye(count), [*itertools.accumulate(sizes[:-1])], 1)
        directions = [part.reshape(count, *x.shape).astype(x.dtype) for part, x in zip(parts, params, strict=True)]
        basis = basis if starts else np.zeros((count, system.size))
        ys, *jacobian, work = _with_sensitivities(system, problem, moving, basis, directions)
    else:
        ys, work = solve(system, problem)

    def backward(residuals: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
        (ys,), jacobian, rest = cut(residuals, 1, len(residuals) - len(args) - 1)
        problem, g = Problem.of(rest), gs[0]
        to_start: Array
        if jacobian:
            to_start, *parts = cut(np.sum(g[:, None] * jacobian[0], (0, 2)), *sizes[:-1])
            types = chosen(system.f.in_types[2:], moving)
            to_params = [cast(np.reshape(d, of.shape)[()], of.dtype) for d, of in zip(parts, types, strict=True)]
        else:
            to_start, *to_params = _pullback(system, moving, g, *rest) if count else [np.zeros(0)]
        ds = Problem.of([None] * len(args))._replace(
            t0=-np.sum(to_start * _start_slope(system, problem)) if wants.t0 else None,
            y0=to_start if wants.y0 else None,
            ts=np.sum(g * slopes(system, problem, problem.ts, ys), 1) if wants.ts else None,
            params=spread(to_params, moving),
        )
        return ds.flat()

    return [ys, work], [ys, *jacobian, *args], backward


def _pullback(system: System, moving: Flags, g: Array, *args: Array) -> list[Array]:
    """The adjoint's result. Hessians are symmetric, so a tangent's pullback gives its derivatives in both modes."""
    results: list[Any] = Problem.of([False] * len(args))._replace(y0=True, params=moving).flat()

    def value(g: Array, *args: Array) -> list[Array]:
        return run(adjoint.pullback, system, Problem.of(args), [g], moving)

    def tangent(args: Sequence[Array], direction: Sequence[Array], wanted: Sequence[bool]) -> tuple[Array, Callable]:
        (out,), _, pull = vjp_flat(
            lambda *args: [along(lambda *args: solve(system, Problem.of(args)), args, direction)], args, wanted
        )
        return out, pull

    def jvp(tangents: Sequence[Array], g: Array, *args: Array) -> Any:
        total: Any = [None] * sum(results) if tangents[0] is None else _pullback(system, moving, tangents[0], *args)
        if any(present(tangents[1:])):
            total = unmasked(map(masks.add, total, chosen(tangent(args, tangents[1:], results)[1]([g]), results)))
        return _pullback(system, moving, g, *args), total

    def vjp(wanted: Sequence[bool], *operands: Array) -> Any:
        def backward(residuals: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
            to_seed, pull = tangent(residuals[1:], spread(gs, results), wanted[1:])
            return [to_seed, *unmasked(pull([residuals[0]]))]

        return _pullback(system, moving, *operands), operands, backward

    return custom_call(g, *args, rules=Rules(system.name, value, vjp, jvp))
