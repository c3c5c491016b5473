"""`state, x = draw(state, *parameters)`. It is pure, so whatever runs a loop again gets the same numbers."""

from typing import Any, NamedTuple, NoReturn

import numpy as np

from funcgrad.control.scan import one_by_one
from funcgrad.core.errors import TracingError
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import bit_generators


class Request(NamedTuple):
    """A call of a generator's method."""

    kind: str  # of bit generator
    method: str
    names: tuple[str, ...]  # of the arguments that are operands
    options: tuple[tuple[str, Any], ...]  # the other arguments
    result: ArrayType

    def __repr__(self) -> str:
        return f"{self.kind}.{self.method}"


def _forward(state: Array, *parameters: Array, request: Request) -> list[Array]:
    generator = bit_generators.generator_at(request.kind, state)
    x = getattr(generator, request.method)(**dict(zip(request.names, parameters, strict=True)), **dict(request.options))
    state = bit_generators.packed(generator.bit_generator)
    bit_generators.spares(request.kind).append(generator)
    return [state, np.asarray(x, request.result.dtype)[()]]


def refuse_derivative(method: str, name: str) -> NoReturn:
    raise TracingError(
        f"a draw from `{method}` has no derivative in `{name}`: only locations and scales have one. Use "
        "fg.stop_gradient on it, or transform draws whose parameters are constant."
    )


def _refuse(moving: list[bool], request: Request) -> NoReturn:
    refuse_derivative(request.method, request.names[moving.index(True) - 1])


draw: Primitive = Primitive(
    "random.draw",
    _forward,
    shape=lambda state, *_, request: [state, request.result],
    linearize=lambda wanted, *_, request: _refuse(list(wanted), request),
    jvp=lambda tangents, *_, request: _refuse([t is not None for t in tangents], request),
    batch=lambda batched, *args, **params: one_by_one(draw, batched, args, params),
    lower=lambda e, state, *parameters, request: e.draw(state, parameters, request),
    multiple=True,
)
