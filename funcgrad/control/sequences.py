"""`map` and `associative_scan`, which are built from `scan`, `vmap` and slices."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from funcgrad.control.scan import scan
from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError, ShapeError
from funcgrad.core.types import Array, Tree, shape_of
from funcgrad.numpy.arrays.operands import array
from funcgrad.transforms.batching import vmap
from funcgrad.transforms.boundary import flatten_arrays, fresh, own_copy
from funcgrad.transforms.public import public
from funcgrad.transforms.wrappers import require_function

X = TypeVar("X")


def _sequences(name: str, value: Tree, axis: int) -> tuple[list[Array], tree.TreeDef]:
    """The leaves of a tree, which must have one length along `axis`."""
    leaves, treedef = flatten_arrays(value, f"{name}: the sequence")
    shapes = [shape_of(x) for x in leaves]
    if not all(-len(shape) <= axis < len(shape) for shape in shapes) or len({shape[axis] for shape in shapes}) != 1:
        raise ShapeError(
            f"{name} needs arrays of one length along axis {axis}, but got shapes {shapes}. A list is a tree of "
            "leaves, so make np.array of a list of steps."
        )
    return leaves, treedef


@public
def map(f: Callable[[Tree], Tree], xs: Tree, batch_size: int | None = None) -> Tree:
    """`f` of each row of `xs`, stacked. It is a compiled loop, and needs less memory than `vmap`.

    With `batch_size`, each step takes that many rows under `vmap`. It need not divide their number, and 0 means all.
    """
    require_function(f, "map")
    leaves, treedef = _sequences("map", xs, 0)
    if batch_size is not None and (not isinstance(batch_size, int | np.integer) or batch_size < 0):
        raise ArgumentError(f"map: batch_size must be None or a plain integer from 0 up, but is {batch_size!r}.")
    length = len(leaves[0])
    if batch_size is None or not length:
        return scan(lambda _, x: (None, f(x)), None, xs)[1]
    batched, treedef = vmap(f), treedef._replace(labels=())
    if not 0 < batch_size < length:
        return batched(xs)
    whole = length - length % batch_size
    steps = tree.unflatten(treedef, [x[:whole].reshape(whole // batch_size, batch_size, *x.shape[1:]) for x in leaves])
    ys = tree.map(lambda y: y.reshape(whole, *y.shape[2:]), scan(lambda _, x: (None, batched(x)), None, steps)[1])
    if whole == length:
        return ys
    return tree.map(
        lambda *parts: np.concatenate(parts), ys, batched(tree.unflatten(treedef, [x[whole:] for x in leaves]))
    )


@public
def associative_scan(fn: Callable[[X, X], X], elems: X, reverse: bool = False, axis: int = 0) -> X:
    """The running combinations `a, fn(a, b), fn(fn(a, b), c), ...` of the entries of `elems` along `axis`.

    `fn` must be associative. It gets two trees like `elems`, and combines many pairs at once along `axis`, so it is
    called only about `2 * log2(length)` times. `reverse` starts from the last entry.
    """
    require_function(fn, "associative_scan")
    leaves, treedef = _sequences("associative_scan", elems, axis)
    treedef = treedef._replace(labels=())

    def combine(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
        # `fn` may write into its arguments, which overlap.
        given = [[own_copy(np.moveaxis(x, 0, axis)) for x in side] for side in (a, b)]
        result = fn(*(tree.unflatten(treedef, side) for side in given))
        outs = [array(x) for x in tree.leaves_like(treedef, result, "associative_scan: the result of fn")]
        if (found := [x.shape for x in outs]) != (wanted := [x.shape for x in given[0]]):
            raise ShapeError(
                f"associative_scan: fn returned shapes {found} for arguments of shapes {wanted}. It must combine many "
                f"pairs at once along axis {axis}, as fg.vmap(fn) does."
            )
        return [np.moveaxis(x, axis, 0) for x in outs]

    def running(xs: list[Array]) -> list[Array]:
        """The results at odd places are those of a scan of neighbouring pairs, and each gives the next even one."""
        if (length := len(xs[0])) < 2:
            return xs
        odd = running(combine([x[:-1:2] for x in xs], [x[1::2] for x in xs]))
        even = [x[:1] for x in xs]
        if length > 2:
            later = combine([x[: (length - 1) // 2] for x in odd], [x[2::2] for x in xs])
            even = [np.concatenate(pair) for pair in zip(even, later, strict=True)]
        return [_interleaved(a, b) for a, b in zip(even, odd, strict=True)]

    step = -1 if reverse else 1
    results = running([np.moveaxis(x, axis, 0)[::step] for x in leaves])
    return tree.unflatten(treedef, fresh([np.moveaxis(x[::step], 0, axis) for x in results], leaves))


def _interleaved(even: Array, odd: Array) -> Array:
    pairs = np.stack([even[: len(odd)], odd], 1).reshape(2 * len(odd), *odd.shape[1:])
    return np.concatenate([pairs, even[-1:]]) if len(even) > len(odd) else pairs
