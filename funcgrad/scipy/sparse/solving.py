"""The solution of a linear system, whose derivatives are solutions too. The solver itself runs on plain values."""

import abc
import enum
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array
from funcgrad.ops import masks
from funcgrad.ops.families import batch_size, with_batch
from funcgrad.transforms.rules import Rules, custom_call


class Role(enum.Flag):
    """What a solve is for."""

    VALUE = 0
    TRANSPOSED = enum.auto()
    DERIVATIVE = enum.auto()  # its right side is a tangent or a cotangent, of any scale
    FOLLOWED = enum.auto()  # the solve for its derivative is still to come
    LAST = enum.auto()  # it is that solve


class Solver(abc.ABC):
    """A way to solve with a matrix that depends on some operands. Solvers with equal keys do the same."""

    name: str
    key: Hashable
    linear: Any  # one of `linear_maps`. A `Constant` is never asked for derivatives

    @abc.abstractmethod
    def run(self, columns: np.ndarray, operands: Sequence[np.ndarray], role: Role, examples: int) -> np.ndarray:
        """The solution for each column, for one of a batch of matrices."""

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Solver) and self.key == other.key

    def __repr__(self) -> str:
        return self.name


def _forward(b: np.ndarray, *operands: np.ndarray, solver: Solver, role: Role, depth: int) -> np.ndarray:
    """Each example along the first `depth` axes has its own matrix."""
    out, examples = np.empty(b.shape, b.dtype), math.prod(b.shape[:depth])
    for i in np.ndindex(b.shape[:depth]) if b.size else ():
        solution = solver.run(b[i].reshape(len(b[i]), -1), [x[i] if i else x for x in operands], role, examples)
        out[i] = solution.reshape(b[i].shape)
    return out


def _batch(batched: Sequence[bool], *args: Array, depth: int, **params: Any) -> Array:
    if not any(batched[1:]):  # the examples are further columns for one matrix
        return np.moveaxis(_run(np.moveaxis(args[0], 0, -1), *args[1:], depth=depth, **params), -1, 0)
    size = batch_size(batched, args)
    return _run(*(with_batch(x, flag, size) for x, flag in zip(args, batched, strict=True)), depth=depth + 1, **params)


# It only occurs within the `custom_call` of `solve`, which has the derivatives.
_run: Primitive = Primitive("sparse_solve", _forward, shape=lambda b, *_, **params: b, batch=_batch, registered=False)


def solve(solver: Solver, b: Array, operands: Sequence[Array], role: Role = Role.VALUE) -> Array:
    """The solution for the right side `b`. Only the operands of `solver.linear`, which come first, affect it."""
    followed, derivative = role | Role.FOLLOWED, role & Role.TRANSPOSED | Role.DERIVATIVE | Role.LAST
    transposed, linear, count = Role.TRANSPOSED in role, solver.linear, solver.linear.count

    def value(*args: Array) -> list[Array]:
        return [_run(*args, solver=solver, role=role, depth=0)]

    def jvp(tangents: Sequence[Array], b: Array, *operands: Array) -> Any:
        x, side, moving = solve(solver, b, operands, followed), tangents[0], tangents[1 : 1 + count]
        if any(t is not None for t in moving):
            side = masks.add(side, -linear.tangent(operands[:count], moving, x, transposed))
        return [x], [None if side is None else solve(solver, side, operands, derivative)]

    def vjp(wanted: Sequence[bool], b: Array, *operands: Array) -> Any:
        def backward(point: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
            x, *operands = point
            w = solve(solver, masks.dense(gs[0], x), operands, derivative ^ Role.TRANSPOSED)
            flags, (left, right) = wanted[1 : 1 + count], (x, -w) if transposed else (-w, x)
            ds = linear.cotangents(operands[:count], flags, left, right) if any(flags) else []
            return [w, *ds, *[None] * (len(operands) - len(ds))]

        x = solve(solver, b, operands, followed)
        return [x], [x, *operands], backward

    return custom_call(b, *operands, rules=Rules(solver.name, value, vjp, jvp))[0]
