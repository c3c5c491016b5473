"""Least squares. The minimum is differentiated with the cost's whole Hessian, not with that of Gauss and Newton."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.linalg import LinearOperator

from funcgrad.adaptation import hooks
from funcgrad.control.implicit import Diagonal, Jacobian
from funcgrad.core.types import Array, ArrayType
from funcgrad.scipy.optimize.optimality import gradient, minimum_near
from funcgrad.scipy.solving.calls import COUNT, Call, Solver, follows
from funcgrad.scipy.solving.results import STATUS, converged, finished, floats, real, solved, with_value
from funcgrad.scipy.solving.solutions import Equation

_LOSSES: dict[str, Equation] = {
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * (np.sqrt(1 + z) - 1),
    "huber": lambda z: np.where(z <= 1, z, 2 * np.sqrt(np.where(z <= 1, 1, z)) - 1),
    "cauchy": np.log1p,
    "arctan": np.arctan,
}


class Fit:
    """The cost of some residuals, under the call's `loss`, `f_scale` and `bounds`."""

    def __init__(self, call: Call, residuals: Equation) -> None:
        self.call, self.residuals = call, residuals
        self.scale = 1.0 if call["f_scale"] is None else call["f_scale"]

    def _loss(self, z: Array) -> Array:
        loss = self.call["loss"] or "linear"
        return real(self.call.name, loss(z)[0]) if callable(loss) else _LOSSES[loss](z)

    def cost(self, x: Array) -> Array:
        return self.scale**2 / 2 * np.sum(self._loss((self.residuals(x) / self.scale) ** 2))

    def solution(self, found: Mapping[str, Any]) -> Array:
        bounds = (-np.inf, np.inf) if self.call["bounds"] is None else self.call["bounds"]
        limits = (bounds.lb, bounds.ub) if isinstance(bounds, optimize.Bounds) else bounds
        return minimum_near(self.call, self.cost, found, limits)

    def jacobian(self, x: Array) -> Array:
        """SciPy weights each row by the root of the loss's curvature in that residual."""
        residuals, jacobian = Jacobian.evaluate(self.residuals, x)
        if self.call["loss"] in (None, "linear"):
            return jacobian
        slopes = functools.partial(gradient, lambda r: self._loss(r**2) / 2)
        curvature, least = Diagonal.evaluate(slopes, residuals / self.scale)[1], np.finfo(float).eps
        return np.sqrt(np.where(curvature > 16 * least, curvature, least))[:, None] * jacobian

    def covariance(self, x: Array) -> Array:
        jacobian = self.jacobian(x)
        return np.linalg.inv(jacobian.T @ jacobian)


def _vector_valued(call: Call, f: Callable[[Array], Any]) -> Equation:
    return lambda x: np.ravel(real(call.name, f(x)))


@follows(optimize.least_squares)
def _least_squares(call: Call) -> Any:
    start, args = np.atleast_1d(real(call.name, call["x0"])), call.take_args(unpacked=True)
    f = _vector_valued(call, call.bind("fun jac", start, args=args, kwargs=call.given.pop("kwargs", None) or {}))
    call.bind("loss", residuals := f(start), args=())
    fields = {"x": floats(start.shape), "cost": floats(), "fun": floats(residuals.shape), "optimality": floats()}
    found = call.run(solved, {**fields, "active_mask": ArrayType(start.shape, COUNT.dtype), **STATUS}, **call.given)
    x = (fit := Fit(call, f)).solution(found)
    followed = {"x": x, "cost": fit.cost(x), "fun": f(x), "jac": fit.jacobian(x), "grad": gradient(fit.cost, x)}
    return optimize.OptimizeResult(finished(call, found, followed))


def _with_info(solver: Solver, **given: Any) -> Mapping[str, Any]:
    x, covariance, info, message, status = solver(**given | {"full_output": True})
    found = {"x": x, "covariance": covariance, "message": message, "status": status, "success": 1 <= status <= 4}
    return converged(solver, found | info)


def _full_output(call: Call, fit: Fit, found: Mapping[str, Any], followed: dict[str, Array]) -> tuple[Any, ...]:
    """The results of `leastsq` and `curve_fit`."""
    info = finished(call, found, followed | {"fvec": fit.residuals(followed["x"])}, "fjac ipvt qtf")
    del info["success"]
    return info.pop("x"), info.pop("covariance"), info, info.pop("message"), info.pop("status")


@follows(optimize.leastsq)
def _leastsq(call: Call) -> Any:
    start = np.ravel(real(call.name, call["x0"]))
    fit = Fit(call, _vector_valued(call, call.bind("func Dfun", start, args=call.take_args())))
    found = call.run(_with_info, {"x": floats(start.shape), **STATUS}, **call.given)
    x = fit.solution(found)
    if not call["full_output"]:
        return with_value(found["x"], x), found["status"]
    return _full_output(call, fit, found, {"x": x, "covariance": fit.covariance(x)})


