"""Turning whatever a user passes into values that primitives accept."""

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from funcgrad.core import placement, tree
from funcgrad.core.errors import ArgumentError, TracingError
from funcgrad.core.tracer import TRACER_TYPES, ArrayTracer, Tracer, innermost, is_traced
from funcgrad.core.types import PYTHON_DTYPES, Array, Shape, shape_of
from funcgrad.numpy.arrays import containers
from funcgrad.numpy.arrays.array_likes import check_convertible, is_pandas, pandas_support
from funcgrad.ops import guards, shapes
from funcgrad.ops.casts import cast, strong

# Types that need no conversion. An ndarray's dtype is left to the operation that reads it.
READY = TRACER_TYPES | {np.ndarray, np.float64, np.float32, np.int64, np.bool, *PYTHON_DTYPES}


def operand(x: Any, what: str = "an operand") -> Array:
    """A tracer, an ndarray or a scalar. Python scalars stay weak."""
    if type(x) in READY and (type(x) is not np.ndarray or x.dtype.kind in "biufc"):
        return x
    if isinstance(x, list | tuple) and any(map(_is_or_holds_tracer, tree.leaves(x))):
        return np.stack(promoted(x))
    if hasattr(x, "__funcgrad_array__"):
        return operand(x.__funcgrad_array__())
    if placement.is_external(x):
        return placement.handler.wrap(x)
    check_convertible(x, what)
    if is_pandas(type(x)):
        return pandas_support().values(x, what)
    if containers.among([x]) and any(map(is_traced, tree.leaves(held := containers.as_array(x)))):
        return operand(held)
    converted = np.asarray(x)
    if converted.dtype.kind not in "biufc":
        raise ArgumentError(f"{what} must hold numbers, but it is a {type(x).__name__}{_not_numeric(x, converted)}")
    return x if isinstance(x, np.generic) else converted


def _is_or_holds_tracer(x: Any) -> bool:
    if type(x) in PYTHON_DTYPES:
        return False
    return isinstance(x, Tracer) or (is_pandas(type(x)) and pandas_support().first_tracer(x) is not None)


def _not_numeric(x: Any, converted: np.ndarray) -> str:
    if isinstance(x, np.random.Generator | np.random.RandomState):
        return ". Draw the noise outside, and pass that in. Or pass a key, and draw with fg.random."
    if converted.dtype.kind == "O" and not converted.shape and converted is not x:
        return (
            ". If it holds arrays, make its class a dataclass or register it with fg.tree.register. Otherwise close "
            "over it, name it in jit's static_argnums, or mark its field with fg.static()."
        )
    return f" of dtype {converted.dtype}. Convert it to a numeric array, or mark its field with fg.static()."


def array(x: Any) -> Array:
    """Like `operand`, but a Python scalar becomes a NumPy one, with a shape and a dtype that is not weak."""
    return x if type(x) is ArrayTracer else strong(operand(x))


def promoted(arrays: Sequence[Any], dtype: Any = None) -> list[Array]:
    """Operands that are cast to their common dtype."""
    arrays = [array(x) for x in arrays]
    common = np.result_type(*{x.dtype for x in arrays})
    if dtype is not None and not np.can_cast(common, dtype, "same_kind"):
        raise TypeError(f"Cannot cast array data from {common} to {np.dtype(dtype)} under the rule 'same_kind'")
    dtype = common if dtype is None else np.dtype(dtype)
    return [x if x.dtype == dtype else cast(x, dtype) for x in arrays]


def copy_mode(copy: Any) -> bool | None:
    """NumPy's `copy` argument, or a `np._CopyMode`, as True (always), False (never) or None (if needed)."""
    return None if copy is None or getattr(copy, "name", None) == "IF_NEEDED" else bool(copy)


def as_shape(shape: Any) -> Shape:
    return tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)


def reshaped(x: Array, shape: Shape) -> Array:
    return x if x.shape == shape else shapes.reshape(x, shape=shape)


def stretched(x: Array, shape: Shape) -> Array:
    """`x` broadcast to `shape`, with NumPy's error if it does not fit."""
    if shape_of(x) == shape:
        return x
    np.broadcast_to(np.broadcast_to(False, shape_of(x)), shape)
    return shapes.broadcast(x, shape=shape)


def plain(x: Any) -> Any:
    """Like `innermost`, but a wrapped external array is unwrapped, and becomes a NumPy scalar if it is 0-d."""
    if placement.is_wrapped(value := innermost(x)):
        return value.value if value.shape else value.dtype.type(value.value.item())
    return value


def resolved(x: Any, use: str) -> Any:
    """The plain value of `x`, which `jit` then guards, or else the abstract tracer that it depends on."""
    value = plain(x)
    while is_traced(value) and (found := value.owner.resolve(value, use)) is not value:
        value = plain(found)
    return value


def concrete(x: Any, use: str, repair: str) -> Any:
    """The plain value of `x`, for a use that has no derivative. Ask for little: under `jit`, another is a new path."""
    if is_traced(value := resolved(x, use)):
        refuse_abstract(value, use, repair)
    return value


def is_abstract(x: Any) -> bool:
    return is_traced(plain(x))


def nonzero(x: Array, use: str, repair: str) -> tuple[Array, ...]:
    """`np.nonzero`. Of an abstract array only the count is needed, and the positions stay traced."""
    if not is_abstract(x) or not x.shape:
        return np.nonzero(concrete(x, use, repair))
    mask = reshaped(cast(x, np.dtype(bool)), (x.size,))
    rest = guards.positions(mask, count=int(concrete(np.sum(mask), use, repair)))
    found = []
    for size in x.shape[:0:-1]:
        found.append(rest % size)
        rest = rest // size
    return rest, *reversed(found)


def refuse_abstract(x: Tracer, use: str, repair: str) -> NoReturn:
    raise TracingError(
        f"{use} needs a value, but under {x.owner.name} this one is abstract: only its shape and dtype are known while "
        f"the function is traced. {repair}"
    )
