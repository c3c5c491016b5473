"""Type aliases, and `ArrayType`: the shape and dtype of a value."""

import operator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:

    class TracedOrPlain(np.ndarray):
        """What an editor offers for an `Array`: an ndarray's methods, and the fields that only a tracer has."""

        owner: Any
        value: Any
        payload: Any
        link: Any
        weak: bool
        _shape: "Shape"
        _dtype: np.dtype

else:
    TracedOrPlain = np.ndarray

# An ndarray, a NumPy or Python scalar, or a tracer that stands for one. `Any` lets all of those be passed.
Array: TypeAlias = TracedOrPlain | Any
Tree: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Params: TypeAlias = dict[str, Any]

PYTHON_DTYPES: dict[type, np.dtype] = {kind: np.dtype(kind) for kind in (bool, int, float, complex)}


class ArrayType(NamedTuple):
    """A shape and a dtype. A weak type is a Python scalar's, which yields to an array's dtype."""

    shape: Shape
    dtype: np.dtype
    weak: bool = False

    @property
    def inexact(self) -> bool:
        """Whether values of this type have derivatives."""
        return self.dtype.kind in "fc"

    def strong(self) -> "ArrayType":
        return ArrayType(self.shape, self.dtype)

    def stacked(self, length: int) -> "ArrayType":
        return ArrayType((length, *self.shape), self.dtype)

    def unstacked(self) -> "ArrayType":
        return ArrayType(self.shape[1:], self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


def type_of(x: Array) -> ArrayType:
    dtype = PYTHON_DTYPES.get(type(x))
    if dtype is not None:
        return ArrayType((), dtype, type(x) is not bool)
    return ArrayType(x.shape, x.dtype, getattr(x, "weak", False))


def shape_of(x: Array) -> Shape:
    return getattr(x, "shape", ())


shape_and_dtype = operator.attrgetter("shape", "dtype")  # a key for a hot path, where `type_of` costs too much
