"""`vmap`. A batched tracer's value has the batch on axis 0."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from funcgrad.core import placement, tree
from funcgrad.core.errors import ArgumentError, FuncgradError, ShapeError
from funcgrad.core.nans import current_source
from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import TRACER_TYPES, Trace, Tracer, example_of, is_traced, snapshot, tracer_of_type
from funcgrad.core.types import Array, ArrayType, Params, Tree, shape_of, type_of
from funcgrad.ops.casts import cast, strong, weaken
from funcgrad.ops.checks import require
from funcgrad.ops.families import with_batch
from funcgrad.transforms import boundary, effects, writes
from funcgrad.transforms.public import public
from funcgrad.transforms.wrappers import wraps


class IntegerOverflowError(FuncgradError, OverflowError):
    """What NumPy raises for a Python integer that an array's dtype cannot hold."""


def _narrowed(scalars: Array, dtype: np.dtype) -> Array:
    """A batch of Python scalars as `dtype`, which must hold any integers among them."""
    narrow = cast(scalars, dtype)
    if narrow is scalars or scalars.dtype.kind != "i" or dtype.kind not in "iu":
        return narrow
    fits = (cast(narrow, scalars.dtype) == scalars) & ((narrow < 0) == (scalars < 0))
    message = f"a Python integer is out of bounds for {dtype}. Convert the array to a wider dtype."
    return require(narrow, fits, error=IntegerOverflowError, message=message, source=current_source())


class Batch(Trace):
    keeps_values = False
    size = 0  # of the batch, which only `gate` needs

    def attach(self, value: Array, weak: bool = False) -> Tracer:
        return tracer_of_type(self, value, None, ArrayType(value.shape[1:], value.dtype, weak))

    def gate(self) -> Tracer:
        return self.attach(np.ones(self.size, bool))

    def unwrap(self, x: Array) -> tuple[Array, bool]:
        x = snapshot(x)
        return (x.value, True) if is_traced(x) and x.owner is self else (x, False)

    def example(self, tracer: Tracer) -> Array:
        examples = example_of(tracer.value)
        return None if examples is None or not len(examples) else examples[0]

    def process(self, primitive: Primitive, args: Sequence[Array], params: Params) -> Any:
        batched = [type(x) in TRACER_TYPES and x.owner is self for x in args]
        values = [x.value if flag else x for x, flag in zip(args, batched, strict=True)]
        if primitive.operand_dtypes and any(flag and x.weak for x, flag in zip(args, batched, strict=True)):
            # A batch of Python scalars is an array, which would not yield to the others' dtype.
            dtypes = primitive.operand_dtypes(*map(type_of, args), **params)
            values = [
                _narrowed(value, dtype) if flag and x.weak else cast(value, dtype)
                for x, value, flag, dtype in zip(args, values, batched, dtypes, strict=False)
            ]
        out = primitive.batch(batched, *values, **params)
        if not primitive.multiple:
            return self.attach(out, weak=primitive is weaken)
        return [self.attach(x) if flag else x for x, flag in zip(*out, strict=True)]


def vmap_flat(
    f: Callable[..., Sequence[Array]], args: Sequence[Array], batched: Sequence[bool], name: str = "vmap"
) -> tuple[list[Array], list[bool]]:
    """`vmap` for other transforms' rules. It returns the results, and which are batched. A None stays None."""
    with Batch(name, f) as trace:
        results = f(*(trace.attach(x) if flag and x is not None else x for x, flag in zip(args, batched, strict=True)))
        unwrapped = [trace.unwrap(x) for x in results]
    return [x for x, _ in unwrapped], [flag for _, flag in unwrapped]


def _check_axis(axis: Any, rank: int, what: Callable[[], str]) -> int:
    if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise ShapeError(
            f"vmap: {what()} has {rank} axes, so {axis!r} cannot be its batch axis. Use None for a value that is not "
            "mapped."
        )
    return int(axis) % rank


def _spread_axes(axes: Any, value: Tree, what: str) -> list[Any]:
    spread = tree.spread_prefix(axes, value, f"vmap: {what}")
    if len(spread) != len(tree.leaves(value)):
        raise ShapeError(f"vmap: {what} is {axes!r}, but must give each array an integer axis or None.")
    return spread


def _common_size(sizes: dict[int, int], name: Callable[[int], str]) -> int:
    if not sizes:
        raise ArgumentError("vmap has no array to map over. Give at least one argument an axis in in_axes.")
    first, size = next(iter(sizes.items()))
    for other, other_size in sizes.items():
        if other_size != size:
            raise ShapeError(
                f"vmap: the batch axis of {name(first)} has size {size}, but that of {name(other)} has size "
                f"{other_size}. Use None in in_axes for a value that is not mapped."
            )
    return size


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`f` applied to each example along an axis of its arguments, without a Python loop.

    `in_axes` and `out_axes` are an axis, None for a value that is not mapped, or a tree prefix of
    those. Keyword arguments are mapped along axis 0.
    """

    @wraps(f, "vmap")
    @public
    def mapped(*args: Any, **kwargs: Any) -> Any:
        prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        axes = _spread_axes(prefix, args, "in_axes") + [0] * len(tree.leaves(kwargs))
        leaves, treedef = tree.flatten((*args, kwargs))

        def name(i: int) -> str:
            position, *path = treedef.paths()[i]
            return "argument " + ".".join(map(str, path if position == len(args) else [position, *path]))

        sizes = {}
        for i, axis in enumerate(axes):
            if axis is not None:
                (x,), _ = boundary.flatten_arrays(leaves[i], "vmap: a mapped argument")
                axis = _check_axis(axis, len(shape_of(x)), lambda i=i: name(i))  # type: ignore[misc]
                leaves[i], sizes[i] = np.moveaxis(x, axis, 0) if axis else snapshot(x), x.shape[axis]
        size = _common_size(sizes, name)

        def call() -> tuple[list[tuple[Array, bool]], tree.TreeDef, Tree]:
            with Batch("vmap", f) as trace:
                trace.runs_users_code, trace.size = True, size
                given = [trace.attach(x) if i in sizes else boundary.private(x) for i, x in enumerate(leaves)]
                *inner, named = tree.unflatten(treedef, given)
                result = writes.call_on_copies("vmap", f, (args, kwargs), (inner, named))
                outs, out_def = boundary.flatten_arrays(result, "vmap: the result")
                return [*map(trace.unwrap, outs)], out_def, result

        roots = [f, *tree.structural(treedef), *(x for x in leaves if not isinstance(x, np.ndarray))]
        run = effects.run_once(
            "vmap", call, roots, lambda numbering, r: effects.values(numbering, (x for x, _ in r[0]))
        )
        unwrapped, out_def, result = run.result
        placed = []
        for i, axis in enumerate(_spread_axes(out_axes, result, "out_axes")):
            x, flag = unwrapped[i]
            if axis is None and flag:
                raise ShapeError(
                    f"vmap: {out_def.name(i, 'the result')} differs by example. Give it an axis in out_axes."
                )
            if axis is not None:
                x = with_batch(placement.colocated(strong(x), leaves[min(sizes)]), flag, size)
                axis = _check_axis(axis, x.ndim, lambda i=i: out_def.name(i, "the batched result"))  # type: ignore[misc]
            placed.append(boundary.own_copy(x) if axis is None else np.moveaxis(x, 0, axis) if axis else x)
        return tree.unflatten(out_def, boundary.fresh(placed, leaves))

    return mapped
