"""What every layer shares."""

from typing import Any

import attrs
import numpy as np

from funcgrad.core.types import Array, Shape, type_of
from funcgrad.numpy.operands import array


class Layer:
    """The base of the layers, which are frozen attrs classes and so trees. It prints its arrays' types."""

    __slots__ = ()

    def __repr__(self) -> str:
        values = ((field.name, getattr(self, field.name)) for field in attrs.fields(type(self)))  # type: ignore[arg-type]
        shown = (f"{name}={type_of(x) if hasattr(x, 'dtype') else repr(x)}" for name, x in values)
        return f"{type(self).__name__}({', '.join(shown)})"


def weight() -> Any:
    """A field that holds an array."""
    return attrs.field(converter=array)


def uniform(rng: np.random.Generator, shape: Shape, fan: int, dtype: Any) -> Array:
    """PyTorch's default initialisation: uniform within ±1/√fan."""
    return (rng.uniform(-1, 1, shape) / np.sqrt(max(fan, 1))).astype(dtype)
