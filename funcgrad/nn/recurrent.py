"""Recurrent layers. A cell's step is written once, in NumPy, and its primitive means a scan of that step."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import attrs
import numpy as np

from funcgrad.control.bodies import cut
from funcgrad.control.scan import scan_p
from funcgrad.core import placement
from funcgrad.core.errors import ShapeError
from funcgrad.core.graph import Graph
from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.tracer import bind
from funcgrad.core.types import Array, ArrayType, Params, Shape, Tree, shape_and_dtype
from funcgrad.nn.inputs import floats, integers_between, one_array
from funcgrad.nn.layer import Layer, uniform, weight
from funcgrad.nn.torch_weights import torch_weights
from funcgrad.numpy.arrays.operands import array, promoted
from funcgrad.ops import masks
from funcgrad.ops.transcendental import sigmoid
from funcgrad.transforms.public import public
from funcgrad.transforms.staging import derive


def _rnn_step(w_ih: Array, w_hh: Array, bias: Array, h: Array, x: Array) -> tuple[Array, ...]:
    return (np.tanh(x @ w_ih + h @ w_hh + bias),)


def _lstm_step(w_ih: Array, w_hh: Array, bias: Array, h: Array, c: Array, x: Array) -> tuple[Array, ...]:
    i, f, g, o = np.split(x @ w_ih + h @ w_hh + bias, 4, axis=-1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


def _gru_step(w_ih: Array, w_hh: Array, bias_ih: Array, bias_hh: Array, h: Array, x: Array) -> tuple[Array, ...]:
    a_r, a_z, a_n = np.split(x @ w_ih + bias_ih, 3, axis=-1)
    p_r, p_z, p_n = np.split(h @ w_hh + bias_hh, 3, axis=-1)
    r, z = sigmoid(a_r + p_r), sigmoid(a_z + p_z)
    return ((1 - z) * np.tanh(a_n + r * p_n) + z * h,)


def _recurrence(name: str, step: Callable[..., tuple[Array, ...]], weights: int, states: int) -> Primitive:
    """The primitive of `(*weights, *state, xs[, live])`, which returns the last state and every step's `h`."""

    def advance(*args: Array) -> list[Array]:
        parameters, state, (x, *mask) = cut(args, weights, states)
        if not mask:
            return [*(new := step(*args)), new[0]]
        (live,) = mask
        new = step(*parameters, *state, np.where(live, x, 0))
        return [*(np.where(live, a, b) for a, b in zip(new, state, strict=True)), np.where(live, new[0], 0)]

    @functools.lru_cache(maxsize=128)
    def body(*types: tuple[Shape, np.dtype]) -> Graph:
        graph = derive(advance, [ArrayType(*of) for of in types], name)
        first, last = graph.in_types[weights : weights + states], graph.out_types[:states]
        if [*first] != [*last]:
            raise ShapeError(f"{name}: a step turns a state of {first[0]} into {last[0]}. Call it through its layer.")
        return graph

    @functools.lru_cache(maxsize=128)
    def as_scan(reverse: bool, *types: tuple[Shape, np.dtype]) -> Params:
        stacked = types[weights + states :]
        length = stacked[0][0][0]
        if stacked[-1][0][0] != length:
            raise ShapeError(f"{name}: the mask must have the {length} steps of xs. Call it through its layer.")
        graph = body(*types[: weights + states], *[(shape[1:], dtype) for shape, dtype in stacked])
        return {"body": graph, "consts": weights, "carries": states, "sums": 0, "length": length, "reverse": reverse}

    def delegate(rule: Any, leading: int) -> Rule:
        return lambda *args, reverse: rule(*args, **as_scan(reverse, *map(shape_and_dtype, args[leading:])))

    def batch(batched: Sequence[bool], *args: Array, reverse: bool) -> Any:
        types = ((x.shape[flag:], x.dtype) for x, flag in zip(args, batched, strict=True))
        return scan_p.batch(batched, *args, **as_scan(reverse, *types))

    return Primitive(
        name,
        delegate(scan_p.forward, 0),
        shape=delegate(scan_p.shape, 0),
        linearize=delegate(scan_p.linearize, 2),
        jvp=delegate(scan_p.jvp, 1),
        batch=batch,
        lower=delegate(scan_p.lower, 1),
        multiple=True,
        nests=True,
    )


