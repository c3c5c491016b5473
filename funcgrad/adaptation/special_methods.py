"""The methods that Python calls unasked, for attributes, operators and built-ins, each passed through `resolve`."""

import functools
import itertools
import operator
from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np

from funcgrad.adaptation.callees import BY_IDENTITY, is_followed, resolve
from funcgrad.core.tracer import is_traced
from funcgrad.numpy.arrays import containers, subclasses, untraced
from funcgrad.numpy.arrays.array_likes import (
    bare_if_unmasked,
    for_each_class,
    is_masked_array,
    is_pandas,
    pandas_support,
)
from funcgrad.numpy.arrays.entries import NUMBERS
from funcgrad.numpy.arrays.operands import READY
from funcgrad.numpy.methods.scalars import TRACERS

_ARITHMETIC = "add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"
_REFLECTED = {**{name: f"r{name}" for name in _ARITHMETIC}, "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
IN_PLACE = [f"i{name}" for name in _ARITHMETIC]
_OTHERS = "getattr getattribute setattr getitem setitem neg pos abs float iter array"
_SPECIAL = {f"__{name}__" for name in (*_REFLECTED, *_REFLECTED.values(), *IN_PLACE, *_OTHERS.split())}


def _member(classes: tuple[type, ...], name: str) -> Any:
    return next((vars(cls)[name] for cls in classes if name in vars(cls)), None)


def _getter(member: Any) -> Any:
    """The Python function that reading a descriptor runs first."""
    get = getattr(type(member), "__get__", None)
    return member.fget if get is property.__get__ else member.func if get is functools.cached_property.__get__ else get


@for_each_class
def overloads(kind: type) -> bool:
    """Whether Python may run followed code for an instance of `kind` where the source shows no call."""
    members = (item for cls in kind.__mro__ for item in vars(cls).items())
    return kind is super or any(is_followed(x if name in _SPECIAL else _getter(x)) for name, x in members)


def _special(x: Any, name: str) -> Any:
    """The traceable form of a special method of `x`, or None if that is not followed code."""
    function = _member(type(x).__mro__, f"__{name}__")
    return resolve(MethodType(function, x)) if is_followed(function) else None


def _described(x: Any, name: str) -> Any:
    owner, classes = x, type(x).__mro__
    if type(x) is super:
        owner, classes = x.__self__, x.__self_class__.__mro__  # type: ignore[attr-defined]
        classes = classes[classes.index(x.__thisclass__) + 1 :]  # type: ignore[attr-defined]
    member = _member(classes, name)
    if type(x) is super and issubclass(type(owner), subclasses.Viewed) and member is vars(np.ndarray).get(name, x):
        return subclasses.inherited(owner, name)
    shadowed = owner is x and not hasattr(type(member), "__set__") and name in getattr(x, "__dict__", ())
    if not is_followed(getter := _getter(member)) or shadowed or isinstance(owner, type):
        return _member(type(x).__mro__, "__getattribute__")(x, name)
    if getter is type(member).__get__:
        return resolve(MethodType(getter, member))(owner, type(owner))
    value = resolve(MethodType(getter, owner))()
    if isinstance(member, functools.cached_property):  # it outlives the transform, so it gets a real array
        value = vars(owner)[name] = untraced.lend(value)
    return value


def attribute(x: Any, name: str) -> Any:
    if not overloads(type(x)):
        return getattr(x, name)
    try:
        return custom(name) if (custom := _special(x, "getattribute")) else _described(x, name)
    except AttributeError:
        if (fallback := _member(type(x).__mro__, "__getattr__")) is None:
            raise
    return resolve(fallback.__get__(x))(name)


def _assign(x: Any, name: str, value: Any, otherwise: Callable[[str, Any], None]) -> None:
    """What `object.__setattr__` does."""
    member = _member(type(x).__mro__, name)
    if (setter := getattr(type(member), "__set__", None)) is property.__set__ and is_followed(member.fset):
        resolve(MethodType(member.fset, x))(value)
    elif is_followed(setter):
        resolve(member.__set__)(x, value)
    else:
        otherwise(name, value)


def set_attribute(x: Any, name: str, value: Any) -> None:
    if overloads(type(x)) and (custom := _special(x, "setattr")):
        custom(name, value)
    elif overloads(type(x)) and type(x).__setattr__ is object.__setattr__:
        _assign(x, name, value, x.__setattr__)
    else:
        setattr(x, name, value)


def _dispatched(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which calls the special method `name` of its first argument."""

    def call(x: Any, *args: Any) -> Any:
        return method(*args) if overloads(type(x)) and (method := _special(x, name)) else function(x, *args)

    return call


class Reached:
    """Stands for an object while one attribute, item or unary operator of it is used. It is never stored."""

    __slots__ = ("real",)

    def __init__(self, x: Any) -> None:
        _set_real(self, x)

    def __getattribute__(self, name: str) -> Any:
        return attribute(real(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        set_attribute(real(self), name, value)

    def __getitem__(self, key: Any) -> Any:
        return _getitem(real(self), key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _setitem(real(self), key, value)

    def __neg__(self) -> Any:
        return _negative(real(self))

    def __iter__(self) -> Any:
        return _iterator(real(self))


real, _set_real = vars(Reached)["real"].__get__, vars(Reached)["real"].__set__
_getitem, _setitem = _dispatched("getitem", operator.getitem), _dispatched("setitem", operator.setitem)
_negative, _iterator = _dispatched("neg", operator.neg), _dispatched("iter", iter)


def reached(x: Any) -> Any:
    """What to use in place of `x`, where Python may call one of its special methods or descriptors."""
    return Reached(x) if overloads(type(x)) else x


def _overloaded(name: str, a: Any, b: Any) -> Any:
    """Python's protocol for a binary operator."""
    plain = name.removeprefix("i")
    own, reflected = (a, f"__{plain}__", b), (b, f"__{_REFLECTED[plain]}__", a)
    attempts = [own, reflected]
    if type(a) is type(b):
        del attempts[1 : 2 if plain in _ARITHMETIC else 1]
    elif issubclass(type(b), type(a)):
        if plain not in _ARITHMETIC or getattr(type(b), reflected[1], None) is not getattr(type(a), reflected[1], None):
            attempts.reverse()
    elif type(a) in (list, tuple, str) or (is_traced(a) and _outranks_arrays(b)):
        attempts.reverse()  # a sequence's `+` comes last, and NumPy's defers
    for x, method, y in [(a, f"__{name}__", b)] * (name != plain and type(a) is not np.ndarray) + attempts:
        if (function := _member(type(x).__mro__, method)) is not None:
            bound = function.__get__(x) if hasattr(function, "__get__") else function
            if (result := (resolve(bound) if is_followed(function) else bound)(y)) is not NotImplemented:
                return result
    return getattr(operator, name)(a, b)  # for Python's error


def _outranks_arrays(x: Any) -> bool:
    if hasattr(type(x), "__array_ufunc__"):
        return type(x).__array_ufunc__ is None
    return getattr(type(x), "__array_priority__", 0) > 0


def _binary(name: str) -> Callable[[Any, Any], Any]:
    function, plain = getattr(operator, name), name.removeprefix("i")
    own, reflected = (f"__{name}__", f"__{plain}__"), f"__{_REFLECTED[plain]}__"

    def follows(x: Any, *methods: str) -> bool:
        return overloads(type(x)) and any(is_followed(_member(type(x).__mro__, method)) for method in methods)

    def operate(a: Any, b: Any) -> Any:
        left, right = type(a), type(b)
        if left in READY and right in READY:  # a NumPy scalar is slow to defer
            return getattr(b, reflected)(a) if right in TRACERS and left in NUMBERS and quick else function(a, b)
        if follows(a, *own) or (follows(b, reflected) and not (name != plain and isinstance(a, list | np.ndarray))):
            return _overloaded(name, a, b)
        if (is_masked_array(a) and is_traced(b) and name == plain) or (is_masked_array(b) and is_traced(a)):
            return function(bare_if_unmasked(a), bare_if_unmasked(b))
        if plain == "matmul" and is_pandas(left) and untraced.first_traced([a, b]) is not None:
            return pandas_support().operate("matmul", a, b)  # pandas' `@` defers to nothing
        return function(a, b)

    quick = plain != "matmul"
    return operate


OPERATORS = {name: _binary(name) for name in (*_REFLECTED, *IN_PLACE)}


def _getattr(x: Any, name: str, /, *default: Any) -> Any:
    try:
        return attribute(x, name)
    except AttributeError:
        if not default:
            raise
    return default[0]


def _hasattr(x: Any, name: str, /) -> bool:
    return _getattr(x, name, _hasattr) is not _hasattr


def _sum(items: Any, /, start: Any = 0) -> Any:
    items = iter(reached(items))
    first = list(itertools.islice(items, 1))
    if any(overloads(type(x)) for x in (start, *first)):
        return functools.reduce(OPERATORS["add"], itertools.chain(first, items), start)
    return sum(itertools.chain(first, items), start)


def _keyed(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, key=None, **kwargs: function(*args, key=key and resolve(key), **kwargs)


_float = BY_IDENTITY[id(float)]
_REPLACEMENTS: dict[Any, Any] = {
    **{getattr(operator, name): operate for name, operate in OPERATORS.items()},
    **{function: _keyed(function) for function in (min, max, sorted)},
    **{getattr: _getattr, hasattr: _hasattr, setattr: set_attribute, sum: _sum, abs: _dispatched("abs", abs)},
    float: lambda x=0.0, /: _float(_dispatched("float", lambda x: x)(x) if overloads(type(x)) else x),
    object.__setattr__: lambda x, name, value: _assign(x, name, value, object.__setattr__.__get__(x)),
}
containers.adapters.append(resolve)
BY_IDENTITY.update({id(original): replacement for original, replacement in _REPLACEMENTS.items()})
