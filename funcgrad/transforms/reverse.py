"""`grad`, `value_and_grad`, `vjp` and `stop_gradient`."""

from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, overload

import numpy as np

from funcgrad.core import placement, tree
from funcgrad.core.errors import ArgumentError
from funcgrad.core.tracer import is_traced
from funcgrad.core.tree import map as map_tree
from funcgrad.core.types import Array, Tree, type_of
from funcgrad.numpy.arrays.array_likes import is_pandas, pandas_support
from funcgrad.numpy.arrays.operands import READY
from funcgrad.ops import casts, masks
from funcgrad.ops.masks import Derivative
from funcgrad.transforms import boundary
from funcgrad.transforms.boundary import Selection
from funcgrad.transforms.public import public
from funcgrad.transforms.tape import Tape
from funcgrad.transforms.wrappers import wraps

P = ParamSpec("P")
X = TypeVar("X")  # of the argument that a derivative is taken in, and so of the derivative
Y = TypeVar("Y")
Aux = TypeVar("Aux")


def finished(derivatives: Sequence[Derivative], primals: Sequence[Array], taken: Sequence[Any] = ()) -> list[Array]:
    """Derivatives as the caller gets them: dense, fresh, and scalars where their primals are."""
    values = [*derivatives]
    for i, d in enumerate(values):
        if type(d) is not np.ndarray or not d.shape or placement.external_types:
            d = placement.colocated(masks.dense(d, type_of(primals[i])), primals[i])
            scalar = not d.shape and not is_traced(d)
            values[i] = d if not scalar else np.array(d) if type(primals[i]) is np.ndarray else d[()]
    return boundary.fresh(values, taken)


def _loss_dtype(loss: Any, f: Callable[..., Any], holomorphic: bool) -> np.dtype:
    if type(loss) in (np.float32, np.float64) and not holomorphic:
        return loss.dtype
    of = type_of(loss) if type(loss) in READY or isinstance(loss, np.generic) else None
    if of and not of.shape and of.dtype.kind in ("c" if holomorphic else "f" if is_traced(loss) else "fi"):
        return of.dtype
    if of is None:
        repair = "Return one number, or (loss, aux) with has_aux=True."
    elif of.shape:
        repair = "Reduce it with np.sum or np.mean, or use fg.vjp or fg.jacrev for an array."
    else:
        repair = "Return a real float, or a complex one with holomorphic=True."
    name = getattr(f, "__name__", "the function")
    raise ArgumentError(f"grad needs a scalar loss, but {name} returned {of or type(loss).__name__}. {repair}")


def require_complex(leaves: Sequence[Array], transform: str) -> None:
    if any(type_of(x).dtype.kind != "c" for x in leaves):
        raise ArgumentError(f"{transform}: holomorphic=True needs complex arguments and results. Cast them.")


