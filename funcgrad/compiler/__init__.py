"""The code generator. `program.py` takes a graph through `lowering`, `scheduling` and `cpu`, and hands it to `runtime`.

Importing this package loads nothing heavy; LLVM comes with the first program that runs.
"""

import functools
from typing import Any

from funcgrad.compiler import fallback
from funcgrad.compiler.runtime.shielding import shielded
from funcgrad.control import backend
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Params

_failed: set[int] = set()  # the programs that failed to compile, as hashes so that no graph is kept alive


@functools.cache
def _modules() -> tuple[Any, Any]:
    def load() -> tuple[Any, Any]:
        from funcgrad.compiler import program
        from funcgrad.compiler.ir import host

        host.features()
        return host, program

    return shielded(load)


def _compile(primitive: Primitive, params: Params) -> backend.Program | None:
    if _failed and hash((primitive, *params.items())) in _failed:
        return None
    try:
        host, program = _modules()
        return program.compiled(primitive, host.current(), *params.items())
    except Exception as error:
        if not fallback.is_compilers(error):
            raise
        fallback.report(error)
        _failed.add(hash((primitive, *params.items())))
        return None


def install() -> None:
    """Make loops and `jit` run as native code."""
    backend.compiler = _compile
