"""`minimize`, `minimize_scalar` and their older forms."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import optimize, sparse

from funcgrad.core.types import Array
from funcgrad.scipy.optimize.optimality import Constraint, gradient, minimum_near
from funcgrad.scipy.solving.calls import COUNT, Call, Solver, follows
from funcgrad.scipy.solving.results import STATUS, converged, finished, floats, real, solved

# SciPy's other methods warn, and ignore bounds or constraints.
_CONSTRAINED = "slsqp", "trust-constr", "cobyla", "cobyqa"
_BOUNDED = *_CONSTRAINED, "l-bfgs-b", "tnc", "nelder-mead", "powell"
_OTHER_FIELDS = "hess hess_inv final_simplex direc allvecs multipliers maxcv optimality constr_violation v"
# What each older function returns with `full_output`, and the statuses that may come with a minimum.
_OLDER = {
    "fmin": ("x fun nit nfev status", [0]),
    "fmin_powell": ("x fun direc nit nfev status", [0]),
    "fmin_cg": ("x fun nfev njev status", [0, 2]),
    "fmin_bfgs": ("x fun jac hess_inv nfev njev status", [0, 2]),
    "fmin_ncg": ("x fun nfev njev nhev status", [0, 2]),
    "fmin_l_bfgs_b": ("x fun info", [0, 2]),
    "fmin_tnc": ("x nfev status", [0, 1, 2, 4]),
    "fmin_slsqp": ("x fun nit status message", [0, 8]),
    "fmin_cobyla": ("x", []),
    "fminbound": ("x fun status nfev", [0]),
    "brent": ("x fun nit nfev", []),
    "golden": ("x fun nfev", []),
}
_WITHOUT_OPTION = "fmin_l_bfgs_b", "fmin_tnc", "fmin_cobyla"  # which have no `full_output`
_INFO = {"grad": "jac", "task": "message", "funcalls": "nfev", "nit": "nit", "warnflag": "status"}  # of fmin_l_bfgs_b


def _objective(call: Call, f: Any, like: Array, with_gradient: bool = False) -> Callable[[Array], Array]:
    def value(x: Array) -> Array:
        result = f(x.reshape(like.shape)[()])
        return real(call.name, result[0] if with_gradient else result).reshape(())[()]

    return value


def _limits(bounds: Any) -> Sequence[Any]:
    """Lower and upper bounds, from `Bounds` or from a pair for each entry."""
    if isinstance(bounds, optimize.Bounds):
        return bounds.lb, bounds.ub
    if bounds is None or not len(bounds):
        return -np.inf, np.inf
    return [[end if pair[i] is None else pair[i] for pair in bounds] for i, end in enumerate((-np.inf, np.inf))]


def _between(call: Call, f: Any, lower: Any, upper: Any) -> Constraint:
    return Constraint(lambda x: np.ravel(real(call.name, f(x))), lower, upper)


def _constraint(call: Call, given: Any, start: Array) -> tuple[Any, Constraint]:
    """One of `minimize`'s constraints, as SciPy is to get it, and as we follow it."""
    if isinstance(given, optimize.LinearConstraint):
        matrix = given.A.toarray() if sparse.issparse(given.A) else given.A
        return given, Constraint(lambda x: matrix @ x, given.lb, given.ub)
    if isinstance(given, optimize.NonlinearConstraint):
        given = copy.copy(given)
        given.fun, given.jac = call.callback(given.fun, start), call.callback(given.jac, start)
        constraint = _between(call, given.fun, given.lb, given.ub)
        weights = [constraint.function(start)] if callable(given.hess) else []
        given.hess = call.callback(given.hess, start, *weights)
        return given, constraint
    args = tuple(given.get("args", ()))
    given = {name: call.callback(x, start, args=args) for name, x in given.items() if name != "args"}
    return given, _between(call, given["fun"], 0.0, 0.0 if given["type"].lower() == "eq" else np.inf)


