"""Checks that a function gives the same result when it is batched, staged or run in a loop."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from funcgrad.control.scan import scan
from funcgrad.core.types import Array, Tree, type_of
from funcgrad.ops.families import types_of
from funcgrad.testing.derivatives import default_rtol
from funcgrad.testing.flat import Flat, coarsest, flattened
from funcgrad.transforms.batching import vmap
from funcgrad.transforms.staging import stage

_EXAMPLES = 3


def _require_types(what: str, names: Sequence[str], found: Sequence[Any], expected: Sequence[Array]) -> None:
    if len(found) != len(expected):
        raise AssertionError(f"{what} gives {len(found)} arrays, but the function itself gives {len(expected)}")
    for name, of, real in zip(names, found, types_of(expected), strict=True):
        if of.strong() != real.strong():
            raise AssertionError(f"{what} gives {of} for {name}, but the function itself gives {real}")


def _require_values(what: str, flat: Flat, found: Sequence[Array], expected: Sequence[Array]) -> None:
    _require_types(what, flat.output_names, types_of(found), expected)
    leaves = [*flat.inputs, *expected]
    rtol, limits = default_rtol(leaves), coarsest(leaves)
    for name, ours, real in zip(flat.output_names, found, expected, strict=True):
        close = ours == real
        if type_of(real).inexact:  # another order of summation leaves a residue where terms cancel
            atol = 100 * limits.eps * abs(real[np.isfinite(real)]).max(initial=0) + limits.tiny
            close = np.isclose(ours, real, rtol, atol, equal_nan=True)
        if not close.all():
            index = tuple(np.argwhere(~close)[0].tolist())
            raise AssertionError(
                f"{what} gives {ours[index]} for {name}, index {index}, but a Python loop gives {real[index]}"
            )


def _variants(x: Array) -> np.ndarray:
    """Distinct examples that are likely to be valid: floats keep sign and symmetry, and indices their range."""
    if type_of(x).inexact:
        return np.stack([x * (1 - i / 64) for i in range(_EXAMPLES)])
    return np.stack([np.roll(x, i) for i in range(_EXAMPLES)])


def _looped(flat: Flat, mapped: Sequence[int]) -> tuple[Callable[..., list[Array]], list[Array], list[Array]]:
    """The function of the mapped inputs alone, stacks of examples for those, and what a loop over them gives."""

    def function(*rows: Array) -> list[Array]:
        given = dict(zip(mapped, rows, strict=True))
        return flat.function(*(given.get(i, x) for i, x in enumerate(flat.inputs)))

    def loop(stacks: list[Array]) -> list[Array]:
        results = [function(*rows) for rows in zip(*stacks, strict=True)]
        return [np.stack(column) for column in zip(*results, strict=True)]

    stacks = [_variants(flat.inputs[i]) for i in mapped]
    try:
        return function, stacks, loop(stacks)
    except Exception:  # a variant left the function's domain, which any error may signal
        stacks = [np.stack([flat.inputs[i]] * _EXAMPLES) for i in mapped]
        return function, stacks, loop(stacks)


@np.errstate(all="ignore")
def check_shape_rule(f: Callable[..., Tree], args: Sequence[Tree]) -> None:
    flat = flattened(f, args, only_floats=False)
    graph, _ = stage(flat.function, types_of(flat.inputs), "check_primitive", f, lambda: flat.inputs)
    _require_types("the shape rule", flat.output_names, graph.out_types, flat.outputs)


@np.errstate(all="ignore")
def check_batch_rule(f: Callable[..., Tree], args: Sequence[Tree]) -> None:
    """Batch all of the arrays together, and then each alone."""
    flat = flattened(f, args, only_floats=False)
    everything = tuple(range(len(flat.inputs)))
    for mapped in dict.fromkeys([everything, *zip(everything)]):
        function, stacks, expected = _looped(flat, mapped)
        what = f"the batch rule, over {' and '.join(flat.input_names[i] for i in mapped)},"
        _require_values(what, flat, vmap(function)(*stacks), expected)


@np.errstate(all="ignore")
def check_in_scan(f: Callable[..., Tree], args: Sequence[Tree]) -> None:
    flat = flattened(f, args, only_floats=False)
    function, stacks, expected = _looped(flat, range(len(flat.inputs)))
    _require_values("a scan", flat, scan(lambda _, rows: (None, function(*rows)), None, stacks)[1], expected)
