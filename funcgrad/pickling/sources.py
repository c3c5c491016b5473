"""The source of functions that are pickled by value, which `adapt` and error messages need on the other side."""

import linecache
import marshal
from contextlib import suppress
from importlib.util import MAGIC_NUMBER
from types import FunctionType
from typing import Any

from funcgrad.core.origins import is_library
from funcgrad.pickling.functions import goes_by_name
from funcgrad.watching.reads import reachable


def _users_functions(roots: tuple[Any, ...]) -> list[FunctionType]:
    return [f for f in reachable(*roots).objects.values() if type(f) is FunctionType and not is_library(f.__globals__)]


class Sources:
    """The files or notebook cells of the functions that some objects can reach, unless those can be imported."""

    def __init__(self, *roots: Any) -> None:
        self._version = MAGIC_NUMBER
        self._codes: list[bytes] = []  # each with its file's name, which cloudpickle drops
        self._lines: dict[str, list[str]] = {}
        for f in _users_functions(roots):
            if f.__globals__.get("__name__") == "__main__" or not goes_by_name(f):
                file = f.__code__.co_filename
                with suppress(ValueError):  # code that is adapted already holds a module
                    self._codes.append(marshal.dumps(f.__code__))
                    self._lines[file] = linecache.getlines(file, f.__globals__)

    def restore(self, *roots: Any) -> None:
        """Give the unpickled functions their files' names and lines again."""
        if self._version != MAGIC_NUMBER:
            return
        originals = {code: code for code in map(marshal.loads, self._codes)}  # equality ignores the file
        for f in _users_functions(roots):
            if code := originals.get(f.__code__):
                file, lines = code.co_filename, self._lines[code.co_filename]
                if f.__code__.co_filename != file:
                    f.__code__ = code
                if lines and linecache.getlines(file) != lines:
                    linecache.cache[file] = sum(map(len, lines)), None, lines, file
