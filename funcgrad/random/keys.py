"""Keys, and the random bits that they stand for. Entry `i` of a draw, in C order, is Threefry of the counter `i`."""

import math
from typing import Any

import numpy as np

from funcgrad.core.errors import ArgumentError, ShapeError
from funcgrad.core.types import Array, Shape
from funcgrad.numpy.arrays.operands import array
from funcgrad.ops.casts import cast
from funcgrad.ops.random.formulas import U32, U64
from funcgrad.ops.random.threefry import first_word, fraction, threefry
from funcgrad.random.arguments import draw_shape, dtype_of, integers
from funcgrad.transforms.public import public


def _words(key: Any) -> tuple[Array, Array]:
    if isinstance(key, np.random.Generator | np.random.RandomState) or key is None:
        raise ArgumentError(f"a draw needs a key, but got {type(key).__name__}. Make one with fg.random.key(seed).")
    key = array(key)
    if key.dtype != U32 or key.shape != (2,):
        many = key.dtype == U32 and key.shape[-1:] == (2,)
        repair = "Pass one of them, or map over them with fg.vmap." if many else "Make one with fg.random.key(seed)."
        raise (ShapeError if key.dtype == U32 else ArgumentError)(
            f"a key is a uint32 array of shape (2,), but this has dtype {key.dtype} and shape {key.shape}. {repair}"
        )
    return key[0], key[1]


def _as_keys(words: Array) -> Array:
    return np.stack([first_word(words), cast(words, U32)], -1)


def _one_integer(x: Any, name: str) -> Array:
    x = integers(x, name)
    if x.shape:
        raise ShapeError(f"{name} must be one integer, but has shape {x.shape}. Map over it with fg.vmap.")
    return x


def seeds(key: Any, shape: Shape) -> Array:
    """A random uint64 for each entry of a draw."""
    return threefry(*_words(key), np.arange(math.prod(shape), dtype=U64).reshape(shape)[()])


def _bits(key: Any, shape: Shape, dtype: np.dtype) -> Array:
    words = seeds(key, shape)
    return words if dtype == U64 else cast(first_word(words) ^ cast(words, U32), dtype)


def fractions(key: Any, shape: Shape, dtype: np.dtype) -> Array:
    """Uniform floats in [0, 1), each with as many random bits as its mantissa stores."""
    return fraction(_bits(key, shape, np.dtype(f"u{dtype.itemsize}")))


@public
def key(seed: Any) -> Array:
    """The key for an integer seed of up to 64 bits: a uint32 array of two entries."""
    seed = _one_integer(seed, "a seed")
    return _as_keys(cast(seed if seed.dtype.itemsize == 8 else cast(seed, U32), U64))


@public
def split(key: Any, num: Any = 2) -> Array:
    """`num` new keys, as the rows of an array. `num` may be a shape. Use them in place of `key`."""
    return _as_keys(seeds(key, draw_shape(num)))


@public
def fold_in(key: Any, data: Any) -> Array:
    """A new key from `key` and the low 32 bits of an integer, such as a step's number."""
    return _as_keys(threefry(*_words(key), cast(cast(_one_integer(data, "fold_in's data"), U32), U64)))


@public
def bits(key: Any, shape: Any = (), dtype: Any = None) -> Array:
    """Unsigned integers whose bits are all random. The default dtype is uint64."""
    return _bits(key, draw_shape(shape), dtype_of(dtype, "u"))
