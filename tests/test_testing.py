"""The testing kit catches planted faults, and passes right rules at awkward points."""

import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funcgrad as fg
from funcgrad.errors import ArgumentError, RuleError
from funcgrad.testing import arrays, broadcastable, check_grads, check_primitive, check_vjp, positive_definite

pytestmark = pytest.mark.filterwarnings("error:check_grads")

X = np.array([[0.3, -1.2, 2.1], [0.7, 1.1, -0.4]])
OFF = 1.001
both_precisions = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def sine(slope=np.cos, forward=np.sin):
    """A user's primitive whose VJP multiplies by `slope(x)`."""
    p = fg.primitive(forward, name="sine")
    p.defvjp(lambda g, out, x: g * slope(x))
    return p


def plant(monkeypatch, name, change, position=0):
    """Pass a built-in VJP rule's result through `change(cotangent, *what the rule reads)`."""
    vjps = list(fg.registry[name].vjps)
    rule = vjps[position].rule
    vjps[position] = vjps[position]._replace(rule=lambda g, *saved, **kw: change(rule(g, *saved, **kw), *saved))
    monkeypatch.setattr(fg.registry[name], "vjps", tuple(vjps))


def one_entry_off(shape, index):
    factors = np.ones(shape, np.float32)
    factors[index] = OFF
    return factors


def run_python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, **options).stdout


# Faults in built-in rules.


@both_precisions
@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "tanh", "absolute"])
def test_builtin_rule_off_by_a_thousandth(monkeypatch, name, dtype):
    plant(monkeypatch, name, lambda d, *_: d * OFF)
    with pytest.raises(AssertionError, match="wrong derivative"):
        check_vjp(getattr(np, name), arrays(dtype=dtype))


@both_precisions
def test_builtin_rule_wrong_in_one_entry(monkeypatch, dtype):
    plant(monkeypatch, "matmul", lambda d, *_: d * one_entry_off((3, 2), (2, 1)), position=1)
    with pytest.raises(AssertionError, match=r"in: argument 1, index \(2, 1\)"):
        check_grads(np.matmul, (X.astype(dtype), X.T.astype(dtype)))


def test_builtin_rule_wrong_only_under_broadcasting(monkeypatch):
    plant(monkeypatch, "multiply", lambda d, y: d if d.shape == np.shape(y) else d * OFF)
    check_vjp(np.multiply, arrays((2, 3)), arrays((2, 3)), max_examples=10)
    with pytest.raises(AssertionError, match="in: argument 0"):
        check_vjp(np.multiply, broadcastable(2))


def test_builtin_rule_wrong_only_in_forward_mode(monkeypatch):
    total = fg.registry["sum"]
    monkeypatch.setattr(total, "jvp", lambda ts, x, **kw: (total(x, **kw), total(ts[0], **kw) * OFF))
    check_grads(np.sum, (X,), modes=["rev"])
    with pytest.raises(AssertionError, match="order 1 in mode fwd"):
        check_vjp(np.sum, arrays(3))


def test_builtin_pullback_that_swaps_its_pieces(monkeypatch):
    linearize = fg.registry["concatenate"].linearize

    def swapped(*args, **params):
        out, pullback = linearize(*args, **params)
        return out, lambda g: pullback(g)[::-1]

    monkeypatch.setattr(fg.registry["concatenate"], "linearize", swapped)
    with pytest.raises(AssertionError, match="order 1 in mode rev"):
        check_grads(lambda a, b: np.concatenate([a, b]), tuple(X))


def test_builtin_batch_rule_that_mixes_up_examples(monkeypatch):
    monkeypatch.setattr(fg.registry["exp"], "batch", lambda batched, x: np.exp(x[::-1]))
    with pytest.raises(AssertionError, match="the batch rule, over argument 0"):
        check_primitive(np.exp, arrays())


# Faults in a user's rules.


