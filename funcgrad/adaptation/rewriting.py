"""Recompiling a function's source with hooks around its calls, its indexing and its writes.

    g(x)        ->  hooks.resolve(g)(x)
    table[i]    ->  hooks.indexable(table)[i]
    a @ b       ->  hooks.matmul(a, b)                      and likewise `*`, for sparse matrices
    a[i] += x   ->  a = hooks.write_target([a]); a[i] += x      where `a` is a local variable

The hooks are a constant of the new code, so its globals, its cells and its lines are those of the old.
"""

import __future__

import ast
import copy
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

_PLACEHOLDER = "<the hooks of fg.adapt>"
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_SCOPES = *_FUNCTIONS, ast.ClassDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


def _hook(name: str, *arguments: ast.expr) -> ast.expr:
    call = ast.Call(ast.Attribute(ast.Constant(_PLACEHOLDER), name, ast.Load()), list(arguments), [])
    return ast.copy_location(call, arguments[0])


def _in_scope(nodes: list[Any]) -> Iterator[ast.AST]:
    for node in nodes:
        if not isinstance(node, _SCOPES):
            yield node
            yield from _in_scope(list(ast.iter_child_nodes(node)))


def _local_names(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[str]:
    nodes = list(_in_scope([function.args, *function.body]))
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    declared = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    return (stored | {node.arg for node in nodes if isinstance(node, ast.arg)}) - declared


def _written_names(target: ast.expr, in_place: bool) -> Iterator[str]:
    """The variables whose arrays an assignment to `target` writes into."""
    if isinstance(target, ast.Subscript):
        yield from _written_names(target.value, True)
    elif isinstance(target, ast.Tuple | ast.List):
        yield from (name for item in target.elts for name in _written_names(item, False))
    elif isinstance(target, ast.Name) and in_place:
        yield target.id


def _made_writable(name: str) -> ast.stmt:
    """From Python 3.14 a parameter may borrow its caller's reference, uncounted. One out of a list is counted."""
    boxed = ast.List([ast.Name(name, ast.Load())], ast.Load())
    owned = ast.NamedExpr(ast.Name(name, ast.Store()), ast.Call(ast.Attribute(boxed, "pop", ast.Load()), [], []))
    return ast.Assign([ast.Name(name, ast.Store())], _hook("write_target", ast.List([owned], ast.Load())))


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self.locals: set[str] = set()

    def _scope(self, node: Any) -> Any:
        outer, self.locals = self.locals, _local_names(node) if isinstance(node, _FUNCTIONS) else set()
        self.generic_visit(node)
        self.locals = outer
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = _scope

    def generic_visit(self, node: ast.AST) -> ast.AST:
        # An annotation may be kept as text, which must stay the user's.
        annotations = {name: getattr(node, name) for name in ("annotation", "returns") if hasattr(node, name)}
        vars(node).update(dict.fromkeys(annotations))
        super().generic_visit(node)
        vars(node).update(annotations)
        return node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        node.func = _hook("resolve", node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.Subscript:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load) and not isinstance(node.slice, ast.Constant | ast.Slice):
            node.value = _hook("indexable", node.value)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        name = {ast.MatMult: "matmul", ast.Mult: "multiply"}.get(type(node.op))
        return ast.copy_location(_hook(name, node.left, node.right), node) if name else node

    def _assignment(self, node: ast.Assign | ast.AugAssign) -> list[ast.AST]:
        if isinstance(node, ast.Assign):
            written = [name for target in node.targets for name in _written_names(target, False)]
            bound = {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
        else:
            written, bound = list(_written_names(node.target, True)), set()
        before = [ast.copy_location(_made_writable(name), node) for name in written if name in self.locals - bound]
        return [*before, self.generic_visit(node)]

    visit_Assign = visit_AugAssign = _assignment


def _compiled(statements: list[ast.stmt], file: str, flags: int) -> CodeType:
    with warnings.catch_warnings(action="ignore"):  # the user has seen them already
        module = ast.fix_missing_locations(ast.Module(statements, []))
        return compile(module, file, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def _namesakes(outer: CodeType, code: CodeType) -> Iterator[CodeType]:
    """The functions within `outer` that have the name and the first line of `code`."""
    for inner in outer.co_consts:
        if isinstance(inner, CodeType):
            if (inner.co_qualname, inner.co_firstlineno) == (code.co_qualname, code.co_firstlineno):
                yield inner
            yield from _namesakes(inner, code)


def _with_hooks(code: CodeType, hooks: object) -> CodeType:
    constants = [
        _with_hooks(x, hooks) if isinstance(x, CodeType) else hooks if type(x) is str and x == _PLACEHOLDER else x
        for x in code.co_consts
    ]
    # At the end too, so that code with nothing to rewrite is known to be adapted.
    return code.replace(co_consts=(*constants, hooks))


def is_rewritten(code: CodeType, hooks: object) -> bool:
    return bool(code.co_consts) and code.co_consts[-1] is hooks


@functools.lru_cache(maxsize=32)
def _parsed(source: str, file: str, flags: int) -> tuple[list[ast.stmt], CodeType]:
    with warnings.catch_warnings(action="ignore"):
        statements = ast.parse(source, file).body
    return statements, _compiled(statements, file, flags)


def _spans(statement: Any, line: int) -> bool:
    return min(x.lineno for x in (statement, *getattr(statement, "decorator_list", ()))) <= line <= statement.end_lineno


def rewritten(code: CodeType, namespace: dict[str, Any], hooks: object) -> CodeType | None:
    """`code` with the hooks, or None unless there is source that compiles to exactly `code`."""
    for _ in range(2):
        source = "".join(linecache.getlines(code.co_filename, namespace))
        if new := _from_source(source, code):
            return _with_hooks(new, hooks)
        linecache.checkcache(code.co_filename)  # the module may have been edited and reloaded
    return None


def _from_source(source: str, code: CodeType) -> CodeType | None:
    file, flags = code.co_filename, code.co_flags & __future__.annotations.compiler_flag
    try:
        statements, whole = _parsed(source, file, flags)
    except (SyntaxError, ValueError):
        return None
    enclosing = [copy.deepcopy(x) for x in statements if _spans(x, code.co_firstlineno)]
    old = list(_namesakes(whole, code))
    if code not in old:  # a notebook compiles each statement alone, which can give other bytecode
        old = list(_namesakes(_compiled(enclosing, file, flags), code))
    if code not in old:
        return None
    module = _Rewriter().visit(ast.Module(enclosing, []))
    new = list(_namesakes(_compiled(module.body, file, flags), code))
    return new[old.index(code)] if len(new) == len(old) else None
