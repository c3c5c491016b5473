"""Transformed functions, primitives, layers and optimisers in other processes."""

import copy
import functools
import inspect
import linecache
import multiprocessing
import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import erf

import funcgrad as fg
from funcgrad import nn, optim

X = np.array([0.5, -1.0, 2.0])
picklers = pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps], ids=["pickle", "cloudpickle"])


def cubes(x):
    return np.sum(x**3)


def filled(x):
    out = np.zeros(3)
    out[:] = x**3
    return out.sum()


@fg.grad
def slopes(x):
    return np.sum(x**3)


@fg.jit
@fg.grad
def compiled_slopes(x):
    return np.sum(x**3)


@fg.primitive
def pickled_cube(x):
    return np.asarray(x) ** 3


pickled_cube.defvjp(lambda g, out, x: 3 * g * x**2)


@fg.custom_vjp
def steep(x):
    return x


steep.defvjp(lambda x: (steep(x), None), lambda _, g: (7 * g,))


class Scaled:
    scale = 2.0

    @functools.partial(fg.grad, argnums=1)
    def slopes(self, x):
        return self.scale * np.sum(x**3)


@picklers
@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (fg.grad(cubes), 3 * X**2),
        (fg.value_and_grad(cubes, argnums=(0,)), [np.sum(X**3), *3 * X**2]),
        (fg.vmap(fg.grad(cubes)), 3 * X**2),
        (fg.jacfwd(np.sin, chunk_size=2), np.diag(np.cos(X))),
        (fg.jacrev(np.sin), np.diag(np.cos(X))),
        (fg.hessian(cubes), np.diag(6 * X)),
        (fg.grad(fg.checkpoint(cubes)), 3 * X**2),
        (fg.jit(fg.grad(cubes)), 3 * X**2),
        (fg.grad(fg.adapt(filled)), 3 * X**2),
        (fg.vmap(fg.grad(pickled_cube)), 3 * X**2),
        (fg.vmap(fg.grad(steep)), [7, 7, 7]),
        (Scaled().slopes, 6 * X**2),
    ],
)
def test_transformed_functions(f, expected, dumps):
    f(X)
    again = pickle.loads(dumps(f))
    assert_allclose(fg.tree.ravel(pickle.loads(dumps(again))(X))[0], np.ravel(expected))
    assert again.__name__ == f.__name__


@picklers
def test_what_a_module_holds_comes_back_as_itself(dumps):
    for f in (slopes, compiled_slopes, pickled_cube, steep, Scaled.slopes, *fg.registry.values()):
        if not getattr(f, "replaceable", False) or f is pickled_cube:
            assert pickle.loads(dumps(f)) is f


def test_a_transformed_function_still_acts_as_a_function():
    f = fg.grad(cubes)
    assert copy.copy(f) is copy.deepcopy(f) is f
    assert copy.deepcopy(pickled_cube) is fg.registry["pickled_cube"]
    assert inspect.signature(f) == inspect.signature(cubes)
    assert repr(f).startswith("<function cubes at")


@picklers
def test_layers(dumps):
    layer = nn.Linear(np.arange(6.0).reshape(2, 3), np.ones(2))
    free, frozen = pickle.loads(dumps([layer, nn.freeze(layer)]))
    assert_allclose([free(X), frozen(X)], [layer.w @ X + 1] * 2)
    gradients = fg.grad(lambda layers: sum(np.sum(layer(X)) for layer in layers))([free, frozen])
    assert_allclose([g.w for g in nn.unfreeze(gradients)], [[X, X], np.zeros((2, 3))])


@picklers
@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optim.sgd(0.1), -0.1 * X),
        (optim.sgd(optim.warmup(optim.cosine_decay(0.1, 10), 0), 0.9, nesterov=True), -0.19 * X),
        (optim.adamw(0.1, weight_decay=0.5), -0.1 * np.sign(X) - 0.05 * X),
        (optim.chain(optim.clip_by_global_norm(1.0), optim.sgd(1.0)), -X / np.linalg.norm(X)),
    ],
)
def test_optimisers(optimizer, expected, dumps):
    optimizer, state = pickle.loads(dumps(pickle.loads(dumps((optimizer, optimizer.init(X))))))
    assert_allclose([optimizer.update(X, s, X)[0] for s in (state, optimizer.init(X))], [expected] * 2, rtol=1e-6)


