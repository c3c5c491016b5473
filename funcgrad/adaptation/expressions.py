"""The hooks that expressions get in code whose statements may be staged.

a and b             ->  hooks.both(a, lambda: b)       and likewise `or`, `not`, `is`, `in`, chains and `x if c else y`
obj.x = v           ->  hooks.target(obj).x = v        and likewise for items, so that the change can be undone
raise E(x)          ->  raise hooks.raising(lambda a, b: a(b), E, x)
for i in range(n)   ->  hooks.sequence(range, n)       and likewise for other calls
sum(x for x in xs)  ->  hooks.fold(sum, ...)           with each clause as a call
"""

import ast
import copy
import functools
from typing import Any

from funcgrad.adaptation.liveness import FUNCTIONS, SCOPES
from funcgrad.adaptation.syntax import OURS, hook, is_hook, load, thunk

_FOLDS = "sum", "prod", "min", "max", "any", "all"


def _is_foldable(node: Any, name: str) -> bool:
    """A list computes all its items, where `any` and `all` would stop early."""
    if not (isinstance(node, ast.GeneratorExp) or (isinstance(node, ast.ListComp) and name not in ("any", "all"))):
        return False
    plain = not any(isinstance(x, ast.Lambda) or getattr(x, "is_async", 0) for x in ast.walk(node))
    return plain and _deferrable(node)


def _deferrable(*nodes: ast.expr) -> bool:
    """Whether these mean the same inside a lambda."""
    unmovable = ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await
    return not any(isinstance(x, unmovable) for node in nodes for x in ast.walk(node))


def _is_text(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return _is_text(node.left)
    return isinstance(node, ast.JoinedStr) or type(getattr(node, "value", None)) is str


def _is_path(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_path(node.value))


class _Abstraction(ast.NodeTransformer):
    """Replaces an expression's variables and attributes by parameters."""

    def __init__(self) -> None:
        self.arguments: dict[str, ast.expr] = {}

    def visit(self, node: Any) -> Any:
        if _is_path(node):
            self.arguments[name := f"<{len(self.arguments)}>"] = node
            return load(name)
        if isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
            node.func, method.value = ast.Constant(None), self.visit(method.value)
            self.generic_visit(node).func = method  # type: ignore[attr-defined]
            return node
        return node if isinstance(node, SCOPES) else self.generic_visit(node)


class Expressions(ast.NodeTransformer):
    """Rewrites one function, without the functions and classes that it defines."""

    def __init__(self, first_parameter: list[ast.arg]) -> None:
        self.first_parameter = first_parameter

    def lambdas_in(self, node: ast.AST) -> None:
        """Rewrite only the lambdas, outside any function."""
        if isinstance(node, ast.Lambda):
            self.generic_visit(node)
        elif not isinstance(node, FUNCTIONS):
            for child in ast.iter_child_nodes(node):
                self.lambdas_in(child)

    def visit_FunctionDef(self, node: Any) -> Any:
        return self.generic_visit(node) if node.name.startswith(OURS) else node

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def _truth(self, node: ast.expr) -> ast.expr:
        """A test. Each operand of its `and` and `or` is a boolean, so they need no common type."""
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node, [*map(self._truth, node.values)])
        return hook("truth", self.visit(node))

    def _short_circuit(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        if not _deferrable(*values[1:]):
            return ast.copy_location(ast.BoolOp(node.op, values), node)
        name = "both" if isinstance(node.op, ast.And) else "either"
        return functools.reduce(lambda rest, first: hook(name, first, thunk(rest)), reversed(values))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self._short_circuit(node, [*map(self.visit, node.values)])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return hook("negation", self._truth(node.operand)) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if not _deferrable(node.body, node.orelse):
            return self.generic_visit(node)
        return hook("choice", self._truth(node.test), thunk(self.visit(node.body)), thunk(self.visit(node.orelse)))

    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        if len(node.ops) > 1 and _deferrable(*node.comparators):
            tests = (thunk(ast.Compare(load("<a>"), [op], [load("<b>")]), ["<a>", "<b>"]) for op in node.ops)
            pairs = (x for test, right in zip(tests, node.comparators, strict=True) for x in (test, thunk(right)))
            return hook("chain", node.left, *pairs)
        if len(node.ops) == 1 and isinstance(op := node.ops[0], ast.Is | ast.IsNot):
            same = hook("identical", node.left, node.comparators[0])
            return same if isinstance(op, ast.Is) else hook("negation", same)
        if len(node.ops) == 1 and isinstance(op := node.ops[0], ast.In | ast.NotIn):
            found = hook("contains", node.left, node.comparators[0])
            return found if isinstance(op, ast.In) else hook("negation", found)
        return node

    def _target(self, node: Any) -> Any:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = hook("target", node.value)
        return node

    visit_Attribute = visit_Subscript = _target

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name) or _is_text(node.value):
            return node
        return [ast.copy_location(ast.Expr(hook("updating", load(node.target.id))), node), node]

    def visit_Raise(self, node: ast.Raise) -> ast.Raise:
        if node.exc and _deferrable(node.exc):
            error = (abstraction := _Abstraction()).visit(node.exc)
            made = hook("raising", thunk(error, list(abstraction.arguments)), *abstraction.arguments.values())
            node.exc = ast.copy_location(made, node)
        return node

    def _sequence(self, node: ast.expr) -> ast.expr:
        if not isinstance(node, ast.Call) or not _is_path(node.func) or getattr(node.func, "id", "") == "super":
            return self.visit(node)
        call = ast.copy_location(hook("sequence", node.func, *map(self._sequence, node.args)), node)
        call.keywords = [*map(self.visit, node.keywords)]
        return call

    def visit_Call(self, node: Any) -> Any:
        if is_hook(node) and node.func.attr in ("branch", "for_loop"):
            node.args[0] = (self._truth if node.func.attr == "branch" else self._sequence)(node.args[0])
            return node
        name = getattr(node.func, "id", getattr(node.func, "attr", ""))
        if (
            getattr(node.func, "id", "") == "super" and not node.args and self.first_parameter
        ):  # it may now be in an inner function
            node.args = [load("__class__"), load(self.first_parameter[0].arg)]
        if name in _FOLDS and len(node.args) == 1 and not node.keywords and _is_foldable(node.args[0], name):
            generator = thunk(self.visit(copy.deepcopy(node.args[0])))
            clauses = self._clauses(node.args[0].generators, node.args[0].elt)
            return ast.copy_location(hook("fold", node.func, thunk(clauses, ["<fold>"]), generator), node)
        return self.generic_visit(node)

    def _clauses(self, loops: list[ast.comprehension], term: ast.expr) -> ast.expr:
        def call(method: str, *arguments: ast.expr) -> ast.expr:
            return hook("method", load("<fold>"), ast.Constant(method), *arguments)

        if not loops:
            return call("add", self.visit(term))
        inner = self._clauses(loops[1:], term)
        for test in reversed(loops[0].ifs):
            inner = call("when", self._truth(test), thunk(inner))
        # A comprehension of one item binds the target, as a lambda cannot.
        one = ast.comprehension(loops[0].target, ast.List([load("<item>")], ast.Load()), [], 0)
        return call("each", self._sequence(loops[0].iter), thunk(ast.ListComp(inner, [one]), ["<item>"]))
