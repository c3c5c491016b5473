"""`switch`: one of several branches, as a balanced tree of `cond`s."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from funcgrad.control.cond import cond
from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError, ShapeError
from funcgrad.core.types import Array, Tree, type_of
from funcgrad.numpy.arrays.operands import operand
from funcgrad.ops.casts import weaken
from funcgrad.ops.families import types_of
from funcgrad.transforms.boundary import flatten_arrays
from funcgrad.transforms.public import public

T = TypeVar("T")


@public
def switch(index: Array, branches: Sequence[Callable[..., T]], *operands: Tree) -> T:
    """`branches[index](*operands)`, for an `index` that may be staged or batched. It is clamped to their range.

    The branches are staged as those of `cond` are, and must return the same shapes and dtypes.
    """
    index = operand(index, "switch: the index")
    if type_of(index).shape or type_of(index).dtype.kind not in "iu":
        raise ArgumentError(f"switch needs one integer as its index, but got {type_of(index)}. For a boolean use cond.")
    if not isinstance(branches, Sequence) or not branches or not all(map(callable, branches)):
        raise ArgumentError(f"switch needs a list of one or more functions, but got {branches!r}.")
    results: dict[int, tuple[tree.TreeDef, list]] = {}  # of the branches that have been staged

    def among(span: range, *args: Tree) -> Tree:
        if len(span) == 1:
            leaves, treedef = flatten_arrays(out := branches[span[0]](*args), "switch: a result", enums=True)
            results[span[0]] = treedef, types_of(leaves)
            return out
        # A result that is a Python scalar in all of these branches must still yield to the others' dtype.
        leaves, treedef = flatten_arrays(halves(span, *args), "switch: a result", enums=True)
        weak = (all(results[i][1][j].weak for i in span if i in results) for j in range(len(leaves)))
        return tree.unflatten(treedef, [weaken(x) if flag else x for x, flag in zip(leaves, weak, strict=True)])

    def halves(span: range, *args: Tree) -> Tree:
        middle = len(span) // 2
        sides = (functools.partial(among, part) for part in (span[:middle] or span, span[middle:]))
        return cond(index < span[middle], *sides, *args)

    try:
        return halves(range(len(branches)), *operands)
    except ShapeError as error:
        if not error.args[0].startswith("cond: ") or len(results) < 2:
            raise
        returned = (f"{i} returns {tree.unflatten(d, map(str, types))}" for i, (d, types) in sorted(results.items()))
        raise ShapeError(
            f"switch: branch {', '.join(returned)}. Give them all the same containers, shapes and dtypes."
        ) from error
