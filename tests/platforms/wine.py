"""A pytest plugin for Wine 8, under which safetensors does not load. A test that imports it is skipped."""

import sys

import pytest


class SkipSafetensors:
    @staticmethod
    def find_spec(name, path, target=None):
        if name == "safetensors":
            pytest.skip("safetensors does not load under this Wine", allow_module_level=True)


try:
    import safetensors  # noqa: F401
except ImportError:
    sys.meta_path.insert(0, SkipSafetensors)
