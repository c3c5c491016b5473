"""One call's equation, between the user's terms and the methods', and the parts of its result."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.integrate

from funcgrad.adaptation import hooks
from funcgrad.control.implicit import sparse_support
from funcgrad.control.jit import jit_p
from funcgrad.core import tree
from funcgrad.core.errors import ShapeError, TracingError, user_source
from funcgrad.core.graph import Graph
from funcgrad.core.scopes import running
from funcgrad.core.tracer import innermost
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array, concrete, is_abstract
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.scipy.odes.callbacks import FLOAT, packed, staged, unpacked
from funcgrad.scipy.odes.derivatives import solve, states_at
from funcgrad.scipy.odes.ragged import Ragged
from funcgrad.scipy.odes.stepping import EPS
from funcgrad.scipy.odes.system import Problem, System

_OWN_STEPS = (
    "without t_eval, solve_ivp's t and y have an entry for each of SciPy's steps, of which compiled or mapped code has "
    "only the first and the last. Pass t_eval, or use dense_output"
)


def real(x: Any) -> Array:
    return cast(array(x), FLOAT)


_IMPLICIT = "Radau", "BDF", "LSODA"


class Equation:
    """`y' = fun(t, y)` from `y0` at `t0` to `t1`. Inside, time is multiplied by `sign`, so that it runs forward."""

    def __init__(self, name: str, method: str, fun: Callable[..., Any], t0: Array, t1: Array, y0: Array) -> None:
        self.name, self.is_complex, self.width = name, y0.dtype.kind == "c", len(y0)
        self.sign = np.where(t1 < t0, -1.0, 1.0)[()]
        self.t0, self.t1, self.y0 = self.sign * t0, self.sign * t1, packed(y0, self.is_complex).copy()

        def slope(t: Array, y: Array) -> Array:
            found = np.ravel(array(fun(t, y)))
            if found.size not in (1, self.width):
                raise ShapeError(f"{name}: the right-hand side returns {found.size} numbers for {self.width} states.")
            if found.dtype.kind == "c" and not self.is_complex:
                raise ShapeError(
                    f"{name}: the right-hand side is complex, but y0 is real. Pass solve_ivp a complex y0."
                )
            return self.sign * packed(np.broadcast_to(found, self.width), self.is_complex)

        graph, self.params = self.staged(slope)
        plan, support = None, method in _IMPLICIT and sparse_support(len(self.y0))
        if support:
            state_last = Graph([graph.inputs[0], *graph.inputs[2:], graph.inputs[1]], graph.silent.nodes, graph.outputs)
            plan = support.sparse_plan(state_last, [np.float64(0), *self.params])
        self.system = System(name, user_source(), method, graph, sparse=plan)

    def staged(self, f: Callable[[Array, Array], Array]) -> tuple[Graph, list[Array]]:
        return staged(self.name, lambda t, y: f(self.sign * t, unpacked(y, self.is_complex).copy()), self.t0, self.y0)

    def valid(self, x: Array, ok: Array, complaint: str) -> Array:
        return self.system.require(x, ok, complaint, ShapeError)

    def problem(self, rtol: Any, atol: Any, max_step: Any, first_step: Any) -> Problem:
        """The problem whose only output is at the end."""

        def by_entry(x: Array) -> Array:
            if x.shape not in ((), (1,), (self.width,)):
                raise ShapeError(f"{self.name}: a tolerance has the shape {x.shape}, for {self.width} states.")
            return np.tile(np.broadcast_to(x, self.width), 1 + self.is_complex)

        rtol, atol, max_step, first_step = (stop_gradient(real(x)) for x in (rtol, atol, max_step, first_step))
        y0 = self.valid(self.y0, np.isfinite(self.y0), "every entry of y0 must be finite.")
        t1 = self.valid(self.t1, self.t0 <= self.t1, "the times must be numbers.")[None]
        atol = self.valid(by_entry(atol), atol >= 0, "atol must not be negative.")
        max_step = self.valid(max_step, max_step > 0, "the largest step must be positive.")
        rtol = by_entry(np.maximum(rtol, 100 * EPS))
        return Problem(self.t0, y0, t1, stop_gradient(t1), rtol, atol, max_step, first_step, self.params)

    def states(self, ys: Array) -> Array:
        return unpacked(ys, self.is_complex)


def call(f: Callable[..., Any], *args: Any) -> Any:
    """Call one of the user's functions. It is adapted only now, when it is known whether its branches are staged."""
    return hooks.resolve(f)(*args)


