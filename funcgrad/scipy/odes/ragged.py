"""Results whose length the solve decides, such as `sol.y` without `t_eval`."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from funcgrad.core.journal import Unstageable
from funcgrad.core.scopes import running
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array


def _whole(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_whole, x))
    return x.__funcgrad_array__() if type(x) is Ragged else x


class Ragged(NDArrayOperatorsMixin):
    """An array with one axis of unknown length. Some entries along it are known without that length, so they work in
    compiled code. Any other use makes the whole array.

    Args:
        like: an array of the same dtype and shape, but for the length of that axis.
        axis: that axis.
        entry: gives the part at an index along it, or None if that needs the whole array.
        whole: makes the whole array.
        length: the length, if it is known as a traced value.
    """

    def __init__(
        self, like: Array, axis: int, entry: Callable[[int], Array], whole: Callable[[], Array], length: Array = None
    ) -> None:
        self._like, self._axis, self._entry, self._make, self._length = like, axis, entry, whole, length
        self._made: dict[tuple[Any, ...], Array] = {}  # by the running traces, which a traced value must not outlive
        self.ndim, self.dtype = like.ndim, like.dtype

    def __funcgrad_array__(self) -> Array:
        if (traces := running.get()) not in self._made:
            self._made[traces] = self._make()
        return self._made[traces]

    def __funcgrad_anchor__(self) -> Array:
        return self._like if is_traced(self._like) else None

    def __funcgrad_carried__(self) -> NoReturn:
        raise Unstageable("it keeps a result of solve_ivp whose length is unknown")

    def _part(self, i: int) -> Array:
        """Once the whole array exists, it may have been written."""
        return None if running.get() in self._made else self._entry(i)

    def _view(self, f: Callable[[Array], Array], axis: int, of_entry: Callable[[Array], Array]) -> "Ragged":
        def entry(i: int) -> Array:
            return None if (part := self._part(i)) is None else of_entry(part)

        return Ragged(f(self._like), axis, entry, lambda: f(_whole(self)), self._length)

    def __getitem__(self, key: Any) -> Any:
        items = [*key] if type(key) is tuple else [key]
        if all(type(item) in (int, slice, list, type(...)) or issubclass(type(item), np.integer) for item in items):
            gap = items.index(...) if ... in items else len(items)
            items[gap : gap + 1] = [slice(None)] * (self.ndim - len(items) + (... in items))
            own, others = items[self._axis], tuple(items[: self._axis] + items[self._axis + 1 :])
            if own == slice(None) and list not in map(type, items):
                axis = sum(type(item) is slice for item in items[: self._axis])
                return self._view(lambda x: x[key], axis, lambda part: part[others] if others else part)
            if isinstance(own, int | np.integer) and (part := self._part(int(own))) is not None:
                return part[others] if others else part
        return _whole(self)[_whole(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        _whole(self)[_whole(key)] = _whole(value)

    @property
    def T(self) -> "Ragged":
        return self._view(np.transpose, self.ndim - 1 - self._axis, np.transpose)

    @property
    def size(self) -> Array:
        return _whole(self).size if self._length is None else self._length * (self._like.size // len(self._like))

    def __len__(self) -> int:
        return len(self._like if self._axis else _whole(self))

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self))) if self._axis else iter(_whole(self))

    def __bool__(self) -> bool:
        return bool(_whole(self))

    def __float__(self) -> float:
        return float(_whole(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(_whole(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(_whole(self), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*_whole(args), **{name: _whole(x) for name, x in kwargs.items()})

    def __repr__(self) -> str:
        return repr(_whole(self))
