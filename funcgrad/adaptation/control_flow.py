"""Rewriting a function's loops and branches as calls of hooks, which are given their bodies as inner functions.

    if test: a = b          ->  def body(): nonlocal a; a = b
                                hooks.branch(test, body, None, hooks.scope(...))
    break, continue, return ->  assignments to flags, which the statements that follow test
    a and b                 ->  hooks.both(a, lambda: b)        and likewise `or`, `not`, chains and `x if c else y`
    raise E(x)              ->  raise hooks.raising(lambda a, b: a(b), E, x)

A set of variables is passed as a lambda that names them, whose closure then holds their cells.
"""

import ast
import copy
import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from funcgrad.adaptation import liveness
from funcgrad.adaptation.liveness import FUNCTIONS, LOOPS, NOTHING, Names, Targets, bound, in_scope, jumps, live_before
from funcgrad.adaptation.syntax import OURS, function, hook, load, located, store, thunk, written_names

RESULT, _RETURNED = f"{OURS}result", f"{OURS}returned"
_CATCHING_CONTEXTS = "suppress", "raises"
_HARMLESS_CONTEXTS = "errstate", "catch_warnings", "printoptions"


def _reads_its_frame(node: Any) -> bool:
    name = getattr(node.func, "id", "") if isinstance(node, ast.Call) else ""
    return name in ("eval", "exec") or (name in ("locals", "vars", "dir") and not node.args)


def can_rewrite(node: Any) -> bool:
    """Whether the function means the same with its statements in inner functions."""
    return isinstance(node, ast.FunctionDef) and not any(
        isinstance(x, ast.Yield | ast.YieldFrom) or _reads_its_frame(x) or jumps(getattr(x, "finalbody", ()))
        for x in in_scope(node.body)
    )


def _set(name: str, value: Any) -> ast.stmt:
    return ast.Assign([store(name)], value if isinstance(value, ast.expr) else ast.Constant(value))


def _cells(names: Iterable[str]) -> ast.expr:
    return thunk(ast.Tuple([*map(load, sorted(names))], ast.Load()))


