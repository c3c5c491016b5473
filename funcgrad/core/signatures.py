"""Cache keys for trees. They include what a function can see but `==` on structures ignores, such as a dict's order."""

import collections
from collections.abc import Hashable, Iterator
from typing import Any

import attrs
import numpy as np
import optree

from funcgrad.core import tree
from funcgrad.core.tracer import TRACER_TYPES
from funcgrad.core.tree import TreeDef
from funcgrad.core.types import Tree

_SIMPLE = {str, int, bool, bytes, type(None)}  # equal values of one of these types are the same value
_MAPPINGS = {dict, collections.OrderedDict, collections.defaultdict}
_UNREMARKABLE = TRACER_TYPES | {np.ndarray, np.float64, np.float32, float, int, bool, str, type(None), tuple, list}
_NUMBERS = int, float, complex
_TEXT = {str}
_MAX_DEPTH = 8


def inner_types(x: Any, depth: int = _MAX_DEPTH) -> Hashable:
    """The types within a static value, and the signs of its zeros, since `(2,) == (2.0,)` and `0.0 == -0.0`."""
    kind: Any = type(x)
    if kind in _SIMPLE or kind.__eq__ is object.__eq__ or not depth:
        return kind
    if isinstance(x, float | complex | np.inexact):
        return kind, x == 0 and repr(x)
    if kind is range:
        return kind, x.start, x.stop, x.step
    if isinstance(x, frozenset):
        return kind, frozenset((item, inner_types(item, depth - 1)) for item in x)
    if isinstance(x, tuple | list):
        parts: Any = x
    elif attrs.has(kind):
        parts = attrs.astuple(x, recurse=False)
    else:
        slots = {name: getattr(x, name, None) for name in getattr(kind, "__slots__", ()) if name[:2] != "__"}
        parts = (x if isinstance(x, dict) else {**slots, **getattr(x, "__dict__", {})}).values()
    if _SIMPLE.issuperset(kinds := tuple(map(type, parts))):
        return kind, kinds
    return kind, *(inner_types(part, depth - 1) for part in parts)


def _details(nodes: list[Any]) -> Iterator[Hashable]:
    for x in nodes:
        kind: Any = type(x)
        if kind in _MAPPINGS:
            yield tuple(x) if _TEXT.issuperset(map(type, x)) else (*x, inner_types(tuple(x)))
        elif kind in tree.static_parts:
            yield inner_types(tree.static_parts[kind](x))
        elif kind not in _UNREMARKABLE and not issubclass(kind, np.ndarray):
            yield kind


def signature(value: Tree) -> tuple[list[Any], Hashable]:
    """A tree's leaves as `optree` finds them, strings and callables included, and a key for the rest of the tree.

    Unlike a `TreeDef`, the key has the order of each dict, and the types of keys and static values.
    """
    nodes: list[Any] = []
    leaves, spec = optree.tree_flatten(value, nodes.append, namespace=tree.NAMESPACE)  # type: ignore[arg-type]
    return leaves, spec if _UNREMARKABLE.issuperset(map(type, nodes)) else (spec, *_details(nodes))


def key_orders(value: Tree) -> list[list[Any]]:
    nodes: list[Any] = []
    optree.tree_flatten(value, nodes.append, namespace=tree.NAMESPACE)  # type: ignore[arg-type]
    return [list(x) for x in nodes if type(x) in _MAPPINGS]


def with_static_numbers(leaves: list[Any], treedef: TreeDef) -> tuple[list[Any], TreeDef]:
    """Move the leaves whose class derives from a Python number's, such as an `IntEnum`'s, into the structure."""
    if _UNREMARKABLE.issuperset(map(type, leaves)) or not any(map(_has_own_class, leaves)):
        return leaves, treedef
    statics = dict(treedef.statics)
    positions = (i for i in range(treedef.spec.num_leaves) if i not in statics)
    statics |= {i: x for i, x in zip(positions, leaves, strict=True) if _has_own_class(x)}
    return [x for x in leaves if not _has_own_class(x)], treedef._replace(statics=tuple(sorted(statics.items())))


def _has_own_class(x: Any) -> bool:
    return issubclass(kind := type(x), _NUMBERS) and kind not in _NUMBERS and not issubclass(kind, np.generic)
