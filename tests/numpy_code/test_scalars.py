"""The quick path for scalars and entries, against plain NumPy, finite differences and the general path."""

import itertools
import math
import operator
import os
import random
import tracemalloc
import warnings

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.core.nans import explaining
from funcgrad.core.scopes import Setting
from funcgrad.errors import EscapedTracerError, NaNError, TracingError
from funcgrad.transforms.tape import Tape

X = np.array([[0.3, 1.7, -0.6], [2.2, -1.1, 0.8], [0.9, 0.4, 1.3]])


def differences(f, x, step=1e-6):
    steps = step * np.eye(x.size).reshape(-1, *x.shape)
    slopes = np.array([(f(x + h) - f(x - h)) / (2 * step) for h in steps])
    return slopes.reshape(x.shape + slopes.shape[1:])


def from_the_end(x):
    x[-1, -2] = x[-3, 0] * x[1, -1]
    x[np.int64(0), np.int32(-1)] /= x[2, 1] ** 3
    return np.sum(x**2)


def with_integers(x):
    x[0, 0], x[1, 1], x[2, 2] = 3, np.int64(2), True
    return (2 - x[0, 1]) ** 2 * x[0, 0] + np.int64(3) / x[1, 0] + x[1, 2] % 0.3 + x[2, 0] // 0.4 + 2 ** x[2, 1]


def through_views(x):
    row, column, flipped, turned = x[1], x[:, 1], x[::-1][1:], x.T
    row[1] = column[0] * row[2]
    column[2] *= row[1]
    flipped[0][-1] = column[2] * flipped[1, 0]
    turned[0, 2] = row[2] ** 2
    x[0][0] = 0.5
    return np.sum(np.sin(x)) + row[2] * column[1] * flipped[1, 0]


def beside_aliases_and_copies(x):
    y = x * x
    alias, before, entry, product = y, y.copy(), y[0, 0], y * x
    for i in range(3):
        alias[i, 0] = y[i, 1] * before[i - 1, 0] * entry
    return np.sum(y * before) + np.sum(product) + before[1, 0]


def in_fortran_order(x):
    y = np.asfortranarray(x * 2)
    kept = y.copy("K")
    y[0, 1] = x[1, 1] ** 2
    y.T.reshape(-1)[1] = x[2, 2] ** 2  # a view only if the write has kept the order
    return np.sum(y * kept)


def into_new_arrays(x):
    y, counts = np.zeros((2, 3)), np.zeros((2, 2), int)
    row = y[0]
    y[1, 2], counts[0, 1] = 4, 2.7
    row[1] = y[1, 2] * counts[0, 1]
    y[0, 0] = x[0, 0] * row[1]
    row[2] = row[0] * x[counts[0, 1], 0]
    return np.sum(y**2)


def over_nans(x):
    y = np.zeros(3)
    with np.errstate(invalid="ignore"):
        roots = np.sqrt(x)
        y[0], y[1], y[2] = map(np.log, x[0])
    y[2], roots[0, 2], roots[1][1] = x[1, 0] ** 2, 0.0, x[0, 0]
    return np.sum(y) + np.sum(roots)


def with_a_zero_dose(x):
    return sum(np.sqrt(dose / x[0, 1]) + math.sqrt(x[1, 0] * dose) for dose in (0.0, 2.0))


def with_python_functions(x):
    a, b = math.exp(x[0, 0]), float(x[0, 1])
    c = max(a, b, 0.0) * min(x[1, 1], -a) + abs(x[0, 2]) ** 2.5 + np.maximum(a, x[1, 2])
    return math.atan2(c, 2) + math.log(b, 3) * math.pow(a, x[2, 2]) + math.fmod(5, b) + math.floor(b) * c