class Statements:
    """Rewrites the body of one function. Its expressions have their hooks already."""

    def __init__(self, node: Any, local_names: Names) -> None:
        inside = [*in_scope(node.body)]
        self.globals = {name for x in inside if isinstance(x, ast.Global) for name in x.names}
        self.nonlocals = {name for x in inside if isinstance(x, ast.Nonlocal) for name in x.names}
        self.always_live = liveness.captured(node.body) | self.nonlocals
        self.numbers = itertools.count()
        self.loops: list[tuple[str, str]] = []  # the flags of those around: whether it ends, and whether its step does
        self.node, self.locals = node, local_names

    def rewritten(self) -> list[ast.stmt]:
        body = self.node.body
        self.flagged = ast.Return in jumps(x for x in body if not isinstance(x, ast.Return))
        if self.flagged and liveness.falls_through(body):
            body = [*body, located(ast.Return(None), body[-1])]
        new = self._block(body, NOTHING, Targets())
        if self.flagged:
            new = [_set(_RETURNED, False), *new, ast.Return(hook("returned", _cells([RESULT])))]
        declared = [kind(sorted(x)) for kind, x in ((ast.Global, self.globals), (ast.Nonlocal, self.nonlocals)) if x]
        added = {x.id for s in new for x in ast.walk(s) if isinstance(x, ast.Name) and x.id.startswith(OURS)}
        parameters = {x.arg for x in ast.walk(self.node.args) if isinstance(x, ast.arg)}
        own = (bound(body) | added) - self.globals - self.nonlocals - parameters
        # An annotation makes a variable local, so that the inner functions can share it.
        local = [ast.AnnAssign(store(name), ast.Constant(None), None, 1) for name in sorted(own)]
        shared = [ast.Expr(hook("will_rebind", _cells(self.nonlocals)))] * bool(self.nonlocals)
        docstring = body[:1] * (ast.get_docstring(self.node) is not None)
        return [
            *(located(x, self.node) for x in (*docstring, *declared, *local, *shared)),
            *(located(x, body[-1]) for x in new),
        ]

    def _block(self, statements: Sequence[ast.stmt], after: Names, targets: Targets) -> list[ast.stmt]:
        new: list[ast.stmt] = []
        for i, node in enumerate(statements):
            rest = list(statements[i + 1 :])
            if isinstance(node, ast.If) and rest and jumps([node]):
                ends = [liveness.falls_through(side) for side in (node.body, node.orelse)]
                if ends.count(True) == 1:  # the rest belongs to one side, and needs no flag
                    sides = (side + rest * flag for side, flag in zip((node.body, node.orelse), ends, strict=True))
                    node, rest = ast.copy_location(ast.If(node.test, *sides), node), []
            live = live_before(rest, after, targets) if hasattr(node, "body") or hasattr(node, "cases") else after
            new += [located(x, node) for x in self._statement(node, live, targets)]
            if not rest or not liveness.falls_through([node]):
                break
            if jumps([node]):
                return [*new, *self._unless(self._skipping, rest, after, targets)]
        return new

    @property
    def _skipping(self) -> str:
        return self.loops[-1][1] if self.loops else _RETURNED

    def _unless(self, flag: str, statements: list[ast.stmt], after: Names, targets: Targets) -> list[ast.stmt]:
        if not statements:
            return []
        node = located(ast.If(load(flag), [], statements), statements[0])
        return [
            located(x, node) for x in self._if(node, after | targets.on_break | targets.on_continue, after, targets)
        ]

    def _statement(self, node: Any, after: Names, targets: Targets) -> list[ast.stmt]:
        if isinstance(node, ast.Assert) and not sys.flags.optimize:
            error = ast.Call(load("AssertionError"), [node.msg] if node.msg else [], [])
            node = located(ast.If(node.test, [], [ast.copy_location(ast.Raise(error, None), node)]), node)
        if isinstance(node, ast.If):
            jumped = targets.on_break | targets.on_continue if jumps([node]) else NOTHING
            return self._if(node, after | jumped, after, targets)
        if isinstance(node, LOOPS):
            return self._loop(node, after, targets)
        if isinstance(node, ast.Break | ast.Continue):
            return [_set(flag, True) for flag in self.loops[-1][isinstance(node, ast.Continue) :]]
        if isinstance(node, ast.Return) and self.flagged:
            flags = _RETURNED, *itertools.chain(*self.loops)
            return [_set(RESULT, node.value), *(_set(flag, True) for flag in flags)]
        if isinstance(node, ast.Global | ast.Nonlocal):
            return [ast.Pass()]
        if isinstance(node, ast.AnnAssign):  # a nonlocal variable cannot be annotated
            node = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        if isinstance(node, ast.With | ast.Match | ast.Try | ast.TryStar):
            return self._compound(node, after | liveness.read(node), targets)
        if names := bound([node]) & self.globals:
            return [ast.Expr(hook("refuse", ast.Constant(f"it assigns the global `{min(names)}`"))), node]
        return [node]

    def _compound(self, node: Any, live: Names, targets: Targets) -> list[ast.stmt]:
        live |= targets.on_break | targets.on_continue
        node = copy.deepcopy(node)  # the statements around it are still to be analysed
        if getattr(node, "orelse", None) and jumps(node.body):
            node.orelse = [located(ast.If(load(self._skipping), [], node.orelse), node.orelse[0])]
        for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            for name in ("body", "orelse", "finalbody"):
                if getattr(part, name, None):
                    setattr(part, name, self._block(getattr(part, name), live, Targets(live, live)))
        if isinstance(node, ast.With):
            calls = [x.context_expr for x in node.items if isinstance(x.context_expr, ast.Call)]
            caught = [x for call in calls if ast.unparse(call.func).endswith(_CATCHING_CONTEXTS) for x in call.args]
            watched = len([x for x in calls if ast.unparse(x.func).endswith(_HARMLESS_CONTEXTS)]) < len(node.items)
        else:
            caught = [handler.type or load("BaseException") for handler in getattr(node, "handlers", ())]
            watched = bool(caught)
        if watched:
            classes = thunk(ast.Tuple(copy.deepcopy(caught), ast.Load()))
            node.body = [ast.With([ast.withitem(hook("catching", classes))], node.body)]
        return [node]

    def _function(self, parameters: list[str], body: list[ast.stmt], names: Names) -> tuple[ast.stmt, ast.expr]:
        """A definition whose body shares these variables with the function, and its name."""
        names |= {name for name in bound(body) if name.startswith(OURS)}
        declared = ((ast.Global, names & self.globals), (ast.Nonlocal, names - self.globals))
        name = f"{OURS}block{next(self.numbers)}"
        body = [*(kind(sorted(x)) for kind, x in declared if x), *body]
        return function(name, parameters, body or [ast.Pass()]), load(name)

    def _variables(self, nodes: Sequence[Any], live: Names) -> tuple[Names, ast.expr]:
        """The variables that some statements may bind, and the description of them that a hook takes."""
        flags = {*itertools.chain(*self.loops), *([RESULT, _RETURNED] if ast.Return in jumps(nodes) else [])}
        flags = flags if jumps(nodes) else set()
        inside = [*in_scope(nodes)]
        updated = [x.target for x in inside if isinstance(x, ast.AugAssign)]
        rebound = bound(x for x in inside if isinstance(x, (ast.Name, *FUNCTIONS)) and x not in updated)
        written = {name for x in inside if isinstance(x, ast.Assign | ast.AugAssign) for name in written_names(x)}
        names = bound(nodes) | flags | (written & self.locals)
        own = names - self.globals
        kept = own & (live | self.always_live | flags)
        return names, hook("Scope", _cells(own), _cells(kept), _cells(own - rebound - flags))

    def _if(self, node: ast.If, needed: Names, after: Names, targets: Targets) -> list[ast.stmt]:
        names, scope = self._variables([*node.body, *node.orelse], needed)
        (first, body), (second, orelse) = (
            self._function([], self._block(side, after, targets), names) for side in (node.body, node.orelse)
        )
        return [first, second, ast.Expr(ast.copy_location(hook("branch", node.test, body, orelse, scope), node.test))]

    def _loop(self, node: ast.For | ast.While, after: Names, targets: Targets) -> list[ast.stmt]:
        number, head = next(self.numbers), liveness.at_head(node, after, targets)
        ended, skipping = f"{OURS}ended{number}", f"{OURS}skipping{number}"
        first = node.target if isinstance(node, ast.For) else node.test
        leaves, nested = jumps(node.body), any(isinstance(x, LOOPS) for x in in_scope(node.body))
        self.loops.append((ended, skipping))
        # After a `while` loop's test, what the body reads is live too.
        needed = head | after | (NOTHING if isinstance(node, ast.For) else liveness.read(*node.body) & bound([first]))
        names, scope = self._variables([first, *node.body], needed | targets.on_break | targets.on_continue)
        body = [_set(skipping, False), *self._block(node.body, head, Targets(after, head))]
        self.loops.pop()
        if isinstance(node, ast.For):
            body.insert(0, ast.Assign([node.target], load("<item>")))
        definition, step = self._function(["<item>"] * isinstance(node, ast.For), body, names)
        stop = thunk(load(ended)) if leaves - {ast.Continue} else ast.Constant(None)
        if isinstance(node, ast.For):
            definitions, call = [definition], hook("for_loop", node.iter, step, stop, scope, ast.Constant(nested))
        else:
            testing, test = self._function([], [ast.Return(node.test)], names)
            definitions, call = [definition, testing], hook("while_loop", test, step, stop, scope)
        start = [_set(ended, False), _set(skipping, False), *definitions, ast.Expr(ast.copy_location(call, first))]
        return [*start, *self._unless(ended, node.orelse, after, targets)]