class DenseOutput:
    """`sol.sol`. Each call solves again for its times, so that their derivatives have their error controlled too."""

    def __init__(self, equation: Equation, problem: Problem, end: Array) -> None:
        self._equation, self._problem, self._end = equation, problem, end
        ends = equation.sign * problem.t0, equation.sign * end
        self.t_min, self.t_max = np.minimum(*ends), np.maximum(*ends)

    def __call__(self, t: Any) -> Array:
        equation, problem = self._equation, self._problem
        if (t := equation.sign * real(t)).ndim > 1:
            raise ShapeError("solve_ivp: the dense output takes one time, or a vector of them.")
        first, last = stop_gradient(problem.t0), stop_gradient(self._end)
        inside = np.clip(stop_gradient(t), first, last)
        complaint = "the dense output is followed only within the span that was solved. Make t_span longer."
        t = equation.valid(t, abs(t - inside) <= 1e-9 * (last - first), complaint)
        times = np.atleast_1d(inside + (t - stop_gradient(t)))
        ys = equation.states(states_at(equation.system, problem, times)[0]) if t.size else np.zeros((0, equation.width))
        return ys.T if t.ndim else ys[0]


def _dense_parts(dense: DenseOutput) -> tuple[list[Array], Any]:
    equation = dense._equation
    parts = [equation.sign, dense._end, dense.t_min, dense.t_max, *dense._problem.flat()]
    return parts, (equation.system, equation.is_complex, equation.width)


def _dense_of(static: Any, parts: Any) -> DenseOutput:
    dense, equation = object.__new__(DenseOutput), object.__new__(Equation)
    equation.system, equation.is_complex, equation.width = static
    equation.sign, dense._end, dense.t_min, dense.t_max, *problem = parts
    dense._equation, dense._problem = equation, Problem.of(problem)
    return dense


tree.register(DenseOutput, _dense_parts, _dense_of)  # so that it can leave a transform


def _scipys_steps(system: System, problem: Problem) -> np.ndarray:
    """The times of SciPy's own steps, on plain values."""
    if any(map(is_abstract, problem.flat())):
        if resolvers := [trace.resolver for trace in running.get() if getattr(trace, "resolver", None)]:
            resolvers[-1].abandon(_OWN_STEPS)
        raise TracingError(f"{_OWN_STEPS}.")
    t0, y0, _, stops, rtol, atol, max_step, first_step, params = Problem.of([*map(innermost, problem.flat())])
    options = {
        "rtol": rtol.min(),
        "atol": atol,
        "max_step": max_step,
        "first_step": min(first_step, stops[-1] - t0) or None,
    }

    def f(t: float, y: np.ndarray) -> np.ndarray:
        return jit_p(np.float64(t), np.ascontiguousarray(y), *params, body=system.f)[0]

    result = scipy.integrate.solve_ivp(f, (t0, stops[-1]), y0, system.method, **options)
    return system.require(result.t, result.success, result.message)


def at_steps(equation: Equation, problem: Problem, end: Array, last: Array) -> tuple[Ragged, Ragged]:
    """`sol.t` and `sol.y` without `t_eval`. For derivatives, each step keeps its place as a fraction of the span."""
    steps = functools.cache(lambda: _scipys_steps(equation.system, problem))

    def times() -> Array:
        fixed = steps()
        share = np.linspace(0, 1, len(fixed)) if fixed[0] == fixed[-1] else (fixed - fixed[0]) / (fixed[-1] - fixed[0])
        return fixed + (1 - share) * (problem.t0 - fixed[0]) + share * (end - fixed[-1])

    def states() -> Array:
        count = len(ts := times())
        # A program is compiled for each number of outputs, so there are few such numbers.
        padded = ts[np.minimum(np.arange(max(64, 4 ** -(-count.bit_length() // 2))), count - 1)]
        return equation.states(
            np.concatenate([solve(equation.system, problem._replace(ts=padded))[0][: count - 1], [last]])
        )

    ts, ys = equation.sign * np.stack([problem.t0, end]), equation.states(np.stack([problem.y0, last]))
    return (
        Ragged(ts, 0, lambda i: ts[i] if i in (0, -1) else None, lambda: equation.sign * times()),
        Ragged(ys, 0, lambda i: ys[i].copy() if i in (0, -1) else None, states).T,
    )


def first_rows(system: System, x: Array, count: Array) -> Array:
    """`x[:count]`, where the count may be abstract."""
    if not is_abstract(count):
        return x[: int(count)].copy()

    def entry(i: int) -> Array:
        complaint = f"the index {i} is out of bounds: an event occurred fewer times, or ended the solve earlier."
        index = system.require(i + count * (i < 0), (-count <= i) & (i < count), complaint)
        return np.take(x, index, 0)

    def whole() -> Array:
        repair = "Take single entries, as in sol.t_events[0][0] or sol.y[:, -1], or use dense_output."
        return x[: int(concrete(count, "an array of solve_ivp whose length an event decides", repair))]

    return Ragged(x, 0, entry, whole, count)