@follows(optimize.minimize)
def _minimize(call: Call) -> Any:
    start, args = np.atleast_1d(real(call.name, call["x0"])), call.take_args()
    f = _objective(call, call.bind("fun jac hess", start, args=args), start, call["jac"] is True)
    call.bind("hessp", start, start, args=args)
    method = call["method"].lower() if isinstance(call["method"], str) else None
    given = call["constraints"] or ()
    given = [given] if isinstance(given, dict) or not np.iterable(given) else given
    pairs = [_constraint(call, constraint, start) for constraint in given]
    call.given["constraints"] = [for_scipy for for_scipy, _ in pairs]
    found = call.run(solved, {"x": floats(start.shape), "fun": floats(), **STATUS}, **call.given)
    bounds = _limits(call["bounds"] if method in (None, *_BOUNDED) else None)
    x = minimum_near(call, f, found, bounds, [ours for _, ours in pairs if method in (None, *_CONSTRAINED)])
    followed = {"x": x, "fun": f(x), "grad" if method == "trust-constr" else "jac": gradient(f, x)}
    return optimize.OptimizeResult(finished(call, found, followed, _OTHER_FIELDS))


@follows(optimize.minimize_scalar)
def _minimize_scalar(call: Call) -> Any:
    start = real(call.name, next(x for x in (call["bounds"], call["bracket"], [1.0]) if x is not None)[0])
    f = _objective(call, call.bind("fun", start[()], args=call.take_args()), start)
    found = call.run(solved, {"x": floats(), "fun": floats(), **STATUS}, **call.given)
    x = minimum_near(call, f, found, (-np.inf, np.inf) if call["bounds"] is None else call["bounds"])
    return optimize.OptimizeResult(finished(call, found, {"x": x, "fun": f(x)}))


def _solve_older(solver: Solver, **given: Any) -> Mapping[str, Any]:
    layout, accepted = _OLDER[solver.name]
    results = solver(**given | ({} if solver.name in _WITHOUT_OPTION else {"full_output": True}))
    found = dict(zip([*layout.split(), "allvecs"], results if type(results) is tuple else [results], strict=False))
    found |= {_INFO[name]: x for name, x in found.pop("info", {}).items()}
    if accepted:
        converged(solver, {"success": found["status"] in accepted, "message": f"its status is {found['status']}"})
    return found


def _older_constraints(call: Call, start: Array, args: Sequence[Any]) -> list[Constraint]:
    constraints = []
    args = args if call["consargs"] is None else call["consargs"]
    call.given.pop("consargs", None)
    call.bind("fprime_eqcons fprime_ieqcons", start, args=args)
    for name in call.given.keys() & {"cons", "eqcons", "ieqcons", "f_eqcons", "f_ieqcons"}:
        callback = functools.partial(call.callback, args=args)
        given = call[name]
        call.given[name] = [callback(f, start) for f in given] if np.iterable(given) else callback(given, start)
    for name in ("cons", "eqcons", "ieqcons", "f_eqcons", "f_ieqcons"):
        upper = 0.0 if name.removeprefix("f_") == "eqcons" else np.inf
        functions = [call[name]] if callable(call[name]) else call[name] or []
        constraints += [_between(call, f, 0.0, upper) for f in functions]
    return constraints


@follows(*(getattr(optimize, name) for name in _OLDER))
def _older(call: Call) -> Any:
    bounds = (call["x1"], call["x2"]) if call.name == "fminbound" else _limits(call["bounds"])
    if call["x0"] is not None:
        start = np.ravel(real(call.name, call["x0"]))
    else:
        start = real(call.name, bounds[0] if call.name == "fminbound" else 1.0)
    args = call.take_args(unpacked=call.name == "fminbound")
    with_gradient = call["approx_grad"] is not None and not call["approx_grad"] and call["fprime"] is None
    f = _objective(call, call.bind("f func fprime fhess", start[()], args=args), start, with_gradient)
    call.bind("fhess_p", start, start, args=args)
    constraints, layout = _older_constraints(call, start, args), _OLDER[call.name][0].split()
    fields = {"x": floats(start.shape)} | dict.fromkeys(["status", "nit", "nfev", "njev", "nhev"], COUNT)
    found = call.run(_solve_older, fields | ({"fun": floats()} if "fun" in layout else {}), **call.given)
    is_sure = call.name != "fmin_cobyla" and found.get("status", 0) <= (2 if call.name == "fmin_tnc" else 0)
    x = minimum_near(call, f, {"x": found["x"], "success": is_sure}, bounds, constraints)
    result = finished(call, found, {"x": x, "fun": f(x), "jac": gradient(f, x)}, _OTHER_FIELDS)
    result["info"] = {theirs: result.get(ours) for theirs, ours in _INFO.items()}
    names = [
        *(layout if call["full_output"] or call.name in _WITHOUT_OPTION else ["x"]),
        *["allvecs"] * bool(call["retall"]),
    ]
    return tuple(map(result.get, names)) if len(names) > 1 else result["x"]
