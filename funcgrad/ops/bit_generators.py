"""The state of one of NumPy's bit generators, as an array of words."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

WORD = np.dtype(np.uint64)
_WIDE = "PCG64", "PCG64DXSM"  # their words are the state and the increment, low half first, and then a spare 32 bits
_KINDS = *_WIDE, "MT19937", "Philox", "SFC64"
_LOW = 2**64 - 1


def kind_of(bits: Any) -> str | None:
    """The name of a bit generator's class, if its state can be packed."""
    name = type(bits).__name__
    return name if name in _KINDS and type(bits) is getattr(np.random, name) else None


def _fields(state: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    for name, value in state.items():
        if type(value) is dict:
            yield from _fields(value)
        elif type(value) is not str:
            yield state, name


def packed(bits: Any) -> np.ndarray:
    state = bits.state
    if state["bit_generator"] in _WIDE:
        now, step = state["state"]["state"], state["state"]["inc"]
        return np.array([now & _LOW, now >> 64, step & _LOW, step >> 64, state["has_uint32"], state["uinteger"]], WORD)
    return np.concatenate([np.array(holder[name], WORD, ndmin=1) for holder, name in _fields(state)])


def restore(bits: Any, words: np.ndarray) -> None:
    if (kind := type(bits).__name__) in _WIDE:
        a, b, c, d, has_spare, spare = words.tolist()
        inner = {"state": a | b << 64, "inc": c | d << 64}
        bits.state = {"bit_generator": kind, "state": inner, "has_uint32": has_spare, "uinteger": spare}
        return
    state, start = bits.state, 0
    for holder, name in _fields(state):
        old = holder[name]
        part, start = words[start : start + np.size(old)], start + np.size(old)
        holder[name] = part.astype(old.dtype) if type(old) is np.ndarray else int(part[0])
    bits.state = state


@functools.cache
def spares(kind: str) -> list[Any]:
    """Idle generators of this kind, since seeding a new one takes far longer than a draw."""
    return []


def generator_at(kind: str, words: np.ndarray) -> Any:
    try:
        generator = spares(kind).pop()
    except IndexError:
        generator = np.random.Generator(getattr(np.random, kind)(0))
    restore(generator.bit_generator, words)
    return generator
