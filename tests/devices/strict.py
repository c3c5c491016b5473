"""A stand-in for CuPy's array, which offers no more than CuPy does and differs from NumPy wherever CuPy does.

It never turns into a NumPy array or mixes with one. Reductions give 0-d arrays, an index out of range wraps
around, a repeated index keeps its first value, `//` and `%` floor the rounded quotient, and few ufuncs have
`reduce` or `at`. Some special functions are absent or only real, and ufuncs take float32 subnormals for 0. New arrays,
copies included, lie on the current device, and only `copy` reads from another one. `traffic` lists the arrays that have
crossed between host and device.
"""

import dataclasses
import operator
from contextvars import ContextVar

import numpy as np

traffic = []

_ATOMIC = {np.add: "ilqILQefd", np.maximum: "ilqILQfd"}
# CuPy looks a ufunc up by its name, so it misses the private one behind SciPy's `zeta` too.
_ABSENT = {"spacing", "bitwise_count", "jv", "yv", "iv", "kv", "ive", "kve", "_zeta"}
_ONLY_REAL = {"erf", "erfc", "erfcx", "ndtr", "log_ndtr"}
_REDUCTIONS = "sum", "prod", "max", "min", "any", "all"
_SCALARS = int, float, complex, np.generic
_FUNCTIONS = {
    *(np.broadcast_to, np.concatenate, np.where, np.all, np.any, np.sum, np.mean, np.iscomplexobj, np.nonzero),
    *(np.atleast_1d, np.zeros_like, np.ones_like, np.shape, np.ndim, np.stack, np.ravel, np.split, np.real),
}
_entered = ContextVar("entered", default=(0,))


@dataclasses.dataclass(frozen=True)
class Device:
    id: int

    def __enter__(self):
        _entered.set((*_entered.get(), self.id))

    def __exit__(self, *error):
        _entered.set(_entered.get()[:-1])


def _flushed(x):
    if getattr(x, "dtype", None) != np.float32:
        return x
    return np.where(abs(x) < np.finfo(np.float32).smallest_normal, x * 0, x)


def asarray(x):
    if type(x) is not StrictArray:
        traffic.append(("to device", x := np.array(x)))
    return _wrap(x)


def _wrap(x):
    if isinstance(x, tuple | list):
        return type(x)(map(_wrap, x)) if any(isinstance(item, np.ndarray) for item in x) else x
    return StrictArray(np.asarray(x)) if type(x) is np.ndarray or isinstance(x, np.generic) else x


def _data(x):
    if isinstance(x, tuple | list):
        return type(x)(map(_data, x))
    if isinstance(x, np.ndarray) or (hasattr(x, "__array_function__") and type(x) is not StrictArray):
        raise TypeError(f"Unsupported type {type(x)}")
    if type(x) is StrictArray and x.device.id != _entered.get()[-1]:
        raise ValueError(f"The array is on device {x.device.id}, which is not the current one.")
    return x._data if type(x) is StrictArray else x


def _wrapped_around(shape, key):
    items, axis = [], 0
    key = key if type(key) is tuple else (key,)
    for item in key:
        if type(item) is StrictArray:
            item = _data(item) if item.dtype.kind == "b" else _data(item) % shape[axis]
        elif not isinstance(item, int | slice | None | type(...)):
            item = np.asarray(item)
        axis += len(shape) - sum(i is not None for i in key) + 1 if item is ... else item is not None
        items.append(item)
    return tuple(items)


def _method(name, *keywords):
    def method(self, *args, **kwargs):
        assert set(kwargs) <= set(keywords), f"CuPy's {name} takes no {set(kwargs)}"
        out = _wrap(getattr(_data(self), name)(*args, **kwargs))
        return self._linked(out)

    return method


