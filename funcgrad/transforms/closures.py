"""The closure of a function with custom rules: its tracers become arguments, and the rest is guarded from change."""

import dis
import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import CellType, CodeType, FunctionType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from funcgrad.core.constants import fingerprint, is_read_only
from funcgrad.core.errors import OverwriteError, user_source
from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import Trace, Tracer, bind, is_traced, refuse_write, snapshot, tracer_on
from funcgrad.core.types import Array, Params
from funcgrad.ops.indexing import add_at, setitem
from funcgrad.watching.reads import reachable


class _Plain(Trace):
    """The trace of a closed-over tracer while it stands for a plain value. It ranks below every transform."""

    def __init__(self) -> None:
        super().__init__("a function with custom derivatives")
        self.level = -1

    def process(self, primitive: Primitive, args: Sequence[Array], params: Params) -> Any:
        out = bind(primitive, [*map(unwrapped, args)], params)
        # A write must return a tracer for the handle to be rebound to. `_rebinding` then sees the write, and raises.
        return tracer_on(self, out, None) if primitive in (setitem, add_at) and not is_traced(out) else out


_PLAIN = _Plain()
# Plain arrays that rules themselves write into, such as a log or a workspace, and so expect to change.
_scratch: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()


def unwrapped(x: Any) -> Any:
    """The current value of `x`, with the tracer removed if it is a `_Plain` one."""
    x = snapshot(x)
    return x.value if is_traced(x) and x.owner is _PLAIN else x


@functools.lru_cache(maxsize=4096)
def _assigned(code: CodeType) -> frozenset[str]:
    """The variables of enclosing functions that some code may assign, with `nonlocal`."""
    inner = (_assigned(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF").union(*inner)


def _variables(functions: Iterable[FunctionType]) -> list[tuple[CellType, Any]]:
    """The closed-over variables that these functions only read, with their present values."""
    found, assigned = [], set()
    for f in functions:
        for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
            if name in _assigned(f.__code__):
                assigned.add(id(cell))
            with suppress(ValueError):  # a variable that is not assigned yet
                found.append((cell, cell.cell_contents))
    return [(cell, value) for cell, value in found if id(cell) not in assigned]


@contextmanager
def _restoring(variables: Iterable[tuple[CellType, Any]]) -> Iterator[None]:
    reassigned = []
    for cell, value in variables:
        with suppress(ValueError):  # a variable that has been deleted
            if cell.cell_contents is not value:
                reassigned.append((cell, cell.cell_contents))
                cell.cell_contents = value
    try:
        yield
    finally:
        for cell, value in reassigned:
            cell.cell_contents = value


@contextmanager
def _rebinding(handles: Sequence[Tracer], values: Sequence[Array]) -> Iterator[None]:
    values = [*map(snapshot, values)]
    before = [(x.owner, x.value, x.payload, x.link, x.version) for x in handles]
    for handle, value in zip(handles, values, strict=True):
        handle.link = None
        handle.rebind(value if is_traced(value) else Tracer(_PLAIN, value, None, handle.shape, handle.dtype))
    try:
        yield
    finally:
        written = any(x.version != state[-1] for x, state in zip(handles, before, strict=True))
        for handle, state in zip(handles, before, strict=True):
            handle.owner, handle.value, handle.payload, handle.link, handle.version = state
        if written:
            refuse_write(_PLAIN.name)


class Closure:
    """What some functions close over, so that a rule that runs later sees it as it was at the call.

    Inside `holding`, the closed-over tracers (`handles`) have the given values, and reassigned variables have their old
    ones. Plain arrays are hashed, and `holding` raises if one has changed.
    """

    def __init__(self, name: str, functions: Sequence[Any], args: Sequence[Array]) -> None:
        reached = reachable(*functions).objects.values()
        self.name, self.source = name, user_source()
        self.handles: list[Tracer] = [x for x in reached if is_traced(x) and not x.owner.finished]
        self.values = [*map(unwrapped, self.handles)]
        self.variables = _variables(f for f in reached if type(f) is FunctionType and f.__closure__)
        transformed = self.handles or any(map(is_traced, args))
        arrays = (x for x in reached if transformed and type(x) is np.ndarray and x.dtype.kind in "biufc")
        self.arrays = [(x, fingerprint(x)) for x in arrays if not is_read_only(x)]

    def _changed(self) -> list[np.ndarray]:
        return [x for x, key in self.arrays if id(x) not in _scratch and fingerprint(x) != key]

    @contextmanager
    def holding(self, values: Sequence[Array]) -> Iterator[None]:
        if stale := self._changed():
            raise OverwriteError(
                f"{self.name} or its rule closes over a plain array of shape {stale[0].shape}, which was overwritten "
                "after this call and before the rule ran. Pass it as an argument, or close over a .copy() of it.",
                self.source,
            )
        with _restoring(self.variables), _rebinding(self.handles, values):
            yield
        _scratch.update((id(x), x) for x in self._changed())
