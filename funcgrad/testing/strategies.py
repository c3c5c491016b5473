"""Hypothesis strategies for arrays. Hypothesis is imported on first use, as it is optional and slow to load."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from funcgrad.core.errors import ArgumentError
from funcgrad.core.types import Shape
from funcgrad.numpy.arrays.operands import as_shape
from funcgrad.testing.derivatives import require_count

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_MOST_AXES, _LONGEST_AXIS = 3, 3


class Arguments(tuple):
    """Drawn values that are several of a function's arguments."""


def load_hypothesis() -> Any:
    try:
        import hypothesis.strategies
    except ImportError as error:
        raise ImportError(
            "property tests need Hypothesis. Install funcgrad with its `testing` extra. check_grads works without it."
        ) from error
    return hypothesis


@functools.cache
def _composite(draw_one: Callable[..., Any]) -> Callable[..., "SearchStrategy[Any]"]:
    """`st.composite`, which cannot be a decorator here and is too slow to apply for every example."""
    return load_hypothesis().strategies.composite(draw_one)


@functools.cache
def _shapes() -> "SearchStrategy[Shape]":
    st = load_hypothesis().strategies
    return st.lists(st.integers(1, _LONGEST_AXIS), max_size=_MOST_AXES).map(tuple)


def _reals(draw: Any, shape: Shape, low: float, high: float) -> np.ndarray:
    """Uniform entries, which shrink to round numbers, with up to two awkward ones such as 0, a bound or 1e-300.

    Drawing every entry from Hypothesis would make most arrays ties and zeros, which are kinks.
    """
    st = load_hypothesis().strategies
    fractions = np.random.default_rng(draw(st.integers(0, 2**32 - 1))).random(math.prod(shape))
    unit = 10.0 ** math.floor(math.log10(max(abs(low), abs(high)) or 1))
    values = np.round((low * (1 - fractions) + high * fractions) / unit, draw(st.integers(0, 15))) * unit
    for _ in range(draw(st.sampled_from([0, 0, 1, 2])) if values.size else 0):
        values[draw(st.integers(0, values.size - 1))] = draw(st.floats(low, high))
    return np.clip(values + 0.0, low, high).reshape(shape)


def _array(draw: Any, shapes: "SearchStrategy[Any]", low: float, high: float, dtype: np.dtype) -> np.ndarray:
    st, shape = load_hypothesis().strategies, as_shape(draw(shapes))
    if dtype.kind in "biu":
        entries = st.lists(st.integers(low, high), min_size=math.prod(shape), max_size=math.prod(shape))
        return np.array(draw(entries), dtype).reshape(shape)
    values = _reals(draw, shape, low, high)
    return np.array(values + 1j * _reals(draw, shape, low, high) if dtype.kind == "c" else values, dtype)


def arrays(shape: Any = None, low: float = -3, high: float = 3, dtype: Any = np.float64) -> "SearchStrategy[Any]":
    """Arrays with entries from `low` to `high`; a complex entry has both parts in that range.

    `shape` is a shape or a strategy for one. By default there are up to three axes of up to three entries.
    """
    st, dtype = load_hypothesis().strategies, np.dtype(dtype)
    if dtype.kind not in "biufc":
        raise ArgumentError(f"arrays needs a numeric dtype, but got {dtype}.")
    if dtype.kind in "biu":
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        low, high = math.ceil(max(low, least)), math.floor(min(high, most))
    if not -math.inf < low <= high < math.inf:
        raise ArgumentError(f"arrays needs finite bounds with low <= high, but got low={low} and high={high}.")
    shapes = _shapes() if shape is None else shape if isinstance(shape, st.SearchStrategy) else st.just(as_shape(shape))
    return _composite(_array)(shapes, low, high, dtype)


def _shape_within(draw: Any, full: Shape) -> Shape:
    """A shape that broadcasts to `full`."""
    st = load_hypothesis().strategies
    kept = full[draw(st.integers(0, len(full))) :] if draw(st.booleans()) else full
    return tuple(draw(st.sampled_from([size, size, 1])) for size in kept)


def broadcastable(n: int, low: float = -3, high: float = 3, dtype: Any = np.float64) -> "SearchStrategy[Any]":
    """Tuples of `n` arrays that broadcast together. To a check, each tuple is `n` arguments."""
    st = load_hypothesis().strategies
    require_count("broadcastable: n", n)

    @functools.cache
    def operands(full: Shape) -> "SearchStrategy[Any]":
        return st.tuples(*[arrays(_composite(_shape_within)(full), low, high, dtype)] * n)

    operands(())  # bad bounds raise here, and not in the middle of a test
    return _shapes().flatmap(operands).map(Arguments)


def positive_definite(size: int | None = None, dtype: Any = np.float64) -> "SearchStrategy[Any]":
    """Symmetric or Hermitian matrices with no eigenvalue much below 1, of `size` rows or else of up to four."""
    st = load_hypothesis().strategies
    if size is not None:
        require_count("positive_definite: size", size)

    def from_factor(factor: np.ndarray) -> np.ndarray:
        product = factor @ factor.conj().T
        return ((product + product.conj().T) / 2 + np.eye(len(factor))).astype(dtype)

    sizes = st.integers(1, 4) if size is None else st.just(size)
    return arrays(sizes.map(lambda n: (n, n)), -1, 1, dtype).map(from_factor)
