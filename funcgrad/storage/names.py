"""The name that each leaf of a tree has in a file."""

from typing import Any

from optree import NamedTupleEntry

from funcgrad.core.errors import ArgumentError
from funcgrad.core.tree import TreeDef

_RESERVED = "__metadata__"  # by safetensors


def _quoted(key: Any) -> str:
    if isinstance(key, str):
        return str(key) if key.isidentifier() and key != _RESERVED else repr(str(key))
    return str(key) if type(key) is int else f"[{key!r}]"


def leaf_names(treedef: TreeDef) -> list[str]:
    """Dotted paths, as in PyTorch. If two would be alike, every key that could be misread is quoted."""
    static = dict(treedef.statics)
    routes = [route for i, route in enumerate(treedef.spec.accessors()) if i not in static]
    paths = [[step.field if isinstance(step, NamedTupleEntry) else step.entry for step in route] for route in routes]
    for spell in (str, _quoted):
        names = [".".join(map(spell, path)) for path in paths]
        if len({*names, _RESERVED}) > len(names):
            return names
    raise ArgumentError("two keys of this tree print alike, so a file cannot tell them apart. Use strings as keys.")
