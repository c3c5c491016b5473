"""The code generator: lowering rules become lazy arrays, then fused kernels, then one native function.

Importing this package loads nothing heavy; LLVM comes with the first program that runs.
"""

from funcgrad.control import backend
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Params


def _compile(primitive: Primitive, params: Params) -> backend.Program | None:
    from funcgrad.compiler import host, program

    return program.compiled(primitive, host.current(), *params.items())


backend.compiler = _compile
