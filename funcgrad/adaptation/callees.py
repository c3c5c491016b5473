"""`resolve` picks each callee's traceable form, and adapts Python callees in turn."""

import copy
import dis
import functools
import importlib
import itertools
import math
import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

import numpy as np

from funcgrad.adaptation import numba_functions, rewriting, sampling, scalars, wrapped
from funcgrad.core.errors import FuncgradError, TracingError
from funcgrad.core.origins import is_library, origin, origin_of_name
from funcgrad.core.scopes import Setting, running
from funcgrad.core.tracer import is_traced
from funcgrad.numpy import replacements
from funcgrad.numpy.arrays import untraced
from funcgrad.numpy.arrays.array_likes import bare_if_unmasked, is_masked_array, pandas_support
from funcgrad.numpy.methods.untraced_arrays import call_method
from funcgrad.ops.reuse import Box
from funcgrad.watching.numba_objects import source_of
from funcgrad.watching.observer import Unobserved

BY_IDENTITY = {id(original): replacement for original, replacement in scalars.REPLACEMENTS.items()}
BY_IDENTITY[id(copy.deepcopy)] = sampling.deepcopy
_TAKE_FUNCTIONS = {id(f) for f in (map, filter, functools.reduce, itertools.starmap, itertools.accumulate)}
_UNCHANGED = {id(f) for f in (bool, enumerate, int, isinstance, len, range, zip, math.floor, math.ceil)}
_TRANSFORMS = "funcgrad.transforms", "funcgrad.control", "funcgrad.inspection"
_STAGING = "funcgrad.transforms.batching", "funcgrad.control", "funcgrad.inspection"
_COMPILED_FUNCTIONS = "cython_function_or_method", "fused_cython_function", "_Function"  # the last is of scipy.fft
_TRACER_NAME = re.compile(r"\b(Array|Scalar|Weak)Tracer\b")
_NO_ARRAY = re.compile(r"contiguous|[Ee]xpected.*array|must be.*array|buffer")
_COMPILED = (
    "{0} is compiled from another language, so funcgrad cannot follow it. Wrap it and give its derivative: "
    "`f = fg.primitive({0})`, then `f.defvjp(...)`."
)
_TRACER_METHODS = {
    "item": scalars.item,
    "tolist": scalars.tolist,
    "__array__": replacements.replacement_for(np.asarray),
}
# Equal code objects can come from different files, so each has an entry for its file, staged or not.
_rewritten: WeakKeyDictionary[CodeType, dict[tuple[str, bool], CodeType | None]] = WeakKeyDictionary()
_will_stage: ContextVar[bool] = ContextVar("will_stage", default=False)


def is_staging() -> bool:
    """Whether some values may be abstract, so that Python's own loops and branches cannot follow them."""
    return not all(trace.keeps_values for trace in running.get())


@functools.cache
def hooks_for(staged: bool) -> ModuleType:
    """The module that rewritten code calls. It imports this one."""
    return importlib.import_module("funcgrad.adaptation.staging.hooks" if staged else "funcgrad.adaptation.hooks")


def _adapted_code(f: FunctionType, staged: bool) -> CodeType | None:
    code = f.__code__
    if (hooks := rewriting.hooks_of(code)) and (not staged or hooks is hooks_for(True)):
        return code
    versions, key = _rewritten.setdefault(code, {}), (code.co_filename, staged)
    if key not in versions:
        with Unobserved():
            versions[key] = rewriting.rewritten(code, f.__globals__, hooks_for(staged), staged)
    return versions[key]


