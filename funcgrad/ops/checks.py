"""Checks that are made when the program runs, so that staged and batched code can raise too."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from funcgrad.core.errors import FuncgradError, Source
from funcgrad.core.lowering import Emitter, Lazy
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array
from funcgrad.ops.families import batch_size, with_batch


def _require(x: Array, ok: Array, *, error: type[FuncgradError], message: str, source: Source | None) -> Array:
    if not np.all(ok):
        raise error(message, source)
    return x


def _batch(batched: Sequence[bool], x: Array, ok: Array, **params: Any) -> Array:
    return require(with_batch(x, batched[0], batch_size(batched, (x, ok))), ok, **params)


def _lower(e: Emitter, x: Lazy, ok: Lazy, **params: Any) -> Lazy:
    e.require(ok, lambda: _require(None, False, **params), params["message"])
    return x


# It returns `x` so that the check stays in any graph that uses `x`.
require: Primitive = Primitive(
    "require",
    _require,
    shape=lambda x, ok, **params: x,
    linearize=lambda wanted, keep, x, ok, **params: (require(x, ok, **params), lambda g: (g,)),
    jvp=lambda tangents, x, ok, **params: (require(x, ok, **params), tangents[0]),
    batch=_batch,
    lower=_lower,
    on_device=_require,
)


def _effect(name: str, forward: Callable[..., Any], batch: Callable[..., Any], lower: Callable[..., Any]) -> Primitive:
    """A check without results. It is never dropped or moved, and a backward pass does not repeat it."""
    return Primitive(
        name,
        lambda *args, **params: forward(*args, **params) or [],
        shape=lambda *types, **params: [],
        batch=lambda *args, **params: (batch(*args, **params) or [], []),
        vjps=(),
        lower=lambda *args, **params: lower(*args, **params) or [],
        on_device=lambda *args, **params: forward(*args, **params) or [],
        multiple=True,
        effect=True,
    )


def _check_index(i: Array, *, size: int) -> None:
    if np.any((i < -size) | (i >= size)):
        raise IndexError(f"an index is out of bounds for an axis with size {size}")


check_index: Primitive = _effect(
    "check.index",
    _check_index,
    lambda batched, i, size: check_index(i, size=size),
    lambda e, i, size: e.check_index(i, size),
)


def _fail(reached: Array, *values: Array, error: Callable[..., BaseException]) -> None:
    if reached:
        raise error(*values)


def _fail_batch(batched: Sequence[bool], *args: Array, error: Callable[..., BaseException]) -> None:
    """A batched branch sees only the values of examples that take it, so the first example will do."""
    if batch_size(batched, args):
        fail(*(x[0] if flag else x for x, flag in zip(args, batched, strict=True)), error=error)


# Raises `error(*values)` if its first operand is true.
fail: Primitive = _effect(
    "check.fail",
    _fail,
    _fail_batch,
    lambda e, reached, *values, error: e.require(
        e.expand(np.logical_not, reached), lambda *values: _fail(True, *values, error=error), str(error), values
    ),
)
