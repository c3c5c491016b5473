"""Gradient descent, with or without momentum."""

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
    working_dtype,
    zero_moment,
)
from funcgrad.transforms.public import public


class SGDState(NamedTuple):
    """The number of updates so far, and the decayed sum of the gradients, which is None without momentum."""

    count: Array  # type: ignore[assignment]
    velocity: Tree


def sgd(learning_rate: Rate, momentum: Any = None, nesterov: bool = False) -> Optimizer:
    """Gradient descent. The rate and the momentum may be traced values.

    Args:
        learning_rate: a number, or a function of the number of updates so far.
        momentum: step along `velocity = momentum * velocity + gradient`, as PyTorch and Optax do.
        nesterov: step along `gradient + momentum * velocity` instead (Sutskever et al., 2013).
    """
    check_rate("sgd", learning_rate)
    if momentum is not None:
        check_setting("sgd: momentum", momentum, lambda momentum: momentum >= 0, "at least 0")
    elif nesterov:
        raise ArgumentError("sgd: nesterov=True needs a momentum. Pass one, such as momentum=0.9.")

    @public
    def init(params: Tree) -> SGDState:
        return SGDState(np.int64(0), None if momentum is None else tree.map(zero_moment, params))

    def accelerate(velocity: Array, g: Array) -> Array:
        return momentum * velocity + g

    @public
    def update(grads: Tree, state: SGDState, params: Tree = None) -> tuple[Tree, SGDState]:
        check_state("sgd", state, SGDState)
        step, what = -rate_at(learning_rate, state.count), "sgd: the state and the gradients"
        velocity, direction = None, grads
        if momentum is not None:
            velocity = map_trained(accelerate, state.velocity, grads, what=what)
            direction = map_trained(accelerate, velocity, grads, what=what) if nesterov else velocity

        def move(_: Array, along: Array) -> Array:
            return cast(step, working_dtype(along)) * along

        return map_trained(move, grads, direction, what=what), SGDState(state.count + 1, velocity)

    return Optimizer(init, update)
