"""The code generator: lowering rules become lazy arrays, then fused kernels, then one native function.

Importing this package loads nothing heavy; LLVM comes with the first loop that runs.
"""

from collections.abc import Sequence

from funcgrad.control import backend
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array, Params


def _first_loop(primitive: Primitive, args: Sequence[Array], params: Params) -> list[Array] | None:
    from funcgrad.compiler.program import run_loop

    backend.compiler = run_loop
    return run_loop(primitive, args, params)


backend.compiler = _first_loop