class StrictArray:
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, data):
        self._data, self.base, self.device = data, None, Device(_entered.get()[-1])

    def _linked(self, out):
        """A view keeps the array that owns its memory."""
        if out._data is self._data:
            return self
        if np.may_share_memory(out._data, self._data):
            out.base, out.device = self if self.base is None else self.base, self.device
        return out

    shape, dtype, ndim, size = (property(operator.attrgetter(f"_data.{a}")) for a in ("shape", "dtype", "ndim", "size"))
    real = property(lambda self: self._linked(_wrap(self._data.real)))
    imag = property(lambda self: self._linked(_wrap(self._data.imag)))
    T = property(lambda self: self.transpose())
    astype, reshape, transpose, view = _method("astype", "copy"), *map(_method, ("reshape", "transpose", "view"))
    sum, prod, max, min, any, all = (_method(name, "axis", "keepdims") for name in _REDUCTIONS)
    cumsum, cumprod = (_method(name, "axis") for name in ("cumsum", "cumprod"))

    def argsort(self, axis):
        return _wrap(self._data.argsort(axis, stable=True))

    def copy(self, order="C"):
        return _wrap(self._data.copy(order))

    def get(self):
        traffic.append(("to host", self._data.copy()))
        return self._data.copy()

    def item(self):
        return self.get().item()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __len__(self):
        return len(self._data)

    def __repr__(self):
        return repr(self.get())

    def __format__(self, spec):
        return format(self.get(), spec)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __getitem__(self, key):
        key = _wrapped_around(self.shape, key)
        return self._linked(_wrap(self._data[key if any(item is ... for item in key) else (*key, ...)]))

    def __setitem__(self, key, value):
        key, value = _wrapped_around(self.shape, key), _data(value)
        places = np.arange(self.size).reshape(self.shape)[key]
        self._data.flat[np.ravel(places)[::-1]] = np.ravel(np.broadcast_to(value, places.shape))[::-1]

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        known = (type(x) is StrictArray or isinstance(x, np.ndarray) or issubclass(type(x), _SCALARS) for x in inputs)
        if ufunc.__name__ in _ABSENT or not all(known):  # which refuses `at` a tuple of indices too
            return NotImplemented
        if method == "at":
            out, key, value = inputs
            if out.dtype.char not in _ATOMIC.get(ufunc, ""):
                raise TypeError(f"{ufunc.__name__}.at does not support {out.dtype}")
            return ufunc.at(out._data, _wrapped_around(out.shape, key), _data(value))
        if method != "__call__" or kwargs:
            raise NotImplementedError(f"{ufunc.__name__}.{method} with {kwargs} is not supported")
        with np.errstate(all="ignore"):
            inputs = [*map(_flushed, _data(inputs))]
            if ufunc.__name__ in _ONLY_REAL and np.result_type(*inputs).kind == "c":
                raise TypeError(f"Wrong type of arguments for {ufunc.__name__}")
            if ufunc in (np.floor_divide, np.remainder) and np.result_type(*inputs).kind == "f":
                x, y = inputs
                return _wrap(np.floor(x / y) if ufunc is np.floor_divide else x - np.floor(x / y) * y)
            return _wrap(_flushed(ufunc(*inputs)))

    def __array_function__(self, function, types, args, kwargs):
        if function is np.asarray:
            return asarray(*args, **kwargs)
        if function in (np.zeros, np.arange):
            return _wrap(function(*args, **kwargs))
        if function not in _FUNCTIONS or not all(issubclass(kind, StrictArray | np.ndarray) for kind in types):
            return NotImplemented
        if function is np.where and type(args[0]) is not StrictArray:
            raise TypeError("the condition must be on the device")
        out = _wrap(function(*_data(args), **kwargs))
        return self._linked(out) if type(out) is StrictArray else out

    def __iadd__(self, other):
        self._data += _data(other)
        return self

    def __neg__(self):
        return np.negative(self)

    def __abs__(self):
        return np.absolute(self)

    def __invert__(self):
        return np.invert(self)


_OPERATORS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "pow": np.power},
    **{"matmul": np.matmul, "mod": np.remainder, "floordiv": np.floor_divide, "xor": np.bitwise_xor},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal},
}
for _name, _ufunc in _OPERATORS.items():
    setattr(StrictArray, f"__{_name}__", lambda self, other, ufunc=_ufunc: ufunc(self, other))
    setattr(StrictArray, f"__r{_name}__", lambda self, other, ufunc=_ufunc: ufunc(other, self))

ndarray = StrictArray  # as CuPy names it, which SciPy looks up
