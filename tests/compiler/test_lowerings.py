"""Every built-in primitive in native code against its reference, and the small factorisations against LAPACK."""

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from native import assert_same

import funcgrad as fg
from funcgrad.compiler.lowering.emitter import can_hold
from funcgrad.ops import elimination
from tests.samples import SAMPLES

GROUPS = [SAMPLES[i : i + 8] for i in range(0, len(SAMPLES), 8)]


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group[0].name)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@settings(max_examples=3, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_samples(group, dtype, data):
    calls = []
    for sample in group:
        args = tuple(data.draw(sample.arguments(dtype)))
        want = fg.tree.leaves(sample.reference(*args))
        if all(can_hold(np.asarray(x).dtype) for x in (*args, *want)):  # or the whole group would be interpreted
            calls.append((sample, args, want))
    f = fg.jit(lambda arguments: [call[0].function(*args) for call, args in zip(calls, arguments, strict=True)])
    for got, (_, _, want) in zip(f([args for _, args, _ in calls]), calls, strict=True):
        assert_same(fg.tree.leaves(got), want, digits=np.finfo(dtype).precision - 2 if dtype is np.float32 else 6)


def factorised(a, b):
    positive = a @ a.mT + np.eye(a.shape[-1], dtype=a.dtype)
    spoilt = positive + np.triu(np.ones(a.shape[-2:], a.dtype), 1)  # in the triangle that is not read
    return [
        np.linalg.solve(a, b),
        np.linalg.inv(a),
        np.linalg.det(a),
        *np.linalg.slogdet(a),
        np.linalg.cholesky(spoilt),
    ]


@pytest.mark.parametrize(
    ("stack", "n", "dtype"),
    [
        ((), 1, "f8"),
        ((), 3, "f4"),
        ((19,), 2, "f4"),
        ((2, 3), 4, "f8"),
        ((0,), 2, "f8"),
        ((), 0, "f8"),
        ((), elimination.LARGEST, "f8"),
        ((), elimination.LARGEST + 1, "f8"),
    ],
)
def test_factorisations(stack, n, dtype):
    rng = np.random.default_rng(n)
    a = rng.permutation(rng.normal(size=(*stack, n, n)) * (1 - np.eye(n)) * 0.2 + 3 * np.eye(n), axis=-1).astype(dtype)
    b = rng.normal(size=(n, 2)).astype(dtype)
    assert_same(fg.jit(factorised)(a, b), factorised(a, b))


SINGULAR = np.array([np.eye(2), [[1, 2], [2, 4]], [[0, 0], [0, 1]], [[0, 1], [1, 0]]])


@pytest.mark.parametrize("f", [np.linalg.inv, lambda a: np.linalg.solve(a, np.ones(2)), np.linalg.cholesky])
def test_singular_matrix_raises(f):
    compiled = fg.jit(lambda a: f(a))
    for a in (SINGULAR[:2], SINGULAR[::2]):
        with pytest.raises(np.linalg.LinAlgError, match=r"test_lowerings\.py"):
            compiled(a)


def test_determinants_of_singular_and_extreme_matrices():
    def f(a):
        return [np.linalg.det(a), *np.linalg.slogdet(a)]

    for a in (SINGULAR, np.diag([1e200, 1e200, 1e-200, 1e-200]), np.diag([1e-200, 1e-200, 1e200, -1e200])):
        assert_same(fg.jit(f)(a), f(a))
