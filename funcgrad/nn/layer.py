"""What every layer shares."""

from typing import Any

import attrs
import numpy as np

from funcgrad.core import placement
from funcgrad.core.errors import ArgumentError, ShapeError
from funcgrad.core.types import Array, Shape, type_of
from funcgrad.nn.freezing import is_frozen
from funcgrad.numpy.arrays.operands import array
from funcgrad.transforms.public import public


class Layer:
    """The base of the layers, which are frozen attrs classes and so trees. It prints its arrays' types."""

    __slots__ = ()

    @public
    def __attrs_post_init__(self) -> None:
        self._weights()

    def _weights(self) -> Any:
        """The weights, checked. Every call asks again, since a transform rebuilds a layer without `__init__`."""
        raise NotImplementedError

    @classmethod
    def _check_init(cls, rng: Any, dtype: Any, **sizes: Any) -> None:
        name = f"{cls.__name__}.init"
        if not isinstance(rng, np.random.Generator):
            raise ArgumentError(f"{name}: rng must be a Generator, but is {rng!r}. Pass np.random.default_rng(seed).")
        for what, size in sizes.items():
            if not isinstance(size, int | np.integer) or size < 0:
                raise ShapeError(f"{name}: {what} must be an integer that is not negative, but is {size!r}.")
        if np.dtype(dtype).kind != "f":
            raise ArgumentError(f"{name}: weights of dtype {np.dtype(dtype)} cannot be trained. Use np.float32.")

    def __repr__(self) -> str:
        names = (field.name for field in attrs.fields(type(self)))  # type: ignore[arg-type]
        return f"{type(self).__name__}({', '.join(f'{name}={_outline(getattr(self, name))}' for name in names)})"


def _outline(x: Any) -> str:
    if is_frozen(x):
        return f"frozen {_outline(x.value)}"
    return str(type_of(x)) if hasattr(x, "dtype") else repr(x)


def _as_weight(x: Any) -> Array:
    if type(x) is int:
        raise ArgumentError("a layer is made from its weights. To make one from its sizes, call .init(rng, sizes...).")
    return x if is_frozen(x) or placement.is_external(x) else array(x)


def weight(optional: bool = False) -> Any:
    """A field that holds an array, which may be frozen."""
    if optional:
        return attrs.field(default=None, converter=attrs.converters.optional(_as_weight))
    return attrs.field(converter=_as_weight)


def uniform(rng: "np.random.Generator", shape: Shape, fan: int, dtype: Any) -> Array:
    """PyTorch's default initialisation: uniform within ±1/√fan."""
    return (rng.uniform(-1, 1, shape) / np.sqrt(max(fan, 1))).astype(dtype)
