"""Recompiling a function's source with hooks around its calls, its indexing and its writes.

    g(x)        ->  hooks.resolve(g)(x)
    table[i]    ->  hooks.indexable(table)[i]
    a + b       ->  hooks.add(a, b)                         and likewise other operators, and `a += b`
    a.b         ->  hooks.reached(a).b                      and likewise `-a`, `a[0]`, assignments and iteration
    a[i] += x   ->  a = hooks.write_target([a]); a[i] += x      where `a` is a local variable
    a.b[i] = x  ->  hooks.holder(a).b[i] = x                and `hooks.updated(a).b += x`

The hooks are a constant of the new code, so its globals, its cells and its lines are those of the old. For use while a
graph is staged, a second version also gets the hooks of `control_flow.py` and `expressions.py`.
"""

import __future__

import ast
import copy
import functools
import linecache
import re
import warnings
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from funcgrad.adaptation.control_flow import Statements, can_rewrite
from funcgrad.adaptation.expressions import Expressions
from funcgrad.adaptation.liveness import FUNCTIONS, LOOPS, NOTHING, bound, in_scope
from funcgrad.adaptation.syntax import OURS, PLACEHOLDER, around, hook, is_hook, located, thunk, unhooked, written_names

_ADDED = re.compile(rf"\.<locals>\.{OURS}\w+")
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul", ast.Div: "truediv", ast.Mod: "mod"},
    **{ast.FloorDiv: "floordiv", ast.Pow: "pow", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}


def _local_names(function: ast.FunctionDef | ast.AsyncFunctionDef) -> frozenset[str]:
    nodes = list(in_scope([function.args, *function.body]))
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    declared = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    return frozenset((stored | {node.arg for node in nodes if isinstance(node, ast.arg)}) - declared)


def _maybe_unset(function: Any) -> set[str]:
    """The variables that a loop or a branch is the first to set."""
    known, found = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}, set[str]()
    for node in function.body:
        branches = any(isinstance(inner, (ast.If, *LOOPS)) for inner in in_scope([node]))
        (found if branches else known).update(bound([node]) - known - found)
    return found


def _made_writable(name: str) -> ast.stmt:
    """From Python 3.14 a parameter may borrow its caller's reference, uncounted. One out of a list is counted."""
    boxed = ast.List([ast.Name(name, ast.Load())], ast.Load())
    owned = ast.NamedExpr(ast.Name(name, ast.Store()), ast.Call(ast.Attribute(boxed, "pop", ast.Load()), [], []))
    return ast.Assign([ast.Name(name, ast.Store())], hook("write_target", ast.List([owned], ast.Load())))


def _is_literal(node: ast.expr) -> bool:
    return not any(isinstance(x, ast.Name | ast.Call) for x in ast.walk(node))


def _reached(node: ast.expr) -> ast.expr:
    return node if isinstance(node, ast.List | ast.Tuple) or _is_literal(node) else around("reached", node)


