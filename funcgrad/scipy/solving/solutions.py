"""From the point where SciPy stopped to the exact solution of an equation, and its derivatives."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from funcgrad.control.implicit import MAX_DRIFT, Diagonal, Implicit, Jacobian, along, largest
from funcgrad.core.errors import TracingError
from funcgrad.core.scopes import running
from funcgrad.core.types import Array
from funcgrad.ops.casts import stop_gradient
from funcgrad.ops.checks import require
from funcgrad.ops.families import types_of
from funcgrad.scipy.solving.calls import Call, Solver
from funcgrad.scipy.solving.results import floats
from funcgrad.transforms.staging import stage

Equation: TypeAlias = Callable[[Array], Array]

_EPS = float(np.finfo(float).eps)
_MAX_STEPS = 8
_EXACT, _NOISE = 1e-10, 1e-6  # relative steps at which Newton's method is done, and at which it may stall
_NO_SOLUTION = {
    "root": "stopped at a point that is no root. Either the function jumps there, or the tolerance is too coarse.",
    "minimum": "stopped where the gradient is not 0. Either the function has a kink there, or the tolerance is too "
    "coarse for its scale. Smooth the kink, or tighten the tolerance.",
}
_SINGULAR = {
    "root": "stopped where the Jacobian is singular, so that is a jump, a pole, or a root that is repeated or not "
    "isolated. Remove repeated factors and redundant equations, or start elsewhere.",
    "minimum": "stopped where the Hessian is singular, so that is a kink, or a minimum that is flat or not isolated. "
    "Remove redundant parameters and constraints, or add a penalty.",
}


def reach(x: np.ndarray, success: bool = True) -> np.ndarray:
    """How far the solution may be from where a solver stopped. SciPy's default tolerances can leave a hundredth."""
    return (2e-2 if success else 1e-4) * (abs(x) + largest(x) + 0.05)


@np.errstate(all="ignore")
def refined(
    solver: Solver, goal: str, linearize: Callable[[Any], tuple[Any, Jacobian]], z: Any, x: Any, success: bool
) -> tuple[np.ndarray, Jacobian]:
    """The isolated root next to `z`, by Newton's method on plain values, and the Jacobian there.

    `x` is the solver's result, which the first entries of `z` must stay near.
    """
    previous: Any = np.inf
    for steps in range(_MAX_STEPS + 1):
        residual, jacobian = linearize(z)
        if not jacobian.is_regular(_EPS):
            solver.fail(_SINGULAR[goal])
        step = jacobian.step(residual)
        if not np.all(abs((z - step)[: len(x)] - x) <= reach(x, success)):
            solver.fail(_NO_SOLUTION[goal])
        size = largest(step / (abs(z) + largest(x) + 1e-2))
        if np.all(abs(step) <= _EXACT * abs(z)) or previous / 4 <= size <= _NOISE or steps == _MAX_STEPS:
            break
        z, previous = z - step, size
    # Next to a repeated root the residual may round to 0, so look a little further than the step.
    if not jacobian.drift(linearize((z - step) * (1 - _EPS**0.5))[1]) < MAX_DRIFT:
        solver.fail(_SINGULAR[goal])
    if size > _NOISE:
        solver.fail(_NO_SOLUTION[goal])
    return z, jacobian


def differentiable(call: Call, f: Equation, exact: dict[str, Any], kind: type[Jacobian] = Jacobian) -> Array:
    """The root `exact["z"]` of `f`, with its derivatives in all that `f` closes over."""
    z = exact["z"]
    if call.staged:
        graph, consts = stage(lambda z: [f(z)], types_of([z]), call.name)
        return Implicit(call.name, graph, lambda *args: [stop_gradient(args[-1])], kind)(*consts, z)
    # `f` may be any Python, so it must run now. Each Newton step with a fixed Jacobian makes one more order right.
    for _ in range(sum(trace.keeps_values for trace in running.get())):
        residual = f(z)
        z = z - exact["jacobian"].step(residual - stop_gradient(residual))
    return z


def _refine_root(solver: Solver, evaluate: Any, x: Any, success: bool, kind: Any, goal: str) -> dict[str, Any]:
    def linearize(z: np.ndarray) -> tuple[np.ndarray, Jacobian]:
        residual, entries = evaluate(z)
        return residual, kind(entries)

    z, jacobian = refined(solver, goal, linearize, x, x, success)
    if goal == "minimum" and np.any(jacobian.entries < 0):
        solver.fail("stopped at a maximum. Start it elsewhere.")
    return {"z": z, "jacobian": jacobian}


def _elementwise(call: Call, f: Equation, x: Array) -> list[Array]:
    residual, slopes = Diagonal.evaluate(f, x)
    if len(x) == 1:
        return [residual, slopes]
    probe = 2 + np.cos(np.arange(len(x)))
    coupled = np.any(abs(along(f, x, probe)[1] - slopes * probe) > 1e-5 * abs(slopes))
    message = f"{call.name} needs an elementwise function, but here entries affect each other. Use root or minimize."
    return [residual, require(slopes, ~coupled, error=TracingError, message=message, source=call.solver.source)]


def root_near(
    call: Call, f: Equation, x: Array, success: Array = True, kind: type[Jacobian] = Jacobian, goal: str = "root"
) -> Array:
    """The root of `f` next to the vector `x`. If `f` is an elementwise slope, the `goal` may be a minimum."""
    evaluate = functools.partial(_elementwise, call, f) if kind is Diagonal else functools.partial(kind.evaluate, f)
    inputs = {"evaluate": call.callback(evaluate, x), "x": x, "success": success, "kind": kind, "goal": goal}
    return differentiable(call, f, call.run(_refine_root, {"z": floats(x.shape)}, **inputs), kind)
