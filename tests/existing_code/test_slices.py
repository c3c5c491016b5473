"""Slices whose bounds are abstract, against plain NumPy, uncompiled derivatives and finite differences."""

import itertools
import textwrap

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.core import journal
from funcgrad.core.scopes import Setting
from tests.existing_code.random_source import load

N = 7
RNG = np.random.default_rng(0)
X = RNG.uniform(0.5, 2.0, N)
DIRECTION = RNG.normal(size=N)

TEMPLATE = """
import numpy as np

TABLE = np.linspace(1.0, 2.0, 7)
PICKS = np.array([3, 0, -1, 3, 5, 1, 2])
STARTS = np.array([0, 2, 2, 3, 6, 6, 7, 7])

def f(given):
    x, y, plain = given.copy(), np.sin(given), np.arange(7.0)
    A = np.cos(np.outer(given, TABLE)) + np.eye(7)
    total = 0.0
    for i in range(1, 7):
        t = 0.0
{body}
        total += np.sin(i) * t
    return total + (x + plain) @ TABLE + np.sum(np.cos(y)) + TABLE @ np.sin(A) @ TABLE
"""

READS = [
    "t = A[i, :i] @ A[i - 1, :i] + x[i:].sum() + np.mean(x[i - 1 : 2 * i])",
    "t = x[STARTS[i] : STARTS[i + 1]].sum() + np.prod(y[STARTS[i] : STARTS[i + 1]])",
    "t = np.dot(TABLE[:i], x[:i][::-1]) + plain[i:].dot(x[i:]) + np.vdot(y[:i], x[-i:])",
    "t = x[:i].max() * np.min(y[i:]) + x[np.argmax(y[:i])] + y[i + np.abs(A[i:, i]).argmin()]",
    "t = np.var(x[: i + 1]) + y[: i + 1].std(ddof=1) + np.linalg.norm(x[i:]) + np.linalg.norm(y[:i], 1)",
    "t = x[0] * np.any(x[:i] > 1.2) + y[0] * (y[i:] > 0.8).all() + np.count_nonzero(x[:i] > 1) * x[1]",
    "t = np.sum(np.where(x[:i] > 1, y[:i] ** 2, -np.exp(x[:i]))) + np.clip(x[i:], 0.8, 1.5).sum()",
    "t = np.sum(x[0] * y[:i] + 2 ** x[:i] / (1 + TABLE[:i]) - np.maximum(y[1], x[:i]) + x[1] ** y[:i])",
    "t = np.sin(A[:, :i] @ x[:i]) @ y + np.sum(x[i:] @ A[i:, :i]) + y.dot(A[:, i:]).sum()",
    "t = np.sum(np.sin(A[:i, i:] @ A[i:, :i].T.T)) + (A[:i, :i].T @ (A[:i, :i] @ x[:i]))[-1]",
    "t = A[:i, i:].sum(axis=0) @ x[i:] + A[:i].max(1) @ y[:i] + A[:i].mean(0) @ y + A[i:, :i].argmax()",
    "t = np.sum((A[:i, :i] - A[:i, :i].mean(axis=1, keepdims=True)) ** 2 * x[:i, None])",
    "t = x[PICKS[:i]] @ y[:i] + A[PICKS[i:], i].sum() + A[:i, PICKS[i:]].sum(0)[0] + A[[2, 0], :i].sum(1)[0]",
    "t = np.sum(A[PICKS[:i], np.arange(i)] * np.arange(2 * i, 0, -2)) + TABLE[PICKS[i:]] @ x[i:]",
    "s = x[:i]\nt = s[0] + s[-1] * len(s) + s[1:].sum() * s.size + s.shape[0] * s[i // 2] + isinstance(s, np.ndarray)",
    "t = x[0] * (type(x[:i]) is np.ndarray) + np.shape(A[:i])[0] * np.size(A[i:]) * x[1]",
    "for k in range(1, i):\n    t += np.median(x[i - k : i - k + 2]) + y[k:i].sum()",
    "for k in PICKS[STARTS[i] : STARTS[i + 1]]:\n    t += x[k] ** 2",
    "for k, (a, b) in enumerate(zip(x[:i], y[i:])):\n    t += k * a * b",
    "t = sum(x[:i]) + max(y[i:]) + sum(v**2 for v in x[i:]) + any(x[:i] > 1.5)",
    "for row in A[i:, :i]:\n    t += row @ x[:i]",
    "t = np.cumsum(x[:i]) @ y[:i] + np.sum(np.diff(x[i:]) ** 2) + np.flip(x[:i]) @ y[:i]",
    "t = np.sum(x[i : i + 3] * y[i : i + 1]) + np.sum(x[: 1 + i % 2 * 3] * TABLE[:4])",
    "t = np.sum(x[::i] * 2) + x[i::-2].sum() + y[: -i : 1 - 2 * (i % 2)].sum()",
    "t = (np.ones(i) + np.zeros(i)) @ x[:i] + np.full((2, i), x[0]).sum() + np.ones_like(x[i:]).sum()",
    "t = np.median(x[i - 1 : i + 1]) + np.linalg.det(A[i - 1 : i + 1, :2]) + np.sort(y[i - 1 : i + 1])[0]",
    "k = STARTS[i] // 2\na, b, c = x[k : k + 3]\nt = a * b - c + np.cross(x[k : k + 3], y[:3])[1]",
    "t = x[:i].astype(np.float32).sum() * 0 + np.asarray(y[:i]).reshape(-1, 1).sum() + np.array(x[i:])[0]",
    "s = x[:i]\nfor _ in range(4):\n    t += 1\ns = s * s + s\ns = np.sin(s) * s + s\ns = np.sin(s) * s + s\n"
    "s = np.sin(s) * s + s\nt = s.sum()",
]
WRITES = [
    "x[i:] -= 0.3 * y[i:]\ny[:i] *= x[i]\nplain[i:] += x[i:]",
    "x[i:] = x[:-i]",
    "x[:-i] += x[i:] * y[0]",
    "x[:i] = x[:i][::-1]\ny[i:] /= np.linalg.norm(y[i:])",
    "x[:i] = x[:i] / x[:1] + x[0]",
    "A[i:, i:] -= np.outer(A[i:, i - 1], A[i - 1, i:]) / 3",
    "A[i:, i:] -= np.outer(A[i:, i], A[i, i:]) / 3",
    "A[i:, i:] = A[i:, i:].T * 0.9\nA[:i, :i] -= A[0, :i] / 2",
    "for k in range(7):\n    A[k, i:] -= 0.2 * A[k, 0] * A[i, i:]",
    "v = A[i:, i].copy()\nv[0] += np.linalg.norm(v)\nv /= np.linalg.norm(v)\nA[i:, :] -= 2 * np.outer(v, v @ A[i:, :])",
    "kept = A[i, :i].copy()\nA[i, :i] = A[0, :i]\nA[0, :i] = kept",
    "A[i, :i], A[0, :i] = A[0, :i], A[i, :i]",
    "s, u = x[:i], 2 * x[:i]\nx[0] = y[i]\ns[-1] += 1\nt = s @ u",
    "u = 2 * x[:i]\nv = u[::-1]\nu[0] = y[0]\nt = v @ y[:i]",
    "s = x[i:]\nfor k in range(len(s)):\n    s[k] = s[k] * y[k] + s[0]",
    "w = np.zeros(i)\nfor k in range(i):\n    w[k] += x[k] * k\nt = w @ y[:i]",
    "row = A[i]\nrow[:i] += A[:i, i]\nA.T[i, i:] = row[i:] ** 2",
    "x[PICKS[:i]] += y[:i]\nnp.add.at(y, PICKS[:i], x[:i] / 9)\nplain[PICKS[i:]] = x[i:]",
    "x[:i] = x[PICKS[:i]] * y[:i]",
    "x[:i] = 0.5\nplain[i:] = i\nA[:i] *= y\nA[i:, :2] = [0.1, 0.2]\ny[i:].fill(x[-1])",
    "s = x[:i]\ns[s > 1.2] = y[i]\nnp.multiply(y[:i], s, out=y[:i])",
    "if x[i] > 1:\n    y[:i] += x[:i]\nelse:\n    y[i:] = y[i:][::-1]",
    "k = STARTS[i] // 2\nacc = np.zeros(2)\nacc += x[k : k + 2]\nA[i, :2] = y[k : k + 2]\nA[0, 2:4] += y[k : k + 2]\n"
    "t = acc @ acc",
    "s = x[i - 1 : i + 1]\nx[i] *= y[0]\ns *= 0.9\nt = s @ s\nA[i - 1 : i + 1, i - 1 : i + 1] += np.outer(s, s)",
    "s = plain[i - 1 : i + 1]\ns += x[:2]\nt = plain[i] * TABLE[i - 1 : i + 1].sum()",
    "A[[0, i]] = A[[i, 0]]\nt = x[np.argmax(A[i])]",
    "x[[i, -1]] = y[:2] * x[0]\nA[[i, 3], [PICKS[i], 3]] = x[1:3]",
]
UNROLLED = {
    "t = np.median(x[:i])": "it calls np.median on an array whose length is traced",
    "t = np.median(x[i : i + 3])": "it calls np.median on an array whose length is traced",
    "s = x[:i]\nt = s[s > 1].size": "a mask indexes",
    "t = np.sum(x[:i] if i % 2 else y[i:])": "a variable keeps",
    "u = 2 * x[:i]\nfor k in range(i):\n    u[k] = y[k]\nt = u.sum()": "an inner loop or branch is the first to write",
    "t = sum(list(x[:i]))": "Python itself counts or iterates over",
}


