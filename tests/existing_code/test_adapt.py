"""`fg.adapt` on every kind of callable, and what it leaves as the user's own."""

import ast
import cmath
import dataclasses
import functools
import importlib.util
import linecache
import math
import traceback

import numpy as np
import pandas as pd
import pytest

import funcgrad as fg
from funcgrad.errors import ConversionError
from tests.existing_code.checks import assert_differentiates

X = np.array([0.7, 0.3, 0.4])
TABLE = np.arange(9.0).reshape(3, 3)
SCALE = 2.0


def sine(x, scale=1.0, *, shift=0.0):
    return scale * math.sin(x[0] + shift)


def doubling(f):
    @functools.wraps(f)
    def wrapper(*args):
        return 2 * math.exp(f(*args))

    return wrapper


class Base:
    def __init__(self, x=X):
        self.__offset = math.cos(x[1])

    def method(self, x):
        return sine(x) + self.__offset

    @classmethod
    def of_class(cls, x):
        return cls(x).method(x)

    @staticmethod
    def static(x):
        return sine(x)

    @fg.adapt
    def decorated(self, x):
        return sine(x)


class Derived(Base):
    def __call__(self, x):
        return math.exp(super().method(x))


def closure(scale):
    return lambda x: scale * sine(x)


def recursive(x, depth=2):
    return math.sin(recursive(x, depth - 1)) if depth else x[0]


def generator(x):
    yield from (math.exp(y) for y in x)


ON_ONE_LINE = lambda x: math.sin(x[0]), lambda x: math.cos(x[0])


@pytest.mark.parametrize(
    "f",
    [
        sine,
        *ON_ONE_LINE,
        closure(3.0),
        doubling(sine),
        functools.partial(sine, scale=2.0, shift=0.5),
        Base().method,
        Base().decorated,
        Base.of_class,
        Base.static,
        Derived(),
        recursive,
        fg.adapt(sine),
        lambda x: sum(generator(x)),
        lambda x: sum(map(math.exp, x)),
        lambda x: sum({i: math.exp(y) for i, y in enumerate(x)}.values()),
        lambda x: fg.vmap(lambda y: y * y)(x).sum() if type(x) is np.ndarray else 0.0,
    ],
)
@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["eager", "jit"])
def test_kinds_of_callable(f, transform):
    assert_differentiates(fg.adapt(f), f, X, transform)


def accumulate(x):
    total = 2 * TABLE[0]
    total += x
    counts = np.zeros(2)
    np.add.at(counts, [0, 1, 0], x)
    grid = TABLE.copy()
    grid[1][1:] *= counts
    return total @ grid @ x


@pytest.mark.parametrize(
    "f",
    [
        accumulate,
        lambda x: np.array([[x[0], 1], [x[1], x[2]]]).prod(),
        lambda x: np.asarray(x, dtype=float) @ x,
        lambda x: np.mean([x[0], x[1] ** 2]),
        lambda x: TABLE.dot(x).dot(x),
        lambda x: TABLE[x.argmin()] @ x + TABLE[1, x.argmax()] * x[0],
        lambda x: float(x[0]) * x[1].item() * x.item(2) * x[:1].item(),
        lambda x: sum(a * b for a, b in np.outer(x, x[:2]).tolist()),
        lambda x: np.float64(x[0]) * np.float64(x).sum(),
        lambda x: math.log(x[0], x[1]) + math.hypot(*x) + math.atan2(x[0], x[1]) + math.pow(x[0], x[2]),
        lambda x: math.fsum(x * x) + math.prod(x) + math.dist(x, [1, 2, 3]),
        lambda x: abs(cmath.exp(complex(x[0], x[1])) + cmath.rect(x[1], x[2])),
    ],
)
@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["eager", "jit"])
def test_idioms(f, transform):
    assert_differentiates(fg.adapt(f), f, X, transform)


ONE_ARGUMENT = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt fabs degrees radians erf erfc gamma lgamma"
TRIGONOMETRY = "sin cos tan sinh cosh tanh asin acos atan asinh atanh"


@pytest.mark.parametrize("name", f"{ONE_ARGUMENT} {TRIGONOMETRY}".split())
def test_math_functions(name):
    assert_differentiates(fg.adapt(getattr(math, name)), getattr(math, name), 0.4)


def test_math_keeps_its_errors_and_its_types():
    with pytest.raises(ValueError, match=r"math domain|expected a nonneg"):
        fg.grad(fg.adapt(lambda x: math.sqrt(x)))(-1.0)
    out, _ = fg.vjp(fg.adapt(lambda x: math.exp(x[0]) * x), X.astype(np.float32))
    assert out.dtype == np.float32


