"""Settings for all tests: seeded examples, the verifiers, and the quick tier."""

import collections
import os

import pytest
from hypothesis import settings

from funcgrad.compiler import program
from funcgrad.compiler.ir import verifier as plan_verifier
from funcgrad.core import graph, verifier

os.environ["FUNCGRAD_CACHE_DIR"] = ""  # so that tests compile, and leave the user's cache alone
settings.register_profile("funcgrad", derandomize=True, deadline=None, database=None)
settings.load_profile("funcgrad")

# They start processes, train models or sweep whole domains, so the quick tier leaves them out.
SLOW = {
    *("soundness", "test_distributed.py", "test_docs.py", "test_examples.py", "test_package.py", "test_pickling.py"),
    *("test_process.py", "test_random_programs.py", "test_random_source.py", "test_sweep.py", "test_testing.py"),
}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run one case of each test, and none that is slow")


def pytest_ignore_collect(collection_path, config):
    return True if config.getoption("quick") and collection_path.name in SLOW else None


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        cases = collections.defaultdict(list)
        for item in items:
            if not item.get_closest_marker("slow") and "cupy" not in item.name:
                cases[item.nodeid.partition("[")[0]].append(item)
        items[:] = [group[len(group) // 2] for group in cases.values()]


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of the quick tier")
    # The interpreter's right answers would otherwise hide a fault of the compiler.
    config.addinivalue_line("filterwarnings", "error::funcgrad.errors.CompileWarning")


@pytest.fixture(autouse=True, scope="session")
def verifiers():
    """Check every graph, and the plan after every pass."""
    graph.on_graph.append(verifier.verify)
    program.after_pass.append(plan_verifier.verify)