def program(body):
    return load(TEMPLATE.format(body=textwrap.indent(body, " " * 8)))


def compiled(f, *args):
    """`jit(f)(*args)`, and the reasons for which loops that are not short were unrolled."""
    records = []
    with Setting(journal.on_rolled, records.append):
        result = fg.jit(f)(*args)
    assert not any(record.refusal for record in records)
    return result, [why for record in records for why in record.loops.values() if why and "short" not in why]


def slope(f, x, h=1e-6):
    return (f(x + h * DIRECTION) - f(x - h * DIRECTION)) / (2 * h)


@pytest.mark.parametrize("body", READS + WRITES)
def test_value_and_gradient(body):
    f = program(body)
    value, unrolled = compiled(fg.adapt(f), X)
    assert not unrolled
    np.testing.assert_allclose(value, f(X), rtol=1e-12)
    gradient, unrolled = compiled(fg.grad(fg.adapt(f)), X)
    assert not unrolled
    np.testing.assert_allclose(gradient, fg.grad(fg.adapt(f))(X), rtol=1e-9, atol=1e-11)
    np.testing.assert_allclose(gradient @ DIRECTION, slope(f, X), rtol=1e-5)


@pytest.mark.parametrize("body", [READS[0], READS[3], READS[8], WRITES[1], WRITES[9], WRITES[17]])
def test_other_transforms(body):
    f = fg.adapt(plain := program(body))
    (_, tangent), unrolled = compiled(lambda x: fg.jvp(f, (x,), (DIRECTION,)), X)
    assert not unrolled
    np.testing.assert_allclose(tangent, slope(plain, X), rtol=1e-5)
    curvature = fg.jit(fg.grad(lambda x: fg.grad(f)(x) @ DIRECTION))(X)
    np.testing.assert_allclose(curvature, slope(fg.grad(f), X), rtol=1e-5, atol=1e-6)
    batch = np.stack([X, X[::-1], X**2])
    np.testing.assert_allclose(fg.vmap(f)(batch), [*map(plain, batch)], rtol=1e-12)
    np.testing.assert_allclose(fg.jit(fg.vmap(fg.grad(f)))(batch), [*map(fg.grad(f), batch)], rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(("body", "reason"), UNROLLED.items())
def test_the_rest_is_unrolled(body, reason):
    f = program(body)
    value, unrolled = compiled(fg.adapt(f), X)
    assert reason in str(unrolled)
    np.testing.assert_allclose(value, f(X), rtol=1e-12)


def test_bounds_are_pythons():
    def f(x, cases):
        out = np.zeros((len(cases), 6))
        for i, (a, b, c) in enumerate(cases):
            out[i, 0], out[i, 1], out[i, 2] = np.cumsum(x[a:b:c]).sum(), x[a::c].sum(), x[:b:c].sum()
            out[i, 3], out[i, 4], out[i, 5] = x[a:b].sum(), len(x[a:b:-2]), x[a:][b::-1].sum()
        return out

    limits = [-(2**62), *range(-7, 8), 2**62]
    x, cases = 10.0 ** np.arange(5), np.array([*itertools.product(limits, limits, [-3, -1, 1, 2, 9])])
    found, unrolled = compiled(fg.adapt(f), x, cases)
    assert not unrolled
    np.testing.assert_array_equal(found, f(x, cases))


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("t = x[:i] @ y[i:]", ValueError),
        ("t = np.sum(x[:i] + y[i:])", ValueError),
        ("x[:i] = y[:2]", ValueError),
        ("x[:1] += y[:i]", ValueError),
        ("t = x[i + 1 :].max()", ValueError),
        ("t = np.argmin(x[i + 1 :])", ValueError),
        ("t = x[:: i - 3].sum()", ValueError),
        ("a, b = x[i : i + 2]", ValueError),
        ("t = np.zeros(3 - i).sum()", ValueError),
        ("t = x[i:][2]", IndexError),
        ("x[i:][-3] = 0", IndexError),
        ("t = A[i + 1, i + 1 :].sum()", IndexError),
        ("t = x[2 * PICKS[:i]].sum()", IndexError),
    ],
)
def test_errors_are_numpys(body, error):
    f = program(body)
    for version in (f, fg.jit(fg.adapt(f))):
        with pytest.raises(error):
            version(X)


