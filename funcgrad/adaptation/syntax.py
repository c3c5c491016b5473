"""Small pieces of syntax that both rewriters build or look for."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from funcgrad.watching.bytecode import UNSEEN_COLUMN

N = TypeVar("N", bound=ast.AST)

PLACEHOLDER = "<the hooks of fg.adapt>"
OURS = "<adapt>"  # starts the names that are added, which no user's name can


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def hook(name: str, *arguments: ast.expr) -> ast.Call:
    call = ast.Call(ast.Attribute(ast.Constant(PLACEHOLDER), name, ast.Load()), list(arguments), [])
    return ast.copy_location(call, arguments[0]) if hasattr(arguments[0], "lineno") else call


def around(name: str, value: ast.expr) -> ast.expr:
    """`hook(name, value)` for a hook that stands for its argument, marked so that `jit`'s watcher reads past it."""
    line = getattr(value, "lineno", None)
    place = {"lineno": line, "end_lineno": line, "col_offset": UNSEEN_COLUMN, "end_col_offset": UNSEEN_COLUMN}
    vars(call := hook(name, value)).update(place if line else {})
    return call


def is_hook(node: Any) -> bool:
    return getattr(getattr(node.func, "value", None), "value", None) == PLACEHOLDER


def unhooked(node: ast.expr) -> ast.expr:
    """The expression that hooks such as `target` were put around."""
    while isinstance(node, ast.Call) and is_hook(node):
        node = node.args[0]
    return node


def located(node: N, like: Any) -> N:
    """`node`, on the first line of `like` unless it has a place of its own."""
    if not hasattr(node, "lineno"):
        place = {"lineno": like.lineno, "end_lineno": like.lineno}
        vars(node).update(place, col_offset=like.col_offset, end_col_offset=like.col_offset)
    return node


def _parameters(names: Sequence[str]) -> ast.arguments:
    """They end in `*OURS`, which marks the function as none of the user's."""
    return ast.arguments([], [*map(ast.arg, names)], ast.arg(OURS), [], [], None, [])


def thunk(value: ast.expr, parameters: Sequence[str] = ()) -> ast.expr:
    return ast.Lambda(_parameters(parameters), value)


def function(name: str, parameters: Sequence[str], body: list[ast.stmt]) -> ast.stmt:
    definition: Any = ast.parse("def f(): pass").body[0]  # its fields differ between versions of Python
    fields: dict[str, Any] = {field: getattr(definition, field) for field in definition._fields}
    fields.update(name=name, args=_parameters(parameters), body=body)
    return ast.FunctionDef(**fields)


def _written(target: ast.expr, in_place: bool) -> Iterator[str]:
    if isinstance(target, ast.Subscript):
        yield from _written(unhooked(target.value), True)
    elif isinstance(target, ast.Tuple | ast.List):
        yield from (name for item in target.elts for name in _written(item, False))
    elif isinstance(target, ast.Name) and in_place:
        yield target.id


def written_names(node: ast.Assign | ast.AugAssign) -> list[str]:
    """The variables whose arrays an assignment writes into."""
    if isinstance(node, ast.AugAssign):
        return list(_written(node.target, True))
    return [name for target in node.targets for name in _written(target, False)]
