"""Staging a loop's body, repeatedly if need be, until the types of its carry reach a fixed point."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from funcgrad.control.bodies import Body, stage_body, summary, with_dtypes
from funcgrad.control.labels import with_carried_labels
from funcgrad.core import tree
from funcgrad.core.errors import ShapeError, TracingWarning, warn
from funcgrad.core.graph import Graph, Node, Var
from funcgrad.core.scopes import Setting
from funcgrad.core.signatures import key_orders
from funcgrad.core.tree import TreeDef
from funcgrad.core.types import Array, ArrayType, Tree
from funcgrad.ops.casts import astype, cast
from funcgrad.ops.families import common_dtype, types_of
from funcgrad.transforms import effects
from funcgrad.transforms.boundary import flatten_arrays
from funcgrad.transforms.numbering import Numbering

_PYTHON_BOOL = ArrayType((), np.dtype(bool), weak=True)


class _TypeMemo:
    """A memo of the carry types that an inner loop settled on when the enclosing loop was staged before.

    Without it, each level of a nest would stage the next one twice, which takes time exponential in the depth.
    """

    def __init__(self) -> None:
        self.types: dict[Hashable, list[ArrayType]] = {}  # the initial carry's types -> the settled types
        self.bodies: set[Hashable] = set()  # the initial types and all types in the body, to validate a hit
        self._inner: dict[int, _TypeMemo] = collections.defaultdict(_TypeMemo)

    def inner(self) -> Iterator["_TypeMemo"]:
        """The memos of the loops in this loop's body, in the order that they are staged."""
        return map(self._inner.__getitem__, itertools.count())


_next_loops: ContextVar[Iterator[_TypeMemo] | None] = ContextVar("next_loops", default=None)


def _all_types(graph: Graph) -> tuple[ArrayType, ...]:
    return *graph.in_types, *(var.type for node in graph.nodes for var in node.outputs)


def stage_loop(
    name: str,
    step: Callable[..., Tree],
    args: tuple[Tree, ...],
    other_types: Sequence[ArrayType],
    examples: Callable[[], Sequence[Array]],
    pair: bool = False,
) -> tuple[Body, list[Array]]:
    """Stage `step(carry, ...)`, which returns the next carry, or with `pair` that and an output.

    `args` holds the first carry, then the other arguments for their structure. Returns the body and
    the first carry's leaves, cast to the types that every step keeps.
    """
    init, carry_def = flatten_arrays(args[0], f"{name}: the first carry")
    first, in_def = tuple(types_of(init)), tree.flatten(args)[1]
    siblings = _next_loops.get()
    memo = next(siblings) if siblings else _TypeMemo()

    def staged(types: Sequence[ArrayType], labels: Any = carry_def.labels, structure: TreeDef = in_def) -> Body:
        labelled = structure._replace(labels=labels)
        with Setting(_next_loops, memo.inner()):
            run = stage_body(name, step, labelled, [*types, *other_types], lambda: [*cast_init(types), *examples()])
        effects.warn_of_lost_counts(run)
        _check_structure(name, run.result.out_def, carry_def._replace(labels=()), pair)
        return run.result

    def cast_init(types: Sequence[ArrayType]) -> list[Array]:
        return [cast(x, of.dtype) for x, of in zip(init, types, strict=True)]

    def carried(types: Sequence[ArrayType], body: Body) -> list[ArrayType]:
        pairs = enumerate(zip(types, body.out_types, strict=False))
        return [_carried(old, new, name, carry_def, i) for i, (old, new) in pairs]

    def settle() -> tuple[Sequence[ArrayType], Body]:
        if types := memo.types.get(first):
            with contextlib.suppress(Exception):  # a real error recurs below; one caused by stale types does not
                if (first, *_all_types((body := staged(types)).graph)) in memo.bodies:
                    return types, body
        types = list(first)
        while True:
            settled = carried(types, body := staged(types))
            if not any(
                needs_restaging(old, new, body.graph.inputs, body.graph.nodes)
                for old, new in zip(types, settled, strict=True)
            ):
                break
            types = settled
        if siblings and types != list(first):
            memo.types[first] = types
            memo.bodies.add((first, *_all_types(body.graph)))
        return types, body

    types, body = settle()
    settled = carried(types, body)
    if carry_def.labels or body.out_def.labels:
        given = [*cast_init(settled), *examples()]
        body = with_carried_labels(name, body, carry_def.labels, len(init), lambda x: staged(types, x), given)
    elif len(init) > 1 and (later := _reordered(args, body.out_def, pair)):
        numbering = Numbering()
        if summary(numbering, body) != summary(numbering, staged(types, structure=later)):
            warn(
                TracingWarning,
                f"{name}: the body goes through a dict of the carry in order, and returns it in another order, which "
                "later steps do not see. Give the keys one order.",
            )
    return body._replace(graph=with_dtypes(body.graph, tuple(of.dtype for of in settled))), cast_init(settled)