def test_ties_share_the_derivative():
    def f(x):
        total = 0.0
        for i in range(1, len(x) + 1):
            total += i * x[:i].max() + np.min(x[i - 1 :])
        return total

    x = np.array([0.1, 0.7, 0.7, 0.1, 0.7, 0.3, 0.1])
    (value, gradient), unrolled = compiled(fg.value_and_grad(fg.adapt(f)), x)
    assert not unrolled
    np.testing.assert_allclose(value, f(x), rtol=1e-15)
    np.testing.assert_allclose(gradient, fg.grad(f)(x), rtol=1e-14)


def test_extremes_of_nans_and_infinities():
    def f(x):
        out = np.zeros((len(x), 4))
        for i in range(len(x)):
            s = x[: i + 1]
            out[i] = s.max(), s.min(), s.argmax(), s.argmin()
        return out

    x = np.array([-np.inf, -np.inf, 1, np.inf, np.inf, np.nan, 2, np.nan])
    np.testing.assert_array_equal(fg.jit(fg.adapt(f))(x), f(x))


def test_float32_sums_are_accurate():
    def f(x):
        out = np.zeros(6, x.dtype)
        for i in range(6):
            assert (2.0 * x[i:]).sum().dtype == np.float32
            out[i] = x[i:].sum()
        return out

    x = np.full(1_000_000, 0.1, np.float32)
    found, unrolled = compiled(fg.adapt(f), x)
    assert not unrolled
    np.testing.assert_allclose(found, (len(x) - np.arange(6)) * np.float64(x[0]), rtol=1e-7)


