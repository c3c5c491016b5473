"""`explain`: a report on what `jit` makes of a function."""

import functools
import html
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from funcgrad.compiler import program
from funcgrad.compiler.ir import host, plan
from funcgrad.compiler.ir.printer import listing
from funcgrad.compiler.lowering.emitter import NotNative
from funcgrad.control.adjoint import adjoint_p
from funcgrad.control.jit import Jitted, Traced, jit_p
from funcgrad.core.errors import Source
from funcgrad.core.graph import Graph, Node
from funcgrad.core.journal import Rolling, on_rolled
from funcgrad.core.nans import explaining
from funcgrad.core.scopes import Setting
from funcgrad.inspection.unrolling import Unrolling
from funcgrad.ops.guards import TITLE, guard
from funcgrad.sparsity.derivatives import SparseDerivative
from funcgrad.transforms.public import public
from funcgrad.transforms.wrappers import wraps
from funcgrad.watching.bytecode import CELL

_MAX_NAMES = 12
_IN_BRANCH = " if its branch is taken"


class Remark(NamedTuple):
    """One entry of a report. `source` has the `file` and `line` of your code, or is None."""

    text: str
    source: Source | None

    def __str__(self) -> str:
        return f"{self.text}\n  at {self.source}" if self.source else self.text


class _Text(str):
    """It shows as itself, without quotes, as a notebook cell's last value."""

    def __repr__(self) -> str:
        return str(self)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _as_loop(node: Node) -> str | None:
    """A description of the node, if it is a loop."""
    if "length" in node.params:
        return f"a loop of {_counted(node.params['length'], 'step')}"
    if "test" in node.params:
        return "a loop that runs until its test fails"
    if node.primitive is adjoint_p:
        return "the backward sweep of a loop"
    if "reverse" in node.params and node.primitive.nests:
        return f"the steps of {node.primitive.name}"
    return None


def _loops(graph: Graph, how: str, nested: bool = False) -> Iterator[Remark]:
    for node in graph.nodes:
        if loop := _as_loop(node):
            order = ", in reverse" if node.params.get("reverse") else ""
            yield Remark(f"{how}: {loop}{order}{', inside another loop' * nested}", node.source)
        for body in () if node.primitive is adjoint_p else node.subgraphs():
            yield from _loops(body, how, nested or bool(loop))


def _unrolled(counts: Sequence[tuple[Source, int]], reasons: dict[Source | None, str | None]) -> Iterator[Remark]:
    """`reasons` has the loops that `adapt` saw, with None for those that it compiled."""
    for source, count in counts:
        if source not in reasons:
            why = "it is Python's own. fg.adapt compiles `for` and `while` statements"
            yield Remark(f"unrolled into {_counted(count, 'operation')}, because {why}", source)
        elif reasons[source] is not None:
            yield Remark(f"unrolled, because {reasons[source]}", source)


def _calls(block: Sequence[plan.Statement], when: str = "once a call") -> Iterator[tuple[bool, Remark]]:
    """Each call of Python, and whether it is a guard's, which only raises."""
    for statement in block:
        match statement:
            case plan.When(rare=True, body=[plan.Callback(title=title, source=source)]):
                yield True, Remark(f"may raise: {title}", source)
            case plan.Callback(title=title, source=source):
                yield False, Remark(f"{title}, {when}", source)
            case plan.Loop(body=body):
                yield from _calls(body, "at every step of a loop")
            case plan.When(body=body):
                yield from _calls(body, when.removesuffix(_IN_BRANCH) + _IN_BRANCH)
            case _:
                yield from _calls(plan.body_of(statement), when)


def _size(count: int) -> str:
    rounded = int(float(f"{count:.3g}"))  # before the unit is chosen, so that 999,600 bytes are 1 MB
    unit = min(len(str(rounded)) - 1, 11) // 3
    return f"{rounded / 1000**unit:g} {('bytes', 'KB', 'MB', 'GB')[unit]}"


