"""An integral as a function of its limits and parameters, by Leibniz's rule.

The integrand's derivative is integrated afresh, since the nodes that suit the value may not suit it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import integrate

from funcgrad.control import backend
from funcgrad.control.bodies import Flags, cut, present
from funcgrad.control.jit import jit_p
from funcgrad.core.errors import ConvergenceError, TracingError
from funcgrad.core.graph import Graph, derivation, hashable
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import masks
from funcgrad.ops.casts import cast, stop_gradient, strong
from funcgrad.ops.checks import require
from funcgrad.ops.families import types_of, with_batch
from funcgrad.scipy.solving.calls import COUNT, Solver, run_opaque
from funcgrad.scipy.solving.jumps import moving_jump
from funcgrad.scipy.solving.results import FLOAT, floats
from funcgrad.transforms.batching import vmap_flat
from funcgrad.transforms.flat import chosen, spread
from funcgrad.transforms.rules import Flat, Rules, custom_call
from funcgrad.transforms.staging import derive
from funcgrad.transforms.tape import vjp_flat

_TOLERANCE = 1.49e-8  # QUADPACK's default
_ACCEPTED = 1e-5  # the relative error of a result that missed its tolerance, as rounding often makes it do
_JUMP = (
    "has an integrand that jumps at {:.6g}, or at second order has a kink there, and that point moves with the traced "
    "values. Pass the traced point in points=, or split the integral there."
)


def packed(arrays: Sequence[Array]) -> Array:
    """One real vector."""
    parts = (part for x in map(strong, arrays) for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,)))
    return np.concatenate([cast(part, FLOAT).reshape(-1) for part in parts])


def unpacked(vector: Array, types: Sequence[ArrayType]) -> list[Array]:
    arrays = []
    for of in types:
        size = math.prod(of.shape)
        part, vector = vector[:size], vector[size:]
        if of.dtype.kind == "c":
            part, vector = part + 1j * vector[:size], vector[size:]
        arrays.append(part.reshape(of.shape)[()])
    return arrays


def interior(a: Array, b: Array) -> Array:
    """A point between limits that may be infinite, and no round number, at which the integrand might be singular."""
    low, high = np.minimum(a, b), np.maximum(a, b)
    low = np.where(np.isfinite(low), low, np.minimum(high, 1) - 2)
    return stop_gradient(low + 0.382 * (np.where(np.isfinite(high), high, low + 2) - low))[()]


def _jacobian(f: Flat, wanted: Flags, *args: Array) -> list[Array]:
    (value,), _, pullback = vjp_flat(f, args, [*wanted, False])

    def row(seed: Array) -> list[Array]:
        return [*map(masks.dense, chosen(pullback([seed]), wanted), chosen(args, wanted))]

    if len(value) == 1:
        return [packed(row(np.ones(1)))]
    rows, batched = vmap_flat(row, [np.eye(len(value))], [True])
    return [packed([with_batch(x, flag, len(value)) for x, flag in zip(rows, batched, strict=True)])]


@derivation
def _jacobian_graph(f: Graph, wanted: Flags) -> Graph:
    return derive(functools.partial(_jacobian, f.silent, wanted), f.in_types)


class _Samples(dict[float, np.ndarray]):
    """An integrand on plain values, which keeps its results for the other entries' quadratures."""

    def __init__(self, f: Flat, consts: Sequence[Array]) -> None:
        self._run = backend.Runner(jit_p, body=f) if isinstance(f, Graph) else lambda args: f(*args)
        self._consts = consts

    def __missing__(self, t: float) -> np.ndarray:
        return self.setdefault(t, self._run([*self._consts, np.float64(t)])[0])


def _nudged(x: Array, phase: int) -> Array:
    """`x` changed a little, and by no factor that another value shares."""
    direction = (2 + np.cos(phase + np.arange(x.size) * 0.7)).reshape(x.shape)
    return (x + 30 * np.finfo(x.dtype).eps ** 0.5 * np.where(x, abs(x), 1) * direction).astype(x.dtype)[()]


