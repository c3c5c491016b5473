"""Functions decorated by Numba, under `adapt`. Small stand-ins take the place of its classes."""

import math
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.adaptation import hooks
from funcgrad.errors import TracingError
from tests.existing_code.checks import assert_differentiates

X = np.array([0.7, -0.3, 0.4])
SCALE = 2.0


def compiled(function, *args):
    """As Numba's machine code: it takes no tracer, and its arrays are in memory of its own."""
    assert all(type(x) in (int, float, np.float64, np.ndarray) for x in args)
    result = function(*args)
    return np.ndarray(result.shape, float, bytearray(result.tobytes())) if type(result) is np.ndarray else result


class CPUDispatcher:
    __module__ = "numba.core.registry"

    def __init__(self, py_func, *signatures):
        self.py_func, self.nopython_signatures, self._can_compile = py_func, signatures, not signatures
        self.calls = 0

    def __call__(self, *args):
        self.calls += 1
        return compiled(self.py_func, *args)

    def __get__(self, instance, owner):
        return type(self.__call__)(self, instance)


class DUFunc:
    """It has the signatures of the ufunc `like`, if one is given."""

    __module__ = "numba.np.ufunc.dufunc"

    def __init__(self, py_func, like=None):
        self._dispatcher, self.ufunc, self._frozen = SimpleNamespace(py_func=py_func), like, like is not None
        self.nin, self.__name__ = py_func.__code__.co_argcount, py_func.__name__

    def __call__(self, *args):
        return 1.0 * compiled(np.vectorize(self._dispatcher.py_func, otypes=[float]), *args)


class prange:
    __module__ = "numba.misc.special"

    def __new__(cls, *args):
        return range(*args)


def declared(name, ndim=0):
    number = SimpleNamespace(name=name)
    return SimpleNamespace(name="array", ndim=ndim, dtype=number) if ndim else number


def signature(result, *args):
    return SimpleNamespace(return_type=result, args=args)


@pytest.fixture(autouse=True)
def numba_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", ModuleType("numba"))


@CPUDispatcher
def sines(x):
    total = 0.0
    for i in prange(len(x)):
        total += SCALE * math.sin(x[i])
    return total


@CPUDispatcher
def ones(n):
    return np.ones(n)


@CPUDispatcher
def fill(out, x):
    for i in prange(1, len(x)):
        out[i] = x[i] * x[i - 1]


@CPUDispatcher
def nested(x):
    out = ones(3)
    fill(out, x)
    return sines(out)


@DUFunc
def growth(u, rate):
    return SCALE * math.exp(rate * u)


@DUFunc
def ramp(u):
    return u * u if u > 0 else 0


def closes_over_a_tracer(x):
    first = x[0]
    return CPUDispatcher(lambda n: math.sin(first) * n)(2)


def writes_into_a_result(x):
    y = growth(np.arange(3.0), 0.5)
    y[0] = x[1]
    return y @ x


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "f",
    [
        sines,
        nested,
        closes_over_a_tracer,
        writes_into_a_result,
        lambda x: growth(x[0], 2),
        lambda x: growth(x, x[1]) @ X,
        lambda x: sum(map(sines, [x, 2 * x])),
    ],
)
def test_the_source_is_followed(f, transform):
    assert_differentiates(fg.adapt(f), f, X, transform)


def test_prange_is_range():
    assert hooks.resolve(prange) is hooks.resolve(range)


def test_a_decorated_method_is_followed():
    class Model:
        @CPUDispatcher
        def energy(self, k):
            return math.sin(self.position * k)

    def f(u):
        model = Model()
        model.position = u
        return model.energy(2)

    assert fg.grad(fg.adapt(f))(0.3) == pytest.approx(2 * math.cos(0.6))


def test_a_call_on_plain_values_runs_the_compiled_code():
    constant = CPUDispatcher(lambda n: n + 1)
    assert fg.grad(fg.adapt(lambda u: constant(2) * u))(1.0) == 3
    assert constant.calls == 1


