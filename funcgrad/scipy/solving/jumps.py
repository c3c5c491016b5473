"""Finding where an integrand jumps. If a jump moves, the integral of the derivative misses its share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

_SMALLEST = 1e-6  # of a jump, relative to the integrand's mean size
_HALVINGS = 60


def _bend(f: Callable[[float], float], left: float, right: float) -> float:
    """The second difference. As the interval shrinks it tends to 0, unless there is a jump inside."""
    return abs(f(left) - 2 * f((left + right) / 2) + f(right))


def _narrowed(f: Callable[[float], float], left: float, right: float) -> tuple[float, float] | None:
    """A tiny interval with a jump in it, or None."""
    for _ in range(_HALVINGS):
        middle = (left + right) / 2
        halves = (left, middle), ((left + middle) / 2, (middle + right) / 2), (middle, right)
        bend, (left, right) = max((_bend(f, *half), half) for half in halves)
        if not _SMALLEST < bend < np.inf:
            return None
        if right - left < 2**-44 * abs(middle):
            break
    return left, right


def _suspects(nodes: np.ndarray, values: np.ndarray) -> Iterator[tuple[float, float]]:
    """The intervals around those steps between nodes that fit worst with their neighbours."""
    slopes = np.diff(values) / np.diff(nodes)
    misfit = abs(np.diff(np.r_[slopes[0], slopes, slopes[-1]], 2)) * np.diff(nodes)
    beside = np.maximum(np.r_[0, misfit[:-1]], np.r_[misfit[1:], 0])
    for i in np.flatnonzero((misfit >= beside) & (misfit > _SMALLEST)).tolist():
        yield nodes[max(i - 1, 0)], nodes[min(i + 2, len(nodes) - 1)]


@np.errstate(all="ignore")
def moving_jump(
    f: Callable[[float], np.ndarray],
    nudged: Callable[[float], np.ndarray],
    samples: Mapping[float, np.ndarray],
    known: Sequence[Any],
) -> float | None:
    """A point, other than those `known`, at which `f` jumps and `nudged` does not. `samples` are a quadrature's."""
    if len(nodes := np.array(sorted(samples))) < 3:
        return None
    values = np.array([samples[t] for t in nodes])
    sizes = np.mean(abs(values), axis=0)
    weights = (2 + np.cos(np.arange(len(sizes)))) / np.where(sizes, sizes, 1)
    for suspect in _suspects(nodes, values @ weights):
        with suppress(ArithmeticError, ValueError):  # the search may hit a singular point, which a quadrature avoids
            jump = _narrowed(lambda t: f(t) @ weights, *suspect)
            if jump and not np.isclose(jump[0], known, 1e-9, jump[1] - jump[0]).any():
                before, after = (_bend(lambda t: g(t) @ weights, *jump) for g in (f, nudged))  # noqa: B023
                if after < before / 2:
                    return jump[0]
    return None
