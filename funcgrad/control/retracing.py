"""Telling the user, once, that a compiled function spends its time being compiled, or runs uncompiled."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from funcgrad.control.guards import REPAIR, Obstacle
from funcgrad.core.errors import CompileWarning, Source, user_source, warn
from funcgrad.core.types import ArrayType

MAX_PATHS = 16  # for one kind of arguments
_PATIENCE = 32  # traces

_SHAPES = "its arguments have new shapes or dtypes. Pad them to a few sizes, or call it without jit"
_STATICS = (
    "a static argument, or the structure of an argument, is new. Pass what varies as a number or an array that is "
    "not static, and make a function that is passed in only once"
)
_STALE = (
    "a global, closure cell, attribute or array that it can reach has changed. Pass what changes as an argument, "
    "or keep it out of the function's reach"
)


def too_many_paths(failures: Sequence[tuple[str | None, Source | None]]) -> Obstacle | None:
    """The obstacle that blames the guard which failed most often. It is None if no guard could be checked."""
    if not (counts := Counter(failure for failure in failures if failure[0])):
        return None
    use, source = counts.most_common(1)[0][0]
    return Obstacle(f"its calls take more than {MAX_PATHS} paths, which differ in {use}. {REPAIR}", source)


def _name(f: Callable[..., Any]) -> str:
    return getattr(f, "__name__", type(f).__name__)


class Retracing:
    """Counts one function's traces by their cause."""

    def __init__(self) -> None:
        self._causes: Counter[str] = Counter()
        self._structure: Hashable = None
        self._types: Sequence[ArrayType] = ()
        self._warned = self._warned_uncompiled = False

    def note_uncompiled(self, f: Callable[..., Any], obstacle: Obstacle) -> None:
        if not self._warned_uncompiled:
            warn(CompileWarning, f"jit runs {_name(f)} uncompiled, because {obstacle.reason}.", obstacle.source)
            self._warned_uncompiled = True

    def note(self, f: Callable[..., Any], structure: Hashable, types: Sequence[ArrayType]) -> None:
        self._causes[_STATICS if structure != self._structure else _SHAPES if types != self._types else _STALE] += 1
        self._structure, self._types = structure, types
        if self._causes.total() >= _PATIENCE and not self._warned:
            self._warned = True
            name, cause = _name(f), self._causes.most_common(1)[0][0]
            message = f"jit keeps compiling {name}: it has been traced {_PATIENCE} times, mostly because {cause}."
            warnings.warn_explicit(message, RuntimeWarning, *user_source() or ("<unknown>", 0))
