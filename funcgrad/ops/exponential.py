"""The exponential of a matrix."""

import numpy as np

from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array
from funcgrad.ops import factorising, masks
from funcgrad.ops.casts import stop_gradient
from funcgrad.ops.linalg import of_matrix
from funcgrad.ops.masks import Derivative, dense


def _forward(x: np.ndarray) -> np.ndarray:
    import scipy.linalg  # the compiler loads this module, and must not need SciPy

    return scipy.linalg.expm(x)


def slope(d: Derivative, x: Array) -> Array:
    """A corner of the exponential of [[x, d], [0, x]]. A large `d` is scaled down, or it would cost digits of x."""
    d, n = dense(d), x.shape[-1]
    if not n:
        return d
    scale = np.maximum(np.max(abs(stop_gradient(d)), (-2, -1), keepdims=True), 1)
    rows = np.concatenate([x, d / scale], -1), np.concatenate([masks.zeros(x), x], -1)
    return expm(np.concatenate(rows, -2))[..., :n, n:] * scale


expm: Primitive = of_matrix(
    "expm",
    _forward,
    lambda g, x: slope(g, x.mT),
    lambda t, out, x: slope(t, x),
    lower=factorising.of_real(lambda e, x: e.exponential(x)),
)
