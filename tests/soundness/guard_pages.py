"""A pytest plugin that gives every argument, result and buffer of compiled code pages of its own.

An access out of bounds then crashes the process, and one of memory that was never written finds NaN.
Each piece of memory touches a forbidden page at one end, which FUNCGRAD_SEED helps to pick:

    pytest -p tests.soundness.guard_pages tests/compiler tests/test_recurrent.py
"""

import os
import random

import numpy as np

from funcgrad.compiler import program
from funcgrad.compiler.cpu import driver, entry
from funcgrad.compiler.ir.llvm import POINTER
from funcgrad.compiler.runtime import recycling
from funcgrad.compiler.scheduling import memory
from tests.compiler.native import fenced

_rng = random.Random(os.environ.get("FUNCGRAD_SEED", "0"))
_builtin = entry.builtin


def _guarded(x):
    return fenced(np.asarray(x), at_end=_rng.random() < 0.7)


def _empty(shape, dtype):
    return _guarded(np.full(shape, np.nan if dtype.kind == "f" else 99, dtype))


class _Driver(driver.Driver):
    def __init__(self, *args):
        self.pages = {}
        super().__init__(*args)
        self.callbacks.append(self.pages)  # which the program keeps alive

    def _strips(self, strips):
        self.tasks = strips.tasks
        super()._strips(strips)

    def _interruptible(self, strips):
        self.tasks = strips.tasks
        super()._interruptible(strips)

    def _start(self, buffer):
        if not buffer.is_temporary:
            return super()._start(buffer)
        per_strip = buffer in self._arena.strides
        if buffer not in self.pages:
            copies = [_empty(buffer.size, buffer.dtype) for _ in range(self.tasks if per_strip else 1)]
            self.pages[buffer] = np.array([x.ctypes.data for x in copies], np.uint64), copies
        table = self.f.address(self.pages[buffer][0].ctypes.data)
        return table.at(self._strip if per_strip else 0, POINTER).load(POINTER)


def _guarding_arguments(library, call_back, inputs, made):
    run = _builtin(library, call_back, inputs, made)
    return lambda steps, *args: run(steps, *map(_guarded, args))


def pytest_configure():
    recycling.SMALL, recycling.empty = 0, _empty  # so that every result is made in Python
    memory._STACK_BUFFERS, program.Driver, entry.builtin = 0, _Driver, _guarding_arguments
