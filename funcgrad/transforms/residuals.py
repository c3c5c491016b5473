"""Python objects that a forward pass keeps for its backward pass, where a graph can pass on only numbers."""

import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from funcgrad.core.types import Tree
from funcgrad.transforms.boundary import flatten_arrays

MAX_KEPT = 128


class Ticket(NamedTuple):
    """Stands in a graph for what a user's primitive saved. As a float, it shows a derivative through that."""

    number: Any


def is_numeric(saved: Tree) -> bool:
    """Whether a tree holds only arrays, and structure that is the same at every call, such as a module's function."""
    try:
        statics = flatten_arrays(saved, "the residuals")[1].statics
    except (TypeError, ValueError):
        return False
    return all(not callable(x) or _is_global(x) for _, x in statics)


def _is_global(f: Any) -> bool:
    return getattr(sys.modules.get(getattr(f, "__module__", "")), getattr(f, "__name__", ""), None) is f


class Shelf:
    """Objects by key, each kept until it has been taken as often as it was put. The last ones used stay too.

    A compiled forward pass cannot tell whether its backward pass will run. So the oldest objects make room, and whoever
    takes one must be able to make it again.
    """

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[Any, int]] = {}
        self._recent: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def put(self, key: Hashable, item: Any, limit: int = MAX_KEPT) -> None:
        with self._lock:
            self._kept[key] = item, self._kept.pop(key, (None, 0))[1] + 1
            _trim(self._kept, limit)

    def pop(self, key: Hashable) -> dict[Hashable, Any]:
        """Hand an object, if it is here, to a caller that can keep it."""
        with self._lock:
            return {key: self._kept.pop(key)[0]} if key in self._kept else {}

    def get(self, key: Hashable, make: Callable[[], Any], take: bool = False, room: int = 1) -> Any:
        """The object, or else a new one. It stays among the `room` last ones."""
        with self._lock:
            item, count = self._kept.get(key) or (self._recent.get(key), 0)
            if take and count > 1:
                self._kept[key] = item, count - 1
            elif take and count:
                del self._kept[key]
            self._recent.pop(key, None)
            _trim(self._recent, room - 1)  # first, so that the memory is free for a new one
        self._recent[key] = item = make() if item is None else item
        return item


def _trim(items: dict[Hashable, Any], size: int) -> None:
    for key in list(items)[: max(len(items) - size, 0)]:
        del items[key]
