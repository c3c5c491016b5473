"""The code generator: lowering rules become lazy arrays, then fused kernels, then one native function.

Importing this package loads nothing heavy; LLVM comes with the first program that runs.
"""

import functools
from typing import Any

from funcgrad.compiler.shielding import shielded
from funcgrad.control import backend
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Params


@functools.cache
def _modules() -> tuple[Any, Any]:
    def load() -> tuple[Any, Any]:
        from funcgrad.compiler import host, program

        host.features()
        return host, program

    return shielded(load)


def _compile(primitive: Primitive, params: Params) -> backend.Program | None:
    host, program = _modules()
    return program.compiled(primitive, host.current(), *params.items())


backend.compiler = _compile