def _returned_carry(out_def: TreeDef, pair: bool) -> Tree:
    out = tree.unflatten(out_def._replace(labels=()), [0] * out_def.num_leaves)
    return out[0] if pair else out


def _reordered(args: tuple[Tree, ...], out_def: TreeDef, pair: bool) -> TreeDef | None:
    """The structure of the second step's arguments, if the order of its dicts differs from the first step's."""
    if (orders := key_orders(args[0])) and orders != key_orders(carry := _returned_carry(out_def, pair)):
        return tree.flatten((carry, *args[1:]))[1]
    return None


def _check_structure(name: str, out_def: TreeDef, carry_def: TreeDef, pair: bool) -> None:
    out = tree.unflatten(out_def, [0] * out_def.num_leaves)
    if pair and not (isinstance(out, tuple | list) and len(out) == 2):
        returned = "one array" if out_def == tree.LEAF else out_def
        raise ShapeError(f"{name}: the body must return a pair (carry, y), but returns {returned}. Use None for no y.")
    actual = tree.flatten(out[0] if pair else out)[1]
    if actual != carry_def:
        raise ShapeError(
            f"{name}: the carry starts with the structure {carry_def}, but the body returns {actual}. Return the same "
            "containers. A Python bool counts as structure, so write np.True_ for one that changes."
        )


def _carried(old: ArrayType, new: ArrayType, name: str, carry_def: TreeDef, leaf: int) -> ArrayType:
    """The type of a carry that a step turns from `old` into `new`. A Python scalar takes on the other's dtype."""
    dtype = common_dtype(old, new)
    if old.shape != new.shape or any(of.dtype != dtype and not of.weak for of in (old, new)):
        raise ShapeError(
            f"{name}: {carry_def.name(leaf, 'the carry')} starts as {old}, but the body returns {new}. A carry must "
            f"keep its shape and dtype: start from np.zeros({new.shape}, np.{new.dtype}), or convert the result."
        )
    return ArrayType(old.shape, dtype, old.weak and new.weak)


def _counts_a_bool(node: Node) -> bool:
    return node.primitive is astype and node.inputs[0].type == _PYTHON_BOOL and node.params["dtype"].kind == "i"


def needs_restaging(old: ArrayType, new: ArrayType, inputs: Sequence[Var], nodes: Sequence[Node]) -> bool:
    """Whether a carry's change of type from `old` to `new` requires staging the body again.

    Changing a Python scalar to a NumPy one of the same dtype does only if the body has a narrower dtype, which would
    promote differently, or does arithmetic on Python bools, which add as integers.
    """
    if old == new or old.dtype != new.dtype:
        return old != new
    if any(map(_counts_a_bool, nodes)):
        return True
    dtypes = {var.type.dtype for var in (*inputs, *(var for node in nodes for var in node.outputs))}
    return any(
        dtype.kind != "b" and np.promote_types(dtype, old.dtype) != np.result_type(dtype, old.dtype.type().item())
        for dtype in dtypes
    )