def _with_holders(target: ast.expr, hook_name: str | None) -> None:
    """Mark the objects along the path of an assignment, whose members are written into."""
    if isinstance(target, ast.Tuple | ast.List):
        for item in target.elts:
            _with_holders(item, None)
    elif isinstance(target, ast.Attribute | ast.Subscript):
        inner = unhooked(target.value)
        if isinstance(target, ast.Subscript) and isinstance(inner, ast.Attribute | ast.Subscript):
            _with_holders(inner, "holder")
        if hook_name:
            target.value = around(hook_name, target.value)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, staged: bool) -> None:
        self.staged = staged
        self.locals: frozenset[str] = frozenset()
        self.maybe_unset: set[str] = set()

    def _scope(self, node: Any) -> Any:
        if node.name.startswith(OURS):
            return self.generic_visit(node)
        outer = self.locals, self.maybe_unset
        self.locals = _local_names(node) if isinstance(node, FUNCTIONS) else frozenset()
        # A name that is bound here is another variable.
        self.maybe_unset = self.maybe_unset - (self.locals if isinstance(node, FUNCTIONS) else bound(node.body))
        if self.staged and isinstance(node, FUNCTIONS):
            if can_rewrite(node):
                self.maybe_unset = self.maybe_unset | _maybe_unset(node)
                node.body = Statements(node, self.locals).rewritten()
            Expressions([*node.args.posonlyargs, *node.args.args][:1]).generic_visit(node)
        self.generic_visit(node)
        self.locals, self.maybe_unset = outer
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = _scope

    def visit_Module(self, node: ast.Module) -> ast.AST:
        for statement in node.body if self.staged else ():  # for the lambdas that are in no function
            Expressions([]).lambdas_in(statement)
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        checked = node.id in self.maybe_unset and isinstance(node.ctx, ast.Load)
        return ast.copy_location(hook("variable", thunk(node)), node) if checked else node

    def generic_visit(self, node: ast.AST) -> ast.AST:
        # An annotation may be kept as text, which must stay the user's.
        annotations = {name: getattr(node, name) for name in ("annotation", "returns") if hasattr(node, name)}
        vars(node).update(dict.fromkeys(annotations))
        super().generic_visit(node)
        vars(node).update(annotations)
        return node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        if not is_hook(node) or node.func.attr not in ("Scope", "will_rebind"):  # type: ignore[attr-defined]
            self.generic_visit(node)
        node.func = node.func if is_hook(node) else hook("resolve", node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.Subscript:
        self.generic_visit(node)
        plain = ast.Constant if self.staged else (ast.Constant, ast.Slice)
        if isinstance(node.ctx, ast.Load) and not isinstance(node.slice, plain):
            node.value = hook("indexable", node.value)
        elif not isinstance(node.ctx, ast.Del):
            node.value = _reached(node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.Attribute:
        self.generic_visit(node)
        node.value = node.value if isinstance(node.ctx, ast.Del) else _reached(node.value)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.UnaryOp:
        self.generic_visit(node)
        node.operand = _reached(node.operand) if isinstance(node.op, ast.USub) else node.operand
        return node

    def _loop(self, node: ast.For | ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = node.iter if getattr(node, "is_async", False) else _reached(node.iter)
        return node

    visit_For = visit_comprehension = _loop

    def _pattern(self, node: ast.AST) -> ast.AST:
        return node

    visit_MatchValue = visit_MatchClass = visit_MatchMapping = _pattern

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        name = None if _is_literal(node) else _OPERATORS.get(type(node.op))
        self.generic_visit(node)
        return ast.copy_location(hook(name, node.left, node.right), node) if name else node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        name = _OPERATORS.get(type(node.ops[0])) if len(node.ops) == 1 and hasattr(node, "lineno") else None
        return ast.copy_location(hook(name, node.left, *node.comparators), node) if name else node

    def _assignment(self, node: Any) -> list[ast.AST]:
        augmented = isinstance(node, ast.AugAssign)
        names = [
            name for name in written_names(node) if name in self.locals - (NOTHING if augmented else bound([node]))
        ]
        self.generic_visit(node)
        for target in [node.target] if augmented else node.targets:
            _with_holders(target, "updated" if augmented else None)
        if augmented and getattr(node.target, "id", None) in self.locals and type(node.op) in _OPERATORS:
            before = ast.copy_location(ast.Name(node.target.id, ast.Load()), node.target)
            after = ast.copy_location(hook(f"i{_OPERATORS[type(node.op)]}", before, node.value), node)
            node = ast.copy_location(ast.Assign([node.target], after), node)
        return [*(located(_made_writable(name), node) for name in names), node]

    visit_Assign = visit_AugAssign = _assignment


def _compiled(statements: list[ast.stmt], file: str, flags: int) -> CodeType:
    with warnings.catch_warnings(action="ignore"):  # the user has seen them already
        module = ast.fix_missing_locations(ast.Module(statements, []))
        return compile(module, file, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def _is_ours(code: CodeType) -> bool:
    return OURS in code.co_varnames


def _namesakes(outer: CodeType, code: CodeType) -> Iterator[CodeType]:
    """The user's functions within `outer` that have the name and the first line of `code`."""
    for inner in outer.co_consts:
        if isinstance(inner, CodeType):
            if (inner.co_name, inner.co_firstlineno) == (code.co_name, code.co_firstlineno) and not _is_ours(inner):
                yield inner
            yield from _namesakes(inner, code)


def _with_hooks(code: CodeType, hooks: object, name: str) -> CodeType:
    """An added function takes the `name` of the one that it is part of, for tracebacks."""
    name = name if _is_ours(code) else code.co_name
    constants = [
        _with_hooks(x, hooks, name) if isinstance(x, CodeType) else hooks if type(x) is str and x == PLACEHOLDER else x
        for x in code.co_consts
    ]
    # At the end too, so that code with nothing to rewrite is known to be adapted.
    return code.replace(co_consts=(*constants, hooks), co_name=name, co_qualname=_ADDED.sub("", code.co_qualname))


def hooks_of(code: CodeType) -> Any:
    """The module of hooks that `code` was rewritten for, or None."""
    return code.co_consts[-1] if code.co_consts and isinstance(code.co_consts[-1], ModuleType) else None


@functools.lru_cache(maxsize=32)
def _parsed(source: str, file: str, flags: int) -> tuple[list[ast.stmt], CodeType]:
    with warnings.catch_warnings(action="ignore"):
        statements = ast.parse(source, file).body
    return statements, _compiled(statements, file, flags)


def _spans(statement: Any, line: int) -> bool:
    return min(x.lineno for x in (statement, *getattr(statement, "decorator_list", ()))) <= line <= statement.end_lineno


def _without_other_members(statement: Any, line: int) -> ast.stmt:
    """A class with only what is defined at this line, since a library's may have thousands of lines."""
    if not isinstance(statement, ast.ClassDef):
        return statement
    statement = copy.copy(statement)
    statement.body = [_without_other_members(x, line) for x in statement.body if _spans(x, line)] or [ast.Pass()]
    return statement


def rewritten(code: CodeType, namespace: dict[str, Any], hooks: object, staged: bool = False) -> CodeType | None:
    """`code` with the hooks, or None unless there is source that compiles to exactly `code`.

    With `staged`, its loops and branches get hooks too, and `code` may have been rewritten without them.
    """
    for _ in range(2):
        source = "".join(linecache.getlines(code.co_filename, namespace))
        if new := _from_source(source, code, staged):
            return _with_hooks(new, hooks, code.co_name)
        linecache.checkcache(code.co_filename)  # the module may have been edited and reloaded
    return None


def _from_source(source: str, code: CodeType, staged: bool) -> CodeType | None:
    file, flags = code.co_filename, code.co_flags & __future__.annotations.compiler_flag
    try:
        statements, whole = _parsed(source, file, flags)
    except (SyntaxError, ValueError):
        return None
    enclosing = [x for x in statements if _spans(x, code.co_firstlineno)]

    pruned = [_without_other_members(x, code.co_firstlineno) for x in enclosing]

    def versions(staged: bool) -> list[CodeType]:
        module = _Rewriter(staged).visit(ast.Module(copy.deepcopy(pruned), []))
        return list(_namesakes(_compiled(module.body, file, flags), code))

    old = list(_namesakes(whole, code))
    if hooks := hooks_of(code):
        old = [_with_hooks(x, hooks, x.co_name) for x in versions(False)]
    elif code not in old:  # a notebook compiles each statement alone, which can give other bytecode
        old = list(_namesakes(_compiled(enclosing, file, flags), code))
    if code not in old:
        return None
    new = versions(staged)
    return new[old.index(code)] if len(new) == len(old) else None