def _fit_curve(solver: Solver, count: int, **given: Any) -> Mapping[str, Any]:
    """Our callbacks hold `xdata` and take one vector, whose length SciPy would find in the model's signature."""

    def unpacked(f: Callable[[Array], Array]) -> Callable[..., Array]:
        def model(xdata: Any, *parameters: float) -> Array:
            return f(np.array(parameters))

        names = [inspect.Parameter(f"p{i}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for i in range(1 + count)]
        model.__signature__ = inspect.Signature(names)  # type: ignore[attr-defined]
        return model

    return _with_info(
        solver, **given | {name: unpacked(given[name]) for name in ("f", "jac") if callable(given.get(name))}
    )


def _curve_data(call: Call) -> Sequence[Any]:
    """`xdata`, `ydata` and `sigma` as the fit sees them."""
    x, y, sigma = call["xdata"], real(call.name, call["ydata"]), call["sigma"]
    x = real(call.name, x) if isinstance(x, list | tuple | np.ndarray) else x
    sigma = None if sigma is None else real(call.name, sigma)
    if call["nan_policy"] != "omit" or call["check_finite"]:
        return x, y, sigma
    kept = ~(np.isnan(y) | np.isnan(x := real(call.name, x)).any(axis=tuple(range(x.ndim - 1))))
    if sigma is not None and sigma.size > 1:
        sigma = sigma[kept] if sigma.ndim == 1 else sigma[kept][:, kept]
    return x[..., kept], y[kept], sigma


@follows(optimize.curve_fit)
def _curve_fit(call: Call) -> Any:
    xdata, ydata, sigma = _curve_data(call)
    if call["p0"] is None:
        kinds = [p.kind <= p.POSITIONAL_OR_KEYWORD for p in inspect.signature(call["f"]).parameters.values()]
        start = np.ones(max(sum(kinds) - 1, 0))
    else:
        start = np.ravel(real(call.name, call["p0"]))

    def of_vector(f: Any) -> Any:
        return call.callback((lambda p: hooks.resolve(f)(xdata, *p)) if callable(f) else f, start)

    def residuals(p: Array) -> Array:
        errors = real(call.name, model(p)) - ydata
        if sigma is not None and sigma.size > 1 and sigma.ndim == 2:
            return np.linalg.solve(np.linalg.cholesky(sigma), errors)
        return np.ravel(errors if sigma is None else errors / sigma)

    model, fit = of_vector(call["f"]), Fit(call, residuals)
    spare = len(first := residuals(start)) - len(start)
    call.bind("loss", first, args=())
    given = {"f": model, "jac": of_vector(call["jac"]), "ydata": ydata, "sigma": sigma}
    given["xdata"] = xdata if isinstance(xdata, np.ndarray) else 0.0  # SciPy only checks that it is finite
    fields = {"x": floats(start.shape), "covariance": floats(start.shape * 2), "fvec": floats(first.shape), **STATUS}
    found = call.run(_fit_curve, fields, count=len(start), **call.given | given)
    followed = {"x": (x := fit.solution(found))}
    if call["absolute_sigma"] or spare > 0:  # otherwise the covariance is infinite
        followed["covariance"] = fit.covariance(x) * (1 if call["absolute_sigma"] else 2 * fit.cost(x) / spare)
    return _full_output(call, fit, found, followed)[: 5 if call["full_output"] else 2]


def _nnls(solver: Solver, **given: Any) -> Mapping[str, Any]:
    return dict(zip(("x", "norm"), solver(**given), strict=True))


@follows(optimize.nnls, optimize.lsq_linear)
def _linear(call: Call) -> Any:
    matrix, b = call["A"], np.ravel(real(call.name, call["b"]))
    if sparse.issparse(matrix) or isinstance(matrix, LinearOperator):
        matrix = matrix @ np.eye(matrix.shape[1])
    matrix = np.atleast_2d(real(call.name, matrix))
    fit, fields = Fit(call, lambda x: matrix @ x - b), {"x": floats(matrix.shape[1:])}
    if call.name == "nnls":
        found = call.run(_nnls, fields | {"norm": floats()}, **call.given)
        x = minimum_near(call, fit.cost, found, (0.0, np.inf))
        return with_value(found["x"], x), with_value(found["norm"], np.linalg.norm(fit.residuals(x)))
    fields |= {"optimality": floats(), "active_mask": ArrayType(matrix.shape[1:], COUNT.dtype), **STATUS}
    x = fit.solution(found := call.run(solved, fields, **call.given))
    followed = {"x": x, "cost": fit.cost(x), "fun": fit.residuals(x)}
    return optimize.OptimizeResult(finished(call, found, followed, "unbounded_sol"))
