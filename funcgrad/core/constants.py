"""Protecting plain arrays that a transform reads again later from writes that the user makes in between."""

from collections.abc import Hashable

import numpy as np
from xxhash import xxh3_128_intdigest

from funcgrad.core.errors import OverwriteError, Source, user_source
from funcgrad.core.tracer import snapshot
from funcgrad.core.types import Array

COPY_LIMIT = 64 * 1024  # bytes


def is_read_only(x: np.ndarray) -> bool:
    """Whether `x` and whatever owns its memory are all read-only."""
    owner: object = x
    while isinstance(owner, np.ndarray):
        if owner.flags.writeable:
            return False
        owner = owner.base
    return owner is None or isinstance(owner, bytes)


def compact(x: np.ndarray) -> np.ndarray:
    """`x` with each broadcast axis cut to length 1."""
    return x[tuple(slice(None if stride else 1) for stride in x.strides)] if 0 in x.strides else x


def fingerprint(x: np.ndarray) -> Hashable:
    """A key that two arrays share only if their contents are the same."""
    entries = compact(x)
    transposed = entries.flags.f_contiguous
    digest = xxh3_128_intdigest(np.ascontiguousarray(entries.T if transposed else entries).data)
    return digest, transposed, entries.shape, x.shape, x.dtype


class Keeper:
    """Copies a small array, once for each distinct content, and hashes a large one so that `verify` can detect a write.

    With `lasting`, large arrays are copied too, for a result that outlives the call.
    """

    __slots__ = ("copies", "lasting", "watched")

    def __init__(self, lasting: bool = False) -> None:
        self.lasting = lasting
        self.copies: dict[Hashable, np.ndarray] = {}
        self.watched: dict[Hashable, tuple[np.ndarray, Hashable, Source | None]] = {}

    def keep(self, x: Array) -> Array:
        if type(x) is not np.ndarray:
            return snapshot(x)
        if is_read_only(x):
            return x
        key = fingerprint(x)
        if x.nbytes > COPY_LIMIT and not self.lasting:
            place = key, x.__array_interface__["data"][0], x.strides
            if place not in self.watched:
                self.watched[place] = x.view(), key, user_source()
            return self.watched[place][0]
        if key not in self.copies:
            entries = compact(x)
            self.copies[key] = x.copy("K") if entries is x else np.broadcast_to(entries.copy(), x.shape)
        return self.copies[key]

    def verify(self) -> None:
        """Raise if a watched array has changed since its use."""
        for x, key, source in self.watched.values():
            if fingerprint(x) != key:
                raise OverwriteError(
                    f"a plain array of shape {x.shape} was overwritten after this line had used it, and the result "
                    "still needs its earlier contents. Use a .copy() of it on this line.",
                    source,
                )
