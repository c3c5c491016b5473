"""Optimisers that scale each entry's step by the history of its gradients."""

from typing import Any, NamedTuple

import numpy as np

from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, Tree
from funcgrad.numpy.operands import array
from funcgrad.ops.casts import cast
from funcgrad.optim.updates import Optimizer, Rate, map_trained, rate_at


class AdamState(NamedTuple):
    """The number of updates so far, and the moving averages of the gradients and of their squares."""

    count: Array
    mu: Tree
    nu: Tree


def _zero_moment(x: Any) -> Array:
    """Zeros like `x`, but in float32 for float16, where squared gradients and `eps` would vanish."""
    x = array(x)
    return np.zeros(x.shape, np.float32 if x.dtype == np.float16 else x.dtype)[()]


def _squared_magnitude(g: Array) -> Array:
    return np.real(g * np.conjugate(g)) if g.dtype.kind == "c" else np.square(g)


def adam(learning_rate: Rate, b1: Any = 0.9, b2: Any = 0.999, eps: Any = 1e-8, eps_root: Any = 0.0) -> Optimizer:
    """Adam (Kingma and Ba, 2015). Any argument may be a traced value.

    Args:
        learning_rate: a number, or a function of the number of updates so far.
        b1: the decay of the gradients' moving average.
        b2: the decay of their squares' moving average.
        eps: added to the square root of the second average.
        eps_root: added under that root. Set it to differentiate through training, since the root's
            slope is infinite where a gradient has always been 0.
    """
    for name, decay in (("b1", b1), ("b2", b2)):
        if not is_traced(decay) and not 0 <= decay < 1:
            raise ArgumentError(f"adam: {name} must be at least 0 and less than 1, but is {decay}.")

    def init(params: Tree) -> AdamState:
        return AdamState(np.int64(0), tree.map(_zero_moment, params), tree.map(_zero_moment, params))

    def update(grads: Tree, state: AdamState, params: Tree = None) -> tuple[Tree, AdamState]:
        if not isinstance(state, AdamState):
            raise ArgumentError(
                f"adam: the state is a {type(state).__name__}. Call opt.update(grads, state), starting from "
                "state = opt.init(params)."
            )
        count, what = state.count + 1, "adam: the state and the gradients"
        step, correction = -rate_at(learning_rate, state.count) / (1 - b1**count), 1 / (1 - b2**count)

        def mean(mu: Array, g: Array) -> Array:
            return b1 * mu + (1 - b1) * cast(g, mu.dtype)

        def mean_square(nu: Array, g: Array) -> Array:
            return b2 * nu + (1 - b2) * _squared_magnitude(cast(g, nu.dtype))

        def move(_: Array, mu: Array, nu: Array) -> Array:
            return cast(step, mu.dtype) * mu / (np.sqrt(cast(correction, nu.dtype) * nu + eps_root) + eps)

        mu, nu = map_trained(mean, state.mu, grads, what=what), map_trained(mean_square, state.nu, grads, what=what)
        return map_trained(move, grads, mu, nu, what=what), AdamState(count, mu, nu)

    return Optimizer(init, update)
