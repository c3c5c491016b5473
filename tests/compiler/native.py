"""Running a flat function as native code, and the targets to run it for."""

import ctypes
import mmap
import os

import numpy as np

from funcgrad.compiler.ir import host
from funcgrad.compiler.program import compile_program
from funcgrad.core.types import type_of
from funcgrad.transforms.staging import derive

# LLVM splits vectors that are wider than the host's, so every host can run all of these.
TARGETS = [host.Target(16, 16, 1), host.Target(32, 16, 2), host.Target(64, 32, 3)]


def natively(f, *args, target=None):
    graph = derive(f, [type_of(np.asarray(x)) for x in args])
    return compile_program(lambda e, *inputs: e.inline(graph, inputs), graph.in_types, target or host.current())(
        0, *args
    )


def fenced(x, at_end):
    """A copy of `x` that ends or starts at a page whose use crashes."""
    if os.name != "posix":
        return x
    page, room = mmap.PAGESIZE, -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page), 0) == 0
    out = memory[page + (room - x.nbytes if at_end else 0) :][: x.nbytes].view(x.dtype).reshape(x.shape)
    out[...] = x
    return out


def assert_same(got, want, digits=None):
    """Equal in shape, dtype and special values, and close relative to the largest entry."""
    for a, b in zip(got, want, strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if b.dtype.kind not in "fc":
            np.testing.assert_array_equal(a, b)
            continue
        tolerance = 10.0 ** -(digits or np.finfo(b.dtype).precision - 3)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * np.abs(b[np.isfinite(b)]).max(initial=1))