def test_message_names_the_entry_and_both_values():
    p = sine(lambda x: np.cos(x) * np.array([1, 2]))
    with pytest.raises(AssertionError) as caught:
        check_grads(lambda n, params: {"y": n * p(params["w"])}, (3, {"w": np.zeros(2)}))
    assert str(caught.value).split(" (within")[0].splitlines() == [
        "wrong derivative of order 1 in mode rev",
        "  of: the result at y, index (1,)",
        "  in: argument 1 at w, index (1,), which is 0",
        "  the rules give:          6",
        "  finite differences give: 3",
    ]


@both_precisions
@pytest.mark.parametrize("reduce", [np.sum, np.negative])
def test_one_wrong_entry_among_thousands(dtype, reduce):
    p = sine(lambda x: np.cos(x) * one_entry_off(x.shape, (41, 17)))
    with pytest.raises(AssertionError, match=r"in: argument 0, index \(41, 17\)"):
        check_grads(lambda x: reduce(p(x)), (np.linspace(-1, 1, 3000, dtype=dtype).reshape(60, 50),))


def test_small_entry_is_not_hidden_by_a_large_one():
    p = sine(lambda x: np.exp(x) * one_entry_off(2, 1), np.exp)
    with pytest.raises(AssertionError, match=r"index \(1,\)"):
        check_grads(p, (np.array([30.0, -30.0]),))


@pytest.mark.parametrize("x", [1e-100, 1e-9, 1e9, 1e100])
def test_fault_at_a_large_or_tiny_argument(x):
    check_grads(sine(lambda x: 1 / x, np.log), (x,))
    with pytest.raises(AssertionError):
        check_grads(sine(lambda x: OFF / x, np.log), (x,))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_fault_in_a_large_or_tiny_function(scale):
    with pytest.raises(AssertionError):
        check_grads(lambda x: scale * sine(lambda x: OFF * np.cos(x))(x), (X,))


def test_fault_in_code_that_takes_only_float32():
    def forward(x):
        return np.sin(x.astype(np.float32, casting="safe"))

    check_vjp(sine(forward=forward), arrays(dtype=np.float32), max_examples=20)
    with pytest.raises(AssertionError, match="wrong derivative"):
        check_vjp(sine(lambda x: OFF * np.cos(x), forward), arrays(dtype=np.float32))


def test_fault_that_only_float32_has():
    with pytest.raises(AssertionError):
        check_grads(sine(lambda x: np.cos(x) * (OFF if x.dtype == np.float32 else 1)), (X.astype(np.float32),))


@pytest.mark.parametrize("value", [0.0, np.nan, np.inf])
@pytest.mark.parametrize("x", [0.0, 1e-20, 2.0])
def test_rule_that_is_wrong_at_one_point(value, x):
    with pytest.raises(AssertionError):
        check_grads(sine(lambda y: np.where(y == x, value, np.cos(y))), (x,))


def test_fault_beside_a_kink_and_a_nan():
    p = sine(lambda x: OFF * np.cos(x))
    with pytest.raises(AssertionError, match=r"in: argument 0, index \(2,\)"):
        check_grads(lambda x: (abs(x[0]) + p(x[2]), np.log(x[1])), (np.array([0.0, -1.0, 1.0]),))


def test_rule_that_ignores_its_cotangent():
    p = fg.primitive(np.sin, name="sine")
    p.defvjp(lambda g, out, x: np.cos(x))
    with pytest.raises(AssertionError):
        check_grads(p, (1.0,))


@pytest.mark.parametrize("outer", ["fwd", "rev"])
def test_fault_of_second_order(outer):
    p = sine(lambda x: np.cos(fg.stop_gradient(x)))
    check_grads(p, (X,))
    with pytest.raises(AssertionError, match=f"order 2 in mode {outer} over {outer}"):
        check_grads(p, (X,), order=2, modes=[outer])


def test_fault_in_one_mix_of_modes():
    cosine = fg.primitive(np.cos, name="cosine")
    cosine.defvjp(lambda g, out, x: -g * np.sin(x))
    cosine.defjvp(lambda t, out, x: -t * np.sin(x) * OFF)
    p = sine(cosine)
    p.defjvp(lambda t, out, x: t * np.cos(x))
    with pytest.raises(AssertionError, match="order 2 in mode fwd over rev"):
        check_grads(p, (X,), order=2)


