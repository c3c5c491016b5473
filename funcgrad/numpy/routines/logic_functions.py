"""Functions whose results have no derivative. Under `grad` they come back plain."""

from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.core import tree
from funcgrad.core.tracer import innermost, is_traced
from funcgrad.core.types import Array, type_of
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.indexing import take
from funcgrad.numpy.arrays.operands import array, concrete, is_abstract, nonzero, operand

_OF_VALUES = (
    *(np.array2string, np.array_repr, np.array_str, np.min_scalar_type),
    *(np.packbits, np.unpackbits, np.ravel_multi_index),
)
_REPAIR = "Call it outside the transform, or use comparisons and np.where."
_OF_TYPES = np.result_type, np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj
_OF_SHAPES = np.diag_indices_from, np.tril_indices_from, np.triu_indices_from, np.einsum_path


def stand_in(x: Array) -> Array:
    """A zero that promotes as `x` does."""
    zero = np.zeros((), type_of(x).dtype)
    return zero.item() if type_of(x).weak else zero


def _on_plain(function: Callable[..., Any], replace: Callable[[Any], Any]) -> None:
    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree.map(lambda x: replace(x) if is_traced(x) else x, (args, kwargs))
        return function(*args, **kwargs)

    dispatch.implements(function)(run)


def _register_on_values(function: Callable[..., Any]) -> None:
    _on_plain(function, lambda x: concrete(x, dispatch.name_of(function), _REPAIR))


_function: Any
for _function in _OF_VALUES:
    _register_on_values(_function)
for _function in _OF_TYPES:
    _on_plain(_function, stand_in)
for _function in _OF_SHAPES:
    _on_plain(_function, lambda x: np.broadcast_to(stand_in(x), x.shape))

implements(np.isposinf)(lambda x: np.isinf(x) & ~np.signbit(x))
implements(np.isneginf)(lambda x: np.isinf(x) & np.signbit(x))
implements(np.iscomplex)(lambda x: array(x).imag != 0)
implements(np.isreal)(lambda x: array(x).imag == 0)

implements(np.nonzero)(lambda a: nonzero(array(a), "np.nonzero", _REPAIR))
implements(np.flatnonzero)(lambda a: nonzero(np.ravel(array(a)), "np.flatnonzero", _REPAIR)[0])


@implements(np.argwhere)
def argwhere(a: Any) -> Array:
    if is_abstract(a := array(a)) and a.shape:
        return np.stack(nonzero(a, "np.argwhere", _REPAIR), 1)
    return np.argwhere(concrete(a, "np.argwhere", _REPAIR))


@implements(np.count_nonzero)
def count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return np.sum(array(a) != 0, axis, keepdims=keepdims)


def _as_python_bool(x: Array) -> Array:
    return x if is_traced(x) else bool(x)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    a, b = operand(a), operand(b) * 1.0
    with np.errstate(invalid="ignore"):
        close = ((np.abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    return _as_python_bool(np.all(isclose(a, b, rtol, atol, equal_nan)))


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Array:
    if a1 is None or a2 is None or (a := array(a1)).shape != (b := array(a2)).shape:
        return False
    return _as_python_bool(np.all((a == b) | ((a != a) & (b != b)) if equal_nan else a == b))


@implements(np.array_equiv)
def array_equiv(a1: Any, a2: Any) -> Array:
    try:
        a1, a2 = np.broadcast_arrays(a1, a2)
    except ValueError:
        return False
    return array_equal(a1, a2)


@implements(np.isin)
def isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Array:
    element, table = array(element), np.sort(array(test_elements), None)
    found = np.zeros(element.shape, bool)
    if table.size:
        found = take(table, np.searchsorted(table, element), mode="clip") == element
    return ~found if invert else found


@implements(np.unravel_index)
def unravel_index(indices: Array, shape: Any, order: Any = "C") -> tuple[Array, ...]:
    if not is_traced(plain := innermost(indices)):
        return np.unravel_index(plain, shape, order)
    # A table for each axis, so that an index out of range raises when the program runs.
    size = int(np.prod(shape))
    tables = np.unravel_index(np.arange(size), shape, order)
    return tuple(take(table, np.where(indices < 0, size, indices))[()] for table in tables)
