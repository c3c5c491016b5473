"""`solve_ivp` and `odeint`, with SciPy's arguments and results.

A Jacobian, its pattern and LSODA's own settings only steer SciPy's iterations, so they do not change the solution. The
Jacobian here comes from the right-hand side.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.integrate
from scipy.optimize import OptimizeResult

from funcgrad.core.errors import ShapeError, TracingError
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array, is_abstract
from funcgrad.ops.casts import stop_gradient
from funcgrad.scipy.odes import events as occurrences
from funcgrad.scipy.odes.callbacks import unless_traced
from funcgrad.scipy.odes.derivatives import solve, states_at
from funcgrad.scipy.odes.forward import METHODS
from funcgrad.scipy.odes.solution import DenseOutput, Equation, at_steps, call, first_rows, real
from funcgrad.scipy.odes.system import Problem
from funcgrad.scipy.replacements import holds_traced, replaces
from funcgrad.scipy.solving.results import with_value

_OPTIONS = {"rtol", "atol", "max_step", "first_step", "jac", "jac_sparsity", "lband", "uband", "min_step"}
_MESSAGES = "The solver reached the end of the span.", "A terminal event ended the solve."
_ODEINT_TOLERANCE = 1.49012e-8


def _staged_or_plain(stage: Callable[[], Any], given: Sequence[Any], scipys: Callable[[], Any]) -> tuple[Any, Any]:
    """What `stage` gives besides the values that the callbacks close over, or else SciPy's result if none is traced."""
    try:
        staged, consts = stage()
    except Exception as error:
        if holds_traced(*given):
            raise
        failure = error
    else:
        return (staged, None) if holds_traced(*given, *consts) else (None, scipys())
    return None, unless_traced(scipys, failure)


def _method_name(method: Any) -> str:
    for name in METHODS:
        if method is getattr(scipy.integrate, name) or method == name:
            return name
    error = ShapeError if isinstance(method, str) else TracingError
    raise error(f"solve_ivp: funcgrad cannot follow the method {method!r}. Use one of {', '.join(METHODS)}.")


def _staged_events(equation: Equation, events: Any, args: Sequence[Any]) -> tuple[occurrences.Events, list[Array]]:
    functions = [events] if callable(events) else [*events]
    terminal = [getattr(event, "terminal", 0) or 0 for event in functions]
    if any(count < 0 or count != int(count) for count in terminal):
        raise ShapeError("solve_ivp: an event's `terminal` must be a boolean or a positive integer.")
    graph, consts = equation.staged(lambda t, y: np.stack([real(call(g, t, y, *args)).reshape(()) for g in functions]))
    directions = tuple(float(getattr(event, "direction", 0)) for event in functions)
    return occurrences.Events(graph, directions, tuple(map(int, terminal))), consts


def _solve_to_event(
    equation: Equation, problem: Problem, events: occurrences.Events, consts: Sequence[Array], ts: Array
) -> tuple[Problem, Array, Array, Array, dict[str, Any]]:
    """The problem as far as it is solved, its end, the states at `ts` and there, the work, and the result's fields."""
    system = equation.system
    events, found = occurrences.search(system, problem, events, consts)
    ended, filled = found.last >= 0, np.isfinite(found.times)
    stop = np.where(ended, np.take(found.times, found.last), problem.stops[0])
    problem = problem._replace(stops=stop[None])
    times = occurrences.moving_times(system, problem._replace(ts=np.minimum(found.times, stop)), events, consts, filled)
    end = np.where(ended, np.take(times, found.last), equation.t1)[()]
    ys, work = states_at(system, problem, np.concatenate([times, np.where(ts > stop, stop, ts), end[None]]))
    # The search's states lie on the events' surfaces, which those of a solve with other steps miss by its error.
    at_events = with_value(found.states, ys[: len(times)])
    last = np.where(ended, np.take(at_events, found.last, 0), ys[-1])

    def by_event(x: Array) -> list[Array]:
        return [first_rows(system, x[s.start : s.stop], found.counts[i]) for i, s in enumerate(events.slots)]

    fields = {
        "t_events": by_event(equation.sign * times),
        "y_events": by_event(equation.states(at_events)),
        "status": ended * 1 if is_abstract(ended) else int(ended),
        "message": "The solver succeeded." if is_abstract(ended) else _MESSAGES[int(ended)],
    }
    return problem, end, np.concatenate([ys[len(times) : -1], last[None]]), work, fields