@overload
def value_and_grad(  # type: ignore[overload-overlap]
    f: Callable[Concatenate[X, P], Y],
    argnums: Literal[0] = 0,
    has_aux: Literal[False] = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[Concatenate[X, P], tuple[Y, X]]: ...


@overload
def value_and_grad(
    f: Callable[Concatenate[X, P], tuple[Y, Aux]],
    argnums: Literal[0] = 0,
    *,
    has_aux: Literal[True],
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[Concatenate[X, P], tuple[tuple[Y, Aux], X]]: ...


@overload
def value_and_grad(
    f: Callable[P, Any],
    argnums: int | Sequence[int],
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[P, tuple[Any, Any]]: ...


@overload
def value_and_grad(
    f: Callable[P, Any], *, has_aux: bool, holomorphic: bool = False, allow_int: bool = False
) -> Callable[P, tuple[Any, Any]]: ...


def value_and_grad(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """Like `grad`, but the function returns `(value, gradient)`, or `((value, aux), gradient)`."""
    return _gradient(f, boundary.checked_argnums(argnums, "grad"), has_aux, holomorphic, allow_int, with_value=True)


def _gradient(
    f: Callable[..., Any], argnums: Any, has_aux: bool, holomorphic: bool, allow_int: bool, with_value: bool
) -> Callable[..., Any]:
    @wraps(f, "grad")
    @public
    def gradient(*args: Any, **kwargs: Any) -> Any:
        selection = Selection("grad", argnums, args, kwargs, allow_int)
        if holomorphic:
            require_complex(selection.leaves, "grad")
        with Tape("grad", f) as tape:
            loss = selection.call(f, tape.watch(selection.leaves))
            if has_aux:
                loss, aux = boundary.split_aux(loss, "grad")
                aux = boundary.release(tape, aux)
            if placement.external_types and placement.is_external(loss):
                loss = placement.handler.wrap(loss)
            value, slot = tape.unwrap(loss)
            one = placement.colocated(_loss_dtype(value, f, holomorphic).type(1), value)
        result = tree.unflatten(selection.treedef, finished(tape.pull([slot], [one], once=True), selection.leaves))
        if not with_value:
            return (result, aux) if has_aux else result
        value = value[()] if type(value) is np.ndarray else casts.strong(value)
        return (value, aux) if has_aux else value, result

    return gradient


@overload
def grad(  # type: ignore[overload-overlap]
    f: Callable[Concatenate[X, P], Any],
    argnums: Literal[0] = 0,
    has_aux: Literal[False] = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[Concatenate[X, P], X]: ...


@overload
def grad(
    f: Callable[Concatenate[X, P], tuple[Any, Aux]],
    argnums: Literal[0] = 0,
    *,
    has_aux: Literal[True],
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[Concatenate[X, P], tuple[X, Aux]]: ...


@overload
def grad(
    f: Callable[P, Any],
    argnums: int | Sequence[int],
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[P, Any]: ...


@overload
def grad(
    f: Callable[P, Any], *, has_aux: bool, holomorphic: bool = False, allow_int: bool = False
) -> Callable[P, Any]: ...


def grad(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """The gradient of a scalar function, with the structure, shapes and dtypes of its argument.

    Args:
        f: plain NumPy code. Python's `if`, `while`, recursion and `print` work on traced values.
        argnums: the positional argument to differentiate in, or several for a tuple of gradients.
        has_aux: `f` returns `(loss, aux)`, and the result is `(gradient, aux)`.
        holomorphic: `f` is a holomorphic function of complex arguments.
        allow_int: integer and boolean leaves get zeros instead of raising.
    """
    return _gradient(f, boundary.checked_argnums(argnums, "grad"), has_aux, holomorphic, allow_int, with_value=False)


class Recording:
    """A finished run of `f` on a tape, whose results may be any tree."""

    def __init__(self, name: str, f: Callable[..., Any], selection: Selection, has_aux: bool, lasting: bool) -> None:
        with Tape(name, f, lasting) as self.tape:
            result = selection.call(f, self.tape.watch(selection.leaves))
            result, aux = boundary.split_aux(result, name) if has_aux else (result, None)
            self.aux = boundary.release(self.tape, aux)
            leaves, self.treedef = boundary.flatten_arrays(result, f"{name}: the result")
            unwrapped = [self.tape.unwrap(x) for x in leaves]
        self.values = [casts.strong(value) for value, _ in unwrapped]
        self.slots = [slot for _, slot in unwrapped]


@overload
def vjp(
    f: Callable[..., Y], *primals: Tree, has_aux: Literal[False] = False
) -> tuple[Y, Callable[[Y], tuple[Tree, ...]]]: ...


@overload
def vjp(
    f: Callable[..., tuple[Y, Aux]], *primals: Tree, has_aux: Literal[True]
) -> tuple[Y, Callable[[Y], tuple[Tree, ...]], Aux]: ...


@overload
def vjp(f: Callable[..., Any], *primals: Tree, has_aux: bool) -> tuple[Any, ...]: ...


@public
def vjp(f: Callable[..., Any], *primals: Tree, has_aux: bool = False) -> tuple[Any, ...]:
    """Run `f` and return `(out, pullback)`, or `(out, pullback, aux)`.

    `pullback(cotangent)` gives a tuple with one cotangent per primal. It can be called many times,
    whatever has been overwritten since.
    """
    selection = Selection("vjp", range(len(primals)), primals, {})
    run = Recording("vjp", f, selection, has_aux, lasting=True)

    @public
    def pullback(cotangent: Tree) -> tuple[Tree, ...]:
        seeds = boundary.fit_derivatives(cotangent, run.treedef, run.values, "vjp: the cotangent")
        return tree.unflatten(selection.treedef, finished(run.tape.pull(run.slots, seeds), selection.leaves, seeds))

    out = tree.unflatten(run.treedef, map(boundary.own_copy, run.values))
    return (out, pullback, run.aux) if has_aux else (out, pullback)


@public
def stop_gradient(tree: X) -> X:
    """A copy of a tree through which no derivative flows. Under `grad` alone its arrays are plain."""

    def stop(x: Any) -> Any:
        if is_pandas(type(x)):
            return pandas_support().map_values(stop, x)
        if not is_traced(x):
            return boundary.own_copy(x)
        return casts.weaken(casts.stop_gradient(x)) if x.weak else casts.stop_gradient(x)

    return map_tree(stop, tree)
