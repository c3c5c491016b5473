"""Every built-in primitive against NumPy, finite differences and plain loops, at the samples' arguments."""

import numpy as np
import pytest
from hypothesis import given, settings

import funcgrad as fg
from funcgrad.control import backend
from funcgrad.ops.families import types_of
from funcgrad.testing import check_primitive
from funcgrad.testing.strategies import Arguments
from funcgrad.transforms.staging import stage
from tests.samples import SAMPLES

# These run a whole program of the other primitives, so each example costs far more.
WITH_BODIES = {"rnn", "lstm", "gru", "scan", "while", "while.adjoint", "cond", "checkpoint", "custom_call"}


@pytest.fixture(autouse=True)
def interpreted():
    """These tests are about the rules, and would otherwise compile hundreds of loops."""
    with backend.interpreting():
        yield


def cases(samples):
    return pytest.mark.parametrize("sample", samples, ids=lambda sample: sample.name)


def test_every_builtin_primitive_has_a_sample():
    builtin = {name for name, primitive in fg.registry.items() if not (primitive.replaceable or primitive.effect)}
    assert builtin == {sample.name for sample in SAMPLES}


@cases(SAMPLES)
def test_sample_applies_its_primitive_and_matches_numpy(sample):
    @settings(max_examples=5)
    @given(sample.arguments(np.float64) | sample.arguments(np.complex64 if sample.takes_complex else np.float32))
    def check(args):
        graph, _ = stage(lambda *xs: fg.tree.leaves(sample.function(*xs)), types_of(args), "the test")
        assert sample.name in {node.primitive.name for node in graph.nodes}
        results = fg.tree.leaves(sample.function(*args)), fg.tree.leaves(sample.reference(*args))
        for found, expected in zip(*results, strict=True):
            tolerance = 100 * np.finfo(expected.dtype).eps if expected.dtype.kind in "fc" else 0
            np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, strict=True)

    check()


@cases(SAMPLES)
def test_rules_to_second_order(sample):
    examples = 2 if sample.name in WITH_BODIES else 6
    check_primitive(
        sample.function,
        sample.arguments(np.float64).map(Arguments),
        order=2,
        modes=("fwd", "rev"),
        max_examples=examples,
    )


@cases([sample for sample in SAMPLES if sample.name not in WITH_BODIES])
def test_rules_in_single_precision(sample):
    arguments = sample.arguments(np.complex64 if sample.takes_complex else np.float32)
    check_primitive(sample.function, arguments.map(Arguments), max_examples=3)
