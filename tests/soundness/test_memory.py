"""What many calls leave behind, and the warning about a function that keeps compiling."""

import gc
import sys
import warnings
import weakref

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.compiler import program
from funcgrad.compiler.runtime import linker
from tests.soundness.workloads import WORKLOADS


@pytest.mark.parametrize("workload", WORKLOADS)
def test_calls_leave_no_objects_behind(workload):
    def blocks_after(calls):
        for _ in range(calls):
            workload(x)
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        gc.collect()
        return sys.getallocatedblocks()

    x = np.ones(3)
    assert min(np.diff([blocks_after(40) for _ in range(3)])) < 20


def test_an_engine_is_freed_with_its_last_library(monkeypatch):
    monkeypatch.setattr(linker, "_LIBRARIES_PER_ENGINE", 2)
    engines = []
    for size in range(71, 77):
        program.cache.cache_clear()
        gc.collect()
        assert fg.jit(lambda x: x + 7)(np.zeros(size)).tolist() == [7] * size
        engines.append(weakref.ref([*linker._loaded.values()][-1][2]))
    assert [engine() for engine in engines[1:4]] == [None] * 3


def test_a_cached_derivative_does_not_hold_the_trace_around_it():
    def f(x):
        held.append(weakref.ref(x.owner))
        return fg.scan(lambda c, _: (c * x - 5, None), x, length=2)[0]

    held = []
    assert fg.grad(f)(2.0) == 7
    gc.collect()
    assert held[0]() is None


@pytest.mark.parametrize("cause", ["new shapes", "static argument", "closure cell"])
def test_a_function_that_keeps_compiling_warns_once(cause):
    f = fg.jit(lambda x, n: x[0] * scale, static_argnums=1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for i in range(40):
            scale = i + 0.25 if "cell" in cause else 1.0
            line, out = sys._getframe().f_lineno, f(np.ones(1 + i * ("shape" in cause)), i * ("static" in cause))
            assert out == scale
    (warning,) = caught
    assert (warning.category, warning.filename, warning.lineno) == (RuntimeWarning, __file__, line)
    assert cause in str(warning.message)


def test_a_few_shapes_do_not_warn():
    f = fg.jit(lambda x: x[0])
    with warnings.catch_warnings(action="error"):
        for i in range(100):
            f(np.ones(1 + i % 5))
