"""A transform hands its function copies of the arguments. These checks find the writes for which that matters."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from funcgrad.core import tree
from funcgrad.core.errors import TracingError, TracingWarning, warn
from funcgrad.core.tracer import ArrayTracer, innermost, is_traced
from funcgrad.core.types import Array, Tree
from funcgrad.numpy.arrays.views import positions

Arguments: TypeAlias = tuple[Sequence[Any], dict[str, Any]]

_SHARING = "the function writes into an argument that shares memory with another, but {} copies each of them"
_FEW_LEAVES = 8
_COPY = "Pass a .copy() as one of them, or pass the array once."


def is_written(copy: Any, original: Any = None) -> bool:
    if type(copy) is np.ndarray and type(original) is np.ndarray:
        return copy is not original and copy.tobytes() != original.tobytes()
    return type(copy) is ArrayTracer and (copy.link.root if copy.link else copy).version > 0


def refuse_if_written(transform: str, copies: Iterable[Any], originals: Iterable[Any] = ()) -> None:
    """For a function that has returned nothing. A write into a plain copy shows only beside its original."""
    if any(itertools.starmap(is_written, itertools.zip_longest(copies, originals))):
        _refuse_lost_write(transform)


def call_for_result(transform: str, f: Callable[..., Any], in_def: tree.TreeDef, leaves: Sequence[Any]) -> Any:
    """Call `f` on a tree of these copies, and raise if all that it does is to change that tree."""
    args = tree.unflatten(in_def, leaves)
    before = tree.leaves(args)
    if (result := f(*args)) is None:
        _refuse_if_refilled(transform, before, args)
        refuse_if_written(transform, leaves)
    return result


def _refuse_if_refilled(transform: str, before: Sequence[Any], args: Tree) -> None:
    """As by `params["w"] = ...`, which changes a container and none of its arrays."""
    if [*map(id, before)] != [*map(id, tree.leaves(args))]:
        _refuse_lost_write(transform)


def _refuse_lost_write(transform: str) -> NoReturn:
    raise TracingError(
        f"the function writes into an argument and returns nothing, but {transform} never changes its caller's data. "
        "Return the new value, and use the result."
    )


def _owner(x: Array) -> Any:
    if type(x) is ArrayTracer:
        return x.link.root if x.link else x
    while type(x.base) is np.ndarray:
        x = x.base
    return x if x.base is None else None  # the memory of other objects may be anyone's


def _overlap(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if type(a) is np.ndarray:
        return np.shares_memory(a, b)
    if type(a) is not ArrayTracer or _owner(a) is not _owner(b):
        return False
    first, second = innermost(positions(a)), innermost(positions(b))
    return is_traced(first) or is_traced(second) or bool(np.isin(first, second).any())


def share_memory(leaves: Sequence[Any], written: Iterable[int]) -> bool:
    """Whether a leaf at one of these positions overlaps another."""
    return any(_overlap(leaves[i], other) for i in written for j, other in enumerate(leaves) if i != j)


def may_share_memory(leaves: Sequence[Any]) -> bool:
    arrays = [x for x in leaves if type(x) is np.ndarray or type(x) is ArrayTracer]
    owners = {id(x if type(x) is np.ndarray and x.base is None else _owner(x)) for x in arrays}
    return len(owners) < len(arrays) or (id(None) in owners and len(arrays) > 1)


def call_with_sharing(f: Callable[..., Any], arguments: Arguments) -> Any:
    """Call `f` on plain copies that share memory as the arguments do."""
    leaves, treedef = tree.flatten(arguments)
    spans = sorted((*byte_bounds(x), i) for i, x in enumerate(leaves) if type(x) is np.ndarray and x.size)
    while spans:
        start, stop, _ = spans[0]
        group = []
        while spans and spans[0][0] < stop:
            stop = max(stop, spans[0][1])
            group.append(spans.pop(0)[2])
        memory = np.empty(stop - start, np.uint8)
        for i in group:
            x = leaves[i]
            leaves[i] = np.ndarray(x.shape, x.dtype, memory, x.ctypes.data - start, x.strides)
            leaves[i][...] = x
    args, kwargs = tree.unflatten(treedef, leaves)
    return f(*args, **kwargs)


def warn_of_sharing(transform: str) -> None:
    warn(TracingWarning, f"{_SHARING.format(transform)}, so the other does not see the write. {_COPY}")


def _agree(first: Tree, second: Tree) -> bool:
    """Up to rounding, since a traced function need not add in NumPy's order."""
    a, b = ([np.asarray(innermost(x)) for x in tree.leaves(result)] for result in (first, second))
    return len(a) == len(b) and all(
        x.shape == y.shape and (x.dtype.kind not in "biufc" or np.allclose(x, y, _rounding(x), 0, equal_nan=True))
        for x, y in zip(a, b, strict=True)
    )


def _rounding(x: np.ndarray) -> float:
    return float(np.finfo(x.dtype).eps) ** 0.75 if x.dtype.kind in "fc" else 0


def call_on_copies(transform: str, f: Callable[..., Any], originals: Arguments, copies: Arguments) -> Any:
    """Call `f` with `copies`, and raise if it would have given something else with the `originals`."""
    sharing = may_share_memory(tree.leaves(originals))
    # Before `f` can change a container. Derivatives of nothing are of no use, so they are spared the cost.
    given = tree.leaves(copies) if sharing or transform == "vmap" else None
    result = f(*copies[0], **copies[1])
    if given is not None and result is None:
        _refuse_if_refilled(transform, given, copies)
    if sharing or result is None:
        check(transform, f, originals, given or tree.leaves(copies), result)
    return result


def check(transform: str, f: Callable[..., Any], originals: Arguments, copies: Sequence[Any], result: Any) -> None:
    """After a call on these `copies` of the leaves, raise if a write into one is lost, or misses an alias."""
    leaves = tree.leaves(originals)
    # Finding a write into a plain array means comparing it, which costs more than looking for an alias among a few.
    few = len(leaves) <= _FEW_LEAVES and result is not None
    pairs = enumerate(zip(copies, leaves, strict=False))
    written = [i for i, (x, y) in pairs if (not few or is_traced(x) or share_memory(leaves, [i])) and is_written(x, y)]
    if written and result is None:
        _refuse_lost_write(transform)
    if share_memory(leaves, written):
        if any(map(is_traced, [*leaves, *map(innermost, tree.leaves(result))])):
            warn_of_sharing(transform)
        elif not _agree(result, call_with_sharing(f, originals)):
            raise TracingError(f"{_SHARING.format(transform)}, which changes the result. {_COPY}")
