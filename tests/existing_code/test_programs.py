"""Whole programs that were written with no thought of differentiation."""

import pytest

import funcgrad as fg
from funcgrad.errors import TracingError
from tests.existing_code import more_programs, programs
from tests.existing_code.checks import assert_differentiates
from tests.existing_code.programs import PROGRAMS


@pytest.mark.parametrize("name", PROGRAMS)
def test_adapted(name):
    f, x = PROGRAMS[name]()
    assert_differentiates(fg.adapt(f), f, x)


@pytest.mark.parametrize("name", PROGRAMS)
def test_plain_is_right_or_names_the_line(name):
    f, x = PROGRAMS[name]()
    try:
        assert_differentiates(f, f, x)
    except TracingError as error:
        assert PROGRAMS[name].needs
        assert error.source.file in (programs.__file__, more_programs.__file__)


@pytest.mark.parametrize(
    "name",
    [name for name, make in PROGRAMS.items() if set(make.needs) - {"table_index"}],
)
def test_a_refusal_names_its_cure(name):
    f, x = PROGRAMS[name]()
    with pytest.raises(TracingError, match=r"fg\.adapt"):
        fg.grad(f)(x)