def test_fault_of_third_order():
    p = sine(sine(lambda x: -np.sin(fg.stop_gradient(x)), np.cos))
    check_grads(p, (0.5,), order=2)
    with pytest.raises(AssertionError, match="order 3"):
        check_grads(p, (0.5,), order=3)


def test_complex_rule_with_a_stray_conjugate():
    z = X[0] + 1j * X[1]
    check_grads(sine(), (z,), order=2)
    with pytest.raises(AssertionError, match="part of argument 0"):
        check_grads(sine(lambda x: np.conjugate(np.cos(x))), (z,))


def test_tolerances_can_be_set():
    check_grads(sine(lambda x: OFF * np.cos(x)), (X,), rtol=2e-3)
    check_grads(sine(lambda x: OFF * np.cos(x)), (X,), atol=1e-2)
    with pytest.raises(AssertionError):
        check_grads(sine(lambda x: (1 + 1e-7) * np.cos(x)), (X,), rtol=1e-9)


def test_eps_bounds_the_steps():
    seen = []
    check_grads(sine(forward=lambda x: seen.append(x) or np.sin(x)), (1.0,), eps=1e-4)
    assert 0 < np.ptp(seen) / 2 <= 1e-4


# Right rules at awkward points.

AWKWARD = {
    "at a kink": (np.abs, [0.0, 1.0]),
    "beside a kink": (np.abs, [1e-3, -1e-5, 1e-12]),
    "a kink in the slope": (lambda x: np.maximum(x, 0) ** 2, [0.0, 1.0]),
    "a tie": (lambda x: np.max(x[:2]) * x[2], [1.0, 1.0, 2.0]),
    "a jump": (lambda x: np.sign(x) + x, [0.0, 1.0]),
    "a fine staircase": (lambda x: np.floor(1000 * x) / 1000 + x, [0.3004, 0.0]),
    "the edge of a domain": (np.sqrt, [0.0, 1e-12, 1.0]),
    "near a pole": (lambda x: np.log1p(-x), [0.9999, 0.0]),
    "NaN results": (np.log, [-1.0, 0.0, 2.0]),
    "arguments that are not finite": (np.tanh, [np.inf, np.nan, 1.0]),
    "overflow": (np.exp, [80.0, 709.7, 1.0]),
    "underflow": (np.exp, [-100.0, -740.0, 1.0]),
    "a large angle": (np.sin, [1e4, 1e6]),
    "fast oscillation": (lambda x: np.sin(1e4 * x), [0.3, 0.0]),
    "a stationary point": (np.cos, [0.0, np.pi]),
    "saturation": (lambda x: np.log(1 + np.exp(x)), [-40.0, -17.0, 0.0]),
    "cancellation": (lambda x: x - np.sin(x), [1e-7, 1e-3, 1.0]),
    "a large offset": (lambda x: (np.sin(x) + 1e6) - 1e6, [1.55, 0.2]),
    "float32 inside": (lambda x: np.sin(x.astype(np.float32)).astype(float), [0.0, 0.4, 2.0]),
}


@both_precisions
@pytest.mark.parametrize("name", AWKWARD)
def test_right_rule_at_an_awkward_point(name, dtype):
    f, x = AWKWARD[name]
    check_grads(f, (np.array(x, dtype),), order=2)


@pytest.mark.parametrize(
    ("f", "args"),
    [(np.abs, (0.0,)), (np.log, (-1.0,)), (np.clip, (1.0, 1.0, 1.0)), (lambda x: 1e20 + x, (1.0,))],
    ids=["kink", "NaN", "kinks that meet", "rounding"],
)
def test_point_that_cannot_be_judged_warns(f, args):
    with pytest.warns(RuntimeWarning, match="unchecked"):
        check_grads(f, args)


@pytest.mark.parametrize("z", [np.complex64(6e-8 + 0.2j), 1.3e-16 + 0.2j])
def test_complex_point_with_one_tiny_part(z):
    check_grads(np.arcsin, (z,))
    check_grads(np.arctanh, (z,))


