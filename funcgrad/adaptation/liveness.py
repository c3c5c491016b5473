"""Which variables a statement binds, and which are live: read later, before they are bound again."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

Names: TypeAlias = frozenset[str]

FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
SCOPES = *FUNCTIONS, ast.ClassDef, ast.Lambda, *COMPREHENSIONS
LOOPS = ast.For, ast.While
NOTHING: Names = frozenset()


def in_scope(nodes: Iterable[Any]) -> Iterator[Any]:
    """These nodes and those within them, without the insides of other scopes."""
    for node in nodes:
        yield node
        if isinstance(node, COMPREHENSIONS):
            yield from (inner.target for inner in ast.walk(node) if isinstance(inner, ast.NamedExpr))
        elif not isinstance(node, SCOPES):
            yield from in_scope(ast.iter_child_nodes(node))


def _bound_by(node: Any) -> str | None:
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return getattr(node, "rest", None) or getattr(node, "name", None)  # of definitions, handlers and patterns


def bound(nodes: Iterable[Any]) -> Names:
    return frozenset(filter(None, map(_bound_by, in_scope(nodes))))


def read(*nodes: Any) -> Names:
    inner = [x for node in filter(None, nodes) for x in ast.walk(node)]
    names = [
        x.target if isinstance(x, ast.AugAssign) else x
        for x in inner
        if not isinstance(getattr(x, "ctx", 0), ast.Store)
    ]
    return frozenset(x.id for x in names if isinstance(x, ast.Name))


def captured(nodes: Iterable[Any]) -> Names:
    """The names that inner functions and generators may use at any later time."""
    inner = [node for node in in_scope(nodes) if isinstance(node, SCOPES)]
    lazy = [x for node in inner for x in ast.walk(node) if isinstance(x, (*FUNCTIONS, ast.Lambda, ast.GeneratorExp))]
    return NOTHING.union(*map(_free, lazy))


def _free(scope: Any) -> Names:
    if isinstance(scope, ast.GeneratorExp):
        return read(scope) - bound(loop.target for loop in scope.generators)
    body = scope.body if isinstance(scope.body, list) else [scope.body]
    shared = {name for x in ast.walk(scope) if isinstance(x, ast.Nonlocal) for name in x.names}
    return read(*body) - bound(body) - {x.arg for x in ast.walk(scope.args) if isinstance(x, ast.arg)} | shared


def jumps(nodes: Iterable[Any], kinds: tuple[type, ...] = (ast.Break, ast.Continue, ast.Return)) -> set[type]:
    """The kinds of statement by which control can jump out of these ones."""
    found: set[type] = set()
    for node in nodes:
        if isinstance(node, kinds):
            found.add(type(node))
        elif isinstance(node, LOOPS):
            found |= jumps(node.body, (ast.Return,)) & {*kinds} | jumps(node.orelse, kinds)
        elif not isinstance(node, (*SCOPES, ast.expr)):
            found |= jumps(ast.iter_child_nodes(node), kinds)
    return found


def falls_through(statements: Sequence[ast.stmt]) -> bool:
    """Whether control may reach the end of these statements."""
    for node in statements:
        if isinstance(node, ast.Break | ast.Continue | ast.Return | ast.Raise):
            return False
        if isinstance(node, ast.If) and not (falls_through(node.body) or falls_through(node.orelse)):
            return False
        if isinstance(node, LOOPS) and ast.Break not in jumps(node.body):
            endless = isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and node.test.value
            if endless or not falls_through(node.orelse):
                return False
    return True


class Targets(NamedTuple):
    """What is live where `break` and `continue` lead."""

    on_break: Names = NOTHING
    on_continue: Names = NOTHING


def at_head(loop: ast.For | ast.While, after: Names, targets: Targets) -> Names:
    """What is live between the steps of a loop."""
    inside = live_before(loop.body, NOTHING, Targets(after, NOTHING))
    own = inside - bound([loop.target]) | read(loop.target) if isinstance(loop, ast.For) else inside | read(loop.test)
    return own | live_before(loop.orelse, after, targets)


def live_before(statements: Sequence[ast.stmt], live: Names, targets: Targets) -> Names:
    for node in reversed(statements):
        if isinstance(node, ast.Break | ast.Continue):
            live = targets.on_break if isinstance(node, ast.Break) else targets.on_continue
        elif isinstance(node, ast.Return):
            live = read(node)
        elif isinstance(node, ast.If):
            live = read(node.test) | live_before(node.body, live, targets) | live_before(node.orelse, live, targets)
        elif isinstance(node, LOOPS):
            live = at_head(node, live, targets) | read(getattr(node, "iter", None))
        elif isinstance(node, ast.Assign):
            live = live - bound(node.targets) | read(node)
        else:
            live = live | read(node) | (targets.on_break | targets.on_continue if jumps([node]) else NOTHING)
    return live
