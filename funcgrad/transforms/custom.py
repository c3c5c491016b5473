"""`custom_vjp` and `custom_jvp`: traceable functions whose derivative in their arguments is the user's.

The derivative in whatever such a function closes over comes from tracing it, as usual.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from funcgrad.core import placement, tree
from funcgrad.core.errors import ArgumentError, RuleError, TracingError
from funcgrad.core.tracer import innermost, is_traced
from funcgrad.core.tree import TreeDef
from funcgrad.core.types import Array, ArrayType, Tree, shape_of
from funcgrad.numpy.arrays.operands import operand
from funcgrad.ops import masks
from funcgrad.ops.casts import cast, strong
from funcgrad.ops.families import types_of
from funcgrad.pickling.functions import Portable
from funcgrad.transforms import effects
from funcgrad.transforms.boundary import flatten_arrays, own_copy, private
from funcgrad.transforms.closures import Closure, unwrapped
from funcgrad.transforms.flat import unmasked
from funcgrad.transforms.forward import jvp_flat
from funcgrad.transforms.public import public
from funcgrad.transforms.rules import Rules, custom_call, jvp_from_vjp, vjp_from_jvp


def checked_derivative(d: Any, of: ArrayType, what: str) -> Array:
    """What a user's rule returned for one leaf, as an array of the leaf's type, or None."""
    if d is None or not of.inexact:
        return None
    d = operand(unwrapped(d), what)
    if shape_of(d) != of.shape:
        raise RuleError(
            f"{what} has shape {shape_of(d)}, but must have shape {of.shape}. If the value was broadcast, sum over "
            "the axes that were added or stretched."
        )
    return own_copy(cast(d, of.dtype))


def checked_derivatives(given: Tree, treedef: TreeDef, types: Sequence[ArrayType], what: str) -> list[Array]:
    """`checked_derivative` for each leaf of a tree, in which None stands for the zeros of a whole branch."""
    ds = tree.spread_prefix(given, tree.unflatten(treedef, [0] * len(types)), what)
    if sum(d is not None for d in ds) > len(tree.leaves(given)):
        raise RuleError(f"{what} must have the structure {treedef}, but has {tree.flatten(given)[1]}.")
    return [checked_derivative(d, of, treedef.name(i, what)) for i, (d, of) in enumerate(zip(ds, types, strict=True))]


def dense_copies(ds: Sequence[Array], types: Sequence[ArrayType]) -> list[Array]:
    """Copies of derivatives to give to a user's rule, with arrays of zeros in place of None."""
    anchor = next(filter(placement.is_wrapped, ds), None)
    return [
        placement.colocated(masks.zeros(of), anchor).copy()[()] if d is None else own_copy(d)
        for d, of in zip(ds, types, strict=True)
    ]


