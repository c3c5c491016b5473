"""Function transforms for plain NumPy code: derivatives, batching, and loops in native code."""

import importlib
from typing import TYPE_CHECKING, Any

from funcgrad import compiler, debug, errors, nn, numpy, random, tree
from funcgrad.control.checkpoint import checkpoint
from funcgrad.control.cond import cond, switch
from funcgrad.control.fixed_point import fixed_point
from funcgrad.control.jit import jit
from funcgrad.control.loops import fori_loop, while_loop
from funcgrad.control.root import root
from funcgrad.control.scan import scan
from funcgrad.control.sequences import associative_scan
from funcgrad.control.sequences import map as map
from funcgrad.core.allocator import raise_mmap_threshold as _raise_mmap_threshold
from funcgrad.core.nans import debug_nans
from funcgrad.core.primitive import Primitive, registry
from funcgrad.core.tree import static
from funcgrad.devices.handler import install as _install_devices
from funcgrad.inspection.drawing import make_graph
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.pickling.moved import alias_old_names as _alias_old_names
from funcgrad.transforms.batching import vmap
from funcgrad.transforms.custom import custom_jvp, custom_vjp
from funcgrad.transforms.evaluation import eval_shape
from funcgrad.transforms.foreign import primitive
from funcgrad.transforms.forward import jvp
from funcgrad.transforms.jacobians import hessian, hvp, jacfwd, jacrev
from funcgrad.transforms.linearization import linear_transpose, linearize
from funcgrad.transforms.reverse import grad, stop_gradient, value_and_grad, vjp

if TYPE_CHECKING:
    from funcgrad import optim, testing
    from funcgrad.adaptation.adapt import adapt
    from funcgrad.inspection.explain import explain
    from funcgrad.sparsity.derivatives import sparse_hessian, sparse_jacobian
    from funcgrad.storage import load, save

# `map` is left out, or `import *` would hide Python's own.
__all__ = [
    "Primitive", "adapt", "associative_scan", "checkpoint", "cond", "custom_jvp", "custom_vjp", "debug", "debug_nans",
    "errors", "eval_shape", "explain", "fixed_point", "fori_loop", "grad", "hessian", "hvp", "implements", "jacfwd",
    "jacrev", "jit", "jvp", "linear_transpose", "linearize", "load", "make_graph", "nn", "numpy", "optim", "primitive",
    "random", "registry", "root", "save", "scan", "sparse_hessian", "sparse_jacobian", "static", "stop_gradient",
    "switch", "testing", "tree", "value_and_grad", "vjp", "vmap", "while_loop",
]  # fmt: skip

compiler.install()
_install_devices()
_alias_old_names()
_raise_mmap_threshold()

# Imported on first use, which keeps `import funcgrad` quick and SciPy optional.
_LATER_MODULES = "distributed", "optim", "scipy", "testing"
_LATER_FUNCTIONS = {
    "adapt": "funcgrad.adaptation.adapt",
    "explain": "funcgrad.inspection.explain",
    "load": "funcgrad.storage",
    "save": "funcgrad.storage",
    "sparse_hessian": "funcgrad.sparsity.derivatives",
    "sparse_jacobian": "funcgrad.sparsity.derivatives",
}


def __getattr__(name: str) -> Any:
    if name in _LATER_MODULES:
        return importlib.import_module(f"funcgrad.{name}")
    if name in _LATER_FUNCTIONS:
        return getattr(importlib.import_module(_LATER_FUNCTIONS[name]), name)
    raise AttributeError(f"module 'funcgrad' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "map"]
