"""`@fg.primitive`: a user's operation, whose forward rule is any code on plain arrays."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError, EscapedTracerError, RuleError
from funcgrad.core.graph import hashable
from funcgrad.core.primitive import Rule, registry
from funcgrad.core.tracer import example_of, is_traced, snapshot
from funcgrad.core.tree import TreeDef
from funcgrad.core.types import Array, ArrayType, Params, Tree
from funcgrad.numpy.arrays.operands import operand
from funcgrad.ops import masks
from funcgrad.ops.families import types_of
from funcgrad.pickling.functions import Portable
from funcgrad.transforms.boundary import own_copy, private
from funcgrad.transforms.custom import checked_derivative, checked_derivatives, dense_copies
from funcgrad.transforms.opaque import Opaque, OpaquePrimitive, Result
from funcgrad.transforms.public import public
from funcgrad.transforms.residuals import Shelf, Ticket, is_numeric
from funcgrad.transforms.rules import Rules, custom_call, jvp_from_vjp, vjp_from_jvp

_tickets = itertools.count()


def _stand_in(of: ArrayType) -> np.ndarray:
    """A dummy argument that most code accepts: positive, and positive definite if it is square."""
    value = np.full(of.shape, 0.5)
    if len(of.shape) > 1 and of.shape[-1] == of.shape[-2]:
        value += np.eye(of.shape[-1])
    return value.astype(of.dtype)


def _static_key(value: Any) -> Hashable:
    leaves, treedef = tree.flatten(value)
    keys = [hashable(x) if isinstance(x, Hashable | np.ndarray) else id(x) for x in leaves]
    return treedef, *keys


def _with_keywords(code: Callable[..., Any], keywords: Params) -> Callable[..., Any]:
    return lambda *args: code(*args, **private(keywords))


class ForeignPrimitive(Portable, OpaquePrimitive):
    """What `@fg.primitive` returns. One VJP rule gives it every transform."""

    def __init__(self, function: Callable[..., Any], name: str, residuals: bool) -> None:
        super().__init__(name)
        functools.update_wrapper(self, function, updated=())
        self._function, self._residuals = function, residuals
        self._rules: dict[str, Any] = {}
        self._results: dict[Hashable, Result] = {}  # recent calls' result types, for staging without example values
        self._shelf = Shelf()  # what it saved that is not arrays

    def __funcgrad_reaches__(self) -> tuple[Any, ...]:
        """What `jit` must watch: the rules. The forward function runs at every call, so it needs no watching."""
        return (self._rules,)

    def __getstate__(self) -> dict[str, Any]:
        return {"arguments": (self._function, self.name, self._residuals), "rules": self._rules}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ForeignPrimitive.__init__(self, *state["arguments"])
        self._rules = state["rules"]

    def __copy__(self) -> Self:  # a copy would take its place in the registry
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def defvjp(self, *rules: Rule | None) -> None:
        """One `rule(g, out, *args, **keywords) -> cotangent` per argument, or None where there is no derivative."""
        self._rules["vjp"] = rules

    def defvjp_all(self, rule: Rule) -> None:
        """`rule(g, out, *args, **keywords)` returns a tuple of all the cotangents at once."""
        self._rules["vjp"] = rule

    def defjvp(self, *rules: Rule | None) -> None:
        """One `rule(t, out, *args, **keywords)` per argument: what its tangent `t` adds to the result's."""
        self._rules["jvp"] = rules

    def defbatch(self, rule: Rule) -> None:
        """`rule(*args, **keywords)` is the forward rule for arguments and results with a leading batch axis."""
        self._rules["batch"] = rule

    def defshape(self, rule: Rule) -> None:
        """`rule(*args, **keywords)` gets arrays of zeros, and returns arrays with the result's shapes and dtypes."""
        self._rules["shape"] = rule

    @public
    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if any(map(is_traced, tree.leaves(keywords))):
            raise ArgumentError(f"{self.name}: keywords are static, but one is traced. Pass that array by position.")
        operands = [
            operand(x, f"{self.name}: positional argument {i} (static ones go by keyword)") for i, x in enumerate(args)
        ]
        application = _Application(self, operands, tree.map(own_copy, keywords))
        return application.parts(application.leaves(operands, for_rule=False))[0]

    def _with_ticket(self, code: Callable[..., Any], keeps: bool, *args: Array) -> Any:
        """Run the forward rule, and put a ticket in place of residuals that are not arrays."""
        result = code(*args)
        if not (self._residuals and isinstance(result, tuple) and len(result) == 2) or is_numeric(result[1]):
            return result
        number = np.float64(next(_tickets))
        if keeps:
            self._shelf.put(number, result[1])
        return result[0], Ticket(number)

    def _opaque(self, args: Sequence[Array], keywords: Params, keeps: bool = False) -> Opaque:
        key = _static_key(keywords), self._rules.get("batch"), keeps
        code = functools.partial(self._with_ticket, _with_keywords(self._function, keywords), keeps)
        call = Opaque(self.name, code, key, types_of(args))
        call.predict = functools.partial(self._predict, call, [*map(snapshot, args)], keywords)
        if "batch" in self._rules:
            call.batched_code = _with_keywords(self._rules["batch"], keywords)
        return call

    def _predict(self, call: Opaque, args: Sequence[Array], keywords: Params) -> Result:
        if "shape" in self._rules:
            zeros = dense_copies([None] * len(args), call.types)
            rule = functools.partial(self._with_ticket, _with_keywords(self._rules["shape"], keywords), False)
            return call.observe(rule, zeros)[1]
        failure = None
        for values in (map(example_of, args), map(_stand_in, call.types)):
            try:
                with np.errstate(all="ignore"):
                    values = list(values)  # type: ignore[assignment]
                    if not any(x is None for x in values):
                        return call.observe(call.code, values)[1]  # type: ignore[arg-type]
            except Exception as error:  # the example may belong to a branch that will not be taken
                failure = failure or error
            if call.key in self._results:
                return self._results[call.key]
        raise RuleError(
            f"{self.name} raised {failure!r} when it was run to find its shapes. Add defshape."
        ) from failure

    def _remember(self, call: Opaque) -> Result:
        if len(self._results) > 64:
            self._results.clear()
        return self._results.setdefault(call.key, call.known_result())


