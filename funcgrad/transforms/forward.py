"""Forward mode: each tracer carries its tangent."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, overload

import numpy as np

from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError
from funcgrad.core.nans import InRule, current_source, in_rule, watching_nans
from funcgrad.core.primitive import OUT, Primitive
from funcgrad.core.tracer import TRACER_TYPES, ArrayTracer, Trace, bind, is_traced, snapshot, tracer_on
from funcgrad.core.types import Array, Params, Tree, shape_of
from funcgrad.ops.casts import cast_derivative
from funcgrad.ops.checks import require
from funcgrad.ops.floats import stays_at
from funcgrad.ops.masks import Derivative, dense, restrict
from funcgrad.transforms import activity, boundary, magnitudes, nan_checks
from funcgrad.transforms.activity import ABSORBING, Activity, Edge, may_absorb
from funcgrad.transforms.boundary import Selection
from funcgrad.transforms.magnitudes import MAGNITUDES, Magnitude
from funcgrad.transforms.public import public
from funcgrad.transforms.reverse import finished

Y = TypeVar("Y")
Aux = TypeVar("Aux")


class _Noted(NamedTuple):
    """A tangent, with the activity and the magnitude note of its value."""

    tangent: Derivative
    activity: Activity | None
    magnitude: Magnitude | None


class Forward(Trace):
    """A tracer's payload is its tangent, which may be None or masked, or a `_Noted`."""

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
        return (x.value, _noted(x.payload).tangent) if is_traced(x) and x.owner is self else (x, None)

    def process(self, primitive: Primitive, args: Sequence[Array], params: Params) -> Any:
        values, moving = list(args), 0
        tangents: list[Any] = [None] * len(args)
        noted: dict[int, _Noted] = {}
        for i, arg in enumerate(args):
            if type(arg) in TRACER_TYPES and arg.owner is self:
                values[i], tangents[i] = arg.value, arg.payload
                if type(arg.payload) is _Noted:
                    noted[i], tangents[i] = arg.payload, arg.payload.tangent
                moving += tangents[i] is not None
        if primitive.vjps == ():
            out = bind(primitive, values, params)
            if primitive is stays_at and moving:
                return activity.still_at(out, noted[0].activity if noted else None)
            return out
        known = None
        if not moving:
            out = bind(primitive, values, params)
            tangent: Any = [None] * len(out) if primitive.multiple else None
        elif watching_nans.get():
            out, tangent, known = _checked_jvp(primitive, tangents, values, params, noted)
        elif noted or (primitive in ABSORBING and moving < len(args) and may_absorb(primitive, values, tangents)):
            out, tangent, known = _analysed_jvp(primitive, tangents, values, params, noted)
        else:
            out, tangent = primitive.jvp(tangents, *values, **params)  # type: ignore[misc]
        if primitive.multiple:
            return [*map(self.attach, out, tangent)]
        out = self.attach(out, tangent)
        if tangent is None or not (known or noted or primitive in MAGNITUDES) or out.dtype.kind not in "fc":
            return out
        notes = [noted[i].magnitude if i in noted else None for i in range(len(args))]
        out, magnitude = magnitudes.follow(primitive, args, params, notes, out, _tangents)
        if known or magnitude:
            out.payload = _Noted(_noted(out.payload).tangent, known, magnitude)
        return out


def _noted(payload: Any) -> _Noted:
    return payload if type(payload) is _Noted else _Noted(payload, None, None)


def _tangents(x: Array, y: Array) -> magnitudes.Terms:
    return [(dense(_noted(x.payload).tangent, x), dense(_noted(y.payload).tangent, y))]


def _analysed_jvp(
    primitive: Primitive,
    tangents: Sequence[Derivative],
    args: Sequence[Array],
    params: Params,
    noted: dict[int, _Noted],
) -> tuple[Any, Any, Activity | None]:
    """The JVP rule's results, and the activity of the value."""
    if noted and activity.is_special(primitive):
        tangents = list(tangents)
        for i, note in noted.items():
            tangents[i] = restrict(tangents[i], note.activity.varies) if note.activity else tangents[i]
    out, tangent = primitive.jvp(tangents, *args, **params)  # type: ignore[misc]
    if tangent is None:
        return out, None, None
    edges = []
    for i, t in enumerate(tangents):
        if t is not None:
            vjp = primitive.vjps[i] if primitive.pointwise and primitive.vjps else None
            saved = [out if read == OUT else args[read] for read in vjp.reads] if vjp else args[1:]
            edges.append(Edge(i, shape_of(args[i]), saved, noted[i].activity if i in noted else None))
    known = activity.activity_of(primitive, params, edges)
    return out, activity.cleared(tangent, known, primitive), known


def _checked_jvp(
    primitive: Primitive,
    tangents: Sequence[Derivative],
    args: Sequence[Array],
    params: Params,
    noted: dict[int, _Noted],
) -> tuple[Any, Any, Activity | None]:
    """The JVP rule with `debug_nans`' checks. Inside another rule they are left to the check of that rule's result."""
    source, name = current_source(), primitive.label(params)
    with in_rule(source):
        out, tangent, known = _analysed_jvp(primitive, tangents, args, params, noted)
        if type(source) is InRule and primitive is not require:
            return out, tangent, known
        in_args = nan_checks.has_nan(args)
        in_either = in_args if primitive is require else in_args | nan_checks.has_nan(tangents)
        what = "a second derivative" if primitive is require else f"the derivative of {name}"
        outs, ts = (out, tangent) if primitive.multiple else ([out], [tangent])
        outs = [nan_checks.checked(x, in_args, name, source) for x in outs]
        ts = [nan_checks.checked(t, in_either, what, source) for t in ts]
    return (outs, ts, known) if primitive.multiple else (outs[0], ts[0], known)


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


@overload
def jvp(
    f: Callable[..., Y], primals: Sequence[Tree], tangents: Sequence[Tree], has_aux: Literal[False] = False
) -> tuple[Y, Y]: ...


@overload
def jvp(
    f: Callable[..., tuple[Y, Aux]], primals: Sequence[Tree], tangents: Sequence[Tree], has_aux: Literal[True]
) -> tuple[Y, Y, Aux]: ...


@overload
def jvp(f: Callable[..., Any], primals: Sequence[Tree], tangents: Sequence[Tree], has_aux: bool) -> tuple[Any, ...]: ...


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
