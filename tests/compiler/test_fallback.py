"""When native code cannot be made, the interpreter runs the program."""

import signal
import subprocess
import sys
import warnings

import llvmlite.binding as llvm
import numpy as np
import pytest
from numpy.testing import assert_allclose

import funcgrad as fg
from funcgrad import compiler
from funcgrad.compiler import fallback, program
from funcgrad.compiler.runtime import linker
from funcgrad.errors import CompileWarning

X = np.array([0.5, -1.0, 2.0])
STAGES = {"lowering": (program, "share"), "emitting": (linker, "_emit"), "linking": (llvm.JITLibraryBuilder, "link")}


@pytest.fixture
def fail(monkeypatch):
    """`fail(stage, error)` makes that stage raise, and returns a list that grows at each attempt."""
    monkeypatch.setattr(compiler, "_failed", set())
    monkeypatch.setattr(fallback, "_reported", set())
    monkeypatch.setattr(linker, "xxh3_128_digest", lambda text: object())  # so that no earlier code is reused
    program.cache.cache_clear()

    def install(stage, error):
        def broken(*args):
            attempts.append(args)
            raise error

        attempts = []
        monkeypatch.setattr(*STAGES[stage], broken)
        return attempts

    return install


def product(x):
    return fg.scan(lambda total, entry: (total * entry, None), 1.0, x)[0]


@pytest.mark.parametrize("stage", STAGES)
def test_programs_still_run_with_one_warning_and_one_attempt(fail, stage):
    attempts, f = fail(stage, RuntimeError("no executable memory")), fg.jit(lambda x: np.sin(x) @ x)
    with pytest.warns(CompileWarning, match="RuntimeError: no executable memory") as caught:
        for _ in range(2):
            attempts.clear()
            assert_allclose(f(X), np.sin(X) @ X)
            assert_allclose(fg.grad(product)(X), X.prod() / X)
    assert [warning.filename for warning in caught] == [__file__]
    assert not attempts


def test_a_missing_symbol_spoils_no_other_program(fail, monkeypatch):
    emit = linker._emit
    monkeypatch.setattr(linker, "_emit", lambda text: emit(text.replace("@cbrt(", "@no_such_function(")))
    with pytest.warns(CompileWarning):
        assert_allclose(fg.jit(np.cbrt)(X), np.cbrt(X))
    assert_allclose(fg.jit(np.arctan)(X), np.arctan(X))
    assert len(compiler._failed) == 1


def test_the_programs_own_error_comes_from_the_interpreter(fail):
    fail("linking", RuntimeError())
    with pytest.warns(CompileWarning), pytest.raises(IndexError, match="index 3 is out of bounds"):
        fg.jit(lambda x, i: x[i])(X, 3)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_what_is_no_fault_of_the_compiler_comes_through(fail, error):
    fail("linking", error())
    with pytest.raises(error):
        fg.jit(np.sin)(X)
    assert not compiler._failed


def test_a_signal_handlers_error_comes_through(fail, monkeypatch):
    def time_out(number, frame):
        raise RuntimeError("time is up")

    monkeypatch.setattr(program, "share", lambda statements: signal.raise_signal(signal.SIGTERM))
    before = signal.signal(signal.SIGTERM, time_out)
    try:
        with pytest.raises(RuntimeError, match=r"^time is up"):
            fg.jit(np.sin)(X)
    finally:
        signal.signal(signal.SIGTERM, before)


def test_as_an_error_the_warning_stops_every_call(fail):
    fail("linking", RuntimeError())
    for _ in range(2):
        with warnings.catch_warnings(action="error"), pytest.raises(CompileWarning):
            fg.jit(np.sin)(X)


def test_without_llvmlite():
    code = "import sys; sys.modules['llvmlite'] = None; import funcgrad as fg; print(fg.jit(lambda x: x * x)(3.0))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["9.0"]
    assert done.stderr.count("CompileWarning") == 1