@functools.lru_cache(maxsize=128)
def _zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    return masks.filled(shape, 0, dtype)


class _Cell(Layer):
    __slots__ = ()

    w_ih: Array
    w_hh: Array
    _gates: ClassVar[int]
    _states: ClassVar[int]
    _biases: ClassVar[tuple[str, ...]] = ("bias",)
    _fields: ClassVar[Any] = operator.attrgetter("w_ih", "w_hh", *_biases)
    _step: ClassVar[Callable[..., tuple[Array, ...]]]
    _primitive: ClassVar[Primitive]

    @classmethod
    def init(cls, rng: "np.random.Generator", input_size: int, hidden_size: int, dtype: Any = np.float32) -> Self:
        """A cell with PyTorch's default initialisation."""
        cls._check_init(rng, dtype, input_size=input_size, hidden_size=hidden_size)
        width = cls._gates * hidden_size
        shapes = [(input_size, width), (hidden_size, width), *[(width,)] * len(cls._biases)]
        return cls(*(uniform(rng, shape, hidden_size, dtype) for shape in shapes))

    @classmethod
    def from_torch(cls, arrays: Mapping[str, Any], prefix: str = "", layer: int = 0, reverse: bool = False) -> Self:
        """One layer and direction of the PyTorch module of this name, from its `state_dict` or `fg.load`.

        `prefix` is the module's path in the model. Call a cell that was read with `reverse=True` with it too.
        PyTorch's single-step cells, such as `LSTMCell`, are read in the same way.
        """
        w_ih, w_hh, *biases = torch_weights(cls.__name__, cls._gates, arrays, prefix, layer, reverse)
        return cls(*(w_ih, w_hh, *(biases if len(cls._biases) == 2 else [np.add(*biases)])))

    def _weights(self) -> list[Array]:
        weights = [*map(array, self._fields(self))]
        _check_weights(type(self), *map(shape_and_dtype, weights))
        return weights

    @public
    def initial_state(self, batch: int | None = None) -> Tree:
        """Zeros for `batch` sequences, or for one that has no batch axis."""
        shape = (self.w_hh.shape[0],) if batch is None else (batch, self.w_hh.shape[0])
        zeros = placement.colocated(_zeros(shape, self.w_hh.dtype), array(self.w_hh))
        return self._packed([zeros.copy() for _ in range(self._states)])

    def _packed(self, state: Sequence[Array]) -> Tree:
        return state[0] if self._states == 1 else tuple(state)

    def _operands(self, state: Tree, x: Array, stacked: bool) -> list[Array]:
        """The weights, the state and `x`, checked and in one dtype."""
        weights = [*map(array, self._fields(self))]
        if state is None:
            parts = []
        else:
            parts = [*map(array, state if self._states > 1 and isinstance(state, tuple | list) else [state])]
        given = [*weights, *parts, x]
        shape, alike = _check_call(type(self), stacked, state is None, *map(shape_and_dtype, given))  # type: ignore[arg-type]
        if not alike:
            given = [floats(operand, type(self).__name__) for operand in promoted(given)]
        if state is None:
            given[-1:-1] = [_zeros(shape, given[0].dtype)] * self._states
        return given

    @public
    def step(self, state: Tree, x: Array) -> tuple[Tree, Array]:
        """One step, in the form that `scan` takes: `(state, x) -> (state, y)`."""
        x = array(x)
        new = type(self)._step(*self._operands(state, x, stacked=False))
        return self._packed(new), new[0].copy()

    @public
    def __call__(
        self, xs: Array, state: Tree = None, *, lengths: Any = None, reverse: bool = False
    ) -> tuple[Array, Tree]:
        """Every step's output and the last state, for `xs` of shape `(T, I)` or `(T, B, I)`.

        Steps past `lengths[b]` give zeros, leave the state alone and are never read. `reverse`
        starts at each sequence's own last step.
        """
        xs = one_array(xs, type(self).__name__)
        operands = self._operands(state, xs, stacked=True)
        if lengths is not None:
            operands.append(self._live_steps(array(lengths), xs.shape))
        *last, ys = bind(self._primitive, operands, {"reverse": bool(reverse)})
        return ys, self._packed(last)

    def _live_steps(self, lengths: Array, shape: Shape) -> Array:
        name, steps, batch = type(self).__name__, shape[0], shape[1:-1]
        if lengths.shape != batch:
            raise ShapeError(f"{name}: xs of shape {shape} needs lengths of shape {batch}, but got {lengths.shape}.")
        repair = f"xs has {steps} steps; pad it, or clip the lengths."
        lengths = integers_between(lengths, 0, steps, f"{name}: lengths", repair)
        return np.arange(steps).reshape(steps, *(1,) * (len(shape) - 1)) < lengths.reshape(*batch, 1)


