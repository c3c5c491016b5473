"""Calls of every kind of transform. Each returns its result and, from plain NumPy, what that should be."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import funcgrad as fg

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, timers or mprotect")


def in_own_process(code):
    """What some code prints. Its process must exit cleanly."""
    script = "import os, signal, sys, threading, numpy as np, funcgrad as fg\n" + textwrap.dedent(code)
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@fg.custom_vjp
def steep(x):
    return np.sin(x)


steep.defvjp(lambda x: (steep(x), x), lambda x, g: (3 * np.cos(x) * g,))


@fg.primitive
def opaque_cube(x):
    return np.asarray(x) ** 3


opaque_cube.defvjp(lambda g, out, x: 3 * g * x**2)


def sines(x):
    return np.sum(np.sin(x) * x)


def horner(x):
    return np.sum(fg.scan(lambda c, k: (c * x + k, None), np.zeros_like(x), np.array([1.0, 2.0, 3.0]))[0])


shared = fg.jit(fg.grad(sines))
outer_product = fg.jit(lambda x: np.ones((20_000, 1)) * x)  # large enough to be recycled


def gradient(x):
    return fg.grad(sines)(x), np.cos(x) * x + np.sin(x)


def nested(x):
    return fg.vmap(lambda t: fg.jvp(fg.grad(np.sin), (t,), (t,))[1])(x), -np.sin(x) * x


def compiled(x):
    return shared(x), np.cos(x) * x + np.sin(x)


def through_jit(x):
    return fg.grad(fg.jit(sines))(x), np.cos(x) * x + np.sin(x)


def scanned(x):
    return fg.grad(horner)(x), 2 * x + 2


def branched(x):
    return fg.vmap(fg.grad(lambda t: fg.cond(t > 0, np.square, np.negative, t)))(x), np.where(x > 0, 2 * x, -1)


def own_rules(x):
    return fg.jit(fg.grad(lambda x: np.sum(steep(x) + opaque_cube(x))))(x), 3 * np.cos(x) + 3 * x**2


def recycled(x):
    first, second = outer_product(x), outer_product(-x)
    return first[-1] - second[0], 2 * x


def filled(x):
    def f(x):
        out = np.zeros_like(x, shape=600)  # large enough to be written in place
        out[: len(x)] = x
        out[: len(x)] *= x
        return out.sum()

    return fg.grad(f)(x), 2 * x


def cell(x):
    def last(xs):
        return fg.nn.RNN(np.eye(1), np.zeros((1, 1)), np.zeros(1))(xs[:, None])[0].sum()

    return fg.grad(last)(x), 1 - np.tanh(x) ** 2


WORKLOADS = [gradient, nested, compiled, through_jit, scanned, branched, own_rules, recycled, filled, cell]


def check(workload, x):
    np.testing.assert_allclose(*workload(x), rtol=1e-11, atol=1e-13)
