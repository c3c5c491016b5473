"""Running primitives on device arrays, with NumPy's results.

Inside a transform a device array is wrapped in a tracer of the lowest level. The engine treats it as it does
a staged value, which it never looks into, so every operation on it comes here.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from funcgrad.core.constants import compact
from funcgrad.core.errors import TracingError
from funcgrad.core.nans import check_result, watching_nans
from funcgrad.core.placement import trusting_constants
from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import Trace, Tracer, is_traced, tracer_of_type
from funcgrad.core.types import Array, ArrayType, Params
from funcgrad.devices.mixing import refuse_host_data
from funcgrad.ops import casts
from funcgrad.ops.families import types_of

_REPAIR = "Wrap a function of the device's with @fg.primitive and give it a VJP, or move the data to the host."


class _Device(Trace):
    keeps_values = False

    def __init__(self) -> None:
        super().__init__("a transform of device arrays")
        self.level = -2  # under every other trace

    def example(self, tracer: Tracer) -> Array:
        return tracer

    def process(self, primitive: Primitive, args: Sequence[Array], params: Params) -> Any:
        like = next(x.value for x in args if is_traced(x))
        for i, x in enumerate(args):
            if type(x) is np.ndarray:
                what = "a constant" if primitive is casts.attach else f"operand {i} of {primitive.label(params)}"
                refuse_host_data(x, what)
        with device_of(like):
            return self._run(primitive, args, params, like)

    def _run(self, primitive: Primitive, args: Sequence[Array], params: Params, like: Any) -> Any:
        if primitive.nests:
            with trusting_constants():
                return _moved(primitive.forward(*_moved(args, like), **params), like)
        if primitive.pointwise:
            out = _pointwise(primitive, args, params, like)
        elif primitive.on_device:
            out = primitive.on_device(*(_sent(x, like) for x in args), **params)
        else:
            raise TracingError(f"{primitive.name} does not run on device arrays. {_REPAIR}")
        if watching_nans.get():
            check_result(primitive.name, [x.value if is_traced(x) else x for x in args], out)
        return [*map(wrapped, out)] if primitive.multiple else wrapped(out, weak=primitive is casts.weaken)


DEVICE = _Device()


def device_of(x: Any) -> AbstractContextManager[Any]:
    """Makes the GPU that holds `x` the current one, where CuPy computes and puts every new array, even a copy."""
    device = getattr(x, "device", None)
    return device if isinstance(device, AbstractContextManager) else nullcontext()


def on_same_device(x: Any, y: Any) -> bool:
    return getattr(x, "device", None) == getattr(y, "device", None)


def wrapped(x: Any, weak: bool = False) -> Tracer:
    """A reduction gives a 0-d array on a device, whose tracer acts as NumPy's scalar does."""
    return tracer_of_type(DEVICE, x, None, ArrayType(x.shape, x.dtype, weak))


def _moved(values: Sequence[Array], like: Any) -> list[Array]:
    """Integer scalars stay on the host, where a loop can count without waiting for the device."""
    stay = (is_traced(x) or not (np.ndim(x) or isinstance(x, np.inexact)) for x in values)
    return [x if flag else wrapped(_sent(x, like)) for x, flag in zip(values, stay, strict=True)]


def _sent(x: Array, like: Any) -> Any:
    """An operand on the device of `like`, which is current. Only the distinct entries of a broadcast are sent."""
    if is_traced(x):
        return x.value if on_same_device(x.value, like) else x.value.copy()
    entries = compact(x := np.asarray(x))
    sent = np.asarray(entries, like=like)
    return sent if entries is x else np.broadcast_to(sent, x.shape)


def _pointwise(primitive: Primitive, args: Sequence[Array], params: Params, like: Any) -> Any:
    """NumPy chooses the dtypes, since a device knows nothing of Python's weak scalars and may promote otherwise."""
    forward, args = primitive.on_device or primitive.forward, casts.without_long_ints(primitive, args, params)
    *dtypes, result = primitive.operand_dtypes(*types_of(args), **params)  # type: ignore[misc]
    values = []
    for x, dtype in zip(args, dtypes, strict=True):
        if not is_traced(x) and np.ndim(x) == 0:
            x = casts.cast(x, dtype)[()]
            values.append(x if isinstance(forward, np.ufunc) else _sent(x, like))  # a kernel takes scalars as they are
        else:
            x = _sent(x, like)
            values.append((x if dtype.kind in "cb" else x.real).astype(dtype, copy=False))
    try:
        return forward(*values, **params).astype(result, copy=False)
    except TypeError as error:  # NumPy has accepted these dtypes, so the device lacks the function or this loop of it
        raise TracingError(
            f"{primitive.name.removeprefix('special_')} does not run on device arrays of dtype {dtypes[-1]}, and the "
            f"function or its derivative needs it. {_REPAIR}"
        ) from error