def test_errors_keep_their_source():
    with pytest.raises(fg.errors.ConversionError) as caught:
        fg.grad(lambda x: float(x))(1.0)
    again = pickle.loads(pickle.dumps(caught.value))
    assert (type(again), again.source, str(again)) == (caught.type, caught.value.source, str(caught.value))


# Everything here refers to itself or to a global, and `results` has each function's closed form.
CELL = """
import dataclasses, math
import numpy as np
import funcgrad as fg

SCALE = 2.0

@fg.primitive
def grow(x):
    return np.exp(np.asarray(x))
grow.defvjp(lambda g, out, x: g * grow(x))

@fg.custom_vjp
def steep(x):
    return x
steep.defvjp(lambda x: (steep(x), None), lambda _, g: (7 * g,))

@fg.custom_jvp
def flat(x):
    return x
flat.defjvp(lambda xs, ts: (flat(*xs), ts[0] / 4))

def helper(x):
    out = np.zeros(2)
    out[0] = math.sin(x)
    return out.sum()

@fg.adapt
def adapted(x, depth=1):
    return adapted(x, depth - 1) if depth else SCALE * helper(x)

@fg.jit
@fg.grad
def compiled(x):
    return SCALE * x**3

@dataclasses.dataclass
class Model:
    layer: fg.nn.Linear

    @fg.jit
    def __call__(self, x):
        return self.layer(x * np.ones(2)).sum()

model = Model(fg.nn.freeze(fg.nn.Linear(np.ones((3, 2)))))
functions = [compiled, *map(fg.grad, [grow, steep, flat, adapted, model]), fg.hessian(fg.checkpoint(grow))]
results = [6 * 0.5**2, np.exp(0.5), 7, 0.25, 2 * np.cos(0.5), 6, np.exp(0.5)]
"""


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().split()


def test_a_notebook_cell_in_a_fresh_process(monkeypatch):
    name, namespace = "<cell 1>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(CELL), None, CELL.splitlines(keepends=True), name))
    exec(compile(CELL, name, "exec"), namespace)
    fg.grad(lambda x: erf(x))(0.5)  # registers a primitive that is loaded late
    payload = cloudpickle.dumps([*namespace["functions"], fg.grad(fg.registry["special_erf"])])
    code = "import pickle, sys; print(*(f(0.5) for f in pickle.load(sys.stdin.buffer)))"
    expected = [*namespace["results"], 2 / np.sqrt(np.pi) * np.exp(-0.25)]
    assert_allclose(np.array(python("-c", code, input=payload), float), expected)


@pytest.mark.parametrize("pool", ["fork", "spawn", "loky"])
def test_a_script_with_a_pool_after_a_threaded_call(pool, tmp_path):
    if pool not in ("loky", *multiprocessing.get_all_start_methods()):
        pytest.skip(f"this platform cannot {pool}")
    main = """
        import joblib, multiprocessing, operator, sys, threading

        @fg.jit
        def large(x):
            return np.sum(np.full(1 << 20, 2.0) * x * np.arange(1.0 * (1 << 20)))

        if __name__ == "__main__":
            large(0.5), [f(0.5) for f in functions]
            assert threading.active_count() == 3
            calls = [(f, 0.5) for f in [*functions, large]]
            if sys.argv[1] == "loky":
                found = joblib.Parallel(2)(joblib.delayed(f)(x) for f, x in calls)
            else:
                with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
                    found = pool.starmap_async(operator.call, calls).get(200)
            np.testing.assert_allclose(found, [*results, 2**19 * (2**20 - 1)])
            print("agreed")
    """
    script = tmp_path / "script.py"
    script.write_text(CELL + textwrap.dedent(main))
    assert python(script, pool, env={**os.environ, "FUNCGRAD_NUM_THREADS": "3"}) == ["agreed"]


def test_functions_that_the_first_release_pickled():
    """Each is a transform of np.sum, and the file was written by commit 435272d."""
    saved = pickle.loads((Path(__file__).parent / "files" / "version_1.pickle").read_bytes())
    results = {name: f(np.array([1.0, 2.0])).tolist() for name, f in saved.items()}
    assert results == {"jit": 3, "checkpoint": 3, "vmap": [1, 2], "grad": [1, 1], "jacfwd": [1, 1], "stacked": [1, 1]}