def test_function_that_raises_outside_its_domain():
    def forward(x):
        if x > 1.0001:
            raise ValueError("too large")
        return np.sin(x)

    check_grads(sine(forward=forward), (1.0,))
    with pytest.raises(AssertionError):
        check_grads(sine(lambda x: OFF * np.cos(x), forward), (1.0,))
    with pytest.raises(ValueError, match="too large"):
        check_grads(sine(forward=forward), (2.0,))


def test_trees_with_integers_and_writes():
    def f(params, index, name):
        params["w"][0] *= params["scale"]
        return {name: params["w"][index] ** 2, "count": index.sum(), "nothing": params["empty"]}

    params = {"w": X.copy(), "scale": 1.5, "empty": np.zeros((0, 2))}
    check_grads(f, (params, np.array([1, 0, 0]), "y"), order=2)
    np.testing.assert_array_equal(params["w"], X)


@both_precisions
@pytest.mark.parametrize("f", [np.log, lambda x: np.max(abs(x))])
def test_right_rules_pass_at_the_defaults(f, dtype):
    check_vjp(f, arrays(dtype=dtype))


# Properties.


def test_counterexample_is_shrunk_and_repeats():
    messages = set()
    for _ in range(2):
        with pytest.raises(AssertionError) as caught:
            check_vjp(sine(lambda x: np.cos(x) * np.where(x > 1.5, OFF, 1)), arrays())
        messages.add(str(caught.value))
    (message,) = messages
    # Hypothesis mixes in constants from the source tree, so which small case it ends at changes with that.
    assert re.search(r"counterexample: \(array\(([23]\.|\[-?\d\., +[23]\.\])\),\)$", message)


def test_skipping_most_points_fails():
    with pytest.raises(AssertionError, match=r"had to skip \d+ of 20 points"):
        check_vjp(np.log, arrays(high=-1), max_examples=20)


def test_untraceable_rule_is_checked_in_reverse_unless_forward_is_asked_for():
    p = sine()
    p.defvjp(lambda g, out, x: np.asarray(g) * np.cos(x))
    check_primitive(p, arrays(2), max_examples=5)
    with pytest.raises(RuleError, match="forward mode"):
        check_vjp(p, arrays(2), modes=("fwd",))


def scaled_sum():
    p = fg.primitive(lambda x, y, *, by: by * np.sum(x * y), name="scaled_sum")
    p.defvjp(lambda g, out, x, y, *, by: by * g * y, lambda g, out, x, y, *, by: by * g * x)
    p.defjvp(lambda t, out, x, y, *, by: by * np.sum(t * y), lambda t, out, x, y, *, by: by * np.sum(t * x))
    p.defbatch(lambda x, y, *, by: by * np.sum(x * y, axis=1))
    p.defshape(lambda x, y, *, by: x[0])
    return p


def test_primitive_with_right_rules_passes():
    check_primitive(scaled_sum(), arrays(3), arrays(3), keywords={"by": 2}, order=2, max_examples=5)


@pytest.mark.parametrize(
    ("definer", "rules", "message"),
    [
        ("defvjp", [lambda g, out, x, y, by: g * y] * 2, "mode rev"),
        ("defjvp", [lambda t, out, x, y, by: by * np.sum(t * y)] * 2, "mode fwd"),
        ("defbatch", [lambda x, y, by: by * np.sum(x * y, axis=0)], "the batch rule"),
        ("defshape", [lambda x, y, by: x], r"the shape rule gives float64\[3\]"),
        ("defshape", [lambda x, y, by: np.float32(0)], "the shape rule gives float32"),
    ],
)
def test_primitive_with_one_wrong_rule_fails(definer, rules, message):
    p = scaled_sum()
    getattr(p, definer)(*rules)
    with pytest.raises(AssertionError, match=message):
        check_primitive(p, arrays(3), arrays(3), keywords={"by": 2})


def test_result_that_differs_in_a_scan_fails(monkeypatch):
    forward = fg.registry["scan"].forward
    monkeypatch.setattr(fg.registry["scan"], "forward", lambda *args, **kw: [y * OFF for y in forward(*args, **kw)])
    with pytest.raises(AssertionError, match="a scan gives"):
        check_primitive(np.exp, arrays(()), max_examples=2)


# Strategies.


