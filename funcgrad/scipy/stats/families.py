"""SciPy's multivariate distributions, frozen or not, as views of one class of ours for each."""

import functools
import inspect
import pkgutil
from types import MethodType
from typing import Any

import scipy.stats

from funcgrad.core import tree
from funcgrad.core.errors import TracingError
from funcgrad.core.tracer import snapshot
from funcgrad.scipy.replacements import Function, for_methods, holds_traced, replacements, stand_in
from funcgrad.scipy.stats.densities import exponential
from funcgrad.scipy.stats.standard import follow, quietly


def _method_of(form: type, name: str) -> Function | None:
    if name in ("pdf", "pmf") and (log := getattr(form, f"log{name}", None)):
        return quietly(lambda self, x: exponential(log(self, x)))
    return quietly(getattr(form, name)) if hasattr(form, name) else None


class Frozen:
    """A distribution with its parameters, which may be traced."""

    def __init__(self, family: "Family", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._family, self._args, self._kwargs = family, args, kwargs

    @functools.cached_property
    def _original(self) -> Any:
        return follow(self._family.original, *self._args, **self._kwargs)

    @functools.cached_property
    def _form(self) -> Any:
        return self._family.form(*self._args, **{key: x for key, x in self._kwargs.items() if key != "seed"})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not holds_traced(*self._args, *self._kwargs.values()):
            found = getattr(self._original, name)
            return (type(found) is MethodType and _for_method(found)) or found
        if method := _method_of(self._family.form, name):
            return functools.partial(method, self._form)
        return getattr(self._form, name) if hasattr(self._form, name) else self._family.refuse(name)


class Family:
    """One of SciPy's multivariate distributions, whose methods are those of `form`."""

    def __init__(self, name: str, form: type, *example: Any) -> None:
        self.name, self.form, self.original = name, form, getattr(scipy.stats, name)
        families[type(self.original)] = families[type(self.original(*example))] = self
        replacements[id(self.original)] = stand_in(self.original, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Frozen:
        return Frozen(self, *tree.map(snapshot, (args, kwargs)))

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"funcgrad.scipy.stats:{self.name}",)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self.original, name)
        return (type(found) is MethodType and _for_method(found)) or found

    def refuse(self, method: str, *args: Any, **kwargs: Any) -> Any:
        known = [name for name in dir(self.original) if name[0] != "_" and _method_of(self.form, name)]
        raise TracingError(
            f"funcgrad cannot follow {self.name}.{method} on a traced value. It follows {', '.join(known)}. Write it "
            "with those, or wrap it with @fg.primitive and give it a VJP."
        )


families: dict[type, Family] = {}


def _for_method(method: MethodType) -> Function | None:
    owner, name = method.__self__, getattr(method, "__name__", "_")
    if (family := families.get(type(owner))) is None or name.startswith("_"):
        return None
    traceable, parameters = _method_of(family.form, name), inspect.signature(family.form).parameters

    def unfrozen(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(method).bind(*args, **kwargs).arguments
        form = family.form(**{key: given.pop(key) for key in parameters if key in given})
        return traceable(form, **given)  # type: ignore[misc]

    def frozen(*args: Any, **kwargs: Any) -> Any:
        form = family.form(**{key: getattr(owner, key) for key in parameters if hasattr(owner, key)})
        return traceable(form, *args, **kwargs)  # type: ignore[misc]

    if traceable is None:
        return stand_in(method, functools.partial(family.refuse, name))
    return stand_in(method, unfrozen if type(owner) is type(family.original) else frozen)


for_methods.append(_for_method)
