"""Loops and branches whose results are pandas objects. One graph serves every step, so their labels must agree."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from funcgrad.core.errors import FuncgradWarning, ShapeError, warn
from funcgrad.core.tracer import example_of
from funcgrad.core.types import Array
from funcgrad.ops.casts import cast

LeafLabels: TypeAlias = tuple[tuple[int, Any], ...]  # as in `TreeDef.labels`


def _agree(first: LeafLabels, second: LeafLabels) -> bool:
    a, b = dict(first), dict(second)
    return a.keys() == b.keys() and all(a[leaf].same_axes(b[leaf]) for leaf in a)


def _run(body: Any, args: Sequence[Array]) -> list[Array]:
    """A body's results for the examples of its arguments, or none if one of those is not known."""
    examples = [example_of(x) for x in (*body.consts, *args)]
    if len(examples) != len(body.graph.inputs) or any(x is None for x in examples):
        return []
    with np.errstate(all="ignore"):
        return body.graph(*map(cast, examples, (of.dtype for of in body.graph.in_types)))


def with_carried_labels(
    name: str, body: Any, given: LeafLabels, carries: int, restage: Callable[[LeafLabels], Any], first: Sequence[Array]
) -> Any:
    """The body for a carry with the labels that a step leaves it, provided that the `first` step does not mind."""
    for _ in range(carries + 1):  # a step may hand labels on from one leaf to the next
        returned = tuple((leaf, labels) for leaf, labels in body.out_def.labels if leaf < carries)
        if _agree(given, returned):
            return body
        before, body, given = body, restage(returned), returned
        pairs = zip(_run(before, first), _run(body, first), strict=False)
        if not all(np.shape(a) == np.shape(b) and np.allclose(a, b, atol=0, equal_nan=True) for a, b in pairs):
            break
    raise ShapeError(
        f"{name}: the body changes the pandas labels of the carry, and its result depends on them. Start from a carry "
        "with the labels that the body returns, or start from an array and return .to_numpy()."
    )


def with_shared_labels(name: str, *branches: Any) -> list[Any]:
    """The branches, whose results lose any labels that only some of them have."""
    first, *others = each = [dict(body.out_def.labels) for body in branches]
    shared = tuple((i, x) for i, x in first.items() if all(i in other and x.same_axes(other[i]) for other in others))
    if any(len(labels) != len(shared) for labels in each):
        warn(
            FuncgradWarning,
            f"{name}: the branches return pandas objects with different labels, or only one returns such an object, so "
            "the result is a bare array. Give each the same labels, or return .to_numpy() from each.",
        )
    return [body._replace(out_def=body.out_def._replace(labels=shared)) for body in branches]
