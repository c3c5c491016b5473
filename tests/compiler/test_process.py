"""Compiled code and its process: signals, threads, forks, exit, freed code and the bounds of memory."""

import gc
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from native import assert_same

import funcgrad as fg
from funcgrad.compiler import program
from funcgrad.compiler.ir import host
from funcgrad.compiler.runtime import linker

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, timers and mprotect")


def run(code, threads="3"):
    """In a process of its own, which must exit cleanly."""
    script = "import os, signal, threading, numpy as np, funcgrad as fg\n" + textwrap.dedent(code)
    env = {**os.environ, "FUNCGRAD_NUM_THREADS": threads}
    done = subprocess.run(
        [sys.executable, "-c", script], env=env, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@posix
def test_ctrl_c_stops_a_loop():
    code = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        inner = lambda i, x: fg.fori_loop(0, 3, lambda j, x: np.cos(x), x)
        for body, x in (lambda i, x: np.cos(x), 1.0), (inner, np.ones(3)), (lambda i, x: np.tanh(x @ x), np.eye(150)):
            f = fg.jit(lambda x, n: fg.fori_loop(0, n, body, x))
            before = f(x, 2)
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            try:
                f(x, 2**62)
            except KeyboardInterrupt:
                print(np.array_equal(f(x, 2), before))
    """
    assert run(code) == ["True"] * 3


@posix
def test_ctrl_c_stops_an_endless_while_and_a_batch_of_them(tmp_path):
    (tmp_path / "endless.py").write_text("def spin(x):\n    while x > 0:\n        x = 1 / x\n    return x\n")
    code = f"""
        import runpy
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        spin = fg.adapt(runpy.run_path({str(tmp_path / "endless.py")!r})["spin"])
        for f, x in (fg.jit(spin), 2.0), (fg.jit(fg.grad(spin)), 2.0), (fg.jit(fg.vmap(spin)), np.arange(4.0)):
            before = f(-x)
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            try:
                f(x)
            except KeyboardInterrupt:
                print(np.array_equal(f(-x), before))
    """
    assert run(code) == ["True"] * 3


@posix
def test_ctrl_c_stops_a_scan_that_runs_in_strips():
    code = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        w = np.eye(32)
        for step in (lambda h, _: (np.tanh(h @ w), None)), (lambda h, _: (np.arctan(h), None)):
            before = fg.scan(step, np.ones((64, 32)), length=2)[0]
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            try:
                fg.scan(step, np.ones((64, 32)), length=2**62)
            except KeyboardInterrupt:
                print(np.array_equal(fg.scan(step, np.ones((64, 32)), length=2)[0], before))
    """
    assert run(code) == ["True"] * 2


@posix
def test_workers_in_a_forked_child_and_at_exit():
    code = """
        f, x = fg.jit(lambda x: np.sum(x * x)), np.ones(1 << 20)
        print(f(x), threading.active_count(), flush=True)
        if not os.fork():
            print(f(x), fg.jit(lambda x: np.sum(x + x))(x), flush=True)
            os._exit(0)
        os.wait()
        endless = fg.jit(lambda x, n: fg.fori_loop(0, n, lambda i, x: np.cos(x), x))
        endless(x, 1)
        thread = threading.Thread(target=endless, args=(x, 2**62), daemon=True)
        thread.start()
        import sys, time
        while sys._current_frames()[thread.ident].f_globals["__name__"] != "funcgrad.control.backend":
            time.sleep(0.01)  # until it is in native code: a C++ extension aborts if Python exits under it
        class SlowExit:  # so that the loop asks for the GIL while Python is finalising
            def __del__(self, sleep=time.sleep):
                sleep(0.5)
        slow = SlowExit()
        f(x)
    """
    assert run(code) == ["1048576.0", "3", "1048576.0", "2097152.0"]


def test_bad_thread_count():
    with pytest.raises(AssertionError, match="FUNCGRAD_NUM_THREADS is 'many'"):
        run("fg.jit(np.sin)(1.0)", threads="many")


def test_threads_call_at_once():
    def f(x):
        return [np.tanh(x @ x.T).sum(0), np.cumsum(x, 0)]

    def call(i):
        x = np.random.default_rng(i).normal(size=(150 + i % 2, 90))
        with host.targeting(threads=3):
            assert_same(compiled(x), f(x))

    compiled = fg.jit(f)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(40)))


def test_dropped_code_is_freed():
    def libraries():
        program.cache.cache_clear()
        gc.collect()
        return {key for key, library in linker._libraries.items() if library()}

    f = fg.jit(lambda x: x * x + 13)
    f(np.ones(5))
    before = libraries()
    g = fg.jit(lambda x: x * x + 14)
    g(np.ones(5))
    assert len(libraries() - before) == 1
    del g
    assert libraries() == before
    fg.jit(lambda x: x * x + 15)(np.ones(5))
    assert len(linker._loaded) == len(before) + 1
    assert f(np.ones(5)).tolist() == [14] * 5


def test_a_function_keeps_a_bounded_number_of_traces():
    traces = []
    f = fg.jit(lambda x, n: (traces.append(n), x)[1], static_argnums=1)
    with pytest.warns(RuntimeWarning, match="keeps compiling"):
        for n in (*range(65), 64, 1, 0):
            f(1.0, n)
    assert traces == [*range(65), 0]