class Explanation:
    """What `explain` returns. It prints as a report.

    Attributes:
        loops: a `Remark` on each loop, which says whether it is compiled or unrolled, and why.
        guards: one on each check that the program makes as it runs.
        callbacks: one on each call back to Python. It is empty when all is native.
        dense: for a sparse derivative, one on each operation that counts as dense.
        threads: the most that work at once.
        memory: the bytes of working memory that a call takes, besides its arguments and results.
        watched: the names of what each call checks for changes.
        watch_seconds: the measured time that this check takes.
        plan: the text of the kernels and loops.
    """

    def __init__(self, name: str, trace: Traced, unrolled: Sequence[Remark], dense: list[Remark]) -> None:
        self.dense = dense
        self._name, self._reusable = name, bool(trace.watches)
        self.guards: list[Remark] = []
        self.loops: list[Remark] = []
        self.watched: list[str] = []
        self.threads, self.memory, self.watch_seconds = 1, 0, 0.0
        if trace.obstacle:
            self.callbacks = [Remark(f"the whole function, because {trace.obstacle.reason}", trace.obstacle.source)]
            self.plan = _Text("(no native code)")
            return
        try:
            self._read_plan(trace)
            how = "compiled"
        except NotNative as error:
            dtype, source = error.args
            why = f"every operation, because native code has no {dtype}: the whole program runs in NumPy"
            self.callbacks, self.plan, how = [Remark(why, source)], _Text("(no native code)"), "interpreted"
        paths = dict.fromkeys((n.params["use"], n.source) for n in trace.graph.nodes if n.primitive is guard)
        others = [remark for remark in self.guards if not remark.text.endswith(TITLE)]
        self.guards = [Remark(f"takes another path if this differs: {use}", line) for use, line in paths] + others
        self.loops = [*_loops(trace.graph, how)]
        self.loops += unrolled
        places = trace.watches[0].places.values() if trace.watches else ()
        self.watched = sorted({use.name.removeprefix(CELL) for place in places for use in place.uses} - {""})
        self.watch_seconds = min(timeit.repeat(trace.holds, number=1, repeat=5))

    def _read_plan(self, trace: Traced) -> None:
        lower = functools.partial(jit_p.lower, body=trace.graph)  # type: ignore[arg-type, misc]
        made = program.make_plan(lower, trace.graph.in_types, host.current())
        counts = len(trace.consts), len(trace.graph.inputs) - len(trace.consts), len(made.literals), len(made.results)
        kinds = zip(("const", "in", "literal", "out"), counts, strict=True)
        names = ["steps", *(f"{kind}{i}" for kind, count in kinds for i in range(count))]
        names[len(names) - len(made.results) : len(names) - len(made.results)] = ["stacks"] * bool(made.table)
        self.plan = _Text(listing(made.statements, dict(zip(made.arguments, names, strict=True))))
        calls = dict.fromkeys(_calls(made.statements))
        self.guards = [remark for is_guard, remark in calls if is_guard]
        self.callbacks = [remark for is_guard, remark in calls if not is_guard]
        tasks = (s.tasks for s in plan.walk(made.statements) if isinstance(s, plan.Native | plan.Strips))
        self.threads, self.memory = max(tasks, default=1), made.arena.size

    def __repr__(self) -> str:
        lines = [f"jit({self._name})"]
        for title, remarks in ("loops", self.loops), ("calls back to Python", self.callbacks), ("guards", self.guards):
            lines.append(f"{title}:{'' if remarks else ' none'}")
            lines += [f"  {line}" for remark in remarks for line in str(remark).splitlines()]
        if self.dense:
            lines += ["counted as dense:", *(f"  {line}" for remark in self.dense for line in str(remark).splitlines())]
        names = ", ".join(self.watched[:_MAX_NAMES]) + (", ..." if len(self.watched) > _MAX_NAMES else "")
        watched = f"{names or 'only its code'}, in {self.watch_seconds * 1e6:.1f} µs a call"
        if not self._reusable:
            watched = "nothing, since this trace holds for one call only"
        lines += [f"threads: {self.threads}", f"working memory: {_size(self.memory)}", f"watched: {watched}"]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        report, kernels = html.escape(repr(self)), html.escape(self.plan)
        return f"<pre>{report}</pre><details><summary>plan</summary><pre>{kernels}</pre></details>"


def explain(f: Callable[..., Any]) -> Callable[..., Explanation]:
    """`explain(f)(*args)` reports on what `jit(f)` makes of such arguments, and does not run the program.

    Work that does not depend on the arguments is done while `f` is traced, and is not in the report. For static
    arguments, give it the function that `jit` returned.
    """

    @wraps(f, "explain")
    @public
    def explained(*args: Any, **kwargs: Any) -> Explanation:
        function, dense = getattr(f, "__func__", f), []
        if type(function) is Jitted and function is not f:  # a compiled method
            args = f.__self__, *args  # type: ignore[attr-defined]
        compiled = function if type(function) is Jitted else Jitted(f, (), ())
        if type(f) is SparseDerivative:
            dense = [
                Remark(f"{name} has no rule for its pattern", line) for name, line in f.plan_for(args, kwargs).dense
            ]
            compiled, args, kwargs = f.compiled, f.arguments(args, kwargs), {}
        records: list[Rolling] = []
        with Setting(explaining, True), Setting(on_rolled, records.append), (unrolling := Unrolling()):
            trace = compiled.trace_for(args, kwargs)
        reasons = {source: reason for record in records for source, reason in record.loops.items()}
        return Explanation(
            getattr(f, "__name__", type(f).__name__), trace, [*_unrolled(unrolling.counts(), reasons)], dense
        )

    return explained
