"""The conditions that a minimum satisfies, and which of its bounds and constraints are active.

A constraint `lower <= c(x) <= upper` gets a slack `s` with those bounds, and a multiplier for `c(x) - s = 0`. The
unknowns `z` are `x`, the slacks and the multipliers. Each is either at a bound, or makes the Lagrangian's slope 0.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import nnls

from funcgrad.control.implicit import Jacobian, largest
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import masks
from funcgrad.scipy.solving.calls import COUNT, Call, Solver
from funcgrad.scipy.solving.results import floats, real
from funcgrad.scipy.solving.solutions import Equation, differentiable, reach, refined
from funcgrad.transforms.tape import vjp_flat

_MAX_CHANGES = 5  # of the active set
_TIE = 1e-9  # the relative distance at which a bound is met


class Constraint(NamedTuple):
    function: Equation
    lower: Any
    upper: Any


def gradient(f: Callable[[Array], Array], x: Array) -> Array:
    """That of the sum of `f`'s entries."""
    (value,), _, pullback = vjp_flat(lambda x: [f(x)], [x], [True])
    return masks.dense(pullback([np.ones(np.shape(value))[()]])[0], x)


def _pinned(side: Array, lower: Array, upper: Array, free: Array) -> Array:
    """`side` is -1 for an entry at its lower bound, 1 for one at its upper bound, and otherwise 0."""
    return np.where(side < 0, lower, np.where(side > 0, upper, free))


def _first_guess(evaluate: Any, x: Any, lower: Any, upper: Any) -> tuple[np.ndarray, np.ndarray]:
    """`z` and the sides. A solver may stop short of a bound, which is active if the slope would carry `x` past it."""
    n, m = len(x), (len(lower) - len(x)) // 2
    slopes, hessian = evaluate(np.r_[x, np.zeros(2 * m)])
    values, normals = np.r_[x, slopes[n + m :]], np.vstack([np.eye(n), hessian[n + m :, :n]])
    lower, upper, descent = lower[: n + m], upper[: n + m], -slopes[:n]
    side, gap = np.where(values - lower <= upper - values, -1, 1), np.minimum(values - lower, upper - values)
    equal = lower == upper
    near = ~equal & (gap <= abs(normals) @ reach(x))
    outward, forces = side[near, None] * normals[near], np.zeros(n + m)
    if m and near.any():  # what the equalities cannot balance, the inequalities must
        tangent = np.eye(n) - np.linalg.pinv(normals[equal]) @ normals[equal]
        forces[near] = nnls(tangent @ outward.T, tangent @ descent)[0]
    elif not m:
        forces[near] = outward @ descent
    curvature = np.sum(normals @ hessian[:n, :n] * normals, axis=1) / np.sum(normals**2, axis=1) ** 2
    active = equal | (near & (forces > np.fmax(curvature * gap, 0)))
    multipliers = np.zeros(n + m)
    if m:
        multipliers[active] = np.linalg.lstsq(normals[active].T, descent)[0]
    return np.r_[values, multipliers[n:]], np.r_[side * active, np.zeros(m, int)]


@np.errstate(all="ignore")
def _refine(solver: Solver, evaluate: Any, x: Any, lower: Any, upper: Any, success: bool) -> dict[str, Any]:
    def linearize(z: np.ndarray) -> tuple[np.ndarray, Jacobian]:
        slopes, hessian = evaluate(_pinned(side, lower, upper, z))
        return np.where(side, 0, slopes), Jacobian(np.where(side[:, None], np.eye(len(z)), hessian))

    is_bounded = len(lower) > len(x) or np.isfinite([lower, upper]).any()
    z, side = _first_guess(evaluate, x, lower, upper) if is_bounded else (x, np.zeros(len(x), int))
    for _ in range(_MAX_CHANGES):
        z, jacobian = refined(solver, "minimum", linearize, _pinned(side, lower, upper, z), x, success)
        tie = _TIE * (abs(z) + largest(x))
        better = np.where(z < lower - tie, -1, np.where(z > upper + tie, 1, 0))
        if side.any():  # a bound that holds nothing back is released, since it may hide a flat direction
            slopes, hessian = evaluate(z)
            holds = (lower == upper) | (-side * slopes > _TIE * (abs(hessian) @ abs(z)))
            better = np.where(side, side * holds, better)
        if np.array_equal(side, better):
            break
        side = better
    else:
        solver.fail("stopped where it is not clear which bounds and constraints are active. Tighten the tolerance.")
    free = jacobian.entries[np.ix_(side == 0, side == 0)]
    scale = np.sqrt(np.where(free.diagonal(), abs(free.diagonal()), 1))
    # At a minimum, the only negative curvature is that which each multiplier brings.
    if 2 * np.sum(np.linalg.eigvalsh(free / scale / scale[:, None]) < 0) != len(z) - len(x):
        solver.fail("stopped at a saddle point or a maximum. Start it elsewhere.")
    return {"z": z, "side": side, "jacobian": jacobian}


def minimum_near(
    call: Call,
    f: Callable[[Array], Array],
    found: Mapping[str, Any],
    bounds: Sequence[Any] = (-np.inf, np.inf),
    constraints: Sequence[Constraint] = (),
) -> Array:
    """The minimum next to `found["x"]`, as a vector, with its derivatives in what `f` and the limits close over."""
    x = np.ravel(real(call.name, found["x"]))
    sizes = [len(constraint.function(x)) for constraint in constraints]
    n, m = len(x), sum(sizes)
    limits: list[Any] = [
        (*bounds, n),
        *((*c[1:], size) for c, size in zip(constraints, sizes, strict=True)),
        (-np.inf, np.inf, m),
    ]
    lower, upper = (
        np.concatenate([np.broadcast_to(np.ravel(real(call.name, each[i])), each[2]) for each in limits])
        for i in (0, 1)
    )

    def lagrangian(z: Array) -> Array:
        if not m:
            return f(z)
        values = np.concatenate([constraint.function(z[:n]) for constraint in constraints])
        return f(z[:n]) + z[n + m :] @ (values - z[n : n + m])

    slopes = functools.partial(gradient, lagrangian)
    evaluate = call.callback(functools.partial(Jacobian.evaluate, slopes), np.concatenate([x, np.zeros(2 * m)]))
    fields = {"z": floats(lower.shape), "side": ArrayType(lower.shape, COUNT.dtype)}
    success = found.get("success", True)
    exact = call.run(_refine, fields, evaluate=evaluate, x=x, lower=lower, upper=upper, success=success)
    side, target = exact["side"], _pinned(exact["side"], lower, upper, 0.0)
    minimum = differentiable(call, lambda z: np.where(side != 0, z - target, slopes(z)), exact)[:n]
    call.at_solution = lambda: [g(minimum.copy()) for g in (*(c.function for c in constraints), f)]
    return minimum
