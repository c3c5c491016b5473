"""Trees of arrays: tuples, lists, dicts, named tuples, None, attrs classes and dataclasses.

Strings, callables, Python bools and fields marked `static()` belong to a tree's structure.
"""

import builtins
import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

import attrs
import numpy as np
import optree

from funcgrad.core.errors import ShapeError
from funcgrad.core.tracer import TRACER_TYPES
from funcgrad.core.types import Array, Tree

NAMESPACE = "funcgrad"
_set_field = object.__setattr__
_STATIC = "funcgrad.static"
_USUAL_LEAVES = TRACER_TYPES | {np.ndarray, np.float64, np.float32, float, int}

static_parts: dict[type, Callable[[Any], Any]] = {}  # by a node's class: the getter of its static data


class TreeDef(NamedTuple):
    """A tree without its leaves. `statics` holds the strings, callables and bools, by position.

    A transform treats a pandas object as one array leaf. `labels` holds its index and columns, by the leaf's position.
    """

    spec: optree.PyTreeSpec
    statics: tuple[tuple[int, Any], ...] = ()
    labels: tuple[tuple[int, Any], ...] = ()

    @property
    def num_leaves(self) -> int:
        return self.spec.num_leaves - len(self.statics)

    def paths(self) -> list[tuple[Any, ...]]:
        """Each leaf's keys, indices and field names, from the root."""
        static = dict(self.statics)
        return [path for i, path in enumerate(self.spec.paths()) if i not in static]

    def name(self, leaf: int, root: str) -> str:
        """A leaf as error messages call it, such as `argument 0 at layers.1.w`."""
        path = ".".join(str(key) for key in self.paths()[leaf])
        return f"{root} at {path}" if path else root

    def __repr__(self) -> str:
        return repr(unflatten(self, [_Star()] * self.num_leaves))


class _Star:
    def __repr__(self) -> str:
        return "*"


LEAF = TreeDef(optree.treespec_leaf())


def flatten(tree: Tree, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], TreeDef]:
    """A tree's leaves and its structure, as `(leaves, treedef)`. A branch for which `is_leaf` holds stays whole."""
    if type(tree) in _USUAL_LEAVES:
        return [tree], LEAF
    found, spec = optree.tree_flatten(tree, is_leaf, namespace=NAMESPACE)
    if _USUAL_LEAVES.issuperset(builtins.map(type, found)):
        return found, TreeDef(spec)
    unusual = {i: x for i, x in enumerate(found) if type(x) not in _USUAL_LEAVES and not (is_leaf and is_leaf(x))}
    records = {type(x) for x in unusual.values() if attrs.has(type(x)) or dataclasses.is_dataclass(type(x))}
    results = {type(x) for x in unusual.values() if _is_scipys_result(type(x))}
    if records or results:
        for record in records:
            _register_record(record)
        for result in results - records:
            _register_result(result)
        return flatten(tree, is_leaf)
    statics = {i: x for i, x in unusual.items() if isinstance(x, str | bytes | bool) or callable(x)}
    return [leaf for i, leaf in enumerate(found) if i not in statics], TreeDef(spec, tuple(statics.items()))


def unflatten(treedef: TreeDef, leaves: Iterable[Any]) -> Tree:
    """The tree with this structure and these leaves: the inverse of `flatten`. No class's `__init__` is run."""
    if treedef.statics or treedef.labels:
        leaves = list(leaves)
        for position, labels in treedef.labels:
            leaves[position] = labels.attach(leaves[position])
        for position, value in treedef.statics:
            leaves.insert(position, value)
    return treedef.spec.unflatten(leaves)


