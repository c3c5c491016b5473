"""A check that is made when the program runs, so that staged and batched code can raise too."""

from collections.abc import Sequence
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