PROGRAMS = [
    *(from_the_end, with_integers, through_views, beside_aliases_and_copies, in_fortran_order),
    *(into_new_arrays, over_nans, with_a_zero_dose, with_python_functions),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_values_and_two_derivatives(program):
    x, f = X.copy(), fg.adapt(program)
    value, gradient = fg.value_and_grad(f)(x)
    np.testing.assert_allclose(value, program(X.copy()), rtol=1e-14)
    np.testing.assert_allclose(gradient, differences(program, X), rtol=1e-6, atol=1e-7)
    np.testing.assert_array_equal(x, X)
    curvature = differences(fg.grad(f), X)
    np.testing.assert_allclose(fg.hessian(f)(x), curvature, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(fg.grad(lambda x: fg.grad(f)(x)[0, 1])(x), curvature[0, 1], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("program", PROGRAMS)
def test_single_precision(program):
    gradient = fg.grad(fg.adapt(program))(X.astype(np.float32))
    assert gradient.dtype == np.float32
    np.testing.assert_allclose(gradient, differences(program, X), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_pullback_is_reused_batched_staged_and_differentiated(program):
    _, pullback = fg.vjp(fg.adapt(program), X)
    expected = differences(program, X)
    for gradient in (
        pullback(1.0)[0],
        pullback(2.0)[0] / 2,
        fg.vmap(pullback)(np.array([3.0, 1.0]))[0][1],
        fg.make_graph(pullback)(1.0) and fg.jvp(pullback, (2.0,), (1.0,))[1][0],
    ):
        np.testing.assert_allclose(gradient, expected, rtol=1e-6, atol=1e-7)


def outcome(f, *args):
    """The type and bits of the result, or the error, and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught, np.errstate(all="warn"):
        try:
            result = [(x.__class__, repr(np.asarray(fg.stop_gradient(x)).tolist())) for x in f(*args)]
        except (ArithmeticError, ValueError, IndexError) as error:
            result = type(error), str(error)
    return result, [str(warning.message) for warning in caught]


def generally(f, *args):
    with Setting(explaining, True):  # a tape that keeps lines takes no quick path
        return f(*args)


OPERATORS = {
    **{operator.add: np.add, operator.sub: np.subtract, operator.mul: np.multiply, operator.truediv: np.divide},
    **{operator.pow: np.power, operator.mod: np.remainder, operator.floordiv: np.floor_divide},
    **{operator.lt: np.less, operator.ge: np.greater_equal, operator.eq: np.equal, operator.ne: np.not_equal},
}
FLOATS = [kind(x) for kind in (float, np.float64) for x in (1.5, -0.0, 1e300, -1e-300, math.inf, math.nan)]
FLOATS += [np.float32(0.1), np.float32(1e30)]


@pytest.mark.parametrize("op", OPERATORS)
def test_operators_give_the_types_bits_and_warnings_of_ufuncs(op):
    def expected(a, b):
        out = OPERATORS[op](a, b)
        return [out.item() if {type(a), type(b)} <= {float, int} else out]

    def traced(a, b, wanted):
        with Tape("grad") as tape:
            out = op(*tape.watch([a, b], wanted))
            return [tape.unwrap(out)[0]]

    for a, b in itertools.product(FLOATS, [*FLOATS, 0, -3, 2**53 + 1, np.int64(3)]):
        for both in {False, isinstance(b, float | np.floating)}:
            assert outcome(traced, a, b, [True, both]) == outcome(expected, a, b), (a, b)
            assert outcome(traced, b, a, [both, True]) == outcome(expected, b, a), (b, a)


@pytest.mark.parametrize("key", [(3, 0), (0, -4), (0, 0, 0), (np.int64(7), 0), (2**70, 0), (0.0, 1)])
def test_a_bad_index_raises_and_changes_nothing(key):
    def f(x):
        y = np.ones((3, 3))
        for array in (x, x[::-1], y):
            with pytest.raises((IndexError, OverflowError)):
                array[key]
            with pytest.raises((IndexError, OverflowError)):
                array[key] = 2.0
        with pytest.raises(IndexError, match="index 3 is out of bounds for axis 0 with size 3"):
            x[0][3] = x[0, 0]
        return np.sum(x * x * y)

    np.testing.assert_array_equal(fg.grad(fg.adapt(f))(X), 2 * X)


def test_math_raises_as_in_python():
    with pytest.raises(ValueError, match=r"domain|nonnegative"):
        fg.grad(fg.adapt(lambda x: math.sqrt(x[0, 2])))(X)
    with pytest.raises(OverflowError):
        fg.grad(fg.adapt(lambda x: math.exp(1000 * x[0, 1])))(X)


def test_debug_nans_sees_scalars():
    with fg.debug_nans(), np.errstate(all="ignore"), pytest.raises(NaNError, match="subtract"):
        fg.grad(lambda x: x[0, 0] * math.inf - x[0, 1] * math.inf)(X)


def test_escaped_scalars_and_arrays_raise():
    kept = []
    fg.grad(lambda x: kept.extend([x, x[0, 0]]) or x[0, 1])(X)
    x, s = kept
    for use in (lambda: s * 2, lambda: s < 1, lambda: -s, lambda: np.exp(s), lambda: x[0, 0]):
        with pytest.raises(EscapedTracerError):
            use()
    with pytest.raises(EscapedTracerError):
        x[0, 0] = 1.0


def test_a_branch_not_taken_computes_nothing_and_a_body_cannot_write():
    def f(x):
        return fg.vmap(lambda flag: fg.cond(flag, lambda: x[0, 0] / 0.0, lambda: 2 * x[0, 0]))(np.array([False]))[0]

    def writes(x):
        return fg.vmap(lambda y: (x[0].__setitem__(0, 1.0), y)[1])(np.ones(2))[0] * x[0, 0]

    with warnings.catch_warnings(action="error"):
        assert fg.value_and_grad(f)(X)[0] == 2 * X[0, 0]
    with pytest.raises(TracingError, match="closes over"):
        fg.grad(writes)(X)


def test_nested_derivatives_keep_their_scalars_apart():
    assert fg.grad(lambda x: x * fg.grad(lambda y: x * y + y * math.pi)(1.0))(2.0) == 4 + math.pi


@pytest.mark.parametrize("chained", [False, True])
def test_a_write_copies_no_large_array(chained):
    peaks = []

    def f(x):
        y = np.zeros((1000, 1000))
        y[0, 0] = y[0][1] = x
        tracemalloc.start()
        for i in range(1, 20):
            if chained:
                y[i][0] = y[i - 1][0] * 2
            else:
                y[i, 0] = y[i - 1, 0] * 2
        peaks.append(tracemalloc.get_traced_memory()[1] / y.nbytes)
        tracemalloc.stop()
        return y[19, 0]

    assert fg.grad(fg.adapt(f))(1.0) == 2**19
    assert peaks[0] < 0.2


def random_program(rng):
    def entry():
        i, j = rng.randrange(-3, 3), rng.randrange(-3, 3)
        return rng.choice([f"x[{i}, {j}]", f"y[{i}, {j}]", f"y[{i}][{j}]", f"row[{i}]", f"column[{i}]", f"z[{i}, {j}]"])

    def scalar(depth):
        if not depth:
            return rng.choice([entry(), entry(), entry(), "s", "t", "0.0", "2", "1.5", "np.float64(0.7)"])
        a, b = scalar(depth - 1), scalar(rng.randrange(depth))
        forms = [f"({a} {op} {b})" for op in "+-*+-*/"] + [f"{name}({a}, {b})" for name in ("max", "np.minimum")]
        names = "-", "abs", "float", "math.sin", "math.tanh", "np.sqrt"
        return rng.choice([*forms, *(f"{name}({a})" for name in names), f"({a}) ** 2", f"abs({a}) ** {b}"])

    lines = ["y, z, s, t = x * x, np.ones((3, 3), x.dtype), x[0, 0], 0.5", "row, column = x[1], y[::-1][:, 0]"]
    for _ in range(12):
        whole = rng.choice(["z = y.copy()", "y[0] = row * s", "row = y[2]", "y *= 0.5", "z = z + y.T", "row[1:] = t"])
        target = rng.choice([entry(), entry(), "s", "t"])
        lines.append(whole if rng.random() < 0.2 else f"{target} {rng.choice(['=', '+='])} {scalar(rng.randrange(3))}")
    result = rng.choice(["y.sum() + s", "x[1, 1] * t + z[0].sum()", f"x[0, 0] + {scalar(2)}", "(x * y * z).sum()"])
    return "def f(x):\n" + "".join(f"    {line}\n" for line in [*lines, f"return {result}"])


def test_random_programs_agree_with_the_general_path(tmp_path):
    for seed in range(int(os.environ.get("FUNCGRAD_EXAMPLES", "60"))):
        source, path, namespace = random_program(random.Random(seed)), tmp_path / f"program_{seed}.py", {}
        path.write_text(source)
        exec(compile(source, str(path), "exec"), {"np": np, "math": math}, namespace)
        f, x = fg.value_and_grad(fg.adapt(namespace["f"])), X.astype(np.float32 if seed % 4 == 0 else float)

        def run(x, f=f):
            value, gradient = f(x)
            return value, gradient + 0.0  # the sign of a zero derivative means nothing

        assert outcome(run, x) == outcome(generally, run, x), source
