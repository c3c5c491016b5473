"""The conversions that would lose a derivative. Each raises, and says what to write instead."""

from typing import Any, NoReturn

from funcgrad.core import placement
from funcgrad.core.errors import ConversionError
from funcgrad.core.tracer import Tracer, innermost, is_traced

_OTHERWISE = "Wrap foreign code with @fg.primitive, or use fg.stop_gradient(x) for the value alone."
INTEGER_REPAIR = (
    "To index a plain table, write fg.numpy.take(table, i); for a slice, x[i + np.arange(n)]; for a range, "
    "fg.fori_loop. Transform fg.adapt(f) to index tables as they are."
)


def _refuse(x: Tracer, target: str, repair: str) -> NoReturn:
    if placement.is_wrapped(x):
        raise ConversionError(placement.handler.conversion_message(target))
    value = innermost(x)
    if x.dtype.kind in "biu" and is_traced(value):
        raise ConversionError(
            f"a traced integer or bool cannot become {target} under {value.owner.name}. {INTEGER_REPAIR}"
        )
    raise ConversionError(f"a traced value cannot become {target}, because {x.owner.name} would lose it. {repair}")


def _to_array(self: Tracer, *_: Any, **__: Any) -> NoReturn:
    _refuse(
        self,
        "a plain array",
        "np.array([...]), np.asarray, A.dot(x), SciPy's functions and writes into a plain array all do this. Transform "
        "fg.adapt(f), which follows them; or import funcgrad.numpy as np, and SciPy's functions from funcgrad.scipy; "
        f"or write np.stack([...]), A @ x and np.zeros_like(x, shape=...). {_OTHERWISE}",
    )


def _to_number(self: Tracer, *_: Any) -> NoReturn:
    _refuse(
        self,
        "a Python number",
        "float, item, tolist, math functions and writes into a plain array all do this. Transform fg.adapt(f), which "
        "follows them; or write np.exp(x) for math.exp(x), and make the array with funcgrad.numpy or "
        f"np.zeros_like(x, shape=...). {_OTHERWISE}",
    )


def to_key(self: Tracer) -> NoReturn:
    _refuse(
        self,
        "the key of a dict, a set or a cache",
        "An equal value can have another derivative. Call the function without its cache (f.__wrapped__ under "
        "functools.cache), or use fg.stop_gradient(x) as the key if no derivative should flow through the entry.",
    )


def _to_list(self: Tracer) -> NoReturn:
    """A function of its own, so that `fg.adapt` can tell it from `item`."""
    _to_number(self)


REFUSALS = {
    **dict.fromkeys(("__float__", "__complex__", "item"), _to_number),
    "__array__": _to_array,
    "tolist": _to_list,
}
