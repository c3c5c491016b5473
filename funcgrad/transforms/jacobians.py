"""Jacobians and Hessians: one derivative, batched over the unit vectors."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ParamSpec

import numpy as np

from funcgrad.core import placement, tree
from funcgrad.core.errors import ArgumentError
from funcgrad.core.graph import muted
from funcgrad.core.scopes import Setting
from funcgrad.core.tree import TreeDef
from funcgrad.core.types import Array, ArrayType, Tree
from funcgrad.ops import masks
from funcgrad.ops.casts import cast
from funcgrad.ops.families import types_of, with_batch
from funcgrad.ops.masks import Derivative, Masked
from funcgrad.transforms import boundary, effects
from funcgrad.transforms.batching import vmap_flat
from funcgrad.transforms.boundary import Selection
from funcgrad.transforms.forward import Pushforward, jvp, require_tuples
from funcgrad.transforms.numbering import Numbering
from funcgrad.transforms.public import public
from funcgrad.transforms.reverse import Recording, finished, grad, require_complex
from funcgrad.transforms.wrappers import wraps

P = ParamSpec("P")


def _check_chunk_size(chunk_size: Any) -> None:
    if chunk_size is not None and not (isinstance(chunk_size, int | np.integer) and chunk_size > 0):
        raise ArgumentError(f"chunk_size must be a positive integer or None, not {chunk_size!r}.")


def _chunks(types: Sequence[ArrayType], chunk_size: int | None) -> Iterator[tuple[int, list[range]]]:
    """Split the unit vectors into chunks. Yield each one's size, and its range relative to each leaf's first entry."""
    *starts, total = itertools.accumulate((math.prod(of.shape) for of in types), initial=0)
    step = chunk_size or total or 1
    for first in range(0, total or 1, step):
        count = min(step, total - first)
        yield count, [range(first - start, first - start + count) for start in starts]


def _columns(
    linear: Callable[[list[Derivative]], Sequence[Array]], seeds_of: Sequence[Array], chunk_size: int | None, name: str
) -> list[list[list[Array]]]:
    """Apply `linear` to every unit vector of the leaves `seeds_of`.

    The result at `[leaf][output]` is a list of chunks, to be concatenated along axis 0.
    """
    types, anchor = types_of(seeds_of), next(iter(seeds_of), None)
    pieces: list[list[list[Array]]] = [[] for _ in types]

    def seeded(*hot: Array) -> Sequence[Array]:
        # The zeros of a unit vector are structural, so one infinite slope spoils no other entry.
        return linear(
            [None if m is None else Masked(cast(m, of.dtype), m, True) for m, of in zip(hot, types, strict=True)]
        )

    for count, spans in _chunks(types, chunk_size):
        rows = [
            slice(max(-span.start, 0), max(math.prod(of.shape) - span.start, 0))
            for of, span in zip(types, spans, strict=True)
        ]
        hot = [
            placement.colocated(np.eye(count, math.prod(of.shape), span.start, bool).reshape(count, *of.shape), x)
            if of.inexact and span[row]
            else None
            for x, of, span, row in zip(seeds_of, types, spans, rows, strict=True)
        ]
        results, batched = vmap_flat(seeded, hot, [True] * len(hot), name)
        results = [
            with_batch(placement.colocated(x, anchor), flag, count) for x, flag in zip(results, batched, strict=True)
        ]
        for leaf, (span, row) in enumerate(zip(spans, rows, strict=True)):
            if span[row] or not pieces[leaf]:
                pieces[leaf].append([x[row] for x in results])
    return [[list(parts) for parts in zip(*chunks, strict=True)] for chunks in pieces]


def _block(parts: list[Array], axis: int, out: ArrayType, arg: ArrayType) -> Array:
    joined = np.concatenate([np.moveaxis(part, 0, axis) for part in parts], axis)
    parts.clear()
    return joined.reshape(out.shape + arg.shape)[()]


def _nested(out_def: TreeDef, in_def: TreeDef, blocks: list[list[Array]]) -> Tree:
    return tree.unflatten(out_def._replace(labels=()), [tree.unflatten(in_def, row) for row in blocks])


def _check_field(name: str, seeded: Sequence[Array], others: Sequence[Array], holomorphic: bool, repair: str) -> None:
    if holomorphic:
        require_complex([*seeded, *others], name)
    elif any(of.dtype.kind == "c" for of in types_of(seeded)):
        raise ArgumentError(f"{name} needs real {repair}, or holomorphic=True.")


def jacfwd(
    f: Callable[P, Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    chunk_size: int | None = None,
) -> Callable[P, Tree]:
    """The Jacobian by forward mode, which suits few inputs. Each block has shape `out.shape + arg.shape`.

    Over trees it has the result's structure, with the argument's structure at each leaf. `chunk_size` bounds how
    many columns are computed at a time; `f` then runs once per chunk. The other options are those of `grad`.
    """
    _check_chunk_size(chunk_size)
    argnums = boundary.checked_argnums(argnums, "jacfwd")

    @wraps(f, "jacfwd")
    @public
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        selection = Selection("jacfwd", argnums, args, kwargs)
        last: dict[str, Any] = {}

        def push(tangents: list[Derivative]) -> list[Array]:
            with Setting(muted, muted.get() or bool(last)):  # only the first chunk prints
                run = Pushforward("jacfwd", f, selection, tangents, has_aux)
            _check_field("jacfwd", selection.leaves, run.values, holomorphic, "arguments: use jacrev")
            last.update(types=types_of(run.values), treedef=run.treedef, aux=run.aux)
            return [*map(masks.dense, run.tangents, last["types"])]

        in_types = types_of(selection.leaves)

        def all_blocks() -> list[list[Array]]:
            columns = _columns(push, selection.leaves, chunk_size, "jacfwd")
            return [
                [_block(column[i], len(out.shape), out, arg) for column, arg in zip(columns, in_types, strict=True)]
                for i, out in enumerate(last["types"])
            ]

        def summary(numbering: Numbering, blocks: list[list[Array]]) -> Hashable:
            return effects.values(numbering, itertools.chain(*blocks))

        if chunk_size:  # each chunk must see the same function
            blocks = effects.run_once("jacfwd with chunk_size", all_blocks, [f, args, kwargs], summary).result
        else:
            blocks = all_blocks()
        result = _nested(last["treedef"], selection.treedef, blocks)
        return (result, last["aux"]) if has_aux else result

    return jacobian


def jacrev(
    f: Callable[P, Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    chunk_size: int | None = None,
) -> Callable[P, Tree]:
    """The Jacobian by reverse mode, which suits few outputs. It is laid out as that of `jacfwd`.

    `chunk_size` bounds how many rows are computed at a time. The other options are those of `grad`.
    """
    _check_chunk_size(chunk_size)
    argnums = boundary.checked_argnums(argnums, "jacrev")

    @wraps(f, "jacrev")
    @public
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        selection = Selection("jacrev", argnums, args, kwargs, allow_int)
        run = Recording("jacrev", f, selection, has_aux, lasting=False)
        _check_field("jacrev", run.values, selection.leaves, holomorphic, "results: use jacfwd")
        in_types, out_types = types_of(selection.leaves), types_of(run.values)

        def pull(seeds: list[Derivative]) -> list[Array]:
            return [*map(masks.dense, run.tape.pull(run.slots, seeds), in_types)]

        if [of.shape for of in out_types] == [()] and out_types[0].inexact:  # a gradient needs no batch
            blocks = [
                finished(pull([placement.colocated(out_types[0].dtype.type(1), run.values[0])]), selection.leaves)
            ]
        else:
            rows = zip(_columns(pull, run.values, chunk_size, "jacrev"), out_types, strict=True)
            blocks = [
                [_block(parts, 0, out, arg) for parts, arg in zip(row, in_types, strict=True)] for row, out in rows
            ]
        result = _nested(run.treedef, selection.treedef, blocks)
        return (result, run.aux) if has_aux else result

    return jacobian


def hessian(
    f: Callable[P, Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    chunk_size: int | None = None,
) -> Callable[P, Tree]:
    """The Hessian, by forward mode over reverse mode. The options are those of `jacfwd`.

    For a scalar function of one array `x`, its shape is `x.shape + x.shape`.
    """
    inner = jacrev(f, argnums, has_aux, holomorphic, chunk_size=chunk_size)
    return jacfwd(inner, argnums, has_aux, holomorphic, chunk_size=chunk_size)


@public
def hvp(f: Callable[..., Any], primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Tree, ...]:
    """The Hessian of a scalar function times `tangents`, as a tuple with one product per primal.

    The Hessian is never formed. SciPy's `hessp` is `lambda x, p: fg.hvp(f, (x,), (p,))[0]`.
    """
    require_tuples("hvp", primals, tangents)

    # Reverse over forward mode is cheaper than forward over reverse, which also computes f's gradient.
    @wraps(f, "hvp")
    def slope(*args: Tree) -> Tree:
        return jvp(f, args, tangents)[1]

    return grad(slope, range(len(primals)))(*primals)
