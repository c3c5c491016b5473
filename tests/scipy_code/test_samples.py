import pytest

from tests import test_primitives as table
from tests.more_samples import SAMPLES


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_primitive(sample):
    with table.backend.interpreting():
        table.test_sample_applies_its_primitive_and_matches_numpy(sample)
        table.test_rules_to_second_order(sample)
        table.test_rules_in_single_precision(sample)