class _Call:
    """One call. Its flat arguments are the closure's values and then the leaves of the differentiable arguments."""

    def __init__(self, custom: "_Custom", args: Sequence[Any]) -> None:
        self.name, self.function, self.user_rules = custom.name, custom.function, custom.rules
        if not all(-len(args) <= i < len(args) for i in custom.nondiff_argnums):
            raise ArgumentError(
                f"{self.name}: nondiff_argnums={custom.nondiff_argnums} must name arguments among the {len(args)} "
                "that were passed."
            )
        self.static = {i: private(args[i]) for i in sorted(i % len(args) for i in custom.nondiff_argnums)}
        dynamic = tuple(arg for i, arg in enumerate(args) if i not in self.static)
        self.leaves, self.in_def = flatten_arrays(dynamic, f"{self.name}: the arguments")
        self.closure = Closure(self.name, [self.function, *self.user_rules, *self.static.values()], self.leaves)
        self.closed = len(self.closure.values)
        self.out_def: TreeDef | None = None
        self.out_types: list[ArrayType] = []

    def dynamic(self, flat: Sequence[Array]) -> tuple[Tree, ...]:
        return tree.unflatten(self.in_def, map(own_copy, flat[self.closed :]))

    def apply(self, f: Callable[..., Any], flat: Sequence[Array]) -> Any:
        dynamic = iter(self.dynamic(flat))
        count = len(self.static) + self.in_def.spec.num_children
        return f(*(self.static[i] if i in self.static else next(dynamic) for i in range(count)))

    def results(self, out: Tree, source: str) -> list[Array]:
        leaves, treedef = flatten_arrays(out, f"the result of {source}")
        outs = [strong(unwrapped(x)) for x in leaves]
        if self.out_def is None:
            self.out_def, self.out_types = treedef, types_of(outs)
        elif treedef.spec != self.out_def.spec or [*map(shape_of, outs)] != [of.shape for of in self.out_types]:
            found, expected = (
                tree.unflatten(structure, map(str, of))
                for structure, of in ((treedef, types_of(outs)), (self.out_def, self.out_types))
            )
            raise RuleError(f"{source} returned {found}, but {self.name} returns {expected}. Make them the same.")
        return [own_copy(cast(x, of.dtype)) for x, of in zip(outs, self.out_types, strict=True)]

    def value(self, *flat: Array) -> list[Array]:
        with self.closure.holding(flat[: self.closed]):
            return self.results(self.apply(self.function, flat), self.name)

    def pair(self, result: Any, rule: str, second: str) -> Any:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise RuleError(f"the {rule} rule of {self.name} must return a pair (out, {second}).")
        return result

    def user_vjp(self, wanted: Sequence[bool], *flat: Array) -> Any:
        fwd, bwd = self.user_rules
        with self.closure.holding(flat[: self.closed]):
            out, saved = self.pair(self.apply(fwd, flat), "forward", "residuals")
            outs = self.results(out, f"the forward rule of {self.name}")
            saved, saved_def = tree.flatten(saved)
            residuals = [*flat[: self.closed], *map(unwrapped, saved)]
        in_types, out_types, out_def = types_of(flat[self.closed :]), types_of(outs), self.out_def
        what = f"the result of the backward rule of {self.name}"

        def pull(residuals: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
            with self.closure.holding(residuals[: self.closed]):
                saved = tree.unflatten(saved_def, map(own_copy, residuals[self.closed :]))
                ds = bwd(*self.static.values(), saved, tree.unflatten(out_def, dense_copies(gs, out_types)))  # type: ignore[arg-type]
                if not isinstance(ds, tuple | list) or len(ds) != self.in_def.spec.num_children:
                    raise RuleError(f"{what} must be a tuple with one cotangent per argument, such as (g,) for one.")
                return [None] * self.closed + checked_derivatives(tuple(ds), self.in_def, in_types, what)

        def backward(residuals: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
            if not any(is_traced(innermost(g)) for g in gs):
                return pull(residuals, gs)
            call = functools.partial(pull, residuals, gs)  # one run of the rule serves many steps or examples
            return effects.run_once("a batched or staged backward rule", call, [bwd], effects.values).result

        return outs, residuals, backward

    def user_jvp(self, tangents: Sequence[Array], *flat: Array) -> Any:
        given = tree.unflatten(self.in_def, dense_copies(tangents[self.closed :], types_of(flat[self.closed :])))
        with self.closure.holding(flat[: self.closed]):
            result = self.user_rules[0](*self.static.values(), self.dynamic(flat), given)
            out, tangent = self.pair(result, "JVP", "tangent")
            outs, what = self.results(out, f"the JVP rule of {self.name}"), f"the tangent of {self.name}"
            return outs, checked_derivatives(tangent, self.out_def, types_of(outs), what)  # type: ignore[arg-type]

    def closure_jvp(self, tangents: Sequence[Array], *flat: Array) -> Any:
        outs, out_tangents = jvp_flat(self.value, flat, tangents)
        return outs, unmasked(out_tangents)

    def rules(self, own_vjp: Callable[..., Any], own_jvp: Callable[..., Any]) -> Rules:
        """The sum of the user's derivative in the arguments and the traced one in the closure."""

        def halves(items: Sequence[Any], nothing: Any) -> tuple[list[Any], list[Any]]:
            closed, rest = items[: self.closed], items[self.closed :]
            return [*closed, *[nothing] * len(rest)], [*[nothing] * len(closed), *rest]

        def jvp(tangents: Sequence[Array], *flat: Array) -> Any:
            parts = zip((self.closure_jvp, own_jvp), halves(tangents, None), strict=True)
            results = [rule(half, *flat) for rule, half in parts if any(t is not None for t in half)]
            return results[-1][0], [
                functools.reduce(masks.add, ts) for ts in zip(*(r[1] for r in results), strict=True)
            ]

        def vjp(wanted: Sequence[bool], *flat: Array) -> Any:
            in_closure, in_args = halves(wanted, False)
            if not any(in_closure):
                return own_vjp(in_args, *flat)
            _, kept, closure_backward = vjp_from_jvp(self.name, self.closure_jvp, trusted=True)(in_closure, *flat)
            if not any(in_args):
                return custom_call(*flat, rules=self.rules(own_vjp, own_jvp)), kept, closure_backward
            outs, residuals, own_backward = own_vjp(in_args, *flat)

            def backward(both: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
                return [*map(masks.add, closure_backward(both[: len(kept)], gs), own_backward(both[len(kept) :], gs))]

            return outs, [*kept, *residuals], backward

        return Rules(self.name, self.value, vjp, jvp)


def _is_well_nested(x: Array) -> bool:
    """Whether the levels of the tracers nested in `x` fall from the outside in.

    They do unless the function used a tracer that `Closure` did not find.
    """
    level = math.inf
    while is_traced(x) and x.owner.level < level:
        x, level = x.value, x.owner.level
    return not is_traced(x)


class _Custom(Portable):
    def __init__(self, f: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, f, updated=())
        self.function = f
        self.name = getattr(f, "__name__", type(self).__name__)
        self.nondiff_argnums = tuple(nondiff_argnums)
        self.rules: tuple[Callable[..., Any], ...] = ()

    def _derivatives(self, call: _Call) -> tuple[Callable[..., Any], Callable[..., Any]]:
        raise NotImplementedError

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it takes `self` as argument 0."""
        return self if instance is None else MethodType(self, instance)

    @public
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.rules:
            raise RuleError(f"{self.name} has no rule yet. Call {self.name}.def{type(self).__name__[-3:]}(...) first.")
        if kwargs or getattr(self.function, "__defaults__", None):
            bound = inspect.signature(self.function).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise ArgumentError(
                    f"{self.name} has keyword-only arguments. Make them positional, in nondiff_argnums."
                )
            args = bound.args
        call = _Call(self, args)
        outs = custom_call(*call.closure.values, *call.leaves, rules=call.rules(*self._derivatives(call)))
        if not all(map(_is_well_nested, outs)):
            raise TracingError(f"{self.name} uses a traced value that funcgrad cannot find. Pass it as an argument.")
        return tree.unflatten(call.out_def, outs)  # type: ignore[arg-type]


class custom_vjp(_Custom):
    """A function with its own reverse-mode rule. Forward mode follows by transposing that rule.

    Arguments in `nondiff_argnums` may be any object; the backward rule gets them first.
    """

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """Set the rule: `fwd(*args)` returns `(out, residuals)`, and `bwd(residuals, g)` a tuple of cotangents.

        There is one cotangent per argument that is not in `nondiff_argnums`, and None stands for zeros.
        """
        self.rules = fwd, bwd

    def _derivatives(self, call: _Call) -> tuple[Callable[..., Any], Callable[..., Any]]:
        return call.user_vjp, jvp_from_vjp(self.name, call.user_vjp)


class custom_jvp(_Custom):
    """A function with its own forward-mode rule. Reverse mode follows by transposing that rule.

    Arguments in `nondiff_argnums` may be any object; the rule gets them first.
    """

    def defjvp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """`rule(primals, tangents) -> (out, tangent)`, linear in the tangents. It serves as a decorator too."""
        self.rules = (rule,)
        return rule

    def _derivatives(self, call: _Call) -> tuple[Callable[..., Any], Callable[..., Any]]:
        return vjp_from_jvp(self.name, call.user_jvp), call.user_jvp
