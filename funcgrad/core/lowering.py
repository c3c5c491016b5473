"""What a primitive's lowering rule may ask of the compiler.

A rule is `lower(e, *operands, **params)`. It builds its result from the methods of the `Emitter`, or returns None to
have native code call the forward rule. An elementwise rule is `lower(m, *entries)`, where `m` is the `Maths`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol, Self, TypeAlias

import numpy as np

from funcgrad.core.types import ArrayType, Shape

Combine: TypeAlias = Literal["add", "maximum", "minimum"]


class Entry(Protocol):
    """One real entry of an array, in a register. The compiler may hold several side by side, as a vector.

    It has Python's arithmetic, bitwise and ordering operators, which take numbers too. `==` is spelled `equals`.
    """

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def constant(self) -> Any:
        """Its value if that is known when compiling, or else None."""

    def equals(self, other: Self | float) -> Self: ...
    def cast(self, to: Any) -> Self: ...

    def like(self, number: float) -> Self:
        """A constant of the same dtype."""

    def __add__(self, other: Self | float) -> Self: ...
    def __radd__(self, other: float) -> Self: ...
    def __sub__(self, other: Self | float) -> Self: ...
    def __rsub__(self, other: float) -> Self: ...
    def __mul__(self, other: Self | float) -> Self: ...
    def __rmul__(self, other: float) -> Self: ...
    def __truediv__(self, other: Self | float) -> Self: ...
    def __rtruediv__(self, other: float) -> Self: ...
    def __and__(self, other: Self | int) -> Self: ...
    def __or__(self, other: Self | int) -> Self: ...
    def __xor__(self, other: Self | int) -> Self: ...
    def __lshift__(self, other: Self | int) -> Self: ...
    def __rshift__(self, other: Self | int) -> Self: ...
    def __lt__(self, other: Self | float) -> Self: ...
    def __le__(self, other: Self | float) -> Self: ...
    def __gt__(self, other: Self | float) -> Self: ...
    def __ge__(self, other: Self | float) -> Self: ...
    def __neg__(self) -> Self: ...
    def __invert__(self) -> Self: ...
    def __abs__(self) -> Self: ...


class Maths(Protocol):
    """Vectorised functions of entries, with NumPy's results for NaN, infinities and signed zeros."""

    def where(self, condition: Entry, a: Entry | float, b: Entry | float) -> Entry: ...
    def maximum(self, x: Entry, y: Entry) -> Entry: ...
    def minimum(self, x: Entry, y: Entry) -> Entry: ...
    def divmod(self, x: Entry, y: Entry) -> tuple[Entry, Entry]: ...
    def power(self, x: Entry, y: Entry) -> Entry: ...
    def sqrt(self, x: Entry) -> Entry: ...
    def exp(self, x: Entry) -> Entry: ...
    def expm1(self, x: Entry) -> Entry: ...
    def log(self, x: Entry) -> Entry: ...
    def log1p(self, x: Entry) -> Entry: ...
    def sin(self, x: Entry) -> Entry: ...
    def cos(self, x: Entry) -> Entry: ...
    def sinh(self, x: Entry) -> Entry: ...
    def cosh(self, x: Entry) -> Entry: ...
    def tanh(self, x: Entry) -> Entry: ...
    def sigmoid(self, x: Entry) -> Entry: ...
    def sigmoid_slope(self, x: Entry) -> Entry: ...
    def copysign(self, x: Entry, sign: Entry) -> Entry: ...
    def count_ones(self, x: Entry) -> Entry: ...

    def polynomial(self, x: Entry, coefficients: Sequence[float]) -> Entry:
        """The lowest power comes first."""

    def product_error(self, x: Entry, y: Entry) -> Entry:
        """What rounding takes from `x * y`."""

    def decay(self, x: Entry) -> Entry:
        """`exp(-abs(x))`, which cannot overflow."""

    def fma(self, a: Entry | float, b: Entry | float, c: Entry | float) -> Entry:
        """`a * b + c`, perhaps rounded only once."""

    def until(self, step: Callable[..., Sequence[Entry]], *state: Entry) -> Sequence[Entry]:
        """Repeat `done, *state = step(*state)`, and return each entry's first state that is done.

        `step` may close over no entry, and must be safe to run again on a state that is done.
        """

    def rounded(self, how: str, x: Entry) -> Entry:
        """`how` is "floor", "ceil", "trunc" or "rint"."""

    def libm(self, name: str, *operands: Entry | float) -> Entry:
        """The C library's function of this name, or its float32 form. It is called once for each entry."""

    def call(self, symbol: str, *operands: Entry) -> Entry:
        """A pure C function, called once for each entry. Its result has the dtype of its first float operand."""

    def external(self, name: str, address: int | None) -> str:
        """A symbol for `call`, for the function at this address. With None, the operation calls back to Python."""

    def patched(self, usual: Entry, rare: Entry, formula: Callable[[], Entry]) -> Entry:
        """`usual`, but `formula()` where `rare` holds. A vector without such an entry skips the formula.

        The formula may read only operands that `usual` or `rare` depends on.
        """

    def iterate(self, going: Callable[..., Entry], step: Callable[..., Sequence[Entry]], *state: Entry) -> list[Entry]:
        """`while going(*state): state = step(*state)`, for each entry."""