@replaces(scipy.integrate.solve_ivp, solver=True)
def solve_ivp(
    fun: Callable[..., Any], t_span: Any, y0: Any, method: Any = "RK45", t_eval: Any = None, dense_output: bool = False,
    events: Any = None, vectorized: bool = False, args: Any = None, **options: Any,
) -> Any:  # fmt: skip
    def stage() -> tuple[Any, list[Array]]:
        extra, (t0, t1), start = () if args is None else [*args], map(real, t_span), array(y0)
        if start.ndim != 1 or not start.size:
            raise ShapeError(f"solve_ivp: y0 must be a vector, but has the shape {start.shape}.")
        equation = Equation(
            "solve_ivp", _method_name(method), lambda t, y: call(fun, t, y[:, None] if vectorized else y, *extra),
            t0, t1, start,
        )  # fmt: skip
        watched, consts = _staged_events(equation, events, extra) if events else (None, [])
        return (equation, watched, consts), [*equation.params, *consts]

    given = t_span, y0, method, t_eval, dense_output, events, vectorized, args
    scipys = functools.partial(scipy.integrate.solve_ivp, fun, *given, **options)
    staged, result = _staged_or_plain(stage, [*given, options], scipys)
    if staged is None:
        return result
    equation, watched, consts = staged
    if unknown := options.keys() - _OPTIONS:
        warnings.warn(f"solve_ivp does not use {', '.join(sorted(unknown))}.", stacklevel=3)
    system, first_step = equation.system, options.get("first_step")
    if first_step is not None:
        fits = (first_step > 0) & (first_step <= equation.t1 - equation.t0)
        first_step = equation.valid(real(first_step), fits, "first_step must be positive, and within the span.")
    tolerances = options.get("rtol", 1e-3), options.get("atol", 1e-6)
    problem = equation.problem(*tolerances, options.get("max_step", np.inf), 0 if first_step is None else first_step)
    if (ts := equation.sign * real(() if t_eval is None else t_eval)).ndim != 1:
        raise ShapeError(f"solve_ivp: t_eval must be a vector, but has the shape {ts.shape}.")
    ts = equation.valid(ts, (equation.t0 <= ts) & (ts <= equation.t1), "t_eval must lie within t_span.")
    ts = equation.valid(ts, ts[:-1] < ts[1:], "t_eval must be sorted in the direction of t_span.")

    fields = {"t_events": None, "y_events": None, "status": 0, "message": _MESSAGES[0]}
    if watched:
        problem, end, ys, work, fields = _solve_to_event(equation, problem, watched, consts, ts)
    else:
        end = equation.t1
        ys, work = solve(system, problem._replace(ts=np.concatenate([ts, problem.ts])))
    t: Array
    y: Array
    if t_eval is None:
        t, y = at_steps(equation, problem, end, ys[-1])
    elif watched and any(watched.terminal):
        count = np.sum(ts <= end)
        t, y = first_rows(system, equation.sign * ts, count), first_rows(system, equation.states(ys[:-1]), count).T
    else:
        t, y = equation.sign * ts, equation.states(ys[:-1]).T.copy()
    counts = {"nfev": work[-1, 0], "njev": work[-1, 1], "nlu": 2 * work[-1, 1]}
    dense = DenseOutput(equation, problem, end) if dense_output else None
    return OptimizeResult(t=t, y=y, sol=dense, **fields, **counts, success=True)


@replaces(scipy.integrate.odeint, solver=True)
def odeint(
    func: Callable[..., Any], y0: Any, t: Any, args: Any = (), Dfun: Any = None, col_deriv: Any = 0,
    full_output: Any = 0, ml: Any = None, mu: Any = None, rtol: Any = None, atol: Any = None, tcrit: Any = None,
    h0: Any = 0.0, hmax: Any = 0.0, hmin: Any = 0.0, ixpr: Any = 0, mxstep: Any = 0, mxhnil: Any = 0, mxordn: Any = 12,
    mxords: Any = 5, printmessg: Any = 0, tfirst: Any = False,
) -> Any:  # fmt: skip
    def stage() -> tuple[Any, list[Array]]:
        times, start = real(t), np.atleast_1d(array(y0))
        if times.ndim != 1 or start.ndim != 1 or start.dtype.kind == "c" or not isinstance(args, tuple):
            raise ShapeError("odeint needs vectors of real numbers for y0 and t, and a tuple for args.")

        def fun(t: Array, y: Array) -> Any:
            return call(func, t, y, *args) if tfirst else call(func, y, t, *args)

        equation = Equation("odeint", "LSODA", fun, times[0], times[-1], start)
        return (equation, equation.sign * times), equation.params

    given = y0, t, args, Dfun, col_deriv, full_output, ml, mu, rtol, atol, tcrit, h0, hmax, hmin, ixpr, mxstep, mxhnil
    scipys = functools.partial(scipy.integrate.odeint, func, *given, mxordn, mxords, printmessg, tfirst)
    staged, result = _staged_or_plain(stage, given, scipys)
    if staged is None:
        return result
    equation, ts = staged
    tolerances = (_ODEINT_TOLERANCE if x is None else x for x in (rtol, atol))
    problem = equation.problem(*tolerances, np.where(hmax == 0, np.inf, hmax), abs(h0))
    ts = equation.valid(ts, ts[:-1] <= ts[1:], "t must be sorted, in either direction.")
    # LSODA's steps are shorter than these, so it sees brief inputs that they would miss if they crossed the outputs.
    stops = ts if tcrit is None else np.sort(np.append(ts, np.minimum(equation.sign * real(tcrit), ts[-1])))
    ys, work = solve(equation.system, problem._replace(ts=ts, stops=stop_gradient(stops)))
    report = {"nfe": work[1:, 0], "nje": work[1:, 1], "nst": work[1:, 2], "message": "Integration successful."}
    return (ys.copy(), report) if full_output else ys.copy()
