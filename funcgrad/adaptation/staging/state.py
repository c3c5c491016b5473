"""The Python state that a staged block changes: variables, attributes and items, and the trees of numbers in them."""

import copyreg
from types import CellType
from typing import Any, NamedTuple

import attrs
import numpy as np

from funcgrad.adaptation.syntax import OURS
from funcgrad.core import tree
from funcgrad.core.journal import Unstageable
from funcgrad.core.tracer import ArrayTracer, Tracer, is_traced, snapshot
from funcgrad.core.types import PYTHON_DTYPES, Array, ArrayType, type_of
from funcgrad.numpy.arrays import untraced, views
from funcgrad.numpy.arrays.array_likes import is_lazy
from funcgrad.ops.casts import cast, weaken
from funcgrad.ops.families import common_dtype
from funcgrad.ops.reuse import other_references

UNBOUND: Any = type("Unbound", (), {"__repr__": lambda self: "not set"})()


class Partial(NamedTuple):
    """The value of a variable that is set only if the traced flag `defined` holds."""

    value: Any
    defined: Array
    name: str


def entries(holder: Any) -> dict[Any, Any]:
    """What a cell, a list, a dict or another object holds, by key."""
    if type(holder) is CellType:
        try:
            return {None: holder.cell_contents}
        except ValueError:
            return {}
    if isinstance(holder, list | dict):
        return dict(enumerate(holder) if isinstance(holder, list) else holder.items())
    slots = (name for name in copyreg._slotnames(type(holder)) if hasattr(holder, name))  # type: ignore[attr-defined]
    return {**getattr(holder, "__dict__", {}), **{name: getattr(holder, name) for name in slots}}


def put(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, list) and (value is UNBOUND or key == len(holder)):  # it shrinks or grows at its end
        return holder.__setitem__(slice(key, None), [] if value is UNBOUND else [value])
    if isinstance(holder, list | dict):
        return holder.__delitem__(key) if value is UNBOUND else holder.__setitem__(key, value)
    key = "cell_contents" if type(holder) is CellType else key
    if key in getattr(holder, "__dict__", ()):
        return put(vars(holder), key, value)
    return object.__delattr__(holder, key) if value is UNBOUND else object.__setattr__(holder, key, value)


class Record:
    """A holder of state, with what it held before a block."""

    def __init__(self, holder: Any, name: str = "") -> None:
        self.holder, self.name, self.before = holder, name, entries(holder)

    def changes(self) -> dict[Any, Any]:
        now = entries(self.holder)
        keys = (key for key in {**self.before, **now} if now.get(key, UNBOUND) is not self.before.get(key, UNBOUND))
        return {key: now.get(key, UNBOUND) for key in keys}

    def is_reordered(self) -> bool:
        """Whether a dict's keys, where they have stayed, are in another order."""
        if not isinstance(holder := self.holder, dict):
            return False
        return [key for key in holder if key in self.before] != [key for key in self.before if key in holder]

    def undo(self) -> None:
        if isinstance(self.holder, list):
            self.holder[:] = self.before.values()
        for key in self.changes():
            put(self.holder, key, self.before.get(key, UNBOUND))
        for key in self.before if self.is_reordered() else ():
            self.holder[key] = self.holder.pop(key)

    def is_garbage(self) -> bool:
        """After `undo`, this tells a holder that the block made itself."""
        return not other_references(self, "holder")

    def describe(self, key: Any) -> str:
        if type(self.holder) is CellType:
            return f"`{self.name}`" if not self.name.startswith(OURS) else "the result"
        kind = type(self.holder).__name__
        return f"item {key!r} of a {kind}" if isinstance(self.holder, list | dict) else f"`{kind}.{key}`"


def is_number(x: Any) -> bool:
    numeric = (type(x) is np.ndarray or isinstance(x, np.generic)) and x.dtype.kind in "biufc"
    return numeric or type(x) in PYTHON_DTYPES or isinstance(x, Tracer)


def root_of(x: Any) -> Any:
    """The handle or the plain array that owns an array's memory. A scalar has none."""
    if untraced.is_untraced(x):
        return untraced.root_of(x)
    if type(x) is ArrayTracer:
        return x.link.root if x.link else x
    while type(x) is np.ndarray and type(x.base) is np.ndarray:
        x = x.base
    return x if type(x) is np.ndarray else None


