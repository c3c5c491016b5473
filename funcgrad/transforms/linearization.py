"""`linearize` and `linear_transpose`, each of which is a transposition."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from funcgrad.core import placement, tree
from funcgrad.core.types import Array, Tree
from funcgrad.ops import masks
from funcgrad.ops.families import types_of
from funcgrad.transforms import boundary
from funcgrad.transforms.boundary import Selection
from funcgrad.transforms.evaluation import with_zeros
from funcgrad.transforms.flat import chosen, spread
from funcgrad.transforms.linear import stage_linear, transpose
from funcgrad.transforms.public import public
from funcgrad.transforms.reverse import Recording, finished
from funcgrad.transforms.tape import vjp_flat
from funcgrad.transforms.wrappers import require_function, wraps

Y = TypeVar("Y")
Aux = TypeVar("Aux")

_NOT_LINEAR = "linear_transpose needs a function that is linear in its arguments, with no constant term. Use fg.vjp."


@overload
def linearize(f: Callable[..., Y], *primals: Tree, has_aux: Literal[False] = False) -> tuple[Y, Callable[..., Y]]: ...


@overload
def linearize(
    f: Callable[..., tuple[Y, Aux]], *primals: Tree, has_aux: Literal[True]
) -> tuple[Y, Callable[..., Y], Aux]: ...


@overload
def linearize(f: Callable[..., Any], *primals: Tree, has_aux: bool) -> tuple[Any, ...]: ...


@public
def linearize(f: Callable[..., Any], *primals: Tree, has_aux: bool = False) -> tuple[Any, ...]:
    """Run `f` and return `(out, pushforward)`, or `(out, pushforward, aux)`.

    `pushforward(*tangents)` is the tangent that `jvp` would give, without running `f` again.
    """
    require_function(f, "linearize")
    selection = Selection("linearize", range(len(primals)), primals, {})
    run = Recording("linearize", f, selection, has_aux, lasting=True)
    inexact = [of.inexact for of in types_of(run.values)]

    def pullback(*seeds: Array) -> list[Array]:
        return finished(run.tape.pull(run.slots, spread(seeds, inexact)), selection.leaves)

    # The pullback is linear, so its own pullback at any point is the pushforward.
    origin = [placement.colocated(masks.zeros(x), x) for x in chosen(run.values, inexact)]
    transposed = vjp_flat(pullback, origin, [True] * len(origin), once=False)[2]

    @public
    def pushforward(*tangents: Tree) -> Tree:
        seeds = boundary.fit_derivatives(tangents, selection.labelled, selection.leaves, "linearize: the tangents")
        return tree.unflatten(run.treedef, finished(spread(transposed(seeds), inexact), run.values, seeds))

    out = tree.unflatten(run.treedef, map(boundary.own_copy, run.values))
    return (out, pushforward, run.aux) if has_aux else (out, pushforward)


def linear_transpose(f: Callable[..., Y], *primals: Tree) -> Callable[[Y], tuple[Tree, ...]]:
    """The transpose of a linear `f`: a function from a tree like its result to a tuple like its arguments.

    Only the shapes and dtypes of `primals` count. The transpose raises `RuleError` if `f` is not linear.
    """
    examples = with_zeros(primals)

    @public
    def transposed(cotangent: Y) -> tuple[Tree, ...]:
        selection, found = Selection("linear_transpose", range(len(examples)), examples, {}), []

        def flat(*leaves: Array) -> list[Array]:
            outs, treedef = boundary.flatten_arrays(selection.call(f, leaves), "linear_transpose: the result")
            found.append(treedef)
            return outs

        graph, consts = stage_linear(flat, [of.strong() for of in types_of(selection.leaves)], _NOT_LINEAR)
        outs = [*map(masks.zeros, graph.out_types)]
        seeds = boundary.fit_derivatives(cotangent, found[0], outs, "linear_transpose: the cotangent")
        results = transpose(graph, consts, seeds, _NOT_LINEAR)
        return tree.unflatten(selection.treedef, finished(results, selection.leaves, seeds))

    named = wraps(f, "linear_transpose")(transposed)
    del named.__wrapped__  # its arguments are not those of `f`
    return named
