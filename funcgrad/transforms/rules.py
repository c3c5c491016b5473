"""`custom_call`: a flat function that brings its own derivatives, under every transform."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from funcgrad.core.errors import RuleError
from funcgrad.core.graph import Graph
from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import masks
from funcgrad.ops.casts import strong
from funcgrad.ops.families import batch_size, types_of, with_batch
from funcgrad.ops.shapes import total
from funcgrad.transforms.batching import vmap_flat
from funcgrad.transforms.flat import chosen, spread, unmasked
from funcgrad.transforms.linear import stage_linear, transpose
from funcgrad.transforms.staging import derive

Flat: TypeAlias = Callable[..., Sequence[Array]]
# (residuals, cotangents) -> a cotangent per argument. Here a derivative is an array, or None for zero.
Backward: TypeAlias = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]
Vjp: TypeAlias = Callable[..., tuple[Sequence[Array], Sequence[Array], Backward]]  # of (wanted, *args)
Jvp: TypeAlias = Callable[..., tuple[Sequence[Array], Sequence[Array]]]  # of (tangents, *args)


class Rules:
    """A function of flat arguments, closing over nothing traced, with its VJP and JVP.

    Once it is staged, calls run its graph. Equality compares only the graphs, since the compiler reads nothing else.
    """

    def __init__(self, name: str, function: Flat, vjp: Vjp, jvp: Jvp) -> None:
        self.name, self.function, self.vjp, self.jvp = name, function, vjp, jvp
        self.graph: Graph | None = None

    def __call__(self, *args: Array) -> list[Array]:
        return self.graph(*map(strong, args)) if self.graph else [*map(strong, self.function(*args))]

    def staged(self, types: Sequence[ArrayType]) -> Graph:
        self.graph = self.graph or derive(self.function, types, f"staging of {self.name}")
        return self.graph

    @property
    def silent(self) -> "Rules":
        rules = Rules(self.name, self.function, self.vjp, self.jvp)
        rules.graph = self.graph and self.graph.silent
        return rules

    def __hash__(self) -> int:
        return hash(self.graph)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rules) and self.graph == other.graph

    def __repr__(self) -> str:
        return self.name


def _linearize(wanted: Sequence[bool], keep: Any, *args: Array, rules: Rules) -> Any:
    outs, residuals, backward = rules.vjp(wanted, *args)
    kept = [*map(keep, residuals)]
    return outs, lambda gs: backward(kept, unmasked(gs))


def _batch(batched: Sequence[bool], *args: Array, rules: Rules) -> tuple[list[Array], list[bool]]:
    size = batch_size(batched, args)

    def with_batches(values: Sequence[Array], flags: Sequence[bool]) -> list[Array]:
        return [
            None if x is None else with_batch(strong(x), flag, size) for x, flag in zip(values, flags, strict=False)
        ]

    def vjp(wanted: Sequence[bool], *args: Array) -> Any:
        inner: dict[str, Any] = {}

        def forward(*args: Array) -> list[Array]:
            outs, residuals, inner["backward"] = rules.vjp(wanted, *args)
            inner["count"] = len(residuals)
            return [*residuals, *outs]

        results, flags = vmap_flat(forward, args, batched)
        count = inner["count"]

        def backward(residuals: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
            in_flags = [*flags[:count], *[True] * len(gs)]
            ds = with_batches(
                *vmap_flat(lambda *xs: inner["backward"](xs[:count], xs[count:]), [*residuals, *gs], in_flags)
            )
            return [
                d if d is None or flag else total(d, axes=(0,), keepdims=False)
                for d, flag in zip(ds, batched, strict=False)
            ]

        return with_batches(results[count:], flags[count:]), results[:count], backward

    def jvp(tangents: Sequence[Array], *args: Array) -> Any:
        def forward(*xs: Array) -> list[Array]:
            outs, out_tangents = rules.jvp(xs[len(args) :], *xs[: len(args)])
            return [*outs, *out_tangents]

        results = with_batches(*vmap_flat(forward, [*args, *tangents], [*batched, *batched]))
        return results[: len(results) // 2], results[len(results) // 2 :]

    outs = custom_call(
        *args, rules=Rules(rules.name, lambda *args: with_batches(*vmap_flat(rules, args, batched)), vjp, jvp)
    )
    return outs, [True] * len(outs)


custom_call: Primitive = Primitive(
    "custom_call",
    lambda *args, rules: rules(*args),
    shape=lambda *types, rules: rules.staged(types).out_types,
    linearize=_linearize,
    jvp=lambda tangents, *args, rules: rules.jvp(unmasked(tangents), *args),
    batch=_batch,
    lower=lambda e, *operands, rules: e.inline(rules.graph, operands),
    multiple=True,
    nests=True,
    foreign=True,
)


def jvp_from_vjp(name: str, vjp: Vjp) -> Jvp:
    refusal = (
        f"forward mode through {name} transposes its VJP rule, which must be traceable and linear in the cotangent. "
        "Use reverse mode, or give it a JVP rule."
    )

    def jvp(tangents: Sequence[Array], *args: Array) -> Any:
        wanted = [t is not None for t in tangents]
        outs, residuals, backward = vjp(wanted, *args)
        inexact = [of.inexact for of in types_of(outs)]

        def linear(*gs: Array) -> list[Array]:
            ds = backward(residuals, spread(gs, inexact))
            return [masks.dense(d, of) for d, of, flag in zip(ds, types_of(args), wanted, strict=False) if flag]

        graph, consts = stage_linear(linear, [of.strong() for of in types_of(outs) if of.inexact], refusal)
        return outs, spread(transpose(graph, consts, chosen(tangents, wanted), refusal), inexact)

    return jvp


def vjp_from_jvp(name: str, jvp: Jvp, trusted: bool = False) -> Vjp:
    """A VJP rule that transposes `jvp`. `trusted` skips the checks of linearity, and the results must not be used."""
    refusal = (
        f"reverse mode through {name} transposes its JVP rule, which must be traceable and linear in the tangents."
    )

    def vjp(wanted: Sequence[bool], *args: Array) -> Any:
        outs: list[Array] = []

        def linear(*tangents: Array) -> list[Array]:
            results, out_tangents = jvp(spread(tangents, wanted), *args)
            outs.extend(results)
            return [*map(masks.dense, out_tangents, types_of(results))]

        types = [of.strong() for of in chosen(types_of(args), wanted)]
        graph, consts = stage_linear(linear, types, refusal)
        if not trusted and any(is_traced(x) and x.owner.finished for x in outs):
            raise RuleError(f"{refusal} Its first result depends on them: compute that from the primals alone.")

        def backward(residuals: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
            return spread(unmasked(transpose(graph, residuals, gs, None if trusted else refusal)), wanted)

        return outs, consts, backward

    return vjp
