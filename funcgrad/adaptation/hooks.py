"""What adapted code calls: `resolve` picks each callee's traceable form, and adapts Python callees in turn."""

import copy
import functools
import importlib
import itertools
import math
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

import numpy as np

from funcgrad.adaptation import numba_functions, rewriting, sampling, scalars
from funcgrad.core.journal import journal
from funcgrad.core.origins import is_library, origin_of_name
from funcgrad.core.scopes import Setting, running
from funcgrad.core.tracer import is_traced
from funcgrad.numpy import replacements
from funcgrad.numpy.arrays import untraced
from funcgrad.numpy.arrays.array_likes import is_pandas, pandas_support
from funcgrad.numpy.arrays.entries import INTEGERS, NUMBERS, position
from funcgrad.numpy.arrays.operands import READY, is_abstract
from funcgrad.numpy.methods.scalars import TRACERS
from funcgrad.numpy.methods.untraced_arrays import call_method
from funcgrad.ops.casts import weaken
from funcgrad.ops.reuse import Box
from funcgrad.watching.numba_objects import source_of

HOOKS = sys.modules[__name__]
_BY_IDENTITY = {id(original): replacement for original, replacement in scalars.REPLACEMENTS.items()}
_BY_IDENTITY[id(copy.deepcopy)] = sampling.deepcopy
_TAKE_FUNCTIONS = {id(f) for f in (map, filter, functools.reduce, itertools.starmap, itertools.accumulate)}
_UNCHANGED = {id(f) for f in (abs, bool, enumerate, int, len, max, min, range, sum, zip, math.floor, math.ceil)}
_NEVER_ADOPTED = READY - {np.ndarray}
_TRANSFORMS = "funcgrad.transforms", "funcgrad.control", "funcgrad.inspection"
_STAGING = "funcgrad.transforms.batching", "funcgrad.control", "funcgrad.inspection"
_TRACER_METHODS = {"item": scalars.item, "tolist": scalars.tolist}
_MIN_TABLE = 2  # the fewest numbers in a list that a traced index can look up
# Equal code objects can come from different files, so each has an entry for its file, staged or not.
_rewritten: WeakKeyDictionary[CodeType, dict[tuple[str, bool], CodeType | None]] = WeakKeyDictionary()
_will_stage: ContextVar[bool] = ContextVar("will_stage", default=False)


def is_staging() -> bool:
    """Whether some values may be abstract, so that Python's own loops and branches cannot follow them."""
    return not all(trace.keeps_values for trace in running.get())


def _adapted_code(f: FunctionType, staged: bool) -> CodeType | None:
    code = f.__code__
    if (hooks := rewriting.hooks_of(code)) and (hooks is not HOOKS or not staged):
        return code
    versions, key = _rewritten.setdefault(code, {}), (code.co_filename, staged)
    if key not in versions:
        hooks = importlib.import_module("funcgrad.adaptation.staging.hooks") if staged else HOOKS
        versions[key] = rewriting.rewritten(code, f.__globals__, hooks, staged)
    return versions[key]


def _adapted_function(f: FunctionType) -> FunctionType:
    code, staged = f.__code__, _will_stage.get() or is_staging()
    if (new := _adapted_code(f, staged) or (staged and _adapted_code(f, False))) is code or not new:
        return f
    closure = f.__closure__
    if new.co_freevars != code.co_freevars:  # unreachable statements are left out
        closure = tuple(closure[code.co_freevars.index(name)] for name in new.co_freevars)  # type: ignore[index]
    adapted = FunctionType(new, f.__globals__, f.__name__, f.__defaults__, closure)
    adapted.__kwdefaults__, adapted.__dict__ = f.__kwdefaults__, f.__dict__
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


def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    instance = cls.__new__(cls, *args, **kwargs)
    if isinstance(instance, cls):
        resolve(instance.__init__)(*args, **kwargs)
    return instance


