"""Checking and copying a transform's arguments and results, so that they share no memory with the caller's."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from funcgrad.core import placement, tree
from funcgrad.core.errors import ArgumentError, ShapeError
from funcgrad.core.signatures import with_static_numbers
from funcgrad.core.tracer import Trace, is_traced, snapshot
from funcgrad.core.tree import TreeDef
from funcgrad.core.types import Array, Tree, shape_of, type_of
from funcgrad.numpy.arrays.array_likes import is_lazy, is_pandas, pandas_support
from funcgrad.numpy.arrays.operands import READY, operand
from funcgrad.ops.casts import cast, strong
from funcgrad.transforms import writes


def flatten_arrays(value: Tree, what: str, constants: int = 0, enums: bool = False) -> tuple[list[Array], TreeDef]:
    """A tree's leaves as operands, with an error that names any leaf that is not numeric.

    A pandas object's labels go into the structure. `constants` says which plain pandas objects go there whole: at 0
    none, at 1 those that a numeric array cannot hold, at 2 all but a Series of floats, and at 3 all. With `enums`,
    members of an `IntEnum` and the like go there too.
    """
    leaves, treedef = with_static_numbers(*tree.flatten(value)) if enums else tree.flatten(value)
    for i, leaf in enumerate(leaves):
        if type(leaf) is not np.ndarray or leaf.dtype.kind not in "biufc":
            if type(leaf) not in READY and is_pandas(type(leaf)):
                leaves[i], treedef = pandas_support().take_labels(leaf, treedef, i, what, constants)
            else:
                leaves[i] = _leaf_operand(leaf, treedef, i, what)
    return leaves, treedef


def _leaf_operand(leaf: Any, treedef: TreeDef, i: int, what: str) -> Array:
    """`operand(leaf)`. The leaf is named only if it is refused, since naming it walks the whole tree."""
    try:
        return operand(leaf)
    except ArgumentError:
        pass
    return operand(leaf, treedef.name(i, what))


def own_copy(x: Any) -> Any:
    """A copy of `x`, such that a write to either does not change the other."""
    if issubclass(type(x), np.ndarray):
        return x.copy("K")
    return placement.handler.copy(x) if placement.is_external(x) else snapshot(x)


def _is_writable(x: Any) -> bool:
    return is_traced(x) or (x.flags.writeable if isinstance(x, np.ndarray) else placement.is_external(x))


def private(value: Tree) -> Tree:
    """An untransformed argument with its writable arrays copied, so that the function cannot change the caller's."""
    leaves, treedef = tree.flatten(value)
    if not READY.issuperset(map(type, leaves)) and any(map(is_pandas, map(type, leaves))):
        copies = [pandas_support().own_copy(x) if is_pandas(type(x)) else private(x) for x in leaves]
        return tree.unflatten(treedef, copies)
    if not any(map(_is_writable, leaves)):
        return value
    return tree.unflatten(treedef, [own_copy(x) if _is_writable(x) else x for x in leaves])


def fresh(values: Iterable[Array], taken: Iterable[Any] = ()) -> list[Array]:
    """Results that are writable and share memory neither with each other nor with `taken`."""
    seen, results = set(map(id, taken)), []
    for x in values:
        if type(x) is not np.ndarray:
            x = snapshot(strong(x))
        elif x.base is not None or id(x) in seen or not x.flags.writeable:
            x = x.copy("C" if 0 in x.strides else "K")
        else:
            seen.add(id(x))
        results.append(x)
    return results


def release(trace: Trace, value: Tree) -> Tree:
    """A copy of an auxiliary result, of any type, without `trace`'s derivatives."""

    def unwrap(x: Any) -> Any:
        if is_pandas(type(x)):
            return pandas_support().map_values(unwrap, x)
        x = snapshot(operand(x) if is_lazy(x) else x)
        return own_copy(x.value if is_traced(x) and x.owner is trace else x)

    return tree.map(unwrap, value)