def leaves(tree: Tree, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """A tree's leaves, with dict keys in sorted order."""
    return flatten(tree, is_leaf)[0]


def leaves_like(treedef: TreeDef, tree: Tree, what: str, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """The leaves of a tree that must have the given structure."""
    found, actual = flatten(tree, is_leaf)
    if actual.spec != treedef.spec or [i for i, _ in actual.statics] != [i for i, _ in treedef.statics]:
        raise ShapeError(f"{what} must have the structure {treedef}, but has {actual}. Use the same containers.")
    return found


def map(f: Callable[..., Any], tree: Tree, *rest: Tree, is_leaf: Callable[[Any], bool] | None = None) -> Tree:
    """Apply `f` to the corresponding leaves of trees that have the same structure."""
    found, treedef = flatten(tree, is_leaf)
    others = [leaves_like(treedef, other, f"tree.map: tree {i}", is_leaf) for i, other in enumerate(rest, 1)]
    return unflatten(treedef, [f(*column) for column in zip(found, *others, strict=True)])


def spread_prefix(prefix: Tree, tree: Tree, what: str) -> list[Any]:
    """For each leaf of `tree`, the leaf (or None) of `prefix` whose branch contains it, as for `vmap`'s `in_axes`."""
    values, treedef = flatten(prefix, lambda x: x is None)
    try:
        branches = treedef.spec.flatten_up_to(tree)
    except ValueError:
        raise ShapeError(
            f"{what} is {prefix!r}, which does not fit the structure {flatten(tree)[1]}. Give one value for a whole "
            "branch, or the same containers."
        ) from None
    static = dict(treedef.statics)
    branches = [branch for i, branch in enumerate(branches) if i not in static]
    return [value for value, branch in zip(values, branches, strict=True) for _ in leaves(branch)]


def structural(treedef: TreeDef) -> list[Any]:
    """The objects in a tree's structure that a function can use: statics, static fields and the records' classes."""
    found = [value for _, value in treedef.statics]

    def note(kind: type, data: Any, children: Any) -> None:
        if kind not in (tuple, list, dict):
            found.extend((kind, data))

    treedef.spec.walk(range(treedef.spec.num_leaves), note)
    return found


def ravel(tree: Tree) -> tuple[Array, Callable[[Array], Tree]]:
    """All of a tree's entries as one vector, and the function that turns such a vector back: `(vector, unravel)`."""
    found, treedef = flatten(tree)
    pieces = [np.ravel(leaf) for leaf in found]
    layout = [(np.shape(leaf), piece.dtype) for leaf, piece in zip(found, pieces, strict=True)]
    bounds = np.cumsum([0, *(piece.size for piece in pieces)]).tolist()

    def unravel(vector: Array) -> Tree:
        if np.shape(vector) != (bounds[-1],):
            raise ShapeError(f"unravel needs a vector of shape ({bounds[-1]},), but got {np.shape(vector)}.")
        parts = np.split(vector, bounds[1:])
        fitted = (
            (part if dtype.kind == "c" else np.real(part)).astype(dtype).reshape(shape)[()]
            for part, (shape, dtype) in zip(parts, layout, strict=False)
        )
        return unflatten(treedef, fitted)

    return np.concatenate(pieces) if pieces else np.zeros(0), unravel


def register(
    cls: type, flatten: Callable[[Any], tuple[Iterable[Any], Hashable]], unflatten: Callable[[Any, Any], Any]
) -> None:
    """Make `cls` a tree: `flatten(obj) -> (children, static)`, and `unflatten(static, children) -> obj`."""
    with contextlib.suppress(ValueError):  # a later registration replaces an earlier or an automatic one
        optree.unregister_pytree_node(cls, namespace=NAMESPACE)
    optree.register_pytree_node(cls, flatten, unflatten, namespace=NAMESPACE)
    static_parts[cls] = lambda node: flatten(node)[1]


class _StaticField:
    """Acts as an attrs field when read from the class's dict, and as a dataclass field when read with `getattr`."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = {**options, "metadata": {**options.get("metadata", {}), _STATIC: True}}
        self._for_attrs = attrs.field(**self._renamed(default_factory="factory", compare="eq"))

    def _renamed(self, **names: str) -> dict[str, Any]:
        return {names.get(name, name): value for name, value in self._options.items()}

    def __get__(self, instance: object, owner: type) -> Any:
        return dataclasses.field(**self._renamed(factory="default_factory", eq="compare"))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._for_attrs, name)

    __class__ = property(lambda self: type(self._for_attrs))


def static(**options: Any) -> Any:
    """Mark a field of an attrs class or a dataclass as structure: `heads: int = fg.static(default=4)`."""
    return _StaticField(options)


def _register_record(cls: Any) -> None:
    fields = attrs.fields(cls) if attrs.has(cls) else dataclasses.fields(cls)
    static_names = tuple(field.name for field in fields if field.metadata.get(_STATIC))
    field_names = tuple(field.name for field in fields if not field.metadata.get(_STATIC))
    # A cached property must be computed again from the new leaves, or its derivative would be lost.
    cached = {name for name in dir(cls) if isinstance(getattr(cls, name, None), functools.cached_property)}
    known = {*static_names, *field_names, *cached, "__orig_class__"}

    plain: Any = field_names, (), ()

    def take_apart(record: Any) -> Any:
        extras = getattr(record, "__dict__", None)
        names, structure = field_names, plain
        if extras or static_names:
            names += tuple(sorted(extras.keys() - known)) if extras else ()
            statics = tuple(getattr(record, name) for name in static_names)
            structure = names, statics, tuple(type(x) for x in statics)  # 1, 1.0 and True trace differently
        return builtins.map(getattr, itertools.repeat(record), names, itertools.repeat(None)), structure, names

    def rebuild(structure: Any, children: Any) -> Any:
        record = object.__new__(cls)  # no `__init__`, so validators and converters never see a gradient
        any(builtins.map(_set_field, itertools.repeat(record), structure[0] + static_names, children + structure[1]))
        return record

    with contextlib.suppress(ValueError):  # another thread was first
        optree.register_pytree_node(cls, take_apart, rebuild, namespace=NAMESPACE)
        if static_names:
            static_parts[cls] = operator.attrgetter(*static_names)


def _is_scipys_result(cls: type) -> bool:
    """Whether this is an `OptimizeResult`, or one of the tuples with further attributes that `scipy.stats` returns."""
    if issubclass(cls, tuple):
        return hasattr(cls, "_extra_fields")
    return issubclass(cls, dict) and any(base.__name__ == "_RichResult" for base in cls.__mro__)


def _register_result(cls: Any) -> None:
    def take_apart(result: Any) -> Any:
        fields = result if isinstance(result, dict) else vars(result)
        fixed = {name: x for name, x in fields.items() if isinstance(x, np.dtype | ModuleType)}
        names, items = tuple(sorted(fields.keys() - fixed)), () if fields is result else tuple(result)
        return (*items, *(fields[name] for name in names)), (names, *fixed.items()), (*range(len(items)), *names)

    def rebuild(structure: Any, children: Any) -> Any:
        names, *fixed = structure
        count = len(children) - len(names)
        result = dict.__new__(cls) if issubclass(cls, dict) else tuple.__new__(cls, children[:count])
        fields = result if isinstance(result, dict) else vars(result)
        fields.update([*zip(names, children[count:], strict=True), *fixed])
        return result

    with contextlib.suppress(ValueError):  # another thread was first
        optree.register_pytree_node(cls, take_apart, rebuild, namespace=NAMESPACE)
