"""How `jit` answers Python's questions about a traced value: with this call's value, and a guard for later calls."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from funcgrad.control import bodies
from funcgrad.core import tree
from funcgrad.core.errors import ConversionError, Source, StateWarning, user_source, warn
from funcgrad.core.graph import Atom, Graph, Literal, Node, Var
from funcgrad.core.primitive import Primitive
from funcgrad.core.scopes import running
from funcgrad.core.tracer import Tracer, capturing, innermost, is_traced, tracer_of_type
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.array_likes import is_lazy
from funcgrad.numpy.arrays.lending import Loan
from funcgrad.numpy.arrays.operands import operand
from funcgrad.ops import casts, indexing, logic, shapes
from funcgrad.ops.checks import check_index, fail
from funcgrad.ops.guards import guard
from funcgrad.transforms.effects import Run
from funcgrad.transforms.printing import print_p
from funcgrad.transforms.replay import Replay
from funcgrad.transforms.staging import Stage
from funcgrad.watching.places import OBJECTS, Key, Place

MAX_GUARDS = 1000  # in one trace
REPAIR = (
    "Transform fg.adapt(f), which compiles Python's loops, branches and calls of math and np.array; or use fg.cond, "
    "fg.while_loop and np.where; or name an argument with few values in static_argnums"
)

_MOVES = {
    *(casts.weaken, casts.astype, casts.attach, casts.stop_gradient),
    *(shapes.reshape, shapes.transpose, shapes.broadcast, indexing.getitem),
}
_REPEATABLE = {guard, check_index, fail}  # the effects that leave no sign unless they raise
_ROUNDINGS = {logic.floor, logic.ceil, logic.trunc, logic.rint, logic.sign}


class Obstacle(NamedTuple):
    """Why a function runs uncompiled. One that is not `lasting` concerns a single call."""

    reason: str
    source: Source | None
    lasting: bool = True


class _Abandoned(BaseException):
    """Ends a trace. It is no `Exception`, so that the function's own handlers let it pass."""


def is_differentiated(x: Array) -> bool:
    return is_traced(x) and x.owner.keeps_values


def _effects(node: Node) -> set[Primitive]:
    if node.primitive.effect or not node.effects:
        return {node.primitive} if node.effects else set()
    return {effect for body in node.subgraphs() for inner in body.nodes for effect in _effects(inner)}


def _same(x: Array, expected: Array) -> Array:
    """Where `x` cannot be told from `expected`: a NaN matches a NaN, and the sign of a zero counts."""
    if x.dtype.kind == "c":
        return _same(x.real, expected.real) & _same(x.imag, expected.imag)
    if x.dtype.kind == "b" and not x.shape:
        return x if expected else ~x
    same = x == expected
    if x.dtype.kind == "f" and not expected.all():
        same = same & ((x != 0) | ((1 / x < 0) == np.signbit(expected)))
    if x.dtype.kind == "f" and np.isnan(expected).any():
        same = same | (np.isnan(x) & np.isnan(expected))
    return same