def _adapted_function(f: FunctionType) -> Any:
    if f.__name__ == "solve" and f.__module__.endswith("array_api_compat.numpy.linalg"):
        return resolve(np.linalg.solve)  # which it repeats, with NumPy's private loops
    code, staged = f.__code__, _will_stage.get() or is_staging()
    if (new := _adapted_code(f, staged) or (staged and _adapted_code(f, False))) is code or not new:
        return f if new else _with_resolved_globals(f)
    closure = f.__closure__
    if new.co_freevars != code.co_freevars:  # unreachable statements are left out
        closure = tuple(closure[code.co_freevars.index(name)] for name in new.co_freevars)  # type: ignore[index]
    adapted = FunctionType(new, f.__globals__, f.__name__, f.__defaults__, closure)
    adapted.__kwdefaults__, adapted.__dict__ = f.__kwdefaults__, f.__dict__
    return adapted


def _with_resolved_globals(f: FunctionType) -> FunctionType:
    """A wrapper made by `exec`, to copy a signature, has no source. Its globals hold the function that it calls."""
    if f.__globals__.get("__name__") in sys.modules and not origin(f.__globals__).package:
        return f  # the user's own globals may change
    named = ((name, f.__globals__.get(name)) for name in f.__code__.co_names)
    called = {name: x for name, x in named if x is not f and (_is_users(x) or _is_users(type(x).__call__))}
    if not called or any(op.opname.endswith("E_GLOBAL") for op in dis.get_instructions(f)):  # stores and deletes
        return f
    namespace = f.__globals__ | {name: wrapped.adapting(x, resolve) for name, x in called.items()}
    adapted = FunctionType(f.__code__, namespace, f.__name__, f.__defaults__, f.__closure__)
    adapted.__kwdefaults__ = f.__kwdefaults__
    return adapted


def is_rewritable(callee: Any) -> bool:
    """Whether a call runs only Python code that gets the hooks for staging."""
    if (source := source_of(callee)) or type(callee) is MethodType:
        return is_rewritable(source or callee.__func__)
    if _is_users(callee):
        return _adapted_code(callee, True) is not None
    method = callee.__init__ if issubclass(type(callee), type) else type(callee).__call__
    return _is_users(method) and is_rewritable(method)


def is_users_class(cls: type) -> bool:
    return not origin_of_name(cls.__module__).well_known or cls is SimpleNamespace


def _is_users(f: Any) -> TypeGuard[FunctionType]:
    """Whether `f` is Python code to recompile. `np.polynomial` is ordinary NumPy code that dispatches nothing."""
    if type(f) is not FunctionType:
        return False
    if not is_library(f.__globals__) or rewriting.hooks_of(f.__code__):
        return True
    return f.__globals__["__name__"].startswith("numpy.polynomial.")


def is_followed(f: Any) -> bool:
    """Whether `f` is a Python function for which `resolve` may have a traceable form."""
    return _is_users(f) or (type(f) is FunctionType and (f.__module__ or "").startswith("scipy."))


def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What `type.__call__` does."""
    instance = (_adapted_function(cls.__new__) if _is_users(cls.__new__) else cls.__new__)(cls, *args, **kwargs)
    if cls in type(instance).__mro__:
        resolve(type(instance).__init__.__get__(instance))(*args, **kwargs)
    elif cls in instance.__class__.__mro__ and _is_users(cls.__init__):  # a traced array, viewed as a subclass
        resolve(cls.__init__)(instance, *args, **kwargs)
    return instance


def _is_generated_init(f: Any) -> bool:
    code = getattr(f, "__code__", None)
    return code is not None and (code.co_filename, code.co_name) == ("<string>", "__init__")


def _init_dataclass(init: Any, /, *args: Any, **kwargs: Any) -> None:
    """A generated `__init__` has no source. So it fills a blank object, and what it did is done again with hooks."""

    class Blank:
        def __post_init__(self, *given: Any) -> None:
            calls.append(given)

    calls: list[tuple[Any, ...]] = []
    init.__func__(blank := Blank(), *args, **kwargs)
    instance = init.__self__
    assign = object.__setattr__ if instance.__dataclass_params__.frozen else resolve(setattr)
    for name in list(vars(blank)):
        assign(instance, name, untraced.adopted(Box(vars(blank).pop(name))))
    for given in calls:
        resolve(instance.__post_init__)(*given)


def _resolving_arguments(callee: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that takes functions. A class or a callable object may be data, so it passes as it is."""

    def resolved(x: Any) -> Any:
        return resolve(x) if type(x) in (*replacements.FUNCTION_TYPES, MethodType, functools.partial) else x

    if id(callee) in _TAKE_FUNCTIONS and args and callable(args[0]):
        return callee(resolve(args[0]), *args[1:], **kwargs)
    if any(map(is_masked_array, args)) and any(map(is_traced, args)):
        args = tuple(map(bare_if_unmasked, args))
    with Setting(_will_stage, module_of(callee).startswith(_STAGING)):
        args, kwargs = tuple(map(resolved, args)), {name: resolved(x) for name, x in kwargs.items()}
    return callee(*args, **kwargs)


