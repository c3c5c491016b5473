"""`Primitive`, an operation with its rules, and the registry of them all."""

import importlib
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from funcgrad.core.errors import RuleError
from funcgrad.core.lowering import LoweringRule
from funcgrad.core.nans import watching_nans
from funcgrad.core.tracer import TRACER_TYPES, bind
from funcgrad.core.types import Array, Params, Shape

Rule: TypeAlias = Callable[..., Any]
Subscripts: TypeAlias = Sequence[Sequence[Hashable]]  # for each operand and then each result, a label per axis

OUT, SHAPE = -1, -2
_READS = {"x": 0, "y": 1, "z": 2, "w": 3, "out": OUT, "shape_in": SHAPE}

_registry: dict[str, "Primitive"] = {}
registry: Mapping[str, "Primitive"] = MappingProxyType(_registry)
"""Every primitive by name, built-in ones included. It is read-only."""


class Vjp(NamedTuple):
    """One argument's VJP rule, and the positions of the values that the tape must keep for it."""

    rule: Rule
    reads: tuple[int, ...]

    @classmethod
    def of(cls, rule: Rule) -> "Vjp":
        """A rule's parameters declare what it reads, after the cotangent.

        `x`, `y`, `z` and `w` are the arguments, `out` is the result, and `shape_in` is the shape of the
        argument that the rule is for.
        """
        code = rule.__code__
        return cls(rule, tuple(_READS[name] for name in code.co_varnames[1 : code.co_argcount]))


def broadcast_subscripts(*shapes: Shape, **_: Any) -> Subscripts:
    """The `subscripts` rule of an operation whose axes line up from the last, as in broadcasting."""
    return [range(-len(shape), 0) for shape in shapes]


class Primitive:
    """An operation that transforms do not look into. Call it as a function; keywords are static.

    Attributes:
        forward: `(*args, **params) -> out` on plain arrays. With `multiple`, `out` is a sequence.
        shape: `(*types, **params) -> type`, or a sequence of them.
        vjps: one `Vjp` per argument. An empty tuple says that the result has no derivative.
        linearize: the joint alternative to `vjps`, `(wanted, keep, *args, **params) -> (out, pullback)`.
            The pullback returns a cotangent per argument. Whatever it reads of an argument that is
            not wanted must go through `keep`.
        operand_dtypes: `(*types, **params)`, the dtypes that an elementwise operation casts its operands to.
        jvp: `(tangents, *args, **params) -> (out, tangent)`, with None for a zero tangent.
        batch: `(batched, *args, **params) -> out`, with the batch on axis 0. With `multiple` it
            returns `(outs, batched)`.
        lower: `(emitter, *operands, **params) -> result`, for native code. `core/lowering.py` describes the emitter.
        lower_add: `(emitter, total, *operands, **params)`, which adds the result to `total`.
        subscripts: `(*shapes, **params)`, given the operands' and then the results' shapes, labels the axes of each as
            `einsum` would. A label that no result has is summed over, and None marks an axis that is needed whole, as
            all are without this rule. Threads can share a loop along the other axes. An elementwise operation has
            `broadcast_subscripts`.
        resized: `(new, **params) -> params`, for a result of the shape `new`. It is needed with `subscripts` if the
            parameters state sizes.
        additive: `f(a + b) == f(a) + f(b)`, in all operands at once. Each thread may then apply it to its own term of
            a sum.
        on_device: the forward rule for arrays on a GPU, such as CuPy's. Without it they are refused, but an elementwise
            operation or one that `nests` uses `forward`.
        nests: its forward rule runs other primitives, and so can be given tracers.
        foreign: it runs a user's rules, which may read state that changes.
        effect: it does something besides computing its result, so it is never dropped, moved or repeated.
        replaceable: a later primitive may take its name.
    """

    def __init__(
        self,
        name: str,
        forward: Rule,
        *,
        shape: Rule,
        batch: Rule,
        vjps: tuple[Rule | None, ...] | None = None,
        linearize: Rule | None = None,
        jvp: Rule | None = None,
        lower: LoweringRule | None = None,
        lower_add: LoweringRule | None = None,
        operand_dtypes: Rule | None = None,
        subscripts: Callable[..., Subscripts] | None = None,
        resized: Callable[..., Params] | None = None,
        additive: bool = False,
        on_device: Rule | None = None,
        multiple: bool = False,
        nests: bool = False,
        foreign: bool = False,
        effect: bool = False,
        replaceable: bool = False,
        registered: bool = True,
    ) -> None:
        self.name = name
        self.forward = forward
        self.shape = shape
        self.batch = batch
        self.vjps = None if vjps is None else tuple(rule and Vjp.of(rule) for rule in vjps)
        self.linearize = linearize
        self.jvp = jvp
        self.lower = lower
        self.lower_add = lower_add
        self.operand_dtypes = operand_dtypes
        self.pointwise = operand_dtypes is not None
        self.subscripts = subscripts or (broadcast_subscripts if self.pointwise else None)
        self.resized = resized
        self.additive = additive
        self.on_device = on_device
        self.multiple = multiple
        self.nests = nests
        self.foreign = foreign
        self.effect = effect
        self.replaceable = replaceable
        self._module = _module_being_run()  # for unpickling, since SciPy's are registered only on first use
        if registered:  # the compiler's own are not, since no user meets them
            _register(self)

    def __call__(self, *args: Array, **params: Any) -> Any:
        if TRACER_TYPES.isdisjoint(map(type, args)) and not watching_nans.get():  # as in most rules, most of the time
            return self.forward(*args, **params)
        return bind(self, args, params)

    def label(self, params: Params) -> str:
        """Its name in messages: for a `custom_call` the name of the user's function, and otherwise its own."""
        return str(params.get("rules", self.name))

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def __reduce__(self) -> Any:
        return _registered, (self.name, self._module)


def _module_being_run() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals.get("__name__", "__main__")


def _registered(name: str, module: str) -> Primitive:
    importlib.import_module(module)
    if name not in _registry:
        raise RuleError(f"this process has no primitive '{name}' to unpickle. Import the module that defines it first.")
    return _registry[name]


def _register(primitive: Primitive) -> None:
    earlier = _registry.get(primitive.name)
    if earlier is not None and not earlier.replaceable:
        raise RuleError(f"'{primitive.name}' is a built-in primitive, which cannot be replaced. Pass another name=.")
    _registry[primitive.name] = primitive
