"""`check_grads`: every mix of modes up to some order, at one point."""

import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError, UntraceableRuleError
from funcgrad.core.types import Array, Tree, type_of
from funcgrad.testing.flat import Flat, Layout, coarsest, flattened
from funcgrad.testing.jacobian import Accuracy, Jacobian, random_weights
from funcgrad.transforms.boundary import flatten_arrays
from funcgrad.transforms.forward import jvp
from funcgrad.transforms.reverse import vjp

_MODES = "rev", "fwd"  # reverse first: it can say which entry is wrong where forward mode would only refuse


def require_count(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise ArgumentError(f"{name} must be a whole number, 1 or more, but is {value!r}.")


@attrs.frozen
class DerivativeCheck:
    """A check's options. `modes=None` means both, but for forward mode through an untraceable VJP rule."""

    order: int
    modes: Sequence[str] | None
    rtol: float | None
    atol: float | None
    eps: float | None

    def __attrs_post_init__(self) -> None:
        require_count("order", self.order)
        modes = _MODES if self.modes is None else self.modes
        if not isinstance(modes, tuple | list) or not modes or any(mode not in _MODES for mode in modes):
            raise ArgumentError(f'modes must be ("fwd",), ("rev",) or ("fwd", "rev"), but is {modes!r}.')
        for name, value in {"rtol": self.rtol, "atol": self.atol, "eps": self.eps}.items():
            if value is not None and not (isinstance(value, numbers.Real) and 0 <= value < math.inf):
                raise ArgumentError(f"{name} must be None or a finite number that is not negative, but is {value!r}.")
        if self.eps == 0:
            raise ArgumentError("eps is the largest step of the differences, so it cannot be 0. Leave it as None.")

    def __call__(self, f: Callable[..., Tree], args: Sequence[Tree]) -> bool:
        """Raise if a derivative is wrong. Return whether finite differences could judge this point."""
        with np.errstate(all="ignore"):
            flat = flattened(f, args, only_floats=True)
            rtol = default_rtol([*flat.inputs, *flat.outputs]) if self.rtol is None else self.rtol
            wide = _widened(f, args, flat)
            return self._check([wide, flat] if wide else [flat], Accuracy(rtol, self.atol or 0.0, self.eps), ())

    def _check(self, flats: Sequence[Flat], accuracy: Accuracy, outer: tuple[str, ...]) -> bool:
        """`flats` is one function, in float64 first if its own dtype is narrower."""
        if not any(map(np.size, flats[0].inputs)) or not any(map(np.size, flats[0].outputs)):
            return True
        jacobians: list[Jacobian] = []
        for flat in flats:
            jacobians.append(Jacobian(flat, accuracy, outer, wide=jacobians[0] if jacobians else None))
        decided = {}
        for mode in (mode for mode in _MODES if mode in (self.modes or _MODES)):
            try:
                decided[mode] = max(jacobian.check(mode) for jacobian in jacobians)
            except UntraceableRuleError:
                if self.modes or mode == "rev":
                    raise
        if len(outer) + 1 < self.order:
            for mode in decided:
                decided[mode] &= self._check([_derivative(flat, mode) for flat in flats], accuracy, (mode, *outer))
        return all(decided.values())


def default_rtol(leaves: Sequence[Array]) -> float:
    return max(1e-5, math.sqrt(coarsest(leaves).eps) / 2)


def _widened(f: Callable[..., Tree], args: Sequence[Tree], narrow: Flat) -> Flat | None:
    """The same point in float64, where differences see faults that float32's rounding would hide."""
    if coarsest(narrow.inputs).bits == 64:
        return None
    leaves, treedef = flatten_arrays(tuple(args), "the arguments")
    wide = [x.astype(np.result_type(x, float)) if type_of(x).inexact and not type_of(x).weak else x for x in leaves]
    try:
        flat = flattened(f, tree.unflatten(treedef, wide), only_floats=True)
    except Exception:  # foreign code may take one dtype only
        return None
    same_shapes = [*map(np.shape, flat.outputs)] == [*map(np.shape, narrow.outputs)]
    return flat if same_shapes and coarsest(flat.outputs).bits == 64 else None


def _derivative(flat: Flat, mode: str) -> Flat:
    """A JVP or a VJP as a function to check in its turn, in both the point and the seeds."""
    count, forward = len(flat.inputs), mode == "fwd"
    kind = "tangent" if forward else "cotangent"

    def function(*args: Array) -> list[Array]:
        if forward:
            return jvp(flat.function, args[:count], args[count:])[1]
        return list(vjp(flat.function, *args[:count])[1](list(args[count:])))

    seeded = Layout(flat.inputs, flat.input_names) if forward else Layout(flat.outputs, flat.output_names)
    inputs = [*flat.inputs, *seeded.leaves(random_weights(seeded.size, count + 1))]
    return Flat(
        function,
        inputs,
        [*flat.input_names, *(f"the {kind} of {name}" for name in seeded.names)],
        function(*inputs),
        [f"the {kind} of {name}" for name in (flat.output_names if forward else flat.input_names)],
    )


def require_floats(check: str, args: Sequence[Tree]) -> None:
    if not any(type_of(x).inexact for x in flatten_arrays(tuple(args), f"{check}: the arguments")[0]):
        raise ArgumentError(f"{check} has nothing to differentiate: integers are held fixed. Pass floats (2.0, not 2).")


def check_grads(
    f: Callable[..., Tree],
    args: Sequence[Tree],
    order: int = 1,
    modes: Sequence[str] = ("fwd", "rev"),
    rtol: float | None = None,
    atol: float | None = None,
    eps: float | None = None,
) -> None:
    """Compare the derivatives of `f` at `args` with finite differences, in every mix of `modes` up to `order`.

    A wrong entry raises `AssertionError`. An entry may be off by `atol`, `rtol` of its size, and the
    error of the differences, whose largest step is `eps`. Integers are held fixed. Entries at a kink
    or outside the domain are passed over, with a warning if that leaves an argument unchecked.
    """
    check = DerivativeCheck(order, modes, rtol, atol, eps)
    if not callable(f) or not isinstance(args, tuple | list):
        raise ArgumentError("check_grads needs a function and a tuple of its arguments. Write check_grads(f, (x,)).")
    require_floats("check_grads", args)
    if not check(f, args):
        warnings.warn(
            "check_grads left an argument unchecked: finite differences are unreliable here, as at a kink, outside "
            "the domain or where rounding hides the slope. Try another point.",
            RuntimeWarning,
            stacklevel=2,
        )
