"""Conversions to plain values. One that would lose a derivative raises, and says what to write instead.

Under `jit` a value with no derivative is converted, and guarded.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from funcgrad.core import placement
from funcgrad.core.errors import ConversionError
from funcgrad.core.tracer import Tracer, innermost, is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.lending import converted, lent
from funcgrad.numpy.arrays.operands import concrete, plain
from funcgrad.ops.casts import cast

_OTHERWISE = "Wrap foreign code with @fg.primitive, or use fg.stop_gradient(x) for the value alone."
INTEGER_REPAIR = (
    "To index a plain table, write fg.numpy.take(table, i); for a slice, x[i + np.arange(n)]; for a range, "
    "fg.fori_loop. Transform fg.adapt(f) to index tables as they are."
)
_TOO_LARGE = 2**62


def _refuse(x: Array, target: str, repair: str) -> NoReturn:
    if placement.is_wrapped(x):
        raise ConversionError(placement.handler.conversion_message(target))
    value = innermost(x)
    if x.dtype.kind in "biu" and is_traced(value):
        raise ConversionError(
            f"a traced integer or bool cannot become {target} under {value.owner.name}. {INTEGER_REPAIR}"
        )
    raise ConversionError(f"a traced value cannot become {target}, because {x.owner.name} would lose it. {repair}")


def whole_part(x: Array, repair: str = INTEGER_REPAIR) -> int:
    """`int(x)`. Of an abstract float only that part is needed, unless it is huge or not a number."""
    if is_traced(value := plain(x)) and value.dtype.kind == "f":
        whole = np.where(abs(cast(value, np.dtype(float))) < _TOO_LARGE, value, np.float64(_TOO_LARGE))
        if (found := int(concrete(cast(whole, np.dtype(int)), "a Python integer", repair))) != _TOO_LARGE:
            return found
    return int(concrete(value, "a Python integer", repair) if is_traced(value) else value)


def _to_array(self: Tracer, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    shares = not copy and (dtype is None or dtype == self.dtype)
    if is_traced(value := (lent if shares else converted)(self, "a plain array")):
        _refuse(
            value,
            "a plain array",
            "np.array([...]), np.asarray, A.dot(x), SciPy's functions and writes into a plain array all do this. "
            "Transform fg.adapt(f), which follows them; or import funcgrad.numpy as np, and SciPy's functions from "
            f"funcgrad.scipy; or write np.stack([...]), A @ x and np.zeros_like(x, shape=...). {_OTHERWISE}",
        )
    return np.array(value, dtype, copy=None if shares and self.shape else True)


def _to_number(self: Tracer) -> Any:
    if is_traced(value := converted(self, "a Python number")):
        _refuse(
            value,
            "a Python number",
            "float, item, tolist, math functions and writes into a plain array all do this. Transform fg.adapt(f), "
            "which follows them; or write np.exp(x) for math.exp(x), and make the array with funcgrad.numpy or "
            f"np.zeros_like(x, shape=...). {_OTHERWISE}",
        )
    return value


def to_key(self: Tracer) -> int:
    target = "the key of a dict, a set or a cache"
    if is_traced(value := converted(self, target)):
        _refuse(
            value,
            target,
            "An equal value can have another derivative. Call the function without its cache (f.__wrapped__ under "
            "functools.cache), or use fg.stop_gradient(x) as the key if no derivative should flow through the entry.",
        )
    self.owner.keys.add(self.payload)  # type: ignore[attr-defined]
    return hash(value)


def is_stale_key(x: Array) -> bool:
    """Whether `x` is a key that a finished trace left in a cache. It equals nothing, so its entry is never found."""
    return x.owner.finished and x.payload in x.owner.keys


def _to_float(self: Tracer) -> float:
    try:
        return float(_to_number(self))
    except ConversionError:  # catching it attaches the traceback, which is lost if compiled code drops the error
        raise


def _to_complex(self: Tracer) -> complex:
    return complex(_to_number(self))


CONVERSIONS: dict[str, Callable[..., Any]] = {
    "__float__": _to_float,
    "__complex__": _to_complex,
    "item": lambda self, *index: np.asarray(_to_number(self)).item(*index),
    "tolist": lambda self: np.asarray(_to_number(self)).tolist(),
    "__array__": _to_array,
}
