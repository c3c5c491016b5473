"""Functions whose results have no derivative. They run on the plain values and come back plain."""

from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.core import tree
from funcgrad.core.tracer import is_traced
from funcgrad.numpy import dispatch
from funcgrad.numpy.operands import concrete

_OF_VALUES = (
    *(np.allclose, np.isclose, np.array_equal, np.array_equiv, np.isin, np.count_nonzero, np.signbit),
    *(np.isneginf, np.isposinf, np.iscomplex, np.isreal, np.array2string, np.array_repr, np.array_str),
    *(np.argsort, np.argpartition, np.argwhere, np.lexsort, np.nanargmax, np.nanargmin, np.nonzero, np.flatnonzero),
    *(np.searchsorted, np.digitize, np.setdiff1d),
)
_OF_TYPES = np.result_type, np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj


def _on_plain(function: Callable[..., Any], replace: Callable[[Any], Any]) -> None:
    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree.map(lambda x: replace(x) if is_traced(x) else x, (args, kwargs))
        return function(*args, **kwargs)

    dispatch.implements(function)(run)


def _register_on_values(function: Callable[..., Any]) -> None:
    use, repair = dispatch.name_of(function), "Call it outside the transform, or use comparisons and np.where."
    _on_plain(function, lambda x: concrete(x, use, repair))


_function: Any
for _function in _OF_VALUES:
    _register_on_values(_function)
for _function in _OF_TYPES:
    _on_plain(_function, lambda x: np.zeros((), x.dtype).item() if x.weak else np.zeros((), x.dtype))