def _resolving_arguments(callee: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that takes functions. A class or a callable object may be data, so it passes as it is."""

    def resolved(x: Any) -> Any:
        return resolve(x) if type(x) in (*replacements.FUNCTION_TYPES, MethodType, functools.partial) else x

    if id(callee) in _TAKE_FUNCTIONS and args and callable(args[0]):
        return callee(resolve(args[0]), *args[1:], **kwargs)
    with Setting(_will_stage, module_of(callee).startswith(_STAGING)):
        args, kwargs = tuple(map(resolved, args)), {name: resolved(x) for name, x in kwargs.items()}
    return callee(*args, **kwargs)


def _on_plain_arrays(callee: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Compiled code needs real arrays."""
    lent_args, lent_kwargs = ([*map(untraced.lend, args)], {name: untraced.lend(x) for name, x in kwargs.items()})
    return untraced.adopted(Box(callee(*lent_args, **lent_kwargs)))


def _from_scipy(callee: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if running.get():
        scipy = importlib.import_module("funcgrad.scipy.replacements")
        traced = scipy.holds_traced(callee, *args, *kwargs.values())
        if (replacement := scipy.replacement_for(callee)) is not None:
            if traced or replacement in scipy.solvers:
                return untraced.apply(replacement, args, kwargs)
        elif traced and scipy.is_array_code(callee):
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
    named = type(callee) in replacements.FUNCTION_TYPES or issubclass(type(callee), type)
    return (callee if named else type(callee)).__module__ or ""


def _resolve_method(method: Any) -> Any:
    """The traceable form of a bound method, or None if the library that it comes from decides."""
    owner = method.__self__
    if type(method) is MethodType and _is_users(method.__func__):
        return MethodType(_adapted_function(method.__func__), owner)
    if type(owner) is np.ndarray:
        return functools.partial(call_method, method.__name__, owner)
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
    if id(callee) in _BY_IDENTITY:
        return _BY_IDENTITY[id(callee)]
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
    if issubclass(kind, type):
        if kind.__call__ is type.__call__ and _is_users(callee.__init__):
            return functools.partial(_construct, callee)
    elif callable(callee) and _is_users(kind.__call__):
        return resolve(callee.__call__)
    return _resolve_library(callee)


def _resolve_library(callee: Any) -> Any:
    module = module_of(callee)
    package = module.partition(".")[0]
    if id(callee) in _TAKE_FUNCTIONS or module.startswith(_TRANSFORMS):
        return functools.partial(_resolving_arguments, callee)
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
    return functools.partial(_on_plain_arrays, callee) if origin_of_name(module).well_known else callee


class _Table:
    __slots__ = ("array",)

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __getitem__(self, key: Any) -> Any:
        if type(key) in INTEGERS or position(key, self.array.ndim) or untraced.first_traced([key]) is None:
            return self.array[key]
        return untraced.looked_up(self.array, key)


def is_table(x: Any) -> bool:
    """Whether `x` is a list or a tuple of numbers that one dtype holds, or of tuples whose columns are."""
    kinds = {*map(type, x)} if type(x) in (list, tuple) and len(x) >= _MIN_TABLE else set()
    if kinds == {tuple}:
        return len({*map(len, x)}) == 1 and all(map(is_table, zip(*x, strict=True)))
    if int in kinds and any(type(item) is int and abs(item) > 2**53 for item in x):
        return kinds == {int} and max(map(abs, x)) < 2**63
    return kinds == {int, float} or (len(kinds) == 1 and kinds <= {int, float, np.int64, np.float64, np.float32})


def _looked_up(table: Any, key: Any) -> Any:
    if type(table[0]) is tuple:
        return tuple(_looked_up(column, key) for column in zip(*table, strict=True))
    item = untraced.looked_up(np.array(table), key)
    return item if isinstance(table[0], np.generic) else weaken(item)


class _List:
    __slots__ = ("items",)

    def __init__(self, items: Any) -> None:
        self.items = items

    def __getitem__(self, key: Any) -> Any:
        if not (is_traced(key) and not key.shape and is_abstract(key) and is_table(self.items)):
            return self.items[key]
        return _looked_up(self.items, key)


def indexable(x: Any) -> Any:
    """What to index in place of `x`, so that the index may be traced."""
    if type(x) is np.ndarray:
        return _Table(x)
    if (type(x) is list or type(x) is tuple) and journal.get():
        return _List(x)
    return replacements.replacement_for(x) if x is np.r_ or x is np.c_ else x


def _sparse_times_traced(a: Any, b: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return (
        sparse is not None
        and (is_traced(a) != is_traced(b) or is_pandas(type(a)) or is_pandas(type(b)))
        and (sparse.issparse(a) or sparse.issparse(b))
        and untraced.first_traced([a, b]) is not None
    )


def matmul(a: Any, b: Any) -> Any:
    if type(a) in READY and type(b) in READY:
        return a @ b
    if _sparse_times_traced(a, b):
        return importlib.import_module("funcgrad.scipy.sparse").matmul(a, b)
    if is_pandas(type(a)) and untraced.first_traced([a, b]) is not None:  # pandas' `@` defers to nothing
        return pandas_support().operate("matmul", a, b)
    return a @ b


def multiply(a: Any, b: Any) -> Any:
    """For SciPy's sparse matrices, unlike its sparse arrays, `*` is the matrix product."""
    left, right = type(a), type(b)
    if left in TRACERS and (right in TRACERS or right in NUMBERS):
        return a.__mul__(b)  # sooner than through `*`, above all where a NumPy scalar would have to defer
    if left in READY and right in READY:
        return b.__rmul__(a) if right in TRACERS and left in NUMBERS else a * b
    if _sparse_times_traced(a, b) and not any(isinstance(x, sys.modules["scipy.sparse"].sparray) for x in (a, b)):
        return matmul(a, b)
    return a * b


def write_target(box: list[Any]) -> Any:
    """The value of a local variable, in a form that traced data can be written into if nothing else refers to it."""
    if type(box[0]) in _NEVER_ADOPTED:
        return box.pop()
    if is_pandas(type(box[0])):
        return pandas_support().write_target(Box(box.pop()))
    return untraced.adopted(Box(box.pop()), holders=1)