def windowed(x, a, b):
    y = x.copy()
    y[a:b] = y[a:b][::-1] * x[: b - a]
    return y @ DIRECTION + np.sin(x[a:b]).max() + np.sort(x[a : a + 2])[0]


def test_batched_bounds():
    a, b = np.array([0, 2, 5]), np.array([3, 7, 6])
    for f in (fg.adapt(windowed), fg.grad(fg.adapt(windowed))):
        expected = [f(X, *pair) for pair in zip(a, b, strict=True)]
        np.testing.assert_allclose(fg.vmap(lambda a, b, f=f: f(X + 0 * a, a, b))(a, b), expected, rtol=1e-12)


def test_an_error_in_a_later_example_is_raised():
    with pytest.raises(ValueError, match="empty"):
        fg.vmap(fg.adapt(lambda k: X[:k].max()))(np.array([2, 0]))


def test_bounds_in_a_scan():
    def f(x):
        return fg.scan(lambda total, k: (total + windowed(x, k, k + 2), None), 0.0, np.arange(5))[0]

    def plain(x):
        return sum(windowed(x, k, k + 2) for k in range(5))

    np.testing.assert_allclose(fg.adapt(f)(X), plain(X), rtol=1e-12)
    np.testing.assert_allclose(fg.grad(fg.adapt(f))(X) @ DIRECTION, slope(plain, X), rtol=1e-6)


def test_a_slice_is_returned_only_if_its_length_is_fixed():
    starts = np.array([0, 3, 5])
    found = fg.vmap(fg.adapt(lambda k: 2 * X[k : k + 2]))
    with pytest.raises(fg.errors.TracingError, match="length is traced"):
        fg.vmap(fg.adapt(lambda k: X[k:]))(starts)
    for version in (found, fg.jit(found)):
        np.testing.assert_array_equal(version(starts), [2 * X[k : k + 2] for k in starts])
        with pytest.raises(fg.errors.TracingError, match="past an end"):
            version(starts + 1)


@pytest.mark.parametrize("size", [1, 4])
def test_nested_batches_of_the_same_bounds(size):
    def f(ends):
        return fg.vmap(lambda a: fg.vmap(lambda b: np.copy(X)[a:b].sum())(ends))(ends)

    ends = np.arange(size)
    for version in (fg.adapt(f), fg.jit(fg.adapt(f))):
        np.testing.assert_allclose(version(ends), [[X[a:b].sum() for b in ends] for a in ends])


def test_bounds_that_are_arguments_are_guarded():
    def f(x, n):
        total = 0.0
        for i in range(7):
            total += x[i] * np.median(x[:n])
        return total

    value, unrolled = compiled(fg.adapt(f), X, np.int64(3))
    assert not unrolled
    np.testing.assert_allclose(value, f(X, 3))


def test_pivoting_is_native():
    f = fg.adapt(program("p = np.argmax(A[:, i]) // 2 + A[i:, i].argmin() // 2\nA[[i, p]] = A[[p, i]]"))
    assert not fg.explain(f)(X).callbacks
    assert not fg.explain(fg.grad(f))(X).callbacks
