"""Random programs under random stacks of transforms, against Python loops and finite differences.

For a long run, set FUNCGRAD_EXAMPLES. FUNCGRAD_SEED picks other programs, and FUNCGRAD_INTERPRET=1 runs
loops in the NumPy interpreter in place of native code.
"""

import os
from contextlib import nullcontext

import numpy as np
from hypothesis import HealthCheck, assume, given, seed, settings
from hypothesis import strategies as st

import funcgrad as fg
from funcgrad.control import backend
from tests.transforms.random_programs import WEIGHTS, Plain, programs, run, slope

DIRECTION = np.array([0.5, 0.9, -0.7])


def rows(x):
    return np.stack([x, -0.8 * x[::-1]])


def forward_difference(f, x, step):
    return slope(f, x, DIRECTION, step)


def reverse_difference(f, x, step):
    return np.array([WEIGHTS @ slope(f, x, unit, step) for unit in np.eye(3)])


def row_by_row(f, x, step):
    return WEIGHTS[:2] @ Plain.vmap(f)(rows(x))


# Each turns a function of three numbers into another, and comes with a way to compute that from values alone.
TRANSFORMS = {
    "grad": (lambda f: fg.grad(lambda x: WEIGHTS @ f(x)), reverse_difference),
    "jvp": (lambda f: lambda x: fg.jvp(f, (x,), (DIRECTION,))[1], forward_difference),
    "vmap": (lambda f: lambda x: WEIGHTS[:2] @ fg.vmap(f, in_axes=1)(rows(x).T), row_by_row),
    "vjp": (lambda f: lambda x: fg.vjp(f, x)[1](WEIGHTS)[0], reverse_difference),
    "jacfwd": (lambda f: lambda x: fg.jacfwd(f)(x) @ DIRECTION, forward_difference),
    "jacrev": (lambda f: lambda x: fg.jacrev(f, chunk_size=2)(x) @ DIRECTION, forward_difference),
    "scan": (lambda f: lambda x: WEIGHTS[:2] @ fg.scan(lambda c, r: (c, f(r)), None, rows(x))[1], row_by_row),
    "jit": (fg.jit, lambda f, x, step: f(x)),
    "checkpoint": (fg.checkpoint, lambda f, x, step: f(x)),
}


def assert_agrees(actual, reference):
    """`reference(step)` is trusted unless it depends on the step, as it does across a jump."""
    expected = reference(1e-4)
    tolerance = 1e-6 * (1 + np.max(abs(expected)))
    if not np.all(abs(actual - expected) <= tolerance):
        assume(not np.any(abs(reference(1e-5) - expected) > tolerance / 2))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False, strict=True)


@seed(int(os.environ.get("FUNCGRAD_SEED", "0")))
@settings(
    max_examples=int(os.environ.get("FUNCGRAD_EXAMPLES", "30")),
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(programs(), st.lists(st.sampled_from(list(TRANSFORMS)), min_size=1, max_size=3), st.integers(0, 99))
def test_each_transform_of_a_stack_agrees_with_values_of_the_one_below(program, stack, point):
    x = np.random.default_rng(point).uniform(-1, 1, 3)
    original = x.copy()

    def f(x):
        return run(program, fg, (x,))

    with backend.interpreting() if os.environ.get("FUNCGRAD_INTERPRET") else nullcontext():
        assert_agrees(f(x), lambda step: run(program, Plain, (x + 1e-6 * step,)))
        for name in stack:
            transform, reference = TRANSFORMS[name]
            below, f = f, transform(f)
            assert_agrees(f(x), lambda step: reference(below, x, step))  # noqa: B023
    np.testing.assert_array_equal(x, original)
