"""What every optimiser shares: its interface, its rate, and the walk over the leaves that it trains."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from funcgrad.core import tree
from funcgrad.core.errors import ShapeError
from funcgrad.core.types import Array, Tree, shape_of, type_of
from funcgrad.nn.freezing import is_frozen
from funcgrad.numpy.operands import operand
from funcgrad.ops.casts import cast

Rate: TypeAlias = Array | Callable[[Array], Array]


class Optimizer(NamedTuple):
    """`state = init(params)`, then at each step `updates, state = update(grads, state, params)`."""

    init: Callable[[Tree], Tree]
    update: Callable[..., tuple[Tree, Tree]]


def rate_at(rate: Rate, count: Array) -> Array:
    """The rate after `count` updates. A schedule's first argument is 0."""
    return operand(rate(count) if callable(rate) else rate, "the learning rate")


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
        if is_frozen(x) or not (of := type_of(x)).inexact:
            return x
        return cast(f(x, *ys), of.dtype)

    return tree.unflatten(treedef, map(one, range(len(leaves)), leaves, *others))


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates`, leaf by leaf and in each parameter's dtype. Frozen and integer leaves stay as they are."""
    return map_trained(lambda x, update: x + update, params, updates, what="apply_updates: params and updates")