@given(st.data(), st.sampled_from([np.float32, np.float64, np.complex64, np.int8]))
def test_arrays_keep_their_shape_bounds_and_dtype(data, dtype):
    x = data.draw(arrays((2, 5), 0.5, 40, dtype))
    assert (x.shape, x.dtype) == ((2, 5), dtype)
    assert np.all((x.real >= 0.5) & (x.real <= 40))


def drawn(strategy):
    examples = []

    @given(strategy)
    def collect(example):
        examples.append(example)

    collect()
    return examples


def test_arrays_reach_tiny_values():
    assert any(np.any((x != 0) & (abs(x) < 1e-12)) for x in drawn(arrays()))


def test_broadcastable_both_adds_and_stretches_axes():
    shapes = [(x.shape, (x + y).shape) for x, y in drawn(broadcastable(2))]
    assert any(len(own) < len(full) for own, full in shapes)
    assert any(len(own) == len(full) and own != full for own, full in shapes)


@given(positive_definite() | positive_definite(3, np.complex64))
def test_positive_definite(matrix):
    np.testing.assert_array_equal(matrix, matrix.conj().T)
    assert np.linalg.eigvalsh(matrix).min() > 0.99


def test_drawn_tuples_are_spread_or_not_as_the_function_needs():
    shapes = set()

    def f(pair, scale=2.0):
        shapes.add(tuple(map(np.shape, pair)))
        return scale * pair[0] * pair[1]

    check_vjp(f, st.tuples(arrays(2), arrays(())), max_examples=2)
    check_vjp(lambda x, y: f((x, y)), st.tuples(arrays(2), arrays(())), max_examples=2)
    assert shapes == {((2,), ())}


# Bad input and the environment.


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: check_grads(np.sin, (1.0,), modes=("backward",)), "modes must be"),
        (lambda: check_grads(np.sin, (1.0,), modes=()), "modes must be"),
        (lambda: check_grads(np.sin, (1.0,), order=0), "order must be"),
        (lambda: check_grads(np.sin, (1.0,), rtol=np.nan), "rtol must be"),
        (lambda: check_grads(np.sin, (1.0,), eps=0), "eps is the largest step"),
        (lambda: check_grads(np.sin, X), "a tuple of its arguments"),
        (lambda: check_grads(np.sin, (1,)), "nothing to differentiate"),
        (lambda: check_vjp(np.sin, arrays(dtype=int)), "nothing to differentiate"),
        (lambda: check_vjp(np.sin), "one Hypothesis strategy per argument"),
        (lambda: check_vjp(np.sin, X), "one Hypothesis strategy per argument"),
        (lambda: check_vjp(arrays()), "needs a function"),
        (lambda: check_vjp(np.sin, arrays(), arrays()), "give 2 argument"),
        (lambda: check_primitive(scaled_sum(), arrays(), keywords={"by": 2}), "give 1 argument"),
        (lambda: check_vjp(np.sin, arrays(), max_examples=0), "max_examples must be"),
        (lambda: arrays(low=1, high=0), "low <= high"),
        (lambda: arrays(dtype=str), "numeric dtype"),
        (lambda: broadcastable(0), "n must be"),
    ],
)
def test_bad_arguments_raise(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()


def test_an_error_with_no_line_of_its_own_names_the_call():
    with pytest.raises(ArgumentError, match=r"test_testing\.py:\d+: check_vjp\(np\.sin"):
        check_vjp(np.sin, arrays(), arrays())


def test_only_property_tests_need_hypothesis():
    code = """
import sys
sys.modules["hypothesis"] = None
import funcgrad as fg, numpy as np
fg.testing.check_grads(np.sin, (1.0,))
try:
    fg.testing.arrays()
except ImportError as error:
    print(error)
"""
    assert "its `testing` extra" in run_python(code)


def test_failure_leaves_no_example_database(tmp_path):
    code = """
import funcgrad as fg
try:
    fg.testing.check_vjp(fg.stop_gradient, fg.testing.arrays())
except AssertionError as error:
    print(error)
"""
    assert "counterexample" in run_python(code, cwd=tmp_path)
    assert not (tmp_path / ".hypothesis" / "examples").exists()
