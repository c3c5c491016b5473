"""Limiting the size of a step's gradients."""

import functools
from typing import Any

import numpy as np

from funcgrad.core import tree
from funcgrad.core.types import Tree
from funcgrad.nn.freezing import is_frozen
from funcgrad.numpy.arrays.operands import array
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.optim.updates import Optimizer, check_setting, is_trained, map_trained, squared_magnitude, working_dtype
from funcgrad.transforms.public import public


def clip_by_global_norm(max_norm: Any) -> Optimizer:
    """Shrink the gradients together until their norm, as one vector, is at most `max_norm` (Pascanu et al., 2013).

    Put it before an optimiser with `chain`. Frozen leaves do not count.
    """
    check_setting("clip_by_global_norm: max_norm", max_norm, lambda norm: norm > 0, "positive")

    def init(params: Tree) -> Tree:
        return ()

    @public
    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        trained = [array(g) for g in tree.leaves(grads, is_frozen) if is_trained(g)]
        trained = [cast(g, working_dtype(g)) for g in trained if g.size]
        # In units of the largest entry, the squares of an exploding gradient do not overflow.
        unit = functools.reduce(np.maximum, (np.max(np.abs(stop_gradient(g))) for g in trained), np.float32(1))
        squares, limit = sum(np.sum(squared_magnitude(g / unit)) for g in trained), max_norm / unit
        within = np.sqrt(stop_gradient(squares)) <= limit
        scale = np.where(within, 1, limit) / np.sqrt(np.where(within, 1, squares))
        return map_trained(lambda g: g * cast(scale, working_dtype(g)), grads, what="the gradients"), state

    return Optimizer(init, update)
