"""Operations that change a value's type or its derivative, and leave its entries alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from funcgrad.core.primitive import Primitive, Subscripts
from funcgrad.core.tracer import WeakTracer
from funcgrad.core.types import PYTHON_DTYPES, Array, ArrayType, Params, Shape, type_of
from funcgrad.ops.families import elementwise
from funcgrad.ops.masks import Derivative, Masked

_PYTHON_SCALARS = {WeakTracer, *PYTHON_DTYPES}


def _astype(x: Array, *, dtype: np.dtype) -> Array:
    if type(x) in PYTHON_DTYPES:
        return dtype.type(x if dtype.kind in "cb" else x.real)
    return (x if dtype.kind in "cb" else x.real).astype(dtype)


# The engines cast every derivative to its primal's dtype, which is all that these rules need.
astype = elementwise(
    _astype,
    lambda g, **_: g,
    name="astype",
    dtypes=lambda x, dtype: (dtype, dtype),
    lower=lambda m, x, dtype: x,
    on_device=lambda x, dtype: x,  # an elementwise operation's operands arrive cast
)

weaken: Primitive = Primitive(
    "weaken",
    lambda x: np.asarray(x).item(),
    shape=lambda x: ArrayType((), x.dtype, weak=True),
    batch=lambda batched, x: x,
    linearize=lambda wanted, keep, x: (weaken(x), lambda g: (g,)),
    jvp=lambda tangents, x: (weaken(x), tangents[0]),
    lower=lambda e, x: x,
    on_device=lambda x: x,
)


def _copy(x: Array) -> Array:
    return x.copy("C" if 0 in x.strides else "K") if type(x) is np.ndarray else strong(x)


stop_gradient = elementwise(
    _copy, name="stop_gradient", dtypes=lambda x: (x.dtype, x.dtype), lower=lambda m, x: x, on_device=lambda x: x
)


def cast(x: Array, dtype: np.dtype) -> Array:
    """`x` with this dtype and not weak, or `x` itself if it is so already."""
    return astype(x, dtype=dtype) if type(x) in _PYTHON_SCALARS or x.dtype != dtype else x


def strong(x: Array) -> Array:
    """A Python scalar, traced or not, as a NumPy one."""
    return astype(x, dtype=type_of(x).dtype) if type(x) in _PYTHON_SCALARS else x


def is_long(x: Array) -> bool:
    """Whether `x` is a Python int that an int64 cannot hold."""
    return type(x) is int and not -(2**63) <= x < 2**63


def without_long_ints(primitive: Primitive, args: Sequence[Array], params: Params) -> Sequence[Array]:
    """The operands, where each long int has become a scalar that gives the same result, or has raised as in NumPy."""
    if not primitive.operand_dtypes or not any(map(is_long, args)):
        return args
    dtypes = primitive.operand_dtypes(*map(type_of, args), **params)

    def scalar(x: Any, dtype: np.dtype) -> Array:
        if dtypes[-1].kind == "b" and dtype.kind in "iu":  # integers are compared by value
            return np.uint64(x) if 0 < x < 2**64 else np.inf if x > 0 else -np.inf
        return dtype.type(x)

    return [scalar(x, dtype) if is_long(x) else x for x, dtype in zip(args, dtypes, strict=False)]


def cast_derivative(d: Derivative, dtype: np.dtype) -> Derivative:
    """The cast to a real dtype takes the real part, which is the transpose of the cast from it."""
    return Masked(cast(d.value, dtype), d.mask, d.clean) if type(d) is Masked else cast(d, dtype)


def _attach_jvp(tangents: Sequence[Derivative], x: Array, *anchors: Array) -> tuple[Array, Derivative]:
    return attach(x, *anchors), tangents[0]


def _attach_batch(batched: Sequence[bool], x: Array, *anchors: Array) -> Array:
    if not batched[0]:
        x = np.broadcast_to(x, (anchors[batched.index(True) - 1].shape[0], *type_of(x).shape))
    return attach(x, *anchors)


def _attach_linearize(wanted: Sequence[bool], keep: Any, x: Array, *anchors: Array) -> Any:
    rest = (None,) * len(anchors)
    return attach(x, *anchors), lambda g: (g, *rest)


def _attach_subscripts(*shapes: Shape) -> Subscripts:
    """The anchors' entries are not read, so their axes go with no other."""
    _, *anchors, out = shapes
    return [range(len(out)), *[()] * len(anchors), range(len(out))]


# `x`, traced by whatever traces the anchors: an array that traced values can be written into.
attach: Primitive = Primitive(
    "attach",
    lambda x, *anchors: _copy(x),
    shape=lambda x, *anchors: x,
    batch=_attach_batch,
    linearize=_attach_linearize,
    jvp=_attach_jvp,
    lower=lambda e, x, *anchors: x,
    subscripts=_attach_subscripts,
    on_device=lambda x, *anchors: x,
)
