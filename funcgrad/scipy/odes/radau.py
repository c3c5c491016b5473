"""The implicit method: Radau IIA of order 5, as in Hairer and Wanner's Solving Ordinary Differential Equations II."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from funcgrad.control.cond import cond
from funcgrad.control.loops import while_loop
from funcgrad.core.types import Array
from funcgrad.scipy.odes import linear
from funcgrad.scipy.odes.stepping import EPS, Attempt, Field, State, combination, growth

_NODES = np.array([(4 - 6**0.5) / 10, (4 + 6**0.5) / 10, 1.0])
_POWERS = np.arange(1, 4)
_VANDERMONDE = _NODES[:, None] ** (_POWERS - 1)
_A = _NODES[:, None] ** _POWERS / _POWERS @ np.linalg.inv(_VANDERMONDE)
_INTERPOLANT = np.linalg.inv(_NODES[:, None] ** _POWERS)

# In the eigenvectors of A, the three stages' equations become a real one and a complex one.
_values, _vectors = np.linalg.eig(_A)
_, _one, _other = np.argsort(_values.imag)
_REAL, _PAIR = float(_values[_one].real), complex(_values[_other])
_FROM_EIGEN = np.column_stack([_vectors[:, _one].real, _vectors[:, _other].real, -_vectors[:, _other].imag])
_TO_EIGEN = np.linalg.inv(_FROM_EIGEN)

# The difference from a formula of order 3, which gives the first slope the weight _REAL.
_ERROR = np.linalg.solve(_VANDERMONDE.T, [-_REAL, 0, 0]) @ np.linalg.inv(_A)

_ITERATIONS = 8
_LARGE = 20  # entries, beyond which a factorisation costs many steps


class _Memory(NamedTuple):
    factors: Any
    factored: Array  # the length of step that they are for, or 0 if they are stale
    polynomial: list[Array]  # of the last accepted step
    length: Array  # of that step
    rejected: Array


def _mixed(matrix: np.ndarray, vectors: Sequence[Array]) -> list[Array]:
    return [combination(row, vectors) for row in matrix]


def _blocks(field: Field, x: Array) -> Array:
    return x[: field.blocks * field.width].reshape(field.blocks, field.width)


def _with_blocks(x: Array, blocks: Array) -> Array:
    return np.concatenate([blocks.ravel(), x[blocks.size :]])


def _stages(field: Field, state: State, h: Array, factors: Any, guess: list[Array]) -> tuple[list[Array], Array, Array]:
    """The changes of y at the nodes by Newton's method, whether it converged, and the count of its iterations."""
    scale, rtol = field.scale(state.y, state.y + guess[-1]), np.min(field.rtol)
    tolerance = np.maximum(10 * EPS / rtol, np.minimum(0.03, np.sqrt(rtol)))
    lag = 2 * field.strict  # sensitivities settle only after what drives them, since the matrix leaves that link out

    def iterate(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        changes, _, count, last, _ = carry
        slopes = [field.f(state.t + float(node) * h, state.y + z) for node, z in zip(_NODES, changes, strict=True)]
        parts = _mixed(_TO_EIGEN, [h * k - z for k, z in zip(_mixed(_A, slopes), changes, strict=True)])
        first, *pair = (_blocks(field, part) for part in parts)
        solved = linear.solve_real(field, factors, first), *linear.solve_complex(field, factors, *pair)
        moves = _mixed(_FROM_EIGEN, [*map(_with_blocks, parts, solved)])
        rate = (size := field.norm(np.stack(moves) / scale)) / last
        # A first move can be far smaller than the error that it leaves, so it counts only if it is tiny.
        converged = (size < 1e-3 * tolerance) | ((count > 0) & (size * np.maximum(rate, 0.1) < tolerance * (1 - rate)))
        hopeful = (count + 1 < _ITERATIONS + lag) & ((rate < 1) | (count <= lag)) & np.isfinite(size)
        return [*map(np.add, changes, moves)], converged, count + 1, size, hopeful & ~converged

    first = guess, np.False_, np.int64(0), np.float64(np.inf), np.True_
    return while_loop(lambda carry: carry[-1], iterate, first)[:3]


class Radau:
    order = degree = 3

    def memory(self, field: Field, y: Array) -> _Memory:
        return _Memory(linear.blank(field), np.float64(0), [np.zeros(y.shape)] * 3, np.float64(0), np.False_)

    def attempt(self, field: Field, state: State, h: Array, memory: _Memory) -> Attempt:
        renew = (abs(h - memory.factored) > 0.02 * h) & (h > 0)
        head = state.y[: field.width]
        factors = cond(
            renew, lambda _: linear.factorised(field, state.t, head, h, _REAL, _PAIR), lambda old: old, memory.factors
        )
        ratio = np.where(h < 11 * memory.length, h / memory.length, 0.0)
        ahead = [1 + float(node) * ratio for node in _NODES]
        guess = [sum((x ** (k + 1) - 1) * term for k, term in enumerate(memory.polynomial)) for x in ahead]
        changes, converged, count = _stages(field, state, h, factors, guess)

        y, estimate = state.y + changes[-1], _REAL * h * state.slope + combination(_ERROR, changes)
        estimate = _with_blocks(estimate, linear.solve_real(field, factors, _blocks(field, estimate)))
        slope = field.f(state.t + h, y)
        error = field.norm(estimate / field.scale(state.y, y))
        error = np.where(converged & np.all(np.isfinite(slope)), error, np.inf)
        accepted, slow = error < 1, count > 3 + 2 * field.strict
        factor = growth(error, self.order, memory.rejected, 0.9 * (2 * _ITERATIONS + 1) / (2 * _ITERATIONS + count))
        keeps = accepted & ~slow & (factor > 0.9) & (factor < (2.0 if field.width > _LARGE else 1.2))
        polynomial = _mixed(_INTERPOLANT, changes)
        memory = _Memory(
            factors,
            np.where(accepted & ~slow, np.where(renew, h, memory.factored), 0.0),
            [np.where(accepted, new, old) for new, old in zip(polynomial, memory.polynomial, strict=True)],
            np.where(accepted, h, np.where(converged, memory.length, 0.0)),
            ~accepted,
        )
        factor = np.where(keeps, 1.0, np.where(converged, factor, 0.5))
        return Attempt(y, slope, error, factor, memory, 3 * count + 1, renew, lambda: polynomial)

    def suits(self, field: Field, state: State, memory: _Memory) -> Array:
        return np.True_
