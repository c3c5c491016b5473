"""The operators, methods and protocols that make a tracer behave as an ndarray or a scalar does."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from funcgrad.core.errors import ArgumentError, TracingError
from funcgrad.core.journal import note_spelling
from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import ArrayTracer, bind, innermost, is_traced, snapshot
from funcgrad.core.types import Array, type_of
from funcgrad.numpy.arrays import dispatch, entries, indexing
from funcgrad.numpy.arrays.array_likes import check_not_unit, is_lazy, is_pandas, pandas_support, refuse_unit
from funcgrad.numpy.arrays.operands import READY, concrete, is_abstract, operand, plain
from funcgrad.numpy.arrays.outputs import store
from funcgrad.numpy.arrays.views import refuse_shuffling
from funcgrad.numpy.methods import conversions, numbers
from funcgrad.numpy.methods.conversions import INTEGER_REPAIR
from funcgrad.numpy.routines.linear_algebra import products
from funcgrad.numpy.routines.manipulation import rearranging
from funcgrad.numpy.routines.mathematical import ufuncs
from funcgrad.ops import arithmetic, floats, logic
from funcgrad.ops.casts import weaken
from funcgrad.watching import spelling

_NO_PARAMS: dict[str, Any] = {}
_AS_THEY_ARE = READY - {np.ndarray}
_BRANCH_REPAIR = "Use np.where or fg.cond in place of `if`, and fg.while_loop in place of `while`."


def _one_or_many(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values


def _label(x: Any) -> str:
    return f"Traced<{type_of(x)} under {x.owner.name}>"


class Common:
    __array_priority__ = __pandas_priority__ = 10_000
    __array_ufunc__ = ufuncs.array_ufunc
    __getitem__ = indexing.getitem
    __hash__ = None  # type: ignore[assignment]

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    T = property(rearranging.transpose)
    mT = property(rearranging.matrix_transpose)
    real = property(ufuncs.real)
    flat = property(indexing.Flat)
    unit = property(refuse_unit)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return dispatch.call(function, args, kwargs)
        except TracingError as refusal:
            return dispatch.despite(refusal, function, function, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TracingError("a traced value cannot be pickled. Save what the transform returns instead.")

    def __bool__(self: Any) -> bool:
        if is_traced(value := plain(self)):
            if self.size != 1:
                return bool(np.broadcast_to(False, self.shape))  # for NumPy's error
            truth = value if value.dtype.kind == "b" else value != 0
            value = concrete(truth, "a Python `if`, `while`, `and` or `or`", _BRANCH_REPAIR)
        return bool(value)

    def __int__(self) -> int:
        return conversions.whole_part(self)

    def __index__(self: Any) -> int:
        if is_traced(value := plain(self)):
            if not self.weak or self.dtype.kind != "b":  # NumPy tries this on any index, so refuse before guarding
                operator.index(np.broadcast_to(self.dtype.type(0), self.shape))
            value = concrete(value, "a Python integer", INTEGER_REPAIR)
        return operator.index(value)

    def __copy__(self, *_: Any) -> Array:
        return snapshot(self)

    __deepcopy__ = __copy__

    def __format__(self: Any, spec: str) -> str:
        if is_traced(value := plain(self)):
            note_spelling()
            return spelling.spell(self, _label(self), lambda example: format(example, spec))
        return format(value, spec)

    def __str__(self) -> str:
        return format(self, "")

    def __repr__(self: Any) -> str:
        if is_traced(value := self if self.owner.finished else plain(self)):
            note_spelling()
        return spelling.spell(self, _label(self), repr) if is_traced(value) else f"{_label(self)}({value})"

    def __pos__(self: Any) -> Array:
        return numbers.as_number(self) if self.weak else ufuncs.positive(self)

    def __round__(self: Any, decimals: int | None = None) -> Array:
        if decimals is None and is_abstract(self) and not self.shape and self.dtype.kind == "f":
            return conversions.whole_part(np.rint(self), "Use np.round.")
        if decimals is None or not is_traced(innermost(self)):
            return round(concrete(self, "a Python integer", "Use np.round."), decimals)
        return weaken(np.round(self, decimals)) if self.weak else np.round(self, decimals)

    def __divmod__(self: Any, other: Any) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Array, Array]:
        return other // self, other % self

    def __matmul__(self: Any, other: Any) -> Array:
        if type(other) not in READY and is_pandas(type(other)):
            return pandas_support().operate("matmul", self, other)
        return NotImplemented if is_lazy(other) or hasattr(other, "tocsr") else products.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Array:
        return products.matmul(other, self)

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Array:
        return rearranging.reshape(self, _one_or_many(shape), order, copy=copy)

    def transpose(self, *axes: Any) -> Array:
        return rearranging.transpose(self, _one_or_many(axes) if axes else None)

    def flatten(self, order: str = "C") -> Array:
        return snapshot(rearranging.ravel(self, order))

    def copy(self, order: str = "C") -> Array:
        return rearranging.copy(self, order) if type(self) is ArrayTracer else snapshot(self)

    def conjugate(self: Any) -> Array:
        if self.dtype.kind != "c":
            return self
        return weaken(np.conjugate(self)) if self.weak else np.conjugate(self)

    conj = conjugate


class OfArrays:
    def __len__(self: Any) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (indexing.getitem(self, i) for i in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __setitem__(self: Any, key: Any, value: Any) -> None:
        if (at := entries.position(key, len(self._shape))) and entries.write(self, at, value):
            return
        if type(value) is ArrayTracer and value.link and value.link.parent is self:
            refuse_shuffling()
        indexing.update(self, key, value)

    def fill(self, value: Any) -> None:
        self[...] = value


class OfScalars:
    def is_integer(self: Any) -> Array:
        return (self == np.floor(self)) & np.isfinite(self)

    def bit_length(self: Any) -> int:
        return operator.index(self).bit_length()

    def __floor__(self) -> int:
        return int(np.floor(self))  # type: ignore[call-overload]

    def __ceil__(self) -> int:
        return int(np.ceil(self))  # type: ignore[call-overload]

    def __trunc__(self: Any) -> int:
        return int(self)


def _unary(primitive: Primitive) -> Callable[[Array], Array]:
    return lambda self: bind(primitive, (self,), _NO_PARAMS)


def _binary(primitive: Primitive) -> Callable[[Array, Any], Array]:
    def apply(self: Array, other: Any) -> Array:
        if type(other) not in _AS_THEY_ARE:
            if type(other) is not np.ndarray and is_pandas(type(other)):
                return pandas_support().apply_ufunc(primitive.forward, "__call__", self, other)
            if is_lazy(other):
                return NotImplemented
            try:
                other = operand(other)
            except ArgumentError:
                if isinstance(other, np.ndarray | Sequence):
                    raise
                check_not_unit(other)
                return NotImplemented  # the other object's reflected operator gets its turn
        return bind(primitive, (self, other), _NO_PARAMS)

    return apply


def _reflected(primitive: Primitive) -> Callable[[Array, Any], Array]:
    def apply(self: Array, other: Any) -> Array:
        if type(other) not in _AS_THEY_ARE:
            if is_pandas(type(other)):
                return pandas_support().apply_ufunc(primitive.forward, "__call__", other, self)
            other = operand(other)
        return bind(primitive, (other, self), _NO_PARAMS)

    return apply


def _power(self: Array, other: Any) -> Array:
    if type(other) is int and other == 2:
        return bind(arithmetic.square, (self,), _NO_PARAMS)
    if type(other) not in _AS_THEY_ARE:
        if is_pandas(type(other)):
            return pandas_support().operate("pow", self, other)
        if is_lazy(other):
            return NotImplemented
        other = operand(other)
    return bind(arithmetic.power, (self, other), _NO_PARAMS)


def _equality(primitive: Primitive) -> Callable[[Array, Any], Any]:
    compare = _binary(primitive)

    def apply(self: Array, other: Any) -> Any:
        if self.owner.stages and conversions.is_stale_key(self):
            return primitive is logic.not_equal
        if other is None or isinstance(other, str):
            return NotImplemented if self.weak else np.full(self.shape, primitive is logic.not_equal)[()]
        return compare(self, other)

    return apply


def _in_place(name: str, method: Callable[[Array, Any], Array]) -> Callable[[Array, Any], Array]:
    def apply(self: Array, other: Any) -> Array:
        if type(other) not in READY:
            if is_pandas(type(other)):
                return pandas_support().operate_in_place(name, self, other)
            if is_lazy(other):
                return store(self, getattr(other, f"__r{name}__")(self), name)
            other = operand(other)
        return store(self, method(self, other), name)

    return apply


_ARITHMETIC = {
    **{"add": arithmetic.add, "sub": arithmetic.subtract, "mul": arithmetic.multiply, "truediv": arithmetic.divide},
    **{"pow": arithmetic.power, "mod": arithmetic.remainder, "floordiv": logic.floor_divide},
    **{"and": logic.bitwise_and, "or": logic.bitwise_or, "xor": logic.bitwise_xor},
    **{"lshift": floats.left_shift, "rshift": floats.right_shift},
}
_operators: dict[str, Callable[..., Array]] = {
    **{name: _binary(primitive) for name, primitive in _ARITHMETIC.items()},
    **{f"r{name}": _reflected(primitive) for name, primitive in _ARITHMETIC.items()},
    **{"neg": _unary(arithmetic.negative), "abs": _unary(arithmetic.absolute), "invert": _unary(logic.invert)},
    "pow": _power,
}
_comparisons = {
    **{"lt": _binary(logic.less), "le": _binary(logic.less_equal), "eq": _equality(logic.equal)},
    **{"gt": _binary(logic.greater), "ge": _binary(logic.greater_equal), "ne": _equality(logic.not_equal)},
}
_MULTIPLICATIONS = "mul", "rmul"
_on_python_numbers = {
    **{name: numbers.python_operator(name, method) for name, method in _operators.items()},
    **{name: numbers.python_comparison(method) for name, method in _comparisons.items()},
}

# By the operator's name, without its underscores.
BINARY_AND_UNARY = _operators | _comparisons
IN_PLACE = {f"i{name}": _in_place(name, _operators[name]) for name in _ARITHMETIC}
IN_PLACE["imatmul"] = _in_place("matmul", Common.__matmul__)
ON_SCALARS = {name: numbers.repeating(_operators[name]) for name in _MULTIPLICATIONS}
ON_PYTHON_NUMBERS = _on_python_numbers | {
    name: numbers.repeating(_on_python_numbers[name]) for name in _MULTIPLICATIONS
}
