"""Making the traced values that a function closes over into arguments, without staging it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import Trace, Tracer, bind, is_traced, snapshot
from funcgrad.core.types import Array, Params
from funcgrad.transforms.reach import reachable


class _Plain(Trace):
    """Lets a handle hold a plain value. It ranks below every transform."""

    def __init__(self) -> None:
        super().__init__("a function with custom derivatives")
        self.level = -1

    def process(self, primitive: Primitive, args: Sequence[Array], params: Params) -> Any:
        return bind(primitive, [*map(unwrapped, args)], params)


_PLAIN = _Plain()


def unwrapped(x: Any) -> Any:
    """The present value of a result, which may be one of the closure's handles."""
    x = snapshot(x)
    return x.value if is_traced(x) and x.owner is _PLAIN else x


class Closure:
    """The tracers that some functions can reach. Since they are handles, they can be given other values."""

    def __init__(self, *functions: Callable[..., Any] | None) -> None:
        self.handles: list[Tracer] = [x for x in reachable(*functions) if is_traced(x) and not x.owner.finished]
        self.values = [*map(unwrapped, self.handles)]

    @contextmanager
    def holding(self, values: Sequence[Array]) -> Iterator[None]:
        values = [*map(snapshot, values)]
        before = [(x.owner, x.value, x.payload, x.link) for x in self.handles]
        for handle, value in zip(self.handles, values, strict=True):
            handle.link = None
            handle.rebind(value if is_traced(value) else Tracer(_PLAIN, value, None, handle.shape, handle.dtype))
        try:
            yield
        finally:
            for handle, state in zip(self.handles, before, strict=True):
                handle.owner, handle.value, handle.payload, handle.link = state
