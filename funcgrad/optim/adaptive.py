"""Optimisers that scale each entry's step by the history of its gradients."""

from typing import Any, NamedTuple

import numpy as np

from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError
from funcgrad.core.types import Array, Tree
from funcgrad.ops.casts import cast
from funcgrad.optim.updates import (
    Optimizer,
    Rate,
    check_rate,
    check_setting,
    check_state,
    map_trained,
    rate_at,
    squared_magnitude,
    working_dtype,
    zero_moment,
)
from funcgrad.transforms.public import public


class AdamState(NamedTuple):
    """The number of updates so far, and the moving averages of the gradients and of their squares."""

    count: Array  # type: ignore[assignment]
    mu: Tree
    nu: Tree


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
    check_rate("adam", learning_rate)
    for name, decay in (("b1", b1), ("b2", b2)):
        check_setting(f"adam: {name}", decay, lambda decay: 0 <= decay < 1, "at least 0 and less than 1")

    @public
    def init(params: Tree) -> AdamState:
        return AdamState(np.int64(0), tree.map(zero_moment, params), tree.map(zero_moment, params))

    @public
    def update(grads: Tree, state: AdamState, params: Tree = None) -> tuple[Tree, AdamState]:
        check_state("adam", state, AdamState)
        count, what = state.count + 1, "adam: the state and the gradients"
        step, correction = -rate_at(learning_rate, state.count) / (1 - b1**count), 1 / (1 - b2**count)

        def mean(mu: Array, g: Array) -> Array:
            return b1 * mu + (1 - b1) * cast(g, mu.dtype)

        def mean_square(nu: Array, g: Array) -> Array:
            return b2 * nu + (1 - b2) * squared_magnitude(cast(g, nu.dtype))

        def move(_: Array, mu: Array, nu: Array) -> Array:
            return cast(step, mu.dtype) * mu / (np.sqrt(cast(correction, nu.dtype) * nu + eps_root) + eps)

        mu, nu = map_trained(mean, state.mu, grads, what=what), map_trained(mean_square, state.nu, grads, what=what)
        return map_trained(move, grads, mu, nu, what=what), AdamState(count, mu, nu)

    return Optimizer(init, update)


def adamw(
    learning_rate: Rate,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-8,
    eps_root: Any = 0.0,
    *,
    weight_decay: Rate = 1e-4,
) -> Optimizer:
    """`adam`, with each step also taking `learning_rate * weight_decay` of a parameter (Loshchilov and Hutter, 2019).

    Its `update` needs the parameters. The decay may be a schedule too. Its default is Optax's; PyTorch's is 0.01.
    """
    if not (callable(weight_decay) and tree.flatten(weight_decay)[1].spec.is_leaf()):  # a layer is callable too
        check_setting("adamw: weight_decay", weight_decay, lambda decay: decay >= 0, "at least 0, or a schedule")
    plain = adam(learning_rate, b1, b2, eps, eps_root)

    @public
    def update(grads: Tree, state: AdamState, params: Tree = None) -> tuple[Tree, AdamState]:
        if params is None:
            raise ArgumentError("adamw: weight decay needs the parameters. Call opt.update(grads, state, params).")
        updates, new_state = plain.update(grads, state)
        shrink = rate_at(learning_rate, state.count) * rate_at(weight_decay, state.count, "the weight decay")

        def decay(move: Array, x: Array) -> Array:
            return move - cast(shrink, working_dtype(move)) * x

        return map_trained(decay, updates, params, what="adamw: the gradients and the parameters"), new_state

    return Optimizer(plain.init, update)
