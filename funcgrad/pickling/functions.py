"""Pickling objects that act as functions: by name where the other process can look them up, and else by value."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, Self

_UNPICKLED = "_stand_in", "__annotations__", "__annotate__", "__type_params__"


def goes_by_name(x: Any) -> bool:
    """Whether `x` is what its module holds under its name, as a function or a decorated function is."""
    found = sys.modules.get(getattr(x, "__module__", ""))
    for part in getattr(x, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is x


class Portable:
    """An object that pickles as a function of its name would.

    The standard pickle refers to `__main__` by name, and cloudpickle copies from it. `__reduce__` is not told which
    of them is asking, so it hands over a real function, and the pickler's treatment of that decides.
    """

    @functools.cached_property
    def _stand_in(self) -> Callable[[], None]:
        def stand_in() -> None:
            pass

        stand_in.__module__, stand_in.__qualname__ = self.__module__, f"{vars(self)['__qualname__']}._stand_in"
        vars(stand_in)["state"] = _State(self)
        return stand_in

    def __reduce__(self) -> Any:
        if goes_by_name(self):
            return _from_stand_in, (type(self), self._stand_in)
        return _blank, (type(self),), self.__getstate__()  # the state comes last, since a rule may refer back

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _UNPICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class _State:
    """Pickles as its owner's state at that time."""

    def __init__(self, owner: Portable) -> None:
        self.owner = owner

    def __reduce__(self) -> Any:
        return dict, (self.owner.__getstate__(),)


def _blank(cls: Any) -> Any:
    return cls.__new__(cls)


def _from_stand_in(cls: type, stand_in: Callable[[], None]) -> Portable:
    state = vars(stand_in).get("state")
    if isinstance(state, _State):
        return state.owner
    copy = vars(stand_in).setdefault("copy", _blank(cls))
    if state is not None:  # it is missing while the state itself is unpickled, if that refers back
        copy.__setstate__(state)
    return copy


class LocalFunction(Portable, functools.partial):
    """A closure of funcgrad's, which pickles as its name and its variables. As a `partial`, it is called from C."""

    def __new__(cls, function: Callable[..., Any] = print) -> Self:  # unpickling replaces the default
        return super().__new__(cls, function)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __funcgrad_reaches__(self) -> tuple[Any, ...]:
        return (self.func,)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<function {getattr(self, '__qualname__', self.func.__qualname__)} at {id(self):#x}>"

    def __getstate__(self) -> dict[str, Any]:
        f: Any = self.func
        values = [portable(cell.cell_contents) for cell in f.__closure__ or ()]
        variables = dict(zip(f.__code__.co_freevars, values, strict=True))
        recipe = f.__globals__["__name__"], f.__code__.co_qualname, f.__defaults__, variables
        return {"recipe": recipe, "attributes": super().__getstate__()}

    def __setstate__(self, state: Any) -> None:
        module, name, defaults, variables = state["recipe"]
        namespace = vars(importlib.import_module(module))
        (code,) = (code for code in _nested(namespace[name.partition(".")[0]].__code__) if code.co_qualname == name)
        cells = tuple(CellType(variables[variable]) for variable in code.co_freevars)
        function = FunctionType(code, namespace, None, defaults, cells)
        functools.partial.__setstate__(self, (function, (), None, state["attributes"]))  # type: ignore[attr-defined]


def _nested(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _nested(inner)


def portable(x: Any) -> Any:
    """`x`, in a form that pickles if it is one of funcgrad's closures."""
    ours = type(x) is FunctionType and x.__globals__.get("__name__", "").startswith("funcgrad.")
    return LocalFunction(x) if ours and "<locals>" in x.__code__.co_qualname and not goes_by_name(x) else x
