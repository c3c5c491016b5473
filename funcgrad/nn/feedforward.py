"""Layers that keep no state."""

from typing import Any, Self

import attrs
import numpy as np

from funcgrad.core.errors import ShapeError
from funcgrad.core.types import Array
from funcgrad.nn.inputs import integers_between, one_array
from funcgrad.nn.layer import Layer, uniform, weight
from funcgrad.numpy.arrays.indexing import take
from funcgrad.numpy.arrays.operands import array, reshaped
from funcgrad.transforms.public import public


def _axes_after(name: str, x: Array, axis: int, features: int) -> int:
    """How many axes of `x` follow `axis`, which must hold the layer's features."""
    if not -x.ndim <= axis < x.ndim or x.shape[axis] != features:
        raise ShapeError(
            f"{name} takes {features} features along axis {axis}, but got an array of shape {x.shape}. Pass axis= if "
            "the features lie along another one."
        )
    return x.ndim - 1 - axis % x.ndim


def _shifted(x: Array, b: Array, trailing: int) -> Array:
    return x + reshaped(b, b.shape + (1,) * trailing)


@attrs.frozen(repr=False, eq=False)
class Linear(Layer):
    """`x @ w.T + b`, with `w` of shape `(out, in)` and `b` of shape `(out,)` or None."""

    w: Array = weight()
    b: Array = weight(optional=True)

    @classmethod
    def init(
        cls, rng: "np.random.Generator", in_size: int, out_size: int, dtype: Any = np.float32, *, bias: bool = True
    ) -> Self:
        """A layer with PyTorch's default initialisation."""
        cls._check_init(rng, dtype, in_size=in_size, out_size=out_size)
        w = uniform(rng, (out_size, in_size), in_size, dtype)
        return cls(w, uniform(rng, (out_size,), in_size, dtype) if bias else None)

    def _weights(self) -> tuple[Array, Array]:
        w, b = array(self.w), None if self.b is None else array(self.b)
        if w.ndim != 2 or (b is not None and b.shape != w.shape[:1]):
            raise ShapeError(
                f"Linear needs w of shape (out, in) and b of shape (out,) or None, but w has shape {w.shape} and b "
                f"{'is None' if b is None else f'has shape {b.shape}'}."
            )
        return w, b

    @public
    def __call__(self, x: Array, axis: int = -1) -> Array:
        """Map the features along `axis`: with `axis=-2` this is `w @ x + b[:, None]`."""
        (w, b), x = self._weights(), one_array(x, "Linear")
        trailing = _axes_after("Linear", x, axis, w.shape[1])
        if trailing == 0:
            y = x @ w.T
        elif trailing == 1:
            y = w @ x
        else:
            y = np.moveaxis(w @ np.moveaxis(x, axis, -2), -2, axis)
        return y if b is None else _shifted(y, b, trailing)


@attrs.frozen(repr=False, eq=False)
class Bias(Layer):
    """`x + b`, with one entry of `b` per feature."""

    b: Array = weight()

    @classmethod
    def init(cls, rng: "np.random.Generator", size: int, dtype: Any = np.float32) -> Self:
        """A bias of zeros. It takes `rng` as every layer does, and draws nothing."""
        cls._check_init(rng, dtype, size=size)
        return cls(np.zeros(size, dtype))

    def _weights(self) -> Array:
        b = array(self.b)
        if b.ndim != 1:
            raise ShapeError(f"Bias needs b of shape (features,), but it has shape {b.shape}.")
        return b

    @public
    def __call__(self, x: Array, axis: int = -1) -> Array:
        """Add to the features along `axis`."""
        b, x = self._weights(), one_array(x, "Bias")
        return _shifted(x, b, _axes_after("Bias", x, axis, len(b)))


@attrs.frozen(repr=False, eq=False)
class Embedding(Layer):
    """`table[ids]`, with one row of `table` per id."""

    table: Array = weight()

    @classmethod
    def init(cls, rng: "np.random.Generator", count: int, size: int, dtype: Any = np.float32) -> Self:
        """`count` rows of `size` standard normal entries, as in PyTorch."""
        cls._check_init(rng, dtype, count=count, size=size)
        return cls(rng.standard_normal((count, size)).astype(dtype))

    def _weights(self) -> Array:
        table = array(self.table)
        if table.ndim != 2:
            raise ShapeError(f"Embedding needs a table of shape (count, size), but it has shape {table.shape}.")
        return table

    @public
    def __call__(self, ids: Any) -> Array:
        """The rows for integer `ids` of any shape. As in NumPy, a negative id counts from the end."""
        table = self._weights()
        count = len(table)
        repair = f"The table has {count} rows; give it one for each id."
        return take(table, integers_between(ids, -count, count - 1, "Embedding: ids", repair), axis=0)
