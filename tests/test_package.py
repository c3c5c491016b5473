"""The package as a user imports it."""

import subprocess
import sys

import pytest

import funcgrad as fg


def test_importing_loads_nothing_heavy():
    code = "import sys, funcgrad; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "funcgrad.nn" in loaded
    assert not {"llvmlite", "hypothesis", "scipy", "safetensors", "numpy.random"}.intersection(loaded)


@pytest.mark.parametrize("module", [fg, fg.nn, fg.optim], ids=lambda module: module.__name__)
def test_public_functions_and_classes_are_documented(module):
    public = {name: getattr(module, name) for name in module.__all__}
    assert [name for name, value in public.items() if callable(value) and not value.__doc__] == []