def split_aux(result: Any, transform: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ArgumentError(f"{transform}: with has_aux=True the function must return a pair (value, aux).")
    return result[0], result[1]


def differentiable(value: Tree, what: str, allow_int: bool = False) -> tuple[list[Array], TreeDef]:
    """Copies of the leaves that a derivative is taken in."""
    leaves, treedef = tree.flatten(np.bool(value) if type(value) is bool else value)
    if not leaves and treedef.statics:
        raise ArgumentError(
            f"{what} holds no array to differentiate in: a {type(treedef.statics[0][1]).__name__} counts as structure. "
            "Make a model a dataclass or an attrs class, or register it with fg.tree.register."
        )
    for i, leaf in enumerate(leaves):
        if type(leaf) is np.ndarray and leaf.dtype.kind == "f":
            leaves[i] = leaf.copy("K")
            continue
        if type(leaf) not in READY and is_pandas(type(leaf)):
            leaf, treedef = pandas_support().take_labels(leaf, treedef, i, what)
        leaf = _leaf_operand(leaf, treedef, i, what)
        dtype = type_of(leaf).dtype
        if dtype.kind not in "fc" and not allow_int:
            raise ArgumentError(
                f"{treedef.name(i, what)} has dtype {dtype}, which has no derivative. Pass floats (2.0, not 2), mark "
                "its field with fg.static(), or use allow_int=True with grad to get zeros for it."
            )
        leaves[i] = own_copy(leaf)
    return leaves, treedef


def checked_argnums(argnums: Any, transform: str) -> int | tuple[int, ...]:
    numbers = argnums if isinstance(argnums, tuple | list | range) else [argnums]
    if not all(isinstance(i, int | np.integer) for i in numbers):
        raise ArgumentError(
            f"{transform}: argnums must be a position or a tuple of them, but is a {type(argnums).__name__}. The "
            f"arguments go to the function that it returns: {transform}(f)(x)."
        )
    return tuple(map(int, numbers)) if numbers is argnums else int(argnums)


class Selection:
    """A call's arguments, with the leaves of those in `argnums` taken out to be differentiated."""

    def __init__(
        self, transform: str, argnums: Any, args: Sequence[Any], kwargs: dict[str, Any], allow_int: bool = False
    ) -> None:
        self.transform = transform
        self.args, self.kwargs, self.single, count = args, kwargs, type(argnums) is int, len(args)
        if self.single and -count <= argnums < count:
            self.positions, chosen, what = [argnums % count], args[argnums], f"{transform}: argument {argnums}"
        else:
            self.positions = [] if self.single else [i % count for i in argnums if -count <= i < count]
            if self.single or len(set(self.positions)) != len(argnums):
                raise ArgumentError(
                    f"{transform}: argnums={argnums!r} must name distinct arguments among the {count} that were passed "
                    "by position. Pass those to differentiate by position, not by keyword."
                )
            chosen, what = tuple(args[i] for i in self.positions), f"{transform}: the arguments"
        self.leaves, self.treedef = differentiable(chosen, what, allow_int)
        self.labelled = self.treedef
        if self.treedef.labels:  # the function gets pandas objects, but derivatives are arrays
            self.treedef = self.treedef._replace(labels=())

    def call(self, f: Callable[..., Any], leaves: Iterable[Array]) -> Any:
        chosen = tree.unflatten(self.labelled, leaves := list(leaves))
        if self.single and len(self.args) == 1 and not self.kwargs:
            if (result := f(chosen)) is None or (len(leaves) > 1 and any(map(writes.is_written, leaves))):
                writes.check(self.transform, f, (self.args, self.kwargs), leaves, result)
            return result
        replaced = {self.positions[0]: chosen} if self.single else dict(zip(self.positions, chosen, strict=True))
        args = [replaced[i] if i in replaced else private(arg) for i, arg in enumerate(self.args)]
        given = args, private(self.kwargs) if self.kwargs else self.kwargs
        return writes.call_on_copies(self.transform, f, (self.args, self.kwargs), given)


def fit_derivatives(given: Tree, treedef: TreeDef, primals: Sequence[Any], what: str) -> list[Array]:
    """A user's tangents or cotangents, checked against their primals and cast. An integer's is None."""
    fitted, labels = [], dict(treedef.labels)
    for i, (d, primal) in enumerate(zip(tree.leaves_like(treedef, given, what), primals, strict=True)):
        d, of = operand(labels[i].in_own_order(d, what) if i in labels else d, what), type_of(primal)
        if shape_of(d) != of.shape:
            raise ShapeError(
                f"{treedef.name(i, what)} has shape {shape_of(d)}, but the value it belongs to has shape {of.shape}. "
                "Give it the same shape, as np.ones_like does."
            )
        if type_of(d).dtype.kind == "c" and of.dtype.kind == "f":
            raise ArgumentError(f"{treedef.name(i, what)} is complex, but its value is real. Pass its real part.")
        fitted.append(snapshot(placement.colocated(cast(d, of.dtype), primal)) if of.inexact else None)
    return fitted
