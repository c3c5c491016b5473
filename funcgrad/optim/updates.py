"""What every optimiser shares: its interface, its rate, and the walk over the leaves that it trains."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from funcgrad.core import placement, tree
from funcgrad.core.errors import ArgumentError, ShapeError
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, ArrayType, Tree, shape_of, type_of
from funcgrad.nn.freezing import is_frozen
from funcgrad.numpy.arrays.operands import array, operand
from funcgrad.ops import masks
from funcgrad.ops.casts import cast
from funcgrad.pickling.functions import portable
from funcgrad.transforms.public import public

Rate: TypeAlias = Array | Callable[[Array], Array]


class Optimizer(NamedTuple):
    """`state = init(params)`, then at each step `updates, state = update(grads, state, params)`."""

    init: Callable[[Tree], Tree]
    update: Callable[..., tuple[Tree, Tree]]

    def __reduce__(self) -> Any:
        return Optimizer, (portable(self.init), portable(self.update))


def check_setting(what: str, value: Any, holds: Callable[[Any], bool], rule: str) -> None:
    """A traced setting has no value to check."""
    if not is_traced(value) and (callable(value) or not holds(operand(value, what))):
        raise ArgumentError(f"{what} must be {rule}, but is {value}.")


def check_rate(name: str, rate: Rate) -> None:
    """A layer is callable too, and would pass for a schedule."""
    leaves, treedef = tree.flatten(rate)
    if not treedef.spec.is_leaf() or (leaves and shape_of(operand(leaves[0], f"{name}: the learning rate"))):
        raise ArgumentError(
            f"{name}: the learning rate must be a number or a schedule, but is a {type(rate).__name__}. The parameters "
            f"come later: opt = {name}(1e-3), then state = opt.init(params)."
        )


def check_state(name: str, state: Any, expected: type) -> None:
    if type(state) is not expected:
        raise ArgumentError(
            f"{name}: the state has type {type(state).__name__}. Call opt.update(grads, state), starting from "
            "state = opt.init(params)."
        )


def working_dtype(x: Array) -> np.dtype:
    """That of `x`, but float32 for float16, where squared gradients, small rates and `eps` would vanish."""
    dtype = type_of(x).dtype
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def zero_moment(x: Any) -> Array:
    x = array(x)
    return placement.colocated(masks.zeros(ArrayType(x.shape, working_dtype(x))), x).copy()[()]


def squared_magnitude(g: Array) -> Array:
    return np.real(g * np.conjugate(g)) if g.dtype.kind == "c" else np.square(g)


def is_trained(x: Any) -> bool:
    return not is_frozen(x) and type_of(x).inexact


def rate_at(rate: Rate, count: Array, what: str = "the learning rate") -> Array:
    """The rate after `count` updates. A schedule's first argument is 0."""
    return operand(rate(count) if callable(rate) else rate, what)


def map_trained(f: Callable[..., Array], first: Tree, *rest: Tree, what: str) -> Tree:
    """`first`, with `f` of the corresponding leaves in place of each leaf that is neither frozen nor an integer.

    The results keep `first`'s dtypes. `what` names the trees in errors.
    """
    leaves, treedef = tree.flatten(first, is_frozen)
    others = [tree.leaves_like(treedef, other, what, is_frozen) for other in rest]

    def one(i: int, x: Any, *ys: Any) -> Any:
        for y in ys:
            if is_frozen(x) != is_frozen(y):
                raise ShapeError(
                    f"{treedef.name(i, what)} are frozen in one and not in the other. After nn.freeze or nn.unfreeze, "
                    "start again from opt.init(params)."
                )
            if shape_of(x) != shape_of(y):
                raise ShapeError(
                    f"{treedef.name(i, what)} have shapes {shape_of(x)} and {shape_of(y)}. Both must come from the "
                    "same parameters."
                )
        return cast(f(*map(operand, (x, *ys))), type_of(x).dtype) if is_trained(x) else x

    return tree.unflatten(treedef, map(one, range(len(leaves)), leaves, *others))


@public
def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates`, leaf by leaf and in each parameter's dtype. Frozen and integer leaves stay as they are."""
    return map_trained(lambda x, update: x + update, params, updates, what="apply_updates: params and updates")


def chain(*stages: Optimizer) -> Optimizer:
    """One optimiser from several: each stage's updates are the next one's gradients."""
    if not all(isinstance(stage, Optimizer) for stage in stages):
        raise ArgumentError("chain takes optimisers, as in chain(clip_by_global_norm(1.0), adam(1e-3)).")

    def update(grads: Tree, state: tuple[Tree, ...], params: Tree = None) -> tuple[Tree, tuple[Tree, ...]]:
        check_state("chain", state, tuple)
        if len(state) != len(stages):
            raise ShapeError(
                f"chain has {len(stages)} stages, and the state {len(state)}. Start from opt.init(params)."
            )
        states = []
        for stage, old in zip(stages, state, strict=True):
            grads, new = stage.update(grads, old, params)
            states.append(new)
        return grads, tuple(states)

    return Optimizer(lambda params: tuple(stage.init(params) for stage in stages), update)