class Recorder:
    """Resolves the values of one stage of `jit`, which was called with `arguments`, and records their guards."""

    def __init__(self, stage: Stage, arguments: Sequence[Array]) -> None:
        self._stage, self._arguments = stage, dict(zip(stage.inputs, arguments, strict=True))
        self._plain, self._traced = Replay(stage.nodes, self._plain_input), Replay(stage.nodes, self._input)
        self._guarded: set[Atom] = set()
        self._count = 0  # of guards
        self._checked = 0  # nodes, whose effects are known not to raise in this call
        self._loans: list[Loan] = []
        self.converted: list[Var] = []  # the values whose derivatives were dropped
        self.conversion: Source | None = None  # the line of the last of those
        self.reusable = True  # unless an enclosing trace holds some of its guards
        self.speculative = False  # whether a guard belongs to a body that might not run
        self.obstacle: Obstacle | None = None
        stage.resolver, stage.loans = self, self._loans

    def run(self, f: Callable[[], Any]) -> Any:
        """The result of the function that is being traced, or a dummy if it met an obstacle."""
        try:
            result = f()
            for x in filter(is_lazy, tree.leaves(result)):  # finding its length may be an obstacle
                operand(x)
        except (Exception, _Abandoned):
            if not self._is_obstructed():
                raise
        return 0 if self._is_obstructed() else result

    def made(self, graph: Graph) -> bool:
        return graph.inputs == (*self._stage.closure, *self._stage.inputs)

    def close(self) -> None:
        """Break the cycle with the stage, so that the arguments and examples are freed at once."""
        self._stage.resolver = self._stage.loans = None
        del self._plain, self._traced

    def _is_obstructed(self) -> bool:
        if self.obstacle is None and (broken := next((loan for loan in self._loans if loan.broken), None)):
            reason = "this line makes a plain array of a traced one, and one of the two is then written. Transform "
            self.obstacle = Obstacle(f"{reason}fg.adapt(f), or convert with np.array, which copies", broken.source)
        return self.obstacle is not None

    def abandon(self, reason: str, lasting: bool = True) -> NoReturn:
        self.obstacle = self.obstacle or Obstacle(reason, user_source(), lasting)
        raise _Abandoned

    def _input(self, var: Var) -> Array:
        return self._arguments[var] if var in self._arguments else self._stage.closure[var]

    def _plain_input(self, var: Var) -> Array:
        return None if is_traced(value := innermost(self._input(var))) else value

    def resolve(self, x: Tracer, use: str, converts: bool) -> Array:
        if self.obstacle:  # compiled code has swallowed the exception
            raise _Abandoned
        var, traces = x.payload, running.get()
        inner = traces[traces.index(self._stage) + 1 :] if self._stage in traces else ()
        speculative = any(trace.stages and trace.resolver is None for trace in inner)
        try:
            self._check_effects()
            value = self._plain.value(var)
            if value is None or (converts and var.type.inexact and self._has_derivatives()):
                outer = self._traced.value(var)
                if value is None or is_traced(outer):
                    self.reusable = False
                    return outer
        except Exception:
            if speculative:
                return x
            # Python would have raised this earlier, perhaps into a handler. Only running the function can tell.
            self.abandon("an operation raises an error that the function catches. Test its operands instead", False)
        self.speculative |= speculative
        if converts:
            self.converted.append(var)
            self.conversion = user_source()
        for exact in self._exact_sources(var):
            self._guard(exact, use)
        return value

    def _has_derivatives(self) -> bool:
        return any(map(is_differentiated, [*self._arguments.values(), *self._stage.closure.values()]))

    def _check_effects(self) -> None:
        """Run the effects so far, since after one that raises the values mean nothing."""
        for node in self._stage.nodes[self._checked :]:
            if not _effects(node) <= {guard, print_p}:
                self._plain.perform(node)
        self._checked = len(self._stage.nodes)

    def _exact_sources(self, var: Var) -> Iterator[Var]:
        """The unguarded values that decide `var`, and that native code cannot round otherwise than NumPy does."""
        pending: list[Atom] = [var]
        while pending:
            if isinstance(atom := pending.pop(), Literal) or atom in self._guarded:
                continue
            self._guarded.add(atom)
            moved: Atom = atom
            while moved.type.inexact and (node := self._plain.maker(moved)) and node.primitive in _MOVES:
                moved = node.inputs[0]
            if moved.type.inexact and (node := self._plain.maker(moved)) and node.primitive not in _ROUNDINGS:
                pending += self._plain.maker(atom).inputs  # type: ignore[union-attr]
            elif atom not in self._stage.closure or is_traced(self._stage.closure[atom]):  # constants are watched
                yield atom

    def _guard(self, var: Var, use: str) -> None:
        self._count += 1
        if self._count > MAX_GUARDS:
            self.abandon(f"one call needs more than {MAX_GUARDS} values in Python, the last for {use}. {REPAIR}")
        expected = np.array(self._plain.value(var))
        expected.flags.writeable = False
        with capturing(None):
            x = casts.strong(tracer_of_type(self._stage, None, var, var.type))
            guard(_same(x, expected[()]), use=use, source=user_source())

    def dropped(self) -> list[int]:
        """The positions of the finished graph's inputs whose derivatives a conversion would lose."""
        if not self.converted:
            return []
        graph = Graph([*self._stage.closure, *self._stage.inputs], self._stage.nodes, self.converted)
        return [i for i, flag in enumerate(bodies.affecting(graph, (True,) * len(self.converted))) if flag]


def outside_writes(run: Run[Any], recorder: Recorder) -> Obstacle | None:
    """Deal with converted values that may have been stored outside the function, which a trace does not repeat."""
    if not recorder.converted:
        return None
    arrays = [key for key in run.changes if key[1] == "contents"]
    if run.second and any(key[1] == "contents" for key in run.second.changes):
        raise ConversionError(
            "a traced value became a plain one, and the function updates an array from outside, which jit would do "
            "only while tracing. Pass that array in and return it, or write into a .copy() of it.",
            recorder.conversion,
        )
    if arrays:
        reason = "a traced value becomes a plain one, and an array from outside is written. Write into a .copy() of it"
        return Obstacle(reason, recorder.conversion)
    if any(_gained_float(*change) for change in run.changes.items()):
        message = "a traced value became a plain one, and the function stores a number outside itself. That happens "
        warn(StateWarning, f"{message}only while jit traces it. Return the number instead.", recorder.conversion)
    return None


def _gained_float(key: Key, place: Place) -> bool:
    """Whether a changed place holds a new float or array, and so is no mere count."""
    if key[1] == "length":  # of a container that the function only adds to
        owner = place.read.__self__  # type: ignore[attr-defined]
        new = [*(owner.values() if isinstance(owner, dict) else owner)][place.before :]
    elif place.kind == OBJECTS:
        old = set(map(id, place.before))
        new = [x for x in place.read() if id(x) not in old]
    else:
        new = [place.read()]
    return any(issubclass(type(x), float | np.inexact | np.ndarray) for x in tree.leaves(new))


class Guarded(NamedTuple):
    """A graph with guards, in the forms that a call may need."""

    unguarded: Graph
    checks: Graph  # the guards alone, with the work that they need
    needs: list[int]  # the positions among the graph's inputs of those of `checks`
    dropped: list[int]  # the positions of the inputs whose derivatives a conversion would lose
    in_place: bool  # whether a failed guard leaves no sign that the whole graph had begun to run


def split(graph: Graph, recorder: Recorder) -> Guarded | None:
    """None if the graph has no guard."""
    guards = [i for i, node in enumerate(graph.nodes) if node.primitive is guard]
    if not guards:
        return None
    before = graph.nodes[: guards[-1] + 1]
    wanted: set[Atom] = set()
    nodes = []
    for node in reversed(before):
        # A `raise` may be all that keeps a later loop from running for ever.
        if _effects(node) & {guard, fail} or not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
            nodes.append(node)
    needs = [i for i, var in enumerate(graph.inputs) if var in wanted]
    return Guarded(
        Graph(graph.inputs, [node for node in graph.nodes if node.primitive is not guard], graph.outputs),
        Graph([graph.inputs[i] for i in needs], nodes[::-1], []),
        needs,
        recorder.dropped(),
        not recorder.speculative and all(_effects(node) <= _REPEATABLE for node in before),
    )
