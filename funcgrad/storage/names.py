"""The name that each leaf of a tree has in a file."""

from collections.abc import Sequence
from typing import Any

from funcgrad.core.errors import ArgumentError

_RESERVED = "__metadata__"  # by safetensors


def _quoted(key: Any) -> str:
    if isinstance(key, str):
        return str(key) if key.isidentifier() and key != _RESERVED else repr(str(key))
    return str(key) if type(key) is int else f"[{key!r}]"


def leaf_names(paths: Sequence[tuple[Any, ...]]) -> list[str]:
    """Dotted paths, as in PyTorch. If two would be alike, every key that could be misread is quoted."""
    for spell in (str, _quoted):
        names = [".".join(map(spell, path)) for path in paths]
        if len({*names, _RESERVED}) > len(names):
            return names
    raise ArgumentError("two keys of this tree print alike, so a file cannot tell them apart. Use strings as keys.")
