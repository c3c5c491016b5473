"""The code generator: lowering rules become lazy arrays, then fused kernels, then one native function.

Importing this package loads nothing heavy; LLVM comes with the first program that runs.
"""

from collections.abc import Sequence

from funcgrad.control import backend
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array, Params


def _first_run(primitive: Primitive, args: Sequence[Array], params: Params) -> list[Array] | None:
    from funcgrad.compiler.program import run

    backend.compiler = run
    return run(primitive, args, params)


backend.compiler = _first_run
