"""NumPy's default bit generator in native code, and the way to NumPy's own samplers, which draw from it.

Its state is the words of `ops/bit_generators.py`.
"""

import ctypes
import functools

import numpy as np

from funcgrad.compiler.ir.llvm import F64, POINTER, Function, Value
from funcgrad.compiler.runtime import linker

U32, U64 = np.dtype(np.uint32), np.dtype(np.uint64)
_WIDE = np.dtype("V16")  # an i128
_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645


def _shifted(x: Value, bits: int) -> Value:
    return x.function.pure(f"lshr {x}, {bits}", x.dtype)


def _word(x: Value) -> Value:
    return x.function.pure(f"trunc {x} to i64", U64)


def _joined(words: Value) -> Value:
    low, high = (words.function.pure(f"zext {words.at(i, U64).load(U64)} to i128", _WIDE) for i in range(2))
    return low | high << 64


def next_word(state: Value) -> Value:
    """Step the generator, and return its XSL-RR output."""
    new = _joined(state) * _MULTIPLIER + _joined(state.at(2, U64))
    low, high = _word(new), _word(_shifted(new, 64))
    state.store(low)
    state.at(1, U64).store(high)
    return state.function.intrinsic("fshr", low ^ high, low ^ high, _shifted(high, 58))


def next_double(state: Value) -> Value:
    return _shifted(next_word(state), 11).cast(np.int64).cast(F64) * 2.0**-53


@linker.routine
def _pcg64_word() -> Function:
    f = Function(POINTER, returns=U64)
    f.leave(next_word(f.parameters[0]))
    return f


@linker.routine
def _pcg64_half() -> Function:
    """A word gives two halves, and the state keeps the second."""
    f = Function(POINTER, returns=U32)
    (state,) = f.parameters
    has_spare, spare = state.at(4, U64), state.at(5, U64)
    with f.when(~has_spare.load(U64).equals(0)):
        has_spare.store(f.constant(0))
        f.leave(spare.load(U64).cast(U32))
    word = next_word(state)
    has_spare.store(f.constant(1))
    spare.store(_shifted(word, 32))
    f.leave(word.cast(U32))
    return f


@linker.routine
def _pcg64_double() -> Function:
    f = Function(POINTER, returns=F64)
    f.leave(next_double(f.parameters[0]))
    return f


def bitgen(state: Value) -> Value:
    """A `bitgen_t` of NumPy's C API for `state`, on the stack."""
    f = state.function
    record = f.allocate(POINTER, 5)
    routines = (linker.pointer_to(f, name()) for name in (_pcg64_word, _pcg64_half, _pcg64_double, _pcg64_word))
    for i, pointer in enumerate([state, *routines]):
        record.at(i, POINTER).store(pointer)
    return record


@functools.cache
def sampler(name: str) -> str | None:
    """The symbol of one of the C functions behind `Generator`, or None if this build of NumPy does not export it."""
    try:
        return linker.imported(ctypes.CDLL(np.random._generator.__file__), f"random_{name}")
    except (OSError, AttributeError):
        return None