def _on_plain_arrays(callee: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Compiled code needs real arrays."""
    lent_args, lent_kwargs = ([*map(untraced.lend, args)], {name: untraced.lend(x) for name, x in kwargs.items()})
    try:
        return untraced.adopted(Box(callee(*lent_args, **lent_kwargs)))
    except (TypeError, ValueError) as error:  # it has asked a tracer for its memory, or checked its type in C
        compiled = type(callee) is not FunctionType and type(getattr(callee, "__func__", None)) is not FunctionType
        rejected = _NO_ARRAY.search(str(error)) and untraced.first_traced([*args, *kwargs.values()]) is not None
        if isinstance(error, FuncgradError) or not (compiled and (rejected or _TRACER_NAME.search(str(error)))):
            raise
        name = f"{module_of(callee)}.{getattr(callee, '__qualname__', type(callee).__name__)}"
        raise TracingError(_COMPILED.format(name)) from None


def _is_python(callee: Any) -> bool:
    return type(callee) is FunctionType or recompiled(callee) is not callee


def _from_scipy(callee: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if running.get():
        scipy = importlib.import_module("funcgrad.scipy.replacements")
        traced = scipy.holds_traced(callee, *args, *kwargs.values())
        if (replacement := scipy.replacement_for(callee)) is not None:
            if traced or replacement in scipy.solvers:
                return untraced.apply(replacement, args, kwargs)
        elif traced and scipy.is_array_code(callee) and _is_python(callee):
            return recompiled(callee)(*args, **kwargs)
    return _on_plain_arrays(callee, *args, **kwargs)


def recompiled(callee: Any) -> Any:
    """A library's function, method, class or callable object, adapted as if it were the user's."""
    kind = type(callee)
    if kind is FunctionType:
        return _adapted_function(callee)
    if kind is MethodType and type(callee.__func__) is FunctionType:
        return MethodType(_adapted_function(callee.__func__), callee.__self__)
    if issubclass(kind, type):
        return functools.partial(_construct, callee)
    return resolve(callee.__call__) if type(kind.__call__) is FunctionType else callee


def module_of(callee: Any) -> str:
    owner = getattr(callee, "__self__", None) if type(callee) in (MethodType, BuiltinFunctionType) else None
    if owner is not None and type(owner) is not ModuleType:
        callee = owner
    kind = type(callee)
    named = kind in replacements.FUNCTION_TYPES or issubclass(kind, type) or kind.__name__ in _COMPILED_FUNCTIONS
    return getattr(callee if named else kind, "__module__", None) or ""


def _resolve_method(method: Any) -> Any:
    """The traceable form of a bound method, or None if the library that it comes from decides."""
    owner = method.__self__
    if type(method) is MethodType and _is_users(method.__func__):
        if _is_generated_init(method.__func__) and hasattr(type(owner), "__dataclass_params__"):
            return functools.partial(_init_dataclass, method)
        return MethodType(_adapted_function(method.__func__), owner)
    if type(owner) is np.ndarray:
        return functools.partial(call_method, method.__name__, owner)
    if type(owner).__name__ == "SuperLU":  # SciPy's, though its module is not named
        return functools.partial(_from_scipy, MethodType(getattr(type(owner), method.__name__), owner))
    if sampling.is_draw(method):
        return functools.partial(sampling.sample, method, _on_plain_arrays)
    if type(owner) is np.ufunc:
        return getattr(replacements.replacement_for(owner), method.__name__)
    if is_traced(owner):
        for name, replacement in _TRACER_METHODS.items():
            if method == getattr(owner, name):
                return MethodType(replacement, owner)
        return method
    return None


def resolve(callee: Any) -> Any:
    """What to call in place of `callee`."""
    kind = type(callee)
    if id(callee) in BY_IDENTITY:
        return BY_IDENTITY[id(callee)]
    if id(callee) in _UNCHANGED:
        return callee
    if _is_users(callee):
        return _adapted_function(callee)
    if kind in (MethodType, BuiltinFunctionType) and (method := _resolve_method(callee)) is not None:
        return method
    if kind is functools.partial:
        return functools.partial(resolve(callee.func), *callee.args, **callee.keywords)
    if kind is np.ufunc or callee is np.vectorize:
        return replacements.replacement_for(callee)
    if kind in (np.vectorize, replacements.vectorize) and callable(callee.pyfunc):
        options = {name: getattr(callee, name) for name in ("otypes", "excluded", "cache", "signature")}
        return replacements.vectorize(resolve(callee.pyfunc), **options)
    if (followed := numba_functions.replacement_for(callee, resolve)) is not None:
        return followed
    if callable(callee) and (_is_users(kind.__call__) or (is_followed(kind.__call__) and is_users_class(kind))):
        return resolve(MethodType(kind.__call__, callee))
    if issubclass(kind, type):
        if kind.__call__ is type.__call__ and (_is_users(callee.__init__) or _is_users(callee.__new__)):
            return functools.partial(_construct, callee)
    elif kind is MethodWrapperType:
        if callee.__objclass__ is type and callee.__name__ == "__call__":  # from a metaclass, through `super()`
            return functools.partial(_construct, callee.__self__)
    elif _wraps_users(function := callee.__func__ if kind is MethodType else callee):
        inner = recompiled(function) if type(function) is FunctionType else wrapped.reaching(function, resolve)
        return MethodType(inner, callee.__self__) if kind is MethodType else inner
    return _resolve_library(callee)


def _wraps_users(callee: Any) -> bool:
    """Whether `callee` is a library's wrapper of code that is followed."""
    if type(callee) not in wrapped.KINDS and (
        type(callee) is not FunctionType or origin(callee.__globals__).package == "funcgrad"
    ):
        return False
    inner = vars(callee).get("__wrapped__")
    return _is_users(getattr(inner, "__func__", inner)) or (inner is not None and _wraps_users(inner))


def _resolve_library(callee: Any) -> Any:
    module = module_of(callee)
    package = module.partition(".")[0]
    if id(callee) in _TAKE_FUNCTIONS or module.startswith(_TRANSFORMS):
        return functools.partial(_resolving_arguments, callee)
    if type(callee).__name__ == "fortran":  # one of f2py's routines, such as LAPACK's
        return functools.partial(_from_scipy, callee)
    if not callable(callee) or package in sys.stdlib_module_names or package == "funcgrad":
        return callee
    inherited = type(callee) is MethodType and (getattr(callee, "__module__", None) or "").startswith("scipy.")
    if package == "scipy" or inherited:
        return functools.partial(_from_scipy, callee)
    if package == "pandas":
        return functools.partial(pandas_support().adapted_call, callee)
    if sampling.is_seeding(callee):
        return functools.partial(sampling.seeded, callee)
    if package == "numpy" and type(callee) in replacements.FUNCTION_TYPES and not module.startswith("numpy.random"):
        return functools.partial(_resolving_arguments, replacements.replacement_for(callee))
    compiled = type(callee) is BuiltinFunctionType or type(callee).__name__ in _COMPILED_FUNCTIONS
    return functools.partial(_on_plain_arrays, callee) if compiled or origin_of_name(module).well_known else callee
