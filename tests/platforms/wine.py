"""A pytest plugin for Wine 8, under which safetensors does not load and Dask never starts. Their tests skip."""

import sys

import pytest


class Skipping:
    def __init__(self, package):
        self.package = package

    def find_spec(self, name, path, target=None):
        if name == self.package:
            pytest.skip(f"{name} does not work under this Wine", allow_module_level=True)


sys.meta_path.insert(0, Skipping("distributed"))
try:
    import safetensors  # noqa: F401
except ImportError:
    sys.meta_path.insert(0, Skipping("safetensors"))
