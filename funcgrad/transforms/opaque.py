"""Calls of code that is never traced, and the rules that a primitive needs to make them."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from funcgrad.core import placement, tree
from funcgrad.core.errors import RuleError, TracingError, UntraceableRuleError
from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import bind, is_traced
from funcgrad.core.tree import TreeDef
from funcgrad.core.types import Array, ArrayType, Tree
from funcgrad.ops.casts import strong
from funcgrad.ops.families import batch_size, types_of, with_batch
from funcgrad.transforms.boundary import flatten_arrays, own_copy


class Result(NamedTuple):
    """The structure and types of what some opaque code returns."""

    treedef: TreeDef
    types: tuple[ArrayType, ...]


def _python_number(x: Array) -> Any:
    return (placement.unwrapped(x) if placement.is_wrapped(x) else np.asarray(x)).item()


class Opaque:
    """A call of code that is never traced. Its `result` types come from its first run, or from `predict`."""

    def __init__(self, name: str, code: Callable[..., Tree], key: Hashable, types: Sequence[ArrayType]) -> None:
        self.name, self.code, self.types = name, code, types
        self.key = key, *types  # calls with equal keys do the same
        self.result: Result | None = None
        self.predict: Callable[[], Result] | None = None
        self.batched_code: Callable[..., Tree] | None = None

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and self.key == other.key

    def __repr__(self) -> str:
        return self.name

    def known_result(self) -> Result:
        self.result = self.result or self.predict()  # type: ignore[misc]
        return self.result

    def observe(self, code: Callable[..., Tree], args: Sequence[Array]) -> tuple[list[Array], Result]:
        copies = (
            _python_number(x) if of.weak and not np.ndim(x) else placement.unwrapped(own_copy(x))
            for x, of in zip(args, self.types, strict=True)
        )
        # A flag such as `converged` depends on the data, so here a Python bool is not structure.
        out = tree.map(lambda x: np.bool(x) if type(x) is bool else x, code(*copies), is_leaf=lambda x: type(x) is bool)
        leaves, treedef = flatten_arrays(out, f"the result of {self.name}")
        if any(is_traced(x) and not placement.is_wrapped(x) for x in leaves):
            raise TracingError(f"the forward rule of {self.name} closes over a traced value. Pass it as an argument.")
        outs = [own_copy(strong(x)) for x in leaves]
        return outs, Result(treedef, tuple(types_of(outs)))

    def run(self, args: Sequence[Array], vectorised: bool = False) -> list[Array]:
        outs, result = self.observe(self.batched_code if vectorised else self.code, args)  # type: ignore[arg-type]
        if vectorised:
            result = Result(result.treedef, tuple(of.unstacked() for of in result.types))
        self.result = self.result or result
        if result.treedef != self.result.treedef:
            raise RuleError(
                f"{self.name} returned {result.treedef}, where each example must give {self.result.treedef}. "
                "Containers and strings must not depend on the data."
            )
        if result.types != self.result.types or (vectorised and any(x.shape[:1] != args[0].shape[:1] for x in outs)):
            raise RuleError(
                f"{self.name} returned {', '.join(map(str, types_of(outs)))}, where each example must give "
                f"{', '.join(map(str, self.result.types))}. Shapes and dtypes must not depend on the data, and must "
                "agree with defshape and defbatch."
            )
        return outs


def _forward(*args: Array, call: Opaque, depth: int) -> list[Array]:
    """Run the call on each example along the first `depth` axes, which all of the arguments have."""
    if not depth:
        return call.run(args)
    batch = args[0].shape[:depth]
    if not math.prod(batch):
        return [np.zeros(of.shape, of.dtype) for of in _shape(*args, call=call, depth=depth)]
    if call.batched_code:
        outs = call.run([x.reshape(math.prod(batch), *x.shape[depth:]) for x in args], vectorised=True)
    else:
        examples = [call.run([x[i] for x in args]) for i in np.ndindex(batch)]
        outs = [np.stack(column) for column in zip(*examples, strict=True)]
    return [x.reshape(batch + x.shape[1:]) for x in outs]


def _shape(*types: Any, call: Opaque, depth: int) -> list[ArrayType]:
    batch = types[0].shape[:depth] if depth else ()
    return [ArrayType(batch + of.shape, of.dtype) for of in call.known_result().types]


def _refuse_derivative(*_: Any, call: Opaque, depth: int) -> NoReturn:
    raise UntraceableRuleError(
        f"{call.name} is not traceable, so there is no forward mode or second derivative through it. Write the rule "
        "with NumPy operations and other primitives, or add defjvp."
    )


_serials = itertools.count()


class OpaquePrimitive(Primitive):
    """A user's primitive as the traces see it. Its derivatives come from the `custom_call` around it."""

    def __init__(self, name: str) -> None:
        rules: dict[str, Any] = {"linearize": _refuse_derivative, "jvp": _refuse_derivative, "batch": self._batch}
        rules |= dict.fromkeys(("multiple", "nests", "foreign", "replaceable"), True)
        super().__init__(name, _forward, shape=_shape, **rules)
        self.serial = next(_serials)
        self.programs: Any = None  # the compiler's cache of the programs that call it

    def run(self, call: Opaque, *args: Array, depth: int = 0) -> list[Array]:
        return bind(self, args, {"call": call, "depth": depth})

    def _batch(self, batched: Sequence[bool], *args: Array, call: Opaque, depth: int) -> Any:
        size = batch_size(batched, args)
        spread = (with_batch(strong(x), flag, size) for x, flag in zip(args, batched, strict=True))
        outs = self.run(call, *spread, depth=depth + 1)
        return outs, [True] * len(outs)
