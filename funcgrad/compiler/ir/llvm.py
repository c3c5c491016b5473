"""Writing LLVM functions as text, with Python's operators on typed values."""

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

BOOL, I32, I64, F32, F64 = map(np.dtype, (bool, np.int32, np.int64, np.float32, np.float64))
POINTER = np.dtype(object)
_PREDICATES = "lt", "le", "gt", "ge", "eq"


def is_native(dtype: np.dtype) -> bool:
    return dtype.isnative and (dtype.kind in "biu" or dtype in (F32, F64))


@functools.cache
def type_name(dtype: np.dtype, lanes: int = 1) -> str:
    names = {"b": "i1", "O": "ptr", "f": "float" if dtype.itemsize == 4 else "double"}
    name = names.get(dtype.kind) or f"i{8 * dtype.itemsize}"
    return name if lanes == 1 else f"<{lanes} x {name}>"


def _stored(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.uint8) if dtype == BOOL else dtype


def _number(number: Any, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", dtype.type(number)).hex()
    return str(bool(number)).lower() if dtype == BOOL else str(int(number))


def _arithmetic(on_floats: str | None, on_integers: str | None, on_bools: str | None = None, flip: bool = False) -> Any:
    def apply(self: "Value", other: Any) -> "Value":
        a, b = self.function.unify(other, self) if flip else self.function.unify(self, other)
        opcode = {"f": on_floats, "b": on_bools or on_integers}.get(a.dtype.kind, on_integers)
        return self.function.pure(f"{opcode} {a}, {b.name}", a.dtype, a.lanes)

    return apply


def _comparison(predicate: str) -> Any:
    def apply(self: "Value", other: Any) -> "Value":
        a, b = self.function.unify(self, other)
        sign = "" if predicate == "eq" else "s" if a.dtype.kind == "i" else "u"
        opcode = f"fcmp o{predicate}" if a.dtype.kind == "f" else f"icmp {sign}{predicate}"
        return self.function.pure(f"{opcode} {a}, {b.name}", BOOL, a.lanes)

    return apply


class Value:
    """An SSA value: a scalar or a vector. A scalar or Python number that is combined with a vector is splatted.

    Multiplies and adds are never contracted implicitly, so a value that two kernels compute has the same bits in both.
    """

    __slots__ = ("constant", "dtype", "function", "lanes", "name")
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

    def __init__(self, function: "Function", name: str, dtype: np.dtype, lanes: int = 1, constant: Any = None) -> None:
        self.function, self.name, self.dtype, self.lanes, self.constant = function, name, dtype, lanes, constant

    def __str__(self) -> str:
        return f"{type_name(self.dtype, self.lanes)} {self.name}"

    __add__ = __radd__ = _arithmetic("fadd", "add", "or")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul", "and")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", flip=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", None), _arithmetic("fdiv", None, flip=True)
    __floordiv__, __mod__ = _arithmetic(None, "udiv"), _arithmetic(None, "urem")  # unsigned: for loop counters
    __and__, __or__, __xor__ = _arithmetic(None, "and"), _arithmetic(None, "or"), _arithmetic(None, "xor")
    __lshift__, __rshift__ = _arithmetic(None, "shl"), _arithmetic(None, "ashr")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, _PREDICATES)

    def __neg__(self) -> "Value":
        return self.function.pure(f"fneg {self}", self.dtype, self.lanes) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        if self.dtype.kind == "f":
            return self.function.intrinsic("fabs", self)
        return self.function.select(self < 0, -self, self) if self.dtype.kind == "i" else self

    def like(self, number: Any) -> "Value":
        return self.function.constant(number, self.dtype)

    def cast(self, to: Any) -> "Value":
        old, new, f = self.dtype, np.dtype(to), self.function
        if new == old:
            return self
        if new == BOOL:
            return ~self.equals(0)
        if old.kind == "f" and new.kind == "f":
            opcode = "fpext" if new.itemsize > old.itemsize else "fptrunc"
        elif old.kind == "f":  # LLVM gives poison if out of range; freeze it, or a bounds check would be undefined
            wide = np.dtype(np.uint64) if new == np.uint64 else I64
            result = f.pure(
                f"fpto{'ui' if wide.kind == 'u' else 'si'} {self} to {type_name(wide, self.lanes)}", wide, self.lanes
            )
            return f.pure(f"freeze {result}", wide, self.lanes).cast(new)
        elif new.kind == "f":
            opcode = "sitofp" if old.kind == "i" else "uitofp"
        elif old != BOOL and new.itemsize <= old.itemsize:
            opcode = "trunc" if new.itemsize < old.itemsize else "bitcast"
        else:
            opcode = "sext" if old.kind == "i" else "zext"
        return f.pure(f"{opcode} {self} to {type_name(new, self.lanes)}", new, self.lanes)

    def bits(self, to: np.dtype) -> "Value":
        return self.function.pure(f"bitcast {self} to {type_name(to, self.lanes)}", to, self.lanes)

    def splat(self, lanes: int) -> "Value":
        f = self.function
        if lanes == self.lanes:
            return self
        if self.constant is not None:
            return Value(f, f"splat ({self})", self.dtype, lanes, self.constant)
        first = f.pure(f"insertelement {type_name(self.dtype, lanes)} poison, {self}, i32 0", self.dtype, lanes)
        return first.shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes that `order` selects, as in `shufflevector`: `other`'s lanes are numbered after this vector's."""
        if len(order) == 1:
            return self.lane(order[0])
        mask = self.function.vector(order, I32)
        second = other or f"{type_name(self.dtype, self.lanes)} poison"
        return self.function.pure(f"shufflevector {self}, {second}, {mask}", self.dtype, len(order))

    def lane(self, i: int) -> "Value":
        return self if self.lanes == 1 else self.function.pure(f"extractelement {self}, i32 {i}", self.dtype)

    def at(self, offset: Any, dtype: np.dtype) -> "Value":
        """This pointer plus `offset` entries of `dtype`."""
        if type(offset) is int and not offset:
            return self
        step = offset if isinstance(offset, Value) else f"i64 {offset}"
        return self.function.pure(f"getelementptr {type_name(_stored(dtype))}, {self}, {step}", POINTER)

    def is_null(self) -> "Value":
        return self.function.pure(f"icmp eq {self}, null", BOOL)

    def load(self, dtype: np.dtype, lanes: int = 1) -> "Value":
        kind = _stored(dtype)
        return self.function.effect(f"load {type_name(kind, lanes)}, {self}, align 1", kind, lanes).cast(dtype)

    def store(self, value: "Value") -> None:
        self.function.line(f"store {value.cast(_stored(value.dtype))}, {self}, align 1")


class Variable:
    """A mutable variable. It is emitted as a stack slot, which LLVM promotes to a register."""

    def __init__(self, first: Value) -> None:
        self.dtype, self.lanes = first.dtype, first.lanes
        self.pointer = first.function.allocate(self.dtype, self.lanes, vector=True)
        self.set(first)

    def get(self) -> Value:
        return self.pointer.load(self.dtype, self.lanes)

    def set(self, value: Value) -> None:
        self.pointer.store(value.splat(self.lanes))


class Function:
    """An LLVM function under construction. A pure instruction reuses an identical one that dominates it (CSE)."""

    def __init__(self, *parameters: np.dtype, returns: np.dtype | None = None) -> None:
        self.parameters = [Value(self, f"%a{i}", dtype) for i, dtype in enumerate(parameters)]
        self.returns = returns
        self.lines: list[str] = []
        self.slots: list[str] = []
        self.callees: dict[str, str] = {}  # name -> declaration
        self.known: dict[str, Value] = {}
        self.labels = 0

    def text(self, name: str) -> str:
        returns = "void" if self.returns is None else type_name(self.returns)
        end = "ret void" if self.returns is None else "unreachable"
        header = f"define {returns} @{name}({', '.join(map(str, self.parameters))}) #0 {{"
        return "\n".join([header, *self.slots, *self.lines, end, "}"])

    def line(self, text: str) -> None:
        self.lines.append(text)

    def effect(self, text: str, dtype: np.dtype, lanes: int = 1) -> Value:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return Value(self, name, dtype, lanes)

    def pure(self, text: str, dtype: np.dtype, lanes: int = 1) -> Value:
        value = self.known.get(text)
        if value is None:
            value = self.known[text] = self.effect(text, dtype, lanes)
        return value if value.dtype == dtype else Value(self, value.name, dtype, lanes)  # LLVM has no signedness

    def constant(self, number: Any, dtype: np.dtype = I64) -> Value:
        return Value(self, _number(number, dtype), dtype, 1, number)

    def vector(self, numbers: Sequence[Any], dtype: np.dtype) -> Value:
        entries = ", ".join(f"{type_name(dtype)} {_number(number, dtype)}" for number in numbers)
        return Value(self, f"<{entries}>", dtype, len(numbers))

    def address(self, address: int) -> Value:
        return Value(self, f"inttoptr (i64 {address} to ptr)" if address else "null", POINTER)

    def integer(self, x: Any) -> Value:
        return x if isinstance(x, Value) else self.constant(x)

    def unify(self, *operands: Any) -> list[Value]:
        dtype = next(x.dtype for x in operands if isinstance(x, Value))
        values = [x if isinstance(x, Value) else self.constant(x, dtype) for x in operands]
        lanes = max(x.lanes for x in values)
        return [x.splat(lanes) for x in values]

    def select(self, condition: Value, a: Any, b: Any) -> Value:
        condition, a, b = self.unify(condition, *self.unify(a, b))
        return self.pure(f"select {condition}, {a}, {b}", a.dtype, a.lanes)

    def least(self, a: Any, b: Any) -> Value:
        a, b = self.integer(a), self.integer(b)
        return self.select(a < b, a, b)

    def assemble(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        vector = Value(self, "poison", scalars[0].dtype, len(scalars))
        for i, scalar in enumerate(scalars):
            vector = self.pure(f"insertelement {vector}, {scalar}, i32 {i}", vector.dtype, vector.lanes)
        return vector

    def allocate(self, dtype: np.dtype, count: int, vector: bool = False) -> Value:
        name, kind = f"%s{len(self.slots)}", _stored(dtype)
        self.slots.append(f"{name} = alloca {type_name(kind, count) if vector else f'[{count} x {type_name(kind)}]'}")
        return Value(self, name, POINTER)

    def load_first(self, table: Value, i: int) -> Value:
        """Load pointer `i` from the parameter `table` in the entry block, so that the load is outside every loop."""
        name = f"%s{len(self.slots)}"
        self.slots.append(f"{name}.at = getelementptr ptr, {table}, i64 {i}\n{name} = load ptr, ptr {name}.at, align 1")
        return Value(self, name, POINTER)

    def call(
        self, callee: "str | Value", *args: Any, returns: np.dtype | None = None, lanes: int = 1, pure: bool = False
    ) -> Any:
        values, result = [*map(self.integer, args)], "void" if returns is None else type_name(returns, lanes)
        if isinstance(callee, str):
            types = ", ".join(type_name(x.dtype, x.lanes) for x in values)
            self.callees[callee] = f"declare {result} @{callee}({types})"
        text = (
            f"call {result} {f'@{callee}' if isinstance(callee, str) else callee.name}({', '.join(map(str, values))})"
        )
        return self.line(text) if returns is None else (self.pure if pure else self.effect)(text, returns, lanes)

    def intrinsic(self, name: str, *operands: Any) -> Value:
        values = self.unify(*operands)
        dtype, lanes = values[0].dtype, values[0].lanes
        return self.call(f"llvm.{name}.{mangled(dtype, lanes)}", *values, returns=dtype, lanes=lanes, pure=True)

    def label(self) -> str:
        self.labels += 1
        return f"b{self.labels}"

    def branch_unless(self, condition: Value, target: str, rare: bool = False) -> None:
        """Fall through if `condition` holds, or else jump to `target`. `rare` marks falling through as unlikely."""
        here = self.label()
        self.line(f"br {condition}, label %{here}, label %{target}{', !prof !0' if rare else ''}\n{here}:")

    def leave(self, value: Value | None = None) -> None:
        self.line(f"ret {value or 'void'}\n{self.label()}:")

    def _forget(self, count: int) -> None:
        """Keep only the first pure instructions, since the others do not dominate what follows."""
        while len(self.known) > count:
            self.known.popitem()

    @contextmanager
    def when(self, condition: Value, rare: bool = False) -> Iterator[Callable[[], None]]:
        """A block that runs if `condition` holds. It yields a function that begins the `else` part."""
        ends, count = [self.label()], len(self.known)

        def otherwise() -> None:
            ends.append(self.label())
            self.line(f"br label %{ends[1]}\n{ends[0]}:")
            self._forget(count)

        self.branch_unless(condition, ends[0], rare)
        yield otherwise
        self._forget(count)
        self.line(f"br label %{ends[-1]}\n{ends[-1]}:")

    @contextmanager
    def discarded(self) -> Iterator[None]:
        """A block whose code is thrown away."""
        lines, slots, count = len(self.lines), len(self.slots), len(self.known)
        yield
        del self.lines[lines:], self.slots[slots:]
        self._forget(count)

    @contextmanager
    def forever(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. It yields `stop_unless(condition)`, which emits a conditional exit."""
        head, end, count = self.label(), self.label(), len(self.known)
        self.line(f"br label %{head}\n{head}:")
        yield lambda condition: self.branch_unless(condition, end)
        self._forget(count)
        self.line(f"br label %{head}\n{end}:")

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        start, stop = self.integer(start), self.integer(stop)
        counter = Variable(start)
        with self.when(start < stop), self.forever() as stop_unless:
            i = counter.get()
            yield i
            counter.set(i + step)
            stop_unless(i + step < stop)


def mangled(dtype: np.dtype, lanes: int) -> str:
    """A type as the names of LLVM's intrinsics spell it."""
    name = "i1" if dtype == BOOL else f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    return name if lanes == 1 else f"v{lanes}{name}"