class Integral(NamedTuple):
    """The integral over `t` of the vector `f(*consts, t)`, as a function of `(*consts, a, b, *points)`.

    `f` is a graph, or else Python code that is only valid during the solver's call.
    """

    solver: Solver
    options: dict[str, Any]
    f: Flat
    consts: int
    size: int
    base: "tuple[Integral, Flags] | None" = None  # the integral of which this is a derivative, in the flagged arguments

    def __call__(self, *args: Array) -> list[Array]:
        """Its value, an estimate of its error, and the number of evaluations."""
        return custom_call(*args, rules=Rules(self.solver.name, self._value, self._vjp, self._jvp))

    def _value(self, *args: Array) -> list[Array]:
        key = self.solver, hashable(self.options), self.f, self.base and (self.base[0].f, self.base[1])
        return run_opaque(self.solver.name, self._plain, key, [floats((self.size,)), floats(), COUNT], *args)

    def _plain(self, *args: Any) -> list[Any]:
        consts, ends = cut(args, self.consts)
        if self.base:
            base, wanted = self.base
            base._integrate(samples := _Samples(base.f, consts), *ends)
            nudged = _Samples(base.f, [_nudged(x, i) if wanted[i] else x for i, x in enumerate(consts)])
            known = chosen(ends[2:], wanted[self.consts + 2 :])
            if (t := moving_jump(samples.__getitem__, nudged.__getitem__, samples, known)) is not None:
                self.solver.fail(_JUMP.format(t))
        return [*self._integrate(samples := _Samples(self.f, consts), *ends), len(samples)]

    def _integrate(self, samples: _Samples, a: float, b: float, *points: float) -> tuple[Any, Any]:
        options: dict[str, Any] = self.options | {"a": a, "b": b, "points": points or None, "full_output": True}
        if self.solver.function is integrate.quad_vec:
            value, error, info = integrate.quad_vec(samples.__getitem__, **options)
            self._check(samples, float(np.linalg.norm(value)), error, "" if info.success else info.message)
            return value, error
        if self.base:  # a derivative is rougher than its function
            options["limit"] = 10 * options.get("limit", 50)
        values, errors = zip(*(self._entry(samples, i, options) for i in range(self.size)), strict=True)
        return values, max(errors)

    def _entry(self, samples: _Samples, i: int, options: dict[str, Any]) -> tuple[float, float]:
        quad: Callable[..., Any] = functools.partial(integrate.quad, lambda t: samples[t][i], **options)
        value, error, _, *trouble = quad()
        self._check(samples, value, error, trouble[0] if trouble else "")
        if self.base and 0 < abs(value) < min(1, error / _TOLERANCE):  # `epsabs` was meant for the value's units
            finer, its_error, *_ = quad(epsabs=_TOLERANCE * abs(value))
            return (finer, its_error) if its_error < error else (value, error)
        return value, error

    def _check(self, samples: _Samples, value: float, error: float, trouble: str) -> None:
        if not trouble and math.isfinite(value):
            return
        rounding = _TOLERANCE + 1e-10 * np.median(np.abs([*samples.values()]))
        if "divergent" in trouble or not error <= _ACCEPTED * abs(value) + rounding or not math.isfinite(value):
            what = "the derivative of the integrand" if self.base else "the integrand"
            cause = " ".join(trouble.split()).partition(". ")[0].rstrip(".") or "it is not finite"
            self.solver.fail(f"could not integrate {what}: {cause}. Raise limit, or name its rough places in points=.")

    def _beside(self, args: Sequence[Array], edge: Array, direction: Array, total: Array) -> Array:
        """The integrand's limit at `edge`, from the side that `direction` points to. At infinity it is 0."""
        consts, (a, b), _ = cut(args, self.consts, 2)
        f, finite, inside = getattr(self.f, "silent", self.f), np.isfinite(edge), interior(a, b)
        t = np.where(finite, edge, inside)[()]
        offset = stop_gradient(direction * (2**-48 * abs(t) + 1e-100))
        near, far, typical = (f(*consts, at)[0] for at in (t + offset, t + 256 * offset, inside))
        width = np.where(np.isfinite(b - a) & (a != b), abs(b - a), 1 + abs(t))
        settled = np.all(abs(near - far) <= 1e-3 * (abs(far) + np.fmax(abs(typical), 0) + abs(total) / width))
        message = (
            f"{self.solver.name} has an integrand that is singular at a limit which moves with the traced values. "
            "Change the variable so that the limit stays fixed."
        )
        near = require(near, settled, error=ConvergenceError, message=message, source=self.solver.source)
        return np.where(finite, near, 0)

    def _slopes(self, wanted: Flags, args: Sequence[Array], total: Array) -> list[Array]:
        """The Jacobian in each wanted argument. All are found at once, while `f` is valid."""
        inner, (in_a, in_b), in_points = cut(wanted, self.consts, 2)
        _, (a, b), points = cut(args, self.consts, 2)
        if self.options.get("weight") and (in_a or in_b or any(in_points)):
            raise TracingError(
                f"{self.solver.name} with a weight has no derivative in its limits. Multiply the integrand by it.",
                self.solver.source,
            )
        slopes: list[Array] = [None] * self.consts
        if any(inner):
            flags, types = tuple(inner), [of.stacked(self.size) for of in types_of(chosen(args, inner))]
            f = (
                _jacobian_graph(self.f, flags)
                if isinstance(self.f, Graph)
                else functools.partial(_jacobian, self.f, flags)
            )
            size = sum(math.prod(of.shape) * (1 + (of.dtype.kind == "c")) for of in types)
            derivative = self._replace(f=f, size=size, base=(self, wanted))
            slopes = spread(unpacked(derivative(*args)[0], types), inner)
        onward = np.where(a == b, 0.0, np.where(a < b, 1.0, -1.0))
        slopes.append(-self._beside(args, a, onward, total) if in_a else None)
        slopes.append(self._beside(args, b, -onward, total) if in_b else None)
        for i, point in enumerate(points):
            slopes.append(None)
            if in_points[i]:
                counts = (np.minimum(a, b) < point) & (point < np.maximum(a, b))
                for earlier in chosen(points[:i], in_points):
                    counts = counts & (point != earlier)
                edge = np.where(counts, point, np.inf)
                slopes[-1] = self._beside(args, edge, -onward, total) - self._beside(args, edge, onward, total)
        return slopes

    def _jvp(self, tangents: Sequence[Array], *args: Array) -> Any:
        outs, wanted = self(*args), present(tangents)
        pairs = zip(chosen(self._slopes(wanted, args, outs[0]), wanted), chosen(tangents, wanted), strict=True)
        return outs, [sum(np.real(slope.reshape(self.size, -1) @ np.ravel(t)) for slope, t in pairs), None, None]

    def _vjp(self, wanted: Sequence[bool], *args: Array) -> Any:
        def backward(slopes: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
            return spread((None if gs[0] is None else np.tensordot(gs[0], slope, 1) for slope in slopes), wanted)

        outs = self(*args)
        return outs, chosen(self._slopes(tuple(wanted), args, outs[0]), wanted), backward
