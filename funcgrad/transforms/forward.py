"""Forward mode: each tracer carries its tangent."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError
from funcgrad.core.nans import InRule, current_source, in_rule, watching_nans
from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import TRACER_TYPES, ArrayTracer, Trace, bind, is_traced, snapshot, tracer_on
from funcgrad.core.types import Array, Params, Tree
from funcgrad.ops.casts import cast_derivative
from funcgrad.ops.checks import require
from funcgrad.ops.masks import Derivative
from funcgrad.transforms import boundary, nan_checks
from funcgrad.transforms.boundary import Selection
from funcgrad.transforms.public import public
from funcgrad.transforms.reverse import finished


class Forward(Trace):
    """A tracer's payload is its tangent, which may be None or masked."""

    def attach(self, value: Array, tangent: Derivative) -> Array:
        if type(value) is type(tangent) is np.ndarray and (dtype := value.dtype) == tangent.dtype and dtype.kind == "f":
            return ArrayTracer(self, value, tangent, value.shape, dtype)
        tracer = tracer_on(self, value, tangent)
        if tracer.dtype.kind not in "fc":
            return value
        if tangent is not None and tangent.dtype != tracer.dtype:
            tracer.payload = cast_derivative(tangent, tracer.dtype)
        return tracer

    def unwrap(self, x: Array) -> tuple[Array, Derivative]:
        x = snapshot(x)
        return (x.value, x.payload) if is_traced(x) and x.owner is self else (x, None)

    def process(self, primitive: Primitive, args: Sequence[Array], params: Params) -> Any:
        values, tangents, moving = list(args), [None] * len(args), False
        for i, arg in enumerate(args):
            if type(arg) in TRACER_TYPES and arg.owner is self:
                values[i], tangents[i] = arg.value, arg.payload
                moving = moving or arg.payload is not None
        if primitive.vjps == ():
            return bind(primitive, values, params)
        if not moving:
            out = bind(primitive, values, params)
            tangent: Any = [None] * len(out) if primitive.multiple else None
        elif watching_nans.get():
            out, tangent = _checked_jvp(primitive, tangents, values, params)
        else:
            out, tangent = primitive.jvp(tangents, *values, **params)  # type: ignore[misc]
        return [*map(self.attach, out, tangent)] if primitive.multiple else self.attach(out, tangent)


def _checked_jvp(primitive: Primitive, tangents: Sequence[Derivative], args: Sequence[Array], params: Params) -> Any:
    """The JVP rule under `debug_nans`. Within another rule, only the check that ends that rule looks at tangents."""
    source, name = current_source(), primitive.label(params)
    with in_rule(source):
        out, tangent = primitive.jvp(tangents, *args, **params)  # type: ignore[misc]
        if type(source) is InRule and primitive is not require:
            return out, tangent
        in_args = nan_checks.has_nan(args)
        in_either = in_args if primitive is require else in_args | nan_checks.has_nan(tangents)
        what = "a second derivative" if primitive is require else f"the derivative of {name}"
        outs, ts = (out, tangent) if primitive.multiple else ([out], [tangent])
        outs = [nan_checks.checked(x, in_args, name, source) for x in outs]
        ts = [nan_checks.checked(t, in_either, what, source) for t in ts]
    return (outs, ts) if primitive.multiple else (outs[0], ts[0])


def jvp_flat(
    f: Callable[..., Sequence[Array]], primals: Sequence[Array], tangents: Sequence[Derivative]
) -> tuple[list[Array], list[Derivative]]:
    """For the rules of other transforms: the results and their tangents, with None for zero."""
    with Forward("jvp", f) as trace:
        args = [x if t is None else trace.attach(x, t) for x, t in zip(primals, tangents, strict=True)]
        results = [trace.unwrap(x) for x in f(*args)]
    return [x for x, _ in results], [t for _, t in results]


class Pushforward:
    """A finished run of `f` in forward mode, whose results may be any tree."""

    def __init__(
        self, name: str, f: Callable[..., Any], selection: Selection, tangents: Sequence[Derivative], has_aux: bool
    ) -> None:
        with Forward(name, f) as trace:
            result = selection.call(f, map(trace.attach, selection.leaves, tangents))
            result, aux = boundary.split_aux(result, name) if has_aux else (result, None)
            self.aux = boundary.release(trace, aux)
            leaves, self.treedef = boundary.flatten_arrays(result, f"{name}: the result")
            # What does not depend on the inputs may be the user's own array.
            unwrapped = [trace.unwrap(x if is_traced(x) else boundary.own_copy(x)) for x in leaves]
        self.values = [value for value, _ in unwrapped]
        self.tangents = [tangent for _, tangent in unwrapped]


def require_tuples(name: str, primals: Any, tangents: Any) -> None:
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise ArgumentError(f"{name} needs a tuple of primals and a tuple of tangents. Write {name}(f, (x,), (v,)).")


@public
def jvp(f: Callable[..., Any], primals: Sequence[Tree], tangents: Sequence[Tree], has_aux: bool = False) -> tuple:
    """Forward mode: run `f`, and return its result and that result's derivative along `tangents`.

    Args:
        f: a function of arrays or trees, whose result may be any tree.
        primals: a tuple of its arguments, so `(x,)` for one.
        tangents: a tuple with the primals' structures and shapes. Each is cast to its primal's dtype.
        has_aux: `f` returns `(out, aux)`, and the result is `(out, tangent, aux)`.
    """
    require_tuples("jvp", primals, tangents)
    selection = Selection("jvp", range(len(primals)), primals, {})
    seeds = boundary.fit_derivatives(tuple(tangents), selection.labelled, selection.leaves, "jvp: the tangents")
    run = Pushforward("jvp", f, selection, seeds, has_aux)
    values = boundary.fresh(run.values)
    pair = [tree.unflatten(run.treedef, leaves) for leaves in (values, finished(run.tangents, values, seeds))]
    return (*pair, run.aux) if has_aux else tuple(pair)
