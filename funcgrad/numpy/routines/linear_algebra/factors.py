"""Noticing that a program multiplies the factors of `eigh` or `svd` together again, as in `v * f(w) @ v.T`.

Such a product has a derivative where its factors have none, so it becomes one `recomposed` operation. To find it, the
trace that holds the factors shows each later operation to a `_Watcher`, which notes what is still a part of one.
Whatever it does not recognise keeps the rules of the separate factors, which give NaN where values meet.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from funcgrad.core.errors import FuncgradError
from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import is_traced, snapshot
from funcgrad.core.types import Array, Params, Shape, shape_of, type_of
from funcgrad.ops import arithmetic, casts, indexing, linalg, masks, shapes
from funcgrad.ops.decompositions import known_entries
from funcgrad.ops.matmul import matmul
from funcgrad.ops.recomposition import recomposed

# What is remembered cannot be freed, so only the latest decompositions are, each with its latest parts.
_DECOMPOSITIONS, _PARTS = 4, 48
_DEEPEST = 50  # operations from the decomposition, since weights are worked out by recursion
_NEAR = 1e-8  # the relative gap at which a difference has lost half of float64's digits
_CHEAP = 1 << 18  # multiplications, up to which a product may be done again in another order

# What an axis runs over. An axis of the stack has its own number, and one of length 1 has None.
_ENTRIES, _COLUMNS = "entries", "columns"
_Axes: TypeAlias = tuple[int | str | None, ...]


class _Weights(NamedTuple):
    """Rows with an entry per column, or one for all. They mean what they do to `recomposed`, and None is neutral."""

    d: Array = None
    slope: Array = None
    fixed: Array = None

    def map(self, f: Callable[[Array], Array]) -> "_Weights":
        return _Weights(*(None if x is None else f(x) for x in self))

    def times(self, other: "_Weights") -> "_Weights":
        terms = (_product(a.slope, b.d) for a, b in ((self, other), (other, self)) if a.slope is not None)
        slope = functools.reduce(masks.add, terms, None)
        return _Weights(_product(self.d, other.d), slope, _product(self.fixed, other.fixed))

    def inverse(self) -> "_Weights":
        inverses: list[Array] = [None if x is None else 1 / x for x in (self.d, self.fixed)]
        d, fixed = inverses
        return _Weights(d, None if self.slope is None else -self.slope * d * d, fixed)

    def total(self) -> Array:
        return _product(np.ones((1, 1), np.int8), _product(self.d, self.fixed))


def _product(x: Array, y: Array) -> Array:
    return y if x is None else x if y is None else x * y


class _Part(NamedTuple):
    """Some columns of a factor, each times its weight. A part of the values `s` is its weights alone."""

    factor: str  # "u", "s" or "v"
    axes: _Axes
    columns: tuple[int, ...]
    weights: Callable[[], _Weights] = _Weights  # they are worked out only if a product needs them
    conjugated: bool = False
    depth: int = 0
    through: Array = None  # a matrix that has multiplied the vectors from the left

    def weighted(self, weights: Callable[[], _Weights], *sources: "_Part") -> "_Part":
        return self._replace(weights=functools.cache(weights), depth=1 + max(p.depth for p in (self, *sources)))


class _Diagonal(NamedTuple):
    """A stack of diagonal matrices, and the part of the values that fills them, if one does."""

    values: _Part | None = None


_ORTHOGONAL = "orthogonal"


def _key(x: Array) -> tuple[int, ...] | None:
    return (id(x.owner), id(x.value), id(x.payload)) if is_traced(x) else None


def _held(x: Array) -> Array:
    return x.copy() if type(x) is np.ndarray else snapshot(x)


def _named(shape: Shape, axes: Sequence[int | str | None]) -> _Axes:
    return tuple(None if length == 1 else axis for length, axis in zip(shape, axes, strict=True))


def _reshaped(axes: _Axes, old: Shape, new: Shape) -> _Axes | None:
    """The axes of an array that has only gained or lost some of length 1."""
    if [n for n in old if n != 1] != [n for n in new if n != 1]:
        return None
    named = (axis for axis in axes if axis is not None)
    return tuple(None if length == 1 else next(named) for length in new)


def _spanned(x: Array, axes: _Axes) -> _Axes:
    """The axes along which an operand varies, when it is broadcast against these."""
    shape = shape_of(x)
    return _named((1,) * (len(axes) - len(shape)) + shape, axes)


def _is_plain_diagonal(x: Array) -> bool:
    if type(x) is not np.ndarray or x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        return False
    return np.count_nonzero(x) == np.count_nonzero(np.diagonal(x, 0, -2, -1))


def _places(shape: Shape, arrays: Sequence[Array], index: tuple, axis: int) -> np.ndarray:
    """For each entry that an index picks, its position along an axis."""
    positions = np.arange(shape[axis]).reshape(-1, *(1,) * (len(shape) - 1 - axis % len(shape)))
    return np.asarray(np.broadcast_to(positions, shape)[tuple(arrays) or index])


def _picked(part: _Part, shape: Shape, arrays: Sequence[Array], index: tuple, new: Shape) -> tuple[_Axes, list] | None:
    """The axes and the positions of the columns that an index picks, if it leaves the other axes whole."""
    if arrays:
        if len(arrays) > 1 or is_traced(arrays[0]) or np.ndim(arrays[0]) != 1 or part.axes[0] != _COLUMNS:
            return None
        positions = np.arange(shape[0])[arrays[0]].tolist()
        return (_named(new, part.axes), positions) if len({*positions}) == len(positions) else None
    steps = [step for step in index if step is not None]
    at = steps.index(...) if ... in steps else len(steps)
    steps[at : at + 1] = [slice(None)] * (len(shape) - len(steps) + (at < len(steps)))
    positions = [*range(len(part.columns))]
    for step, length, axis in zip(steps, shape, part.axes, strict=True):
        taken = range(length)[step] if type(step) is slice else [range(length)[step]]
        if axis == _COLUMNS:
            positions = [*taken]
        elif [*taken] != [*range(length)]:
            return None
    left = tuple(len(positions) if axis == _COLUMNS else length for length, axis in zip(shape, part.axes, strict=True))
    axes = _reshaped(_named(left, part.axes), left, new)
    return None if axes is None else (axes, positions)


def _taken(row: Array, positions: Sequence[int]) -> Array:
    return row if shape_of(row)[-1:] in ((), (1,)) else np.take(row, positions, -1)


def _placed(row: Array, positions: Sequence[int], count: int, elsewhere: Array) -> Array:
    """A row of `count` entries, with those of `row` at these positions."""
    if [*positions] == [*range(count)]:
        return row
    sources = np.full(count, -1)
    sources[[*positions]] = range(len(positions))
    return np.where(sources >= 0, _taken(row, sources.tolist()), elsewhere)


class _Decomposition:
    """The factors of `a`, and what is known of the arrays that have been made from them."""

    def __init__(self, a: Callable[[], Array], u: Array, s: Array, v: Array | None) -> None:
        self.matrix, self.stack, self.count = a, s.shape[:-1], s.shape[-1]
        self.u, self.s, self.v = snapshot(u), snapshot(s), snapshot(v)
        self.known: collections.OrderedDict[Any, tuple[Any, Array]] = collections.OrderedDict()
        stack = range(len(self.stack))
        for name, x in (("u", u), ("v", v)):
            if x is not None:
                self.note(x, _Part(name, _named(x.shape, (*stack, _ENTRIES, _COLUMNS)), (*range(x.shape[-1]),)))
        values = _Part("s", _named(s.shape, (*stack, _COLUMNS)), (*range(self.count),))
        self.note(s, values.weighted(lambda: _Weights(self.s[..., None, :], np.ones((1, 1), s.dtype))))

    def note(self, x: Array, what: Any) -> None:
        if what is not None and is_traced(x) and getattr(what, "depth", 0) < _DEEPEST:
            self.known[_key(x)] = what, snapshot(x)  # which keeps the ids its own
            if len(self.known) > _PARTS:
                self.known.popitem(last=False)

    def find(self, x: Array) -> Any:
        if (key := _key(x)) not in self.known:
            return None
        self.known.move_to_end(key)
        return self.known[key][0]

    def _row(self, x: Array, axes: _Axes) -> Array:
        """An operand that does not vary along the entries, in the shape of weights."""
        if not shape_of(x):
            return x
        order = [*range(len(self.stack)), _ENTRIES, _COLUMNS]
        lengths = {axis: n for axis, n in zip(axes[-x.ndim :], x.shape, strict=True) if n != 1}
        ordered = np.transpose(x.reshape([*lengths.values()]), [[*lengths].index(a) for a in order if a in lengths])
        return ordered.reshape([lengths.get(axis, 1) for axis in order])

    def _is_matrix(self, part: Any, *last: str) -> bool:
        """Whether this is a stack of vectors as the decomposition had it, with these two last axes."""
        stack = _named(self.stack, range(len(self.stack)))
        if type(part) is not _Part or part.factor == "s":
            return False
        one_entry = tuple(None if axis == _ENTRIES else axis for axis in last)  # after a product with a vector
        return part.axes in ((*stack, *last), (*stack, *one_entry))

    def _is_orthogonal(self, part: Any) -> bool:
        whole = self._is_matrix(part, _ENTRIES, _COLUMNS) or self._is_matrix(part, _COLUMNS, _ENTRIES)
        return part is _ORTHOGONAL or (
            whole and part.weights is _Weights and part.through is None and self.u.dtype.kind == "f"
        )

    def replacement(self, primitive: Primitive, args: Sequence[Array], found: Sequence[Any]) -> Array:
        """The result of an operation whose own rule would go through the slopes of the vectors, or None."""
        if primitive is linalg.det and self._is_orthogonal(found[0]):
            return linalg.det(casts.stop_gradient(args[0]))
        if primitive is not matmul or not self._is_matrix(found[0], _ENTRIES, _COLUMNS):
            return None
        (x, y), (left, right) = args, found
        if not self._is_matrix(right, _COLUMNS, _ENTRIES) or left.columns != right.columns:
            return None
        if max(left.columns) >= self.count or (self.u.dtype.kind == "c" and left.conjugated == right.conjugated):
            return None
        with contextlib.suppress(FuncgradError), np.errstate(all="ignore"):  # a weight may have no derivative
            weights = left.weights().times(right.weights())
            if left.through is not None or right.through is not None:
                return self._regrouped(x, y, left, right, weights)
            out = self._recomposed(x, y, left, right, weights)
            if x.shape[-1] == x.shape[-2] == y.shape[-1] and self._is_orthogonal(left) and self._is_orthogonal(right):
                self.note(out, _ORTHOGONAL)
            return out
        return None

    def _regrouped(self, x: Array, y: Array, left: _Part, right: _Part, weights: _Weights) -> Array:
        """`(p @ u) @ vh`, with the derivative of `p @ (u @ vh)`. The value keeps the program's own rounding."""
        u, v = (np.take(self.u if part.factor == "u" else self.v, part.columns, -1) for part in (left, right))
        if max(*u.shape[-2:], x.shape[-2]) * u.shape[-2] * max(v.shape[-2], y.shape[-1]) > _CHEAP:
            return None
        u, v = (z.conj() if part.conjugated else z for z, part in ((u, left), (v, right)))
        u, v = casts.cast(u * weights.total(), x.dtype), casts.cast(v, x.dtype)
        model = self._recomposed(u, v.mT, left, right, weights)
        model = model if left.through is None else left.through @ model
        model = model if right.through is None else model @ right.through.mT
        value = matmul(casts.stop_gradient(x), casts.stop_gradient(y))
        return np.where(np.isfinite(model), value + (model - casts.stop_gradient(model)), value + model)

    def _recomposed(self, x: Array, y: Array, left: _Part, right: _Part, weights: _Weights) -> Array:
        if left.conjugated:
            return self._recomposed(y.mT, x.mT, right, left, weights).mT
        a, s, count = self.matrix(), self.s[..., None, :], self.count
        u, v = (z if z.shape[-1] == count else z[..., :count] for z in (self.u, self.u if self.v is None else self.v))
        if left.factor == "v":
            a, u, v = linalg.adjoint(a), v, u
        one = np.ones((1, 1), s.dtype)
        given = [(one if weights.d is None else weights.d, 0), (0 * one if weights.slope is None else weights.slope, 0)]
        given += [] if weights.fixed is None else [(weights.fixed, 1)]
        rows = [np.broadcast_to(_placed(row * one, left.columns, count, rest), s.shape) for row, rest in given]
        sides = "eigen" if self.v is None else "same" if left.factor == right.factor else "opposite"
        return recomposed(x, y, a, u, s, v, *rows, sides=sides)

    def result(
        self, primitive: Primitive, args: Sequence[Array], found: Sequence[Any], params: Params, out: Array
    ) -> Any:
        """What the result of an operation is, if it is still something that a product can be recognised from."""
        first = found[0]
        if primitive is indexing.setitem:
            return self._written(args, found, params["index"])
        if primitive is matmul:
            return self._times_diagonal(args, found, out.shape) or self._through_matrix(args, found, out.shape)
        if primitive is casts.attach and _is_plain_diagonal(args[0]):
            return _Diagonal()
        if primitive in (shapes.contiguous, casts.attach):
            return first
        if primitive is casts.astype and np.can_cast(type_of(args[0]).dtype, out.dtype):
            return first
        if primitive.pointwise:
            return self._elementwise(primitive, args, found, params, out)
        if first is _ORTHOGONAL and primitive is shapes.transpose:
            return first if params["axes"][:-2] == (*range(out.ndim - 2),) else None
        if type(first) is not _Part:
            return None
        if primitive is shapes.transpose:
            return first._replace(axes=tuple(first.axes[i] for i in params["axes"]))
        if primitive in (shapes.reshape, shapes.broadcast):
            axes = _reshaped(first.axes, args[0].shape, out.shape)
            return None if axes is None else first._replace(axes=axes)
        if primitive is indexing.getitem and (
            picked := _picked(first, args[0].shape, args[1:], params["index"], out.shape)
        ):
            axes, positions = picked
            part = first._replace(axes=axes, columns=tuple(first.columns[i] for i in positions))
            if first.weights is _Weights or part.columns == first.columns:
                return part
            return part.weighted(lambda: first.weights().map(lambda row: _taken(row, positions)))
        return None

    def _elementwise(
        self, primitive: Primitive, args: Sequence[Array], found: Sequence[Any], params: Params, out: Array
    ) -> Any:
        if primitive is arithmetic.multiply:
            for values, other in zip(found, args[::-1], strict=True):
                if diagonal := self._spread_on_diagonal(values, other, out.shape):
                    return diagonal
        full = [(i, p) for i, p in enumerate(found) if type(p) is _Part and args[i].size == out.size]
        if not full or primitive is casts.stop_gradient:
            return None
        at, part = min(full, key=lambda pair: pair[1].factor == "s")
        part = part._replace(axes=(None,) * (out.ndim - len(part.axes)) + part.axes)
        if part.factor == "s":
            return self._function_of_values(primitive, args, found, params, part)
        if primitive is arithmetic.conjugate and part.through is None:
            flipped = part._replace(conjugated=part.conjugated != (self.u.dtype.kind == "c"))
            return flipped if part.weights is _Weights else flipped.weighted(lambda: part.weights().map(np.conjugate))
        if primitive is arithmetic.negative:
            return part.weighted(lambda: part.weights().times(_Weights(-1)))
        dividing = primitive is arithmetic.divide and at == 0
        if not (dividing or primitive is arithmetic.multiply) or _ENTRIES in _spanned(args[1 - at], part.axes):
            return None
        other = self._as_weights(args[1 - at], found[1 - at], part)
        return part.weighted(
            lambda: part.weights().times(other.weights().inverse() if dividing else other.weights()), other
        )

    def _lines_up(self, x: Array, known: Any, part: _Part) -> bool:
        """Whether `x` is a function of the very values whose columns it meets in `part`."""
        if type(known) is not _Part or known.factor != "s" or known.columns != part.columns:
            return False
        return _spanned(x, part.axes)[-len(known.axes) :] == known.axes and _COLUMNS in known.axes

    def _as_weights(self, x: Array, known: Any, part: _Part) -> _Part:
        if self._lines_up(x, known, part):
            return known
        x, field = _held(x), "fixed" if _COLUMNS in _spanned(x, part.axes) else "d"
        return part.weighted(lambda: _Weights(**{field: self._row(x, part.axes)}))

    def _function_of_values(
        self, primitive: Primitive, args: Sequence[Array], found: Sequence[Any], params: Params, part: _Part
    ) -> _Part | None:
        sources = [known if self._lines_up(x, known, part) else None for x, known in zip(args, found, strict=True)]
        for x, source in zip(args, sources, strict=True):
            if not source and is_traced(x) and x.dtype.kind in "fc" and _COLUMNS in _spanned(x, part.axes):
                return None  # it may depend on the values in some other way
        args = [*map(_held, args)]

        def weights() -> _Weights:
            rows = [self._row(x, part.axes) for x in args]
            slopes = [source and source.weights().slope for source in sources]
            d, slope = primitive.jvp(slopes, *rows, **params)  # type: ignore[misc]
            return _Weights(d, None if slope is None else casts.cast(masks.dense(slope), d.dtype))

        return part.weighted(weights, *filter(None, sources)) if any(sources) else None

    def _spread_on_diagonal(self, values: Any, other: Array, shape: Shape) -> _Diagonal | None:
        """`s[..., None] * np.eye(k)`, with the new axis on either side."""
        if type(values) is not _Part or values.factor != "s" or shape != (*self.stack, *[len(values.columns)] * 2):
            return None
        stack = _named(self.stack, range(len(self.stack)))
        if (None,) * (len(shape) - len(values.axes)) + values.axes not in (
            (*stack, None, _COLUMNS),
            (*stack, _COLUMNS, None),
        ):
            return None
        return _Diagonal(values) if type(other) is np.ndarray and np.array_equal(other, np.eye(shape[-1])) else None

    def _written(self, args: Sequence[Array], found: Sequence[Any], index: tuple) -> Any:
        (target, value, *arrays), (whole, new) = args, found[:2]
        if any(map(is_traced, arrays)):
            return None
        if type(whole) is _Part and type(new) is _Part and whole.factor == new.factor != "s":
            picked = _picked(whole, target.shape, arrays, index, value.shape)
            if (
                not picked
                or new.through is not whole.through
                or (new.axes, new.conjugated) != (picked[0], whole.conjugated)
            ):
                return None
            if new.columns != tuple(whole.columns[i] for i in picked[1]):
                return None
            positions, count = picked[1], len(whole.columns)
            return whole.weighted(
                lambda: _Weights(fixed=_placed(new.weights().total(), positions, count, whole.weights().total())), new
            )
        if type(whole) is not _Diagonal and not _is_plain_diagonal(target):
            return None
        rows, columns = (_places(target.shape, arrays, index, axis) for axis in (-2, -1))
        if not np.array_equal(rows, columns):
            return None
        fills = target.ndim == 2 and np.array_equal(rows, np.arange(target.shape[-1]))
        return _Diagonal(
            new if fills and type(new) is _Part and new.factor == "s" and new.axes == (_COLUMNS,) else None
        )

    def _times_diagonal(self, args: Sequence[Array], found: Sequence[Any], shape: Shape) -> _Part | None:
        for at, last in enumerate([(_ENTRIES, _COLUMNS), (_COLUMNS, _ENTRIES)]):
            part, diagonal, matrix = found[at], found[1 - at], args[1 - at]
            fits = self._is_matrix(part, *last) and shape == args[at].shape
            if fits and (type(diagonal) is _Diagonal or _is_plain_diagonal(matrix)):
                break
        else:
            return None
        if type(diagonal) is _Diagonal and (values := diagonal.values) and values.columns == part.columns:
            return part.weighted(lambda: part.weights().times(values.weights()), values)
        matrix = _held(matrix)
        return part.weighted(
            lambda: part.weights().times(_Weights(fixed=np.diagonal(matrix, 0, -2, -1).copy()[..., None, :]))
        )

    def _through_matrix(self, args: Sequence[Array], found: Sequence[Any], shape: Shape) -> _Part | None:
        for at, last in enumerate([(_COLUMNS, _ENTRIES), (_ENTRIES, _COLUMNS)]):
            part, matrix = found[at], args[1 - at]
            if not self._is_matrix(part, *last) or part.through is not None or shape[:-2] != self.stack:
                continue
            if matrix.size <= _CHEAP:
                axes = _named(shape, (*range(len(self.stack)), *last))
                return part._replace(axes=axes, through=_held(matrix) if at else _held(matrix).mT)
        return None