EntryRule: TypeAlias = Callable[..., Entry]  # of the `Maths`, and an entry of each operand


class Lazy(Protocol):
    """An array that is only described. It is computed where it is used, fused with its neighbours."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...


class Loop(Protocol):
    """A loop whose body is being lowered."""

    fixed: list[Lazy]  # the arguments that no step changes
    carry: list[Lazy]
    index: Lazy  # the number of steps before this one
    steps: Lazy  # after the loop: how many it took
    last: list[Lazy]  # after the loop: the carry

    def stop_unless(self, condition: Lazy) -> None: ...

    def step(self) -> list[Lazy]:
        """Lower the body, and return its results."""

    def advance(self, carry: Sequence[Lazy]) -> None:
        """End the step with this carry."""


class Emitter(Protocol):
    """Builds a program. Operands have the dtypes and shapes that the primitive's shape rule accepted."""

    # Lazy arrays

    def map(self, rule: EntryRule, dtype: np.dtype, *operands: Lazy) -> Lazy:
        """`rule(m, *entries)` for each entry of the broadcast operands."""

    def cast(self, x: Lazy, dtype: np.dtype) -> Lazy: ...
    def reshape(self, x: Lazy, shape: Shape) -> Lazy: ...
    def transpose(self, x: Lazy, axes: Sequence[int]) -> Lazy: ...
    def broadcast(self, x: Lazy, shape: Shape) -> Lazy: ...
    def concatenate(self, pieces: Sequence[Lazy], axis: int) -> Lazy: ...

    def index(self, x: Lazy, index: tuple[Any, ...]) -> Lazy:
        """`x[index]`, for integers, slices, None and an ellipsis."""

    def gather(self, x: Lazy, arrays: Sequence[Lazy]) -> Lazy:
        """`x[*arrays]`. An index that is out of range raises when the program runs."""

    def pick(self, x: Lazy, places: Lazy) -> Lazy:
        """`x[places]` for two vectors, where the places are known to be in range and not negative."""

    def update(
        self, x: Lazy, part: Lazy, arrays: Sequence[Lazy], index: tuple[Any, ...], combine: Combine | None
    ) -> Lazy:
        """`x` after `x[*arrays] = part`, or `x[index] = part` if there are no arrays. `combine` replaces the `=`."""

    def reduce(self, x: Lazy, axes: Sequence[int], shape: Shape, combine: Combine) -> Lazy:
        """Reduce `x` along `axes`. `shape` is the result's, which may keep those axes with length 1."""

    def matmul(self, of: ArrayType, x: Lazy, y: Lazy) -> Lazy:
        """`x @ y`, whose type is `of`."""

    def accumulate(self, rule: EntryRule, x: Lazy, axis: int, reverse: bool = False) -> Lazy:
        """The running totals along an axis, where `rule(m, total, entry)` gives the next."""

    def argsort(self, x: Lazy, stable: bool) -> Lazy | None:
        """`np.argsort` along the last axis, as are the next three."""

    def argsort_end(self, x: Lazy, count: int, last: bool) -> Lazy:
        """An order whose first `count` places, or whose `last`, are those of a stable sort."""

    def search(self, table: Lazy, x: Lazy, right: bool) -> Lazy | None:
        """`np.searchsorted` of each row of `x` in that row of `table`."""

    def positions(self, mask: Lazy, count: int) -> Lazy:
        """Where each row is true, given that it is so `count` times."""

    def windows(self, x: Lazy, along: Any) -> Lazy:
        """A view of the sliding windows of `x`, for a tuple of `Window`s."""

    def overlap_add(self, x: Lazy, along: Any, shape: Shape) -> Lazy:
        """The sum of the windows `x`, each at its place in an array of this shape."""

    def draw(self, state: Lazy, parameters: Sequence[Lazy], request: Any) -> list[Lazy]:
        """A generator's next state and a draw from it."""

    def expand(self, f: Callable[..., Any], *operands: Lazy) -> Any:
        """Lower NumPy code that equals the operation. It is the shortest way to a native form."""

    def inline(self, graph: Any, operands: Sequence[Lazy]) -> list[Lazy]:
        """Lower a `Graph`, and return its results."""

    def fenced(self, operands: Sequence[Lazy]) -> list[Lazy]:
        """The same values, behind a fence: work on them is neither shared with earlier work nor hoisted."""

    # Stacks of real matrices that are not empty. The results are float64, and a failure leaves 0 on a diagonal

    def diagonal(self, x: Lazy) -> Lazy:
        """Of square matrices, in their own dtype."""

    def exponential(self, x: Lazy) -> Lazy:
        """`expm`, in the matrices' own dtype."""

    def cholesky(self, a: Lazy) -> Lazy: ...
    def substitute(self, a: Lazy, b: Lazy, lower: bool) -> Lazy: ...

    def lu(self, a: Lazy) -> tuple[Lazy, Lazy]:
        """Both triangles in one matrix, and the row that each row was swapped with in turn."""

    def swapped(self, x: Lazy, pivots: Lazy) -> Lazy:
        """`x` after such swaps, which must be in range."""

    def solve(self, a: Lazy, b: Lazy) -> tuple[Lazy, Lazy]:
        """The solution, and the triangles that gave it."""

    def lapack(
        self, name: str, signature: str, operands: Sequence[Lazy], check: Callable[..., Any] | None, **sizes: int
    ) -> list[Lazy]:
        """The operands as one of the gufuncs behind `np.linalg` leaves them, and then its results.

        `sizes` are those of axes that only results have. After a NaN, `check(*operands)` runs in Python, to raise.
        """

    # Memory

    def empty(self, of: ArrayType) -> Lazy: ...

    def store(self, dest: Lazy, value: Lazy, combine: Combine | None = None) -> None:
        """Write `value` into `dest`, an array from `empty` or a view of one. With `combine`, reduce it into `dest`."""

    def store_result(self, dest: Lazy, value: Lazy) -> None:
        """`store` for a `dest` that is never overwritten, so that `value` may be computed directly in its memory."""

    def reduce_into(self, out: Lazy, x: Lazy, axes: Sequence[int], combine: Combine) -> None: ...
    def add_matmul(self, out: Lazy, x: Lazy, y: Lazy) -> None: ...

    # Control

    def require(self, ok: Lazy, fail: Callable[..., Any], message: str, values: Sequence[Lazy] = ()) -> None:
        """Unless all of `ok` holds, the program calls `fail(*values)`, which raises an error with this message."""

    def check_index(self, i: Lazy, size: int) -> None:
        """The program raises `IndexError` unless all of `i` can index an axis of this size."""

    def cond(self, p: Lazy, if_true: Any, if_false: Any, operands: Sequence[Lazy]) -> list[Lazy]:
        """The results of one of two `Graph`s."""

    def when(self, p: Lazy, taken: bool, operands: Sequence[Lazy] = ()) -> AbstractContextManager[list[Lazy]]:
        """A block that runs if `p == taken`. Use the operands that it gives, so that no work is hoisted out of it."""

    def loop(self, body: Any, fixed: Sequence[Lazy], init: Sequence[Lazy]) -> AbstractContextManager[Loop]:
        """A block that repeats. `body` is the `Graph` of a step, from `fixed` and a carry to the next carry."""

    def scan(self, body: Any, groups: Sequence[Sequence[Lazy]], length: int, reverse: bool) -> list[Lazy]:
        """Run `body` for `length` steps, and return the last carries followed by the sums.

        `groups` is `[consts, first carries, xs, ys]`, and the ys are arrays from `empty`, which it fills. `body` is a
        `Graph` from the consts, the carries and a row of each x to the next carries, a term of each sum and a row of
        each y.
        """


LoweringRule: TypeAlias = Callable[..., Lazy | Sequence[Lazy] | None]  # of the `Emitter` and the operands