def _check_weights(cell: type[_Cell], *types: tuple[Shape, np.dtype]) -> tuple[int, int]:
    """The input and hidden sizes."""
    shapes = [shape for shape, _ in types]
    inputs, hidden = (shape[0] if shape else 0 for shape in shapes[:2])
    width = cell._gates * hidden
    fitting = [(inputs, width), (hidden, width), *[(width,)] * len(cell._biases)]
    if shapes != fitting:
        raise ShapeError(
            f"{cell.__name__}: with a hidden size of {hidden}, {', '.join(('w_ih', 'w_hh', *cell._biases))} must have "
            f"shapes {fitting}, but have {shapes}. The gates lie side by side along the last axis."
        )
    return inputs, hidden


@functools.lru_cache(maxsize=128)
def _check_call(
    cell: type[_Cell], stacked: bool, stateless: bool, *types: tuple[Shape, np.dtype]
) -> tuple[Shape, bool]:
    """The shape of the state, and whether the weights, the state and the input all have one float dtype."""
    weights, state = cut(types[:-1], 2 + len(cell._biases))
    (inputs, hidden), shape, name = _check_weights(cell, *weights), types[-1][0], cell.__name__
    row = shape[stacked:]
    if len(row) not in (1, 2) or row[-1] != inputs:
        raise ShapeError(
            f"{name} takes {inputs} input features, but got an array of shape {shape}. A sequence is "
            "(steps, features) or (steps, batch, features), and one step lacks the first axis."
        )
    given, fitting = [shape for shape, _ in state], [(*row[:-1], hidden)] * cell._states
    if not stateless and given != fitting:
        raise ShapeError(
            f"{name}: for an input of shape {shape} the state must have shapes {fitting}, but has {given}. "
            "Start from cell.initial_state(batch)."
        )
    return fitting[0], len({dtype for _, dtype in types}) == 1 and types[0][1].kind == "f"


@attrs.frozen(repr=False, eq=False)
class RNN(_Cell):
    """A recurrent layer whose step is `h' = tanh(x @ w_ih + h @ w_hh + bias)`. Its state is `h`.

    From your own arrays it is `RNN(w_ih[I, H], w_hh[H, H], bias[H])`.
    """

    w_ih: Array = weight()
    w_hh: Array = weight()
    bias: Array = weight()

    _gates, _states, _step, _primitive = 1, 1, _rnn_step, _recurrence("rnn", _rnn_step, 3, 1)


@attrs.frozen(repr=False, eq=False)
class LSTM(_Cell):
    """An LSTM with the column blocks i, f, g, o. Its state is `(h, c)`.

    From your own arrays it is `LSTM(w_ih[I, 4H], w_hh[H, 4H], bias[4H])`.
    """

    w_ih: Array = weight()
    w_hh: Array = weight()
    bias: Array = weight()

    _gates, _states, _step, _primitive = 4, 2, _lstm_step, _recurrence("lstm", _lstm_step, 3, 2)


@attrs.frozen(repr=False, eq=False)
class GRU(_Cell):
    """A GRU with the column blocks r, z, n. As in PyTorch, r multiplies `h @ w_hh + bias_hh`.

    From your own arrays it is `GRU(w_ih[I, 3H], w_hh[H, 3H], bias_ih[3H], bias_hh[3H])`.
    """

    w_ih: Array = weight()
    w_hh: Array = weight()
    bias_ih: Array = weight()
    bias_hh: Array = weight()

    _gates, _states, _step, _primitive = 3, 1, _gru_step, _recurrence("gru", _gru_step, 4, 1)
    _biases = "bias_ih", "bias_hh"
    _fields = operator.attrgetter("w_ih", "w_hh", *_biases)
