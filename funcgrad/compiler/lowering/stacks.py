"""Lowering the stacks of residuals. Their memory is described in a table, which is the program's last input."""

from typing import Any, NamedTuple

import numpy as np

from funcgrad.compiler.complexes.splitting import real_types
from funcgrad.compiler.ir.arrays import Buffer, Constant, Lazy, View, c_strides, size_of
from funcgrad.compiler.ir.llvm import BOOL, I64
from funcgrad.compiler.ir.plan import Native, When
from funcgrad.compiler.loops.stacks import Stack
from funcgrad.compiler.lowering.loops import Loops, less, plus
from funcgrad.compiler.runtime import stack_memory
from funcgrad.core.types import ArrayType

_WORD = ArrayType((), I64)


class _Open(NamedTuple):
    slot: View  # in the table: the addresses of the memory's start and end
    top: View
    end: View


def _record_size(stack: Stack) -> int:
    return sum(size_of(of) * of.dtype.itemsize for of in stack.record)


def _grow(f: Any, task: Any, pointers: Any, scalars: Any) -> None:
    f.call(stack_memory.grow(), *pointers, *scalars)


class Stacks(Loops):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.table = Buffer(I64, stack_memory.HEADER, 0)
        self._open: dict[Stack, _Open] = {}

    def open_stack(self, stack: Stack) -> None:
        copies, width = self.strip_count, stack_memory.SLOT
        slots = View(self.table, (copies, width), c_strides((copies, width)), self.table.size)
        self.table.size += copies * width
        slot = self.row(slots, self.strip or Constant.of(0, I64))
        self._open[stack] = _Open(slot, self.copy(self.index(slot, (0,))), self.copy(self.index(slot, (1,))))

    def _fields(self, stack: Stack, address: View) -> list[View]:
        start, fields = Buffer(np.dtype(np.uint8), _record_size(stack), self.depth, address=address), []
        start.written, offset = address.after, 0
        for of in real_types(stack.record):
            field = Buffer(
                of.dtype, size_of(of), self.depth, alias_of=View(start, (), (), offset), written=start.written
            )
            fields.append(View(field, of.shape, c_strides(of.shape)))
            offset += size_of(of) * of.dtype.itemsize
        return fields

    def push(self, stack: Stack, *values: Lazy) -> None:
        slot, top, end = self._open[stack]
        size, header = Constant.of(_record_size(stack), I64), View(self.table, (), ())
        full = self.copy(self.map(less, BOOL, self.alias(end), self.map(plus, I64, self.alias(top), size)))
        with self.nested(lambda body: When(full, body, rare=True)):
            self.append(Native(_grow, [slot, header], [top, size], 1, 1, "growing a stack", tiny=True))
            moved = self.alias(slot)
            self.raise_if(self.map(less, BOOL, self.index(moved, (2,)), size), MemoryError, stack_memory.EXHAUSTED)
            self.store(top, self.index(moved, (2,)))
            self.store(end, self.index(moved, (1,)))
        address = self.copy(self.alias(top))
        self.barrier()
        for field, value in zip(self._fields(stack, address), values, strict=True):
            self.store(field, value)
        self.store(top, self.map(plus, I64, address, size))

    def pop(self, stack: Stack) -> list[View]:
        top = self._open[stack].top
        address = self.copy(self.map(plus, I64, self.alias(top), Constant.of(-_record_size(stack), I64)))
        self.barrier()
        self.store(top, address)
        return self._fields(stack, address)
