"""Places that hold state, and `Watch`, which tells quickly whether any of a set of them has changed."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from funcgrad.core.constants import COPY_LIMIT, fingerprint
from funcgrad.core.graph import hashable
from funcgrad.watching.bytecode import READ, Item, Use

Key: TypeAlias = tuple[int, Hashable]  # the id of a place's owner, and a name within that
THIS_RUN = "this run"  # the name, in a `Key`, of a place that is checked during the run but not on later calls

ABSENT, _UNREAD = object(), object()
# What reading a place gives: one object, a list of objects, or a summary that is compared by value.
OBJECT, OBJECTS, SUMMARY = range(3)
ATOMS = {int, float, complex, bool, str, bytes, type(None), np.float64, np.float32, np.int64, np.bool}


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) in ATOMS and type(a) is type(b) and hashable(a) == hashable(b))


def contents(x: np.ndarray) -> Hashable:
    """A summary of an array of numbers or bytes. A subclass's own methods are never called."""
    x = np.asarray(x)
    if x.nbytes <= COPY_LIMIT:
        return x.tobytes(), x.shape, x.dtype
    return fingerprint(x if x.dtype.kind in "biufc" else x.view(f"V{x.itemsize}")), x.dtype


class Place:
    """A variable, an attribute, an entry or the contents of a container, with the value that it was first seen with.

    `uses` are the mentions in the code that lead here, and `mode` is what they do.
    """

    __slots__ = ("before", "kind", "mode", "read", "uses")

    def __init__(self, read: Callable[[], Any], kind: int, before: Any) -> None:
        self.read, self.kind, self.before = read, kind, before
        self.mode = 0
        self.uses: set[Use] = set()

    def changed(self) -> bool:
        now = self.read()
        if self.kind == OBJECTS:
            return len(now) != len(self.before) or not all(map(_same, now, self.before))
        return now != self.before if self.kind == SUMMARY else not _same(now, self.before)


class Watch:
    """A set of places to check for changes. While all hold the identical objects, the check's loops run in C."""

    __slots__ = ("__weakref__", "_groups", "_objects", "_summaries", "places")

    def __init__(self, places: Mapping[Key, Place]) -> None:
        self.places = places
        watches.add(self)
        single, groups, summaries = ([p for p in places.values() if p.kind == kind] for kind in range(3))
        self._objects = [p.read for p in single], [p.before for p in single]
        self._groups = [p.read for p in groups], [len(p.before) for p in groups], _flat(p.before for p in groups)
        self._summaries = [p.read for p in summaries], [p.before for p in summaries]

    def lists(self) -> tuple[list[Any], ...]:
        """Those in which it keeps the objects that it has seen."""
        return self._objects[1], self._groups[2]

    def changed(self) -> bool:
        readers, before = self._objects
        identical = all(map(operator.is_, map(operator.call, readers), before))
        readers, lengths, before = self._groups
        if identical and readers:
            now = [*map(operator.call, readers)]
            identical = [*map(len, now)] == lengths and all(map(operator.is_, itertools.chain(*now), before))
        if not identical and any(p.changed() for p in self.places.values() if p.kind != SUMMARY):
            return True
        readers, before = self._summaries
        return bool(readers) and [*map(operator.call, readers)] != before


watches: weakref.WeakSet[Watch] = weakref.WeakSet()


def _flat(groups: Iterable[list[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(groups))


class Ledger(dict[Key, Place]):
    """The places that one run has touched."""

    def __init__(self) -> None:
        self._unhashed: list[Place] = []
        self._read_whole: set[int] = set()

    def note(self, key: Key, read: Callable[[], Any], kind: int, use: Use, mode: int = 0, later: bool = False) -> Place:
        """Record a use of a place. `later` defers a costly first read until a write may happen or `watch` runs."""
        place = self.get(key)
        if place is None:
            place = self[key] = Place(read, kind, _UNREAD if later else read())
            if later:
                self._unhashed.append(place)
        place.mode |= mode or use.mode
        place.uses.add(use)
        return place

    def entry(self, mapping: Any, key: Any, use: Use, mode: int = 0) -> Place:
        get = dict.get.__get__(mapping) if isinstance(mapping, dict) else mapping.get
        return self.note((id(mapping), Item(key)), functools.partial(get, key, ABSENT), OBJECT, use, mode)

    def read_whole(self, owner: Any) -> None:
        """Count every place of `owner` as read, whichever key it is recorded under."""
        self._read_whole.add(id(owner))

    def catch_up(self) -> None:
        while self._unhashed:
            place = self._unhashed.pop()
            place.before = place.read()

    def changes(self) -> dict[Key, Place]:
        return {key: place for key, place in self.items() if place.before is not _UNREAD and place.changed()}

    def is_read(self, key: Key) -> bool:
        return bool(self[key].mode & READ) or key[0] in self._read_whole

    def watch(self, ignored: Container[Key] = ()) -> Watch:
        """A `Watch` on the places that were read, which the result may depend on."""
        self.catch_up()
        read = ((key, place) for key, place in self.items() if place.mode & READ and key[1] != THIS_RUN)
        return Watch({key: place for key, place in read if key not in ignored})
