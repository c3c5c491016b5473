"""The package as a user imports it."""

import inspect
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import funcgrad as fg

ROOT = Path(__file__).parents[1]
PUBLIC_MODULES = [
    fg,
    *(getattr(fg, name) for name in ("distributed", "errors", "nn", "optim", "random", "testing", "tree")),
]
TRANSFORMS = [
    fg.adapt, fg.checkpoint, fg.custom_jvp, fg.custom_vjp, fg.grad, fg.hessian, fg.jacfwd, fg.jacrev, fg.jit,
    fg.make_graph, fg.primitive, fg.value_and_grad, fg.vmap,
]  # fmt: skip


def test_importing_loads_nothing_heavy():
    code = "import sys, funcgrad; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "funcgrad.nn" in loaded
    assert not {"llvmlite", "hypothesis", "pandas", "scipy", "safetensors", "numpy.random"}.intersection(loaded)


def test_the_wheel_has_every_module_and_declares_its_types(tmp_path, monkeypatch):
    build = pytest.importorskip("hatchling.build")
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / build.build_wheel(str(tmp_path))) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert shipped == {"funcgrad/py.typed", *(path.as_posix() for path in Path().glob("funcgrad/**/*.py"))}


def public_callables(module):
    """Its functions and classes, and the methods that funcgrad gives those."""
    for name in module.__all__:
        if callable(value := getattr(module, name)):
            yield name, value
        if inspect.isclass(value):
            for key, method in inspect.getmembers(value, inspect.isroutine):
                if not key.startswith("_") and str(getattr(method, "__module__", "")).startswith("funcgrad"):
                    yield f"{name}.{key}", method


@pytest.mark.parametrize("module", PUBLIC_MODULES, ids=lambda module: module.__name__)
def test_public_names_are_explained_and_in_the_reference(module):
    assert [name for name, value in public_callables(module) if len((value.__doc__ or "").split()) < 5] == []
    assert f"::: {module.__name__}\n" in (ROOT / "docs" / "reference.md").read_text("utf-8")


def energy(x: float, scale=2.0, *, power: int = 2) -> float:
    """The user's own words."""
    return scale * x**power


@pytest.mark.parametrize("transform", TRANSFORMS, ids=lambda transform: transform.__name__)
def test_transforms_keep_the_name_docstring_and_signature(transform):
    for f in (transform(energy), fg.jit(transform(energy)), transform(fg.jit(energy))):
        for attribute in ("__name__", "__qualname__", "__module__", "__doc__"):
            assert getattr(f, attribute) == getattr(energy, attribute)
        assert inspect.signature(f) == inspect.signature(energy)
