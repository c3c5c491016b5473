"""Refusals under `adapt`: each names what could not be followed, and no longer advises `adapt`."""

import ast
import contextlib
import dis
import itertools
import linecache
import re
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from funcgrad.adaptation import hooks, rewriting
from funcgrad.core.errors import TracingError
from funcgrad.core.origins import is_library, origin
from funcgrad.core.tracebacks import steps

_START = "adapt cannot follow"
_OUTDATED = re.compile(r"fg\.adapt|all do this|^Wrap foreign code")
_FOR_CALLS = (
    "Wrap {0} with @fg.primitive and give it a VJP, write it with NumPy's operations, or pass it fg.stop_gradient(x) "
    "if no derivative should flow through it."
)
_FOR_WRITES = "Make {0} inside the function, or write into a .copy() of it."
_WHY_NOT_WRITTEN = "Something else refers to that plain array and would miss the write, which a .copy() of it avoids."


def _expression(step: TracebackType) -> ast.AST | None:
    """What a frame was evaluating, if its source can be read."""
    code = step.tb_frame.f_code
    first, last, start, stop = next(itertools.islice(code.co_positions(), step.tb_lasti // 2, None))
    if not (first and last and (lines := linecache.getlines(code.co_filename)[first - 1 : last])):
        return None
    text = b"".join([*map(str.encode, lines[:-1]), lines[-1].encode()[:stop]])[start:]
    for candidate in text, b"(" + text + b")":
        with contextlib.suppress(SyntaxError, IndexError):
            statement = ast.parse(candidate).body[0]
            return statement.value if isinstance(statement, ast.Expr) else statement
    return None


def _subject(step: TracebackType) -> tuple[str, str]:
    """What a frame could not do, and the repair."""
    code = step.tb_frame.f_code
    storing = dis.opname[code.co_code[step.tb_lasti]].startswith("STORE_")
    match node := _expression(step):
        case ast.Call(func=callee):
            return (name := ast.unparse(callee)), _FOR_CALLS.format(name)
        case ast.AugAssign(target=target) | ast.Subscript(value=target) if storing or isinstance(node, ast.stmt):
            return f"the write into {(name := ast.unparse(target))}", _FOR_WRITES.format(name)
    return f"`{ast.unparse(node)}`" if node else "a line", _FOR_CALLS.format("that")


def _why_unadapted(frame: FrameType) -> tuple[str, str]:
    """The reason that a function ran as it is, and the repair."""
    name = frame.f_code.co_qualname
    if rewriting.rewritten(frame.f_code, frame.f_globals, hooks):
        return f"A library or a built-in called {name}.", f"Decorate {name} with @fg.adapt."
    return (
        f"The source of {name} is missing or differs from the code that runs (an edited file, or pytest's asserts).",
        f"Define {name} in a file and import that afresh, or write it with `import funcgrad.numpy as np`.",
    )


def _steps_to_refusal(error: Exception) -> list[TracebackType]:
    """A compiled solver may call its callback again after a refusal, which Python then reports from inside that."""
    path = list(steps(error.__traceback__))
    solvers = [i for i, step in enumerate(path) if origin(step.tb_frame.f_globals).package == "scipy"]
    return path[: solvers[-1] + 1] if solvers and isinstance(error, SystemError) else path


def reword(refusal: TracingError, error: Exception, f: Callable[..., Any]) -> None:
    """Change the message of a refusal that has come out of the adapted function `f`, as `error` or its cause."""
    sentences = re.split(r"(?<=[^.]\.) (?=[A-Za-z])", refusal.args[0])
    cause, *repairs = (sentences[0], *itertools.filterfalse(_OUTDATED.search, sentences[1:]))
    followed = [step for step in _steps_to_refusal(error) if not is_library(step.tb_frame.f_globals)]
    users = [step for step in followed if not origin(step.tb_frame.f_globals).package]
    in_library = followed[-1:] != users[-1:]
    if cause.startswith(_START) or not (in_library or len(repairs) < len(sentences) - 1):
        return
    name = getattr(f, "__name__", type(f).__name__)
    subject, repair = _subject(users[-1]) if users else (name, _FOR_CALLS.format(name))
    if in_library:  # the user cannot change that code
        subject, repairs = f"{subject}, which stops at {_subject(followed[-1])[0]}", []
    elif users and not rewriting.hooks_of(users[-1].tb_frame.f_code):
        reason, repair = _why_unadapted(users[-1].tb_frame)
        subject, repairs = f"{subject} in {users[-1].tb_frame.f_code.co_qualname}", [*repairs, repair]
        refusal.add_note(reason)
    elif subject.startswith("the write") and not repairs:
        refusal.add_note(_WHY_NOT_WRITTEN)
    refusal.args = (f"{_START} {subject}: {cause} {' '.join(repairs) or repair}",)