class Kind(NamedTuple):
    """A number's type, and whether it is an array, as one with no axes may be."""

    of: ArrayType
    is_array: bool

    def joined(self, other: "Kind") -> "Kind | None":
        """The kind that can stand for both. Only a Python number or an integer may take on another dtype."""
        a, b, dtype = self.of, other.of, common_dtype(self.of, other.of)
        yields = (x.dtype == dtype or x.weak or (x.dtype.kind in "biu" and not self.is_array) for x in (a, b))
        if a.shape != b.shape or self.is_array != other.is_array or not all(yields):
            return None
        return Kind(ArrayType(a.shape, dtype, a.weak and b.weak), self.is_array)

    def dressed(self, x: Array) -> Array:
        """A result of a primitive, as a value of this kind."""
        return weaken(x) if self.of.weak else views.as_array(x) if self.is_array else x

    def zeros(self) -> Array:
        return np.broadcast_to(np.zeros((), self.of.dtype), self.of.shape)[()]

    def converted(self, x: Array) -> Array:
        return cast(x, self.of.dtype)


def kind_of(x: Any) -> Kind:
    return Kind(type_of(x)._replace(weak=True) if type(x) is bool else type_of(x), root_of(x) is not None)


def value_of(x: Any) -> Array:
    """A number as an operand that later writes do not reach."""
    return untraced.as_constant(x) if untraced.is_untraced(x) else snapshot(x) if is_traced(x) else x


@attrs.define(eq=False)
class Flattened:
    """A value as numbers, and the rest. Its last number is the flag that says whether it is set."""

    treedef: tree.TreeDef | None  # None if it is not set at all
    others: dict[int, Any]  # the leaves that are not numbers, by position
    numbers: list[Any]
    kinds: list[Kind]
    roots: list[Any]
    containers: list[Any]  # the mutable ones within it

    @classmethod
    def of(cls, value: Any) -> "Flattened":
        value, defined = value[:2] if type(value) is Partial else (value, value is not UNBOUND)
        containers = []

        def is_leaf(x: Any) -> bool:
            if is_lazy(x):
                return True
            if not is_number(x) and not isinstance(x, tuple) and x is not None:
                containers.append(x)
            return is_number(x) or isinstance(x, str | bytes) or callable(x)

        leaves, treedef = ([], None) if value is UNBOUND else tree.flatten(value, is_leaf)
        leaves = [x.__funcgrad_carried__() if is_lazy(x) else x for x in leaves]
        others = {i: x for i, x in enumerate(leaves) if not is_number(x)}
        numbers = [*filter(is_number, leaves), defined]
        containers = [x for x in containers if not any(x is leaf for leaf in others.values())]
        return cls(treedef, others, numbers, [*map(kind_of, numbers)], [*map(root_of, numbers)], containers)

    def rebuilt(self, numbers: list[Any], name: str) -> Any:
        *numbers, defined = numbers
        if self.treedef is None:
            return UNBOUND
        remaining = iter(numbers)
        leaves = [self.others[i] if i in self.others else next(remaining) for i in range(self.treedef.num_leaves)]
        value = tree.unflatten(self.treedef, leaves)
        return value if defined is True else Partial(value, defined, name)

    def unset(self) -> "Flattened":
        """A stand-in with the same types, for where the variable is not set."""
        zeros = [kind.zeros() for kind in self.kinds[:-1]]
        return Flattened(self.treedef, self.others, [*zeros, False], self.kinds, [None] * len(self.kinds), [])

    def __str__(self) -> str:
        labels = [_Label(kind.of) for kind in self.kinds[:-1]]
        return f"{self.rebuilt([*labels, True], '')!r:.60}"


class _Label(NamedTuple):
    of: ArrayType

    def __repr__(self) -> str:
        return str(self.of)


def aligned(
    a: Flattened, b: Flattened, record: Record, key: Any, where: str
) -> tuple[Flattened, Flattened, list[Kind]]:
    """Two values that one place may hold, with the same structure, and the kinds that can stand for both."""
    if type(record.holder) is CellType:
        a, b = b.unset() if a.treedef is None else a, a.unset() if b.treedef is None else b
    same = a.treedef == b.treedef and a.others.keys() == b.others.keys()
    if same and all(
        x is y or (type(x) is type(y) is str and x == y)
        for x, y in zip(*(z.others.values() for z in (a, b)), strict=True)
    ):
        kinds = [*map(Kind.joined, a.kinds, b.kinds)]
        if None not in kinds:
            return a, b, kinds  # type: ignore[return-value]
    raise Unstageable(f"{record.describe(key)} {where.format(a, b)}")


def is_same_constant(a: Any, b: Any) -> bool:
    return type(a) is type(b) and type(a) in PYTHON_DTYPES and repr(a) == repr(b)
