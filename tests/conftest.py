"""Property tests draw the same examples on every run, and leave no database behind."""

import pytest
from hypothesis import settings

from funcgrad.compiler import program
from funcgrad.compiler.ir import verifier as plan_verifier
from funcgrad.core import graph, verifier

settings.register_profile("funcgrad", derandomize=True, deadline=None, database=None)
settings.load_profile("funcgrad")


def pytest_configure(config):
    """The interpreter's right answers would otherwise hide a fault of the compiler."""
    config.addinivalue_line("filterwarnings", "error::funcgrad.errors.CompileWarning")


@pytest.fixture(autouse=True, scope="session")
def verifiers():
    """Check every graph, and the plan after every pass."""
    graph.on_graph.append(verifier.verify)
    program.after_pass.append(plan_verifier.verify)
