"""A program's entry point: a CPython built-in that checks the arguments and allocates the results in native code.

It takes the number of steps and then the inputs. Its `self` is a tuple that starts with a table of 64-bit words: the
program's address, the numbers of inputs and of arrays, and a row that describes each array.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from funcgrad.compiler.ir.arrays import AnyLength
from funcgrad.compiler.ir.llvm import BOOL, I32, I64, POINTER, Function, Value, Variable
from funcgrad.compiler.runtime import linker, recycling
from funcgrad.core.errors import ShapeError
from funcgrad.core.types import ArrayType

# Indices into NumPy's C API table, an array flag, and word offsets of an ndarray's fields. NumPy's ABI fixes them.
_FROM_ANY, _RETURN, _EMPTY, _C_CONTIGUOUS = 69, 76, 184, 1
_DATA, _RANK, _SHAPE = (object.__basicsize__ // 8 + i for i in range(3))
_FASTCALL = 0x80
_MAX_RANK = 64
_MAX_ON_STACK = 256  # with more arrays than this, the table of pointers to them goes on the heap


def _c_function(name: str, *types: Any) -> Any:
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


_capsule_pointer = _c_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_new_builtin = _c_function("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)


@linker.routine
def _enter() -> Function:
    f = Function(POINTER, POINTER, I64, returns=POINTER)
    owner, args, given = f.parameters
    api, null = linker.data(f, "numpy_api", _capsule_pointer(_multiarray_umath._ARRAY_API, None)), f.address(0)

    def python(name: str, *operands: Any) -> Value:
        return f.call(name, *operands, returns=POINTER)

    def numpy(place: int, *operands: Any) -> Value:
        return f.call(api.at(place, POINTER).load(POINTER), *operands, returns=POINTER)

    def word(pointer: Value, i: Any, dtype: np.dtype = I64) -> Value:
        return pointer.at(i, I64).load(dtype)

    def fail_if(condition: Value) -> None:
        with f.when(condition, rare=True):
            f.call("Py_DecRef", arrays)
            f.leave(null)

    def ask_python(i: Value) -> Value:
        pair = f.allocate(POINTER, 2)
        pair.store(number := python("PyLong_FromLongLong", i))
        pair.at(1, POINTER).store(word(args, 0, POINTER))
        result = python("PyObject_Vectorcall", python("PyTuple_GetItem", owner, 1), pair, 2, null)
        f.call("Py_DecRef", number)
        return result

    table = word(python("PyTuple_GetItem", owner, 0), _DATA, POINTER)
    inputs, count = word(table, 1), word(table, 2)
    steps = f.call("PyLong_AsLongLong", word(args, 0, POINTER), returns=I64)
    many, shape, zero = count > _MAX_ON_STACK, f.allocate(I64, _MAX_RANK), f.constant(0, I32)
    arrays = python("PyList_New", count + many.cast(I64))
    fail_if(arrays.is_null())
    # The program's table holds pointers to the step count, to each array's data and to the list `arrays`. The step
    # count itself is stored after them.
    room = Variable(f.allocate(POINTER, _MAX_ON_STACK + 3))
    with f.when(many, rare=True):
        heap = python("PyByteArray_FromStringAndSize", null, (count + 3) * 8)
        fail_if(heap.is_null())
        f.call("PyList_SetItem", arrays, count, heap, returns=I32)
        room.set(python("PyByteArray_AsString", heap))
    pointers = room.get()
    pointers.store(pointers.at(count + 2, I64))
    pointers.at(count + 1, POINTER).store(arrays)
    pointers.at(count + 2, I64).store(steps)
    row, array = Variable(table.at(3, I64)), Variable(null)
    with f.loop(0, count) as i:
        dtype, (size, rank, stacked) = word(row.get(), 0, POINTER), (word(row.get(), j) for j in (1, 2, 3))
        with f.loop(0, rank) as axis:
            shape.at(axis, I64).store(f.select(axis < stacked, steps, word(row.get(), axis + 4)))
        row.set(row.get().at(rank + 4, I64))
        usual = Variable(
            (i >= inputs) & (size * f.select(stacked > 0, f.least(steps, recycling.SMALL), 1) < recycling.SMALL)
        )
        with f.when(usual.get()):
            f.call("Py_IncRef", dtype)
            array.set(numpy(_EMPTY, rank.cast(I32), shape, dtype, zero))
        with f.when((i < inputs) & (i + 1 < given)):
            f.call("Py_IncRef", dtype)
            x = numpy(_FROM_ANY, word(args, i + 1, POINTER), dtype, zero, zero, f.constant(_C_CONTIGUOUS, I32), null)
            fail_if(x.is_null())
            usual.set(word(x, _RANK, I32).cast(I64).equals(rank))
            with f.loop(0, f.select(usual.get(), rank, 0)) as axis:
                usual.set(usual.get() & word(word(x, _SHAPE, POINTER), axis).equals(word(shape, axis)))
            array.set(x)
            with f.when(~usual.get(), rare=True):
                f.call("Py_DecRef", x)
        with f.when(~usual.get()):
            array.set(ask_python(i))
        fail_if(array.get().is_null())
        f.call("PyList_SetItem", arrays, i, array.get(), returns=I32)
        pointers.at(i + 1, POINTER).store(word(array.get(), _DATA, POINTER))
    fail_if(~f.call(word(table, 0, POINTER), python("PyTuple_GetItem", owner, 2), pointers, returns=BOOL))
    f.call("PyErr_Clear")  # under `scipy.special.errstate`, some of SciPy's C functions leave an exception behind
    with f.loop(inputs, count - 1) as i:  # a result with no axes becomes a scalar
        f.call("Py_IncRef", result := python("PyList_GetItem", arrays, i))
        f.call("PyList_SetItem", arrays, i, numpy(_RETURN, result), returns=I32)
    results = python("PyList_GetSlice", arrays, inputs, count - 1)
    f.call("Py_DecRef", arrays)
    f.leave(results)
    return f


def is_stacked(of: Any) -> bool:
    return bool(of.shape) and isinstance(of.shape[0], AnyLength)


def _row(of: ArrayType) -> list[int]:
    """An array's row in the table: dtype, size, rank, whether its first axis is the number of steps, and shape.

    The size is in bytes, per step if there is such an axis. It is capped at `recycling.SMALL`, the only size that it is
    compared with.
    """
    size = math.prod(of.shape[is_stacked(of) :]) * of.dtype.itemsize
    return [id(of.dtype), min(size, recycling.SMALL), len(of.shape), is_stacked(of), *of.shape]


def builtin(
    library: linker.Library, call_back: Callable[[int], None], inputs: Sequence[ArrayType], made: Sequence[ArrayType]
) -> Any:
    """A built-in `(steps, *inputs)` that allocates `made`, runs the program, and returns `made` without the arena."""
    types = [*inputs, *made]

    def unusual(i: int, steps: int) -> np.ndarray:
        """The slow path, called from native code: allocate a large result, or raise for an input of the wrong shape."""
        of = types[i].unstacked().stacked(steps) if is_stacked(types[i]) else types[i]
        if i < len(inputs):
            raise ShapeError(f"compiled code needs {of} for its argument {i}, and was given another shape.")
        return recycling.empty(of.shape, of.dtype)

    rows = (word for of in types for word in _row(of))
    table = np.array([library.addresses["run"], len(inputs), len(types), *rows], np.int64)
    name = ctypes.create_string_buffer(b"funcgrad_program")
    definition = np.array([ctypes.addressof(name), linker.address_of(_enter()), _FASTCALL, 0], np.int64)
    return _new_builtin(definition.ctypes.data, (table, unusual, call_back, library, name, definition), None)
