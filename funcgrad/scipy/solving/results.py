"""A solver's results. Each float has SciPy's value, and either the right derivative or a refusal."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from funcgrad.core.errors import RuleError, TracingError
from funcgrad.core.scopes import running
from funcgrad.core.types import Array, ArrayType, Shape, type_of
from funcgrad.numpy.arrays.operands import array
from funcgrad.ops.casts import cast, stop_gradient, weaken
from funcgrad.ops.checks import require
from funcgrad.scipy.solving.callbacks import mapped, uncompilable
from funcgrad.scipy.solving.calls import COUNT, Call, Solver
from funcgrad.transforms.forward import Forward
from funcgrad.transforms.rules import Rules, custom_call

FLOAT = np.dtype(float)
FLAG = ArrayType((), np.dtype(bool))
STATUS = {"success": FLAG, "status": COUNT, "nfev": COUNT, "njev": COUNT, "nit": COUNT}

# Solvers also say these at a solution that rounding keeps them from improving, so our own check decides.
_STALLED = re.compile(r"precision loss|ABNORMAL|too small|good progress|search failed|linesearch|predict improvement")
_ESTIMATE = (
    "{} depends on the solver's steps, so it has no derivative. Compute what you need from the solution, or under grad "
    "use fg.stop_gradient for the value alone."
)


def floats(shape: Shape = ()) -> ArrayType:
    return ArrayType(shape, FLOAT)


def real(name: str, x: Any) -> Array:
    """Numbers in any container, as float64."""
    if type_of(x := array(x)).dtype.kind == "c":
        raise TracingError(f"{name} is followed only for real numbers. Solve for the real and imaginary parts.")
    return cast(x, FLOAT)


def converged(solver: Solver, found: Mapping[str, Any]) -> Mapping[str, Any]:
    """SciPy's plain result, unless it reports a failure."""
    message = " ".join(str(found.get("message", "")).split()).rstrip(".")
    if not np.all(found.get("success", True)) and not _STALLED.search(message):
        solver.fail(f"did not converge: {message}. Allow it more steps, or start it elsewhere.")
    return found


def solved(solver: Solver, /, **given: Any) -> Mapping[str, Any]:
    """Run a solver that returns an `OptimizeResult`."""
    return converged(solver, solver(**given))


def with_value(value: Any, followed: Array) -> Array:
    """`value`, with the derivatives of `followed`, which equals it to the solver's tolerance."""
    of = type_of(value)
    result = value + cast(np.reshape(followed - stop_gradient(followed), of.shape), of.dtype)
    return weaken(result) if of.weak else result


def estimate(solver: Solver, field: str, value: Array, anchor: Array) -> Array:
    """A by-product of the steps that led to `anchor`. Reverse mode raises if its derivative is needed.

    Forward mode cannot know that yet, and gives it a tangent of NaN.
    """
    refusal = {"error": RuleError, "message": _ESTIMATE.format(f"{solver.name}'s {field}"), "source": solver.source}
    shape = type_of(value).shape

    def vjp(wanted: Sequence[bool], *args: Array) -> Any:
        return apply(*args), [], lambda _, gs: [None, require(np.float64(0), np.all(gs[0] == 0), **refusal), None]

    def jvp(tangents: Sequence[Array], *args: Array) -> Any:
        return apply(*args), [None if tangents[1] is None else np.broadcast_to(args[2] * tangents[1], shape)]

    def apply(*args: Array) -> list[Array]:
        return custom_call(*args, rules=Rules(field, lambda value, *_: [stop_gradient(value)], vjp, jvp))

    return apply(value, np.sum(anchor), np.float64(np.nan))[0]  # debug_nans excuses a NaN that is an argument


class Withheld:
    """A field that cannot be given under this transform. Any use of it raises."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __repr__(self) -> str:
        return f"<{self._message}>"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        uncompilable(TracingError(self._message))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __array__ = __array_ufunc__ = __array_function__ = __getitem__ = __len__ = __float__ = __call__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = _refuse
    __matmul__ = __rmatmul__ = __neg__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def finished(call: Call, found: Mapping[str, Any], followed: Mapping[str, Array], others: str = "") -> dict[str, Any]:
    """The fields that SciPy `found`, with the derivatives of those that are `followed`, of which the first is `x`.

    `others` names more fields that SciPy may have, which a staged call lacks.
    """
    anchor = next(iter(followed.values()))
    forward = any(type(trace) is Forward for trace in running.get())

    def field(name: str) -> Any:
        def refusing(x: Any) -> Any:
            if x is None or isinstance(x, str | int) or (numeric(x) and type_of(x).dtype.kind != "f"):
                return x
            if numeric(x) and not forward:
                return estimate(call.solver, name, x, anchor)
            return Withheld(_ESTIMATE.format(f"{call.name}'s {name}"))

        def numeric(x: Any) -> bool:
            return isinstance(x, float | np.ndarray | np.generic)

        if name in followed and numeric(found[name]):
            return with_value(found[name], followed[name])
        return mapped(refusing, found[name])

    fields = {name: field(name) for name in found}
    if not call.staged:
        return fields
    absent = "{}'s {} is not available under jit or vmap, or in a compiled loop. Compute it from the solution."
    missing = {name: Withheld(absent.format(call.name, name)) for name in others.split()}
    return {"message": "The solver converged.", **missing, **followed, **fields}
