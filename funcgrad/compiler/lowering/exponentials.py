"""The exponential of a stack of real matrices, by scaling and squaring a Taylor polynomial."""

import math
from typing import Any

import numpy as np

from funcgrad.compiler.ir.arrays import Lazy
from funcgrad.control.loops import while_p
from funcgrad.core.types import Array
from funcgrad.ops.families import types_of
from funcgrad.transforms.staging import derive

_DEGREE = 19  # enough for float64 at a norm of 1


def _norm(x: Array) -> Array:
    return np.max(np.sum(abs(x), -2, keepdims=True), -1, keepdims=True)


def _squared(left: Array, ones: Array, rest: Array) -> list[Array]:
    """The square of `diag(ones) + rest`, for the matrices that have squarings `left`.

    A diagonal entry near 1 is kept as its difference from 1, so that a slow rate keeps its digits beside a fast one.
    """
    eye = np.eye(rest.shape[-1])
    square = rest @ rest + (ones + ones.mT) * rest
    decayed = ones * (np.sum(square * eye, -1, keepdims=True) < -0.5)
    return [left - 1, np.where(left > 0, ones - decayed, ones), np.where(left > 0, square + decayed * eye, rest)]


def _exponential(given: Array) -> Array:
    a, eye = given.astype(np.float64), np.eye(given.shape[-1])
    square = a @ a
    powers = [eye, a, square, square @ a, square @ square]
    # The norms of powers bound the series, and may be far below the norm's powers (Al-Mohy and Higham, 2009).
    size = np.maximum(_norm(powers[3]) ** (1 / 3), _norm(powers[4]) ** (1 / 4))
    halvings = np.where(np.isfinite(size), np.ceil(np.log2(np.maximum(size, 1))), 0)
    *low, fourth = (power * np.exp2(-k * halvings) for k, power in enumerate(powers))
    blocks = [sum(x / math.factorial(i + k) for k, x in enumerate(low) if i + k) for i in range(0, _DEGREE, 4)]
    rest = blocks.pop()
    while blocks:
        rest = rest @ fourth + blocks.pop()
    start = halvings, np.ones((*a.shape[:-1], 1)), rest
    test, body = (derive(f, types_of(start)) for f in (lambda left, *_: [np.any(left > 0)], _squared))
    *_, ones, rest = while_p(*start, test=test, body=body, consts=0, limit=None)
    return (rest + ones * eye).astype(given.dtype)


def exponential(e: Any, x: Lazy) -> Lazy:
    return e.expand(_exponential, x)
