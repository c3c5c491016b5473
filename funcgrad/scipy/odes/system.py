"""An initial value problem, as a static part that programs are cached by and the numbers that they run on."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from funcgrad.control.bodies import Flags
from funcgrad.control.jit import jit_p
from funcgrad.core.errors import ConvergenceError, FuncgradError, Source
from funcgrad.core.graph import Graph, derivation
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import masks
from funcgrad.ops.checks import require
from funcgrad.ops.families import types_of, with_batch
from funcgrad.transforms.batching import vmap_flat
from funcgrad.transforms.forward import jvp_flat
from funcgrad.transforms.staging import derive


class System(NamedTuple):
    """`y' = f(t, y, *params)`. The state is the user's, followed by rows of sensitivities if there is a `parent`."""

    name: str  # of SciPy's function
    source: Source | None
    method: str
    f: Graph
    parent: "System | None" = None  # whose sensitivities these are. Its state and its params come first
    moving: Flags = ()  # which of the parent's params the sensitivities vary
    sparse: Any = None  # the plan for the Jacobian of a large system's `f`, as a function of `(t, *params, y)`

    @property
    def foreign(self) -> bool:
        return self.f.foreign

    @property
    def size(self) -> int:
        return self.f.in_types[1].shape[0]

    @property
    def original(self) -> "System":
        return self.parent.original if self.parent else self

    def own(self, params: Sequence[Array]) -> Sequence[Array]:
        """Its params, out of those of a system of its sensitivities."""
        return params[: len(self.f.inputs) - 2]

    def slope(self, t: Array, y: Array, params: Sequence[Array]) -> Array:
        return self.f(t, y, *self.own(params))[0]

    def sparse_entries(self, t: Array, y: Array, params: Sequence[Array]) -> Array:
        return self.sparse.entries([t, *self.own(params), y], y.dtype)

    def require(self, x: Array, ok: Array, cause: str, error: type[FuncgradError] = ConvergenceError) -> Array:
        return require(x, ok, error=error, message=f"{self.name}: {cause}", source=self.source)


class Problem(NamedTuple):
    """The numbers of one solve. Only `t0`, `y0`, `ts` and `params` have derivatives."""

    t0: Array
    y0: Array
    ts: Array  # the sorted times at which the state is wanted
    stops: Array  # sorted times that no step may cross. The last one is the end
    rtol: Array  # for each entry of the state, as `atol` is
    atol: Array
    max_step: Array
    first_step: Array  # or 0, to have it chosen
    params: Sequence[Array]

    def flat(self) -> list[Array]:
        return [*self[:-1], *self.params]

    @classmethod
    def of(cls, flat: Sequence[Any]) -> "Problem":
        """The inverse of `flat`, which also names the flags or the derivatives that go with such a list."""
        count = len(cls._fields) - 1
        return cls._make([*flat[:count], tuple(flat[count:])])


@derivation
def _program(system: System, job: Callable[..., Any], types: tuple[ArrayType, ...], count: int, *static: Any) -> Graph:
    return derive(lambda *args: job(system, Problem.of(args[count:]), args[:count], *static), types, system.name)


def run(job: Callable[..., Any], system: System, problem: Problem, more: Sequence[Array], *static: Hashable) -> list:
    """`job(system, problem, more, *static)` as one native program."""
    args = [*more, *problem.flat()]
    return jit_p(*args, body=_program(system, job, tuple(types_of(args)), len(more), *static))


def rows(f: Callable[..., Array], *args: Array) -> Array:
    """`f` of each row of the arguments, stacked."""
    (out,), (batched,) = vmap_flat(lambda *row: [f(*row)], args, [True] * len(args))
    return with_batch(out, batched, len(args[0]))


def along(f: Callable[..., Sequence[Array]], args: Sequence[Array], tangents: Sequence[Array]) -> Array:
    """The tangent of `f`'s first result. The tangents that are None, or left off the end, are zero."""
    outs, found = jvp_flat(f, args, [*tangents, *[None] * (len(args) - len(tangents))])
    return masks.dense(found[0], outs[0])


def written(x: Array, index: Array, value: Array) -> Array:
    """A loop's carry, with one row replaced."""
    x[index] = value
    return x


def largest(x: Array, axis: int | None = None) -> Array:
    return np.max(abs(x), axis, initial=0.0)
