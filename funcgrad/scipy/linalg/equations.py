"""The matrix equations of control theory. Derivatives are those of the exact solution."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.linalg

from funcgrad.core.errors import ShapeError
from funcgrad.core.types import Array, ArrayType
from funcgrad.numpy.arrays.operands import stretched
from funcgrad.ops import linalg, masks
from funcgrad.ops.casts import cast
from funcgrad.ops.linalg import adjoint
from funcgrad.ops.matrix_equations import kronecker, largest_entry, solve_raveled, sylvester
from funcgrad.scipy.linalg.arguments import by_scipy, inexact, require_regular, square
from funcgrad.scipy.replacements import replaces
from funcgrad.transforms.flat import unmasked
from funcgrad.transforms.forward import jvp_flat
from funcgrad.transforms.rules import Rules, custom_call
from funcgrad.transforms.tape import vjp_flat

_LARGEST_DIRECT = 9  # rows, as in SciPy
_NOT_UNIQUE = "{}: the equation is singular, since {}. It has no unique solution: add damping."
_MARGINAL = "{}: the closed loop is on the edge of stability, so the solution has no derivative. Add to q."


def _fitted(name: str, a: Any, b: Any, q: Any) -> list[Array]:
    a, b, q = inexact(square(a), square(b), np.atleast_2d(*inexact(q)))
    if q.shape[-2:] != (a.shape[-1], b.shape[-1]):
        raise ShapeError(f"{name}: q has shape {q.shape}, but must have {a.shape[-1]} rows and {b.shape[-1]} columns.")
    return [a, b, q]


@replaces(scipy.linalg.solve_sylvester)
def solve_sylvester(a: Any, b: Any, q: Any) -> Array:
    failure = _NOT_UNIQUE.format("solve_sylvester", "a and -b share an eigenvalue")
    return sylvester(*_fitted("solve_sylvester", a, b, q), failure=failure)


@replaces(scipy.linalg.solve_continuous_lyapunov)
def solve_continuous_lyapunov(a: Any, q: Any) -> Array:
    a, _, q = _fitted("solve_continuous_lyapunov", a, a, q)
    failure = _NOT_UNIQUE.format("solve_continuous_lyapunov", "two eigenvalues of a add up to 0")
    return sylvester(a, adjoint(a), q, failure=failure)


def _stein(a: Array, q: Array, failure: str) -> Array:
    """The `x` in `x - a @ x @ a^H = q`. A Cayley transform turns a large equation into a continuous one."""
    size = a.shape[-1]
    if size <= _LARGEST_DIRECT:
        matrix = np.eye(size * size, dtype=a.dtype) - kronecker(a, adjoint(a))
        return solve_raveled(matrix, q, 4 / np.maximum(largest_entry(a), 1) ** 2, failure)
    identity = np.eye(size, dtype=a.dtype)
    inverse = linalg.inv(a + identity, on_failure="nan")
    inverse = require_regular(inverse, np.isfinite(inverse), failure)
    cayley = identity - 2 * inverse
    return sylvester(cayley, adjoint(cayley), -2 * inverse @ q @ adjoint(inverse), failure=failure)


@replaces(scipy.linalg.solve_discrete_lyapunov)
def solve_discrete_lyapunov(a: Any, q: Any, method: str | None = None) -> Array:
    """Both methods give the same solution, so the size chooses."""
    if method is not None and method.lower() not in ("direct", "bilinear"):
        raise ValueError(f"Unknown method {method!r}.")
    a, _, q = (cast(x, np.promote_types(x.dtype, float)) for x in _fitted("solve_discrete_lyapunov", a, a, q))
    return _stein(a, q, _NOT_UNIQUE.format("solve_discrete_lyapunov", "two eigenvalues of a have a product of 1"))


def _hermitian_part(x: Array) -> Array:
    return (x + adjoint(x)) / 2


class _Riccati:
    """The solution is the cost of the best gain, so a change of that gain does not move it to first order.

    With the gain held still, the equation is Lyapunov's for the closed loop. Its arguments are `a, b, q, r, e, s`.
    """

    def __init__(self, solver: Callable[..., Any], balanced: bool, has_e: bool) -> None:
        self.solver, self.balanced, self.has_e = solver, balanced, has_e
        self.name, self.discrete = solver.__name__, solver is scipy.linalg.solve_discrete_are

    def solve(self, *args: Array) -> list[Array]:
        return custom_call(*args, rules=Rules(self.name, self._value, self._vjp, self._jvp))

    def _value(self, a: Array, b: Array, q: Array, r: Array, e: Array, s: Array) -> list[Array]:
        given = {"a": a, "b": b, "q": q, "r": r, "s": s} | ({"e": e} if self.has_e else {})
        return by_scipy(self.solver, [ArrayType(a.shape[-2:], a.dtype)], given, balanced=self.balanced)

    def _newton_step(self, x: Array, a: Array, b: Array, q: Array, r: Array, e: Array, s: Array) -> Callable[..., Any]:
        """How far `x` is from the solution, to first order, as a function of arguments near these."""
        if self.discrete:
            gain = linalg.solve(_hermitian_part(r) + adjoint(b) @ x @ b, adjoint(b) @ x @ a + adjoint(s))
        else:
            gain = linalg.solve(_hermitian_part(r), adjoint(b) @ x @ e + adjoint(s))
        inverse = linalg.inv(e) if self.has_e else e
        loop, failure = (a - b @ gain) @ inverse, _MARGINAL.format(self.name)

        def step(a: Array, b: Array, q: Array, r: Array, e: Array, s: Array) -> list[Array]:
            closed, cost = a - b @ gain, q + adjoint(gain) @ r @ gain - 2 * s @ gain
            change = adjoint(closed) @ x @ closed - adjoint(e) @ x @ e if self.discrete else 2 * adjoint(e) @ x @ closed
            residual = adjoint(inverse) @ _hermitian_part(cost + change) @ inverse
            if self.discrete:
                return [_stein(adjoint(loop), residual, failure)]
            return [sylvester(adjoint(loop), loop, -residual, failure=failure)]

        return step

    def _jvp(self, tangents: Sequence[Array], *args: Array) -> Any:
        (x,) = self.solve(*args)
        return [x], unmasked(jvp_flat(self._newton_step(x, *args), args, tangents)[1])

    def _vjp(self, wanted: Sequence[bool], *args: Array) -> Any:
        def backward(point: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
            return unmasked(vjp_flat(self._newton_step(*point), point[1:], wanted)[2]([masks.dense(gs[0], point[0])]))

        (x,) = self.solve(*args)
        return [x], [x, *args], backward


def _riccati(
    solver: Callable[..., Any], a: Any, b: Any, q: Any, r: Any, e: Any = None, s: Any = None, balanced: bool = True
) -> Array:
    (b,) = inexact(b)
    states, inputs = np.atleast_2d(b).shape[-2:]
    args = inexact(a, b, q, r, np.eye(states) if e is None else e, np.zeros((states, inputs)) if s is None else s)
    args = [np.atleast_2d(cast(x, np.promote_types(x.dtype, float))) for x in args]
    wide, tall = (states, states), (states, inputs)
    for name, x, shape in zip("abqres", args, (wide, tall, wide, (inputs, inputs), wide, tall), strict=True):
        if x.shape[-2:] != shape:
            raise ShapeError(f"{solver.__name__}: {name} has shape {x.shape}, but b requires {shape}.")
    stack = np.broadcast_shapes(*(x.shape[:-2] for x in args))
    args = [stretched(x, stack + x.shape[-2:]) for x in args]
    return _Riccati(solver, bool(balanced), e is not None).solve(*args)[0]


for _solver in (scipy.linalg.solve_continuous_are, scipy.linalg.solve_discrete_are):
    replaces(_solver)(functools.partial(_riccati, _solver))