class _Application:
    """One call of a user's primitive, with its rules in flat form. Its leaves are those of `out`, then of `saved`."""

    def __init__(self, primitive: ForeignPrimitive, args: Sequence[Array], keywords: Params) -> None:
        self.primitive, self.keywords, self.name = primitive, keywords, primitive.name
        self.call = primitive._opaque(args, keywords)
        self.vjps, self.jvps = primitive._rules.get("vjp"), primitive._rules.get("jvp")
        self.held: dict[Hashable, Any] = {}  # saved objects whose tickets are plain, which live as long as the tape

    def leaves(self, args: Sequence[Array], for_rule: bool = True) -> list[Array]:
        call, keeps = self.call, for_rule and self.primitive._residuals
        if keeps:
            call = self.primitive._opaque(args, self.keywords, keeps=True)
            call.result, call.predict = self.call.result, self.call.known_result
        run = functools.partial(self.primitive.run, call)
        leaves = custom_call(*args, rules=Rules(self.name, run, self.vjp, self.refuse_saved if keeps else self.jvp))
        self.call.result = call.result
        self.primitive._remember(self.call)
        if keeps and self.has_ticket and not is_traced(leaves[-1]):
            self.held |= self.primitive._shelf.pop(leaves[-1])
        return leaves

    @property
    def has_ticket(self) -> bool:
        """Whether the last leaf is a ticket for what the forward rule saved."""
        return type(self.parts([0] * len(self.call.known_result().types))[1]) is Ticket

    def saved(self, args: Sequence[Array], leaves: Sequence[Array]) -> Any:
        """What the rules get as `out`. An object that is no longer kept is made again."""
        if type(saved := self.parts(leaves)[1]) is not Ticket:
            return saved
        if saved.number in self.held:
            return self.held[saved.number]
        again = functools.partial(_with_keywords(self.primitive._function, self.keywords), *args)
        return self.primitive._shelf.get(saved.number, lambda: again()[1], take=True)

    def run_rule(self, kind: str, code: Rule, key: Hashable, flat: Sequence[Array], types: Any) -> list[Array]:
        """Trace a rule if that is possible. Otherwise run it as an opaque call, which works under vmap and in loops."""
        try:
            if not (self.has_ticket and is_traced(flat[-1])):
                return code(*flat)
        except Exception as error:  # a tracer may cause any error. A real fault recurs on plain values
            if isinstance(error, EscapedTracerError | RuleError) or not any(map(is_traced, flat)):
                raise
        call = Opaque(f"the {kind} rule of {self.name}", code, (self.call.key, key), types_of(flat))
        call.result = Result(tree.flatten([0] * len(types))[1], tuple(of.strong() for of in types))
        return self.primitive.run(call, *flat)

    def parts(self, leaves: Sequence[Any]) -> tuple[Tree, Tree]:
        """The result, and what the rules get as `out`."""
        result = tree.unflatten(self.call.known_result().treedef, leaves)
        if not self.primitive._residuals:
            return result, result
        if not isinstance(result, tuple) or len(result) != 2:
            raise RuleError(f"with residuals=True, the forward rule of {self.name} must return a pair (out, saved).")
        return result

    def out_layout(self) -> tuple[TreeDef, Sequence[ArrayType]]:
        types = self.call.known_result().types
        treedef = tree.flatten(self.parts([0] * len(types))[0])[1]
        return treedef, types[: treedef.num_leaves]

    def refuse_saved(self, *_: Any) -> NoReturn:
        raise RuleError(
            f"a higher derivative of {self.name} would go through the values that it saved, which have none. Drop "
            "residuals=True, and let the rule compute them from the arguments."
        )

    def rule_for(self, rules: Sequence[Rule | None] | None, position: int, kind: str) -> Rule:
        rule = rules[position] if rules and position < len(rules) else None
        if rule is None:
            raise RuleError(
                f"{self.name} has no {kind} rule for argument {position}. Give it one with def{kind.lower()}, or pass "
                "fg.stop_gradient(x) there."
            )
        return rule

    def use(self, rule: Rule, derivative: Callable[[], Tree], values: Sequence[Array]) -> Any:
        """Call a rule on copies of `values`, which are the arguments and then the leaves."""
        copies, count = [*map(own_copy, values)], len(self.call.types)
        args = derivative(), self.saved([*map(own_copy, values[:count])], copies[count:]), *copies[:count]
        try:
            return rule(*args, **private(self.keywords))
        except TypeError as error:
            if error.__traceback__.tb_next:  # type: ignore[union-attr]  # the rule did start
                raise
            raise RuleError(
                f"a rule of {self.name} could not be called: {error}. It is given the derivative, the result, every "
                "argument and the keywords, as in lambda g, out, x: ..."
            ) from None

    def jvp(self, tangents: Sequence[Array], *args: Array) -> Any:
        if self.jvps is None:
            return jvp_from_vjp(self.name, self.user_vjp)(tangents, *args)
        return self.user_jvp(tangents, *args)

    def vjp(self, wanted: Sequence[bool], *args: Array) -> Any:
        rule = vjp_from_jvp(self.name, self.user_jvp) if self.vjps is None and self.jvps else self.user_vjp
        leaves, residuals, backward = rule(wanted, *args)

        def guarded(residuals: Sequence[Array], gs: Sequence[Array]) -> Sequence[Array]:
            if any(g is not None for g in gs[len(self.out_layout()[1]) :]):
                self.refuse_saved()
            return backward(residuals, gs)

        return leaves, residuals, guarded

    def user_jvp(self, tangents: Sequence[Array], *args: Array) -> Any:
        leaves = self.leaves(args)
        treedef, types = self.out_layout()

        def term(rule: Rule, i: int, tangent: Array, *values: Array) -> list[Array]:
            if (found := self.use(rule, functools.partial(own_copy, tangent), values)) is None:
                raise RuleError(f"the JVP rule of {self.name} returned None for argument {i}. Return an array.")
            return checked_derivatives(found, treedef, types, f"the JVP of {self.name}")

        def dense_term(*given: Any) -> list[Array]:
            return dense_copies(term(*given), types)

        total: list[Array] = [None] * len(types)
        for i, tangent in enumerate(tangents):
            if tangent is not None:
                rule, flat = self.rule_for(self.jvps, i, "JVP"), [tangent, *args, *leaves]
                if self.has_ticket:
                    ts = self.run_rule("JVP", functools.partial(dense_term, rule, i), (rule, i), flat, types)
                    ts = [t if of.inexact else None for t, of in zip(ts, types, strict=True)]
                else:
                    ts = term(rule, i, *flat)
                total = [*map(masks.add, total, ts)]
        return leaves, total + [None] * (len(leaves) - len(types))

    def user_vjp(self, wanted: Sequence[bool], *args: Array) -> Any:
        positions = [i for i, flag in enumerate(wanted) if flag]
        rules = [self.vjps] if callable(self.vjps) else [self.rule_for(self.vjps, i, "VJP") for i in positions]
        leaves = self.leaves(args)
        (treedef, out_types), in_types = self.out_layout(), self.call.types

        def cotangents(*flat: Array) -> list[Array]:
            gs, values = flat[: len(out_types)], flat[len(out_types) :]
            ds = [self.use(rule, lambda: tree.unflatten(treedef, map(own_copy, gs)), values) for rule in rules]
            if callable(self.vjps):
                if not isinstance(ds[0], tuple | list) or len(ds[0]) != len(wanted):
                    raise RuleError(
                        f"the defvjp_all rule of {self.name} must return a tuple of {len(wanted)} cotangents."
                    )
                ds = [ds[0][i] for i in positions]
            for d, i in zip(ds, positions, strict=True):
                if d is None:
                    raise RuleError(f"the VJP rule of {self.name} returned None for argument {i}. Return an array.")
            what = f"the VJP of {self.name} for argument "
            return [checked_derivative(d, in_types[i], f"{what}{i}") for d, i in zip(ds, positions, strict=True)]

        def backward(residuals: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
            flat = [*dense_copies(gs[: len(out_types)], out_types), *residuals]
            ds = self.run_rule("VJP", cotangents, (*rules, *positions), flat, [in_types[i] for i in positions])
            found = dict(zip(positions, ds, strict=True))
            return [found.get(i) for i in range(len(wanted))]

        return leaves, [*args, *leaves], backward


def primitive(f: Callable[..., Any] | None = None, *, name: str | None = None, residuals: bool = False) -> Any:
    """Make a primitive of any code on plain arrays. Positional arguments are arrays; keywords are static.

    The result may be a tree. With `residuals=True`, `f` returns `(out, saved)`, and the rules get
    `saved` in place of `out`, which may be any object. It is registered under `name`, or else the function's
    own, which is qualified by its module if a built-in primitive has it.
    """
    if f is None:
        return functools.partial(primitive, name=name, residuals=residuals)
    if name is None:
        name = str(getattr(f, "__name__", type(f).__name__))
        if name in registry and not registry[name].replaceable:  # so that a new built-in breaks no program
            name = f"{getattr(f, '__module__', None)}.{name}"
    return ForeignPrimitive(f, name, residuals)