class _Watcher:
    """Stands in for the `process` of one trace, so that a program without a decomposition pays nothing."""

    def __init__(self, process: Callable[..., Any]) -> None:
        self.process = process
        self.decompositions: collections.deque[_Decomposition] = collections.deque(maxlen=_DECOMPOSITIONS)
        self.busy = False  # with operations of its own

    def __call__(self, primitive: Primitive, args: Sequence[Array], params: Params) -> Any:
        if self.busy or primitive.multiple:
            return self.process(primitive, args, params)
        keys = [*map(_key, args)]
        makes_diagonals = (primitive is indexing.setitem or primitive is casts.attach) and type(args[0]) is np.ndarray
        concerned = [d for d in (*self.decompositions,) if makes_diagonals or not d.known.keys().isdisjoint(keys)]
        if not concerned:
            return self.process(primitive, args, params)
        self.busy = True
        try:
            finds = [(d, [*map(d.find, args)]) for d in concerned]
            for decomposition, found in finds:
                if (out := decomposition.replacement(primitive, args, found)) is not None:
                    return out
            out = self.process(primitive, args, params)
            for decomposition, found in finds:
                decomposition.note(out, decomposition.result(primitive, args, found, params, out))
            return out
        finally:
            self.busy = False


def _may_meet(values: Array, singular: bool) -> bool:
    """Whether two values, or a singular value and 0, are so close that the rules of the factors would lose digits."""
    if values is None:
        return True
    near = max(_NEAR, 200 * np.finfo(values.dtype).eps) * abs(values).max(-1, keepdims=True)
    return bool((abs(values[..., 1:] - values[..., :-1]) <= near).any() or (singular and (values <= near).any()))


def watch(a: Array, u: Array, s: Array, v: Array | None = None, lower: bool = True) -> None:
    """Look out for products of these factors of `a`. Without `v` they are from `eigh`, which read one triangle."""
    if not is_traced(s) or s.shape[-1] < 2 or not s.size or not _may_meet(known_entries(s), v is not None):
        return
    a = snapshot(a)
    decomposition = _Decomposition(lambda: linalg.hermitian(a, lower) if v is None else a, u, s, v)
    while is_traced(s):  # what has no derivative, such as a diagonal of signs, is built by an outer trace
        if type(s.owner.process) is not _Watcher:
            s.owner.process, s.owner.quick = _Watcher(s.owner.process), False
        s.owner.process.decompositions.append(decomposition)
        s = s.value