def test_a_distance_is_smooth_along_an_axis_and_never_overflows():
    distance = fg.adapt(lambda p: math.dist(p, (1, 1, 1)))
    np.testing.assert_allclose(fg.hessian(distance)(np.array([1.0, 1, 3])), np.diag([0.5, 0.5, 0]), atol=1e-15)
    np.testing.assert_allclose(fg.grad(distance)(np.array([3e200, 4e200, 1])), [0.6, 0.8, 0])


def test_compiled_libraries_get_real_arrays():
    def f(x):
        noise = np.empty(3)
        np.random.default_rng(0).standard_normal(out=noise)
        return x @ pd.DataFrame(np.eye(3)).to_numpy() @ noise

    assert_differentiates(fg.adapt(f), f, X)


def test_a_write_into_a_shared_plain_array_raises():
    def f(x):
        alias = TABLE
        alias[0] = x
        return TABLE.sum()

    with pytest.raises(ConversionError) as caught:
        fg.grad(fg.adapt(f))(X)
    assert ".copy()" in caught.value.__notes__[0]
    assert "alias[0] = x" in str(caught.value)


def test_transforms_that_it_calls_get_adapted_functions():
    assert fg.grad(fg.adapt(lambda x: fg.grad(sine)(x)[0]))(X)[0] == pytest.approx(-math.sin(X[0]))


def test_bodies_of_loops():
    def step(carry, i):
        return np.array([carry[1], math.sin(carry[0]) * TABLE[i, 1]]), None

    def looped(x):
        carry = x[:2]
        for i in range(3):
            carry, _ = step(carry, i)
        return carry.sum()

    def inside(x):
        return fg.fori_loop(0, 3, lambda i, c: np.array([c[1], math.sin(c[0]) * TABLE[i][1]]), x[:2]).sum()

    assert_differentiates(fg.adapt(lambda x: fg.scan(step, x[:2], np.arange(3))[0].sum()), looped, X)
    assert_differentiates(fg.adapt(inside), looped, X)


def test_globals_cells_and_defaults_stay_the_users_own(monkeypatch):
    calls, offset = 0, 1.0

    def f(x, power=1):
        nonlocal calls
        calls += 1
        return SCALE * math.pow(x + offset, power)

    slope = fg.jit(fg.grad(fg.adapt(f)))
    assert (slope(1.0), slope(1.0), calls) == (2, 2, 1)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert slope(1.0) == 3
    f.__defaults__ = (2,)
    assert slope(1.0) == pytest.approx(12)
    offset = 2.0
    assert slope(1.0) == pytest.approx(18)


def test_tracebacks_show_the_users_lines():
    def f(x):
        return [math.exp(x)][1]

    with pytest.raises(IndexError) as caught:
        fg.grad(fg.adapt(f))(1.0)
    last = traceback.extract_tb(caught.value.__traceback__)[-1]
    assert (last.filename, last.line) == (__file__, "return [math.exp(x)][1]")


def test_a_record_defined_inside_keeps_its_annotations():
    def f(x):
        @dataclasses.dataclass
        class Point:
            ys: "list[float]"
            weight: float = dataclasses.field(default=2.0)

        point = Point([math.exp(x)])
        return point.weight * point.ys[0]

    assert fg.grad(fg.adapt(f))(0.0) == 2


def test_a_notebook_cell(monkeypatch):
    source, name, cell = "import math\ndef f(x):\n    return math.exp(x)\n", "<cell 1>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(keepends=True), name))
    for statement in ast.parse(source).body:  # as IPython does
        exec(compile(ast.Module([statement], []), name, "exec"), cell)
    assert fg.grad(fg.adapt(cell["f"]))(0.0) == 1


def test_source_that_differs_from_the_running_code_is_not_used(tmp_path):
    path = tmp_path / "model.py"
    path.write_text("import math\nf = lambda x: 2 * x\ng = lambda x: math.exp(x)\n")
    spec = importlib.util.spec_from_file_location("model", path)
    model = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(model)
    path.write_text("import math\nf = lambda x: 3 * x\ng = lambda x: math.sin(x)\n")
    assert fg.grad(fg.adapt(model.f))(1.0) == 2
    with pytest.raises(ConversionError) as caught:
        fg.grad(fg.adapt(model.g))(1.0)
    assert "differs from the code that runs" in caught.value.__notes__[0]


def test_a_function_whose_asserts_pytest_rewrote_runs_as_it_is():
    def f(x):
        assert x > 0
        return x * x

    assert fg.grad(fg.adapt(f))(3.0) == 6


def test_a_refusal_in_the_callback_of_a_compiled_solver_names_the_solver():
    ndimage = pytest.importorskip("scipy.ndimage")
    with pytest.raises(fg.errors.TracingError, match=r"adapt cannot follow ndimage\.generic_filter") as refusal:
        fg.grad(fg.adapt(lambda a: ndimage.generic_filter(np.ones(3), lambda window: window[0] * a, 3)[0]))(4.0)
    assert "fg.adapt" not in refusal.value.args[0]
