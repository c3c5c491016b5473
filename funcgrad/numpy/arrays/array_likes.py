"""Detecting array-likes, such as masked arrays, whose own arithmetic `np.asarray` would silently drop."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from funcgrad.core.errors import ArgumentError, FuncgradWarning, warn

OPERATORS = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"
COMPARISONS = "lt", "le", "eq", "ne", "gt", "ge"
_PROTOCOLS = "__array_ufunc__", "__array_function__"
# Comparisons are left out: tables such as astropy's override them only for the sake of strings.
_ARITHMETIC = (
    *_PROTOCOLS,
    *(f"__{side}{name}__" for name in OPERATORS for side in ("", "r", "i")),
    *(f"__{name}__" for name in ("neg", "abs")),
    *("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "cumsum", "cumprod", "dot", "clip"),
)
_UNITS = "funcgrad cannot follow astropy's units. Work with numbers: a Quantity gives them with .to_value(unit)."
_LABELLED = {("pandas", "NDFrame"), ("pandas", "Index"), ("funcgrad", "Column")}


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def for_each_class(test: Callable[[type], bool]) -> Callable[[type], bool]:
    return functools.lru_cache(maxsize=1024)(test)


@for_each_class
def is_pandas(kind: type) -> bool:
    """Whether this is the type of a Series, a DataFrame, an Index or a traced column of one."""
    return any((_package(base), base.__name__) in _LABELLED for base in kind.__mro__)


def is_lazy(x: Any) -> bool:
    """Whether `x` is one of `fg.adapt`'s arrays of traced length, which handle the operations that they are in."""
    return hasattr(type(x), "__funcgrad_anchor__")


def is_traced_matrix(x: Any) -> bool:
    """Whether `x` stands for an `np.matrix`, as a sparse matrix's `.todense()` does."""
    return is_lazy(x) and isinstance(x, np.matrix)


@functools.cache
def pandas_support() -> Any:
    """The package that follows pandas. It imports pandas, so it waits until a pandas object has been met."""
    return importlib.import_module("funcgrad.pandas")


@for_each_class
def has_own_arithmetic(kind: type) -> bool:
    """Whether a type overrides NumPy's protocols, or the operators or reductions of an ndarray or of pandas."""
    if issubclass(kind, np.ndarray):
        return any(getattr(kind, name) is not getattr(np.ndarray, name) for name in _ARITHMETIC)
    # Dask's arrays mean what NumPy's do, and pandas is followed.
    bases = [base for base in kind.__mro__ if _package(base) not in ("builtins", "funcgrad", "pandas", "dask")]
    return any(vars(base).get(name) for base in bases for name in (_ARITHMETIC if is_pandas(kind) else _PROTOCOLS))


def refuse_own_arithmetic(x: Any, what: str) -> NoReturn:
    raise ArgumentError(
        f"{what} is a {type(x).__name__}, whose operations differ from an ndarray's, and funcgrad cannot follow them. "
        "Take its numbers with np.asarray (a Quantity's with .to_value(unit)), and apply any mask with np.where."
    )


def check_convertible(x: Any, what: str) -> None:
    """Raise if `np.asarray(x)` would drop `x`'s own arithmetic. Only warn for xarray and Polars, often plain data."""
    if _package(type(x)) in ("xarray", "polars"):
        warn(
            FuncgradWarning,
            f"{what} is a {type(x).__name__} of {_package(type(x))}, which funcgrad takes as a bare array: nothing is "
            "aligned, no missing value is skipped, and methods are NumPy's. Convert it with .to_numpy() if that is "
            "what you mean, or with .to_pandas().",
        )
    elif has_own_arithmetic(type(x)):
        refuse_own_arithmetic(x, what)


def is_masked_array(x: Any) -> bool:
    return type(x).__name__ == "MaskedArray"


def bare_if_unmasked(x: Any) -> Any:
    """For `adapt`, since libraries mask their data just in case, and their users cannot change that."""
    if not is_masked_array(x) or np.ma.is_masked(x):
        return x
    warn(
        FuncgradWarning,
        "an operand is a MaskedArray with nothing masked, which funcgrad takes as a bare array: an invalid result "
        "becomes NaN, and is not masked. Convert it with np.asarray if that is what you mean.",
    )
    return x.data


def is_called_from(package: str) -> bool:
    """Whether the caller of the calling function belongs to `package`."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(f"{package}.")


def refuse_unit(_: Any) -> NoReturn:
    """A tracer's `.unit`. astropy asks each operand for it, and then would take `.value` and lose the derivative."""
    if is_called_from("astropy"):
        raise ArgumentError(_UNITS)
    raise AttributeError("a traced array has no attribute 'unit'")


def check_not_unit(x: Any) -> None:
    """A unit's own operator would swallow the refusal."""
    if type(x).__module__.startswith("astropy.units."):
        raise ArgumentError(_UNITS) from None


def refuse_stripping_caller() -> None:
    """Raise if the ufunc was called by the `__array_ufunc__` of an ndarray subclass.

    In `subclass + tracer` NumPy calls the subclass first, which passes us a plain array without its units or mask.
    """
    frame = sys._getframe(2)
    if frame.f_code.co_name == "__array_ufunc__" and frame.f_code.co_argcount:
        caller = frame.f_locals.get(frame.f_code.co_varnames[0])
        if issubclass(type(caller), np.ndarray):
            refuse_own_arithmetic(caller, "an operand")
