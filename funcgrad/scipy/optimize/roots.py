"""The root finders. Each result is differentiated through `f(x) = 0`."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import optimize

from funcgrad.control.implicit import Diagonal, Jacobian
from funcgrad.core.errors import ShapeError
from funcgrad.core.types import Array
from funcgrad.ops.casts import weaken
from funcgrad.scipy.optimize.fitting import Fit
from funcgrad.scipy.solving.calls import COUNT, Call, Solver, follows
from funcgrad.scipy.solving.results import STATUS, converged, finished, floats, real, solved, with_value
from funcgrad.scipy.solving.solutions import Equation, root_near

_BRACKETING = optimize.brentq, optimize.brenth, optimize.bisect, optimize.ridder, optimize.toms748
_QUASI_NEWTON = "newton_krylov broyden1 broyden2 anderson diagbroyden linearmixing excitingmixing"
_Roots = collections.namedtuple("_Roots", "root converged zero_der")


def _equation(call: Call, f: Any, like: Array, with_slopes: Any = False) -> Equation:
    """`f`, which takes arrays shaped `like` this one, as a function from vectors to vectors."""

    def residual(x: Array) -> Array:
        result = f(x.reshape(like.shape)[()])
        return np.ravel(real(call.name, result[0] if with_slopes else result))

    return residual


def _is_set(flag: Any) -> bool:
    """Whether an option such as `jac` says that the function returns its derivative too."""
    return not callable(flag) and bool(flag)


def _root(call: Call, f: Equation, x: Array, success: Array = True, kind: type[Jacobian] = Jacobian) -> Array:
    def square(x: Array) -> Array:
        if (residual := f(x)).shape != x.shape:
            raise ShapeError(f"{call.name} needs one equation for each of {len(x)} unknowns, but has {len(residual)}.")
        return residual

    root = root_near(call, square, np.ravel(real(call.name, x)), success, kind)
    call.at_solution = lambda: f(root.copy())
    return root


def _solve_scalar(solver: Solver, **given: Any) -> Mapping[str, Any]:
    if solver.function is optimize.root_scalar:
        found = solver(**given)
    else:
        _, found = solver(**given | {"full_output": True, "disp": False})
    converged(solver, {"success": found.converged, "message": found.flag})
    return found


def _scalar_method(call: Call) -> str:
    """The method that SciPy reports."""
    if call.name in ("newton", "root_scalar") and not call["method"] and call["bracket"] is None:
        is_secant = not call["fprime"] and (call.name == "newton" or call["x1"] is not None)
        return "secant" if is_secant else "halley" if call["fprime"] and call["fprime2"] else "newton"
    return (call["method"] or "brentq").lower() if call.name == "root_scalar" else call.name


@follows(*_BRACKETING, optimize.root_scalar)
def _scalar(call: Call) -> Any:
    method, first = _scalar_method(call), call["bracket"][0] if call["bracket"] is not None else call["a"]
    start = real(call.name, call["x0"] if first is None else first)
    f = call.bind("f func fprime fprime2", start[()], args=call.take_args(unpacked=call.name == "newton"))
    fields = {"root": floats(start.shape), "iterations": COUNT, "function_calls": COUNT}
    found = call.run(_solve_scalar, fields, **call.given)
    if call.staged and method in ("brentq", "brenth", "bisect", "ridder"):
        found["root"] = weaken(found["root"])  # they return a Python float
    equation = _equation(call, f, start, _is_set(call["fprime"]) or _is_set(call["fprime2"]))
    root = with_value(found["root"], _root(call, equation, found["root"], kind=Diagonal))
    if call.name != "root_scalar" and not call["full_output"]:
        return root
    result = optimize.RootResults(root, found["iterations"], found["function_calls"], 0, found.get("method", method))
    return result if call.name == "root_scalar" else (root, result)


def _solve_array(solver: Solver, **given: Any) -> Mapping[str, Any]:
    x, success, _ = solver(**given | {"full_output": True})
    return converged(solver, {"x": x, "success": success, "message": f"{np.sum(~success)} of {x.size} entries failed"})


@follows(optimize.newton)
def _newton(call: Call) -> Any:
    if (start := real(call.name, call["x0"])).size == 1:
        return _scalar(call)
    f = call.bind("func fprime fprime2", start, args=call.take_args(unpacked=True))
    x = call.run(_solve_array, {"x": floats(start.shape)}, **call.given)["x"]
    x = with_value(x, _root(call, _equation(call, f, start), x, kind=Diagonal))
    return _Roots(x, np.ones(start.shape, bool), np.zeros(start.shape, bool)) if call["full_output"] else x


@follows(optimize.root)
def _system(call: Call) -> Any:
    start, method = real(call.name, call["x0"]), call["method"].lower()
    start = np.ravel(start) if method in ("hybr", "lm") else start
    f = _equation(call, call.bind("fun jac", start[()], args=call.take_args()), start, _is_set(call["jac"]))
    count = len(f(start)) if method == "lm" else start.size
    found = call.run(solved, {"x": floats(start.shape), "fun": floats((count,)), **STATUS}, **call.given)
    # With more equations than unknowns, it minimises their squares.
    x = Fit(call, f).solution(found) if count > start.size else _root(call, f, found["x"], found["success"])
    fields = finished(call, found, {"x": x, "fun": f(x)}, "fjac r qtf cov_x ipvt")
    return optimize.OptimizeResult({"method": method} | fields)


def _fsolve(solver: Solver, **given: Any) -> Mapping[str, Any]:
    x, info, status, message = solver(**given | {"full_output": True})
    return converged(solver, {"x": x, "status": status, "success": status == 1, "message": message, **info})


@follows(optimize.fsolve)
def _minpack(call: Call) -> Any:
    start = np.ravel(real(call.name, call["x0"]))
    f = _equation(call, call.bind("func fprime", start, args=call.take_args()), start)
    found = call.run(_fsolve, {"x": floats(start.shape), "fvec": floats(start.shape), **STATUS}, **call.given)
    x = _root(call, f, found["x"], found["success"])
    if not call["full_output"]:
        return with_value(found["x"], x)
    info = finished(call, found, {"x": x, "fvec": f(x)}, "fjac r qtf")
    del info["success"]
    return info.pop("x"), info, info.pop("status"), info.pop("message")


def _solve_or_raise(solver: Solver, **given: Any) -> Mapping[str, Any]:
    try:
        return {"x": solver(**given)}
    except optimize.NoConvergence:
        return converged(solver, {"success": False, "message": "it reached maxiter"})


@follows(optimize.fixed_point, *(getattr(optimize, name) for name in _QUASI_NEWTON.split()))
def _bare(call: Call) -> Any:
    is_map = call.name == "fixed_point"
    start = real(call.name, call["x0" if is_map else "xin"])
    f = _equation(call, call.bind("func F", start[()], args=call.take_args(unpacked=True)), start)
    x = call.run(_solve_or_raise, {"x": floats(start.shape)}, **call.given)["x"]
    return with_value(x, _root(call, (lambda x: f(x) - x) if is_map else f, x))