@pytest.mark.parametrize("f", [sines, lambda x: nested(x), lambda x: growth(x, 1.0).sum()])
def test_jit_sees_a_change_of_the_sources_globals(f, monkeypatch):
    jitted = fg.jit(fg.adapt(f))
    before = jitted(X)
    monkeypatch.setitem(globals(), "SCALE", 6.0)
    assert jitted(X) == pytest.approx(3 * before)


def test_jit_does_not_watch_numbas_bookkeeping(capsys):
    @CPUDispatcher
    def f(x):
        print("traced")
        return x.sum()

    jitted = fg.jit(fg.adapt(f))
    jitted(X)
    capsys.readouterr()
    f.calls, f._can_compile = 5, 1
    jitted(X)
    assert not capsys.readouterr().out


def test_jit_traces_again_if_compiled_code_may_draw(capsys):
    noise = CPUDispatcher(lambda n: np.random.normal() if n else 1.0)
    outer = CPUDispatcher(lambda: noise(0))

    def f(u):
        print("traced")
        return u * outer()

    jitted = fg.jit(fg.adapt(f))
    for _ in range(3):
        jitted(1.0)
        assert "traced" in capsys.readouterr().out


def test_jit_sees_a_change_in_numbas_containers():
    memory = [1.0]
    typed = type("List", (), {"__module__": "numba.typed.typedlist", "__getitem__": lambda self, i: memory[i]})()
    jitted = fg.jit(fg.adapt(lambda u: u * typed[0]))
    assert jitted(2.0) == 2
    memory[0] = 3.0
    assert jitted(2.0) == 6


def test_a_signature_converts_the_arguments_and_the_result():
    tenths = CPUDispatcher(
        lambda u, n=10.9: u * n, signature(declared("int64"), declared("float64"), declared("int32"))
    )
    assert fg.value_and_grad(fg.adapt(lambda u: tenths(u) * u))(0.77) == (7 * 0.77, 7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_arrays_choose_among_the_signatures(dtype):
    signatures = [signature(declared(name), declared(name, 1), declared(name)) for name in ("float32", "float64")]
    f, x = CPUDispatcher(lambda x, c: x.sum() * c, *signatures), X.astype(dtype)
    value, slope = fg.jvp(fg.adapt(lambda x: f(x, np.float64(2))), (x,), (x,))
    assert value.dtype == dtype and slope == pytest.approx(1.6)


def test_a_vectorized_function_broadcasts():
    gradient = fg.grad(fg.adapt(lambda x: growth(x[:, None], [1.0, 2.0]).sum()))(X)
    np.testing.assert_allclose(gradient, SCALE * (np.exp(X) + 2 * np.exp(2 * X)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("start", [0, 1, 3])
def test_a_vectorized_function_branches_and_returns_floats_from_either_side(start):
    value, gradient = fg.value_and_grad(fg.adapt(lambda x: ramp(x[start:]).sum()))(X)
    positive = np.maximum(X, 0) * (np.arange(3) >= start)
    np.testing.assert_allclose([value, *gradient], [positive @ positive, *2 * positive])


@pytest.mark.parametrize("other", [2, 2.0, np.float32(2), np.float64(2), np.ones(3, int)])
@pytest.mark.parametrize("key", [0, slice(None)])
def test_a_vectorized_function_has_the_dtype_of_its_signature(other, key):
    f, x = DUFunc(lambda a, b: math.hypot(a, b), like=np.hypot), X.astype(np.float32)
    value, expected = fg.jvp(fg.adapt(lambda x: f(x[key], other)), (x,), (x,))[0], np.hypot(x[key], other)
    np.testing.assert_allclose(value, expected, rtol=1e-6, strict=True)


def test_a_vectorized_function_writes_into_out():
    def f(x):
        a, b = np.zeros(3), np.zeros(3)
        growth(x, 1.0, a)
        growth(x, 2.0, out=b)
        return a @ b

    assert_differentiates(fg.adapt(f), lambda x: SCALE**2 * np.exp(3 * x).sum(), X)


def test_other_options_of_a_ufunc_are_refused():
    with pytest.raises(TracingError, match="growth is not followed with the option where"):
        fg.grad(fg.adapt(lambda x: growth(x, 1.0, where=X > 0).sum()))(X)
